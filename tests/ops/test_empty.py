"""An extent of zero goes through every operator and into the next. A sum of nothing is zero."""

from functools import partial

import pytest
import torch

import tilewright as tw
from tests.ops.casts import BF16, BOTH
from tests.ops.test_custom import compiled
from tilewright.cli.calls import diverted
from tilewright.ops import FP8_PER_ROW, FP8_PER_TENSOR, dequantize, quantize


def same(function):
    return function


def assert_all(y, shape, value=0):
    assert y.shape == shape and (y == value).all()


def cast(rows, columns, run=same):
    x, dbias, running = torch.ones(rows, columns, dtype=BF16), torch.ones(columns), torch.zeros(1)

    def both(x):
        results = quantize(x, tw.NVFP4, axis=BOTH, hadamard=True, layout="128x4", dbias=dbias, running_amax=running)
        return [dequantize(q.T) for q in results]

    assert [y.shape for y in run(both)(x)] == [(columns, rows)] * 2
    assert not dbias.any() and not running.any()


def gemm(m, n, k, run=same):
    def product(a, b, c):
        tw.ops.gemm(quantize(a, tw.NVFP4), quantize(b, tw.MXFP8), c, beta=2.0)

    run(product)(torch.ones(m, k), torch.ones(n, k), c := torch.ones(m, n))
    assert_all(c, (m, n), 2)


def scaled_mm(m, n, k, run=same):
    def product(a, b, bias):
        a, b = quantize(a, FP8_PER_TENSOR), quantize(b, FP8_PER_TENSOR)
        return tw.ops.scaled_mm(a.data, b.data.T, a.scales, b.scales, bias, out_dtype=BF16)

    assert_all(run(product)(torch.ones(m, k), torch.ones(n, k), torch.ones(n)), (m, n), 1)


def scaled_grouped_mm(groups, m, n, k, run=same):
    def product(a, b, offs):
        a, b = quantize(a, tw.NVFP4, layout="128x4"), quantize(b, tw.NVFP4, layout="128x4")
        return tw.ops.scaled_grouped_mm(a.data, b.data.T, a.scales, b.scales, offs)

    assert_all(run(product)(torch.ones(m, k), torch.ones(n, k), torch.full((groups,), k)), (groups, m, n))


def embedding_bag(rows, depth, ids, bags, run=same):
    def look_up(table, ids, ends):
        return tw.ops.embedding_bag(quantize(table, FP8_PER_ROW), ids, ends, mode="mean")

    y = run(look_up)(torch.ones(rows, depth), torch.zeros(ids).int(), torch.full((bags,), ids))
    assert_all(y, (bags, depth))


def moe(tokens, depth, width, count, top_k, run=same):
    x, w_up, w_down = (
        torch.ones(s, dtype=BF16) for s in ((tokens, depth), (count, 2 * width, depth), (count, depth, width))
    )
    y = run(tw.ops.moe)(x, w_up, w_down, torch.zeros(tokens, top_k).int(), torch.ones(tokens, top_k), format=tw.NVFP4)
    assert_all(y, (tokens, depth))


def linear(tokens, inputs, outputs, run=same):
    layer, x = tw.ops.NVFP4Linear(inputs, outputs), torch.ones(tokens, inputs, dtype=BF16, requires_grad=True)
    torch.nn.init.ones_(layer.bias)
    assert_all(y := run(layer)(x), (tokens, outputs), 1)
    y.sum().backward()
    assert_all(x.grad, x.shape)
    assert_all(layer.weight.grad, (outputs, inputs))
    assert_all(layer.bias.grad, (outputs,), tokens)


EXTENTS = {
    cast: (16, 32),
    gemm: (5, 16, 32),
    scaled_mm: (130, 16, 32),
    scaled_grouped_mm: (1, 5, 16, 32),
    embedding_bag: (5, 32, 6, 2),
    moe: (5, 32, 16, 3, 2),
    linear: (5, 32, 16),
}
CHECKS = {
    f"{check.__name__}, no {check.__code__.co_varnames[i]}": partial(check, *extents[:i], 0, *extents[i + 1 :])
    for check, extents in EXTENTS.items()
    for i in range(len(extents))
}
pytestmark = [
    pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS),
    pytest.mark.filterwarnings("ignore:Initializing zero-element tensors"),
]


def test_in_the_interpreter(check):
    check()


def test_under_torch_compile(check):
    check(run=compiled)


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_as_lowered(check, arch):
    with diverted(lambda call: (call.source(arch), call.simulate(arch))):
        check()
