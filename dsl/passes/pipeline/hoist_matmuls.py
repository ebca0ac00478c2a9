"""Orders a loop whose matmuls feed each other, but share a copied tile or a carried value and so can't be skewed.

The matmuls that need no other's result start first, so that the later of them run beside the threads' work. Then all
the results are rounded, which frees their registers, before the remaining matmuls start.
"""

from tilewright.analysis.dependences import Dependences, find_chains
from tilewright.core.dtypes import F32
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Cast, Load, Pick
from tilewright.ir.planned_ops import Barrier, Mma, Stage
from tilewright.ir.tile import Op
from tilewright.passes.plan import Plan


def hoist_matmuls(launch: Launch, plan: Plan) -> None:
    stored = launch.stored()
    for loop in find_chains(launch.body):
        (body,), graph = loop.blocks, Dependences(loop.blocks[0])
        is_rigid = any(op.blocks or isinstance(op, Stage | Pick | Barrier) for op in body.ops)
        if is_rigid or not all(op.is_repeatable(stored) for op in body.own(Load)):
            continue
        mmas = body.own(Mma)
        later = graph.after(op.result for op in mmas)
        first = [op for op in mmas if op not in later and not op.added and plan.schedule.overlap is not False]
        roundings = [op for op in graph.before(x for x in mmas if x in later) if _is_rounding(op)]
        roundings.sort(key=lambda op: -len(later.intersection(graph.before([op]))))  # whose inputs end first
        order = [x for op in (*body.own(Bind), *first, *roundings) for x in graph.before([op])]
        body.ops = list(dict.fromkeys([*order, *body.ops]))


def _is_rounding(op: Op) -> bool:
    return isinstance(op, Cast) and op.operands[0].dtype == F32 and op.result.dtype.bits < 32
