"""Drops the barriers around exchanges through shared memory that another in the same block stands in for.

An exchange meets before it writes, for the readers of the time before, and after. Every matmul has ended by the end of
its block. So only a block's first exchange needs to meet before, and not even that one if its readers are threads and a
later one follows them. Operands that are stored one after another meet once, after the last.
"""

import itertools
from typing import TypeGuard

from tilewright.ir.launch import Launch
from tilewright.ir.planned_ops import CrossThreadReduce, LocalStore, needs_shared_memory
from tilewright.ir.tile import Block, Op
from tilewright.passes.plan import Plan

_Exchange = LocalStore | CrossThreadReduce


def elide_barriers(launch: Launch, plan: Plan) -> None:
    blocks = [(block, [op for op in block.ops if _is_exchange(op)]) for block in launch.roles[0].body.blocks()]
    # The pieces of a loop share their places, so each must have a later exchange.
    exposed = {launch.memory.shared[own[-1]] for _, own in blocks if own}
    for block, own in blocks:
        for op, following in itertools.pairwise(own):
            following.meets_before = False
            if isinstance(op, LocalStore) and isinstance(following, LocalStore):
                between = Block(block.ops[block.ops.index(op) : block.ops.index(following)])
                op.meets_after = any(op.result in other.operands for other in between.walk())
        if own and isinstance(own[0], CrossThreadReduce) and launch.memory.shared[own[0]] not in exposed:
            own[0].meets_before = False


def _is_exchange(op: Op) -> TypeGuard[_Exchange]:
    """One that has a place of its own, and at which all the computing warps meet."""
    is_operand = isinstance(op, LocalStore) and op.feeds_mma and not op.ring
    return is_operand or (isinstance(op, CrossThreadReduce) and needs_shared_memory(op))
