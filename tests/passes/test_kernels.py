"""The example kernels, lowered and run on the CPU, against fp64."""

from functools import partial

import pytest
import torch

import tilewright as tw
from tests.support import calls
from tests.support.calls import BF16, F16, F32, SWIZZLED, TRANSPOSED, WAYS

NVFP4, E4M3, ENDS = tw.NVFP4, torch.float8_e4m3fn, [10, 10, 150, 170]
CALLS = {
    "bf16": partial(calls.matmul, 70, 136, 200, BF16, BF16, BF16),
    "slow K": partial(calls.matmul, 72, 40, 101, F16, F16, F16, a=TRANSPOSED, b=TRANSPOSED, c="transposed"),
    "odd strides": partial(calls.matmul, 67, 33, 77, a={"view": "strided"}, b={"view": "misaligned"}, c="strided"),
    "no depth": partial(calls.matmul, 70, 40, 0),
    "fp32": partial(calls.matmul, 33, 24, 72, F32),
    "nvfp4": partial(calls.matmul, 37, 72, 512, NVFP4),
    "nvfp4 with NaN in its padding": partial(calls.matmul, 5, 24, 80, NVFP4, a=SWIZZLED, b=SWIZZLED),
    "fp8": partial(calls.matmul, 33, 24, 144, E4M3, torch.float8_e5m2fnuz),
    "mx": partial(calls.matmul, 33, 24, 160, tw.MXFP8, tw.MXFP4),
    "gated_matmul": partial(calls.gated_matmul, 2, 33, 40, 256, NVFP4),
    "gemm": partial(calls.gemm, 70, 40, 136),
    "gemv": partial(calls.gemv, 2, 70, 288),
    "grouped_matmul": partial(calls.grouped_matmul, ENDS, 24, 72),
    "grouped_along_k": partial(calls.grouped_along_k, [*ENDS, 176], 20, 24),
    "matmul_each": partial(calls.matmul_each, (40, 24, 256), (8, 72, 512)),
    "rms_norm": partial(calls.rms_norm, 7, 1000),
    "attention": partial(calls.attention, 2, 70, 100, 64, True),
    "embedding_bag": partial(calls.embedding_bag, 50, 72, ENDS),
    "cast_transpose": partial(calls.cast_transpose, 70, 96),
    "gated_backward": partial(calls.gated_backward, 35, 72),
    "hadamard_columns": partial(calls.hadamard_columns, 48, 40),
    "misaligned copy": partial(calls.copy, 8, 128, x={"view": "misaligned"}),
    "copy of nvfp4": partial(calls.copy, 35, 80, NVFP4, BF16, x=SWIZZLED, y="transposed"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CALLS)
def test_an_example_is_right_on_ragged_shapes(name, way):
    CALLS[name]().run(way)
