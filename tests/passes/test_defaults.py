"""What the compiler's own schedule avoids, and what `explain` says where an author's doesn't."""

import re
from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tests.idioms import variants
from tests.support import kernels
from tests.support.calls import BF16, Call
from tests.support.targets import TESTED
from tilewright.dispatch.compile_job import Lowered
from tilewright.ir.planned_ops import LocalStore
from tilewright.runtime.binary import Binary, EntryPoint


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def product(m, n, k, kind=None):
    b = tw.Scaled.empty((n, k), kind, layout="128x4", device="meta") if kind else meta(n, k)
    return meta(m, k), b, meta(m, n)


@pytest.fixture
def spilling(monkeypatch):
    """A stand-in for the vendor's compiler, whose builds spill under the schedules in this list."""
    schedules = []

    def build(lowered):
        spilled = 16 * (replace(lowered.schedule, stages=None) in schedules)
        return Binary(
            b"", "", tuple(EntryPoint(x.name, (), 1, spilled) for x in lowered.outline.functions), "a stand-in"
        )

    monkeypatch.setattr(Lowered, "compile", build)
    return schedules


def slow_paths(kernel, arguments):
    return kernel.explain("sm_90a", *arguments).partition("Slow paths\n")[2]


def test_a_default_that_spills_gives_way_to_one_that_needs_fewer_registers(spilling):
    kernel, arguments = tw.kernel(kernels.matmul.__wrapped__), product(4096, 4096, 4096)
    first = Call(kernel, arguments, None).plan("sm_90a")
    spilling.append(replace(first.schedule, stages=None))
    assert f"{first.schedule} spilled" in kernel.explain("sm_90a", *arguments)
    assert slow_paths(kernel, arguments).strip() == "none"
    assert str(first.schedule) not in kernel.source("sm_90a", *arguments)

    pinned = kernel._with_schedule("sm_90a", **first.schedule.choices)
    assert re.search(
        r"kernels.py:\d+: a thread of matmul_kernel keeps 16 bytes in memory", slow_paths(pinned, arguments)
    )


def test_a_schedule_that_spills_is_kept_if_the_constraints_leave_no_other(spilling):
    kernel = kernels.matmul._with_schedule("sm_89", m=16, n=48, k=128)
    arguments = product(4096, 4096, 4096)
    while (
        schedule := replace(kernel._plan("sm_89", arguments, {}, recalls=True)[1].schedule, stages=None)
    ) not in spilling:
        spilling.append(schedule)
    assert "keeps 16 bytes in memory" in kernel.explain("sm_89", *arguments)


def test_an_idle_chip_and_a_large_workspace_are_slow_paths(spilling):
    idle = kernels.matmul._with_schedule("sm_90a", m=128, n=128, split_k=1, cluster=1)
    assert "the grid over m, n has 4 blocks of work, which keep 3% of 132" in slow_paths(idle, product(256, 256, 2**16))
    assert slow_paths(kernels.matmul, product(256, 256, 2**16)).strip() == "none"
    decoding = kernels.matmul._with_schedule("sm_90a", prepass=("b",))
    text = slow_paths(decoding, product(16, 8192, 8192, tw.NVFP4))
    assert "every call writes b to a workspace of 134,217,728 bytes" in text


@tw.kernel
def decode_by_hand(x, codes, scales, y):
    for m, n in tw.grid(*y.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(codes.shape[1]):
            for half, code in enumerate([codes[n, k] & 15, codes[n, k] >> 4]):
                acc += x[m, half, k] @ ((code - 8) * scales[n][:, None]).to(x.dtype).T
        y[m, n] = acc


@pytest.mark.parametrize("arch", TESTED)
def test_weights_are_not_decoded_to_memory_for_a_few_rows(arch):
    arguments = [meta(16, 2, 4096), meta(8192, 4096, dtype=torch.uint8), meta(8192), meta(16, 8192)]
    assert "codes" not in Call(decode_by_hand, arguments, None).plan(arch).schedule.prepass


@pytest.mark.parametrize("form", ["positions", "ranges", "bounds"])
def test_blocks_as_long_as_the_depth_stay_in_their_registers(form):
    tensors = [meta(16, 8192, 128) for _ in range(4)] + [meta(64, 64, dtype=torch.int32), meta(64, dtype=torch.int32)]
    plan = Call(variants.sparse_attention, tensors, None, {"form": form, "size": 128}).plan("sm_90a")
    assert not plan.told(slow=True) and not plan.main.body.find(LocalStore)


@pytest.mark.parametrize("kind", [None, tw.NVFP4])
def test_blackwell_multiplies_in_pairs_and_ends_a_tile_under_the_next(kind):
    a, b, c = product(4096, 4096, 4096, kind)
    main = Call(kernels.matmul, [b if kind else a, b, c], None).plan("sm_100a").main
    assert main.pair and [ring.stages for ring in main.handoffs] == [2]


def test_a_cast_persists_only_for_a_sum_that_fits_its_table():
    def blocks(columns):
        x = meta(16384, columns)
        return add_columns.build("sm_90a", x, meta(*x.shape), meta(columns, dtype=torch.float32)).launches[0].grid[0]

    assert blocks(4096) <= 132 * 8 < blocks(8192)


@tw.kernel
def add_columns(x, y, sums):
    for m, n in tw.grid(*x.shape):
        y[m, n] = x[m, n]
        sums.at[n].add(x[m, n].sum(0))


@tw.kernel
def column_totals(x, totals):
    for m, n in tw.grid(*x.shape):
        totals.at[n].add(x[m, n].to(torch.float32).sum(0))


@pytest.mark.parametrize("columns", [1000, 8192, 100000])
def test_long_rows_that_are_merged_with_each_other_get_tiles_of_many(columns):
    call = Call(column_totals, [meta(8192, columns), meta(columns, dtype=torch.float32)], None)
    assert call.plan("sm_90a").schedule.tiles["m"] >= 64


@tw.kernel
def reuse(x, y, *, form):
    for m, n in tw.grid(*y.shape):
        if form == "a stencil":
            y[m, n] = x[m.offset(-1), n] + x[m, n] + x[m.offset(1), n]
        elif form == "an outer product":
            y[m, n] = x[m, 0][:, None] * x[n, 1][None, :]
        else:
            y[m, n] = 2 * x[m, n]


@pytest.mark.parametrize(("form", "has_rows"), [("a stencil", True), ("an outer product", True), ("none", False)])
def test_a_tile_has_several_rows_if_they_share_their_loads(form, has_rows):
    call = Call(reuse, [meta(8192, 8192), meta(8192, 8192)], None, {"form": form})
    assert (call.plan("sm_90a").schedule.tiles["m"] >= 4) == has_rows
