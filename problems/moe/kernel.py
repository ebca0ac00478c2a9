"""A SwiGLU mixture of experts, with bf16 tokens and MXFP4 weights that nothing has repacked."""

import torch

import tilewright as tw


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    x, weights, experts, up, up_scales, down, down_scales = data
    return tw.ops.moe(x, tw.Scaled(up, up_scales, tw.MXFP4), tw.Scaled(down, down_scales, tw.MXFP4), experts, weights)
