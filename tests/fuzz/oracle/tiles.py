"""The language's operations on tiles, and the dtype in which each is done. Axes match by position, as NumPy's do."""

import functools
import inspect
from collections import namedtuple
from dataclasses import dataclass, replace

import numpy as np
import torch

import tilewright as tw
from tests.fuzz.oracle import bits, bounds, floats, integers, orders
from tests.fuzz.oracle.quantize import round_trip

F32, I32, I64, BOOL = torch.float32, torch.int32, torch.int64, torch.bool
Sorted = namedtuple("Sorted", ("values", "indices"))


class Undecided(Exception):
    """A branch, an extent or a position depends on rounding."""


def loaded_as(dtype):
    return dtype if dtype.is_floating_point or dtype == BOOL else I64 if dtype in (I64, torch.uint32) else I32


def lift(x):
    """A tile of a Python number, or of an array of positions."""
    if isinstance(x, Tile):
        return x
    if isinstance(x, float):
        return Tile(bounds.exactly(np.float32(x)), F32)
    fits = np.all((x >= -(2**31)) & (x < 2**31))
    return Tile(bounds.exactly(x), BOOL if isinstance(x, bool) else I32 if fits else I64)


def promote(*operands, least=BOOL):
    """Their bounds in the dtype of their arithmetic, and that dtype."""
    tiles = [lift(x) for x in operands]
    dtypes = [F32 if x.dtype.is_floating_point else x.dtype for x in tiles]
    dtype = max(*dtypes, least, key=(BOOL, I32, I64, F32).index)
    return [x.bounds if own == dtype else x.to(dtype).bounds for x, own in zip(tiles, dtypes)], dtype


def _over(values, dtype, *operands):
    """A tile with the axes and the edges of all these, which broadcast."""
    tiles = [x for x in operands if isinstance(x, Tile)]
    dimensions = range(-values.low.ndim, 0)
    spans = tuple(next((x.spans[d] for x in tiles if len(x.spans) >= -d and x.spans[d]), None) for d in dimensions)
    inside = functools.reduce(np.logical_and, [x.inside for x in tiles], np.True_)
    return Tile(values, dtype, spans=spans, inside=inside, is_split=any(x.is_split for x in tiles))


def apply(name, *operands):
    is_number = name in floats.FUNCTIONS or name in ("shl", "shr")
    values, dtype = promote(*operands, least=F32 if name not in integers.FUNCTIONS else I32 if is_number else BOOL)
    result = floats.FUNCTIONS[name](*values) if dtype == F32 else integers.FUNCTIONS[name](dtype, *values)
    return _over(result, dtype, *operands)


def where(condition, a, b):
    values, dtype = promote(a, b)
    return _over(bounds.where(lift(condition).to(BOOL).bounds, *values), dtype, condition, a, b)


def random(*operands):
    return _over(bounds.exactly(bits.uniform(*(lift(x).numbers for x in operands))), F32, *operands)


def cat(tiles, dim=0):
    dim, tiles = dim % len(tiles[0].shape), [x.loosened(dim) for x in tiles]
    is_alike = len({x.dtype for x in tiles}) == 1
    values, dtype = ([x.bounds for x in tiles], tiles[0].dtype) if is_alike else promote(*tiles)
    shape = np.broadcast_shapes(*(_with(x.shape, dim, 1) for x in tiles))
    parts = ([np.broadcast_to(x, _with(shape, dim, x.shape[dim])) for x in own] for own in zip(*values))
    joined = _over(bounds.Bounds(*(np.concatenate(own, dim) for own in parts)), dtype, *(x.zeroed(dim) for x in tiles))
    if any(x.inside.ndim for x in tiles):
        inside = [np.broadcast_to(x.inside, _with(shape, dim, x.shape[dim])) for x in tiles]
        joined = replace(joined, inside=np.concatenate(inside, dim))
    return replace(joined, is_fp8=all(x.is_fp8 for x in tiles))


def stack(tiles, dim=0):
    dim %= len(tiles[0].shape) + 1
    return cat([x[(*[slice(None)] * dim, None)] for x in tiles], dim)


def _with(entries, at, *new):
    return (*entries[:at], *new, *entries[at + 1 :])


def _compare(function, a, b):
    values, dtype = promote(a, b)
    return _over((floats if dtype == F32 else integers).compare(function, *values), BOOL, a, b)


def _operators(function, *first):
    """An operator and its reflection."""
    return (lambda a, b: function(*first, a, b)), (lambda a, b: function(*first, b, a))


@dataclass(frozen=True, eq=False)
class Tile:
    bounds: bounds.Bounds
    dtype: torch.dtype
    is_fp8: bool = False  # so a matrix unit may take it as FP8
    spans: tuple = ()  # for each dimension, the tile variable that it comes from, or None
    inside: np.ndarray = np.True_  # false past the edge of a chunk or a last segment. It broadcasts
    is_split: bool = False  # into segments, whose edges no slice or join keeps

    def __post_init__(self):
        object.__setattr__(self, "spans", self.spans or (None,) * len(self.shape))

    __add__, __radd__ = _operators(apply, "add")
    __sub__, __rsub__ = _operators(apply, "sub")
    __mul__, __rmul__ = _operators(apply, "mul")
    __truediv__, __rtruediv__ = _operators(apply, "div")
    __floordiv__, __rfloordiv__ = _operators(apply, "floordiv")
    __mod__, __rmod__ = _operators(apply, "mod")
    __and__, __rand__ = _operators(apply, "and")
    __or__, __ror__ = _operators(apply, "or")
    __xor__, __rxor__ = _operators(apply, "xor")
    __lshift__, __rlshift__ = _operators(apply, "shl")
    __rshift__, __rrshift__ = _operators(apply, "shr")
    __lt__, __gt__ = _operators(_compare, np.less)
    __le__, __ge__ = _operators(_compare, np.less_equal)

    def __eq__(self, other):
        return (self <= other) & (self >= other)

    def __ne__(self, other):
        return ~(self == other)

    def __neg__(self):
        return apply("neg", self)

    def __abs__(self):
        return apply("abs", self)

    def __invert__(self):
        return apply("invert", self)

    def __pow__(self, exponent):
        return functools.reduce(Tile.__mul__, [self] * exponent)

    @property
    def shape(self):
        return self.bounds.low.shape

    @property
    def numbers(self):
        if ((self.bounds.low != self.bounds.high) & self.inside).any():
            raise Undecided
        return self.bounds.low

    def __index__(self):
        return self.numbers.item()

    def __bool__(self):
        return bool(self.to(BOOL).__index__())

    def map(self, function, spans=()):
        """Moves its elements about."""
        inside = function(np.broadcast_to(self.inside, self.shape)) if self.inside.ndim else self.inside
        return replace(self, bounds=self.bounds.map(function), spans=spans, inside=np.asarray(inside))

    def filled(self, number):
        """Its bounds, with `number` past its edges."""
        if not self.inside.ndim:
            return self.bounds
        filler = bounds.exactly(self.bounds.low.dtype.type(number))
        return bounds.where(bounds.exactly(self.inside), self.bounds, filler)

    def zeroed(self, at):
        """That dimension as a plain whole axis, with zero for what lay past its edge."""
        at %= len(self.shape)
        inside = np.broadcast_to(self.inside, self.shape).any(at, keepdims=True) if self.inside.ndim else self.inside
        return replace(self, bounds=self.filled(0), spans=_with(self.spans, at, None), inside=inside)

    def loosened(self, at):
        """As a slice or a join takes that dimension: with a chunk's edges, and zero past a segment's."""
        return self.zeroed(at) if self.is_split else replace(self, spans=_with(self.spans, at, None))

    def __getitem__(self, index):
        tile, at = self, 0
        for entry in index if isinstance(index, tuple) else (index,):
            before, rank = [slice(None)] * at, len(tile.shape)
            if entry is None:
                tile = tile.map(lambda x: np.expand_dims(x, at), (*tile.spans[:at], None, *tile.spans[at:]))  # noqa: B023
            elif isinstance(entry, Tile):
                tile = tile._indexed(at, entry)
            elif entry != slice(None):
                spans = _with(tile.spans, at, *[None] * isinstance(entry, slice))
                is_run = isinstance(entry, slice) and len(range(tile.shape[at])[entry]) > 1
                tile = tile.loosened(at) if is_run else tile.zeroed(at)
                tile = tile.map(lambda x: x[(*before, entry)], spans)  # noqa: B023
            at += len(tile.shape) - rank + (entry is not None)
        return tile

    def _indexed(self, at, positions):
        before, count, after = [slice(None)] * at, len(positions.shape), len(self.shape) - at - 1
        source = self[(*before, slice(None), *[None] * (count - 1))]
        found = source.gather(at, positions[(*[None] * (at + (not count)), *[slice(None)] * count, *[None] * after)])
        return found if count else found[(*before, 0)]

    def gather(self, dim, index):
        source, length, at = self.zeroed(dim), self.shape[dim], index.bounds.low
        taken = source.bounds.map(lambda part: np.take_along_axis(part, np.clip(at, 0, length - 1), dim))
        taken = bounds.where(bounds.exactly((at >= 0) & (at < length)), taken, lift(0).to(self.dtype).bounds)
        taken = bounds.where(bounds.exactly(at == index.bounds.high), taken, bits.anything(self.dtype))
        return replace(_over(taken, self.dtype, source, index), is_fp8=self.is_fp8)

    def unbind(self, dim=0):
        return tuple(self[(*[slice(None)] * (dim % len(self.shape)), i)] for i in range(self.shape[dim]))

    def reshape(self, *shape):
        """Splits the last axis into segments, or joins them."""
        last = shape[-1]
        if len(shape) < len(self.shape):
            ends = lift(np.arange(last)) if isinstance(last, int) else last.index
            joined = self.map(lambda x: x.reshape(*x.shape[:-2], -1)[..., : ends.shape[0]], (*self.spans[:-2], None))
            return replace(_over(joined.bounds, self.dtype, joined, ends), is_fp8=self.is_fp8, is_split=False)
        margins = [*[(0, 0)] * (len(self.shape) - 1), (0, -self.shape[-1] % last)]
        whole = replace(self, inside=np.broadcast_to(self.inside, self.shape), is_split=True)
        return whole.map(lambda x: np.pad(x, margins).reshape(*x.shape[:-1], -1, last), (*self.spans[:-1], None, None))

    @property
    def T(self):
        return self.map(np.transpose, self.spans[::-1])

    def to(self, dtype):
        x, is_float = self.bounds, self.dtype.is_floating_point
        if isinstance(dtype, tw.Format):
            return _over(round_trip(self.to(F32).filled(0), dtype), F32, self)
        if dtype == BOOL:
            return self if self.dtype == BOOL else self != 0
        if dtype.is_floating_point:
            rounded = (floats.to_float if is_float else floats.from_integer)(x, dtype)
            return replace(_over(rounded, dtype, self), is_fp8=dtype.itemsize == 1)
        return _over((floats if is_float else integers).to_integer(x, dtype), loaded_as(dtype), self)

    def view(self, dtype):
        seen = _over(bits.view(self.bounds, self.dtype, dtype), loaded_as(dtype), self)
        return replace(seen, is_fp8=dtype.is_floating_point and dtype.itemsize == 1)

    def __matmul__(self, other):
        a, b, is_float = self.zeroed(-1), other.zeroed(0), self.dtype.is_floating_point
        error = floats.FP8_SUM_ERROR if self.is_fp8 and other.is_fp8 else floats.SUM_ERROR
        values = floats.product(a.bounds, b.bounds, error) if is_float else integers.product(a.bounds, b.bounds)
        rows, columns = (np.broadcast_to(x.inside, x.shape).any(at) for x, at in ((a, -1), (b, 0)))
        inside = np.logical_and.outer(rows, columns) if a.inside.ndim or b.inside.ndim else np.True_
        return Tile(values, F32 if is_float else I32, spans=(*a.spans[:-1], *b.spans[1:]), inside=inside)

    def _widened(self):
        (x,), dtype = promote(self, least=I32)
        return _over(x, dtype, self)

    def _reduced(self, x, dtype, axis, keepdims):
        """A tile of `x`, which lacks that axis."""
        kept = _over(x.map(lambda part: np.expand_dims(part, axis)), dtype, self.zeroed(axis))
        return kept if keepdims else kept.unbind(axis)[0]

    def _reduce(self, name, axis=None, *, keepdims=False):
        if axis is None:
            return self.map(np.ravel)._reduce(name, 0)
        dtype = (tile := self._widened()).dtype
        if name == "add":
            x = floats.total(tile.filled(0), axis) if dtype == F32 else integers.total(tile.filled(0), axis, dtype)
        else:
            x = tile.filled(np.nan if dtype == F32 else bits.anything(dtype)[name == "minimum"])
            x = bounds.fold(lambda a, b: apply(name, Tile(a, dtype), Tile(b, dtype)).bounds, x, axis)
        return self._reduced(x, dtype, axis, keepdims)

    sum = functools.partialmethod(_reduce, "add")
    max = functools.partialmethod(_reduce, "maximum")
    min = functools.partialmethod(_reduce, "minimum")

    def cumsum(self, axis):
        """A loop's variable holds the last sums of each call in the text."""
        dtype, span = (tile := self._widened()).dtype, self.spans[axis]
        x = tile.filled(0)
        x = floats.total(x, axis, "accumulate") if dtype == F32 else integers.total(x, axis, dtype, "accumulate")
        tile = _over(x, dtype, self)
        if span and span.sums is not None:
            call = inspect.currentframe().f_back.f_lasti
            tile = tile + span.sums[call] if call in span.sums else tile
            span.sums[call] = tile.map(lambda part: part.take([-1], axis))
        return tile

    def _along(self, function, axis, *options):
        """`function` is one of `orders.py`."""
        inside = np.moveaxis(np.broadcast_to(self.inside, self.shape), axis, -1)
        found = function(self.bounds.map(lambda part: np.moveaxis(part, axis, -1)), inside, *options)
        return found.map(lambda part: np.moveaxis(part, -1, axis))

    def _position(self, is_greatest, axis=0, *, keepdims=False):
        first = self._along(orders.positions, axis, is_greatest, False).map(lambda part: part.take(0, axis))
        return self._reduced(first, I32, axis, keepdims) + (self.spans[axis].start if self.spans[axis] else 0)

    argmax = functools.partialmethod(_position, True)
    argmin = functools.partialmethod(_position, False)

    def sort(self, dim=-1, descending=False):
        values = replace(self, bounds=self._along(orders.values, dim, descending), spans=self.zeroed(dim).spans)
        if self.inside.ndim:
            values = replace(values, inside=~np.sort(~np.broadcast_to(self.inside, self.shape), dim))
        return Sorted(values, _over(self._along(orders.positions, dim, descending, descending), I32, values))

    def topk(self, k, dim=-1, largest=True):
        return Sorted(*(x[(*[slice(None)] * (dim % len(self.shape)), slice(k))] for x in self.sort(dim, largest)))
