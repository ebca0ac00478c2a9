"""A whole row is held with little padding, or else looped over; and a sum beside a matmul stays where it is made."""

import pytest
import torch

import tilewright as tw
from tests.idioms.calls import expecting, integers
from tests.support.calls import BF16, WAYS, Call
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.analysis.axes import axes_in
from tilewright.ir.ops import Loop
from tilewright.ir.planned_ops import CrossThreadReduce, LocalStore


def meta(*shape):
    return torch.empty(shape, dtype=BF16, device="meta")


@tw.kernel
def centre(x, residual, y, best):
    for m in tw.grid(x.shape[0]):
        row = x[m, :] + residual[m, :]
        y[m, :] = row - row.max(1, keepdims=True) + row.sum(1, keepdims=True)
        best[m] = row.argmax(1)


def centred(length):
    x, residual = (integers(-99, -9, 3, length, dtype=BF16, seed=seed) for seed in (0, 1))  # padding would be greatest
    row, outputs = x.float() + residual, [poisoned((3, length)), torch.full((3,), -7)]
    wanted = {2: row - row.amax(1, True) + row.sum(1, True), 3: row.argmax(1)}
    return expecting(centre, [x, residual, *outputs], wanted)


@pytest.mark.parametrize(("length", "size"), [(5120, 6144), (3072, 3072), (3080, 4096), (300, 512)])
def test_a_long_row_takes_three_quarters_of_a_tile_if_that_will_do(length, size):
    call = Call(centre, [*(meta(8192, length) for _ in range(3)), meta(8192)], None)
    assert {axis.size for axis in axes_in(call.plan("sm_90a").main.body) if axis.whole} == {size}


@pytest.mark.parametrize(("way", "length"), [(way, (2304, 3072, 4099, 5120)[i % 4]) for i, way in enumerate(WAYS)])
def test_such_a_row_is_right(way, length):
    centred(length).run(way, m=1, warps=2)


@tw.kernel
def divergence(p, q, y):
    """Both rows outlast their reductions."""
    for m in tw.grid(p.shape[0]):
        a, b = (x[m, :] - tw.log(tw.exp(x[m, :]).sum(1, keepdims=True)) for x in (p, q))
        y[m] = (tw.exp(a) * (a - b)).sum(1)


@pytest.mark.parametrize(("length", "is_looped"), [(8192, False), (32000, True)])
def test_rows_that_would_spill_are_read_again(length, is_looped):
    call = Call(divergence, [meta(4096, length), meta(4096, length), meta(4096)], None)
    assert bool(call.plan("sm_90a").main.body.find(Loop)) == is_looped


def test_a_row_that_is_read_again_is_right():
    p, q = (integers(-40, 40, 2, 32000, dtype=BF16, seed=seed) / 8 for seed in (0, 1))
    a, b = p.double().log_softmax(1), q.double().log_softmax(1)
    expecting(divergence, [p, q, poisoned((2,))], {2: (a.exp() * (a - b)).sum(1)}, 2**-18).run("sm_90a")


@tw.kernel
def scaled_by_sums(x, w, y):
    for m, n in tw.grid(*y.shape):
        acc, total = tw.zeros(m, n), tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            acc += x[m, k] @ w[n, k].T
            total += abs(x[m, k]).sum(1)
        y[m, n] = acc * total[:, None]


@pytest.mark.parametrize("arch", TESTED)
def test_a_sum_of_an_operand_waits_for_the_end_of_the_matmul(arch):
    x, w = integers(-3, 4, 130, 200, dtype=BF16), integers(-3, 4, 72, 200, dtype=BF16, seed=1)
    wanted = x.double() @ w.double().T * x.double().abs().sum(1, True)
    call = expecting(scaled_by_sums, [x, w, poisoned((130, 72))], {2: wanted})
    for loop in call.plan(arch, split_k=1).main.body.find(Loop):
        assert not loop.blocks[0].find(CrossThreadReduce, LocalStore)
    call.run(arch, split_k=1)
