"""Loops over single indices may carry anything. Neither loading ahead nor splitting may change what they compute."""

import functools
import math
import random

import pytest
import torch

import tilewright as tw
from tests.idioms.calls import I32, expecting, integers
from tests.support.calls import BF16, WAYS, Call
from tests.support.devices import to_device
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.ir.ops import Loop
from tilewright.ir.planned_ops import CrossThreadReduce

SEEDS = 40
# Each takes the namespace (tw or torch), the old value, a term, and another value that the loop carries.
UPDATES = {
    "sum": lambda on, old, term, other: old + term,
    "difference": lambda on, old, term, other: old - term,
    "maximum": lambda on, old, term, other: on.maximum(old, term),
    "minimum by choice": lambda on, old, term, other: on.where(term < old, term, old),
    "sum of another": lambda on, old, term, other: old + on.minimum(abs(other), abs(term) + 20),
    "distance to another": lambda on, old, term, other: on.maximum(old, other - term),
    "count of records": lambda on, old, term, other: old + on.where(term >= other, 1, 0),
    "chosen by another": lambda on, old, term, other: on.where(other < term, 2 * term, old),
    "alternating": lambda on, old, term, other: term - old,
    "latest": lambda on, old, term, other: term,
}
TERMS = "row", "shifted row", "gathered row", "scaled row"


def advance(on, state, terms, recipe):
    state = list(state)
    for i, (update, term, other) in enumerate(recipe):
        state[i] = UPDATES[update](on, state[i], terms[term], state[other])
    return state


@tw.kernel
def recurrence(x, ids, lengths, history, finals, *, recipe, is_loaded, keeps_history, trips):
    for b, n in tw.grid(tw.each(x.shape[0]), x.shape[2]):
        state = [tw.full(n, value=i - 1.0) for i in range(len(recipe))]
        for _ in tw.loop(tw.each(trips)) if trips > 1 else [0]:
            for t in tw.loop(tw.each(lengths[b] if is_loaded else x.shape[1])):
                loaded = x[b, t, n], x[b, t.index - 1, n], x[b, ids[t], n], x[b, t, n] * (ids[t] % 3)
                state = advance(tw, state, dict(zip(TERMS, loaded)), recipe)
                if keeps_history:
                    history[b, t, n] = state[-1]
        for i, value in enumerate(state):
            finals[i, b, n] = value


def drawn(seed, *, is_plain=False):
    """A call on small whole numbers, whose sums are exact in any order; and constraints for it.

    If it `is_plain`, nothing but its two updates can stand in the way of a split.
    """
    rng = random.Random(seed)
    length, width, names = rng.choice((1, 3, 8, 9, 21, 32)), rng.choice((1, 7, 64, 100)), [*UPDATES]
    # Every update in turn follows each of the plain folds, which come first.
    updates = [names[seed // len(names) % 4], names[seed % len(names)], *rng.choices(names, k=rng.random() < 0.3)]
    count = len(updates := updates[: 2 if is_plain else None])
    recipe = tuple((update, rng.choice(TERMS), rng.randrange(i or count)) for i, update in enumerate(updates))
    is_loaded, keeps_history, trips = rng.random() < 0.3, rng.random() < 0.3, rng.choice((1, 1, 2))
    if is_plain:
        length, keeps_history, trips = length + 8, False, trips if updates[1] in names[:4] else 1
    x = integers(-9, 10, 3, length, width, dtype=rng.choice((BF16, torch.float32, torch.int8)), seed=seed)
    ids, lengths = integers(-1, length + 1, length, seed=seed), torch.tensor([0, length, length // 2], dtype=I32)
    history, finals = torch.full(x.shape, 77.0), torch.empty(count, 3, width)
    arguments = [x, ids, lengths, history.clone(), poisoned(finals.shape)]
    for b in range(3):
        rows = torch.cat([x[b].float(), torch.zeros(1, width)])  # a row outside is zero
        state = [torch.full((width,), i - 1.0) for i in range(count)]
        for t in [*range(lengths[b] if is_loaded else length)] * trips:
            loaded = rows[t], rows[t - 1], rows[ids[t]], rows[t] * (ids[t] % 3)
            state = advance(torch, state, dict(zip(TERMS, loaded)), recipe)
            history[b, t] = state[-1] if keeps_history else 77
        finals[:, b] = torch.stack(state)
    constants = {"recipe": recipe, "is_loaded": is_loaded, "keeps_history": keeps_history, "trips": trips}
    constraints = {"unroll": rng.choice((2, 3, 4, 8))} if rng.random() < 0.7 else {}
    return expecting(recurrence, arguments, {3: history, 4: finals}, **constants), constraints


def can_split(call, arch):
    try:
        return bool(call.plan(arch, split_k=3))
    except tw.ScheduleError:
        return False


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_drawn_recurrence_is_right_whole_and_split(seed):
    way, (call, constraints) = WAYS[seed % len(WAYS)], drawn(seed)
    call.run(way, **constraints)
    for call, constraints in drawn(seed), drawn(seed, is_plain=True):
        if can_split(call, way.split()[0]):
            call.run(way, **constraints, split_k=3)


def test_the_seeds_draw_loops_that_are_unrolled_and_split_and_neither():
    plans = [call.plan("sm_90a", **constraints) for call, constraints in map(drawn, range(SEEDS))]
    assert sum(any(op.unroll > 1 for op in plan.main.body.find(Loop)) for plan in plans) >= SEEDS / 2
    split = [call for seed in range(SEEDS) if can_split(call := drawn(seed, is_plain=True)[0], "sm_90a")]
    assert SEEDS / 4 <= len(split) <= SEEDS * 3 / 4 and any(call.constants["trips"] > 1 for call in split)


@tw.kernel
def drawdowns(x, totals, worst):
    for n in tw.grid(x.shape[1]):
        top, total, drop = tw.full(n, value=-math.inf), tw.zeros(n), tw.zeros(n)
        for t in tw.loop(tw.each(x.shape[0])):
            top = tw.maximum(top, x[t, n])
            total, drop = total + top, tw.maximum(drop, top - x[t, n])
        totals[n], worst[n] = total, drop


@pytest.mark.parametrize("arch", TESTED)
def test_a_fold_of_running_maxima_is_not_split(arch):
    x = integers(-999, 999, 300, 4, dtype=torch.float32)
    wanted = {1: x.cummax(0).values.sum(0), 2: (x.cummax(0).values - x).amax(0)}
    call = expecting(drawdowns, [x, poisoned((4,)), poisoned((4,))], wanted)
    call.run(arch)
    assert not can_split(call, arch)


@tw.kernel
def pass_on(x):
    """Each iteration loads what the one before it stored."""
    for n in tw.grid(x.shape[1]):
        for t in tw.loop(tw.each(x.shape[0] - 1)):
            x[t.index + 1, n] = x[t.index + 1, n] + x[t.index, n]


@tw.kernel
def follow(links, y, steps: int):
    for n in tw.grid(y.shape[0]):
        at = n.index
        for _ in tw.loop(tw.each(steps)):
            at = links[at]
        y[n] = at


@pytest.mark.parametrize("way", WAYS)
def test_a_load_waits_for_the_store_or_the_position_that_it_needs(way):
    x, links = integers(-9, 9, 19, 40, dtype=torch.float32), integers(0, 40, 40)
    expecting(pass_on, [x], {0: x.cumsum(0)}).run(way, unroll=4)
    reached = functools.reduce(lambda at, _: links[at], range(11), torch.arange(40))
    expecting(follow, [links, torch.zeros_like(links), 11], {1: reached}).run(way, unroll=4)


@tw.kernel
def decay(a, x, y):
    for b, n in tw.grid(tw.each(x.shape[0]), x.shape[2]):
        state = tw.zeros(n)
        for t in tw.loop(tw.each(x.shape[1])):
            y[b, t, n] = state = a[b, t, n] * state + x[b, t, n]


@pytest.mark.parametrize("arch", TESTED)
def test_a_long_recurrence_loads_ahead_by_default(arch):
    call = Call(decay, [torch.empty(8, 2048, 4096, dtype=BF16, device="meta") for _ in range(3)], None)
    assert any("iterations ahead" in text for text in call.choices(arch))
    assert not any("iterations ahead" in text for text in call.choices(arch, unroll=1))


@tw.kernel
def channel_statistics(x, sums, tops):
    for c in tw.grid(x.shape[1]):
        total, top = sums[c], tops[c]
        for b in tw.loop(tw.each(x.shape[0])):
            for p in tw.loop(x.shape[2]):
                total, top = total + x[b, c, p].sum(1), tw.maximum(top, x[b, c, p].max(1))
        sums[c], tops[c] = total, top


@pytest.mark.parametrize(("way", "parts"), [(way, (1, 3, 7)[i % 3]) for i, way in enumerate(WAYS)])
def test_threads_and_blocks_meet_only_after_a_nest_of_folds(way, parts):
    x, sums, tops = (integers(-99, 99, *shape, dtype=torch.float32) for shape in [(5, 6, 300), (6,), (6,)])
    x[:, 1], tops[2] = -200, 500
    wanted = {1: sums + x.sum((0, 2)), 2: tops.maximum(x.amax((0, 2)))}
    call, constraints = expecting(channel_statistics, [x, sums, tops], wanted), {"c": 2, "p": 128, "split_k": parts}
    outer, _ = call.plan(way.split()[0], **constraints).launches[0].body.find(Loop)
    assert not outer.blocks[0].find(CrossThreadReduce)
    call.run(way, **constraints)


def test_the_cases_build():
    for call, constraints in map(drawn, range(4)):
        assert call.scheduled("sm_90a", **constraints).build("sm_90a", *call.arguments, **call.constants).launches


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_on_the_device(seed):
    call, constraints = drawn(seed)
    call.scheduled("sm_90a", **constraints)(*(arguments := to_device(call.arguments, "cuda")), **call.constants)
    call.check(*to_device(arguments, "cpu"))
