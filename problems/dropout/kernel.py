"""Zeroes each element with probability p, and scales up the rest."""

import torch

import tilewright as tw


@tw.kernel
def dropout(x: tw.Tensor, seed: tw.Tensor, y: tw.Tensor, p: float) -> None:
    for m, n in tw.grid(*x.shape):
        kept = tw.random(seed[0], m.index[:, None], n.index[None, :]) >= p
        y[m, n] = tw.where(kept, x[m, n] / (1 - p), 0)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, float, torch.Tensor]) -> torch.Tensor:
    x, seed, p, y = data
    dropout(x, seed, y, p)
    return y
