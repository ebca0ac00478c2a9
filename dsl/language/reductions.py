"""What a tile's reductions, scans and matmuls append to the IR, with edges and bounds left out of them.

These are the bodies of methods of `Tile`, so the two modules import each other.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.core.dtypes import F32, I8, I32, U8
from tilewright.ir.functions import neutral
from tilewright.ir.ops import Cast, Dot, Reduce, Scan
from tilewright.ir.tile import Value
from tilewright.language import dims as dimensions
from tilewright.language import tiles
from tilewright.language.dims import (
    Dim,
    Dims,
    Shaped,
    axes_of,
    broadcast,
    conform,
    distinct,
    length_of,
    position_in,
    same,
    spell,
    spread,
)
from tilewright.language.recorder import build, current, refuse
from tilewright.language.values import bounds, whole_axes


def _with_rows(tile: tiles.Tile, positions: Sequence[int], others: Dims = ()) -> tiles.Tile:
    """See `bounds.with_rows`. The positions count from the end."""
    if (dims := bounds.with_rows(tile._dims, positions, others)) == tile._dims:
        return tile
    return tile._moved(Shaped(spread(tile._value, dims), dims))


def reduce(function: str, tile: tiles.Tile, axis: object, keepdims: bool) -> tiles.Tile:
    rank, dtype = len(tile._dims), tiles.promoted(tile._dtype, I32)
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    positions, filler = {position_in(tile._dims, position) - rank for position in given}, neutral(function, dtype)
    tile = _with_rows(tile, [*positions])
    for position in sorted((position + len(tile._dims) for position in positions), reverse=True):
        dims, reduced = tile._dims, tile._dims[position].axis
        kept = dims[:position] + (Dim(),) * keepdims + dims[position + 1 :]
        value = tiles.as_value(tiles.fill_past_edge(tile, [reduced], filler) if reduced else tile, dtype)
        if reduced:
            value = bounds.masked(value, dims, [dims[position]], filler)
            value = build().add(Reduce(reduced, function), [value], Value(value.dtype, axes_of(kept)))
            bounds.note_reduction(value, reduced, function)
        tile = tiles.Tile(value, kept)
    return tile


def position_of(function: str, tile: tiles.Tile, axis: int | None, keepdims: bool) -> tiles.Tile:
    if axis is None and len(tile._dims) != 1:
        refuse(f"arg{function} of a tile of {spell(tile._dims)} names no axis.", f"Name one, as in .arg{function}(1).")
    at = position_in(tile._dims, axis or 0) - len(tile._dims)
    if (own := tile._dims[at].axis) is None or own.parent:
        tile = tiles.fill_past_edge(tile, [own], neutral(function, tiles.promoted(tile._dtype, I32))) if own else tile
        tile = tiles.Tile(*whole_axes.whole_at(tile._shaped(), at % len(tile._dims), f"takes arg{function} of")[0])
    dim, best = tile._dims[at], reduce(function, tile, at, keepdims=True)
    assert dim.axis
    positions = tiles.Tile(build().index(dim.axis), (dim, *[Dim()] * (-1 - at)))
    for start in [edge.start for edge in dim.edges if edge.start][:1]:
        positions += tiles.Tile(build().scalar(start))
    is_best = (tile == best) | (best != best) if tile._dtype.is_float else tile == best
    return reduce("min", tiles.apply("select", is_best, positions, neutral("min", I32)), at, keepdims)


def scan(tile: tiles.Tile, at: int) -> tiles.Tile:
    if (axis := tile._dims[at].axis) is None or (axis.parent and length_of(axis)):
        shaped, axis = whole_axes.whole_at(tile._shaped(), at % len(tile._dims), "sums")
        tile = tiles.Tile(*shaped)
    loop = next((scope for scope in reversed(current().scopes) if scope.kind == "loop"), None)
    if not axis.whole and not (loop and axis in loop.axes):
        own = axis.parent or axis
        if own.whole:
            fact = f"This takes running sums along the segments of {own.size} elements, of which the last is short."
            refuse(fact, f"Pad them to a multiple of {axis.segment} with tw.cat first.")
        if any(scope.kind == "grid" and own in scope.axes for scope in current().scopes):
            fact = f"This takes running sums along {own}, whose tiles the grid runs in no order."
            refuse(fact, f"Run over {own} with a tw.loop inside the grid, or take the whole axis with `:`.")
        fact = f"Running sums go on only along the innermost tw.loop's own variable, and these are along {axis}."
        refuse(fact, f"Make the loop over {own} the innermost, and take them before any reshape.")
    tile = _with_rows(tile, [at])
    value = tiles.as_value(tiles.fill_past_edge(tile, [axis], 0), tiles.promoted(tile._dtype, I32))
    value = bounds.masked(value, tile._dims, [tile._dims[at]], 0)
    sums = tiles.Tile(build().add(Scan(axis), [value], Value(value.dtype, value.axes)), tile._dims)
    sums._goes_on = True
    return sums


def dot(a: tiles.Tile, b: object) -> tiles.Tile:
    if not (tiles.dtype_of(b) and isinstance(b, tiles.Tile) and a._dims and b._dims):
        refuse("@ takes two tiles of one dimension or more.", "Use * for a scalar.")
    is_integer = a._stored in (I8, U8) and b._stored in (I8, U8)
    if not (is_integer or (a._dtype.is_float and b._dtype.is_float)):
        fact = f"@ takes two float tiles, or two of int8 or uint8, and these are {a.dtype} and {b.dtype}."
        remedy = "Use .to(torch.bfloat16), which is exact up to 256, or wrap codes, scales and zeros in a tw.Scaled."
        refuse(fact, remedy)
    a = _with_rows(a, [-1], b._dims)
    rows, columns = a._dims[-2:-1], b._dims[-1:] if len(b._dims) > 1 else ()
    left, right = a._dims[-1].axis, b._dims[-1 - len(columns)].axis
    if not (left and right and same(left, right)):
        fact = f"In {spell(a._dims)} @ {spell(b._dims)}, the axes to sum over differ."
        dimensions.mismatch(fact, left, right)
    a, b = tiles.fill_past_edge(a, [left], 0), tiles.fill_past_edge(b, [right], 0)
    batch = broadcast(a._dims[:-2], b._dims[:-2])
    # Where whole axes collide, b keeps its own: it is the operand that most often stays in memory.
    joint = distinct((*batch, Dim(right), *columns, *rows))
    batch, (summed, *rest) = joint[: len(batch)], joint[len(batch) :]
    rows, columns = tuple(rest[len(columns) :]), tuple(rest[: len(columns)])
    first, second = _operand(a, -1, b, is_integer), _operand(b, -1 - len(columns), a, is_integer)
    first = conform(first, a._dims, (*batch, *rows, summed))
    second = conform(second, b._dims, (*batch, summed, *columns))
    dims = batch + rows + columns
    assert summed.axis
    total = build().add(Dot(summed.axis), [first, second], Value(I32 if is_integer else F32, axes_of(dims)))
    bounds.note_reduction(total, summed.axis, "add")
    return tiles.Tile(total, dims)


def _operand(tile: tiles.Tile, at: int, other: tiles.Tile, is_integer: bool) -> Value:
    value = bounds.masked(_narrowed(tile) if is_integer else tile._factor, tile._dims, [tile._dims[at]], 0)
    return bounds.without_idle_rows(value, tile._dims, tile._dims[at], other._dims)


def _narrowed(tile: tiles.Tile) -> Value:
    """An integer tile in the type of its memory: the load itself, if that is all it is."""
    source = current().find(value := tile._value)[0]
    if isinstance(source, Cast) and source.operands[0].dtype == tile._stored:
        return source.operands[0]
    return build().cast(value, tile._stored or value.dtype)
