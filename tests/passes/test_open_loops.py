"""Loops whose extent the kernel loads or computes, in the interpreter and on every target."""

import math

import pytest
import torch

import tilewright as tw
from tests.support.calls import BF16, WAYS, Call, draw, expect
from tests.support.operands import poisoned

PAGE = 16


@tw.kernel
def attend(q, k, v, pages, lens, o):
    """k and v are (sequences, length, depth), or with `pages` (all pages, PAGE, depth)."""
    for b, i in tw.grid(tw.each(q.shape[0]), q.shape[1]):
        query = q[b, i, :]
        top, total, acc = tw.full(i, value=-math.inf), tw.zeros(i), tw.zeros(i, q.shape[2])
        for j in tw.loop(lens[b]):
            at = (b, j) if pages is None else (pages[b, j.index // PAGE], j.index % PAGE)
            score = query @ k[*at, :].T / 8
            new_top = tw.maximum(top, score.max(1))
            p, decay = tw.exp(score - new_top[:, None]), tw.exp(top - new_top)
            total = total * decay + p.sum(1)
            acc = acc * decay[:, None] + p.to(v.dtype) @ v[*at, :]
            top = new_top
        o[b, i, :] = acc / tw.maximum(total, 1e-30)[:, None]


def attention(is_paged, lens=(150, 0, 1, 128), queries=20):
    """Whatever lies past a sequence's length is NaN."""
    count, longest = len(lens), -(-max(lens) // PAGE) * PAGE
    (q, k, v), exact = draw(*(((count, rows, 64), BF16) for rows in (queries, longest, longest)))
    pages, wanted = None, []
    for b, n in enumerate(lens):
        k[b, n:] = v[b, n:] = math.nan
        p = (exact[0][b] @ exact[1][b, :n].T / 8).softmax(1)
        wanted.append(torch.stack([p @ exact[2][b, :n], p @ exact[2][b, :n].abs()]))
    if is_paged:
        k, v = (x.reshape(-1, PAGE, 64).flip(0) for x in (k, v))
        pages = torch.arange(len(k), dtype=torch.int32).flip(0).view(count, -1)
    arguments = [q, k, v, pages, torch.tensor(lens, dtype=torch.int32), poisoned(q.shape)]
    return Call(attend, arguments, lambda *arguments: expect(arguments[-1], *torch.stack(wanted, 1), 2**-8))


@tw.kernel
def prefixes(x, lens, y, totals):
    for b in tw.grid(tw.each(x.shape[0])):
        total, trips = 0.0, 0
        for j in tw.loop(lens[b]):
            y[b, j] = x[b, j]
            total += (x[b, j] + 1).sum()
        for t in tw.loop(tw.each(lens[b] // 8 + b)):
            total += x[b, t]
            trips += 1
        totals[b, 0], totals[b, 1] = total, trips


def prefix_sums():
    """Lengths that are negative, that wrap to a positive int32, and that pass the tensor's end."""
    lens, x = [37, 0, -3, 5 - 2**32, 90, 72], torch.arange(6.0 * 72).view(6, 72)

    def check(x, _, y, totals):
        for b, n in enumerate(lens):
            n, trips = max(n, 0), max(n // 8 + b, 0)
            assert torch.equal(y[b, :n], x[b, :n]) and y[b, n:].isnan().all()
            assert totals[b].tolist() == [x[b, :n].sum() + n + x[b, :trips].sum(), trips]

    return Call(prefixes, [x, torch.tensor(lens), poisoned(x.shape), poisoned((6, 2))], check)


@tw.kernel
def shortened(a, b, length, c):
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(length[0]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


def product(length=141, kind=BF16):
    inputs, (x, y) = draw(((20, 256), kind), ((40, 256), kind))
    x, y, arguments = x[:, :length], y[:, :length], [*inputs, torch.tensor([length]), poisoned((20, 40))]
    return Call(shortened, arguments, lambda *arguments: expect(arguments[-1], x @ y.T, x.abs() @ y.abs().T))


CASES = {
    "attention": lambda: attention(False),
    "paged attention": lambda: attention(True),
    "prefixes": prefix_sums,
    "product": product,
}


@pytest.mark.parametrize("way", ["interpreter", *WAYS])
@pytest.mark.parametrize("name", CASES)
def test_a_call_agrees_with_torch(name, way):
    CASES[name]().run(way)


@pytest.mark.parametrize("form", [tw.NVFP4, tw.MXFP4], ids=["nvfp4", "mxfp4"])
def test_codes_that_are_loaded_one_by_one_reach_shared_memory_in_pairs(form):
    product(141, form).run("sm_100a")


def test_a_grid_takes_no_such_extent():
    @tw.kernel
    def clear(lens, y):
        for m in tw.grid(lens[0]):
            y[m] = 0

    with pytest.raises(tw.LanguageError, match=r"with a tw\.loop inside the grid"):
        clear(torch.tensor([3]), torch.ones(3))
