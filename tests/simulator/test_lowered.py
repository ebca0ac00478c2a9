"""Really lowered matmuls: each is right as it stands, and each fault planted in one is named."""

from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tests.simulator.programs import ALL, FIRST, LAST, as_arrival, attribute, drop, fault, operand, planted
from tests.support import kernels, operands
from tilewright.simulator import Kind, simulate
from tilewright.targets import TARGETS

BF16, ROWS, COLUMNS = torch.bfloat16, 120, 184
HOPPER = {"m": 64, "n": 64, "k": 64, "warps": 4, "stages": 2, "cluster": 1, "split_k": 1, "swap": False, "prepass": ()}
DECODING = HOPPER | {"k": 256, "swap": True, "prepass": ("a",)}
CDNA = {"m": 64, "n": 64, "k": 64, "warps": 4, "stages": 3, "prepass": ()}
BLACKWELL = HOPPER | {"m": 128, "n": 32, "pair": False}
FP8_BY_RUN = tw.Format(torch.float8_e4m3fn, torch.float32, block=(1, 128))
MATMULS = {
    "tma": ("sm_90a", BF16, 328, HOPPER),
    "cluster": ("sm_90a", BF16, 328, HOPPER | {"cluster": 2}),
    "split": ("sm_90a", BF16, 328, HOPPER | {"split_k": 2}),
    "nvfp4": ("sm_90a", tw.NVFP4, 768, DECODING),
    "nvfp4 in one launch": ("sm_90a", tw.NVFP4, 768, DECODING | {"prepass": ()}),
    "promoted scales": ("sm_90a", FP8_BY_RUN, 768, HOPPER | {"k": 128}),
    "lds": ("gfx950", BF16, 328, CDNA),
    "lds nvfp4": ("gfx950", tw.NVFP4, 512, CDNA | {"k": 128}),
    "tcgen05": ("sm_100a", BF16, 200, BLACKWELL),
    "tcgen05 nvfp4": ("sm_100a", tw.NVFP4, 768, BLACKWELL | {"k": 256}),
    "tcgen05 pair": ("sm_100a", BF16, 200, BLACKWELL | {"pair": True, "cluster": 2}),
    "plain": ("gfx942", BF16, 328, CDNA | {"stages": 2}),
    "tdm": ("gfx1250", BF16, 328, CDNA),
    "tdm nvfp4": ("gfx1250", tw.NVFP4, 512, CDNA | {"k": 128}),
}


def multiply(matmul, name=None, which=ALL, edit=None):
    """Edits some of the last launch's instructions of that name. On two multiprocessors, every loop wraps."""
    arch, kind, k, schedule = MATMULS[matmul]
    (a, exact_a), (b, exact_b) = operands.operand((ROWS, k), kind), operands.operand((COLUMNS, k), kind, seed=1)
    c = operands.poisoned((ROWS, COLUMNS), BF16, view="padded")
    module, values = kernels.matmul._with_schedule(arch, **schedule)._lower(arch, (a, b, c), {})
    *others, last = module.functions
    report = simulate(replace(module, functions=[*others, planted(last, name, which, edit)]), values, processors=2)
    operands.assert_close(c, exact_a @ exact_b.T, exact_a.abs() @ exact_b.abs().T)
    assert operands.is_untouched_around(c)
    return report


@pytest.mark.parametrize("matmul", MATMULS)
def test_a_lowered_matmul_is_right(matmul):
    assert multiply(matmul).instructions[TARGETS[MATMULS[matmul][0]].instructions[0].unit.name] > 0


def one_more_pending(site):
    return [replace(site, attrs={"pending": site.attrs["pending"] + 1})]


def as_sync_block(site):
    return [replace(site, name="sync_block")]


def drop_fences(after):
    return lambda site: [] if site.attrs["after"] == after else [site]


FAULTS = {
    "dropped first barrier": ("tma", "sync_block", FIRST, drop, Kind.RACE),
    "dropped barrier in the ring": ("lds", "sync_block", FIRST, drop, Kind.UNWRITTEN_MEMORY),
    "dropped barrier before the exchange": ("split", "sync_cluster", FIRST, drop, Kind.RACE),
    "loader that leaves at once": ("cluster", "mbarrier_wait", slice(1, 2), drop, Kind.EXIT_IN_FLIGHT),
    "block's barrier for a cluster's": ("cluster", "sync_cluster", FIRST, as_sync_block, Kind.RACE),
    "dropped arrival": ("tma", "mbarrier_arrive_if", LAST, drop, Kind.HANG),
    "dropped wait for an empty slot": ("tma", "mbarrier_wait", FIRST, drop, Kind.RACE),
    "producer's phase": ("tma", "mbarrier_wait", FIRST, operand(1, lambda parity: parity ^ 1), Kind.HANG),
    "consumer's phase": ("tma", "mbarrier_wait", LAST, operand(1, lambda parity: parity ^ 1), Kind.UNWRITTEN_MEMORY),
    "phase that never flips": ("tma", "mbarrier_wait", LAST, operand(1, lambda parity: 0), Kind.RACE),
    "too many bytes": ("tma", "mbarrier_expect", ALL, operand(1, lambda nbytes: nbytes + 16), Kind.HANG),
    "too few bytes": ("tma", "mbarrier_expect", ALL, operand(1, lambda nbytes: nbytes // 2), Kind.RACE),
    "too many arrivals": ("cluster", "mbarrier_init", LAST, operand(1, lambda arrivals: arrivals + 1), Kind.HANG),
    "wgmma wait count": ("tma", "wgmma_wait", FIRST, one_more_pending, Kind.EARLY_RELEASE),
    "last wgmma wait count": ("tma", "wgmma_wait", LAST, one_more_pending, Kind.REGISTERS_IN_FLIGHT),
    "operand refilled in flight": ("nvfp4", "wgmma_wait", slice(1, 2), drop, Kind.REGISTERS_IN_FLIGHT),
    "copy wait count": ("lds", "copy_wait", FIRST, one_more_pending, Kind.RACE),
    "last copy wait count": ("lds", "copy_wait", LAST, one_more_pending, Kind.EXIT_IN_FLIGHT),
    "store wait count": ("tma", "tma_store_wait", ALL, one_more_pending, Kind.RACE),
    "release that overtakes a load": ("promoted scales", "fence_async", FIRST, drop, Kind.EARLY_RELEASE),
    "missing async fence": ("tma", "fence_async", LAST, drop, Kind.MISSING_FENCE),
    "missing wgmma fence": ("nvfp4", "wgmma_fence", ALL, drop, Kind.MISSING_FENCE),
    "missing publication": ("cluster", "mbarrier_publish", ALL, drop, Kind.MISSING_FENCE),
    "missing wait for the pre-pass": ("nvfp4", "wait_for_predecessor", ALL, drop, Kind.RACE),
    "unwritten register": ("lds nvfp4", "decode", ALL, drop, Kind.UNWRITTEN_REGISTER),
    "unclipped store": ("lds", "store_global", ALL, operand(2, lambda valid: True), Kind.OVERRUN),
    "copy past shared memory": ("tma", "tma_load", ALL, operand(0, lambda address: address + 2**17), Kind.OVERRUN),
    "misaligned load": ("lds", "load_shared", ALL, operand(0, lambda address: address + 4), Kind.MISALIGNED),
    "no tensor map": ("tma", "tma_store", ALL, operand(0, lambda handle: 0), Kind.TENSOR_MAP),
    "no fence after a wait": ("tcgen05", "tcgen05_fence", ALL, drop_fences(after=True), Kind.MISSING_FENCE),
    "no fence before a release": ("tcgen05", "tcgen05_fence", ALL, drop_fences(after=False), Kind.MISSING_FENCE),
    "slot freed with no commit": ("tcgen05", "tcgen05_commit", FIRST, as_arrival, Kind.EARLY_RELEASE),
    "accumulators published with no commit": ("tcgen05", "tcgen05_commit", LAST, as_arrival, Kind.RACE),
    "accumulators used before their load": ("tcgen05", "tmem_wait", ALL, drop, Kind.REGISTERS_IN_FLIGHT),
    "accumulators never cleared": ("tcgen05", "tcgen05_mma", ALL, operand(4, lambda adds: True), Kind.UNWRITTEN_MEMORY),
    "another warp's lanes": ("tcgen05", "tmem_load", ALL, operand(0, lambda at: at ^ 32 << 16), Kind.TENSOR_MEMORY),
    "freed before the warps meet": ("tcgen05", "sync_warps", LAST, drop, Kind.TENSOR_MEMORY),
    "never freed": ("tcgen05", "tmem_free", ALL, drop, Kind.TENSOR_MEMORY),
    "scales never copied": ("tcgen05 nvfp4", "tmem_copy", LAST, drop, Kind.UNWRITTEN_MEMORY),
    "scales stashed with no fence": ("tcgen05 nvfp4", "fence_async", slice(-1), drop, Kind.MISSING_FENCE),
    "scales of rows past the tile": (
        "tcgen05 nvfp4",
        "tcgen05_mma",
        ALL,
        operand(6, lambda at: at + 2),
        Kind.UNWRITTEN_MEMORY,
    ),
    "pair that frees apart": ("tcgen05 pair", "sync_cluster", LAST, drop, Kind.TENSOR_MEMORY),
    "pair with two full barriers": ("tcgen05 pair", "tma_load", ALL, attribute(pair=False), Kind.HANG),
    "dropped barrier after a deposit": ("plain", "sync_block", FIRST, drop, Kind.UNWRITTEN_MEMORY),
    "buffer without a limit": ("plain", "load_buffer", ALL, operand(1, lambda limit: -1), Kind.OVERRUN),
    "another chip's K": ("plain", "mfma", ALL, attribute(k=32), Kind.MALFORMED),
    "tdm wait count": ("tdm", "tdm_wait", FIRST, one_more_pending, Kind.RACE),
    "dropped tdm waits": ("tdm", "tdm_wait", slice(1, None), drop, (Kind.RACE, Kind.EXIT_IN_FLIGHT)),
    "dropped barrier in tdm's ring": ("tdm", "sync_block", FIRST, drop, (Kind.UNWRITTEN_MEMORY, Kind.RACE)),
    "extent that isn't clamped": ("tdm", "tdm_load", ALL, operand(2, lambda width: width - 1), Kind.OVERFLOW),
    "unclipped box": ("tdm", "tdm_load", ALL, operand(3, lambda height: height + 1), Kind.OVERRUN),
    "padding that tdm skips": ("tdm", "tdm_load", ALL, attribute(interval=64), (Kind.RACE, Kind.UNWRITTEN_MEMORY)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_at_the_kernels_line(name):
    *plant, kind = FAULTS[name]
    with fault(kind, r"^kernels\.py:\d+: ") as caught:
        multiply(*plant)
    assert f"{caught.value.kind.capitalize()} in matmul" in str(caught.value)
    assert isinstance(caught.value, tw.Error)
