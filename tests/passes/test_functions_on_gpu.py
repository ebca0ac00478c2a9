"""NVIDIA's `tanh` rests on the chip's own power and reciprocal, so its error can be tried only there."""

import pytest
import torch

import tilewright as tw

CHUNK = 2**24


@tw.kernel
def mapped(x, y, *, name):
    for i in tw.grid(x.shape[0]):
        y[i] = getattr(tw, name)(x[i])


def test_the_cases_build():
    x, y = (torch.empty(CHUNK, device="meta") for _ in range(2))
    assembly = mapped._plan("sm_90a", [x, y], {"name": "tanh"})[1].compile().assembly
    assert "ex2.approx" in assembly and "tanh.approx" not in assembly


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tanh", "exp", "exp2"])
def test_it_is_within_four_ulp_for_every_fp32(name):
    for first in range(-(2**31), 2**31, CHUNK):
        x = torch.arange(first, first + CHUNK, device="cuda").int().view(torch.float32)
        mapped(x, y := torch.full_like(x, 3), name=name)
        exact = getattr(torch, name)(x.double())
        is_near = (y.double() - exact).abs() <= 4 * (exact.abs() * 2**-23).clamp(min=2**-149)
        is_right = ((is_near & exact.isfinite()) | (y == exact.float())) & (y.signbit() == exact.signbit())
        is_right = torch.where(x.isnan(), y.isnan(), is_right & ((x != 0) | (y == exact)))
        assert is_right.all(), x[~is_right][:8].tolist()
