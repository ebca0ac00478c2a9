"""Divides a matmul's sums by way of the reciprocal, where many have one divisor, as in `acc / total[:, None]`.

A vendor's division branches for each element, and nothing is scheduled across a branch. This one has none, and rounds
correctly unless a sum or its quotient is under 2^-100, where the sum's own last bit is no better.
"""

from tilewright.analysis.dependences import matmul_sums
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Map
from tilewright.ir.planned_ops import Intrinsic
from tilewright.ir.rewrite import Rewriter
from tilewright.passes.plan import Plan


def share_divisors(launch: Launch, plan: Plan) -> None:
    divisions = [op for op in launch.body.find(Map) if op.function == "div"]
    if not (divisions and plan.target.has_shortcuts and (sums := matmul_sums(launch.body))):
        return
    edit = Rewriter(launch.body)
    for op in divisions:
        if op.operands[0] in sums and {*op.operands[1].axes} < {*op.operands[0].axes}:
            with edit.replacing(op) as build:
                build.effect(Intrinsic("div", "shared_div"), op.operands)
