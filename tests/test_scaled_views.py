"""A tw.Scaled is indexed, split, saved and read back as a tensor is."""

import copy

import pytest
import torch
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

import tilewright as tw
from tests.support import quantizing
from tests.support.operands import assert_close, operand

E4M3 = torch.float8_e4m3fn
INT4 = tw.Format(torch.uint4, torch.float16, block=(1, 32))
SQUARES = tw.Format(E4M3, torch.float32, block=(16, 32))
S = type("Keys", (), {"__getitem__": lambda _, key: key})()
EACH = torch.rand(3, 70, 1, generator=torch.Generator().manual_seed(0)) + 0.5
VIEWS = [
    (
        (3, 70, 88),
        tw.NVFP4,
        {"global_scale": EACH},
        [S[1], S[-1, 5:61:3], S[..., 16:], S[:, 4], S[1:, :0], S[..., 88:]],
    ),
    ((3, 70, 88), tw.MXFP4, {"global_scale": EACH[:, :1]}, [S[2, :, 32:64], S[::2], S[:, 3:4, :-24]]),
    ((2, 88, 9), tw.MXFP8, {"axis": -2}, [S[:, 64:, 2:7], S[1, :32]]),
    ((40, 104), INT4, {"zeros": "each", "words": True}, [S[3:9, 32:], S[:, :96]]),
    ((40, 104), SQUARES, {}, [S[16:, 64:], S[:32], S[40:]]),
    ((9, 50), tw.ops.FP8_PER_ROW, {}, [S[2:5, 7:33], S[:, ::3]]),
    ((9, 50), tw.ops.FP8_PER_TENSOR, {}, [S[1::2, 49:]]),
    ((3, 300, 80), tw.NVFP4, {"layout": "128x4"}, [S[1], S[:, 128:], S[::2, 128:256], S[2, 256:]]),
]


@pytest.mark.parametrize(("shape", "form", "options", "keys"), VIEWS)
def test_a_view_has_the_values_of_the_same_index(shape, form, options, keys):
    q, exact = operand(shape, form, **options)
    for key in keys:
        view = q[key]
        assert_close(tw.ops.dequantize(view), exact[key])
        for part, whole in (view.data, q.data), (view.scales, q.scales):
            assert part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


@pytest.mark.parametrize("options", [{"padded": True}, {"layout": "32x8", "data_layout": "16x16"}], ids=str)
def test_padded_and_shuffled_tensors_are_split(options):
    q, x = tw.Scaled.empty((2, 80, 96), tw.MXFP4, **options), torch.randn(2, 80, 96)
    tw.ops.gemm(x, torch.eye(96), q)
    want = quantizing.round_trip(x, tw.MXFP4)
    for sizes, dim in (32, 1), ([64, 0, 16], -2), (1, 0):
        for view, piece in zip(q.split(sizes, dim), want.split(sizes, dim), strict=True):
            assert torch.equal(tw.ops.dequantize(view), piece)
    assert torch.equal(tw.ops.dequantize(q[:, 32:][1, 32:]), want[1, 64:])


@pytest.mark.parametrize("form", [tw.MXFP8, INT4], ids=["mxfp8", "with zeros"])
def test_a_negative_index_counts_from_the_last_row_and_not_from_the_padding(form):
    q = tw.Scaled.empty((2, 5, 64), form, padded=True)
    tw.ops.gemm(torch.randn(2, 5, 64), torch.eye(64), q)
    assert torch.equal(tw.ops.dequantize(q[:, -2]), tw.ops.dequantize(q)[:, -2])


@pytest.mark.parametrize(
    ("cut", "match"),
    [
        (lambda q: q[:, 8:], "multiples of 16"),
        (lambda q: q[:, :40], "multiples of 16"),
        (lambda q: q[:, ::2], "step of 2"),
        (lambda q: q[::-1], "step of -1"),
        (lambda q: q[:, 0], "remove dimension 1"),
        (lambda q: q[0, :, :], "doesn't fit 2 dimensions"),
        (lambda q: q[torch.tensor([0])], "by a Tensor"),
        (lambda q: q[None], "by a NoneType"),
        (lambda q: q.split([1, 2]), "can't be split"),
        (lambda q: q.split(1, 2), "dim is 2"),
        (lambda q: tw.Scaled.empty(q.shape, q.format, layout="128x4")[2:], "multiples of 128"),
        (lambda q: tw.Scaled.empty(q.shape, q.format, layout="128x4")[:, 16:], "along its blocks"),
    ],
)
def test_a_cut_that_needs_a_copy_is_refused(cut, match):
    with pytest.raises(tw.ArgumentError, match=match):
        cut(tw.Scaled.empty((4, 64), tw.NVFP4))


def test_experts_are_iterated_and_indexed_under_compile():
    q, exact = operand((3, 8, 64), tw.NVFP4, global_scale=EACH[:, :1])
    assert [expert.global_scale.item() for expert in q] == EACH[:, 0, 0].tolist()
    take = torch.compile(lambda q: tw.ops.dequantize(q[1].split(32, 1)[1]), fullgraph=True, backend="eager")
    assert_close(take(q), exact[1, :, 32:])


@pytest.mark.parametrize(("shape", "form", "options", "keys"), VIEWS)
def test_it_is_made_again_from_its_attributes_and_from_a_file(shape, form, options, keys, tmp_path):
    q, exact = operand(shape, form, **options)
    names = "axis", "layout", "data_layout", "global_scale", "amax", "seed", "zeros"
    again = tw.Scaled(q.data, q.scales, q.format, **{name: getattr(q, name) for name in names})
    torch.save({"q": again}, tmp_path / "q.pt")
    loaded = copy.deepcopy(torch.load(tmp_path / "q.pt")["q"])
    assert (loaded.ndim, loaded.device, q.to("meta").device.type) == (len(shape), torch.device("cpu"), "meta")
    assert_close(tw.ops.dequantize(loaded), exact)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("form", [tw.NVFP4, tw.MXFP8, SQUARES], ids=["nvfp4", "mxfp8", "squares"])
def test_quantize_takes_a_global_scale(form, compiles):
    x = quantizing.wild((34, 70), special=False)

    def cast(x):
        return tw.ops.quantize(x, form, axis=(-1, -2), transpose=True, global_scale=0.37)

    for q in (torch.compile(cast, fullgraph=True, backend="aot_eager") if compiles else cast)(x):
        assert q.amax is None and q.global_scale.item() == pytest.approx(0.37)
        quantizing.assert_quantized(q, x)


def test_quantize_takes_a_global_scale_for_each_expert():
    x, each = torch.randn(3, 5, 48), EACH[:, :1] / 2688
    q = tw.ops.quantize(x, tw.NVFP4, global_scale=each)
    for e in range(3):
        quantizing.assert_quantized(q[e], x[e])
        assert q[e].global_scale == each[e]


def test_a_static_scale_is_the_scale_of_fp8_by_tensor():
    x, scale = torch.randn(5, 48) * 100, torch.tensor(0.3)
    q = tw.ops.quantize(x, tw.ops.FP8_PER_TENSOR, global_scale=scale)
    assert q.scales == scale and q.global_scale is None
    assert torch.equal(q.data.float(), (x * (1 / scale)).clamp(-448, 448).to(E4M3).float())


@pytest.mark.parametrize(
    ("form", "options", "match"),
    [
        (tw.NVFP4, {"global_scale": 1.0, "amax": torch.ones(1)}, "Both amax"),
        (tw.NVFP4, {"global_scale": 0.0}, "positive"),
        (tw.NVFP4, {"global_scale": torch.ones(1, 32)}, "doesn't broadcast"),
        (tw.NVFP4, {"global_scale": "1"}, "is a str"),
        (tw.ops.FP8_PER_ROW, {"global_scale": 1.0}, "its own"),
        (tw.ops.FP8_PER_TENSOR, {"global_scale": torch.ones(4, 1)}, r"shape \(4, 1\)"),
    ],
)
def test_a_bad_global_scale_is_refused(form, options, match):
    with pytest.raises(tw.ArgumentError, match=match):
        tw.ops.quantize(torch.ones(4, 32), form, **options)


@pytest.mark.parametrize("granularity", [PerRow(), PerTensor(), PerBlock([128, 128]), PerBlock([1, 128])], ids=str)
def test_torchaos_float8_tensors_are_viewed(granularity):
    theirs = Float8Tensor.from_hp(torch.randn(256, 384), granularity=granularity)
    for own in theirs, theirs.t():
        ours = tw.Scaled.from_torchao(own)
        assert ours.data.data_ptr() == own.qdata.data_ptr()
        torch.testing.assert_close(tw.ops.dequantize(ours), own.dequantize(), rtol=2**-22, atol=0)
