"""Deals the iterations of a summing loop to the blocks of a cluster, which then add their sums, in a fixed order.

Each block ends with a share of the total and runs the rest of the kernel on that share alone. So the rest must be
elementwise, and the loop must do nothing but sum matmuls.
"""

from tilewright.core.dtypes import F32
from tilewright.ir.tile import Op, Value
from tilewright.passes.plan import Launch, Plan
from tilewright.passes.tile.simplify import ELEMENTWISE, SOURCES


def split_k(launch: Launch, plan: Plan) -> None:
    if launch.split_k == 1:
        return
    if not (loop := _summing_loop(launch)):
        raise plan.refuse(
            f"split_k={launch.split_k} needs one grid with one loop that only sums matmuls, and elementwise code "
            "around it that stores whole tiles, each tensor once.",
            "Use split_k=1.",
        )
    (block,) = launch.body.ops[0].blocks
    totals, loop.results = loop.results, [Value(value.dtype, value.axes, value.name) for value in loop.results]
    loop.attrs["split"] = launch.split_k
    block.ops.insert(block.ops.index(loop) + 1, Op("exchange", list(loop.results), totals, loop.location))
    plan.note(loop, f"{launch.split_k} blocks of a cluster share the loop over {loop['axis']}")


def _summing_loop(launch: Launch) -> Op | None:
    (block,) = launch.body.ops[0].blocks
    loops = [op for op in block.ops if op.kind == "loop" and op.results]
    if len(loops) != 1:
        return None
    (loop,), definitions, users = loops, launch.body.definitions(), launch.body.users()
    (body,), axes = loop.blocks, set(loop.results[0].axes)
    for initial, value, final in zip(loop.operands, body.parameters, body.yields, strict=True):
        start = definitions.get(initial)
        if (
            not start
            or start.attrs.get("value") != 0
            or set(value.axes) != axes
            or value is final
            or value.dtype != F32
        ):
            return None
        while users[value] != [body]:
            step, *others = users[value] or [body]
            if others or not isinstance(step, Op) or step not in body.ops:
                return None
            is_add = step.kind == "map" and step["function"] == "add"
            if not is_add and (step.kind != "mma" or step.added[:1] != [value]):
                return None
            value = step.result
        if value is not final:
            return None

    at = block.ops.index(loop)
    plain = (*SOURCES, *ELEMENTWISE, "load", "bind")
    before = [inner for op in block.ops[:at] for inner in op.walk()]
    after = [inner for op in block.ops[at + 1 :] for inner in op.walk()]
    stores = [op for op in after if op.kind == "store"]
    written = {op["tensor"].storage: op for op in stores}
    reread = [op for op in launch.body.find("load") if op["tensor"].storage in written]
    legal = (
        bool(body.find("mma"))
        and all(op.kind in plain for op in before)
        and all(op.kind in (*plain, "mma") for op in body.walk())
        and all(op.kind in (*plain, "if", "store") for op in after)
        and all(set(op.accessed_axes) == axes for op in stores)
        and len(written) == len(stores)
        # A block may read only what it writes itself.
        and all(op in after and op.same_elements(written[op["tensor"].storage]) for op in reread)
    )
    return loop if legal else None
