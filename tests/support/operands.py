"""Random operands with their exact fp64 values, and references for `kernels`. None of it uses the compiler.

a, exact_a = operand((96, 512), tw.NVFP4, layout="128x4", view="transposed", seed=1)
c = poisoned((96, 200), torch.float16, view="misaligned")
assert_close(c, matmul(exact_a, exact_b), magnitude=matmul(exact_a.abs(), exact_b.abs()))
"""

import itertools
import math

import torch

import tilewright as tw

VIEWS = ("contiguous", "transposed", "padded", "misaligned", "strided")
POISON = 0xFF  # NaN in every float dtype but the fnuz ones and FP4
# Exponent bits, mantissa bits, bias, and the codes that aren't finite.
_ENCODINGS = {
    torch.float4_e2m1fn_x2: (2, 1, 1, ()),
    torch.float8_e4m3fn: (4, 3, 7, (0x7F, 0xFF)),
    torch.float8_e4m3fnuz: (4, 3, 8, (0x80,)),
    torch.float8_e5m2: (5, 2, 15, (*range(0x7C, 0x80), *range(0xFC, 0x100))),
    torch.float8_e5m2fnuz: (5, 2, 16, (0x80,)),
}
INTEGER_CODES = {
    torch.int4: range(-8, 8),
    torch.uint4: range(16),
    torch.int8: range(-128, 128),
    torch.uint8: range(256),
}
NIBBLES = (torch.float4_e2m1fn_x2, torch.int4, torch.uint4)


def finite_values(dtype):
    """The value of each finite code of a dtype of one byte or less, from the format's definition."""
    if dtype == torch.float8_e8m0fnu:
        return {code: 2.0 ** (code - 127) for code in range(255)}
    if values := INTEGER_CODES.get(dtype):
        return {value % len(values): float(value) for value in values}
    exponent_bits, mantissa_bits, bias, special = _ENCODINGS[dtype]
    values = {}
    for code, (sign, exponent, mantissa) in enumerate(
        itertools.product((1, -1), range(2**exponent_bits), range(2**mantissa_bits))
    ):
        if code not in special:
            values[code] = sign * 2.0 ** (max(exponent, 1) - bias) * ((exponent > 0) + mantissa / 2**mantissa_bits)
    return values


def _draw(shape, dtype, generator, keep=lambda value: True):
    """Codes as uint8, uniform over those whose value `keep` accepts, and their values."""
    codes, values = zip(*((code, value) for code, value in finite_values(dtype).items() if keep(value)), strict=True)
    choice = torch.randint(len(codes), tuple(shape), generator=generator)
    return torch.tensor(codes, dtype=torch.uint8)[choice], torch.tensor(values, dtype=torch.float64)[choice]


def as_view(tensor, view):
    """A tensor of equal values that lies in memory as `view` says, with poison in the gaps and around it."""
    shape, margin = list(tensor.shape), 64 // tensor.itemsize
    order = list(range(len(shape)))
    if view == "transposed":
        order[-2:] = reversed(order[-2:])
    strides, size = [0] * len(shape), 2 if view == "strided" else 1
    for d in reversed(order):
        strides[d], size = size, size * max(shape[d], 1)
        if view == "padded" and d == order[-1]:
            size += -size % 16 + 16
    assert view in VIEWS
    raw = torch.full(((size + 2 * margin) * tensor.itemsize,), POISON, dtype=torch.uint8)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    placed = raw.view(bits).as_strided(shape, strides, margin + (view == "misaligned"))
    return placed.copy_(tensor.view(bits)).view(tensor.dtype)


def poisoned(shape, dtype=torch.float32, *, view="contiguous"):
    """An output full of NaN, or of -1 if it holds integers."""
    raw = torch.full((math.prod(shape) * dtype.itemsize,), POISON, dtype=torch.uint8)
    return as_view(raw.view(dtype).view(tuple(shape)), view)


def is_untouched_around(tensor):
    """Whether the memory around a tensor from `poisoned`, and in its gaps, still holds poison."""
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone()
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    raw.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size).fill_(POISON)
    return bool((raw == POISON).all())


def swizzle_128x4(scales, padding=POISON):
    """Bytes of (..., rows, blocks) in the 128x4 layout, as (..., bytes)."""
    *batch, rows, blocks = scales.shape
    tiles = -(-blocks // 4)
    i, j = torch.arange(rows)[:, None], torch.arange(blocks)[None, :]
    place = (i // 128 * tiles + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4
    swizzled = torch.full((*batch, -(-rows // 128) * tiles * 512), padding, dtype=torch.uint8)
    swizzled[..., place.flatten()] = scales.flatten(-2)
    return swizzled


def operand(
    shape, kind, *, seed=0, view="contiguous", axis=-1, layout="row-major", global_scale=None, zeros=None, words=False
):
    """A random tensor of a torch dtype, or a tw.Scaled of a tw.Format, and its values in fp64.

    Narrow dtypes take every finite code. Scales take every positive one, except that e8m0 and wider scales stay
    within 2^-20 to 2^20 so that products fit fp32; NVFP4's get a random sign bit, which means nothing. `axis` is -1
    or -2. A transposed FP4 tensor is still packed along `axis`, so for one that is packed and contiguous along its
    rows, pass axis=-2 and view="transposed". zeros="each" draws any byte for each block, and `words` packs in int32.
    """
    generator = torch.Generator().manual_seed(seed)
    if not isinstance(kind, tw.Format):
        if kind.itemsize == 1:
            codes, exact = _draw(shape, kind, generator)
            return as_view(codes.view(kind), view), exact
        tensor = torch.randn(tuple(shape), generator=generator)
        tensor = (tensor if kind.is_floating_point else tensor * 1000).to(kind)
        return as_view(tensor, view), tensor.double()

    def turn(tensor):
        return tensor if axis == -1 else tensor.mT

    *batch, rows, length = turn(torch.empty(tuple(shape), device="meta")).shape
    codes, exact = _draw((*batch, rows, length), kind.element, generator)
    if kind.element in NIBBLES:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    counts = (*batch, -(-rows // kind.block[0]), -(-length // kind.block[1]))
    if kind.scale.itemsize == 1:
        scales, factors = _draw(counts, kind.scale, generator, lambda value: 2**-20 <= value <= 2**20)
        if (kind.element, kind.scale) == (tw.NVFP4.element, tw.NVFP4.scale):
            scales |= torch.randint(2, counts, generator=generator, dtype=torch.uint8) << 7
    else:
        scales = torch.exp2(torch.rand(counts, generator=generator) * 20 - 10).to(kind.scale)
        factors = scales.double()

    def spread(blocks):
        return blocks[..., torch.arange(rows)[:, None] // kind.block[0], torch.arange(length) // kind.block[1]]

    if zeros == "each":
        zeros = as_view(turn(torch.randint(256, counts, generator=generator, dtype=torch.uint8)), view)
    exact = turn((exact - (spread(turn(zeros)) if torch.is_tensor(zeros) else zeros or 0)) * spread(factors))
    if global_scale is not None:
        factor = torch.as_tensor(global_scale, dtype=torch.float32)
        exact *= factor.item() if factor.numel() == 1 else factor
    if layout == "128x4":
        scales = as_view(swizzle_128x4(scales), "misaligned" if view == "misaligned" else "contiguous")
    else:
        scales = as_view(turn(scales), view)
    data = as_view(turn(codes.view(torch.int32) if words else codes), view)
    data = data if kind.element in (torch.int4, torch.uint4) else data.view(kind.element)
    options = {"axis": axis, "layout": layout, "global_scale": global_scale, "zeros": zeros}
    return tw.Scaled(data, scales.view(kind.scale), kind, **options), exact


def assert_close(actual, expected, magnitude=None, *, error=2**-19):
    """`actual` is `expected` rounded to its dtype, give or take `error` times `magnitude` (a sum of absolute terms)."""
    info, expected = torch.finfo(actual.dtype), expected.double()
    assert actual.shape == expected.shape
    slack = error * (expected.abs() if magnitude is None else magnitude)
    slack = slack + (expected.abs() + slack + info.smallest_normal) * info.eps / 2
    # Rounding the bounds too lets a result overflow exactly where the reference does.
    low, high = ((expected + sign * slack).to(actual.dtype) for sign in (-1, 1))
    wrong = ~((low <= actual.cpu()) & (actual.cpu() <= high))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{wrong.sum()} of {wrong.numel()} differ. At {at}: {actual[at]}, not {expected[at]}.")


def groups(ends, extent):
    """Each group's slice, clamped as the language does."""
    starts = [min(max(start, 0), extent) for start in (0, *ends.tolist()[:-1])]
    return [slice(start, min(max(stop, start), extent)) for start, stop in zip(starts, ends.tolist(), strict=True)]


def matmul(a, b):
    return a @ b.mT


def gated_matmul(a, b1, b2):
    return torch.nn.functional.silu(a @ b1.mT) * (a @ b2.mT)


def grouped_matmul(x, x_scale, w, w_scale, ends):
    """Rows that are in no group are NaN."""
    y = torch.full((len(x), w.shape[1]), math.nan, dtype=torch.float64)
    for g, rows in enumerate(groups(ends, len(x))):
        y[rows] = x[rows] @ w[g].T * x_scale[rows, None] * w_scale[g]
    return y


def grouped_along_k(a, b, ends):
    return torch.stack([a[:, part] @ b[:, part].T for part in groups(ends, a.shape[1])])


def rms_norm(x, weight, eps):
    return x / (x.square().mean(1, keepdim=True) + eps).sqrt() * weight


def attention(q, k, v, causal=False):
    score = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        score = score.masked_fill(torch.ones(score.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return score.softmax(-1) @ v


def embedding_bag(table, ids, ends):
    bags = [ids[part].long() for part in groups(ends, len(ids))]
    return torch.stack([table[bag[(bag >= 0) & (bag < len(table))]].sum(0) for bag in bags])


def hadamard_columns(x, h):
    columns = torch.nn.functional.pad(x.T, (0, -len(x) % len(h)))
    return (columns.unflatten(1, (-1, len(h))) @ h).flatten(1)[:, : len(x)]
