"""Sums in tensor memory: who issues the multiplies, what passes between the roles, and pairs of blocks."""

import pytest
import torch

import tilewright as tw
from tests.support import calls
from tests.support.calls import BF16, SWIZZLED, TRANSPOSED, Call, draw, expect
from tests.support.operands import poisoned

ARCH = "sm_100a"


def sums(call, **constraints):
    """For each ring of sums, its slots and their columns."""
    lines = [
        line.split(", ")[1].split() for line in call.source(ARCH, **constraints).splitlines() if "From column" in line
    ]
    return [(int(words[0]), int(words[3])) for words in lines]


def test_sums_are_double_buffered_where_they_fit():
    scaled = calls.matmul(128, 256, 256, tw.NVFP4, a=SWIZZLED, b=SWIZZLED)
    constraints = {"m": 128, "swap": False, "split_k": 1}
    assert sums(calls.matmul(128, 256, 256), n=256, **constraints) == [(2, 256)]
    assert sums(scaled, n=192, **constraints) == [(2, 192)]
    assert sums(scaled, n=256, **constraints) == [(1, 256)]


def test_two_products_share_a_slot_and_copy_their_common_scales_once():
    call, constraints = calls.gated_matmul(1, 128, 64, 256, tw.NVFP4), {"m": 128, "n": 64, "k": 256, "split_k": 1}
    assert sums(call, **constraints) == [(2, 128)]
    counts = call.scheduled(ARCH, **constraints).simulate(ARCH, *call.arguments).instructions
    assert (counts["tcgen05_mma"], counts["tmem_copy"]) == (2 * 4, 3 * 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: calls.matmul(300, 136, 200, out=BF16),
        lambda: calls.matmul(136, 72, 200, a=TRANSPOSED, b=TRANSPOSED),
        lambda: calls.matmul(300, 136, 512, tw.NVFP4, a=SWIZZLED, b=SWIZZLED),
        lambda: calls.gated_matmul(2, 130, 72, 128),
    ],
    ids=["bf16", "turned", "nvfp4", "gated"],
)
def test_a_pair_multiplies_as_one(call):
    constraints = {"m": 128, "n": 64, "swap": False, "pair": True}
    assert "cta_group::2" in call().source(ARCH, **constraints)
    call().run(ARCH, **constraints)


@tw.kernel
def skipping_zeros(a, b, c):
    """Whether a matmul runs depends on a tile's values, which no other warp could know."""
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            if abs(a[m, k]).max() > 0:
                acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


@pytest.mark.parametrize("zeros", [slice(0), slice(64, 128), slice(None)])
def test_a_computing_warp_issues_the_matmuls_that_depend_on_its_results(zeros):
    (a, b), (x, y) = draw(((130, 200), BF16), ((24, 200), BF16))
    a[:, zeros] = x[:, zeros] = 0
    call = Call(skipping_zeros, [a, b, poisoned((130, 24))], lambda *xs: expect(xs[2], x @ y.T, x.abs() @ y.abs().T))
    assert ": multiply." not in call.source(ARCH, k=64)
    call.run(ARCH, k=64)


@pytest.mark.parametrize("depth", [0, 64])
def test_a_block_that_makes_no_trip_collects_zeros(depth):
    calls.matmul(40, 64, depth).run(ARCH, m=128, n=64, k=64, split_k=4)


def test_clusters_that_share_a_multiprocessor_cannot_starve_each_other_of_tensor_memory():
    arguments = [torch.empty(shape, dtype=BF16, device="meta") for shape in ((128, 512), (256, 512), (128, 256))]
    call = Call(calls.kernels.matmul, arguments, None)
    (function,) = call.lower(ARCH, m=128, n=256, k=16, stages=2, cluster=2, swap=False).functions
    assert 2 * function.shared_bytes > 228 * 1024


@tw.kernel
def two_products(a, b, x, y, c):
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        for j in tw.loop(x.shape[1]):
            acc += x[m, j] @ y[n, j].T
        c[m, n] = acc


def test_a_pairs_loaders_keep_up_through_a_loop_that_has_no_workspace():
    inputs, (a, b, x, y) = draw(*(((rows, depth), BF16) for depth in (192, 64) for rows in (16, 64)))

    def check(*arguments):
        expect(arguments[-1], a @ b.T + x @ y.T, a.abs() @ b.abs().T + x.abs() @ y.abs().T)

    call = Call(two_products, [*inputs, poisoned((16, 64))], check)
    call.run(ARCH, m=128, n=64, stages=2, swap=False, pair=True, prepass=("x",))
