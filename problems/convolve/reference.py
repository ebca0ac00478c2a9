"""The data is (x, w, y): bf16 of b x h x w x c, f x 3 x 3 x c and b x h x w x f."""

import torch
from torch.nn import functional

Data = tuple[torch.Tensor, ...]


def generate_input(b: int, h: int, w: int, c: int, f: int, seed: int, device: torch.device | str) -> Data:
    torch.manual_seed(seed)
    shapes = (b, h, w, c), (f, 3, 3, c), (b, h, w, f)
    x, filters, y = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    return x, filters.mul_((9 * c) ** -0.5), y  # sums of unit variance, so that one tolerance suits every c


def outputs(data: Data) -> list[torch.Tensor]:
    return [data[-1]]


def _convolve(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """These views are torch's `channels_last`."""
    return functional.conv2d(x.movedim(-1, 1), w.movedim(-1, 1), padding=1).movedim(1, -1)


def ref_kernel(data: Data) -> torch.Tensor:
    x, w, _ = data
    return _convolve(x.double(), w.double())


def work(b: int, h: int, w: int, c: int, f: int, seed: int) -> dict[str, int]:
    return {"bytes": 2 * (b * h * w * (c + f) + 9 * c * f), "flops": 18 * b * h * w * c * f}


def _peer(data: Data) -> torch.Tensor:
    x, w, _ = data
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        return _convolve(x, w)


PEERS = {"cuDNN": (generate_input, _peer)}
