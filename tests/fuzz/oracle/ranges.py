"""Grids, loops and tile variables, and the `tw` that a kernel's text sees."""

import functools
import itertools
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.fuzz.oracle.tiles import Tile, apply, cat, lift, random, stack, where
from tests.support.operands import groups

FUNCTIONS = (
    *("maximum", "minimum", "exp", "exp2", "log", "log2", "tanh", "sigmoid", "sqrt", "rsqrt"),
    *("sin", "cos", "erf", "floor", "ceil", "round"),
)


class _Positions(Tile):
    """A shift of these never wraps."""

    def __add__(self, other):
        if type(other) is not int:
            return super().__add__(other)
        return replace(lift(self.bounds.low + other), spans=self.spans, inside=self.inside)


class _Each(int):
    """The variable of a `tw.each`."""

    def offset(self, shift):
        return self + int(shift)


@dataclass(frozen=True)
class Span:
    """A tile variable."""

    start: int
    stop: int
    shift: int = 0
    size: int | None = None  # of a chunk, which may pass `stop`
    sums: dict | None = None  # what the running sums along a loop have come to

    @property
    def index(self):
        positions = np.arange(self.start, self.start + self.size if self.size else self.stop)
        inside = positions < self.stop if self.size else np.True_
        return _Positions(**vars(lift(positions + self.shift)) | {"spans": (self,), "inside": inside})

    def offset(self, shift):
        """A shift of 2^40 is as far outside as any."""
        return replace(self, shift=self.shift + max(-(2**40), min(int(shift), 2**40)))


class _Chunks(NamedTuple):
    extent: object
    size: int


class _Ragged:
    def __init__(self, extent, ends):
        self.spans = [Span(part.start, part.stop) for part in groups(ends.contents.low, extent)]

    def __getitem__(self, group):
        return self.spans[group]


def _span(extent):
    return extent if isinstance(extent, Span) else Span(0, int(extent))


def _tiles(size, extent):
    if isinstance(extent, range):
        return map(_Each, extent)
    if isinstance(extent, _Chunks):
        return [(c, replace(x, size=extent.size, sums=None)) for c, x in enumerate(_tiles(extent.size, extent.extent))]
    if isinstance(extent, _Ragged):
        return [(g, tile) for g, span in enumerate(extent.spans) for tile in _tiles(size, span)]
    span = _span(extent)
    step = size or max(span.stop, 1)
    return [replace(span, start=at, stop=min(at + step, span.stop)) for at in range(span.start, span.stop, step)]


def _bounded(extent, start, stop):
    if isinstance(extent, _Chunks):
        return _Chunks(_bounded(extent.extent, start, stop), extent.size)
    whole = extent if isinstance(extent, range) else _span(extent)
    ends = max(whole.start, int(start)), min(whole.stop, int(stop))
    return range(*ends) if isinstance(extent, range) else Span(*ends, sums={})


def _full(*axes, value):
    tile = lift(value)
    for axis in axes:
        tile = tile[(*[slice(None)] * len(tile.shape), None)]
        tile = where((axis.index if isinstance(axis, Span) else lift(np.arange(axis))) >= 0, tile, tile)
    return tile


def language(tile, rows):
    """The grid takes its extent at `rows` one position at a time, so that each row's own bounds are scalars."""

    def grid(*extents):
        tiles = [_tiles(1 if at == rows else tile, extent) for at, extent in enumerate(extents, -len(extents))]
        return itertools.product(*tiles) if extents[1:] else tiles[0]

    return SimpleNamespace(
        grid=grid,
        loop=lambda extent, start=0, stop=2**31: _tiles(tile, _bounded(extent, start, stop)),
        each=range,
        chunks=_Chunks,
        ragged=_Ragged,
        full=_full,
        zeros=functools.partial(_full, value=0.0),
        arange=lambda length: lift(np.arange(length)),
        **{function.__name__: function for function in (where, cat, stack, random)},
        **{name: functools.partial(apply, name) for name in FUNCTIONS},
    )
