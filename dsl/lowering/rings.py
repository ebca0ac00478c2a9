"""What the copy engines share: a role's cursor in a ring, and where a copied tile comes from and lands."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.index import (
    TRUE,
    ZERO,
    Expr,
    Var,
    call,
    ceil_div,
    divides,
    equal,
    every,
    expr,
    less,
    not_negative,
    select,
    wide,
)
from tilewright.ir.hardware import Box
from tilewright.ir.launch import Ring
from tilewright.ir.naming import ring_prefix
from tilewright.ir.ops import Access, Store
from tilewright.ir.planned_ops import AsyncLoad, View
from tilewright.ir.thread import Declare, Routine, Statement
from tilewright.lowering.state import Cursor, Thread
from tilewright.lowering.tiles import InShared, Subtile, moved, plain

Aim = Callable[[AsyncLoad], Expr]  # moves the origins to the tile that a load is to copy, and says if there is one


def _advancing() -> Routine:
    stage, phase, stages, wraps = Var("stage"), Var("phase"), Var("stages"), Var("wraps", BOOL)
    next_stage, next_phase = Var("next_stage"), Var("next_phase")
    body: list[Statement] = [
        Declare(wraps, equal(stage, stages - 1)),
        Declare(next_phase, select(wraps, call("xor", I32, phase, 1), phase)),
        Declare(next_stage, select(wraps, 0, stage + 1)),
    ]
    purpose = "Moves to a ring's next slot. The phase flips on each lap."
    return Routine("advance", purpose, (phase, stage, stages), body, (next_phase, next_stage))


_ADVANCE = _advancing()


def open_ring(thread: Thread, ring: Ring, side: str) -> None:
    name, declare = ring_prefix(thread.launch, ring), thread.write.declare
    stage = declare(Var(f"{name}stage", high=ring.stages - 1), 0)
    thread.cursors[ring, side] = Cursor(stage, declare(Var(f"{name}phase", high=1), 0))


def advance(thread: Thread, ring: Ring, side: str) -> None:
    stage, phase = thread.cursors[ring, side]
    thread.write.apply(_ADVANCE, phase, stage, thread.ring_constant(ring, "stages", ring.stages), to=(phase, stage))


def slot_bytes(thread: Thread, ring: Ring) -> Expr:
    return thread.ring_constant(ring, "slot_bytes", ring.slot_size)


def slot(thread: Thread, ring: Ring, stage: Expr) -> Expr:
    return thread.address(ring) + stage * slot_bytes(thread, ring)


def name_slot(thread: Thread, ring: Ring, address: Expr) -> Expr:
    return thread.write.let(f"{ring_prefix(thread.launch, ring)}slot", address)


def channel_of(load: AsyncLoad) -> list[AsyncLoad]:
    """The loads of a channel, if this is its first, which stands for all of them; else none."""
    return next((channel for channel in load.ring.channels if channel[0] is load), [])


def first_coordinates(thread: Thread, access: Access) -> list[Expr]:
    """For each dimension, the coordinate at which the current tile starts; or zero, if it is gathered."""
    positions = (ZERO if x.axes else plain(thread.scalar(x)) for x in access.positions)
    index = zip(access.index, access.plane.shape, strict=True)
    return [thread.first(entry, extent) if entry.axis else next(positions) for entry, extent in index]


def _units(access: Access, box: Box) -> list[int]:
    """For each dimension, the coordinates on whose multiples a box starts."""
    plane, atoms, axes = access.plane, box.atoms, access.dimensions
    is_window = atoms[plane.inner] * plane.granules[plane.inner] > axes[plane.inner].size
    return [granule * (atoms[d] if d == plane.inner and is_window else 1) for d, granule in enumerate(plane.granules)]


def first_atoms(thread: Thread, access: Access, box: Box) -> list[Expr]:
    """For each dimension, the atom at which the box starts."""
    parts = zip(first_coordinates(thread, access), _units(access, box), access.plane.granules, strict=True)
    found = [first // unit * (unit // granule) for first, unit, granule in parts]
    if isinstance(access, AsyncLoad) and (d := access.halved) is not None:
        found[d] += thread.place.rank * box.atoms[d]
    return found


def corner_address(access: Access, atoms: list[Expr]) -> Expr:
    plane = access.plane
    return sum((wide(first) * stride for first, stride in zip(atoms, plane.strides, strict=True)), expr(plane.pointer))


def in_range(access: Access, box: Box, dimension: int, atom: Expr, below: Callable[[Expr, Expr], Expr] = less) -> Expr:
    """Whether an atom of the box of a tile that exists lies inside the plane."""
    entry, extent = access.index[dimension], access.plane.atoms[dimension]
    is_whole = entry.axis and entry.offset is None and not entry.axis.bounds and not entry.axis.whole
    if is_whole and divides(box.atoms[dimension], extent):
        return TRUE
    if entry.axis and entry.axis.whole and entry.offset is None and not entry.axis.bounds:
        return below(atom, ceil_div(entry.axis.extent, access.plane.granules[dimension]))
    return every(not_negative(atom), below(atom, extent))


def gathered_rows(thread: Thread, load: AsyncLoad) -> Iterator[tuple[dict[int, Expr], Expr]]:
    """For each of a lane's runs of rows: where it starts in the gathered dimensions, and whether it is needed."""
    assert load.gathered
    assert load.box.positions
    (axis, _, run), layout = load.gathered, load.box.positions
    dimensions = [d for d, entry in enumerate(load.index) if not entry.axis]
    tiles = {d: x for d, x in zip(dimensions, load.positions, strict=True) if x.axes}
    positions = dict(zip(tiles, thread.evaluate([*tiles.values()], Subtile(layout)), strict=True))
    for at in map(Subtile(layout).at, range(layout.registers)):
        row = thread.write.let("row", thread.origin(axis) + moved(at, thread.own(layout)).get(axis, ZERO))
        last = row + (0 if load.box.engine.clips_rows else run - 1)
        yield (
            {d: thread.write.let("position", plain(x.element(at))) for d, x in positions.items()},
            is_needed(load, row, last),
        )


def is_needed(load: AsyncLoad, first: Expr, last: Expr) -> Expr:
    """Whether any of those gathered rows lies within its axis, and within its window."""
    assert load.gathered
    axis = load.gathered.axis
    _, start, stop = load.window if load.window and load.window.axis is axis else (axis, axis.start, axis.stop)
    return every(TRUE if start == axis.start else less(start - 1, last), less(first, stop))


def view(thread: Thread, op: View) -> None:
    tile = thread.in_shared[op.operands[0]]
    thread.in_shared[op.result] = replace(tile, address=tile.address + op.offset, layout=op.result.shared_layout)


def receive(thread: Thread, channel: list[AsyncLoad], slot: Expr) -> None:
    """Makes the channel's tiles those in a slot."""
    base = name_slot(thread, channel[0].ring, slot)
    for load in channel:
        firsts, units = first_coordinates(thread, load), _units(load, load.box)
        shift = {axis: firsts[d] % units[d] for d, axis in load.dimensions.items()}
        thread.in_shared[load.result] = InShared(base + thread.offset(load), load.box.layout, shift, load.constancy)


def is_inside(thread: Thread, op: Store) -> Expr:
    """Whether an engine may store this tile: it clips at a tensor's edge, and knows nothing of an axis's own."""
    conditions, firsts = [], first_coordinates(thread, op)
    for d, entry in enumerate(op.index):
        if not entry.axis or entry.offset is not None:
            conditions.append(not_negative(firsts[d]))
        if (axis := entry.axis) and not axis.each and (axis.stops_short or entry.offset is not None):
            conditions.append(less(thread.origin(axis) + axis.size - 1, axis.stop))
    return every(*conditions)
