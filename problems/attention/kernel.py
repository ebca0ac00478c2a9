"""o = softmax(q @ k.T / sqrt(depth)) @ v for each head, in one pass over the keys."""

import math

import torch

import tilewright as tw


@tw.kernel
def attention(q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, o: tw.Tensor, *, causal: bool = False) -> None:
    heads, queries, depth = q.shape
    scale = tw.rsqrt(depth) * math.log2(math.e)
    for h, i in tw.grid(tw.each(heads), queries):
        query = q[h, i, :]
        top, total, acc = tw.full(i, value=-math.inf), tw.zeros(i), tw.zeros(i, depth)
        for j in tw.loop(k.shape[1], stop=i.index + 1 if causal else None):
            score = query @ k[h, j, :].T
            new_top = tw.maximum(top, score.max(1) * scale)
            p, decay = tw.exp2(score * scale - new_top[:, None]), tw.exp2(top - new_top)
            total = total * decay + p.sum(1)
            acc = acc * decay[:, None] + p.to(v.dtype) @ v[h, j, :]
            top = new_top
        o[h, i, :] = acc / total[:, None]


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor, bool, torch.Tensor]) -> torch.Tensor:
    q, k, v, causal, o = data
    attention(q, k, v, o, causal=causal)
    return o
