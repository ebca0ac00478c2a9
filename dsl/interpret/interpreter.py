"""The interpreter, which defines the language: runs a traced program on CPU tensors, one tile at a time, in NumPy.

A value is an array with a dimension for each of its axes, in their order; a float of any width is held as fp32. Tiles
are clipped to their extents, so what lies past an edge doesn't exist here. Their sizes are the interpreter's own:
large for speed, but small along an axis on whose tiles the results might depend, so that a mistake there shows.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.analysis.axes import iterated_axes, segments_along
from tilewright.core.dtypes import F32, I32
from tilewright.core.formats import RANGES
from tilewright.core.index import Var, evaluate
from tilewright.core.integers import round_up
from tilewright.interpret.functions import NUMPY_FUNCTIONS, bit_patterns
from tilewright.interpret.memory import Array, code_values
from tilewright.interpret.products import Products
from tilewright.interpret.rearrangements import Rearrangements
from tilewright.ir import ops
from tilewright.ir.program import Program
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Axis, Block, Op, Value, tile_axes
from tilewright.language import check
from tilewright.language.printing import PrintingProgram

_TILE_ELEMENTS = 2**20
_SMALL_TILE, _FEWEST_TILES = 64, 3


def interpret(program: Program, values: Mapping[Var, Any], tile_size: int | None = None) -> None:
    """Checks the program's requirements, then runs it. Tests pass a small `tile_size`, for many iterations."""
    check(program, values)
    with np.errstate(all="ignore"):
        body = program.with_prints if isinstance(program, PrintingProgram) else program.body
        size, units = tile_size or _large_tile(body), segments_along(body.walk())
        cuts = {x: (size, units.get(x, 1), x.name in program.doubtful_axes) for x in iterated_axes(body)}
        Interpreter(values, cuts).run(body)


def _large_tile(body: Block) -> int:
    """A size that keeps every tile near `_TILE_ELEMENTS`."""
    shapes = [result.axes for op in body.walk() for result in op.results]
    shapes += [tile_axes(op.index, op.operands) for op in body.find(ops.Store)]
    bits = 16
    for axes in shapes:
        if rank := sum(not axis.whole for axis in axes):
            room = _TILE_ELEMENTS // max(1, math.prod(axis.size for axis in axes if axis.whole))
            bits = min(bits, max(4, (room.bit_length() - 1) // rank))
    return 1 << bits


class Interpreter(Products, Rearrangements):
    """Has a method for each kind of operation, which returns its result if it has exactly one and no blocks."""

    def run(self, block: Block) -> None:
        for op in block.ops:
            if (result := getattr(self, f"run_{op.name}")(op)) is not None:
                self.arrays[op.result] = np.asarray(result)

    def span(self, axis: Axis) -> range:
        return range(evaluate(axis.start, self.variables), evaluate(axis.stop, self.variables))

    def cut(self, axis: Axis) -> Iterator[range]:
        whole, (size, unit, is_small) = self.span(axis), self.cuts[axis]
        size = min(size, _SMALL_TILE, len(whole) // _FEWEST_TILES + 1) if is_small else size
        size = 1 if axis.each else round_up(size, unit)
        return (whole[first : first + size] for first in range(0, len(whole), size))

    def run_grid(self, op: ops.Grid) -> None:
        for tiles in itertools.product(*map(self.cut, op.axes)):
            self.tiles.update(zip(op.axes, tiles, strict=True))
            self.run(op.blocks[0])

    def run_loop(self, op: ops.Loop) -> None:
        body, carried, self.running_sums[op.axis] = op.blocks[0], op.operands, {}
        for tile in self.cut(op.axis):
            self.tiles[op.axis] = tile
            self.assign(body.parameters, carried)
            self.run(body)
            carried = body.yields
        self.assign(op.results, carried)

    def run_branch(self, op: Op) -> None:
        self.run(block := op.blocks[0 if self.arrays[op.operands[0]] else 1])
        self.assign(op.results, block.yields)

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        self.arrays |= {target: self.get(source, target.axes) for target, source in zip(targets, sources, strict=True)}

    def run_print(self, op: ops.Print) -> None:
        op.show(self.get, self.positions)

    def run_constant(self, op: ops.Constant) -> Array:
        return np.broadcast_to(self.convert(np.array(op.value), op.result.dtype), self.shape(op.result.axes))

    def run_scalar(self, op: ops.Scalar) -> Array:
        return self.convert(np.array(evaluate(op.expr, self.variables)), op.result.dtype)

    def run_bind(self, op: ops.Bind) -> None:
        self.variables[op.var] = int(self.arrays[op.operands[0]])

    def run_pick(self, op: ops.Pick) -> None:
        tensor, position = op.tensor, int(self.arrays[op.operands[0]])
        item = tensor.items[position]
        for part, own in zip(tensor.parts, item.parts, strict=True):
            if isinstance(part, Plane):
                self.picked[part] = part.items[position]
            else:
                self.variables[part] = self.variables[own]
        self.variables.update(zip(tensor.shape, [self.variables[extent] for extent in item.shape], strict=True))

    def run_index(self, op: ops.Index) -> Array:
        positions = self.positions(op.axis)
        coordinates = np.arange(positions.start, positions.stop, dtype=np.int32) // op.segment
        return np.reshape(coordinates, self.shape(op.result.axes))

    def run_store(self, op: ops.Store) -> None:
        tile, axes = op.operands[0], op.accessed_axes
        _, coordinates, valid = self.locate(op, op.positions, axes)
        valid = valid & self.get(op.operands[-1], axes) if op.is_masked else valid
        self.memory(op.plane).write(coordinates, self.get(tile, axes), valid, op.merge)

    def run_stochastic_round(self, op: ops.StochasticRound) -> Array:
        (x, noise), limits = (self.get(operand, op.result.axes) for operand in op.operands), RANGES[op.element]
        size, dropped = np.abs(x).astype(np.float32), 23 - limits.mantissa_bits
        lift = np.float32(limits.least_normal) * (size < limits.least_normal)  # to a binade with the subnormals' step
        bits = np.asarray(size + lift).view(np.int32) + (noise << dropped - 8)
        return np.where(x == x, np.copysign(np.asarray(bits >> dropped << dropped).view(np.float32) - lift, x), x)

    def run_in_range(self, op: ops.InRange) -> Any:
        return self.run_map(op)

    def run_reinterpret(self, op: ops.Reinterpret) -> Array:
        (source,), dtype = op.operands, op.result.dtype
        x = self.get(source, op.result.axes)
        if dtype == I32:
            return bit_patterns(x, source.dtype)
        return self.convert(np.asarray(code_values(dtype)[x & (1 << dtype.bits) - 1]), F32)

    def run_cast(self, op: Op) -> Array:
        converted = self.convert(self.get(op.operands[0], op.result.axes), op.result.dtype)
        return np.broadcast_to(converted, self.shape(op.result.axes))

    def run_reduce(self, op: ops.Reduce | ops.Extreme) -> Any:
        x, function = self.get(op.operands[0], (*op.result.axes, op.axis)), op.function
        if x.shape[-1] == 0:
            identity = {"add": 0.0, "min": math.inf}.get(function, -math.inf)
            return self.convert(np.full(x.shape[:-1], identity), op.result.dtype)
        return NUMPY_FUNCTIONS[function].reduce(x, axis=-1, dtype=x.dtype)

    run_extreme = run_reduce

    def run_block_max(self, op: ops.BlockMax) -> Any:
        x, d = self.get(op.operands[0], op.result.axes), op.result.axes.index(op.axis)
        x = np.broadcast_to(x, self.shape(op.result.axes))
        positions = np.arange(x.shape[d])
        largest = NUMPY_FUNCTIONS[op.function].reduceat
        return largest(x, positions[:: op.block], d).take(positions // op.block, d) if x.size else x
