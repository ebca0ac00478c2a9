"""The language's operations on tiles, and the dtype in which each is done. Axes match by position, as NumPy's do."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

import tilewright as tw
from tests.fuzz.oracle import bounds, floats, integers
from tests.fuzz.oracle.quantize import round_trip

F32, I32, I64, BOOL = torch.float32, torch.int32, torch.int64, torch.bool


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


def apply(name, *operands):
    least = F32 if name not in integers.FUNCTIONS else I32 if name in floats.FUNCTIONS else BOOL
    values, dtype = promote(*operands, least=least)
    return Tile(floats.FUNCTIONS[name](*values) if dtype == F32 else integers.FUNCTIONS[name](dtype, *values), dtype)


def where(condition, a, b):
    values, dtype = promote(a, b)
    return Tile(bounds.where(lift(condition).to(BOOL).bounds, *values), dtype)


def _compare(function, a, b):
    values, dtype = promote(a, b)
    return Tile((floats if dtype == F32 else integers).compare(function, *values), BOOL)


def _operators(function, *first):
    """An operator and its reflection."""
    return (lambda a, b: function(*first, a, b)), (lambda a, b: function(*first, b, a))


@dataclass(frozen=True, eq=False)
class Tile:
    bounds: bounds.Bounds
    dtype: torch.dtype
    is_fp8: bool = False  # so a matrix unit may take it as FP8

    __add__, __radd__ = _operators(apply, "add")
    __sub__, __rsub__ = _operators(apply, "sub")
    __mul__, __rmul__ = _operators(apply, "mul")
    __truediv__, __rtruediv__ = _operators(apply, "div")
    __floordiv__, __rfloordiv__ = _operators(apply, "floordiv")
    __mod__, __rmod__ = _operators(apply, "mod")
    __and__, __rand__ = _operators(apply, "and")
    __or__, __ror__ = _operators(apply, "or")
    __xor__, __rxor__ = _operators(apply, "xor")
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

    def __index__(self):
        assert self.bounds.low == self.bounds.high, "a branch or an extent must not depend on rounding"
        return int(self.bounds.low)

    def __bool__(self):
        return bool(self.to(BOOL).__index__())

    def map(self, function):
        """Moves its elements about."""
        return replace(self, bounds=self.bounds.map(function))

    def __getitem__(self, index):
        return self.map(lambda part: part[index])

    @property
    def T(self):
        return self.map(np.transpose)

    def to(self, dtype):
        x, is_float = self.bounds, self.dtype.is_floating_point
        if isinstance(dtype, tw.Format):
            return Tile(round_trip(self.to(F32).bounds, dtype), F32)
        if dtype == BOOL:
            return self if self.dtype == BOOL else self != 0
        if dtype.is_floating_point:
            return Tile((floats.to_float if is_float else floats.from_integer)(x, dtype), dtype, dtype.itemsize == 1)
        return Tile((floats if is_float else integers).to_integer(x, dtype), I64 if dtype == I64 else I32)

    def __matmul__(self, other):
        error = floats.FP8_SUM_ERROR if self.is_fp8 and other.is_fp8 else floats.SUM_ERROR
        return Tile(floats.product(self.bounds, other.bounds, error), F32)

    def _reduce(self, name, axis=None, *, keepdims=False):
        (x,), dtype = promote(self, least=I32)
        if axis is None:
            x, axis = x.map(np.ravel), 0
        if name == "add":
            x = floats.total(x, axis) if dtype == F32 else integers.total(x, axis, dtype)
        else:
            x = bounds.fold(lambda a, b: apply(name, Tile(a, dtype), Tile(b, dtype)).bounds, x, axis)
        return Tile(x.map(lambda part: np.expand_dims(part, axis) if keepdims else part), dtype)

    sum = functools.partialmethod(_reduce, "add")
    max = functools.partialmethod(_reduce, "maximum")
    min = functools.partialmethod(_reduce, "minimum")
