"""The gradients of attention, by the operator that autograd calls for `tw.ops.attention`."""

import math
from typing import Any

from tilewright.ops.prefill import backward


def custom_kernel(data: Any) -> Any:
    q, k, v, causal, o, lse, grad = data
    return backward(grad, None, o, lse, q, k, v, None, None, 1 / math.sqrt(q.shape[3]), None, causal)
