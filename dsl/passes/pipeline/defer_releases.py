"""Leaves asynchronous matmuls running from one iteration into the next, where a loop only folds them.

    for k: acc = mma(a, b, acc); release      becomes      for k: acc = mma(a, b, acc)
                                                                  await the one before; release_kept slot; slot = keep
                                                           await acc; release_kept slot

So the wait and the release are a second stage of the loop. It needs no prologue, since the first token is of no slot.
The token passes through all the loops of a nest.
"""

from dataclasses import replace

from tilewright.analysis.dependences import first_to_use
from tilewright.analysis.folds import find_folds
from tilewright.analysis.nests import nest_around
from tilewright.core.dtypes import I32
from tilewright.core.layouts import Layout
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Constant, Loop
from tilewright.ir.planned_ops import NO_SLOT, AsyncLoad, Await, Keep, LocalLoad, Mma, Release, ReleaseKept, View
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan


def defer_releases(launch: Launch, plan: Plan) -> None:
    for loop in launch.body.find(Loop) if plan.stages(launch) != 1 else ():
        if loop.blocks[0].own(Release) and _may_run_on(loop, edit := Rewriter(launch.body)):
            _defer(nest_around(loop, launch.body), edit, launch.warps * plan.target.lanes)


def _may_run_on(loop: Loop, edit: Rewriter) -> bool:
    (body,), folded = loop.blocks, {op for fold in find_folds(loop) if fold for op in fold.mmas}
    mmas, inside = body.find(Mma), body.definitions()

    def is_undisturbed(mma: Mma) -> bool:
        """Registers of a running matmul must not be refilled. Those that are computed a subtile at a time aren't."""
        a, b, *_ = mma.multiplied
        stays = all(isinstance(inside.get(x), AsyncLoad | View | None) for x in (a, b) if x.is_shared)
        return mma in folded and mma.is_asynchronous and stays and (a.is_shared or mma.cuts > 1)

    return bool(mmas) and all(map(is_undisturbed, mmas))


def _defer(nest: list[Loop], edit: Rewriter, threads: int) -> None:
    (body,), outermost = nest[0].blocks, nest[-1]
    first, sums = body.own(Mma)[0], [i for i, fold in enumerate(find_folds(nest[0])) if fold and fold.mmas]
    if first.cuts > 1:  # the slots are free as soon as its first subtile has been issued
        rest = first.copy([*first.multiplied, partial := replace(first.result)], first.results)
        first.subtiles, rest.subtiles = first.subtiles[:1], first.subtiles[1:]
        edit.set_results(first, [partial])
        edit.insert_after(first, rest)
    with edit.before(outermost) as before, edit.after(first) as during, edit.after(outermost) as after:
        during.effect(Await(pending=1, is_read=False), [body.parameters[i] for i in sums])
        after.effect(Await(pending=0), [outermost.results[i] for i in sums])
        for release in body.own(Release):
            token, ring = Value(I32, name="kept", layout=Layout()), release.ring
            # An arrival can't overtake a load whose value has been used.
            loads = [
                op for op in body.find(LocalLoad) if getattr(edit.definitions[op.operands[0]], "ring", None) is ring
            ]
            needs_fence = not all(first_to_use(op.result, body, edit.users, threads) for op in loads)
            edit.erase(release)
            final = Builder(body.ops, release.location).add(Keep(ring, release.side, needs_fence), [], replace(token))
            start = before.add(Constant(NO_SLOT), [], replace(token))
            for loop in nest:
                loop.blocks[0].parameters.append(replace(token))
                loop.blocks[0].yields.append(final)
                loop.results.append(final := replace(token))
            for loop in reversed(nest):
                loop.operands.append(start)
                start = loop.blocks[0].parameters[-1]
            during.effect(ReleaseKept(ring), [start])
            after.effect(ReleaseKept(ring), [final])
