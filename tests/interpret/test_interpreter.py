"""The shared kernels in the interpreter, against fp64 references, with tiles both larger and smaller than the data."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support import kernels, operands
from tests.support.operands import VIEWS, assert_close, is_untouched_around, operand, poisoned
from tilewright import language
from tilewright.core.formats import FP8
from tilewright.interpret import interpret

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
BLOCK_FP8 = tw.Format(torch.float8_e4m3fnuz, F32, block=(128, 128))
FORMATS = [tw.NVFP4, tw.MXFP8, tw.MXFP4, BLOCK_FP8, tw.Format(torch.float8_e5m2, BF16, block=(3, 20))]


@pytest.fixture(params=[None, 16], ids=["one tile", "many tiles"])
def run(request):
    def run(kernel, *args, **kwargs):
        binding = language.bind(kernel.__wrapped__, args, kwargs)
        program = language.trace(kernel.__wrapped__, binding)
        interpret(program, binding.values(program), request.param)

    return run


def check_product(c, a, b):
    assert_close(c, operands.matmul(a, b), operands.matmul(a.abs(), b.abs()))
    assert is_untouched_around(c)


@pytest.mark.parametrize("kind", [BF16, F16, F32, *FP8, *FORMATS], ids=str)
def test_matmul(run, kind):
    (a, exact_a), (b, exact_b) = operand((37, 150), kind, seed=1), operand((131, 150), kind, seed=2)
    run(kernels.matmul, a, b, c := poisoned((37, 131)))
    check_product(c, exact_a, exact_b)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.data())
def test_a_load_is_exact_for_any_format_and_memory(data):
    kind = data.draw(st.sampled_from([BF16, F16, F32, *FP8, *FORMATS[:3]]))
    shape = [2 * data.draw(st.integers(0, 70)) for _ in range(2)]
    options = {"view": data.draw(st.sampled_from(VIEWS)), "seed": data.draw(st.integers(0, 99))}
    if isinstance(kind, tw.Format):
        options["axis"] = data.draw(st.sampled_from([-1, -2]))
        options["layout"] = data.draw(st.sampled_from(["row-major", "128x4"]))
        options["global_scale"] = data.draw(st.sampled_from([None, 0.25, torch.tensor([8.0])]))
    x, exact = operand(shape, kind, **options)
    kernels.copy(x, y := poisoned(shape, view=data.draw(st.sampled_from(VIEWS))))
    assert torch.equal(y.double(), exact)
    assert is_untouched_around(y)


@pytest.mark.parametrize("shape", [(0, 5, 32), (5, 0, 32), (5, 3, 0), (1, 1, 2)])
def test_empty_and_tiny_products(shape):
    m, n, k = shape
    (a, exact_a), (b, exact_b) = operand((m, k), BF16), operand((n, k), tw.NVFP4)
    kernels.matmul(a, b, c := poisoned((m, n)))
    check_product(c, exact_a, exact_b)


def test_the_extreme_e8m0_scales():
    scales = torch.tensor([[0], [254], [255]], dtype=torch.uint8)
    kernels.copy(tw.Scaled(torch.ones(3, 1).to(FP8[0]), scales, tw.MXFP8), y := torch.zeros(3, 1))
    assert y[:2, 0].tolist() == [2.0**-127, 2.0**127] and y[2].isnan()


def test_the_global_scale_applies_after_the_sum():
    sixes, scales = torch.full((8, 128), 0x77, dtype=torch.uint8), torch.full((8, 16), 448).to(FP8[0])
    c = poisoned((4, 8), F16)
    kernels.matmul(torch.ones(4, 256, dtype=F16), tw.Scaled(sixes, scales, tw.NVFP4, global_scale=2**-12), c)
    assert (c == 168).all()
    # Scaled first, each element would overflow.
    huge, c = tw.Scaled(sixes, scales, tw.NVFP4, global_scale=2.0**126), poisoned((4, 8))
    kernels.matmul(torch.full((4, 256), 2.0**-100), huge, c)
    assert (c == 6 * 448 * 256 * 2**26).all()


def test_rows_past_two_gigabytes():
    x = torch.empty(2 * (2**30 + 64) + 64, dtype=torch.uint8).as_strided((3, 64), (2**30 + 64, 1))
    values, exact = operand((3, 64), FP8[0])
    kernels.copy(x.copy_(values.view(torch.uint8)).view(FP8[0]), y := poisoned((3, 64)))
    assert torch.equal(y.double(), exact)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_stores_round_to_nearest_even_and_overflow(dtype):
    x = torch.arange(-(2**31), 2**31, 2**12).to(torch.int32).view(F32).view(1024, -1)
    kernels.copy(x, y := torch.zeros(x.shape, dtype=dtype))
    torch.testing.assert_close(y, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_gated_matmul(run):
    options = {"layout": "128x4", "global_scale": 2**-10}
    pairs = [operand((2, rows, 80), tw.NVFP4, seed=seed, **options) for seed, rows in enumerate((21, 35, 35))]
    run(kernels.gated_matmul, *(x for x, _ in pairs), c := poisoned((2, 21, 35), F16))
    expected = operands.gated_matmul(*(exact for _, exact in pairs))
    assert_close(c, expected, expected.abs() + 1, error=1e-5)


@pytest.mark.parametrize("beta", [0, -0.5])
def test_gemm_reads_c_only_if_beta_is_not_zero(run, beta):
    (a, exact_a), (b, exact_b) = operand((20, 50), BF16, seed=1), operand((33, 50), F16, seed=2)
    c, exact_c = operand((20, 33), F32) if beta else (poisoned((20, 33)), 0)
    run(kernels.gemm, a, b, c, 3, beta)
    assert_close(c, 3 * exact_a @ exact_b.T + beta * exact_c, 150)


def test_gemv(run):
    (a, exact_a), (b, exact_b) = operand((3, 40, 96), tw.NVFP4, seed=1), operand((3, 8, 96), tw.NVFP4, seed=2)
    run(kernels.gemv, a, b, c := poisoned((3, 40)))
    check_product(c[..., None], exact_a, exact_b[:, :1])


@pytest.mark.parametrize("ends", [[0, 19, 19, 50], [7, 20, 33, 41], [-3, 20, 2**40, 10]])
def test_ragged_groups(run, ends):
    ends = torch.tensor(ends, dtype=torch.int64 if max(ends) > 99 else torch.int32)
    pairs = [operand(shape, BF16, seed=seed) for seed, shape in enumerate([(50, 24), (50,), (4, 18, 24), (4, 18)])]
    run(kernels.grouped_matmul, *(x for x, _ in pairs), ends, y := poisoned((50, 18)))
    expected = operands.grouped_matmul(*(exact for _, exact in pairs), ends)
    torch.testing.assert_close(y.double(), expected, atol=1e-4, rtol=1e-5, equal_nan=True)
    assert is_untouched_around(y)

    (a, exact_a), (b, exact_b) = operand((17, 50), tw.MXFP8, seed=1), operand((20, 50), BF16, seed=2)
    run(kernels.grouped_along_k, a, b, ends, y := poisoned((4, 17, 20)))
    assert_close(y, operands.grouped_along_k(exact_a, exact_b, ends), exact_a.abs() @ exact_b.abs().T)

    (table, exact), ids = operand((30, 20), F16), torch.arange(50) * 7 % 36 - 3
    run(kernels.embedding_bag, table, ids, ends, y := poisoned((4, 20)))
    assert_close(y, operands.embedding_bag(exact, ids, ends), 50)


def test_rms_norm(run):
    (x, exact), (weight, exact_weight) = operand((35, 100), BF16, view="padded"), operand((100,), F32, seed=1)
    run(kernels.rms_norm, x, weight, y := poisoned((35, 100), BF16), 0.25)
    assert_close(y, operands.rms_norm(exact, exact_weight, 0.25))


@pytest.mark.parametrize("causal", [False, True])
def test_attention(run, causal):
    pairs = [operand((2, length, 24), F32, seed=seed) for seed, length in enumerate((37, 45, 45))]
    run(kernels.attention, *(x for x, _ in pairs), o := poisoned((2, 37, 24)), causal=causal)
    assert_close(o, operands.attention(*(exact for _, exact in pairs), causal), 4)


def test_matmul_each(run):
    shapes = [(20, 33, 64), (0, 8, 32), (1, 17, 96)]
    a = [operand((m, k), tw.NVFP4, seed=m, view=VIEWS[m % 3], global_scale=1.0 + m) for m, _, k in shapes]
    b = [operand((n, k), tw.NVFP4, seed=n, layout="128x4", global_scale=torch.tensor(n / 8)) for _, n, k in shapes]
    c = [poisoned((m, n)) for m, n, _ in shapes]
    run(kernels.matmul_each, [x for x, _ in a], [x for x, _ in b], c)
    for (_, exact_a), (_, exact_b), result in zip(a, b, c, strict=True):
        check_product(result, exact_a, exact_b)


@pytest.mark.parametrize("bias", [False, True])
def test_cast_transpose(run, bias):
    x, exact = operand((35, 21), BF16)
    q, qt, amax, dbias = poisoned((35, 21), F16), poisoned((21, 35), F16), torch.zeros(1), torch.ones(21)
    run(kernels.cast_transpose, x, torch.tensor([3.0]), q, qt, amax, *[dbias] * bias)
    assert torch.equal(q, (3 * exact).half()) and torch.equal(qt, q.T) and amax == exact.abs().max()
    assert_close(dbias, 1 + bias * exact.sum(0), 35)


def test_gated_backward(run):
    (grad, g), (x, exact) = operand((19, 21), BF16, seed=1), operand((19, 42), BF16, seed=2)
    run(
        kernels.gated_backward,
        grad,
        x,
        dx := poisoned((19, 42), BF16),
        act=tw.tanh,
        slope=lambda v: 1 - tw.tanh(v) ** 2,
    )
    exact.requires_grad_()
    (exact[:, :21].tanh() * exact[:, 21:]).backward(g)
    assert_close(dx, exact.grad, 4)


@pytest.mark.parametrize("rows", [48, 41])
def test_hadamard_columns(run, rows):
    (x, exact), (h, exact_h) = operand((rows, 19), BF16, seed=1), operand((16, 16), BF16, seed=2)
    run(kernels.hadamard_columns, x, h, out := poisoned((19, rows), BF16))
    assert_close(out, operands.hadamard_columns(exact, exact_h), 16)


def test_nothing_is_written_if_a_requirement_fails(run):
    a, b, c = [torch.ones(2, 4)] * 2, [torch.ones(3, 4), torch.ones(3, 5)], [poisoned((2, 3)), poisoned((2, 3))]
    with pytest.raises(
        tw.ArgumentError, match=r"b\[1\].shape\[1\] is 5, but k runs over a\[1\].shape\[1\], which is 4"
    ):
        run(kernels.matmul_each, a, b, c)
    assert all(map(math.isnan, torch.cat(c).flatten()))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_int64_saturates_to_a_byte_without_wrapping_first(dtype):
    x, limits = torch.tensor([[300, 2**31, 2**32, 2**32 + 5, -(2**32), -(2**63), 7]]), torch.iinfo(dtype)
    kernels.copy(x, y := torch.zeros(x.shape, dtype=dtype))
    assert torch.equal(y.long(), x.clamp(limits.min, limits.max))


def test_a_storage_can_still_be_resized_after_a_call():
    x, y = torch.ones(2, 3), torch.empty(2, 3)
    kernels.copy(x, y)
    kernels.copy.simulate("gfx950", x, y)
    assert x.untyped_storage().resizable() and y.untyped_storage().resizable()
