"""Splits each reduction into the part within a thread and the part across threads, and sinks that out of loops.

    total = total + cross_thread_reduce(reduce(x))  in a loop    becomes    total = total + reduce(x)

with cross_thread_reduce(total) after it. That also holds where `total` is scaled in each iteration, and for a maximum
or a minimum that the loop doesn't look at. Until then, threads that seem to hold copies hold their own parts of it.
"""

from dataclasses import replace

from tilewright.analysis.folds import find_folds
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Loop, Reduction, is_map, is_zero
from tilewright.ir.planned_ops import CrossThreadReduce, Mask
from tilewright.ir.rewrite import Rewriter, remove_dead
from tilewright.ir.tile import Op, Value
from tilewright.passes.plan import Plan


def split_reductions(launch: Launch, plan: Plan) -> None:
    if not launch.body.find(Reduction):
        return
    for block in launch.body.blocks():
        block.ops = [x for op in block.ops for x in (_split(op) if isinstance(op, Reduction) else [op])]
    edit = Rewriter(launch.body)
    for meeting in launch.body.find(CrossThreadReduce):
        _absorb(meeting, edit)
    remove_dead(launch.body)
    for loop in [op for block in reversed(launch.body.blocks()) for op in block.own(Loop)]:
        for position, fold in enumerate(find_folds(loop)):
            if fold and fold.function in ("max", "min") and len(fold.steps) == 1:
                _sink(loop, position, fold.steps[0].term, fold.function, edit)
            elif is_zero(edit.definitions.get(loop.operands[position])):
                _sink(loop, position, _term(loop, position, edit), "add", edit)


def _split(op: Reduction) -> list[Op]:
    source, spans, total = op.operands[0].register_layout, {op.axis: op.span}, op.result
    meeting = CrossThreadReduce(op.function, source, spans, *source.coarsen(total.constancy).within(spans))
    op.results = [replace(total)]
    meeting.operands, meeting.results, meeting.location = [op.result], [total], op.location
    return [op, meeting]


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
        op.source, op.spans = earlier.source, earlier.spans | op.spans
        op.across, op.kept = op.source.coarsen(op.result.constancy).within(op.spans)


def _term(loop: Loop, position: int, edit: Rewriter) -> Value | None:
    """What an iteration adds to a carried value, if all else that it does with that is to scale it."""
    (body,), term = loop.blocks, None
    running, final = body.parameters[position], body.yields[position]
    while running is not final:
        op, *others = edit.users[running] or [body]
        if others or not is_map(op, "mul", *["add"] * (not term)) or edit.parents[op] is not body:
            return None
        term = next(x for x in op.operands if x is not running) if op.function == "add" else term
        running = op.result
    return term if edit.users[final] == [body] else None


def _sink(loop: Loop, position: int, term: Value | None, function: str, edit: Rewriter) -> None:
    op, total = term and edit.definitions.get(term), loop.results[position]
    if not isinstance(op, CrossThreadReduce) or op.function != function or edit.parents[op] is not loop.blocks[0]:
        return
    is_alike = set(op.result.axes) == set(total.axes) and (function == "add" or op.result.constancy == total.constancy)
    if is_alike and len(edit.users[op.result]) == 1:
        edit.replace_uses(op.result, op.operands[0])
        edit.erase(op)
        loop.results[position] = replace(total)
        edit.insert_after(loop, op.copy([loop.results[position]], [total]))
