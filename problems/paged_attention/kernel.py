"""One step of decoding, from pages of bf16, e4m3 or NVFP4."""

from typing import Any

import tilewright as tw


def custom_kernel(data: Any) -> Any:
    q, keys, values, table, lens = data
    if keys.block_scales is None:
        return tw.ops.paged_attention(q, keys.data, values.data, table, lens, k_scale=keys.scale, v_scale=values.scale)
    keys, values = (tw.Scaled(x.data, x.block_scales, tw.NVFP4, global_scale=x.scale) for x in (keys, values))
    return tw.ops.paged_attention(q, keys, values, table, lens)
