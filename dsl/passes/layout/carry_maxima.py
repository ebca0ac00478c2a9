"""Lets each thread keep its part of a tensor's maximum from one work item to the next, where a block takes many.

    top.at[0].max(cross_thread_reduce(reduce(x)))  in each item  becomes  running = max(running, reduce(x))

and each warp merges its own after the last item. So warps never meet for it. No bit changes, as a maximum has no order.
"""

from tilewright.analysis.folds import find_grid_folds
from tilewright.core.dtypes import F32
from tilewright.ir.launch import Launch
from tilewright.ir.planned_ops import AsyncLoad, CrossThreadReduce
from tilewright.ir.rewrite import Rewriter
from tilewright.passes.plan import Plan


def carry_maxima(launch: Launch, plan: Plan) -> None:
    if not (launch.is_specialized and launch.body.find(AsyncLoad) and launch.split_k == 1):
        return
    edit = Rewriter(launch.body)
    for store in (op for op in find_grid_folds(launch.body) if op.merge == "max" and op.plane.dtype == F32):
        top = edit.definitions.get(store.operands[0])
        if isinstance(top, CrossThreadReduce) and top.function == "max" and edit.users[top.result] == [store]:
            edit.replace_uses(top.result, top.operands[0])
            edit.erase(top)
            store.is_carried = True
