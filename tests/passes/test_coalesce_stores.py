"""Scales that warps have only a few bytes of leave through shared memory, in wider stores."""

import re

import pytest

import tilewright as tw
from tests.support import casts
from tests.support.calls import WAYS

SQUARE = {"m": 128, "k": 128}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", [tw.NVFP4, casts.NVFP4_SQUARE, tw.MXFP4], ids=["nvfp4", "squares", "mxfp4"])
@pytest.mark.parametrize("shape", [(256, 256), (160, 224)], ids=str)
def test_they_keep_their_bytes(way, form, shape):
    casts.both_ways(*shape, form).run(way, **SQUARE, warps=4)


@pytest.mark.parametrize("way", WAYS)
def test_so_do_those_of_longer_blocks(way):
    casts.both_ways(160, 288, tw.MXFP4).run(way, m=32, k=256, warps=4)


def test_a_row_of_a_tiles_scales_is_one_store():
    source = casts.both_ways(256, 256, tw.NVFP4).source("sm_90a", **SQUARE, warps=4)
    assert re.findall(r"store_global_(\d+)_i32\(\s*\w+_scales", source) == ["8", "8"]


def test_four_scales_a_row_are_not_gathered():
    source = casts.both_ways(256, 256, tw.MXFP4).source("sm_90a", **SQUARE, warps=4)
    assert "store_shared_1_" not in source
    assert "store_shared_1_" in casts.both_ways(256, 256, tw.MXFP4).source("sm_90a", m=32, k=256, warps=4)


@pytest.mark.parametrize(
    "call",
    [casts.store(256, 256, tw.NVFP4), casts.both_ways(256, 256, tw.NVFP4, layout="128x4")],
    ids=["rows", "128x4"],
)
def test_long_rows_and_shuffled_scales_go_straight(call):
    assert "sync_block" not in call.source("sm_90a")
