"""The geometry of copies between a plane and shared memory.

A copy engine moves a box of whole atoms whose rows start on a chunk boundary. The box is the tile itself where that
holds, and otherwise the aligned window around it: 128 elements of NVFP4 have 8 bytes of scales, so TMA fetches 16.
Rows wider than the swizzle's span are cut into panels, which lie one after another.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.core.dtypes import DType
from tilewright.core.index import ZERO, divides
from tilewright.core.layouts import BIT, Digit, Layout, SharedLayout, packed, take, volume
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Axis, Op
from tilewright.targets import Target

MAX_SWIZZLE = 128
LEAST_SHIFT = 32  # rows, by which a tile may start inside an atom that it doesn't divide
_MOST_DIMENSIONS, _LONGEST_OFFSET = 5, 3 * 2**29
_WIDEST_PATTERN, _WIDEST_PADDED = 1024, 2**15  # panels
_BANK_BYTES, _LONGEST_INTERVAL, _SCALE_BYTES = 256, 1024, 8


def panelled(row: list[Digit], others: list[Digit], dtype: DType, panel_bytes: int, swizzle: int) -> SharedLayout:
    """A dense tile whose rows, made of the digits `row`, are cut into panels."""
    panel, rest = take(row, panel_bytes * 8 // dtype.bits)
    digits = packed([*panel, *others, *rest], BIT, dtype.bits)
    return SharedLayout(Layout(digits), volume(digits) * dtype.bits // 8, swizzle)


def whole(axis: Axis, extent: int | None = None) -> Digit:
    return Digit(axis, 1, extent or axis.size, BIT, 1)


def row_digits(plane: Plane, axes: dict[int, Axis], atoms: int) -> list[Digit]:
    """The digits of a contiguous row of that many atoms, in the order of memory. `axes` index the dimensions."""
    digits = plane.atom.rename(axes).of(BIT)
    if plane.contiguous in axes:
        assert plane.contiguous is not None
        stride = plane.atom_bytes * 8
        digits.append(Digit(axes[plane.contiguous], plane.granules[plane.contiguous], atoms, BIT, stride))
    return digits


@dataclass(frozen=True)
class Box:
    atoms: tuple[int, ...]  # along each dimension of the plane
    chunk_bytes: int  # rows start on multiples of this
    panel_bytes: int
    layout: SharedLayout
    turning: Layout | None = None  # in which the threads hold it, if they leave it contiguous along its other axis


def copies_a_thread(fetch: Op, threads: int) -> int:
    """How many chunks each thread copies, where all take part. The last round may overhang the tile."""
    return -(-int(fetch["box"].layout.dense_bytes) // (threads * int(fetch["box"].chunk_bytes)))


def count_panels(access: Op) -> int:
    plane, box = access["plane"], access["box"]
    return int(box.atoms[plane.contiguous] * plane.atom_bytes // box.panel_bytes)


def paddings(fetch: Op) -> list[int]:
    """The intervals at which a fetch could pad its box, the cheapest first. Each panel must start at one."""
    panel = fetch["box"].layout.dense_bytes // count_panels(fetch)
    return [every for every in (_LONGEST_INTERVAL >> i for i in range(6)) if panel % every == 0]


def make_box(
    access: Op, atoms: tuple[int, ...], target: Target, chunk_bytes: int = 16, widest: int = MAX_SWIZZLE
) -> Box:
    plane, axes = access["plane"], access.dimensions
    inner = plane.contiguous
    row_bytes = atoms[inner] * plane.atom_bytes
    # An atom that spans rows has a pattern of its own, and a single row needs none.
    has_pattern = bool(set(plane.atom.axes) - {inner}) or all(atoms[d] == 1 for d in axes if d != inner)
    panel_bytes = math.gcd(
        row_bytes, _WIDEST_PADDED if target.pads_rows else _WIDEST_PATTERN if has_pattern else widest
    )
    swizzle = 16 if has_pattern or target.pads_rows else max(panel_bytes, 16)
    others = [Digit(axis, plane.granules[d], atoms[d], BIT, 1) for d, axis in axes.items() if d != inner]
    layout = panelled(row_digits(plane, axes, atoms[inner]), others, plane.dtype, panel_bytes, swizzle)
    # A store can pad only each row. A load pads once a round of the banks, if each panel starts one.
    interval = panel_bytes if access.kind == "store" else min(max(panel_bytes, _BANK_BYTES), _LONGEST_INTERVAL)
    has_rows = panel_bytes > 16 and volume(others) * panel_bytes % interval == 0
    if target.pads_rows and has_rows and not has_pattern:
        layout = replace(layout, padded_every=interval)
    return Box(atoms, chunk_bytes, panel_bytes, layout)


def obstacle(access: Op, target: Target) -> str | None:
    """Why the target's copy engine can't reach what `access` touches, whatever the tile's size."""
    plane, least = access["plane"], target.engine.chunks[-1]
    if any(position.axes for position in access.positions):
        return "it is indexed by a tile"
    is_each = [bool(entry.axis and entry.axis.each and entry.offset is None) for entry in access["index"]]
    if not plane.regular or any(stride.high == 0 and not is_each[d] for d, stride in enumerate(plane.strides)):
        return "it is empty or has a stride of zero"
    if plane.contiguous not in access.dimensions:
        return "no axis of the tile is contiguous"
    if plane.alignment < least:
        return f"its address or a stride is no multiple of {least} bytes"
    if len(plane.shape) > _MOST_DIMENSIONS or any(d not in access.dimensions for d in plane.atom.axes):
        return "the copy engine can't describe its dimensions"
    offsets = [access["index"][d].offset or ZERO for d in access.dimensions]
    if target.engine.moves_boxes and not target.engine.has_role and any(offset.low < 0 for offset in offsets):
        return "its offset may be negative"
    return None


def overhangs(load: Op, axis: Axis) -> bool:
    """Whether a copy engine would bring other than zeros from past the edge of `axis`: more rows, or padding."""
    plane = load["plane"]
    for d in (d for d, other in load.dimensions.items() if other is axis):
        is_padded = plane.granules[d] > plane.constancy(d) * (2 if plane.dtype.bits == 4 else 1)
        has_offset = load["index"][d].offset is not None  # and so may reach the padding from inside the axis
        if (axis.bounds or has_offset) and not divides(axis.size, axis.stop - axis.start):
            return True
        return is_padded and (has_offset or not axis.bounds) and not divides(plane.granules[d], plane.shape[d])
    return False


def _regrouped(box: Box, dtype: DType) -> Box:
    """Scales with neighbouring rows a few bytes apart, so that the narrow reads of 16 lanes meet no bank twice."""
    own, rest = take(box.layout.bits.of(BIT), _SCALE_BYTES * 8 // dtype.bits)
    bits = Layout(packed([*own, *sorted(rest, key=lambda digit: digit.weight > 1)], BIT, dtype.bits))
    return replace(box, layout=SharedLayout(bits, box.layout.dense_bytes))


def fetch_box(load: Op, summed: list[Axis], target: Target, widest: int = MAX_SWIZZLE) -> Box | str:
    """The box that brings a load's tile to shared memory with zeros past the `summed` axes, or why there is none."""
    if reason := obstacle(load, target):
        return reason
    if axis := next((axis for axis in summed if overhangs(load, axis)), None):
        return f"what follows the end of {axis} in memory must not be summed"

    plane, axes, engine, boxes = load["plane"], load.dimensions, target.engine, list[Box]()
    inner = plane.contiguous
    is_regrouped = plane is load["tensor"].scales and not engine.moves_boxes
    most = min(plane.alignment, _SCALE_BYTES if is_regrouped else 16)
    least = 0 if engine.moves_boxes else plane.dtype.bits // 8  # a lane finds its chunk by an element's coordinates
    for chunk_bytes in (nbytes for nbytes in engine.chunks if least <= nbytes <= most):
        chunk_atoms = max(1, chunk_bytes // plane.atom_bytes)
        atoms = [1] * len(plane.shape)
        for d, axis in axes.items():
            unit = plane.granules[d] * (chunk_atoms if d == inner else 1)
            window, first = max(unit, axis.size), axis.start + (load["index"][d].offset or ZERO)
            aligned = window % unit == window % axis.size == 0 and divides(min(unit, axis.size), first)
            atoms[d] = window // plane.granules[d] if aligned else 0
            if not aligned and d != inner and (step := math.gcd(unit, axis.size, first.multiple)) >= LEAST_SHIFT:
                atoms[d] = -(-(axis.size + unit - step) // unit)
        if not all(atoms):
            continue
        box = make_box(load, tuple(atoms), target, chunk_bytes, widest)
        if engine.moves_boxes:  # each panel is a copy of its own, which starts where the swizzle does
            panels = atoms[inner] * plane.atom_bytes // box.panel_bytes
            boxes += [box] * (panels == 1 or box.layout.dense_bytes // panels % (8 * box.layout.swizzle) == 0)
        elif sum(atoms[d] * plane.strides[d].high for d in axes) > _LONGEST_OFFSET and load["tensor"].storage >= 0:
            return "a stride is too long for 32-bit offsets"
        elif divides(chunk_atoms, plane.atoms[inner]):  # each lane copies a chunk whole
            boxes.append(_regrouped(box, plane.dtype) if is_regrouped else box)
    reason = "the tile's rows don't start and end on the copy engine's boundaries"
    return min(boxes, key=lambda box: box.layout.dense_bytes) if boxes else reason
