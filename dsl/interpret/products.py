"""Interprets loads and matmuls, which are one subject because `@` applies a load's global scale after its sum."""

import functools
import math
from typing import Any

import numpy as np

from tilewright.core.dtypes import F32
from tilewright.interpret.memory import Array
from tilewright.interpret.state import State, arranged
from tilewright.ir import ops
from tilewright.ir.tensors import Plane


class Products(State):
    def run_load(self, op: ops.Load) -> Array:
        tensor, coordinates, valid = self.locate(op, op.operands, op.result.axes)
        self.unscaled.pop(op.result, None)
        if not valid.any():
            return np.broadcast_to(self.convert(np.array(0), op.result.dtype), self.shape(op.result.axes))
        tile, is_scaled = self.memory(op.plane).read(coordinates), isinstance(op, ops.ScaledLoad)
        if is_scaled and tensor.scales:
            if not op.plane.dtype.is_float:
                zeros = self.memory(tensor.zeros).read(coordinates) if isinstance(tensor.zeros, Plane) else tensor.zeros
                tile = self.convert(tile.astype(np.int32) - zeros, F32)
            tile = tile * self.memory(tensor.scales).read(coordinates)
        tile = tile if valid.all() else np.where(valid, tile, 0)
        if not is_scaled or (source := tensor.sole_scale) is None:
            return tile
        factor = self.memory(source).read([]) if isinstance(source, Plane) else np.array(self.variables[source])
        self.unscaled[op.result] = tile, (factor := self.convert(factor, F32))
        return np.where(valid, tile * factor, 0)

    run_scaled_load = run_load

    def run_global_scale(self, op: ops.GlobalScale) -> Any:
        self.unscaled[op.result] = self.get(op.operands[0], op.result.axes), self.get(op.operands[1], op.result.axes)
        return self.run_map(op)

    def run_dot(self, op: ops.Dot) -> Array:
        a, b = op.operands
        batch = [axis for axis in op.result.axes if axis in a.axes and axis in b.axes]
        rows, columns = ([axis for axis in op.result.axes if axis not in other.axes] for other in (b, a))
        matrices, factors, own = [], [], batch + rows + columns
        for operand, groups in (a, (batch, rows, [op.axis])), (b, (batch, [op.axis], columns)):
            x, factor = self.unscaled.get(operand, (self.arrays[operand], None))
            if factor is not None and factor.ndim:  # one that varies along the sum can't wait for it
                factor = arranged(factor, operand.axes, [*own, op.axis])
                x, factor = (x, factor[..., 0]) if factor.shape[-1] == 1 else (self.arrays[operand], None)
            x = arranged(np.asarray(x), operand.axes, [axis for group in groups for axis in group])
            matrices.append(x.reshape([math.prod(self.shape(group)) for group in groups]))
            factors += [] if factor is None else [factor]
        if op.result.dtype.is_float:
            product = np.matmul(*matrices)
        else:  # fp64 holds any such sum
            product = np.matmul(*(x.astype(np.float64) for x in matrices)).astype(np.int64).astype(np.int32)
        return arranged(functools.reduce(np.multiply, factors, product.reshape(self.shape(own))), own, op.result.axes)
