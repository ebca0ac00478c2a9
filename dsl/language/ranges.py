"""What a `for` statement runs over: `tw.grid` and `tw.loop`, of plain extents, `each`, `ragged` and `chunks`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from tilewright.core import index
from tilewright.core.dtypes import I32, I64
from tilewright.core.errors import ArgumentError
from tilewright.core.index import Expr
from tilewright.core.locations import public
from tilewright.ir import tensors as ir
from tilewright.ir.ops import Loop
from tilewright.ir.tensors import MAX_EXTENT
from tilewright.ir.tile import Axis, joined_axes
from tilewright.language.dims import Dim, Edge, axes_of, spell
from tilewright.language.memory import Tensor
from tilewright.language.recorder import RowBounds, current, refusal, refuse
from tilewright.language.tiles import Size, Tile, apply, as_size, as_value, dims_of, dtype_of, multiple_of
from tilewright.language.values import bounds
from tilewright.language.variables import Chunk, TileVariable, bind_scalar


@dataclass(frozen=True, eq=False)
class Range:
    _extent: Expr
    _each: bool = False
    _bounds: tuple[Tile | None, Tile] | None = None  # with no start, it runs from zero
    _open: bool = False  # see `Axis`
    _group: tuple[Axis, ir.Tensor] | None = None  # likewise
    _rows: tuple[Tile | None, Tile | None, Range] | None = None  # each row's own start and stop, and what they cut
    _chunks: tuple[Range, int] | None = None  # it counts the chunks of that range, which have that size


@dataclass(frozen=True, eq=False)
class Ragged:
    _extent: Expr
    _ends: Tensor

    def __getitem__(self, group: Tile | int) -> Range:
        """One group's range alone."""
        if dims_of(group):
            refuse("A tile can't choose a group.", "Use an integer, or a variable of tw.each.")
        stop = self._ends[group]
        previous = apply("sub", group, 1)
        if isinstance(group, Integral) and int(group) < 0:
            previous += self._ends.shape[0]
        # Clamped, so that no `ends` can take an access out of bounds. The group before the first loads zero.
        extent = Size(self._extent)
        start = apply("min", apply("max", self._ends[previous], 0), extent)
        chooser = group._axis if isinstance(group, TileVariable) and group._offset is None else None
        bounds = start, apply("min", apply("max", stop, start), extent)
        return Range(self._extent, _bounds=bounds, _group=(chooser, self._ends._tensor) if chooser else None)

    __iter__ = refusal("tw.ragged can't be iterated over.", "Pass it to tw.grid.")


@dataclass(frozen=True, eq=False)
class Iteration:
    _kind: str
    _ranges: tuple[Range | Ragged, ...]

    def __iter__(self) -> Iterator[Any]:
        fact = f"tw.{self._kind} works only as what a `for` statement runs over, in a kernel or a function it calls."
        refuse(fact, "Use no comprehension, enumerate or zip, and call the function directly, from a source file.")


@public
def grid(*extents: Tile | int | Range | Ragged) -> Iteration:
    """Every tile of the extents, in no order. Yields a variable for each extent, and a pair for a `tw.ragged`."""
    ranges = tuple(map(_as_range, extents)) or refuse("tw.grid has no extent.", "Use tw.each(1).")
    if any(isinstance(over, Range) and over._open for over in ranges):
        remedy = "Run over it with a tw.loop inside the grid, or over plain tiles of a tw.ragged."
        refuse("An extent of tw.grid can't be a value that the kernel loads or computes.", remedy)
    return Iteration("grid", ranges)


@public
def loop(extent: Tile | int | Range, *, start: Tile | int | None = None, stop: Tile | int | None = None) -> Iteration:
    """The tiles of one extent, in order. Names assigned in the loop are carried to the next iteration.

    A bound is an integer scalar, or an integer tile of one grid axis, which gives each row its own.
    """
    if isinstance(over := _as_range(extent), Ragged):
        refuse("tw.loop runs over one group of a tw.ragged.", "Choose it: tw.ragged(extent, ends)[g].")
    return Iteration("loop", (_bounded(over, start, stop),))


def _rows_of(bound: object, name: str) -> tuple[Axis, ...]:
    if isinstance(bound, TileVariable) and bound._is_range:
        refuse(f"The {name} of this tw.loop is {bound._name}, a range of positions.", f"Use {bound._name}.index.")
    if not isinstance(bound, Tile | Integral) or isinstance(bound, bool) or dtype_of(bound) not in (I32, I64):
        remedy = "Give an integer, as from lens[b] or i.index + 1. Convert a float with .to(torch.int32)."
        refuse(f"The {name} of this tw.loop is {bound!r}, and a bound is an integer scalar or tile.", remedy)
    axes = axes_of(dims_of(bound))
    if len(axes) > 1 or not all(axis.is_scheduled for axis in axes):
        fact = f"The {name} of this tw.loop is a tile of {spell(dims_of(bound))}, which isn't one variable's axis."
        remedy = "Bound it by the widest that a whole axis needs, such as n.max(), and mask that axis with tw.where."
        refuse(fact, remedy)
    return axes


def _bounded(over: Range, start: Tile | int | None, stop: Tile | int | None) -> Range:
    """The positions of `over` that some row's bounds may include."""
    given = {name: bound for name, bound in (("start", start), ("stop", stop)) if bound is not None}
    rows = list(dict.fromkeys(axis for name, bound in given.items() for axis in _rows_of(bound, name)))
    if len(rows) > 1:
        refuse(f"This tw.loop's start has axis {rows[0]}, and its stop has {rows[1]}.", "Mask one with tw.where.")
    if not given:
        return over
    if over._chunks:
        if rows:
            fact = f"A loop over tw.chunks can't have bounds for each position of {rows[0]}."
            refuse(fact, "Loop over the extent itself: with bounds, no result depends on a tile's size.")
        return chunks(_bounded(over._chunks[0], start, stop), over._chunks[1])
    first, last = over._bounds or (None, Size(over._extent))
    own = dict[str, Tile]()
    for name, bound in given.items():
        least, most = 0 if first is None else first, MAX_EXTENT if name == "start" else last
        clamped = apply("min", apply("max", bound, least), most)
        own[name] = Tile(as_value(clamped, I32), tuple(map(Dim, axes_of(clamped._dims))))
        own[name]._multiple = multiple_of(clamped)
    first = _extreme(own["start"], "min") if "start" in own else first
    last = _extreme(own["stop"], "max") if "stop" in own else last
    starts, stops = (tile if (tile := own.get(name)) is not None and tile._dims else None for name in ("start", "stop"))
    hull = first, last if start is None else apply("max", last, first)
    if not rows:
        return replace(over, _bounds=hull)
    outer = _bounded(over, start if starts is None else None, stop if stops is None else None)
    return replace(over, _bounds=hull, _rows=(starts, stops, outer))


def _extreme(tile: Tile, function: str) -> Tile:
    scalar = Tile(bounds.extreme(tile._value, function))
    scalar._multiple = tile._multiple
    return scalar


def begin_loop(axis: Axis, over: Range) -> tuple[Loop, RowBounds | None]:
    """The operation, and the bounds that rows have of their own."""
    if not over._rows:
        return Loop(axis), None
    starts, stops, outer = over._rows
    first = axis.start if starts is None else bind_scalar(f"{axis}_interior_start", _extreme(starts, "max"))
    last = axis.stop if stops is None else bind_scalar(f"{axis}_interior_stop", _extreme(stops, "min"))
    start, stop = (None if tile is None else tile._value for tile in (starts, stops))
    (rows,) = joined_axes(filter(None, (start, stop)))
    ends = bind_bounds(f"{axis}_outer", outer) or (index.ZERO, outer._extent)
    op = Loop(axis, rows, (axis.start if starts is None else ends[0], ends[1]), (first, last))
    return op, RowBounds(axis, rows, start, stop)


@public
def each(extent: Tile | int) -> Range:
    """An extent that is taken one index at a time."""
    return _range(extent, each=True)


@public
def ragged(extent: Tile | int, ends: Tensor) -> Ragged:
    """An extent cut into groups, of which group g runs from ends[g - 1] to ends[g]."""
    if not isinstance(ends, Tensor):
        refuse(f"The ends of tw.ragged are {ends!r}.", "Pass a tensor argument.")
    if len(ends.shape) != 1 or ends._tensor.data.dtype not in (I32, I64):
        fact = f"Argument {ends._label} is {ends.dtype} with {len(ends.shape)} dimensions."
        refuse(fact, "Group ends are int32 or int64, with one dimension.", ArgumentError)
    return Ragged(_extent(extent), ends)


@public
def chunks(extent: Tile | int | Range, size: Tile | int) -> Range:
    """An extent cut into tiles of a size that belongs to the algorithm. Yields each one's number, and its tile."""
    whole = _as_range(extent)
    if isinstance(whole, Ragged) or whole._each:
        refuse("tw.chunks cuts a plain extent, or one group of a tw.ragged.", "Pass K, or tw.ragged(K, ends)[g].")
    if isinstance(size, bool) or (given := as_size(size)) is None or (known := current().pin(given)) < 1:
        refuse(f"A chunk's size can't be {size!r}.", "Pass a positive int, or a shape.")
    if whole._bounds is None:
        return Range(index.ceil_div(whole._extent, known), _each=True, _chunks=(whole, known))
    start, stop = whole._bounds
    count = ((stop if start is None else stop - start) - 1) // known + 1
    return replace(_range(count, each=True), _chunks=(whole, known))


def bind_bounds(name: str, group: Range) -> tuple[Expr, Expr] | None:
    if group._bounds is None:
        return None
    start, stop = group._bounds
    return index.ZERO if start is None else bind_scalar(f"{name}_start", start), bind_scalar(f"{name}_stop", stop)


def bind_chunk(name: str, number: TileVariable, over: Range) -> Chunk:
    """The tile of the chunk that has this number."""
    assert over._chunks
    (whole, size), recorder = over._chunks, current()
    first, stop = whole._bounds or (None, Size(whole._extent))
    place = number.index * size if first is None else number.index * size + first
    start = bind_scalar(f"{name}_start", place, chunk=(number._axis, size), multiple=size if first is None else 1)
    recorder.chunk_extents[start] = whole._extent
    is_even = whole._bounds is None and index.divides(size, whole._extent)
    edges = () if is_even else (Edge(bind_scalar(f"{name}_length", stop - place)),)
    return Chunk(name, recorder.whole(size), start, edges, None if whole._bounds else whole._extent)


def _as_range(extent: object) -> Range | Ragged:
    return extent if isinstance(extent, Range | Ragged) else _range(extent)


def _range(size: object, each: bool = False) -> Range:
    if isinstance(size, Tile) and as_size(size) is None and not size._dims and size._dtype in (I32, I64):
        stop = apply("min", apply("max", size, 0), MAX_EXTENT)
        return Range(index.expr(MAX_EXTENT), each, (None, stop), _open=True)
    return Range(_extent(size), each)


def _extent(size: object) -> Expr:
    if isinstance(size, tuple | list | Tensor):
        remedy = "Give extents one by one, as in tw.grid(*x.shape) or tw.loop(x.shape[1])."
        refuse(f"A {'tensor' if isinstance(size, Tensor) else 'whole shape'} can't be an extent.", remedy)
    if isinstance(size, Range | Ragged):
        refuse(
            "A range can't be the extent of another.",
            "Give tw.loop bounds, as in tw.loop(tw.each(n), start=a, stop=b).",
        )
    if (extent := as_size(size)) is None:
        remedy = "Compute it from shapes and integer arguments with + - * // %. A tw.loop takes any integer scalar."
        refuse(f"{size!r} can't be an extent.", remedy)
    recorder = current()
    legal = index.every(index.less(-1, recorder.guard(extent)), index.less(extent, MAX_EXTENT + 1))
    recorder.require(legal, f"The extent {recorder.spell(extent)} is {{}}.", f"Keep it from 0 to {MAX_EXTENT}.", extent)
    return extent
