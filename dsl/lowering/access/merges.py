"""Lowers merges: to global memory, by way of a block's table in shared memory, or by way of a thread's registers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.core.dtypes import BOOL, F32, I32, DType, total_type
from tilewright.core.index import ZERO, Const, Expr, Var, call, every, less, narrow, select
from tilewright.core.layouts import REG
from tilewright.ir.functions import neutral
from tilewright.ir.ops import Store
from tilewright.ir.planned_ops import Tallied, Tally
from tilewright.ir.thread import Array
from tilewright.lowering.access.global_memory import address_of, stored_pieces
from tilewright.lowering.elementwise import widened
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held


def _nothing(function: str, dtype: DType) -> Expr:
    """What a merge starts from. Memory is merged by its bits, so that can't be NaN."""
    number = neutral(function, dtype)
    return Const(number if number == number else math.inf if function == "min" else -math.inf, dtype)


def _to_global(thread: Thread, op: Store) -> None:
    dtype, widest = op.plane.dtype, thread.target.widest_merge
    is_wide = op.merge == "add" and dtype.is_float and widest > 4 and not op.is_masked
    # Beside a matrix unit, a small tile's merge isn't worth the aligned registers that a wide one takes.
    is_wide &= not thread.has_mma or len(op.accessed_axes) == thread.most_stored_axes
    with stored_pieces(thread, op, widest if is_wide else 0) as (coordinates, valid, words, nbytes, masks, *_):
        address, _ = address_of(thread, op.plane, coordinates)
        if nbytes * 8 > dtype.bits:
            thread.write.do("add_global", address, words, valid, nbytes=nbytes, type=dtype)
        else:
            thread.write.do(
                "merge_global", address, words.array[words.start], every(valid, *masks), function=op.merge, type=dtype
            )


def merge(thread: Thread, op: Store) -> None:
    if not op.table:
        _to_global(thread, op)
        return
    write, dtype = thread.write, total_type(op.plane.dtype)
    with (
        write.when(less(0, thread.tables[op.plane])),
        stored_pieces(thread, op, 0) as (coordinates, valid, words, _, masks, *_),
    ):
        value: Expr = words.array[words.start]
        value = value if dtype == op.plane.dtype else call(f"widen_{op.plane.dtype}", F32, value)
        entry = ZERO
        for coordinate, extent in zip(coordinates, op.plane.shape, strict=True):
            entry = (
                call("add", I32, call("mul", I32, entry, extent), narrow(coordinate))
                if entry != ZERO
                else narrow(coordinate)
            )
        address = call("add", I32, thread.address(op), call("mul", I32, entry, dtype.bits // 8))
        write.do("merge_shared", address, value, every(valid, *masks), function=op.merge, type=dtype)
    with write.otherwise():
        _to_global(thread, op)


def tally(thread: Thread, op: Tally) -> None:
    (value,), total, write = op.operands, thread.tiles[op.total.result], thread.write
    assert isinstance(total, Held)
    with thread.subtiles(total.layout) as subtile:
        (tile,) = thread.evaluate([value], subtile)
        with write.unrolled(subtile.count) as i:
            own, term = (
                total.array[total.layout.index(REG, subtile.at(i))],
                widened(tile) if tile.dtype.is_float else tile,
            )
            write.assign(own, call(op.total.function, total.dtype, own, term.element(subtile.at(i))))


def tallied(thread: Thread, op: Tallied) -> None:
    """Its registers are as old as the role."""


@contextmanager
def gathering(thread: Thread) -> Iterator[None]:
    """Around all of a role's work. A table that its tensor doesn't fit has no entries."""
    write, body = thread.write, thread.role.body
    for total in body.own(Tallied):
        own = total.result
        nothing = Const(neutral(total.function, own.dtype), own.dtype)
        thread.tiles[own] = thread.registers(own, own.register_layout, own.name or "so_far", nothing)
    stores = [*{op.plane: op for op in body.find(Store) if op.table}.values()]
    for op in stores:
        count = write.let("elements", op.plane.elements(op.table + 1))
        thread.tables[op.plane] = write.declare(Var(f"{op.plane}_entries"), select(less(op.table, count), 0, count))
        with _entries(thread, op) as (entry, address, word, start):
            write.assign(word[0], start)
            write.do("store_shared", address, word.span(), nbytes=word.type.bits // 8, type=word.type)
    if stores:
        thread.sync()
    yield
    if stores:
        thread.sync()
    for op in stores:
        write.location, plane = op.location, op.plane
        with _entries(thread, op) as (entry, address, word, start):
            write.do("load_shared", address, out=word.span(), nbytes=word.type.bits // 8, type=word.type)
            valid, coordinates = (
                every(less(entry, thread.tables[plane]), call("ne", BOOL, word[0], start)),
                list[Expr](),
            )
            for extent in reversed(plane.shape[1:]):
                coordinates.insert(0, write.let("coordinate", entry % extent))
                entry = write.let("rest", entry // extent)
            value = word[0] if word.type == plane.dtype else call(f"pack_{plane.dtype}", I32, word[0], 0.0)
            pointer, _ = address_of(thread, plane, [entry, *coordinates][: len(plane.shape)])
            write.do("merge_global", pointer, value, valid, function=op.merge, type=plane.dtype)


@contextmanager
def _entries(thread: Thread, op: Store) -> Iterator[tuple[Expr, Expr, Array, Expr]]:
    """The threads take turns at a table. Gives an entry, its address, a register for it and what it starts as."""
    assert op.merge
    write, dtype, threads = thread.write, total_type(op.plane.dtype), thread.launch.warps * thread.target.lanes
    with write.loop(first := Var("first"), ZERO, thread.tables[op.plane], threads):
        entry = write.let("entry", first + thread.place.index)
        address = thread.address(op) + entry * (dtype.bits // 8)
        yield entry, address, write.array("word", dtype, 1), _nothing(op.merge, dtype)
