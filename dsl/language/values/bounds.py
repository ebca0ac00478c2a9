"""What a loop's bounds for each row mean inside it: a pair of a row and a position outside them is past the edge.

Reductions mask such pairs, stores skip them, and a row with no position in a tile keeps what it carries.
"""

from collections.abc import Collection, Iterator, Sequence

from tilewright.core.dtypes import F32, I32, I64, total_type
from tilewright.ir.functions import ASSOCIATIVE
from tilewright.ir.ops import Cast, Dot, Extreme, InRange, Load, Map, Reduce, Relabel, is_map
from tilewright.ir.tile import Axis, Value, has_axes
from tilewright.language.dims import Dim, Dims, axes_of, relabel
from tilewright.language.recorder import RowBounds, build, current


def open_bounds() -> list[RowBounds]:
    return [scope.bounds for scope in current().scopes if scope.bounds]


def carried_by_rows(bounds: RowBounds, value: Value, dims: Dims) -> Dims:
    """The dimensions of what an iteration leaves. Each row has its own, unless it comes from a reduction over them."""
    if bounds.rows in map(_uncut, dims):
        return dims
    own = set(current().scope.block.walk())
    if any(isinstance(op, Reduce | Dot) and op.axis is bounds.rows and op in own for op in current().sources(value)):
        return dims
    return _add_rows(bounds.rows, dims, ())


def _add_rows(rows: Axis, dims: Dims, taken: Collection[int]) -> Dims:
    """The rows take the first dimension of size 1 that isn't taken, or else come before all."""
    free = next((at for at, dim in enumerate(dims) if not dim.axis and at - len(dims) not in taken), None)
    return (Dim(rows), *dims) if free is None else (*dims[:free], Dim(rows), *dims[free + 1 :])


def extreme(tile: Value, function: str) -> Value:
    return build().add(Extreme(tile.axes[0], function), [tile], Value(I32)) if tile.axes else tile


def _meets(bounds: RowBounds, first: Value, last: Value) -> Value:
    """Whether a row's bounds include any of the positions from `first` to `last`."""
    compute, edge = build().map, bounds.axis
    if first is not last and bounds.start and bounds.stop:
        start, stop = compute("max", bounds.start, first), compute("min", bounds.stop, compute("add", last, 1))
        return compute(InRange("lt", edge=edge), start, stop)
    tests = [compute(InRange("le", edge=edge), bounds.start, last)] if bounds.start else []
    tests += [compute(InRange("lt", edge=edge), first, bounds.stop)] if bounds.stop else []
    return compute("and", *tests) if len(tests) > 1 else tests[0]


def _pairs_inside(bounds: RowBounds) -> Value:
    positions = build().index(bounds.axis)
    return _meets(bounds, positions, positions)


def _rows_inside(bounds: RowBounds) -> Value:
    positions = build().index(bounds.axis)
    return _meets(bounds, extreme(positions, "min"), extreme(positions, "max"))


def _uncut(dim: Dim) -> Axis | None:
    """The axis that a dimension is, or was cut from."""
    axis = next((edge.segments for edge in dim.edges if edge.segments), dim.axis)
    return axis and (axis.parent or axis)


def with_rows(dims: Dims, positions: Sequence[int], others: Dims = ()) -> Dims:
    """`dims` with the rows of each loop along whose axis these are reduced, unless they or `others` have them."""
    for bounds in open_bounds():
        if bounds.axis in [_uncut(dims[at]) for at in positions] and bounds.rows not in map(_uncut, (*dims, *others)):
            dims = _add_rows(bounds.rows, dims, positions)
    return dims


def masked(value: Value, dims: Dims, along: Sequence[Dim], filler: float) -> Value:
    """`value` with `filler` for the pairs outside the bounds that a reduction `along` those dimensions crosses."""
    for bounds in open_bounds():
        pair, own = {bounds.rows, bounds.axis}, set(map(_uncut, dims))
        has_pairs = bounds.rows in own and (bounds.axis in own or bounds.axis.each)
        if not has_pairs or pair.isdisjoint(map(_uncut, along)):
            continue
        mask = _pairs_inside(bounds)
        for segments in (axis for axis in axes_of(dims) if axis.parent in pair):
            within = next((dim.axis for dim in dims if any(edge.segments is segments for edge in dim.edges)), None)
            mask = _in_segments(mask, segments, within)
        value = _select(mask, value, filler)
    return value


def without_idle_rows(value: Value, dims: Dims, along: Dim, other: Dims) -> Value:
    """An operand of a matmul over rows, with zeros for those that loaded bounds leave idle: they may be padding."""
    for bounds in open_bounds():
        if along.axis is bounds.rows and bounds.axis not in axes_of(dims) and bounds.axis in axes_of(other):
            sources = (op for end in filter(None, (bounds.start, bounds.stop)) for op in current().sources(end))
            if any(isinstance(op, Load) and bounds.rows in op.result.axes for op in sources):
                value = _select(_rows_inside(bounds), value, 0)
    return value


def _select(mask: Value, value: Value, filler: float) -> Value:
    source, dtype = current().find(value)[0], value.dtype
    if isinstance(source, Cast) and dtype.is_float and source.operands[0].dtype == F32:
        wide = source.operands[0]
    else:
        wide = build().cast(value, F32 if dtype.is_float else I64 if dtype == I64 else I32)
    return build().cast(build().map("select", mask, wide, build().constant(filler, wide.dtype)), dtype)


def _in_segments(mask: Value, segments: Axis, within: Axis | None) -> Value:
    """Where the segments have been reduced already, one counts if any of its elements does."""
    assert segments.parent
    split = relabel(mask, (segments.parent,), (segments, axis := within or current().whole(segments.segment)))
    return split if within else _any(split, axis)


def _any(mask: Value, axis: Axis) -> Value:
    return build().map("ne", build().reduce(build().cast(mask, I32), axis, "max"), 0)


def note_reduction(result: Value, axis: Axis, function: str) -> None:
    for bounds in (bounds for bounds in open_bounds() if bounds.axis is axis):
        bounds.neutral[result] = function


def _is_sum_over(rows: Axis, value: Value) -> bool:
    """Whether it is that, times any scalars."""
    op = current().find(value)[0]
    if isinstance(op, Reduce | Dot):
        if op.function != "add":
            return False
        return op.axis is rows or (len(op.operands) == 1 and _is_sum_over(rows, op.operands[0]))
    is_scaled = is_map(op, "mul", "div") and not op.operands[1].axes
    return op is not None and (is_scaled or isinstance(op, Cast | Relabel)) and _is_sum_over(rows, op.operands[0])


def store_masks(axes: Collection[Axis], added: Value | None) -> Iterator[Value]:
    """Where a store along these axes takes effect. A sum over rows that is `added` is zero elsewhere anyway."""
    for bounds in open_bounds():
        if bounds.rows in axes or not (added and _is_sum_over(bounds.rows, added)):
            mask = _pairs_inside(bounds) if bounds.axis in axes else _rows_inside(bounds)
            yield mask if bounds.rows in axes else _any(mask, bounds.rows)


def kept(bounds: RowBounds, old: Value, new: Value) -> Value:
    """What an iteration leaves of a carried value: `old` in the rows that have no position in its tile.

    A term that is neutral in those rows needs no select, so a sum stays a fold. A factor takes one for its product.
    """
    if new is old or bounds.rows not in new.axes:
        return new
    op = current().find(new)[0]
    for running, term in (op.operands, op.operands[::-1]) if is_map(op, *ASSOCIATIVE, "sub") else ():
        assert isinstance(op, Map)
        is_neutral = bounds.neutral.get(term) == op.function.replace("sub", "add")
        if is_neutral and has_axes(running, new.axes) and (op.function != "sub" or running is op.operands[0]):
            own = kept(bounds, old, running)
            return new if own is running else build().map(op.function, own, term)
        if op.function == "mul" and running is old:
            factor = build().map("select", _rows_inside(bounds), term, build().constant(1, old.dtype))
            return build().map("mul", old, factor)
    dtype = total_type(old.dtype)
    chosen = build().map("select", _rows_inside(bounds), *(build().cast(x, dtype) for x in (new, old)))
    return build().cast(chosen, old.dtype)
