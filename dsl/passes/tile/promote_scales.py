"""Moves a block scale out of a matmul, where one scale covers the tile's whole K and 16 bits can't hold it.

    dot(codes * scales[m, k], b)    becomes    dot(codes, b) * scales[m, first k of the tile]

The codes then reach the matrix unit as they are, and the scale meets the short sum in fp32.
"""

from tilewright.analysis.matmuls import Operand, find_matmuls
from tilewright.analysis.vectors import constancy
from tilewright.core.dtypes import F32
from tilewright.ir.tile import Axis, Builder, Op, Value
from tilewright.passes.plan import Launch, Plan


def promote_scales(launch: Launch, plan: Plan) -> None:
    definitions = launch.body.definitions()
    for matmul in (matmul for matmul in find_matmuls(launch, plan.target) if matmul.is_matrix):
        dot, k, factors = matmul.op, matmul.k, list[Value]()
        before, after = Builder([], dot.location), Builder([], dot.location)
        for side, operand in enumerate((matmul.left, matmul.right)):
            if _has_wide_scale(operand) and constancy(scales := definitions[operand.planes[1]]).get(k) == k.size:
                dot.operands[side] = operand.planes[0]
                dot.attrs["block"] = min(dot.attrs.get("block", 2**31), _scale_block(scales, k))
                first = Value(scales.result.dtype, tuple(axis for axis in scales.result.axes if axis is not k))
                before.add("first", scales.results, first, axis=k)
                factors = [before.cast(first, F32), *factors, *operand.factors]
        if factors:
            result, total = dot.result, Value(F32, dot.result.axes)
            dot.results = [total]
            for factor in factors:
                total = after.map("mul", total, factor)
            after.ops[-1].results = [result]
            block = next(block for block in launch.body.blocks() if dot in block.ops)
            at = block.ops.index(dot)
            block.ops[at : at + 1] = [*before.ops, dot, *after.ops]


def _has_wide_scale(operand: Operand) -> bool:
    return bool(operand.planes) and not operand.exact_in and operand.planes[0].dtype.bits <= 16


def _scale_block(load: Op, axis: Axis) -> int:
    return next(int(load["plane"].constancy(d)) for d, other in load.dimensions.items() if other is axis)
