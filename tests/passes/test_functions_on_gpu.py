"""NVIDIA's functions rest on the chip's own power and reciprocal, so their errors can be tried only there."""

import pytest
import torch

import tilewright as tw

CHUNK = 2**24


@tw.kernel
def mapped(x, y, *, name):
    for i in tw.grid(x.shape[0]):
        y[i] = getattr(tw, name)(x[i])


@tw.kernel
def softened(x, y):
    """Each row of x has a zero, and nothing greater."""
    for i in tw.grid(x.shape[0]):
        y[i, :] = tw.exp(x[i, :] - x[i, :].max(1, keepdims=True))


@tw.kernel
def after_sums(zeros, x, divisors, y, *, divides):
    for i in tw.grid(x.shape[0]):
        sums = zeros[i, :] @ zeros[:64, :].T + x[i, :]
        y[i, :] = sums / divisors[i][:, None] if divides else tw.exp2(sums)


def apply(name, x, y, divisors=None):
    """Where the compiler has a shorter way to a function."""
    x, y = x.view(-1, 64), y.view(-1, 64)
    if name == "exp":
        return softened, [x, y], {}
    zeros = torch.zeros(x.shape, dtype=torch.bfloat16, device=x.device)
    return after_sums, [zeros, x, x[:, 0].contiguous() if divisors is None else divisors, y], {"divides": name == "div"}


def is_within_four_ulp(y, exact):
    is_near = (y.double() - exact).abs() <= 4 * (exact.abs() * 2**-23).clamp(min=2**-149)
    return torch.where(exact.isnan(), y.isnan(), (is_near & exact.isfinite()) | (y == exact.float()))


@pytest.mark.parametrize(("name", "helper"), [("exp", "falling_exp"), ("exp2", "flushed_exp2"), ("div", "shared_div")])
def test_the_shorter_ways_are_taken(name, helper):
    kernel, arguments, constants = apply(name, *(torch.empty(CHUNK, device="meta") for _ in range(2)))
    assert f"def {helper}(" in kernel.source("sm_90a", *arguments, **constants)
    assert kernel.build("sm_90a", *arguments, **constants).launches


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["exp", "exp2"])
def test_a_squared_root_is_within_four_ulp_for_every_fp32(name):
    for first in range(-(2**31), 0 if name == "exp" else 2**31, CHUNK):
        for column in 0, 1:
            x = torch.arange(first, first + CHUNK, device="cuda").int().view(torch.float32)
            x[column::64] = 0
            kernel, arguments, constants = apply(name, x, y := torch.full_like(x, 3))
            kernel(*arguments, **constants)
            is_right = is_within_four_ulp(y, getattr(torch, name)(x.double())) & ((x != 0) | (y == 1))
            assert is_right.all(), x[~is_right][:8].tolist()


@pytest.mark.gpu
def test_a_shared_division_rounds_correctly_unless_it_is_tiny():
    torch.manual_seed(0)
    ends = torch.tensor([0.0, 1, -1, 3, 2**-149, 2**127, torch.inf, -torch.inf, torch.nan], device="cuda")
    for _ in range(16):
        x, divisors = (
            torch.randint(-(2**31), 2**31, (n,), device="cuda").int().view(torch.float32) for n in (CHUNK, CHUNK // 64)
        )
        x.view(-1, 64)[:, : len(ends)], divisors[: len(ends)] = ends, ends
        kernel, arguments, constants = apply("div", x, y := torch.full_like(x, 3), divisors)
        kernel(*arguments, **constants)
        exact = (x.view(-1, 64).double() / divisors[:, None]).flatten()
        is_tiny = (x.abs() < 2**-100) | (exact.abs() < 2**-100)
        assert is_within_four_ulp(y, exact).all() and ((y == exact.float()) | is_tiny | exact.isnan()).all()


@tw.kernel
def divide_rows(x, divisors, y):
    for i in tw.grid(x.shape[0]):
        y[i, :] = x[i, :] / divisors[i][:, None]


SHORT_RANGED = [torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int32]


@pytest.mark.parametrize("dtype", [*SHORT_RANGED, torch.bfloat16, torch.float32], ids=str)
def test_a_division_is_shared_if_no_tiny_quotient_survives_its_store(dtype):
    x, divisors = torch.empty(CHUNK // 64, 64, device="meta"), torch.empty(CHUNK // 64, device="meta")
    arguments = x, divisors, torch.empty_like(x, dtype=dtype)
    assert ("def shared_div(" in divide_rows.source("sm_90a", *arguments)) == (dtype in SHORT_RANGED)
    assert divide_rows.build("sm_90a", *arguments).launches


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", SHORT_RANGED, ids=str)
def test_that_changes_no_bit_of_the_stored_quotient(dtype):
    """Both are of any size, subnormal too, and most quotients lie within the type's range."""
    torch.manual_seed(0)
    for _ in range(8):
        divisors = torch.randint(-(2**31), 2**31, (CHUNK // 64,), device="cuda").int().view(torch.float32)
        divisors[:5] = torch.tensor([0.0, -0.0, torch.inf, 2**-149, 2**127])
        quotients = (
            torch.randn(len(divisors), 64, device="cuda") * torch.randn(len(divisors), 64, device="cuda").mul(8).exp2()
        )
        quotients[:, 32:] = quotients[:, 32:].bfloat16()  # these come near to ties
        x = quotients * divisors[:, None]
        x[:, :4] = torch.tensor([0.0, -0.0, torch.inf, 2**-149])
        exact = (x.double() / divisors[:, None]).float()
        if dtype == torch.int32:
            exact = exact.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1)
        elif dtype.itemsize == 1:
            exact = exact.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        divide_rows(x, divisors, y := torch.empty_like(x, dtype=dtype))
        torch.testing.assert_close(y.double(), exact.to(dtype).double(), rtol=0, atol=0, equal_nan=True)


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
        is_right = is_within_four_ulp(y, exact) & (y.signbit() == exact.signbit())
        is_right = torch.where(x.isnan(), y.isnan(), is_right & ((x != 0) | (y == exact)))
        assert is_right.all(), x[~is_right][:8].tolist()
