"""The axes of a body, and what their tiles must be multiples of."""

import math
from collections.abc import Iterable

from tilewright.ir.ops import BlockMax, Grid, Loop, Store
from tilewright.ir.tile import Axis, Block, Op


def iterated_axes(body: Block) -> list[Axis]:
    """Those of its grids, and then those of its loops."""
    return [axis for kind in (Grid, Loop) for op in body.find(kind) for axis in op.named_axes]


def axes_in(body: Block) -> list[Axis]:
    held = (axis for op in body.walk() for value in op.results for axis in value.axes)
    return list(dict.fromkeys([*iterated_axes(body), *held, *(x for op in body.find(Store) for x in op.accessed_axes)]))


def segments_along(ops: Iterable[Op]) -> dict[Axis, int]:
    """For the axes that are cut into scale blocks or segments, what a tile's size must be a multiple of."""
    lengths: dict[Axis, int] = {}
    for op in ops:
        cuts = [(axis.parent, axis.segment) for x in (*op.operands, *op.results) for axis in x.axes if axis.parent]
        for axis, length in [*cuts, (op.axis, op.block)] if isinstance(op, BlockMax) else cuts:
            lengths[axis] = math.lcm(lengths.get(axis, 1), length)
    return lengths
