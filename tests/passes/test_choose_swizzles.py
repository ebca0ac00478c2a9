"""The simulator, whose model of the banks is its own, finds no conflict in the main loops of AMD's products."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.passes.test_engines import AMD
from tests.support import calls
from tests.support.calls import BF16, F32, SWIZZLED, TRANSPOSED
from tests.support.operands import assert_close, operand, poisoned
from tilewright.cli.calls import diverted, record
from tilewright.cli.compare import check
from tilewright.cli.problem import find_problems
from tilewright.core.layouts import Layout, SharedLayout

PRODUCTS = {
    "bf16": (BF16, BF16, {}, {}),
    "bf16 turned": (BF16, BF16, TRANSPOSED, TRANSPOSED),
    "fp8": ("fp8", "fp8", {}, {}),
    "fp8 turned": ("fp8", "fp8", TRANSPOSED, TRANSPOSED),
    "fp8, one turned": ("fp8", "fp8", {}, TRANSPOSED),
    "fp32, one turned": (F32, F32, {}, TRANSPOSED),
    "mxfp8": (tw.MXFP8, tw.MXFP8, {}, {}),
    "mxfp8 turned": (tw.MXFP8, tw.MXFP8, TRANSPOSED, TRANSPOSED),
    "mxfp4": (tw.MXFP4, tw.MXFP4, {}, {}),
    "nvfp4": (tw.NVFP4, tw.NVFP4, {}, {}),
    "nvfp4 128x4": (tw.NVFP4, tw.NVFP4, SWIZZLED, SWIZZLED),
    "bf16 by mxfp8": (BF16, tw.MXFP8, {}, {}),
    "bf16 by nvfp4": (BF16, tw.NVFP4, {}, {}),
}
SMALL = {"m": 64, "n": 128, "k": 256}


@pytest.mark.parametrize("arch", AMD)
@pytest.mark.parametrize(
    ("name", "tiles"),
    [*((name, {"m": 128, "n": 64}) for name in PRODUCTS), *((name, {"k": 64}) for name in ("nvfp4", "fp8 turned"))],
    ids=str,
)
def test_a_main_loop_has_no_bank_conflicts(arch, name, tiles):
    *kinds, a, b = (tw.fp8_dtype(arch) if x == "fp8" else x for x in PRODUCTS[name])
    call = calls.matmul(128, 64, 256, *kinds, a=a, b=b)
    report = call.scheduled(arch, **tiles, prepass=()).simulate(arch, *call.arguments)
    call.check(*call.arguments)
    assert report.instructions["load_shared"] + report.instructions["load_transposed"]
    assert not +report.instruction_conflicts


@pytest.mark.parametrize("arch", AMD)
@pytest.mark.parametrize("name", ["fp8_mm", "mxfp4_mm", "nvfp4_gemm", "nvfp4_linear"])
def test_the_leaderboards_products_read_their_operands_without_conflicts(arch, name):
    """Under the first benchmark's schedule. A pre-pass or a staged result may have conflicts when it is stored."""
    (problem,) = find_problems([name])
    large = record(problem, problem.first_case)[-1]
    kernel = large.kernel._with_schedule(arch, **large.kernel._lower(arch, large.args, {})[0].schedule.choices)
    reports, small = [], replace(problem.first_case, arguments={**problem.first_case.arguments, **SMALL})

    def run(call):
        reports.append(
            (kernel if call.kernel is large.kernel else call.kernel).simulate(arch, *call.args, **call.kwargs)
        )

    with diverted(run):
        check(problem, small, torch.device("cpu"))
    conflicts = {key[1] for key, count in reports[-1].instruction_conflicts.items() if count}
    assert reports[-1].instructions["load_shared"] and conflicts <= {"store_shared"}


@tw.kernel
def batched(a, b, c):
    for *batch, m, n in tw.grid(*map(tw.each, b.shape[:-2]), *c.shape[-2:]):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[*batch, n, k].T
        c[*batch, m, n] = acc


@pytest.mark.parametrize(
    ("arch", "form", "batch", "choices"),
    [
        ("sm_90a", tw.MXFP4, (), {"k": 128, "swap": True}),
        ("sm_90a", tw.MXFP4, (2,), {"k": 256, "swap": True}),
        ("sm_90a", tw.MXFP4, (), {"k": 128, "swap": True, "n": 128, "m": 8, "cluster": 2}),
        ("sm_90a", tw.NVFP4, (2, 1), {"k": 128}),
        ("sm_90a", tw.MXFP8, (), {"k": 128}),
        ("sm_90a", tw.MXFP4, (1, 2, 1), {"k": 128}),
        ("sm_100a", tw.MXFP4, (), {"k": 128}),
        ("sm_120a", tw.MXFP4, (), {"k": 256}),
    ],
    ids=str,
)
def test_tma_swizzles_shuffled_codes_where_it_has_a_dimension_to_spare(arch, form, batch, choices):
    (a, x), (b, y) = operand((20, 352), BF16), operand((*batch, 176, 352), form)
    codes = b.data.view(torch.uint8).unflatten(-1, (-1, 16)).unflatten(-3, (-1, 16)).transpose(-2, -3)
    b = tw.Scaled(codes.reshape(b.data.shape), b.scales, form, data_layout="16x16")
    kernel, c = batched._with_schedule(arch, **choices, prepass=(), split_k=1), poisoned((*batch, 20, 176))
    report = kernel.simulate(arch, a, b, c)
    assert_close(c, x @ y.mT, x.abs() @ y.abs().mT)
    (tensor_map,) = (x for x in kernel._lower(arch, (a, b, c), {})[0].functions[0].parameters if x.name == "b_map")
    assert tensor_map.swizzle == (128 if len(batch) < 3 else 16)
    conflicts = {instruction for _, instruction in +report.instruction_conflicts}
    assert "load_shared" not in conflicts or choices["k"] > 128  # lanes are then further apart than its period


@settings(derandomize=True, max_examples=20)
@given(st.lists(st.tuples(st.sampled_from([256, 512, 1024]), st.sampled_from([8, 16, 32, 64, 128])), unique=True))
def test_xors_are_their_own_inverse_and_keep_runs_together(xors):
    layout = SharedLayout(Layout(), 2048, xors=tuple(xors))
    for offset in range(0, 2048, 4):
        assert layout.placed(layout.placed(offset)) == offset
        assert layout.placed(offset) % layout.unbroken_bytes == offset % layout.unbroken_bytes
