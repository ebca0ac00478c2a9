"""The work items of stream-K: whole waves of tiles go as they are, and the tiles that are left over are cut along K.

Their parts are equal, and are dealt part by part, because blocks share operands in the cache only while they are at the
same place along K. Stretches that run on from one tile into the next would balance better, and took twice as long.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

from tilewright.core.index import Expr, ceil_div, expr, less, maximum
from tilewright.ir.tile import Axis

Define = Callable[[str, Expr], Expr]  # gives a value a name


class StreamItem(NamedTuple):
    """What one work item computes: a whole tile, or one part of a cut tile's sum."""

    is_whole: Expr
    tile: Expr  # counted with the grid's last axis fastest
    part: Expr  # 0 of a whole tile


class Stream(NamedTuple):
    tiles: Expr  # in the grid
    blocks: int  # in a wave
    parts: int  # of each tile that is cut

    @classmethod
    def of(cls, grid: tuple[Axis, ...], blocks: int, parts: int) -> Self:
        return cls(math.prod((ceil_div(axis.extent, axis.size) for axis in grid), start=expr(1)), blocks, parts)

    @property
    def whole_tiles(self) -> Expr:
        return self.tiles // self.blocks * self.blocks

    @property
    def cut_tiles(self) -> Expr:
        return self.tiles % self.blocks

    @property
    def items(self) -> Expr:
        return self.whole_tiles + self.cut_tiles * self.parts

    def locate(self, item: Expr, define: Define) -> StreamItem:
        whole, cut = define("whole_tiles", self.whole_tiles), define("cut_tiles", maximum(self.cut_tiles, 1))
        part = define("part", maximum(item - whole, 0) // cut)
        return StreamItem(less(item, whole), define("tile", item - part * cut), part)
