"""The data is (x, counts): n bytes, of which `same` in a hundred have one value, and 256 int64."""

import torch

Data = tuple[torch.Tensor, torch.Tensor]


def generate_input(n: int, same: int, seed: int, device: torch.device | str) -> Data:
    torch.manual_seed(seed)
    x = torch.randint(256, (n,), dtype=torch.uint8, device=device)
    x.masked_fill_(torch.rand(n, device=device) * 100 < same, 77)
    return x, torch.zeros(256, dtype=torch.int64, device=device)


def outputs(data: Data) -> list[torch.Tensor]:
    return [data[-1]]


def ref_kernel(data: Data) -> torch.Tensor:
    return torch.bincount(data[0], minlength=256)


def work(n: int, same: int, seed: int) -> dict[str, int]:
    return {"bytes": n + 8 * 256, "flops": n}


PEERS = {"bincount": (generate_input, ref_kernel)}
