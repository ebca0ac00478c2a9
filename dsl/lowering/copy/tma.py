"""TMA: one lane issues copies of boxes that a tensor map describes, and barriers count their bytes."""

import math
from contextlib import nullcontext

from tilewright.analysis.boxes import box_order, outermost
from tilewright.core.dtypes import I32
from tilewright.core.index import (
    TRUE,
    ZERO,
    Expr,
    Var,
    equal,
    every,
    expr,
    less,
    maximum,
    minimum,
    narrow,
    not_negative,
    select,
)
from tilewright.core.layouts import LANE, volume
from tilewright.ir.hardware import Box, Staging
from tilewright.ir.launch import LOAD
from tilewright.ir.naming import ring_prefix
from tilewright.ir.ops import Access, Store
from tilewright.ir.planned_ops import AsyncLoad
from tilewright.ir.tensors import Plane
from tilewright.ir.thread import Array, TensorMap
from tilewright.lowering import mbarriers, picks
from tilewright.lowering.access import shared_memory
from tilewright.lowering.rings import Aim, first_atoms, first_coordinates, gathered_rows
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, InShared, Subtile, moved
from tilewright.targets.engines import LARGEST_BOX


def issue(thread: Thread, channel: list[AsyncLoad], slot: Expr, aim: Aim) -> None:
    ring, pair, write = channel[0].ring, thread.launch.pair, thread.write
    own = [load for load in channel if load in thread.role.loads]
    runs = {load: _runs(thread, load) for load in own if load.gathered}
    mbarriers.wait(thread, ring, LOAD)
    full = mbarriers.full(thread.place, ring, thread.cursors[ring, LOAD].stage)
    full = write.let(f"{ring_prefix(thread.launch, ring)}barrier", full)
    with nullcontext() if thread.role.is_one_lane else write.elect():
        with write.when(equal(thread.place.rank, 0) if pair else TRUE):  # which counts the bytes of both
            nbytes = sum(load.box.layout.nbytes for load in own) * (1 + pair)
            name = "slot_bytes" if nbytes == ring.slot_size else "expected_bytes"
            write.do("mbarrier_expect", full, thread.ring_constant(ring, name, nbytes))
        for load in (load for load in own if not load.gathered):
            _load(thread, load, slot + thread.offset(load), full)
    for load, starts in runs.items():
        _gather(thread, load, starts, slot + thread.offset(load), full)


def _runs(thread: Thread, load: AsyncLoad) -> dict[int, Array]:
    """The coordinates of each lane's runs. One that isn't needed starts past the tensor's end, and so brings zeros."""
    starts: dict[int, Array] = {}
    rows = list(gathered_rows(thread, load))
    for i, (positions, is_wanted) in enumerate(rows):
        for d, first in positions.items():
            starts[d] = starts.get(d) or thread.write.array("starts", I32, len(rows))
            extent = load.plane.atoms[d]
            first = first if first.type == I32 else narrow(minimum(maximum(first, -LARGEST_BOX), extent))
            thread.write.assign(starts[d][i], select(is_wanted, first, extent))
    return starts


def _gather(thread: Thread, load: AsyncLoad, starts: dict[int, Array], destination: Expr, barrier: Expr) -> None:
    assert load.gathered
    assert load.box.positions
    (axis, _, run), box, layout, write = load.gathered, load.box, load.box.positions, thread.write
    tensor_map, atoms = _tensor_map(thread, load, box, run), first_atoms(thread, load, box)
    lanes, lane = volume(layout.of(LANE)), Var("run", high=volume(layout.of(LANE)) - 1)
    # Unrolled, the copies would need more registers than a loading warp has.
    with write.unrolled(layout.registers) as register, write.loop(lane, ZERO, expr(lanes)):
        number, corner = register * lanes + lane, write.array("corner", I32, len(starts))
        for i, (d, own) in enumerate(starts.items()):
            write.do("shuffle", own[register], lane, out=corner[i], type=I32)
            atoms[d] = corner[i]
        x, *rest = _coordinates(load, box, atoms)
        with write.elect(), write.unrolled(box.panels, "panel") as panel:
            to = destination + (panel * axis.size + number * run) * box.panel_bytes
            first = x + panel * (box.panel_bytes // min(load.plane.atom_bytes, 4))
            write.do("tma_load", to, tensor_map, barrier, first, *rest, rank=len(rest) + 1, blocks=1, pair=False)


def wait(thread: Thread, channel: list[AsyncLoad], slot: Expr, later_issues: int) -> None:
    for side in thread.consuming(channel[0].ring):
        mbarriers.wait(thread, channel[0].ring, side)


def _tensor_map(thread: Thread, access: Access, box: Box, piece: int) -> Expr:
    """Of a box that has `piece` atoms along its outermost dimension."""
    plane, (inner, *outer), cut = access.plane, box_order(access, box), outermost(access, box)
    element_bytes = min(plane.atom_bytes, 4)
    span = box.layout.swizzle
    row = (span // element_bytes, box.panel_bytes // span) if box.is_folded else (box.panel_bytes // element_bytes,)
    shape = (*row, *(piece if d == cut else box.atoms[d] for d in outer))

    def describe(plane: Plane) -> Expr:
        counts = [expr(1) if plane.strides[d].high == 0 else plane.atoms[d] for d in outer]
        extents = plane.atoms[inner] * (plane.atom_bytes // element_bytes), *counts
        strides = tuple(expr(16) if plane.strides[d].high == 0 else plane.strides[d] for d in outer)
        if box.is_folded:
            extents, strides = (expr(row[0]), extents[0] // row[0], *counts), (expr(span), *strides)
        added = plane.dtype if isinstance(access, Store) and access.merge else None
        fields = plane.pointer, element_bytes, extents, strides, shape, span, added
        return thread.maps.setdefault(fields, TensorMap(f"{plane}_map", *fields))

    if not plane.items:
        return describe(plane)
    return picks.choose(thread.picked[plane], f"{plane}_map", tuple(map(describe, plane.items)))


def _coordinates(access: Access, box: Box, atoms: list[Expr]) -> list[Expr]:
    plane, (inner, *outer) = access.plane, box_order(access, box)

    def as_i32(d: int) -> Expr:
        if plane.strides[d].high == 0:  # the map has the one element that they all are
            return ZERO
        in_range = every(not_negative(atoms[d]), less(atoms[d], plane.atoms[d]))
        return atoms[d] if atoms[d].type == I32 else select(in_range, narrow(atoms[d]), plane.atoms[d])

    return [atoms[inner] * max(1, plane.atom_bytes // 4), *map(as_i32, outer)]


def _load(thread: Thread, load: AsyncLoad, destination: Expr, barrier: Expr) -> None:
    """A tile that the whole cluster wants is loaded once: each block copies its share of the rows to all."""
    plane, box, write = load.plane, load.box, thread.write
    cut, outer, blocks = outermost(load, box), box_order(load, box)[1:], load.multicast
    rows, share = box.atoms[cut], box.atoms[cut] // blocks
    piece = share if share <= LARGEST_BOX else math.gcd(share, LARGEST_BOX)
    tensor_map, row_bytes = _tensor_map(thread, load, box, piece), box.layout.dense_bytes // box.panels // rows
    (x, *rest), element_bytes = _coordinates(load, box, first_atoms(thread, load, box)), min(plane.atom_bytes, 4)
    with write.unrolled(box.panels, "panel") as panel, write.unrolled(share // piece) as i:
        row = i * piece + (thread.place.rank * share if blocks > 1 else ZERO)
        at = [x + panel * (box.panel_bytes // element_bytes)]
        if box.is_folded:
            at = [ZERO, at[0] // (box.layout.swizzle // element_bytes)]
        at += [first + row if d == cut else first for d, first in zip(outer, rest, strict=True)]
        to = destination + (panel * rows + row) * row_bytes
        write.do("tma_load", to, tensor_map, barrier, *at, rank=len(at), blocks=blocks, pair=thread.launch.pair)


def finish_stores(thread: Thread) -> None:
    thread.write.do("tma_store_wait", pending=0)


def store(thread: Thread, op: Store, staging: Staging) -> None:
    """Each warp alternates between buffers of its own, so it fills one while the engine reads the other."""
    layout, place, write = op.layout, thread.place, thread.write
    box, count, outer = staging.box, staging.subtile.registers, outermost(op, staging.box)
    tensor_map, buffer_count = _tensor_map(thread, op, box, box.atoms[outer]), thread.launch.memory.staging_buffers
    size = thread.launch.memory.staging_bytes
    buffers = write.let("staging", thread.address(op) + place.warp * (buffer_count * size))
    corner = layout.coordinates(warp=place.warp, cta=place.rank)
    finish_stores(thread)
    with write.unrolled(layout.registers // count, "subtile") as number:
        subtile = Subtile.cut(layout, count, number)
        words = thread.hold(thread.evaluate(op.operands[:1], subtile)[0], subtile, f"{op.plane}_out")
        buffer = buffers + number % buffer_count * size
        write.do("tma_store_wait", pending=buffer_count - 1)
        write.do("sync_warp")
        local = Held(words.dtype, words.array, staging.subtile, words.per_word)
        shared_memory.put(thread, local, Subtile(staging.subtile), InShared(buffer, box.layout), "words")
        write.do("fence_async")
        write.do("sync_warp")
        start, firsts = moved(corner, subtile.start), first_coordinates(thread, op)
        firsts = [first + start.get(op.dimensions.get(d), ZERO) for d, first in enumerate(firsts)]
        x, *rest = _coordinates(op, box, firsts)
        panel_elements = box.panel_bytes // op.plane.atom_bytes
        with write.elect(), write.unrolled(box.panels, "panel") as panel:
            source = buffer + panel * (box.layout.dense_bytes // box.panels)
            write.do(
                "tma_add" if op.merge else "tma_store",
                tensor_map,
                source,
                x + panel * panel_elements,
                *rest,
                rank=len(rest) + 1,
            )
