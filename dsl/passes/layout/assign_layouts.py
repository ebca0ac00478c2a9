"""Gives every tile in registers a layout. There is no solver, since axes have names.

A tile that depends on a matmul, a reduction or a carried value is *pinned*, and stays where its operands are, or else
in the home of its axes. Any other is *free*: it is recomputed in each layout that a user asks for. Where a pinned tile
is wanted by other threads than hold it, it passes through shared memory, and `explain` says so.
"""

import math
from dataclasses import replace

from tilewright.analysis.boxes import MAX_SWIZZLE, panelled, whole
from tilewright.analysis.default_layouts import DefaultLayouts, followers, packed_axis, relabelled
from tilewright.core.dtypes import BOOL, I32
from tilewright.core.layouts import CTA, REG, Layout, SharedLayout, packed, take, volume
from tilewright.ir.dead_code import remove_dead
from tilewright.ir.tile import Axis, Block, Builder, Op, Value
from tilewright.passes.plan import Launch, Plan
from tilewright.passes.tile.simplify import ELEMENTWISE, SOURCES

_RECOMPUTED = (*SOURCES, *ELEMENTWISE, "load", "read", "relabel", "blockmax")


def assign_layouts(launch: Launch, plan: Plan) -> None:
    _Assignment(launch, plan).visit(launch.body)
    remove_dead(launch.body)


def registers_of(value: Value) -> Layout:
    assert isinstance(value.layout, Layout), f"{value} is not in registers"
    return value.layout


class _Assignment:
    def __init__(self, launch: Launch, plan: Plan) -> None:
        self.launch, self.plan = launch, plan
        self.free: dict[Value, tuple[Op, Block]] = {}
        self.copies: dict[tuple[Value, Layout], Value] = {}
        self.homes = DefaultLayouts(launch, plan.target.lanes)
        self.stores = {op.operands[0]: op for op in launch.body.find("store") if packed_axis(op)}

    def natural(self, axes: tuple[Axis, ...], neighbours: list[Value]) -> Layout:
        """The layout of the first pinned neighbour that has all of `axes`, else their home."""
        pinned = (x.layout for x in neighbours if isinstance(x.layout, Layout) and set(x.axes) == set(axes))
        return next(pinned, None) or self.homes.of(axes)

    def want(self, value: Value, layout: Layout, user: Op, before: list[Op]) -> Value:
        """`value`, held by the threads that hold its elements in `layout`. Conversions are appended to `before`."""
        if isinstance(value.layout, SharedLayout) or not value.axes:
            return value
        layout = layout.project(value.axes)
        if value not in self.free:
            same = registers_of(value).threads == layout.threads
            return value if same else self.convert(value, layout, user, before)
        if (value, layout.threads) not in self.copies:
            op, block = self.free[value]
            source = relabelled(layout, op["new"], op["old"]) if op.kind == "relabel" else layout
            operands = [self.want(operand, source, user, before) for operand in op.operands]
            copy = self.copies[value, layout.threads] = replace(value, layout=layout)
            block.ops.insert(block.ops.index(op), Op(op.kind, operands, [copy], op.location, dict(op.attrs)))
        return self.copies[value, layout.threads]

    def convert(self, value: Value, layout: Layout, user: Op, before: list[Op]) -> Value:
        self.plan.note(user, f"{value.name or 'a tile'} changes layout through shared memory", slow=True)
        build, source = Builder(before, user.location), registers_of(value)
        dtype = I32 if value.dtype == BOOL else value.dtype
        sent = build.cast(value, dtype)
        sent.layout = source
        inner = (layout.of(REG) or source.of(REG) or [whole(value.axes[-1])])[0].axis
        span = math.gcd(MAX_SWIZZLE, inner.size * dtype.bits // 8)
        others = [whole(axis) for axis in value.axes if axis is not inner]
        shared = panelled([whole(inner)], others, dtype, span, max(span, 16))
        tile = build.add("stash", [sent], Value(dtype, value.axes, value.name, shared), asynchronous=False)
        received = build.cast(build.add("read", [tile], Value(dtype, value.axes, value.name, layout)), value.dtype)
        received.layout = layout
        return received

    def visit(self, block: Block) -> None:
        for op in list(block.ops):
            before: list[Op] = []
            is_pinned = any(x.axes and isinstance(x.layout, Layout) for x in op.operands)
            if op.kind in _RECOMPUTED and op.result.axes and not is_pinned:
                self.free[op.result] = op, block
                continue
            layouts = self.place(op)
            op.operands = [self.want(x, layout, op, before) for x, layout in zip(op.operands, layouts, strict=True)]
            at = block.ops.index(op)
            block.ops[at:at] = before
            if op.kind == "cast" and op.result.dtype.bits == 16 and op.result in self.homes.multiplied:
                self.regroup(op, block)

    def regroup(self, rounding: Op, block: Block) -> None:
        """Moves a matmul's rounded result to the threads that should pack it, if it ends as FP4.

        A lane of an accumulator has only one byte of such a row, and this is the point at which the tile is smallest.
        """
        value, after = rounding.result, list[Op]()
        later = followers(block, {value})
        store = next((op for op in block.find("store") if op.operands[0] in later and packed_axis(op)), None)
        if store and (axis := packed_axis(store)) and set(store.accessed_axes) == set(value.axes):
            layout = self.homes.for_packing(store, axis)
            block.substitute({value: self.convert(value, layout, rounding, after)})
            at = block.ops.index(rounding) + 1
            block.ops[at:at] = after

    def place(self, op: Op) -> list[Layout]:
        """Sets the layouts of `op`'s results, and returns those that it wants of its operands."""
        match op.kind:
            case "mma":
                tiling = op["tiling"]
                op.result.layout = tiling.acc
                return [*(layout or Layout() for layout in tiling.operands), *[tiling.acc] * len(op.added)]
            case "grid" | "loop" | "if":
                return self.place_control(op)
            case "exchange":
                layout = self.natural(op.operands[0].axes, op.operands)
                share = self.shared_out(layout)
                self.homes.move(op.operands[0].axes, share)
                for result in op.results:
                    result.layout = share
                return [layout] * len(op.operands)
            case "stash":
                (tile,) = op.operands
                held = tile.layout if isinstance(tile.layout, Layout) else None
                layout = op.attrs.get("layout") or held or self.homes.coalesced(tile.axes)
                return [self.homes.stashable(layout, op.result)]
            case "reduce" | "relabel":
                layout = self.natural(op.operands[0].axes, op.operands)
                is_sum = op.kind == "reduce"
                op.result.layout = (
                    layout.project(op.result.axes) if is_sum else relabelled(layout, op["old"], op["new"])
                )
                return [layout]
            case "store":
                layout = op.attrs["layout"] = self.homes.storable(self.natural(op.accessed_axes, op.operands), op)
            case "fetch" | "bind" | "pick":
                layout = Layout()
            case _:
                layout = self.homes.storable(self.natural(op.result.axes, op.operands), self.stores.get(op.result))
                layout = op.result.layout = layout.project(op.result.axes)
        return [layout] * len(op.operands)

    def place_control(self, op: Op) -> list[Layout]:
        if op.kind == "loop":
            for initial, parameter, result in zip(op.operands, op.blocks[0].parameters, op.results, strict=True):
                parameter.layout = result.layout = self.natural(parameter.axes, [initial])
        for block in op.blocks:
            self.visit(block)
        for i, result in enumerate(op.results):
            layout = result.layout = result.layout or self.natural(result.axes, [b.yields[i] for b in op.blocks])
            assert isinstance(layout, Layout)
            for block in op.blocks:
                block.yields[i] = self.want(block.yields[i], layout, op, block.ops)
        return [registers_of(result) for result in op.results] if op.kind == "loop" else [Layout()] * len(op.operands)

    def shared_out(self, layout: Layout) -> Layout:
        """`layout` with its last registers dealt to the blocks of the cluster."""
        blocks = self.launch.split_k
        own, dealt = take(layout.of(REG), layout.registers // blocks)
        if volume(dealt) != blocks or volume(own) % 4:
            fact = f"A thread's {layout.registers} sums can't be dealt to split_k={blocks} blocks in fours."
            raise self.plan.refuse(fact, "Use a smaller split_k or a larger tile.")
        return Layout([*layout.threads.digits, *own, *packed(dealt, CTA)])
