"""Arguments may overlap only if each work item reads just what it alone writes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support import kernels


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@tw.kernel
def transpose(x, y):
    for m, n in tw.grid(*y.shape):
        y[m, n] = x[n, m].T


@tw.kernel
def copy_rows(x, y):
    for m in tw.grid(y.shape[0]):
        y[m, :] = x[m, :]


@tw.kernel
def copy_in_a_loop(x, y):
    for m in tw.grid(y.shape[0]):
        for n in tw.loop(y.shape[1]):
            y[m, n] = x[m, n]


@tw.kernel
def gather(x, ids, y):
    for m, n in tw.grid(*y.shape):
        y[m, n] = x[ids[m], n]


@tw.kernel
def two_results(x, y, z):
    for m, n in tw.grid(*x.shape):
        y[m, n], z[n, m] = x[m, n], x[m, n].T


@tw.kernel
def add_before(y):
    for b, n in tw.grid(tw.each(y.shape[0]), y.shape[1]):
        y[b, n] = y[b, n] + y[0, n]


@tw.kernel
def clear_and_merge(x, z):
    for b, n in tw.grid(tw.each(x.shape[0]), x.shape[1]):
        z[n] = 0.0
        z.at[n].add(x[b, n])


@tw.kernel
def double_each(xs, ys):
    for g in tw.grid(tw.each(len(xs))):
        for m, n in tw.grid(*xs[g].shape):
            ys[g][m, n] = 2 * xs[g][m, n]


@tw.kernel
def centre_groups(x, ends, y):
    for g in tw.grid(tw.each(ends.shape[0])):
        total = tw.zeros(x.shape[1])
        for j in tw.loop(tw.ragged(x.shape[0], ends)[g]):
            total += x[j, :].sum(0)
        for j in tw.loop(tw.ragged(x.shape[0], ends)[g]):
            y[j, :] = x[j, :] - total[None, :]


@tw.kernel
def centre_chunks(x, y):
    for m, (_, t) in tw.grid(x.shape[0], tw.chunks(x.shape[1], 8)):
        y[m, t] = x[m, t] - x[m, t].max(1)[:, None]


@tw.kernel
def swap_halves(x, y):
    half = x.shape[1] // 2
    for m, n in tw.grid(x.shape[0], half):
        left, right = x[m, n.offset(0)], x[m, n.offset(half)]
        y[m, n.offset(0)], y[m, n.offset(half)] = right, left


def mxfp8(x):
    return tw.Scaled(x.view(torch.uint8)[:, :64], torch.full((len(x), 2), 127, dtype=torch.uint8), tw.MXFP8)


REFUSED = {
    "a product into its operand": lambda x: kernels.matmul(x, x.clone(), x),
    "a transpose": lambda x: transpose(x, x),
    "a transposed view": lambda x: kernels.copy(x.T, x),
    "rows moved down": lambda x: kernels.copy(x[:-1], x[1:]),
    "columns moved along": lambda x: kernels.copy(x[:, 1:], x[:, :-1]),
    "columns moved along, in a loop": lambda x: copy_in_a_loop(x[:, :-1], x[:, 1:]),
    "a narrower dtype": lambda x: kernels.copy(x, x.view(torch.bfloat16)[:, :20]),
    "its own codes": lambda x: kernels.copy(mxfp8(x[:, :16]), x.view(torch.bfloat16).as_strided((20, 64), (2, 1))),
    "a gather": lambda x: gather(x, torch.arange(20).flip(0), x),
    "two results": lambda x: two_results(x.clone(), x, x),
    "windows of one result": lambda x: kernels.copy(draw(5, 8), x[0, :12].unfold(0, 8, 1)),
    "a row that another item writes": add_before,
    "a store among merges": lambda x: clear_and_merge(x.clone(), x[0]),
    "another item of a list": lambda x: double_each([x[:10], x[10:]], [x[10:], x[:10]]),
    "an item twice": lambda x: double_each([draw(20, 20)] * 2, [x, x]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_race_between_work_items_is_refused_before_anything_is_written(name):
    x = draw(20, 20)
    with pytest.raises(tw.ArgumentError, match="another position of"):
        REFUSED[name](x)
    assert torch.equal(x, draw(20, 20))


TAKEN = {
    "in place": (kernels.copy, lambda x: (x, x)),
    "in place, in a loop": (copy_in_a_loop, lambda x: (x, x)),
    "halves": (kernels.copy, lambda x: (x[:, :10], x[:, 10:])),
    "interleaved columns": (kernels.copy, lambda x: (x[:, ::2], x[:, 1::2])),
    "a corner into the opposite one": (transpose, lambda x: (x[:10, 10:], x[10:, :10])),
    "whole rows moved along themselves": (copy_rows, lambda x: (x[:, :-1], x[:, 1:])),
    "operands that are only read": (kernels.matmul, lambda x: (x[:10], x[:10], x[10:, :10])),
    "each item of a list in place": (double_each, lambda x: ([x[:5], x[5:]], [x[:5], x[5:]])),
    "ragged groups in place": (centre_groups, lambda x: (x, torch.tensor([7, 20]), x)),
    "chunks in place": (centre_chunks, lambda x: (x, x)),
    "halves of a row swapped": (swap_halves, lambda x: (x, x)),
    "one row": (add_before, lambda x: (x[:1],)),
}


@pytest.mark.parametrize("arch", [None, "sm_90a", "gfx950"])
@pytest.mark.parametrize("name", TAKEN)
def test_a_call_with_no_such_race_gives_what_separate_tensors_would(name, arch):
    kernel, views = TAKEN[name]
    apart, together = [*views(draw(20, 20))[:-1], views(expected := draw(20, 20))[-1]], views(x := draw(20, 20))
    kernel(*apart)
    kernel.simulate(arch, *together) if arch else kernel(*together)
    torch.testing.assert_close(x, expected, rtol=1e-5, atol=1e-5)


def test_a_scaled_tensor_is_requantized_in_place():
    q = tw.ops.quantize(draw(8, 64), tw.MXFP8)
    before = tw.ops.dequantize(q)
    kernels.copy(tw.Scaled(q.data, q.scales, q.format), q)
    assert torch.equal(tw.ops.dequantize(q), before)


VIEW = st.tuples(st.tuples(st.integers(1, 9), st.integers(1, 9)), st.integers(0, 12))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.tuples(st.integers(1, 4), st.integers(1, 4)), VIEW, VIEW)
def test_no_pair_of_views_that_races_is_taken(shape, source, destination):
    read, written = (torch.arange(80).as_strided(shape, *view).flatten().tolist() for view in (source, destination))
    races = any(x == y and i != j for i, x in enumerate(written) for own in (read, written) for j, y in enumerate(own))
    memory = torch.zeros(80)
    try:
        kernels.copy(memory.as_strided(shape, *source), memory.as_strided(shape, *destination))
    except tw.ArgumentError:
        assert races or set(read) & set(written)
    else:
        assert not races
