"""Tidies the tile IR between passes: hoists scalars out of loops, merges equal operations and drops dead ones."""

from collections.abc import Sequence

from tilewright.ir.dead_code import remove_dead
from tilewright.ir.tile import Axis, Block, Op, Value
from tilewright.passes.plan import Launch, Plan

ELEMENTWISE = ("map", "cast", "decode", "code_dot", "first")
SOURCES = ("constant", "scalar", "index")


def simplify(launch: Launch, plan: Plan) -> None:
    stored = launch.stored()
    for block in reversed(launch.body.blocks()):
        for loop in [op for op in block.ops if op.kind == "loop"]:
            _hoist_scalars(loop, block, stored)
    _merge_equal(launch.body, {}, {}, stored)
    remove_dead(launch.body)


def is_repeatable(op: Op, stored: set[int]) -> bool:
    """Whether `op` gives the same result wherever and however often it runs."""
    if op.kind == "load":
        return op["tensor"].storage not in stored
    return op.kind in (*SOURCES, *ELEMENTWISE, "blockmax", "ahead")


def invariant_scalars(body: Block, axes: Sequence[Axis], stored: set[int]) -> list[Op]:
    """The operations of `body` that give the same scalar for every tile of `axes`."""
    if body.find("bind", "pick"):  # these give variables values that change from iteration to iteration
        return []
    inside, found = set(body.parameters), []
    for op in body.ops:
        used = [op.attrs.get("axis"), *(entry.axis for entry in op.attrs.get("index", ()))]
        varies = any(axis in used for axis in axes) or inside.intersection(op.operands)
        if is_repeatable(op, stored) and not op.result.axes and not varies:
            found.append(op)
        else:
            inside.update(op.results)
    return found


def _hoist_scalars(loop: Op, outer: Block, stored: set[int]) -> None:
    for op in invariant_scalars(loop.blocks[0], [loop["axis"]], stored):
        loop.blocks[0].ops.remove(op)
        outer.ops.insert(outer.ops.index(loop), op)


def _merge_equal(block: Block, seen: dict[object, Value], merged: dict[Value, Value], stored: set[int]) -> None:
    for op in block.ops:
        op.operands = [merged.get(value, value) for value in op.operands]
        for inner in op.blocks:
            # A tile that is kept across a loop costs registers, so there only scalars are shared.
            _merge_equal(inner, {key: value for key, value in seen.items() if not value.axes}, merged, stored)
        if is_repeatable(op, stored):
            attrs = {**op.attrs, "value": repr(op.attrs.get("value"))}  # 0.0 equals -0.0, but isn't it
            key = (op.kind, *op.operands, *attrs.items(), op.result.dtype, frozenset(op.result.axes))
            if op.kind != "constant" or not op.result.axes:
                merged[op.result] = seen.setdefault(key, op.result)
    block.yields = [merged.get(value, value) for value in block.yields]
