"""A kernel whose results depend on a tile's size is refused at its line. One that only seems to is not."""

import math

import pytest
import torch

import tilewright as tw
from tests.language.tracing import assert_refused, traced
from tests.support.operands import poisoned

WRONG, RIGHT = [], []
X = torch.randn(9, 150, generator=torch.Generator().manual_seed(0))


def wrong(words):
    return lambda kernel: WRONG.append(pytest.param(kernel, words, id=kernel.__name__))


def right(reference):
    return lambda kernel: RIGHT.append(pytest.param(kernel, reference, id=kernel.__name__))


@wrong("uses a sum over one tile of n")
def softmax_of_one_tile(x, y, z):
    for m, n in tw.grid(*x.shape):
        e = tw.exp(x[m, n])
        y[m, n] = e / e.sum(1, keepdims=True)  # here


@wrong("uses a maximum over one tile of n")
def centred_in_a_loop(x, y, z):
    for m in tw.grid(x.shape[0]):
        for n in tw.loop(x.shape[1]):
            y[m, n] = x[m, n] - x[m, n].max(1)[:, None]  # here


@wrong("acc keeps only what the last tile of k gives")
def forgotten_plus(x, y, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            acc = x[m, k] @ y[0, k]  # here
        z[m] = acc


@wrong("one tile of k")
def stored_on_every_trip(x, y, z):
    for m in tw.grid(x.shape[0]):
        for k in tw.loop(x.shape[1]):
            z[m] = x[m, k].sum(1)  # here


@wrong("adds to a sum over one tile of k")
def bias_in_the_term(x, y, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            part = x[m, k].sum(1)
            part += y[m, 0]  # here
            acc += part
        z[m] = acc


@wrong("once for every tile of k")
def bias_as_a_term(x, y, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            acc += y[m, 0]  # here
            acc += x[m, k].sum(1)
        z[m] = acc


@wrong("once for every tile of k")
def counted_trips(x, y, z):
    for m in tw.grid(x.shape[0]):
        total, count = tw.zeros(m), 0
        for k in tw.loop(x.shape[1]):
            total += x[m, k].sum(1)
            count += 1  # here
        z[m] = total / count


@wrong("acc ends with another value")
def scaled_on_every_trip(x, y, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            acc = (acc + x[m, k].sum(1)) * 0.5  # here
        z[m] = acc


@wrong("maximum over one tile of k")
def sum_of_maxima(x, y, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            acc += x[m, k].max(1)  # here
        z[m] = acc


@wrong("sum over one tile of n")
def merged_norms(x, y, z):
    for m, n in tw.grid(*x.shape):
        z.at[m].add(tw.sqrt((x[m, n] ** 2).sum(1)))  # here


@wrong("once for every tile of n")
def merged_for_each_tile(x, y, z):
    for m, n in tw.grid(*x.shape):
        y[m, n] = x[m, n]
        z.at[m].add(x[m, 0])  # here


@wrong("sum over one tile of k")
def clamped_terms(x, y, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            acc += tw.minimum(x[m, k].sum(1), 5000.0)  # here
        z[m] = acc


@wrong("maximum over one tile of m")
def branch_on_a_large_value(x, y, z):
    for m in tw.grid(x.shape[0]):
        v = x[m, :]
        if abs(v).max() > 60000:  # here
            v = v * 0.5
        y[m, :] = v


@wrong("maximum over one tile")
def branch_on_nan(x, y, z):
    for m, n in tw.grid(*x.shape):
        v = x[m, n]
        if (v != v).max():  # here
            v = tw.zeros(m, n)
        y[m, n] = v


@wrong("sum over one tile of n")
def branch_on_a_count(x, y, z):
    for n in tw.grid(x.shape[1]):
        v = x[0, n]
        if (v > 0).sum() > 100:  # here
            v = -v
        y[0, n] = v


@wrong("maximum over one tile of n")
def scaled_to_fp8_by_the_tile(x, y, z):
    for m, n in tw.grid(*x.shape):
        v = x[m, n]
        scale = abs(v).max(1, keepdims=True) / 448  # here
        y[m, n] = (v / scale).to(torch.float8_e4m3fn) * scale


@wrong("minimum over one tile of n")
def position_within_the_tile(x, y, z):
    for m, n in tw.grid(*x.shape):
        y[m, n] = (n.index - n.index.min())[None, :]  # here


@wrong("maximum over one tile of m")
def causal_loop_by_a_tiles_last_row(x, y, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(m.index.max() + 1):  # here
            acc += tw.where(k.index[None, :] <= m.index[:, None], x[m, k], 0).sum(1)
        z[m] = acc


@wrong("sum over one tile of m")
def one_count_beside_a_sum_over_rows_with_their_own_bounds(x, y, z):
    for m in tw.grid(x.shape[0]):
        total = 0
        for k in tw.loop(tw.each(x.shape[1]), stop=m.index):
            total += x[m, k].sum() + 1  # here
        z.at[0].add(total)


@wrong("total ends with another value")
def online_softmax_with_no_decay(x, y, z):
    for m in tw.grid(x.shape[0]):
        top, total = tw.full(m, value=-math.inf), tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            top = tw.maximum(top, x[m, n].max(1))
            total += tw.exp(x[m, n] - top[:, None]).sum(1)  # here
        z[m] = top + tw.log(total)


@wrong("at ends with another value")
def argmax_whose_ties_go_both_ways(x, y, z):
    for m in tw.grid(x.shape[0]):
        best, at = tw.full(m, value=-math.inf), tw.full(m, value=0)
        for n in tw.loop(x.shape[1]):
            top = x[m, n].max(1)
            first = tw.where(x[m, n] == top[:, None], n.index[None, :], 2**30).min(1)
            at = tw.where(top >= best, first, at)  # here
            best = tw.maximum(best, top)
        z[m] = at


@wrong("reads what other positions of n write")
def recurrence_through_memory(x, y, z):
    for m in tw.grid(x.shape[0]):
        for n in tw.loop(x.shape[1]):
            before = y[m, n.offset(-1)]  # here
            y[m, n] = before + x[m, n]


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("kernel", "words"), WRONG)
def test_a_result_that_depends_on_a_tiles_size_is_refused_whatever_the_shapes(kernel, words, rows):
    x = torch.empty(rows, rows, device="meta")
    assert_refused(kernel, x, torch.empty_like(x), torch.empty(rows, device="meta"), match=words)


@right(lambda x: x.logsumexp(1))
def online_softmax(x, z):
    for m in tw.grid(x.shape[0]):
        top, total = tw.full(m, value=-math.inf), tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            new = tw.maximum(top, x[m, n].max(1))
            safe = tw.where(new == -math.inf, 0, new)
            total = total * tw.exp(top - safe) + tw.exp(x[m, n] - safe[:, None]).sum(1)
            top = new
        z[m] = top + tw.log(total)


@right(lambda x: x.logsumexp(1))
def softmax_that_rescales_only_when_it_must(x, z):
    for m in tw.grid(x.shape[0]):
        top, total = tw.full(m, value=-1e30), tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            new = tw.maximum(top, x[m, n].max(1))
            if (new - top).max() > 8:
                total, top = total * tw.exp(top - new), new
            total += tw.exp(x[m, n] - top[:, None]).sum(1)
        z[m] = top + tw.log(total)


@right(lambda x: x.var(1, correction=0))
def welford(x, z):
    for m in tw.grid(x.shape[0]):
        count, mean, squares = 0.0, tw.zeros(m), tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            v, size = x[m, n], tw.full(n, value=1.0).sum()
            own = v.sum(1) / size
            delta, total = own - mean, count + size
            squares += ((v - own[:, None]) ** 2).sum(1) + delta * delta * count * size / total
            mean, count = mean + delta * size / total, total
        z[m] = squares / count


@right(lambda x: x.argmax(1))
def running_argmax(x, z):
    for m in tw.grid(x.shape[0]):
        best, at = tw.full(m, value=-math.inf), tw.full(m, value=0)
        for n in tw.loop(x.shape[1]):
            top = x[m, n].max(1)
            first = tw.where(x[m, n] == top[:, None], n.index[None, :], 2**30).min(1)
            at, best = tw.where(top > best, first, at), tw.maximum(best, top)
        z[m] = at


@right(lambda x: x.tril().sum(1))
def causal_loop(x, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1], stop=m.index + 1):
            acc += x[m, k].sum(1)
        z[m] = acc


@right(lambda x: x.tril(40).sum(1))
def skipped_tiles(x, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            if k.index.min() <= m.index.max() + 40:
                acc += tw.where(k.index[None, :] <= m.index[:, None] + 40, x[m, k], 0).sum(1)
        z[m] = acc


@right(lambda x: (x * (x > 2.5)).sum(1))
def tiles_skipped_by_their_data(x, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            if x[m, k].max() > 2.5:
                acc += tw.where(x[m, k] > 2.5, x[m, k], 0).sum(1)
        z[m] = acc


@right(lambda x: x.sum(1) + 3)
def bias_on_the_first_tile_and_a_store_on_the_last(x, z):
    for m in tw.grid(x.shape[0]):
        acc = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            acc += x[m, k].sum(1) + tw.where(k.index.min() == 0, 3.0, 0.0)
            if k.index.max() == x.shape[1] - 1:
                z[m] = acc


@right(lambda x: x.sum(1))
def sum_through_memory(x, z):
    for m in tw.grid(x.shape[0]):
        z[m] = 0.0
        for k in tw.loop(x.shape[1]):
            z[m] = z[m] + x[m, k].sum(1)


@right(lambda x: x.sum(1))
def compensated_sum(x, z):
    for m in tw.grid(x.shape[0]):
        total, lost = tw.zeros(m), tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            term = x[m, k].sum(1) - lost
            lost, total = (total + term - total) - term, total + term
        z[m] = total


@right(lambda x: (x.abs().amax(1) / 6).sqrt())
def monotone_steps_before_a_maximum(x, z):
    for m in tw.grid(x.shape[0]):
        top = tw.zeros(m)
        for k in tw.loop(x.shape[1]):
            top = tw.maximum(top, tw.sqrt(abs(x[m, k]).max(1) / 6))
        z[m] = top


@right(lambda x: x.topk(2, 1).values[:, 1])
def second_largest(x, z):
    for m in tw.grid(x.shape[0]):
        first = second = tw.full(m, value=-math.inf)
        for k in tw.loop(x.shape[1]):
            v, top = x[m, k], x[m, k].max(1)
            rest = tw.where((v == top[:, None]).sum(1) > 1, top, tw.where(v < top[:, None], v, -math.inf).max(1))
            first, second = tw.maximum(first, top), tw.maximum(tw.minimum(first, top), tw.maximum(second, rest))
        z[m] = second


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kernel", "reference"), RIGHT)
def test_a_kernel_that_joins_its_tiles_rightly_is_not(kernel, reference):
    tw.kernel(kernel)(X, interpreted := poisoned((9,)))
    tw.kernel(kernel).simulate("sm_90a", X, simulated := poisoned((9,)))
    for z in interpreted, simulated:
        torch.testing.assert_close(z, reference(X.double()).float(), rtol=1e-5, atol=1e-5)


def test_folds_and_merges_are_proved_and_keep_the_interpreters_large_tiles():
    def kernel(x, y, z, top, alpha):
        for m, n in tw.grid(*x.shape):
            acc = tw.zeros(m, n)
            for k in tw.loop(x.shape[1]):
                acc -= alpha * (x[m, k] @ x[n, k].T) / 3
            y[m, n] = acc + y[m, n]
            z.at[n].add(acc.sum(0) * 2)
            top.at[0].max(abs(acc).max())

    program, _ = traced(kernel, *(torch.zeros(shape) for shape in ((4, 4), (4, 4), (4,), (1,))), 0.5)
    assert program.doubtful_axes == ()


def test_a_mistake_that_no_experiment_meets_shows_on_the_cpu():
    @tw.kernel
    def kernel(x, y):
        for n in tw.grid(x.shape[0]):
            y[n] = tw.where((x[n] * x[n] == 1522756).max(), 0, x[n])

    x = torch.ones(12)
    x[0] = 1234
    kernel(x, y := torch.ones(12))
    assert y[0] == 0 and y[-1] == 1


@tw.kernel
def quantized_residual(a, b, bias, y, residual):
    for m, n in tw.grid(*y.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            if bias[0] > -9:
                acc -= a[m, k] @ b[n, k].T
        y[m, n] = value = acc * 2**-15 - bias[m][:, None]
        residual[n, m] = (value - y[m, n]).T


def test_rounding_noise_is_not_taken_for_dependence():
    """A residual is all rounding, and must not be refused for it."""
    form = tw.Format(torch.float8_e4m3fn, torch.float8_e4m3fn)
    y, residual = tw.Scaled.empty((3, 57), form), tw.Scaled.empty((57, 3), form, axis=-2)
    quantized_residual(torch.ones(3, 31), torch.ones(57, 31), torch.ones(3), y, residual)
    assert not residual.data.float().isnan().any()
