"""The kernels that the tests share: one or more for each rule of the language."""

import math
from collections.abc import Callable

import tilewright as tw


@tw.kernel
def matmul(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor) -> None:
    """c = a @ b.T. The operands may be bf16, fp16, FP8, MXFP8, MXFP4 or NVFP4."""
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


@tw.kernel
def gated_matmul(a: tw.Tensor, b1: tw.Tensor, b2: tw.Tensor, c: tw.Tensor) -> None:
    """One load and one decode of `a` feed both products."""
    for batch, m, n in tw.grid(tw.each(c.shape[0]), c.shape[1], c.shape[2]):
        gate, up = tw.zeros(m, n), tw.zeros(m, n)
        for k in tw.loop(a.shape[2]):
            x = a[batch, m, k]
            gate += x @ b1[batch, n, k].T
            up += x @ b2[batch, n, k].T
        c[batch, m, n] = gate * tw.sigmoid(gate) * up


@tw.kernel
def grouped_matmul(
    x: tw.Tensor, x_scale: tw.Tensor, w: tw.Tensor, w_scale: tw.Tensor, ends: tw.Tensor, y: tw.Tensor
) -> None:
    """Rows ends[g - 1] to ends[g] of x meet w[g]. `ends` stays on the device; a group may be empty."""
    for (g, m), n in tw.grid(tw.ragged(x.shape[0], ends), y.shape[1]):
        acc = tw.zeros(m, n)
        for k in tw.loop(x.shape[1]):
            acc += x[m, k] @ w[g, n, k].T
        y[m, n] = acc * x_scale[m][:, None] * w_scale[g, n][None, :]


@tw.kernel
def rms_norm(x: tw.Tensor, weight: tw.Tensor, y: tw.Tensor, eps: float) -> None:
    """`:` takes a whole axis, whose extent becomes a compile-time constant."""
    for m in tw.grid(x.shape[0]):
        row = x[m, :]
        mean_square = (row * row).sum(1) / x.shape[1]
        y[m, :] = row * tw.rsqrt(mean_square + eps)[:, None] * weight[:][None, :]


@tw.kernel
def attention(q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, o: tw.Tensor, *, causal: bool = False) -> None:
    """Tensors are (heads, length, depth). Values assigned in a loop are carried to the next trip."""
    heads, queries, depth = q.shape
    for h, i in tw.grid(tw.each(heads), queries):
        query = q[h, i, :]
        top, total, acc = tw.full(i, value=-math.inf), tw.zeros(i), tw.zeros(i, depth)
        for j in tw.loop(k.shape[1]):
            score = query @ k[h, j, :].T * tw.rsqrt(depth)
            if causal:
                score = tw.where(j.index[None, :] <= i.index[:, None], score, -math.inf)
            new_top = tw.maximum(top, score.max(1))
            p, decay = tw.exp(score - new_top[:, None]), tw.exp(top - new_top)
            total = total * decay + p.sum(1)
            acc = acc * decay[:, None] + p.to(v.dtype) @ v[h, j, :]
            top = new_top
        o[h, i, :] = acc / total[:, None]


@tw.kernel
def gemv(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor) -> None:
    """An integer index drops its axis. `@` follows NumPy's ranks."""
    for batch, m in tw.grid(tw.each(c.shape[0]), c.shape[1]):
        acc = tw.zeros(m)
        for k in tw.loop(a.shape[2]):
            acc += a[batch, m, k] @ b[batch, 0, k]
        c[batch, m] = acc


@tw.kernel
def gemm(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor, alpha: float, beta: float) -> None:
    """`if` may test a run-time scalar. A work item may read what it alone writes."""
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        acc *= alpha
        if beta != 0:
            acc += beta * c[m, n]
        c[m, n] = acc


@tw.kernel
def matmul_each(a: list[tw.Tensor], b: list[tw.Tensor], c: list[tw.Tensor]) -> None:
    """A list's items share a type, not a shape; its length is compile-time. Nested grids are one launch."""
    for g in tw.grid(tw.each(len(c))):
        for m, n in tw.grid(*c[g].shape):
            acc = tw.zeros(m, n)
            for k in tw.loop(a[g].shape[1]):
                acc += a[g][m, k] @ b[g][n, k].T
            c[g][m, n] = acc


@tw.kernel
def grouped_along_k(a: tw.Tensor, b: tw.Tensor, ends: tw.Tensor, y: tw.Tensor) -> None:
    """`tw.ragged(...)[g]` is group g's range alone. An empty one makes no trip."""
    for g, m, n in tw.grid(tw.each(y.shape[0]), y.shape[1], y.shape[2]):
        acc = tw.zeros(m, n)
        for k in tw.loop(tw.ragged(a.shape[1], ends)[g]):
            acc += a[m, k] @ b[n, k].T
        y[g, m, n] = acc


@tw.kernel
def embedding_bag(table: tw.Tensor, ids: tw.Tensor, ends: tw.Tensor, y: tw.Tensor) -> None:
    """An integer tile gathers along its axis. An index out of range loads zero and stores nothing."""
    for bag, d in tw.grid(tw.each(y.shape[0]), y.shape[1]):
        total = tw.zeros(d)
        for j in tw.loop(tw.ragged(ids.shape[0], ends)[bag]):
            total += table[ids[j], d].sum(0)
        y[bag, d] = total


@tw.kernel
def cast_transpose(
    x: tw.Tensor, scale: tw.Tensor, q: tw.Tensor, qt: tw.Tensor, amax: tw.Tensor, dbias: tw.Tensor | None = None
) -> None:
    """`.at[].add` and `.at[].max` merge into fp32 or int32 memory, in any order."""
    for m, n in tw.grid(*x.shape):
        v = x[m, n]
        q[m, n], qt[n, m] = v * scale[0], (v * scale[0]).T
        amax.at[0].max(abs(v).max())
        if dbias is not None:
            dbias.at[n].add(v.sum(0))


@tw.kernel
def gated_backward(grad: tw.Tensor, x: tw.Tensor, dx: tw.Tensor, *, act: Callable, slope: Callable) -> None:
    """`offset` places a tile in a longer axis and keeps its edge."""
    half = grad.shape[1]
    for m, n in tw.grid(*grad.shape):
        g, left, right = grad[m, n], x[m, n.offset(0)], x[m, n.offset(half)]
        dx[m, n.offset(0)] = (slope(left) * g * right).to(x.dtype)
        dx[m, n.offset(half)] = (act(left) * g).to(x.dtype)


@tw.kernel
def hadamard_columns(x: tw.Tensor, h: tw.Tensor, out: tw.Tensor) -> None:
    """`reshape` splits the last axis into runs, or joins them again. h is 16 x 16."""
    for m, n in tw.grid(*x.shape):
        runs = x[m, n].T.reshape(n, -1, 16)
        out[n, m] = (runs @ h[:, :]).reshape(n, m).to(x.dtype)


@tw.kernel
def quantize_both_ways(x: tw.Tensor, by_row: tw.Tensor, by_column: tw.Tensor) -> None:
    """One read, two quantizations: each destination's format and block axis say what a store does."""
    for m, k in tw.grid(*x.shape):
        tile = x[m, k]
        by_row[m, k] = tile
        by_column[m, k] = tile


@tw.kernel
def expert_up(
    x: tw.Tensor, token: tw.Tensor, w: tw.Tensor, ends: tw.Tensor, hidden: tw.Tensor, *, form: tw.Format = tw.MXFP4
) -> None:
    """`.to(format)` quantizes a tile along its last axis. `token` is sorted by expert.

    The down projection is `grouped_matmul` ending in `y.at[token[m], n].add(acc * weight[m][:, None])`.
    """
    width = hidden.shape[1]
    for (e, m), n in tw.grid(tw.ragged(token.shape[0], ends), width):
        gate, up = tw.zeros(m, n), tw.zeros(m, n)
        for k in tw.loop(x.shape[1]):
            rows = x[token[m], k].to(form)
            gate += rows @ w[e, n.offset(0), k].T
            up += rows @ w[e, n.offset(width), k].T
        hidden[m, n] = gate * tw.sigmoid(gate) * up


@tw.kernel
def copy(x: tw.Tensor, y: tw.Tensor) -> None:
    for m, n in tw.grid(*y.shape):
        y[m, n] = x[m, n]
