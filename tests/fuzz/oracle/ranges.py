"""Grids, loops and tile variables, and the `tw` that a kernel's text sees."""

import functools
import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from tests.fuzz.oracle.tiles import Tile, apply, lift, where
from tests.support.operands import groups

FUNCTIONS = ("maximum", "minimum", "exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt")


class _Positions(Tile):
    """A shift of these never wraps."""

    def __add__(self, other):
        return lift(self.bounds.low + other) if type(other) is int else super().__add__(other)


@dataclass(frozen=True)
class Span:
    """A tile variable."""

    start: int
    stop: int

    @property
    def index(self):
        return _Positions(**vars(lift(np.arange(self.start, self.stop))))

    def offset(self, shift):
        return Span(self.start + shift, self.stop + shift)


class _Ragged:
    def __init__(self, extent, ends):
        self.spans = [Span(part.start, part.stop) for part in groups(ends.contents.low, extent)]

    def __getitem__(self, group):
        return self.spans[group]


def _tiles(size, extent):
    if isinstance(extent, range | list):
        return extent
    if isinstance(extent, _Ragged):
        return [(g, tile) for g, span in enumerate(extent.spans) for tile in _tiles(size, span)]
    span = extent if isinstance(extent, Span) else Span(0, int(extent))
    step = size or max(span.stop, 1)
    return [Span(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]


def _full(*axes, value):
    shape = [axis.stop - axis.start if isinstance(axis, Span) else axis for axis in axes]
    return lift(value).map(lambda part: np.broadcast_to(part, shape))


def language(tile):
    tiles = functools.partial(_tiles, tile)
    return SimpleNamespace(
        grid=lambda *extents: itertools.product(*map(tiles, extents)) if extents[1:] else tiles(*extents),
        loop=tiles,
        each=range,
        chunks=lambda extent, size: list(enumerate(_tiles(size, extent))),
        ragged=_Ragged,
        full=_full,
        zeros=functools.partial(_full, value=0.0),
        where=where,
        **{name: functools.partial(apply, name) for name in FUNCTIONS},
    )
