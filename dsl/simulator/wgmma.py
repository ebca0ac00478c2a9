"""Hopper's matrix instruction.

Operands' places are written out from the vendors' descriptions, not read from `targets`, so that an error in a
target's layouts gives wrong numbers here too. It sums exactly enough in f64 and rounds once.
"""

import numpy as np

from tilewright.core.dtypes import I32, DType, sum_type
from tilewright.simulator import races
from tilewright.simulator.accesses import lane_bytes
from tilewright.simulator.descriptors import matrix, matrix_grains
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.machine import Warp
from tilewright.simulator.registers import Span
from tilewright.simulator.scalars import REGISTER_TYPES, Array, Value, elements
from tilewright.simulator.table import HOPPER, instruction


def _shared_operand(warp: Warp, descriptor: Value, first: int, rows: int, dtype: DType, transposed: bool) -> Array:
    """Some rows of the operand that a descriptor gives, each with 32 bytes of K."""
    if transposed and dtype.bits != 16:
        raise Fault(Kind.MALFORMED, f"wgmma can't transpose {dtype}")
    shared = warp.block.shared
    grains = matrix_grains(shared, warp.uniform(descriptor), 0, range(first, first + rows), 32, 2 * transposed)
    return matrix(shared.read(grains, warp.clock, races.MULTIPLY, warp.results.issued), dtype, transposed)


def _require_fence(warp: Warp, span: Span) -> None:
    if max(span.registers.written[span.range]) == warp.fences:
        raise Fault(Kind.MISSING_FENCE, f"no wgmma_fence follows the last write to {span}")


@instruction("all", loads="awaits", on=HOPPER)
def wgmma(
    warp: Warp,
    acc: Span,
    a: Value,
    b: Value,
    *,
    n: int,
    dtype: DType,
    b_dtype: DType,
    a_registers: bool,
    a_transposed: bool,
    b_transposed: bool,
    overwrite: bool,
) -> None:
    """The warp's own 16 rows. Register 4j + 2r + e of lane l is row 8r + l // 4, column 8j + 2 * (l % 4) + e."""
    if warp.index | 3 >= len(warp.block.warps) or warp.site.outputs != warp.site.inputs[:1]:
        raise Fault(Kind.MALFORMED, "wgmma needs a whole warpgroup, and accumulates in place")
    warp.together.append((warp.site, [warp.uniform(x) for x in (a, b) if not isinstance(x, Span)]))
    event = warp.results.issued = warp.event(races.MULTIPLY)
    if a_registers:
        # Register 2j + r of lane l holds four bytes of row 8r + l // 4, from byte 16j + 4 * (l % 4).
        words = lane_bytes(warp, a, I32, 16).view(np.int32).reshape(8, 4, 2, 2)
        left = elements(words.transpose(3, 0, 2, 1).reshape(16, 8), dtype)
        _require_fence(warp, a)
        a.registers.feeding[a.range] = [event] * a.length
    else:
        left = _shared_operand(warp, a, warp.index % 4 * 16, 16, dtype, a_transposed)
    if not (dtype.is_float or n <= 32 or n % 16 == 0):
        raise Fault(Kind.MALFORMED, f"wgmma has no {n} columns of {dtype}")
    terms, kind = left @ _shared_operand(warp, b, 0, n, b_dtype, b_transposed).T, REGISTER_TYPES[sum_type(dtype)]
    if overwrite:
        acc.write(np.zeros((acc.length, 32), kind), 0)
        acc.registers.written[acc.range] = [warp.fences - 1] * acc.length  # it is no ordinary write
    total = acc.accumulator(n // 2, kind)
    _require_fence(warp, acc)
    terms = terms if dtype.is_float else terms.astype(kind)
    total += terms.reshape(2, 8, n // 8, 4, 2).transpose(2, 0, 4, 1, 3).reshape(n // 2, 32)
    acc.start_filling()


@instruction("all", on=HOPPER)
def wgmma_fence(warp: Warp) -> None:
    warp.fences += 1


@instruction("all", on=HOPPER)
def wgmma_commit(warp: Warp) -> None:
    warp.results.commit()


@instruction("all", on=HOPPER)
def wgmma_wait(warp: Warp, *, pending: int) -> None:
    warp.results.wait(pending)


@instruction()
def pin(warp: Warp, values: Value) -> None:
    if isinstance(values, Span):
        events, completed = values.registers.accumulating, warp.results.completed
        events[values.range] = [event if event > completed else 0 for event in events[values.range]]
