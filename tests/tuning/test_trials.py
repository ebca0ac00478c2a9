import pytest
import torch

import tilewright as tw
from tests.runtime.kernels import matmul, operands
from tests.support import kernels
from tilewright import language
from tilewright.dispatch.tuning.copies import Copies
from tilewright.dispatch.tuning.trials import CopiedCall


def subject(kernel, *args, reference=None, rtol=None, atol=None):
    return CopiedCall(kernel._job("gfx950", args, {}), reference and (reference, args, {}), rtol, atol)


def test_copies_keep_values_strides_alignment_and_overlaps():
    flat, codes = torch.arange(999.0), torch.arange(64, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).view(8, 8)
    tensors = [flat[1:65].view(8, 8).T, flat[33:233:2], flat.view(torch.int32)[600:], flat[5].expand(3, 4), flat[:0]]
    tensors += torch.from_numpy(flat.numpy()[990:]), torch.ones(3, dtype=torch.bfloat16)[1:]
    copies = Copies.of([*tensors, codes.T], "cpu").copy("cpu").tensors
    assert torch.equal(copies.pop().view(torch.uint8), codes.T.view(torch.uint8))
    for x, y in zip(tensors, copies, strict=True):
        assert torch.equal(x, y) and x.stride() == y.stride() and x.data_ptr() % 16 == y.data_ptr() % 16

    def many(a, b, c, d, e, f, g): ...

    assert language.bind(many, copies, {}).signature == language.bind(many, tensors, {}).signature
    copies[1][0] = -1
    assert copies[0][0, 4] == -1 and flat[33] == 33


@pytest.mark.parametrize("reference", [None, lambda a, b, c: torch.mm(a.float(), b.float().T, out=c).shape and None])
def test_another_order_of_sums_passes_and_nothing_else_does(reference):
    a, b, padded = torch.randn(40, 2048).bfloat16(), torch.randn(24, 2048).bfloat16(), torch.zeros(40, 32)
    kernel = tw.kernel(matmul)
    kernel(a, b, padded[:, :24])  # so that a trial which does nothing would look right
    judge = subject(kernel, a, b, padded[:, :24], reference=reference).judge

    def product(tensors, numbers, depth=2048):
        tensors[2].copy_(tensors[0][:, :depth].double() @ tensors[1][:, :depth].double().T)

    judge(product)
    spoilers = {
        "960 of 960": lambda tensors, numbers: None,
        "elements of c": lambda tensors, numbers: product(tensors, numbers, 2047),
        "outside its results": lambda x, numbers: (product(x, numbers), x[0][3, 3].neg_()),
        "Memory outside": lambda x, numbers: (product(x, numbers), x[2].as_strided((1, 25), (32, 1))[0, 24].add_(1)),
    }
    for fact, run in spoilers.items():
        with pytest.raises(tw.Error, match=fact):
            judge(run)


def test_tolerances_can_be_given():
    def roughly(tensors, numbers):
        tensors[2].copy_(tensors[0].float() @ tensors[1].float().T * 1.05)

    args = tw.kernel(matmul), *operands(8, 8, 64)
    subject(*args, rtol=0.06, atol=0).judge(roughly)
    with pytest.raises(tw.Error, match="rtol=0.04, atol=0"):
        subject(*args, rtol=0.04, atol=0).judge(roughly)


def test_a_reference_that_returns_its_result_is_refused():
    with pytest.raises(tw.ArgumentError, match="returns a value"):
        subject(tw.kernel(matmul), *operands(8, 8, 8), reference=lambda a, b, c: a @ b.T)


@pytest.mark.parametrize("form", [tw.NVFP4, tw.MXFP8], ids=str)
def test_quantized_results_may_round_the_other_way_but_not_be_wrong(form):
    x = torch.randn(64, 256)
    judge = subject(kernels.copy, x, tw.Scaled.empty(x.shape, form)).judge

    def quantize(values):
        return lambda tensors, numbers: kernels.copy(values, tw.Scaled(*tensors[1:], form))

    judge(quantize(x * (1 + 2e-3 * torch.randn(x.shape))))
    for wrong in torch.cat([x[:-1], -x[-1:]]), torch.cat([x[:-1], 4 * x[-1:]]):
        with pytest.raises(tw.Error, match="elements of y"):
            judge(quantize(wrong))


def test_attention_under_another_tile_passes():
    q, k, v, o = (torch.randn(1, 200, 64).bfloat16() for _ in range(4))
    tiled = kernels.attention._with_schedule("gfx950", j=32)
    subject(kernels.attention, q, k, v, o).judge(lambda tensors, numbers: tiled.simulate("gfx950", *tensors))
