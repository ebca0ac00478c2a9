"""Writes quantization as ordinary tile IR, so that the interpreter and every back end share one arithmetic.

It takes an f32 tile and the axes that blocks run along, and gives codes and scales with the tile's axes. A scale
depends only on `BlockMax` and scalars, so a back end computes it once a block: an element costs an abs, a max, a
product and a cast. No product feeds a sum, so fusing them can't change a byte. docs/formats.md has the rules.

Codes saturate, and FP4 has no NaN. What they can't hold makes their block's scale NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.dtypes import E2M1, E8M0, F32, I32, DType
from tilewright.core.formats import DTYPES, RANGES, Format, amax_range, scale_dtype
from tilewright.ir.ops import BlockMax, Index, StochasticRound
from tilewright.ir.tile import Axis, Value, joined_axes
from tilewright.language.recorder import build

FLT_MAX = RANGES[F32].largest
_MANTISSA_BITS = 23
_LEAST_SCALE_BITS = 0x00400000  # 2^-127, which is subnormal
_PHILOX_MULTIPLIERS = (0xD2511F53 - 2**32, 0xCD9E8D57 - 2**32)
_PHILOX_KEY_STEPS = (0x9E3779B9 - 2**32, 0xBB67AE85 - 2**32)
NOISE_RUN = 16  # the bytes that one counter gives


class Quantized(NamedTuple):
    codes: Value
    scales: Value
    factors: Value  # the scales in f32


def compute(function: str, *operands: Value | float) -> Value:
    return build().map(function, *operands)


def reciprocal(number: float) -> float:
    return float(np.float32(1) / np.float32(number))


def quantize(
    x: Value,
    form: Format,
    runs: Sequence[tuple[Axis, int]],
    *,
    global_scale: Value | None = None,
    amax: Value | None = None,
    noise: Value | None = None,
) -> Quantized:
    """`runs` gives a block's extent along each of its axes. With `noise`, codes are rounded stochastically."""
    element, scale = DTYPES[form.element], scale_dtype(form)
    if global_scale and scale in (E8M0, F32):
        x = compute("mul", x, compute("div", 1.0, global_scale))
    top = _block_amax(x, runs, "max_nan" if element == E2M1 else "max")
    if scale == E8M0:
        scales, factors, multiplier = _power_of_two_scales(top, element, form.rule)
    elif scale == F32:
        scales, factors, multiplier = _exact_scales(top, element)
    else:
        scales, factors, multiplier = _rounded_scales(top, element, scale, *_global_scales(form, global_scale, amax))
    scaled = compute("mul", x, multiplier)
    if noise:
        scaled = build().add(StochasticRound(element), [scaled, noise], Value(F32, joined_axes([scaled, noise])))
    return Quantized(build().cast(scaled, element), scales, factors)


class _Amax(NamedTuple):
    size: Value  # zero in place of NaN
    witness: Value  # not finite if the block's scale must be NaN


def _block_amax(x: Value, runs: Sequence[tuple[Axis, int]], function: str) -> _Amax:
    top = compute("abs", x)
    # In one order, so that stores of square blocks both ways share their maxima.
    for axis, run in sorted(runs, key=lambda pair: pair[0] not in x.axes[-1:]):
        if axis.whole and axis.size <= run:
            top = build().reduce(top, axis, function)
        elif run > 1:
            top = build().add(BlockMax(axis, function, run), [top], Value(F32, top.axes))
    size = compute("max", top, 0.0)
    return _Amax(size, top if function == "max_nan" else size)


def _power_of_two_scales(top: _Amax, element: DType, rule: str) -> tuple[Value, Value, Value]:
    limits = RANGES[element]
    if rule == "up":
        bits = compute("bits", compute("mul", top.size, reciprocal(limits.largest)))
        ceiling = compute("shr", compute("add", bits, 2**_MANTISSA_BITS - 1), _MANTISSA_BITS)
        exponent = compute("select", compute("le", bits, _LEAST_SCALE_BITS), 0, compute("min", ceiling, 254))
    else:
        bits = compute("bits", top.size)
        if rule == "even":
            bits = compute("add", bits, 2 ** (_MANTISSA_BITS - limits.mantissa_bits - 1))
        top_exponent = math.floor(math.log2(limits.largest))
        exponent = compute("max", compute("sub", compute("shr", bits, _MANTISSA_BITS), top_exponent), 0)
    field = compute("shl", exponent, _MANTISSA_BITS)
    factors, multiplier = (
        compute("from_bits", compute("max", bits, _LEAST_SCALE_BITS))
        for bits in (field, compute("sub", 254 << _MANTISSA_BITS, field))
    )
    scales, factors = (compute("if_finite", x, top.witness) for x in (compute("from_bits", field), factors))
    return build().cast(scales, E8M0), factors, multiplier


def _exact_scales(top: _Amax, element: DType) -> tuple[Value, Value, Value]:
    multiplier = _stretch(RANGES[element].largest, top.size)
    scales = compute("if_finite", compute("div", 1.0, multiplier), top.witness)
    return scales, scales, multiplier


def _stretch(largest: float, amax: Value) -> Value:
    """The finite factor that takes `amax` to `largest`, or 1 if it is zero or infinite."""
    factor = compute("min", compute("div", largest, amax), FLT_MAX)
    return compute("select", compute("or", compute("eq", amax, 0.0), compute("eq", factor, 0.0)), 1.0, factor)


def _global_scales(form: Format, global_scale: Value | None, amax: Value | None) -> tuple[Value | None, Value | None]:
    """The factor that encodes, and the one that decodes."""
    if amax:
        encode = _stretch(amax_range(form), amax)
        return encode, compute("div", 1.0, encode)
    return global_scale and compute("min", compute("div", 1.0, global_scale), FLT_MAX), global_scale


def _rounded_scales(
    top: _Amax, element: DType, scale: DType, encode: Value | None, decode: Value | None
) -> tuple[Value, Value, Value]:
    share = reciprocal(RANGES[element].largest)
    wanted = compute("mul", top.size, compute("mul", encode, share) if encode else share)
    if scale.bits > 8:  # only casts to FP8 saturate
        wanted = compute("max", compute("min", wanted, RANGES[scale].largest), -RANGES[scale].largest)
    scales = build().cast(compute("if_finite", wanted, top.witness), scale)
    factors = build().cast(scales, F32)
    step = compute("mul", factors, decode) if decode else factors
    return scales, factors, compute("min", compute("div", 1.0, step), FLT_MAX)


def random_bytes(seed: Value, axis: Axis, counter: Callable[[Value], Sequence[Value | int]]) -> Value:
    """A byte for each element, by Philox4x32-10. `counter` takes the number of a run of 16 along `axis`."""
    runs = build().add(Index(axis, NOISE_RUN), [], Value(I32, (axis,)))
    high = compute("floordiv", seed, build().constant(2**32, seed.dtype))
    key = [build().cast(word, I32) for word in (seed, high)]
    words = list(counter(runs))
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            (compute("mulhi", word, multiplier), compute("mul", word, multiplier))
            for word, multiplier in zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        mixed0, mixed1 = compute("xor", words[1], key[0]), compute("xor", words[3], key[1])
        words = [compute("xor", high1, mixed0), low1, compute("xor", high0, mixed1), low0]
        key = [compute("add", word, step) for word, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    position = build().index(axis)
    odd, upper = (compute("ne", compute("and", position, bit), 0) for bit in (4, 8))
    word = compute("select", upper, compute("select", odd, words[3], words[2]), compute("select", odd, *words[1::-1]))
    return compute("and", compute("shr", word, compute("shl", compute("and", position, 3), 3)), 255)
