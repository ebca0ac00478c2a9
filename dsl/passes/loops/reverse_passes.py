"""Runs a second pass over a row backwards, so that it starts with what the first has just left in the cache.

Forwards, it would find nothing there once the rows of all resident blocks exceed the cache.
"""

from itertools import pairwise

from tilewright.analysis.splits import can_split, outer_loops
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Dot, Grid, Load, Loop, Store
from tilewright.ir.tensors import Plane
from tilewright.passes.plan import Plan


def reverse_passes(launch: Launch, plan: Plan) -> None:
    loops = [] if launch.body.find(Dot) else outer_loops(launch.body)
    for before, loop in pairwise(loops):
        is_free = not (loop.results or any(op.merge for op in loop.blocks[0].find(Store)))
        if is_free and not before.is_reversed and _streamed(before) & _streamed(loop) and can_split(loop, launch.body):
            loop.is_reversed = True
            _mark_last_uses(loop, loops[loops.index(loop) + 1 :], launch)
            plan.note(loop, f"the loop over {loop.axis} runs backwards, to find its first tiles in the cache")


def _streamed(loop: Loop) -> set[Plane]:
    return {op.plane for op in loop.blocks[0].own(Load) if loop.axis in op.named_axes}


def _mark_last_uses(loop: Loop, later: list[Loop], launch: Launch) -> None:
    """What the loop has read or written makes way for the rows that other blocks have yet to read again."""
    grid = {axis for op in launch.body.find(Grid) for axis in op.axes}
    for op in loop.blocks[0].own(Access):
        is_own = {*op.named_axes} >= {*grid, loop.axis}
        op.is_last_use = is_own and not any(op.plane in _streamed(other) for other in later)
