import subprocess
import sys

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import tilewright as tw
from tests.support import quantizing
from tests.support.casts import BY_128, E4M3, E5M2, FNUZ, quantized
from tests.support.quantizing import FP4

X = torch.randn(256, 96, generator=torch.Generator().manual_seed(0)).bfloat16()


def assert_shared(ours, theirs):
    assert (ours.data.data_ptr(), ours.scales.data_ptr()) == (theirs.qdata.data_ptr(), theirs.scale.data_ptr())
    assert ours.shape == theirs.shape
    torch.testing.assert_close(quantizing.values(ours), theirs.dequantize(torch.float32), rtol=2**-22, atol=0)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("kind", [E4M3, E5M2, FP4, None, 0.01])
def test_their_tensors_are_viewed_and_come_back(kind, swizzled):
    def convert(x):
        if isinstance(kind, torch.dtype):
            return MXTensor.to_mx(x, kind, is_swizzled_scales=swizzled)
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=kind and torch.tensor(kind), is_swizzled_scales=swizzled)

    for theirs in convert(X[:65]), convert(X[:65]).t(), convert(X.view(2, 128, 96)), convert(X[:1]):
        ours = tw.Scaled.from_torchao(theirs)
        assert_shared(ours, theirs)
        back = ours.to_torchao()
        assert_shared(ours, back)
        assert (type(back), back.dtype, back.scale.shape) == (type(theirs), theirs.dtype, theirs.scale.shape)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (tw.MXFP8, {"padded": True}),
        (tw.MXFP4.replace(rule="even"), {"axis": 0, "layout": "128x4"}),
        (tw.NVFP4, {"amax": 4.5, "axis": 0, "padded": True}),
        (tw.NVFP4.replace(amax_rows=16), {"global_scale": 0.01, "layout": "128x4"}),
    ],
)
def test_our_tensors_are_viewed(form, options):
    ours = quantized(X[:160], form, **options)
    assert_shared(ours, ours.to_torchao(torch.float32))


@pytest.mark.parametrize(
    ("shape", "form", "options", "match"),
    [
        ((32, 64), tw.MXFP8.replace(element=FNUZ), {}, "has no tensor of"),
        ((32, 128), BY_128, {}, "has no tensor of"),
        ((32, 64), tw.MXFP4, {"layout": "32x8"}, "no scale layout '32x8'"),
        ((32, 64), tw.MXFP4, {"global_scale": 2.0}, "no global scale"),
        ((32, 64), tw.MXFP8, {"axis": 0}, "adjacent elements"),
        ((32, 40), tw.MXFP8, {}, "whole blocks"),
        ((2, 100, 64), tw.NVFP4, {"layout": "128x4"}, "has 100 rows"),
    ],
)
def test_what_torchao_cant_hold_is_refused(shape, form, options, match):
    with pytest.raises(tw.ArgumentError, match=match) as caught:
        tw.Scaled.empty(shape, form, **options).to_torchao()
    assert caught.value.location.file == __file__


@pytest.mark.parametrize("layout", ["row-major", "128x4"])
@pytest.mark.parametrize("shape", [(0, 64), (32, 0), (0, 128, 64)], ids=str)
def test_an_empty_tensor_comes_back(shape, layout):
    mxfp8, nvfp4, mxfp4 = (tw.Scaled.empty(shape, form, layout=layout) for form in (tw.MXFP8, tw.NVFP4, tw.MXFP4))
    for ours in mxfp8, mxfp8.T, nvfp4, nvfp4.T, mxfp4:
        theirs = ours.to_torchao()
        assert theirs.shape == ours.shape and repr(tw.Scaled.from_torchao(theirs)) == repr(ours)
    with pytest.raises(tw.ArgumentError, match="from its transpose"):
        mxfp4.T.to_torchao()


def test_what_we_cant_hold_is_refused():
    batch = X[:200].view(2, 100, 96)
    for theirs, match in [
        (X, "given a Tensor"),
        (NVFP4Tensor.to_nvfp4(batch, is_swizzled_scales=True), "has 100 rows"),
    ]:
        with pytest.raises(tw.ArgumentError, match=match):
            tw.Scaled.from_torchao(theirs)


def test_each_expert_keeps_its_global_scale():
    theirs = NVFP4Tensor.to_nvfp4(X[:200].view(2, 100, 96), per_tensor_scale=torch.tensor([0.5, 3.0]).view(2, 1, 1))
    ours = tw.Scaled.from_torchao(theirs)
    torch.testing.assert_close(tw.ops.dequantize(ours), theirs.dequantize(torch.float32))
    assert torch.equal(ours.to_torchao().per_tensor_scale, theirs.per_tensor_scale)
    with pytest.raises(tw.ArgumentError, match=r"no global scales of shape \(1, 100, 1\)"):
        tw.Scaled(ours.data, ours.scales, tw.NVFP4, global_scale=torch.ones(100, 1)).to_torchao()


def test_torchao_is_not_imported_with_us():
    subprocess.run([sys.executable, "-c", "import sys, tilewright; assert 'torchao' not in sys.modules"], check=True)
