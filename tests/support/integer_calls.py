"""Calls of kernels on integer codes, with their checks. The CPU's tests and the GPU's share them."""

import torch

import tilewright as tw
from tests.support import kernels
from tests.support.calls import BF16, F16, F32, Call, draw, expect
from tests.support.casts import round_in_registers
from tests.support.operands import INTEGER_CODES, NIBBLES, as_view, is_untouched_around, poisoned

I8, U8 = torch.int8, torch.uint8
UINT4, INT4 = tw.Format(torch.uint4, F16, (1, 128)), tw.Format(torch.int4, BF16, (1, 32))
INT8, UINT8 = tw.Format(I8, F32, (1, 256)), tw.Format(U8, F16, (1, 64))
EACH = {"zeros": "each"}


@tw.kernel
def integer_matmul(a, b, c, *, start=0):
    for m, n in tw.grid(*c.shape):
        acc = tw.full(m, n, value=start)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


@tw.kernel
def whole_matmul(a, b, c):
    for m, n in tw.grid(*c.shape):
        c[m, n] = a[m, :] @ b[n, :].T


@tw.kernel
def shifted_matmul(a, b, c):
    """Its left operand is computed, and isn't zero past the edge. Its sums have a factor."""
    for m, n in tw.grid(*c.shape):
        acc = tw.full(m, n, value=0)
        for k in tw.loop(a.shape[1]):
            acc -= (a[m, k] + 100).to(a.dtype) @ b[n, k].T * b.shape[0]
        c[m, n] = acc


def product(m, n, k, left=I8, right=I8, *, a="contiguous", b="contiguous", kernel=integer_matmul, **constants):
    inputs, (x, y) = draw(((m, k), left, {"view": a}), ((n, k), right, {"view": b}))
    x = (x + 100).clamp(max=torch.iinfo(left).max) * -n if kernel is shifted_matmul else x

    def check(a, b, c):
        assert torch.equal(c, ((x @ y.T).long() + constants.get("start", 0)).int())
        assert is_untouched_around(c)

    return Call(kernel, [*inputs, poisoned((m, n), torch.int32)], check, constants)


@tw.kernel
def moved_copy(x, y, shift: int):
    for m in tw.grid(x.shape[0]):
        for k in tw.loop(y.shape[1]):
            y[m, k] = x[m, k.offset(32 * shift)]


def moved_load(m, k, kind, shift, **options):
    """It reads past the end of a block that is cut short."""
    (x,), (exact,) = draw(((m, k), kind, options))
    expected = torch.nn.functional.pad(exact[:, 32 * shift :], (0, 32 * shift + 64))
    return Call(moved_copy, [x, poisoned((m, k + 64)), shift], lambda x, y, _: expect(y, expected, error=0))


@tw.kernel
def gather_rows(table, ids, y):
    for m, n in tw.grid(*y.shape):
        y[m, n] = table[ids[m], n]


def gather(rows, k, kind, **options):
    (table,), (exact,) = draw(((rows, k), kind, options))
    ids = torch.arange(-2, 3 * rows, dtype=torch.int32) * 7 % (rows + 4) - 2
    expected = exact[ids.clamp(0, rows - 1)] * ((ids >= 0) & (ids < rows))[:, None]
    return Call(gather_rows, [table, ids, poisoned((len(ids), k))], lambda *args: expect(args[-1], expected))


@tw.kernel
def expert_matmul(x, ws, ends, y):
    for (e, m), n in tw.grid(tw.ragged(x.shape[0], ends), y.shape[1]):
        acc = tw.zeros(m, n)
        for k in tw.loop(x.shape[1]):
            acc += x[m, k] @ (ws[e][n, k] if isinstance(ws, list) else ws[e, n, k]).T
        y[m, n] = acc


def experts(ends, n, k, kind, factors, *, as_list=False, **options):
    """`factors` is the shape of the global scales."""
    scales = torch.rand(factors, generator=torch.Generator().manual_seed(0)) + 0.5
    if as_list:
        weights = [((n, k), kind, {"global_scale": own, **options}) for own in scales]
    else:
        weights = [((len(ends), n, k), kind, {"global_scale": scales, **options})]
    (x, *ws), (rows, *exact) = draw(((ends[-1], k), BF16), *weights)
    groups = list(zip(rows.tensor_split(ends[:-1]), exact if as_list else exact[0], strict=True))
    expected, magnitude = (torch.cat([f(a) @ f(b).T for a, b in groups]) for f in (torch.clone, abs))
    arguments = [x, ws if as_list else ws[0], torch.tensor(ends, dtype=torch.int32), poisoned((ends[-1], n))]
    return Call(expert_matmul, arguments, lambda *args: expect(args[-1], expected, magnitude))


def quantized(x, kind, zero):
    """The codes, scales and zero points of rows of whole blocks, by docs/formats.md. With None, each has a zero."""
    codes, blocks = INTEGER_CODES[kind.element], x.float().unflatten(-1, (-1, kind.block[1]))
    below, above = (-blocks.amin(-1, True)).clamp(min=0), blocks.amax(-1, True).clamp(min=0)
    size = below + above if zero is None else torch.maximum(below, above)
    steps = torch.tensor(float(len(codes) - 1 if zero is None else min(codes[-1] - zero, zero - codes[0])))
    if kind.scale == F32:
        multiplier = torch.where(size > 0, steps / size, 1)
        scales = 1 / multiplier
    else:
        scales = (size * (1 / steps)).to(kind.scale)
        multiplier = (1 / scales.float()).clamp(max=torch.finfo(F32).max)
    zeros = (below * multiplier).round().clamp(max=codes[-1]) if zero is None else torch.full_like(size, zero)
    return ((blocks * multiplier).round() + zeros).clamp(codes[0], codes[-1]).flatten(-2), scales[..., 0], zeros[..., 0]


def samples(m, k):
    """Rows of many sizes, with blocks of zeros and of one sign."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(m, k, generator=generator) * torch.exp2(torch.randint(-8, 9, (m, 1), generator=generator))
    x[0], x[1], x[2] = 0, x[1].abs(), -x[2].abs()
    return x.to(BF16)


def store(m, k, kind, zeros=None, *, words=False, axis=-1):
    """`zeros` is a number, or "each"."""
    x, turn = samples(m, k), (lambda tensor: tensor) if axis == -1 else torch.t
    zero = None if zeros == "each" and INTEGER_CODES[kind.element][0] == 0 else 0 if zeros == "each" else zeros or 0
    codes, scales, points = quantized(torch.nn.functional.pad(x, (0, -k % kind.block[1])), kind, zero)
    codes = codes[:, :k].long().to(U8)
    codes = codes[:, ::2] & 15 | codes[:, 1::2] << 4 if kind.element in NIBBLES else codes
    wanted = [*map(turn, (codes.view(torch.int32) if words else codes, scales, points.to(U8)))]
    parts = [poisoned(part.shape, part.dtype) for part in wanted]
    y = tw.Scaled(*parts[:2], kind, axis=axis, zeros=parts[2] if zeros == "each" else zeros)

    def check(x, y):
        for part, expected in zip((y.data, y.scales, y.zeros)[: 2 + (zeros == "each")], wanted):
            assert torch.equal(part, expected)
            assert is_untouched_around(part)

    return Call(kernels.copy, [as_view(turn(x), "contiguous"), y], check)


def rounding(m, k, kind):
    x = samples(m, k)
    codes, scales, zeros = quantized(x, kind, None if INTEGER_CODES[kind.element][0] == 0 else 0)
    expected = ((codes.unflatten(1, (-1, kind.block[1])) - zeros[..., None]) * scales.double()[..., None]).flatten(1)
    return Call(round_in_registers, [x, poisoned((m, k))], lambda x, y: expect(y, expected, error=0), {"form": kind})
