"""The layouts on either side of an operation that moves elements along an axis, and the shared memory that it needs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.boxes import whole
from tilewright.analysis.vectors import deal
from tilewright.core.integers import power_of_two
from tilewright.core.layouts import BIT, LANE, REG, WARP, Digit, Layout, SharedLayout, packed, volume
from tilewright.ir.ops import Gather, Slice
from tilewright.ir.planned_ops import PrefixSum, SortKeys
from tilewright.ir.tile import Axis, Value

_ROUND_BYTES = 16 * 1024  # that the warps of a sort exchange at once
_NEIGHBOURS = 4  # that a thread of a sort takes together, so that its accesses are wide


def bits_along(layout: Layout, axis: Axis | None) -> list[Digit]:
    """The digits of an axis whose tile is a power of two, cut into bits, by rising weight."""
    bits = []
    for digit in layout.along(axis):
        while digit.extent > 1:
            bit, digit = digit.cut(2)
            bits.append(bit)
    return bits


def _joined(layout: Layout, without: Axis | None, bits: list[Digit], first: Sequence[Digit] = ()) -> Layout:
    """`layout` with `bits` in the place of an axis's digits, and its registers packed again after `first`."""
    digits = [*(digit for digit in layout.digits if digit.axis is not without), *bits]
    registers = sorted((digit for digit in digits if digit.unit == REG), key=lambda digit: digit.stride)
    return Layout([*(digit for digit in digits if digit.unit != REG), *packed([*first, *registers])])


def fixed_bits(layout: Layout, op: Slice) -> list[Digit]:
    """Those of its operand's layout that a slice's start sets."""
    kept = range(op.step, op.step * (op.new.size if op.new else 1))
    return [bit for bit in bits_along(layout, op.old) if bit.weight not in kept]


def after_slice(layout: Layout, op: Slice) -> Layout:
    """The threads keep what they hold. Where the result is longer, they hold it several times."""
    fixed, old, new = fixed_bits(layout, op), *(axis.size if axis else 1 for axis in (op.old, op.new))
    own = [replace(x, axis=op.new, weight=x.weight // op.step) for x in bits_along(layout, op.old) if x not in fixed]
    repeats = [Digit(op.new, old, new // old, REG, layout.registers)] * (new > old)
    return _joined(layout, op.old, own + repeats) if op.old else _joined(layout, None, own, repeats)


def before_slice(layout: Layout, op: Slice) -> Layout:
    """That of an operand from which each thread can take its own share of a shorter result."""
    assert op.old
    own = [replace(x, axis=op.old, weight=x.weight * op.step) for x in bits_along(layout, op.new)]
    span = op.step * (op.new.size if op.new else 1)
    above = Digit(op.old, span, op.old.size // span, REG, layout.registers)
    return _joined(layout, op.new, [*own, above], [Digit(op.old, 1, op.step, REG, 1)])


def within_warps(layout: Layout, op: Slice) -> Layout:
    """`layout`, unless warps differ in what a slice fixes. Then each holds all of those elements."""
    moved = [bit for bit in fixed_bits(layout, op) if bit.unit == WARP]
    own = [replace(x, unit=REG, stride=layout.registers) if x in moved else x for x in bits_along(layout, op.old)]
    return _joined(layout, op.old, own) if moved else layout


def network_bits(layout: Layout, axis: Axis) -> list[Digit]:
    """The bits of a sorting network's positions. The lowest are used most, so registers come first and warps last.

    Where the elements start makes no difference to a sort.
    """
    bits = sorted(bits_along(layout, axis), key=lambda bit: ((REG, LANE, WARP).index(bit.unit), bit.stride))
    return [replace(bit, weight=1 << i) for i, bit in enumerate(bits)]


def in_network(layout: Layout, axis: Axis, bits: list[Digit]) -> Layout:
    """`layout` with those bits along the axis, whose registers come first."""
    return _joined(layout, axis, [x for x in bits if x.unit != REG], [x for x in bits if x.unit == REG])


def after_sort(layout: Layout, op: SortKeys) -> Layout:
    bits = [replace(bit, axis=op.new) for bit in network_bits(layout, op.axis) if bit.weight < op.new.size]
    return in_network(layout, op.axis, bits)


def for_sorting(coalesced: Layout, axis: Axis) -> Layout:
    """A layout with as many registers, in which as few threads as can be share a row along `axis`."""
    own, threads = math.gcd(coalesced.registers, axis.size), [coalesced.of(unit) for unit in (LANE, WARP)]
    near, along = whole(axis).cut(math.gcd(own, _NEIGHBOURS))
    shared, far = along.cut(axis.size // own)
    others = [whole(other) for other in coalesced.axes if other is not axis]
    rest = [shared, *others] if threads[0] and threads[0][0].axis is axis else [*others, shared]
    by_lane, rest = deal(rest, volume(threads[0]))
    by_warp, rest = deal(rest, volume(threads[1]))
    return Layout([*packed([near, far, *rest]), *packed(by_lane, LANE), *packed(by_warp, WARP)])


def in_shared(value: Value) -> SharedLayout:
    """The dense layout in which a gather's operand passes through shared memory."""
    layout, bits = value.register_layout, value.dtype.bits
    axes = dict.fromkeys([*(digit.axis for digit in (*layout.of(REG)[:1], *layout.of(LANE))), *value.axes])
    digits = packed(map(whole, axes), BIT, bits)
    return SharedLayout(Layout(digits), volume(digits) * bits // 8)


def exchanged_registers(op: SortKeys, threads: int) -> int:
    """How many of its keys each thread passes to another warp at once."""
    return math.gcd(op.operands[0].register_layout.registers, power_of_two(_ROUND_BYTES // 8 // threads))


def passing_bytes(op: Gather | PrefixSum | SortKeys, threads: int) -> int:
    if isinstance(op, Gather):
        return in_shared(op.operands[0]).nbytes
    if isinstance(op, SortKeys):
        return exchanged_registers(op, threads) * threads * 8
    layout = op.operands[0].register_layout
    first = next(digit.weight for digit in layout.along(op.axis) if digit.unit == WARP)
    totals = volume(x for x in layout.digits if x.axis is not op.axis or x.weight >= first)
    return totals * op.operands[0].dtype.bits // 8
