"""Splits each reduction into the part within a thread and the part across threads, and sinks that out of loops.

    total = total + cross_thread_reduce(reduce(x))  in a loop    becomes    total = total + reduce(x)

with cross_thread_reduce(total) after it. Until then, threads that seem to hold copies hold their own parts of the sum.
"""

from dataclasses import replace

from tilewright.analysis.folds import find_folds
from tilewright.core.layouts import Layout
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Loop, Reduction, is_map, is_zero
from tilewright.ir.planned_ops import CrossThreadReduce, Mask
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Axis, Value
from tilewright.passes.plan import Plan


def split_reductions(launch: Launch, plan: Plan) -> None:
    if not (reductions := launch.body.find(Reduction)):
        return
    edit = Rewriter(launch.body)
    for op in reductions:
        total, (value,) = op.result, op.operands
        edit.set_results(op, [replace(total)])
        with edit.after(op) as build:
            build.add(_meeting(op.function, value.register_layout, {op.axis: op.span}, total), op.results, total)
    for meeting in launch.body.find(CrossThreadReduce):
        _absorb(meeting, edit)
    for loop in [op for block in reversed(launch.body.blocks()) for op in block.own(Loop)]:
        for position, fold in enumerate(find_folds(loop)):
            if fold and len(fold.steps) == 1 and is_map(fold.steps[0].op, "add"):
                _sink(loop, position, fold.steps[0].term, edit)


def _meeting(function: str, source: Layout, spans: dict[Axis, int], result: Value) -> CrossThreadReduce:
    return CrossThreadReduce(function, source, spans, *source.coarsen(result.constancy).within(spans))


def _absorb(op: CrossThreadReduce, edit: Rewriter) -> None:
    """Where one reduction feeds another of its kind, threads meet only once, after both."""
    user = edit.definitions[op.operands[0]]
    earlier = edit.definitions.get(user.operands[0])
    if isinstance(earlier, Mask) and earlier.reduction == op.function and len(edit.users[earlier.result]) == 1:
        user, earlier = earlier, edit.definitions.get(earlier.operands[1])
    if not isinstance(earlier, CrossThreadReduce) or edit.parents[earlier] is not edit.parents[op]:
        return
    if edit.users[earlier.result] == [user] and earlier.function == op.function and not {*earlier.spans} & {*op.spans}:
        edit.replace_uses(earlier.result, earlier.operands[0])
        edit.erase(earlier)
        with edit.replacing(op) as build:
            build.effect(_meeting(op.function, earlier.source, earlier.spans | op.spans, op.result), op.operands)


def _sink(loop: Loop, position: int, term: Value | None, edit: Rewriter) -> None:
    op, total = term and edit.definitions.get(term), loop.results[position]
    if not isinstance(op, CrossThreadReduce) or op.function != "add" or edit.parents[op] is not loop.blocks[0]:
        return
    starts_at_zero = is_zero(edit.definitions.get(loop.operands[position]))
    if starts_at_zero and len(edit.users[op.result]) == 1 and set(op.result.axes) == set(total.axes):
        edit.replace_uses(op.result, op.operands[0])
        edit.erase(op)
        loop.results[position] = replace(total)
        edit.insert_after(loop, op.copy([loop.results[position]], [total]))
