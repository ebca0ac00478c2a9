"""Keeps what lies past an extent out of sums, by replacing it with the neutral element.

Both operands of a matmul are masked, since zero times NaN is NaN. No mask is needed where the tiles divide the
extent, or where the operand comes straight from a load, which gives zeros. Nothing else can observe an element past
an edge, so afterwards such elements may hold anything.
"""

import math

from tilewright.analysis.boxes import overhangs
from tilewright.analysis.matmuls import find_matmuls
from tilewright.analysis.windows import clearable_loads
from tilewright.core.dtypes import F32, I32, MEMORY_TYPES
from tilewright.core.index import ZERO, divides
from tilewright.ir.launch import Launch
from tilewright.ir.ops import (
    BlockMax,
    Cast,
    Constant,
    Dot,
    GlobalScale,
    Index,
    InRange,
    Load,
    Reduction,
    Window,
    is_map,
)
from tilewright.ir.planned_ops import Decode, Mask
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Axis, Op, Value
from tilewright.passes.plan import Plan


def _has_edge(op: Reduction) -> bool:
    """A whole axis has its one tile even if it is empty."""
    length = op.axis.stop - op.axis.start
    return length == ZERO or not divides(op.span, length)


def mask_edges(launch: Launch, plan: Plan) -> None:
    edit, multiplied = Rewriter(launch.body), {x.op for x in find_matmuls(launch, plan.target) if x.is_matrix}
    definitions, masks = dict(edit.definitions), dict[Value, Value]()  # each with the tile that it masks

    def is_zero_past(value: Value, total: Reduction) -> bool:
        source, axis = definitions.get(value), total.axis
        if value in masks:
            return is_zero_past(masks[value], total)
        if source is None or axis not in value.axes or (isinstance(source, BlockMax) and source.axis is axis):
            return False
        if isinstance(source, Load):
            # A load for a matmul may go to a copy engine, which is made to honour only that matmul's K.
            return total in multiplied or not multiplied or not overhangs(source, axis)
        # Past the edge, a scale is zero too, or is that of the block which straddles it.
        is_scaled = isinstance(source, GlobalScale) and isinstance(total, Dot)
        # `expand_formats` sees to it that a zero point which lies past the edge is zero, or has a scale of zero.
        is_centered = isinstance(source, Decode) and source.operands[1].dtype == I32
        planes = source.operands[:1] if is_scaled or is_centered else source.operands
        keeps_zero = is_scaled or isinstance(source, Cast | Decode | BlockMax) or is_map(source, "abs")
        return keeps_zero and all(is_zero_past(plane, total) for plane in planes)

    def is_masked(value: Value, total: Reduction) -> bool:
        """Whether each row's own stop has done it, which lies no further on than the axis's."""
        if value in masks:
            return is_masked(masks[value], total)
        source = definitions.get(value)
        while isinstance(source, Cast) and source.operands[0].dtype.is_float and value.dtype.is_float:
            source = definitions.get(source.operands[0])
        if not is_map(source, "select") or not isinstance(filler := definitions.get(source.operands[2]), Constant):
            return False
        both = definitions.get(source.operands[0])
        tests = map(definitions.get, both.operands) if is_map(both, "and") else [both]
        stops = (x for x in tests if isinstance(x, InRange) and x.edge is total.axis and x.function == "lt")
        is_neutral = repr(float(filler.value)) == repr(float(total.neutral))
        return is_neutral and any(isinstance(definitions.get(x.operands[0]), Index) for x in stops)

    def factors(value: Value, axis: Axis) -> list[Load]:
        """The loads that can be cleared. If they are only factors, that lets them be copied, and the mask stays."""
        source = edit.definitions.get(value)
        parts = source.operands if isinstance(source, Cast) or is_map(source, "mul") else []
        found = clearable_loads(value, axis, edit, plan.target)
        return found or [load for x in parts if axis in x.axes for load in factors(x, axis)]

    for op in filter(_has_edge, launch.body.find(Reduction)):
        operands = op.operands if op in multiplied else []
        for load in [load for x in operands for load in factors(x, op.axis)]:
            if overhangs(load, op.axis):
                load.window = Window(op.axis, op.axis.start, op.axis.stop)
        ignores_zero = op.function == "add" or isinstance(op, BlockMax)
        unknown = [x for x in op.operands if not ((ignores_zero and is_zero_past(x, op)) or is_masked(x, op))]
        for value in dict.fromkeys(unknown):
            # Other matmuls may as well take the masked tile, so that it is rounded and held only once.
            users, source = list(edit.users[value]), edit.definitions.get(value)
            is_only_multiplied = len(users) > 1 and all(isinstance(x, Dot) for x in users)
            is_common = is_only_multiplied and isinstance(source, Cast) and op.axis in value.axes
            with edit.after(source) if source and is_common else edit.before(op) as build:
                masked = _masked(value, op, build, edit.definitions)
            masks[masked] = value
            for user in (x for x in users if isinstance(x, Op) and (is_common or x is op)):
                edit.set_operands(user, [masked if x is value else x for x in user.operands])


def _masked(value: Value, total: Reduction, build: Builder, definitions: dict[Value, Op]) -> Value:
    op, axis, source = definitions.get(value), total.axis, value
    if isinstance(op, Cast) and value.dtype.is_float and op.operands[0].dtype == F32 and axis in op.operands[0].axes:
        source = op.operands[0]
    widened = build.cast(source, F32 if value.dtype.is_float else MEMORY_TYPES.get(value.dtype, value.dtype))
    inside = build.map(InRange(edge=axis), build.index(axis), build.scalar(axis.stop))
    filler = total.neutral
    if axis.extent == ZERO and math.isnan(filler):
        filler = -math.inf if total.function == "max" else math.inf
    masked = build.map(Mask(reduction=total.function), inside, widened, build.constant(filler, widened.dtype))
    return build.cast(masked, value.dtype)
