"""The operands of matrix instructions: fragments in registers, or descriptors of tiles in shared memory."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.core.dtypes import I64
from tilewright.core.index import ZERO, Call, Expr, expr, linear, terms_of
from tilewright.core.layouts import BIT, Layout, volume
from tilewright.ir.planned_ops import Mma
from tilewright.ir.thread import Constant
from tilewright.ir.tile import Axis, Value
from tilewright.ir.tiling import Tiling, joined
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile, moved

TENSOR_MEMORY_FORM = 1 << 46
_SWIZZLE_MODES = {16: 0, 128: 1, 64: 2, 32: 3}

# Gives an instruction's operand from its step along K and its place among the group's rows or columns.
Fragments = Callable[[Expr, Expr], Expr]


def is_transposed(thread: Thread, value: Value, tiling: Tiling) -> bool:
    return value in thread.in_shared and thread.in_shared[value].layout.bits.of(BIT)[0].axis is not tiling.k


def address_field(address: Expr) -> Expr:
    """A descriptor's lowest bits."""
    terms, number = terms_of(address)
    offset = linear([(term, c) for term, c in terms.items() if isinstance(term, Constant)], number)
    return Call("descriptor", (address,) if offset == ZERO else (address - offset, offset), I64, 0, 2**14 - 1)


def descriptor(thread: Thread, value: Value, tiling: Tiling, axis: Axis, shift: Expr = ZERO) -> Fragments:
    """A tile's start, two strides between 8 x 16-byte matrices, and its swizzle."""
    tile, k = thread.in_shared[value], tiling.k
    bits, span, width = joined(tile.layout.bits, axis), tile.layout.swizzle, 128 // value.dtype.bits
    if tiling.order:  # the instruction counts along K by position
        bits = bits.permute(Layout(replace(d, weight=d.stride, stride=d.weight) for d in tiling.order.digits))

    def sixteenths(across: Expr | int, along: Expr | int) -> Expr:
        return bits.index(BIT, {axis: expr(across), k: expr(along)}) // 128

    if not is_transposed(thread, value, tiling):
        leading, stride = sixteenths(0, width), sixteenths(8, 0)
        assert volume(bits.along(axis)) <= 16 or sixteenths(16, 0) == 2 * stride, "Rows must be evenly spaced."
    elif span == 16:
        leading, stride = sixteenths(0, 8), sixteenths(8, 0)
    else:
        leading, stride = sixteenths(span // 16 * width, 0), sixteenths(0, 8)
    fields = leading.low << 16 | stride.low << 32 | _SWIZZLE_MODES[span] << 62
    fields |= TENSOR_MEMORY_FORM * tiling.instruction.uses_tensor_memory
    name = f"{'mn' if is_transposed(thread, value, tiling) else 'k'}_major_{span}"
    remark = f"swizzle {span if span > 16 else 'none'}, leading offset {16 * leading.low}, stride {16 * stride.low}"
    start = address_field(tile.address + shift) + thread.write.constant(name, fields - (fields >> 63 << 64), remark)
    corner = tiling.groups.coordinates(warp=thread.place.warp)

    def describe(step: Expr, i: Expr) -> Expr:
        at = moved(corner, {axis: i * tiling.repeats[axis].weight})
        offset = sixteenths(at.get(axis, ZERO), step * tiling.instruction.k)
        return thread.write.hoist(f"{thread.name(value)}_descriptor", start + offset)

    return describe


def accumulator(thread: Thread, op: Mma, initial: Expr | None) -> Held:
    """The registers of its result: those that it adds to, or else new ones."""
    name, layout, old = thread.name(op.result), op.tiling.acc, op.added
    own = thread.take_over(old[0], op, layout, name) if old else thread.registers(op.result, layout, name, initial)
    thread.tiles[op.result] = own
    return own


def operands(thread: Thread, op: Mma, subtile: Expr, subtiles: int) -> Callable[[Expr, Expr], list[Expr]]:
    """For one subtile of K: from a step along it and the number of one of the group's instructions, to its operands."""
    sides = [_side(thread, op, position, subtile, subtiles) for position in range(len(op.multiplied))]
    across = op.tiling.count(op.tiling.columns)
    return lambda step, number: [side(step, i) for side, i in zip(sides, (number // across, number % across) * 2)]


def _side(thread: Thread, op: Mma, position: int, number: Expr, subtiles: int) -> Fragments:
    tiling, value, axis = op.tiling, op.operands[position], op.tiling.side(position)
    steps = tiling.repeats[tiling.k].extent // subtiles
    if value in thread.in_shared:
        describe = descriptor(thread, value, tiling, axis)
        return lambda step, i: describe(number * steps + step, i)
    layout, repeats = tiling.operands[position], tiling.count(axis)
    assert layout
    subtile = Subtile.cut(layout, layout.registers // subtiles, number)
    elements = subtile.count // (steps * repeats)
    per_word, name = min(elements, 32 // value.dtype.bits), f"{axis}_{'scales' if position > 1 else 'fragments'}"
    words, count = thread.arrange(thread.evaluate([value], subtile)[0], subtile, per_word, name), elements // per_word
    return lambda step, i: words((step * repeats + i) * count, count)
