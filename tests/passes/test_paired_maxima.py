"""The largest magnitudes of a 16-bit tile are found two at a time, along a word or across it."""

import pytest

import tilewright as tw
from tests.support import calls, casts
from tests.support.calls import BF16, F16, Call
from tests.support.operands import poisoned

ARCHS = ["sm_90a", "sm_100a"]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_pairs_skip_nan_and_keep_subnormals(dtype, arch):
    call = calls.largest_magnitudes(dtype, 75, 256)
    assert "= larger_" in call.source(arch)
    call.run(arch)


@tw.kernel
def keep_and_quantize(x, y, kept):
    for m, n in tw.grid(*x.shape):
        kept[m, n] = y[m, n] = x[m, n]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("axis", [0, 1])
def test_blocks_along_either_axis_are_compared_in_pairs(axis, arch):
    plain = casts.store(96, 160, tw.MXFP8, axis=axis)
    call = Call(keep_and_quantize, [*plain.arguments, poisoned((96, 160), BF16)], lambda x, y, _: plain.check(x, y))
    assert "= larger_bf16(" in call.source(arch, m=128, n=128, warps=4)
    call.run(arch, m=128, n=128, warps=4)
