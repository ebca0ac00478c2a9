"""Lowers channels and staged stores for an engine that one lane drives, and that reports to barriers."""

import math
from functools import reduce

from tilewright.analysis.boxes import Box
from tilewright.core.dtypes import I32
from tilewright.core.index import TRUE, ZERO, Expr, equal, every, expr, less, narrow, not_negative, select
from tilewright.ir.tensors import Plane
from tilewright.ir.thread import TensorMap
from tilewright.ir.tile import Op
from tilewright.lowering import mbarriers, shared_memory
from tilewright.lowering.rings import advance, channel_of, first_atoms, first_coordinates, receive, slot
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, InShared, Part, moved
from tilewright.passes.plan import LOAD

_LARGEST_BOX = 256


def fetch(thread: Thread, op: Op) -> None:
    if not (channel := channel_of(op)):
        return
    ring, launch, write = op["ring"], thread.launch, thread.write
    if sides := thread.consuming(ring):
        for side in sides:
            mbarriers.wait(thread, ring, side)
        receive(thread, channel, slot(thread, ring, thread.cursors[ring, sides[0]].stage))
        return
    own, stage = [fetch for fetch in channel if fetch in thread.role.fetches], thread.cursors[ring, LOAD].stage
    mbarriers.wait(thread, ring, LOAD)
    base = write.let("slot", slot(thread, ring, stage))
    full = write.let("barrier", mbarriers.full(thread.place, ring, stage))
    with write.when(equal(thread.place.rank, 0) if launch.pair else TRUE):  # which counts the bytes of both
        write.do("mbarrier_expect", full, sum(fetch["box"].layout.nbytes for fetch in own) * (1 + launch.pair))
    for fetch in own:
        _load(thread, fetch, base + fetch["offset"], full)
    advance(thread, ring, LOAD)


def _dimensions(access: Op) -> list[int]:
    """A tensor map's dimensions: the contiguous one, the tile's other one, then the rest."""
    inner, tiled = access["plane"].contiguous, access.dimensions
    return sorted(range(len(access["index"])), key=lambda d: (d != inner, d not in tiled, -d))


def _tensor_map(thread: Thread, access: Op, box: Box, rows: int) -> Expr:
    plane, (inner, *outer) = access["plane"], _dimensions(access)
    element_bytes = min(plane.atom_bytes, 4)
    shape = (box.panel_bytes // element_bytes, rows, *[1] * (len(outer) - 1))

    def describe(plane: Plane) -> Expr:
        counts = [expr(1) if plane.strides[d].high == 0 else plane.atoms[d] for d in outer]
        extents = plane.atoms[inner] * (plane.atom_bytes // element_bytes), *counts
        strides = tuple(expr(16) if plane.strides[d].high == 0 else plane.strides[d] for d in outer)
        fields = plane.pointer, element_bytes, extents, strides, shape, box.layout.swizzle
        return thread.maps.setdefault(fields, TensorMap(f"{plane}_map", *fields))

    if not plane.items:
        return describe(plane)
    first, *others = map(describe, plane.items)
    return reduce(lambda x, item: select(equal(thread.picked[plane], item[0]), item[1], x), enumerate(others, 1), first)


def _coordinates(access: Op, atoms: list[Expr]) -> list[Expr]:
    plane, (inner, *outer) = access["plane"], _dimensions(access)

    def as_i32(d: int) -> Expr:
        if plane.strides[d].high == 0:  # the map has the one element that they all are
            return ZERO
        in_range = every(not_negative(atoms[d]), less(atoms[d], plane.atoms[d]))
        return atoms[d] if atoms[d].type == I32 else select(in_range, narrow(atoms[d]), plane.atoms[d])

    return [atoms[inner] * max(1, plane.atom_bytes // 4), *map(as_i32, outer)]


def _load(thread: Thread, fetch: Op, destination: Expr, barrier: Expr) -> None:
    """A tile that the whole cluster wants is fetched once: each block copies its share of the rows to all."""
    plane, box, write = fetch["plane"], fetch["box"], thread.write
    inner, outer, *_ = _dimensions(fetch)
    rows, blocks = box.atoms[outer], fetch.attrs.get("blocks", 1)
    share = rows // blocks
    piece = share if share <= _LARGEST_BOX else math.gcd(share, _LARGEST_BOX)
    tensor_map = _tensor_map(thread, fetch, box, piece)
    x, y, *rest = _coordinates(fetch, first_atoms(thread, fetch))
    panels = box.atoms[inner] * plane.atom_bytes // box.panel_bytes
    with write.unrolled(panels, "panel") as panel, write.unrolled(share // piece) as i:
        row = i * piece + (thread.place.rank * share if blocks > 1 else ZERO)
        at = x + panel * (box.panel_bytes // min(plane.atom_bytes, 4)), y + row, *rest
        to = destination + (panel * rows + row) * box.panel_bytes
        write.do("tma_load", to, tensor_map, barrier, *at, rank=len(at), blocks=blocks, pair=thread.launch.pair)


def is_inside(thread: Thread, op: Op) -> Expr:
    """Whether the engine may store this tile: it clips at a tensor's edge, and knows nothing of an axis's own."""
    conditions, firsts = [], first_coordinates(thread, op)
    for d, entry in enumerate(op["index"]):
        if not entry.axis or entry.offset is not None:
            conditions.append(not_negative(firsts[d]))
        if (axis := entry.axis) and not axis.each and (axis.bounds or entry.offset is not None):
            conditions.append(less(thread.origin(axis) + axis.size - 1, axis.stop))
    return every(*conditions)


def finish_stores(thread: Thread) -> None:
    thread.write.do("tma_store_wait", pending=0)


def store(thread: Thread, op: Op) -> None:
    """Each warp alternates between buffers of its own, so it fills one while the engine reads the other."""
    staging, layout, place, write = op["staging"], op["layout"], thread.place, thread.write
    box, count, (inner, outer, *_) = op["box"], staging.registers, _dimensions(op)
    tensor_map, turns = _tensor_map(thread, op, box, box.atoms[outer]), thread.launch.staging_buffers
    buffers = write.let("staging", place.shared + op["offset"] + place.warp * (turns * op["buffer_bytes"]))
    corner = layout.coordinates(warp=place.warp, cta=place.rank)
    finish_stores(thread)
    with write.unrolled(layout.registers // count, "part") as number:
        part = Part.cut(layout, count, number)
        words = thread.hold(thread.evaluate(op.operands[:1], part)[0], part, f"{op['plane']}_out")
        buffer = buffers + number % turns * op["buffer_bytes"]
        write.do("tma_store_wait", pending=turns - 1)
        write.do("sync_warp")
        local = Held(words.dtype, words.array, staging, words.per_word)
        shared_memory.put(thread, local, Part(staging), InShared(buffer, box.layout), "words")
        write.do("fence_async")
        write.do("sync_warp")
        start, firsts = moved(corner, part.start), first_coordinates(thread, op)
        x, *rest = _coordinates(op, [first + start.get(op.dimensions.get(d), ZERO) for d, first in enumerate(firsts)])
        panel_elements = box.panel_bytes // op["plane"].atom_bytes
        with write.elect(), write.unrolled(box.atoms[inner] // panel_elements, "panel") as panel:
            source = buffer + panel * (box.atoms[outer] * box.panel_bytes)
            write.do("tma_store", tensor_map, source, x + panel * panel_elements, *rest, rank=len(rest) + 1)
