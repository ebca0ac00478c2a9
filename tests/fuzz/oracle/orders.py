"""Bounds on sorts, and on the positions of extremes. Each works along the last axis, and ranks what is outside last."""

import numpy as np

from tests.fuzz.oracle.bounds import ABOVE, BELOW, NAN, between
from tests.fuzz.oracle.floats import LARGEST


def _ends(x):
    """The least and the greatest that each element may be, with NaN as the greatest of all."""
    if x.low.dtype.kind == "i":
        return x.low, x.high
    has_nan, above, below = (x.special & bit != 0 for bit in (NAN, ABOVE, BELOW))
    least = np.select([below, x.may_be_finite, above], [-np.inf, x.low, np.inf], np.nan)
    return least, np.select([has_nan, above, x.may_be_finite], [np.nan, np.inf, x.high], -np.inf)


def _order(keys, inside, is_descending, is_nan_first):
    """It is stable, and the zeros are equal."""
    is_nan = keys != keys
    keys = np.where(is_nan, 0, keys if not is_descending else ~keys if keys.dtype.kind == "i" else -keys)
    return np.lexsort((keys, is_nan != is_nan_first, ~inside))


def positions(x, inside, is_descending, is_nan_first):
    """Where the sorted elements come from: anywhere, unless all of them are certain."""
    least, greatest = _ends(x)
    is_known = ((least == greatest) | (least != least) | ~inside).all(-1, keepdims=True)
    order = _order(least, inside, is_descending, is_nan_first)
    return between(np.where(is_known, order, 0), np.where(is_known, order, order.shape[-1] - 1))


def values(x, inside, is_descending):
    """The element of each rank never falls as any element rises."""
    low, high = (np.take_along_axis(end, _order(end, inside, is_descending, is_descending), -1) for end in _ends(x))
    if x.low.dtype.kind == "i":
        return between(low, high)
    special = np.isnan(high) * NAN | (~np.isnan(low) & ~(high < np.inf)) * ABOVE | np.isneginf(low) * BELOW
    is_finite = (low < np.inf) & ~np.isneginf(high)
    low, high = np.nan_to_num(low, neginf=-LARGEST), np.nan_to_num(high, nan=LARGEST, posinf=LARGEST)
    return between(np.where(is_finite, low, np.inf), np.where(is_finite, high, -np.inf), special)
