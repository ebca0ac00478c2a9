"""Lowers the zeroing of a copied tile's edge, in the slot where a matrix instruction will read it."""

from contextlib import nullcontext

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.index import TRUE, ZERO, Expr, Var, call, every, expr, less, minimum, select
from tilewright.core.layouts import BIT
from tilewright.ir.launch import MULTIPLY
from tilewright.ir.planned_ops import ClearEdge
from tilewright.lowering.state import Thread

_CHUNK_BITS = 128


def clear_edge(thread: Thread, op: ClearEdge) -> None:
    """The side's threads take turns at its chunks of 16 bytes."""
    if (is_inside := thread.scalar(op.operands[1])) == TRUE:
        return
    write, lanes, is_alone = thread.write, thread.target.lanes, op.side == MULTIPLY
    chunks = thread.in_shared[op.operands[0]].layout.dense_bytes * 8 // _CHUNK_BITS
    start, step = (ZERO, lanes) if is_alone else (thread.place.warp * lanes, thread.launch.warps * lanes)
    with thread.as_multiplier() if is_alone else nullcontext(), write.when(call("not", BOOL, is_inside)):
        with write.loop(first := Var("first", high=chunks - 1), start, expr(chunks), step):
            _clear_chunk(thread, op, write.let("chunk", minimum(first + thread.place.lane, chunks - 1)))
        write.do("fence_async")
        if is_alone:
            write.do("sync_warp")
        else:
            thread.sync()


def _clear_chunk(thread: Thread, op: ClearEdge, chunk: Expr) -> None:
    (axis, start, stop), tile, write = op.window, thread.in_shared[op.operands[0]], thread.write
    bits, memory = op.operands[0].dtype.bits, tile.layout.bits
    place = memory.coordinates(bit=chunk * _CHUNK_BITS).get(axis, ZERO) - tile.shift.get(axis, ZERO)
    position, words = write.let("position", thread.origin(axis) + place), write.array("words", I32, 4)
    address = write.let("address", tile.address + tile.layout.placed(chunk * (_CHUNK_BITS // 8)))
    write.do("load_shared", address, out=words.span(), nbytes=16, type=I32)
    is_along = memory.of(BIT)[0].axis is axis
    with write.unrolled(4) as i, write.unrolled(32 // bits if is_along else 1, "j") as j:
        own = position + i * (32 // bits) + j if is_along else position
        cleared = (
            call("and", I32, words[i], call("not", I32, call("shl", I32, call("to_i32", I32, 2**bits - 1), j * bits)))
            if is_along
            else ZERO
        )
        write.assign(words[i], select(every(less(start - 1, own), less(own, stop)), words[i], cleared))
    write.do("store_shared", address, words.span(), nbytes=16, type=I32)
