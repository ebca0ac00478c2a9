"""Stream-K: whole waves go as they are, and all blocks share the iterations of the tiles that are left over."""

import random

import pytest
import torch

import tilewright as tw
from tests.support import calls, kernels
from tests.support.calls import BF16, WAYS
from tilewright.core.index import evaluate, expr
from tilewright.ir.streams import Stream


def numbers(exprs):
    return [evaluate(x, {}) for x in exprs]


def test_every_iteration_is_dealt_once_and_found_in_its_slot():
    draw = random.Random(1)
    for _ in range(150):
        tiles, count, most = draw.randint(1, 30), draw.choice([0, 1, 2, 7, 33, 100]), draw.randint(2, 9)
        stream = Stream(expr(tiles), expr(count), draw.randint(1, 12), most)
        whole, items = numbers([stream.whole_tiles, stream.items])
        pieces = [numbers(stream.piece(expr(item), lambda _, x: x)) for item in range(items)]
        dealt = [(tile, i) for tile, _, first, last, _ in pieces for i in range(first, last)]
        assert sorted(dealt) == [(tile, i) for tile in range(tiles) for i in range(count)]
        assert [tile for tile, is_whole, *_ in pieces if is_whole] == list(range(whole))
        stored = [(slot, tile) for tile, is_whole, first, last, slot in pieces if not is_whole and first < last]
        ranges = {tile: numbers(stream.slots(expr(tile), lambda _, x: x)) for tile in range(whole, tiles)}
        assert sorted(stored) == [(slot, tile) for tile, (low, high) in ranges.items() for slot in range(low, high + 1)]
        assert len(dict(stored)) == len(stored)
        assert all(high - low < most and high < 2 * stream.blocks for low, high in ranges.values())


CALLS = {
    "ragged": lambda: calls.matmul(200, 264, 328, out=BF16),
    "few rows": lambda: calls.matmul(9, 130, 1280, BF16, tw.NVFP4),
    "two sums in a batch": lambda: calls.gated_matmul(3, 70, 72, 200),
    "an input after the loop": lambda: calls.gemm(130, 136, 264),
    "no terms": lambda: calls.matmul(130, 72, 0),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CALLS)
def test_streamed_sums_match_the_reference(name, way):
    CALLS[name]().run(way, stream_k=5)


def test_it_is_chosen_for_a_long_loop_just_past_a_wave_and_never_under_batch_invariance():
    def schedule(m, n, k):
        a, b, c = (torch.empty(*shape, dtype=BF16, device="meta") for shape in ((m, k), (n, k), (m, n)))
        return kernels.matmul._plan("sm_90a", (a, b, c), {})[1].plan.schedule

    assert schedule(1792, 2816, 32768).stream_k
    assert not schedule(4096, 4096, 4096).stream_k
    with tw.set_batch_invariant(True):
        assert not schedule(1792, 2816, 32768).stream_k


def test_a_loop_that_it_cannot_share_is_refused():
    with pytest.raises(tw.Error, match="stream_k=5 needs"):
        calls.grouped_matmul([5, 90], 64, 128).run("sm_90a", stream_k=5)
