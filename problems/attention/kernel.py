"""o = softmax(q @ k.T / sqrt(depth)) @ v for each head, in one pass over the keys."""

from typing import Any

import tilewright as tw


def custom_kernel(data: Any) -> Any:
    q, k, v, causal, window, starts, lse = data
    return tw.ops.attention(q, k, v, causal=causal, window=window, starts=starts, return_lse=lse)
