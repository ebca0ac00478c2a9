"""Lets a persistent block that has no copy engine ask the cache for its next work item's tiles.

Its tallies take the registers with which other blocks would have hidden memory's latency.
"""

from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Grid, Load, Pick
from tilewright.passes.plan import Plan


def prefetch_items(launch: Launch, plan: Plan) -> None:
    grid, *inner = launch.body.find(Grid)
    (body,), stored = grid.blocks, launch.stored()
    is_placed = any(isinstance(op, Bind | Pick) for op in body.ops)
    if not launch.persistent or launch.rings or inner or is_placed:
        return
    for load in body.own(Load):
        is_own = not load.positions and {*load.named_axes} >= {*grid.axes} and bool(load.result.axes)
        load.is_prefetched = is_own and load.is_repeatable(stored)
