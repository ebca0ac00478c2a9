"""Bounds on fp32 arithmetic, NaN and infinity included."""

import functools
import itertools

import numpy as np
import torch

from tests.fuzz.oracle.bounds import ABOVE, BELOW, NAN, NON_FINITE, SPECIALS, between, special_of
from tests.support.quantizing import TYPES, largest

FUNCTION_ERROR = 2.0**-21  # a few ulp
SUM_ERROR = 2.0**-17  # of the sum of absolute terms: matrix units truncate, at each of some dozens of steps
FP8_SUM_ERROR = 2.0**-9  # a unit that multiplies FP8 by FP8 may keep only 13 bits of a short sum
LEAST, LEAST_NORMAL, LARGEST = 2.0**-149, 2.0**-126, float(np.finfo(np.float32).max)
FAR = 2.0**400  # past fp32, but fp64 holds its square


def _samples(x):
    """Values of `x` at which a function has its extremes, each with where `x` may have it, and whether it is finite."""
    finite = x.may_be_finite
    has_zero = (x.low <= 0) & (x.high >= 0)
    found = [(x.low, finite), (x.high, finite & (x.low != x.high)), (0.0, has_zero), (-0.0, has_zero)]
    specials = [(value, x.special & bit != 0) for bit, value in SPECIALS.items()]
    return [(np.float64(v), at, i < len(found)) for i, (v, at) in enumerate(found + specials) if at.any()]


def _with_overflow(low, high, special):
    """A range that passes fp32's is kept, since a product that overflows alone may not once it is fused with a sum."""
    return between(low, high, special | (high > LARGEST) * ABOVE | (low < -LARGEST) * BELOW)


def apply(function, *operands, slack=None):
    """`function` is monotonic in each operand on either side of zero. `slack` takes its result and its operands."""
    shape = np.broadcast_shapes(*(x.low.shape for x in operands))
    low, high, special = np.full(shape, np.inf), np.full(shape, -np.inf), np.zeros(shape, np.uint8)
    for samples in itertools.product(*map(_samples, operands)):
        numbers, places, are_finite = zip(*samples)
        at, result = functools.reduce(np.logical_and, places), function(*numbers)
        if all(are_finite):
            result = np.clip(result, -FAR, FAR)  # on the way to a pole it takes every large value
        is_finite, error = at & np.isfinite(result), slack(result, *numbers) if slack else 0
        low = np.where(is_finite, np.minimum(low, result - error), low)
        high = np.where(is_finite, np.maximum(high, result + error), high)
        special = special | special_of(result) * at
    return _with_overflow(low, high, special)


def _rounding(function, least):
    return functools.partial(apply, function, slack=lambda result, *_: FUNCTION_ERROR * abs(result) + least)


def _summing(function):
    """Any sum may be a step of a loop's, and so be reordered."""
    return functools.partial(apply, function, slack=lambda _, a, b: SUM_ERROR * (abs(a) + abs(b)) + LEAST_NORMAL)


def _wave(function, x):
    """Its slope is at most 1."""
    low, high = _finite_ends(x)
    middle = function((low + high) / 2)
    reach = (high - low) / 2 + FUNCTION_ERROR * (abs(middle) + high - low) + LEAST_NORMAL
    low, high = np.maximum(middle - reach, -1 - FUNCTION_ERROR), np.minimum(middle + reach, 1 + FUNCTION_ERROR)
    is_finite = x.may_be_finite
    return between(np.where(is_finite, low, np.inf), np.where(is_finite, high, -np.inf), (x.special != 0) * NAN)


FUNCTIONS = {
    "neg": functools.partial(apply, np.negative),
    "abs": functools.partial(apply, np.abs),
    "maximum": functools.partial(apply, np.fmax),
    "minimum": functools.partial(apply, np.fmin),
    "add": _summing(np.add),
    "sub": _summing(np.subtract),
    "mul": _rounding(np.multiply, LEAST),
    "div": _rounding(np.divide, LEAST),
    "exp": _rounding(np.exp, LEAST_NORMAL),
    "log": _rounding(np.log, LEAST_NORMAL),
    "exp2": _rounding(np.exp2, LEAST_NORMAL),
    "log2": _rounding(np.log2, LEAST_NORMAL),
    "sin": functools.partial(_wave, np.sin),
    "cos": functools.partial(_wave, np.cos),
    "erf": _rounding(lambda x: torch.erf(torch.tensor(x)).numpy(), LEAST_NORMAL),
    "floor": functools.partial(apply, np.floor),
    "ceil": functools.partial(apply, np.ceil),
    "round": functools.partial(apply, np.rint),
    "tanh": _rounding(np.tanh, LEAST_NORMAL),
    "sigmoid": _rounding(lambda x: 1 / (1 + np.exp(-x)), LEAST_NORMAL),
    "sqrt": _rounding(np.sqrt, 0),
    "rsqrt": _rounding(lambda x: 1 / np.sqrt(x), 0),
}


def compare(function, a, b):
    """For `<` and `<=`."""
    found = apply(lambda x, y: function(x, y) * 1.0, a, b)
    return between(found.low.astype(np.int64), found.high.astype(np.int64))


def _sum_of(low, high, size, error, may_be_finite, special):
    """A partial sum may overflow where the whole does not."""
    slack = error * size + LEAST_NORMAL
    low, high = np.where(may_be_finite, low - slack, np.inf), np.where(may_be_finite, high + slack, -np.inf)
    return between(low, high, special | (size + slack > LARGEST) * NON_FINITE)


def _finite_ends(x):
    return np.where(x.may_be_finite, x.low, 0), np.where(x.may_be_finite, x.high, 0)


def total(x, axis, how="reduce"):
    """With "accumulate", each running sum."""
    add, any_bit, every = (functools.partial(getattr(f, how), axis=axis) for f in (np.add, np.bitwise_or, np.minimum))
    (low, high), special = _finite_ends(x), any_bit(x.special)
    special = special | (special == ABOVE | BELOW) * NAN
    return _sum_of(add(low), add(high), add(x.size), SUM_ERROR, every(x.may_be_finite), special)


def product(a, b, error):
    """A term that isn't finite leaves a sum that isn't. Which one it leaves is open, as an operand may be split up."""

    def in_any_term(left, right):
        return np.logical_or.outer(left.any(-1), right.any(0))

    (a_low, a_high), (b_low, b_high) = _finite_ends(a), _finite_ends(b)
    middle = (a_low + a_high) / 2 @ ((b_low + b_high) / 2)
    spread = ((a_high - a_low) @ b.size + a.size @ (b_high - b_low)) / 2
    may_be_finite, special = ~in_any_term(~a.may_be_finite, ~b.may_be_finite), in_any_term(a.special, b.special)
    return _sum_of(middle - spread, middle + spread, a.size @ b.size, error, may_be_finite, special * NON_FINITE)


def round_numbers(numbers, dtype):
    """To nearest even. FP8 and FP4 saturate."""
    numbers = np.float32(numbers)
    if dtype.itemsize == 1:
        numbers = np.clip(numbers, -largest(dtype), largest(dtype))
    return np.asarray(numbers).astype(TYPES[dtype]).astype(np.float64)


def to_float(x, dtype):
    if dtype.itemsize == 1:
        return apply(lambda numbers: round_numbers(numbers, dtype), x)
    low, high, top = round_numbers(x.low, dtype), round_numbers(x.high, dtype), float(largest(dtype))
    special = x.special | (special_of(low) | special_of(high)) * x.may_be_finite
    low, high = np.maximum(low, -top), np.minimum(high, top)
    return between(np.where(low <= high, low, np.inf), np.where(low <= high, high, -np.inf), special)


def to_integer(x, dtype):
    """Truncates and saturates, with NaN as 0."""
    limits, cut = (
        torch.iinfo(dtype),
        apply(lambda numbers: np.nan_to_num(np.trunc(numbers), posinf=FAR, neginf=-FAR), x),
    )

    def saturate(end):
        inside = np.where((limits.min < end) & (end < limits.max), end, 0).astype(np.int64)
        return np.where(end >= limits.max, limits.max, np.where(end <= limits.min, limits.min, inside))

    return between(saturate(cut.low), saturate(cut.high))


def from_integer(x, dtype):
    """On its way to a narrower float, an integer may or may not be rounded to fp32 first."""
    low, high = (end.astype(np.float32).astype(np.float64) for end in (x.low, x.high))
    if dtype != torch.float32:
        low, high = low - abs(low) * 2.0**-23 * (abs(low) > 2**24), high + abs(high) * 2.0**-23 * (abs(high) > 2**24)
    return to_float(between(low, high), dtype)
