"""Nothing that is asked of a tensor, a tile or a run-time number quietly gets its stand-in's answer."""

import math
import numbers
import operator

import numpy as np
import pytest
import torch

import tilewright as tw


def ask(question, flag=True, way=None):
    @tw.kernel
    def kernel(x, q, items, y, count, scale, flag):
        for i in tw.grid(y.shape[0]):
            y[i] = question(x=x, q=q, items=items, count=count, scale=scale, flag=flag, tile=x[i])

    x, y = torch.ones(4), torch.zeros(4)
    arguments = x, tw.Scaled.empty((32,), tw.MXFP8), [x, x], y, 3, 0.5, flag
    kernel.simulate(way, *arguments) if way else kernel(*arguments)
    return y[0].item()


def matches(flag, **_):
    match flag:
        case True:
            return 1
    return 0


REFUSED = [
    lambda x, **_: x == 0,
    lambda x, q, **_: x != q,
    lambda x, items, **_: x is items[0],
    lambda x, items, **_: operator.is_(x, items[1]),
    lambda items, **_: items == [],
    lambda x, **_: 1 in x,
    lambda x, **_: isinstance(x, torch.nn.Parameter),
    lambda x, **_: hasattr(x, "is_cuda"),
    lambda q, **_: getattr(q, "format", None) is None,
    lambda flag, **_: flag is True,
    lambda flag, **_: flag is not False,
    lambda count, **_: str(count) == "3",
    lambda count, **_: np.isscalar(count),
    lambda tile, **_: np.ndim(tile),
    lambda tile, **_: np.where(tile > 0, 1, 0).item(),
    lambda count, **_: count in {1, 2, 3},
    matches,
]


@pytest.mark.parametrize("question", REFUSED, ids=lambda x: f"line {x.__code__.co_firstlineno}")
def test_what_a_trace_cannot_know_is_refused(question):
    with pytest.raises(tw.LanguageError) as caught:
        ask(question)
    assert caught.value.location.file == __file__


TRUE = [
    lambda x, q, **_: isinstance(x, torch.Tensor) and torch.is_tensor(x) and not isinstance(q, torch.Tensor),
    lambda x, q, **_: isinstance(q, tw.Scaled) and isinstance(x, tw.Tensor) and type(q) is tw.Scaled,
    lambda items, **_: isinstance(items, list | tuple) and not torch.is_tensor(items),
    lambda count, scale, **_: type(count) is int and isinstance(scale, float) and not isinstance(scale, int),
    lambda x, flag, **_: isinstance(flag, bool) and isinstance(x.shape[0], numbers.Integral),
    lambda x, tile, **_: x is x and tile is not None and not isinstance(tile, float) and not hasattr(x, "nothing"),
    lambda x, **_: math.prod(x.shape) == 4,
]


@pytest.mark.parametrize("question", TRUE, ids=lambda x: f"line {x.__code__.co_firstlineno}")
def test_what_it_can_know_is_answered_for_the_argument(question):
    assert ask(question) == 1


@pytest.mark.parametrize("way", [None, "sm_90a", "gfx950"])
@pytest.mark.parametrize("flag", [False, True, np.True_])
def test_a_bool_argument_is_a_bool_that_still_counts_as_0_or_1(flag, way):
    def bits(flag, count, tile, x, **_):
        assert flag.dtype == torch.bool
        return ~flag + 2 * ~(flag & (count > 0)) + 4 * (flag + flag) + 16 * x[flag] * (flag ^ (tile > 5))

    assert ask(bits, flag, way) == (24 if flag else 3)


def test_annotations_decide_between_a_bool_and_an_int():
    @tw.kernel
    def kernel(y, first: bool, second: int, third: float):
        for i in tw.grid(tw.each(1)):
            y[i, 0], y[i, 1], y[i, 2] = ~first, ~second, third

    kernel(y := torch.zeros(1, 3), 1, True, 2)
    assert y.tolist() == [[0, -2, 2]]
    for huge in (1, 10**5000, 0), (1, 0, 10**400):
        with pytest.raises(tw.ArgumentError, match="32 bits|too large"):
            kernel(y, *huge)
