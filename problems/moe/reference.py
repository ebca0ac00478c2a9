"""The data is seven tensors. Each token has `top_k` of the routed experts, and one that all share.

    x                        bf16 of tokens x hidden
    weights, experts         fp32 and int32 of tokens x (top_k + 1)
    up, up_scales            MXFP4 of (experts + 1) x 2 width x hidden, gates first
    down, down_scales        MXFP4 of (experts + 1) x hidden x width

The peers get their weights repacked and their tokens sorted for nothing. Our time includes the sort.
"""

import importlib
from functools import partial
from typing import Any

import torch

from tilewright.problems import _experts
from tilewright.problems import _mxfp4 as mxfp4
from tilewright.problems._casts import Device

Data = tuple[torch.Tensor, ...]


def generate_input(tokens: int, hidden: int, width: int, experts: int, top_k: int, seed: int, device: Device) -> Data:
    torch.manual_seed(seed)
    data = _experts.routed(tokens, hidden, experts, top_k, 1, device)
    for rows, k in (2 * width, hidden), (hidden, width):
        codes, scales = _experts.matrices(experts + 1, rows, k, device)
        data += codes, scales.view(experts + 1, rows, -1)
    return tuple(data)


def outputs(data: Data) -> list[torch.Tensor]:
    return []


def ref_kernel(data: Data) -> torch.Tensor:
    x, weights, experts, up, up_scales, down, down_scales = data
    y = torch.zeros_like(x, dtype=torch.float64)
    for e in experts.unique().tolist():
        tokens, slots = torch.where(experts == e)
        gate, value = (x[tokens].double() @ mxfp4.decode(up[e], up_scales[e]).T).chunk(2, 1)
        hidden = torch.nn.functional.silu(gate) * value
        y[tokens] += hidden @ mxfp4.decode(down[e], down_scales[e]).T * weights[tokens, slots, None]
    return y


def work(tokens: int, hidden: int, width: int, experts: int, top_k: int, seed: int) -> dict[str, int]:
    return _experts.work(tokens, hidden, width, experts, top_k, 1)


def _prepared(peer: str, option: object, **case: Any) -> tuple[Any, ...]:
    """The data is listed too, so that its bytes are counted."""
    data = generate_input(**case)
    return getattr(importlib.import_module("tilewright.problems._expert_peers"), peer)(option, *data), data


_OPTIONS = {
    "humming, indexed": ("humming", "indexed"),
    "humming, grouped": ("humming", "grouped_contiguous"),
    "triton_kernels, 4 warps": ("triton_kernels", 4),
    "triton_kernels, 8 warps": ("triton_kernels", 8),
}
PEERS = {name: (partial(_prepared, *option), lambda data: data[0]()) for name, option in _OPTIONS.items()}
