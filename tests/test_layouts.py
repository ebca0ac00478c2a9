"""The layout algebra against enumeration."""

import itertools
import math
import random

import pytest

from tilewright.core.index import TRUE, expr
from tilewright.core.layouts import BIT, LANE, REG, WARP, Digit, Layout, SharedLayout, packed, take, volume

UNITS, AXES = (REG, LANE, WARP), ("m", "n")


@pytest.fixture(params=range(12))
def rng(request):
    return random.Random(request.param)


def draw_digits(rng, extents=(2, 2, 3, 4), units=UNITS, axes=AXES, count=5):
    """Digits that place each element of a tile exactly once."""
    drawn = [(rng.choice(axes), rng.choice(extents), rng.choice(units)) for _ in range(count)]
    order = rng.sample(range(count), count)
    return [
        Digit(
            axis,
            math.prod(e for a, e, _ in drawn[:i] if a == axis),
            extent,
            unit,
            math.prod(drawn[j][1] for j in order[: order.index(i)] if drawn[j][2] == unit),
        )
        for i, (axis, extent, unit) in enumerate(drawn)
    ]


def table(digits):
    """From (reg, lane, warp) to (m, n), by the definition of a digit."""
    found = {}
    for values in itertools.product(*(range(digit.extent) for digit in digits)):
        place = tuple(sum(v * d.stride for v, d in zip(values, digits) if d.unit == unit) for unit in UNITS)
        found[place] = tuple(sum(v * d.weight for v, d in zip(values, digits) if d.axis == axis) for axis in AXES)
    return found


def holdings(layout):
    found = {}
    for (_, *thread), element in sorted(table(layout.digits).items()):
        found.setdefault(tuple(thread), []).append(element)
    return found


def test_coordinates_and_indices_follow_the_digits(rng):
    layout = Layout(digits := draw_digits(rng))
    assert math.prod(map(layout.span, AXES)) == len(table(digits))
    for place, element in table(digits).items():
        at = layout.coordinates(**dict(zip(UNITS, place)))
        assert tuple(at.get(axis, expr(0)).low for axis in AXES) == element
        assert tuple(layout.index(unit, at).low for unit in UNITS) == place


def test_layouts_are_equal_just_when_their_maps_are(rng):
    digits = draw_digits(rng)
    pieces = [piece for digit in digits for piece in digit.cut(2 if digit.extent == 4 else 1)]
    assert Layout(rng.sample(pieces, len(pieces))) == Layout(digits)
    small = [draw_digits(rng, (2,), UNITS[:2], count=3) for _ in range(25)]
    for first, second in itertools.combinations(small, 2):
        assert (Layout(first) == Layout(second)) == (table(first) == table(second))


def test_a_projection_holds_each_threads_rows_once(rng):
    layout = Layout(draw_digits(rng))
    rows = layout.project(["m"])
    for (lane, warp), elements in holdings(layout).items():
        held = [rows.coordinates(reg=i, lane=lane, warp=warp).get("m", expr(0)).low for i in range(rows.registers)]
        assert sorted(held) == sorted({m for m, _ in elements})


def test_one_copy_of_each_element_is_the_first(rng):
    layout = Layout(draw_digits(rng))
    rows = layout.project(["m"])
    firsts = [
        rows.coordinates(reg=i, lane=lane, warp=warp).get("m", expr(0)).low
        for lane, warp in holdings(layout)
        if rows.is_first_copy(lane=expr(lane), warp=expr(warp)) == TRUE
        for i in range(rows.registers)
    ]
    assert sorted(firsts) == list(range(layout.span("m")))


@pytest.mark.parametrize("grain", [2, 4, 16])
def test_a_coarse_layout_finds_each_elements_run(rng, grain):
    layout = Layout(draw_digits(rng, (2, 4)))
    coarse = layout.coarsen({"n": grain})
    for thread, elements in holdings(layout).items():
        blocks = [(m, n // grain) for m, n in holdings(coarse)[thread]]
        assert len(blocks) == len(set(blocks))
        for m, n in elements:
            assert blocks[coarse.index(REG, {"m": expr(m), "n": expr(n)}).low] == (m, n // grain)


def test_a_permutation_renumbers_one_axis(rng):
    layout = Layout(draw_digits(rng, (2, 4)))
    order = draw_digits(rng, (2,), (REG,), ("n",), layout.span("n").bit_length() - 1)
    expected = {place: (m, table(order)[n, 0, 0][1]) for place, (m, n) in table(layout.digits).items()}
    assert table(layout.permute(Layout(order)).digits) == expected


def test_sorting_registers_moves_nothing_between_threads(rng):
    layout = Layout(draw_digits(rng))
    by_rows = layout.sort_registers(lambda digit: digit.weight * (1 if digit.axis == "n" else 10_000))
    assert holdings(by_rows) == {thread: sorted(elements) for thread, elements in holdings(layout).items()}


@pytest.mark.parametrize("count", [1, 2, 6, 8, 1024])
def test_taking_digits_loses_none(rng, count):
    digits = draw_digits(rng)
    taken, rest = take(digits, count)
    assert count % volume(taken) == 0
    assert table(taken + rest) == table(digits)
    assert not rest or volume(taken) >= math.gcd(digits[0].extent, count)


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
def test_a_swizzle_is_the_hardwares_and_spreads_eight_rows_over_all_banks(swizzle):
    columns = swizzle // 2
    bits = Layout(packed([Digit("n", 1, columns, BIT, 1), Digit("m", 1, 24, BIT, 1)], BIT, 16))
    shared = SharedLayout(bits, 24 * swizzle, swizzle)
    offsets = {(m, n): shared.offset({"m": expr(m), "n": expr(n)}).low for m in range(24) for n in range(columns)}
    for (m, n), offset in offsets.items():
        plain = m * swizzle + 2 * n
        assert offset == plain ^ (plain >> 3 & swizzle - 16)
    for first, n in itertools.product(range(0, 24, 8), range(0, columns, 8)):
        assert len({offsets[first + m, n] % 128 // 16 for m in range(8)}) == 8
