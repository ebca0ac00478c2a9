"""Quantization in NumPy and ml_dtypes, from the formats' definitions. None of it uses the compiler.

    x = wild((65, 96), torch.bfloat16, seed=1)
    y = destination(x.shape, tw.MXFP8, axis=0, padded=True)  # poisoned
    assert_quantized(y, x)  # after a kernel has stored x to y: every byte, and the padding

Codes and scales are arrays of one element each, in the tensor's own dimensions: nothing is packed or shuffled.
"""

import math

import ml_dtypes
import numpy as np
import torch

import tilewright as tw

F = np.float32
FLT_MAX = np.finfo(F).max
FP4 = torch.float4_e2m1fn_x2
POISON = 0xA5  # a finite, negative code in every format, and no scale that a store makes of ordinary data
TYPES = {
    FP4: ml_dtypes.float4_e2m1fn,
    torch.float32: F,
    torch.float16: np.float16,
    torch.bfloat16: ml_dtypes.bfloat16,
    **{
        getattr(torch, f"float8_{name}"): getattr(ml_dtypes, f"float8_{name}")
        for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    },
}


def largest(dtype):
    return F(ml_dtypes.finfo(TYPES[dtype]).max)


def saturate(x, dtype):
    x = np.where(np.isnan(x), F(6), x) if dtype == FP4 else x
    return np.clip(x, -largest(dtype), largest(dtype)).astype(TYPES[dtype])


def wild(shape, dtype=torch.float32, *, seed=0, special=True):
    """Patches of 16 x 32 from the whole exponent range, with a spread in each. Some are zero, or hold inf or NaN."""
    random, info = np.random.default_rng(seed), torch.finfo(dtype)
    *batch, rows, columns = (1, *shape) if len(shape) == 1 else shape

    def patches(draw):
        return draw((*batch, rows // 16 + 1, columns // 32 + 1)).repeat(16, -2).repeat(32, -1)[..., :rows, :columns]

    full = (*batch, rows, columns)
    low, high = math.log2(info.smallest_normal * info.eps), math.log2(info.max)
    exponents = patches(lambda size: random.choice([low + 4, low + 12, high - 2, *random.uniform(low, high, 9)], size))
    exponents = exponents + random.integers(-6, 1, (*batch, rows, 1)) + random.integers(-3, 1, full)
    # Short significands make ties, and maxima that lie exactly on a rule's boundary.
    x = np.where(random.random(full) < 0.5, random.integers(-16, 17, full) / 8, random.uniform(-2, 2, full))
    x = x * np.exp2(np.floor(exponents)) * (patches(random.random) > 0.08)
    if special:
        x = np.where(random.random(full) < 0.004, random.choice([np.inf, -np.inf, np.nan, -0.0], full), x)
        x[..., -1:, :32] = np.nan
    return torch.from_numpy(x).to(dtype).reshape(tuple(shape))


def _block_amax(x, rows, run, skips_nan):
    """Of a (..., rows, columns) array, at each element."""
    *batch, height, width = x.shape
    padded = np.pad(np.abs(x), [(0, 0)] * len(batch) + [(0, -height % rows), (0, -width % run)])
    blocks = padded.reshape(*batch, padded.shape[-2] // rows, rows, padded.shape[-1] // run, run)
    top = np.where(np.isnan(blocks) & skips_nan, F(0), blocks).max((-3, -1))
    return top.repeat(rows, -2).repeat(run, -1)[..., :height, :width]


def _exponents(top, form):
    """The e8m0 byte, unbiased."""
    fraction, exponent = np.frexp(top.astype(np.float64))  # fraction is in [0.5, 1)
    limits = ml_dtypes.finfo(TYPES[form.element])
    if form.rule == "up":
        return np.clip(np.ceil(np.log2((top * (F(1) / largest(form.element))).astype(np.float64))), -127, 127)
    exponent = exponent - 1 + (form.rule == "even") * (2 * fraction >= 2 - 2.0 ** -(limits.nmant + 1))
    exponent = np.where(np.isinf(top), 128, np.where(top == 0, -200, exponent))
    return np.clip(exponent - math.floor(math.log2(limits.max)), -127, 127)


@np.errstate(all="ignore")
def scale(x, form, *, axis=-1, amax=None, global_scale=None):
    """`x` as it is just before it is rounded to codes, and the scales."""
    x = np.moveaxis(x.float().numpy(), axis, -1)
    shape, x, top_code = x.shape, np.atleast_2d(x), largest(form.element)
    decode = F(1 if global_scale is None else float(global_scale))
    encode = np.fmin(F(1) / decode, FLT_MAX)
    if form.scale in (torch.float8_e8m0fnu, torch.float32):
        x = x * (F(1) / decode)
    top = _block_amax(x, max(form.block[0], form.amax_rows), form.block[1], form.element != FP4)
    is_lost, top = ~np.isfinite(top), np.fmax(top, F(0))  # the codes can't hold it, so the scale is NaN
    if form.scale == torch.float8_e8m0fnu:
        exponents = _exponents(top, form)
        scales = np.where(is_lost, 255, exponents + 127).astype(np.uint8).view(TYPES[form.scale])
        factor = np.exp2(-exponents).astype(F)
    elif form.scale == torch.float32:
        factor = np.where((top == 0) | np.isinf(top), F(1), np.fmin(top_code / top, FLT_MAX))
        scales = np.where(is_lost, F(np.nan), F(1) / factor)
    else:
        if amax is not None:
            encode = np.fmin(largest(form.scale) * top_code / F(float(amax)), FLT_MAX)
            encode = F(1) if float(amax) == 0 or encode == 0 else encode
            decode = F(1) / encode
        scales = saturate(np.where(is_lost, F(np.nan), top * (encode * (F(1) / top_code))), form.scale)
        factor = np.fmin(F(1) / (scales.astype(F) * decode), FLT_MAX)
    scales = scales[..., :: form.block[0], :: form.block[1]]
    scales = scales[0] if len(shape) == 1 else scales
    return np.moveaxis((x * factor).reshape(shape), -1, axis), np.moveaxis(scales, -1, axis)


def quantize(x, form, *, axis=-1, amax=None, global_scale=None):
    """Codes and scales, rounded to nearest."""
    scaled, scales = scale(x, form, axis=axis, amax=amax, global_scale=global_scale)
    return saturate(scaled, form.element), scales


@np.errstate(all="ignore")
def dequantize(codes, scales, form, *, axis=-1, amax=None, global_scale=None):
    """As an fp32 torch tensor."""
    codes, scales = (np.moveaxis(part.astype(F), axis, -1) for part in (codes, scales))
    scales = scales.repeat(form.block[1], -1)[..., : codes.shape[-1]]
    if form.block[0] > 1:
        scales = scales.repeat(form.block[0], -2)[..., : codes.shape[-2], :]
    if amax is not None:
        scales = scales * F(float(amax)) * (F(1) / (largest(form.element) * largest(form.scale)))
    values = codes * scales * F(1 if global_scale is None else float(global_scale))
    return torch.from_numpy(np.moveaxis(values, -1, axis).copy())


def round_trip(x, form, **options):
    return dequantize(*quantize(x, form, **options), form, **options)


def philox(counter, key):
    """Philox4x32-10 of four arrays of words and two words."""
    a, b, c, d = (np.asarray(word).astype(np.uint64) for word in np.broadcast_arrays(*counter))
    for i in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        k0, k1 = np.uint64((key[0] + i * 0x9E3779B9) % 2**32), np.uint64((key[1] + i * 0xBB67AE85) % 2**32)
        a, b, c, d = second >> 32 ^ b ^ k0, second % 2**32, first >> 32 ^ d ^ k1, first % 2**32
    return np.stack([a, b, c, d], -1).astype("<u4")


def noise(shape, axis, seed):
    """Each element's random byte."""
    coordinates, extents = list(np.indices(shape)), list(shape)
    along, _ = coordinates.pop(axis), extents.pop(axis)
    rest = np.ravel_multi_index(coordinates[:-2], extents[:-2]) if len(coordinates) > 2 else 0
    counter = [along // 16, *[*coordinates[::-1], 0, 0][:2], rest]
    randomness = philox(counter, (seed % 2**32, seed >> 32)).view(np.uint8)
    return np.take_along_axis(randomness, along[..., None] % 16, -1)[..., 0]


@np.errstate(all="ignore")
def round_stochastically(scaled, dtype, randomness):
    limits, magnitude = ml_dtypes.finfo(TYPES[dtype]), np.abs(scaled)
    least = F(limits.smallest_normal)
    # A subnormal code's position is known to the precision that fp32 has in the least normal binade.
    magnitude = np.where(magnitude < least, (magnitude + least) - least, magnitude).astype(np.float64)
    step = np.exp2(np.floor(np.log2(np.clip(magnitude, least, FLT_MAX))) - limits.nmant)
    return saturate(np.copysign(np.floor(magnitude / step + randomness / 256) * step, scaled).astype(F), dtype)


def _places(layout, rows, columns):
    """Where each byte of a matrix lies in a shuffled one, and the size of that."""
    i, j = np.indices((rows, columns))
    if layout == "128x4":
        tiles = -(-columns // 4)
        return (i // 128 * tiles + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4, -(
            -rows // 128
        ) * tiles * 512
    if layout == "32x8":
        width = -(-columns // 8) * 8
        within = j % 4 * 64 + i % 16 * 4 + j % 8 // 4 * 2 + i % 32 // 16
        return i // 32 * 32 * width + j // 8 * 256 + within, -(-rows // 32) * 32 * width
    assert layout == "16x16"
    return i // 16 * 16 * columns + j // 16 * 256 + i % 16 * 16 + j % 16, rows * columns


def _array(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]).cpu().numpy()


def unpack(tensor):
    """The codes and scales of a tw.Scaled, and the padding of its scales."""
    form, axis = tensor.format, tensor._axis
    data = np.moveaxis(_array(tensor.data), axis, -1)
    if tensor._data_layout != "row-major":
        data = data.reshape(*data.shape[:-2], -1)[..., _places(tensor._data_layout, *data.shape[-2:])[0]]
    if form.element == FP4:
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    counts = [-(-n // grain) for n, grain in zip(data.shape[::-1], [*form.block[::-1], *[1] * data.ndim])][::-1]
    held = _array(tensor.scales)
    if tensor._layout == "row-major":
        held, index = np.moveaxis(held, axis, -1), tuple(map(slice, counts))
    else:
        places, size = _places(tensor._layout, *counts[-2:])
        held, index = held.flatten(), np.arange(math.prod(counts[:-2])).reshape(*counts[:-2], 1, 1) * size + places
    is_padding = np.ones(held.shape, bool)
    is_padding[index] = False
    codes, scales = data.view(TYPES[form.element]), held[index].view(TYPES[form.scale])
    return np.moveaxis(codes, -1, axis), np.moveaxis(scales, -1, axis), held[is_padding]


def _options(tensor):
    return {"axis": tensor._axis, "amax": tensor._amax, "global_scale": tensor._global_scale}


def values(tensor):
    """What a tw.Scaled stands for."""
    codes, scales, *_ = unpack(tensor)
    is_unsigned = (tensor.format.element, tensor.format.scale) == (tw.NVFP4.element, tw.NVFP4.scale)
    return dequantize(codes, abs(scales) if is_unsigned else scales, tensor.format, **_options(tensor))


def destination(shape, form, **options):
    """`tw.Scaled.empty`, with poison in every byte, its padding included."""
    tensor = tw.Scaled.empty(shape, form, **options)
    for part in tensor.data, tensor.scales:
        part.untyped_storage().fill_(POISON)
    return tensor


def assert_same_bytes(actual, expected, what="codes"):
    """NaNs are compared by class."""
    assert actual.shape == expected.shape, f"{what}: {actual.shape}, not {expected.shape}"
    found, wanted = (part.view(f"u{part.itemsize}") for part in (actual, expected))
    wrong = (found != wanted) & ~(np.isnan(actual.astype(F)) & np.isnan(expected.astype(F)))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} {what} differ. At {at}: {found[at]:X}, not {wanted[at]:X}."
        )


def assert_quantized(tensor, x, padding=POISON):
    """`tensor` holds `x`, as its format, axis, global scale and seed say. Each byte of its padding is `padding`."""
    form, (codes, scales, rest) = tensor.format, unpack(tensor)
    scaled, expected = scale(x.cpu(), form, **_options(tensor))
    assert_same_bytes(scales, expected, "scales")
    if tensor._seed is None:
        assert_same_bytes(codes, saturate(scaled, form.element))
    else:
        randomness = noise(scaled.shape, tensor._axis, tensor._seed.item())
        assert_same_bytes(codes, round_stochastically(scaled, form.element, randomness))
    assert (rest.view(np.uint8) == padding).all(), "the padding of the scales has changed"
