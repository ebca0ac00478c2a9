import pytest
import torch

import tilewright as tw
from tests.ops import casts
from tests.ops.casts import BF16, BOTH, F32
from tests.support import quantizing
from tilewright.ops import FP8_PER_ROW, FP8_PER_TENSOR, dequantize, quantize

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FORMATS = {
    "mxfp8": tw.MXFP8,
    "mxfp8 e5m2 floor": tw.MXFP8.replace(element=torch.float8_e5m2, rule="floor"),
    "mxfp8 fnuz": tw.MXFP8.replace(element=FNUZ),
    "mxfp4 even": tw.MXFP4.replace(rule="even"),
    "nvfp4": tw.NVFP4,
    "nvfp4 16x16 fnuz": tw.NVFP4.replace(amax_rows=16, scale=FNUZ),
    "1x128": tw.Format(E4M3, F32, block=(1, 128)),
    "128x128": tw.Format(E4M3, F32, block=(128, 128)),
    "per row": FP8_PER_ROW,
    "per tensor": FP8_PER_TENSOR,
    "per tensor e5m2": FP8_PER_TENSOR.replace(element=torch.float8_e5m2),
}
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


def hexadecimal(tensor):
    return " ".join(f"{byte:02X}" for byte in tensor.view(torch.uint8).flatten().tolist())


@every_format
@pytest.mark.parametrize(("dtype", "special"), [(BF16, False), (F32, True), (torch.float16, True)])
def test_both_ways_over_the_whole_range(form, dtype, special):
    casts.cast((2, 66, 150), form, dtype, special=special, axis=BOTH, running_amax=torch.zeros(1)).run()


@every_format
def test_one_way_from_a_view_and_transposed(form):
    casts.cast((34, 70), form, view="strided").run()
    casts.cast((34, 70), form, view="transposed", axis=-2, transpose=True).run()


@every_format
def test_an_empty_tensor(form):
    rows, columns = quantize(torch.empty(0, 64), form, axis=BOTH)
    assert dequantize(rows).shape == dequantize(columns).shape == (0, 64)


def test_padded_scales_of_65_by_96():
    call = casts.cast((65, 96), tw.MXFP8, axis=BOTH, padded=True)
    call.run()
    results = call.op(*call.args, **call.kwargs)
    assert [q.scales.shape for q in results] == [(128, 4), (4, 128)]
    for q in results:
        assert torch.equal(dequantize(q), quantizing.values(q))


@every_format
@pytest.mark.parametrize("transpose", [False, True])
def test_any_formats_scales_can_be_padded(form, transpose):
    casts.cast((2, 34, 70), form, axis=BOTH, padded=True, transpose=transpose).run()


@pytest.mark.parametrize("layout", ["128x4", "32x8"])
@pytest.mark.parametrize("form", [tw.MXFP8, tw.NVFP4], ids=["mxfp8", "nvfp4"])
def test_shuffled_scales(form, layout):
    casts.cast((2, 130, 80), form, axis=BOTH, layout=layout).run()


@pytest.mark.parametrize("amax", [None, torch.tensor(900.0), torch.tensor([700.0, 3000.0])])
@pytest.mark.parametrize("seed", [None, torch.tensor(2**40 + 5)])
def test_the_transform_with_any_amax_and_rounding(amax, seed):
    casts.cast((2, 48, 40), tw.NVFP4, axis=BOTH, hadamard=True, amax=amax, seed=seed).run()


def test_delayed_scaling_can_use_and_raise_one_amax():
    amax, x = torch.tensor(2.0), torch.tensor([[3.0, -1.0]])
    q = quantize(x, FP8_PER_TENSOR, amax=amax, running_amax=amax)
    assert (dequantize(q).tolist(), amax) == ([[2, -1]], 3)
    quantize(x / 8, FP8_PER_TENSOR, running_amax=amax)
    assert amax == 3


def test_a_result_keeps_its_own_amax():
    amax, x = torch.tensor(6.0), torch.full((1, 16), 6.0)
    q = quantize(x, tw.NVFP4, amax=amax)
    amax.zero_()
    torch.testing.assert_close(dequantize(q), x)


def test_worked_examples():
    x = torch.tensor([[3, -1, 0.1, 0]])
    assert hexadecimal(quantize(x, FP8_PER_TENSOR).data) == "7E F1 57 00"
    assert hexadecimal(quantize(x, FP8_PER_TENSOR.replace(element=FNUZ)).data) == "7F F2 58 00"

    q = quantize(torch.arange(1.0, 17)[:, None].to(BF16), tw.NVFP4, axis=-2, hadamard=True)
    assert (hexadecimal(q.scales), hexadecimal(q.data)) == ("7E", "DF 85 85 5F 75 11 A1 F6")

    x = torch.zeros(4, 16)
    x[:, :4] = torch.tensor([[12, -6, 1, 3.5], [1, 0.5, -0.3125, 0.0625], [0] * 4, [2**-20, -(2**-21), 0, 0]])
    for scale, scales, second in (E4M3, "7E 61 00 00", 0.9642857), (FNUZ, "7F 62 00 00", 1):
        q = quantize(x, tw.NVFP4.replace(scale=scale))
        assert (hexadecimal(q.scales), hexadecimal(q.data[:, :2])) == (scales, "D7 41 57 1C 00 00 F7 00")
        assert dequantize(q)[1, 0].item() == pytest.approx(second, abs=5e-8)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", casts.ACTIVATIONS)
def test_activations(activation, gated, backward):
    casts.fused((2, 37, 128), tw.MXFP8, activation, gated=gated, backward=backward, axis=BOTH).run()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "per row", "per tensor"])
def test_clamped_swiglu_into_each_kind_of_format(name, backward):
    casts.fused((37, 128), FORMATS[name], "qgelu", gated=True, limit=2.5, backward=backward).run()


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    ("form", "options"),
    [(tw.MXFP8, {"axis": -2}), (tw.MXFP4, {"layout": "128x4"}), (tw.NVFP4, {"global_scale": 0.3})],
)
def test_dequantize(form, options, dtype):
    casts.dequantize((3, 65, 96), form, dtype, **options).run()


X = torch.ones(32, 64, dtype=BF16)


@pytest.mark.parametrize(
    ("x", "form", "options", "message"),
    [
        (X.int(), tw.MXFP8, {}, "x is torch.int32"),
        (X[0], tw.MXFP8, {}, "two dimensions"),
        (X, E4M3, {}, "The format is"),
        (X, tw.MXFP8, {"axis": (1, -1)}, "axis is"),
        (X[:, :63], tw.NVFP4, {}, "packed in pairs"),
        (X, tw.MXFP8, {"layout": "tiled"}, "no scale layout"),
        (X, tw.MXFP8, {"activation": "swish"}, "'swish'"),
        (X, tw.MXFP8, {"gated": True}, "activation is None"),
        (X, tw.MXFP8, {"activation": "silu", "limit": 7.0}, "gated=True"),
        (X, tw.MXFP8, {"activation": "silu", "gated": True, "limit": 0.0}, "positive"),
        (X[:, :63], tw.MXFP8, {"activation": "silu", "gated": True}, "63 columns"),
        (X, tw.MXFP8, {"activation": "silu", "gated": True, "grad": X}, r"grad is .* \(32, 64\)"),
        (X[:, :48], tw.MXFP8, {"activation": "silu", "gated": True, "grad": X[:, :24]}, "blocks of 32"),
        (X, tw.NVFP4, {"hadamard": True}, "axis -2"),
        (X[:24], tw.NVFP4, {"hadamard": True, "axis": -2}, "24 rows"),
        (X, tw.MXFP8, {"amax": torch.ones(1)}, "no global scale"),
        (X, tw.NVFP4, {"amax": torch.ones(2)}, "amax is"),
        (X, tw.NVFP4, {"amax": 3.0}, "amax is a float"),
        (X, tw.NVFP4, {"seed": 3}, "seed"),
        (X, tw.MXFP8, {"dbias": torch.ones(32)}, "dbias is"),
        (X, FP8_PER_ROW, {"seed": torch.tensor(1)}, "with blocks"),
        (X, FP8_PER_ROW, {"axis": BOTH, "activation": "silu", "gated": True}, "whole column"),
        (X, tw.Format(E4M3, F32, block=(1, 1000)), {}, "FP8_PER_ROW"),
    ],
)
def test_what_a_cast_refuses(x, form, options, message):
    running = torch.zeros(())
    with pytest.raises(tw.ArgumentError, match=message):
        quantize(x, form, running_amax=running, **options)
    assert running == 0


def test_an_error_names_the_callers_line():
    with pytest.raises(tw.ArgumentError, match=r"^test_casts.py:\d+: The activation is 'swish'"):
        quantize(X, tw.MXFP8, activation="swish")
