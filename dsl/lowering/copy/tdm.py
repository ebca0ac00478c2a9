"""TDM: a warp issues copies of whole boxes, and they end in order.

It has no description of a tensor. So each copy starts at its tile's corner and says how much of the tensor is left
from there, which is nothing for a tile that starts past an edge. The last warp stores and the others load, so that
neither waits for the other's copies.
"""

import math
from typing import Any

from tilewright.analysis.boxes import box_order
from tilewright.core.dtypes import I32
from tilewright.core.index import TRUE, Expr, call, equal, every, maximum, minimum, select, wide
from tilewright.core.layouts import PADDING_BYTES
from tilewright.ir.hardware import Box, Staging
from tilewright.ir.ops import Access, Store
from tilewright.ir.planned_ops import AsyncLoad
from tilewright.lowering.access import shared_memory
from tilewright.lowering.rings import Aim, corner_address, first_atoms, in_range
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import InShared


def _dealt(thread: Thread, channel: list[AsyncLoad]) -> list[list[AsyncLoad]]:
    warps = max(1, min(len(channel), thread.launch.warps - 1))
    return [channel[warp::warps] for warp in range(warps)]


def issue(thread: Thread, channel: list[AsyncLoad], slot: Expr, aim: Aim) -> None:
    for warp, loads in enumerate(_dealt(thread, channel)):
        with thread.write.when(equal(thread.place.warp, warp)):
            for load in loads:
                _move(thread, load, load.box, slot + thread.offset(load), aim(load))


def wait(thread: Thread, channel: list[AsyncLoad], slot: Expr, later_issues: int) -> None:
    fewest = min(
        sum(load.box.panels * _matrices(load, load.box) for load in loads) for loads in _dealt(thread, channel)
    )
    thread.write.do("tdm_wait", pending=min(later_issues * fewest, 63))


def store(thread: Thread, op: Store, staging: Staging) -> None:
    """The block fills one buffer while the engine reads the other."""
    box, layout, write, number = staging.box, op.layout, thread.write, thread.staging_buffer
    assert number
    buffer = write.let("staging", thread.address(op) + number * thread.launch.memory.staging_bytes)
    shared_memory.put_all(thread, op.operands[0], layout, InShared(buffer, box.layout), f"{op.plane}_out")
    finish_stores(thread)
    thread.sync()
    with write.when(_is_storer(thread)):
        _move(thread, op, box, buffer)
    write.assign(number, call("xor", I32, number, 1))


def finish_stores(thread: Thread) -> None:
    with thread.write.when(_is_storer(thread)):
        thread.write.do("tdm_wait", pending=0)


def _is_storer(thread: Thread) -> Expr:
    return equal(thread.place.warp, thread.launch.warps - 1)


def _matrices(access: Access, box: Box) -> int:
    return math.prod(box.atoms[d] for d in box_order(access, box)[2:])


def _move(thread: Thread, access: Access, box: Box, shared: Expr, is_wanted: Expr = TRUE) -> None:
    """A box of more than two dimensions goes a matrix at a time."""
    corner, (_, outer, *stacked) = first_atoms(thread, access, box), box_order(access, box)
    with thread.write.unrolled(_matrices(access, box), "matrix") as number:
        start, rest = number * (box.atoms[outer] * box.panel_bytes), number
        for d in stacked:
            corner[d], rest = corner[d] + rest % box.atoms[d], rest // box.atoms[d]
        _move_matrix(thread, access, box, corner, shared + box.layout.placed(start), is_wanted)


def _move_matrix(thread: Thread, access: Access, box: Box, corner: list[Expr], shared: Expr, is_wanted: Expr) -> None:
    plane, (_, outer, *stacked) = access.plane, box_order(access, box)
    size = math.gcd(4, plane.atom_bytes, plane.alignment)
    # A tile that isn't wanted is cut to the tensor like any other, and so needs no test of its own.
    exists = every(*(every(is_wanted, in_range(access, box, d, corner[d])) for d in sorted(stacked)))
    height = thread.write.let("height", select(exists, maximum(plane.atoms[outer] - corner[outer], 0), 0))
    left = (plane.atoms[plane.inner] - corner[plane.inner]) * (plane.atom_bytes // size)
    columns, rows, stride = box.panel_bytes // size, box.atoms[outer], wide(plane.strides[outer]) // size
    with thread.write.unrolled(box.panels, "panel") as panel:
        place = shared + box.layout.placed(panel * (box.layout.dense_bytes // box.panels))
        address, width = corner_address(access, corner) + panel * box.panel_bytes, maximum(left - panel * columns, 0)
        sizes: dict[str, Any] = {"element_bytes": size, "columns": columns, "rows": rows}
        if isinstance(access, AsyncLoad):
            sizes["interval"] = box.layout.padded_every
            thread.write.do("tdm_load", place, address, width, height, stride, **sizes)
        else:  # a store knows no padding, so that is made part of the row, and lies past the row's end
            sizes["columns"] += PADDING_BYTES // size * bool(box.layout.padded_every)
            thread.write.do("tdm_store", place, address, minimum(width, columns), height, stride, **sizes)
