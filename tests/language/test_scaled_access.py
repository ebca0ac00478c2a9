import pytest
import torch

import tilewright as tw
from tests.language.tracing import assert_refused, run, traced
from tests.support import casts, kernels, operands, quantizing
from tests.support.operands import assert_close, poisoned
from tests.support.quantizing import assert_quantized, destination
from tilewright.core.dtypes import BF16, F32
from tilewright.ir.ops import Dot

ENDS = torch.tensor([5, 64])


def test_a_number_or_a_row_is_broadcast_before_it_is_quantized():
    def kernel(x, y, z):
        for m, n in tw.grid(*y.shape):
            y[m, n], z[m, n] = x[n], 3

    x, y, z = casts.moderate((1, 70))[0], destination((40, 70), tw.MXFP8, axis=0), destination((40, 70), tw.NVFP4)
    run(kernel, x, y, z)
    assert_quantized(y, x.expand(40, -1))
    assert_quantized(z, torch.full(z.shape, 3))


def test_a_vector_and_an_empty_tensor_are_stored():
    def kernel(x, y):
        for n in tw.grid(*y.shape):
            y[n] = x[n]

    run(kernel, x := quantizing.wild((100,), seed=1), y := destination((100,), tw.MXFP4))
    assert_quantized(y, x)
    run(kernel, x[:0], y := destination((0,), tw.MXFP4))
    assert y.scales.shape == (0,)


def test_gated_backward_stores_each_half_by_whole_blocks():
    grad, x = torch.randn(65, 96).bfloat16(), torch.randn(65, 192).bfloat16()
    outputs = poisoned(x.shape), destination(x.shape, tw.MXFP8), destination(x.shape, tw.MXFP8, axis=0)
    for dx in outputs:
        kernels.gated_backward(grad, x, dx, act=tw.tanh, slope=tw.sigmoid)
    assert_quantized(outputs[1], outputs[0])
    assert_quantized(outputs[2], outputs[0])


def test_gated_matmul_quantizes_its_own_result():
    inputs = [casts.quantized(torch.randn(rows, 64), tw.NVFP4) for rows in (33, 48, 48)]
    inputs = [tw.Scaled(x.data[None], x.scales[None], x.format) for x in inputs]
    kernels.gated_matmul(*inputs, exact := poisoned((1, 33, 48)))
    kernels.gated_matmul(*inputs, c := destination(exact.shape, tw.NVFP4, amax=exact.abs().max(), layout="128x4"))
    assert_quantized(c, exact)


@pytest.mark.parametrize(
    ("shift", "length", "match"),
    [(16, 32, "n is offset by 16"), (32, 40, "80 elements, but this store ends at 72"), (64, 32, "ends at 96")],
)
def test_an_offset_store_that_cuts_a_block_is_refused(shift, length, match):
    def kernel(y, shift, length):
        for m, n in tw.grid(y.shape[0], length):
            y[m, n.offset(shift)] = 1  # here

    y = destination((4, 80), tw.MXFP8)
    assert_refused(kernel, y, shift, length, match=match, kind=tw.ArgumentError)
    assert (y.data.view(torch.uint8) == quantizing.POISON).all()
    run(kernel, y, -32, 64)
    run(kernel, y, 32, 48)
    assert_quantized(y, torch.ones(4, 80))


def test_a_block_axis_is_neither_ragged_nor_single_positions():
    def ragged(ends, y):
        for (_, m), n in tw.grid(tw.ragged(y.shape[0], ends), y.shape[1]):
            y[m, n] = 1  # here

    def rounded(ends, y):
        for (_, m), n in tw.grid(tw.ragged(y.shape[0], ends), y.shape[1]):
            y[m, n] = y[m, n].T.to(tw.MXFP4).T  # here

    def single(ends, y):
        for m, n in tw.grid(tw.each(y.shape[0]), y.shape[1]):
            y[m, n] = 1  # here

    def scattered(ends, y):
        for m, n in tw.grid(*y.shape):
            y[m.index, n] = 1  # here

    for y in destination((64, 64), tw.MXFP8, axis=0), destination((64, 64), casts.NVFP4_SQUARE):
        assert_refused(ragged, ENDS, y, match="along dimension 0, but m is ragged")
        assert_refused(single, ENDS, y, match="single positions")
        assert_refused(scattered, ENDS, y, match="single positions")
    assert_refused(rounded, ENDS, torch.zeros(64, 64), match="m is ragged")


def test_what_cant_hold_blocks_is_refused():
    def kernel(y, *, form):
        for n in tw.grid(*y.shape):
            y[n] = tw.zeros(n).to(form)  # here

    assert_refused(kernel, torch.zeros(8), form=casts.BY_SQUARE, match=r"\[n\] can't hold blocks of 128 x 128")
    odd, expanded = destination((6,), tw.NVFP4.replace(block=(1, 3))), destination((64,), tw.NVFP4)
    expanded = tw.Scaled(expanded.data, expanded.scales[:1].expand(4), tw.NVFP4)
    for y, match in (odd, "two blocks share a byte"), (expanded, "stride of zero"):
        assert_refused(kernel, y, form=tw.NVFP4, match=match, kind=tw.ArgumentError)


@pytest.mark.parametrize(("form", "dtype"), [(tw.MXFP8, BF16), (tw.NVFP4, BF16), (casts.BY_128, F32)])
def test_a_rounded_tile_is_one_narrow_operand_where_that_is_exact(form, dtype):
    def kernel(a, b, c):
        for m, n in tw.grid(*c.shape):
            rounded = b[n, :].to(form)
            assert rounded.dtype == torch.float32
            c[m, n] = a[m, :] @ rounded.T

    a, b, c = torch.randn(9, 160), torch.randn(7, 160), poisoned((9, 7))
    assert traced(kernel, a, b, c)[0].body.find(Dot)[0].operands[1].dtype == dtype
    run(kernel, a, b, c)
    exact = quantizing.round_trip(b, form).double()
    assert_close(c, operands.matmul(a.double(), exact), operands.matmul(a.double().abs(), exact.abs()))


def test_an_amax_applies_after_the_sum():
    """Before it, each element would underflow."""
    a = casts.quantized(torch.full((4, 256), 6.0), tw.NVFP4)
    a = tw.Scaled(a.data, a.scales, tw.NVFP4, amax=torch.tensor(2688 * 2.0**-149))
    kernels.matmul(a, torch.full((4, 256), 2.0**-6), c := poisoned((4, 4)))
    assert (c == 24 * 2.0**-149).all()


def test_a_shared_amax_or_seed_makes_no_tensors_alias():
    amax = torch.ones(1)
    outputs = [destination((32, 32), tw.NVFP4, axis=axis, amax=amax, seed=casts.SEED) for axis in (1, 0)]
    x, by_row, by_column = traced(kernels.quantize_both_ways, torch.zeros(32, 32), *outputs)[0].tensors
    assert len({x.storage, by_row.storage, by_column.storage, by_row.amax.storage}) == 4
    x, y = traced(kernels.copy, outputs[0], amax.expand(32, 32).as_strided((1, 1), (1, 1)))[0].tensors
    assert x.storage == x.amax.storage == y.storage
