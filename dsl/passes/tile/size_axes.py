"""Gives each axis the size of its tiles."""

import math
from collections.abc import Iterable

from tilewright.analysis.matmuls import find_matmuls, orient
from tilewright.core.index import ceil_div
from tilewright.ir.tile import Axis, Block, Op
from tilewright.passes.plan import Launch, Plan

_LARGEST_TILE = 2**17


def axes_in(body: Block) -> list[Axis]:
    named = [axis for op in body.find("grid") for axis in op["axes"]] + [op["axis"] for op in body.find("loop")]
    named += [axis for op in body.walk() for value in op.results for axis in value.axes]
    return list(dict.fromkeys([*named, *(axis for op in body.find("store") for axis in op.accessed_axes)]))


def is_scheduled(axis: Axis) -> bool:
    return not (axis.each or axis.whole or axis.parent)


def power_of_two(extent: int) -> int:
    """The least one that covers `extent`."""
    return 1 << max(extent - 1, 0).bit_length()


def runs_along(ops: Iterable[Op]) -> dict[Axis, int]:
    """For the axes that are cut into blocks or runs, what a tile's size must be a multiple of."""
    runs: dict[Axis, int] = {}
    for op in ops:
        cuts = [(axis.parent, axis.run) for value in op.results for axis in value.axes if axis.parent]
        for axis, run in [*cuts, (op["axis"], op["run"])] if op.kind == "blockmax" else cuts:
            runs[axis] = math.lcm(runs.get(axis, 1), run)
    return runs


def size_axes(launch: Launch, plan: Plan) -> None:
    axes, runs = axes_in(launch.body), runs_along(launch.body.walk())
    for axis in axes:
        if axis.whole:
            axis.size = power_of_two(max(axis.extent.low, runs.get(axis, 1)))
        elif is_scheduled(axis):
            axis.size = plan.schedule.tiles[axis.name]
    for axis, run in runs.items():
        if axis.size % run or run != power_of_two(run):
            fact = f"A tile of {axis}={axis.size} can't be cut into blocks or runs of {run}."
            raise plan.refuse(fact, "Use runs that are a power of two, and a tile that is a multiple of them.")

    least = plan.target.instructions[0]
    for matmul, (rows, columns) in orient(find_matmuls(launch, plan.target), bool(plan.schedule.swap)).items():
        for side, size in (rows.axis, least.rows), (columns.axis, least.k), (matmul.k, least.k):
            if side and side.whole:
                side.size = max(side.size, size)

    renamed = [(*op["old"], *op["new"]) for op in launch.body.find("relabel") if len(op["old"]) == len(op["new"])]
    while uneven := [(old, new) for old, new in renamed if old.size != new.size]:
        for old, new in uneven:
            old.size = new.size = max(old.size, new.size)
    for op in launch.body.find("relabel"):
        before, after = (
            math.prod(x.parent.size // x.run if x.parent else x.size for x in op[key]) for key in ("old", "new")
        )
        if before != after:
            fact = f"A matmul pads a whole axis that the reshape at {op.location} needs as it is."
            raise plan.refuse(fact, f"Make its extent a multiple of {least.k}.")
    for axis in axes:
        if axis.parent:
            axis.size, axis.extent = axis.parent.size // axis.run, ceil_div(axis.parent.stop, axis.run)

    for value, op in launch.body.definitions().items():
        if (elements := math.prod(axis.size for axis in value.axes)) > _LARGEST_TILE:
            sizes = ", ".join(f"`:` of {x.extent}" if x.whole else f"{x}={x.size}" for x in value.axes)
            fact = f"A tile of {sizes} ({op.location}) has {elements} elements; the limit is {_LARGEST_TILE}."
            raise plan.refuse(fact, "Use smaller tiles, or a `tw.loop` in place of a whole axis.")
