"""The copies of the engines that every lane drives, a chunk at a time, at 32-bit offsets from the tile's corner.

A chunk that goes straight to shared memory always lands at its lane's own place, so there it is the source address
that is swizzled. One that goes through registers waits in them for an iteration, and may be turned there.
"""

from collections.abc import Callable

from tilewright.analysis.boxes import copies_a_thread
from tilewright.core.dtypes import I32, elements_a_word
from tilewright.core.index import TRUE, ZERO, Expr, every, known, less, narrow, select
from tilewright.core.layouts import BIT, Coordinates
from tilewright.ir.thread import Span
from tilewright.ir.tile import Op
from tilewright.lowering import shared_memory
from tilewright.lowering.rings import corner_address, first_atoms, in_range
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, InShared, Part, moved

_OUT_OF_RANGE = 2**31 - 16


def copy(thread: Thread, channel: list[Op], is_wanted: Expr, slot: Expr) -> None:
    for fetch in channel:
        box, source = fetch["box"], _source(thread, fetch, is_wanted)
        with thread.write.unrolled(copies_a_thread(fetch, thread.launch.threads)) as i:
            first = (i * thread.launch.warps + thread.place.warp) * (thread.target.lanes * box.chunk_bytes)
            operands = source(*_chunk(fetch, box.layout.placed(_own_byte(thread, fetch, i))))
            thread.write.do("copy_to_lds", slot + fetch["offset"] + first, *operands, nbytes=box.chunk_bytes)


def wait(thread: Thread, channel: list[Op], later_requests: int) -> None:
    copies = sum(copies_a_thread(fetch, thread.launch.threads) for fetch in channel)
    thread.write.do("copy_wait", pending=later_requests * copies)


def declare(thread: Thread, channel: list[Op]) -> None:
    for fetch in channel:
        words = copies_a_thread(fetch, thread.launch.threads) * fetch["box"].chunk_bytes // 4
        thread.in_flight[fetch] = thread.write.array(f"{fetch['plane']}_next", I32, words)


def load(thread: Thread, channel: list[Op], is_wanted: Expr) -> None:
    for fetch in channel:
        source, nbytes, turning = _source(thread, fetch, is_wanted), fetch["box"].chunk_bytes, fetch["box"].turning
        with thread.write.unrolled(copies_a_thread(fetch, thread.launch.threads)) as i:
            if turning:
                at = turning.coordinates(reg=i * (nbytes * 8 // fetch.result.dtype.bits))
                operands = source(moved(at, thread.own(turning)), TRUE)
            else:
                operands = source(*_chunk(fetch, _own_byte(thread, fetch, i)))
            thread.write.do("load_buffer", *operands, out=_words(thread, fetch, i), nbytes=nbytes)


def deposit(thread: Thread, channel: list[Op], slot: Expr) -> None:
    for fetch in channel:
        box, write, dtype, start = fetch["box"], thread.write, fetch.result.dtype, slot + fetch["offset"]
        if box.turning:
            held = Held(dtype if dtype.bits < 32 else I32, thread.in_flight[fetch], box.turning, elements_a_word(dtype))
            shared_memory.put(thread, held, Part(box.turning), InShared(start, box.layout), f"{fetch['plane']}_turned")
            continue
        nbytes = min(box.chunk_bytes, box.layout.unbroken_bytes)
        pieces = box.chunk_bytes // nbytes
        with write.unrolled(copies_a_thread(fetch, thread.launch.threads) * pieces) as i:
            byte = _own_byte(thread, fetch, i // pieces) + i % pieces * nbytes
            address = write.hoist("row", start + box.layout.placed(byte))
            words = thread.in_flight[fetch].span(i * (nbytes // 4), nbytes // 4)
            write.do("store_shared", address, words, nbytes=nbytes, type=I32)


def _own_byte(thread: Thread, fetch: Op, i: Expr) -> Expr:
    return (i * thread.launch.threads + thread.place.index) * int(fetch["box"].chunk_bytes)


def _words(thread: Thread, fetch: Op, i: Expr) -> Span:
    count = fetch["box"].chunk_bytes // 4
    return thread.in_flight[fetch].span(i * count, count)


def _chunk(fetch: Op, byte: Expr) -> tuple[Coordinates, Expr]:
    """Where in the box a byte of its dense layout lies, and whether it does."""
    layout = fetch["box"].layout
    return layout.bits.coordinates(bit=byte * 8), less(byte, layout.dense_bytes)


def _source(thread: Thread, fetch: Op, is_wanted: Expr) -> Callable[[Coordinates, Expr], tuple[Expr, Expr, Expr]]:
    """From a place in the box to the base, the limit and the offset that reach it, or else give zeros."""
    plane, axes, corner = fetch["plane"], fetch.dimensions, first_atoms(thread, fetch)
    base = thread.write.let(f"{plane}_corner", corner_address(fetch, corner))
    exists = [in_range(fetch, d, first) for d, first in enumerate(corner) if d not in axes]
    limit = thread.write.let(f"{plane}_limit", select(every(is_wanted, *exists), _OUT_OF_RANGE, 0))
    strides = {d: plane.strides[d] if known(plane.strides[d]) else narrow(plane.strides[d]) for d in axes}

    def source(at: Coordinates, is_inside: Expr) -> tuple[Expr, Expr, Expr]:
        local = {d: at.get(axis, ZERO) for d, axis in axes.items()}
        atoms = {d: coordinate // plane.granules[d] for d, coordinate in local.items()}
        offset = sum((atoms[d] * strides[d] for d in axes), plane.atom.index(BIT, local) // 8)
        valid = every(is_inside, *(in_range(fetch, d, corner[d] + atoms[d]) for d in axes))
        return base, limit, select(valid, offset, _OUT_OF_RANGE)

    return source
