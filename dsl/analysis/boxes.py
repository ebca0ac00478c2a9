"""The geometry of copies between a plane and shared memory.

A copy engine moves a box of whole atoms whose rows start on a chunk boundary. The box is the tile itself where that
holds, and otherwise the aligned window around it: 128 elements of NVFP4 have 8 bytes of scales, so TMA copies 16.
Rows wider than the swizzle's span are cut into panels, which lie one after another.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.dtypes import DType
from tilewright.core.index import ZERO, divides
from tilewright.core.integers import cdiv
from tilewright.core.layouts import BIT, MAX_SWIZZLE, Digit, Layout, SharedLayout, packed, take, volume
from tilewright.ir.hardware import Box, CopyEngine
from tilewright.ir.ops import Access, Load, Store
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Axis, joined_axes
from tilewright.targets import Target
from tilewright.targets.engines import MISALIGNED

LEAST_SHIFT = 32  # rows, by which a tile may start inside an atom that it doesn't divide
_LEAST_ELEMENTS = 128  # that are worth a copy engine's while
_FEW_ROWS = 7  # too few for a swizzle's period
_WIDEST_PATTERN, _WIDEST_PADDED = 1024, 2**15  # panels
_BANK_BYTES, _LONGEST_INTERVAL = 256, 1024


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
        digits.append(Digit(axes[plane.inner], plane.granules[plane.inner], atoms, BIT, plane.atom_bytes * 8))
    return digits


def box_order(access: Access, box: Box) -> list[int]:
    """The plane's dimensions as they follow each other in a box: the contiguous one, the tile's others, the rest."""
    inner, tiled, bits = access.plane.inner, access.dimensions, box.layout.bits

    def stride(d: int) -> float:
        return bits.along(tiled[d])[-1].stride if d in tiled and box.atoms[d] > 1 else math.inf

    return sorted(range(len(access.index)), key=lambda d: (d != inner, d not in tiled, stride(d), -d))


def outermost(access: Access, box: Box) -> int:
    """The dimension along which a panel can be cut into pieces that each lie together."""
    _, second, *rest = box_order(access, box)
    return [second, *(d for d in rest if box.atoms[d] > 1)][-1]


def paddings(access: Access, box: Box) -> list[int]:
    """The intervals at which a load could pad its box, the cheapest first. Each matrix of a panel must start at one."""
    matrix = box.panel_bytes * box.atoms[box_order(access, box)[1]]
    return [every for every in (_LONGEST_INTERVAL >> i for i in range(6)) if matrix % every == 0]


def is_large(access: Access, *, any_rank: bool = False, merges: bool = False) -> bool:
    """Whether it plainly moves a matrix of data, or with `any_rank` a stack of them."""
    sizes = [axis.size for axis in access.dimensions.values()]
    is_plain = access.plane is access.tensor.data and (merges or not (isinstance(access, Store) and access.merge))
    has_rank = len(sizes) == len(access.accessed_axes) and (len(sizes) == 2 or (any_rank and len(sizes) > 2))
    return has_rank and is_plain and math.prod(sizes) >= _LEAST_ELEMENTS


def make_box(
    access: Access,
    atoms: Sequence[int],
    engine: CopyEngine,
    target: Target,
    chunk: int = 16,
    widest: int = MAX_SWIZZLE,
    order: Sequence[int] = (),
) -> Box:
    """A panel's rows count along the dimensions of `order` first, and then along the others, from the last."""
    plane, axes, inner = access.plane, access.dimensions, access.plane.inner
    row_bytes = atoms[inner] * plane.atom_bytes
    # An atom that spans rows has a pattern of its own. A single row needs none, and nor do a few rows of scales.
    rows = math.prod(atoms[d] for d in axes if d != inner)
    has_pattern = bool(set(plane.atom.axes) - {inner}) or rows <= (1 if plane is access.tensor.data else _FEW_ROWS)
    widest = _WIDEST_PADDED if target.pads_rows else _WIDEST_PATTERN if has_pattern else widest
    panel_bytes = math.gcd(row_bytes, widest)
    swizzle = 16 if has_pattern or target.pads_rows else max(panel_bytes, 16)
    outer = (d for d in dict.fromkeys((*order, *reversed(axes))) if d != inner and atoms[d] > 1)
    others = [Digit(axes[d], plane.granules[d], atoms[d], BIT, 1) for d in outer]
    layout = panelled(row_digits(plane, axes, atoms[inner]), others, plane.dtype, panel_bytes, swizzle)
    # A store can pad only each row. A load pads once a round of the banks, if each panel starts one.
    interval = panel_bytes if isinstance(access, Store) else min(max(panel_bytes, _BANK_BYTES), _LONGEST_INTERVAL)
    has_rows = panel_bytes > 16 and volume(others[:1]) * panel_bytes % interval == 0
    if target.pads_rows and has_rows and not has_pattern:
        layout = replace(layout, padded_every=interval)
    return Box(engine, tuple(atoms), chunk, panel_bytes, row_bytes // panel_bytes, layout)


def overhangs(load: Access, axis: Axis) -> bool:
    """Whether a copy engine would bring other than zeros from past the edge of `axis`: more rows, or padding."""
    if isinstance(load, Load) and load.window and load.window.axis is axis:
        return False
    plane = load.plane
    if axis in joined_axes(load.positions):
        return not divides(axis.size, axis.stop - axis.start)
    for d in (d for d, other in load.dimensions.items() if other is axis):
        is_padded = plane.granules[d] > plane.constancy(d) * (2 if plane.dtype.bits == 4 else 1)
        has_offset = load.index[d].offset is not None  # and so may reach the padding from inside the axis
        has_edge = not divides(axis.size, axis.stop - axis.start)
        if axis.stops_short or (has_offset and has_edge):
            return True
        may_pass = has_offset or has_edge or not axis.bounds
        return is_padded and may_pass and not divides(plane.granules[d], plane.shape[d])
    return False


def find_box(
    access: Access,
    summed: list[Axis],
    engine: CopyEngine,
    target: Target,
    widest: int = MAX_SWIZZLE,
    order: Sequence[int] = (),
) -> Box | str:
    """The smallest box that holds a tile, with zeros past the `summed` axes; or why the engine has none."""
    if reason := engine.obstacle(access):
        return reason
    if axis := next((axis for axis in summed if overhangs(access, axis)), None):
        return f"what follows the end of {axis} in memory must not be summed"

    plane, reason, boxes = access.plane, MISALIGNED, list[Box]()
    for chunk in engine.chunk_sizes(access):
        atoms = [1] * len(plane.shape)
        for d, axis in access.dimensions.items():
            if access.gathered and axis is access.gathered.axis:
                atoms[d] = axis.size
                continue
            unit = plane.granules[d] * (max(1, chunk // plane.atom_bytes) if d == plane.inner else 1)
            window, first = max(unit, axis.size), axis.start + (access.index[d].offset or ZERO)
            aligned = window % unit == window % axis.size == 0 and divides(min(unit, axis.size), first)
            atoms[d] = window // plane.granules[d] if aligned else 0
            if not aligned and d != plane.inner and (step := math.gcd(unit, axis.size, first.multiple)) >= LEAST_SHIFT:
                atoms[d] = cdiv(axis.size + unit - step, unit)
        made = make_box(access, atoms, engine, target, chunk, widest, order) if all(atoms) else None
        box = engine.fit(access, made) if made else reason
        if isinstance(box, str):
            reason = box
        else:
            boxes.append(box)
    return min(boxes, key=lambda box: box.layout.dense_bytes) if boxes else reason
