"""The algebra against Python's own arithmetic, at every value of small variables."""

import itertools
import operator
import random

import pytest

from tilewright.core import index
from tilewright.core.dtypes import I32, I64
from tilewright.core.index import FALSE, TRUE, Var, evaluate, expr

VARIABLES = Var("lane", high=31), Var("step", high=24, multiple=8), Var("shift", low=-2, high=2)
POINTS = list(itertools.product(range(32), range(0, 25, 8), range(-2, 3)))
CONSTANTS = 1, 2, 2, 3, 4, 4, 6, 8, 8, 12, 16, 32, 48, 64


def draw(rng, depth):
    """An expression, and its value at each point."""
    if not depth or rng.random() < 0.1:
        if rng.random() < 0.15:
            return expr(number := rng.randint(-9, 40)), [number] * len(POINTS)
        at = rng.choice((0, 0, 1, 2))
        return VARIABLES[at], [point[at] for point in POINTS]
    (x, xs), choice = draw(rng, depth - 1), rng.random()
    if choice < 0.5:
        function, number = rng.choice((operator.mul, operator.floordiv, operator.mod)), rng.choice(CONSTANTS)
        number *= -1 if rng.random() < 0.1 else 1
        return function(x, number), [function(value, number) for value in xs]
    if choice < 0.6:
        a, b, c = (rng.choice(CONSTANTS) for _ in range(3))

        def digits(value, weight=rng.choice((a, a, c))):  # noqa: B008
            return value % a + weight * (value // a % b)

        return digits(x), list(map(digits, xs))
    y, ys = draw(rng, depth - 1)
    plain = [operator.add] * 4 + [operator.sub, operator.mul, operator.xor]
    pairs = [(function, function) for function in plain + [operator.floordiv, operator.mod] * all(ys)]
    ours, pythons = rng.choice([*pairs, (index.minimum, min)])
    return ours(x, y), list(map(pythons, xs, ys))


def values_of(value):
    return [evaluate(value, dict(zip(VARIABLES, point))) for point in POINTS]


@pytest.mark.parametrize("seed", range(8))
def test_an_expression_has_its_plain_value_and_keeps_its_promises(seed):
    rng = random.Random(seed)
    for _ in range(100):
        value, expected = draw(rng, rng.randint(1, 4))
        assert values_of(value) == expected, value
        assert value.low <= min(expected) and max(expected) <= value.high, value
        assert all(x % value.multiple == 0 if value.multiple else x == 0 for x in expected), value


def test_comparisons_and_selections_are_folded_only_when_they_are_certain():
    rng, folded = random.Random(0), 0
    for _ in range(150):
        (x, xs), (y, ys) = draw(rng, 2), draw(rng, 2)
        below = index.less(x, y)
        assert values_of(below) == list(map(operator.lt, xs, ys))
        assert values_of(index.equal(x, y)) == list(map(operator.eq, xs, ys))
        least = index.select(index.every(below, TRUE), x, y)
        assert values_of(least) == (expected := list(map(min, xs, ys)))
        assert least.low <= min(expected) and max(expected) <= least.high
        folded += below in (TRUE, FALSE)
    assert folded


def test_digits_come_apart_and_join_again():
    lane, i, tile = Var("lane", high=31), Var("i", high=3), Var("tile", multiple=128)
    assert lane // 4 * 4 + lane % 4 == lane
    assert lane % 2 + lane // 2 % 4 * 2 == lane % 8
    assert (lane // 4 + 8 * i) % 8 == lane // 4
    assert (lane // 4 + 8 * i) // 8 == i
    assert (tile + lane) % 32 == lane
    assert (tile + 8 * i).multiple == 8
    assert lane - lane == expr(0)


def test_variables_of_one_name_differ():
    first, second = Var("i"), Var("i")
    assert first - second != expr(0)
    assert index.variables(second * 2 + first, second) == [second, first]


def test_a_wide_value_stays_wide():
    row, stride = Var("row"), Var("stride")
    assert (row * stride).type == I32
    assert (index.wide(row) * stride + 1).type == (index.wide(row) * 4 // 2 % stride).type == I64
    assert index.narrow(index.wide(row) // 4).type == I32
    assert (row + 2**31).type == I64
