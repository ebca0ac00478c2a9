"""Refuses a call in which one work item would read or write what another writes.

A tile may be a single position. So the question for each axis of the grid is whether two accesses can touch one byte
from different positions of it. Each access covers a strided box of memory, and NumPy decides exactly whether two boxes
meet. That lets through in-place calls and views that only interleave, and refuses a transpose or a shift in place.

Where positions are computed, an access may be anywhere along that dimension. Two arguments that might then meet are
refused. Within one argument, that and whatever an `if` guards are the author's to keep apart.
"""

import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import ArgumentError
from tilewright.core.index import ZERO, Expr, Var, evaluate, variables
from tilewright.ir.ops import Bind, Branch, Constant, Grid, Index, Load, Pick, Scalar, ScaledLoad, Store
from tilewright.ir.program import Program, once_a_program
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Axis, Block, Op, Subscript
from tilewright.language.binding import span
from tilewright.language.specialise import address

_MOST_WORK = 10**5  # of NumPy's search, past which two boxes are taken to meet
_ORIGIN = 1 << 62  # no box is ever read


class _Access(NamedTuple):
    """Of one plane of one tensor, or of one item of a list."""

    name: str
    plane: Plane
    entries: tuple[tuple[Axis | None, Expr | None], ...]  # with no axis, a fixed position or else None
    effect: str  # "load", "store", or a merge's function
    axes: tuple[Axis, ...]  # of the grids and loops around it
    picker: Axis | None  # the axis that runs over its list
    is_certain: bool  # it always happens, to the whole of its box


class _Box(NamedTuple):
    origin: int
    itemsize: int
    strides: list[int]
    ranges: list[range]

    def along(self, d: int, positions: range) -> "_Box":
        return self._replace(ranges=[*self.ranges[:d], positions, *self.ranges[d + 1 :]])


@once_a_program
def _accesses(program: Program) -> dict[_Access, Op]:
    """Those to memory that is written."""
    definitions, found = program.body.definitions(), dict[_Access, Op]()
    storages = {tensor.storage for tensor in program.written}
    selectors = {op.tensor.data: definitions.get(op.operands[0]) for op in program.body.find(Pick)}

    def fixed(op: Op | None) -> Expr | None:
        return ZERO + int(op.value) if isinstance(op, Constant) else op.expr if isinstance(op, Scalar) else None

    chunks = {op.var: op.chunk for op in program.body.find(Bind) if op.chunk}

    def owned(entry: Subscript) -> tuple[Axis | None, Expr | None]:
        """Chunks lie apart, as ragged groups do."""
        for start in (var for var in variables(entry.offset or ZERO) if var in chunks):
            return Axis(start.name, start, group=chunks[start]), (entry.offset or ZERO) - start
        return entry.axis, entry.offset or ZERO

    def visit(block: Block, axes: tuple[Axis, ...], is_guarded: bool) -> Iterator[tuple[_Access, Op]]:
        for op in block.ops:
            for inner in op.blocks:
                own = op.named_axes
                yield from visit(inner, axes + own, is_guarded or isinstance(op, Branch) or any(x.open for x in own))
            if not isinstance(op, Load | Store) or (tensor := op.tensor).storage not in storages:
                continue
            positions = (fixed(definitions.get(x)) for x in op.positions)
            index = tuple(owned(x) if x.axis else (None, next(positions)) for x in op.index)
            selector = selectors.get(tensor.data)
            picker = selector.axis if isinstance(selector, Index) else None
            is_vague = any(offset is None or (axis and axis.bounds and not axis.group) for axis, offset in index)
            is_certain = not (is_guarded or is_vague or (tensor.items and not picker))
            effect = (op.merge or "store") if isinstance(op, Store) else "load"
            planes = tensor.parts if isinstance(op, ScaledLoad) else [op.plane]
            for plane in (y for x in planes if isinstance(x, Plane) for y in x.items or [x]):
                yield _Access(plane.name, plane, index[: len(plane.shape)], effect, axes, picker, is_certain), op

    for access, op in visit(program.body, (), False):
        found.setdefault(access, op)
    return found


def refuse_overlap(program: Program, values: Mapping[Var, Any]) -> list[Var]:
    """Returns the variables on which the verdict depends."""
    accesses, judge = _accesses(program), _Judge(program, values)
    by_plane: dict[Plane, list[_Access]] = {}
    for access in accesses:
        by_plane.setdefault(access.plane, []).append(access)
    planes = sorted((address(values[x.pointer]), span(values[x.pointer]), i, x) for i, x in enumerate(by_plane))
    for i, (start, nbytes, _, plane) in enumerate(planes):
        for other_start, _, _, other in planes[i:]:
            if other_start >= start + nbytes:
                break
            for first, second in judge.pairs(by_plane[plane], by_plane[other]):
                if axis := judge.conflict(first, second):
                    write, read = (second, first) if first.effect == "load" else (first, second)
                    raise _refusal(write, read, axis, accesses)
    return list(judge.used)


class _Judge:
    def __init__(self, program: Program, values: Mapping[Var, Any]) -> None:
        self.values, self.used = values, dict[Var, None]()
        self.grid = [axis for op in program.body.find(Grid) for axis in op.axes]
        self.numbers = {x: i for op in program.body.find(Pick) for i, y in enumerate(op.tensor.items) for x in y.planes}

    def value(self, size: Expr | None) -> int | None:
        """None if only the device knows it."""
        if size is None or not all(var in self.values for var in variables(size)):
            return None
        self.used |= dict.fromkeys(variables(size))
        return int(evaluate(size, self.values))

    def pairs(self, own: list[_Access], others: list[_Access]) -> Iterator[tuple[_Access, _Access]]:
        """Those whose order matters. Accesses to one plane that take the whole grid alike can't conflict."""
        if own is not others:
            yield from ((x, y) for x in own for y in others if x.effect != y.effect or x.effect == "store")
            return
        is_folded = _overlaps_itself(self.values[own[0].plane.pointer])
        kinds: dict[tuple[str, object], list[_Access]] = {}
        for access in (access for access in own if access.is_certain):
            grid = [(d, *entry) for d, entry in enumerate(access.entries) if entry[0] in self.grid]
            is_owned = len(grid) + bool(access.picker) == len(self.grid) and not is_folded
            kinds.setdefault((access.effect, tuple(grid) if is_owned else None), []).append(access)
        for (effect, kind), firsts in kinds.items():
            yield from ((x, x) for x in firsts if effect == "store" and is_folded)
            for (other_effect, other_kind), seconds in kinds.items():
                if effect < other_effect and (kind is None or kind != other_kind):
                    yield from ((x, y) for x in firsts for y in seconds)

    def conflict(self, first: _Access, second: _Access) -> Axis | None:
        """An axis from two positions of which they may touch one byte."""
        boxes, is_one = self.boxes(first, second), first.plane is second.plane
        if is_one and any(self.value(offset) is None for x in (first, second) for _, offset in x.entries):
            return None
        # The iterations of a loop are ordered, but those positions that share one aren't.
        loops = [x for x in first.axes if x in second.axes and not x.each and not is_one]
        for axis in dict.fromkeys([*self.grid, *loops]):
            dimensions = [_dimension(access, axis) for access in (first, second)]
            if axis is first.picker is second.picker and self.numbers[first.plane] == self.numbers[second.plane]:
                continue
            is_unindexed = dimensions == [None] * 2 and (first is second or axis not in self.grid)
            if self.value(axis.extent) in (0, 1) or is_unindexed:
                continue
            if any(_meet(*pair) for pair in self.apart(first, second, boxes, *dimensions)):
                return axis
        return None

    def apart(
        self, first: _Access, second: _Access, boxes: tuple[_Box, _Box], d: int | None, e: int | None
    ) -> list[tuple[_Box, _Box]]:
        """Boxes that meet if the accesses do from different positions of the axis that indexes dimensions d and e."""
        own, other = boxes
        if d is None or e is None or max(d - len(own.ranges), e - len(other.ranges)) >= 0:
            return [boxes]
        (axis, offset), (other_axis, other_offset) = first.entries[d], second.entries[e]
        is_alike = axis is other_axis or (axis and other_axis and axis.group == other_axis.group)
        shifts = (0, 0) if offset == other_offset else (self.value(offset), self.value(other_offset))
        if own.strides[d] != other.strides[e] or not is_alike or shifts[0] is None or shifts[1] is None:
            return [boxes]
        # Only the difference of the two positions matters, so the second is held at zero.
        x, y, same = own.ranges[d], other.ranges[e], shifts[0] - shifts[1]
        least, stop = x.start - y.stop + 1, x.stop - y.start
        differences = range(least, min(same, stop)), range(max(same + 1, least), stop)
        return [(own.along(d, part), other.along(e, range(1))) for part in differences if x and y]

    def boxes(self, first: _Access, second: _Access) -> tuple[_Box, _Box]:
        def view(plane: Plane) -> object:
            sizes = [evaluate(size, self.values) for size in (*plane.shape, *plane.strides)]
            return address(self.values[plane.pointer]), plane.dtype.bits, sizes, plane.granules, plane.atom

        def box(access: _Access) -> _Box:
            plane, memory = access.plane, self.values[access.plane.pointer]
            origin, shape = address(memory), [evaluate(extent, self.values) for extent in plane.shape]
            ranges = [self.covered(*entry, extent) for entry, extent in zip(access.entries, shape, strict=True)]
            if math.prod(plane.granules) == 1:
                return _Box(origin, memory.itemsize, [evaluate(x, self.values) for x in plane.strides], ranges)
            if view(first.plane) == view(second.plane):  # blocks and shuffles lie alike, so coordinates will do
                return _Box(0, 1, [math.prod(shape[d + 1 :]) for d in range(len(shape))], ranges)
            strides = [stride * memory.itemsize for stride in memory.stride()]
            # Dimensions of no stride come first, so that no axis is taken to own a part of it.
            return _Box(origin, memory.itemsize, [0] * len(shape) + strides, [*ranges, *map(range, memory.shape)])

        return box(first), box(second)

    def covered(self, axis: Axis | None, offset: Expr | None, extent: int) -> range:
        start, length = self.value(offset), self.value(axis.extent) if axis else 1
        if start is None:
            return range(extent)
        return range(max(start, 0), extent if length is None else min(start + length, extent))


def _dimension(access: _Access, axis: Axis) -> int | None:
    """The one that `axis` indexes, or else a ragged range that it chooses."""
    owners = [(own, own.group and own.group[0]) if own else () for own, _ in access.entries]
    return next((d for d, own in enumerate(owners) if axis in own), None)


def _overlaps_itself(tensor: Any) -> bool:
    """Whether it may: if not, each stride passes the reach of the smaller ones."""
    reach = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def _meet(*boxes: _Box) -> bool:
    def array(box: _Box) -> Any:
        first = _ORIGIN + box.origin - boxes[0].origin + sum(x.start * y for x, y in zip(box.ranges, box.strides))
        shape = tuple(len(positions) if stride else 1 for positions, stride in zip(box.ranges, box.strides))
        fields = {"data": (first, True), "shape": shape, "strides": tuple(box.strides), "typestr": f"|V{box.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__={"version": 3, **fields}))

    if not all(all(box.ranges) for box in boxes):
        return False
    one, other = map(array, boxes)
    try:
        return bool(np.shares_memory(one, other, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _refusal(write: _Access, other: _Access, axis: Axis, ops: Mapping[_Access, Op]) -> ArgumentError:
    verb = "reads" if other.effect == "load" else "writes"
    race = f"another position of {axis} {verb} ({ops[other].location}) what this writes"
    if write.plane is not other.plane:
        fact = f"Arguments {write.name} and {other.name} overlap in memory, so {race}."
        remedy = "Give the result a tensor of its own, or pass a clone of the input."
        return ArgumentError(fact, remedy, ops[write].location)
    remedy = "A work item may read only what it alone writes. Write to another tensor, or merge with .at[]."
    if write is other:
        return ArgumentError(f"Argument {write.name} overlaps itself, so {race}.", remedy, ops[write].location)
    return ArgumentError(f"Work items run in no order, but in {write.name} {race}.", remedy, ops[write].location)
