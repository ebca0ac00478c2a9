"""What a trace is specialised on, the key of a warm call, and the arguments that are refused."""

import itertools

import pytest
import torch

import tilewright as tw
from tests.language.tracing import traced
from tests.support import kernels
from tests.support.operands import VIEWS, operand
from tilewright.core.index import Var, known
from tilewright.ir.ops import Pick
from tilewright.language import bind

X = torch.zeros(4, 8)
GEMM = kernels.gemm.__wrapped__


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def first_tensor(x):
    program, values = traced(kernels.copy, x, torch.empty(tuple(x.shape), device=x.data.device))
    return program.tensors[0], values


def test_sweeping_rows_needs_one_signature():
    calls = [(meta(m, 512), meta(128, 512), meta(m, 128), 1.0, 0) for m in range(1, 300)]
    assert len({bind(GEMM, call, {}).signature for call in calls}) == 1


@pytest.mark.parametrize(
    ("x", "contiguous", "alignment", "multiples", "regular"),
    [
        (meta(7, 96), 1, 16, [1, 32], True),
        (meta(512, 7).T, 0, 2, [1, 1], True),
        (meta(1025)[1:].view(8, 128), 1, 2, [1, 64], True),
        (meta(8, 24)[:, ::2], None, 4, [1, 1], True),
        (meta(1, 9), 1, 16, [1, 1], True),
        (meta(256, 1), 0, 16, [256, 1], True),
        (meta(8, 8)[:, :1], 1, 16, [1, 1], True),
        (meta(1, 8).expand(4, 8), 1, 16, [1, 8], True),
        (meta(0, 8), 1, 16, [1, 8], False),
    ],
)
def test_classes(x, contiguous, alignment, multiples, regular):
    tensor, _ = first_tensor(x)
    data = tensor.data
    found = data.contiguous, data.alignment, [extent.multiple for extent in tensor.shape], data.regular
    assert found == (contiguous, alignment, multiples, regular)


def test_the_planes_of_a_swizzled_tensor():
    tensor, values = first_tensor(operand((200, 160), tw.NVFP4, layout="128x4", global_scale=0.5)[0])
    assert (tensor.data.granules, tensor.data.atom_bytes, values[tensor.data.strides[0]]) == ((1, 2), 1, 80)
    scales = tensor.scales
    assert (scales.granules, known(scales.strides[1]), values[scales.strides[0]]) == ((128, 64), 512, 1536)
    assert str(scales.atom) == "1 (4 bit:8)  0 (4 bit:32)(32 bit:128)"
    assert values[tensor.global_scale] == 0.5


def assert_within_class(var, value):
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    assert var.low <= number <= var.high and number % var.multiple == 0, var


def test_every_value_obeys_its_variable_and_a_pick_allows_every_item():
    for kind, views in itertools.product([torch.float16, tw.NVFP4], itertools.combinations(VIEWS, 2)):
        a = [operand((4, 64 + 8 * n), kind, view=view)[0] for n, view in enumerate(views)]
        program, values = traced(kernels.matmul_each, a, a, [torch.zeros(4, 4)] * 2)
        for var, value in values.items():
            assert_within_class(var, value)
        picked = next(op.tensor for op in program.body.find(Pick) if op.tensor.name == "a")
        for plane in filter(None, (picked.data, picked.scales)):
            for item in plane.items:
                pairs = zip(*((x.pointer, *x.shape, *x.strides) for x in (plane, item)), strict=True)
                for own, theirs in pairs:
                    assert isinstance(own, Var) or own == theirs
                    assert_within_class(own, values.get(theirs, theirs.low))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_storage_numbers_join_tensors_that_overlap(device):
    flat = torch.zeros(48, device=device)

    def storages(*starts):
        program, _ = traced(kernels.matmul, *(flat[start : start + 16].view(4, 4) for start in starts))
        return [tensor.storage for tensor in program.tensors]

    assert storages(0, 16, 32) == [0, 1, 2]
    assert storages(0, 32, 15) == [0, 1, 0]
    assert storages(30, 0, 15) == [0, 0, 0]
    apart = traced(kernels.matmul, *(torch.zeros(4, 4, device=device) for _ in range(3)))[0]
    assert [tensor.storage for tensor in apart.tensors] == [0, 1, 2]


def test_a_list_of_scaled_tensors_may_be_annotated_so():
    def first_rows(xs: list[tw.Scaled], y: tw.Tensor):
        for g, n in tw.grid(tw.each(len(xs)), y.shape[1]):
            y[g, n] = xs[g][0, n]

    xs = [tw.ops.quantize(torch.full((2, 32), value), tw.MXFP8) for value in (1.0, 2.0)]
    tw.kernel(first_rows)(xs, y := torch.zeros(2, 32))
    assert y[:, 0].tolist() == [1, 2]


def test_annotations_and_parameters():
    numbers = bind(GEMM, (torch.nn.Parameter(X), X, X, 2, True), {}).numbers
    assert numbers == [2, 1] and all(type(number) is float for number in numbers)
    kernels.copy(torch.nn.Parameter(X + 1), y := torch.zeros(4, 8))
    assert (y == 1).all()


def freed():
    tensor = torch.zeros(4, 8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("x", "match"),
    [
        (X.double(), "Argument x is torch.float64"),
        (X.to(torch.complex64).conj(), "Argument x is torch.complex64"),
        (X.to(torch.uint64), "wrap codes and their scales"),
        (X.to_sparse(), "Argument x is sparse"),
        (X.to(torch.complex64).conj().imag, "Argument x is a lazily negated"),
        (freed(), "Argument x has no memory"),
        (X.numpy(), "Argument x is a ndarray"),
        (1.0, "Argument x is a float"),
        ([X], "Argument x is a list"),
        (meta(4, 8), "Argument y is on cpu, but x is on meta"),
        (torch.zeros(1, 1).expand(2**31 - 1, 1), "an extent can be"),
        (X[0], "Argument x has 1 dimensions"),
        (X[:, :7], r"x.shape\[1\] is 7, but n runs over y.shape\[1\], which is 8"),
    ],
    ids=itertools.count(),
)
def test_bad_tensors_are_refused(x, match):
    with pytest.raises(tw.ArgumentError, match=match) as caught:
        kernels.copy(x, y := torch.ones(4, 8))
    assert caught.value.location.file == kernels.__file__ and (y == 1).all()


@pytest.mark.parametrize(
    ("kernel", "args", "kwargs", "match"),
    [
        (kernels.copy, (X,), {}, "missing a required argument: 'y'"),
        (kernels.copy, (X, X, X), {}, "too many"),
        (kernels.copy, (X, X), {"z": 1}, "unexpected keyword"),
        (kernels.copy, (X, X[None]), {}, r"3 extents \(y.shape\[0\], .* names 2"),
        (kernels.matmul, (X[0], X, X), {}, r"a has 1 dimensions, but the kernel reads a.shape\[1\]"),
        (kernels.attention, (X, X, X, X), {}, "q has 2 dimensions, but the kernel unpacks 3"),
        (kernels.attention, (X, X, X, X), {"causal": X}, "keyword-only"),
        (kernels.gemm, (X, X, X, X, 1), {}, "alpha is a Tensor"),
        (kernels.gemv, (X[None], X[None, :0], torch.zeros(1, 4)), {}, "no index 0"),
        (kernels.grouped_along_k, (X, X, X[0], torch.zeros(8, 4, 4)), {}, "Group ends are int32"),
        (kernels.matmul_each, ([X, X.half()], [X], [X]), {}, r"a\[1\] differs from a\[0\]"),
        (kernels.matmul_each, ([X, 1], [X], [X]), {}, r"a\[1\] is a int"),
        (kernels.matmul_each, ([X] * 2, [X], [torch.zeros(4, 4)]), {}, "a has 2 items, but g runs over 1"),
        (tw.kernel(lambda count: None), (2**31,), {}, "over 32 bits"),
    ],
)
def test_bad_calls_are_refused(kernel, args, kwargs, match):
    with pytest.raises(tw.ArgumentError, match=match):
        kernel(*args, **kwargs)
