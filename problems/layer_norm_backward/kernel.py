"""The gradients of layer norm, from the mean and the reciprocal deviation that its forward pass saved."""

import torch

import tilewright as tw


@tw.kernel
def clear(dw: tw.Tensor, db: tw.Tensor) -> None:
    for n in tw.grid(dw.shape[0]):
        dw[n] = db[n] = 0


@tw.kernel
def layer_norm_backward(
    x: tw.Tensor,
    grad: tw.Tensor,
    weight: tw.Tensor,
    mean: tw.Tensor,
    rstd: tw.Tensor,
    dx: tw.Tensor,
    dw: tw.Tensor,
    db: tw.Tensor,
) -> None:
    width = x.shape[1]
    for m in tw.grid(x.shape[0]):
        normed, g = (x[m, :] - mean[m][:, None]) * rstd[m][:, None], grad[m, :]
        scaled = g * weight[:]
        first, second = scaled.sum(1, keepdims=True) / width, (scaled * normed).sum(1, keepdims=True) / width
        dx[m, :] = (scaled - first - normed * second) * rstd[m][:, None]
        dw.at[:].add((g * normed).sum(0))
        db.at[:].add(g.sum(0))


def custom_kernel(data: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    clear(*data[-2:])
    layer_norm_backward(*data)
    return data[-3:]
