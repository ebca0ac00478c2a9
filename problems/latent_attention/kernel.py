"""One step of decoding from a latent cache, whose rows are the keys, and in their first 512 columns the values."""

from typing import Any

import torch

import tilewright as tw


def custom_kernel(data: tuple[torch.Tensor, ...]) -> Any:
    q, cache, table, lens = data
    return tw.ops.paged_attention(q, cache, None, table, lens, value_depth=512)
