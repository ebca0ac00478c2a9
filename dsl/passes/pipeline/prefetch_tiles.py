"""Lets a block that has no copy engine ask the cache for the tiles that it will load next.

A persistent block does so for its next work item: its tallies take the registers with which other blocks would have
hidden memory's latency. The first of two passes over a row does so for its next iteration, if its warps meet in each
and so all wait at once. Other loops already keep memory busy: on an H100, prefetches slowed them by up to a quarter.
"""

from collections.abc import Collection
from itertools import pairwise

from tilewright.analysis.splits import outer_loops
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Grid, Load, Pick
from tilewright.ir.planned_ops import needs_shared_memory
from tilewright.ir.tile import Axis, Block
from tilewright.passes.plan import Plan


def prefetch_tiles(launch: Launch, plan: Plan) -> None:
    if launch.rings:
        return
    grid, *inner = launch.body.find(Grid)
    if launch.persistent and not inner:
        _mark(grid.blocks[0], grid.axes, launch)
    for loop, after in pairwise(outer_loops(launch.body)):
        if after.is_reversed and any(map(needs_shared_memory, loop.blocks[0].ops)):
            _mark(loop.blocks[0], [loop.axis], launch)


def _mark(body: Block, axes: Collection[Axis], launch: Launch) -> None:
    for load in () if body.own(Bind, Pick) else body.own(Load):
        moves = not load.positions and {*load.named_axes} >= {*axes} and bool(load.result.axes)
        load.is_prefetched = moves and load.is_repeatable(launch.stored())
