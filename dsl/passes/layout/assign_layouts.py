"""Gives every tile in registers a layout. There is no solver, since axes have names.

A tile that depends on a matmul, a reduction or a carried value is *anchored*. It stays where its operands are, or else
has the default layout of its axes. Any other is *rematerialized*: computed in each layout that a user asks for. Where
an anchored tile is wanted by other threads than hold it, it passes through shared memory, and `explain` says so.
"""

import math
from dataclasses import replace

from tilewright.analysis.axes import segments_along
from tilewright.analysis.boxes import panelled, whole
from tilewright.analysis.default_layouts import DefaultLayouts, followers, packed_axis, relabelled
from tilewright.analysis.folds import find_folds
from tilewright.analysis.moves import after_slice, after_sort, before_slice, within_warps
from tilewright.core.dtypes import BOOL, I32
from tilewright.core.layouts import CTA, MAX_SWIZZLE, REG, Layout, packed, take, volume
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, BlockMax, Branch, Cast, Gather, Grid, Loop, Pick, Reduce, Relabel, Slice, Store
from tilewright.ir.planned_ops import (
    AsyncLoad,
    ClearEdge,
    ClusterReduce,
    LocalLoad,
    LocalStore,
    Mma,
    PrefixSum,
    SortKeys,
    View,
)
from tilewright.ir.rewrite import Builder, remove_dead
from tilewright.ir.tile import Axis, Block, Op, Value
from tilewright.passes.plan import Plan, Slow

_MOST_UNUSED = 4


def assign_layouts(launch: Launch, plan: Plan) -> None:
    (assignment := _Assignment(launch, plan)).visit(launch.body)
    for block, pieces in assignment.pieces.items():
        block.ops = [op for piece in pieces for op in piece]
    remove_dead(launch.body)
    for op in launch.body.find(BlockMax, Relabel):
        for axis, length in segments_along([op]).items():
            if not all(x.register_layout.keeps_blocks(axis, length) for x in (*op.operands, op.result)):
                fact = f"{launch.warps} warps would share {axis}={axis.size} so that blocks of {length} straddle them."
                raise plan.refuse(fact, "Use a tile that is a power of two, or fewer warps.")


def _takes_most(op: Op) -> bool:
    """Whether it is a slice so large that a thread may as well compute all of its operand's share."""
    return (
        isinstance(op, Slice)
        and op.old is not None
        and 1 <= op.old.size / (op.new.size if op.new else 1) <= _MOST_UNUSED
    )


def _reduced_axes(loop: Loop) -> list[tuple[Axis, ...]]:
    """For each carried value that only gathers reductions, the axes of the tile that is reduced.

    Held as that tile is, it needs no conversion until the loop ends.
    """
    reduced = {op.result: op.operands[0].axes for op in loop.blocks[0].find(Reduce)}
    terms = (fold.steps[0].term if fold else None for fold in find_folds(loop, nested=True))
    return [reduced.get(term, ()) if term else () for term in terms]


class _Assignment:
    def __init__(self, launch: Launch, plan: Plan) -> None:
        self.launch, self.plan = launch, plan
        self.rematerialized: dict[Value, tuple[Op, list[Op]]] = {}  # each with the copies that take its place
        self.pieces: dict[Block, list[list[Op]]] = {}  # what each operation of a block becomes
        self.moved: dict[Value, Value] = {}
        self.copies: dict[tuple[Value, Layout], Value] = {}
        self.defaults = DefaultLayouts(launch, plan.target.lanes)
        self.stores = {op.operands[0]: op for op in launch.body.find(Store) if packed_axis(op)}

    def natural(self, axes: tuple[Axis, ...], neighbours: list[Value]) -> Layout:
        """The layout of the first anchored neighbour that has all of `axes`, else their default."""
        anchored = (x.layout for x in neighbours if isinstance(x.layout, Layout) and set(x.axes) == set(axes))
        return next(anchored, None) or self.defaults.of(axes)

    def want(self, value: Value, layout: Layout, user: Op, before: list[Op]) -> Value:
        """`value`, held by the threads that hold its elements in `layout`. Conversions are appended to `before`."""
        if value.is_shared or not value.axes:
            return value
        layout = layout.project(value.axes)
        if value not in self.rematerialized:
            same = value.register_layout.threads == layout.threads
            return value if same else self.convert(value, layout, user, before)
        if (value, layout.threads) not in self.copies:
            op, copies = self.rematerialized[value]
            source = relabelled(layout, op.new, op.old) if isinstance(op, Relabel) else layout
            source = before_slice(layout, op) if isinstance(op, Slice) else source
            operands = [self.want(operand, source, user, before) for operand in op.operands]
            copy = self.copies[value, layout.threads] = replace(value, layout=layout)
            copies.append(op.copy(operands, [copy]))
        return self.copies[value, layout.threads]

    def convert(self, value: Value, layout: Layout, user: Op, before: list[Op]) -> Value:
        self.plan.note(user, f"{value.name or 'a tile'} changes layout through shared memory", slow=Slow.OTHER)
        build, source = Builder(before, user.location), value.register_layout
        dtype = I32 if value.dtype == BOOL else value.dtype
        sent = build.cast(value, dtype)
        sent.layout = source
        inner = (layout.of(REG) or source.of(REG) or [whole(value.axes[-1])])[0].axis
        span = math.gcd(MAX_SWIZZLE, inner.size * dtype.bits // 8)
        others = [whole(axis) for axis in value.axes if axis is not inner]
        shared = panelled([whole(inner)], others, dtype, span, max(span, 16))
        tile = build.add(LocalStore(), [sent], Value(dtype, value.axes, value.name, shared))
        received = build.cast(build.add(LocalLoad(), [tile], Value(dtype, value.axes, value.name, layout)), value.dtype)
        received.layout = layout
        return received

    def visit(self, block: Block) -> None:
        pieces = self.pieces.setdefault(block, [])
        for op in block.ops:
            pieces.append(own := list[Op]())
            op.operands = [self.moved.get(x, x) for x in op.operands]
            if op.is_fused or isinstance(op, AsyncLoad | View):  # a copy's positions have the layout of its engine
                own.append(op)
                continue
            is_anchored = any(x.axes and isinstance(x.layout, Layout) for x in op.operands)
            if (op.is_rematerializable or _takes_most(op)) and op.result.axes and not is_anchored:
                self.rematerialized[op.result] = op, own
                continue
            layouts = self.place(op)
            op.operands = [self.want(x, layout, op, own) for x, layout in zip(op.operands, layouts, strict=True)]
            own.append(op)
            if isinstance(op, Cast) and op.result.dtype.bits == 16 and op.result in self.defaults.multiplied:
                self.regroup(op, block, own)
        block.yields = [self.moved.get(x, x) for x in block.yields]
        pieces.append([])  # for what its yields need

    def regroup(self, rounding: Op, block: Block, after: list[Op]) -> None:
        """Moves a matmul's rounded result to the threads that should pack it, if it ends as FP4.

        A lane of an accumulator has only one byte of such a row, and this is the point at which the tile is smallest.
        """
        value, later = rounding.result, followers(block, {rounding.result})
        store = next((op for op in block.find(Store) if op.operands[0] in later and packed_axis(op)), None)
        if store and (axis := packed_axis(store)) and set(store.accessed_axes) == set(value.axes):
            self.moved[value] = self.convert(value, self.defaults.for_packing(store, axis), rounding, after)

    def place(self, op: Op) -> list[Layout]:
        """Sets the layouts of `op`'s results, and returns those that it wants of its operands."""
        match op:
            case Mma(tiling):
                op.result.layout = tiling.acc
                added = tiling.acc.with_registers([*tiling.acc.of(REG), whole(tiling.k)])  # a factor may run along K
                return [*(layout or Layout() for layout in tiling.operands), *[added] * len(op.added)]
            case Grid() | Loop() | Branch():
                return self.place_control(op)
            case ClusterReduce():
                layout = self.natural(op.operands[0].axes, op.operands)
                share = self.shared_out(layout)
                self.defaults.move(op.operands[0].axes, share)
                for result in op.results:
                    result.layout = share
                return [layout] * len(op.operands)
            case LocalStore():
                (tile,) = op.operands
                held = tile.layout if isinstance(tile.layout, Layout) else None
                layout = op.layout or held or self.defaults.coalesced(tile.axes)
                return [self.defaults.locally_storable(layout, op.result)]
            case Reduce():
                layout = self.natural(op.operands[0].axes, op.operands)
                op.result.layout = layout.project(op.result.axes)
            case Relabel(old, new):
                layout = self.natural(op.operands[0].axes, op.operands)
                op.result.layout = relabelled(layout, old, new)
            case Slice():
                layout = within_warps(self.natural(op.operands[0].axes, op.operands), op)
                op.result.layout = after_slice(layout, op)
            case Gather():
                layout = op.result.layout = self.natural(op.result.axes, op.operands[1:])
                return [self.natural(op.operands[0].axes, op.operands), layout]
            case SortKeys() | PrefixSum():
                layout = self.natural(op.operands[0].axes, op.operands)
                for result in op.results:
                    result.layout = after_sort(layout, op) if isinstance(op, SortKeys) else layout.project(result.axes)
            case Store():
                layout = op.layout = self.defaults.storable(self.natural(op.accessed_axes, op.operands), op)
            case ClearEdge() | Bind() | Pick():
                layout = Layout()
            case _:
                layout = self.defaults.storable(self.natural(op.result.axes, op.operands), self.stores.get(op.result))
                layout = op.result.layout = layout.project(op.result.axes)
        return [layout] * len(op.operands)

    def place_control(self, op: Op) -> list[Layout]:
        if isinstance(op, Loop):
            carried = zip(op.operands, op.blocks[0].parameters, op.results, _reduced_axes(op), strict=True)
            for initial, parameter, result, axes in carried:
                if initial in self.rematerialized and {*axes} > {*parameter.axes}:
                    parameter.layout = result.layout = self.defaults.of(axes).project(parameter.axes)
                else:
                    parameter.layout = result.layout = self.natural(parameter.axes, [initial])
        for block in op.blocks:
            self.visit(block)
        for i, result in enumerate(op.results):
            layout = result.layout = result.layout or self.natural(result.axes, [b.yields[i] for b in op.blocks])
            assert isinstance(layout, Layout)
            for block in op.blocks:
                block.yields[i] = self.want(block.yields[i], layout, op, self.pieces[block][-1])
        return [x.register_layout for x in op.results] if isinstance(op, Loop) else [Layout()] * len(op.operands)

    def shared_out(self, layout: Layout) -> Layout:
        """`layout` with its last registers dealt to the blocks of the cluster. Too few to deal all go to the first."""
        blocks = self.launch.split_k
        if layout.registers < 4 * blocks and layout.registers % 4 == 0:
            return layout
        own, dealt = take(layout.of(REG), layout.registers // blocks)
        if volume(dealt) != blocks or volume(own) % 4:
            fact = f"A thread's {layout.registers} accumulators can't be dealt to split_k={blocks} blocks in fours."
            raise self.plan.refuse(fact, "Use a smaller split_k or a larger tile.")
        return Layout([*layout.threads.digits, *own, *packed(dealt, CTA)])
