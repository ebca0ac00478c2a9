"""cp.async: each lane of the loading warps copies chunks from addresses of its own, and arrives when they have landed.

A lane finds the address of a gathered row once, and hands it to the lanes that copy that row.
"""

from tilewright.core.dtypes import BOOL, I64
from tilewright.core.index import ZERO, Expr, call, every, less, minimum, not_negative, select, wide
from tilewright.core.integers import cdiv
from tilewright.core.layouts import BIT, LANE, REG
from tilewright.ir.launch import LOAD, MULTIPLY
from tilewright.ir.planned_ops import AsyncLoad, Mma, readers_of
from tilewright.ir.thread import Array
from tilewright.lowering import mbarriers
from tilewright.lowering.rings import Aim, corner_address, first_atoms, gathered_rows, in_range
from tilewright.lowering.state import Thread


def issue(thread: Thread, channel: list[AsyncLoad], slot: Expr, aim: Aim) -> None:
    ring, rows = channel[0].ring, {load: _row_offsets(thread, load) for load in channel if load.gathered}
    mbarriers.wait(thread, ring, LOAD)
    for load in channel:
        _copy(thread, load, slot + thread.offset(load), rows.get(load))
    thread.write.do("copy_arrive", mbarriers.full(thread.place, ring, thread.cursors[ring, LOAD].stage))


def wait(thread: Thread, channel: list[AsyncLoad], slot: Expr, later_issues: int) -> None:
    for side in thread.consuming(channel[0].ring):
        mbarriers.wait(thread, channel[0].ring, side)
    if any(isinstance(op, Mma) for load in channel for op in readers_of(load.result, thread.users)):
        thread.write.do("fence_async")
        if MULTIPLY in thread.consuming(channel[0].ring):
            thread.write.do("tcgen05_fence", after=True)


def _row_offsets(thread: Thread, load: AsyncLoad) -> Array:
    """In bytes, or -1 for a row of zeros."""
    plane, rows = load.plane, list(gathered_rows(thread, load))
    offsets = thread.write.array("row_offsets", I64, len(rows))
    for i, (positions, is_wanted) in enumerate(rows):
        exists = (test for d, x in positions.items() for test in (not_negative(x), less(x, plane.atoms[d])))
        inside = thread.write.let("is_inside", every(is_wanted, *exists))
        offset = sum((wide(select(inside, x, 0)) * plane.strides[d] for d, x in positions.items()), wide(ZERO))
        thread.write.assign(offsets[i], select(inside, offset, -1))
    return offsets


def _copy(thread: Thread, load: AsyncLoad, destination: Expr, rows: Array | None) -> None:
    plane, box, write, lanes = load.plane, load.box, thread.write, thread.target.lanes
    corner, axes = first_atoms(thread, load, box), {d: x for d, x in load.dimensions.items() if load.index[d].axis}
    base = write.let(f"{plane}_corner", corner_address(load, corner))
    positions = iter(load.positions)
    fixed = [d for d, entry in enumerate(load.index) if d not in axes and (entry.axis or not next(positions).axes)]
    exists = write.let("exists", every(*(in_range(load, box, d, corner[d]) for d in fixed)))
    chunks = box.layout.dense_bytes // box.panels // box.chunk_bytes
    share = cdiv(chunks, box.engine.warps)
    with write.unrolled(cdiv(share, lanes)) as i:
        own = i * lanes + thread.place.lane
        own = own if share % lanes == 0 else minimum(own, share - 1)
        chunk, start, is_row = thread.place.warp * share + own, base, exists
        if rows and load.gathered and (layout := box.positions):
            first, row = ({load.gathered.axis: x * box.chunk_bytes // box.panel_bytes} for x in (i * lanes, own))
            offset = write.array("row_offset", I64, 1)
            write.do("shuffle", rows[layout.index(REG, first)], layout.index(LANE, row), out=offset[0], type=I64)
            start, is_row = base + offset[0], every(exists, call("le", BOOL, 0, offset[0]))
        with write.unrolled(box.panels, "panel") as panel:
            byte = (panel * chunks + chunk) * box.chunk_bytes
            at = box.layout.bits.coordinates(bit=byte * 8)
            local = {d: at.get(axis, ZERO) for d, axis in axes.items()}
            atoms = {d: coordinate // plane.granules[d] for d, coordinate in local.items()}
            address = sum((wide(x) * plane.strides[d] for d in axes for x in write.split(atoms[d])), start)
            address = write.hoist(f"{plane}_at", address + plane.atom.index(BIT, local) // 8)
            valid = every(is_row, *(in_range(load, box, d, corner[d] + atoms[d]) for d in axes))
            is_own = every(less(i * lanes + thread.place.lane, share), less(chunk, chunks))
            to = write.hoist("row", destination + box.layout.placed(byte))
            write.do("copy_async", to, address, valid, is_own, nbytes=box.chunk_bytes)
