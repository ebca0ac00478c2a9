"""Counts how often each value occurs."""

import torch

import tilewright as tw


@tw.kernel
def clear(counts: tw.Tensor) -> None:
    for n in tw.grid(counts.shape[0]):
        counts[n] = 0


@tw.kernel
def histogram(x: tw.Tensor, counts: tw.Tensor) -> None:
    for n in tw.grid(x.shape[0]):
        counts.at[x[n]].add(1)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    x, counts = data
    clear(counts)
    histogram(x, counts)
    return counts
