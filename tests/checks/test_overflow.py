"""Arithmetic on positions, shapes and integer arguments is exact, or else the call is refused."""

import pytest
import torch

import tilewright as tw
from tests.language.tracing import traced
from tilewright.checks import check_call

WRAPPING = {
    "a shape by an argument": lambda x, i, n: 1 / (x.shape[0] * n),
    "a shape by an argument, as an int32": lambda x, i, n: (x.shape[0] * n) ^ 1,
    "two arguments, as a float": lambda x, i, n: n * n * 1.0,
    "a position by a shape": lambda x, i, n: (i.index * 1000 * x.shape[0]) % 7,
    "a position by an argument, as an index": lambda x, i, n: x[i.index * n],
    "the same, by way of a remainder": lambda x, i, n: x[i.index * n % 4999],
    "a position by a constant, as an int64": lambda x, i, n: (i.index * (n + 1000)).to(torch.int64),
    "a moved position, compared": lambda x, i, n: i.offset(2**31 - 1 - 5000 * 200 + n).index + 5000 > 0,
}


def kernel(x, y, n, *, function):
    for i in tw.grid(x.shape[0]):
        y[i] = function(x, i, n)


@pytest.mark.parametrize("name", WRAPPING)
def test_what_would_wrap_is_refused_and_what_fits_is_not(name):
    x, y = torch.ones(5000), torch.zeros(5000)
    with pytest.raises(tw.ArgumentError, match="over 32 bits") as caught:
        tw.kernel(kernel)(x, y, 1_000_000, function=WRAPPING[name])
    assert caught.value.location.line == WRAPPING[name].__code__.co_firstlineno and not y.any()
    tw.kernel(kernel)(x[:100], y[:100], 3, function=WRAPPING[name])


def test_a_hash_of_a_position_still_wraps():
    def hashed(x, i, n):
        return (i.index * 1664525 + n) ^ (i.index * 22695477 // 65536) % 1000

    y, i = torch.zeros(5000, dtype=torch.int32), torch.arange(5000, dtype=torch.int32)
    tw.kernel(kernel)(torch.ones(5000), y, 7, function=hashed)
    assert torch.equal(y, (i * 1664525 + 7) ^ (i * 22695477 // 65536) % 1000)


def test_a_warm_call_is_left_a_wide_range_in_which_nothing_wraps():
    x = torch.ones(1000)
    program, values = traced(kernel, x, x.clone(), 5, function=lambda x, i, n: i.index * n * 1.0)
    ((_, safe),) = check_call(program, values).items()
    assert 2**20 in safe and 999 * max(-safe.start, safe.stop) < 2**31


@pytest.mark.parametrize("arch", [None, "sm_90a", "gfx950"])
def test_long_arithmetic_on_a_shape_is_not_repeated_for_each_use(arch):
    def halved(x, i, n):
        size = x.shape[0] * 2**20
        for _ in range(60):
            size = size - size // 7
        return size

    expected, y, own = 1000 * 2**20, torch.zeros(1000), tw.kernel(kernel)
    for _ in range(60):
        expected -= expected // 7
    own.simulate(arch, y.clone(), y, 0, function=halved) if arch else own(y.clone(), y, 0, function=halved)
    assert (y == expected).all()
