"""`tw.chunks`: tiles whose size is the algorithm's, the last of which stops at the extent's edge."""

import math

import pytest
import torch

import tilewright as tw
from tests.language.tracing import assert_refused
from tests.support.calls import WAYS, Call
from tests.support.operands import is_untouched_around, poisoned
from tests.support.quantizing import assert_quantized, destination

EVERY_WAY = pytest.mark.parametrize("way", ["interpreter", *WAYS])


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def close(actual, expected, error=1e-5):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=error, atol=error, equal_nan=True)
    assert is_untouched_around(actual)


@tw.kernel
def softmax_by_chunks(x, y, sums, *, size):
    for m, (c, t) in tw.grid(x.shape[0], tw.chunks(x.shape[1], size)):
        e = tw.exp(x[m, t])
        if e.sum(1).min() > -1:  # true of any tile
            y[m, t] = e / e.sum(1, keepdims=True)
        sums[m, c] = e.sum(1)


@EVERY_WAY
@pytest.mark.parametrize(("columns", "size"), [(150, 64), (256, 64), (150, 48), (3, 1), (20, 32)])
def test_what_is_meant_for_one_tile_is_legal_on_a_chunk(columns, size, way):
    x = draw(7, columns)
    parts = x.double().split(size, 1)

    def check(x, y, sums):
        close(y, torch.cat([part.softmax(1) for part in parts], 1))
        close(sums, torch.stack([part.exp().sum(1) for part in parts], 1))

    Call(softmax_by_chunks, [x, poisoned(x.shape), poisoned((7, len(parts)))], check, {"size": size}).run(way)


@tw.kernel
def linear_attention(q, k, v, o, *, carries):
    heads, length, depth = q.shape
    for h in tw.grid(tw.each(heads)):
        state = tw.zeros(depth, depth)
        for _, t in tw.loop(tw.chunks(length, 64)):
            query, key, value = q[h, t, :], k[h, t, :], v[h, t, :]
            within = tw.where(t.index[None, :] <= t.index[:, None], query @ key.T, 0)
            o[h, t, :] = within.to(q.dtype) @ value + (query @ state.to(q.dtype) if carries else 0)
            if carries:
                state += key.T @ value


@EVERY_WAY
def test_a_chunk_meets_itself_in_a_matmul(way):
    q, k, v = draw(3, 2, 150, 64, dtype=torch.bfloat16).sign()  # so that bf16 holds every sum
    # Tensor memory pads each whole axis to 128, and then the operands of four matmuls don't fit shared memory.
    carries, chunk = way != "sm_100a", torch.arange(150) // 64
    expected = ((q.double() @ k.double().mT).tril() * (carries | (chunk == chunk[:, None]))) @ v.double()
    arguments = [q, k, v, poisoned(q.shape)]
    Call(linear_attention, arguments, lambda *args: close(args[-1], expected), {"carries": carries}).run(way)


@tw.kernel
def past_the_edge(x, blocked, merged, folded, counts, tops, shifted):
    for _ in tw.grid(tw.each(1)):
        total = tw.zeros(32)
        for c, t in tw.loop(tw.chunks(x.shape[0], 32)):
            e = tw.exp(x[t])
            blocked[c, :] = e
            merged.at[:].add(e)
            total += e
            counts[c] = tw.full(t, value=1).sum()
            tops[c] = (-e).reshape(-1, 8).max(1).min()
            shifted[t.offset(3)] = e
        folded[:] = total


@EVERY_WAY
def test_nothing_past_the_last_chunks_edge_is_summed_stored_or_carried(way):
    x = draw(75)
    padded = torch.nn.functional.pad(x.double().exp(), (0, 21), value=math.nan).view(3, 32)

    def check(x, blocked, merged, folded, counts, tops, shifted):
        close(blocked, padded)
        close(folded, padded.nansum(0))
        close(shifted[3:78], x.exp())
        torch.testing.assert_close(merged, folded)
        assert counts.tolist() == [32, 32, 11]
        close(tops, torch.stack([-torch.stack([y.min() for y in part.split(8)]).max() for part in x.exp().split(32)]))

    outputs = [poisoned((3, 32)), torch.zeros(32), poisoned((32,)), poisoned((3,), torch.int32)]
    Call(past_the_edge, [x, *outputs, poisoned((3,)), poisoned((100,))], check).run(way)


@tw.kernel
def centre_segments(x, ends, y):
    for g in tw.grid(tw.each(ends.shape[0])):
        for _, t in tw.loop(tw.chunks(tw.ragged(x.shape[0], ends)[g], 16)):
            y[t, :] = x[t, :] - x[t, :].max(0)[None, :]


@EVERY_WAY
def test_chunks_of_a_group_start_and_stop_with_it(way):
    x, lengths = draw(70, 24), [21, 0, 16, 33]
    parts = [chunk for group in x.split(lengths) for chunk in group.split(16) if len(chunk)]
    expected = torch.cat([part - part.amax(0) for part in parts])
    ends = torch.tensor(lengths).cumsum(0)
    Call(centre_segments, [x, ends, poisoned(x.shape)], lambda x, ends, y: close(y, expected)).run(way)


@tw.kernel
def quantize_chunks(x, y, *, size):
    for m, (_, t) in tw.grid(x.shape[0], tw.chunks(x.shape[1], size)):
        y[m, t] = x[m, t] + 100


@EVERY_WAY
@pytest.mark.parametrize("size", [32, 64])
def test_a_chunk_is_quantized_without_what_lies_past_its_edge(size, way):
    x = draw(5, 80) - 100
    arguments = [x, destination(x.shape, tw.MXFP8)]
    Call(quantize_chunks, arguments, lambda x, y: assert_quantized(y, x + 100), {"size": size}).run(way)


def test_misuses_name_their_line():
    def no_size(x):
        for _, t in tw.grid(tw.chunks(x.shape[0], 0)):  # here
            x[t] = 0

    def other_extent(x):
        for _, t in tw.grid(tw.chunks(x.shape[0] + 1, 4)):
            x[t] = 0  # here

    def cut_block(x):
        for _, t in tw.grid(tw.chunks(x.shape[0], 48)):
            x[t] = 0  # here

    def gap_in_block(x):
        for _, t in tw.grid(tw.chunks(x.shape[0], 64)):
            x[t] = tw.cat([x[t][32:], x[t][:32]])  # here

    assert_refused(gap_in_block, tw.Scaled.empty((96,), tw.MXFP8), match="may lack elements")
    assert_refused(no_size, torch.ones(8), match="size can't be 0")
    assert_refused(other_extent, torch.ones(8), match="t runs over", kind=tw.ArgumentError)
    assert_refused(cut_block, tw.Scaled.empty((96,), tw.MXFP8), match="may start or end within")
