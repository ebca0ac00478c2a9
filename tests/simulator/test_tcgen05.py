"""Tensor memory and tcgen05: the vendor's own descriptors, a matmul in each form, and each fault planted in one."""

import pytest

from tests.simulator.blackwell import BASE, CHECK_VALUES, FORMS, READY, TMEM, UNMODELLED, Matmul, descriptor
from tests.simulator.programs import (
    ALL,
    BLOCK,
    FIRST,
    LAST,
    as_arrival,
    attribute,
    drop,
    fault,
    launch,
    op,
    operand,
    registers,
    run,
)
from tilewright.core.dtypes import I32
from tilewright.core.index import equal, evaluate
from tilewright.ir.thread import Elect, If
from tilewright.simulator import Kind
from tilewright.simulator.descriptors import decode_multiply


@pytest.mark.parametrize("name", CHECK_VALUES)
def test_the_vendors_instruction_descriptors_decode(name):
    bits, kind, block, m, n, a, b, scale, transposed = CHECK_VALUES[name]
    assert decode_multiply(bits, kind, block, m == 256) == (m, n, (a, False, 0), (b, transposed == "b", 0), scale)


def test_the_vendors_scale_ids_decode():
    forms = [decode_multiply(bits, "mxf8f6f4", 32, False) for bits in (0x28A00010, 0x48A00020, 0x68A00030)]
    forms.append(decode_multiply(0x48A004A0, "mxf4", 32, False))
    assert [(form.a.scale_id, form.b.scale_id) for form in forms] == [(1, 1), (2, 2), (3, 3), (2, 2)]


def test_the_matmuls_matrix_descriptors_are_the_vendors():
    assert [descriptor(128, 128, step) for step in (0, 1)] == [0x4000404000000000, 0x4000404000000002]
    assert [descriptor(span, 128) for span in (64, 32)] == [0x8000402000000000, 0xC000401000000000]
    assert [descriptor(128, 64, step, 16) for step in (0, 1)] == [0x4000404002000000, 0x4000404002000080]


def test_a_stage_is_that_of_nvidias_example():
    stage = Matmul("nvfp4 wide")
    assert stage.nbytes == 55296
    columns = [evaluate(to, {TMEM: 0}) for to in stage.copies]
    assert columns == [464, 468, 472, 476, 480, 488, 496, 504, 484, 492, 500, 508]
    scales = [(evaluate(a, {TMEM: 0}), evaluate(b, {TMEM: 0})) for _, a, b in stage.scales]
    assert scales == [(464, 480), (468, 488), (472, 496), (476, 504)]


def matmul(name, *plant, **options):
    Matmul(name, **options).check(*plant)


@pytest.mark.parametrize("name", [name for name in FORMS if name not in UNMODELLED])
def test_each_form_multiplies(name):
    matmul(name)


@pytest.mark.parametrize("span", [16, 32, 64])
@pytest.mark.parametrize("name", ["e4m3", "e4m3 transposed", "bf16 transposed"])
def test_each_swizzle(name, span):
    matmul(name, span=span)


@pytest.mark.parametrize("name", ["nvfp4 64", "nvfp4 192"])
def test_a_tile_may_start_halfway_through_a_chunk_of_scales(name):
    matmul(name, skipped=64)


def test_a_commit_frees_a_slot_in_each_block_that_fills_it():
    matmul("bf16", cluster=2)
    with fault(Kind.HANG):
        matmul("bf16", "tcgen05_commit", FIRST, attribute(blocks=1), cluster=2)


def test_unwritten_scales_may_be_copied_but_not_used():
    matmul("nvfp4 32", stashed=True)
    with fault(Kind.UNWRITTEN_MEMORY, "the scales of b"):
        matmul("nvfp4 64", stashed=True)
    with fault(Kind.MISSING_FENCE, "no fence_async"):
        matmul("nvfp4 32", "fence_async", ALL, drop, stashed=True)


def test_a_launch_that_overlaps_leaves_its_predecessor_room():
    def program(*names):
        (r, declare), size = registers(1), {"columns": 512, "pair": False}
        steps = [op(name, BASE, **size) if name == "tmem_alloc" else op(name) for name in names]
        free = [op("load_shared", BASE, out=r[0], nbytes=4, type=I32), op("tmem_free", r[0], **size)]
        run(launch([declare, *steps, *free], shared_bytes=55336, overlap=True), arch="sm_100a")

    program("tmem_alloc", "wait_for_predecessor", "release_successor")
    program("release_successor", "wait_for_predecessor", "tmem_alloc")
    with fault(Kind.HANG, "the next launch"):
        program("release_successor", "tmem_alloc", "wait_for_predecessor")


def nth(i):
    return slice(i, i + 1)


def twice(site):
    return [site, op(site.name, *site.inputs, **site.attrs)]


def elected(site):
    return [Elect([site])]


def plus(position, amount):
    return operand(position, lambda x: x + amount)


ONE, PAIR, MISUSE = "nvfp4 64", "nvfp4 pair", Kind.TENSOR_MEMORY
FAULTS = {
    "columns no power of two": (ONE, "tmem_alloc", ALL, attribute(columns=96), MISUSE, "power of two"),
    "too few columns": (ONE, "tmem_alloc", ALL, attribute(columns=128), Kind.OVERRUN, "which has 384 to 512"),
    "second allocation": (ONE, "tmem_alloc", ALL, twice, MISUSE, "one allocation"),
    "base read unordered": (ONE, "sync_block", ALL, lambda site: [op("sync_cluster")], Kind.RACE, "tmem_alloc"),
    "base taken for zero": (ONE, "tcgen05_mma", ALL, operand(0, lambda base: 0), Kind.OVERRUN, "columns 0 to 64"),
    "never freed": (ONE, "tmem_free", ALL, drop, MISUSE, "without a tmem_free"),
    "freed twice": (ONE, "tmem_free", ALL, twice, MISUSE, "only once"),
    "half freed": (ONE, "tmem_free", ALL, attribute(columns=128), MISUSE, "frees 128"),
    "freed while in use": (ONE, "sync_warps", ALL, drop, (MISUSE, Kind.RACE), "free"),
    "another warp's lanes": (ONE, "tmem_load", ALL, plus(0, 32 << 16), MISUSE, "this warp may"),
    "unwritten columns": (ONE, "tmem_load", ALL, plus(0, 8), Kind.UNWRITTEN_MEMORY, "the accumulators"),
    "odd count": (ONE, "tmem_load", ALL, attribute(count=3), Kind.MALFORMED, "power of two"),
    "adding to nothing": (
        ONE,
        "tcgen05_mma",
        FIRST,
        operand(4, lambda adds: True),
        Kind.UNWRITTEN_MEMORY,
        "the accumulators",
    ),
    "no wait for a load": (ONE, "tmem_wait", ALL, drop, Kind.REGISTERS_IN_FLIGHT, "tmem_load"),
    "no pin": (ONE, "pin", ALL, drop, Kind.MISSING_FENCE, "no pin"),
    "no copy of scales": (ONE, "tmem_copy", LAST, drop, Kind.UNWRITTEN_MEMORY, "the scales of b"),
    "scales copied askew": (ONE, "tmem_copy", LAST, plus(0, -2), Kind.MISALIGNED, "multiple of 4"),
    "odd column of scales": (ONE, "tcgen05_mma", FIRST, plus(6, 1), Kind.MISALIGNED, "the scales of b"),
    "accumulators at a lane": (ONE, "tcgen05_mma", ALL, plus(0, 16 << 16), Kind.MISALIGNED, "lane 16"),
    "wgmma's descriptor": (ONE, "tcgen05_mma", ALL, plus(1, -(2**46)), Kind.MALFORMED, "outside its fields"),
    "illegal swizzle": (ONE, "tcgen05_mma", ALL, plus(2, 2**61), Kind.MALFORMED, "outside its fields"),
    "wrong kind": (ONE, "tcgen05_mma", ALL, attribute(kind="mxf4", block=32), Kind.MALFORMED, "type of scale"),
    "no such kind": (ONE, "tcgen05_mma", ALL, attribute(kind="mxf4"), Kind.MALFORMED, "no kind"),
    "FP4's other code": (ONE, "tcgen05_mma", ALL, plus(3, 4 << 7), Kind.MALFORMED, "by the codes"),
    "reserved bit": (ONE, "tcgen05_mma", ALL, plus(3, 64), Kind.MALFORMED, "clear"),
    "scale id": (ONE, "tcgen05_mma", ALL, plus(3, 2 << 29), Kind.MALFORMED, "scale ids"),
    "transposed FP4": (ONE, "tcgen05_mma", ALL, plus(3, 1 << 16), Kind.MALFORMED, "K-major"),
    "scaled M of 64": (ONE, "tcgen05_mma", ALL, plus(3, -4 << 24), Kind.MALFORMED, "not 64"),
    "N of 264": (ONE, "tcgen05_mma", ALL, plus(3, 25 << 17), Kind.MALFORMED, "not 264"),
    "accumulators in f16": ("f16", "tcgen05_mma", ALL, plus(3, -16), Kind.MALFORMED, "accumulate in f32"),
    "f16 by bf16": ("f16", "tcgen05_mma", ALL, plus(3, 1 << 10), Kind.MALFORMED, "one type"),
    "unmodelled M": ("bf16", "tcgen05_mma", ALL, plus(3, -4 << 24), Kind.MALFORMED, "the simulator knows only"),
    "slot freed by an arrival": (ONE, "tcgen05_commit", FIRST, as_arrival, Kind.EARLY_RELEASE, "tcgen05_mma"),
    "accumulators published by an arrival": (ONE, "tcgen05_commit", LAST, as_arrival, Kind.RACE, "tcgen05_mma"),
    "no commit": (ONE, "tcgen05_commit", LAST, drop, Kind.HANG, "phase 0"),
    "no wait for free accumulators": (ONE, "mbarrier_wait", nth(1), drop, Kind.RACE, ""),
    "no fence after full": (ONE, "tcgen05_fence", nth(1), drop, Kind.MISSING_FENCE, "covers the tma_load"),
    "no fence after ready": (ONE, "tcgen05_fence", nth(2), drop, Kind.MISSING_FENCE, "covers the tcgen05_mma"),
    "one lane's fence after ready": (ONE, "tcgen05_fence", nth(2), elected, Kind.MISSING_FENCE, "covers"),
    "no fence before free": (ONE, "tcgen05_fence", LAST, drop, Kind.MISSING_FENCE, "that warp's arrival"),
    "one lane's fence before free": (ONE, "tcgen05_fence", LAST, elected, Kind.MISSING_FENCE, "that warp's arrival"),
    "pair of one block": ("bf16", "tma_load", ALL, attribute(pair=True), Kind.MALFORMED, "cluster of 2"),
    "mixed groups": (PAIR, "tcgen05_commit", LAST, attribute(pair=False), Kind.MALFORMED, "or none"),
    "pair's N": (PAIR, "tcgen05_mma", ALL, plus(3, -1 << 17), Kind.MALFORMED, "steps of 16"),
    "allocation before the pair meets": (PAIR, "sync_cluster", FIRST, drop, MISUSE, "must meet"),
    "freed before the pair meets": (PAIR, "sync_cluster", LAST, drop, Kind.RACE, "it frees"),
    "one block allocates": (
        PAIR,
        "tmem_alloc",
        ALL,
        lambda site: [If(equal(BLOCK, 0), [site])],
        (Kind.HANG, Kind.UNWRITTEN_MEMORY),
        "",
    ),
    "second block's own barrier": (PAIR, "tma_load", ALL, attribute(pair=False), Kind.HANG, "bytes"),
    "commit to one block": (PAIR, "tcgen05_commit", LAST, attribute(blocks=1), Kind.HANG, "block 1"),
    "first block's epilogue alone": (PAIR, "mbarrier_init", LAST, plus(1, -4), Kind.RACE, ""),
    "second block issues": (
        PAIR,
        "tmem_free",
        ALL,
        lambda site: [Elect([op("tcgen05_commit", READY, blocks=1, pair=True)]), site],
        MISUSE,
        "first block",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(name):
    *plant, kind, words = FAULTS[name]
    with fault(kind, words):
        matmul(*plant)
