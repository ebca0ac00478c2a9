"""cp.async in a rotated loop: every thread copies its chunks of a slot, which count as one copy."""

from functools import partial

from tilewright.analysis.vectors import global_order
from tilewright.core.index import ZERO, Expr, every
from tilewright.core.layouts import BIT
from tilewright.ir.planned_ops import AsyncLoad
from tilewright.lowering.access.global_memory import address_of, below, coordinates_of, scaled
from tilewright.lowering.copy.per_lane import chunk_at, own_byte
from tilewright.lowering.rings import Aim, corner_address, first_atoms, in_range, is_needed
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Subtile, moved


def issue(thread: Thread, channel: list[AsyncLoad], slot: Expr, aim: Aim) -> None:
    for load in channel:
        (_gather if load.gathered else _copy)(thread, load, slot + thread.offset(load), aim(load))
    thread.write.do("copy_commit")


def wait(thread: Thread, channel: list[AsyncLoad], slot: Expr, later_issues: int) -> None:
    thread.write.do("copy_wait", pending=later_issues)


def _copy(thread: Thread, load: AsyncLoad, destination: Expr, is_wanted: Expr) -> None:
    """A thread's chunks differ by what is the same in every thread, so one address and one bound serve them all."""
    plane, box, axes, write = load.plane, load.box, load.dimensions, thread.write
    corner = first_atoms(thread, load, box)
    base = write.let(f"{plane}_corner", corner_address(load, corner))
    fixed = (in_range(load, box, d, first) for d, first in enumerate(corner) if d not in axes)
    exists = write.let(f"{plane}_exists", every(is_wanted, *fixed))
    with write.unrolled(box.chunks_a_thread(thread.launch.threads)) as i:
        at, is_inside = chunk_at(load, byte := own_byte(thread, load, i))
        local = {d: at.get(axis, ZERO) for d, axis in axes.items()}
        atoms = {d: coordinate // plane.granules[d] for d, coordinate in local.items()}
        steps = (scaled(thread, x, plane.strides[d]) for d in axes for x in write.split(atoms[d]))
        address = write.hoist(f"{plane}_at", sum(steps, base) + plane.atom.index(BIT, local) // 8)
        inside = (in_range(load, box, d, corner[d] + atoms[d], partial(below, thread, plane.name)) for d in axes)
        to = write.hoist("row", destination + box.layout.placed(byte))
        write.do("copy_async", to, address, every(exists, *inside), is_inside, nbytes=box.chunk_bytes)


def _gather(thread: Thread, load: AsyncLoad, destination: Expr, is_wanted: Expr) -> None:
    """Each thread finds the positions of the rows that it copies."""
    assert load.gathered
    assert load.box.held
    write, axis, (layout, width) = thread.write, load.gathered.axis, global_order(load, load.box.held)
    whole, is_first = Subtile(layout), layout.is_first_copy(lane=thread.place.lane, warp=thread.place.warp)
    with write.when(is_wanted):
        positions = thread.evaluate(load.positions, whole)
        with write.unrolled(whole.count // width) as i:
            at = moved(own := whole.at(i * width), thread.own(layout))
            place, valid = coordinates_of(thread, load, at, [x.element(own) for x in positions])
            row = thread.origin(axis) + at.get(axis, ZERO)
            valid = every(valid, is_needed(load, row, row)) if load.window else valid
            to, address = (
                write.hoist("row", destination + load.box.layout.offset(at)),
                address_of(thread, load.plane, place)[0],
            )
            write.do("copy_async", to, address, valid, is_first, nbytes=width * load.plane.dtype.bits // 8)
