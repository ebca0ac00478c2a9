"""Bounds on integers and bools. They are exact, but for what was compared with or converted from an uncertain float."""

import numpy as np
import torch

from tests.fuzz.oracle.bounds import between


def _limits(dtype):
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _wrapped(numbers, dtype):
    numbers = np.asarray(numbers, np.int64)
    return numbers & 1 if dtype == torch.bool else numbers.astype(f"i{dtype.itemsize}").astype(np.int64)


def _or_anything(is_known, low, high, dtype):
    least, greatest = _limits(dtype)
    return between(np.where(is_known, low, least), np.where(is_known, high, greatest))


def _exact(function):
    """Any value, where an operand is uncertain."""

    def apply(dtype, *operands):
        result = _wrapped(function(*(x.low for x in operands)), dtype)
        is_known = np.all(np.broadcast_arrays(*(x.low == x.high for x in operands)), 0)
        return _or_anything(is_known, result, result, dtype)

    return apply


def _rising(function):
    return lambda dtype, a, b: between(function(a.low, b.low), function(a.high, b.high))


def _bitwise(function):
    return lambda dtype, a, b: (_rising if dtype == torch.bool else _exact)(function)(dtype, a, b)


def _sum_of(low, width, dtype):
    """The range of this `width` from `low`, unless it wraps on the way."""
    low = _wrapped(low, dtype)
    is_known = (width == 0) | (width < 2.0**52) & (low + width < _limits(dtype)[1] * (1 - 2.0**-40))
    return _or_anything(is_known, low, low + np.where(is_known, width, 0).astype(np.int64), dtype)


def _width(x):
    return (x.high.astype(np.uint64) - x.low.astype(np.uint64)).astype(np.float64)


def _shift(function):
    """Two steps, since the count may be all 64 bits."""

    def apply(dtype, a, b):
        def shift(x, count):
            count = np.where((count < 0) | (count > 8 * dtype.itemsize), 8 * dtype.itemsize, count)
            return function(function(x, count // 2), count - count // 2)

        return _exact(shift)(dtype, a, b)

    return apply


FUNCTIONS = {
    **dict.fromkeys(("floor", "ceil", "round"), lambda dtype, a: a),
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
    "neg": _exact(np.negative),
    "abs": _exact(np.abs),
    "invert": _exact(np.invert),
    "maximum": _rising(np.maximum),
    "minimum": _rising(np.minimum),
    "add": lambda dtype, a, b: _sum_of(a.low + b.low, _width(a) + _width(b), dtype),
    "sub": lambda dtype, a, b: _sum_of(a.low - b.high, _width(a) + _width(b), dtype),
    "mul": _exact(np.multiply),
    "floordiv": _exact(np.floor_divide),
    "mod": _exact(np.mod),
    "and": _bitwise(np.bitwise_and),
    "or": _bitwise(np.bitwise_or),
    "xor": _exact(np.bitwise_xor),
}


def compare(function, a, b):
    """For `<` and `<=`."""
    return between(function(a.high, b.low).astype(np.int64), function(a.low, b.high).astype(np.int64))


def total(x, axis, dtype, how="reduce"):
    """With "accumulate", each running sum."""
    add = getattr(np.add, how)
    return _sum_of(add(x.low, axis), add(_width(x), axis), dtype)


def product(a, b):
    """Of bytes, so fp64 holds every sum."""
    is_known = np.logical_and.outer((a.low == a.high).all(-1), (b.low == b.high).all(0))
    result = _wrapped((a.low * 1.0) @ (b.low * 1.0), torch.int32)
    return _or_anything(is_known, result, result, torch.int32)


def to_integer(x, dtype):
    """A type of memory saturates, and int32 wraps."""
    if dtype not in (torch.int32, torch.int64):
        return between(np.clip(x.low, *_limits(dtype)), np.clip(x.high, *_limits(dtype)))
    return x if dtype == torch.int64 else _sum_of(x.low, _width(x), dtype)
