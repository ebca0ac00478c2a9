"""`moe`: a mixture-of-experts layer, whose weights may have any format.

    sort_pairs -> up -> grouped_by_rows -> combine

A pair is a token and one of its experts. `up` gathers the tokens of the sorted pairs as it loads them, and `combine`
gathers each token's results. No float is summed by an atomic, so a call repeats its bits.

Scales of little range need a global scale, which depends on every element. So then `measure` runs before x is
quantized, and `up` measures its results and leaves them in fp32, for `convert` to quantize. A scale for each whole
row also waits for results in fp32.
"""

import math
from typing import TypeGuard

import torch

import tilewright as tw
from tilewright.core.formats import FP8, amax_range
from tilewright.ops.activations import Function, Fusion, Tile, check_limit, clamped, find_activation
from tilewright.ops.cast_kernels import cast_rows, convert
from tilewright.ops.casts import FLOATS, FP8_PER_ROW, FP8_PER_TENSOR
from tilewright.ops.custom import custom_op, describe, refuse
from tilewright.ops.scaled_products import grouped_by_rows


@tw.kernel
def sort_pairs(experts: tw.Tensor, ends: tw.Tensor, places: tw.Tensor, tokens: tw.Tensor, top_k: int) -> None:
    """A stable counting sort, in which each expert finds its own pairs. Those of no expert come last, with place -1."""
    count = ends.shape[0]
    for e in tw.grid(tw.each(count + 1)):
        before = own = 0
        for i in tw.loop(experts.shape[0]):
            expert = tw.where(experts[i] >= 0, tw.minimum(experts[i], count), count)
            before, own = before + (expert < e).sum(), own + (expert == e).sum()
        ends[e.index] = before + own
        for i in tw.loop(experts.shape[0]):
            is_own = tw.where(experts[i] >= 0, tw.minimum(experts[i], count), count) == e
            place = before + is_own.cumsum(0) - 1
            places[tw.where(is_own, i.index, -1)] = tw.where(e < count, place, -1)
            tokens[tw.where(is_own, place, -1)] = i.index // top_k


@tw.kernel
def measure(x: tw.Tensor, places: tw.Tensor, top: tw.Tensor, *, share: float) -> None:
    """`top` is `share` of the largest magnitude. A token with no expert may hold anything."""
    for t, k in tw.grid(*x.shape):
        last = tw.full(t, value=-1)
        for j in tw.loop(tw.each(places.shape[1])):
            last = tw.maximum(last, places[t, j])
        top.at[0].max(abs(tw.where(last[:, None] >= 0, x[t, k] * share, 0)).max())


@tw.kernel
def up(
    x: tw.Tensor,
    tokens: tw.Tensor,
    w: tw.Tensor,
    odd: tw.Tensor | None,
    biases: list[tw.Tensor] | None,
    ends: tw.Tensor,
    hidden: tw.Tensor,
    top: tw.Tensor | None,
    *,
    act: Function,
    limit: float | None,
    share: float,
) -> None:
    """`w` has both halves, or else the even rows of interleaved ones."""
    width = hidden.shape[1]
    for (e, m), n in tw.grid(tw.ragged(tokens.shape[0], ends), width):
        left, right = tw.zeros(m, n), tw.zeros(m, n)
        for k in tw.loop(x.shape[1]):
            rows = x[tokens[m], k]
            left += rows @ w[e, n.offset(0), k].T
            right += rows @ (w[e, n.offset(width), k] if odd is None else odd[e, n, k]).T
        if biases is not None:
            left, right = left + biases[0][e, n][None, :], right + biases[1][e, n][None, :]
        left, right = clamped(left, right, limit)
        hidden[m, n] = act(left) * right
        if top is not None:
            top.at[0].max(abs(act(left) * right * share).max())


def biased(tile: Tile, experts: tw.Tensor | None, bias: tw.Tensor | None, t: Tile, d: Tile) -> Tile:
    return tile if experts is None or bias is None else tile.to(torch.float32) + bias[experts[t, :], d]


@tw.kernel
def combine(
    rows: tw.Tensor,
    places: tw.Tensor,
    weights: tw.Tensor,
    experts: tw.Tensor | None,
    bias: tw.Tensor | None,
    y: tw.Tensor,
) -> None:
    for t, d in tw.grid(*y.shape):
        positions = places[t, :]  # with no expert, the weight may be NaN
        y[t, d] = (
            biased(rows[positions, d], experts, bias, t, d) * tw.where(positions >= 0, weights[t, :], 0)[:, :, None]
        ).sum(1)


def _is_by_row(x: torch.Tensor | tw.Scaled) -> TypeGuard[tw.Scaled]:
    """Whether it is FP8 with a scale for each whole row, which no store of a tile can find."""
    form = x.format if isinstance(x, tw.Scaled) else None
    return form is not None and form.element in FP8 and form == FP8_PER_ROW.replace(element=form.element)


def _quantize(source: torch.Tensor, target: torch.Tensor | tw.Scaled) -> None:
    if _is_by_row(target):
        cast_rows(source, None, target.data, target.scales, None, None, fusion=Fusion())
    else:
        convert(source, target)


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
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    limit: float | None = None,
    interleaved: bool = False,
) -> torch.Tensor:
    """For each token, the sum over its `experts` e of `weights` times `(act(left) * right) @ w_down[e].T`.

    `left` and `right` are the halves of `x @ w_up[e].T`. An expert out of range adds nothing. Each matmul's input is
    quantized to `format`, with a global scale if its scales are FP8 or fp16, or else rounded to x's dtype.

    Each bias is added to its matmul's result. `limit` clamps the halves as `quantize` does. If they are `interleaved`,
    `left` is the even columns and `right` the odd ones.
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
    for name, bias, extents in ("up_bias", up_bias, (shape[0], 2 * shape[2])), ("down_bias", down_bias, (shape[0], k)):
        if bias is not None and not (isinstance(bias, torch.Tensor) and bias.dtype in FLOATS and bias.shape == extents):
            refuse(f"{name} is {describe(bias)}.", f"Pass fp32, fp16 or bf16 of shape {extents}.")
    check_limit(limit)
    if format is not None and (not isinstance(format, tw.Format) or format.block == FP8_PER_TENSOR.block):
        refuse(f"The format is {format!r}.", "Pass a tw.Format with blocks, such as tw.MXFP8, or tw.ops.FP8_PER_ROW.")
    halves = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(shape[2]), slice(shape[2], None))
    w, odd = (w_up[:, halves[0]], w_up[:, halves[1]]) if interleaved else (w_up, None)
    biases = None if up_bias is None else [up_bias[:, half] for half in halves]
    tokens, total = math.prod(x.shape[:-1]), experts.numel()

    def activations(rows: int, width: int, top: torch.Tensor | None) -> torch.Tensor | tw.Scaled:
        if format is None:
            return x.new_empty(rows, width)
        amax, global_scale = (top, None) if format.scale in FP8 else (None, top)
        return tw.Scaled.empty((rows, width), format, amax=amax, global_scale=global_scale, device=x.device)

    share, x_top, hidden_top = 1.0, None, None
    if format is not None and (format.scale in FP8 or format.scale == torch.float16):
        x_top, hidden_top = x.new_zeros(2, dtype=torch.float32).split(1)
        share = 1.0 if format.scale in FP8 else 1 / amax_range(format)  # only FP8 scales take an amax as it is
    ends, places, sorted_tokens = (x.new_empty(n, dtype=torch.int32) for n in (shape[0], total, total))
    hidden, results, y = activations(total, shape[2], hidden_top), x.new_empty(total, k), x.new_empty(x.shape)
    sort_pairs(experts.reshape(total), ends, places, sorted_tokens, max(top_k, 1))
    x, places = x.reshape(tokens, k), places.view(tokens, top_k)
    if x_top is not None:
        measure(x, places, x_top, share=share)
    rows = x if format is None else activations(tokens, k, x_top)
    if rows is not x:
        _quantize(x, rows)
    is_direct = hidden_top is None and not _is_by_row(hidden)
    exact = None if is_direct else x.new_zeros(hidden.shape, dtype=torch.float32)
    target = hidden if exact is None else exact
    up(rows, sorted_tokens, w, odd, biases, ends, target, hidden_top, act=act, limit=limit, share=share)
    if exact is not None:
        _quantize(exact, hidden)
    grouped_by_rows(hidden, w_down, None, None, ends, results)
    chosen = None if down_bias is None else experts.reshape(tokens, top_k)
    combine(results, places, weights.reshape(tokens, top_k), chosen, down_bias, y.view(tokens, k))
    return y
