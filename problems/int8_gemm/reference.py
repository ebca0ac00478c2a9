"""The data is (a, a_scale, b, b_scale, c): int8 of m x k and n x k, each with fp32 scales by row, and bf16 of m x n."""

import functools
from collections.abc import Callable

import torch

Data = tuple[torch.Tensor, ...]


def generate_input(m: int, n: int, k: int, seed: int, device: torch.device | str) -> Data:
    torch.manual_seed(seed)
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=device) for rows in (m, n))
    a_scale, b_scale = (torch.empty(rows, device=device).uniform_(0.5, 1) * k**-0.25 / 74 for rows in (m, n))
    return a, a_scale, b, b_scale, torch.randn(m, n, dtype=torch.bfloat16, device=device)


def outputs(data: Data) -> list[torch.Tensor]:
    return [data[-1]]


def ref_kernel(data: Data) -> torch.Tensor:
    a, a_scale, b, b_scale, _ = data
    return a.double() @ b.double().T * a_scale[:, None] * b_scale


def work(m: int, n: int, k: int, seed: int) -> dict[str, int | str]:
    return {"bytes": (m + n) * (k + 4) + 2 * m * n, "flops": 2 * m * n * k, "operands": "int8"}


def _product(a: torch.Tensor, a_scale: torch.Tensor, b: torch.Tensor, b_scale: torch.Tensor) -> torch.Tensor:
    return (torch._int_mm(a, b.T) * a_scale[:, None] * b_scale).bfloat16()


@functools.cache
def _compiled() -> Callable[..., torch.Tensor]:
    """Made on first use, because torch.compile takes seconds to import."""
    return torch.compile(_product, dynamic=False)


PEERS = {"torch.compile": (generate_input, lambda data: _compiled()(*data[:4]))}
