"""Plain loads. A chunk waits in registers for an iteration, and may be transposed on its way to shared memory."""

from tilewright.core.dtypes import I32, elements_a_word
from tilewright.core.index import TRUE, Expr
from tilewright.ir.planned_ops import AsyncLoad
from tilewright.lowering import shared_memory
from tilewright.lowering.copy.per_lane import chunk_at, own_byte, source_of
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, InShared, Subtile, moved


def declare(thread: Thread, channel: list[AsyncLoad]) -> None:
    for load in channel:
        words = load.box.chunks_a_thread(thread.launch.threads) * load.box.chunk_bytes // 4
        thread.in_flight[load] = thread.write.array(f"{load.plane}_next", I32, words)


def issue(thread: Thread, channel: list[AsyncLoad], slot: Expr, is_wanted: Expr) -> None:
    for load in channel:
        source, nbytes, transposing = source_of(thread, load, is_wanted), load.box.chunk_bytes, load.box.transposing
        with thread.write.unrolled(load.box.chunks_a_thread(thread.launch.threads)) as i:
            if transposing:
                at = transposing.coordinates(reg=i * (nbytes * 8 // load.result.dtype.bits))
                operands = source(moved(at, thread.own(transposing)), TRUE)
            else:
                operands = source(*chunk_at(load, own_byte(thread, load, i)))
            words = thread.in_flight[load].span(i * (nbytes // 4), nbytes // 4)
            thread.write.do("load_buffer", *operands, out=words, nbytes=nbytes)


def wait(thread: Thread, channel: list[AsyncLoad], slot: Expr, later_issues: int) -> None:
    for load in channel:
        box, write, dtype, start = load.box, thread.write, load.result.dtype, slot + thread.offset(load)
        array = thread.in_flight[load]
        if box.transposing:
            held = Held(dtype if dtype.bits < 32 else I32, array, box.transposing, elements_a_word(dtype))
            shared_memory.put(thread, held, Subtile(held.layout), InShared(start, box.layout), f"{load.plane}_out")
            continue
        nbytes = min(box.chunk_bytes, box.layout.unbroken_bytes)
        pieces = box.chunk_bytes // nbytes
        with write.unrolled(load.box.chunks_a_thread(thread.launch.threads) * pieces) as i:
            byte = own_byte(thread, load, i // pieces) + i % pieces * nbytes
            address = write.hoist("row", start + box.layout.placed(byte))
            words = array.span(i * (nbytes // 4), nbytes // 4)
            write.do("store_shared", address, words, nbytes=nbytes, type=I32)
