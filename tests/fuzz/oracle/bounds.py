"""The values that each element of an array may have."""

from typing import NamedTuple

import numpy as np

NAN, ABOVE, BELOW = np.uint8(1), np.uint8(2), np.uint8(4)
SPECIALS = {NAN: np.nan, ABOVE: np.inf, BELOW: -np.inf}
NON_FINITE = NAN | ABOVE | BELOW


class Bounds(NamedTuple):
    """Any number from `low` to `high`, or one of the `SPECIALS` whose bit is set. The three arrays have one shape.

    The ends are fp64 or int64. A float that can't be finite has them at +inf and -inf, so its range is empty.
    """

    low: np.ndarray
    high: np.ndarray
    special: np.ndarray

    @property
    def may_be_finite(self):
        return self.low <= self.high

    @property
    def size(self):
        """The largest finite magnitude."""
        return np.where(self.may_be_finite, np.maximum(abs(self.low), abs(self.high)), 0)

    def map(self, function):
        return Bounds(*(np.asarray(function(part)) for part in self))

    def holds(self, numbers):
        return (self.low <= numbers) & (numbers <= self.high) | (self.special & special_of(numbers) != 0)

    def __str__(self):
        """Of one element."""
        finite = [f"from {self.low} to {self.high}"] * bool(self.may_be_finite)
        return " or ".join(finite + [str(value) for bit, value in SPECIALS.items() if self.special & bit])


def between(low, high, special=0):
    return Bounds(*np.broadcast_arrays(low, high, np.asarray(special, np.uint8)))


def special_of(numbers):
    return np.isnan(numbers) * NAN | np.isposinf(numbers) * ABOVE | np.isneginf(numbers) * BELOW


def exactly(numbers):
    numbers = np.asarray(numbers)
    if numbers.dtype.kind in "biu":
        return between(numbers.astype(np.int64), numbers.astype(np.int64))
    numbers, finite = numbers.astype(np.float64), np.isfinite(numbers)
    return between(np.where(finite, numbers, np.inf), np.where(finite, numbers, -np.inf), special_of(numbers))


def where(condition, a, b):
    """An uncertain condition gives what either side may be."""
    surely, maybe = condition.low > 0, condition.high > 0
    either = np.minimum(a.low, b.low), np.maximum(a.high, b.high), a.special | b.special
    return between(*(np.where(surely, x, np.where(maybe, both, y)) for x, y, both in zip(a, b, either)))


def fold(function, x, axis):
    """Reduces an axis that isn't empty, with a function for which a repeated element makes no difference."""
    x = x.map(lambda part: np.moveaxis(part, axis, 0))
    while (length := len(x.low)) > 1:
        x = function(*(Bounds(*(part[half] for part in x)) for half in (np.s_[: -(length // 2)], np.s_[length // 2 :])))
    return x.map(lambda part: part[0])
