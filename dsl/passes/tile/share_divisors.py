"""Divides a matmul's sums by way of the reciprocal, where many have one divisor, as in `acc / total[:, None]`.

A vendor's division branches for each element, and nothing is scheduled across a branch. This one has none, and rounds
correctly unless a sum or its quotient is under 2^-100, where the sum's own last bit is no better.
"""

from tilewright.core.dtypes import F32
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Dot, Map, is_map
from tilewright.ir.planned_ops import SharedDivision
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Block, Value
from tilewright.passes.plan import Plan


def share_divisors(launch: Launch, plan: Plan) -> None:
    divisions = [op for op in launch.body.find(Map) if op.function == "div"]
    if not (divisions and plan.target.shares_divisors and (sums := _sums(launch.body))):
        return
    edit = Rewriter(launch.body)
    for op in divisions:
        if op.operands[0] in sums and {*op.operands[1].axes} < {*op.operands[0].axes}:
            with edit.replacing(op) as build:
                build.effect(SharedDivision(), op.operands)


def _sums(body: Block) -> set[Value]:
    """Matmuls' results, and what they are scaled, added up and carried to."""
    found = {op.result for op in body.find(Dot) if op.result.dtype == F32}

    def visit(block: Block) -> None:
        for op in block.ops:
            for inner in op.blocks:
                visit(inner)
                found.update(x for x, value in zip(op.results, inner.yields, strict=True) if value in found)
            if is_map(op, "add", "sub", "mul", "div", "select") and found.intersection(op.operands):
                found.add(op.result)

    visit(body)
    return found
