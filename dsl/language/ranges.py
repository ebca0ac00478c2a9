"""What a `for` statement runs over: `tw.grid` and `tw.loop`, of plain extents, `each`, `ragged` and `chunks`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core import index
from tilewright.core.dtypes import I32, I64
from tilewright.core.errors import ArgumentError
from tilewright.core.index import Expr
from tilewright.core.locations import public
from tilewright.ir import tensors as ir
from tilewright.ir.tensors import MAX_EXTENT
from tilewright.ir.tile import Axis
from tilewright.language.dims import Edge
from tilewright.language.memory import Tensor
from tilewright.language.recorder import current, refusal, refuse
from tilewright.language.tiles import Chunk, Size, Tile, TileVariable, apply, as_size, bind_scalar, dims_of


@dataclass(frozen=True, eq=False)
class Range:
    _extent: Expr
    _each: bool = False
    _bounds: tuple[Tile | None, Tile] | None = None  # with no start, it runs from zero
    _open: bool = False  # see `Axis`
    _group: tuple[Axis, ir.Tensor] | None = None  # likewise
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
        if isinstance(group, int) and group < 0:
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
def loop(extent: Tile | int | Range) -> Iteration:
    """The tiles of one extent, in order. Names assigned in the loop are carried to the next iteration."""
    if isinstance(extent, Ragged):
        refuse("tw.loop runs over one group of a tw.ragged.", "Choose it: tw.ragged(extent, ends)[g].")
    return Iteration("loop", (_as_range(extent),))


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
        refuse("A range can't be the extent of another.", "Run over all of the extent, and guard the body with `if`.")
    if (extent := as_size(size)) is None:
        remedy = "Compute it from shapes and integer arguments with + - * // %. A tw.loop takes any integer scalar."
        refuse(f"{size!r} can't be an extent.", remedy)
    recorder = current()
    legal = index.every(index.less(-1, recorder.guard(extent)), index.less(extent, MAX_EXTENT + 1))
    recorder.require(legal, f"The extent {recorder.spell(extent)} is {{}}.", f"Keep it from 0 to {MAX_EXTENT}.", extent)
    return extent
