"""A stable sort of each row, with the position that each value came from."""

import torch

import tilewright as tw


@tw.kernel
def sort(x: tw.Tensor, values: tw.Tensor, indices: tw.Tensor) -> None:
    for m in tw.grid(x.shape[0]):
        values[m, :], indices[m, :] = x[m, :].sort(1)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    sort(*data)
    return data[1:]
