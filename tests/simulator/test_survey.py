"""The conflicts that `explain` finds from addresses are those that a simulation meets."""

import pytest
import torch

import tilewright as tw
from tests.simulator.programs import SHARED, THREAD, launch, op, registers
from tests.support import calls, kernels
from tilewright.core.dtypes import I32
from tilewright.core.index import Var, expr
from tilewright.core.schedule import Schedule
from tilewright.ir import thread
from tilewright.simulator.survey import survey

WARPS, TILES, ITERATIONS = 4, 2, 3


@tw.kernel
def convert_and_multiply(a, b, c):
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k].to(torch.bfloat16) @ b[n, k].to(torch.bfloat16).T
        c[m, n] = acc


@pytest.mark.parametrize(
    ("arch", "kernel", "kind", "k", "has_conflicts"),
    [
        ("sm_90a", convert_and_multiply, torch.float32, 64, True),
        ("sm_90a", kernels.matmul, torch.bfloat16, 64, False),
        ("gfx950", kernels.matmul, tw.NVFP4, 32, True),
        ("gfx950", convert_and_multiply, torch.float32, 64, False),
    ],
)
def test_explain_reports_what_a_simulation_counts(arch, kernel, kind, k, has_conflicts):
    choices = {"m": 64, "n": 64, "k": k, "warps": WARPS, "stages": 2, "cluster": 1, "split_k": 1, "prepass": ()}
    kernel = kernel._with_schedule(arch, swap=False, **choices)
    args = calls.matmul(64 * TILES, 64, k * ITERATIONS, kind, out=torch.bfloat16).arguments
    report = kernel.simulate(arch, *args)
    assert bool(report.bank_conflicts) == has_conflicts
    assert report.instructions["load_shared"] + report.instructions["store_matrix"] > 0

    text = kernel.explain(arch, *(x.to("meta") for x in args))
    (section,) = (part for part in text.split("\n\n") if part.startswith("Bank conflicts"))
    found = [line.strip().split(" extra")[0] for line in section.splitlines()[1:]]
    counted = [
        f"{location}: {count / (WARPS * TILES * ITERATIONS):g}" for location, count in report.bank_conflicts.items()
    ]
    assert found == (counted or ["none"])


@pytest.mark.parametrize(("unrolled", "expected"), [(True, (3, 1 + 3 + 7)), (False, None)])
def test_only_an_unrolled_loop_is_followed_past_its_first_trip(unrolled, expected):
    (r, declare), i, stride = registers(1, value=0), Var("i", high=3), Var("stride")
    store = op("store_shared", SHARED + stride * THREAD, r.span(), nbytes=4, type=I32)
    body = [thread.Declare(stride, 4 * (1 + i + i // 2 + i // 3 * 3)), store]  # of 1, 2, 4 and 8 words
    function = launch([declare, thread.For(i, expr(0), expr(4), expr(1), body, unrolled)], shared_bytes=1024)
    assert survey(thread.Module("strides", "sm_90a", Schedule(), [], [], [function])).get(store.location) == expected
