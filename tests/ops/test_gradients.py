"""A forward pass runs whatever requires grad, and a backward pass gives the true gradient or raises."""

import io

import pytest
import torch
from torch.autograd import forward_ad

import tilewright as tw
from tests.ops import products
from tests.ops.casts import BF16
from tests.ops.test_custom import compiled, matmul_each
from tests.support import kernels
from tilewright.ops import dequantize, gemm, quantize

ONE = torch.ones(4, 32)


@tw.ops.custom_op("tests::copy_twice", mutates=["y"])
def copy_twice(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    kernels.copy(x, y)
    kernels.copy(x, z := torch.empty_like(x))
    return z


def product(a, b, c=None, **options):
    c = torch.empty(4, 4) if c is None else c
    gemm(a, b, c, **options)
    return c


def into_a_view(x):
    whole = torch.zeros(8, 4)
    product(x, ONE, whole[4:].T)
    return whole


def into_a_view_of_what_is_tracked(x):
    whole = x * 2
    product(ONE, ONE, whole[:, 4:8], beta=0.5)
    return whole


def into_a_list(x):
    whole = torch.empty(2, 4, 4)
    matmul_each([ONE, x], [ONE, ONE], [whole[0], whole[1]])
    return whole[1]


def with_part(x, name, form=tw.NVFP4):
    q = quantize(ONE, form)
    parts = {"data": q.data, "scales": q.scales}
    parts[name] = x[:, : parts[name].shape[1]].to(parts[name].dtype) if name in parts else x.max()
    return tw.Scaled(format=form, **parts)


def by_product(x, name, shape):
    quantize(x, tw.MXFP8, **{name: (merged := torch.zeros(shape))})
    return merged


def written_copy(x):
    copy_twice(x, y := torch.empty(4, 32))
    return y


def into_out(x):
    a = ONE.to(products.E4M3)
    return tw.ops.scaled_mm(a, a.T, x.max(), torch.ones(()), out=torch.empty(4, 4))


def mixture(x):
    return tw.ops.moe(x, torch.ones(1, 8, 32), torch.ones(1, 32, 4), torch.zeros(4, 1).int(), torch.ones(4, 1))


PATHS = {
    "a": lambda x: product(x, ONE),
    "a and b": lambda x: product(x, x),
    "bias": lambda x: product(ONE, ONE, bias=x[0, :4]),
    "beta": lambda x: product(ONE, ONE, x[:, :4] * 1, beta=0.5),
    "overwritten": lambda x: product(ONE, ONE, x[:, :4] * 1),
    "view": into_a_view,
    "view of tracked": into_a_view_of_what_is_tracked,
    "one after another": lambda x: product(into_a_view(x), ONE[:, :4], torch.empty(8, 4)),
    "list": into_a_list,
    "data": lambda x: product(with_part(x, "data", tw.MXFP8), ONE),
    "scales": lambda x: product(ONE, with_part(x, "scales")),
    "e8m0 scales": lambda x: product(ONE, with_part(x, "scales", tw.MXFP4)),
    "amax": lambda x: product(with_part(x, "amax"), ONE),
    "global scale": lambda x: dequantize(with_part(x, "global_scale")),
    "e8m0 scales, decoded": lambda x: dequantize(with_part(x, "scales", tw.MXFP4)),
    "scaled result": lambda x: dequantize(product(x, ONE, tw.Scaled.empty((4, 4), tw.MXFP4))),
    "quantized": lambda x: product(quantize(x, tw.NVFP4), ONE),
    "quantized and moved": lambda x: dequantize(quantize(x, tw.MXFP4).to("cpu")),
    "fp32 scales of a cast": lambda x: quantize(x, tw.ops.FP8_PER_ROW).scales,
    "amax of a cast": lambda x: quantize(x, tw.NVFP4).amax,
    "dbias": lambda x: by_product(x, "dbias", 32),
    "running_amax": lambda x: by_product(x, "running_amax", ()),
    "own, written": written_copy,
    "own, returned": lambda x: copy_twice(x, torch.empty(4, 32)),
    "out": into_out,
    "moe": lambda x: product(mixture(x), ONE),
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_the_forward_pass_runs_and_the_backward_pass_raises(path, is_compiled):
    """x also reaches the loss by another way, so a gradient that vanished would go unseen."""

    def loss(x):
        return path(x).sum() + x.sum()

    x = torch.nn.Parameter(torch.rand(4, 32) + 1)
    result = (compiled(loss) if is_compiled else loss)(x)
    with torch.no_grad():
        assert result == loss(x)
    with pytest.raises(RuntimeError, match=r"reached \w+::\w+, which has no autograd formula"):
        torch.autograd.grad(result, x)


@pytest.mark.parametrize("is_view", [False, True])
def test_a_graph_that_writes_its_input_marks_it(is_view):
    x, whole = torch.ones(4, 32, requires_grad=True), torch.zeros(4, 4)
    compiled(lambda x, c: gemm(x, ONE, c))(x, whole.T if is_view else whole)
    assert (whole == 32).all()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (whole.sum() + x.sum()).backward()


def test_an_exported_program_raises_too():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return product(quantize(x, tw.NVFP4), self.weight)

    layer = Layer(32, 4)
    y = torch.export.export(layer, (ONE,)).module()(ONE)
    assert torch.equal(y, layer(ONE))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (y.sum() + layer.weight.sum()).backward()


@pytest.mark.parametrize("is_strict", [False, True], ids=["traced", "strict"])
@pytest.mark.parametrize("name", ["a", "view", "list", "data", "own, returned", "moe"])
def test_an_exported_program_that_writes_an_argument_is_saved_and_loaded(name, is_strict):
    class Layer(torch.nn.Linear):
        def forward(self):
            return PATHS[name](self.weight)

    layer, file = Layer(32, 4), io.BytesIO()
    torch.export.save(torch.export.export(layer, (), strict=is_strict), file)
    y = torch.export.load(io.BytesIO(file.getvalue())).module()()
    assert torch.equal(y, layer())
    with pytest.raises(RuntimeError, match="no autograd formula"):
        y.sum().backward()


def test_a_forward_pass_with_parameters_may_fill_the_pieces_of_a_buffer():
    w, whole = torch.nn.Parameter(torch.ones(4, 32)), torch.empty(3, 4, 4)
    for step, pieces in (1, whole.unbind()), (2, (whole[i] for i in range(3))):
        for i, piece in enumerate(pieces):
            gemm(ONE * i, w, piece, alpha=step)
            assert (piece + 1 == 32 * i * step + 1).all()


def test_gradients_that_need_no_operator_still_arrive():
    x, other = torch.ones(4, 32, requires_grad=True), torch.ones(4, 4, requires_grad=True)
    c = product(x, ONE)
    x.sum().backward()
    assert (x.grad == 1).all() and (torch.autograd.grad((c * other).sum(), other)[0] == 32).all()


def test_a_function_of_the_users_gives_the_gradient():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return product(a, b)

        @staticmethod
        def backward(ctx, dc):
            a, b = ctx.saved_tensors
            return product(dc, b.T, torch.empty_like(a)), product(dc.T, a.T, torch.empty_like(b))

    generator = torch.Generator().manual_seed(0)  # small integers, whose sums are exact in any order
    a, b = (torch.randint(-4, 5, (4, 32), generator=generator).float().requires_grad_() for _ in "ab")
    want = torch.autograd.grad((a @ b.T).square().sum(), [a, b])
    for function in Product.apply, compiled(lambda a, b: Product.apply(a, b)):
        torch.testing.assert_close(torch.autograd.grad(function(a, b).square().sum(), [a, b]), want)


def test_what_autograd_cant_record_is_refused_before_it_is_written():
    x, leaf = torch.ones(4, 32, requires_grad=True), torch.zeros(4, 4, requires_grad=True)
    raw = tw.Scaled(torch.zeros(4, 4, dtype=torch.uint8), torch.zeros(4, 1, dtype=torch.uint8), tw.MXFP8)
    for c, match in (leaf, "a leaf that requires grad"), (leaf.T, "a leaf"), (raw, "held as uint8"):
        with pytest.raises(tw.ArgumentError, match=match):
            gemm(x, ONE, c)
    assert not leaf.any() and not raw.data.any()
    with torch.no_grad():
        assert (product(x, ONE, leaf) == 32).all() and (dequantize(product(x, ONE, raw)) == 32).all()


@pytest.mark.parametrize("name", ["a", "quantized", "global scale", "moe"])
def test_a_tangent_is_refused(name):
    with forward_ad.dual_level():
        assert PATHS[name](ONE).isfinite().all()
        with pytest.raises(tw.ArgumentError, match="no forward-mode derivative"):
            PATHS[name](forward_ad.make_dual(ONE.clone(), ONE))


def test_the_linear_layer_has_no_second_derivative():
    layer, x = tw.ops.NVFP4Linear(32, 16), torch.randn(16, 32, dtype=BF16, requires_grad=True)
    (dx,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="gradient of tw.ops.Linear, which has no autograd formula"):
        torch.autograd.grad(dx.square().sum() + layer.weight.sum(), layer.weight)


@pytest.mark.parametrize(
    "run", [kernels.copy, lambda *x: kernels.copy.simulate("sm_90a", *x)], ids=["call", "simulate"]
)
@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[2:].T], ids=["whole", "view"])
def test_a_kernel_that_overwrites_a_tracked_tensor_cuts_off_its_gradient(run, part):
    leaf = torch.ones(4, 32, requires_grad=True)
    y = leaf * 2
    run(torch.zeros_like(part(y)), part(y))
    assert not part(y).any()
    with pytest.raises(RuntimeError, match="A gradient has reached copy"):
        y.sum().backward()
    with pytest.raises(tw.ArgumentError, match="would overwrite y, a leaf"):
        run(torch.zeros_like(part(leaf)), part(leaf))
    assert leaf.all()
    with torch.no_grad():
        run(torch.zeros_like(leaf), leaf)
    assert not leaf.any()
