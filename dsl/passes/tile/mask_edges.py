"""Keeps what lies past an extent out of sums, by replacing it with the neutral element.

Both operands of a matmul are masked, since zero times NaN is NaN. No mask is needed where the tiles divide the
extent, or where the operand comes straight from a load, which gives zeros. Nothing else can observe an element past
an edge, so afterwards such elements may hold anything.
"""

import math

from tilewright.analysis.boxes import overhangs
from tilewright.analysis.matmuls import find_matmuls
from tilewright.core.dtypes import F32
from tilewright.core.index import ZERO, divides
from tilewright.ir.tile import Axis, Builder, Op, Value
from tilewright.passes.plan import Launch, Plan


def _has_edge(op: Op) -> bool:
    """A whole axis has its one tile even if it is empty."""
    length = op["axis"].stop - op["axis"].start
    return length == ZERO or not divides(op.attrs.get("run", op["axis"].size), length)


def neutral(function: str, value: Value) -> float:
    if function == "add":
        return 0.0 if value.dtype.is_float else 0
    if function == "max_nan":
        return -math.inf
    if value.dtype.is_float:
        return math.nan  # max and min skip it, and a range of nothing but NaN stays NaN
    limit = 1 << value.dtype.bits - 1
    return -limit if function == "max" else limit - 1


def mask_edges(launch: Launch, plan: Plan) -> None:
    definitions = launch.body.definitions()
    multiplied = {matmul.op for matmul in find_matmuls(launch, plan.target) if matmul.is_matrix}

    def is_zero_past(value: Value, total: Op) -> bool:
        source, axis = definitions.get(value), total["axis"]
        if source is None or axis not in value.axes:
            return False
        if source.kind == "blockmax" and source["axis"] is axis:
            return False
        if source.kind == "load":
            # A load for a matmul may become a fetch, which is made to honour only that matmul's k.
            return total in multiplied or not multiplied or not overhangs(source, axis)
        # Past the edge, a scale is zero too, or is that of the block which straddles it.
        is_scaled = bool(source.attrs.get("after_sum")) and total.kind == "dot"
        keeps_zero = is_scaled or source.kind in ("cast", "decode", "blockmax") or source.attrs.get("function") == "abs"
        planes = source.operands[:1] if is_scaled else source.operands
        return keeps_zero and all(is_zero_past(plane, total) for plane in planes)

    for block in launch.body.blocks():
        ops, block.ops = block.ops, []
        for op in ops:
            if op.kind in ("dot", "blockmax", "reduce") and _has_edge(op):
                function, build = op.attrs.get("function", "add"), Builder(block.ops, op.location)
                for i, operand in enumerate(op.operands):
                    if (function != "add" and op.kind != "blockmax") or not is_zero_past(operand, op):
                        op.operands[i] = _masked(operand, op["axis"], function, build, definitions)
            block.ops.append(op)


def _masked(value: Value, axis: Axis, function: str, build: Builder, definitions: dict[Value, Op]) -> Value:
    op = definitions.get(value)
    is_rounded = op and op.kind == "cast" and op.operands[0].dtype == F32 and axis in op.operands[0].axes
    source = op.operands[0] if op and is_rounded and value.dtype.is_float else value
    widened = build.cast(source, F32) if value.dtype.is_float else value
    inside = build.map("lt", build.index(axis), build.scalar(axis.stop))
    build.ops[-1].attrs["edge"] = axis
    filler = neutral(function, value)
    if axis.extent == ZERO and math.isnan(filler):
        filler = -math.inf if function == "max" else math.inf
    masked = build.map("select", inside, widened, build.constant(filler, widened.dtype))
    build.ops[-1].attrs["masks"] = function
    return build.cast(masked, value.dtype)
