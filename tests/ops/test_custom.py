"""The operators under opcheck and torch.compile, and an author's own."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import SwizzleType
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tests.ops import casts, products
from tests.ops.casts import BF16, BOTH
from tests.support import kernels, quantizing
from tests.support.operands import operand

matmul = tw.ops.custom_op("tests::matmul", mutates=["c"])(kernels.matmul)
matmul_each = tw.ops.custom_op("tests::matmul_each", mutates=["c"])(kernels.matmul_each)


@tw.ops.custom_op("tests::product")
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    c = a.new_empty(a.shape[0], b.shape[0])
    kernels.matmul(a, b, c)
    return c


CALLS = {
    "quantize nvfp4": lambda: casts.cast((32, 48), tw.NVFP4, axis=BOTH, hadamard=True, seed=torch.tensor(3)),
    "quantize mxfp8": lambda: casts.fused((32, 128), tw.MXFP8, "silu", gated=True, backward=True, layout="128x4"),
    "quantize per tensor": lambda: casts.cast((8, 16), tw.ops.FP8_PER_TENSOR, axis=BOTH, transpose=True),
    "dequantize": lambda: casts.dequantize((8, 64), tw.NVFP4, global_scale=0.3),
    "gemm": lambda: products.gemm((8, 32), 16, beta=0.5),
    "scaled_mm": lambda: products.scaled_mm(8, 16, 32, "row", bias=True),
    "scaled_grouped_mm": lambda: products.scaled_grouped_mm("k", 8, 20, 96, [32, 96], tw.MXFP8),
    "scaled_mm, named": lambda: products.scaled_mm(8, 16, 256, "1x128", "128x128", swizzle=SwizzleType.NO_SWIZZLE),
    "scaled_grouped_mm, named": lambda: products.scaled_grouped_mm(
        "m", 8, 20, 96, [3, 8], tw.NVFP4, swizzle=SwizzleType.SWIZZLE_32_4_4, two=True
    ),
    "moe nvfp4": lambda: products.moe((6, 32), 3, 32, 2, tw.NVFP4),
    "embedding_bag": lambda: products.embedding_bag(9, 32, [2, 5], tw.MXFP8),
    "moe": lambda: products.moe((6, 32), 3, 32, 2, tw.MXFP4),
}
every_call = pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


class Dispatched(TorchDispatchMode):
    """Keeps the calls that aren't of aten's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "aten":
            self.calls.append((op, args, kwargs))
        return op(*args, **kwargs or {})


@pytest.fixture
def comparable_bytes(monkeypatch):
    """opcheck compares tensors with arithmetic, of which torch has none for floats of one byte. So they go as bytes."""

    def as_bytes(compare):
        def narrow(x):
            return isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize == 1

        return lambda *args, **kwargs: compare(
            *torch.utils._pytree.tree_map_only(narrow, lambda x: x.view(torch.uint8), args), **kwargs
        )

    monkeypatch.setattr(torch, "allclose", as_bytes(torch.allclose))
    monkeypatch.setattr(torch.testing, "assert_close", as_bytes(torch.testing.assert_close))


def opcheck(function, *args, **kwargs):
    with Dispatched() as mode:
        function(*args, **kwargs)
    ((op, args, kwargs),) = mode.calls
    assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@every_call
def test_opcheck(make, comparable_bytes):
    call = make()
    opcheck(call.op, *call.args, **call.kwargs)


@every_call
def test_a_whole_graph_is_compiled(make):
    call = make()
    call.run(compiled(call.op))


@every_call
def test_autocast_changes_nothing(make):
    call = make()
    with torch.autocast("cpu", torch.float16):
        result = call.op(*call.args, **call.kwargs)
    call.check(result, *call.args, **call.kwargs)


def test_a_cast_is_compiled_with_dynamic_arguments():
    call = CALLS["quantize per tensor"]()
    call.run(compiled(call.op, dynamic=True))


def test_one_graph_serves_every_number_of_rows():
    graphs, weight = [], operand((24, 64), tw.NVFP4, global_scale=0.3)[0]

    def layer(x):
        y = x.new_empty(x.shape[0], 24)
        tw.ops.gemm(tw.ops.quantize(x, tw.NVFP4), weight, y)
        return y

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    fast = compiled(layer, backend=backend, dynamic=True)
    for rows in 5, 40, 131:
        x = torch.randn(rows, 64)
        assert torch.equal(fast(x), layer(x))
    assert len(graphs) == 1


@pytest.mark.parametrize(("rows", "dtype"), [(20, BF16), (20, torch.float32), (0, BF16)])
def test_the_linear_layer_is_compiled_forward_and_backward(rows, dtype):
    layer, x = tw.ops.NVFP4Linear(32, 16), torch.randn(rows, 32, dtype=dtype, requires_grad=True)
    results = []
    for function in layer, compiled(layer):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.float16, enabled=dtype != BF16):
            y = function(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("form", [tw.MXFP8, tw.NVFP4], ids=["mxfp8", "nvfp4"])
def test_an_authors_kernel_takes_and_writes_scaled_tensors(form, comparable_bytes):
    a, b = tw.ops.quantize(torch.randn(8, 64), tw.MXFP4), torch.randn(64, 64)

    def function(a, b):
        c = tw.Scaled.empty((8, 64), form)
        matmul(a, b, c=c)
        return c

    assert torch.equal(quantizing.values(compiled(function)(a, b)), quantizing.values(function(a, b)))
    opcheck(matmul, a, b, function(a, b))


def test_an_authors_kernel_takes_lists():
    (a, x), (b, w) = operand((4, 16), BF16), operand((6, 16), BF16, seed=1)
    c = [torch.empty(4, 6), torch.empty(6, 4)]
    compiled(matmul_each)([a, b], [b, a], c)
    torch.testing.assert_close(c, [(x @ w.T).float(), (w @ x.T).float()])


def test_a_gradient_is_refused_until_one_is_registered():
    a, b = torch.randn(2, 4, 8).requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        product(a, b).sum().backward()
    torch.library.register_autograd(
        "tests::product",
        lambda ctx, grad: (product(grad, ctx.saved_tensors[1].T), product(grad.T, ctx.saved_tensors[0].T)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    ours, theirs = (torch.autograd.grad(c.square().sum(), [a, b]) for c in (product(a, b), a @ b.T))
    torch.testing.assert_close(ours, theirs)


def test_what_no_schema_holds_is_refused():
    with pytest.raises(tw.ArgumentError, match="parameter x of tests::bare has no annotation"):
        tw.ops.custom_op("tests::bare")(lambda x: None)
    with pytest.raises(tw.ArgumentError, match="tests::gated can't be an operator"):
        tw.ops.custom_op("tests::gated", mutates=["dx"])(kernels.gated_backward)


def test_eager_calls_import_no_compiler_of_torchs():
    code = "import sys, torch, tilewright as tw; tw.ops.quantize(torch.ones(2, 32), tw.MXFP8); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tilewright.ops" in modules
    assert "torch._dynamo" not in modules


def test_no_e8m0_reaches_an_operator_that_writes():
    """Inductor would fail on it, and takes too long to run here."""
    with Dispatched() as mode:
        q = tw.ops.quantize(torch.ones(4, 32), tw.MXFP8, dbias=torch.empty(32))
        tw.ops.gemm(q, q, torch.empty(4, 4))
    assert q.scales.dtype == torch.float8_e8m0fnu
    crossed = torch.utils._pytree.tree_leaves([(args, op(*args)) for op, args, _ in mode.calls])
    assert {x.dtype for x in crossed if isinstance(x, torch.Tensor)} == {torch.float32, torch.uint8, q.data.dtype}


def test_the_manuals_examples_run(tmp_path):
    manual = Path(__file__).parents[2] / "docs" / "ops.md"
    script = tmp_path / "manual.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", manual.read_text(encoding="utf-8"), re.DOTALL)))
    y = torch.empty(2, 3)
    runpy.run_path(str(script))["double"](torch.ones(2, 3), y)
    assert (y == 2).all()
