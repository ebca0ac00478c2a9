"""AMD's matrix instructions, 16 x 16 x K: MFMA on waves of 64, and WMMA on waves of 32.

Their forms and their operands' places are written out from AMD's sources, not read from `targets`, so that an error in
a target's table shows here. Lane l holds part of row l % 16 of each operand, and its group g = l // 16 says which part.
"""

from functools import cache
from itertools import product
from typing import Any

import numpy as np

from tilewright.core.dtypes import BF16, E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0, F16, I8, I32, U8, UE4M3, DType
from tilewright.simulator.accesses import lane_bytes
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.machine import Warp
from tilewright.simulator.registers import Span
from tilewright.simulator.scalars import Array, Value, elements
from tilewright.simulator.table import CDNA3, CDNA4, CDNA5, RDNA4, instruction

_HALVES: list[tuple[DType, ...]] = [(F16, F16), (BF16, BF16)]
_FNUZ, _FP8, _MIXED = (
    list(product(types, repeat=2)) for types in ((E4M3_FNUZ, E5M2_FNUZ), (E4M3, E5M2), (E4M3, E5M2, E2M1))
)
_BYTES = list(product((I8, U8), repeat=2))  # with unsigned ones, an mfma stands for a short sequence of signed ones
# By chip, K, scale and block: the pairs of operand types.
_FORMS: dict[tuple[str, int, DType | bool, int], list[tuple[DType, ...]]] = {
    ("gfx942", 16, False, False): _HALVES,
    ("gfx942", 32, False, False): _FNUZ + _BYTES,
    ("gfx950", 16, False, False): _HALVES,
    ("gfx950", 32, False, False): _HALVES + _FP8 + _BYTES,
    ("gfx950", 64, False, False): _BYTES,
    ("gfx950", 128, False, False): _MIXED,
    ("gfx950", 128, E8M0, 32): _MIXED,
    ("gfx1250", 32, False, False): _HALVES,
    ("gfx1250", 64, False, False): _FP8 + _BYTES,
    ("gfx1250", 128, False, False): _MIXED,
    **{("gfx1250", 128, E8M0, block): _MIXED for block in (16, 32)},
    **{("gfx1250", 128, UE4M3, block): [(E2M1, E2M1)] for block in (16, 32)},
    **{(arch, 16, False, False): _HALVES + _FP8 + _BYTES for arch in RDNA4},
}


@cache
def _places(lanes: int, k: int, bits: int) -> Array:
    """For each row and position along K, where its element lies among those of all lanes."""
    lane, e = np.indices((lanes, k * 16 // lanes))
    g = lane // 16
    if lanes == 32:
        width = (64 if k == 16 else 128) // bits  # the two groups hold 16 bytes in turn, or on RDNA 4, 8
        place = 2 * width * (e // width) + width * g + e % width
    else:
        place = 64 * (e // 16) + 16 * g + e % 16 if (k, bits) == (128, 8) else k // 4 * g + e
    return np.argsort(lane % 16 * k + place, None).reshape(16, k)


def _operand(warp: Warp, words: Value, dtype: DType, k: int) -> Array:
    held = elements(lane_bytes(warp, words, I32, 2 * k * dtype.bits // warp.lanes), dtype)
    return held.take(_places(warp.lanes, k, dtype.bits)).astype(np.float64)


def _scales(warp: Warp, words: Value, scale: DType, blocks: int) -> Array:
    """By row and block."""
    if warp.lanes == 32:  # each of the first 16 lanes gives all of its row's
        return elements(lane_bytes(warp, words, I32, blocks)[:16], scale)
    # A lane's scale is that of its row's block g, whatever codes the lane holds.
    return elements(lane_bytes(warp, words, I32, 1), scale).reshape(4, 16).T


@instruction("all", on=CDNA3 + CDNA4)
def mfma(
    warp: Warp, acc: Span, *inputs: Value, k: int, dtype: DType, b_dtype: DType, scale: DType, block: int
) -> Array:
    """With R registers a lane, register r is row R * g + r of column l % 16. The sum is rounded once."""
    a, b, *scales = inputs
    arch, count = warp.launch.target.name, 256 // warp.lanes
    if (dtype, b_dtype) not in _FORMS.get((arch, k, scale, block), ()) or len(scales) != (2 if scale else 0):
        scaled = f" and an {scale} for each {block}" if scale else ""
        fact = f"{arch} has no {warp.site.name} of {dtype} by {b_dtype}, with a K of {k}{scaled}"
        raise Fault(Kind.MALFORMED, f"{fact}, that takes {len(scales)} operands of scales")
    left, right = _operand(warp, a, dtype, k), _operand(warp, b, b_dtype, k)
    for operand, words in zip((left, right), scales):
        operand *= _scales(warp, words, scale, k // block).repeat(block, 1)
    terms = (left @ right.T).reshape(-1, count, 16).swapaxes(0, 1).reshape(count, -1)
    if not dtype.is_float:
        return np.asarray(acc.accumulator(count, np.int32) + terms.astype(np.int32))
    return np.asarray(acc.accumulator(count) + terms, np.float32)


@instruction("all", on=CDNA5 + RDNA4)
def wmma(warp: Warp, *inputs: Value, **attrs: Any) -> Array:
    return mfma(warp, *inputs, **attrs)


@instruction(on=CDNA3 + CDNA4)
def spread_loads(warp: Warp, *, first: int, reads: int, multiplies: int) -> None:
    """Only the vendor's compiler heeds it."""


@instruction(on=RDNA4)
def keep_in_loop(warp: Warp, lane: Value) -> None:
    """Nor does anything else heed this."""
