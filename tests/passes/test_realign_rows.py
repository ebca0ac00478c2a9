"""Rows at odd addresses, or of odd lengths, keep their wide accesses."""

import random

import pytest
import torch

import tilewright as tw
from tests.support import odd_rows
from tests.support.calls import BF16, F32, WAYS
from tests.support.odd_rows import CALLS
from tilewright.ir.thread import Instruction, statements


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CALLS)
def test_they_are_right(name, way):
    CALLS[name]().run(way)


@pytest.mark.parametrize("seed", range(12))
def test_any_length_view_and_split_is_right(seed):
    draw, views = random.Random(seed), ["contiguous", "padded", "misaligned"]
    n, kinds = draw.choice([1, 3, 9, 31, 33, 127, 255, 300]), draw.choices([BF16, F32], k=2)
    schedule = {"m": 1, "n": draw.choice([32, 256]), "warps": 1, "split_k": draw.choice([1, 1, 4]), "realign": True}
    odd_rows.losses(9, n, *kinds, *draw.choices(views, k=2)).run("sm_90a", **schedule)


@pytest.mark.parametrize("name", ["two passes", "in place", "a whole axis of bytes", "a vector"])
def test_their_loads_are_wide(name):
    tiles = {"in place": {"n": 256}, "a vector": {"i": 256}}.get(name, {})  # enough for every lane of a warp
    function, *_ = CALLS[name]().lower("sm_90a", **tiles).functions
    steps = (step for step in statements(function.body) if isinstance(step, Instruction))
    assert 16 in [step.attrs["nbytes"] for step in steps if step.name == "load_global"]


def test_equal_rows_get_equal_bits_under_batch_invariance():
    x = torch.randn(2311, generator=torch.Generator().manual_seed(0)).repeat(8, 1)
    loss, gradient = torch.empty(8), torch.empty_like(x)
    with tw.set_batch_invariant(True):
        odd_rows.cross_entropy.simulate("sm_90a", x, torch.zeros(8, dtype=torch.int64), loss, gradient)
    assert (loss == loss[0]).all() and (gradient == gradient[0]).all()


@tw.kernel
def transpose(x, y):
    for m, n in tw.grid(*x.shape):
        y[n, m] = x[m, n].T


@tw.kernel
def column_sums(x, y):
    for m, n in tw.grid(*x.shape):
        y.at[n].add(x[m, n].sum(0))


@pytest.mark.parametrize(("kernel", "result"), [(transpose, (4097, 4099)), (column_sums, (4097,))])
def test_a_kernel_that_works_across_rows_keeps_tiles_of_several(kernel, result):
    arguments = torch.empty(4099, 4097, device="meta"), torch.empty(result, device="meta")
    assert min(kernel._plan("sm_90a", arguments, {})[1].plan.schedule.tiles.values()) >= 8


def test_rows_may_be_cut_into_segments():
    @tw.kernel
    def below_the_best_of_four(x, y):
        for m in tw.grid(x.shape[0]):
            sums = x[m, :].sum(1).reshape(-1, 4)
            y[m] = (sums - sums.max(1)[:, None]).reshape(m)

    x, y = torch.randint(99, (8, 1027), generator=torch.Generator().manual_seed(0)).float(), torch.full((8,), 7.0)
    below_the_best_of_four.simulate("sm_90a", x, y)
    sums = x.sum(1).view(2, 4)
    assert torch.equal(y, (sums - sums.amax(1, keepdim=True)).flatten())
