"""Hopper's reciprocal has no branch, and must still round correctly. That can be tried only on the chip."""

import pytest
import torch

import tilewright as tw

CHUNK = 2**24


@tw.kernel
def invert(x, y):
    for i in tw.grid(x.shape[0]):
        y[i] = 1 / x[i]


def test_the_cases_build():
    x, y = (torch.empty(CHUNK, device="meta") for _ in range(2))
    invert.build("sm_90a", x, y)
    assembly = invert._plan("sm_90a", [x, y], {})[1].compile().assembly
    assert "rcp.approx" in assembly and "rcp.rn" not in assembly and "div.rn" not in assembly


@pytest.mark.gpu
def test_it_is_correctly_rounded_for_every_fp32():
    for first in range(-(2**31), 2**31, CHUNK):
        x = torch.arange(first, first + CHUNK, device="cuda").int().view(torch.float32)
        invert(x, y := torch.full_like(x, 3))
        exact = (1 / x.double()).float()  # with over twice the digits, rounding twice changes no quotient
        is_right = torch.where(x.isnan(), y.isnan(), y.view(torch.int32) == exact.view(torch.int32))
        assert is_right.all(), x[~is_right][:8].tolist()
