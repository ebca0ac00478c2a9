"""What a scaled tensor stands for, and bounds on what a tile loads as once it has been quantized."""

import ml_dtypes
import numpy as np
import torch

import tilewright as tw
from tests.fuzz.oracle import floats
from tests.fuzz.oracle.bits import anything
from tests.fuzz.oracle.bounds import ABOVE, BELOW, NAN, NON_FINITE, between, exactly, where
from tests.support import quantizing
from tests.support.operands import INTEGER_CODES, NIBBLES


def _with_float_codes(tensor):
    """Its bytes, as a format that the reference can unpack."""
    form, axis, data = tensor.format, tensor._axis, tensor.data
    if form.element not in INTEGER_CODES:
        return tensor
    if data.itemsize > 1:
        data = data.movedim(axis, -1).flatten().clone().view(torch.uint8).view(*data.movedim(axis, -1).shape[:-1], -1)
        data = data.movedim(-1, axis)
    element = quantizing.FP4 if form.element in NIBBLES else torch.float8_e4m3fn
    return tw.Scaled(data.view(torch.uint8), tensor.scales, form.replace(element=element), axis=axis)


def unpack(tensor):
    """Its codes, its scales, their padding, and its zero points in the shape of the scales."""
    codes, scales, padding = quantizing.unpack(_with_float_codes(tensor))
    zeros = tensor.zeros.numpy() if torch.is_tensor(tensor.zeros) else np.full(scales.shape, tensor.zeros or 0)
    if whole := INTEGER_CODES.get(tensor.format.element):
        codes = (codes.view(np.uint8).astype(np.int32) - whole[0]) % len(whole) + whole[0]
    return codes, scales, padding, zeros


def decode(tensor):
    form, axis, (codes, scales, _, zeros) = tensor.format, tensor._axis, unpack(tensor)
    if form.element in INTEGER_CODES:
        codes = codes - quantizing.dequantize(np.ones(codes.shape), zeros, form, axis=axis).numpy()
    is_unsigned = (form.element, form.scale) == (tw.NVFP4.element, tw.NVFP4.scale)
    found = quantizing.dequantize(codes, abs(scales) if is_unsigned else scales, form, axis=axis, amax=tensor._amax)
    return (found * (1 if tensor._global_scale is None else tensor._global_scale)).double().numpy()


def _block_max(x, rows, run):
    """At each element."""
    height, width = x.shape[-2:]
    x = np.maximum.reduceat(np.maximum.reduceat(x, np.arange(0, height, rows), -2), np.arange(0, width, run), -1)
    return x.repeat(rows, -2).repeat(run, -1)[..., :height, :width]


def _steps(top, form, amax, global_scale):
    """What a code of 1 stands for in a block whose largest magnitude is `top`. It never falls as `top` rises."""
    alone = form.replace(block=(1, 1), amax_rows=1)
    top = torch.from_numpy(np.clip(top, floats.LEAST_NORMAL, floats.LARGEST))
    scales = quantizing.scale(top, alone, amax=amax, global_scale=global_scale)[1].astype(np.float64)
    if amax is not None:
        return scales * float(amax) / float(quantizing.largest(form.element) * quantizing.largest(form.scale))
    return scales * float(np.float32(1 if global_scale is None else float(global_scale)))


def _integer_round_trip(x, form, global_scale, zeros):
    """`zeros` is a number, or "each"."""
    codes, is_finite, rounding = INTEGER_CODES[form.element], x.may_be_finite, floats.FUNCTION_ERROR
    factor, zero = (
        float(np.float32(1 if global_scale is None else float(global_scale))),
        0 if zeros == "each" else zeros,
    )

    def extents(low, high):
        """How far each block reaches below zero, and above."""
        return [_block_max(np.where(is_finite, np.maximum(end, 0), 0), *form.block) for end in (-low, high)]

    (least_below, least_above), (below, above) = extents(x.high, x.low), extents(x.low, x.high)
    if is_asymmetric := zeros == "each" and not codes[0]:
        sizes, count = (least_below + least_above, below + above), codes[-1]
    else:
        sizes = np.maximum(least_below, least_above), np.maximum(below, above)
        count = min(reach for reach in (codes[-1] - zero, zero - codes[0]) if reach)
    low, high = (size / count / factor * (1 + sign * rounding) for size, sign in zip(sizes, (-1, 1)))
    fits = sizes[1] < 2.0**127 * min(factor, 1)  # a code times its scale is an fp32 too
    is_usual = (high < float(quantizing.largest(form.scale))) & ((low > 2.0**-120) | (high == 0)) & fits
    low, high = (floats.round_numbers(end, form.scale) * factor for end in (low, high))
    steps = between(low * (1 - rounding), high * (1 + rounding))

    def nearest(numbers):
        return floats.apply(lambda a, step: np.rint(a / np.maximum(step, floats.LEAST)), numbers, steps)

    points = nearest(between(least_below, below)) if is_asymmetric else between(zero, zero)
    points, found = [np.clip(end, 0, codes[-1]) for end in points[:2]], nearest(between(x.low, x.high))
    ends = (np.clip(end, codes[0] - point, codes[-1] - point) for end, point in zip(found, points[::-1]))
    return where(exactly(is_usual), floats.apply(np.multiply, between(*ends), steps), anything(torch.float32))


def round_trip(x, form, *, amax=None, global_scale=None, is_stochastic=False, zeros="each"):
    """Blocks run along the last axis of `x`. An element that its code can't hold spoils its whole block."""
    if not x.low.size:
        return x
    block = form.block[0] * form.amax_rows, form.block[1]
    if form.element in INTEGER_CODES:
        return _spoiled(_integer_round_trip(x, form, global_scale, zeros), x, NON_FINITE, block)
    least = np.where(x.special == 0, np.maximum(np.maximum(x.low, -x.high), 0), 0)
    steps = [_steps(_block_max(top, *block), form, amax, global_scale) for top in (least, x.size)]
    is_exact = form.scale == torch.float8_e8m0fnu and global_scale is None
    error = 0 if is_exact else floats.FUNCTION_ERROR
    steps = between(steps[0] * (1 - error), steps[1] * (1 + error))

    def code(number, step):
        scaled = number / np.maximum(step, floats.LEAST)
        return np.clip(scaled, -floats.LARGEST, floats.LARGEST)

    def distance_to_neighbours(scaled, *_):
        limits = ml_dtypes.finfo(quantizing.TYPES[form.element])
        return np.maximum(abs(scaled), float(limits.smallest_normal)) * float(limits.eps) * is_stochastic

    codes = floats.to_float(floats.apply(code, x, steps, slack=distance_to_neighbours), form.element)
    values = floats.apply(np.multiply, codes, steps, slack=lambda *_: 0 if is_exact else floats.LEAST)
    values = _spoiled(values, x, NON_FINITE if form.element == quantizing.FP4 else ABOVE | BELOW, block)
    overflows = ~np.isfinite(steps.high)  # once it is divided by the global scale
    return where(exactly(overflows), anything(torch.float32), values)


def _spoiled(values, x, spoilers, block):
    may_be_spoiled = _block_max(x.special & spoilers != 0, *block)
    is_spoiled = _block_max(~x.may_be_finite & (x.special & ~spoilers == 0), *block) | ~x.may_be_finite
    low, high = np.where(is_spoiled, np.inf, values.low), np.where(is_spoiled, -np.inf, values.high)
    return between(low, high, values.special | may_be_spoiled * NAN)
