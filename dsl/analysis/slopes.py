"""Whether an integer only rises or only falls along an axis, and how a loop's length goes along a grid's axis."""

from collections.abc import Mapping
from functools import cache

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.known_ahead import scalars_known_ahead
from tilewright.core.dtypes import I32, I64
from tilewright.core.index import Expr, variables
from tilewright.ir.launch import Launch, Ranking
from tilewright.ir.ops import Access, Bind, Cast, Constant, Grid, Index, Load, Loop, Map, Pick, Scalar, Source, is_map
from tilewright.ir.planned_ops import Mma, Origin
from tilewright.ir.tile import Axis, Op, Value

_SIGNS = {"add": (1, 1), "sub": (1, -1), "min": (1, 1), "max": (1, 1), "neg": (-1,)}
_EITHER = 2  # a slope of which only the sign's being fixed is known


def slope(value: Value, axis: Axis, definitions: Mapping[Value, Op]) -> int | None:
    """1 if it never falls, -1 if it never rises, 0 if it is constant, and None if unknown.

    A tile goes along its own elements, and a scalar from one tile of the axis to the next.
    """

    @cache
    def of(x: Value) -> int | None:
        op = definitions.get(x)
        if (value.axes and not x.axes) or isinstance(op, Source):
            return int(isinstance(op, Index | Origin) and op.axis is axis and bool(x.axes) == bool(value.axes))
        slopes = [*map(of, op.operands)] if op else [None]
        if not op or None in slopes or op.blocks or axis in op.named_axes:
            return None
        if not any(slopes) and not x.axes:
            return 0
        if x.dtype not in (I32, I64) or not (isinstance(op, Cast) or is_map(op, *_SIGNS, "mul", "floordiv", "shr")):
            return None
        return _joined(op, [own or 0 for own in slopes], definitions) if isinstance(op, Map) else slopes[0]

    return of(value)


def _joined(op: Map, slopes: list[int], definitions: Mapping[Value, Op]) -> int | None:
    if op.function == "shr":
        return None if slopes[1] else slopes[0]
    if op.function in ("mul", "floordiv"):
        factor = definitions.get(op.operands[not slopes[1]])
        sign = (1 if factor.value >= 0 else -1) if isinstance(factor, Constant) else _EITHER
        is_scaled = not slopes[1] or (op.function == "mul" and not slopes[0])
        return sign * (slopes[0] or slopes[1]) if is_scaled else None
    first, *others = [own * sign for own, sign in zip(slopes, _SIGNS[op.function], strict=True) if own] or [0]
    return first if not others or (others == [first] and abs(first) == 1) else None


def find_ranking(grid: Grid, launch: Launch) -> Ranking | None:
    """Where a loop's length is loaded, as that of each sequence is: the last `each` axis that chooses it."""
    (body,), known = grid.blocks, scalars_known_ahead(launch)
    graph, binds = Dependences(body), {op.var: op for op in body.own(Bind)}

    def needs(*values: Expr) -> list[Op]:
        ops = graph.before(binds[var] for var in variables(*values) if var in binds)
        inner = [op.expr for op in ops if isinstance(op, Scalar)]
        inner += [x.offset for op in ops if isinstance(op, Load) for x in op.index if x.offset]
        return graph.before([*ops, *needs(*inner)]) if ops else []

    for loop in (op for op in body.own(Loop) if op.blocks[0].find(Mma) and not body.own(Pick)):
        ops = needs(length := loop.axis.stop - loop.axis.start)
        chosen = {axis for op in graph.before(x for x in ops if isinstance(x, Load)) for axis in op.named_axes}
        is_plain = all(isinstance(op, Bind) or (not op.blocks and known.issuperset(op.results)) for op in ops)
        if is_plain and (axes := [axis for axis in grid.axes if axis.each and axis in chosen and not axis.bounds]):
            return Ranking(axes[-1], tuple(ops), length)
    return None


def length_slope(grid: Grid, axis: Axis) -> int:
    """1 if later tiles of the axis have longer loops, -1 if they have shorter ones, and else 0. It is only a guess."""
    (body,) = grid.blocks
    definitions, bound = body.definitions(), {op.var: op.operands[0] for op in body.find(Bind)}
    for loop in body.find(Loop):
        for sign, end in (1, loop.axis.stop), (-1, loop.axis.start):
            slopes = (slope(bound[var], axis, definitions) for var in variables(end) if var in bound)
            if loop.blocks[0].find(Access) and (own := next(filter(None, slopes), None)):
                return sign * (1 if own > 0 else -1)
    return 0
