"""Writes a matmul that has no rows or no columns as elementwise arithmetic and a reduction.

Such a matmul uses each element of its larger operand once, so it is bound by memory and by decoding, and a matrix
unit would only add a detour through shared memory. Where both operands are codes that the target can multiply as
they are, each block is summed exactly and scaled once.
"""

import math

from tilewright.analysis.matmuls import Matmul, find_matmuls
from tilewright.analysis.operands import Operand
from tilewright.core.dtypes import BF16, F16, F32
from tilewright.ir.launch import Launch
from tilewright.ir.planned_ops import Decode, DotCodes
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Value, joined_axes
from tilewright.passes.plan import Plan, Slow


def sum_in_threads(launch: Launch, plan: Plan) -> None:
    if matmuls := [matmul for matmul in find_matmuls(launch, plan.target) if not matmul.is_matrix]:
        edit = Rewriter(launch.body)
        for matmul in matmuls:
            if matmul.has_sides:
                plan.note(matmul.op, f"the matmul skips the matrix unit: {matmul.obstacle}", slow=Slow.NO_MATRIX_UNIT)
            with edit.replacing(matmul.op) as build:
                total, gain = _sum(matmul, build, plan)
                build.scale(total, matmul.factors, gain)


def _sum(matmul: Matmul, build: Builder, plan: Plan) -> tuple[Value, float]:
    """The sum, and how many times too large it is."""
    k = matmul.k
    small, large = sorted((matmul.left, matmul.right), key=lambda x: math.prod(axis.size for axis in x.value.axes))
    for dot in plan.target.code_dots:
        if all(x.planes and x.planes[0].dtype == dot.element and _is_packed(x, matmul) for x in (small, large)):
            segment = math.gcd(dot.longest_segment, *(x.loads[1].constancy[k] for x in (small, large)))
            if segment * dot.element.bits >= 32:
                plan.note(matmul.op, f"threads sum the matmul themselves, {segment} codes at a time, exactly")
                codes = [large.planes[0], small.planes[0]]
                sums = build.add(DotCodes(k, segment, dot.total), codes, Value(F32, joined_axes(codes)))
                scales = build.map("mul", *(build.cast(x.planes[1], F32) for x in (large, small)))
                return build.reduce(build.map("mul", sums, scales), k, "add", segment), dot.gain

    total = matmul.op.result.dtype
    plan.note(matmul.op, f"threads sum the matmul themselves, in {'fp32' if total == F32 else 'int32'}")
    values, gain = [], 1.0
    for operand in large, small:
        value = operand.value
        # A gain could make a product with a tiny bf16 or fp32 underflow.
        dtype = F16 if F16 in small.exact_in and F16 in large.exact_in else BF16
        decoder = operand.decoder(plan.target, dtype) if operand.planes else None
        if decoder:
            value = build.add(Decode(decoder), operand.planes, Value(decoder.dtype, value.axes, value.name))
        values.append(build.cast(value, total))
        gain *= decoder.gain if decoder else 1
    return build.reduce(build.map("mul", *values), k, "add"), gain


def _is_packed(operand: Operand, matmul: Matmul) -> bool:
    """Whether its words of codes run along K, from a word's edge."""
    codes, k = operand.loads[0], matmul.k
    along = [d for d, axis in codes.dimensions.items() if axis is k and codes.plane.atom.along(d)]
    return bool(along) and operand.is_contiguous(k) and len(operand.loads) == 2
