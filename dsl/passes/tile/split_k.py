"""Deals the iterations of a summing loop to the blocks of a cluster, which add their accumulators in a fixed order.

Each block ends with a share of the total and runs the rest of the kernel on that share alone. So the rest must be
elementwise, and the loop must do nothing but sum matmuls.
"""

from dataclasses import replace

from tilewright.analysis.folds import find_folds
from tilewright.core.dtypes import F32, I32
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Branch, Elementwise, Load, Loop, Source, Store, is_zero
from tilewright.ir.planned_ops import ClusterReduce, Mma
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Block
from tilewright.passes.plan import Plan


def split_k(launch: Launch, plan: Plan) -> None:
    if launch.split_k == 1:
        return
    if not (loop := _summing_loop(launch)):
        raise plan.refuse(
            f"split_k={launch.split_k} needs one grid with one loop that only sums matmuls, and elementwise code "
            "around it that stores whole tiles, each tensor once.",
            "Use split_k=1.",
        )
    totals, loop.results, loop.split = loop.results, [replace(value) for value in loop.results], launch.split_k
    total = ClusterReduce(operands=list(loop.results), results=totals, location=loop.location)
    Rewriter(launch.body).insert_after(loop, total)
    plan.note(loop, f"{launch.split_k} blocks of a cluster share the loop over {loop.axis}")


def _summing_loop(launch: Launch) -> Loop | None:
    (block,) = launch.body.ops[0].blocks
    loops = [op for op in block.own(Loop) if op.results]
    if len(loops) != 1:
        return None
    (loop,), definitions = loops, launch.body.definitions()
    (body,), axes, at = loop.blocks, set(loop.results[0].axes), block.ops.index(loop)
    before, after = Block(block.ops[:at]), Block(block.ops[at + 1 :])
    stores, late_loads, plain = after.find(Store), after.find(Load), Source | Elementwise | Load | Bind
    written = {op.tensor.storage: op for op in stores}
    reread = [op for op in launch.body.find(Load) if op.tensor.storage in written]
    legal = (
        all(fold and fold.function == "add" for fold in find_folds(loop))
        and all(is_zero(definitions.get(x)) and x.dtype in (F32, I32) and set(x.axes) == axes for x in loop.operands)
        and bool(body.find(Mma))
        and all(isinstance(op, plain) for op in before.walk())
        and all(isinstance(op, plain | Mma) for op in body.walk())
        and all(isinstance(op, plain | Branch | Store) for op in after.walk())
        and all(set(op.accessed_axes) == axes for op in stores)
        and len(written) == len(stores)
        # A block may read only what it writes itself.
        and all(op in late_loads and op.same_elements(written[op.tensor.storage]) for op in reread)
    )
    return loop if legal else None
