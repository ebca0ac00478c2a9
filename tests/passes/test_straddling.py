"""Scale blocks and segments stay whole under schedules whose tiles are no power of two."""

import itertools

import pytest
import torch

import tilewright as tw
from tests.support.calls import BF16, Call
from tests.support.operands import poisoned


@tw.kernel
def by_blocks(a, b, y, *, reshapes):
    for m, n in tw.grid(*y.shape):
        acc = a[m, :] @ b[n, :].T
        if reshapes:
            blocks = acc.reshape(m, -1, 32)
            y[m, n] = (blocks - blocks.max(2)[:, :, None]).reshape(m, n)
        else:
            y[m, n] = acc.to(tw.MXFP4)


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950", "gfx1250"])
@pytest.mark.parametrize("reshapes", [False, True])
def test_a_schedule_is_refused_or_right(arch, reshapes):
    generator, outcomes = torch.Generator().manual_seed(0), set()
    a, b = (torch.randint(-9, 10, (rows, 32), generator=generator).to(BF16) for rows in (16, 192))
    by_blocks(a, b, expected := poisoned((16, 192)), reshapes=reshapes)

    def check(a, b, y):
        assert torch.equal(y, expected)

    for n, warps in itertools.product((96, 192), (8, 16) if arch == "sm_90a" else (2, 4)):
        call = Call(by_blocks, [a, b, poisoned((16, 192))], check, {"reshapes": reshapes})
        try:
            call.run(arch, m=64 if arch == "sm_90a" else 16, n=n, warps=warps, swap=False)
            outcomes.add("right")
        except tw.ScheduleError as error:
            outcomes.add("straddles" if "blocks of 32 straddle" in error.fact else "refused")
    assert {"right", "straddles"} <= outcomes
