"""How NVIDIA's matrix instructions are told where a tile lies in shared memory."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.core.index import ZERO, Expr, expr, wide
from tilewright.core.layouts import BIT, Layout, volume
from tilewright.ir.tile import Axis, Value
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import moved
from tilewright.passes.tile.select_mma import Tiling

TENSOR_MEMORY_FORM = 1 << 46
_SWIZZLE_MODES = {16: 0, 128: 1, 64: 2, 32: 3}

# Gives an instruction's operand from its step along K and its place among the group's rows or columns.
Fragments = Callable[[Expr, Expr], Expr]


def is_transposed(thread: Thread, value: Value, tiling: Tiling) -> bool:
    return value in thread.in_shared and thread.in_shared[value].layout.bits.of(BIT)[0].axis is not tiling.k


def descriptor(thread: Thread, value: Value, tiling: Tiling, axis: Axis) -> Fragments:
    """A tile's start, two strides between 8 x 16-byte matrices, and its swizzle."""
    tile, k = thread.in_shared[value], tiling.k
    bits, span, run = tile.layout.bits, tile.layout.swizzle, 128 // value.dtype.bits
    if tiling.order:  # the instruction counts along K by position
        bits = bits.permute(Layout(replace(d, weight=d.stride, stride=d.weight) for d in tiling.order.digits))

    def sixteenths(across: Expr | int, along: Expr | int) -> Expr:
        return bits.index(BIT, {axis: expr(across), k: expr(along)}) // 128

    if not is_transposed(thread, value, tiling):
        leading, stride = sixteenths(0, run), sixteenths(8, 0)
        assert volume(bits.along(axis)) <= 16 or sixteenths(16, 0) == 2 * stride, "Rows must be evenly spaced."
    elif span == 16:
        leading, stride = sixteenths(0, 8), sixteenths(8, 0)
    else:
        leading, stride = sixteenths(span // 16 * run, 0), sixteenths(0, 8)
    fields = leading.low << 16 | stride.low << 32 | _SWIZZLE_MODES[span] << 62
    fields |= 0 if tiling.instruction.a else TENSOR_MEMORY_FORM
    # In a cluster, the top byte of a shared address is the block's rank.
    start = wide(tile.address % 2**18 // 16) + (fields - (fields >> 63 << 64))
    corner = tiling.groups.coordinates(warp=thread.place.warp)

    def describe(step: Expr, i: Expr) -> Expr:
        at = moved(corner, {axis: i * tiling.repeats[axis].weight})
        offset = sixteenths(at.get(axis, ZERO), step * tiling.instruction.k)
        return thread.write.hoist(f"{value.name or 'tile'}_descriptor", start + offset)

    return describe
