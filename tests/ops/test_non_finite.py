"""One NaN or infinity in an input leaves a result that isn't finite, so that a diverged run looks diverged."""

import math

import pytest
import torch

import tilewright as tw
from tests.support import kernels
from tests.support.calls import WAYS, Call
from tests.support.devices import to_device
from tilewright.ops.activations import ACTIVATIONS

BF16, E4M3, FP4 = torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2
SPECIALS = math.nan, math.inf, -math.inf
BLOCKED = {
    "nvfp4": tw.NVFP4,
    "nvfp4 by squares": tw.NVFP4.replace(amax_rows=16),
    "nvfp4 fnuz": tw.NVFP4.replace(scale=torch.float8_e4m3fnuz),
    "mxfp4": tw.MXFP4,
    "mxfp4 even": tw.MXFP4.replace(rule="even"),
    "mxfp8 floor": tw.MXFP8.replace(rule="floor"),
    "fp4 by fp32": tw.Format(FP4, torch.float32, (1, 32)),
    "fp8 by fp32": tw.Format(E4M3, torch.float32, (32, 32)),
    "fp8 by fp16": tw.Format(E4M3, torch.float16, (1, 32)),
}
FORMATS = {**BLOCKED, "by row": tw.ops.FP8_PER_ROW, "by tensor": tw.ops.FP8_PER_TENSOR}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def spoiled(shape, value, at=(3, 5), dtype=BF16, device="cpu"):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[at] = value
    return x.to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FORMATS)
def test_a_cast_keeps_it_in_its_place(name, device):
    for value in SPECIALS:
        for q in tw.ops.quantize(spoiled((64, 96), value, device=device), FORMATS[name], axis=(-1, -2)):
            assert not tw.ops.dequantize(q)[3, 5].isfinite()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", [tw.NVFP4, tw.ops.FP8_PER_TENSOR], ids=["nvfp4", "by tensor"])
def test_so_does_a_cast_with_an_earlier_amax(form, device):
    for value in SPECIALS:
        q = tw.ops.quantize(spoiled((64, 96), value, device=device), form, amax=torch.tensor([4.0], device=device))
        finite = tw.ops.dequantize(q).isfinite()
        assert not finite[3, 5] and finite[:, 16:].all()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", BLOCKED)
def test_a_kernels_store_spoils_only_the_block(name, way):
    form, x = BLOCKED[name], spoiled((70, 96), 0.0)
    x[3, 5], x[35, 40], x[69, 95] = SPECIALS
    rows, columns = form.block[0] * form.amax_rows, form.block[1]
    blocks = torch.nn.functional.max_pool2d((~x.isfinite()).float()[None], (rows, columns), ceil_mode=True)[0]
    near = blocks.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:70].bool()

    def check(_, q):
        finite = tw.ops.dequantize(q).isfinite()
        assert not finite[~x.isfinite()].any() and finite[~near].all()

    Call(kernels.copy, [x, tw.Scaled.empty(x.shape, form)], check).run(way)


@tw.kernel
def rounded_product(a, b, c, *, form):
    for m, n in tw.grid(*c.shape):
        c[m, n] = a[m, :].to(form) @ b[n, :].T


@pytest.mark.parametrize("way", ["interpreter", *WAYS])
@pytest.mark.parametrize("form", [tw.NVFP4, tw.MXFP4], ids=["nvfp4", "mxfp4"])
def test_a_tile_that_is_quantized_for_a_product_spoils_its_row(form, way):
    a = spoiled((20, 64), 0.0)
    a[1, 5], a[7, 40], a[19, 63] = SPECIALS

    def check(a, b, c):
        assert torch.equal(c.isfinite(), a.isfinite().all(1, keepdim=True).expand(-1, 16))

    Call(rounded_product, [a, spoiled((16, 64), 0.0), torch.zeros(20, 16)], check, {"form": form}).run(way)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("options", [{}, {"gated": True}, {"gated": True, "limit": 7.0}], ids=str)
def test_no_activation_or_slope_hides_it(activation, options):
    width = 32 if options else 64

    def is_finite(x, **more):
        q = tw.ops.quantize(x, tw.MXFP8, activation=activation, **options, **more)
        return tw.ops.dequantize(q).isfinite().all()

    for value in SPECIALS:
        for x in spoiled((8, 64), value), spoiled((8, 64), value, (3, 37)):
            assert not is_finite(x) and not is_finite(x, grad=torch.ones(8, width))
        assert not is_finite(torch.full((8, 64), 9.0), grad=spoiled((8, width), value))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", SPECIALS)
def test_a_layer_passes_it_on_both_ways(value, device):
    layer = tw.ops.NVFP4Linear(64, 32, bias=False, device=device)
    assert not layer(spoiled((32, 64), value, device=device))[3].isfinite().any()
    x = spoiled((32, 64), 0.0, device=device).requires_grad_()
    layer(x).backward(spoiled((32, 32), value, device=device))
    assert not x.grad[3].isfinite().any() and not layer.weight.grad[5].isfinite().any()
    with torch.no_grad():
        layer.weight[2, 9] = value
        assert not layer(x)[:, 2].isfinite().any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", [None, tw.MXFP4, tw.NVFP4], ids=["bf16", "mxfp4", "nvfp4"])
def test_experts_pass_it_on(form, device):
    weights = [spoiled(shape, 0.0, (0, 0)) for shape in ((2, 64, 32), (2, 32, 32))]
    rest = to_device([*weights, torch.arange(8)[:, None] % 2, torch.ones(8, 1)], device)
    for value in SPECIALS:
        y = tw.ops.moe(spoiled((8, 32), value, device=device), *rest, activation="relu", format=form)
        assert not y[3].isfinite().any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2], ids=str)
def test_a_product_in_fp8_keeps_it(dtype, device):
    one, b = torch.ones(1, device=device), torch.ones(16, 32, device=device)
    for value in SPECIALS:
        a, c = spoiled((8, 32), value, device=device), torch.empty(8, 16, dtype=dtype, device=device)
        tw.ops.gemm(a, b.to(BF16), c)
        scaled = tw.ops.scaled_mm(a.to(torch.float8_e5m2), b.to(E4M3).T, one, one, out_dtype=dtype)
        for result in c, scaled:
            assert result.float().isfinite().all(1).tolist() == [row != 3 for row in range(8)]
