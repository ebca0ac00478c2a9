"""Arithmetic, broadcasting, reductions, matmuls and indexing, against torch."""

import math
import operator

import pytest
import torch

import tilewright as tw
from tests.language.tracing import assert_refused, run, traced
from tests.support import kernels
from tests.support.operands import operand, poisoned
from tilewright.ir.ops import Dot, Relabel

SPECIAL = torch.tensor([0.0, -0.0, 1e-42, 0.3, -1.5, 7, 100, -100, 3e38, math.inf, -math.inf, math.nan])
INTEGERS = torch.tensor([-(2**31), -7, -1, 0, 2, 7, 2**31 - 1], dtype=torch.int32)
X = operand((6, 7), torch.float32)[0]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def table(x, y, *, function):
    for m, n in tw.grid(*y.shape):
        y[m, n] = function(x[m][:, None], x[n])


def tabulate(x, function, dtype=None):
    run(table, x, y := poisoned((len(x), len(x)), dtype or x.dtype), function=function)
    return y


def assert_equal(actual, expected, rtol=0.0):
    expected = expected.to(actual.dtype).expand_as(actual)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-44 * bool(rtol), equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        *(operator.add, operator.sub, operator.mul, operator.truediv, *COMPARISONS),
        lambda a, b: -a + abs(+b),
        lambda a, b: (2 - a) * (3 / b),
        lambda a, b: a**3 + b**0 + a**-1,
        lambda a, b: ~(a < b) & (b > 0) | (a == 7) ^ True,
    ],
)
def test_float_operators(function):
    assert_equal(tabulate(SPECIAL, function), function(SPECIAL[:, None], SPECIAL), rtol=3e-7)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt"])
def test_functions(name):
    assert_equal(tabulate(SPECIAL, lambda a, b: getattr(tw, name)(b)), getattr(torch, name)(SPECIAL.double()), 2e-7)


def test_minimum_maximum_and_where():
    a, b = SPECIAL[:, None], SPECIAL
    assert_equal(tabulate(SPECIAL, tw.minimum), torch.fmin(a, b))
    assert_equal(tabulate(SPECIAL, tw.maximum), torch.fmax(a, b))
    assert_equal(tabulate(SPECIAL, lambda a, b: tw.where(a, b, 2)), torch.where(a != 0, b, 2))


def test_integers_wrap_and_floor():
    def wrap(value):
        return (value + 2**31) % 2**32 - 2**31

    for function in operator.add, operator.mul, operator.floordiv, operator.mod, operator.and_, operator.xor:
        divides = function in (operator.floordiv, operator.mod)
        numbers = INTEGERS.tolist()
        expected = [[0 if divides and b == 0 else wrap(function(a, b)) for b in numbers] for a in numbers]
        assert tabulate(INTEGERS, function, torch.int64).tolist() == expected
    assert_equal(tabulate(INTEGERS, lambda a, b: a + 2**40, torch.int64), INTEGERS[:, None].long() + 2**40)
    assert_equal(tabulate(INTEGERS, operator.truediv, torch.float32), INTEGERS[:, None] / INTEGERS)


def test_floats_become_integers_by_saturating_truncation():
    top = 2**31 - 1
    expected = [0, 0, 0, 0, -1, 7, 100, -100, top, top, -top - 1, 0]
    assert tabulate(SPECIAL, lambda a, b: b.to(torch.int32), torch.int64)[0].tolist() == expected


def test_narrow_floats_compute_in_fp32_and_round_only_when_asked():
    x = X[0].bfloat16()
    assert_equal(tabulate(x, operator.mul, torch.float32), x.float()[:, None] * x.float())
    assert_equal(tabulate(x, lambda a, b: (a * b).to(torch.float16), torch.float32), (x.float()[:, None] * x).half())


def test_sizes_and_integer_arguments():
    def kernel(x, y, shift):
        half = (x.shape[0] + 1) // 2
        for m in tw.grid(half + shift):
            y[m] = x[m.offset(shift * 2)] * half + m.index / x.shape[0] + x[-1] + x[half]

    run(kernel, x := X[0], y := poisoned((5,)), 1)
    assert_equal(y, x[2:] * 4 + torch.arange(5) / 7 + x[-1] + x[4], 1e-6)
    run(kernel, x, y := poisoned((3,)), -1)
    assert_equal(y, torch.tensor([0, 0, x[0]]) * 4 + torch.arange(3) / 7 + x[-1] + x[4], 1e-6)
    with pytest.raises(tw.ArgumentError, match=r"The extent .* is -1"):
        run(kernel, x, y, -5)


def test_sizes_never_overflow_silently():
    def kernel(x, y, divisor):
        for m in tw.grid(y.shape[0] // divisor):
            y[m] = 1 / (x.shape[0] * x.shape[1])

    huge = torch.zeros(1, 1).expand(2**16, 2**15)
    with pytest.raises(tw.ArgumentError, match=r"x.shape\[0\] \* x.shape\[1\] is 2147483648"):
        run(kernel, huge, torch.zeros(1), 1)
    with pytest.raises(tw.ArgumentError, match="divides by zero"):
        run(kernel, X, torch.zeros(1), 0)


def whole(x, y, *, function):
    for _ in tw.grid(1):
        y[(slice(None),) * len(y.shape)] = function(x[(slice(None),) * len(x.shape)])


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.sum(),
        lambda t: t.sum(-1),
        lambda t: t.sum((0, 2)),
        lambda t: t - t.sum(1, keepdims=True),
        lambda t: (t > 0).sum(0),
        lambda t: t.sum(0) + t.sum(1).T,
        lambda t: t.sum((0, 1))[:, None] * t.sum((0, 1))[None],
        lambda t: t.sum((1, 2))[..., None, None] + t,
        lambda t: t @ t,
        lambda t: t.sum(0) @ t,
        lambda t: t @ t.sum(0).T,
        lambda t: t.sum(0) @ t.sum(0).T @ t.sum(0),
        lambda t: t @ t.sum((0, 1)),
        lambda t: t.sum((0, 1)) @ t,
        lambda t: t.sum((0, 1)) @ t.sum((0, 2)),
    ],
)
def test_whole_axes_of_one_extent_behave_as_numpys(function):
    x = operand((5, 5, 5), torch.int32)[0].remainder(7).sub(3).float()
    run(whole, x, y := poisoned((expected := function(x)).shape), function=function)
    assert_equal(y, expected)


def test_max_and_min_skip_nan():
    x = torch.tensor([[math.nan, -2, -3], [math.nan] * 3])
    run(whole, x, y := torch.zeros(2), function=lambda t: t.max(1) * 10 + t.min(-1))
    assert_equal(y, torch.tensor([-23, math.nan]))
    run(whole, torch.zeros(2, 0), y, function=lambda t: t.max(1) + t.sum(1))
    assert_equal(y, torch.tensor(-math.inf))


def test_a_whole_axis_is_a_constant_of_the_program():
    program, _ = traced(kernels.rms_norm, X, X[0], torch.zeros(6, 7), 1.0)
    assert {var.name: value for var, value in program.constants.items()} == dict.fromkeys(
        ("x_shape1", "weight_shape0", "y_shape1"), 7
    )
    assert not program.body.find(Relabel)
    with pytest.raises(tw.ArgumentError, match=r"x.shape\[1\] is 7 and weight.shape\[0\] is 1"):
        run(kernels.rms_norm, X, X[0, :1], torch.zeros(6, 7), 1.0)


def test_dot_takes_loads_and_conversions_as_they_are():
    q = torch.zeros(1, 4, 8, dtype=torch.bfloat16)
    body = traced(kernels.attention, q, q, q, q.clone())[0].body
    makers = body.definitions()
    operands = [(makers[x].name, x.dtype.name) for dot in body.find(Dot) for x in dot.operands]
    assert operands == [("load", "bf16"), ("load", "bf16"), ("cast", "bf16"), ("load", "bf16")]


def test_gathers_and_scatters():
    def kernel(x, rows, columns, picked, crossed, summed, top):
        for m, n in tw.grid(rows.shape[0], columns.shape[0]):
            crossed[m, n] = x[rows[m], columns[n]] + x[rows[m][:, None], columns[n][None, :]]
            picked[m] = x[m, rows[m]]
            summed.at[rows[m], n].add(x[m, n])
            top.at[columns[n]].max(n.index)

    rows, columns = torch.tensor([5, 0, 5, -1, 2**33, 2]), torch.tensor([1, 1, 0, 9, 3, 3, 2], dtype=torch.int32)
    outputs = poisoned((6,)), poisoned((6, 7)), torch.zeros(6, 7), torch.full((5,), -1, dtype=torch.int32)
    run(kernel, X, rows, columns, *outputs)
    padded, safe = torch.nn.functional.pad(X, (0, 3, 0, 1)), torch.tensor([5, 0, 5, -1, -1, 2])
    assert_equal(outputs[0], padded[range(6), safe])
    assert_equal(outputs[1], 2 * padded[safe][:, columns])
    assert_equal(outputs[2], torch.zeros(7, 7).index_add(0, safe % 7, X)[:6])
    assert outputs[3].tolist() == [2, 1, 6, 5, -1]


def test_the_missing_part_of_a_last_segment_is_left_out():
    def kernel(x, y, z):
        for m, n in tw.grid(*x.shape):
            segments = (x[m, n] - 9).reshape(m, -1, 4) - 1
            top, total = segments.max(2, keepdims=True), (segments @ tw.full(4, value=1.0))[:, :, None]
            y[m, n] = (tw.zeros(4) + top + total).reshape(m, n)
            z[m, n.index.reshape(-1, 4)] = segments

    run(kernel, X, y := poisoned((6, 7)), z := poisoned((6, 7)))
    expected = [(part.amax(1, True) + part.sum(1, True)).expand_as(part) for part in (X - 10).split(4, 1)]
    assert_equal(y, torch.cat(expected, 1), 1e-6)
    assert_equal(z, X - 9 - 1)


def evaluate(x, y, *, expression):
    for m, n in tw.grid(*x.shape):
        y[m, n] = expression(x, m, n)


@pytest.mark.parametrize(
    ("expression", "match"),
    [
        (lambda x, m, n: x[m, n] + x[m, n].T, r"Tiles of \[m, n\] and \[n, m\] don't broadcast"),
        (lambda x, m, n: x[m, n].T, r"\[n, m\] can't be stored to y\[m, n\]"),
        (lambda x, m, n: x[m, n].sum(1), r"\[m\] can't be stored"),
        (lambda x, m, n: x[m, n] @ x[m, n], "the axes to sum over differ"),
        (lambda x, m, n: x[m, n] @ x[m, n].T, "axis m twice"),
        (lambda x, m, n: x[m, m], "axis m twice"),
        (lambda x, m, n: m.index @ x[m, n], "two float tiles"),
        (lambda x, m, n: x[m, n] // 2, "takes integers"),
        (lambda x, m, n: x[m, n] ** 0.5, "exponent"),
        (lambda x, m, n: x[m, n] + m, r"Use m\.index"),
        (lambda x, m, n: x[m, n] + x, "not <tensor x>"),
        (lambda x, m, n: x[m, n] * X, "no argument of the kernel"),
        (lambda x, m, n: x[m, x[0, n]], "can't index dimension 1"),
        (lambda x, m, n: x[m, n][m], "not a tensor"),
        (lambda x, m, n: x[m, n].sum(2), "no axis 2"),
        (lambda x, m, n: x[m, n].reshape(n, m), "can't take this shape"),
        (lambda x, m, n: x[m, n].to(torch.float64), "can't be converted"),
        (lambda x, m, n: x[m, n.offset(m.index)], "An offset is an integer scalar"),
        (lambda x, m, n: math.sqrt(x.shape[0]), "known only at run time"),
        (lambda x, m, n: max(x[0, 0], 0), "can't decide"),
    ],
)
def test_bad_expressions_are_refused(expression, match):
    with pytest.raises(tw.LanguageError, match=match) as caught:
        run(evaluate, torch.zeros(4, 4), torch.zeros(4, 4), expression=expression)
    assert caught.value.location.file == __file__


def test_bad_destinations_are_refused():
    def kernel(y):
        for m in tw.grid(y.shape[0]):
            y.at[m].add(1)  # here

    for y, match in [
        (torch.zeros(1).expand(4), "stride of zero"),
        (torch.zeros(4, dtype=torch.int16), "needs fp32, fp16"),
        (tw.Scaled.empty((16,), tw.NVFP4), "needs fp32, fp16"),
    ]:
        assert_refused(kernel, y, match=match, kind=tw.ArgumentError)
