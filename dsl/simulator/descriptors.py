"""NVIDIA's descriptors, decoded from their bits as the PTX manual gives them.

One says where a matrix lies in shared memory, to wgmma or tcgen05. The other says what a tcgen05 multiply does.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tilewright.core.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, I8, U8, UE4M3, DType
from tilewright.simulator.copies import swizzle
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.scalars import Array, elements
from tilewright.simulator.shared_memory import SharedMemory

TCGEN05_MARK = 1 << 46  # all that sets its matrix descriptors apart from wgmma's


def _span(descriptor: int) -> int:
    return (16, 128, 64, 32)[descriptor >> 62 & 3]


@cache
def _chunk_offsets(form: int, rows: range, row_bytes: int, transposed_bytes: int) -> Array:
    leading, stride, span = (form >> 16 & 0x3FFF) * 16, (form >> 32 & 0x3FFF) * 16, _span(form)
    if size := transposed_bytes:
        k, byte = np.ogrid[: row_bytes // size, rows.start * size : rows.stop * size : 16]
        plain = byte // 16 * stride + k // 8 * leading + k % 8 * 16
        swizzled = byte // span * leading + byte % span + k // 8 * stride + k % 8 * span
    else:
        row, byte = np.ogrid[rows.start : rows.stop, :row_bytes:16]
        plain = row // 8 * stride + row % 8 * 16 + byte // 16 * leading
        swizzled = row // 8 * stride + row % 8 * span + byte
    return np.ravel(plain if span == 16 else swizzled)


def matrix_grains(
    shared: SharedMemory, descriptor: int, mark: int, rows: range, row_bytes: int = 32, transposed_bytes: int = 0
) -> Array:
    """Where some rows of a matrix lie: by row and then K, or the reverse if it has transposed elements of that size."""
    descriptor %= 2**64
    if descriptor & ~0xC000_3FFF_3FFF_3FFF != mark:
        raise Fault(Kind.MALFORMED, f"outside its fields, the descriptor {descriptor:#018x} must be {mark:#x}")
    addresses = (descriptor & 0x3FFF) * 16 + _chunk_offsets(descriptor & ~0x3FFF, rows, row_bytes, transposed_bytes)
    return shared.grains(swizzle(addresses, _span(descriptor)) - shared.base % 2**18, 16)


def matrix(data: Array, dtype: DType, transposed: bool) -> Array:
    """What those grains hold, as rows of 32 bytes of K."""
    values = elements(data.reshape((256 // dtype.bits, -1) if transposed else (-1, 32)), dtype)
    return (values.T if transposed else values).astype(np.float64)


class SharedOperand(NamedTuple):
    dtype: DType
    transposed: bool  # MN-major
    scale_id: int  # of a column's four bytes, the first that holds its scales


class Multiply(NamedTuple):
    m: int
    n: int
    a: SharedOperand
    b: SharedOperand
    scale: DType | None


_BYTES = {0: E4M3, 1: E5M2, 5: E2M1}
# By kind and block: the operands' types by their codes, the scales' by theirs, and the legal scale ids.
_KINDS: dict[tuple[str, int], tuple[dict[int, DType], dict[int, DType | None], tuple[int, ...]]] = {
    ("f16", False): ({0: F16, 1: BF16}, {0: None}, (0,)),
    ("f8f6f4", False): (_BYTES, {0: None}, (0,)),
    ("i8", False): ({0: U8, 1: I8}, {0: None}, (0,)),
    ("mxf8f6f4", 32): (_BYTES, {1: E8M0}, (0, 1, 2, 3)),
    ("mxf4", 32): ({1: E2M1}, {1: E8M0}, (0, 2)),
    ("mxf4nvf4", 32): ({1: E2M1}, {1: E8M0}, (0, 2)),
    ("mxf4nvf4", 16): ({1: E2M1}, {0: UE4M3, 1: E8M0}, (0,)),
}


@cache
def decode_multiply(bits: int, kind: str, block: int, pair: bool) -> Multiply:
    """An instruction descriptor of a dense multiply that accumulates in 32 bits and negates nothing."""

    def field(low: int, width: int) -> int:
        return bits >> low & (1 << width) - 1

    def require(holds: bool, rule: str) -> None:
        if not holds:
            raise Fault(Kind.MALFORMED, f"the instruction descriptor {bits % 2**32:#010x} must {rule}")

    if (kind, block) not in _KINDS:
        raise Fault(Kind.MALFORMED, f"there is no kind {kind} with a block of {block}")
    types, scales, ids = _KINDS[kind, block]
    require(not bits & 0x8000_604F, "have bits 0 to 3, 6, 13, 14 and 31 clear")
    require(field(7, 3) in types and field(10, 3) in types, f"give types of kind {kind}, by the codes {types}")
    require(field(23, 1) in scales, f"give a type of scale that suits kind {kind}")
    total, code = ("i32", 2) if kind == "i8" else ("f32", 1)
    require(bool(block) or field(4, 2) == code, f"accumulate in {total}")
    a = SharedOperand(types[field(7, 3)], bool(field(15, 1)), field(29, 2))
    b = SharedOperand(types[field(10, 3)], bool(field(16, 1)), field(4, 2) if block else 0)
    require(a.scale_id in ids and b.scale_id in ids, f"have scale ids among {ids}")
    require(kind != "f16" or a.dtype == b.dtype, "give both operands one type")
    require(not any(x.transposed and x.dtype == E2M1 for x in (a, b)), "keep FP4 operands K-major")
    m, n, blocks = 16 * field(24, 5), 8 * field(17, 6), 1 + pair
    heights = (128, 128 * blocks) if block else (64 * blocks, 128 * blocks)
    require(m in heights, f"have an M among {sorted(set(heights))}, not {m}")
    step = blocks * (16 if kind == "i8" or (b.transposed and b.dtype.bits == 8) else 8)
    require(0 < n <= 256 and n % step == 0, f"have an N of up to 256 in steps of {step}, not {n}")
    return Multiply(m, n, a, b, scales[field(23, 1)])
