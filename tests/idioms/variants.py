"""Variants of attention that no operator has, and other loops whose matmuls feed each other or gather their rows."""

import math
from functools import partial

import torch

import tilewright as tw
from tests.idioms.calls import I32, expecting, integers, normal, paged, softmax_product
from tests.idioms.kernels import attend
from tests.support.calls import BF16
from tests.support.operands import poisoned

BLOCK = 64


def start(rows, depth):
    return tw.full(rows, value=-math.inf), tw.zeros(rows), tw.zeros(rows, depth)


@tw.kernel
def adjusted_attention(q, k, v, o, bias, slopes, sinks, *, cap=None):
    """Causal. A sink is one more key, of no value."""
    heads, length, depth = q.shape
    for h, i in tw.grid(tw.each(heads), length):
        query, (top, total, acc) = q[h, i, :], start(i, depth)
        for j in tw.loop(length, stop=i.index + 1):
            score = query @ k[h, j, :].T / math.sqrt(64)
            if cap:
                score = cap * tw.tanh(score / cap)
            if bias is not None:
                score += bias[h, i, j]
            if slopes is not None:
                score += slopes[h] * (j.index[None, :] - i.index[:, None])
            top, total, acc = attend(score, v[h, j, :], top, total, acc)
        o[h, i, :] = acc / (total if sinks is None else total + tw.exp(sinks[h] - top))[:, None]


def adjusted(*kinds, heads=2, length=203, depth=64):
    q, k, v = (normal(heads, length, depth, dtype=BF16, seed=i) for i in range(3))
    bias = normal(heads, length, length + -length % 8, dtype=BF16)[..., :length] if "bias" in kinds else None
    slopes, sinks = (normal(heads).abs() / 4 if kind in kinds else None for kind in ("slopes", "sinks"))
    score, cap = q.double() @ k.double().mT / 8, 3 if "cap" in kinds else None
    gap = torch.arange(length) - torch.arange(length)[:, None]
    score = (cap * (score / cap).tanh() if cap else score) + (0 if bias is None else bias)
    score = score + (0 if slopes is None else slopes[:, None, None] * gap)
    o, lse = softmax_product(score, gap <= 0, v.double())
    o = o if sinks is None else o * (lse - sinks[:, None]).sigmoid()[..., None]
    return expecting(
        adjusted_attention, [q, k, v, poisoned(q.shape, BF16), bias, slopes, sinks], {3: o}, 2**-7, cap=cap
    )


@tw.kernel
def sparse_attention(q, k, v, o, blocks, counts, *, form, size=BLOCK):
    """Each block of queries has a list of blocks of keys."""
    heads, length, depth = q.shape
    for h, (c, i) in tw.grid(tw.each(heads), tw.chunks(length, size)):
        query, (top, total, acc) = q[h, i, :], start(i, depth)
        if form == "positions":
            for j in tw.loop(counts[c] * size):
                rows = blocks[c, j.index // size] * size + j.index % size
                top, total, acc = attend(query @ k[h, rows, :].T * 0.125, v[h, rows, :], top, total, acc)
        elif form == "ranges":
            for t in tw.loop(tw.each(counts[c])):
                rows = tw.arange(size) + blocks[c, t] * size
                top, total, acc = attend(query @ k[h, rows, :].T * 0.125, v[h, rows, :], top, total, acc)
        else:
            for t in tw.loop(tw.each(counts[c])):
                for j in tw.loop(length, start=blocks[c, t] * size, stop=(blocks[c, t] + 1) * size):
                    top, total, acc = attend(query @ k[h, j, :].T * 0.125, v[h, j, :], top, total, acc)
        o[h, i, :] = tw.where(total[:, None] > 0, acc / total[:, None], 0)


def sparse(form, counts=(1, 4, 0, 2, 3)):
    """No list has the last block, whose values are NaN."""
    count = len(counts)
    q, k, v = (normal(2, count * BLOCK, 64, dtype=BF16, seed=i) for i in range(3))
    blocks = torch.stack([normal(count - 1, seed=c).argsort() for c in range(count)]).int()
    listed = torch.zeros(count, count, dtype=torch.bool)
    for c, own in enumerate(counts):
        listed[c, blocks[c, :own].long()], blocks[c, own:] = True, count - 1
    mask = listed.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    o, _ = softmax_product(q.double() @ k.double().mT / 8, mask, v.double())
    v[:, -BLOCK:] = math.nan
    arguments = [q, k, v, poisoned(q.shape, BF16), blocks, torch.tensor(counts, dtype=I32)]
    return expecting(sparse_attention, arguments, {3: o}, 2**-7, form=form)


@tw.kernel
def two_layers(x, w1, gains, w2, y, peaks):
    """Its second matmul only folds, and the loop also stores, and carries a value that the second stage reads late."""
    for m in tw.grid(x.shape[0]):
        rows, acc, count = x[m, :], tw.zeros(m, y.shape[1]), tw.zeros(m)
        for n in tw.loop(w1.shape[0]):
            hidden = tw.maximum(rows @ w1[n, :].T, 0) * gains[n][None, :]
            peaks.at[n].max(hidden.max(0))
            acc += hidden.to(x.dtype) @ w2[:, n].T
            count += (hidden > 0).sum(1)
        y[m, :] = acc + count[:, None]


def layers(m=150, n=330):
    """Every number is a small integer, so each result is exact."""
    x, w1, w2 = (integers(-1, 2, *shape, dtype=BF16, seed=i) for i, shape in enumerate([(m, 64), (n, 64), (32, n + 6)]))
    gains = integers(0, 3, n, dtype=torch.float32)
    hidden = (x.double() @ w1.double().T).relu() * gains
    wanted = {4: hidden @ w2[:, :n].double().T + (hidden > 0).sum(1, keepdim=True), 5: hidden.amax(0)}
    return expecting(two_layers, [x, w1, gains, w2[:, :n], poisoned((m, 32)), torch.zeros(n)], wanted)


@tw.kernel
def gathered_product(x, ids, w, y):
    for m, n in tw.grid(*y.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(w.shape[1]):
            acc += x[ids[m], k] @ w[n, k].T
        y[m, n] = acc


def gathered(k=200, dtype=I32, m=150):
    """Some ids lie outside the table, and give zeros."""
    x, w = integers(-4, 5, 40, k, dtype=BF16), integers(-4, 5, 72, k, dtype=BF16, seed=1)
    ids = integers(-3, 44, m, dtype=dtype)
    ids[0] = torch.iinfo(dtype).min + 1
    rows = torch.where(((ids >= 0) & (ids < 40))[:, None], x[ids.long().clamp(0, 39)], 0)
    return expecting(gathered_product, [x, ids, w, poisoned((m, 72))], {3: rows.double() @ w.double().T})


@tw.kernel
def decoding(q, keys, values, table, lens, o, behind):
    """Of the last `behind` keys, which start anywhere in a page."""
    page = keys.shape[1]
    for b in tw.grid(tw.each(q.shape[0])):
        query, (top, total, acc) = q[b, :, :], start(q.shape[1], q.shape[2])
        for j in tw.loop(lens[b], start=lens[b] - behind if behind is not None else None):
            at = table[b, j.index // page], j.index % page
            top, total, acc = attend(query @ keys[*at, :].T * 0.125, values[*at, :], top, total, acc)
        o[b, :, :] = tw.where(total[:, None] > 0, acc / total[:, None], 0)


def pages(page, lens=(70, 0, 1, 200, 33, 129, 64), behind=None):
    """Unused entries of the table are far out of range."""
    (cache, table, rows), lens = paged(lens, page, 64), torch.tensor(lens, dtype=I32)
    q, at = normal(len(lens), 4, 64, dtype=BF16), torch.arange(rows.shape[1])
    mask = (at < lens[:, None]) & (at >= lens[:, None] - (behind or math.inf))
    o, _ = softmax_product(q.double() @ rows.mT / 8, mask[:, None], rows)
    table[torch.arange(table.shape[1]) * page >= lens[:, None]] = 2**31 - 1
    return expecting(decoding, [q, cache, cache.clone(), table, lens, poisoned(q.shape, BF16), behind], {5: o}, 2**-7)


CALLS = {
    "a soft cap and sinks": partial(adjusted, "cap", "sinks"),
    "a bias and slopes": partial(adjusted, "bias", "slopes"),
    **{f"sparse blocks by {form}": partial(sparse, form) for form in ("positions", "ranges", "bounds")},
    "two layers": layers,
    "gathered rows": gathered,
    "gathered rows of 8-byte chunks, by int64": partial(gathered, 100, torch.int64),
    "pages of 16": partial(pages, 16),
    "pages of 3": partial(pages, 3),
    "a window in pages": partial(pages, 32, behind=75),
}
