"""Kernels that people write today, the obvious way: with bounds, slices, scans, selection, bits and merges."""

import math

import tilewright as tw


def attend(score, value, top, total, acc):
    new_top = tw.maximum(top, score.max(1))
    p, decay = tw.exp(score - new_top[:, None]), tw.exp(top - new_top)
    return new_top, total * decay + p.sum(1), acc * decay[:, None] + p.to(value.dtype) @ value


@tw.kernel
def windowed_attention(q, k, v, o, lse, window: int):
    """Tensors are (batch, heads, length, depth), and several heads of q share one of k."""
    batches, heads, length, depth = q.shape
    for b, h, i in tw.grid(tw.each(batches), tw.each(heads), length):
        query, shared = q[b, h, i, :], h // (heads // k.shape[1])
        top, total, acc = tw.full(i, value=-math.inf), tw.zeros(i), tw.zeros(i, depth)
        for j in tw.loop(length, start=i.index - window + 1, stop=i.index + 1):
            score = query @ k[b, shared, j, :].T * tw.rsqrt(depth)
            top, total, acc = attend(score, v[b, shared, j, :], top, total, acc)
        o[b, h, i, :], lse[b, h, i] = acc / total[:, None], top + tw.log(total)


@tw.kernel
def causal_backward(q, k, v, grad, lse, delta, dq, dk, dv):
    """Tensors are (heads, length, depth). dq is fp32, and starts at zero."""
    heads, length, depth = q.shape
    for h, j in tw.grid(tw.each(heads), length):
        key, value, dkey, dvalue = k[h, j, :], v[h, j, :], tw.zeros(j, depth), tw.zeros(j, depth)
        for i in tw.loop(length, start=j.index):
            query, g = q[h, i, :], grad[h, i, :]
            p = tw.exp(key @ query.T * tw.rsqrt(depth) - lse[h, i][None, :])
            ds = (p * (value @ g.T - delta[h, i][None, :]) * tw.rsqrt(depth)).to(q.dtype)
            dvalue += p.to(q.dtype) @ g
            dkey += ds @ query
            dq.at[h, i, :].add(ds.T @ key)
        dk[h, j, :], dv[h, j, :] = dkey, dvalue


@tw.kernel
def paged_decode(q, keys, values, table, lens, parts, lse):
    """q is (batch, heads, group, depth). Caches are (pages, page, heads, depth), in any format."""
    batches, heads, group, depth = q.shape
    splits, page = parts.shape[2], keys.shape[1]
    for b, h, s in tw.grid(tw.each(batches), tw.each(heads), tw.each(splits)):
        query, share = q[b, h, :, :], (lens[b] + splits - 1) // splits
        top, total, acc = tw.full(group, value=-math.inf), tw.zeros(group), tw.zeros(group, depth)
        for j in tw.loop(lens[b], start=s * share, stop=(s + 1) * share):
            at = table[b, j.index // page], j.index % page
            score = query @ keys[*at, h, :].to(q.dtype).T * tw.rsqrt(depth)
            top, total, acc = attend(score, values[*at, h, :].to(q.dtype), top, total, acc)
        parts[b, h, s, :, :] = tw.where(total[:, None] > 0, acc / total[:, None], 0)
        lse[b, h, s, :] = top + tw.log(total)


@tw.kernel
def latent_decode(q, cache, table, lens, o, scale: float):
    """A cached row has 576 columns. All are the key, and the first 512 are the value too; they are fetched once."""
    page = cache.shape[1]
    for b, h in tw.grid(tw.each(q.shape[0]), q.shape[1]):
        query = q[b, h, :]
        top, total, acc = tw.full(h, value=-math.inf), tw.zeros(h), tw.zeros(h, 512)
        for j in tw.loop(lens[b]):
            rows = cache[table[b, j.index // page], j.index % page, :]
            top, total, acc = attend(query @ rows.T * scale, rows[:, :512], top, total, acc)
        o[b, h, :] = acc / total[:, None]


@tw.kernel
def gated_linear_attention(q, k, v, log_gate, o):
    heads, length, depth = q.shape
    for h, e in tw.grid(tw.each(heads), v.shape[2]):
        state, earlier = tw.zeros(depth, e), tw.arange(64)[None, :] <= tw.arange(64)[:, None]
        for _, t in tw.loop(tw.chunks(length, 64)):
            query, key, value = q[h, t, :], k[h, t, :], v[h, t, e]
            g, whole = log_gate[h, t].cumsum(0), log_gate[h, t].sum()
            within = tw.where(earlier, query @ key.T * tw.exp(g[:, None] - g[None, :]), 0)
            o[h, t, e] = query @ state.to(q.dtype) * tw.exp(g)[:, None] + within.to(q.dtype) @ value
            state = state * tw.exp(whole) + key.T @ (value * tw.exp(whole - g)[:, None]).to(q.dtype)


@tw.kernel
def running_sums(x, y):
    for m in tw.grid(x.shape[0]):
        for n in tw.loop(x.shape[1]):
            y[m, n] = x[m, n].cumsum(1)


@tw.kernel
def route(logits, weights, experts):
    for m in tw.grid(logits.shape[0]):
        top, chosen = logits[m, :].topk(8, 1)
        p = tw.exp(top - top.max(1, keepdims=True))
        weights[m, :], experts[m, :] = p / p.sum(1, keepdims=True), chosen


@tw.kernel
def rotate_pairs(x, angles, y):
    for m in tw.grid(x.shape[0]):
        even, odd = x[m, :].reshape(m, -1, 2).unbind(2)
        c, s = tw.cos(angles[m, :]), tw.sin(angles[m, :])
        y[m, :] = tw.stack([even * c - odd * s, odd * c + even * s], 2).reshape(m, x.shape[1])


@tw.kernel
def dropout(x, seed, y, p: float):
    """seed is an int64 tensor of one element."""
    for m, n in tw.grid(*x.shape):
        kept = tw.random(seed[0], m.index[:, None], n.index[None, :]) >= p
        y[m, n] = tw.where(kept, x[m, n] / (1 - p), 0)


@tw.kernel
def histogram(x, counts):
    for n in tw.grid(x.shape[0]):
        counts.at[x[n]].add(1)


@tw.kernel
def segment_statistics(x, starts, stops, sums, tops, places, counts):
    """Each row has a range of x, which may be empty, reversed or outside it."""
    for i in tw.grid(starts.shape[0]):
        total, top, place, count = tw.zeros(i), tw.full(i, value=-math.inf), tw.full(i, value=-1), tw.full(i, value=0)
        for j in tw.loop(x.shape[0], start=starts[i], stop=stops[i]):
            place = tw.where(x[j].max() > top, x[j].argmax(), place)
            total, top, count = total + x[j].sum(), tw.maximum(top, x[j].max()), count + (j.index >= 0).sum()
        sums[i], tops[i], places[i], counts[i] = total, top, place, count


@tw.kernel
def banded_product(a, b, starts, stops, c):
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1], start=starts[m], stop=stops[m]):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc


@tw.kernel
def lower_running_sums(x, y, last, skipped: int):
    """Only the elements from column `skipped` to the diagonal count, or are stored."""
    for i in tw.grid(x.shape[0]):
        for j in tw.loop(x.shape[1], start=skipped, stop=i.index + 1):
            y[i, j] = x[i, j].cumsum(1)
            last.at[i].max(j.index.max())


@tw.kernel
def scale_lower(x, y):
    for m in tw.grid(y.shape[0]):
        for k in tw.loop(y.shape[1], stop=m.index + 1):
            y[m, k] = x[m, k] * 2


@tw.kernel
def chunk_peaks(x, places, pairs, tops):
    for c, n in tw.grid(tw.chunks(x.shape[0], 64)):
        places[c] = x[n].reshape(-1, 2).reshape(n).argmax()
        pairs[c, :] = larger = x[n].reshape(-1, 2).max(1) + 0 * tw.arange(32)
        tops[c] = larger.max()


@tw.kernel
def recurrence(x, lens, y):
    for i in tw.grid(x.shape[0]):
        state = tw.zeros(i)
        for t in tw.loop(tw.each(x.shape[1]), stop=lens[i]):
            state = state * 0.5 + x[i, t]
            y[i, t] = state


@tw.kernel
def sort_rows(x, values, indices, *, descending, k=None):
    for m in tw.grid(x.shape[0]):
        found = x[m, :].topk(k, 1, descending) if k else x[m, :].sort(1, descending)
        values[m, :] = found.values
        if indices is not None:
            indices[m, :] = found.indices


@tw.kernel
def two_of_four(x, y):
    """Keeps the two largest magnitudes of every four."""
    for m, n in tw.grid(*x.shape):
        fours = x[m, n].reshape(m, -1, 4)
        ranks = abs(fours).sort(2, descending=True).indices.sort(2).indices
        y[m, n] = tw.where(ranks < 2, fours, 0).reshape(m, n)


@tw.kernel
def normed_rotation(x, cos, sin, y):
    half = x.shape[1] // 2
    for m in tw.grid(x.shape[0]):
        row = x[m, :] * tw.rsqrt((x[m, :] * x[m, :]).sum(1, keepdims=True))
        first, second = row[:, :half], row[:, half:]
        y[m, :] = tw.cat([first * cos[m, :] - second * sin[m, :], second * cos[m, :] + first * sin[m, :]], 1)


@tw.kernel
def slices(x, loaded, computed, stored, *, key):
    for m in tw.grid(x.shape[0]):
        loaded[m, :] = x[m, key]
        computed[m, :] = (x[m, :] - x[m, :].min(1, keepdims=True))[:, key]
        stored[m, key] = x[m, :][:, key]


@tw.kernel
def windows(x, starts, y, z):
    for b in tw.grid(tw.each(starts.shape[0])):
        y[b, :] = x[starts[b] * 8 + tw.arange(y.shape[1])]
        for n in tw.loop(z.shape[1]):
            z[b, n] = x[n.offset(starts[b]).offset(-3)]


@tw.kernel
def look_up(codes, book, rows, picks, y, z):
    for m in tw.grid(codes.shape[0]):
        y[m, :] = book[:][tw.stack([codes[m, :] & 15, codes[m, :] >> 4], 2)].reshape(m, -1)
        z[m, :] = rows[m, :].cumsum(1).gather(1, picks[m, :])


@tw.kernel
def norm_backward(x, grad, weight, mean, rstd, dx, dw, db):
    """Of layer norm. dw and db start at zero."""
    width = x.shape[1]
    for m in tw.grid(x.shape[0]):
        normed, g = (x[m, :] - mean[m][:, None]) * rstd[m][:, None], grad[m, :]
        scaled = g * weight[:]
        first, second = scaled.sum(1, keepdims=True) / width, (scaled * normed).sum(1, keepdims=True) / width
        dx[m, :] = (scaled - first - normed * second) * rstd[m][:, None]
        dw.at[:].add((g * normed).sum(0))
        db.at[:].add(g.sum(0))


@tw.kernel
def merge_rows(x, ids, by_id, by_column, each, everything, *, function):
    for m, n in tw.grid(*x.shape):
        tile = x[m, n]
        reduce = getattr(tile, function.replace("add", "sum"))
        getattr(by_id.at[ids[m], n], function)(tile)
        getattr(by_column.at[n], function)(reduce(0))
        getattr(each.at[m, n], function)(tile)
        getattr(everything.at[0], function)(reduce())


@tw.kernel
def elementwise(xs, ys, *, function):
    for n in tw.grid(xs[0].shape[0]):
        for y, tile in zip(ys, function(*[x[n] for x in xs]), strict=True):
            y[n] = tile
