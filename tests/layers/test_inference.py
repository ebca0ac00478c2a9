"""QuantizedLinear against fp64 sums of independently decoded weights, and as a module of torch's."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch.nn.utils import prune

import tilewright as tw
from tests.ops import casts
from tests.support import quantizing
from tests.support.operands import assert_close, operand

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
INT4 = tw.Format(torch.uint4, torch.float16, block=(1, 32))
WEIGHTS = {
    "nvfp4": (tw.NVFP4, {"global_scale": 0.013}),
    "swizzled": (tw.MXFP4, {"layout": "128x4"}),
    "columns": (tw.MXFP8, {"axis": -2}),
    "rows": (tw.ops.FP8_PER_ROW, {}),
    "squares": (tw.Format(E4M3, torch.float32, block=(16, 64)), {"view": "transposed"}),
    "int4": (INT4, {"zeros": "each", "words": True}),
    "int4, one zero": (INT4, {"zeros": 8}),
}
every_weight = pytest.mark.parametrize("kind", WEIGHTS)


def layer_of(kind, seed=0, **options):
    form, own = WEIGHTS[kind]
    weight, exact = operand((37, 104), form, seed=seed, **own)
    return tw.ops.QuantizedLinear(
        weight, torch.nn.Parameter(operand((37,), torch.float32, seed=seed)[0]), **options
    ), exact


def decoded(x, form):
    amax = casts.largest(x) if form == tw.NVFP4 else None
    whole = form.replace(block=tuple(map(min, form.block, x.shape))) if casts.is_whole(form) else form
    return quantizing.dequantize(*casts.expected(x, form, -1), whole, amax=amax).double()


@every_weight
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_result_and_the_gradients(kind, dtype):
    order = torch.randperm(104)
    (layer, w), x = layer_of(kind, order=order), torch.randn(3, 7, 104, dtype=dtype, requires_grad=True)
    y, bias, ordered = layer(x), layer.bias.detach(), x.detach().double()[..., order]
    assert y.dtype == dtype
    assert_close(y.detach(), ordered @ w.T + bias, ordered.abs() @ w.abs().T + bias.abs())
    dy = torch.randn_like(y)
    dx, dbias = torch.autograd.grad(y, [x, layer.bias], dy)
    assert_close(
        dx[..., order], dy.double() @ w, dy.double().abs() @ w.abs(), error=max(torch.finfo(dtype).eps, 2**-19)
    )
    assert_close(dbias, dy.double().sum((0, 1)), dy.double().abs().sum((0, 1)))


@pytest.mark.parametrize("kind", ["nvfp4", "rows"])
@pytest.mark.parametrize(
    "inputs", [tw.NVFP4, tw.MXFP8, tw.MXFP8.replace(block=(1, 128)), tw.ops.FP8_PER_ROW, tw.ops.FP8_PER_TENSOR]
)
def test_quantized_inputs(kind, inputs):
    (layer, w), x = layer_of(kind, inputs=inputs), torch.randn(21, 104) * torch.rand(21, 1) * 50
    q, bias = decoded(x, inputs), layer.bias.detach()
    assert_close(layer(x).detach(), q @ w.T + bias, q.abs() @ w.abs().T + bias.abs())


def test_a_static_input_scale_clips_and_gradients_pass_straight_through():
    (layer, w), x = layer_of("nvfp4", inputs=tw.NVFP4, input_scale=1 / 2688), torch.randn(5, 104, requires_grad=True)
    q, y = quantizing.round_trip(x.detach(), tw.NVFP4, global_scale=1 / 2688).double(), layer(x)
    assert q.abs().max() < 1.001 < x.abs().max()
    assert_close(y.detach(), q @ w.T + layer.bias.detach(), q.abs() @ w.abs().T + 4)
    y.sum().backward()
    assert_close(x.grad, w.sum(0).expand(5, -1), w.abs().sum(0))


@every_weight
def test_the_state_travels(kind, tmp_path):
    options = {"inputs": tw.NVFP4, "input_scale": 0.00123}
    (layer, _), x = layer_of(kind, **options), torch.randn(2, 104)
    layer.bias.data = layer.bias.data.round()
    want = layer(x)
    torch.save(layer.state_dict(), tmp_path / "state.pt")
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "state.safetensors")
    for state in torch.load(tmp_path / "state.pt"), safetensors.torch.load_file(tmp_path / "state.safetensors"):
        other = layer_of(kind, seed=1, **options)[0].to("meta")
        assert other.get_scaled("weight").scales.is_meta and other(x.to("meta")).shape == want.shape
        other.to_empty(device="cpu").load_state_dict(state)
        assert torch.equal(other(x), want)
    converted = copy.deepcopy(layer).to(BF16).half()
    assert converted.bias.dtype == torch.float16 and torch.equal(converted(x), want)


def test_a_state_of_another_format_is_refused():
    e4m3, e5m2 = (tw.ops.quantize(torch.randn(4, 32), tw.MXFP8.replace(element=x)) for x in (E4M3, torch.float8_e5m2))
    layer, before = tw.ops.QuantizedLinear(e4m3), tw.ops.dequantize(e4m3)
    with pytest.raises(tw.ArgumentError, match=r"weight was saved as torch\.float8_e5m2"):
        layer.load_state_dict(tw.ops.QuantizedLinear(e5m2).state_dict())
    with pytest.raises(tw.ArgumentError, match="no weight_format"):
        layer.load_state_dict(torch.nn.Linear(32, 4, bias=False).state_dict(), strict=False)
    assert torch.equal(tw.ops.dequantize(layer.get_scaled("weight")), before)


def test_it_is_compiled_and_exported_for_any_number_of_tokens():
    (layer, _), x = layer_of("nvfp4", inputs=tw.NVFP4), torch.randn(2, 5, 104, requires_grad=True)
    results = [f(x) for f in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y.square().sum(), [x, layer.bias])) for y in results], rtol=0, atol=0
    )
    program = torch.export.export(layer, (x.detach(),), dynamic_shapes=[{1: torch.export.Dim("tokens")}]).module()
    for tokens in 1, 19:
        x = torch.randn(2, tokens, 104)
        assert torch.equal(program(x), layer(x))


@pytest.mark.parametrize("to", [tw.NVFP4, "mxfp8"])
def test_an_exported_layer_is_saved_and_loaded(to):
    model, file = tw.ops.convert(torch.nn.Sequential(torch.nn.Linear(32, 16)), to), io.BytesIO()
    program = torch.export.export(model, (torch.ones(5, 32),), dynamic_shapes=[{0: torch.export.Dim("tokens")}])
    torch.export.save(program, file)
    x = torch.randn(9, 32)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))


def test_autocast_and_no_tokens():
    (layer, _), x = layer_of("int4"), torch.randn(3, 104)
    with torch.autocast("cpu", BF16):
        y = layer(x)
    assert y.dtype == BF16 and torch.equal(y, layer(x.to(BF16)))
    layer(x[:0].requires_grad_()).sum().backward()
    assert not layer.bias.grad.any()


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda q: tw.ops.QuantizedLinear(torch.ones(4, 32)), "weight is torch.float32"),
        (lambda q: tw.ops.QuantizedLinear(q, torch.ones(5)), r"bias is .* \(5,\)"),
        (lambda q: tw.ops.QuantizedLinear(q, order=torch.ones(32)), "order is torch.float32"),
        (lambda q: tw.ops.QuantizedLinear(q, input_scale=1.0), "aren't quantized"),
        (lambda q: tw.ops.QuantizedLinear(q, inputs="nvfp4"), "The format is 'nvfp4'"),
        (lambda q: tw.ops.QuantizedLinear(q)(torch.ones(2, 31)), "32 columns"),
        (lambda q: tw.ops.QuantizedLinear(q).get_scaled("bias"), "no scaled tensor 'bias'"),
    ],
)
def test_bad_arguments_are_refused(call, match):
    with pytest.raises(tw.ArgumentError, match=match):
        call(tw.Scaled.empty((4, 32), tw.NVFP4))


def model_of(last=16):
    shared = torch.nn.Linear(32, 32)
    return torch.nn.Sequential(shared, torch.nn.ReLU(), torch.nn.Sequential(shared, torch.nn.Linear(32, last)))


def test_convert_quantizes_each_layer_once():
    model, x = model_of().eval(), torch.randn(3, 32)
    want = copy.deepcopy(model)
    want[0].weight.data = decoded(want[0].weight.data, tw.NVFP4).float()
    assert tw.ops.convert(model, tw.NVFP4, skip="*.1") is model
    assert model[0] is model[2][0] and type(model[2][1]) is torch.nn.Linear and not model[0].training
    torch.testing.assert_close(model(x), want(x))


def test_convert_keeps_the_parameters_for_training():
    before = list((model := model_of()).parameters())
    tw.ops.convert(model, "mxfp8")
    assert model[2][1].recipe == tw.ops.RECIPES["mxfp8"] and list(map(id, model.parameters())) == list(map(id, before))


@pytest.mark.parametrize(
    ("to", "options", "match"),
    [
        ("nvfp4", {}, r"2\.1 can't be converted\. The layer has 32 inputs and 10 outputs"),
        ("fp8", {}, "no recipe 'fp8'"),
        ("mxfp8", {"inputs": tw.MXFP8}, "its own format"),
        (tw.NVFP4, {"skip": ["head"]}, "matches 'head'"),
        (tw.NVFP4, {"skip": "*"}, r"no torch\.nn\.Linear"),
    ],
)
def test_a_refused_conversion_changes_nothing(to, options, match):
    before = list((model := model_of(10)).modules())
    with pytest.raises(tw.ArgumentError, match=match):
        tw.ops.convert(model, to, **options)
    assert list(model.modules()) == before


def test_a_weight_that_a_hook_computes_is_not_trained():
    prune.l1_unstructured((model := model_of())[2][1], "weight", 0.5)
    with pytest.raises(tw.ArgumentError, match=r"2\.1 can't be converted\. Its weight is computed by a hook"):
        tw.ops.convert(model, "fp8_row")
