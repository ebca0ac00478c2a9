"""The idioms get the code that makes them fast, as the simulator counts it and `explain` tells it."""

import pytest
import torch

import tilewright as tw
from tests.idioms import calls, kernels
from tests.support.calls import BF16, Call
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.ir import thread
from tilewright.ir.ops import Grid, Load, Map, Store
from tilewright.ir.planned_ops import AsyncLoad
from tilewright.passes.memory import gather_merges

ARCHES = ["sm_90a", "gfx950"]


def counts(call, arch, **constraints):
    """Of the warps' instructions."""
    return call.scheduled(arch, **constraints).simulate(arch, *call.arguments, **call.constants).instructions


def instructions(call, arch, name):
    steps = thread.statements(call.lower(arch).functions[-1].body)
    return [step.attrs for step in steps if isinstance(step, thread.Instruction) and step.name == name]


def test_tiles_that_no_row_needs_are_skipped():
    narrow, causal = (counts(calls.windowed_attention(320, window), "sm_90a", i=64, j=64) for window in (2, 320))
    assert narrow["wgmma"] * (1 + 2 + 3 + 4 + 5) == causal["wgmma"] * (1 + 2 * 4)


@pytest.mark.parametrize("arch", TESTED)
@pytest.mark.parametrize(
    "make", [lambda: calls.windowed_attention(300, 170), lambda: calls.banded_product(150, 40, 400)]
)
def test_a_loop_with_bounds_loads_ahead(make, arch):
    body = make().plan(arch).main.body
    assert not [op for op in body.find(Load) if len(op.result.axes) == 2 and op.tensor.name != "q"]
    assert len({op.plane for op in body.find(AsyncLoad) if op.window}) == 1


@pytest.mark.parametrize("arch", ARCHES)
def test_a_rows_bits_depend_neither_on_its_neighbours_bounds_nor_on_its_tile(arch):
    a, b, starts, stops, _ = calls.banded_product(150, 40, 400).arguments
    results = []
    for rows, size in (slice(None), 64), (slice(None), 128), (slice(70, 90), 64):
        c = poisoned((150, 40))
        kernels.banded_product._with_schedule(arch, m=size, k=64, swap=False).simulate(
            arch, a[rows], b, starts[rows], stops[rows], c[rows]
        )
        results.append(c[70:90])
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("make", "size", "tile"), [(calls.histogram, 256, {"n": 256}), (calls.norm_backward, 64, {"m": 4})]
)
def test_a_small_target_is_merged_once_a_block_however_many_items_there_are(make, size, tile, arch):
    (items,) = tile.values()
    fewer, more = (counts(make(count * items, size), arch, warps=1, **tile) for count in (40, 80))
    assert 0 < fewer["merge_global"] + fewer["add_global"] == more["merge_global"] + more["add_global"]


@tw.kernel
def cluster_statistics(x, centers, total, *, kind):
    for m in tw.grid(x.shape[0]):
        rows = x[m, :]
        if kind == "squares":
            total.at[:, :].add(rows.T @ rows)
        elif kind == "by tiles":
            for n in tw.loop(centers.shape[0]):
                total.at[n].add((rows @ centers[n, :].T).sum(0))
        elif kind == "scores":
            total.at[:].add((rows @ centers[:, :].T).sum(0))
        elif kind == "counts":
            total.at[(rows @ centers[:, :].T).argmax(1)].add(1)
        else:
            total.at[(rows @ centers[:, :].T).argmax(1), :].add(rows)


def statistics(kind, rows):
    """Every sum is exact."""
    x, centers = calls.integers(-3, 4, rows, 64, dtype=BF16), calls.integers(-3, 4, 32, 64, dtype=BF16, seed=1)
    exact = x.float()
    scores = exact @ centers.float().T
    chosen = torch.eye(32)[scores.argmax(1)]
    wanted = {"squares": exact.T @ exact, "counts": chosen.sum(0).int(), "members": chosen.T @ exact}.get(
        kind, scores.sum(0)
    )
    return calls.expecting(cluster_statistics, [x, centers, torch.ones_like(wanted)], {2: wanted + 1}, kind=kind)


STATISTICS = ["squares", "by tiles", "scores", "counts", "members"]


@pytest.mark.parametrize("arch", TESTED)
@pytest.mark.parametrize("kind", STATISTICS)
def test_merges_beside_a_matmul_are_exact(kind, arch):
    statistics(kind, 150).run(arch)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("kind", STATISTICS)
def test_they_too_reach_global_memory_once_a_block(kind, arch):
    fewer, more = (counts(statistics(kind, 64 * count), arch, m=64, warps=4) for count in (16, 32))
    merges = "merge_global", "add_global", "tma_add"
    assert 0 < sum(fewer[name] for name in merges) == sum(more[name] for name in merges)


def test_a_tile_that_leaves_no_registers_for_a_tally_gets_a_table(monkeypatch):
    monkeypatch.setattr(gather_merges, "_MOST_REGISTERS", 0)
    call, constraints = statistics("squares", 150), {"m": 32, "warps": 4}
    assert all(op.table for op in call.plan("sm_90a", **constraints).main.body.find(Store))
    call.run("sm_90a", **constraints)


@tw.kernel
def merged_product(a, b, c, sums):
    for part, m, n in tw.grid(tw.each(a.shape[0]), *c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[2]):
            acc += a[part, m, k] @ b[part, n, k].T
        c.at[m, n].add(acc)
        if sums is not None:
            sums.at[n].add(acc.sum(0))


@pytest.mark.parametrize("arch", TESTED)
def test_a_large_merge_gets_no_table(arch):
    a, c = torch.empty(4, 4096, 4096, dtype=BF16, device="meta"), torch.empty(4096, 4096, device="meta")
    for call in Call(merged_product, [a, a, c, None], None), calls.causal_backward(200):
        assert not any(op.table for op in call.plan(arch).main.body.find(Store))


@tw.kernel
def three_histograms(x, low, middle, high):
    for n in tw.grid(x.shape[0]):
        for shift, total in (0, low), (8, middle), (16, high):
            total.at[x[n] >> shift & 255].add(1)


@pytest.mark.parametrize("arch", TESTED)
def test_a_third_tensor_gets_a_table_too(arch):
    x = calls.integers(0, 2**24, 999)
    wanted = {1 + i: (x >> 8 * i & 255).bincount(minlength=256) for i in range(3)}
    call = calls.expecting(three_histograms, [x, *(torch.zeros(256, dtype=torch.int32) for _ in wanted)], wanted)
    assert all(op.table for op in call.plan(arch).main.body.find(Store))
    call.run(arch)


@pytest.mark.parametrize("arch", ARCHES)
def test_neighbours_share_the_work_of_their_random_numbers(arch):
    body = calls.dropout(5, 520).plan(arch).main.body
    rounds = [op.result for op in body.find(Map) if op.function == "mulhi" and len(op.result.axes) == 2]
    assert rounds and all(max(x.constancy.values()) == 4 for x in rounds)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_nothing_divides_by_a_constant(dtype):
    body = calls.divisions(dtype).plan("sm_90a").main.body
    assert not {op.function for op in body.find(Map)} & {"floordiv", "mod"}


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("make", [lambda: calls.rotate_pairs(4999, 128), lambda: calls.normed_rotation(4999, 128)])
def test_pairs_and_halves_stay_in_registers_and_accesses_stay_wide(make, arch):
    call = make()
    assert not call.slow_paths(arch) and not instructions(call, arch, "store_shared")
    assert {attrs["nbytes"] for attrs in instructions(call, arch, "store_global")} == {16}


@pytest.mark.parametrize("arch", ARCHES)
def test_a_store_under_bounds_is_wide_where_all_of_it_is_kept(arch):
    assert {attrs["nbytes"] for attrs in instructions(calls.scale_lower(999, 1024), arch, "store_global")} == {
        BF16.itemsize,
        16,
    }


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_blocks_whose_bounds_differ_are_never_one_cluster(arch):
    a, b, c = (torch.empty(4096, 4096, dtype=BF16, device="meta") for _ in range(3))
    ends = torch.empty(4096, dtype=torch.int32, device="meta")
    call = Call(kernels.banded_product, [a, b, ends, ends, c], None)
    (grid,) = call.plan(arch, m=128, n=256, cluster=2).main.body.own(Grid)
    assert grid.items.clustered.name == "n"
