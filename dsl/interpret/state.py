"""What the interpreter holds as it runs: each value's array, the current tiles, and the call's memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.index import Expr, Var, evaluate
from tilewright.core.integers import cdiv
from tilewright.interpret.functions import NUMPY_FUNCTIONS, convert
from tilewright.interpret.memory import Array, Memory
from tilewright.ir import ops
from tilewright.ir.tensors import Plane, Tensor
from tilewright.ir.tile import Axis, Op, Value


def arranged(x: Array, own: Sequence[Axis], axes: Sequence[Axis]) -> Array:
    """`x`, whose dimensions are `own`, with a dimension for each of `axes`: of size 1 where it has none."""
    if own == axes:
        return x
    x = x.transpose([own.index(axis) for axis in axes if axis in own])
    return x[(*(slice(None) if axis in own else None for axis in axes), ...)]


class State:
    def __init__(self, values: Mapping[Var, Any], cuts: Mapping[Axis, tuple[int, int, bool]]) -> None:
        self.variables: dict[Any, Any] = dict(values)
        self.cuts = cuts  # each axis's size of tile, what that is a multiple of, and whether to keep it small
        self.arrays: dict[Value, Array] = {}
        self.unscaled: dict[Value, tuple[Array, Array]] = {}  # a load before its global scale, and that scale
        self.tiles: dict[Axis, range] = {}
        self.running_sums: dict[Axis, dict[Op, Array]] = {}  # where each scan along a loop's axis has come to
        self.picked: dict[Plane, Plane] = {}
        self.memories: dict[Plane, Any] = {}

    def open(self, plane: Plane) -> Memory:
        if plane not in self.memories:
            self.memories[plane] = Memory(plane, self.variables)
        memory: Memory = self.memories[plane]
        return memory

    def convert(self, x: Array, dtype: DType) -> Array:
        return convert(x, dtype)

    def limit(self, extent: Expr) -> int:
        """Where a dimension ends, for the positions that are computed."""
        return int(self.variables[extent])

    def memory(self, plane: Plane) -> Memory:
        return self.open(self.picked.get(plane, plane))

    def get(self, value: Value, axes: Sequence[Axis]) -> Array:
        return arranged(self.arrays[value], value.axes, axes)

    def positions(self, axis: Axis) -> range:
        if axis.parent:
            return range(cdiv(len(self.positions(axis.parent)), axis.segment))
        return range(evaluate(axis.extent, {})) if axis.whole else self.tiles[axis]

    def shape(self, axes: Sequence[Axis]) -> list[int]:
        return [len(self.positions(axis)) for axis in axes]

    def locate(
        self, op: ops.Access, positions: Sequence[Value], axes: Sequence[Axis]
    ) -> tuple[Tensor, list[Array], Array]:
        """The tensor, coordinates that are safe to read unless it is empty, and which of them were in range."""
        tensor, remaining = op.tensor, iter(positions)
        coordinates, valid = [], np.array(True)
        for entry, extent in zip(op.index, tensor.shape, strict=True):
            if entry.axis is None:
                coordinate = self.get(next(remaining), axes).astype(np.int64)
            else:
                span, own = self.positions(entry.axis), [] if entry.axis.each else [entry.axis]
                coordinate = arranged(np.arange(span.start, span.stop).reshape(self.shape(own)), own, axes)
            if entry.axis is None or entry.offset is not None:
                coordinate = coordinate + (evaluate(entry.offset, self.variables) if entry.offset else 0)
                inside = (coordinate >= 0) & (coordinate < self.limit(extent))
                coordinate, valid = np.where(inside, coordinate, 0), valid & inside
            coordinates.append(coordinate)
        return tensor, coordinates, valid

    def run_map(self, op: ops.Map) -> Any:
        return self.apply(op, [self.get(operand, op.result.axes) for operand in op.operands])

    def apply(self, op: ops.Map, operands: list[Array]) -> Any:
        return NUMPY_FUNCTIONS[op.function](*operands)
