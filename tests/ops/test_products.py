import enum

import pytest
import torch
from torch.nn.functional import ScalingType, SwizzleType
from torchao.prototype.moe_training.kernels.mxfp8 import quant as torchao_groups

import tilewright as tw
from tests.ops import products
from tests.ops.casts import BF16, F32
from tests.ops.products import E4M3
from tests.support.operands import operand, poisoned

FNUZ, E5M2 = torch.float8_e4m3fnuz, torch.float8_e5m2
KINDS = {"fp8": E4M3, "mxfp8": tw.MXFP8, "mxfp4": tw.MXFP4, "nvfp4": tw.NVFP4}
PLAIN, SWIZZLED = SwizzleType.NO_SWIZZLE, SwizzleType.SWIZZLE_32_4_4
SPLITS = [
    ("m", (300, 44, 160), [0, 130, 131, 131, 290]),
    ("n", (44, 300, 160), [0, 130, 131, 131, 300]),
    ("k", (130, 44, 416), [0, 160, 192, 192, 384]),
    (None, (130, 44, 160), [0, 0, 0]),
]


@pytest.fixture(autouse=True)
def cuda_layouts(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)


@pytest.fixture
def rocm(monkeypatch, cuda_layouts):
    monkeypatch.setattr(torch.version, "hip", "7.1.0")


@pytest.mark.parametrize(
    "scalings",
    [["tensor"], ["row"], ["1x128"], ["1x128", "128x128"], ["128x128", "1x128"], [tw.MXFP8], [tw.MXFP4], [tw.NVFP4]],
    ids=str,
)
@pytest.mark.parametrize("shape", [(130, 144, 288), (1, 16, 96)], ids=str)
def test_scaled_mm(shape, scalings):
    for swizzle in None, PLAIN, *[SWIZZLED] * isinstance(scalings[0], tw.Format):
        products.scaled_mm(*shape, *scalings, bias=True, swizzle=swizzle).run()


def test_scaled_mm_with_two_levels_of_scales():
    products.scaled_mm(130, 48, 96, tw.NVFP4, bias=True, swizzle=SWIZZLED, two=True).run()


@pytest.mark.parametrize(
    "scalings", [["tensor"], ["row"], ["1x128"], ["1x128", "128x128"], ["128x128", "1x128"]], ids=str
)
def test_the_named_calls_are_what_torch_takes(scalings):
    call = products.scaled_mm(256, 384, 1024, *scalings, swizzle=PLAIN)
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in call.args]
        theirs = torch.nn.functional.scaled_mm(*fakes, **call.kwargs)
    ours = call.op(*call.args, **call.kwargs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


@pytest.mark.parametrize("form", [tw.MXFP8, tw.MXFP4, tw.NVFP4], ids=["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(128, 256, 256), (40, 48, 160)], ids=str)
def test_rocm_has_mx_scales_unswizzled_unless_a_swizzle_is_named(shape, form, rocm):
    for swizzle in None, SWIZZLED:
        products.scaled_mm(*shape, form, swizzle=swizzle).run()
        products.scaled_grouped_mm("m", *shape, [7, shape[0]], form, swizzle=swizzle).run()


@pytest.mark.parametrize("held", [(48, 4), (64, 4), (128, 4)])
def test_rocm_takes_scales_flat_and_with_spare_rows(held, rocm):
    call = products.scaled_mm(40, 40, 128, tw.MXFP8, swizzle=PLAIN)
    a, b, scale_a, recipe, scale_b = call.args[:5]
    scale_a, scale_b = (torch.cat([x, poisoned((held[0] - 40, 4), x.dtype)]).flatten() for x in (scale_a, scale_b))
    call.check(tw.ops.scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16))
    call.check(tw.ops.scaled_mm(a, b, scale_a, recipe, scale_b, recipe))
    with pytest.raises(tw.ArgumentError, match=r"read unswizzled(.|\n)*\(40, 4\)"):
        tw.ops.scaled_mm(a, b, scale_a[4:], scale_b, out_dtype=BF16)


def test_the_swizzle_of_later_torchs_is_aiters(monkeypatch):
    call, later = products.scaled_mm(64, 32, 256, tw.MXFP4, swizzle=PLAIN), enum.Enum("SwizzleType", ["SWIZZLE_32_8"])
    monkeypatch.setattr(torch.nn.functional, "SwizzleType", later)
    for i in 2, 4:
        call.args[i] = call.args[i].view(-1, 2, 16, 1, 2, 4).permute(0, 3, 5, 2, 4, 1).flatten()
    call.args[6:] = [later.SWIZZLE_32_8] * 2
    call.run()


def test_torchs_keywords_and_out():
    call = products.scaled_mm(20, 32, 64, "row")
    a, b, scale_a, scale_b = call.args
    for op in torch._scaled_mm, tw.ops.scaled_mm:
        for out in poisoned((20, 32), BF16), torch.empty(0, dtype=BF16):
            assert op(input=a, mat2=b, scale_a=scale_a, scale_b=scale_b, out=out) is out
            call.check(out)
    call.check(tw.ops.scaled_mm(a=a, b=b, scale_a=scale_a, scale_b=scale_b, out_dtype=BF16))
    for out in torch.empty(32, 20, dtype=BF16), torch.empty(20, 32):
        with pytest.raises(tw.ArgumentError, match=r"Pass torch.bfloat16 of shape \(20, 32\)"):
            tw.ops.scaled_mm(*call.args, out_dtype=BF16, out=out)


def test_scaled_mm_of_other_dtypes():
    products.scaled_mm(20, 32, 64, "row", elements=(FNUZ, E5M2), out_dtype=F32).run()
    products.scaled_mm(20, 32, 64, "tensor", out_dtype=E4M3).run()


@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_scaled_mm_agrees_with_torch_on_the_cpu(scaling):
    call = products.scaled_mm(20, 32, 64, scaling, bias=True)
    call.run(torch._scaled_mm)
    assert call.op(*call.args).dtype == torch._scaled_mm(*call.args).dtype
    call = products.scaled_mm(20, 32, 64, scaling, bias=True, swizzle=PLAIN)
    call.run(torch.nn.functional.scaled_mm)
    for options in {}, {"output_dtype": None}, {"contraction_dim": (1, 0), "use_fast_accum": True}:
        assert call.op(*call.args, **options).dtype == torch.nn.functional.scaled_mm(*call.args, **options).dtype


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(("split", "shape", "ends"), SPLITS)
def test_scaled_grouped_mm(split, shape, ends, kind):
    for swizzle in None, PLAIN:
        products.scaled_grouped_mm(split, *shape, ends, kind, swizzle=swizzle).run()


@pytest.mark.parametrize(("split", "shape", "ends"), SPLITS)
def test_scaled_grouped_mm_with_a_global_scale_for_each_group(split, shape, ends):
    call = products.scaled_grouped_mm(split, *shape, ends, tw.NVFP4, swizzle=SWIZZLED, two=True)
    call.run()
    single = {name: call.kwargs[name][0] for name in ("scale_b", "scale_recipe_b")}
    with pytest.raises(tw.ArgumentError, match="Only one operand has a TensorWise scale"):
        call.op(*call.args, **call.kwargs | single)


@pytest.mark.parametrize(
    ("split", "shape", "ends"), [("m", (200, 44, 256), [70, 70, 200]), ("k", (130, 44, 224), [160, 224])]
)
def test_torchaos_buffers_of_scales_are_taken(split, shape, ends):
    call = products.scaled_grouped_mm(split, *shape, ends, tw.MXFP8)
    a, b, _, scale_b, offs = call.args
    scale_a, plain_b = (operand((rows, shape[2]), tw.MXFP8, seed=i + 1)[0].scales for i, rows in enumerate(shape[:2]))
    if split == "m":
        scale_a, _ = torchao_groups.torch_to_blocked_2d_M_groups(scale_a, offs)
    else:
        scale_a, scale_b = (torchao_groups.torch_to_blocked_2d_K_groups(x, offs // 32)[0] for x in (scale_a, plain_b))
    assert scale_a.numel() % 512
    call.check(tw.ops.scaled_grouped_mm(input=a, mat2=b, scale_a=scale_a, scale_b=scale_b, offs=offs))


@pytest.mark.parametrize("split", ["m", "k"])
def test_a_group_past_the_end_of_its_scales_is_nan(split):
    a, b, scale_a, scale_b, offs = products.scaled_grouped_mm(split, 64, 16, 64, [32, 64], tw.MXFP8).args
    first, second = tw.ops.scaled_grouped_mm(a, b, scale_a.flatten()[:512], scale_b, offs).chunk(2)
    assert first.isfinite().all() and second.isnan().all()


@pytest.mark.parametrize("split", ["m", "n", "k", None])
def test_the_grouped_calls_are_what_torch_takes_and_gives(split):
    call = products.scaled_grouped_mm(split, 32, 32, 32, [16, 32])
    theirs = torch._scaled_grouped_mm(*(x if x is None else x.to("meta") for x in call.args), **call.kwargs)
    ours = call.op(*call.args)
    assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({0: torch.ones(8, 64)}, "a is torch.float32"),
        ({0: torch.ones(8, 48).to(E4M3)}, "48 columns, but b has 64 rows"),
        ({2: torch.ones(8)}, r"scale_a has shape \(8,\)"),
        ({3: torch.ones(16, 1)}, r"\(1, 16\) by row"),
        ({3: torch.ones(512).to(E4M3)}, "one dtype"),
        ({2: torch.ones(8, 4).to(E4M3), 3: torch.ones(512).to(E4M3)}, "128x4"),
        ({4: torch.ones(8)}, "bias has 8 elements"),
        ({4: 1.0}, "bias is a float"),
        ({5: torch.ones(())}, "scale_result is given"),
        ({6: torch.int32}, "The result can't be"),
    ],
)
def test_what_scaled_mm_refuses(changes, message):
    arguments = [*products.scaled_mm(8, 16, 64, "row").args, None, None, None]
    with pytest.raises(tw.ArgumentError, match=message):
        tw.ops.scaled_mm(*(changes.get(i, x) for i, x in enumerate(arguments)))


@pytest.mark.parametrize(
    ("scaling", "changes", "message"),
    [
        ("row", {3: ScalingType.TensorWise}, "one element for TensorWise"),
        ("row", {3: ScalingType.BlockWise1x128}, r"Pass \(512, 4\) for BlockWise1x128"),
        ("row", {3: ScalingType.BlockWise1x32}, "float8_e8m0fnu for BlockWise1x32"),
        ("row", {3: [ScalingType.RowWise, ScalingType.TensorWise]}, "Pass one tensor with"),
        ("row", {5: 1}, "scale_recipe_b holds a int"),
        ("row", {6: SWIZZLED}, "can be swizzled"),
        ("row", {10: (1, 1)}, "contraction_dim"),
        ("128x128", {4: torch.ones(4, 4)}, "transpose of a checkpoint's"),
        (tw.MXFP8, {7: None}, "swizzle_b is missing"),
        (tw.MXFP8, {2: torch.ones(16, 512).to(torch.float8_e8m0fnu).T}, "read unswizzled"),
        (
            tw.NVFP4,
            {2: [torch.ones(512, 32).to(E4M3), torch.ones(2)], 3: [ScalingType.BlockWise1x16, ScalingType.TensorWise]},
            "has 2 elements",
        ),
    ],
)
def test_what_scaled_mm_refuses_with_recipes(scaling, changes, message):
    arguments = [*products.scaled_mm(512, 512, 512, scaling, swizzle=PLAIN).args, None, BF16, ()]
    with pytest.raises(tw.ArgumentError, match=message) as caught:
        tw.ops.scaled_mm(*(changes.get(i, x) for i, x in enumerate(arguments)))
    assert caught.value.location.file == __file__


def test_gemm_leaves_an_alpha_that_it_refuses_as_it_was():
    a, alpha = tw.ops.quantize(torch.ones(8, 32), tw.MXFP8), torch.tensor(3.0)
    a = tw.Scaled(a.data, a.scales, tw.MXFP8, global_scale=2.0)
    with pytest.raises(tw.ArgumentError, match="alpha is a Tensor"):
        tw.ops.gemm(a, a, torch.empty(8, 8), alpha=alpha)
    assert alpha == 3


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (E4M3, {4: None}, "offs is missing"),
        (E4M3, {4: torch.ones(2)}, "offs is torch.float32"),
        (E4M3, {4: [3, 8]}, "offs is a list"),
        (E4M3, {4: torch.ones(3).int()}, "2 matrices, but there are 3 groups"),
        (E4M3, {2: torch.ones(8, 1)}, "scale_a has shape"),
        (E4M3, {5: torch.ones(16)}, "no bias"),
        (tw.MXFP8, {2: torch.ones(8, 2).to(torch.float8_e8m0fnu)}, "whole tiles"),
    ],
)
def test_what_scaled_grouped_mm_refuses(kind, changes, message):
    arguments = [*products.scaled_grouped_mm("m", 8, 16, 64, [3, 8], kind).args, None]
    with pytest.raises(tw.ArgumentError, match=message):
        tw.ops.scaled_grouped_mm(*(changes.get(i, x) for i, x in enumerate(arguments)))


@pytest.mark.parametrize("route", [None, "fused", "workspace"])
@pytest.mark.parametrize("scale", [E4M3, FNUZ])
def test_gemm(route, scale):
    form = tw.NVFP4.replace(scale=scale)
    products.gemm((37, 80), 50, form, route=route).run()
    products.gemm((2, 37, 80), 50, form, route=route, beta=-2.0).run()
    products.gemm((2, 37, 80), 50, form, route=route, shared=False).run()


def test_gemm_can_quantize_its_result():
    a, b = torch.randint(-3, 4, (2, 40, 64), generator=torch.Generator().manual_seed(0)).to(BF16)
    c = tw.Scaled.empty((40, 40), tw.MXFP8)
    tw.ops.gemm(a, b, c)
    assert torch.equal(tw.ops.dequantize(c), tw.ops.dequantize(tw.ops.quantize(a.float() @ b.float().T, tw.MXFP8)))


def test_the_routes_differ_in_their_launches():
    fused, workspace = (products.gemm((512, 512), 512, route=r).sources("sm_90a") for r in ("fused", "workspace"))
    assert [sum(source.count("@cute.kernel") for source in sources) for sources in (fused, workspace)] == [1, 3]


def test_the_workspace_refuses_to_round():
    q = tw.ops.quantize(torch.ones(4, 16), tw.ops.FP8_PER_ROW)
    with pytest.raises(tw.ArgumentError, match="bf16 can't hold the values of a"):
        tw.ops.gemm(q, q, torch.empty(4, 4), route="workspace")
