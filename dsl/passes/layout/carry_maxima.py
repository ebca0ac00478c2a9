"""Lets each thread keep its part of a tensor's maximum from one work item to the next, where a block takes many.

    top.at[0].max(combine(reduce(x)))  in each item    becomes    running = max(running, reduce(x))

and each warp merges its own after the last item. So warps never meet for it. No bit changes, as a maximum has no order.
"""

from tilewright.core.dtypes import F32
from tilewright.ir.tile import Op, Value
from tilewright.passes.plan import Launch, Plan


def carry_maxima(launch: Launch, plan: Plan) -> None:
    takes_many = plan.target.engine.has_role and launch.body.find("fetch") and launch.split_k == 1
    if not takes_many or not any(store["merge"] == "max" for store in launch.body.find("store")):
        return
    definitions, users, met = launch.body.definitions(), launch.body.users(), set[Op]()
    seen = [op for op in launch.body.find("load", "fetch", "store") if op.attrs.get("merge") != "max"]
    others = {(op["tensor"], op["plane"], op["index"]): op for op in seen}.values()
    for store in launch.body.find("store"):
        if not _can_wait(store, definitions) or any(op.may_overlap(store) for op in others):
            continue
        combine = definitions.get(store.operands[0])
        if combine and combine.kind == "combine" and combine["function"] == "max" and users[combine.result] == [store]:
            met.add(combine)
            store.operands[0], store.attrs["carried"] = combine.operands[0], True
    for block in launch.body.blocks():
        block.ops = [op for op in block.ops if op not in met]


def _can_wait(store: Op, definitions: dict[Value, Op]) -> bool:
    """Whether it is a maximum into one element, the same in every item."""
    if store["merge"] != "max" or store["plane"].dtype != F32 or store["tensor"].items or store.accessed_axes:
        return False
    is_fixed = all(x in definitions and definitions[x].kind == "constant" for x in store.positions)
    return is_fixed and not any(entry.axis for entry in store["index"])
