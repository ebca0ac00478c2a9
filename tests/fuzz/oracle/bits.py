"""Bounds on a number's bits as another dtype, and Philox."""

import numpy as np
import torch

from tests.fuzz.oracle.bounds import ABOVE, BELOW, NON_FINITE, between, exactly, where
from tests.fuzz.oracle.floats import LARGEST
from tests.support.quantizing import TYPES

WORD = np.uint64(2**32 - 1)


def anything(dtype):
    if dtype.is_floating_point:
        return between(-LARGEST, LARGEST, NON_FINITE)
    return between(0, 1) if dtype == torch.bool else between(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def view(x, own, dtype):
    """Bounds hold neither a zero's sign nor a NaN's payload, so those may have any bits."""
    bits, is_known = x.low, x.low == x.high
    if own.is_floating_point:
        is_infinite = ~x.may_be_finite & ((x.special == ABOVE) | (x.special == BELOW))
        is_known = is_known & (x.special == 0) & (x.low != 0) | is_infinite
        bits = np.asarray(np.where(x.special == BELOW, -np.inf, x.low)).astype(TYPES[own]).view(f"u{own.itemsize}")
    wanted = TYPES[dtype] if dtype.is_floating_point else f"{'i' if dtype.is_signed else 'u'}{dtype.itemsize}"
    numbers = bits.astype(f"u{dtype.itemsize}").view(wanted)
    return where(exactly(is_known), exactly(numbers), anything(dtype))


def _words(numbers):
    numbers = np.asarray(numbers, np.int64).astype(np.uint64)
    return [numbers & WORD, numbers >> 32]


def _philox(counter, key):
    for _ in range(10):
        first, second = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [second >> 32 ^ counter[1] ^ key[0], second & WORD, first >> 32 ^ counter[3] ^ key[1], first & WORD]
        key = [(key[0] + 0x9E3779B9) & WORD, (key[1] + 0xBB67AE85) & WORD]
    return counter


def uniform(seed, *positions):
    """`uniform` of `tests/idioms/calls.py`, on arrays."""
    *leading, last = positions
    numbers, words = [*[-(2**63)] * (len(positions) % 2), *leading, last >> 2], _words(seed)
    for outer, inner in zip(numbers[::2], numbers[1::2]):
        words = _philox([*_words(inner), *_words(outer)], words[:2])
    return (np.choose(last % 4, words) >> 8) / 2**24
