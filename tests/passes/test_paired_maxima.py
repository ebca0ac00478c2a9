"""The largest magnitudes of a 16-bit tile are found two at a time, along a word or across it."""

import pytest

import tilewright as tw
from tests import casts
from tests.passes import calls
from tests.passes.calls import BF16, F16

ARCHS = ["sm_90a", "sm_100a"]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_pairs_skip_nan_and_keep_subnormals(dtype, arch):
    call = calls.largest_magnitudes(dtype, 75)
    assert "= larger_" in call.source(arch)
    call.run(arch)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("axis", [0, 1])
def test_blocks_along_either_axis_are_compared_in_pairs(axis, arch):
    call = casts.store(96, 160, tw.MXFP8, axis=axis)
    assert "= larger_bf16(" in call.source(arch)
    call.run(arch)
