"""NumPy's positional dimensions, laid over the IR's named axes.

Dimensions line up from the right, and must then be the same axis. Whole axes are the exception: any two of one extent
match, and `conform` relabels a value so that the IR sees one axis where the author does.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, ParamSpec, TypeVar

from tilewright.core import index
from tilewright.core.errors import ArgumentError
from tilewright.core.index import Expr
from tilewright.ir.ops import Cast, Relabel
from tilewright.ir.tile import Axis, Value
from tilewright.language.recorder import build, current, refuse

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Edge(NamedTuple):
    """Where a dimension ends short of its axis, which the IR doesn't know: that of a chunk, or of a last segment."""

    length: Expr | None = None  # of the chunk. With none, the edge is that of the axis which was cut into `segments`
    segments: Axis | None = None  # that the dimension lies within
    resumes: Expr | None = None  # where the dimension goes on again, after a slice or a join has moved that edge
    start: Expr | None = None  # of the chunk. With that, it is no edge, and says where the dimension lies in its extent


class Dim(NamedTuple):
    axis: Axis | None = None  # None has size 1, and broadcasts
    edges: tuple[Edge, ...] = ()


Dims = tuple[Dim, ...]


class Shaped(NamedTuple):
    """A value, and the dimensions in which the author sees it."""

    value: Value
    dims: Dims


def axes_of(dims: Sequence[Dim]) -> tuple[Axis, ...]:
    return tuple(dim.axis for dim in dims if dim.axis)


def spell(dims: Sequence[Dim]) -> str:
    extents = (str(axis if length_of(axis) is None else length_of(axis)) if axis else "1" for axis, _ in dims)
    return f"[{', '.join(extents)}]"


def length_of(axis: Axis | None) -> int | None:
    """That of a whole axis, or of one that counts the equal segments of a whole axis."""
    if axis and axis.parent and axis.parent.whole and axis.parent.size % axis.segment == 0:
        return axis.parent.size // axis.segment
    return axis.size if axis and axis.whole else None


def same(one: Axis | None, other: Axis | None) -> bool:
    return one is other or (length_of(one) is not None and length_of(one) == length_of(other))


def position_in(dims: Dims, axis: object, extra: int = 0) -> int:
    """Which dimension an author's `axis` names, of these and `extra` more."""
    rank = len(dims) + extra
    if not isinstance(axis, int) or not -rank <= axis < rank:
        refuse(f"A tile of {spell(dims)} has no axis {axis!r}.", "Name a dimension by its position.")
    return axis % rank


def with_either_keyword(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Takes NumPy's `axis` and `keepdims` for torch's `dim` and `keepdim`, and the other way, as torch does."""
    own = inspect.signature(function).parameters
    names = {other: name for other, name in (("dim", "axis"), ("axis", "dim"), ("keepdim", "keepdims")) if name in own}

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        for other in [other for other in names if other in kwargs and names[other] not in kwargs]:
            kwargs[names[other]] = kwargs.pop(other)
        return function(*args, **kwargs)

    return call


def mismatch(fact: str, one: Axis | None, other: Axis | None) -> NoReturn:
    is_single = any(axis and axis.whole and axis.size == 1 for axis in (one, other))
    hint = " One element doesn't stretch: write x[m, 0][:, None] for x[m, :]." * is_single
    if one and other and one.whole and other.whole:
        first, second = (f"{current().origins.get(axis.size, 'a part of one')} is {axis.size}" for axis in (one, other))
        remedy = "Whole axes that meet must have equal extents." + hint
        refuse(f"{fact} Here {first} and {second}.", remedy, ArgumentError)
    refuse(fact, "Axes match by the tile that they came from." + (hint or " Line them up with .T or [:, None]."))


def _as_whole(dim: Dim) -> Dim:
    """One that counts the segments of a whole axis, as a whole axis of its own."""
    if not (dim.axis and dim.axis.parent):
        return dim
    edges = (Edge(index.ceil_div(edge.length, dim.axis.segment)) for edge in dim.edges if edge.length)
    return Dim(current().whole(length_of(dim.axis) or 0), tuple(edges))


def broadcast(*operands: Dims) -> Dims:
    rank = max(map(len, operands))
    merged = [Dim()] * rank
    for dims in operands:
        for position, dim in enumerate(dims, rank - len(dims)):
            held = merged[position]
            if held.axis and dim.axis and not same(held.axis, dim.axis):
                mismatch(f"Tiles of {' and '.join(map(spell, operands))} don't broadcast.", held.axis, dim.axis)
            if held.axis and dim.axis and held.axis is not dim.axis:
                held, dim = _as_whole(held), _as_whole(dim)
            merged[position] = Dim(held.axis or dim.axis, tuple(dict.fromkeys(held.edges + dim.edges)))
    return distinct(merged)


def distinct(dims: Sequence[Dim]) -> Dims:
    """`dims` with each repeat of a whole axis replaced by another of its extent."""
    result: list[Dim] = []
    for dim in dims:
        if dim.axis and dim.axis in axes_of(result):
            if (length := length_of(dim.axis)) is None:
                fact = f"This would make a tile of {spell(dims)}, which has axis {dim.axis} twice."
                refuse(
                    fact,
                    "Give each dimension a tile variable of its own, or take a square of one extent with tw.chunks.",
                )
            dim = _as_whole(dim)._replace(axis=current().whole(length, axes_of([*dims, *result])))
        result.append(dim)
    return tuple(result)


def relabel(value: Value, old: tuple[Axis, ...], new: tuple[Axis, ...]) -> Value:
    kept = tuple(axis for axis in value.axes if axis not in old)
    return build().add(Relabel(old, new), [value], Value(value.dtype, kept + new))


def conform(value: Value, dims: Dims, target: Dims) -> Value:
    """`value` under the axes of `target`, to which its `dims` broadcast."""
    pairs = zip(reversed(dims), reversed(target), strict=False)
    pending = {old: new for (old, _), (new, _) in pairs if old and new and old is not new}
    while pending:
        old = next((axis for axis, new in pending.items() if new not in value.axes), None)
        if old is None:  # a swap goes by way of a third axis
            old = next(iter(pending))
            new = current().whole(length_of(old) or 0, value.axes + axes_of(target))
            pending[new] = pending.pop(old)
        else:
            new = pending.pop(old)
        value = relabel(value, (old,), (new,))
    return value


def spread(value: Value, dims: Dims) -> Value:
    """`value` with all the axes of `dims`, which include its own."""
    axes = axes_of(dims)
    return value if len(value.axes) == len(axes) else build().add(Cast(), [value], Value(value.dtype, axes))


def inside_edge(axis: Axis, edge: Edge, axes: Sequence[Axis]) -> Value | None:
    """Which elements of a tile of `axes` lie before an edge of `axis`. None if all do."""
    if edge.start:
        return None
    segments, parent = edge.segments, edge.segments and edge.segments.parent
    if segments and parent:
        if segments not in axes or index.divides(segments.segment, edge.length or parent.stop - parent.start):
            return None
        inside = build().map("lt", build().index(parent), build().scalar(edge.length or parent.stop))
        return relabel(inside, (parent,), (segments, axis))
    assert edge.length
    inside = build().map("lt", build().index(axis), build().scalar(index.ceil_div(edge.length, axis.segment)))
    if edge.resumes:
        return build().map("or", inside, build().map("le", build().scalar(edge.resumes), build().index(axis)))
    return inside
