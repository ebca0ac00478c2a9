"""A split loop that carries whole axes leaves more than one block can join, so a launch in between gathers it."""

import math

import pytest
import torch

import tilewright as tw
from tests.idioms import variants
from tests.idioms.calls import expecting, integers, normal
from tests.support.calls import BF16, WAYS, Call
from tests.support.devices import to_device
from tests.support.operands import poisoned
from tests.support.targets import TESTED


@tw.kernel
def pool(x, sums, tops, places, any_negative, counts):
    """It needs all of the sums in one block afterwards, and one of its values has no whole axis."""
    for b in tw.grid(tw.each(x.shape[0])):
        total, top, at = sums[b, :], tw.full(x.shape[2], value=97.0), tw.full(x.shape[2], value=-1)
        negative, count = at > 0, counts[b]
        for t in tw.loop(x.shape[1]):
            rows = x[b, t, :]
            best = rows.max(0)
            at = tw.where(best > top, rows.argmax(0), at)
            top, total = tw.maximum(top, best), total + rows.sum(0)
            negative, count = negative | (rows.min(0) < -98), count + (x[b, t, 0] > 0).sum(0)
        sums[b, :], tops[b, :], places[b, :], any_negative[b, :] = total - total.max(0), top, at, negative
        counts[b] = count


def pooled():
    x = integers(-99, 99, 2, 75, 1100, dtype=BF16)
    sums, counts = (integers(1, 99, *shape, dtype=torch.float32) for shape in [(2, 1100), (2,)])
    total, best = sums + x.float().sum(1), x.float().max(1)
    wanted = {1: total - total.amax(1, True), 2: best.values.clamp(min=97), 4: (x < -98).any(1)}
    wanted |= {3: best.indices.where(best.values > 97, -1), 5: counts + (x[..., 0] > 0).sum(1)}
    outputs = poisoned((2, 1100)), torch.full((2, 1100), -7), torch.ones(2, 1100, dtype=torch.bool)
    return expecting(pool, [x, sums, *outputs, counts], wanted), {"t": 4, "split_k": 23}


@tw.kernel
def weigh(scores, values, y, scale: float):
    """Each column of the scores is a softmax's, and may have nothing above -inf in most parts."""
    for b in tw.grid(tw.each(y.shape[0])):
        top, total = tw.full(y.shape[1], value=-math.inf), tw.zeros(y.shape[1])
        acc = tw.zeros(*y.shape[1:])
        for t in tw.loop(scores.shape[1]):
            new = tw.maximum(top, scores[b, t, :].max(0))
            shift = tw.where(new == -math.inf, 0, new)
            weights, decay = tw.exp((scores[b, t, :] - shift[None, :]) * scale), tw.exp((top - shift) * scale)
            acc = acc * decay[:, None] + (weights[:, :, None] * values[b, t, :][:, None, :]).sum(0)
            top, total = new, total * decay + weights.sum(0)
        y[b, :, :] = acc / total[:, None]


def weighed():
    scores, values = 40 * normal(2, 45, 24), normal(2, 45, 50, seed=1)
    scores[:, :40, 3] = -math.inf
    wanted = (scores.double() / 4).softmax(1).mT @ values.double()
    call = expecting(weigh, [scores, values, poisoned((2, 50, 24)).mT, 0.25], {2: wanted}, 2**-16)
    return call, {"t": 2, "split_k": 19}


@tw.kernel
def cross_product(x, y, product):
    for b in tw.grid(tw.each(x.shape[0])):
        acc = tw.zeros(*product.shape[1:])
        for t in tw.loop(x.shape[1]):
            acc += x[b, t, :].T @ y[b, t, :]
        product[b, :, :] = acc


def crossed():
    x, y = (integers(-9, 10, 1, 700, 64, dtype=BF16, seed=seed) for seed in (0, 1))
    wanted = {2: x.double().mT @ y.double()}
    return expecting(cross_product, [x, y, poisoned((1, 64, 64)).mT], wanted), {"t": 64, "split_k": 9}


CALLS = {"pool": pooled, "softmax": weighed, "matmul": crossed}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CALLS)
def test_the_gathered_parts_are_right(name, way):
    call, constraints = CALLS[name]()
    assert "gather_t" in [launch.name for launch in call.plan(way.split()[0], **constraints).launches]
    call.run(way, **constraints)


@tw.kernel
def mean_token(x, y):
    for b in tw.grid(tw.each(x.shape[0])):
        total = tw.zeros(x.shape[2])
        for t in tw.loop(x.shape[1]):
            total += x[b, t, :].sum(0)
        y[b, :] = total / x.shape[1]


@pytest.mark.parametrize("arch", TESTED)
@pytest.mark.parametrize("tokens", [512, 8192])
def test_few_long_sums_of_whole_rows_are_split_by_default_into_a_small_workspace(arch, tokens):
    x, y = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(8, tokens, 4096), (8, 4096)])
    parts = Call(mean_token, [x, y], None).plan(arch).schedule.split_k
    assert 16 <= parts <= tokens / 32


@tw.kernel
def linear_attention(q, k, v, y):
    for h in tw.grid(tw.each(q.shape[0])):
        state = tw.zeros(k.shape[2], v.shape[2])
        for t in tw.loop(k.shape[1]):
            state += k[h, t, :].T @ v[h, t, :]
        for i in tw.loop(q.shape[1]):
            y[h, i, :] = q[h, i, :] @ state.to(q.dtype)


@pytest.mark.parametrize("arch", TESTED)
def test_a_later_loop_need_not_fit_the_stages_of_the_first(arch):
    arguments = [torch.empty(4, 65536, depth, dtype=BF16, device="meta") for depth in (64, 64, 128, 128)]
    assert "join_t" in linear_attention.source(arch, *arguments)


@pytest.mark.parametrize("way", WAYS)
def test_a_later_loop_gets_the_gathered_state(way):
    q, k, v = (integers(-1, 2, 1, 330, depth, dtype=BF16, seed=i) for i, depth in enumerate((64, 64, 128)))
    wanted = q.double() @ (k.double().mT @ v.double())
    expecting(linear_attention, [q, k, v, poisoned(v.shape)], {3: wanted}).run(way, split_k=5)


def test_joining_a_chunk_of_queries_spills_nothing():
    call = variants.sparse("ranges")
    launches = call.scheduled("gfx942", split_k=30).build("gfx942", *call.arguments, **call.constants).launches
    assert not any(launch.spilled_bytes for launch in launches)


@pytest.mark.parametrize("name", CALLS)
def test_the_cases_build(name):
    call, constraints = CALLS[name]()
    assert len(call.scheduled("sm_90a", **constraints).build("sm_90a", *call.arguments).launches) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_on_the_device(name):
    call, constraints = CALLS[name]()
    call.scheduled("sm_90a", **constraints)(*(arguments := to_device(call.arguments, "cuda")))
    call.check(*to_device(arguments, "cpu"))
