"""A matmul multiplies little padding along a whole axis, and no kernel fails for want of it."""

import random

import pytest
import torch

import tilewright as tw
from tests.idioms import calls
from tests.support.calls import BF16, F32, FP8_SUM_ERROR, SUM_ERROR, Call, draw, expect, is_fp8
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.core.errors import ScheduleError
from tilewright.ir.planned_ops import Mma
from tilewright.passes.tile import size_axes
from tilewright.targets import TARGETS


@tw.kernel
def product(a, b, c, sums, *, whole):
    """`whole` names the axes that one tile covers."""
    for m in tw.grid(a.shape[0]):
        if whole == "k":
            for n in tw.loop(b.shape[0]):
                c[m, n] = a[m, :] @ b[n, :].T
        elif whole == "nk":
            c[m, :] = a[m, :] @ b[:, :].T
        else:
            acc = tw.zeros(m, b.shape[0])
            for k in tw.loop(a.shape[1]):
                acc += a[m, k] @ b[:, k].T
            c[m, :], sums[m] = acc.cumsum(1) if whole == "scanned n" else acc, acc.sum(1)


def call(whole, n, k, kind=BF16, view="contiguous", out=F32):
    inputs, (x, y) = draw(((70, k), kind), ((n, k), kind, {"view": view}))
    error, finish = FP8_SUM_ERROR if is_fp8(kind) else SUM_ERROR, lambda x: x.cumsum(1) if whole == "scanned n" else x

    def check(a, b, c, sums):
        expect(c, finish(x @ y.T), finish(x.abs() @ y.abs().T), error)
        if whole.endswith("n"):
            expect(sums, (x @ y.T).sum(1), (x.abs() @ y.abs().T).sum(1), error)

    return Call(product, [*inputs, poisoned((70, n), out), poisoned((70,))], check, {"whole": whole})


def whole_tiles(call, arch, **constraints):
    tilings = [op.tiling for op in call.plan(arch, **constraints).main.body.find(Mma)]
    return {axis.size for x in tilings for axis in (x.rows, x.columns, x.k) if axis.whole}


@pytest.mark.parametrize("arch", TESTED)
@pytest.mark.parametrize("depth", [96, 192])
def test_attention_multiplies_no_padding(depth, arch):
    """With so few queries, some chips would rather share the depth among their warps, in 128 rows."""
    constraints = {"swap": False} if arch in ("sm_100a", "gfx942", "gfx950") else {}
    assert whole_tiles(calls.windowed_attention(70, 50, depth), arch, **constraints) == {depth}


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_nor_does_latent_decoding(arch):
    assert whole_tiles(calls.latent_decode([20]), arch) == {512, 576}


@pytest.mark.parametrize("arch", TESTED)
def test_attention_is_right_at_a_depth_that_ends_inside_its_tile(arch):
    calls.windowed_attention(70, 50, 72).run(arch)


@pytest.mark.parametrize(
    ("case", "constraints", "size"),
    [
        (("n", 150, 64), {"swap": False}, 160),
        (("n", 150, 64), {"swap": True, "warps": 4}, 192),  # an instruction has 64 rows
        (("k", 64, 520), {}, 576),
        (("k", 64, 160, torch.int8), {}, 192),  # a panel has 64 bytes
        (("k", 64, 192, tw.NVFP4), {}, 256),
        (("scanned n", 192, 64), {}, 256),
    ],
)
def test_the_tile_is_the_least_that_everything_allows(case, constraints, size):
    assert whole_tiles(call(*case), "sm_90a", **constraints) == {size}


@pytest.mark.parametrize("seed", range(10))
def test_a_schedule_that_serves_with_padding_serves_without(seed, monkeypatch):
    pick, arch = random.Random(seed).choice, list(TESTED)[seed % len(TESTED)]
    whole, n, k = pick(["k", "n", "nk"]), pick([72, 96, 136, 160, 192, 224, 272]), pick([80, 96, 144, 192, 320])
    kind, view = pick([BF16, BF16, torch.float8_e4m3fn, F32]), pick(["contiguous", "transposed"])
    case = call(whole, n, k, kind, view, pick([F32, BF16]))
    options = {
        "warps": pick([4, 8]),
        "swap": pick([False, True]),
        "cluster": min(TARGETS[arch].max_cluster, pick([1, 2])),
    }
    with monkeypatch.context() as patch:
        patch.setattr(size_axes, "_trim", lambda launch, plan: None)
        padded = tw.kernel(product.__wrapped__)
        try:
            schedule = Call(padded, case.arguments, None, case.constants).plan(arch, **options).schedule
            options = {**schedule.tiles, **options, "prepass": schedule.prepass}
        except ScheduleError:
            options = {}
    case.run(arch, **options)
