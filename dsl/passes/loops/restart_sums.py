"""Starts a sum of reductions from zero, and adds its real start after the loop.

    total = bias[m]                               total = 0
    for k: total += x[m, k].sum(1)    becomes     for k: total += x[m, k].sum(1)
                                                  total = bias[m] + total

Only a sum that starts from zero lets each thread keep its own part until the loop ends. An outer loop's sum or extreme
is restarted in an inner one likewise, so that threads meet once after the whole nest.
"""

from dataclasses import replace

from tilewright.analysis.folds import find_folds
from tilewright.ir.functions import neutral
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Loop, Reduce, is_zero
from tilewright.ir.rewrite import Rewriter
from tilewright.passes.plan import Plan


def restart_sums(launch: Launch, plan: Plan) -> None:
    edit = Rewriter(launch.body)
    reductions = {op.result: op.function for op in launch.body.find(Reduce)}
    for loop in reversed(launch.body.find(Loop)):
        for position, fold in enumerate(find_folds(loop)):
            if not fold or len(fold.steps) > 1 or not (term := fold.steps[0].term):
                continue
            start, total = loop.operands[position], loop.results[position]
            is_free = is_zero(edit.definitions.get(start)) if fold.function == "add" else start in edit.definitions
            if reductions.get(term) != fold.function or is_free:
                continue
            with edit.before(loop) as build:
                nothing = build.constant(neutral(fold.function, start.dtype), start.dtype, start.axes)
            edit.set_operands(loop, [nothing if i == position else x for i, x in enumerate(loop.operands)])
            edit.set_results(loop, [(own := replace(total)) if x is total else x for x in loop.results])
            with edit.after(loop) as build:
                build.map(fold.function, start, own)
                build.ops[-1].results = [total]
            reductions[own] = fold.function
