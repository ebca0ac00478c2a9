"""Kernels that put several idioms together, each with its call."""

import math

import torch

import tilewright as tw
from tests.idioms.calls import I32, I64, expecting, integers, normal, softmax_product, uniform
from tests.support.calls import BF16, Call
from tests.support.operands import poisoned


@tw.kernel
def sample(weights, seed, tokens, share: float):
    """From the fewest tokens whose weights reach that share of the total."""
    for m in tw.grid(weights.shape[0]):
        ordered, order = weights[m, :].sort(1, descending=True)
        running = ordered.cumsum(1)
        kept = tw.where(running - ordered < share * running[:, -1:], ordered, 0)
        point = tw.random(seed, m.index) * kept.sum(1)
        tokens[m] = order.gather(1, (running > point[:, None]).argmax(1, keepdims=True)).max(1)


def sampling():
    weights = integers(0, 99, 9, 1000).float()
    ordered, order = weights.sort(dim=1, descending=True, stable=True)
    running, noise = ordered.cumsum(1), torch.tensor([uniform(5, m) for m in range(9)])
    point = noise * ordered.where(running - ordered < 0.5 * running[:, -1:], 0).sum(1)
    wanted = order.gather(1, (running <= point[:, None]).sum(1, keepdim=True))[:, 0]
    return expecting(sample, [weights, 5, poisoned((9,), I64), 0.5], {2: wanted})


@tw.kernel
def compact(x, y, counts):
    for b in tw.grid(tw.each(x.shape[0])):
        count = 0
        for n in tw.loop(x.shape[1]):
            is_kept = x[b, n] > 0
            y[b, tw.where(is_kept, is_kept.cumsum(0) - 1, -1)] = x[b, n]
            count += is_kept.sum()
        counts[b] = count


def compaction():
    x, y = normal(3, 9001), poisoned((3, 9001))
    for own, row in zip(y, x):
        own[: (row > 0).sum()] = row[row > 0]
    return expecting(compact, [x, poisoned(x.shape), poisoned((3,), I32)], {1: y, 2: (x > 0).sum(1)})


@tw.kernel
def route_by_groups(scores, weights, experts):
    """The best 8 experts of the best 4 of 8 groups, where a group counts its best two."""
    for m in tw.grid(scores.shape[0]):
        groups = scores[m, :].reshape(m, 8, -1)
        best = groups.topk(2, 2).values.sum(2).topk(4, 1).indices
        is_chosen = (best[:, None, :] == tw.arange(8)[None, :, None]).max(2) > 0
        chosen = tw.where(is_chosen[:, :, None], groups, -math.inf).reshape(m, -1).topk(8, 1).indices
        weights[m, :], experts[m, :] = scores[m, :].gather(1, chosen), chosen


def routing_by_groups():
    scores = normal(37, 256)
    best = scores.view(37, 8, 32).topk(2).values.sum(2).topk(4).indices
    is_chosen = torch.zeros(37, 8, dtype=torch.bool).scatter(1, best, True).repeat_interleave(32, 1)
    top, chosen = scores.masked_fill(~is_chosen, -math.inf).topk(8)
    return expecting(route_by_groups, [scores, poisoned((37, 8)), poisoned((37, 8), I32)], {1: top, 2: chosen})


@tw.kernel
def repack(words, nibbles, signs):
    for m in tw.grid(words.shape[0]):
        codes = (words[m, :][:, :, None] >> tw.arange(8) * 4 & 15).reshape(m, -1)
        nibbles[m, :] = codes
        signs[m, :] = ((codes >> 3).reshape(m, -1, 32) << tw.arange(32)).sum(2).view(torch.uint32)


def repacking():
    words = integers(-(2**31), 2**31, 19, 24)
    codes = (words[:, :, None] >> torch.arange(8) * 4 & 15).flatten(1)
    signs = ((codes >> 3).view(19, -1, 32) << torch.arange(32)).sum(2)
    outputs = poisoned(codes.shape, torch.uint8), poisoned(signs.shape, torch.uint32)
    return expecting(repack, [words, *outputs], {1: codes, 2: signs})


@tw.kernel
def median_of_gray(image, y):
    for h, w in tw.grid(*y.shape):
        pixels = [image[h.offset(i), w.offset(j), :].unbind(2) for i in (-1, 0, 1) for j in (-1, 0, 1)]
        y[h, w] = tw.stack([r + 2 * g + b >> 2 for r, g, b in pixels], 2).sort(2).values[:, :, 4]


def medians():
    image = integers(0, 256, 21, 37, 3, dtype=torch.uint8)
    gray = torch.nn.functional.pad((image.long() * torch.tensor([1, 2, 1])).sum(2) >> 2, (1, 1, 1, 1))
    wanted = gray.unfold(0, 3, 1).unfold(1, 3, 1).flatten(2).median(2).values
    return expecting(median_of_gray, [image, poisoned(wanted.shape, torch.uint8)], {1: wanted})


@tw.kernel
def packed_attention(q, k, v, ends, o):
    for g, i in tw.grid(tw.ragged(q.shape[0], ends)):
        top, total, acc = tw.full(i, value=-math.inf), tw.zeros(i), tw.zeros(i, q.shape[1])
        for j in tw.loop(tw.ragged(k.shape[0], ends)[g], stop=i.index + 1):
            score = q[i, :] @ k[j, :].T * 0.125
            new_top = tw.maximum(top, score.max(1))
            p, decay = tw.exp(score - new_top[:, None]), tw.exp(top - new_top)
            top, total, acc = new_top, total * decay + p.sum(1), acc * decay[:, None] + p.to(v.dtype) @ v[j, :]
        o[i, :] = acc / total[:, None]


def packed_sequences():
    """One sequence's values are NaN, and so are those past the last."""
    (q, k, v), ends = (normal(260, 64, dtype=BF16, seed=i) for i in range(3)), torch.tensor([70, 70, 83, 250])
    group = torch.bucketize(torch.arange(260), ends, right=True)
    o, _ = softmax_product(q.double() @ k.double().T / 8, (group[:, None] == group).tril(), v.double())
    v[70:83] = v[250:] = o[70:83] = o[250:] = math.nan
    return expecting(packed_attention, [q, k, v, ends, poisoned(q.shape, BF16)], {4: o}, 2**-7)


@tw.kernel
def best_of_a_long_row(x, values, indices):
    for m in tw.grid(x.shape[0]):
        best, places = tw.full(m, 16, value=-math.inf), tw.full(m, 16, value=0)
        for _, t in tw.loop(tw.chunks(x.shape[1], 1008)):
            best, chosen = tw.cat([x[m, t], best], axis=1).topk(16, dim=1)
            places = tw.cat([t.index[None, :], places], 1).gather(1, chosen)
        values[m, :], indices[m, :] = best, places


def long_rows():
    x = -normal(3, 2100).abs()
    return expecting(best_of_a_long_row, [x, poisoned((3, 16)), poisoned((3, 16), I32)], dict(enumerate(x.topk(16), 1)))


@tw.kernel
def chunk_parts(x, totals, backwards, lows, ordered, pairs, lasts):
    for c, t in tw.grid(tw.chunks(x.shape[0], 16)):
        totals[c], backwards[c, :] = (x[t] + 1).cumsum(0)[-1], x[t][::-1]
        lows[c], ordered[c, :] = x[t][3::2].min(), tw.cat([x[t][2:], x[t][:2]]).sort().values
        pairs[c], lasts[c] = (x[t][1:] + x[t][:-1]).sort().values.sum(), (x[t] + 1)[-1:].sum()


def parts_of_a_short_chunk():
    chunks = (x := integers(1, 99, 39).float()).split(16)
    padded = torch.nn.functional.pad(x, (0, 9), value=math.nan).view(3, 16)
    wanted = [torch.stack([(own + 1).sum() for own in chunks]), padded.flip(1)]
    wanted += [torch.stack([own[3::2].min() for own in chunks]), padded.sort().values]
    wanted += [(padded[:, 1:] + padded[:, :-1]).nansum(1), (padded[:, -1] + 1).nan_to_num(0)]
    return expecting(chunk_parts, [x, *(poisoned(y.shape) for y in wanted)], dict(enumerate(wanted, 1)))


@tw.kernel
def crop(x, at, y, z):
    for b in tw.grid(tw.each(1)):
        block = x[at[0] + tw.arange(12)[:, None], at[1] + tw.arange(12)[None, :]]
        y[b, ...] = block * x[:12, :1]
        thirds = block.reshape(12, 4, 3)
        z[b, :, :] = tw.cat([(thirds - thirds.max(2, keepdim=True)).reshape(12, 12), block[:, 12:]], 1)


def a_square_and_its_thirds():
    block = (x := normal(20, 24))[3:15, 5:17]
    wanted = {2: block * x[:12, :1], 3: (block.view(12, 4, 3) - block.view(12, 4, 3).amax(2, keepdim=True)).flatten(1)}
    outputs = poisoned((1, 12, 12)), poisoned((1, 12, 12))
    return expecting(crop, [x, torch.tensor([3, 5]), *outputs], {i: y[None] for i, y in wanted.items()})


@tw.kernel
def masked_means(x, lens, counts, g, by_row, by_column, products):
    for i in tw.grid(x.shape[0]):
        total, count = 0, 0
        for step in tw.loop(tw.each(x.shape[1]), stop=lens[i]):
            total, count = total + x[i, step], count + 1
        by_row[i] = total / count
        for j in tw.loop(x.shape[1], stop=lens[i]):
            by_column.at[j].add(x[i, j].sum(0) / counts[j])
            products.at[j, :].add(x[i, j].T @ g[i, :])


def means_of_padded_rows():
    x, g, lens = normal(40, 37, dtype=BF16), normal(40, 16, dtype=BF16, seed=1), torch.arange(40) % 30
    inside = torch.arange(37) < lens[:, None]
    kept, counts = x.double() * inside, inside.sum(0).float()
    wanted = {4: kept.sum(1) / lens, 5: (kept.sum(0) / counts).nan_to_num(0), 6: kept.T @ g.double()}
    x[~inside] = g[lens == 0] = math.nan
    arguments = [x, lens, counts, g, poisoned((40,)), torch.zeros(37), torch.zeros(37, 16)]
    return expecting(masked_means, arguments, wanted, 2**-19)


@tw.kernel
def upper_product(a, b, at, c):
    for m, n in tw.grid(a.shape[0], b.shape[0]):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1], start=m.index):
            acc += a[m, k] @ b[n, k].T
        c[m.offset(at[0]), n] = c[m.offset(at[0]), n] + acc


def a_triangular_product():
    a, b, c = normal(150, 200, dtype=BF16), normal(40, 200, dtype=BF16, seed=1), torch.ones(152, 40)
    wanted = torch.nn.functional.pad(a.double().triu() @ b.double().T, (0, 0, 2, 0)) + 1
    return expecting(upper_product, [a, b, torch.tensor([2]), c], {3: wanted}, 2**-19)


@tw.kernel
def quantized_product(a, b, c):
    for m, n in tw.grid(*c.shape):
        c[m, n] = a[m, :] @ b[n, :].T


def a_product_with_16_bit_scales():
    """Each block's largest value is FP8's, so its scale is 1."""
    a, b = torch.eye(32, dtype=BF16), integers(-8, 8, 1024, 32).to(BF16)
    b[::128] = 448
    c = tw.Scaled.empty((32, 1024), tw.Format(torch.float8_e4m3fn, torch.float16, block=(1, 128)))

    def check(_, __, c):
        assert torch.equal(c.data.float(), b.T.float()) and bool((c.scales == 1).all())

    return Call(quantized_product, [a, b, c], check)


CALLS = {
    make.__name__.replace("_", " "): make
    for make in (
        sampling,
        compaction,
        routing_by_groups,
        repacking,
        medians,
        packed_sequences,
        long_rows,
        parts_of_a_short_chunk,
        a_square_and_its_thirds,
        means_of_padded_rows,
        a_triangular_product,
        a_product_with_16_bit_scales,
    )
}
