"""Runs a loop over a whole axis that is too long for a block's registers, such as a row of logits.

    top = x[m, :].max(1)                becomes     for whole: top = maximum(top, x[m, whole].max(1))
    y[m, :] = x[m, :] - top[:, None]                for whole: y[m, whole] = x[m, whole] - top[:, None]

Each reduction along it and each store gets a loop, which computes its tiles again from their loads. The axis then has
a size in the schedule, as any other has.
"""

from tilewright.analysis.axes import axes_in
from tilewright.analysis.whole_sizes import short_rows
from tilewright.core.integers import power_of_two
from tilewright.ir.functions import neutral
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Elementwise, Load, Loop, Reduce, Source, Store
from tilewright.ir.rewrite import Builder, Rewriter, clone, remove_dead
from tilewright.ir.tile import Axis, Block, Op, Value, joined_axes
from tilewright.passes.plan import Plan
from tilewright.targets import Target

_SHARE, _SPARE = 32, 32  # a thread's elements of each tile, and its registers for all else
_LONGEST = 2**15  # that share for each thread of the largest block
_SHORTEST = 2**13  # up to which more warps bring more registers


def loop_long_axes(launch: Launch, plan: Plan) -> None:
    for axis in [axis for axis in axes_in(launch.body) if axis.whole and _is_too_long(axis, launch, plan.target)]:
        ops = [op for op in launch.body.walk() if axis in (*joined_axes([*op.operands, *op.results]), *op.named_axes)]
        if not (_are_streamed(ops, launch.body) and all(x.parent is not axis for x in axes_in(launch.body))):
            continue
        edit = Rewriter(launch.body)
        for sink in (op for op in ops if axis not in joined_axes(op.results)):
            _loop(sink, axis, edit)
        remove_dead(launch.body)


def _is_too_long(axis: Axis, launch: Launch, target: Target) -> bool:
    """Whether the tiles that must outlast a reduction along it would spill, in the block that it calls for."""
    if not _SHORTEST < axis.extent.low <= _LONGEST:
        return axis.extent.low > _LONGEST
    size = power_of_two(axis.extent.low)
    warps = min(target.warps[-1], size // (_SHARE * target.lanes))
    live, most = set[Value](), 0
    for op in reversed(launch.body.walk()):
        most = max(most, len(live) * (isinstance(op, Reduce) and op.axis is axis))
        live = live.difference(op.results) | {value for value in op.operands if axis in value.axes}
    words = most * short_rows(launch).get(axis, size) // (warps * target.lanes)
    return words + _SPARE > target.register_limit(warps)


def _are_streamed(ops: list[Op], body: Block) -> bool:
    """Whether they can run later, and again. The last may overwrite what they load."""
    if not all(isinstance(op, Source | Elementwise | Load | Reduce | Store) for op in ops):
        return False
    loads = [op for op in ops if isinstance(op, Load)]
    clashes = [(x, y) for x in loads for y in body.find(Store) if x.tensor.storage == y.tensor.storage]
    is_looped = any(ops[-1] in loop.walk() for loop in body.find(Loop))
    return all(y is ops[-1] and x.same_elements(y) and not (is_looped or x.positions) for x, y in clashes)


def _loop(sink: Op, axis: Axis, edit: Rewriter) -> None:
    recipe, outside = dict[Op, None](), list[Value]()

    def visit(op: Op) -> None:
        for value in op.operands:
            if axis not in value.axes:
                outside.append(value)
            elif edit.definitions[value] not in recipe:
                visit(edit.definitions[value])
        recipe[op] = None

    visit(sink)
    own = Axis(axis.name, axis.extent)
    others = {x: x for op in recipe for x in (*joined_axes([*op.operands, *op.results]), *op.named_axes)}
    body = clone(Block(list(recipe)), {**others, **{x: x for x in outside}, axis: own})
    loop = Loop(own, blocks=[body])
    with edit.replacing(sink) as build:
        starts = []
        if isinstance(sink, Reduce):
            total = sink.result
            starts = [build.constant(neutral(sink.function, total.dtype), total.dtype, total.axes)]
            body.parameters = [Value(total.dtype, total.axes, total.name)]
            body.yields = [Builder(body.ops, sink.location).map(sink.function, *body.parameters, body.ops[-1].result)]
        build.effect(loop, starts)
