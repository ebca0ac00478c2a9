"""Loops whose matmuls feed each other: what overlaps, what is copied ahead, and in which order items are dealt."""

import random
import re
from collections import Counter
from itertools import groupby

import pytest
import torch

import tilewright as tw
from tests.idioms import calls, variants
from tests.idioms.calls import I32, expecting, integers
from tests.support import kernels
from tests.support.calls import BF16, Call
from tests.support.ir import meta
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.core.index import evaluate
from tilewright.ir import thread
from tilewright.ir.ops import Grid, InRange, Load, Loop
from tilewright.ir.planned_ops import AsyncLoad, Await, Mma, Receive, TmemMma, Turn, View
from tilewright.runtime.toolchains import compile_sources

HOPPER, LARGE = "sm_90a", {"i": 128, "j": 128}


def main_launch(call, arch, **constraints):
    return call.plan(arch, **constraints).main


def steady_block(role):
    """Of its loop's blocks, the one with both matmuls and no mask."""
    (loop,) = role.body.find(Loop)
    (block,) = [x for x, piece in zip(loop.blocks, loop.pieces.ranges) if not (piece.only_if or x.own(InRange))]
    return block


def steps(block, *kinds):
    return [op.function if op.name == "intrinsic" else op.name for op in block.ops if op.name in kinds]


def test_on_hopper_a_softmax_runs_while_the_product_before_it_does():
    launch = main_launch(calls.windowed_attention(600, 400), HOPPER, **LARGE)
    block = steady_block(launch.roles[0])
    order = steps(block, "turn", "mma", "await", "intrinsic", "release")
    assert order == ["turn", "mma", "mma", "turn", "await", "release", "exp2", "await", "release"]
    assert [op.pending for op in block.own(Await)] == [1, 0]
    assert [op.passes for op in block.own(Turn)] == [False, True] and launch.turns == 2


def test_on_blackwell_the_next_scores_are_issued_before_the_last_probabilities_are_awaited():
    compute, *_, multiply = main_launch(calls.windowed_attention(600, 400), "sm_100a", **LARGE).roles
    assert steps(steady_block(multiply), "tmem_mma", "receive") == ["tmem_mma", "receive", "tmem_mma"]
    block = steady_block(compute)
    assert steps(block, "local_store", "receive", "intrinsic") == ["local_store", "receive", "exp2", "receive"]
    assert len({op.ring for op in block.own(Receive)}) == 2


@pytest.mark.parametrize(("overlap", "wanted"), [(True, ["mfma", "exp"]), (False, ["mfma", "exp", "mfma"])])
def test_on_amd_both_matmuls_are_issued_before_the_softmax(overlap, wanted):
    source = calls.windowed_attention(600, 400).source("gfx950", i=128, j=64, warps=8, swap=True, overlap=overlap)
    (binary,) = compile_sources([source], "gfx950")
    orders = [re.findall(r"v_(mfma|exp)_", piece) for piece in re.split(r"\.LBB\w+:", binary.assembly)]
    assert wanted in [[name for name, _ in groupby(order)] for order in orders if order.count("mfma") == 16]


@pytest.mark.parametrize("arch", TESTED)
def test_overlap_changes_no_bit(arch):
    results = []
    for overlap in True, False:
        call = calls.windowed_attention(200, 150)
        call.run(arch, i=128, j=64, overlap=overlap)
        assert any("an iteration late" in note for note in call.choices(arch, i=128, j=64, overlap=overlap)) == overlap
        results.append(call.arguments[3])
    assert torch.equal(*results)


def engines(call, arch, **constraints):
    body = main_launch(call, arch, **constraints).body
    assert not [op for op in body.find(Load) if len(op.result.axes) > 1 and op.tensor.name != "q"]
    return {op.plane.name: op.box.engine.name for op in body.find(AsyncLoad) if op.tensor.name != "q"}


@pytest.mark.parametrize(
    ("make", "engine"),
    [
        (lambda: variants.pages(16), "tma"),
        (lambda: variants.sparse("positions"), "tma"),
        (lambda: variants.adjusted("bias"), "tma"),
        (lambda: variants.pages(3), "cp.async"),
        (lambda: variants.pages(32, behind=75), "cp.async"),
    ],
)
@pytest.mark.parametrize("arch", [HOPPER, "sm_100a"])
def test_rows_go_by_boxes_where_they_are_adjacent_and_else_by_lanes(make, engine, arch):
    assert set(engines(make(), arch).values()) == {engine}


@pytest.mark.parametrize("arch", TESTED)
def test_scaled_pages_are_copied_ahead(arch):
    assert len(engines(calls.paged_decode([70, 5], tw.NVFP4), arch)) == 4


@pytest.mark.parametrize("arch", [HOPPER, "sm_100a"])
def test_a_tile_that_two_matmuls_use_is_fetched_once(arch):
    launch = main_launch(calls.latent_decode([40, 3]), arch)
    assert {len(ring.channels[0]) for ring in launch.rings} == {1} and launch.body.find(View)
    assert [ring.channels[0][0].plane.name for ring in launch.rings if ring.looped] == ["cache"]


@pytest.mark.parametrize(("depth", "blocks"), [(128, 2), (256, 1)])
def test_two_blocks_share_a_multiprocessor_only_if_each_can_issue_its_instructions(depth, blocks):
    call, schedule = calls.windowed_attention(70, 50, depth), {"i": 64, "j": 32, "warps": 4, "swap": False}
    assert main_launch(call, HOPPER, **schedule).neighbours == blocks
    compile_sources([call.source(HOPPER, **schedule)], HOPPER)


def test_sums_that_run_on_are_held_once():
    call = Call(kernels.matmul, [meta(4096, 4096) for _ in range(3)], None)
    assert 128 < main_launch(call, HOPPER, m=128, n=256, k=64, warps=8).registers < 232
    assert call.plan(HOPPER).schedule.tiles == {"m": 128, "n": 256, "k": 64}


def test_a_wide_accumulator_is_split_between_groups_of_warps():
    arguments = (
        meta(64, 128, 576),
        meta(4096, 64, 576),
        meta(64, 64, dtype=I32),
        meta(64, dtype=I32),
        meta(64, 128, 512),
    )
    launch = main_launch(Call(calls.kernels.latent_decode, [*arguments, 0.1], None), HOPPER)
    assert {op.result.register_layout.registers for op in launch.body.find(Mma)} == {16, 128}


@pytest.mark.parametrize("arch", [HOPPER, "sm_100a"])
def test_a_tile_is_added_in_bulk(arch):
    call = calls.causal_backward(256)
    counts = call.scheduled(arch).simulate(arch, *call.arguments).instructions
    assert counts["tma_add"] and not counts["add_global"] + counts["merge_global"]


def test_five_accumulators_fit_tensor_memory_at_a_depth_of_128():
    call = calls.causal_backward(200, 128)
    assert len(call.plan("sm_100a").main.body.find(TmemMma)) >= 5
    call.run("sm_100a")


def dealt(call, processors, **sizes):
    """The tiles of each block's items, in turn."""
    items = main_launch(call, HOPPER, **LARGE).body.find(Grid)[-1].items
    values = {var: sizes[var.name] for var, _ in items.sizes} | {thread.PROCESSORS: processors}
    blocks = [[] for _ in range(processors)]
    for item in range(evaluate(items.total, values)):
        values[items.item] = item
        for var, step in items.steps:
            values[var] = evaluate(step, values)
        blocks[item % processors].append({axis.name: evaluate(tile, values) for axis, tile in items.tiles.items()})
    return blocks


@pytest.mark.parametrize(("batches", "heads", "tiles"), [(4, 32, 32), (1, 16, 64), (3, 11, 33), (1, 5, 7)])
def test_causal_items_are_each_dealt_once_and_evenly(batches, heads, tiles):
    blocks = dealt(calls.windowed_attention(600, 400), 132, b_tiles=batches, h_tiles=heads, i_tiles=tiles)
    seen = Counter((x["b"], x["h"], x["i"]) for own in blocks for x in own)
    assert seen == Counter((b, h, i) for b in range(batches) for h in range(heads) for i in range(tiles))
    work = [sum(x["i"] + 1 for x in own) for own in blocks]
    assert max(work) <= max(tiles, 1.05 * sum(work) / len(work))


def test_the_heads_of_packed_sequences_are_dealt_with_their_tiles():
    def by_heads(q, k, ends, o):
        for h, (s, i) in tw.grid(tw.each(q.shape[0]), tw.ragged(q.shape[1], ends)):
            acc = tw.zeros(i)
            for j in tw.loop(tw.ragged(k.shape[1], ends)[s], stop=i.index + 1):
                acc += (q[h, i, :] @ k[h, j, :].T).sum(1)
            o[h, i] = acc

    (q, k), ends = (integers(-2, 3, 3, 200, 32, dtype=BF16, seed=i) for i in range(2)), torch.tensor([70, 70, 200])
    group = torch.bucketize(torch.arange(200), ends, right=True)
    wanted = (q.double() @ k.double().mT * (group[:, None] == group).tril()).sum(2)
    call = expecting(tw.kernel(by_heads), [q, k, ends, poisoned((3, 200))], {3: wanted})
    call.run(HOPPER)
    assert [axis.name for axis in main_launch(call, HOPPER).body.find(Grid)[1].axes] == ["h", "i"]


@pytest.mark.parametrize("power", ["exp", "exp2"])
@pytest.mark.parametrize("multiplies", [False, True])
def test_a_softmax_keeps_its_base(power, multiplies):
    @tw.kernel
    def weights(x, w, y):
        for m in tw.grid(x.shape[0]):
            score = x[m, :] @ w[:, :].T if multiplies else x[m, :].to(torch.float32)
            y[m, :] = getattr(tw, power)(score - score.max(1)[:, None])

    x, y = integers(-9, 9, 20, 32, dtype=BF16), poisoned((20, 32))
    weights.simulate(HOPPER, x, torch.eye(32, dtype=BF16), y)
    wanted = getattr(torch, power)(x.double() - x.double().amax(1, keepdim=True))
    torch.testing.assert_close(y.double(), wanted, rtol=2**-21, atol=0)


@tw.kernel
def softened(x, w, y, totals, temperature: float):
    for m in tw.grid(x.shape[0]):
        score = x[m, :] @ w[:, :].T / temperature
        weights = tw.exp(score - score.max(1)[:, None])
        y[m, :], totals[m] = weights, weights.sum(1)


@pytest.mark.parametrize(("dtype", "call"), [(BF16, "flushed_exp2"), (torch.float32, "falling_exp")])
@pytest.mark.parametrize("unit", [1.0, 2.0**-133, 2.0**120])
def test_the_shortest_exponential_is_used_only_where_nothing_can_tell(dtype, call, unit):
    """The scores and their divisor are subnormal, plain or huge."""
    x, y, totals = integers(-40, 40, 20, 32, dtype=BF16), poisoned((20, 32), dtype), poisoned((20,))
    arguments = x * unit, torch.eye(32, dtype=BF16), y, totals, unit
    assert f"def {call}(" in softened.source(HOPPER, *arguments)
    softened.simulate(HOPPER, *arguments)
    wanted = (x.double() - x.double().amax(1, keepdim=True)).exp()
    torch.testing.assert_close(y.double(), wanted, rtol=2**-8 if dtype == BF16 else 2**-21, atol=0)
    torch.testing.assert_close(totals.double(), wanted.sum(1), rtol=2**-21, atol=0)


def test_sequences_that_are_ranked_are_each_taken_once():
    @tw.kernel
    def lengths(x, lens, y):
        for b in tw.grid(tw.each(lens.shape[0])):
            acc = tw.zeros(16, 16)
            for j in tw.loop(lens[b]):
                acc += x[:, j] @ x[:, j].T
            y.at[b].add(acc.max())

    lens, x = integers(0, 40, 37), torch.ones(16, 40, dtype=BF16)
    call = expecting(lengths, [x, lens, torch.zeros(37)], {2: lens})
    call.run(HOPPER)
    assert main_launch(call, HOPPER).body.find(Grid)[0].items.ranking.axis.name == "b"


@tw.kernel
def chain(x, w, u, order, y, sums, *, bounds, gathers, decays, stores, thrice):
    """Its numbers stay small integers, so that every sum is exact."""
    for m in tw.grid(x.shape[0]):
        rows, acc, last = x[m, :], tw.zeros(m, y.shape[1]), tw.zeros(m)
        start, stop = (m.index + shift if shift is not None else None for shift in bounds)
        for n in tw.loop(w.shape[0], start=start, stop=stop):
            at = order[n] if gathers else n
            hidden = tw.minimum(tw.maximum(rows @ w[at, :].T, -2), 2)
            if thrice:
                hidden = hidden * (rows @ u[at, : x.shape[1]].T > 0)
            if stores:
                sums.at[n].add(hidden.sum(0))
            acc = (acc * (last * 0 + 1)[:, None] if decays else acc) + hidden.to(x.dtype) @ u[at, :]
            last = tw.maximum(last, hidden.max(1))
        y[m, :] = acc + last[:, None]


def drawn_chain(rng):
    m, n, depth = rng.choice([5, 64, 130]), rng.choice([1, 64, 100, 200, 257]), rng.choice([32, 64, 96])
    width = depth + rng.choice([0, 0, 2, 32])
    x, w, u = (
        integers(-1, 2, *shape, dtype=BF16, seed=i) for i, shape in enumerate([(m, depth), (n, depth), (n, width)])
    )
    flags = {name: rng.random() < 0.5 for name in ("gathers", "decays", "stores", "thrice")}
    bounds, order = (rng.choice([None, -70, -3]), rng.choice([None, 1, 90])), integers(0, n, n, seed=rng.randrange(9))
    own_w, own_u = (t.double()[order.long()] if flags["gathers"] else t.double() for t in (w, u))
    gap = torch.arange(n) - torch.arange(m)[:, None]
    hidden = (x.double() @ own_w.T).clamp(-2, 2) * (gap >= (bounds[0] or -m)) * (gap < (bounds[1] or n))
    hidden = hidden * (x.double() @ own_u[:, :depth].T > 0) if flags["thrice"] else hidden
    wanted = {4: hidden @ own_u + hidden.amax(1, keepdim=True).relu(), 5: hidden.sum(0) * flags["stores"]}
    return expecting(chain, [x, w, u, order, poisoned((m, width)), torch.zeros(n)], wanted, bounds=bounds, **flags)


def run_drawn(seed):
    rng = random.Random(seed)
    call, arch = drawn_chain(rng), [HOPPER, *TESTED][seed % 6]
    choices = {
        "m": [64, 128],
        "n": [32, 64, 128],
        "stages": [1, 2, 3],
        "overlap": [True, True, False],
        "swap": [False, True],
    }
    constraints = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.6}
    while constraints:
        try:
            call.plan(arch, **constraints)
            break
        except tw.Error:
            constraints.popitem()
    call.run(arch, **constraints)


@pytest.mark.parametrize("seed", range(18))
def test_a_drawn_chain_is_exact_under_a_drawn_schedule(seed):
    run_drawn(seed)
