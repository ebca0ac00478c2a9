"""A 3 x 3 convolution of bf16 images with their channels last, padded with zeros to keep their size."""

import torch

import tilewright as tw


@tw.kernel
def convolve(x: tw.Tensor, w: tw.Tensor, y: tw.Tensor) -> None:
    for b, h, m, n in tw.grid(tw.each(x.shape[0]), *y.shape[1:]):
        acc = tw.zeros(h, m, n)
        for tap in tw.loop(tw.each(9)):
            for k in tw.loop(x.shape[3]):
                acc += x[b, h.offset(tap // 3 - 1), m.offset(tap % 3 - 1), k] @ w[n, tap // 3, tap % 3, k].T
        y[b, h, m, n] = acc


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    x, w, y = data
    convolve(x, w, y)
    return y
