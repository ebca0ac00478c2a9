"""Finds the tiles whose aligned neighbours are equal, as in a scale block, so that a thread computes them once.

Positions become such a tile when they are shifted right.
"""

from tilewright.analysis.runs import find_runs
from tilewright.ir.launch import Launch
from tilewright.ir.ops import is_map
from tilewright.ir.tile import joined_axes
from tilewright.passes.plan import Plan


def infer_constancy(launch: Launch, plan: Plan) -> None:
    ops = launch.body.walk()
    runs = {axis: find_runs(ops, axis) for axis in joined_axes(op.result for op in ops if is_map(op, "shr"))}
    for op in ops:
        for result in op.results:
            result.constancy = op.infer_constancy()
        for axis in op.result.axes if is_map(op, "shr") else ():
            op.result.constancy[axis] = max(op.result.constancy[axis], runs[axis][op.result].length)
