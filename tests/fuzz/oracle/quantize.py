"""Bounds on what a tile loads as once it has been quantized."""

import ml_dtypes
import numpy as np
import torch

from tests.fuzz.oracle import floats
from tests.fuzz.oracle.bounds import ABOVE, BELOW, NAN, NON_FINITE, between
from tests.support import quantizing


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


def round_trip(x, form, *, amax=None, global_scale=None, is_stochastic=False):
    """Blocks run along the last axis of `x`. An element that its code can't hold spoils its whole block."""
    if not x.low.size:
        return x
    block = form.block[0] * form.amax_rows, form.block[1]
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
    spoilers = NON_FINITE if form.element == quantizing.FP4 else ABOVE | BELOW
    may_be_spoiled = _block_max(x.special & spoilers != 0, *block)
    is_spoiled = _block_max(~x.may_be_finite & (x.special & ~spoilers == 0), *block) | ~x.may_be_finite
    low, high = np.where(is_spoiled, np.inf, values.low), np.where(is_spoiled, -np.inf, values.high)
    overflows = ~np.isfinite(steps.high)  # once it is divided by the global scale
    low, high = np.where(overflows, -floats.LARGEST, low), np.where(overflows, floats.LARGEST, high)
    return between(low, high, values.special | may_be_spoiled * NAN | overflows * NON_FINITE)
