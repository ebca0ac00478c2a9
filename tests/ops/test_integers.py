"""The operators on integer formats and on global scales that vary, and what `tw.Scaled` refuses of those."""

import math

import pytest
import torch
from torch.utils import _pytree as pytree

import tilewright as tw
from tests.support import kernels
from tests.support.calls import BF16, F16, F32, SUM_ERROR
from tests.support.integer_calls import INT4, INT8, UINT4, UINT8, quantized, samples
from tests.support.operands import assert_close, operand

E4M3, E8M0 = tw.NVFP4.scale, tw.MXFP4.scale


@pytest.mark.parametrize(("form", "zeros"), [(UINT4, None), (UINT4, 8), (INT4, None), (INT8, None), (UINT8, None)])
@pytest.mark.parametrize("axis", [-1, -2])
def test_quantize_follows_the_documented_rule(form, zeros, axis):
    x, turn = samples(12, 256), torch.t if axis == -2 else torch.clone
    zero = zeros if form in (UINT4, UINT8) else 0
    codes, scales, points = quantized(x, form, zero)
    q = tw.ops.quantize(turn(x), form, axis=axis, zeros=zeros)
    assert torch.equal(turn(q.scales), scales)
    assert torch.equal(turn(q.zeros), points.byte()) if zero is None else q.zeros == zeros
    steps = codes.unflatten(1, (-1, form.block[1])) - points[..., None]
    assert torch.equal(turn(tw.ops.dequantize(q)), (steps * scales[..., None].float()).flatten(1))


@pytest.mark.parametrize("element", [torch.int4, torch.uint4, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("scale", [F32, F16, E8M0, E4M3], ids=str)
def test_a_value_comes_back_within_about_half_a_step_and_nan_never_vanishes(element, scale):
    x, form = torch.randn(6, 64, generator=torch.Generator().manual_seed(0)), tw.Format(element, scale, (2, 16))
    blocks = abs(x).view(3, 2, 4, 16).amax((1, 3), keepdim=True).expand(3, 2, 4, 16).reshape(6, 64)
    share = (1 + (scale == E8M0)) / (13 if "4" in str(element) else 250) + (scale == E4M3) / 8
    assert (abs(tw.ops.dequantize(tw.ops.quantize(x, form, padded=True)) - x) <= share * blocks).all()
    x[0, 3], x[3, 20], x[5, 40] = math.nan, math.inf, -math.inf
    assert not tw.ops.dequantize(tw.ops.quantize(x, form))[~x.isfinite()].isfinite().any()


def test_stochastic_codes_are_neighbours_whose_mean_is_the_value():
    x = torch.linspace(-1, 2, 128).expand(512, 128).contiguous()
    y = tw.ops.dequantize(tw.ops.quantize(x, UINT4.replace(scale=F32), seed=torch.tensor(5)))
    assert abs(y - x).max() < 0.2 and abs(y.mean(0) - x[0]).max() < 0.02


def test_they_compile():
    def round_trips(x):
        own, fixed = tw.ops.quantize(x, UINT4, axis=(-1, -2)), tw.ops.quantize(x, UINT4, zeros=8)
        made = tw.Scaled(own[0].data, own[0].scales, UINT4, zeros=own[0].zeros, global_scale=x[:, :1].float())
        return [tw.ops.dequantize(q) for q in (*own, fixed, made.T)]

    x, compiled = samples(16, 256), torch.compile(round_trips, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(x), round_trips(x)))


def test_zero_points_and_global_scales_follow_a_tensor():
    q, exact = operand((2, 6, 256), UINT4, zeros="each", words=True, global_scale=torch.rand(6, 1))
    for same in q.to("cpu"), q.T.T, pytree.tree_map(torch.clone, q):
        assert_close(tw.ops.dequantize(same), exact)
    assert_close(tw.ops.dequantize(q.T), exact.mT)
    for zeros in 8, 3:  # a warm call tells them apart
        q, exact = operand((6, 256), UINT4, zeros=zeros)
        assert_close(tw.ops.dequantize(pytree.tree_map(torch.clone, q)), exact)


@pytest.mark.parametrize("form", [tw.NVFP4, tw.MXFP8, UINT4], ids=["nvfp4", "mxfp8", "uint4"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_store_gives_each_row_what_its_own_global_scale_would(form, axis):
    x, factors, turn = samples(4, 128), torch.tensor([[0.3], [1], [2.5], [7]]), torch.t if axis == -2 else torch.clone
    kernels.copy(turn(x), q := tw.Scaled.empty(turn(x).shape, form, axis=axis, global_scale=turn(factors)))
    for row, factor, found in zip(x[:, None], factors, turn(tw.ops.dequantize(q)), strict=True):
        kernels.copy(row, own := tw.Scaled.empty(row.shape, form, global_scale=factor))
        assert torch.equal(found, tw.ops.dequantize(own)[0])


def test_gemm_and_the_layers_take_them():
    factors = torch.tensor([0.5, 1, 3]).view(3, 1, 1)
    (a, x), (b, w) = operand((3, 5, 256), BF16), operand((3, 24, 256), UINT4, zeros="each", global_scale=factors)
    tw.ops.gemm(a, b, c := torch.empty(3, 5, 24))
    assert_close(c, x @ w.mT, x.abs() @ w.abs().mT, error=SUM_ERROR)
    table, rows = operand((9, 256), UINT4, zeros=8)
    bag = tw.ops.embedding_bag(table, torch.tensor([1, 9, 4]), torch.tensor([3]))
    assert_close(bag[0], rows[1] + rows[4], rows[1].abs() + rows[4].abs())

    torch.manual_seed(0)
    x, ids, weights = torch.randn(6, 128), torch.randint(3, (6, 2)), torch.rand(6, 2)
    experts = [tw.ops.quantize(torch.randn(3, rows, 128) / 11, UINT4) for rows in (256, 128)]
    wanted = tw.ops.moe(x, *map(tw.ops.dequantize, experts), ids, weights)
    torch.testing.assert_close(tw.ops.moe(x, *experts, ids, weights), wanted, rtol=1e-4, atol=1e-4)
    assert (tw.ops.moe(x, *experts, ids, weights, format=UINT8) - wanted).norm() < 0.03 * wanted.norm()


X, Q = torch.ones(4, 256), tw.Scaled.empty((4, 256), UINT4)


def wrapped(form=UINT4, **options):
    return tw.Scaled(options.pop("data", Q.data), Q.scales, form, **options)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: wrapped(zeros=Q.zeros[:, :1]), r"zeros has shape \(4, 1\), but scales has \(4, 2\)"),
        (lambda: wrapped(zeros=Q.zeros.int()), "zeros is torch.int32"),
        (lambda: wrapped(zeros=Q.zeros.to("meta")), "zeros is on meta"),
        *((lambda z=z: wrapped(zeros=z), "a whole number from 0 to 255") for z in (7.5, -1, 256, True, math.nan, "8")),
        (lambda: wrapped(UINT4.replace(element=tw.NVFP4.element), zeros=8), "the codes are torch.float4"),
        (lambda: wrapped(data=Q.data.view(torch.int16)), "takes torch.uint8 or torch.int32"),
        (lambda: wrapped(data=Q.data.view(torch.int32), data_layout="16x16"), "shuffles bytes"),
        (lambda: wrapped(global_scale=torch.ones(4)), r"doesn't broadcast to \(4, 1\)"),
        (lambda: wrapped(global_scale=torch.ones(2, 4, 1)), r"doesn't broadcast to \(4, 1\)"),
        (lambda: tw.Scaled.empty((4, 256), UINT4.replace(scale=E8M0), layout="128x4"), "can't have the 128x4 layout"),
        (lambda: tw.Scaled.empty((4, 255), INT4), "4-bit codes are packed in pairs"),
        (lambda: kernels.copy(X, wrapped(zeros=16)), "zero point of 16, and codes from 0 to 15"),
        (lambda: kernels.copy(X, wrapped(zeros=Q.zeros[:1].expand(4, 2))), "a stride of zero"),
        (lambda: tw.ops.quantize(X, UINT4.replace(scale=E4M3), zeros=3), "in the middle of the codes"),
        (lambda: tw.ops.quantize(X, UINT4, zeros=True), "zeros is a bool"),
        (lambda: tw.ops.quantize(X, tw.MXFP8, zeros=8), "use a format of integers"),
        (lambda: tw.ops.gemm(X, Q, torch.empty(4, 4), route="workspace"), "bf16 can't hold the values of b"),
        (lambda: tw.ops.NVFP4Linear(16, 16, format=INT4), "trains in floats"),
        (lambda: Q.to_torchao(), "torchao has no tensor of"),
    ],
)
def test_a_misuse_is_refused(call, match):
    with pytest.raises(tw.ArgumentError, match=match):
        call()
