"""`moe`: a mixture-of-experts layer, whose weights may have any format.

    count -> place -> dispatch -> up -> grouped_by_rows -> combine

A pair is a token and one of its experts. The first two kernels are a stable counting sort of the pairs by expert, in
chunks. No float is summed by an atomic, so a call repeats its bits.

Scales of little range need a global scale, which depends on every element. So then `measure` runs before `dispatch`,
and `up` measures its results and leaves them in fp32, for `convert` to quantize.
"""

import math

import torch

import tilewright as tw
from tilewright.core.formats import FP8, amax_range
from tilewright.ops.activations import Function, Tile, find_activation
from tilewright.ops.cast_kernels import convert
from tilewright.ops.casts import FLOATS
from tilewright.ops.custom import custom_op, refuse
from tilewright.ops.scaled_products import grouped_by_rows

CHUNK = 256


def chunk_of(experts: tw.Tensor, chunk: Tile, i: Tile) -> tuple[Tile, Tile]:
    """Pairs of one chunk, and their experts. A pair past the last has expert -1."""
    pair = chunk * CHUNK + i.index
    return pair, tw.where(pair < experts.shape[0], experts[pair], -1)


@tw.kernel
def count(experts: tw.Tensor, counts: tw.Tensor, ends: tw.Tensor) -> None:
    """counts[chunk, e] is how many of the chunk's pairs have an expert up to e."""
    for chunk, e in tw.grid(tw.each(counts.shape[0]), counts.shape[1]):
        total = tw.full(e, value=0)
        for i in tw.loop(CHUNK):
            expert = chunk_of(experts, chunk, i)[1][None, :]
            total += ((expert >= 0) & (expert <= e.index[:, None])).sum(1)
        counts[chunk, e] = total
        ends.at[e].add(total)


@tw.kernel
def place(experts: tw.Tensor, counts: tw.Tensor, places: tw.Tensor, pairs: tw.Tensor) -> None:
    """A pair follows those of lower experts, and the earlier ones of its own. With no such expert its place is -1."""
    for chunk, i in tw.grid(tw.each(counts.shape[0]), CHUNK):
        pair, expert = chunk_of(experts, chunk, i)
        before = tw.full(i, value=0)
        for c in tw.loop(counts.shape[0]):
            last = tw.where(c.index[None, :] < chunk, expert[:, None], expert[:, None] - 1)
            before += counts[c.index[None, :], last].sum(1)
        for j in tw.loop(CHUNK):
            other, its_expert = chunk_of(experts, chunk, j)
            before += ((other[None, :] < pair[:, None]) & (its_expert[None, :] == expert[:, None])).sum(1)
        position = tw.where((expert >= 0) & (expert < counts.shape[1]), before, -1)
        places[pair], pairs[position] = position, pair


@tw.kernel
def measure(x: tw.Tensor, places: tw.Tensor, top: tw.Tensor, *, share: float) -> None:
    """`top` is `share` of the largest magnitude. A token with no expert may hold anything."""
    for t, k in tw.grid(*x.shape):
        last = tw.full(t, value=-1)
        for j in tw.loop(tw.each(places.shape[1])):
            last = tw.maximum(last, places[t, j])
        top.at[0].max(abs(tw.where(last[:, None] >= 0, x[t, k] * share, 0)).max())


@tw.kernel
def dispatch(x: tw.Tensor, pairs: tw.Tensor, rows: tw.Tensor, top_k: int) -> None:
    for m, k in tw.grid(*rows.shape):
        rows[m, k] = x[pairs[m] // top_k, k]


@tw.kernel
def up(
    rows: tw.Tensor,
    w: tw.Tensor,
    ends: tw.Tensor,
    hidden: tw.Tensor,
    top: tw.Tensor | None,
    *,
    act: Function,
    share: float,
) -> None:
    width = hidden.shape[1]
    for (e, m), n in tw.grid(tw.ragged(rows.shape[0], ends), width):
        left, right = tw.zeros(m, n), tw.zeros(m, n)
        for k in tw.loop(rows.shape[1]):
            x = rows[m, k]
            left += x @ w[e, n.offset(0), k].T
            right += x @ w[e, n.offset(width), k].T
        hidden[m, n] = act(left) * right
        if top is not None:
            top.at[0].max(abs(act(left) * right * share).max())


@tw.kernel
def combine(rows: tw.Tensor, places: tw.Tensor, weights: tw.Tensor, y: tw.Tensor) -> None:
    for t, d in tw.grid(*y.shape):
        total = tw.zeros(t, d)
        for j in tw.loop(tw.each(places.shape[1])):
            position = places[t, j]  # with no expert, the weight may be NaN
            total += rows[position, d] * tw.where(position >= 0, weights[t, j], 0)[:, None]
        y[t, d] = total


@custom_op("tilewright::moe")
def moe(
    x: torch.Tensor,
    w_up: torch.Tensor | tw.Scaled,
    w_down: torch.Tensor | tw.Scaled,
    experts: torch.Tensor,
    weights: torch.Tensor,
    *,
    activation: str = "silu",
    format: tw.Format | None = None,
) -> torch.Tensor:
    """For each token, the sum over its `experts` e of `weights` times `(act(left) * right) @ w_down[e].T`.

    `left` and `right` are the halves of `x @ w_up[e].T`. An expert out of range adds nothing. Each matmul's input is
    quantized to `format`, with a global scale if its scales are FP8 or fp16, or else rounded to x's dtype.
    """
    act, _ = find_activation(activation)
    if x.dtype not in FLOATS or x.ndim < 1 or experts.dtype not in (torch.int32, torch.int64):
        refuse(f"x is {x.dtype}, and experts is {experts.dtype}.", "Pass fp32, fp16 or bf16, and int32 or int64.")
    if experts.ndim < 1 or experts.shape[:-1] != x.shape[:-1] or weights.shape != experts.shape:
        fact = f"x, experts and weights have shapes {tuple(x.shape)}, {tuple(experts.shape)}, {tuple(weights.shape)}."
        refuse(fact, "Pass (..., K), (..., top_k) and (..., top_k).")
    k, top_k, shape = x.shape[-1], experts.shape[-1], w_down.shape
    if len(shape) != 3 or shape[1] != k or w_up.shape != (shape[0], 2 * shape[2], k):
        fact = f"w_up has shape {tuple(w_up.shape)}, and w_down {tuple(shape)}."
        refuse(fact, f"Pass (experts, 2 * width, {k}) and (experts, {k}, width).")
    tokens, total = math.prod(x.shape[:-1]), experts.numel()

    def integers(*extents: int) -> torch.Tensor:
        return x.new_zeros(extents, dtype=torch.int32)

    def activations(width: int, top: torch.Tensor | None) -> torch.Tensor | tw.Scaled:
        if format is None:
            return x.new_empty(total, width)
        amax, global_scale = (top, None) if format.scale in FP8 else (None, top)
        return tw.Scaled.empty((total, width), format, amax=amax, global_scale=global_scale, device=x.device)

    share, x_top, hidden_top = 1.0, None, None
    if format is not None and (format.scale in FP8 or format.scale == torch.float16):
        x_top, hidden_top = x.new_zeros(2, dtype=torch.float32).split(1)
        share = 1.0 if format.scale in FP8 else 1 / amax_range(format)  # only FP8 scales take an amax as it is
    counts, ends = integers((total + CHUNK - 1) // CHUNK, shape[0]), integers(shape[0])
    places, pairs = integers(total), integers(total)
    rows, hidden = activations(k, x_top), activations(shape[2], hidden_top)
    results, y = x.new_empty(total, k), x.new_empty(x.shape)
    x, experts = x.reshape(tokens, k), experts.reshape(total)
    count(experts, counts, ends)
    place(experts, counts, places, pairs)
    places = places.view(tokens, top_k)
    if x_top is not None:
        measure(x, places, x_top, share=share)
    dispatch(x, pairs, rows, top_k)
    exact = hidden if hidden_top is None else x.new_zeros(hidden.shape, dtype=torch.float32)
    up(rows, w_up, ends, exact, hidden_top, act=act, share=share)
    if exact is not hidden:
        convert(exact, hidden)
    grouped_by_rows(hidden, w_down, None, None, ends, results)
    combine(results, places, weights.reshape(tokens, top_k), y.view(tokens, k))
    return y
