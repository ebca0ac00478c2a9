"""The running sums along each row."""

import torch

import tilewright as tw


@tw.kernel
def running_sums(x: tw.Tensor, y: tw.Tensor) -> None:
    for m in tw.grid(x.shape[0]):
        for n in tw.loop(x.shape[1]):
            y[m, n] = x[m, n].cumsum(1)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    running_sums(*data)
    return data[1]
