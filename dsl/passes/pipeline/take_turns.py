"""Lets the groups of warps take turns at the matrix unit, in a skewed loop that none needs another's results for.

Left alone they issue their matmuls together, and then leave the unit idle together. In turns, the threads of one work
while the matmuls of the others run.
"""

from tilewright.ir.launch import Launch
from tilewright.ir.ops import Store
from tilewright.ir.planned_ops import AsyncLoad, ClearEdge, Mma, Stage, Turn, needs_shared_memory
from tilewright.passes.plan import Plan


def take_turns(launch: Launch, plan: Plan) -> None:
    for block in launch.roles[0].body.blocks() if launch.turns else ():
        mmas = block.own(Mma)
        # A group that waited for the others in its turn would wait for good.
        meets = any(needs_shared_memory(op) and not isinstance(op, AsyncLoad | Store) for op in block.ops)
        if len({op.lag for op in block.own(Stage)}) > 1 and not meets and not block.own(ClearEdge):
            block.ops.insert(block.ops.index(mmas[0]), Turn(passes=False, location=mmas[0].location))
            block.ops.insert(block.ops.index(mmas[-1]) + 1, Turn(passes=True, location=mmas[-1].location))
