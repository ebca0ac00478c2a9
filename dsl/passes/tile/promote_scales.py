"""Moves a block scale out of a matmul, where one scale covers the tile's whole K and 16 bits can't hold it.

    dot(codes * scales[m, k], b)    becomes    dot(codes, b) * scales[m, first k of the tile]

The codes then reach the matrix unit as they are, and the scale meets the short sum in fp32.
"""

from tilewright.analysis.matmuls import find_matmuls
from tilewright.analysis.operands import Operand
from tilewright.core.dtypes import F32
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Dot, Load
from tilewright.ir.planned_ops import First
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Axis, Value
from tilewright.passes.plan import Plan


def promote_scales(launch: Launch, plan: Plan) -> None:
    for matmul in (matmul for matmul in find_matmuls(launch, plan.target) if matmul.is_matrix):
        dot, k, pair = matmul.op, matmul.k, (matmul.left, matmul.right)
        if not (promoted := {side: load for side, x in enumerate(pair) if (load := _wide_scales(x, k))}):
            continue
        operands, factors = list(dot.operands), list[Value]()
        with Rewriter(launch.body).replacing(dot) as build:
            for side in promoted:
                operands[side], scales = pair[side].planes
                first = build.add(First(k), [scales], Value(scales.dtype, tuple(x for x in scales.axes if x is not k)))
                factors = [build.cast(first, F32), *factors, *pair[side].factors]
            block = min(x.plane.constancy(d) for x in promoted.values() for d in x.dimensions if x.dimensions[d] is k)
            build.scale(build.add(Dot(k, scale_block=block), operands, Value(F32, dot.result.axes)), factors)


def _wide_scales(operand: Operand, k: Axis) -> Load | None:
    if not operand.planes or operand.exact_in or operand.planes[0].dtype.bits > 16:
        return None
    return next((x for x in operand.loads if x.result is operand.planes[1] and x.constancy.get(k) == k.size), None)
