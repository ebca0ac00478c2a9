"""What indexing, sorting and reshaping a tile append to the IR.

These are the bodies of methods of `Tile`, so the two modules import each other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from tilewright.core.dtypes import I32, I64
from tilewright.core.errors import ArgumentError
from tilewright.core.integers import power_of_two
from tilewright.ir.functions import neutral
from tilewright.ir.tensors import MAX_EXTENT
from tilewright.ir.tile import Axis
from tilewright.language import tiles
from tilewright.language.dims import (
    Dim,
    Dims,
    Edge,
    Shaped,
    axes_of,
    distinct,
    length_of,
    position_in,
    relabel,
    same,
    spell,
)
from tilewright.language.recorder import current, refuse
from tilewright.language.values import whole_axes


def sort(tile: tiles.Tile, dim: object, count: int | None, is_descending: object) -> tiles.Sorted:
    if not isinstance(is_descending, bool):
        refuse(f"The order of a sort can't be {is_descending!r}.", "Give True or False, from a keyword-only parameter.")
    at = position_in(tile._dims, dim)
    dtype = tile._dtype if tile._dtype.bits >= 16 else tiles.promoted(tile._dtype, I32)
    last = -math.inf if is_descending and dtype.is_float else neutral("max" if is_descending else "min", dtype)
    source = tiles.Tile(tiles.as_value(tile, dtype), tile._dims)._shaped(at, last)
    results = whole_axes.first_in_order(source, at, count, is_descending)
    values, indices = (whole_axes.stretching(x, at) if count else x for x in results)
    restored = Shaped(tiles.as_value(tiles.Tile(*values), tile._dtype), values.dims)
    return tiles.Sorted(tile._moved(restored), tiles.Tile(*indices))


def is_key(entry: object) -> bool:
    is_position = isinstance(entry, tiles.Tile | Integral) and tiles.dtype_of(entry) in (I32, I64)
    return is_position or entry is None or entry is Ellipsis or isinstance(entry, slice)


def part(tile: tiles.Tile, at: int, entry: object) -> tiles.Tile:
    if isinstance(entry, tiles.Tile) and not isinstance(entry, tiles.Size):
        return tile._moved(whole_axes.indexed(tile._shaped(at), at, as_positions(entry)))
    key = tiles.pinned_slice(entry) if isinstance(entry, slice) else tiles.pinned(entry, "A position")
    has_all = isinstance(key, slice) or tile._goes_on
    taken = whole_axes.sliced(tile._with_edges(at) if has_all else tile._shaped(at), at, key, not tile._operand)
    if isinstance(key, slice) and length_of(taken.dims[at].axis) == 1:
        taken = whole_axes.stretching(taken if tile._goes_on else tile._moved(taken)._shaped(at), at)
    return tile._moved(taken)


def as_positions(tile: tiles.Tile) -> Shaped:
    if tiles.dtype_of(tile) not in (I32, I64):
        refuse(f"Positions are integers, and these are {tile.dtype}.", "Convert them with .to(torch.int32).")
    near = tiles.apply("min", tiles.apply("max", tile, -1), MAX_EXTENT) if tile._dtype == I64 else tile
    return Shaped(tiles.as_value(near, I32), tile._dims)


def reshape(tile: tiles.Tile, shape: tuple[Any, ...]) -> tiles.Tile:
    dims, at = tile._dims, len(tile._dims) - 1
    if len(shape) == len(dims) + 1 and dims and (last := dims[-1].axis) and (length_of(last) or not last.parent):
        if last.parent or any(edge.resumes for edge in dims[-1].edges):
            value, dims = whole_axes.whole_at(tile._shaped(at), at, "reshapes")[0]
            return reshape(tile._moved(Shaped(value, (*dims[:-1], Dim(dims[-1].axis)))), shape)
        edges, length = dims[-1].edges, _segment_length(last, *shape[-2:])
        is_uneven = length and last.whole and last.size % length == 0 and length != power_of_two(length)
        if length and is_uneven and not edges and _describes(shape[:-2], dims[:-1]):
            return tile._moved(whole_axes.split_unevenly(tile._shaped(), length))
        if length and not any(edge.segments for edge in edges) and _describes(shape[:-2], dims[:-1]):
            segments, within = current().segments(last, length), current().whole(length, axes_of(dims))
            split = relabel(tile._value, (last,), (segments, within))
            cut = tuple(edge._replace(segments=segments) for edge in (Edge(), *edges) if not edge.start)
            return tile._view((*dims[:-1], Dim(segments, edges), Dim(within, cut)), split)
    if len(shape) == len(dims) - 1 and shape and (outer := dims[-2].axis) and (inner := dims[-1].axis) and inner.whole:
        value, edges = tile._value, dims[-2].edges
        if outer.whole and inner.size != power_of_two(inner.size) and not (edges or dims[-1].edges):
            flat = whole_axes.joined_unevenly(tile._shaped())
            if _describes(shape, flat.dims):
                return tile._moved(flat)
        if (count := length_of(outer)) and (outer.whole or inner.size != outer.segment):
            value, edges = tiles.fill_past_edge(tile, [outer], 0)._value, ()
            segments = current().segments(current().whole(count * inner.size, axes_of(dims[:-2])), inner.size)
            value, outer = relabel(value, (outer,), (segments,)), segments
        if outer.parent and inner.size != outer.segment:
            fact = f"Segments of {outer.segment} elements now have {inner.size}."
            refuse(fact, "Join segments of the length that they were split to.", ArgumentError)
        joined = (*dims[:-2], Dim(outer.parent, edges))
        if outer.parent and _describes(shape, joined) and distinct(joined) == joined:
            return tile._moved(Shaped(relabel(value, (outer, inner), (outer.parent,)), joined))
    remedy = "reshape splits the last axis into segments, as in reshape(n, -1, 16), or joins them, as in reshape(n, m)."
    return refuse(f"A tile of {spell(dims)} can't take this shape.", remedy)


def _segment_length(axis: Axis, count: object, length: object) -> int | None:
    """That of a split into `count` by `length`. Only a whole axis can say how many segments it has."""
    if tiles.as_size(length) is None or tiles.as_size(count) is None:
        return None
    count, length = tiles.pinned(count, "A count of segments"), tiles.pinned(length, "A segment's length")
    length = axis.size // count if length == -1 and count > 0 else length
    return length if length > 0 and (count == -1 or (axis.whole and count * length == axis.size)) else None


def _is_inferred(size: object) -> bool:
    return isinstance(size, int) and size == -1


def _describes(shape: Sequence[object], dims: Dims) -> bool:
    return all(
        _is_inferred(size) or same(tiles.as_dim(size).axis, dim.axis) for size, dim in zip(shape, dims, strict=True)
    )
