"""Unrolls a loop over single indices, such as a recurrence's, so that its loads can run ahead of it.

Left alone, each iteration would wait for memory. Unrolled, a thread loads for a group of iterations while it computes
the group before, and so holds two groups' loads in its registers.
"""

from tilewright.analysis.early_loads import serial_loops
from tilewright.analysis.registers import loaded_words
from tilewright.ir.launch import Launch
from tilewright.ir.planned_ops import Mma
from tilewright.passes.plan import Plan

_MOST_WORDS = 64  # of a group's loads
_MOST_ELEMENTS = 4096  # that a thread computes in a group, so that the code fits the instruction cache


def unroll_loops(launch: Launch, plan: Plan) -> None:
    if launch.body.find(Mma):  # a copy engine runs ahead there
        return
    ringed = {op for ring in launch.rings for channel in ring.channels for op in channel}
    for loop, parts in serial_loops(launch).items():
        elements = sum(x.register_layout.registers for op in loop.walk() for x in op.results if not x.is_shared)
        words = sum(map(loaded_words, parts.loads))
        count = min(plan.schedule.unroll or 1, _MOST_WORDS // words, _MOST_ELEMENTS // elements)
        if count > 1 and ringed.isdisjoint(loop.walk()):
            loop.unroll = count
            for load in parts.loads:
                load.is_fused = False
            names = ", ".join(dict.fromkeys(str(load.plane) for load in parts.loads))
            plan.note(loop, f"the loop over {loop.axis} loads {names} {count} iterations ahead")
