"""Loads, stores and copies: what they move, and which of them are refused."""

import pytest
import torch

from tests.simulator.programs import BLOCK, LANE, SHARED, THREAD, X, Y, Z, fault, launch, op, registers, run
from tilewright.core.dtypes import F32, I32
from tilewright.core.errors import ArgumentError
from tilewright.core.index import expr, less, select
from tilewright.ir.thread import Elect, TensorMap, Workspace
from tilewright.simulator import Kind

WORD = {"nbytes": 4, "type": I32}


def copy(source, destination, valid=True, nbytes=4):
    r, declare = registers(-(-nbytes // 4))
    return [
        declare,
        op("load_global", source, valid, out=r.span(), nbytes=nbytes, type=I32),
        op("store_global", destination, r.span(), True, nbytes=nbytes, type=I32),
    ]


@pytest.mark.parametrize("nbytes", [1, 2, 4, 8, 16])
def test_invalid_lanes_load_zero_and_touch_nothing(nbytes):
    x, y = torch.randint(1, 256, (20, nbytes), dtype=torch.uint8), torch.ones(32, nbytes, dtype=torch.uint8)
    run(launch(copy(X + nbytes * LANE, Y + nbytes * LANE, less(LANE, 20), nbytes)), x=x, y=y)
    assert torch.equal(y[:20], x) and not y[20:].any()


@pytest.mark.parametrize(
    ("source", "destination", "kind"),
    [
        (X + 4 * LANE + 4, Y + 8 * LANE, Kind.OVERRUN),
        (X + 4 * LANE - 4, Y + 8 * LANE, Kind.OVERRUN),
        (4 * LANE, Y + 8 * LANE, Kind.OVERRUN),
        (X, Y + 4 * LANE, Kind.OVERRUN),  # between the view's elements
        (X + 2, Y + 8 * LANE, Kind.MISALIGNED),
        (X + 4 * LANE, Y, Kind.RACE),
    ],
)
def test_bad_global_accesses(source, destination, kind):
    with fault(kind):
        run(launch(copy(source, destination)), x=torch.arange(64.0)[16:48], y=torch.zeros(64)[::2])


def test_a_tensor_must_be_on_the_cpu():
    with pytest.raises(ArgumentError, match="x is on meta"):
        run(launch([]), x=torch.empty(4, device="meta"))


def test_views_of_one_tensor_alias():
    x, program = torch.arange(96.0), launch(copy(X + 4 * THREAD, Y + 4 * THREAD), warps=2)
    run(program, x=x[:64], y=x[:64])
    with fault(Kind.RACE, "x and y"):
        run(program, x=x[:64], y=x[32:])


def test_a_workspace_is_written_before_it_is_read():
    x, y, scratch = torch.randn(32), torch.zeros(32), [Workspace(Z, expr(256))]
    run(
        launch(copy(X + 4 * LANE, Z + 4 * LANE)), launch(copy(Z + 4 * LANE, Y + 4 * LANE)), workspaces=scratch, x=x, y=y
    )
    assert torch.equal(x, y)
    with fault(Kind.UNWRITTEN_MEMORY):
        run(launch(copy(Z + 4 * LANE, Y + 4 * LANE)), workspaces=scratch, y=y)


@pytest.mark.parametrize(("function", "expected"), [("add", [64, 64]), ("max", [1, 1])])
def test_merges_commute(function, expected):
    y = torch.zeros(2)
    run(launch([op("merge_global", Y + 4 * (LANE % 2), 1.0, True, function=function, type=F32)], 2, 2), y=y)
    assert y.tolist() == expected


def test_shuffle():
    (r, declare), y = registers(1), torch.zeros(32, dtype=torch.int32)
    body = [
        declare,
        op("shuffle_xor", LANE, 5, out=r[0], type=I32),
        op("store_global", Y + 4 * LANE, r[0], True, **WORD),
    ]
    run(launch(body), y=y)
    assert y.tolist() == [lane ^ 5 for lane in range(32)]


@pytest.mark.parametrize(("step", "missing"), [(-1, -1), (1, 32)])
def test_a_shuffle_names_the_lane_that_is_missing(step, missing):
    r, declare = registers(1)
    with fault(Kind.OVERRUN, f"has no lane {missing}"):
        run(launch([declare, op("shuffle", LANE, LANE + step, out=r[0], type=I32)]))


@pytest.mark.parametrize(
    ("address", "kind"),
    [
        (SHARED + 4 * LANE + 4, Kind.UNWRITTEN_MEMORY),
        (SHARED + 4096, Kind.OVERRUN),
        (4 * LANE, Kind.OVERRUN),
        (SHARED + 2, Kind.MISALIGNED),
        (SHARED + 512, Kind.OVERRUN),
    ],
)
def test_bad_shared_accesses(address, kind):
    r, declare = registers(1)
    setup = [declare, op("mbarrier_init", SHARED + 512, 1), op("store_shared", SHARED + 4 * LANE, LANE, **WORD)]
    load = op("load_shared", address, out=r[0], **WORD)
    with fault(kind) as caught:
        run(launch([*setup, load]))
    assert caught.value.location == load.location


@pytest.mark.parametrize("transposed", [False, True])
def test_store_matrix_and_load_matrix(transposed):
    r, declare = registers(4)
    wide, matrix = {"nbytes": 16, "type": I32}, {"count": 4, "transposed": transposed}
    body = [
        declare,
        op("load_global", X + 16 * LANE, True, out=r.span(), **wide),
        op("store_matrix", SHARED + 16 * LANE, r.span(), **matrix),
        op("load_shared", SHARED + 16 * LANE, out=r.span(), **wide),
        op("store_global", Y + 16 * LANE, r.span(), True, **wide),
        op("load_matrix", SHARED + 16 * LANE, out=r.span(), **matrix),
        op("store_global", Z + 16 * LANE, r.span(), True, **wide),
    ]
    x = torch.arange(256, dtype=torch.int16).reshape(32, 4, 2)
    y, z = torch.zeros(4, 8, 8, dtype=torch.int16), torch.zeros_like(x)
    run(launch(body), x=x, y=y, z=z)
    matrices = y.mT if transposed else y
    assert all(
        x[lane, i, e] == matrices[i, lane // 4, 2 * (lane % 4) + e] for lane, i, e in torch.ones_like(x).nonzero()
    )
    assert torch.equal(x, z)


@pytest.mark.parametrize(
    ("arch", "offset", "nbytes", "stores", "loads"),
    [
        ("sm_90a", 4 * THREAD, 4, 0, 0),
        ("sm_90a", 0, 4, 0, 0),
        ("sm_90a", 128 * THREAD, 4, 31, 31),
        ("sm_90a", 16 * THREAD, 16, 0, 0),
        ("sm_90a", 32 * THREAD, 16, 4, 4),
        ("gfx942", 16 * THREAD, 16, 0, 0),
        ("gfx942", 128 * THREAD, 16, 56, 56),
        ("gfx942", 16 * (THREAD % 4 + THREAD // 4 * 8 + THREAD // 16 % 2 * 4), 16, 8, 0),  # lanes 0-3 load with 20-23
        ("gfx942", 16 * THREAD, 8, 4, 4),
        ("gfx1250", 8 * THREAD, 4, 0, 0),
        ("gfx1250", 256 * (THREAD % 16) + 16 * (THREAD // 16), 16, 30, 30),
        ("gfx1250", 272 * (THREAD % 16) + 16 * (THREAD // 16), 16, 0, 0),
        ("gfx950", 16 * THREAD, 16, 0, 0),
        ("gfx950", 128 * THREAD, 16, 56, 28),
        ("gfx950", 128 * (THREAD % 16) + 16 * (THREAD // 16 ^ THREAD % 8), 16, 0, 0),
    ],
)
def test_bank_conflicts_by_line(arch, offset, nbytes, stores, loads):
    r, declare = registers(nbytes // 4, value=0)
    store = op("store_shared", SHARED + offset, r.span(), nbytes=nbytes, type=I32)
    load = op("load_shared", SHARED + offset, out=r.span(), nbytes=nbytes, type=I32)
    report = run(launch([declare, store, load], shared_bytes=8192, lanes=64 if "gfx9" in arch else 32), arch=arch)
    assert (report.bank_conflicts[store.location], report.bank_conflicts[load.location]) == (stores, loads)
    assert report.instruction_conflicts[load.location, "load_shared"] == loads
    assert (f"{load.location}: {loads} bank conflicts in load_shared" if loads else "bank conflicts") in str(report)


def byte_map(pointer, extents=(64, 8), stride=64, box=(64, 8), swizzle=64):
    return TensorMap("map", pointer, 1, tuple(map(expr, extents)), (expr(stride),), box, swizzle)


def tma_copy(source, destination, at=(0, 0), offset=0, pending=0):
    barrier = SHARED + 2048
    steps = [
        op("mbarrier_init", barrier, 1),
        op("mbarrier_expect", barrier, 512),
        op("tma_load", SHARED + offset, source, barrier, *at, rank=2, blocks=1),
        op("mbarrier_wait", barrier, 0),
        op("tma_store", destination, SHARED + offset, 0, 0, rank=2),
        op("tma_store_wait", pending=pending),
    ]
    return launch([Elect(steps)])


@pytest.mark.parametrize("at", [(0, 0), (16, 3), (-32, -2), (48, 0), (0, -8)])
def test_tma_fills_with_zeros(at):
    x, y = torch.randint(1, 256, (6, 64), dtype=torch.uint8)[:, :41], torch.ones(8, 64, dtype=torch.uint8)
    chosen = select(less(BLOCK, 1), byte_map(X, (41, 6)), byte_map(Y))
    run(tma_copy(chosen, byte_map(Y), at, offset=128), x=x, y=y)
    assert torch.equal(y, torch.nn.functional.pad(x, (64, 128, 8, 16))[8 + at[1] :, 64 + at[0] :][:8, :64])


def test_tma_stores_are_clipped_only_to_16_bytes():
    x, y = torch.ones(8, 64, dtype=torch.uint8), torch.zeros(8, 64, dtype=torch.uint8)
    run(tma_copy(byte_map(X), byte_map(Y, (48, 5))), x=x, y=y[:5, :48])
    assert y.sum() == y[:5, :48].sum() == 5 * 48
    with fault(Kind.OVERRUN):
        run(tma_copy(byte_map(X), byte_map(Y, (41, 5))), x=x, y=y[:, :41])


@pytest.mark.parametrize(
    ("source", "options", "kind"),
    [
        (byte_map(X + 8), {}, Kind.TENSOR_MAP),
        (byte_map(X, stride=72), {}, Kind.TENSOR_MAP),
        (byte_map(X, extents=(64, 0)), {}, Kind.TENSOR_MAP),
        (byte_map(X, box=(64, 257)), {}, Kind.TENSOR_MAP),
        (byte_map(X, box=(24, 8), swizzle=16), {}, Kind.TENSOR_MAP),
        (byte_map(X, swizzle=32), {}, Kind.TENSOR_MAP),
        (X, {}, Kind.TENSOR_MAP),
        (byte_map(X, extents=(64, 9)), {"at": (0, 1)}, Kind.OVERRUN),
        (byte_map(X), {"at": (8, 0)}, Kind.MISALIGNED),
        (byte_map(X), {"offset": 64}, Kind.MISALIGNED),
        (byte_map(X), {"pending": 1}, Kind.EXIT_IN_FLIGHT),
    ],
)
def test_bad_tma_copies(source, options, kind):
    with fault(kind):
        run(tma_copy(source, byte_map(Y), **options), x=torch.zeros(128), y=torch.zeros(128))
