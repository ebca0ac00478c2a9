"""Lowers a sort as a bitonic network, in the form in which every comparison puts the lesser key first.

Two sorted runs are merged by comparing each element with its mirror image, and then with those at half, a quarter and
so on of a run's length. Once the runs are as long as the result, only the lesser half of each merge is kept.
"""

import math
from collections.abc import Sequence

from tilewright.analysis.moves import bits_along, exchanged_registers, in_network, network_bits
from tilewright.core.dtypes import BOOL, I32
from tilewright.core.index import FALSE, Expr, call, equal
from tilewright.core.layouts import LANE, REG, WARP, Digit
from tilewright.ir.planned_ops import SortKeys
from tilewright.ir.thread import Array
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile


def sort_keys(thread: Thread, op: SortKeys) -> None:
    source, axis = op.operands[0].register_layout, op.axis
    bits = network_bits(source, axis)
    start = Subtile(in_network(source, axis, bits_along(source, axis)))
    keys = [thread.hold(thread.tiles[value], start, "keys").array for value in op.operands]
    kept, rest = [bit for bit in bits if bit.weight < op.new.size], [bit for bit in bits if bit.weight >= op.new.size]
    for count in range(1, len(kept) + 1):
        thread.write.comment(f"Runs of {2**count}.")
        _compare(thread, op, keys, kept[:count])
        for bit in reversed(kept[: count - 1]):
            _compare(thread, op, keys, [bit])
    for top in rest:
        thread.write.comment(f"The least {op.new.size} of {2 * top.weight}.")
        if top.unit == REG:
            keys = _halve(thread, keys, op.new.size)
        else:
            _compare(thread, op, keys, [*kept, top], keeps_lesser=True)
        for bit in reversed(kept):
            _compare(thread, op, keys, [bit])
    for result, array in zip(op.results, keys, strict=True):
        thread.tiles[result] = Held(result.dtype, array, result.register_layout)


def _precedes(first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    is_less = call("lt", BOOL, first[0], second[0])
    if len(first) == 1:
        return is_less
    return call(
        "or", BOOL, is_less, call("and", BOOL, call("eq", BOOL, first[0], second[0]), _precedes(first[1:], second[1:]))
    )


def _ordered(thread: Thread, first: list[Expr], second: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    """The lesser and the greater of two keys."""
    if [x.type for x in first] == [I32]:
        return [call("min", I32, first[0], second[0])], [call("max", I32, first[0], second[0])]
    swaps = thread.write.let("swaps", _precedes(second, first))
    pairs = list(zip(first, second, strict=True))
    return [call("select", x.type, swaps, y, x) for x, y in pairs], [
        call("select", x.type, swaps, x, y) for x, y in pairs
    ]


def _halve(thread: Thread, keys: list[Array], run: int) -> list[Array]:
    write = thread.write
    halves = [write.array("keys", array.type, array.count // 2) for array in keys]
    with write.unrolled(halves[0].count) as i:
        first = i // run * (2 * run)
        lesser, _ = _ordered(
            thread, [x[first + i % run] for x in keys], [x[first + (2 * run - 1) - i % run] for x in keys]
        )
        for half, value in zip(halves, lesser, strict=True):
            write.assign(half[i], value)
    return halves


def _compare(thread: Thread, op: SortKeys, keys: list[Array], flipped: list[Digit], keeps_lesser: bool = False) -> None:
    """Orders each pair of positions that differ in just those bits. The lesser goes where the last of them is 0."""
    write, top, count = thread.write, flipped[-1], keys[0].count
    mask = sum(bit.weight for bit in flipped if bit.unit == REG)
    if top.unit == REG:
        with write.unrolled(count // 2) as i:
            low = i // top.weight * (2 * top.weight) + i % top.weight
            lower, upper = [x[low] for x in keys], [x[low ^ mask] for x in keys]
            lesser, greater = _ordered(thread, [*lower], [*upper])
            for place, value in zip(
                (*upper, *lower), (*greater, *[write.let("lesser", x) for x in lesser]), strict=True
            ):
                write.assign(place, value)
        return
    others = [_exchange(thread, op, array, flipped, mask) for array in keys]
    index = thread.place.lane if top.unit == LANE else thread.place.warp
    is_upper = FALSE if keeps_lesser else write.let("is_upper", equal(index // top.stride % 2, 1))
    with write.unrolled(count) as i:
        own, theirs = [x[i] for x in keys], [x[i] for x in others]
        takes = _precedes(theirs, own)
        takes = write.let("takes", takes if keeps_lesser else call("xor", BOOL, takes, is_upper))
        for place, other in zip(own, theirs, strict=True):
            write.assign(place, call("select", place.type, takes, other, place))


def _exchange(thread: Thread, op: SortKeys, keys: Array, flipped: list[Digit], mask: int) -> Array:
    """For each of a thread's keys, the one that it is paired with."""
    write, place, lanes = thread.write, thread.place, sum(bit.stride for bit in flipped if bit.unit == LANE)
    others = write.array("others", keys.type, keys.count)
    if flipped[-1].unit == LANE:
        with write.unrolled(keys.count) as i:
            write.do("shuffle_xor", keys[i ^ mask], lanes, out=others[i], type=keys.type)
        return others
    threads, nbytes = thread.launch.warps * thread.target.lanes, keys.type.bits // 8
    warp = sum(((1 - place.warp // x.stride % 2 * 2) * x.stride for x in flipped if x.unit == WARP), place.warp)
    partner, count = (
        write.let("partner", warp * thread.target.lanes + (place.lane ^ lanes)),
        exchanged_registers(op, threads),
    )
    count = math.gcd(count, keys.count)
    with write.unrolled(keys.count // count, "turn") as turn:
        thread.sync()  # whoever still reads what was here before
        with write.unrolled(count) as i:
            address = thread.address(op) + (i * threads + place.index) * nbytes
            write.do("store_shared", address, keys.span((turn * count + i) ^ mask, 1), nbytes=nbytes, type=keys.type)
        thread.sync()
        with write.unrolled(count) as i:
            address = thread.address(op) + (i * threads + partner) * nbytes
            write.do("load_shared", address, out=others.span(turn * count + i, 1), nbytes=nbytes, type=keys.type)
    return others
