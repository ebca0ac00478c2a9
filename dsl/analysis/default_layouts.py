"""The default layout of each set of axes: where a tile goes when nothing else decides.

It is that of a matrix instruction's accumulator, or a projection of a larger default, or else the one that coalesces
the widest access while keeping together what one thread must quantize or pack.
"""

from dataclasses import replace

from tilewright.analysis.moves import for_sorting
from tilewright.analysis.vectors import WIDEST_BITS, best_width, coalesced
from tilewright.core.layouts import BIT, REG, Layout, take
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, BlockMax, Load, Reduce, Relabel, Store
from tilewright.ir.planned_ops import AsyncLoad, DotCodes, Mma, PrefixSum, SortKeys
from tilewright.ir.tile import Axis, Block, Value

_SQUARE = 8  # a thread's elements along a tile's second axis, where it is read or written along both
_PACKED_LENGTH = 16  # a thread's codes along its first axis, where it is packed along both


def relabelled(layout: Layout, old: tuple[Axis, ...], new: tuple[Axis, ...]) -> Layout:
    """The same elements in the same places, under the axes `new`."""
    digits = [digit for digit in layout.digits if digit.axis not in old]
    if len(old) == 2:
        digits += [replace(d, axis=new[0], weight=d.weight * old[0].segment) for d in layout.along(old[0])]
        return Layout([*digits, *(replace(d, axis=new[0]) for d in layout.along(old[1]))])
    within, segments = take(layout.along(old[0]), new[-1].size)
    digits += [replace(d, axis=new[0], weight=d.weight // new[0].segment) for d in segments]
    return Layout([*digits, *(replace(d, axis=new[-1]) for d in within)])


def packed_axis(access: Access) -> Axis | None:
    """The axis along which two elements share a byte."""
    plane = access.plane
    return access.dimensions.get(plane.atom.of(BIT)[0].axis) if plane.dtype.bits < 8 else None


def followers(block: Block, sources: set[Value]) -> set[Value]:
    """The sources, and what is computed from them."""
    found = set(sources)
    for op in block.walk():
        if found.intersection(op.operands):
            found.update(op.results)
    return found


def _has_pairs(layout: Layout, axis: Axis) -> bool:
    return any(digit.unit == REG and digit.weight == 1 for digit in layout.along(axis))


def _say(access: Access) -> tuple[bool, int, int, int, bool]:
    """Of those that can move 16 bytes at once, the one with the widest elements decides. A narrow one only follows."""
    bits, width, is_store = access.plane.dtype.bits, best_width(access), isinstance(access, Store)
    is_full, is_merge = width * bits == WIDEST_BITS, isinstance(access, Store) and bool(access.merge)
    return is_full and not is_merge, bits * is_full, width, bits, is_store


class DefaultLayouts:
    def __init__(self, launch: Launch, lanes: int) -> None:
        body, self._threads = launch.body, (lanes, launch.warps)
        self._layouts: dict[frozenset[Axis], Layout] = {}
        matmuls, loads = body.find(Mma), {op.result: op for op in body.find(Load)}
        for mma in matmuls:
            self._layouts.setdefault(frozenset(mma.result.axes), mma.tiling.acc)
        for op in body.find(DotCodes):  # a thread must hold whole segments
            layout = coalesced(op.result.axes, loads[op.operands[0]], *self._threads, {op.axis: op.segment})
            self._layouts[frozenset(op.result.axes)] = layout
        self.multiplied = followers(body, {op.result for op in matmuls})
        # What follows a matmul stays in its layout, and so has no say in any other.
        self._accesses = [op for op in body.find(Access) if self.multiplied.isdisjoint(op.operands)]
        self._blocked = [op.axis for op in body.find(BlockMax) if self.multiplied.isdisjoint(op.operands)]
        self._relabels = body.find(Relabel)
        for keys, axis in ((op.operands[0], op.axis) for op in body.find(SortKeys)):
            self._layouts.setdefault(frozenset(keys.axes), for_sorting(self.coalesced(keys.axes), axis))
        # Tiles that only feed a matmul have layouts of their own, and are no guide to those of smaller tiles.
        rooted = [op.operands[0].axes for op in body.find(Reduce, PrefixSum)]
        rooted += [op.accessed_axes for op in body.find(Store)]
        for axes in sorted(rooted, key=len, reverse=True):
            self.of(axes)

    def of(self, axes: tuple[Axis, ...]) -> Layout:
        key = frozenset(axes)
        if key not in self._layouts:
            larger = next((layout for others, layout in self._layouts.items() if key < others), None)
            self._layouts[key] = larger.project(axes) if larger else self.coalesced(axes)
        return self._layouts[key]

    def move(self, axes: tuple[Axis, ...], layout: Layout) -> None:
        """Makes `layout` the default for `axes` from now on, and the source of every other."""
        self._layouts = {frozenset(axes): layout}

    def coalesced(self, axes: tuple[Axis, ...]) -> Layout:
        for split in (op for op in self._relabels if set(op.result.axes) == set(axes) and len(op.new) == 2):
            return relabelled(self.of(split.operands[0].axes), split.old, split.new)
        accesses = [op for op in self._accesses if all(x.size == 1 for x in {*op.accessed_axes} ^ {*axes})]
        dense = [op for op in accesses if op.plane is op.tensor.data and op.contiguous_axis]
        dense = [op for op in dense if not isinstance(op, AsyncLoad)] or dense  # shared memory forgives more
        widest = max(dense, key=_say, default=None)
        pairs = dict.fromkeys(axis for op in accesses if isinstance(op, Store) and (axis := packed_axis(op)))
        together = dict.fromkeys(pairs, _PACKED_LENGTH if len(pairs) > 1 else 2)
        for axis in *(op.contiguous_axis for op in dense), *self._blocked:
            if axis and axis in axes and not (widest and axis is widest.contiguous_axis):
                together[axis] = _SQUARE
        return coalesced(axes, widest, *self._threads, together)

    def for_packing(self, store: Store, axis: Axis) -> Layout:
        return coalesced(store.accessed_axes, store, *self._threads, {axis: 2})

    def storable(self, layout: Layout, store: Store | None) -> Layout:
        """`layout`, unless the store packs two elements in a byte and different threads would hold them."""
        axis = store and packed_axis(store)
        return layout if not store or not axis or _has_pairs(layout, axis) else self.for_packing(store, axis)

    def locally_storable(self, layout: Layout, shared: Value) -> Layout:
        """As `storable`, for a tile that goes to shared memory."""
        if shared.dtype.bits >= 8 or _has_pairs(layout, axis := shared.shared_layout.bits.of(BIT)[0].axis):
            return layout
        others = (other for other in shared.axes if other is not axis)
        return coalesced((*others, axis), None, *self._threads, {axis: 2})
