"""AMD's matrix instructions, 16 x 16 by some depth: MFMA on waves of 64, and WMMA on waves of 32.

Their forms and their operands' places are written out from AMD's sources, not read from `targets`, so that an error in
a target's table shows here. Lane l holds part of row l % 16 of each operand, and its group g = l // 16 says which part.
"""

from functools import cache
from itertools import product

import numpy as np

from tilewright.core.dtypes import BF16, E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0, F16, I32, UE4M3, DType
from tilewright.simulator.accesses import lane_bytes
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.machine import Warp
from tilewright.simulator.registers import Span
from tilewright.simulator.scalars import Array, Value, elements
from tilewright.simulator.table import CDNA3, CDNA4, CDNA5, instruction

_HALVES: list[tuple[DType, ...]] = [(F16, F16), (BF16, BF16)]
_FNUZ, _FP8, _MIXED = (
    list(product(types, repeat=2)) for types in ((E4M3_FNUZ, E5M2_FNUZ), (E4M3, E5M2), (E4M3, E5M2, E2M1))
)
# By chip, depth, scale and block: the pairs of operand types.
_FORMS: dict[tuple[str, int, DType | bool, int], list[tuple[DType, ...]]] = {
    ("gfx942", 16, False, False): _HALVES,
    ("gfx942", 32, False, False): _FNUZ,
    ("gfx950", 16, False, False): _HALVES,
    ("gfx950", 32, False, False): _HALVES + _FP8,
    ("gfx950", 128, False, False): _MIXED,
    ("gfx950", 128, E8M0, 32): _MIXED,
    ("gfx1250", 32, False, False): _HALVES,
    ("gfx1250", 64, False, False): _FP8,
    ("gfx1250", 128, False, False): _MIXED,
    **{("gfx1250", 128, E8M0, block): _MIXED for block in (16, 32)},
    **{("gfx1250", 128, UE4M3, block): [(E2M1, E2M1)] for block in (16, 32)},
}


@cache
def _places(lanes: int, depth: int, bits: int) -> Array:
    """For each row and k, where its element lies among those of all lanes."""
    lane, e = np.indices((lanes, depth * 16 // lanes))
    g = lane // 16
    if lanes == 32:
        k = {
            16: 16 * (e // 8) + 8 * g + e % 8,
            8: 32 * (e // 16) + 16 * g + e % 16,
            4: 64 * (e // 32) + 32 * g + e % 32,
        }[bits]
    else:
        k = 64 * (e // 16) + 16 * g + e % 16 if (depth, bits) == (128, 8) else depth // 4 * g + e
    return np.argsort(lane % 16 * depth + k, None).reshape(16, depth)


def _operands(
    warp: Warp, a: Value, b: Value, scales: int, form: tuple[int, DType | bool, int], *types: DType
) -> list[Array]:
    (depth, scale, block), arch = form, warp.launch.target.name
    if types not in _FORMS.get((arch, *form), ()) or scales != (2 if scale else 0):
        scaled = f" with an {scale} for each {block}" if scale else ""
        fact = f"{arch} has no {warp.site.name} of {types[0]} by {types[1]}, {depth} deep{scaled}"
        raise Fault(Kind.MALFORMED, f"{fact}, that takes {scales} operands of scales")
    return [
        elements(lane_bytes(warp, words, I32, 2 * depth * dtype.bits // warp.lanes), dtype)
        .take(_places(warp.lanes, depth, dtype.bits))
        .astype(np.float64)
        for words, dtype in zip((a, b), types, strict=True)
    ]


def _added(warp: Warp, acc: Span, left: Array, right: Array) -> Array:
    """With R registers a lane, register r is row R * g + r of column l % 16. The sum is rounded once."""
    count = 256 // warp.lanes
    terms = (left @ right.T).reshape(-1, count, 16).swapaxes(0, 1).reshape(count, -1)
    return np.asarray(acc.sums(count) + terms, np.float32)


@instruction("all", on=CDNA3 + CDNA4)
def mfma(
    warp: Warp,
    acc: Span,
    a: Value,
    b: Value,
    *scales: Value,
    depth: int,
    dtype: DType,
    b_dtype: DType,
    scale: DType,
    block: int,
) -> Array:
    """A lane's scale is that of its row's block g, whatever codes the lane holds."""
    operands = _operands(warp, a, b, len(scales), (depth, scale, block), dtype, b_dtype)
    for operand, word in zip(operands, scales, strict=False):
        operand *= elements(lane_bytes(warp, word, I32, 1), scale).reshape(4, 16).T.repeat(block, 1)
    return _added(warp, acc, *operands)


@instruction("all", on=CDNA5)
def wmma(
    warp: Warp,
    acc: Span,
    a: Value,
    b: Value,
    *scales: Value,
    depth: int,
    dtype: DType,
    b_dtype: DType,
    scale: DType,
    block: int,
) -> Array:
    """Each of the first 16 lanes gives all of its row's scales."""
    operands = _operands(warp, a, b, len(scales), (depth, scale, block), dtype, b_dtype)
    for operand, words in zip(operands, scales, strict=False):
        operand *= elements(lane_bytes(warp, words, I32, depth // block)[:16], scale).repeat(block, 1)
    return _added(warp, acc, *operands)
