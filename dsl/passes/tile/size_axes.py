"""Gives each axis the size of its tiles."""

import math

from tilewright.analysis.axes import axes_in, segments_along
from tilewright.analysis.matmuls import find_matmuls, fit_instruction, kind_of, orient, sizes_of, summed_sides
from tilewright.analysis.splits import summing_loop
from tilewright.analysis.whole_sizes import PADDED_SIDE, short_rows, whole_sizes
from tilewright.core.index import ceil_div
from tilewright.core.integers import power_of_two
from tilewright.ir.hardware import Kind
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Relabel, Sort
from tilewright.ir.tile import Axis, Op
from tilewright.passes.plan import Plan

_LARGEST_TILE = 2**17
_ROW_SHARE = 32  # elements a thread, of which three quarters are still whole accesses


def _size(axis: Axis) -> int:
    return axis.parent.size // axis.segment if axis.parent else axis.size


def _fits(launch: Launch, plan: Plan) -> dict[Op, tuple[Kind, int] | None]:
    """For each matmul that an instruction fits: its kind, and how many groups of warps share a later sum."""
    oriented = orient(find_matmuls(launch, plan.target), bool(plan.schedule.swap), plan.target)
    summed, fits = summed_sides(oriented.values(), launch), dict[Op, tuple[Kind, int] | None]()
    for matmul, (rows, columns) in oriented.items():
        kind, sizes = kind_of(rows, columns), (sizes_of(rows.axis), sizes_of(columns.axis), matmul.k.size)
        found = fit_instruction(plan.target, kind, launch.warps, *sizes, summed)
        fits[matmul.op] = found and (kind, found[1] ** summed[0] * found[2] ** summed[1])
    return fits


def _pad_for_warps(launch: Launch, plan: Plan) -> None:
    """Doubles a short whole side of a matmul that would leave a warp without an instruction."""
    for matmul, sides in orient(find_matmuls(launch, plan.target), bool(plan.schedule.swap), plan.target).items():
        for side in (x.axis for x in sides if x.axis and x.axis.whole and matmul.is_plain):
            while side.size < PADDED_SIDE and not _fits(launch, plan)[matmul.op]:
                side.size *= 2


def _trim(launch: Launch, plan: Plan) -> None:
    """Takes from whole axes the padding that these warps' instructions can do without."""
    # The blocks of these clusters take shares that are powers of two.
    if launch.cluster > 2 or (launch.split_k > 1 and summing_loop(launch.body)):
        return
    least = {axis: size for axis, size in whole_sizes(launch, plan.target).items() if size != power_of_two(size)}
    for size in dict.fromkeys(least.values()):
        padded, before = {axis: axis.size for axis in least if least[axis] == size}, _fits(launch, plan)
        for shorter in range(size, power_of_two(size), size & -size):
            for axis in padded:
                axis.size = shorter
            after = _fits(launch, plan)
            if all(
                (new := after.get(op)) and (not old or (new[0] == old[0] and new[1] <= old[1]))
                for op, old in before.items()
            ):
                break
        else:
            for axis in padded:
                axis.size = padded[axis]


def _trim_rows(launch: Launch, plan: Plan) -> None:
    """Unless a thread's share is so small that some warps would be left without one."""
    rows, shapes = short_rows(launch), {value.axes for value in launch.body.definitions()}
    largest = max((math.prod(map(_size, shape)) for shape in shapes if rows.keys() & shape), default=0)
    for axis in rows if largest >= _ROW_SHARE * launch.warps * plan.target.lanes else ():
        axis.size = rows[axis]


def size_axes(launch: Launch, plan: Plan) -> None:
    axes, segments = axes_in(launch.body), segments_along(launch.body.walk())
    for axis in axes:
        if axis.whole:
            axis.size = power_of_two(max(axis.extent.low, segments.get(axis, 1)))
        elif axis.is_scheduled:
            axis.size = plan.schedule.tiles[axis.name]
    for axis, length in segments.items():
        if axis.size % length or length != power_of_two(length):
            fact = f"A tile of {axis}={axis.size} can't be cut into blocks or segments of {length}."
            raise plan.refuse(fact, "Use segments that are a power of two, and a tile that is a multiple of them.")

    least = plan.target.instructions[0]
    for matmul, (rows, columns) in orient(
        find_matmuls(launch, plan.target), bool(plan.schedule.swap), plan.target
    ).items():
        for side, size in (rows.axis, least.rows), (columns.axis, least.columns), (matmul.k, least.k):
            if side and side.whole:
                side.size = max(side.size, size)
    if least.warps == 1:
        _pad_for_warps(launch, plan)

    renamed = [(*op.old, *op.new) for op in launch.body.find(Relabel) if len(op.old) == len(op.new)]
    within = [*renamed, *(pair[::-1] for pair in renamed), *((op.axis, op.new) for op in launch.body.find(Sort))]
    while short := [(outer, inner) for outer, inner in within if _size(outer) < _size(inner) <= _LARGEST_TILE]:
        for outer, inner in short:
            (outer.parent or outer).size = max(_size(outer), _size(inner)) * outer.segment
    for op in launch.body.find(Relabel):
        if math.prod(map(_size, op.old)) != math.prod(map(_size, op.new)):
            fact = f"A matmul or a segment pads a whole axis that the reshape at {op.location} needs as it is."
            raise plan.refuse(fact, f"Make its extent a multiple of {least.k}, and of every segment's length.")
    _trim(launch, plan)
    _trim_rows(launch, plan)
    for axis in axes:
        if axis.parent:
            axis.size, axis.extent = axis.parent.size // axis.segment, ceil_div(axis.parent.stop, axis.segment)

    for value, source in launch.body.definitions().items():
        if (elements := math.prod(axis.size for axis in value.axes)) > _LARGEST_TILE:
            sizes = ", ".join(f"`:` of {x.extent}" if x.whole else f"{x}={x.size}" for x in value.axes)
            fact = f"A tile of {sizes} ({source.location}) has {elements} elements; the limit is {_LARGEST_TILE}."
            if any(op.axis in value.axes and op.axis.size > _LARGEST_TILE for op in launch.body.find(Sort)):
                raise plan.refuse(fact, "Loop over tw.chunks, and take topk of tw.cat([best so far, the chunk], 1).")
            raise plan.refuse(fact, "Use smaller tiles, or a `tw.loop` in place of a whole axis.")
