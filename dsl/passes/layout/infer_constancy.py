"""Finds the tiles whose aligned neighbours are equal, as in a scale block, so that a thread computes them once."""

from tilewright.ir.launch import Launch
from tilewright.passes.plan import Plan


def infer_constancy(launch: Launch, plan: Plan) -> None:
    for op in launch.body.walk():
        for result in op.results:
            result.constancy = op.infer_constancy()
