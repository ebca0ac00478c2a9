import pytest
import torch

import tilewright as tw
from tests.ops import products
from tests.ops.casts import BF16, F32
from tests.ops.products import E4M3


@pytest.mark.parametrize("kind", [E4M3, torch.float8_e4m3fnuz, tw.Format(E4M3, F32, block=(1, 72)), tw.MXFP4], ids=str)
@pytest.mark.parametrize("options", [{}, {"weighted": True}, {"mode": "mean"}], ids=str)
def test_embedding_bag(kind, options):
    products.embedding_bag(50, 72, [0, 3, 3, 4, 140], kind, **options).run()


@pytest.mark.parametrize("change", [{"table": [[1.0]]}, {"ids": torch.ones(3)}, {"ends": [1, 3]}], ids=min)
def test_embedding_bag_names_a_bad_argument(change):
    arguments = {"table": torch.ones(4, 8), "ids": torch.arange(3), "ends": torch.tensor([1, 3])}
    with pytest.raises(tw.ArgumentError, match=f"{min(change)} is "):
        tw.ops.embedding_bag(**arguments | change)


@pytest.mark.parametrize("form", [None, tw.MXFP4], ids=["bf16", "mxfp4"])
def test_moe_over_several_chunks_of_pairs(form):
    products.moe((2, 101, 64), 5, 96, 3, form).run()


@pytest.mark.parametrize("size", [2**-12, 1, 2**12])
def test_moe_gives_fp8_scales_a_global_scale(size):
    products.moe((2, 101, 64), 5, 96, 3, tw.NVFP4, size).run()


@pytest.mark.parametrize("size", [2**-12, 2**20])
@pytest.mark.parametrize("scale", [torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float16])
def test_moe_is_as_accurate_at_any_size(scale, size):
    arguments = products.moe((40, 64), 3, 32, 2, size=size).args
    want, got = (tw.ops.moe(*arguments, format=form).double() for form in (None, tw.Format(E4M3, scale)))
    assert (got - want).norm() < 0.1 * want.norm()


@pytest.mark.parametrize("junk", [1e30, torch.inf, torch.nan])
def test_a_token_with_no_expert_doesnt_touch_the_global_scale(junk):
    x, w_up, w_down, _, weights = products.moe((3, 64), 2, 32, 2).args
    experts = torch.tensor([[-1, 2], [0, 1], [1, -1]])
    want = tw.ops.moe(x[1:], w_up, w_down, experts[1:], weights[1:], format=tw.NVFP4)
    x[0] = junk
    y = tw.ops.moe(x, w_up, w_down, experts, weights, format=tw.NVFP4)
    assert want.any() and torch.equal(y[1:], want) and not y[0].any()


@pytest.mark.parametrize(("form", "launches"), [(None, 4), (tw.MXFP4, 5), (tw.NVFP4, 7)])
def test_only_quantizing_costs_moe_more_kernels(form, launches):
    assert len(products.moe((4, 64), 2, 32, 2, form).sources("sm_90a")) == launches


@pytest.mark.parametrize("weight", [torch.nan, torch.inf])
def test_an_expert_out_of_range_adds_nothing_whatever_its_weight(weight):
    x, w_up, w_down, _, weights = products.moe((3, 64), 2, 32, 2).args
    experts = torch.tensor([[0, -1], [2, 1], [-5, 7]])
    absent = (experts < 0) | (experts > 1)
    y = tw.ops.moe(x, w_up, w_down, experts, weights.masked_fill(absent, weight))
    assert torch.equal(y, tw.ops.moe(x, w_up, w_down, experts, weights.masked_fill(absent, 0)))
    assert y.any(1).tolist() == [True, True, False]


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_moe_finds_a_scale_for_each_whole_row(arch):
    call = products.moe((20, 64), 2, 32, 2, tw.Format(E4M3, F32, block=(1, 64)))  # as long as any row
    call.kwargs["format"] = tw.ops.FP8_PER_ROW
    call.simulate(arch)


@pytest.mark.parametrize("form", ["nvfp4", tw.ops.FP8_PER_TENSOR], ids=["a name", "per tensor"])
def test_moe_refuses_a_format_that_it_cannot_make(form):
    with pytest.raises(tw.ArgumentError, match="The format is"):
        tw.ops.moe(*products.moe((4, 64), 2, 32, 2).args, format=form)


def test_moe_of_no_tokens_and_of_misshapen_weights():
    x, w_up, w_down, experts, weights = products.moe((4, 64), 2, 32, 2).args
    assert tw.ops.moe(x[:0], w_up, w_down, experts[:0], weights[:0]).shape == (0, 64)
    with pytest.raises(tw.ArgumentError, match=r"w_down \(2, 64, 64\)"):
        tw.ops.moe(x, w_up, w_up, experts, weights)


@pytest.mark.parametrize("shape", [(64, 48), (3, 23, 48)], ids=str)
def test_the_linear_layer_follows_the_recipe(shape):
    torch.manual_seed(0)
    products.linear(shape, 80).run()


def test_the_linear_layer_gives_the_same_without_gradients():
    layer, x = tw.ops.NVFP4Linear(32, 16, bias=False, dtype=BF16), torch.randn(5, 32, dtype=BF16)
    y = layer(x)
    y.sum().backward()
    assert layer.weight.grad.isfinite().all()
    with torch.no_grad():
        assert torch.equal(layer(x), y)


@pytest.mark.parametrize("autocast", [BF16, torch.float16])
@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16])
def test_the_linear_layer_follows_autocast(dtype, autocast):
    torch.manual_seed(0)
    ours, theirs = tw.ops.NVFP4Linear(64, 48), torch.nn.Linear(64, 48)
    theirs.load_state_dict(ours.state_dict())
    x, dy = torch.randn(3, 23, 64, dtype=dtype, requires_grad=True), torch.randn(3, 23, 48, dtype=autocast)
    results = []
    for layer in ours, theirs:
        with torch.autocast("cpu", autocast):
            y = layer(x)
            with torch.no_grad():
                assert torch.equal(layer(x), y) and layer(x).dtype == autocast
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)])
    for got, want in zip(*results):
        assert got.dtype == want.dtype and (got - want).float().norm() < 0.25 * want.float().norm()


def test_the_linear_layer_takes_only_bf16_without_autocast():
    with pytest.raises(tw.ArgumentError, match=r"under torch\.autocast"):
        tw.ops.NVFP4Linear(32, 16)(torch.ones(4, 32))


def test_the_loss_of_a_regression_follows_that_of_bf16():
    torch.manual_seed(0)
    teacher, ours, theirs = torch.randn(32, 32) / 32**0.5, tw.ops.NVFP4Linear(32, 32), torch.nn.Linear(32, 32)
    theirs.load_state_dict(ours.state_dict())
    optimizer, losses = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], lr=3), []
    for _ in range(20):
        x = torch.randn(128, 32).to(BF16)
        target = x.float() @ teacher.T + 1 + torch.randn(128, 32) / 2
        with torch.autocast("cpu", BF16):
            plain = theirs(x)
        pair = torch.stack([(y.float() - target).square().mean() for y in (ours(x), plain)])
        optimizer.zero_grad()
        pair.sum().backward()
        optimizer.step()
        losses.append(pair.detach())
    quantized, plain = torch.stack(losses).T
    assert plain[-1] < plain[0] / 8
    # FP4 inputs and weights each add noise of about 1% of the signal's variance, which is one.
    torch.testing.assert_close(quantized, plain, rtol=0.02, atol=0.04)
