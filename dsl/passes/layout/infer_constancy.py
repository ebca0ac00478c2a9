"""Finds the tiles that are constant on runs, such as a block's scale, so that a thread computes each run's once."""

import math

from tilewright.analysis.vectors import constancy
from tilewright.passes.plan import Launch, Plan


def infer_constancy(launch: Launch, plan: Plan) -> None:
    fetches = {op.result: op for op in launch.body.find("fetch")}
    for op in launch.body.walk():
        if op.kind in ("map", "cast", "constant", "first"):
            op.result.constancy = {
                axis: math.gcd(axis.size, *(x.constancy.get(axis, 1) for x in op.operands if axis in x.axes))
                for axis in op.result.axes
            }
        elif op.kind in ("blockmax", "index", "code_dot") and "run" in op.attrs:
            inherited = op.operands[0].constancy if op.kind == "blockmax" else {}
            is_aligned = op["axis"].start.multiple % op["run"] == 0 and op["axis"].size % op["run"] == 0
            op.result.constancy = {**inherited, op["axis"]: op["run"] if is_aligned else 1}
        elif op.kind == "load" or (op.kind == "read" and op.operands[0] in fetches):
            op.result.constancy = constancy(op if op.kind == "load" else fetches[op.operands[0]])
