"""Lowers the loads and stores that threads make themselves: as wide as alignment allows, and masked at the edges."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.analysis.vectors import global_order
from tilewright.core import index
from tilewright.core.dtypes import F32, I32, elements_a_word, register_type
from tilewright.core.index import ZERO, Expr, Var, call, divides, equal, every, expr, less, not_negative
from tilewright.core.layouts import BIT, Coordinates
from tilewright.ir.ops import Access, Load, Store
from tilewright.ir.tile import Axis, Op
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile, Tile, moved, plain


def _below(thread: Thread, coordinate: Expr, limit: Expr, name: str) -> Expr:
    fixed, varying = thread.write.split(coordinate)
    return less(varying, thread.write.hoist(f"{name}_left", limit - fixed))


def _inside(thread: Thread, axis: Axis, coordinate: Expr, stop: Expr) -> list[Expr]:
    """The condition for a coordinate of the current tile to lie before `stop`, if there is one."""
    if axis.each or (not axis.whole and divides(thread.periods.get(axis, axis.size), stop - axis.start)):
        return []
    return [_below(thread, coordinate, stop, axis.name)]


def _scaled(thread: Thread, atoms: Expr, stride: Expr) -> Expr:
    """Their product as an i64, from 32-bit factors where the stride is short, which takes one instruction."""
    if index.known(stride) is not None:
        return (atoms if thread.write.is_static(atoms) else index.wide(atoms)) * stride
    return index.wide(atoms) * index.narrow(stride) if stride.high < 2**31 else atoms * stride


def _locate(thread: Thread, access: Access, at: Coordinates, positions: list[Expr]) -> tuple[Expr, Expr, Expr]:
    """The address of the element at a tile's coordinates, whether it is in range, and its bit within that byte."""
    plane, remaining = access.plane, iter(positions)
    coordinates, valid = [], []
    for entry, extent in zip(access.index, plane.shape, strict=True):
        if axis := entry.axis:
            own = thread.origin(axis) + at.get(axis, ZERO)
            coordinate = own + (thread.first(entry, extent) - thread.origin(axis))  # so that offsets share a prefix
            valid += _inside(thread, axis, own, extent if entry.offset is None and not axis.bounds else axis.stop)
        else:
            coordinate = plain(next(remaining))
        if not axis or entry.offset is not None:
            valid += [not_negative(coordinate), _below(thread, coordinate, extent, plane.name)]
        coordinates.append(coordinate)
    for axis in access.accessed_axes:
        if axis not in access.dimensions.values():
            valid += _inside(thread, axis, thread.origin(axis) + at.get(axis, ZERO), axis.stop)

    bit = plane.atom.index(BIT, dict(enumerate(coordinates)))
    address = plane.pointer + bit // 8
    for coordinate, granule, stride in zip(coordinates, plane.granules, plane.strides, strict=True):
        for atoms in thread.write.split(coordinate // granule):
            address += _scaled(thread, atoms, stride)
    return thread.write.hoist(f"{plane}_at", address), every(*valid), index.narrow(bit % 8)


def _is_read_once(thread: Thread, load: Load) -> bool:
    """Whether a loop streams through elements that no other tile reads, which would only crowd the nearest cache.

    Measured on an H100, that hint gains 5% where little is written, and loses as much where much is.
    """
    own, tiled = set(load.dimensions.values()), {axis for axis in thread.grid_axes if axis.size > 1}
    return bool(tiled) and tiled <= own and thread.most_stored_axes < len(own)


def load(thread: Thread, op: Load, subtile: Subtile, positions: list[Tile]) -> Tile:
    dtype, write = op.result.dtype, thread.write
    layout, width = global_order(op, subtile.layout)
    subtile, per_word = Subtile(layout, subtile.start), min(width, elements_a_word(dtype))
    array = write.array(op.result.name or f"{op.plane}_tile", register_type(dtype), subtile.count // per_word)
    nbytes = max(1, width * dtype.bits // 8)
    once = nbytes == 16 and _is_read_once(thread, op)
    with write.unrolled(subtile.count // width) as i:
        at, words = subtile.at(i * width), array.span(i * (width // per_word), width // per_word)
        address, valid, bit = _locate(thread, op, moved(at, thread.own(layout)), [x.element(at) for x in positions])
        write.do("load_global", address, valid, out=words, nbytes=nbytes, type=array.type, once=once)
        if bit != ZERO:
            write.assign(array[i], call("shr", I32, array[i], bit))
    return Held(dtype, array, layout, per_word)


def store(thread: Thread, op: Store) -> None:
    dtype, place, write = op.plane.dtype, thread.place, thread.write
    if running := thread.maxima.get(op):
        write.assign(running, call("max", F32, running, thread.scalar(op.operands[0])))
        return
    layout, width = global_order(op, op.layout)
    per_word, rank = min(width, elements_a_word(dtype)), place.rank if thread.launch.split_k > 1 else ZERO
    owners = layout.within(op.constancy)[1]
    is_owner = write.let("is_owner", owners.is_first_copy(lane=place.lane, warp=place.warp, cta=rank))
    with thread.subtiles(layout) as subtile:
        tile, *positions = thread.evaluate(op.operands, subtile)
        words = thread.arrange(tile, subtile, per_word, f"{op.plane}_out")
        with write.unrolled(subtile.count // width) as i:
            at, span = subtile.at(i * width), words(i * (width // per_word), width // per_word)
            address, valid, _ = _locate(thread, op, moved(at, thread.own(layout)), [x.element(at) for x in positions])
            valid = every(valid, is_owner)
            if op.merge:
                write.do("merge_global", address, span.array[span.start], valid, function=op.merge, type=dtype)
            else:
                write.do("store_global", address, span, valid, nbytes=width * dtype.bits // 8, type=span.type)


@contextmanager
def carrying_maxima(thread: Thread) -> Iterator[None]:
    """Around all of a role's items."""
    write = thread.write
    for op in (op for op in thread.role.body.find(Store) if op.is_carried):
        thread.maxima[op] = write.declare(Var(f"{op.plane}_so_far", F32), expr(math.nan))
    yield
    for op, running in thread.maxima.items():
        write.location, other = op.location, write.array("other", F32, 1)
        with write.unrolled(thread.target.lanes.bit_length() - 1, "step") as step:
            write.do("shuffle_xor", running, call("shl", I32, 1, step), out=other[0], type=F32)
            write.assign(running, call("max", F32, running, other[0]))
        address, valid, _ = _locate(thread, op, {}, [thread.scalar(x) for x in op.positions])
        write.do("merge_global", address, running, every(valid, equal(thread.place.lane, 0)), function="max", type=F32)


def barrier(thread: Thread, op: Op) -> None:
    thread.write.do("fence_global")
    thread.sync()
