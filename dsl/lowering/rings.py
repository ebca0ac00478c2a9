"""What the copy engines share: a role's cursor in a ring, and where a fetched tile comes from and lands."""

from tilewright.analysis.vectors import constancy
from tilewright.core.dtypes import I32
from tilewright.core.index import TRUE, Expr, Var, call, divides, equal, every, expr, less, not_negative, select, wide
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Op
from tilewright.lowering.state import Cursor, Thread
from tilewright.lowering.tiles import InShared, plain
from tilewright.passes.plan import Ring


def open_ring(thread: Thread, ring: Ring, side: str) -> None:
    name = ring.prefix
    starts = (
        (Var(f"{name}stage", high=ring.stages - 1), 0),
        (Var(f"{name}phase", high=1), 0),
        (Var("previous", low=-1), -1),
    )
    thread.cursors[ring, side] = Cursor(*(thread.write.declare(var, start) for var, start in starts))


def advance(thread: Thread, ring: Ring, side: str) -> None:
    cursor = thread.cursors[ring, side]
    wraps = equal(cursor.stage, ring.stages - 1)
    thread.write.assign(cursor.phase, select(wraps, call("xor", I32, cursor.phase, 1), cursor.phase))
    thread.write.assign(cursor.stage, select(wraps, 0, cursor.stage + 1))


def slot(thread: Thread, ring: Ring, stage: Expr) -> Expr:
    return thread.place.shared + ring.offset + stage * ring.slot_bytes


def channel_of(fetch: Op) -> list[Op]:
    """The fetches of a channel, if this is its first, which stands for all of them; else none."""
    return next((channel for channel in fetch["ring"].channels if channel[0] is fetch), [])


def first_coordinates(thread: Thread, access: Op) -> list[Expr]:
    """For each dimension, the coordinate at which the current tile starts."""
    positions = (plain(thread.scalar(position)) for position in access.positions)
    index = zip(access["index"], access["plane"].shape, strict=True)
    return [thread.first(entry, extent) if entry.axis else next(positions) for entry, extent in index]


def _units(access: Op) -> list[int]:
    """For each dimension, the coordinates on whose multiples a box starts."""
    plane, atoms, axes = access["plane"], access["box"].atoms, access.dimensions
    is_window = atoms[plane.contiguous] * plane.granules[plane.contiguous] > axes[plane.contiguous].size
    return [
        granule * (atoms[d] if d == plane.contiguous and is_window else 1) for d, granule in enumerate(plane.granules)
    ]


def first_atoms(thread: Thread, access: Op) -> list[Expr]:
    """For each dimension, the atom at which the box starts."""
    parts = zip(first_coordinates(thread, access), _units(access), access["plane"].granules, strict=True)
    found = [first // unit * (unit // granule) for first, unit, granule in parts]
    if (d := access.attrs.get("halved")) is not None:
        found[d] += thread.place.rank * access["box"].atoms[d]
    return found


def corner_address(access: Op, atoms: list[Expr]) -> Expr:
    plane: Plane = access["plane"]
    return sum((wide(first) * stride for first, stride in zip(atoms, plane.strides, strict=True)), expr(plane.pointer))


def in_range(access: Op, dimension: int, atom: Expr) -> Expr:
    """Whether an atom of the box of a tile that exists lies inside the plane."""
    entry, extent = access["index"][dimension], access["plane"].atoms[dimension]
    is_whole = entry.axis and entry.offset is None and not entry.axis.bounds and not entry.axis.whole
    if is_whole and divides(access["box"].atoms[dimension], extent):
        return TRUE
    return every(not_negative(atom), less(atom, extent))


def receive(thread: Thread, channel: list[Op], slot: Expr) -> None:
    """Makes the channel's tiles those in a slot."""
    base = thread.write.let("slot", slot)
    for fetch in channel:
        firsts, units = first_coordinates(thread, fetch), _units(fetch)
        shift = {axis: firsts[d] % units[d] for d, axis in fetch.dimensions.items()}
        thread.in_shared[fetch.result] = InShared(base + fetch["offset"], fetch["box"].layout, shift, constancy(fetch))
