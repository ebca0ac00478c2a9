"""Computes `exp2` of a matmul's sums as the square of the chip's own power of half of them.

The chips' instructions flush subnormal results, and testing each element for that costs more than the power does. A
root is never subnormal where its square matters, and the halving folds into the scale. This is as accurate as `exp2` is
promised to be, but an odd power of two may be an ulp off. So it is kept to sums, whose own last bit is no better.
"""

import os

from tilewright.analysis.dependences import matmul_sums
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Map, is_map
from tilewright.ir.planned_ops import FlushedExp2
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan


def square_powers(launch: Launch, plan: Plan) -> None:
    powers = [op for op in launch.body.find(Map) if op.function == "exp2" and len(op.result.axes) > 1]
    if not (powers and (sums := matmul_sums(launch.body))) or os.environ.get("NOSQ"):
        return
    edit = Rewriter(launch.body)
    for op in (op for op in powers if op.operands[0] in sums):
        with edit.replacing(op) as build:
            half = _halved(op.operands[0], edit, build)
            root = build.map(FlushedExp2(), half) if not os.environ.get("FTZ") else None
            build.map("mul", root, root) if root else build.map(FlushedExp2(), op.operands[0])


def _halved(value: Value, edit: Rewriter, build: Builder) -> Value:
    """Through sums and factors, to operands that have fewer elements. That is exact."""
    op = edit.definitions.get(value)
    if len(value.axes) > 1 and len(edit.users[value]) == 1:
        if is_map(op, "add", "sub") and any(len(x.axes) < len(value.axes) for x in op.operands):
            return build.map(op.function, *(_halved(x, edit, build) for x in op.operands))
        if is_map(op, "mul"):
            factor, other = sorted(op.operands, key=lambda x: len(x.axes))
            return build.map("mul", other, _halved(factor, edit, build))
    return build.map("mul", value, 0.5)
