"""Tensors of int8, uint8 and bool mean the same in the interpreter and on every target."""

from functools import partial

import pytest
import torch

import tilewright as tw
from tests.export.running import exported, simulated
from tests.support import byte_calls
from tests.support.byte_calls import BYTES, masked_product
from tests.support.calls import F16, WAYS

CASES = {
    "conversions": partial(byte_calls.conversions, 19, 64),
    "conversions, ragged and strided": partial(byte_calls.conversions, 9, 37, "strided"),
    "transposed copy": partial(byte_calls.copy, 48, 80, torch.uint8, torch.int8, y="transposed"),
    "product": partial(byte_calls.product, 20, 40, 144),
    "product, slow K": partial(byte_calls.product, 20, 48, 72, torch.uint8, "transposed", F16),
    "requantized": partial(byte_calls.requantized, 20, 35, 77),
    "gather": partial(byte_calls.gather, 9, 37, torch.int8),
}


@pytest.mark.parametrize("way", ["interpreter", *WAYS])
@pytest.mark.parametrize("name", CASES)
def test_a_call_agrees_with_torch(name, way):
    CASES[name]().run(way)


@pytest.mark.parametrize("dtype", BYTES, ids=str)
@pytest.mark.parametrize("merge", ["add", "max"])
def test_a_merge_into_bytes_is_refused(dtype, merge):
    @tw.kernel
    def merging(y):
        for m in tw.grid(y.shape[0]):
            getattr(y.at[m], merge)(1)

    with pytest.raises(tw.ArgumentError, match=rf"(?s)y is {dtype}.*{merge} needs fp32, fp16"):
        merging(torch.zeros(4, dtype=dtype))


def test_a_loaded_tile_is_int32_or_bool_and_numbers_are_stored_as_tiles_are():
    @tw.kernel
    def fill(y, *, loaded):
        for _ in tw.grid(tw.each(1)):
            assert y[0].dtype == y[0].to(y.dtype).dtype == loaded
            y[0], y[1], y[2], y[3] = 300, -300.0, 0.5, True

    for dtype, expected in zip(BYTES, ([127, -128, 0, 1], [255, 0, 0, 1], [True] * 4)):
        fill(y := torch.zeros(4, dtype=dtype), loaded=torch.bool if dtype == torch.bool else torch.int32)
        assert y.tolist() == expected


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_an_exported_file_takes_bytes(arch):
    def adapter(data):
        masked_product(*data)

    listed, other = CASES["product"](), byte_calls.product(7, 33, 50)
    module = simulated(exported(adapter, arch, listed.arguments))
    for call in listed, other:
        module.custom_kernel(call.arguments)
        call.check(*call.arguments)
