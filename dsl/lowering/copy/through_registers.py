"""Plain loads. A chunk waits in registers for an iteration, and may be transposed on its way to shared memory."""

from tilewright.analysis.vectors import global_order
from tilewright.core.dtypes import I32, elements_a_word, register_type
from tilewright.core.index import TRUE, ZERO, Const, Expr
from tilewright.core.layouts import Coordinates, Layout
from tilewright.ir.planned_ops import AsyncLoad
from tilewright.lowering.access import global_memory, shared_memory
from tilewright.lowering.copy.per_lane import chunk_at, own_byte, source_of
from tilewright.lowering.rings import Aim, is_needed
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, InShared, Subtile, moved


def declare(thread: Thread, channel: list[AsyncLoad]) -> None:
    for load in channel:
        box, dtype, name = load.box, load.result.dtype, f"{load.plane}_next"
        if load.gathered and box.held:
            layout, width = global_order(load, box.held)
            per_word = min(width, elements_a_word(dtype))
            array = thread.write.array(
                name, register_type(dtype), layout.registers // per_word, Const(0, register_type(dtype))
            )
            thread.in_flight[load] = Held(dtype, array, layout, per_word)
        else:
            array = thread.write.array(name, I32, box.chunks_a_thread(thread.launch.threads) * box.chunk_bytes // 4)
            thread.in_flight[load] = Held(
                dtype if dtype.bits < 32 else I32, array, box.held or Layout(), elements_a_word(dtype)
            )


def issue(thread: Thread, channel: list[AsyncLoad], slot: Expr, aim: Aim) -> None:
    for load in channel:
        if load.gathered:
            _gather(thread, load, aim(load))
            continue
        source, nbytes, held = source_of(thread, load, aim(load)), load.box.chunk_bytes, load.box.held
        with thread.write.unrolled(load.box.chunks_a_thread(thread.launch.threads)) as i:
            if held:
                at = held.coordinates(reg=i * (nbytes * 8 // load.result.dtype.bits))
                operands = source(moved(at, thread.own(held)), TRUE)
            else:
                operands = source(*chunk_at(load, own_byte(thread, load, i)))
            words = thread.in_flight[load].array.span(i * (nbytes // 4), nbytes // 4)
            thread.write.do("load_buffer", *operands, out=words, nbytes=nbytes)


def _gather(thread: Thread, load: AsyncLoad, is_wanted: Expr) -> None:
    """Rows lie too far apart for 32-bit offsets, so each has an address of its own."""
    assert load.gathered
    axis, held = load.gathered.axis, thread.in_flight[load]
    whole = Subtile(held.layout)

    def is_inside(at: Coordinates) -> Expr:
        row = thread.origin(axis) + at.get(axis, ZERO)
        return is_needed(load, row, row) if load.window else TRUE

    with thread.write.when(is_wanted):
        positions = thread.evaluate(load.positions, whole)
        thread.fill(held, global_memory.load(thread, load, whole, positions, is_shared=True, only=is_inside), whole)


def wait(thread: Thread, channel: list[AsyncLoad], slot: Expr, later_issues: int) -> None:
    for load in channel:
        box, write, held, start = load.box, thread.write, thread.in_flight[load], slot + thread.offset(load)
        if box.held:
            with write.when(held.layout.is_first_copy(warp=thread.place.warp)):
                shared_memory.put(thread, held, Subtile(held.layout), InShared(start, box.layout), f"{load.plane}_out")
            continue
        nbytes = min(box.chunk_bytes, box.layout.unbroken_bytes)
        pieces = box.chunk_bytes // nbytes
        with write.unrolled(load.box.chunks_a_thread(thread.launch.threads) * pieces) as i:
            byte = own_byte(thread, load, i // pieces) + i % pieces * nbytes
            address = write.hoist("row", start + box.layout.placed(byte))
            write.do("store_shared", address, held.array.span(i * (nbytes // 4), nbytes // 4), nbytes=nbytes, type=I32)
