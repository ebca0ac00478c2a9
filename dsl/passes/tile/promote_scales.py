"""Moves a block scale out of a matmul, where one scale covers the tile's whole K and 16 bits can't hold it.

    dot(codes * scales[m, k], b)    becomes    dot(codes, b) * scales[m, first k of the tile]

The codes then reach the matrix unit as they are, and the scale meets the short sum in fp32. Integer codes come in short
blocks, and a tile of so few bytes would be slow to copy. So their tile may have several blocks: the matmul then takes
the scales as further operands, and sums each block apart.
"""

import math

from tilewright.analysis.matmuls import Matmul, find_matmuls
from tilewright.analysis.operands import Operand
from tilewright.core.dtypes import F32, I32
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Dot, Load, is_zero
from tilewright.ir.planned_ops import Decode, First
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Axis, Op, Value
from tilewright.passes.plan import Plan
from tilewright.targets import Target


def promote_scales(launch: Launch, plan: Plan) -> None:
    for matmul in (matmul for matmul in find_matmuls(launch, plan.target) if matmul.is_matrix):
        edit, k, pair = Rewriter(launch.body), matmul.k, (matmul.left, matmul.right)
        has_integers = any(x.planes and isinstance(edit.definitions.get(x.planes[0]), Decode) for x in pair)
        step = _shortest_block(k, plan.target) if has_integers else k.size
        if promoted := {side: load for side, x in enumerate(pair) if (load := _wide_scales(x, k, step))}:
            with edit.replacing(matmul.op) as build:
                _promote(matmul, promoted, edit.definitions, build)


def _promote(matmul: Matmul, promoted: dict[int, Load], definitions: dict[Value, Op], build: Builder) -> None:
    k, pair, axes = matmul.k, (matmul.left, matmul.right), matmul.op.result.axes
    operands = [pair[side].planes[0] if side in promoted else x for side, x in enumerate(matmul.op.operands)]
    factors = [factor for side in promoted for factor in pair[side].factors]
    if (block := math.gcd(*(load.constancy[k] for load in promoted.values()))) < k.size:
        scales = [build.cast(load.result, F32) for load in promoted.values()]
        build.scale(build.add(Dot(k, scale_block=block), [*operands, *scales], Value(F32, axes)), factors)
        return
    for load in promoted.values():
        others = tuple(axis for axis in load.result.axes if axis is not k)
        factors.insert(0, build.cast(build.add(First(k), [load.result], Value(load.result.dtype, others)), F32))
    block = min(x.plane.constancy(d) for x in promoted.values() for d in x.dimensions if x.dimensions[d] is k)
    codes = [x for x in (_bytes_of(operand, definitions) for operand in operands) if x]
    operands, dtype = (codes, I32) if len(codes) == 2 else (operands, F32)
    build.scale(build.cast(build.add(Dot(k, scale_block=block), operands, Value(dtype, axes)), F32), factors)


def _shortest_block(k: Axis, target: Target) -> int:
    """That a matmul can sum apart. Threads can't reach tensor memory between two of its instructions."""
    return k.size if target.tensor_columns else math.gcd(k.size, target.instructions[0].k)


def _wide_scales(operand: Operand, k: Axis, step: int) -> Load | None:
    if not operand.planes or operand.exact_in:
        return None
    load = next(x for x in operand.loads if x.result is operand.planes[1])
    return load if k in load.constancy and load.constancy[k] % step == 0 else None


def _bytes_of(value: Value, definitions: dict[Value, Op]) -> Value | None:
    """Its codes, if they are bytes with no zero point."""
    op = definitions.get(value)
    is_plain = isinstance(op, Decode) and op.operands[1].dtype == I32 and is_zero(definitions[op.operands[1]])
    return op.operands[0] if op and is_plain and op.operands[0].dtype.bits == 8 else None
