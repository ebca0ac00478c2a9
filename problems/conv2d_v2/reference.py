"""The data is (x, w, y), in fp32: square images, square filters with as many outputs as inputs, and the results."""

import math

import torch

Data = tuple[torch.Tensor, ...]


def _shapes(size: int, kernelsize: int, channels: int, batch: int) -> list[tuple[int, ...]]:
    sides = (batch, size), (channels, kernelsize), (batch, size - kernelsize + 1)
    return [(count, channels, side, side) for count, side in sides]


def generate_input(
    size: int, kernelsize: int, channels: int, batch: int, seed: int, device: torch.device | str
) -> Data:
    torch.manual_seed(seed)
    return tuple(torch.randn(shape, device=device) for shape in _shapes(size, kernelsize, channels, batch))


def outputs(data: Data) -> list[torch.Tensor]:
    return [data[-1]]


def ref_kernel(data: Data) -> torch.Tensor:
    """In fp32, as the board has it."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        return torch.conv2d(data[0], data[1])


def work(size: int, kernelsize: int, channels: int, batch: int, seed: int) -> dict[str, int]:
    x, w, y = map(math.prod, _shapes(size, kernelsize, channels, batch))
    return {"bytes": 4 * (x + w + y), "flops": 2 * y * w // channels}


PEERS = {"cuDNN": (generate_input, ref_kernel)}
