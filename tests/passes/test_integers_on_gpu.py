"""Integer matmuls and integer formats on the device. The first test needs no GPU, and builds for the other."""

import pytest
import torch

import tilewright as tw
from tests.passes.test_on_gpu import ARCH, case, product
from tests.support import integer_calls
from tests.support.calls import BF16, F16, TRANSPOSED
from tests.support.devices import to_device
from tests.support.integer_calls import EACH, I8, INT4, INT8, U8, UINT4, UINT8
from tilewright.runtime.toolchains import compile_sources

ENDS, REPEATS = [40, 40, 41, 300], 20
GPTQ = {"words": True, **TRANSPOSED, **EACH}


def bytes_by(*arguments, constraints=(), **options):
    return case(integer_calls.product, *arguments, constraints=constraints, **options)


CASES = {
    "int8": bytes_by(2100, 2312, 656),
    "uint8 by int8, split, wrapping": bytes_by(100, 520, 4112, U8, I8, start=2**31 - 5, constraints={"split_k": 4}),
    "int8 by uint8, slow K": bytes_by(
        528, 1040, 333, I8, U8, a="transposed", b="transposed", constraints={"prepass": ()}
    ),
    "uint8, computed": bytes_by(300, 520, 400, U8, U8, kernel=integer_calls.shifted_matmul),
    "uint8, short K": bytes_by(300, 520, 16, U8, U8, kernel=integer_calls.whole_matmul),
    "bf16 by uint4": product(16, 4104, 2048, BF16, UINT4, b=EACH),
    "fp16 by uint4, ragged": product(200, 1032, 1184, F16, UINT4, b={"zeros": 8}),
    "bf16 by uint4 in GPTQ's layout": product(24, 1032, 1024, BF16, UINT4, b=GPTQ),
    "bf16 by int4": product(40, 1032, 1024, BF16, INT4, b=EACH),
    "fp16 by int4, one row": product(1, 1032, 1024, F16, INT4, b={"zeros": -8}),
    "bf16 by int8": product(16, 1032, 1024, BF16, INT8),
    "bf16 by uint8": product(16, 1032, 1024, BF16, UINT8, b=EACH),
    "int8 by uint8, with zeros": product(70, 520, 512, INT8, UINT8, a=EACH, b=EACH),
    "int8 by int8, scaled": product(1000, 1032, 1280, INT8, INT8, BF16),
    "experts' global scales": case(integer_calls.experts, ENDS, 520, 512, tw.NVFP4, (4, 520, 1)),
    "gather": case(integer_calls.gather, 300, 1000, UINT4, zeros="each"),
    "store uint4": case(integer_calls.store, 301, 1000, UINT4, "each", words=True),
    "store int8 down columns": case(integer_calls.store, 304, 520, INT8.replace(block=(1, 32)), axis=-2),
}


def test_the_cases_build():
    sources = [make().source(ARCH, **constraints) for make, constraints in CASES.values()]
    spilled = {name: [x.spilled_bytes for x in b.entries] for name, b in zip(CASES, compile_sources(sources, ARCH))}
    assert not {name: counts for name, counts in spilled.items() if any(counts)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_call_is_right_each_time(name):
    make, constraints = CASES[name]
    call = make()
    kernel, results = call.scheduled(ARCH, **constraints), []
    for _ in range(REPEATS):
        arguments = to_device(call.arguments, "cuda")
        kernel(*arguments, **call.constants)
        results.append(torch.utils._pytree.tree_leaves(arguments[-1]))
    call.check(*to_device(arguments, "cpu"))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
