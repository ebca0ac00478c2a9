"""Gives each axis the size of its tiles."""

import math

from tilewright.analysis.axes import axes_in, segments_along
from tilewright.analysis.matmuls import find_matmuls, orient
from tilewright.core.index import ceil_div
from tilewright.core.integers import power_of_two
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Relabel, Sort
from tilewright.ir.tile import Axis
from tilewright.passes.plan import Plan

_LARGEST_TILE = 2**17


def _size(axis: Axis) -> int:
    return axis.parent.size // axis.segment if axis.parent else axis.size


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
    for matmul, (rows, columns) in orient(find_matmuls(launch, plan.target), bool(plan.schedule.swap)).items():
        for side, size in (rows.axis, least.rows), (columns.axis, least.k), (matmul.k, least.k):
            if side and side.whole:
                side.size = max(side.size, size)

    renamed = [(*op.old, *op.new) for op in launch.body.find(Relabel) if len(op.old) == len(op.new)]
    within = [*renamed, *(pair[::-1] for pair in renamed), *((op.axis, op.new) for op in launch.body.find(Sort))]
    while short := [(outer, inner) for outer, inner in within if _size(outer) < _size(inner) <= _LARGEST_TILE]:
        for outer, inner in short:
            (outer.parent or outer).size = max(_size(outer), _size(inner)) * outer.segment
    for op in launch.body.find(Relabel):
        if math.prod(map(_size, op.old)) != math.prod(map(_size, op.new)):
            fact = f"A matmul or a segment pads a whole axis that the reshape at {op.location} needs as it is."
            raise plan.refuse(fact, f"Make its extent a multiple of {least.k}, and of every segment's length.")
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
