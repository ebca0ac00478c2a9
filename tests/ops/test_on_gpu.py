"""Every operator on the device: against its reference, from a graph, and against PyTorch's own.

The first test needs no GPU, and leaves the others' builds in the tests' cache:

    pytest tests/ops/test_on_gpu.py        # where the compiler is
    pytest tests/ops/test_on_gpu.py -m gpu -n 8
"""

from functools import partial

import pytest
import torch
from torch.nn.functional import SwizzleType

import tilewright as tw
from tests.ops import attending, casts, products, test_empty
from tests.ops.call import moved
from tests.ops.casts import BOTH, F32
from tests.ops.products import E4M3
from tilewright.ops import FP8_PER_ROW, FP8_PER_TENSOR
from tilewright.runtime.toolchains import compile_sources

ENDS = [0, 304, 304, 336, 608]
PLAIN, SWIZZLED = SwizzleType.NO_SWIZZLE, SwizzleType.SWIZZLE_32_4_4
# The forms that PyTorch takes on an H100.
SHARED = {
    "mm per tensor": partial(products.scaled_mm, 300, 528, 400, "tensor", bias=True),
    "mm per tensor, e5m2": partial(
        products.scaled_mm, 300, 528, 400, "tensor", elements=(torch.float8_e5m2, E4M3), out_dtype=F32
    ),
    "mm per row": partial(products.scaled_mm, 300, 528, 400, "row", bias=True),
    "mm 1x128": partial(products.scaled_mm, 512, 512, 1024, "1x128"),
    "mm 1x128 by 128x128": partial(products.scaled_mm, 512, 512, 1024, "1x128", "128x128"),
    "mm 128x128 by 1x128": partial(products.scaled_mm, 512, 512, 1024, "128x128", "1x128"),
    "named, per row": partial(products.scaled_mm, 300, 528, 400, "row", bias=True, swizzle=PLAIN),
    "named, 1x128 by 128x128": partial(products.scaled_mm, 512, 384, 768, "1x128", "128x128", swizzle=PLAIN),
    "named, 128x128 by 1x128": partial(products.scaled_mm, 512, 384, 768, "128x128", "1x128", swizzle=PLAIN),
    "named, grouped": partial(products.scaled_grouped_mm, "m", 608, 272, 400, ENDS, swizzle=PLAIN),
    "grouped by rows": partial(products.scaled_grouped_mm, "m", 608, 272, 400, ENDS),
    "grouped by columns": partial(products.scaled_grouped_mm, "n", 272, 608, 400, ENDS),
    "grouped by depth": partial(products.scaled_grouped_mm, "k", 272, 400, 608, ENDS[1:2] + ENDS[3:]),
    "batched": partial(products.scaled_grouped_mm, None, 208, 272, 400, ENDS),
}
ATTENTION = {
    "packed attention": partial(
        attending.attention, [300, 0, 1, 530], heads=(4, 2), depths=(128, 128), padding=5, causal=True, grads="o lse"
    ),
    "paged nvfp4": partial(attending.paged, [0, 1, 700, 333], heads=(8, 2), depths=(128, 128), cache=tw.NVFP4),
    "latent": partial(attending.paged, [0, 1, 700, 333], heads=(16, 1), depths=(192, 128), page=64, latent=3),
}
CASES = {
    **SHARED,
    **ATTENTION,
    "mm to fp8": partial(products.scaled_mm, 300, 528, 400, "tensor", out_dtype=E4M3),
    "mm mxfp8": partial(products.scaled_mm, 300, 528, 416, tw.MXFP8),
    "mm nvfp4": partial(products.scaled_mm, 300, 528, 416, tw.NVFP4),
    "mm nvfp4, two levels": partial(products.scaled_mm, 300, 528, 416, tw.NVFP4, swizzle=SWIZZLED, two=True),
    "grouped nvfp4, two levels": partial(
        products.scaled_grouped_mm, "m", 608, 272, 416, ENDS, tw.NVFP4, swizzle=SWIZZLED, two=True
    ),
    "grouped mxfp4 by rows": partial(products.scaled_grouped_mm, "m", 608, 272, 416, ENDS, tw.MXFP4),
    "grouped mxfp8 by depth": partial(products.scaled_grouped_mm, "k", 272, 400, 608, [160, 160, 192, 608], tw.MXFP8),
    "mxfp8 padded": partial(casts.cast, (65, 96), tw.MXFP8, special=True, axis=BOTH, padded=True),
    "mxfp4 128x4": partial(casts.cast, (2, 330, 528), tw.MXFP4.replace(rule="even"), axis=BOTH, layout="128x4"),
    "cast-transpose": partial(casts.cast, (333, 520), FP8_PER_TENSOR, axis=BOTH, transpose=True),
    "per row and column": partial(casts.cast, (333, 1032), FP8_PER_ROW, special=True, axis=BOTH),
    "clamped swiglu": partial(casts.fused, (300, 1024), tw.MXFP8, "qgelu", gated=True, limit=3.0, backward=True),
    "dequantize": partial(casts.dequantize, (300, 528), tw.NVFP4, layout="128x4", global_scale=0.3),
    "gemm fused": partial(products.gemm, (300, 528), 520, beta=0.5, route="fused"),
    "gemm workspace": partial(products.gemm, (300, 528), 520, route="workspace"),
    "embedding_bag": partial(products.embedding_bag, 500, 264, ENDS, weighted=True, mode="mean"),
    "moe": partial(products.moe, (300, 256), 5, 192, 3, tw.MXFP4),
    "moe nvfp4": partial(products.moe, (300, 256), 5, 192, 3, tw.NVFP4, 2**-10),
    "linear": partial(products.linear, (256, 256), 256),
}


def test_the_cases_build():
    sources = {source: name for name, make in CASES.items() for source in make().sources("sm_90a")}
    built = zip(sources.values(), compile_sources(list(sources), "sm_90a"))
    assert not [(name, x.name, x.spilled_bytes) for name, binary in built for x in binary.entries if x.spilled_bytes]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_call_is_right_and_never_waits_for_the_device(name):
    """A capture fails on any wait, and holds nothing that ran outside its stream."""
    call, graph = CASES[name](), torch.cuda.CUDAGraph()
    args, kwargs = moved((call.args, call.kwargs), "cuda")
    result = call.op(*args, **kwargs)
    call.check(moved(result, "cpu"), *moved(args, "cpu"), **moved(kwargs, "cpu"))

    args, kwargs = moved((call.args, call.kwargs), "cuda")
    with torch.cuda.graph(graph):
        result = call.op(*args, **kwargs)
    graph.replay()
    call.check(moved(result, "cpu"), *moved(args, "cpu"), **moved(kwargs, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_compiled_by_inductor(name):
    call, is_paged = ATTENTION[name](), name != "packed attention"
    fast = torch.compile(attending.decode if is_paged else attending.forward, fullgraph=True, dynamic=False)
    args, kwargs = moved((call.args, call.kwargs), "cuda")
    call.check(moved((fast if is_paged else attending.with_gradients(fast))(*args, **kwargs), "cpu"))


@pytest.mark.gpu
def test_a_graph_of_decoding_reads_the_lengths_anew():
    call, graph = ATTENTION["paged nvfp4"](), torch.cuda.CUDAGraph()
    *args, lens = moved(call.args, "cuda")
    call.op(*args, lens.zero_())
    with torch.cuda.graph(graph):
        result = call.op(*args, lens)
    lens.copy_(call.args[-1])
    graph.replay()
    call.check(moved(result, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARED)
def test_a_scaled_product_agrees_with_torchs(name):
    call = SHARED[name]()
    args, kwargs = moved((call.args, call.kwargs), "cuda")
    owner, prefix = (torch.nn.functional, "") if name.startswith("named") else (torch, "_")
    ours, theirs = call.op(*args, **kwargs), getattr(owner, prefix + call.op.__name__)(*args, **kwargs)
    assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
    # Either may round the other way, and both sum in the FP8 unit's few bits.
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=2**-8 * float(theirs.float().square().mean().sqrt()))


@pytest.mark.gpu
@pytest.mark.parametrize("check", test_empty.CHECKS.values(), ids=test_empty.CHECKS)
def test_empty_tensors(check):
    with torch.device("cuda"):
        check()
