"""The data is (x, y), both fp32 of m x n."""

import torch

Data = tuple[torch.Tensor, torch.Tensor]


def generate_input(m: int, n: int, seed: int, device: torch.device | str) -> Data:
    torch.manual_seed(seed)
    return torch.randn(m, n, device=device), torch.randn(m, n, device=device)


def outputs(data: Data) -> list[torch.Tensor]:
    return [data[-1]]


def ref_kernel(data: Data) -> torch.Tensor:
    return data[0].double().cumsum(1)


def work(m: int, n: int, seed: int) -> dict[str, int]:
    return {"bytes": 8 * m * n, "flops": m * n}


PEERS = {"cumsum": (generate_input, lambda data: torch.cumsum(data[0], 1, out=data[1]))}
