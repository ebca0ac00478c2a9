"""What a lowered matmul hands to Blackwell's instructions, as seen while it is simulated.

Each case is one tile and one iteration along K, so that an instruction's operands are known by its number alone.
"""

import functools
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import tilewright as tw
from tests.support import kernels
from tests.support.operands import assert_close, operand, poisoned, swizzle_128x4
from tilewright.simulator.table import INSTRUCTIONS

ARCH = "sm_100a"
BF16, F16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Case:
    kind: object
    m: int  # 256 is a pair of blocks
    n: int
    k: int
    b_kind: object = None
    transposed: str = ""  # the operands whose K is not contiguous
    layout: str = "128x4"  # of the scales
    warps: int = 4

    @property
    def blocks(self):
        return self.m // 128


CASES = {
    "bf16": Case(BF16, 128, 128, 64),
    "bf16 wide": Case(BF16, 128, 256, 64, warps=8),
    "bf16 64 bytes of K": Case(BF16, 128, 128, 32),
    "bf16 32 bytes of K": Case(BF16, 128, 128, 16),
    "bf16 N-major": Case(BF16, 128, 128, 64, transposed="b"),
    "bf16 M-major": Case(BF16, 128, 64, 64, transposed="a"),
    "bf16 pair": Case(BF16, 256, 256, 64, warps=8),
    "fp16": Case(F16, 128, 128, 64),
    "e4m3": Case(E4M3, 128, 128, 128),
    "e4m3 by e5m2": Case(E4M3, 128, 128, 128, b_kind=E5M2),
    "e4m3 MN-major": Case(E4M3, 128, 128, 128, transposed="ab"),
    "mxfp8": Case(tw.MXFP8, 128, 128, 128),
    "mxfp4": Case(tw.MXFP4, 128, 128, 256),
    "nvfp4 64": Case(tw.NVFP4, 128, 64, 256),
    "nvfp4 128": Case(tw.NVFP4, 128, 128, 256),
    "nvfp4 192": Case(tw.NVFP4, 128, 192, 256),
    "nvfp4 256": Case(tw.NVFP4, 128, 256, 256, warps=8),
    "nvfp4 row-major scales": Case(tw.NVFP4, 128, 128, 256, layout="row-major"),
    "nvfp4 pair 128": Case(tw.NVFP4, 256, 128, 256),
    "nvfp4 pair 256": Case(tw.NVFP4, 256, 256, 256, warps=8),
}


@dataclass
class Observed:
    codes: dict = field(default_factory=dict)  # by side: the bits of each element, by row and K
    scales: dict = field(default_factory=dict)  # by side: bytes, by row and block
    product: np.ndarray = None
    magnitude: np.ndarray = None
    multiplies: list = field(default_factory=list)
    copies: list = field(default_factory=list)
    loads: list = field(default_factory=list)
    expected_bytes: list = field(default_factory=list)


def _memories(warp, pair):
    """For each block of the instruction: its shared bytes at their addresses, and its tensor memory's at theirs."""
    blocks = warp.block.cluster.pair() if pair else [warp.block]
    shared = [np.pad(block.shared._data.ravel(), (block.shared.base % 2**18, 0)) for block in blocks]
    return {"shared": shared, "tensor": [block.tensor.data.copy() for block in blocks]}


def _watchers(seen):
    def tcgen05_mma(result, warp, *operands, **attrs):
        acc, a, b, instruction, adds, *scales = (int(warp.uniform(x)) % 2**64 for x in operands)
        named = {"descriptors": {"a": a, "b": b}, "scales": dict(zip("ab", scales)), **_memories(warp, attrs["pair"])}
        seen.multiplies.append(SimpleNamespace(acc=acc, instruction=instruction, adds=adds, **named, **attrs))

    def tmem_copy(result, warp, address, descriptor, pair):
        seen.copies.append(SimpleNamespace(address=warp.uniform(address), descriptor=warp.uniform(descriptor)))

    def tmem_load(result, warp, address, count):
        seen.loads.append(SimpleNamespace(block=warp.block.index, address=warp.uniform(address), words=result.copy()))

    def mbarrier_expect(result, warp, barrier, nbytes):
        seen.expected_bytes.append(warp.uniform(nbytes))

    def watched(watcher):
        entry = INSTRUCTIONS[watcher.__name__]

        def run(*operands, **attrs):
            result = entry.run(*operands, **attrs)
            watcher(result, *operands, **attrs)
            return result

        return replace(entry, run=run)

    return {watcher.__name__: watched(watcher) for watcher in (tcgen05_mma, tmem_copy, tmem_load, mbarrier_expect)}


def _operand(case, side, seen):
    rows, kind = (case.m, case.kind) if side == "a" else (case.n, case.b_kind or case.kind)
    view = "transposed" if side in case.transposed else "contiguous"
    argument, exact = operand((rows, case.k), kind, seed=ord(side), view=view)
    if not isinstance(kind, tw.Format):
        seen.codes[side] = argument.contiguous().view(torch.uint8).numpy().view(f"u{kind.itemsize}")
        return argument, exact
    codes, scales = argument.data.view(torch.uint8), argument.scales.view(torch.uint8)
    unpacked = codes if codes.shape[1] == case.k else torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    seen.codes[side], seen.scales[side] = unpacked.numpy(), scales.numpy()
    return tw.Scaled(
        codes, swizzle_128x4(scales) if case.layout == "128x4" else scales, kind, layout=case.layout
    ), exact


@functools.cache
def observe(name):
    case, seen = CASES[name], Observed()
    (a, x), (b, y) = (_operand(case, side, seen) for side in "ab")
    c, product, magnitude = poisoned((case.m, case.n)), x @ y.T, x.abs() @ y.abs().T
    constraints = {"warps": case.warps, "pair": case.blocks == 2, "swap": False, "split_k": 1, "prepass": ()}
    with mock.patch.dict(INSTRUCTIONS, _watchers(seen)):
        kernels.matmul._with_schedule(ARCH, m=128, n=case.n, k=case.k, **constraints).simulate(ARCH, a, b, c)
    assert_close(c, product, magnitude)
    seen.product, seen.magnitude = product.numpy(), magnitude.numpy()
    return seen
