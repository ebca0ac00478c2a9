"""Softmax attention from e4m3 with a scale for each tensor, to bf16."""

from typing import Any

import torch

import tilewright as tw


def custom_kernel(data: tuple[torch.Tensor, ...]) -> Any:
    q, k, v, q_scale, k_scale, v_scale = data
    return tw.ops.attention(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
