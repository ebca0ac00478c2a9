"""Rows that share an amax each have their own scale, however a store selects them."""

import pytest
import torch

import tilewright as tw
from tests.support.calls import WAYS, Call
from tests.support.quantizing import assert_quantized, destination, wild

FORMS = "whole rows", "chunks of rows", "one whole block"


@tw.kernel
def copy(x, y, *, form):
    if form == "whole rows":
        for n in tw.grid(x.shape[1]):
            y[:, n] = x[:, n]
    elif form == "chunks of rows":
        for (_, m), n in tw.grid(tw.chunks(x.shape[0], 16), x.shape[1]):
            y[m, n] = x[m, n]
    else:
        for _ in tw.grid(tw.each(1)):
            y[:, :] = x[:, :]


@pytest.mark.parametrize(("way", "layout"), [(x, ("row-major", "128x4")[i % 2]) for i, x in enumerate(WAYS)])
@pytest.mark.parametrize(("form", "shape"), [*zip(FORMS, [(5, 96), (40, 96), (16, 16)], strict=True)], ids=FORMS)
def test_every_row_gets_its_scales(form, shape, way, layout):
    x = wild(shape, torch.bfloat16, special=False)
    y = destination(shape, tw.NVFP4.replace(amax_rows=16), layout=layout)
    Call(copy, [x, y], lambda x, y: assert_quantized(y, x), {"form": form}).run(way)
