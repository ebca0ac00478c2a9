"""Loads straight into shared memory. A chunk lands at its lane's own place, so it is the source that is swizzled."""

from tilewright.core.index import Expr
from tilewright.ir.planned_ops import AsyncLoad
from tilewright.lowering.copy.per_lane import chunk_at, own_byte, source_of
from tilewright.lowering.state import Thread


def issue(thread: Thread, channel: list[AsyncLoad], slot: Expr, is_wanted: Expr) -> None:
    for load in channel:
        box, source = load.box, source_of(thread, load, is_wanted)
        with thread.write.unrolled(load.box.chunks_a_thread(thread.launch.threads)) as i:
            first = (i * thread.launch.warps + thread.place.warp) * (thread.target.lanes * box.chunk_bytes)
            operands = source(*chunk_at(load, box.layout.placed(own_byte(thread, load, i))))
            thread.write.do("copy_to_lds", slot + thread.offset(load) + first, *operands, nbytes=box.chunk_bytes)


def wait(thread: Thread, channel: list[AsyncLoad], slot: Expr, later_issues: int) -> None:
    copies = sum(load.box.chunks_a_thread(thread.launch.threads) for load in channel)
    thread.write.do("copy_wait", pending=later_issues * copies)
