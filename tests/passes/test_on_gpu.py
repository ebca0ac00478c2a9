"""Every path of the compiler, on the device, at sizes where blocks take several tiles each.

The first test needs no GPU, and leaves the others' builds in the tests' cache:

    pytest tests/passes/test_on_gpu.py        # where the compiler is
    pytest tests/passes/test_on_gpu.py -m gpu -n 8
"""

from functools import partial

import pytest
import torch

import tilewright as tw
from tests.passes import test_open_loops
from tests.support import byte_calls, calls, joint_calls, odd_calls
from tests.support.calls import BF16, F16, F32, SWIZZLED, TRANSPOSED
from tests.support.devices import bits, to_device
from tilewright.runtime.toolchains import compile_sources

ARCH = "sm_90a"  # the constraints are for it; on another chip the compiler chooses
NVFP4, E4M3 = tw.NVFP4, torch.float8_e4m3fn
ENDS = [0, 700, 700, 701, 1500, 3001]
REPEATS = 200


def case(make, *arguments, constraints=(), **options):
    return partial(make, *arguments, **options), dict(constraints)


def product(*arguments, a=(), b=(), c="contiguous", **constraints):
    return case(calls.matmul, *arguments, a=a, b=b, c=c, constraints=constraints)


CASES = {
    "bf16": product(2500, 2312, 584, BF16, BF16, BF16),
    "bf16 cluster": product(2400, 2312, 584, BF16, BF16, BF16, m=128, n=256, cluster=2),
    "bf16 cluster of 4": product(2100, 1416, 328, BF16, BF16, F32, m=128, n=128, cluster=4),
    "bf16 split": product(1100, 1160, 1096, BF16, BF16, BF16, m=128, n=128, split_k=2),
    "bf16 split in 8": product(16, 1032, 4104, split_k=8),
    "bf16 split of too few sums to deal": product(19, 1032, 4104, m=16, n=64, warps=4, swap=True, split_k=4),
    "bf16 split with idle blocks": product(130, 136, 72, m=64, n=64, k=64, split_k=4),
    "bf16 swap": product(1500, 2312, 328, BF16, BF16, BF16, m=112, n=192, swap=True),
    "bf16 one trip": product(2100, 2056, 64, m=128, n=128, k=64, stages=4),
    "bf16 one stage": product(1500, 1544, 200, m=64, n=48, k=32, stages=1),
    "bf16 no trip": product(300, 264, 0),
    "bf16 slow K": product(2104, 2312, 333, BF16, BF16, BF16, a=TRANSPOSED, b=TRANSPOSED, c="transposed", m=128, n=192),
    "fp16 slow K on the right": product(2100, 1096, 328, F16, F16, F16, b=TRANSPOSED, m=192, n=96),
    "fp16 odd strides": product(1001, 1003, 205, F16, F16, F16, prepass=("a", "b")),
    "fp16 with no engine": product(1001, 1003, 205, F16, a={"view": "misaligned"}, c="strided", prepass=()),
    "bf16 by fp16": product(1000, 1032, 264, BF16, F16),
    "fp32": product(600, 520, 264, F32),
    "nvfp4 few rows": product(128, 2056, 2048, NVFP4),
    "nvfp4 prepass and split": product(100, 2056, 2304, NVFP4, prepass=("a",), swap=True, m=128, n=128, split_k=2),
    "nvfp4 prepass and cluster": product(1000, 2600, 768, NVFP4, prepass=("a",), swap=True, m=128, n=128, cluster=2),
    "nvfp4 both prepared": product(2100, 2312, 528, NVFP4, NVFP4, BF16, prepass=("a", "b"), m=128, n=256),
    "nvfp4 no prepass": product(1100, 2312, 768, NVFP4, prepass=()),
    "nvfp4 128x4": product(200, 4104, 1024, NVFP4, a=SWIZZLED, b=SWIZZLED),
    "nvfp4 128x4 ragged": product(133, 2056, 1104, NVFP4, a=SWIZZLED, b=SWIZZLED),
    "nvfp4 128x4 padding": product(5, 24, 80, NVFP4, a=SWIZZLED, b=SWIZZLED),
    "nvfp4 slow K": product(512, 1056, 352, NVFP4, a={"axis": -2, **TRANSPOSED}, b=TRANSPOSED),
    "bf16 by nvfp4": product(16, 9000, 1024, BF16, NVFP4, BF16, b={"global_scale": 0.3}),
    "nvfp4 by fp16": product(9000, 40, 512, NVFP4, F16, a={"global_scale": torch.tensor([0.3])}, n=48, swap=False),
    "fp8": product(1000, 1032, 528, E4M3, torch.float8_e5m2fnuz),
    "fp8 in the matrix unit": product(2100, 1544, 656, E4M3, torch.float8_e5m2),
    "fp8, a long sum": case(calls.long_fp8_sum, 32768, constraints={"split_k": 1}),
    "mx": product(1000, 1032, 544, tw.MXFP8, tw.MXFP4),
    "fp8 block scales": product(
        500, 520, 640, tw.Format(E4M3, F32, block=(1, 128)), tw.Format(E4M3, F32, block=(128, 128))
    ),
    "every nvfp4 value, left, fp16": case(
        calls.every_nvfp4_value, F16, True, constraints={"prepass": (), "swap": False}
    ),
    "every nvfp4 value, right, bf16": case(
        calls.every_nvfp4_value, BF16, False, constraints={"prepass": (), "swap": True}
    ),
    "every nvfp4 value, prepared, fp16": case(calls.every_nvfp4_value, F16, False, constraints={"prepass": ("b",)}),
    "every nvfp4 value, prepared, bf16": case(calls.every_nvfp4_value, BF16, True, constraints={"prepass": ("a",)}),
    "extremes": case(calls.extremes, BF16, F16),
    "functions": case(calls.functions, 2**19),
    "largest bf16": case(calls.largest_magnitudes, BF16, 1001),
    "largest fp16": case(calls.largest_magnitudes, F16, 1001),
    "gated bf16": case(calls.gated_matmul, 3, 700, 1032, 328),
    "gated nvfp4": case(calls.gated_matmul, 2, 250, 3080, 1024, NVFP4),
    "gated, many batches": case(calls.gated_matmul, 70_000, 1, 16, 32),
    "gemm": case(calls.gemm, 2100, 2056, 264),
    "gemv": case(calls.gemv, 3, 1801, 1024),
    "grouped": case(calls.grouped_matmul, ENDS, 1032, 264),
    "grouped along K": case(calls.grouped_along_k, [0, 70, 70, 201, 456], 700, 776),
    "list": case(calls.matmul_each, (80, 4096, 512), (176, 2304, 768), (8, 3072, 256)),
    "rms_norm": case(calls.rms_norm, 301, 8192),
    "rms_norm, many rows": case(calls.rms_norm, 70_000, 64),
    "attention": case(calls.attention, 20, 900, 333, 128),
    "attention, causal": case(calls.attention, 8, 600, 600, 64, True),
    "embedding_bag": case(calls.embedding_bag, 500, 1000, ENDS),
    "cast_transpose": case(calls.cast_transpose, 1000, 2056),
    "gated_backward": case(calls.gated_backward, 1001, 1032),
    "hadamard_columns": case(calls.hadamard_columns, 1040, 520),
    "copy, misaligned": case(calls.copy, 800, 128, x={"view": "misaligned"}, y="transposed"),
    "copy nvfp4": case(calls.copy, 1001, 1040, NVFP4, BF16, x=SWIZZLED),
    "convolve": case(joint_calls.image, 6, 56, 56, 72, 256),
    "convolve, by rows": case(
        joint_calls.image, 5, 45, 61, 136, 200, constraints={"h": 8, "m": 16, "swap": False, "cluster": 2}
    ),
    "convolve, narrow": case(joint_calls.image, 70, 7, 5, 64, 136, constraints={"h": 4, "m": 2, "swap": True}),
    "convolve a volume": case(joint_calls.volume, (3, 13, 22, 30), 40, 72),
    "two axes on the right": case(joint_calls.right, 150, 40, 264, 200, constraints={"h": 8, "m": 16, "swap": False}),
    "two axes on both sides": case(joint_calls.both, 50, 12, 30, 40, 136),
    "two axes of fp8": case(joint_calls.left, 300, 12, 520, 272, E4M3),
    "two axes by nvfp4": case(
        joint_calls.left, 100, 12, 1032, 512, BF16, NVFP4, constraints={"prepass": ("x",), "swap": True}
    ),
    "a tile of a batch": case(joint_calls.batch, 40, 200, 264, 136),
    "attention, packed heads": case(joint_calls.attention, 4, 300, 333, 4, 6, 128),
    "odd offset": case(odd_calls.read, 1001, 1032, 1, is_fixed=True),
    "run-time offset": case(odd_calls.read, 1001, 1040, -7, E4M3),
    "stored at an odd offset": case(odd_calls.write, 1001, 1032, 3),
    "misaligned merge": case(odd_calls.merged, 1001, 1032),
    "bytes": case(byte_calls.conversions, 1001, 1040),
    "bytes, strided": case(byte_calls.conversions, 301, 333, "strided"),
    "bf16 by int8, masked": case(byte_calls.product, 1000, 1040, 528),
    "uint8 by int8, to int8": case(byte_calls.requantized, 1000, 1040, 400),
    "attention to loaded lengths": case(test_open_loops.attention, False, (900, 0, 1, 128, 333) * 8, 300),
    "attention, paged": case(test_open_loops.attention, True, (900, 0, 1, 128, 333) * 8, 300),
}
MERGES_FLOATS = {"cast_transpose"}


def test_the_cases_build():
    sources = [make().source(ARCH, **constraints) for make, constraints in CASES.values()]
    spilled = {name: [x.spilled_bytes for x in b.entries] for name, b in zip(CASES, compile_sources(sources, ARCH))}
    assert not {name: counts for name, counts in spilled.items() if any(counts)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_call_is_right_and_repeats_its_bits(name):
    make, constraints = CASES[name]
    call = make()
    kernel, arguments = call.scheduled(ARCH, **constraints), to_device(call.arguments, "cuda")
    items = [item for argument in arguments for item in (argument if isinstance(argument, list) else [argument])]
    tensors = [bits(item) for item in items if isinstance(item, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    kernel(*arguments, **call.constants)
    call.check(*to_device(arguments, "cpu"))
    if name in MERGES_FLOATS:
        return

    written = [(tensor, old, tensor.clone()) for tensor, old in zip(tensors, before) if not torch.equal(tensor, old)]
    assert written
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(REPEATS):
        for tensor, old, _ in written:
            tensor.copy_(old)
        kernel(*arguments, **call.constants)
        for tensor, _, first in written:
            differences += (tensor != first).sum()
    assert differences == 0
