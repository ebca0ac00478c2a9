"""Writes quantization as ordinary tile IR, so that the interpreter and every back end share one arithmetic.

It takes an f32 tile and the axes that blocks run along, and gives codes and scales with the tile's axes. A scale
depends only on `BlockMax` and scalars, so a back end computes it once a block: an element costs an abs, a max, a
product and a cast. No product feeds a sum, so fusing them can't change a byte. docs/formats.md has the rules.

Codes saturate, and only FP8 has a NaN. What they can't hold makes their block's scale NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.dtypes import E2M1, E8M0, F32, I32, DType, integer_range
from tilewright.core.formats import DTYPES, RANGES, Format, Range, amax_range, scale_dtype
from tilewright.ir.ops import BlockMax, Index, StochasticRound
from tilewright.ir.tile import Axis, Value, joined_axes
from tilewright.language.recorder import build
from tilewright.language.values.bits import philox

FLT_MAX = RANGES[F32].largest
_MANTISSA_BITS = 23
_LEAST_SCALE_BITS = 0x00400000  # 2^-127, which is subnormal
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it rounds to an integer, which the last bits then count
NOISE_BYTES = 16  # that one counter gives
ScaleBlock = Sequence[tuple[Axis, int]]  # its extent along each of its axes
_Scales = tuple[Value, Value, Value]  # as they are stored, in f32, and the multiplier that makes elements into codes


class Quantized(NamedTuple):
    codes: Value
    scales: Value
    factors: Value  # the scales in f32
    zeros: Value | None = None  # in f32, for integer codes


def compute(function: str, *operands: Value | float) -> Value:
    return build().map(function, *operands)


def _named(name: str, value: Value) -> Value:
    """For the generated source. A named tile is given registers of its own, so only those that need them have names."""
    value.name = value.name or name
    return value


def reciprocal(number: float) -> float:
    return float(np.float32(1) / np.float32(number))


def reach(element: DType, zero: int | None) -> int:
    """What a block's size is mapped to: the steps from its zero point to the nearer end, unless it is an end itself.

    With None, the block chooses its zero point, and its size is its whole range.
    """
    least, largest = integer_range(element)
    return largest - least if zero is None else min(largest - zero, zero - least) or largest - least


def quantize(
    x: Value,
    form: Format,
    block: ScaleBlock,
    global_scale: Value | None = None,
    amax: Value | None = None,
    noise: Value | None = None,
    zero: int | None = 0,
) -> Quantized:
    """With `noise`, codes are rounded stochastically. A `zero` of None gives each block of unsigned codes its own."""
    element, scale, below = DTYPES[form.element], scale_dtype(form), None
    # A block has one scale, whatever global scales its rows have.
    if global_scale and (scale in (E8M0, F32) or any(axis in global_scale.axes for axis, _ in block)):
        x, global_scale = compute("mul", x, compute("div", 1.0, global_scale)), None
    if zero is None:
        above, below = (_block_max(compute("max_nan", side, 0.0), block, "max_nan") for side in (x, compute("neg", x)))
        above, below = compute("abs", above), compute("abs", below)
        size, witness = compute("min", compute("add", above, below), FLT_MAX), compute("max_nan", above, below)
    else:
        has_nan = element.is_float and element != E2M1
        top = _named("block_max", _block_max(compute("abs", x), block, "max" if has_nan else "max_nan"))
        size = compute("max", top, 0.0)  # zero in place of NaN
        witness = size if has_nan else top  # not finite if the block's scale must be NaN
    steps = 0 if element.is_float else reach(element, zero)
    limits = Range(float(steps), 1.0, steps.bit_length() - 1) if steps else RANGES[element]
    if scale == E8M0:
        scales, factors, multiplier = _power_of_two_scales(size, witness, limits, form.rule)
    elif scale == F32:
        multiplier = _stretch(limits.largest, size)
        scales = factors = compute("if_finite", compute("div", 1.0, multiplier), witness)
    else:
        scales, factors, multiplier = _rounded_scales(size, witness, form, limits, global_scale, amax)
    scaled = compute("mul", x, _named("multiplier", multiplier))
    if not element.is_float:
        zeros = _zero_points(below, multiplier, element) if below else build().constant(float(zero or 0))
        return Quantized(_integer_codes(scaled, zeros, noise, element), scales, factors, zeros)
    if noise:
        scaled = build().add(StochasticRound(element), [scaled, noise], Value(F32, joined_axes([scaled, noise])))
    return Quantized(build().cast(scaled, element), scales, factors)


def _zero_points(below: Value, multiplier: Value, element: DType) -> Value:
    steps = compute("min", compute("mul", below, multiplier), float(integer_range(element)[1]))
    return compute("sub", compute("add", steps, _ROUNDER), _ROUNDER)


def _integer_codes(scaled: Value, zeros: Value, noise: Value | None, element: DType) -> Value:
    least, largest = (compute("sub", float(end), zeros) for end in integer_range(element))
    steps = compute("min", compute("max", scaled, least), largest)
    if noise:  # it stays under half a step, and the product is exact
        steps = compute("add", steps, compute("mul", compute("sub", build().cast(noise, F32), 127.5), 2.0**-8))
    shift = compute("sub", build().cast(zeros, I32), _ROUNDER_BITS)
    return build().cast(compute("add", compute("bits", compute("add", steps, _ROUNDER)), shift), element)


def _block_max(top: Value, block: ScaleBlock, function: str) -> Value:
    last = top.axes[-1:]
    # In one order, so that stores of square blocks both ways share their maxima.
    for axis, extent in sorted(block, key=lambda pair: pair[0] not in last):
        if axis.whole and axis.size <= extent:
            top = build().reduce(top, axis, function)
        elif extent > 1:
            top = build().add(BlockMax(axis, function, extent), [top], Value(F32, top.axes))
    return top


def _power_of_two_scales(size: Value, witness: Value, limits: Range, rule: str) -> _Scales:
    if rule == "up":
        bits = compute("bits", compute("mul", size, reciprocal(limits.largest)))
        ceiling = compute("shr", compute("add", bits, 2**_MANTISSA_BITS - 1), _MANTISSA_BITS)
        exponent = compute("select", compute("le", bits, _LEAST_SCALE_BITS), 0, compute("min", ceiling, 254))
    else:
        bits = compute("bits", size)
        if rule == "even":
            bits = compute("add", bits, 2 ** (_MANTISSA_BITS - limits.mantissa_bits - 1))
        top_exponent = math.floor(math.log2(limits.largest))
        exponent = compute("max", compute("sub", compute("shr", bits, _MANTISSA_BITS), top_exponent), 0)
    field = _named("exponent_field", compute("shl", exponent, _MANTISSA_BITS))
    fields = field, compute("sub", 254 << _MANTISSA_BITS, field)
    factors, multiplier = (compute("from_bits", compute("max", x, _LEAST_SCALE_BITS)) for x in fields)
    scales, factors = (compute("if_finite", x, witness) for x in (compute("from_bits", field), factors))
    return build().cast(scales, E8M0), factors, multiplier


def _stretch(largest: float, amax: Value) -> Value:
    """The finite factor that takes `amax` to `largest`, or 1 if it is zero or infinite."""
    factor = _named("stretch", compute("min", compute("div", largest, _named("amax", amax)), FLT_MAX))
    is_extreme = _named("is_extreme", compute("or", compute("eq", amax, 0.0), compute("eq", factor, 0.0)))
    return compute("select", is_extreme, 1.0, factor)


def _rounded_scales(
    size: Value, witness: Value, form: Format, limits: Range, decode: Value | None, amax: Value | None
) -> _Scales:
    """`decode` is the global scale, unless `amax` gives that."""
    encode = None
    if amax:
        encode = _named("encode", _stretch(amax_range(form), amax))
        decode = _named("global_scale", compute("div", 1.0, encode))
    elif decode:
        encode = _named("encode", compute("min", compute("div", 1.0, decode), FLT_MAX))
    scale, share = scale_dtype(form), reciprocal(limits.largest)
    wanted = compute("mul", size, compute("mul", encode, share) if encode else share)
    if scale.bits > 8:  # only casts to FP8 saturate
        wanted = compute("max", compute("min", wanted, RANGES[scale].largest), -RANGES[scale].largest)
    scales = build().cast(compute("if_finite", wanted, witness), scale)
    factors = build().cast(scales, F32)
    step = compute("mul", factors, decode) if decode else factors
    return scales, factors, compute("min", compute("div", 1.0, step), FLT_MAX)


def random_bytes(seed: Value, axis: Axis, counter: Callable[[Value], Sequence[Value | int]]) -> Value:
    """A byte for each element, by Philox4x32-10. `counter` takes the number of a group of 16 along `axis`."""
    groups = build().add(Index(axis, NOISE_BYTES), [], Value(I32, (axis,)))
    high = compute("floordiv", seed, build().constant(2**32, seed.dtype))
    key = [build().cast(word, I32) for word in (seed, high)]
    words = philox(counter(groups), key)
    position = build().index(axis)
    odd, upper = (compute("ne", compute("and", position, bit), 0) for bit in (4, 8))
    word = compute("select", upper, compute("select", odd, words[3], words[2]), compute("select", odd, *words[1::-1]))
    return compute("and", compute("shr", word, compute("shl", compute("and", position, 3), 3)), 255)
