"""Loops that blocks share by way of a workspace: which can be, that they are right, and when that is the default."""

import math

import pytest
import torch

import tilewright as tw
from tests.idioms import kernels
from tests.idioms.calls import expecting, integers, normal
from tests.support import calls, folding
from tests.support.calls import BF16, WAYS, Call
from tests.support.devices import to_device
from tests.support.folding import CALLS
from tests.support.kernels import grouped_matmul, matmul
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.ir.ops import Loop
from tilewright.ir.planned_ops import CrossThreadReduce
from tilewright.targets import TARGETS

# Short tiles, so that most parts have some, and with seven parts some have none.
TILES = {"column statistics": {"m": 32}, "positions of extremes": {"n": 128}, "three loops": {"m": 16}}
TILES |= {name: {"n": 256} for name in CALLS if "softmax" in name}
RUNS = [(name, way, (3, 7)[i % 2]) for n, name in enumerate(CALLS) for i, way in enumerate(WAYS, n) if i % 3 == 0]


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("name", CALLS)
def test_the_interpreter_is_right(name):
    CALLS[name]().run("interpreter")


@pytest.mark.parametrize(("name", "way", "parts"), RUNS)
def test_the_joined_parts_are_right(name, way, parts):
    call, constraints = CALLS[name](), TILES.get(name, {}) | {"split_k": parts}
    assert call.plan(way.split()[0], **constraints).workspaces
    call.run(way, **constraints)


@pytest.mark.parametrize("way", WAYS)
def test_a_ragged_grid_is_split(way):
    call = calls.grouped_matmul([0, 3, 3, 90, 95], 72, 328)
    assert call.plan(way.split()[0], split_k=3).workspaces
    call.run(way, split_k=3)


@tw.kernel
def group_statistics(x, ends, sums, tops):
    for (g, m), n in tw.grid(tw.ragged(x.shape[0], ends), x.shape[1]):
        total, top = tw.zeros(m, n), tw.full(n, value=-math.inf)
        for k in tw.loop(x.shape[2]):
            total, top = total + x[m, n, k].sum(2), tw.maximum(top, x[0, n, k].max(1) + g.index)
        sums[m, n] = total
        tops.at[g, n].max(top)


def test_what_a_group_carries_without_its_rows_is_kept_for_each_group():
    x, ends = torch.randint(-9, 9, (40, 5, 100)).float(), torch.tensor([7, 30, 40], dtype=torch.int32)
    sums, tops = poisoned((40, 5)), torch.full((3, 5), -99.0)
    group_statistics._with_schedule("sm_90a", m=8, k=16, split_k=3).simulate("sm_90a", x, ends, sums, tops)
    assert torch.equal(sums, x.sum(2)) and torch.equal(tops, x[0].amax(1) + torch.arange(3)[:, None])


@tw.kernel
def weighted_sums(x, ends, y):
    for g, m in tw.grid(tw.ragged(x.shape[0], ends)):
        total = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            total += x[m, k].sum(1) * (g.index + 1)
        y.at[m].add(total)


def test_groups_that_overlap_keep_their_parts_apart():
    x, ends, y = torch.randint(-9, 9, (6, 16384)).float(), torch.tensor([4, 2, 6], dtype=torch.int32), torch.zeros(6)
    assert weighted_sums._plan("sm_90a", (x, ends, y), {})[1].plan.workspaces
    weighted_sums.simulate("sm_90a", x, ends, y)
    assert torch.equal(y, x.sum(1) * torch.tensor([1, 1, 4, 4, 3, 3]))


def test_many_groups_get_no_workspace_by_default():
    weights, scales = meta(256, 512, 7168), meta(256, 512, dtype=torch.float32)
    arguments = meta(4, 7168), meta(4, dtype=torch.float32), weights, scales, meta(256, dtype=torch.int32), meta(4, 512)
    assert not grouped_matmul._plan("sm_90a", arguments, {})[1].plan.workspaces


@tw.kernel
def column_range(x, floor, y):
    for n in tw.grid(x.shape[1]):
        low, top = tw.full(n, value=math.inf), floor[n]
        for m in tw.loop(x.shape[0]):
            low, top = tw.minimum(x[m, n].min(0), low), tw.maximum(top, x[m, n].max(0))
        y[n] = top - low


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_threads_keep_their_own_extremes_until_the_loop_ends(arch):
    x, floor, y = normal(301, 40), normal(40, seed=1) + 2, poisoned((40,))
    x[7:200, 3] = math.nan
    kernel = column_range._with_schedule(arch, m=32, n=32, warps=4, split_k=1)
    (loop,) = kernel._plan(arch, (x, floor, y), {})[1].plan.main.body.find(Loop)
    assert not loop.blocks[0].find(CrossThreadReduce)
    kernel.simulate(arch, x, floor, y)
    assert torch.equal(y, x.nan_to_num(-9).amax(0).maximum(floor) - x.nan_to_num(9).amin(0))


def test_blocks_that_share_a_loop_may_share_an_operand_too():
    CALLS["cross-entropy"]().run("sm_90a", m=64, n=128, cluster=2, split_k=2, swap=False)


@pytest.mark.parametrize("way", ["sm_90a", "gfx950"])
def test_a_whole_axis_that_no_block_can_hold_is_looped_over(way):
    folding.long_rows().run(way)


@tw.kernel
def unjoinable(x, y, z, *, form):
    for m in tw.grid(x.shape[0]):
        top, total = tw.full(m, value=-math.inf), tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            v = x[m, n]
            new = tw.maximum(top, v.max(1))
            decay, weights = tw.exp(top - new), tw.exp(v - new[:, None])
            if form == "another power":
                total = total * decay + tw.exp2(v - new[:, None]).sum(1)
            elif form == "squared weights":
                total = total * decay + (weights * weights).sum(1)
            elif form == "a term that is no weight":
                total = total * decay + weights.sum(1) + v.sum(1)
            elif form == "a scaled decay":
                total = total * tw.exp(top * 2 - new) + weights.sum(1)
            elif form == "the last of equals":
                total = tw.where(v.max(1) >= top, v.argmax(1), total)
            elif form == "one place for every iteration":
                z[m] = v.max(1)
            top = new
        y[m] = total + top


@pytest.mark.parametrize(
    "form",
    [
        "another power",
        "squared weights",
        "a term that is no weight",
        "a scaled decay",
        "the last of equals",
        "one place for every iteration",
    ],
)
def test_a_loop_that_only_looks_like_a_fold_is_not_split(form, monkeypatch):
    monkeypatch.setattr("tilewright.dispatch.kernel.check_trace", lambda *_: None)  # most depend on their tiles
    monkeypatch.setattr("tilewright.dispatch.kernel.check_call", lambda *_: {})
    call = Call(unjoinable, [meta(4, 2**20), meta(4), meta(4)], None, {"form": form})
    with pytest.raises(tw.Error, match="split_k=3 needs a loop"):
        call.plan("sm_90a", split_k=3)
    assert not call.plan("sm_90a").workspaces


def test_a_loop_that_cant_be_split_gets_the_largest_block():
    assert Call(kernels.running_sums, [meta(8, 2**20), meta(8, 2**20)], None).plan("sm_90a").main.warps >= 16


@pytest.mark.parametrize("arch", TESTED)
def test_few_long_rows_fill_the_chip_and_many_are_left_whole(arch):
    def blocks(rows):
        x = meta(rows, 2**18)
        plan = Call(folding.online_softmax, [x, meta(*x.shape), meta(rows), 1.0], None, {"form": "before"}).plan(arch)
        return rows * (plan.schedule.split_k or 1) / TARGETS[arch].processors, len(plan.launches)

    assert blocks(32)[0] >= 1 and blocks(32)[1] == 2
    assert blocks(8192)[1] == 1


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1250"])
def test_a_deep_matmul_is_split_where_there_are_no_clusters(arch):
    plan = Call(matmul, [meta(128, 65536), meta(256, 65536), meta(128, 256)], None).plan(arch)
    assert plan.schedule.split_k > 2


def test_batch_invariance_splits_no_loop():
    x = normal(1, 4000, 8)
    call = Call(folding.standardize, [x, poisoned(x.shape), poisoned((1, 8))], None)
    assert call.plan("sm_90a").workspaces
    with tw.set_batch_invariant(True):
        assert not call.plan("sm_90a").workspaces


def test_the_cases_build():
    for name in "positions of extremes", "cross-entropy":
        call = CALLS[name]()
        for arch in "sm_90a", "gfx950":
            assert len(call.scheduled(arch, split_k=3).build(arch, *call.arguments).launches) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_on_the_device(name):
    call = CALLS[name]()
    moved = {id(argument): to_device(argument, "cuda") for argument in call.arguments}
    kernel = call.scheduled("sm_90a", **TILES.get(name, {}), split_k=3)
    kernel(*(arguments := [moved[id(argument)] for argument in call.arguments]), **call.constants)
    call.check(*to_device(arguments, "cpu"))


@tw.kernel
def two_products(a, b, ends, c):
    """A tile of the second loop may start before its range does, and must then be cleared."""
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        for j in tw.loop(a.shape[1], start=ends[0], stop=ends[1]):
            acc += a[m, j] @ b[n, j].T
        c[m, n] = acc


@pytest.mark.parametrize("way", WAYS)
def test_a_later_loop_keeps_its_own_range(way):
    a, b = (integers(-9, 10, rows, 400, dtype=BF16, seed=rows) for rows in (70, 40))
    wanted = a.double() @ b.double().T + a[:, 37:301].double() @ b[:, 37:301].double().T
    ends = torch.tensor([37, 301], dtype=torch.int32)
    expecting(two_products, [a, b, ends, poisoned((70, 40))], {3: wanted}).run(way, split_k=3)


@tw.kernel
def relu_attention(q, k, v, o):
    """It carries only a matmul's sums, so a cluster can add its parts."""
    for i in tw.grid(q.shape[0]):
        query, acc = q[i, :], tw.zeros(i, v.shape[1])
        for j in tw.loop(k.shape[0]):
            acc += tw.maximum(query @ k[j, :].T, 0).to(v.dtype) @ v[j, :]
        o[i, :] = acc


def relu_attended():
    q, k, v = (integers(-1, 2, rows, 64, dtype=BF16, seed=i) for i, rows in enumerate((70, 600, 600)))
    wanted = (q.double() @ k.double().T).relu() @ v.double()
    return expecting(relu_attention, [q, k, v, poisoned((70, 64))], {3: wanted})


@pytest.mark.parametrize("arch", TESTED)
@pytest.mark.parametrize("parts", [None, 2, 4])
def test_each_block_takes_only_its_part_of_a_chain_of_matmuls(arch, parts):
    relu_attended().run(arch, **{"j": 64, "split_k": parts} if parts else {})
