"""The data is (q, k, v, causal, o, lse, grad): bf16 of 1 x heads x length x depth, and the forward pass's fp32 lse."""

import math
from typing import Any

import torch

from tilewright.problems._attention import Device, count_pairs, one_head

Data = tuple[torch.Tensor, torch.Tensor, torch.Tensor, bool, torch.Tensor, torch.Tensor, torch.Tensor]


def _draw(heads: int, length: int, depth: int, causal: int, seed: int, device: Device) -> list[torch.Tensor]:
    """q, k, v and grad. The results' deviation is about one (if causal, in the first rows), so one tolerance suits."""
    torch.manual_seed(seed)
    q, k, v, grad = (torch.randn(1, heads, length, depth, dtype=torch.bfloat16, device=device) for _ in range(4))
    return [q, k, v, grad if causal else grad.mul_(math.sqrt(length / math.e))]


def generate_input(heads: int, length: int, depth: int, causal: int, seed: int, device: Device) -> Data:
    q, k, v, grad = _draw(heads, length, depth, causal, seed, device)
    o, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    for h in range(0 if q.is_meta else heads):
        o[0, h], lse[0, h] = one_head(q[0, h], k[0, h], v[0, h], bool(causal))
    return q, k, v, bool(causal), o, lse, grad


def outputs(data: Data) -> list[torch.Tensor]:
    return []


def ref_kernel(data: Data) -> list[torch.Tensor]:
    q, k, v, causal, _, _, grad = data
    heads = []
    for h in range(q.shape[1]):
        query, key, value = leaves = [x[0, h].double().requires_grad_() for x in (q, k, v)]
        with torch.enable_grad():
            heads.append(torch.autograd.grad(one_head(query, key, value, causal)[0], leaves, grad[0, h].double()))
    return [torch.stack(grads)[None] for grads in zip(*heads)]


def work(heads: int, length: int, depth: int, causal: int, seed: int) -> dict[str, int]:
    return {"bytes": heads * length * (16 * depth + 4), "flops": 10 * heads * count_pairs(length, causal) * depth}


def _after_cudnn(**case: Any) -> tuple[Any, ...]:
    """The arguments of its backward pass. Its forward pass runs here, at no cost."""
    (q, k, v, grad), causal = _draw(**case), bool(case["causal"])
    forward = torch.ops.aten._scaled_dot_product_cudnn_attention
    o, lse, *lengths, seed, offset, _ = forward(q, k, v, None, True, 0.0, causal)
    return grad, q, k, v, o, lse, seed, offset, None, *lengths, 0.0, causal


PEERS = {"cuDNN": (_after_cudnn, lambda data: torch.ops.aten._scaled_dot_product_cudnn_attention_backward(*data))}
