"""Lowers running sums, a digit of the axis at a time: in registers, between lanes or between warps.

On the way up, each digit gives the sum of what precedes each of its values, and the total over all of them. On the way
down those sums are added up. Nothing is subtracted, so an infinity reaches only what follows it.
"""

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.index import Const, Expr, call, expr
from tilewright.core.layouts import BIT, LANE, REG, WARP, Digit, Layout, packed
from tilewright.ir.planned_ops import PrefixSum
from tilewright.ir.thread import Element
from tilewright.ir.tile import Op
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile, Tile, moved


def prefix_sum(thread: Thread, op: PrefixSum) -> None:
    (value, *start), dtype = op.operands, op.operands[0].dtype
    layout = value.register_layout
    sums = totals = thread.hold(thread.tiles[value], Subtile(layout), op.results[0].name or "sums")
    levels = [sums]
    for digit in layout.along(op.axis):
        rest = Layout(
            other for other in totals.layout.digits if not (other.axis is op.axis and other.weight == digit.weight)
        )
        rest = rest.with_registers(rest.of(REG))
        if digit.unit == REG and totals is sums:
            totals = _in_place(thread, sums, digit, rest)
            continue
        levels.append(before := thread.registers(value, totals.layout, "before", Const(0, dtype)))
        whole = thread.registers(value, rest, "total", Const(0, dtype))
        {REG: _in_registers, LANE: _between_lanes, WARP: _between_warps}[digit.unit](
            thread, op, digit, totals, before, whole
        )
        totals = whole
    earlier: Tile | None = thread.tiles[start[0]] if start else None
    if earlier:
        ends = thread.tiles[op.results[1]] = thread.hold(totals, Subtile(totals.layout), "running")
        _add(thread, ends, earlier)
    for level in reversed(levels):
        if earlier:
            _add(thread, level, earlier)
        earlier = level
    thread.tiles[op.results[0]] = sums


def _add(thread: Thread, held: Held, tile: Tile) -> None:
    with thread.write.unrolled(held.array.count) as i:
        term = tile.element(held.layout.coordinates(reg=i))
        thread.write.assign(held.array[i], call("add", held.dtype, held.array[i], term))


def _at(held: Held, rest: Layout, i: Expr, digit: Digit, j: Expr) -> Element:
    return held.array[held.layout.index(REG, moved(rest.coordinates(reg=i), {digit.axis: j * digit.weight}))]


def _in_place(thread: Thread, sums: Held, digit: Digit, rest: Layout) -> Held:
    """The lowest digit's running sums take the place of its elements."""
    write, totals = thread.write, thread.registers(sums, rest, "total")
    with write.unrolled(rest.registers) as i:
        with write.unrolled(digit.extent - 1, "j") as j:
            previous, own = (_at(sums, rest, i, digit, x) for x in (j, j + 1))
            write.assign(own, call("add", sums.dtype, previous, own))
        write.assign(totals.array[i], _at(sums, rest, i, digit, expr(digit.extent - 1)))
    return totals


def _in_registers(thread: Thread, op: Op, digit: Digit, parts: Held, before: Held, totals: Held) -> None:
    write, rest = thread.write, totals.layout
    with write.unrolled(rest.registers) as i, write.unrolled(digit.extent, "j") as j:
        write.assign(_at(before, rest, i, digit, j), totals.array[i])
        write.assign(totals.array[i], call("add", parts.dtype, totals.array[i], _at(parts, rest, i, digit, j)))


def _between_lanes(thread: Thread, op: Op, digit: Digit, parts: Held, before: Held, totals: Held) -> None:
    write, dtype = thread.write, parts.dtype
    thread.fill(totals, parts, Subtile(totals.layout))
    with write.unrolled(digit.extent.bit_length() - 1, "step") as step, write.unrolled(totals.array.count) as i:
        mask, other = call("shl", I32, digit.stride, step), write.array("other", dtype, 1)
        write.do("shuffle_xor", totals.array[i], mask, out=other[0], type=dtype)
        is_upper = call("ne", BOOL, call("and", I32, thread.place.lane, mask), 0)
        write.assign(
            before.array[i],
            call("select", dtype, is_upper, call("add", dtype, other[0], before.array[i]), before.array[i]),
        )
        write.assign(totals.array[i], call("add", dtype, totals.array[i], other[0]))


def _between_warps(thread: Thread, op: Op, digit: Digit, parts: Held, before: Held, totals: Held) -> None:
    write, dtype, layout, warp = thread.write, parts.dtype, totals.layout, thread.place.warp
    nbytes, dense, own = dtype.bits // 8, Layout(packed(layout.digits, BIT)), warp // digit.stride % digit.extent

    def address(i: Expr, number: Expr) -> Expr:
        element = dense.index(BIT, moved(layout.coordinates(reg=i), thread.own(layout)))
        return write.hoist("partials", thread.address(op) + (element * digit.extent + number) * nbytes)

    thread.sync()  # whoever still reads what was here before
    with write.when(parts.layout.is_first_copy(warp=warp)), write.unrolled(layout.registers) as i:
        write.do("store_shared", address(i, own), parts.array.span(i, 1), nbytes=nbytes, type=dtype)
    thread.sync()
    with write.unrolled(layout.registers) as i, write.unrolled(digit.extent, "j") as j:
        other, total = write.array("other", dtype, 1), totals.array[i]
        write.do("load_shared", address(i, j), out=other.span(), nbytes=nbytes, type=dtype)
        write.assign(before.array[i], call("select", dtype, call("eq", BOOL, own, j), total, before.array[i]))
        write.assign(total, call("add", dtype, total, other[0]))
