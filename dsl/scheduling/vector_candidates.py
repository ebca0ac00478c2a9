"""Lists schedules for a kernel that has no use for the matrix unit, best first.

Memory sets such a kernel's pace. So a tile grows along its contiguous axes first, since long rows keep memory's pages
open, until each thread has a share large enough to cover the latency. The shares were measured on an H100.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.core.integers import cdiv, power_of_two
from tilewright.core.schedule import Schedule
from tilewright.ir.ops import Access, Dot, Sort, Store
from tilewright.ir.tile import Axis
from tilewright.scheduling.summary import KernelSummary

_Tiles = dict[str, int]
_THREADS = 128
_ROW_SHARE, _SQUARE_SHARE, _PACKED_SHARE, _LEAST_SHARE = 32, 64, 128, 4  # elements a thread
_SORTED_SHARE = 8  # a network's code grows with it, and must fit the instruction cache
_SUMMED_ROWS = 4  # to a block
_BUSY_BLOCKS, _BUSY_WARPS = 2, 64  # to a multiprocessor
_WIDE = 64  # elements along a contiguous axis


@dataclass
class _Growth:
    summary: KernelSummary
    constraints: Schedule
    extents: Mapping[Axis, int]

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

    def largest(self, tiles: _Tiles) -> int:
        def size(axis: Axis) -> int:
            if axis.parent:
                return size(axis.parent) // axis.segment
            return power_of_two(axis.extent.low) if axis.whole else tiles[axis.name]

        return max((math.prod(map(size, shape)) for shape in self.shapes), default=1)

    def blocks(self, tiles: _Tiles) -> int:
        return math.prod(cdiv(self.extents[axis], tiles.get(axis.name, 1)) for axis in self.summary.grid)

    def grown(self, tiles: _Tiles, names: list[str], elements: int) -> _Tiles:
        """Doubles the smallest of `names` while no tile passes `elements`, nor the chip runs short of blocks."""

        def may_double(name: str) -> bool:
            doubled = tiles | {name: 2 * tiles[name]}
            is_busy = self.blocks(doubled) >= min(self.blocks(tiles), _BUSY_BLOCKS * self.summary.target.processors)
            fits = self.largest(doubled) <= max(self.largest(tiles), elements)
            is_narrow = name in self.inner and tiles[name] < _WIDE
            return tiles[name] < self.extents[self.free[name]] and fits and (is_busy or is_narrow)

        while name := min(filter(may_double, names), key=tiles.__getitem__, default=None):
            tiles = tiles | {name: 2 * tiles[name]}
        return tiles


def vector_candidates(summary: KernelSummary, constraints: Schedule, extents: Mapping[Axis, int]) -> Iterator[Schedule]:
    target, growth = summary.target, _Growth(summary, constraints, extents)
    streamed = max(growth.accesses, key=lambda op: math.prod(extents[x] for x in op.accessed_axes), default=None)
    along = streamed and streamed.contiguous_axis
    looped = along if along and along.name in growth.free and along not in summary.grid else None
    written = {axis.name for op in summary.accesses if isinstance(op, Store) for axis in op.accessed_axes}
    if streamed and looped and looped.name not in written and not summary.segments:
        yield _for_sums(growth, looped, streamed.plane.dtype.bits)

    # Where a tile is read along one axis and written or cut into blocks along another, a thread takes a square of it.
    is_square = len({*growth.inner, *(axis.name for axis in summary.segments)}) > 1
    is_packed = len({op.contiguous_axis for op in growth.accesses if op.plane.dtype.bits < 8}) > 1
    share = _PACKED_SHARE if is_packed else _SQUARE_SHARE if is_square else _ROW_SHARE
    share = _SORTED_SHARE if any(op.new.size > share for op in summary.launch.body.find(Sort)) else share
    # Larger blocks merge less often.
    merges = [op for op in summary.accesses if isinstance(op, Store) and op.merge and op.accessed_axes]
    gathers = any(not {*summary.grid} <= {*op.named_axes} for op in merges)
    while share >= _LEAST_SHARE:
        # A loop that one iteration can cover leaves its row in the nearest caches, for a second loop to read again.
        threads = _THREADS * (2 if gathers or (looped and extents[looped] > _THREADS * share) else 1)
        threads = max(threads, power_of_two(growth.largest(growth.least) // share))
        warps = constraints.warps or min(threads // target.lanes, target.warps[-1])
        tiles = growth.least
        for names in growth.inner, list(reversed(growth.free)):
            tiles = growth.grown(tiles, names, warps * target.lanes * share)
        needed = power_of_two(growth.largest(tiles) // target.lanes)
        yield replace(constraints, tiles=tiles, warps=constraints.warps or min(warps, needed))
        share //= 2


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
