"""What a loop's bounds for each row mean inside it: a pair of a row and a position outside them is past the edge.

Reductions mask such pairs, stores skip them, and a row with no position in a tile keeps what it carries.
"""

from collections.abc import Collection, Iterator, Sequence

from tilewright.core.dtypes import F32, I32, I64
from tilewright.ir.functions import ASSOCIATIVE
from tilewright.ir.ops import Cast, Extreme, InRange, Map, is_map
from tilewright.ir.tile import Axis, Value, has_axes
from tilewright.language.dims import Dim, Dims, axes_of, relabel
from tilewright.language.recorder import RowBounds, build, current


def open_bounds() -> list[RowBounds]:
    return [scope.bounds for scope in current().scopes if scope.bounds]


def extreme(tile: Value, function: str) -> Value:
    return build().add(Extreme(tile.axes[0], function), [tile], Value(I32)) if tile.axes else tile


def _meets(bounds: RowBounds, first: Value, last: Value) -> Value:
    """Whether a row's bounds include any of the positions from `first` to `last`."""
    compute, edge = build().map, bounds.axis
    if first is not last and bounds.start and bounds.stop:
        return compute(
            InRange("lt", edge=edge),
            compute("max", bounds.start, first),
            compute("min", bounds.stop, compute("add", last, 1)),
        )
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
    """`dims` with the rows of each loop along whose axis these are reduced, unless they or `others` have them.

    The rows take the first other dimension of size 1, or else come before all.
    """
    for bounds in open_bounds():
        if bounds.axis in [_uncut(dims[at]) for at in positions] and bounds.rows not in map(_uncut, (*dims, *others)):
            reduced = {at % len(dims) for at in positions}
            free = next((at for at, dim in enumerate(dims) if not dim.axis and at not in reduced), None)
            dims = (Dim(bounds.rows), *dims) if free is None else (*dims[:free], Dim(bounds.rows), *dims[free + 1 :])
    return dims


def masked(value: Value, dims: Dims, along: Sequence[Dim], filler: float) -> Value:
    """`value` with `filler` for the pairs outside the bounds that a reduction `along` those dimensions crosses."""
    for bounds in open_bounds():
        pair, own = {bounds.rows, bounds.axis}, set(map(_uncut, dims))
        if (
            pair.isdisjoint(map(_uncut, along))
            or bounds.rows not in own
            or not (bounds.axis in own or bounds.axis.each)
        ):
            continue
        mask = _pairs_inside(bounds)
        for segments in (axis for axis in axes_of(dims) if axis.parent in pair):
            within = next((dim.axis for dim in dims if any(edge.segments is segments for edge in dim.edges)), None)
            mask = _in_segments(mask, segments, within)
        source, dtype = current().find(value)[0], value.dtype
        is_rounded = isinstance(source, Cast) and dtype.is_float and source.operands[0].dtype == F32
        wide = (
            source.operands[0]
            if source and is_rounded
            else build().cast(value, F32 if dtype.is_float else I64 if dtype == I64 else I32)
        )
        value = build().cast(build().map("select", mask, wide, build().constant(filler, wide.dtype)), dtype)
    return value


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


def store_masks(axes: Collection[Axis], merge: str | None) -> Iterator[Value]:
    """Where a store along these axes takes effect. A sum over rows that are left out is zero, and needs no mask."""
    for bounds in open_bounds():
        if bounds.rows in axes or merge != "add":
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
            return build().map(
                "mul", old, build().map("select", _rows_inside(bounds), term, build().constant(1, old.dtype))
            )
    dtype = F32 if old.dtype.is_float else old.dtype
    return build().cast(
        build().map("select", _rows_inside(bounds), *(build().cast(x, dtype) for x in (new, old))), old.dtype
    )
