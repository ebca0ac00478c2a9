"""Calls of kernels on tensors of int8, uint8 and bool, each with a check against torch."""

import math

import torch

import tilewright as tw
from tests.support import kernels
from tests.support.calls import BF16, Call, draw, expect
from tests.support.operands import as_view, is_untouched_around, poisoned

BYTES = (torch.int8, torch.uint8, torch.bool)
SPECIAL = [math.nan, math.inf, -math.inf, 3e9, -3e9, -0.0, 2**-149, 65536.0]


def every_byte(shape, dtype, view="contiguous"):
    """A tensor in which every byte comes at every place in a word, even if it holds bools, and its values."""
    count = torch.arange(math.prod(shape))
    raw = ((count * 37 + count // 256) % 256).to(torch.uint8).view(shape)
    return as_view(raw.view(dtype), view), (raw != 0 if dtype == torch.bool else raw.view(dtype)).long()


def stored(x, dtype):
    """What a store of x leaves, as an integer."""
    if dtype == torch.bool:
        return (x != 0).long()
    return x.double().nan_to_num(0).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).long()


def expect_exactly(output, expected):
    assert torch.equal((output.view(torch.uint8) if output.dtype == torch.bool else output).long(), expected)
    assert is_untouched_around(output)


@tw.kernel
def convert(a, b, c, loaded, x, p, q, r, rounded):
    for m, n in tw.grid(*x.shape):
        for i, (source, target) in enumerate(zip((a, b, c), (p, q, r))):
            loaded[i, m, n] = source[m, n]
            target[m, n] = x[m, n]
            rounded[i, m, n] = x[m, n].to(target.dtype)


def conversions(m, n, view="contiguous"):
    """Loads of every byte, and stores of floats from beyond both ends of each range."""
    sources, values = zip(*(every_byte((m, n), dtype, view) for dtype in BYTES))
    x = ((torch.arange(m * n) * 7 % 1201 - 600) / 2).view(m, n)
    x[0, : len(SPECIAL)] = torch.tensor(SPECIAL)
    wanted = torch.stack([stored(x, dtype) for dtype in BYTES])

    def check(a, b, c, loaded, x, p, q, r, rounded):
        for output, expected in zip((loaded, p, q, r, rounded), (torch.stack(values), *wanted, wanted)):
            expect_exactly(output, expected)

    loaded, rounded = (poisoned((3, m, n), torch.int32) for _ in range(2))
    targets = [poisoned((m, n), dtype, view=view) for dtype in BYTES]
    return Call(convert, [*sources, loaded, as_view(x, "contiguous"), *targets, rounded], check)


def copy(m, n, source, target, x="contiguous", y="contiguous"):
    tensor, values = every_byte((m, n), source, x)
    arguments = [tensor, poisoned((m, n), target, view=y)]
    return Call(kernels.copy, arguments, lambda x, y: expect_exactly(y, stored(values, target)))


@tw.kernel
def masked_product(x, w, keep, y):
    for m, n in tw.grid(*y.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(x.shape[1]):
            acc += x[m, k] @ w[n, k].to(x.dtype).T
        y[m, n] = tw.where(keep[m, n], acc, 0)


def product(m, n, k, dtype=torch.int8, view="contiguous", kind=BF16):
    (x,), (exact,) = draw(((m, k), kind))
    w, values = every_byte((n, k), dtype, view)
    keep = torch.rand(m, n, generator=torch.Generator().manual_seed(0)) < 0.7

    def check(*arguments):
        expect(arguments[-1], exact @ values.double().T * keep, exact.abs() @ values.double().abs().T * keep)

    return Call(masked_product, [x, w, as_view(keep, "contiguous"), poisoned((m, n))], check)


@tw.kernel
def integer_product(a, b, y):
    for m, n in tw.grid(*y.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k].to(torch.bfloat16) @ b[n, k].to(torch.bfloat16).T
        y[m, n] = acc / 512


def requantized(m, n, k):
    """Bytes in and out. Every sum is an integer that fp32 holds, if k is at most 512."""
    (a, left), (b, right) = every_byte((m, k), torch.uint8), every_byte((n, k), torch.int8)
    expected = stored(left.double() @ right.double().T / 512, torch.int8)
    return Call(integer_product, [a, b, poisoned((m, n), torch.int8)], lambda a, b, y: expect_exactly(y, expected))


@tw.kernel
def look_up(table, ids, flags, y, totals):
    for m in tw.grid(ids.shape[0]):
        total = tw.full(m, value=0)
        for n in tw.loop(ids.shape[1]):
            y[m, n] = table[ids[m, n]]
            total += ids[m, n].sum(1) + (~flags[m, n]).sum(1)
        if flags[0, 1]:
            total += ids[0, 4]
        totals[m] = total


def gather(m, n, dtype):
    """Bytes as positions, in sums over a ragged edge, and as scalars."""
    (table, entries), (ids, positions) = every_byte((200,), torch.int8), every_byte((m, n), dtype)
    flags, truths = every_byte((m, n), torch.bool)

    def check(*arguments):
        expect_exactly(arguments[-2], entries[positions.clamp(0, 199)] * ((positions >= 0) & (positions < 200)))
        expect_exactly(arguments[-1], (positions + 1 - truths).sum(1) + positions[0, 4])

    return Call(look_up, [table, ids, flags, poisoned((m, n), torch.int8), poisoned((m,), torch.int32)], check)
