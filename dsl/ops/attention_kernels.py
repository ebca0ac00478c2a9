"""The kernels of `attention`. Tensors are (batch, heads, length, depth), and several heads of q may share one of k.

Packed sequences are one batch. Their `starts` serve as the ends of ragged groups, of which the first is empty.
`shift` is how far a sequence's last key lies past its last query: those two are aligned.
"""

import math
from typing import Any

import tilewright as tw
from tilewright.ops.activations import Tile
from tilewright.ops.softmax import LOG2_E, attend, finish, scaled

Scales = tw.Tensor | None  # one for each head


def reach(position: Tile, window: Tile | None, *, before: bool = True, after: bool = True) -> dict[str, Any]:
    """The bounds of a loop over what lies within `window` of a position, on the sides that are asked for."""
    start = position if not before else None if window is None else position - window + 1
    stop = position + 1 if not after else None if window is None else position + window
    return {"start": start, "stop": stop}


@tw.kernel
def forward(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    o: tw.Tensor,
    lse: tw.Tensor,
    starts: tw.Tensor | None,
    key_starts: tw.Tensor | None,
    q_scale: Scales,
    k_scale: Scales,
    v_scale: Scales,
    scale: float,
    window: int | None,
    *,
    causal: bool,
) -> None:
    batches, heads, length, _ = q.shape

    def rows(b: Tile, h: Tile, i: Tile, keys: Any, shift: Tile) -> None:
        query, shared = q[b, h, i, :], h // (heads // k.shape[1])
        factor = scaled(scaled(scale * LOG2_E, q_scale, h), k_scale, shared)
        top, total, acc = tw.full(i, value=-math.inf), tw.zeros(i), tw.zeros(i, v.shape[3])
        for j in tw.loop(keys, **reach(i.index + shift, window, after=not causal)):
            score = query @ k[b, shared, j, :].T
            top, total, acc = attend(score, factor, v[b, shared, j, :], v.dtype, top, total, acc)
        o[b, h, i, :], lse[b, h, i] = finish(top, total, acc, scaled(1.0, v_scale, shared))

    if starts is None or key_starts is None:
        for b, h, i in tw.grid(tw.each(batches), tw.each(heads), length):
            rows(b, h, i, k.shape[2], k.shape[2] - length)
    else:
        for h, (s, i) in tw.grid(tw.each(heads), tw.ragged(length, starts)):
            rows(0, h, i, tw.ragged(k.shape[2], key_starts)[s], key_starts[s] - starts[s])


@tw.kernel
def clear_padding(x: tw.Tensor, lse: tw.Tensor | None, starts: tw.Tensor) -> None:
    """Writes the tokens that follow the last packed sequence."""
    for h in tw.grid(tw.each(x.shape[1])):
        for i in tw.loop(x.shape[2], start=starts[-1]):
            x[0, h, i, :] = 0
            if lse is not None:
                lse[0, h, i] = -math.inf


@tw.kernel
def prepare_backward(
    o: tw.Tensor,
    lse: tw.Tensor,
    grad: tw.Tensor,
    grad_lse: tw.Tensor | None,
    lse2: tw.Tensor,
    delta: tw.Tensor,
    dq: tw.Tensor,
) -> None:
    """A score's gradient is `p * (dp - delta)`, where p is `exp2(score - lse2)`."""
    for b, h, i in tw.grid(tw.each(o.shape[0]), tw.each(o.shape[1]), o.shape[2]):
        mean = (o[b, h, i, :] * grad[b, h, i, :]).sum(1)
        delta[b, h, i] = mean if grad_lse is None else mean - grad_lse[b, h, i]
        lse2[b, h, i], dq[b, h, i, :] = lse[b, h, i] * LOG2_E, 0


@tw.kernel
def backward(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    grad: tw.Tensor,
    lse2: tw.Tensor,
    delta: tw.Tensor,
    dq: tw.Tensor,
    dk: tw.Tensor,
    dv: tw.Tensor,
    starts: tw.Tensor | None,
    key_starts: tw.Tensor | None,
    scale: float,
    window: int | None,
    *,
    causal: bool,
    is_shared: bool,
) -> None:
    """Adds to dq, less its factor of `scale`. If heads are shared, it adds to dk and dv too."""
    batches, heads, length, depth = q.shape

    def columns(b: Tile, h: Tile, j: Tile, queries: Any, shift: Tile) -> None:
        shared = h // (heads // k.shape[1]) if is_shared else h
        key, value = k[b, shared, j, :], v[b, shared, j, :]
        dkey, dvalue = tw.zeros(j, depth), tw.zeros(j, v.shape[3])
        for i in tw.loop(queries, **reach(j.index - shift, window, before=not causal)):
            query, g = q[b, h, i, :], grad[b, h, i, :]
            p = tw.exp2(key @ query.T * (scale * LOG2_E) - lse2[b, h, i][None, :])
            ds = (p * (value @ g.T - delta[b, h, i][None, :])).to(q.dtype)
            dvalue += p.to(q.dtype) @ g
            dkey += ds @ query
            dq.at[b, h, i, :].add(ds.T @ key)
        if is_shared:
            dk.at[b, shared, j, :].add(dkey * scale)
            dv.at[b, shared, j, :].add(dvalue)
        else:
            dk[b, h, j, :], dv[b, h, j, :] = dkey * scale, dvalue

    if starts is None or key_starts is None:
        for b, h, j in tw.grid(tw.each(batches), tw.each(heads), k.shape[2]):
            columns(b, h, j, length, k.shape[2] - length)
    else:
        for h, (s, j) in tw.grid(tw.each(heads), tw.ragged(k.shape[2], key_starts)):
            columns(0, h, j, tw.ragged(length, starts)[s], key_starts[s] - starts[s])


@tw.kernel
def round_sums(sums: tw.Tensor, y: tw.Tensor, scale: float) -> None:
    for b, h, i in tw.grid(tw.each(y.shape[0]), tw.each(y.shape[1]), y.shape[2]):
        y[b, h, i, :] = sums[b, h, i, :] * scale
