"""Kernels that the compiler has never seen keep their pipeline, and what loses it is named."""

import re

import pytest
import torch

import tilewright as tw
from tests.support import calls
from tests.support.calls import BF16, F32, WAYS, Call, draw, expect
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.ir.thread import Assign, For, Instruction, statements
from tilewright.targets import TARGETS

TILES = {"m": 128, "n": 32, "k": 64, "stages": 3, "prepass": (), "split_k": 1}
COPIES = {"tma": "tma_load", "lds": "copy_to_lds", "tdm": "tdm_load", "plain": "load_buffer", "cp.async": "copy_async"}
WAITS = ("wgmma_wait", "copy_wait", "tdm_wait")


@tw.kernel
def fused_epilogue(a, b, bias, c):
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = tw.maximum(acc + bias[n][None, :], 0)


@tw.kernel
def sibling_loops(a, b, bias, c):
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


@tw.kernel
def scaled_terms(a, b, bias, c):
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n) + bias[n][None, :]
        for k in tw.loop(a.shape[1]):
            acc -= bias[0] * (a[m, k] @ b[n, k].T) * 3
        c[m, n] = acc


REFERENCES = {
    fused_epilogue: lambda product, bias: (product + bias).relu(),
    sibling_loops: lambda product, bias: 2 * product,
    scaled_terms: lambda product, bias: bias - 3 * bias[0] * product,
}


def has_little_memory(way):
    return TESTED[way.split()[0]].shared_bytes <= 64 * 1024


def novel(kernel):
    inputs, (a, b, bias) = draw(((70, 328), BF16), ((72, 328), BF16), ((72,), F32))
    expected, magnitude = REFERENCES[kernel](a @ b.T, bias), 4 * a.abs() @ b.abs().T
    return Call(
        kernel, [*inputs, poisoned((70, 72), BF16)], lambda *arguments: expect(arguments[-1], expected, magnitude)
    )


def names(body):
    return [step.name for step in statements(body) if isinstance(step, Instruction)]


def multiplying_loops(module):
    """The innermost run-time loops that hold a matrix instruction."""
    multiply = TARGETS[module.arch].instructions[0].unit.name

    def inside(body):
        return [x for x in statements(body) if isinstance(x, For) and not x.unrolled and multiply in names(x.body)]

    return [loop for loop in inside(module.functions[-1].body) if not inside(loop.body)]


def assert_pipelined(call, arch, constraints, loops=1, slow_paths=()):
    module = call.lower(arch, **constraints)
    assert [line.split(": ")[1] for line in call.slow_paths(arch, **constraints)] == list(slow_paths)
    assert COPIES[TARGETS[module.arch].engine.name] in names(module.functions[-1].body)
    assert len(multiplying_loops(module)) == loops
    for loop in multiplying_loops(module):
        used = set(names(loop.body))
        assert not {"load_global", "tmem_load"} & used and ("store_shared" in used) == ("load_buffer" in used)
        waits = [x for x in statements(loop.body) if isinstance(x, Instruction) and x.name in WAITS]
        assert waits or used & {"load_buffer", "tcgen05_commit"} or used >= {"mbarrier_wait", "mma_sync"}
        assert all(wait.attrs["pending"] for wait in waits), "each trip waits for all that it began"


@pytest.mark.parametrize("arch", TESTED)
@pytest.mark.parametrize("kernel", REFERENCES, ids=lambda kernel: kernel.__name__)
def test_a_novel_kernel_keeps_its_pipeline(kernel, arch):
    call = novel(kernel)
    assert_pipelined(call, arch, TILES, loops=1 + (kernel is sibling_loops))
    call.run(arch, **TILES)


@pytest.mark.parametrize("arch", TESTED)
def test_two_products_share_their_copies(arch):
    tiles = TILES | {"stages": 2 if has_little_memory(arch) else 3}
    gated, plain = (
        call.lower(arch, **tiles) for call in (calls.gated_matmul(1, 64, 64, 256), calls.matmul(64, 64, 256))
    )
    assert_pipelined(calls.gated_matmul(1, 64, 64, 256), arch, tiles)
    assert gated.functions[0].shared_bytes < 2 * plain.functions[0].shared_bytes


@pytest.mark.parametrize("arch", TESTED)
def test_factors_leave_the_loop(arch):
    scaled = calls.matmul(64, 64, 512, tw.NVFP4, a={"global_scale": 0.3}, b={"global_scale": torch.tensor([0.3])})
    for module in (
        novel(scaled_terms).lower(arch, **TILES),
        scaled.lower(arch, m=128, n=32, k=64, prepass=("a", "b"), split_k=1),
    ):
        (loop,) = multiplying_loops(module)
        assert not [x for x in statements(loop.body) if isinstance(x, Assign) and x.target.type.name == "f32"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("depth", [64, 128, 320])
def test_fewer_trips_than_stages_finish(depth, way):
    calls.matmul(190, 136, depth).run(way, **TILES | {"stages": 4, "k": 32 if has_little_memory(way) else 64})


@pytest.mark.parametrize(
    "constraints",
    [{"cluster": 2}, {"cluster": 4}, {"split_k": 2}, {"split_k": 8}, {"swap": True}, {"stages": 1}, {"n": 48}],
    ids=str,
)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_schedule_changes_no_result(arch, constraints):
    calls.gemm(130, 136, 200).run(arch, **TILES | {"n": 128} | constraints)


@pytest.mark.parametrize(("rows", "split", "depth"), [(16, 4, 200), (16, 4, 72), (16, 8, 1000)])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_cluster_adds_sums_that_are_too_few_to_deal(arch, rows, split, depth):
    schedule = {"m": rows, "n": 128, "k": 64, "warps": 8, "swap": True, "split_k": split}
    call = calls.gemm(rows + 3, 136, depth)
    assert "if rank == 0:" in call.source(arch, **schedule)
    call.run(arch, **schedule)


@pytest.mark.parametrize("arch", TESTED)
def test_a_load_that_no_engine_can_copy_is_named_and_a_prepass_mends_it(arch):
    call = calls.matmul(64, 64, 256, a={"view": "strided"})
    slow = call.slow_paths(arch, **TILES)[0]
    assert re.match(r"kernels.py:\d+: the threads load a themselves.*contiguous", slow)
    once = ["a is accessed in pieces of under 16 bytes"]  # by the pre-pass
    assert_pipelined(call, arch, TILES | {"prepass": ("a",)}, slow_paths=once)
    module = call.lower(arch, **TILES | {"prepass": ("a",)})
    assert len(module.functions) == 2 and len(module.workspaces) == 1


@pytest.mark.parametrize("arch", TESTED)
def test_an_operand_that_needs_several_terms_is_named(arch):
    assert any("a sum of 3 bf16" in line for line in calls.matmul(64, 64, 64, F32).slow_paths(arch))


def test_a_store_that_the_engine_would_overrun_is_named():
    slow_paths = calls.matmul(64, 61, 64, out=BF16, c="padded").slow_paths("sm_90a", **TILES)
    assert any(re.search("c is stored straight from registers.*16 bytes", line) for line in slow_paths)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1250"])
def test_one_products_sums_are_the_next_ones_operand_on_amd(arch):
    slow_paths = calls.attention(1, 128, 128, 64).slow_paths(arch, i=128, j=64)
    assert not [line for line in slow_paths if "changes layout" in line]


def test_attentions_probabilities_stay_in_registers():
    call = calls.attention(1, 128, 128, 64)
    module = call.lower("sm_90a", i=128, j=64)
    assert not call.slow_paths("sm_90a", i=128, j=64)
    loop, _ = multiplying_loops(module)
    assert not {"store_shared", "store_matrix"} & set(names(loop.body))
    assert any(isinstance(x, Instruction) and x.attrs.get("a_registers") for x in statements(loop.body))
