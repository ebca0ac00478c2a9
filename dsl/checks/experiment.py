"""Runs the first few positions of a kernel on made-up inputs, with any tile sizes, to see whether those matter.

Tensors are functions of their coordinates, so no shape or device is needed. Arithmetic is fp64 and skips the kernel's
own roundings, so that reordering a sum changes nothing that a comparison could see.
"""

import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.analysis.axes import segments_along
from tilewright.core.dtypes import B8, DType
from tilewright.core.index import Var, evaluate
from tilewright.interpret.functions import convert
from tilewright.interpret.interpreter import Interpreter
from tilewright.interpret.memory import MERGES, NUMPY_TYPES, Array
from tilewright.ir.ops import Branch, Load, Loop, Map, Store
from tilewright.ir.program import Program
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Axis, Block, Op, Value

SHORT = 6  # positions along an axis, or segments if it is cut into them
_TOLERANCE, _NOISE = 1e-4, 1e-9


@dataclass(frozen=True)
class Inputs:
    """What tensors hold: floats within ±2 times `scale`, and integers up to `length`."""

    seed: int
    numbers: Mapping[Var, float] = field(default_factory=dict)  # the run-time scalars
    length: int = SHORT  # of the axes in doubt
    extent: int = 0  # of every tensor, if not just that length
    scale: float = 1
    is_positive: bool = False
    has_ties: bool = False
    outlier: float | None = None  # a third of the rows are near it


def _mixed(x: Array) -> Array:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> np.uint64(31))


def _union(x: Array, y: Array) -> Array:
    """By sorting, which is far faster here than `np.union1d`'s hashing."""
    both = np.sort(np.concatenate([x, y]))
    return np.concatenate([both[:1], both[1:][both[1:] != both[:-1]]])


class _Memory:
    """An element's key hashes its row in the high half, and its place along the `whole` dimensions too in the low."""

    def __init__(self, plane: Plane, inputs: Inputs, whole: Collection[int], start: float | None) -> None:
        self.plane, self.inputs, self.whole, self.start = plane, inputs, whole, start
        self.keys, self.values = np.zeros(0, np.uint64), self.initial(np.zeros(0, np.uint64))

    def key(self, coordinates: Sequence[Array]) -> Array:
        row = element = np.array(zlib.crc32(self.plane.name.encode()) + (self.inputs.seed << 32), np.uint64)
        for d, coordinate in enumerate(coordinates):
            step = (coordinate // self.plane.constancy(d)).astype(np.uint64)
            row, element = row if d in self.whole else _mixed(row) + step, _mixed(element) + step
        return np.asarray(_mixed(row) << np.uint64(40) | _mixed(element) >> np.uint64(24))

    def initial(self, keys: Array) -> Array:
        inputs, dtype = self.inputs, self.plane.dtype
        row, noise = keys >> np.uint64(40), _mixed(keys % np.uint64(3) if inputs.has_ties else keys)
        if dtype.is_float:
            values = (_mixed(noise + np.uint64(1)) / 2**62 - 2) * inputs.scale
            values = abs(values) if inputs.is_positive else values
        else:
            values = (noise % np.uint64(2 if dtype == B8 else inputs.length + 1)).astype(np.int64)
        if inputs.outlier is not None and (dtype.is_float or abs(inputs.outlier) < 2**31):
            near = inputs.outlier * np.array([1, 1, 2, -2])[(row // np.uint64(3) % np.uint64(4)).astype(int)]
            values = np.where(row % np.uint64(3) == 0, near if np.isfinite(inputs.outlier) else inputs.outlier, values)
        values = values if self.start is None else np.full(keys.shape, self.start)
        return np.asarray(values).astype(np.float64 if dtype.is_float else NUMPY_TYPES[dtype])

    def at(self, keys: Array) -> Array:
        if not len(self.keys):
            return self.initial(keys)
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.values[places], self.initial(keys))

    def read(self, coordinates: Sequence[Array]) -> Array:
        return self.at(self.key(coordinates))

    def write(self, coordinates: Sequence[Array], tile: Array, valid: Array, merge: str | None) -> None:
        keys, tile, valid = np.broadcast_arrays(self.key(coordinates), tile, valid)
        every = _union(self.keys, keys[valid])
        self.keys, self.values, places = every, self.at(every), np.searchsorted(every, keys[valid])
        if merge:
            MERGES[merge].at(self.values, places, tile[valid])
        else:
            self.values[places] = tile[valid]


class Experiment(Interpreter):
    """`sizes` has the tile size of each axis in doubt. Only the `rounding` operations round to a narrow float."""

    def __init__(self, program: Program, inputs: Inputs, sizes: Mapping[Axis, int], rounding: Collection[Op]) -> None:
        self.inputs, self.sizes, self.rounding = inputs, sizes, rounding
        self.units = {axis: n for axis, n in segments_along(program.body.walk()).items() if not axis.whole}
        extent = inputs.extent or inputs.length * max(self.units.values(), default=1)
        extents: dict[Any, int] = {var: extent for tensor in program.tensors for var in tensor.shape}
        self.outer = {op.axis: op.outer for op in program.body.find(Loop)}
        self.accesses = program.body.find(Load, Store)
        guards = [
            op
            for op in program.body.walk()
            if isinstance(op, Branch) or (isinstance(op, Loop) and op.axis.bounds and not op.axis.group)
        ]
        self.unguarded = set(self.accesses).difference(Block([*guards]).walk())
        super().__init__({**extents, **inputs.numbers, **program.constants}, {})
        self.run(program.body)

    def open(self, plane: Plane) -> Any:
        if plane not in self.memories:
            own = [op for op in self.accesses if any(plane in x.planes for x in (op.tensor, *op.tensor.items))]
            whole = {d for op in own for d, entry in enumerate(op.index) if entry.axis and entry.axis.whole}
            start = None
            if own and all(isinstance(op, Store) for op in own):
                # A result may be meant to start at zero, as where tiles are skipped. That would hide negative maxima.
                merges = {op.merge if op in self.unguarded else None for op in Block([*own]).find(Store)}
                sign = -1 if merges == {"max"} else 1 if merges == {"min"} else 0
                start = sign * (math.inf if plane.dtype.is_float and sign else 2**31 - 1)
            self.memories[plane] = _Memory(plane, self.inputs, whole, start)
        return self.memories[plane]

    def cut(self, axis: Axis) -> Iterator[range]:
        whole, unit = self.span(axis), self.units.get(axis, 1)
        part = whole[: 2 if axis.each else unit * (self.inputs.length if axis in self.sizes else SHORT)]
        if outer := self.outer.get(axis):  # the same positions, whatever rows share a tile
            part = range(whole.start, min(whole.stop, evaluate(outer[0], self.variables) + unit * self.inputs.length))
        size = 1 if axis.each else unit * self.sizes.get(axis, SHORT)
        return (part[first : first + size] for first in range(0, len(part), size))

    def limit(self, extent: Any) -> int:
        """The made-up extents needn't fit the kernel's offsets."""
        return 2**62

    def convert(self, x: Array, dtype: DType) -> Array:
        if dtype.is_float:
            return x.astype(np.float64)
        return convert(x.astype(np.float32) if x.dtype.kind == "f" else x, dtype)

    def run_cast(self, op: Op) -> Array:
        result = super().run_cast(op)
        return convert(result, op.result.dtype).astype(np.float64) if op in self.rounding else result

    def apply(self, op: Map, operands: list[Array]) -> Any:
        """fp32 ends the noise of fp64 wherever a result is discrete."""
        if not op.result.dtype.is_float or op.function in ("floor", "ceil", "round"):
            operands = [x.astype(np.float32) if x.dtype.kind == "f" else x for x in operands]
        return super().apply(op, operands)

    def differs(self, other: "Experiment", plane: Plane) -> bool:
        own, theirs = self.open(plane), other.open(plane)
        keys = _union(own.keys, theirs.keys)
        return self._differ(own.at(keys), theirs.at(keys))

    def ends_differently(self, other: "Experiment", value: Value) -> bool:
        own, theirs = self.arrays.get(value), other.arrays.get(value)
        return own is not None and theirs is not None and own.shape == theirs.shape and self._differ(own, theirs)

    def _differ(self, x: Array, y: Array) -> bool:
        """What isn't finite doesn't count: the kernel's real inputs may never lead there."""
        if x.dtype.kind != "f":
            return bool((x != y).any())
        finite = np.isfinite(x) & np.isfinite(y)
        x, y, outlier = x[finite], y[finite], np.nan_to_num(abs(self.inputs.outlier or 0), posinf=1)
        size = max(1, self.inputs.scale, outlier)
        return bool((abs(x - y) > _TOLERANCE * (abs(x) + abs(y)) + _NOISE * size**2).any())
