"""Run-time loops and branches agree with Python's own, and Python that can't be traced is refused at its line."""

import random
import types

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.language.tracing import assert_refused, run, traced
from tests.support import kernels
from tilewright.ir.ops import Branch, Dot, Grid, Loop, Store

X = torch.arange(70.0).view(7, 10) % 13 - 6
CALLS = 0


def test_numbers_and_growing_values_are_carried():
    def kernel(x, y):
        for m in tw.grid(x.shape[0]):
            total, count, scale, last = 0, 0, 1, x[m, 0].to(torch.bfloat16)
            for k in tw.loop(tw.each(x.shape[1])):
                total, count, scale, last = total + x[m, k] * scale, count + 1, scale / 2, last + 0.001
            y[m, 0], y[m, 1], y[m, 2] = total, count, last

    run(kernel, X, y := torch.zeros(7, 3))
    expected = [X @ 0.5 ** torch.arange(10.0), torch.full((7,), 10.0), X[:, 0] + 0.01]
    torch.testing.assert_close(y, torch.stack(expected, 1))


def test_a_value_that_changes_only_on_the_second_iteration_is_carried():
    def kernel(y, count):
        for i in tw.grid(1):
            older = old = new = 1
            for _ in tw.loop(tw.each(count)):
                older, old, new = old, new, new + older
            y[i] = older

    for count, expected in enumerate([1, 1, 1, 2, 3, 4, 6, 9]):
        run(kernel, y := torch.zeros(1), count)
        assert y.item() == expected


def test_rebound_containers_are_carried():
    def kernel(x, y):
        for m in tw.grid(x.shape[0]):
            accumulators, best = [tw.zeros(m)] * 2, {"value": -99.0, "label": "best"}
            for k in tw.loop(x.shape[1]):
                accumulators = [total + (x[m, k] ** power).sum(1) for power, total in enumerate(accumulators, 1)]
                best = {"value": tw.maximum(best["value"], x[m, k].max(1)), "label": best["label"]}
            for column, tile in enumerate([*accumulators, best["value"]]):
                y[m, column] = tile

    run(kernel, X, y := torch.zeros(7, 3))
    assert torch.equal(y, torch.stack([X.sum(1), X.square().sum(1), X.amax(1)], 1))


def test_only_what_is_needed_is_carried():
    def kernel(x, y):
        for m in tw.grid(x.shape[0]):
            total, tile, unused, fixed = tw.zeros(m), x[m, 0], tw.zeros(m), x[m, 1]
            for k in tw.loop(x.shape[1]):
                tile = x[m, k]
                for _ in range(2):
                    total += tile.sum(1)
                unused += total
                if y is None:
                    fixed = total
            y[m] = total + fixed

    (loop,) = traced(kernel, X, y := torch.zeros(7))[0].body.find(Loop)
    assert [result.name for result in loop.results] == ["total"]
    run(kernel, X, y)
    assert torch.equal(y, 2 * X.sum(1) + X[:, 1])


def row_sum(x, m, *, square):
    total = 0.0
    for k in tw.loop(x.shape[1]):
        tile = x[m, k]
        if square:
            tile *= tile
        total += tile.sum(1)
    return total


class Summer:
    def __init__(self):
        self.__factor = 2

    def total(self, x, m, square):
        return self.__factor * row_sum(x, m, square=square)


@pytest.mark.parametrize("square", [False, True])
def test_helpers_and_methods_may_loop_and_branch(square):
    summer = Summer()

    def kernel(x, y, square):
        def plain(m):
            return row_sum(x, m, square=False)

        for m in tw.grid(x.shape[0]):
            y[m] = summer.total(x, m, square) - plain(m)

    run(kernel, X, y := torch.zeros(7), square)
    assert torch.equal(y, 2 * (X * X if square else X).sum(1) - X.sum(1))


def test_compile_time_control_flow_is_ordinary_python():
    def kernel(y, *, stop):
        total = 0
        for i in range(10):
            if i % 2:
                continue
            if i == stop:
                break
            total += i
        else:
            total = -total
        for m in tw.grid(y.shape[0]):
            y[m] = total

    for stop, expected in (6, 6), (5, -20):
        run(kernel, y := torch.zeros(1), stop=stop)
        assert y.item() == expected


def test_what_precedes_the_grids_moves_inside_them():
    def kernel(x, ends, y):
        first = x[0, :]
        for g, m in tw.grid(tw.ragged(x.shape[0], ends)):
            y[m, :] = x[m, :] - first + g

    arguments = X, torch.tensor([2, 7]), (y := torch.zeros(7, 10))
    (outer,) = traced(kernel, *arguments)[0].body.ops
    *scalars, inner = outer.blocks[0].ops
    assert isinstance(inner, Grid) and not any(result.axes for op in scalars for result in op.results)
    run(kernel, *arguments)
    assert torch.equal(y, X - X[0] + (torch.arange(7) >= 2)[:, None])


def test_ragged_ranges_anywhere_in_a_grid():
    def along_n(x, ends, y):
        for m, (g, n) in tw.grid(x.shape[0], tw.ragged(x.shape[1], ends)):
            y[m, n] = x[m, n] * g

    def last_group(x, ends, y):
        for m, n in tw.grid(x.shape[0], tw.ragged(x.shape[1], ends)[-1]):
            y[m, n] = x[m, n] * 2

    def by_numpys_integer(x, ends, y):
        for m, n in tw.grid(x.shape[0], tw.ragged(x.shape[1], ends)[np.int64(-1)]):
            y[m, n] = x[m, n] * 2

    for kernel in along_n, last_group, by_numpys_integer:
        run(kernel, X, torch.tensor([3, 3, 9]), y := torch.zeros(7, 10))
        assert torch.equal(y, X * torch.tensor([0] * 3 + [2] * 6 + [0]))


def test_lists_by_constant_and_by_loaded_position():
    def kernel(xs, choice, y):
        for i, n in tw.grid(tw.each(y.shape[0]), y.shape[1]):
            y[i, n] = xs[choice[i]][n] + xs[-1][n] + sum(x[0] for x in xs)

    run(kernel, [X[0], X.T.contiguous()[:, 1], X[2]], torch.tensor([1, 0, 7, -1]), y := torch.zeros(4, 10))
    assert torch.equal(y, X[[1, 0, 2, 0]] + X[2] + X[:3, 0].sum())


def test_names_and_lines_are_the_authors():
    program, _ = traced(kernels.gemm, X, X, torch.zeros(7, 7), 1.0, 1.0)
    first = program.location.line
    found = {op.name: op.location.line - first for op in program.body.find(Grid, Loop, Dot, Branch, Store)}
    assert found == {"grid": 3, "loop": 5, "dot": 6, "branch": 8, "store": 10}
    assert [axis.name for axis in program.body.ops[0].axes] == ["m", "n"]
    assert {value.name for value in program.body.definitions()} == {"acc", "alpha", "beta", None}


def random_block(draw, depth):
    def operand():
        return draw.choice(["a", "b", "c", "p", "1", "3", "x[m]"])

    lines = []
    for _ in range(draw.randint(1, 3)):
        kind = draw.choice(["=", "=", "swap", "if", "loop", "range"][: 6 if depth else 3])
        if kind == "=":
            lines.append(f"{draw.choice('abc')} = ({operand()} {draw.choice('+-*')} {operand()}) % 101")
        elif kind == "swap":
            lines.append(f"{', '.join(draw.sample('abc', 2))} = {operand()}, {operand()}")
        else:
            heads = {
                "if": [f"if p > {draw.randint(0, 3)}:", "elif q:", "else:"][: draw.randint(1, 3)],
                "loop": [f"for _ in tw.loop(tw.each({draw.choice('pq2')})):"],
                "range": ["for _ in range(2):"],
            }
            for head in heads[kind]:
                lines += [head, *(f" {line}" for line in random_block(draw, depth - 1))]
    return lines


@pytest.mark.parametrize("seed", range(40))
def test_random_control_flow_agrees_with_python(seed, tmp_path):
    body = ["a, b, c = 0, 1, x[m]", *random_block(random.Random(seed), 3), "y[m] = a + 101 * b + 10201 * c"]
    source = "def kernel(x, y, p, q):\n for m in tw.grid(x.shape[0]):\n" + "".join(f"  {line}\n" for line in body)
    (path := tmp_path / "kernel.py").write_text(source)
    ours, plain = {"tw": tw}, {"tw": types.SimpleNamespace(grid=range, loop=range, each=int)}
    for space in ours, plain:
        exec(compile(source, path, "exec"), space)
    x = torch.arange(5) * 7
    for p, q in (0, 0), (1, 2), (3, 1):
        run(ours["kernel"], x, y := torch.zeros_like(x), p, q)
        plain["kernel"](x, expected := torch.zeros_like(x), p, q)
        assert torch.equal(y, expected), source


REFUSED = []


def refused(match):
    return lambda function: REFUSED.append(pytest.param(function, match, id=function.__name__))


@refused("`break` can't be used in the tw.loop")
def break_in_a_loop(x, y, p):
    for _ in tw.grid(1):
        for _ in tw.loop(9):
            break  # here


@refused("`continue` can't be used in the run-time `if`")
def continue_under_a_branch(x, y, p):
    for _ in tw.grid(1):
        for _ in range(2):
            if p:
                continue  # here


@refused("`return`")
def early_return(x, y, p):
    if p > 0:
        return  # here


@refused("`else`")
def loop_else(x, y, p):
    for _ in tw.loop(9):
        pass
    else:
        y[0] = p  # here


@refused("can't decide while")
def while_loop(x, y, p):
    while p > 0:  # here
        p -= 1


@refused("can't decide")
def boolean_operator(x, y, p):
    if p > 0 and p < 3:  # here
        pass


@refused("can't decide")
def ternary(x, y, p):
    y[0] = 1 if x.shape[0] else 2  # here


@refused("known only at run time")
def range_of_a_size(x, y, p):
    for _ in range(x.shape[0]):  # here
        pass


@refused("tests a tile of")
def branch_on_a_tile(x, y, p):
    for m in tw.grid(7):
        if y[m] > 0:  # here
            pass


@refused("accumulators is changed in place")
def list_item(x, y, p):
    for m in tw.grid(7):
        accumulators = [tw.zeros(m)]
        for _ in tw.loop(9):
            accumulators[0] += 1  # here


@refused("state is changed in place")
def attribute(x, y, p):
    state = types.SimpleNamespace(value=p)
    if p:
        state.value = p + 1  # here


@refused("counts is changed in place")
def counter_in_a_dict(x, y, p):
    counts = {"iterations": 0}
    for _ in tw.loop(9):  # here
        counts["iterations"] += 1


@refused("is changed in place, or as a global or nonlocal")
def nonlocal_in_a_helper(x, y, p):
    def bump():
        nonlocal p
        p = p + 1  # here

    for _ in tw.loop(9):
        bump()


@refused("CALLS is changed")
def global_counter(x, y, p):
    global CALLS
    for _ in tw.loop(9):  # here
        CALLS += 1


@refused("last is set only inside the tw.loop")
def value_after_its_loop(x, y, p):
    for m in tw.grid(7):
        for k in tw.loop(10):
            last = x[m, k].sum(1)
        y[m] = last  # here


@refused("k is set only inside the tw.loop")
def variable_after_its_loop(x, y, p):
    for m in tw.grid(7):
        for k in tw.loop(10):
            y[m] = x[m, k].sum(1)
        y[m] = x[m, k].sum(1)  # here


@refused("value is set in only one branch")
def value_after_its_branch(x, y, p):
    for m in tw.grid(7):
        if p:
            value = 1
        y[m] = value  # here


@refused("source differs between the branches")
def tensor_chosen_by_a_branch(x, y, p):
    source = x
    if p:
        source = y
    source[0]  # here


@refused("total can't be carried .* own axis k")
def carrying_the_loops_axis(x, y, p):
    for m in tw.grid(7):
        total = 0
        for k in tw.loop(10):
            total += x[m, k]  # here


@refused("best can't be carried .* from None")
def first_trip_flag(x, y, p):
    best = None
    for k in tw.loop(7):
        if best is None:  # here
            best = y[k].max()


@refused("total is set both before and inside the tw.grid")
def carrying_in_a_grid(x, y, p):
    total = 0
    for m in tw.grid(7):
        total += y[m].sum()  # here


@refused("second tw.grid")
def two_grids(x, y, p):
    for m in tw.grid(7):
        y[m] = 0
    for m in tw.grid(7):  # here
        y[m] = 1


@refused("can't be inside a run-time loop")
def grid_in_a_branch(x, y, p):
    if p:
        for m in tw.grid(7):  # here
            y[m] = 1


@refused("all tw.each")
def grid_in_a_tiled_grid(x, y, p):
    for m in tw.grid(7):
        for _ in tw.grid(10):  # here
            y[m] = 1


@refused("outside the grid")
def store_outside_the_grid(x, y, p):
    y[0] = 1  # here


@refused("outside the innermost grid")
def store_in_an_outer_grid(x, y, p):
    for g in tw.grid(tw.each(7)):
        for n in tw.grid(10):
            x[g, n] = 1
        y[g] = 1  # here


@refused("reads y before a grid that writes")
def read_before_the_grid(x, y, p):
    first = y[0]  # here
    for m in tw.grid(7):
        y[m] = y[m] / first


@refused("can't be named stages")
def reserved_name(x, y, p):
    for stages in tw.grid(7):  # here
        y[stages] = 1


@refused("only as what a `for` statement runs over")
def comprehension(x, y, p):
    sum(y[k].sum() for k in tw.loop(7))  # here


@refused("KeyError")
def pythons_own_error(x, y, p):
    {}["missing"]  # here


@refused("can't call the kernel copy")
def nested_kernel(x, y, p):
    kernels.copy(x, x)  # here


@pytest.mark.parametrize(("function", "match"), REFUSED)
def test_refused(function, match):
    assert_refused(function, X.clone(), torch.zeros(7), 1, match=match)


def test_a_generator_cannot_hide_a_loop():
    def tiles(y):
        for k in tw.loop(7):
            yield y[k]  # here

    def kernel(y):
        for _ in tiles(y):
            pass

    assert_refused(kernel, torch.zeros(7), match="`yield`", within=tiles)


def test_a_kernel_needs_a_grid_and_returns_nothing():
    def idle(y):  # here
        pass

    def returning(y):  # here
        return y[0]

    assert_refused(idle, torch.zeros(7), match="runs no tw.grid")
    assert_refused(returning, torch.zeros(7), match="returns a value")
    with pytest.raises(tw.LanguageError, match="no kernel is running"):
        tw.zeros(4)


def test_a_starred_target_takes_any_rank():
    def kernel(x, y):
        *leading, rows, columns = x.shape
        for *batch, m, n in tw.grid(*map(tw.each, leading), rows, columns):
            y[*batch, m, n] = x[*batch, m, n] + sum(batch)

    for x, names in (X, ["m", "n"]), (X.view(1, 2, 5, 7), ["batch0", "batch1", "m", "n"]):
        run(kernel, x, y := torch.zeros_like(x))
        assert torch.equal(y, x if x.ndim == 2 else x + torch.arange(2)[:, None, None])
        assert [axis.name for axis in traced(kernel, x, y)[0].body.find(Grid)[0].axes] == names


def test_an_unused_tensors_name_may_be_given_to_a_tile_before_the_grid():
    def kernel(scale, y, *, is_scaled):
        scale = scale[0] if is_scaled else tw.full(value=1.0)
        for m in tw.grid(*y.shape):
            y[m] = scale

    run(kernel, torch.zeros(1), y := torch.zeros(3), is_scaled=False)
    assert y.tolist() == [1, 1, 1]
