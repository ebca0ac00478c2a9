"""A softmax of long rows in two passes. The first finds the largest element and the sum together."""

import torch

import tilewright as tw

LOWEST = torch.finfo(torch.float32).min  # from -inf, a row that starts with masked elements would give NaN


@tw.kernel
def softmax(x: tw.Tensor, y: tw.Tensor) -> None:
    for m in tw.grid(x.shape[0]):
        top, total = tw.full(m, value=LOWEST), tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            new_top = tw.maximum(top, x[m, n].max(1))
            total = total * tw.exp(top - new_top) + tw.exp(x[m, n] - new_top[:, None]).sum(1)
            top = new_top
        for n in tw.loop(x.shape[1]):
            y[m, n] = tw.exp(x[m, n] - top[:, None]) / total[:, None]


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    softmax(*data)
    return data[-1]
