"""Shifts, the bits of numbers, and Philox."""

from collections.abc import Sequence

from tilewright.core.dtypes import BOOL, F32, I32, I64, DType
from tilewright.ir.ops import Reinterpret
from tilewright.ir.tile import Value
from tilewright.language.recorder import build

_PHILOX_MULTIPLIERS = 0xD2511F53 - 2**32, 0xCD9E8D57 - 2**32
_PHILOX_KEY_STEPS = 0x9E3779B9 - 2**32, 0xBB67AE85 - 2**32
_NO_POSITION = 0, -(2**31)  # the least int64


def shifted(function: str, x: Value, count: Value) -> Value:
    """A count that is negative, or the width or more, shifts every bit out."""
    compute, dtype = build().map, x.dtype
    zero, most = (build().constant(number, dtype) for number in (0, dtype.bits - 1))
    is_short = compute("eq", compute("and", count, compute("not", most)), zero)
    result = compute(function, x, compute("select", is_short, count, most))
    return compute("select", is_short, result, zero) if function == "shl" else result


def bits_of(x: Value) -> Value:
    """An integer whose low bits are those of `x`."""
    if x.dtype.is_float:
        return build().map("bits", x) if x.dtype == F32 else build().add(Reinterpret(), [x], Value(I32, x.axes))
    return build().cast(x, I32) if x.dtype == BOOL else x


def from_bits(bits: Value, dtype: DType) -> Value:
    """The element of `dtype` in an integer's low bits."""
    bits = bits if dtype == I64 else build().cast(bits, I32)
    if dtype == F32:
        return build().map("from_bits", bits)
    if dtype.is_float:
        return build().add(Reinterpret(), [bits], Value(dtype, bits.axes))
    return build().cast(bits, dtype)


def halves(x: Value) -> list[Value]:
    """The low and the high word of an integer, as an int64."""
    if x.dtype == I32:
        return [x, build().map("shr", x, 31)]
    return [build().cast(half, I32) for half in (x, build().map("shr", x, build().constant(32, I64)))]


def philox(counter: Sequence[Value | int], key: Sequence[Value]) -> list[Value]:
    """The four words of Philox4x32-10."""
    compute, words = build().map, [x if isinstance(x, Value) else build().constant(x, I32) for x in counter]
    for _ in range(10):
        high0, low0 = (compute(half, words[0], _PHILOX_MULTIPLIERS[0]) for half in ("mulhi", "mul"))
        high1, low1 = (compute(half, words[2], _PHILOX_MULTIPLIERS[1]) for half in ("mulhi", "mul"))
        mixed0, mixed1 = compute("xor", words[1], key[0]), compute("xor", words[3], key[1])
        words = [compute("xor", high1, mixed0), low1, compute("xor", high0, mixed1), low0]
        key = [compute("add", word, step) for word, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    return words


def uniform(seed: Value, positions: Sequence[Value]) -> Value:
    """A multiple of 2^-24 in [0, 1). Four neighbours of the last position take the four words of one counter.

    That is the last position over 4, and the one before it. Each earlier pair is a counter that gives a new key.
    """
    compute, key, (*leading, last) = build().map, halves(seed), positions
    groups = [halves(x) for x in (*leading, compute("shr", last, build().constant(2, last.dtype)))]
    padded: list[Sequence[Value | int]] = [*[_NO_POSITION] * (len(groups) % 2), *groups]
    for outer, inner in zip(padded[::2], padded[1::2], strict=True):
        key = philox([*inner, *outer], key[:2])
    odd, upper = (compute("ne", compute("and", build().cast(last, I32), bit), 0) for bit in (1, 2))
    word = compute("select", upper, compute("select", odd, key[3], key[2]), compute("select", odd, key[1], key[0]))
    return compute("mul", build().cast(compute("and", compute("shr", word, 8), 2**24 - 1), F32), 2.0**-24)
