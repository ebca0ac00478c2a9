"""Lowers the moves between registers and shared memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.analysis.vectors import WIDEST_BITS, in_memory_order, matrix_rows, transposing_load
from tilewright.core.dtypes import I32, DType, elements_a_word, register_type
from tilewright.core.index import ZERO, Expr, call, divides
from tilewright.core.layouts import BIT, LANE, REG, WARP, Coordinates, Digit, Layout, SharedLayout, volume
from tilewright.ir.planned_ops import LocalLoad, LocalStore
from tilewright.ir.thread import Span
from tilewright.ir.tile import Op, Value
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, InShared, Subtile, Tile, moved


def _stored_rows(thread: Thread, dtype: DType, layout: Layout, shared: SharedLayout) -> tuple[Layout, bool] | None:
    return matrix_rows(layout, shared.bits, 16) if thread.target.stores_matrices and dtype.bits == 16 else None


def _move_matrices(
    thread: Thread,
    name: str,
    words: Callable[[Expr, int], Span],
    subtile: Subtile,
    tile: InShared,
    rows: tuple[Layout, bool],
    per_word: int = 2,
) -> None:
    """Lanes 8i to 8i + 7 give the addresses of the rows of matrix i."""
    lane, write, count = thread.place.lane, thread.write, math.gcd(subtile.count // per_word, 4)
    own = subtile.layout.coordinates(warp=thread.place.warp, cta=thread.place.rank)
    corner = moved(own, tile.shift, rows[0].coordinates(lane=lane))
    attrs: dict[str, Any] = {"count": count, "transposed": rows[1]}
    with write.unrolled(subtile.count // (per_word * count)) as i:
        at = moved(subtile.at(per_word * (count * i + lane // 8 % count)), corner)
        address = write.hoist("row", tile.address + tile.layout.offset(at))
        if name == "load_matrix":
            write.do(name, address, out=words(i * count, count), **attrs)
        else:
            write.do(name, address, words(i * count, count), **attrs)


def _located(thread: Thread, tile: InShared, layout: Layout, at: Coordinates) -> tuple[Expr, Expr]:
    at = moved(at, thread.own(layout), tile.shift)
    return thread.write.hoist("row", tile.address + tile.layout.offset(at)), tile.layout.bits.index(BIT, at) % 8


def local_load(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Held:
    tile, dtype, write = thread.in_shared[op.operands[0]], op.result.dtype, thread.write
    layout, name = subtile.layout, op.result.name or f"{op.operands[0].name or 'shared'}_tile"
    rows = matrix_rows(layout, tile.layout.bits, dtype.bits) if thread.target.loads_matrices else None
    if rows and divides(WIDEST_BITS // dtype.bits, tile.shift.get(tile.layout.bits.of(BIT)[0].axis, ZERO)):
        held = thread.registers(op.result, layout, name)
        _move_matrices(thread, "load_matrix", held.array.span, subtile, tile, rows, held.per_word)
        return held
    layout = layout.coarsen(tile.constancy)
    if load := transposing_load(layout, tile.layout.bits, dtype.bits, thread.target):
        held = thread.registers(op.result, layout, name)
        source, count = load.addressed.coordinates(lane=thread.place.lane), load.width * load.bits // 32
        with write.unrolled(layout.registers // load.width) as i:
            at = layout.coordinates(reg=i * load.width + source[REG], lane=source[LANE], warp=thread.place.warp)
            address = write.hoist("row", tile.address + tile.layout.offset(moved(subtile.start, at, tile.shift)))
            words = held.array.span(i * count, count)
            write.do("load_transposed", address, out=words, bits=load.bits, nbytes=4 * count)
        return held

    def is_aligned(digit: Digit, nbytes: int) -> bool:
        return divides(2 * digit.weight, tile.shift.get(digit.axis, ZERO))

    layout, width = in_memory_order(layout, tile.layout.bits, dtype.bits, is_aligned)
    per_word = min(width, elements_a_word(dtype))
    array = write.array(name, register_type(dtype), layout.registers // per_word)
    with write.unrolled(layout.registers // width) as i:
        address, bit = _located(thread, tile, layout, Subtile(layout, subtile.start).at(i * width))
        words = array.span(i * (width // per_word), width // per_word)
        write.do("load_shared", address, out=words, nbytes=max(1, width * dtype.bits // 8), type=array.type)
        if bit != ZERO:
            write.assign(array[i], call("shr", I32, array[i], bit))
    return Held(dtype, array, layout, per_word)


def put(thread: Thread, source: Tile, subtile: Subtile, tile: InShared, name: str) -> None:
    """Writes a subtile to shared memory."""
    dtype = source.dtype
    if rows := _stored_rows(thread, dtype, subtile.layout, tile.layout):
        _move_matrices(thread, "store_matrix", thread.arrange(source, subtile, 2, name), subtile, tile, rows)
        return
    layout, width = in_memory_order(subtile.layout, tile.layout.bits, dtype.bits)
    subtile, per_word = Subtile(layout, subtile.start), min(width, elements_a_word(dtype))
    words = thread.arrange(source, subtile, per_word, name)
    with thread.write.unrolled(subtile.count // width) as i:
        address, _ = _located(thread, tile, layout, subtile.at(i * width))
        span = words(i * (width // per_word), width // per_word)
        thread.write.do("store_shared", address, span, nbytes=width * dtype.bits // 8, type=span.type)


def put_all(thread: Thread, value: Value, layout: Layout, tile: InShared, name: str) -> None:
    """A subtile at a time, each of which holds whole accesses."""
    if not _stored_rows(thread, value.dtype, layout, tile.layout):
        layout = in_memory_order(layout, tile.layout.bits, value.dtype.bits)[0]
    with thread.write.when(layout.is_first_copy(warp=thread.place.warp)), thread.subtiles(layout) as subtile:
        put(thread, thread.evaluate([value], subtile)[0], subtile, tile, name)


def _stays_in_warps(thread: Thread, store: LocalStore) -> bool:
    """Whether each warp reads back only what it alone wrote, at a place that no other tile uses."""
    passing = [op for op in thread.launch.body.find(LocalStore) if not op.feeds_mma]
    if store.feeds_mma or len(passing) > 1:
        return False
    tiles = store.operands[0], *(op.result for op in thread.users[store.result] if isinstance(op, Op))
    own, *others = (tile.register_layout.of(WARP) for tile in tiles)
    return volume(own) == thread.launch.warps and all(other == own for other in others)


def local_store(thread: Thread, op: LocalStore) -> None:
    """One that goes to a ring has been given its place, and is ordered by that ring's barriers."""
    (value,), write, is_alone = op.operands, thread.write, not op.ring
    sync = partial(write.do, "sync_warp") if _stays_in_warps(thread, op) else thread.sync
    if is_alone:
        thread.in_shared[op.result] = InShared(thread.address(op), op.result.shared_layout, {}, op.result.constancy)
    if is_alone and op.meets_before:
        sync()
    layout = value.register_layout.coarsen(op.result.constancy)
    put_all(thread, value, layout, thread.in_shared[op.result], f"{value.name or 'tile'}_out")
    if is_alone and op.meets_after:
        if op.feeds_mma and not any(isinstance(user, LocalLoad) for user in thread.users[op.result]):
            write.do("fence_async")
        sync()
