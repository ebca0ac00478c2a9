"""The cheaper exponential: where it is taken, and that rounding to 16 bits hides it."""

import math

import pytest
import torch

import tilewright as tw
from tests.support.calls import BF16, F32, WAYS, Call
from tests.support.devices import to_device
from tests.support.operands import poisoned


@tw.kernel
def weights(x, identity, y, *, computed=True):
    for m, n in tw.grid(*y.shape):
        y[m, n] = tw.exp(x[m, :] * 0.5 if computed else x[m, :]).to(identity.dtype) @ identity[n, :].T


def whole_range():
    x = torch.cat([torch.linspace(-200, 177, 62 * 64), torch.tensor([-math.inf, -3e38, 0, 2**-149] * 32)]).view(64, 64)

    def check(x, _, y):
        exact = (x.double() / 2).exp()
        assert ((y.double() - exact).abs() <= (exact * (2**-8 + 2**-16)).clamp(min=2**-133)).all()

    return Call(weights, [x, torch.eye(64, dtype=BF16), poisoned((64, 64), BF16)], check)


@pytest.mark.parametrize("way", WAYS)
def test_results_are_right_down_to_subnormals(way):
    whole_range().run(way)


@pytest.mark.parametrize(("dtype", "computed"), [(BF16, True), (BF16, False), (F32, True)], ids=str)
def test_it_needs_a_computed_argument_and_narrow_results(dtype, computed):
    x, identity, _ = whole_range().arguments
    source = weights.source("sm_90a", x, identity, torch.empty(64, 64, dtype=dtype), computed=computed)
    assert ("rough_exp" in source) == (computed and dtype == BF16)


@pytest.mark.gpu
def test_on_the_device():
    call = whole_range()
    weights(*(arguments := to_device(call.arguments, "cuda")))
    call.check(*to_device(arguments, "cpu"))
