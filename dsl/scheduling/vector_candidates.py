"""Lists schedules for a kernel that has no use for the matrix unit, best first.

Memory sets such a kernel's pace. So a tile grows along its contiguous axes first, since long rows keep memory's pages
open, until each thread has a share large enough to cover the latency. The shares were measured on an H100.

Where the grid alone would leave the chip short of threads, blocks grow; and long loops are then split, if they can be.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.analysis.odd_rows import find_shifts, odd_accesses
from tilewright.analysis.vectors import WIDEST_BITS
from tilewright.core.integers import cdiv, power_of_two
from tilewright.core.schedule import Schedule
from tilewright.ir.ops import Access, Dot, Load, Loop, Map, Sort, Store
from tilewright.ir.tile import Axis
from tilewright.scheduling.summary import KernelSummary

_Tiles = dict[str, int]
_THREADS = 128
_ROW_SHARE, _SQUARE_SHARE, _PACKED_SHARE, _LEAST_SHARE = 32, 64, 128, 4  # elements a thread
_SORTED_SHARE = 8  # a network's code grows with it, and must fit the instruction cache
_SUMMED_ROWS = 4  # to a block
_BUSY_BLOCKS, _BUSY_WARPS = 2, 64  # to a multiprocessor
_BUSY_THREADS = 1024  # likewise
_SHORT_LOOP = 2  # iterations of the largest block, which take no longer than one more launch does
_MOST_PARTS, _SPLIT_WARPS = 256, 8
_PART_ROWS = 32  # that a part reads for the one that it stores
_MERGED_ROW = 128  # elements of a tile's row, where its columns are merged
_STORED_ROW = 512  # elements, which still keep memory's pages open
_LOADED_BITS = 3072  # by a thread at once
_REALIGNED_ROW = 1024  # elements, from which one row keeps a block busy
_BYTES_IN_FLIGHT = 2**15  # to a multiprocessor
_MOST_UNROLLED = 16
_SERIAL_LOOP = 8  # iterations, from which a loop over single indices sets the pace
_SERIAL_BLOCKS, _SERIAL_SHARE = 6, 16  # to a multiprocessor, and to a thread, beside such a loop
_WIDE = 64  # elements along a contiguous axis


@dataclass
class _Growth:
    summary: KernelSummary
    constraints: Schedule
    extents: Mapping[Axis, int]
    dealt: Sequence[Axis]  # to the blocks, of which there should be enough

    @cached_property
    def free(self) -> dict[str, Axis]:
        return {x.name: x for x in self.summary.axes if x.is_scheduled and x.name not in self.constraints.tiles}

    @cached_property
    def accesses(self) -> list[Access]:
        """Those with the most axes."""
        most = max((len(op.accessed_axes) for op in self.summary.accesses), default=0)
        return [op for op in self.summary.accesses if len(op.accessed_axes) == most]

    @cached_property
    def inner(self) -> list[str]:
        axes = (op.contiguous_axis for op in self.accesses)
        return list(dict.fromkeys(axis.name for axis in axes if axis and axis.name in self.free))

    @cached_property
    def least(self) -> _Tiles:
        lengths = {name: [n for axis, n in self.summary.segments.items() if axis.name == name] for name in self.free}
        return {name: math.lcm(*own) for name, own in lengths.items()} | dict(self.constraints.tiles)

    @cached_property
    def shapes(self) -> set[tuple[Axis, ...]]:
        body = self.summary.launch.body
        matmuls = {(*op.result.axes, op.axis) for op in body.find(Dot)}
        return {value.axes for value in body.definitions()} | {op.accessed_axes for op in self.accesses} | matmuls

    @cached_property
    def is_serial(self) -> bool:
        """If so, only other warps can hide an iteration's latency. Small blocks spread those over the chip."""
        return any(self.extents[loop.axis] >= _SERIAL_LOOP for loop in self.summary.serial)

    @cached_property
    def bits(self) -> int:
        """Of the widest elements that it accesses."""
        return max((op.plane.dtype.bits for op in self.accesses), default=32)

    def elements(self, shape: Sequence[Axis], tiles: _Tiles) -> int:
        def size(axis: Axis) -> int:
            if axis.parent:
                return size(axis.parent) // axis.segment
            return power_of_two(axis.extent.low) if axis.whole else tiles[axis.name]

        return math.prod(map(size, shape))

    def largest(self, tiles: _Tiles) -> int:
        return max((self.elements(shape, tiles) for shape in self.shapes), default=1)

    def blocks(self, tiles: Mapping[str, int]) -> int:
        return math.prod(cdiv(self.extents[axis], tiles.get(axis.name, 1)) for axis in self.dealt)

    def iterations(self, tiles: Mapping[str, int]) -> int:
        """Of the longest loop."""
        axes = (loop.axis for loop in self.summary.launch.body.find(Loop))
        return max((cdiv(self.extents[axis], tiles.get(axis.name, 1)) for axis in axes), default=0)

    def block_threads(self, schedule: Schedule) -> int:
        return (schedule.warps or 1) * self.summary.target.lanes

    def threads(self, schedule: Schedule) -> float:
        """To a multiprocessor, before any loop is split."""
        return self.blocks(schedule.tiles) * self.block_threads(schedule) / self.summary.target.processors

    def grown(self, tiles: _Tiles, names: list[str], elements: int) -> _Tiles:
        """Doubles the smallest of `names` while no tile passes `elements`, nor the chip runs short of blocks."""
        target, busy = self.summary.target, _SERIAL_BLOCKS if self.is_serial else _BUSY_BLOCKS

        def may_double(name: str) -> bool:
            doubled = tiles | {name: 2 * tiles[name]}
            is_busy = self.blocks(doubled) >= min(self.blocks(tiles), busy * target.processors)
            fits = self.largest(doubled) <= max(self.largest(tiles), elements)
            is_short = self.largest(tiles) * self.bits < 32 * target.lanes if self.is_serial else tiles[name] < _WIDE
            is_narrow = name in self.inner and is_short
            return tiles[name] < self.extents[self.free[name]] and fits and (is_busy or is_narrow)

        while name := min(filter(may_double, names), key=tiles.__getitem__, default=None):
            tiles = tiles | {name: 2 * tiles[name]}
        return tiles


def vector_candidates(
    summary: KernelSummary, constraints: Schedule, extents: Mapping[Axis, int], *, frugal: bool
) -> Iterator[Schedule]:
    """`frugal` goes on to shares that are too small to keep memory busy, but better than a spill."""
    growth = _Growth(summary, _for_odd_rows(summary, constraints, extents), extents, summary.grid)
    for schedule in _tilings(growth, 1 if frugal else _LEAST_SHARE):
        yield from [schedule] if constraints.unroll else _unrolled(growth, schedule)


def _unrolled(growth: _Growth, schedule: Schedule) -> Iterator[Schedule]:
    """Far enough for a multiprocessor's loads to cover memory's latency; and then less far, for fewer registers."""
    tiles, count = dict(schedule.tiles), 1
    blocks = min(growth.threads(schedule) * (schedule.split_k or 1), _BUSY_THREADS) / growth.block_threads(schedule)
    for loop, parts in growth.summary.serial.items():
        nbytes = sum(growth.elements(op.result.axes, tiles) * op.result.dtype.bits / 8 for op in parts.loads)
        most = min(_MOST_UNROLLED, growth.extents[loop.axis] // (2 * (schedule.split_k or 1)))
        count = max(count, power_of_two(1 + min(most, int(_BYTES_IN_FLIGHT / (blocks * nbytes)))) // 2)
    while count > 1:
        yield replace(schedule, unroll=count)
        count //= 2
    yield schedule


def _tilings(growth: _Growth, least_share: int) -> Iterator[Schedule]:
    summary, constraints, extents = growth.summary, growth.constraints, growth.extents
    schedules = list(_unsplit(growth, least_share))
    is_idle = growth.threads(schedules[0]) < _BUSY_THREADS / 2
    while growth.threads(schedules[0]) < _BUSY_THREADS / 2 and (larger := _larger_block(growth, schedules[0])):
        schedules.insert(0, larger)
    is_long = growth.iterations(schedules[0].tiles) > _SHORT_LOOP
    if constraints.split_k is None and is_idle and is_long and (axes := summary.worth_splitting(extents)):
        yield from _split(growth, max(axes, key=extents.__getitem__))
    yield from schedules


def _for_odd_rows(summary: KernelSummary, constraints: Schedule, extents: Mapping[Axis, int]) -> Schedule:
    """Long rows at odd addresses get a tile each, so that it can start where the row is aligned."""
    if constraints.realign is False:
        return constraints
    body, target = summary.launch.body, summary.target
    odd, shifts = odd_accesses(body, target), find_shifts(body, target)
    shifts = [shift for shift in shifts if extents[shift.axis] >= _REALIGNED_ROW]
    if not (shifts or any(op.plane.alignment == 16 for op in odd)):
        return replace(constraints, realign=True if odd and constraints.realign else None)
    rows = {axis.name: 1 for shift in shifts for axis in shift.rows}
    return replace(constraints, tiles=rows | dict(constraints.tiles), realign=True)


def _split(growth: _Growth, axis: Axis) -> Iterator[Schedule]:
    """The grid's own tiles stay narrow, since every part of the loop stores one of them."""
    extents = {x: min(n, 2 * _WIDE) if x in growth.summary.grid else n for x, n in growth.extents.items()}
    narrow, warps = replace(growth, extents=extents, dealt=[]), growth.constraints.warps or _SPLIT_WARPS
    most = _MOST_PARTS
    if any(x.whole for value in growth.summary.joined for x in value.axes):  # a tile may then have very few rows
        rows = math.prod(growth.extents[loop.axis] for loop in growth.summary.launch.body.find(Loop))
        most = min(most, power_of_two(cdiv(rows, _PART_ROWS)))
    for share in _ROW_SHARE, _ROW_SHARE // 2, _ROW_SHARE // 4:
        tiles = growth.least
        elements = warps * growth.summary.target.lanes * share
        for names in growth.inner, [name for name in growth.free if name == axis.name]:
            tiles = narrow.grown(tiles, names, elements)
        tiles = growth.grown(tiles, list(reversed(growth.free)), elements)
        schedule = replace(growth.constraints, tiles=tiles, warps=warps)
        count, wanted = cdiv(growth.extents[axis], tiles.get(axis.name, 1)), _BUSY_THREADS / growth.threads(schedule)
        # A power of two changes seldom with the sizes.
        parts = min(power_of_two(count if count <= 4 * wanted else int(wanted)), most)
        if parts > 1:
            yield replace(schedule, split_k=parts)


def _larger_block(growth: _Growth, schedule: Schedule) -> Schedule | None:
    """Twice the warps, on twice as much of a loop, if one has several iterations."""
    warps, tiles = 2 * (schedule.warps or 1), dict(schedule.tiles)
    looped = [x for x in growth.free if growth.free[x] not in growth.summary.grid]
    longest = max(looped, key=lambda name: growth.extents[growth.free[name]] / tiles[name], default=None)
    if growth.constraints.warps or warps not in growth.summary.target.warps or not longest:
        return None
    is_long = growth.extents[growth.free[longest]] > tiles[longest]
    return replace(schedule, warps=warps, tiles=tiles | {longest: 2 * tiles[longest]}) if is_long else None


def _unsplit(growth: _Growth, least_share: int) -> Iterator[Schedule]:
    summary, constraints, extents, target = growth.summary, growth.constraints, growth.extents, growth.summary.target
    streamed = max(growth.accesses, key=lambda op: math.prod(extents[x] for x in op.accessed_axes), default=None)
    along = streamed and streamed.contiguous_axis
    looped = along if along and along.name in growth.free and along not in summary.grid else None
    written = {axis.name for op in summary.accesses if isinstance(op, Store) for axis in op.accessed_axes}
    if streamed and looped and looped.name not in written and not summary.segments:
        yield _for_sums(growth, looped, streamed.plane.dtype.bits)

    # Where a tile is read along one axis and written or cut into blocks along another, a thread takes a square of it.
    is_square = len({*growth.inner, *(axis.name for axis in summary.segments)}) > 1
    # So it does where long rows are merged with each other, since a tile of one row would merge every element.
    merges = [op for op in summary.accesses if isinstance(op, Store) and op.merge and op.accessed_axes]
    across_rows = [op for op in merges if not {*summary.grid} <= {*op.named_axes}]
    merged = {x for op in across_rows for x in op.named_axes if x.name in growth.inner and extents[x] > _MERGED_ROW}
    rows = _reused_rows(growth) | dict.fromkeys(merged, _MERGED_ROW)
    first = growth if is_square else replace(growth, extents={**extents, **rows})
    is_square |= bool(merged)
    is_packed = len({op.contiguous_axis for op in growth.accesses if op.plane.dtype.bits < 8}) > 1
    share = _PACKED_SHARE if is_packed else _SQUARE_SHARE if is_square else _ROW_SHARE
    share = _SORTED_SHARE if any(op.new.size > share for op in summary.launch.body.find(Sort)) else share
    share = share if is_square else min(share, _loaded_share(growth))
    while share >= least_share:
        # A loop that one iteration can cover leaves its row in the nearest caches, for a second loop to read again.
        # Larger blocks also merge less often.
        threads = _THREADS * (2 if across_rows or (looped and extents[looped] > _THREADS * share) else 1)
        threads = max(threads, power_of_two(growth.largest(growth.least) // share))
        warps = constraints.warps or min(threads // target.lanes, target.warps[-1])
        tiles, names = growth.least, list(reversed(growth.free))
        for own, order in (first, growth.inner), (first, names), (growth, names):
            tiles = own.grown(tiles, order, warps * target.lanes * share)
        # Any more warps would only repeat the work of others.
        fewest = min(share, _SERIAL_SHARE if growth.is_serial else WIDEST_BITS // growth.bits if growth.inner else 1)
        needed = power_of_two(growth.largest(tiles) // (target.lanes * fewest))
        yield replace(constraints, tiles=tiles, warps=constraints.warps or min(warps, needed))
        share //= 2


def _reused_rows(growth: _Growth) -> dict[Axis, int]:
    """Short rows, where a tile of several reads less: a stencil's overlap, and an outer product's share an operand."""
    body = growth.summary.launch.body
    rank = max((len(op.result.axes) for op in body.find(Map)), default=0)
    is_product = all(len(op.result.axes) < rank for op in body.find(Load)) and len(body.find(Load)) > 1
    is_stored = any(len(op.accessed_axes) >= rank for op in growth.accesses)
    shifts = {
        (op.plane, x.axis, x.offset) for op in growth.accesses for x in op.index if x.axis and x.axis.is_scheduled
    }
    counts = Counter((plane, axis) for plane, axis, _ in shifts if axis.name not in growth.inner)
    if not is_product and max(counts.values(), default=0) <= 2:
        return {}
    longest = _STORED_ROW if is_stored else _MERGED_ROW
    return {x: min(n, longest) for x, n in growth.extents.items() if x.name in growth.inner}


def _loaded_share(growth: _Growth) -> int:
    """A thread issues all of its loads before it computes, so many of them make for a smaller share."""
    widths = [op.plane.dtype.bits for op in growth.accesses if isinstance(op, Load)] or [1]
    least = 2 * WIDEST_BITS // min(32, max(widths))
    return max(least, power_of_two(1 + _LOADED_BITS // sum(widths)) // 2)


def _for_sums(growth: _Growth, axis: Axis, bits: int) -> Schedule:
    """A few long rows to a block, so that each lane sums its own 16 bytes at a time, and lanes meet only once.

    More warps share the rows only where there would be too few to fill the chip.
    """
    target, extent = growth.summary.target, growth.extents[axis]
    step, blocks = target.lanes * 128 // bits, growth.blocks({}) // _SUMMED_ROWS + 1
    wanted = min(8, round(_BUSY_WARPS * target.processors / blocks), extent // (2 * step))
    warps = growth.constraints.warps or power_of_two(wanted)
    tiles = growth.least | {axis.name: max(8, min(step * warps, power_of_two(extent)))}
    rest = [name for name in reversed(growth.free) if name != axis.name]
    return replace(growth.constraints, tiles=growth.grown(tiles, rest, _SUMMED_ROWS * step * warps), warps=warps)
