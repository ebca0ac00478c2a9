"""Calls of kernels that quantize, each with a check of every byte. The interpreter, back ends and GPU share them."""

from functools import partial

import torch

import tilewright as tw
from tests.support import kernels, operands, quantizing
from tests.support.calls import BF16, F16, F32, Call, same
from tests.support.operands import as_view, assert_close, operand, poisoned
from tests.support.quantizing import assert_quantized, destination, wild

E4M3, E5M2, FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
BY_128, BY_SQUARE = tw.Format(E4M3, F32, block=(1, 128)), tw.Format(E4M3, F32, block=(128, 128))
NVFP4_SQUARE = tw.NVFP4.replace(amax_rows=16)
SEED = torch.tensor([-0x1234_5678_9ABC_DEF1])


def moderate(shape, dtype=BF16, seed=0):
    """Rows and columns that span what FP8 scales can, and pass it at both ends."""
    generator = torch.Generator().manual_seed(seed)
    exponents = torch.randint(-14, 3, (*shape[:-1], 1), generator=generator) - torch.arange(shape[-1]) // 16 % 5 * 2
    x = torch.randn(shape, generator=generator) * torch.exp2(exponents)
    special = wild(shape, seed=seed)
    return x.where(special.isfinite() & (special != 0), special).to(dtype)


def source(shape, form, dtype):
    return moderate(shape, dtype) if form.scale.itemsize == 1 and form.scale != tw.MXFP8.scale else wild(shape, dtype)


def with_amax(options):
    return {**options, "amax": torch.tensor([options["amax"]])} if "amax" in options else options


def store(m, n, form, dtype=BF16, *, view="contiguous", **options):
    x = as_view(source((m, n), form, dtype), view)
    return Call(kernels.copy, [x, destination((m, n), form, **with_amax(options))], lambda x, y: assert_quantized(y, x))


def both_ways(m, n, form, dtype=BF16, **options):
    outputs = [destination((m, n), form, axis=axis, **with_amax(options)) for axis in (1, 0)]

    def check(x, *outputs):
        for output in outputs:
            assert_quantized(output, x)

    return Call(kernels.quantize_both_ways, [source((m, n), form, dtype), *outputs], check)


def near_ties(m, n):
    """Within two steps of fp32 of every quarter up to 8, in blocks whose scale is 1."""
    quarters = torch.arange(1, 32).div(4).view(torch.int32)
    sizes = torch.cat([*((quarters + step).view(F32) for step in range(-2, 3)), torch.tensor([0, 1e-44])])
    values = torch.cat([sizes, -sizes])
    x = values[torch.randint(len(values), (m, n), generator=torch.Generator().manual_seed(0))]
    x[torch.arange(m)[:, None] % 32 == torch.arange(n) % 32] = 4
    y = destination((m, n), tw.MXFP4.replace(rule="floor"))
    return Call(kernels.copy, [x, y], lambda x, y: assert_quantized(y, x))


def near_carries(m, n):
    """As `near_ties`, but around the least size that each element's noise takes to the next code."""
    generator = torch.Generator().manual_seed(0)

    def any_of(*values):
        return torch.tensor(values)[torch.randint(len(values), (m, n), generator=generator)]

    code = any_of(0.5, 1, 1.5, 2, 3, 4, 6, 8)
    step = torch.where(code <= 2, 0.5, torch.where(code <= 4, 1, 2))
    size = code - step * torch.from_numpy(quantizing.noise((m, n), 1, int(SEED))) / 256 - any_of(0, 2**-24, 2**-23)
    x = (size.view(torch.int32) + any_of(-2, -1, 0, 1).int()).view(F32).clamp(max=7.999) * any_of(-1, 1)
    x[torch.arange(m)[:, None] % 32 == torch.arange(n) % 32] = 4
    y = destination((m, n), tw.MXFP4.replace(rule="floor"), seed=SEED)
    return Call(kernels.copy, [x, y], lambda x, y: assert_quantized(y, x))


def filled(shape, form, **options):
    """A tensor whose every byte is random, padding and NaN included."""
    tensor, generator = tw.Scaled.empty(shape, form, **with_amax(options)), torch.Generator().manual_seed(1)
    for part in tensor.data, tensor.scales:
        torch.empty(0, dtype=torch.uint8).set_(part.untyped_storage()).random_(generator=generator)
    return tensor


def load(m, n, form, **options):
    return Call(
        kernels.copy, [filled((m, n), form, **options), poisoned((m, n))], lambda x, y: same(y, quantizing.values(x))
    )


def requantize(m, n, old, new, **options):
    arguments = [filled((m, n), old, **options), destination((m, n), new, axis=0)]
    return Call(kernels.copy, arguments, lambda x, y: assert_quantized(y, quantizing.values(x)))


@tw.kernel
def store_rows(x, y):
    for m in tw.grid(x.shape[0]):
        y[m, :] = x[m, :]


def whole_rows(m, n, form):
    return Call(store_rows, [wild((m, n), BF16), destination((m, n), form)], lambda x, y: assert_quantized(y, x))


@tw.kernel
def round_in_registers(x, y, *, form):
    for m, n in tw.grid(*x.shape):
        y[m, n] = x[m, n].to(form)


def in_registers(m, n, form):
    arguments = [source((m, n), form, F32), poisoned((m, n))]
    return Call(round_in_registers, arguments, lambda x, y: same(y, quantizing.round_trip(x, form)), {"form": form})


@tw.kernel
def store_halves(x, y):
    for batch, m, n in tw.grid(tw.each(x.shape[0]), x.shape[1], x.shape[2] // 2):
        for shift in 0, x.shape[2] // 2:
            y[batch, m, n.offset(shift)] = x[batch, m, n.offset(shift)]


def halves(shape, form, **options):
    arguments = [source(shape, form, BF16), destination(shape, form, **with_amax(options))]
    return Call(store_halves, arguments, lambda x, y: assert_quantized(y, x))


@tw.kernel
def store_groups(x, order, ends, y):
    for (_, m), n in tw.grid(tw.ragged(x.shape[0], ends), x.shape[1]):
        y[order[m], n] = x[order[m], n]


def scattered(ends, n, form, **options):
    m, order = ends[-1], torch.randperm(ends[-1], generator=torch.Generator().manual_seed(0))
    arguments = [source((m, n), form, BF16), order, torch.tensor(ends), destination((m, n), form, **options)]
    return Call(store_groups, arguments, lambda x, order, ends, y: assert_quantized(y, x))


@tw.kernel
def copy_each(xs, ys):
    for g in tw.grid(tw.each(len(ys))):
        for m, n in tw.grid(*ys[g].shape):
            ys[g][m, n] = xs[g][m, n]


def listed(*shapes):
    """Each item has its own amax and seed."""
    xs = [filled(shape, tw.NVFP4, amax=3.0 + i) for i, shape in enumerate(shapes)]
    ys = [destination(x.shape, tw.NVFP4, amax=x._amax * 0.7, seed=SEED + i) for i, x in enumerate(xs)]

    def check(xs, ys):
        for x, y in zip(xs, ys, strict=True):
            assert_quantized(y, quantizing.values(x))

    return Call(copy_each, [xs, ys], check)


def product(m, n, k, form, **options):
    """Small integers, so that the sum is exact in any order."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-9, 10, (rows, k), generator=generator).to(BF16) for rows in (m, n))
    arguments = [a, b, destination((m, n), form, **with_amax(options))]
    return Call(kernels.matmul, arguments, lambda a, b, c: assert_quantized(c, a.float() @ b.float().T))


def quantized(x, form, **options):
    tensor = tw.Scaled.empty(x.shape, form, **with_amax(options))
    kernels.copy(x, tensor)
    return tensor


def product_of(m, n, k, form, left=(), right=()):
    """Of operands that have been stored."""
    generator = torch.Generator().manual_seed(0)
    a, b = (
        quantized(torch.randn(rows, k, generator=generator), form, **dict(o)) for rows, o in ((m, left), (n, right))
    )
    x, y = (quantizing.values(tensor).double() for tensor in (a, b))
    return Call(kernels.matmul, [a, b, poisoned((m, n))], lambda a, b, c: assert_close(c, x @ y.T, x.abs() @ y.abs().T))


def expert_up(ends, n, k, form=tw.MXFP4):
    x, token = operand((50, k), BF16)[0], torch.arange(ends[-1]) * 7 % 50
    w, exact = operand((len(ends), 2 * n, k), tw.MXFP4, seed=1, global_scale=2**-20)
    rows, ends = quantizing.round_trip(x, form).double()[token], torch.tensor(ends, dtype=torch.int32)

    def check(*arguments):
        for part, weights in zip(operands.groups(ends, len(token)), exact, strict=True):
            gate, up = (rows[part] @ weights.T).split(n, 1)
            sizes = (rows[part].abs() @ weights.abs().T).split(n, 1)
            magnitude = 2 * sizes[0] * up.abs() + gate.abs() * sizes[1]
            assert_close(arguments[-1][part], gate * gate.sigmoid() * up, magnitude, error=2**-18)

    return Call(kernels.expert_up, [x, token, w, ends, poisoned((len(token), n))], check, {"form": form})


def cases(more_rows=0, more_columns=0):
    """By name. The extents grow by multiples of 256, so that what is ragged stays so."""

    def sized(make, m, n, *arguments, **options):
        return partial(make, m + more_rows, n + more_columns, *arguments, **options)

    shuffled, ends = {"layout": "32x8", "data_layout": "16x16"}, [0, 20, 20, 21, 70 + more_rows]
    return {
        "mxfp8": sized(store, 65, 96, tw.MXFP8, padded=True),
        "mxfp8 both ways": sized(both_ways, 65, 96, tw.MXFP8, padded=True),
        "mxfp8 both ways, ragged fp32": sized(both_ways, 37, 75, tw.MXFP8.replace(element=E5M2, rule="floor"), F32),
        "mxfp8 fnuz 128x4": sized(both_ways, 130, 160, tw.MXFP8.replace(element=FNUZ), F16, layout="128x4"),
        "mxfp8 of a transpose": sized(store, 72, 64, tw.MXFP8, view="transposed", global_scale=0.3),
        "mxfp4 even": sized(both_ways, 66, 80, tw.MXFP4.replace(rule="even"), F32),
        "mxfp4 near ties": sized(near_ties, 64, 128),
        "mxfp4 near carries": sized(near_carries, 64, 128),
        "mxfp4 stochastic": sized(both_ways, 66, 80, tw.MXFP4, F32, seed=SEED),
        "product to stochastic nvfp4": sized(product, 70, 112, 72, tw.NVFP4, amax=900.0, seed=SEED),
        "mxfp4 shuffled": sized(store, 48, 320, tw.MXFP4, **shuffled),
        "mxfp8 shuffled": sized(both_ways, 48, 80, tw.MXFP8, **shuffled),
        "nvfp4": sized(store, 65, 96, tw.NVFP4),
        "nvfp4 amax": sized(both_ways, 80, 96, tw.NVFP4, amax=11.0, padded=True),
        "nvfp4 global scale": sized(store, 33, 40, tw.NVFP4, global_scale=torch.tensor([0.003]), layout="128x4"),
        "nvfp4 fnuz squares": sized(both_ways, 40, 96, NVFP4_SQUARE.replace(scale=FNUZ), amax=11.0, layout="128x4"),
        "nvfp4 stochastic": sized(both_ways, 48, 96, tw.NVFP4, amax=11.0, seed=SEED),
        "mxfp8 stochastic": sized(both_ways, 65, 96, tw.MXFP8, F32, seed=SEED),
        "fp8 1x128": sized(both_ways, 130, 200, BY_128),
        "fp8 128x128": sized(store, 130, 200, BY_SQUARE, F32),
        "fp8 whole rows": partial(whole_rows, 9 + more_rows, 7168, BY_128.replace(block=(1, 7168))),
        "blocks of a whole axis": partial(whole_rows, 9 + more_rows, 80, tw.MXFP4),
        "fp16 scales": sized(store, 20, 72, tw.Format(tw.NVFP4.element, F16, block=(2, 8)), F32),
        "offsets": partial(halves, (2, 33 + more_rows, 192), tw.MXFP8, layout="128x4", seed=SEED),
        "scattered groups": partial(scattered, ends, 96 + more_columns, tw.NVFP4, seed=SEED),
        "lists": partial(listed, (20 + more_rows, 64), (35, 128 + more_columns)),
        "load amax": sized(load, 65, 96, tw.NVFP4, amax=11.0, layout="128x4"),
        "load amax by column": sized(load, 48, 65, tw.NVFP4.replace(scale=FNUZ), amax=0.37, axis=0),
        "load shuffled": sized(load, 48, 320, tw.MXFP4, **shuffled),
        "requantize": sized(requantize, 66, 96, tw.NVFP4, tw.MXFP8),
        "to mxfp4": sized(in_registers, 33, 80, tw.MXFP4),
        "to nvfp4 squares": sized(in_registers, 33, 80, NVFP4_SQUARE),
        "product to mxfp8": sized(product, 70, 96, 72, tw.MXFP8),
        "product to mxfp8 by column": sized(product, 70, 96, 72, tw.MXFP8, axis=0),
        "product to nvfp4": sized(product, 70, 112, 72, tw.NVFP4, amax=900.0, layout="128x4"),
        "product to 128x128": sized(product, 130, 136, 72, BY_SQUARE),
        "product with amax": sized(product_of, 40, 72, 256, tw.NVFP4, {"amax": 5.0}, {"amax": 4.5}),
        "product of shuffled": sized(product_of, 24, 48, 320, tw.MXFP4, right=shuffled),
        "expert_up": partial(expert_up, ends, 40 + more_columns, 160),
    }
