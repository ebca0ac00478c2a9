"""A second pass over a row runs backwards, unless the order of its iterations shows."""

import re

import pytest
import torch

import tilewright as tw
from tests.support.calls import WAYS, Call, expect
from tests.support.operands import poisoned


@tw.kernel
def two_passes(x, y, *, second):
    for m in tw.grid(x.shape[0]):
        total = tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            total += x[m, n].sum(1)
        second(x, y, m, total)


def shifted(x, y, m, total):
    for n in tw.loop(x.shape[1]):
        y[m, n] = x[m, n] - total[:, None] + n.index[None, :]


def running_sums(x, y, m, total):
    for n in tw.loop(x.shape[1]):
        y[m, n] = x[m, n].cumsum(1) - total[:, None]


def last_write_wins(x, y, m, total):
    for j in tw.loop(tw.each(x.shape[1])):
        y[m, j // 2] = x[m, j] - total


def from_the_one_before(x, y, m, total):
    for j in tw.loop(tw.each(x.shape[1])):
        y[m, j] = y[m, j - 1] + x[m, j] - total


def call(second, reference, n):
    x = torch.randint(-9, 9, (3, n), generator=torch.Generator().manual_seed(n)).float()
    wanted = reference(x.double(), x.double().sum(1, keepdim=True))
    return Call(two_passes, [x, poisoned(wanted.shape)], lambda _, y: expect(y, wanted), {"second": second})


def runs_backwards(own, arch):
    return any("runs backwards" in line for line in own.choices(arch, n=32, split_k=1))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("n", [64, 75])
def test_a_pass_that_only_stores_runs_backwards(n, way):
    own = call(shifted, lambda x, total: x - total + torch.arange(n), n)
    assert runs_backwards(own, way.split()[0])
    own.run(way, n=32, split_k=1)


@pytest.mark.parametrize(
    ("second", "reference"),
    [
        (running_sums, lambda x, total: x.cumsum(1) - total),
        (last_write_wins, lambda x, total: x[:, 1::2] - total),
        (from_the_one_before, lambda x, total: (x - total).cumsum(1)),
    ],
)
def test_one_whose_order_shows_does_not(second, reference):
    own = call(second, reference, 40)
    assert not runs_backwards(own, "sm_90a")
    own.run("sm_90a", n=32, split_k=1)


@tw.kernel
def normalized_twice(x, w, y, z):
    for m in tw.grid(x.shape[0]):
        top, total = tw.full(m, value=-1e30), tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            new = tw.maximum(top, x[m, n].max(1))
            total = total * tw.exp(top - new) + tw.exp(x[m, n] - new[:, None]).sum(1)
            top = new
        for n in tw.loop(x.shape[1]):
            y[m, n] = tw.exp(x[m, n] - top[:, None]) / total[:, None] * w[n][None, :]
        if z is not None:
            for n in tw.loop(x.shape[1]):
                z[m, n] = x[m, n] - top[:, None]


def softmaxes(n, *, again):
    generator = torch.Generator().manual_seed(n)
    x, w = torch.randn(3, n, generator=generator), torch.randn(n, generator=generator)

    def check(x, w, y, z):
        torch.testing.assert_close(y, (x.double().softmax(1) * w).float())
        assert z is None or torch.equal(z, x - x.amax(1, keepdim=True))

    return Call(normalized_twice, [x, w, poisoned(x.shape), poisoned(x.shape) if again else None], check)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("n", [512, 1028, 1301])
def test_prefetches_of_a_first_pass_stay_within_the_row(n, way):
    own, schedule = softmaxes(n, again=False), {"m": 1, "n": 512, "warps": 2, "split_k": 1}
    source = own.source(way.split()[0], **schedule)
    assert ("prefetch_global(" in source) != ("tdm_load" in source)  # an engine runs ahead by itself
    own.run(way, **schedule)


@pytest.mark.parametrize("again", [False, True])
def test_only_what_nothing_reads_again_is_marked_to_leave_the_cache(again):
    source = softmaxes(2048, again=again).source("sm_90a", m=1, n=512, warps=2, split_k=1)
    assert re.findall(r"_last\(\s*([xw])_at", source) == ["x"] * (not again)
