"""Stream-K: whole waves go as they are, and the tiles that are left over are cut along K."""

import random

import pytest
import torch

import tilewright as tw
from tests.support import calls, kernels
from tests.support.calls import BF16, WAYS
from tilewright.core.index import evaluate, expr
from tilewright.ir.streams import Stream


def test_each_whole_tile_and_each_part_of_the_others_is_one_item():
    draw = random.Random(1)
    for _ in range(150):
        tiles, blocks, parts = draw.randint(0, 30), draw.randint(1, 12), draw.randint(1, 9)
        stream, whole = Stream(expr(tiles), blocks, parts), tiles - tiles % blocks
        pieces = (stream.locate(expr(item), lambda _, x: x) for item in range(evaluate(stream.items, {})))
        wanted = [(True, tile, 0) for tile in range(whole)]
        wanted += [(False, tile, part) for part in range(parts) for tile in range(whole, tiles)]
        assert [tuple(evaluate(x, {}) for x in piece) for piece in pieces] == wanted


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
    CALLS[name]().run(way, stream_k=5, split_k=3)


def test_it_is_chosen_for_a_long_loop_just_past_a_wave_and_never_under_batch_invariance():
    def schedule(m, n, k):
        a, b, c = (torch.empty(*shape, dtype=BF16, device="meta") for shape in ((m, k), (n, k), (m, n)))
        return kernels.matmul._plan("sm_90a", (a, b, c), {})[1].plan.schedule

    assert schedule(4352, 2048, 32768).stream_k
    assert not schedule(4096, 4096, 4096).stream_k
    with tw.set_batch_invariant(True):
        assert not schedule(4352, 2048, 32768).stream_k


def test_a_loop_that_it_cannot_share_is_refused():
    with pytest.raises(tw.Error, match="stream_k=5 needs"):
        calls.grouped_matmul([5, 90], 64, 128).run("sm_90a", stream_k=5)
