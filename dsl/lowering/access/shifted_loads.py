"""Lowers a load at an odd offset: a thread cuts each of its runs from the two aligned ones that hold it."""

from tilewright.analysis.vectors import aligned_down, shifted_width
from tilewright.core.dtypes import I32
from tilewright.core.index import ZERO, Expr, call, equal, known, narrow, select
from tilewright.ir.ops import Load
from tilewright.lowering.access import global_memory
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile, Tile


def load(thread: Thread, op: Load, subtile: Subtile, positions: list[Tile]) -> Tile:
    """It reads neighbours too, so the launch must not write them."""
    width, write = shifted_width(op, subtile.layout), thread.write
    if not width or op.tensor.storage in thread.launch.stored():
        return global_memory.load(thread, op, subtile, positions)
    runs = aligned_down(op, width), aligned_down(op, width, 1)
    low, high = (global_memory.load(thread, run, subtile, positions, is_shared=True) for run in runs)
    shift = narrow((op.index[op.plane.inner].offset or ZERO) % width) * (op.plane.dtype.bits // 8)  # in bytes
    count, cut = width // low.per_word, write.array(low.array.name, low.array.type, low.array.count)
    with write.unrolled(cut.count // count) as i:
        words: list[Expr] = [held.array[i * count + j] for held in (low, high) for j in range(count)]
        for step in (step for step in (2, 1) if step < count):
            stays = equal(shift // (4 * step) % 2, 0)
            words = [write.let("word", select(stays, x, y)) for x, y in zip(words, words[step:])]
        for j in range(count):
            joined = call("pick_bytes", I32, *words[j : j + 2], shift % 4 * 0x1111 + 0x3210)
            write.assign(cut[i * count + j], words[j] if known(shift % 4) == 0 else joined)
    return Held(low.dtype, cut, low.layout, low.per_word)
