"""The data is (a, codes, scales, zeros, c). a and c are bf16 of m x k and m x n, and all are row-major.

The codes of n x k weights are packed low nibble first. Each 128 of a row have a bf16 scale and a uint8 zero point.
"""

import torch

Data = tuple[torch.Tensor, ...]
GROUP = 128


def generate_input(m: int, n: int, k: int, seed: int, device: torch.device | str) -> Data:
    torch.manual_seed(seed)
    a, c = (torch.randn(m, columns, dtype=torch.bfloat16, device=device) for columns in (k, n))
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
    zeros = torch.randint(16, (n, -(-k // GROUP)), dtype=torch.uint8, device=device)
    # The results' deviation is about one, so that one tolerance suits every k.
    scales = torch.empty(zeros.shape, device=device).uniform_(0.1, 0.2) * k**-0.5
    return a, codes, scales.bfloat16(), zeros, c


def outputs(data: Data) -> list[torch.Tensor]:
    return [data[-1]]


def ref_kernel(data: Data) -> torch.Tensor:
    a, codes, scales, zeros, _ = data
    steps = torch.stack([codes & 15, codes >> 4], -1).flatten(1).double()
    scales, zeros = (x.double().repeat_interleave(GROUP, 1)[:, : a.shape[1]] for x in (scales, zeros))
    return a.double() @ ((steps - zeros) * scales).T


def work(m: int, n: int, k: int, seed: int) -> dict[str, int]:
    return {"bytes": n * (k // 2 + 3 * -(-k // GROUP)) + 2 * m * (k + n), "flops": 2 * m * n * k}


def _repacked(m: int, n: int, k: int, seed: int, device: torch.device | str) -> Data:
    """The weights are repacked here, at no cost. Torch's are (code - 8) * scale + offset, high nibble first."""
    a, codes, scales, zeros, _ = generate_input(m, n, k, seed, device)
    pairs = torch.stack([scales.T, (8 - zeros.T.bfloat16()) * scales.T], -1).contiguous()
    return a, torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8), pairs


PEERS = {"torch._weight_int4pack_mm": (_repacked, lambda x: torch._weight_int4pack_mm(x[0], x[1], GROUP, x[2]))}
