"""A kernel past a limit is refused while it is traced, and one just within it still builds."""

import functools
import runpy

import pytest
import torch

import tilewright as tw
from tests.language.tracing import assert_refused, run, traced
from tilewright.language import limits


def chain(x, y, *, count):
    for m in tw.grid(*x.shape):
        y[m] = sum(x[m] * i for i in range(count))  # here


def unrolled(x, y, *, count):
    for m in tw.grid(*x.shape):
        for i in range(count):
            for _ in tw.loop(tw.each(2)):
                y[m] = x[m] + i  # here


def nest(x, y, *, count):
    def deeper(depth, value):
        if depth == count:
            return value + 1
        for _ in tw.loop(tw.each(2)):  # here
            value = deeper(depth + 1, value)
        return value

    for m in tw.grid(*x.shape):
        y[m] = deeper(0, x[m])


def copy_each(x, y):  # here
    for g in tw.grid(tw.each(len(x))):
        for m in tw.grid(x[g].shape[0]):
            y[g][m] = x[g][m]


def test_endless_unrolling_is_stopped():
    with pytest.raises(tw.LanguageError, match=r"test_limits.py:\d+: .* over 8192 operations.*\n.*tw\.loop"):
        run(unrolled, torch.ones(4), torch.zeros(4), count=10**12)


def test_the_traces_that_a_loop_discards_do_not_count():
    run(nest, torch.zeros(4), y := torch.zeros(4), count=limits.DEEPEST_NEST)
    assert y.tolist() == [2**limits.DEEPEST_NEST] * 4


def test_a_deeper_nest_is_refused():
    assert_refused(nest, torch.zeros(4), torch.zeros(4), count=100, match="inside 8 others")


def test_a_longer_chain_is_refused():
    assert_refused(chain, torch.zeros(4), torch.zeros(4), count=limits.LONGEST_CHAIN, match="chain of over 256")


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])  # one for each language
def test_the_longest_chain_builds(arch):
    kernel, count, y = tw.kernel(chain), limits.LONGEST_CHAIN - 2, torch.zeros(4)
    assert kernel.build(arch, torch.ones(4), y, count=count).launches
    kernel.simulate(arch, torch.ones(4), y, count=count)
    assert y.tolist() == [sum(range(count))] * 4


def test_a_longer_list_is_refused():
    x, y = (list(torch.zeros(limits.MOST_ITEMS + 1, 4)) for _ in range(2))
    assert_refused(copy_each, x, y, match="1025 items", kind=tw.ArgumentError)
    assert traced(copy_each, x[1:], y[1:])


def test_a_long_list_is_lowered_and_right():
    kernel, x = tw.kernel(copy_each), list(torch.rand(400, 4))
    assert "y_399" in kernel.source("sm_90a", x, list(torch.zeros(len(x), 4)))
    with pytest.raises(tw.ArgumentError, match="bytes of parameters"):
        kernel.source("gfx950", x, list(torch.zeros(len(x), 4)))
    kernel.simulate("gfx950", x[:40], y := list(torch.zeros(40, 4)))
    assert torch.equal(torch.stack(x[:40]), torch.stack(y))


def kernel_of(lines, folder):
    body = "".join(f"  {line}\n" for line in ["v, w = x[i], 0", *lines, "y[i] = v + w"])
    head = "import tilewright as tw\n@tw.kernel\ndef kernel(x, y, s, *, c=0):\n for i in tw.grid(x.shape[0]):\n"
    (path := folder / "kernel.py").write_text(head + body)
    return runpy.run_path(str(path))["kernel"]


def elifs(count, test="s == {}"):
    return [f"{'el' * bool(n)}if {test.format(n)}: v = v + {n + 1}" for n in range(count)]


def ifs(depth):
    return [line for n in range(depth) for line in (f"{' ' * n}if s > {n}:", f"{' ' * n} v = v + x[i]")]


@pytest.mark.parametrize("count", [8, 9, 10, 21])
def test_the_first_test_that_holds_chooses_the_branch(count, tmp_path):
    """The tests overlap, a name is set only in the branches, and some tests are compile-time ones or assign."""
    lines = []
    for n in range(count):
        lines += [f"{'el' * bool(n)}if (limit := s * 2) <= {2 * n}:", f" u, w = v * {n}, limit", f" y[i] = {n}"]
        lines += ["elif c:", " u = -1"] * (n % 4 == 3)
    kernel = kernel_of([*lines, "else:", " u = 0.5", "v = u + y[i]"], tmp_path)
    x = torch.rand(5)
    for s in range(-1, count + 1):
        n = max(s, 0)
        for call in kernel, functools.partial(kernel.simulate, "gfx950"):
            call(x, y := torch.full((5,), 7.0), s)
            torch.testing.assert_close(y, x * n + n + 2 * s if s < count else torch.full((5,), 7.5))


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
@pytest.mark.parametrize("lines", [elifs(70), ifs(limits.DEEPEST_BRANCH - 1)], ids=["chain", "nest"])
def test_a_long_chain_and_the_deepest_nest_build(lines, arch, tmp_path):
    kernel, x, y = kernel_of(lines, tmp_path), torch.ones(4), torch.zeros(4)
    assert kernel.build(arch, x, y, 40).launches
    kernel.simulate(arch, x, y, 39)
    assert y.tolist() == [41 if "elif" in lines[1] else 40] * 4


def test_the_longest_chain_is_traced_and_a_compile_time_one_has_no_limit(tmp_path):
    x, y, last = torch.zeros(1), torch.zeros(1), limits.MOST_BRANCHES - 1
    kernel_of(elifs(last + 1), tmp_path)(x, y, last)
    assert y.item() == last + 1
    kernel_of(elifs(1000, "c == {}"), tmp_path)(x, y, 0, c=999)
    assert y.item() == 1000


@pytest.mark.parametrize(
    ("lines", "match", "line"),
    [
        (elifs(1000), f"over {limits.MOST_BRANCHES} run-time tests", limits.MOST_BRANCHES),
        (ifs(95), f"inside {limits.DEEPEST_BRANCH} run-time", 2 * limits.DEEPEST_BRANCH - 2),
        (["def f(n):", " if s > n: f(n + 1)", "f(0)"], f"inside {limits.DEEPEST_BRANCH} run-time", 1),
        (["def f(): y[i] = 1; return s", *elifs(9), "elif f(): pass"], "can't store", 0),
    ],
    ids=["chain", "nest", "recursion", "store"],
)
def test_too_many_branches_are_refused(lines, match, line, tmp_path):
    with pytest.raises(tw.LanguageError, match=match) as caught:
        kernel_of(lines, tmp_path)(torch.ones(4), torch.zeros(4), 0)
    assert caught.value.location.line == 6 + line


def test_a_sum_over_many_loops_is_no_deeper_than_the_stack():
    @tw.kernel
    def loops(x, y):
        for m in tw.grid(y.shape[0]):
            total = tw.zeros(m)
            for _ in range(340):
                for n in tw.loop(x.shape[1]):
                    total += x[m, n].sum(1)
            y[m] = total

    loops.simulate("gfx950", torch.ones(1, 3), y := torch.empty(1))
    assert y == 1020
