"""Calls of matmuls whose rows or columns have several axes, or that have a batch."""

import math

import torch
from torch.nn import functional

import tilewright as tw
from tests.support import operands
from tests.support.calls import BF16, FP8_SUM_ERROR, SUM_ERROR, Call, draw, expect, is_fp8
from tests.support.operands import poisoned


@tw.kernel
def convolve(x, w, y, *, padding=1):
    for b, h, m, n in tw.grid(tw.each(x.shape[0]), *y.shape[1:]):
        acc = tw.zeros(h, m, n)
        for tap in tw.loop(tw.each(9)):
            for k in tw.loop(x.shape[3]):
                down, across = tap // 3 - padding, tap % 3 - padding
                acc += x[b, h.offset(down), m.offset(across), k] @ w[n, tap // 3, tap % 3, k].T
        y[b, h, m, n] = acc


@tw.kernel
def convolve_volume(x, w, y):
    for b, d, h, m, n in tw.grid(tw.each(x.shape[0]), *y.shape[1:]):
        acc = tw.zeros(d, h, m, n)
        for tap in tw.loop(tw.each(8)):
            i, j, p = tap // 4, tap // 2 % 2, tap % 2
            for k in tw.loop(x.shape[4]):
                acc += x[b, d.offset(i - 1), h.offset(j - 1), m.offset(p - 1), k] @ w[n, i, j, p, k].T
        y[b, d, h, m, n] = acc


@tw.kernel
def on_the_left(x, w, y):
    for h, m, n in tw.grid(*y.shape):
        acc = tw.zeros(h, m, n)
        for k in tw.loop(x.shape[2]):
            acc += x[h, m, k] @ w[n, k].T
        y[h, m, n] = acc


@tw.kernel
def on_the_right(w, x, y):
    for h, n, m in tw.grid(*y.shape):
        acc = tw.zeros(h, n, m)
        for k in tw.loop(x.shape[1]):
            acc += w[n, k] @ x[h, k, m]
        y[h, n, m] = acc


@tw.kernel
def on_both_sides(x, w, y):
    for h, g, m, n in tw.grid(*y.shape):
        acc = tw.zeros(h, g, m, n)
        for k in tw.loop(x.shape[2]):
            acc += x[h, m, k][:, None] @ w[g, k, n]
        y[h, g, m, n] = acc


@tw.kernel
def batched(x, w, y):
    for b, m, n in tw.grid(*y.shape):
        acc = tw.zeros(b, m, n)
        for k in tw.loop(x.shape[2]):
            acc += x[b, m, k] @ w[b, k, n]
        y[b, m, n] = acc


@tw.kernel
def packed_attention(q, k, v, o, lse, *, causal=False):
    """q is (batch, length, heads, group, depth), and k and v have no group."""
    batches, length, heads, group, depth = q.shape
    for b, h, i in tw.grid(tw.each(batches), tw.each(heads), length):
        query = q[b, i, h, :, :]
        top, total, acc = tw.full(i, group, value=-math.inf), tw.zeros(i, group), tw.zeros(i, group, depth)
        for j in tw.loop(k.shape[1], stop=i.index + 1) if causal else tw.loop(k.shape[1]):
            score = query @ k[b, j, h, :].T * tw.rsqrt(depth)
            new_top = tw.maximum(top, score.max(2))
            p, decay = tw.exp(score - new_top[:, :, None]), tw.exp(top - new_top)
            total = total * decay + p.sum(2)
            acc = acc * decay[:, :, None] + p.to(v.dtype) @ v[b, j, h, :]
            top = new_top
        o[b, i, h, :, :], lse[b, i, h, :] = acc / total[:, :, None], top + tw.log(total)


def _contraction(kernel, formula, inputs, exact, out=BF16, error=SUM_ERROR, view="contiguous"):
    expected, magnitude = torch.einsum(formula, *exact), torch.einsum(formula, *map(abs, exact))
    output = poisoned(expected.shape, out, view=view)
    return Call(kernel, [*inputs, output], lambda x, w, y: expect(y, expected, magnitude, error))


def left(h, m, n, k, kind=BF16, other=None, out=BF16, *, x=(), y="contiguous"):
    error = FP8_SUM_ERROR if is_fp8(kind) else SUM_ERROR
    drawn = draw(((h, m, k), kind, x), ((n, k), other or kind))
    return _contraction(on_the_left, "hmk,nk->hmn", *drawn, out, error, y)


def right(h, m, n, k, **options):
    return _contraction(on_the_right, "nk,hkm->hnm", *draw(((n, k), BF16), ((h, k, m), BF16, options)))


def both(h, m, g, n, k):
    return _contraction(on_both_sides, "hmk,gkn->hgmn", *draw(((h, m, k), BF16), ((g, k, n), BF16)))


def batch(b, m, n, k):
    return _contraction(batched, "bmk,bkn->bmn", *draw(((b, m, k), BF16), ((b, k, n), BF16)))


def image(batches, height, width, channels, filters, padding=1):
    inputs, exact = draw(((batches, height, width, channels), BF16), ((filters, 3, 3, channels), BF16))

    def reference(x, w):
        return functional.conv2d(x.movedim(-1, 1), w.movedim(-1, 1), padding=padding).movedim(1, -1)

    def check(x, w, y):
        expect(y, reference(*exact), reference(*map(abs, exact)))

    shape = batches, height + 2 * padding - 2, width + 2 * padding - 2, filters
    return Call(convolve, [*inputs, poisoned(shape, BF16)], check, {"padding": padding})


def volume(shape, channels, filters):
    inputs, exact = draw(((*shape, channels), BF16), ((filters, 2, 2, 2, channels), BF16))

    def reference(x, w):
        return functional.conv3d(functional.pad(x.movedim(-1, 1), (1, 0) * 3), w.movedim(-1, 1)).movedim(1, -1)

    def check(x, w, y):
        expect(y, reference(*exact), reference(*map(abs, exact)))

    return Call(convolve_volume, [*inputs, poisoned((*shape, filters), BF16)], check)


def attention(batches, queries, keys, heads, group, depth, causal=False):
    shapes = (batches, queries, heads, group, depth), *[(batches, keys, heads, depth)] * 2
    inputs, (q, k, v) = draw(*((shape, BF16) for shape in shapes))
    score = torch.einsum("bihgd,bjhd->bihgj", q, k) / math.sqrt(depth)
    if causal:
        score += torch.full((queries, keys), -math.inf).triu(1)[:, None, None]

    def check(*arguments):
        # The probabilities are rounded to bf16.
        expect(arguments[3], *(torch.einsum("bihgj,bjhd->bihgd", score.softmax(-1), x) for x in (v, v.abs())), 2**-8)
        operands.assert_close(arguments[4], score.logsumexp(-1), torch.tensor(depth**0.5), error=SUM_ERROR)

    return Call(packed_attention, [*inputs, poisoned(q.shape, BF16), poisoned(q.shape[:-1])], check, {"causal": causal})
