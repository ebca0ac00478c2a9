"""The arithmetic of stream-K: whole waves of tiles go as they are, and the rest share their iterations evenly.

The iterations of the tiles that are left over are laid end to end, and each block takes an equal stretch.
That is no longer than a tile, so it has at most two pieces, which are work items: the first pieces of all, and then
the second ones. Piece (block, tile) leaves its sum in slot block + tile, so a tile's slots are consecutive.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.core.index import Expr, ceil_div, every, expr, less, maximum, minimum, select
from tilewright.ir.ops import Loop
from tilewright.ir.tile import Block

Define = Callable[[str, Expr], Expr]  # gives a value a name

_LONGEST = 2**20  # iterations, so that those of a wave can be counted in 32 bits


class Piece(NamedTuple):
    tile: Expr  # counted with the grid's last axis fastest
    is_whole: Expr
    first: Expr  # of its iterations
    last: Expr
    slot: Expr


class Stream(NamedTuple):
    tiles: Expr
    iterations: Expr  # of each
    blocks: int
    most_pieces: int  # of one tile

    @classmethod
    def of(cls, loop: Loop, body: Block, blocks: int, most_pieces: int) -> "Stream":
        tiles = math.prod((ceil_div(axis.extent, axis.size) for axis in body.ops[0].named_axes), start=expr(1))
        return cls(tiles, ceil_div(loop.axis.extent, loop.axis.size), blocks, most_pieces)

    @property
    def whole_tiles(self) -> Expr:
        is_shared = every(less(0, self.iterations), less(self.iterations, _LONGEST))
        return maximum(self.tiles - select(is_shared, self.tiles % self.blocks, 0), 0)

    @property
    def items(self) -> Expr:
        return self.whole_tiles + 2 * self.blocks

    def _shares(self, define: Define) -> tuple[Expr, Expr, Expr]:
        """How many tiles are whole, the iterations of a tile, and those of a stretch."""
        whole, count = define("whole_tiles", self.whole_tiles), define("iterations", maximum(self.iterations, 1))
        even = ceil_div(maximum(self.tiles - whole, 0) * count, self.blocks)
        return whole, count, define("stretch", maximum(even, ceil_div(count, self.most_pieces - 1)))

    def piece(self, item: Expr, define: Define) -> Piece:
        """One that has no iterations lies in some tile all the same."""
        whole, count, stretch = self._shares(define)
        number, is_whole = define("piece", maximum(item - whole, 0)), less(item, whole)
        block = define("own_block", number % self.blocks)
        shared = define("shared_tile", block * stretch // count + number // self.blocks)
        start = block * stretch - shared * count
        first = define("first", select(is_whole, 0, maximum(start, 0)))
        stop = select(less(whole + shared, self.tiles), maximum(minimum(start + stretch, count), first), first)
        tile = define("tile", select(is_whole, item, minimum(whole + shared, self.tiles - 1)))
        return Piece(tile, is_whole, first, define("last", select(is_whole, self.iterations, stop)), block + shared)

    def slots(self, tile: Expr, define: Define) -> tuple[Expr, Expr]:
        """The first and the last of a tile that isn't whole."""
        whole, count, stretch = self._shares(define)
        shared = define("shared_tile", maximum(tile - whole, 0))
        return shared + shared * count // stretch, shared + (shared * count + count - 1) // stretch
