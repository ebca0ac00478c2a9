"""wgmma, against torch and the vendor's element formulas."""

import pytest
import torch

from tests.simulator.programs import (
    LANE,
    SHARED,
    WARP,
    X,
    Y,
    Z,
    fault,
    launch,
    loop,
    op,
    registers,
    run,
)
from tilewright.core.dtypes import BF16, F32
from tilewright.core.index import equal, expr, wide
from tilewright.ir.thread import Assign, Elect, If, TensorMap
from tilewright.simulator import Kind

N = 64
MODES = {16: 0, 128: 1, 64: 2, 32: 3}


def descriptor(address, span, leading, stride):
    return (
        wide(address % 2**18 // 16)
        + ((MODES[span] << 62 | stride // 16 << 32 | leading // 16 << 16) + 2**63) % 2**64
        - 2**63
    )


def boxes(pointer, rows, columns, span, start):
    """Loads a dense bf16 matrix as boxes of `span` bytes by all of its rows."""
    tensor = TensorMap("map", pointer, 2, (expr(columns), expr(rows)), (expr(2 * columns),), (span // 2, rows), span)
    return [
        op("tma_load", SHARED + start + i * rows * span, tensor, SHARED + 8192, i * span // 2, 0, rank=2, blocks=1)
        for i in range(2 * columns // span)
    ]


def matmul(span=32, transposed=False, a_registers=False, drop=None, meddle=lambda a, acc: []):
    """z (64 x N) = x (64 x 16) @ y.T, where y is stored as 16 x N if `transposed`."""
    (acc, declare_acc), (a, declare_a) = registers(N // 2, F32, 0.0), registers(4)
    if transposed:
        loads = boxes(Y, 16, N, span, 2048)
        b = descriptor(SHARED + 2048, span, *((128, 256) if span == 16 else (16 * span, 8 * span)))
    else:
        loads, b = boxes(Y, N, 16, span, 2048), descriptor(SHARED + 2048, span, 16 * N, 8 * span)
    setup = [op("mbarrier_init", SHARED + 8192, 1), op("mbarrier_publish"), op("mbarrier_expect", SHARED + 8192, 4096)]
    row = 16 * WARP + LANE % 16
    left = a.span() if a_registers else descriptor(SHARED, 32, 16, 256)
    flags = {
        "b_dtype": BF16,
        "overwrite": False,
        "a_registers": a_registers,
        "a_transposed": False,
        "b_transposed": transposed,
    }

    def store(i):
        element = (16 * WARP + 8 * (i // 2 % 2) + LANE // 4) * N + 8 * (i // 4) + 2 * (LANE % 4) + i % 2
        return [op("store_global", Z + 4 * element, acc[i], True, nbytes=4, type=F32)]

    body = [
        If(equal(WARP, 0), [Elect([*setup, *boxes(X, 64, 16, 32, 0), *loads])]),
        op("sync_block"),
        op("mbarrier_wait", SHARED + 8192, 0),
        declare_acc,
        declare_a,
        op(
            "load_matrix", SHARED + 32 * row + 16 * (LANE // 16 ^ row // 4 % 2), out=a.span(), count=4, transposed=False
        ),
        op("wgmma_fence"),
        op("wgmma", acc.span(), left, b, out=acc.span(), n=N, dtype=BF16, **flags),
        op("wgmma_commit"),
        *meddle(a, acc),
        op("wgmma_wait", pending=0),
        op("pin", acc.span(), out=acc.span()),
        loop(N // 2, store, unrolled=True),
    ]
    x, y, z = torch.randn(64, 16).bfloat16(), torch.randn(N, 16).bfloat16(), torch.full((64, N), torch.nan)
    body = [statement for statement in body if getattr(statement, "name", "") != drop]
    run(launch(body, warps=4, shared_bytes=8200), x=x, y=y.T.contiguous() if transposed else y, z=z)
    torch.testing.assert_close(z, x.float() @ y.float().T)


@pytest.mark.parametrize("a_registers", [False, True])
@pytest.mark.parametrize(("span", "transposed"), [(16, False), (32, False), *((span, True) for span in MODES)])
def test_wgmma_reads_what_tma_wrote(span, transposed, a_registers):
    matmul(span, transposed, a_registers)


@pytest.mark.parametrize(
    ("drop", "kind"),
    [
        ("wgmma_fence", Kind.MISSING_FENCE),
        ("wgmma_commit", Kind.REGISTERS_IN_FLIGHT),
        ("wgmma_wait", Kind.REGISTERS_IN_FLIGHT),
        ("pin", Kind.MISSING_FENCE),
        ("mbarrier_wait", Kind.RACE),
    ],
)
def test_each_step_of_a_wgmma_is_needed(drop, kind):
    with fault(kind):
        matmul(drop=drop)


@pytest.mark.parametrize("target", [0, 1], ids=["operand", "accumulator"])
def test_registers_in_flight_may_not_be_written(target):
    with fault(Kind.REGISTERS_IN_FLIGHT, "is written before"):
        matmul(a_registers=True, meddle=lambda *arrays: [Assign(arrays[target][1], expr(0))])


def test_a_warpgroup_multiplies_together():
    def extra(a, acc):
        flags = {
            "b_dtype": BF16,
            "overwrite": False,
            "a_registers": True,
            "a_transposed": False,
            "b_transposed": False,
        }
        b = descriptor(SHARED + 2048, 32, 16, 256)
        wgmma = op("wgmma", acc.span(), a.span(), b, out=acc.span(), n=N, dtype=BF16, **flags)
        return [If(equal(WARP, 2), [wgmma, op("wgmma_commit")])]

    with fault(Kind.DIVERGENCE, "warps 0 and 2"):
        matmul(meddle=extra)
