"""Sends results out through shared memory and the copy engine, so that they leave in whole rows.

Where the engine has a role, that is for a matmul's 16-bit results. Each warp writes a part of its own tile with
`store_matrix` and hands it over, so no warp waits for another. Elsewhere the block hands over any large tile, whole.
Whatever doesn't qualify, such as the last tile of a ragged group, is stored straight from registers.
"""

import math
from typing import NamedTuple

from tilewright.analysis.boxes import Box, fetch_box, make_box, obstacle
from tilewright.core.index import ZERO, divides
from tilewright.core.layouts import LANE, REG, WARP, Layout, take, volume
from tilewright.ir.tile import Op
from tilewright.passes.plan import Launch, Plan
from tilewright.targets import Target

PART_REGISTERS = 32
_LEAST_ELEMENTS = 128
_TOUCHED_AGAIN = "the kernel touches it again"


class Staging(NamedTuple):
    part: Layout  # what is handed over at once
    box: Box


def has_core_matrices(layout: Layout) -> bool:
    """Whether each pair of registers makes up an 8 x 8 matrix across a warp, as ldmatrix and stmatrix need."""
    pair, lanes = take(layout.of(REG), 2)[0], layout.of(LANE)
    return (
        [(d.weight, d.extent) for d in (*pair, *lanes)] == [(1, 2), (2, 4), (1, 8)]
        and pair[0].axis is lanes[0].axis is not lanes[1].axis
        and len(layout.axes) == 2
    )


def stage_stores(launch: Launch, plan: Plan) -> None:
    target = plan.target
    for store in launch.body.find("store") if target.engine.moves_boxes else ():
        layout = store["layout"]
        is_matmul = has_core_matrices(layout) and volume(layout.of(WARP)) == launch.warps
        if not (is_matmul and store["plane"].dtype.bits == 16 if target.engine.has_role else is_large(store)):
            continue
        staging = obstacle(store, target) or (_by_warps if target.engine.has_role else _by_block)(store, launch, target)
        if isinstance(staging, str):
            plan.note(store, f"{store['plane']} is stored straight from registers: {staging}", slow=True)
        else:
            store.attrs["staging"], store.attrs["box"] = staging


def is_large(access: Op) -> bool:
    """Whether it plainly moves a matrix of data that is worth a copy engine's while."""
    sizes = [axis.size for axis in access.dimensions.values()]
    is_matrix = len(sizes) == len(access.accessed_axes) == 2
    is_plain = access["plane"] is access["tensor"].data and not access.attrs.get("merge")
    return is_matrix and is_plain and math.prod(sizes) >= _LEAST_ELEMENTS


def _by_warps(store: Op, launch: Launch, target: Target) -> Staging | str:
    plane, layout, axes = store["plane"], store["layout"], store.dimensions
    inner = store["index"][plane.contiguous]
    edges = plane.shape[plane.contiguous], inner.axis.start + (inner.offset or ZERO)
    if not all(divides(16, edge * plane.atom_bytes) for edge in edges):
        return "its rows don't start and end on multiples of 16 bytes"
    if _is_touched_again(store, launch):
        return _TOUCHED_AGAIN
    count = PART_REGISTERS
    while not _is_dense(part := Layout([*layout.of(LANE), *take(layout.of(REG), count)[0]])):
        count //= 2
    atoms = tuple(part.span(axes[d]) if d in axes else 1 for d in range(len(store["index"])))
    return Staging(part, make_box(store, atoms, target))


def _by_block(store: Op, launch: Launch, target: Target) -> Staging | str:
    plane, box = store["plane"], fetch_box(store, [], target)
    # A barrier there waits for no load, so even an earlier one could see the store.
    if _is_touched_again(store, launch) or any(op.may_overlap(store) for op in launch.body.find("load")):
        return _TOUCHED_AGAIN
    if isinstance(box, str):
        return box
    is_window = any(box.atoms[d] * plane.granules[d] > axis.size for d, axis in store.dimensions.items())
    if is_window or set(plane.atom.axes) - {plane.contiguous}:
        return "the copy engine would write more than its elements"
    return Staging(store["layout"], box)


def _is_dense(part: Layout) -> bool:
    return all(part.span(axis) == volume(part.along(axis)) for axis in part.axes)


def _is_touched_again(store: Op, launch: Launch) -> bool:
    accesses = [op for op in launch.body.find("load", "store") if op is store or op.may_overlap(store)]
    loops = [loop for loop in launch.body.find("loop") if store in loop.walk()]
    moves = {entry.axis for entry in store["index"]}
    repeats = any(loop["axis"] not in moves or len(set(accesses) & set(loop.walk())) > 1 for loop in loops)
    return repeats or accesses[-1] is not store or any(op.kind == "store" for op in accesses[:-1])
