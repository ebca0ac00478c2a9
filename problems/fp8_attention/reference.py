"""The data is (q, k, v, q_scale, k_scale, v_scale): e4m3 of 1 x heads x length x depth, and fp32 of one element."""

import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from tilewright.problems._attention import Device, by_torch, one_head

Data = tuple[torch.Tensor, ...]

SPREAD = 64  # the deviation of the codes, which reach 448


def generate_input(heads: int, length: int, depth: int, seed: int, device: Device) -> Data:
    torch.manual_seed(seed)
    codes = [(torch.randn(1, heads, length, depth, device=device) * SPREAD).to(torch.float8_e4m3fn) for _ in range(3)]
    # The results' deviation is about one, so that one tolerance suits every length.
    deviations = 0.5, 2.0, math.sqrt(length / math.e)
    return *codes, *(torch.full((1,), deviation / SPREAD, device=device) for deviation in deviations)


def outputs(data: Data) -> list[torch.Tensor]:
    return []


def ref_kernel(data: Data) -> torch.Tensor:
    q, k, v = (codes[0].double() * scale for codes, scale in zip(data[:3], data[3:]))
    return torch.stack([one_head(*head)[0] for head in zip(q, k, v)])[None]


def work(heads: int, length: int, depth: int, seed: int) -> dict[str, int | str]:
    return {"bytes": 5 * heads * length * depth, "flops": 4 * heads * length**2 * depth, "operands": "fp8"}


def _in_bf16(**case: Any) -> list[torch.Tensor]:
    data = generate_input(**case)
    return [(codes.float() * scale).bfloat16() for codes, scale in zip(data[:3], data[3:])]


PEERS = {"cuDNN in bf16": (_in_bf16, lambda x: by_torch(SDPBackend.CUDNN_ATTENTION, x[0], x[1], x[2], False))}
