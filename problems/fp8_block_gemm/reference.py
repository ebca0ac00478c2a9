"""The data is (a, a_scale, b, b_scale, c): e4m3 of m x k and n x k, their fp32 block scales, and bf16 of m x n.

a's scales are column-major, as `torch._scaled_mm` wants them.
"""

import torch

from tilewright.problems._casts import E4M3, Device, by_element

Data = tuple[torch.Tensor, ...]

BLOCK = 128


def generate_input(m: int, n: int, k: int, seed: int, device: Device) -> Data:
    torch.manual_seed(seed)
    a, b = (torch.randn(rows, k, device=device).to(E4M3) for rows in (m, n))
    shapes = (-(-k // BLOCK), m), (-(-n // BLOCK), -(-k // BLOCK))
    # The results' deviation is at most one, so that one tolerance suits every k.
    a_scale, b_scale = (torch.empty(shape, device=device).uniform_(0.5, 1) * k**-0.25 for shape in shapes)
    return a, a_scale.T, b, b_scale, torch.randn(m, n, dtype=torch.bfloat16, device=device)


def outputs(data: Data) -> list[torch.Tensor]:
    return [data[-1]]


def ref_kernel(data: Data) -> torch.Tensor:
    a, a_scale, b, b_scale, _ = data
    return (a.double() * by_element(a_scale, 1, BLOCK, a)) @ (b.double() * by_element(b_scale, BLOCK, BLOCK, b)).T


def work(m: int, n: int, k: int, seed: int) -> dict[str, int | str]:
    return {"bytes": (m + n) * k + 4 * m * (k // BLOCK) + 2 * m * n, "flops": 2 * m * n * k, "operands": "fp8"}


def _peer(data: Data) -> torch.Tensor:
    a, a_scale, b, b_scale, c = data
    return torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=c.dtype)


def _deepgemm(data: Data) -> None:
    import deep_gemm  # type: ignore[import-not-found]

    deep_gemm.fp8_gemm_nt(data[:2], data[2:4], data[4], compiled_dims="nk")


PEERS = {"DeepGEMM": (generate_input, _deepgemm), "torch._scaled_mm": (generate_input, _peer)}
