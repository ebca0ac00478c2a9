"""Lowers the zeroing of a copied tile's edge, in the slot where a matrix instruction will read it."""

from contextlib import nullcontext

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.index import ZERO, Expr, Var, call, every, expr, less, minimum, select
from tilewright.ir.launch import MULTIPLY
from tilewright.ir.planned_ops import ClearEdge
from tilewright.lowering.state import Thread

_CHUNK_BITS = 128


def clear_edge(thread: Thread, op: ClearEdge) -> None:
    """The side's threads take turns at its chunks of 16 bytes."""
    is_inside = thread.scalar(op.operands[1])
    write, lanes, is_alone = thread.write, thread.target.lanes, op.side == MULTIPLY
    chunks = thread.in_shared[op.operands[0]].layout.dense_bytes * 8 // _CHUNK_BITS or 1
    start, step = (ZERO, lanes) if is_alone else (thread.place.warp * lanes, thread.launch.warps * lanes)
    with thread.as_multiplier() if is_alone else nullcontext(), write.when(call("not", BOOL, is_inside)):
        with write.loop(first := Var("first", high=chunks - 1), start, expr(chunks), step):
            _clear_chunk(thread, op, write.let("chunk", minimum(first + thread.place.lane, chunks - 1)))
        if thread.launch.is_specialized:
            write.do("fence_async")
        if is_alone:
            write.do("sync_warp")
        else:
            thread.sync()


def _clear_chunk(thread: Thread, op: ClearEdge, chunk: Expr) -> None:
    (axis, start, stop), tile, write = op.window, thread.in_shared[op.operands[0]], thread.write
    memory, words = tile.layout.bits, write.array("words", I32, 4)
    address = write.let("address", tile.address + tile.layout.placed(chunk * (_CHUNK_BITS // 8)))
    write.do("load_shared", address, out=words.span(), nbytes=ClearEdge.chunk_bytes, type=I32)
    bits = min([32, *(digit.stride for digit in memory.along(axis))])  # that have one position
    with write.unrolled(4) as i, write.unrolled(32 // bits, "j") as j:
        place = memory.coordinates(bit=chunk * _CHUNK_BITS + 32 * i + j * bits).get(axis, ZERO)
        own, cleared = write.hoist("position", thread.origin(axis) + place - tile.shift.get(axis, ZERO)), ZERO
        if bits < 32:
            field = call("shl", I32, call("to_i32", I32, 2**bits - 1), j * bits)
            cleared = call("and", I32, words[i], call("not", I32, field))
        write.assign(words[i], select(every(less(start - 1, own), less(own, stop)), words[i], cleared))
    write.do("store_shared", address, words.span(), nbytes=ClearEdge.chunk_bytes, type=I32)
