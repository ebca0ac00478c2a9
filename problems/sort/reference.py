"""The data is (x, values, indices), all of m x n: fp32, fp32 and int64."""

import torch

Data = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def generate_input(m: int, n: int, seed: int, device: torch.device | str) -> Data:
    torch.manual_seed(seed)
    x = torch.randn(m, n, device=device)
    # Half of the values are rounded, so that there are ties.
    x = x.where(torch.rand_like(x) < 0.5, x.round(decimals=1))
    return x, torch.zeros_like(x), torch.zeros_like(x, dtype=torch.int64)


def outputs(data: Data) -> list[torch.Tensor]:
    return [*data[1:]]


def ref_kernel(data: Data) -> tuple[torch.Tensor, ...]:
    return tuple(data[0].sort(dim=1, stable=True))


def work(m: int, n: int, seed: int) -> dict[str, int]:
    return {"bytes": 16 * m * n, "flops": m * n * n.bit_length()}


PEERS = {"sort": (generate_input, lambda data: torch.sort(data[0], dim=1, out=data[1:]))}
