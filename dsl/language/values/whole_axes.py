"""Slices, joins, gathers and sorts, which look across an axis and so need all of it in one tile."""

from collections.abc import Callable

from tilewright.core import index
from tilewright.core.dtypes import I32, total_type
from tilewright.core.errors import ArgumentError
from tilewright.core.index import ZERO, Expr
from tilewright.core.integers import power_of_two
from tilewright.ir.ops import Gather, Load, Slice, Sort
from tilewright.ir.rewrite import Builder
from tilewright.ir.tile import Axis, Subscript, Value, joined_axes
from tilewright.language.dims import (
    Dim,
    Dims,
    Edge,
    Shaped,
    axes_of,
    broadcast,
    conform,
    length_of,
    relabel,
    spell,
    spread,
)
from tilewright.language.recorder import build, current, refuse

_LEAST_LOADED = 8  # neighbours in memory, which are worth a load of their own


def whole_at(tile: Shaped, at: int, verb: str) -> tuple[Shaped, Axis]:
    """The tile with a whole axis for that dimension, and the axis."""
    axis, others = tile.dims[at].axis, axes_of(tile.dims)
    if axis and axis.whole:
        return tile, axis
    if axis and length_of(axis) is None:
        fact = f"This {verb} a tile of {spell(tile.dims)} along {axis.parent or axis}, of which it sees only one tile."
        refuse(fact, "Take the whole axis with `:`, or cut it with tw.chunks or into segments with reshape.")
    own = current().whole(length_of(axis) or 0 if axis else 1, others)
    dims = _with(tile.dims, at, Dim(own))
    return Shaped(spread(conform(tile.value, tile.dims, dims), dims), dims), own


def _with(dims: Dims, at: int, *new: Dim) -> Dims:
    return (*dims[:at], *new, *dims[at + 1 :])


def _fresh(length: int, dims: Dims, at: int) -> Axis:
    return current().whole(length, axes_of(_with(dims, at)))


def resolved(key: slice, length: Callable[[], int]) -> tuple[range, int]:
    """The positions that a slice of compile-time ints takes, and the least length that has both of its ends."""
    if key.step == 0:
        refuse("A slice's step can't be zero.", "Give a step of one or more.")
    ends = [end for end in (key.start, key.stop) if end is not None]
    needed = max((abs(end) for end in ends), default=0)
    is_open = key.stop is None or min(ends) < 0 or (key.step or 1) < 0
    return range(*key.indices(max(length(), needed) if is_open else needed)), needed


def spell_slice(key: slice) -> str:
    return ":".join("" if x is None else str(x) for x in (key.start, key.stop, key.step)).removesuffix(":")


def sliced(tile: Shaped, at: int, key: slice | int, may_reload: bool) -> Shaped:
    tile, old = whole_at(tile, at, "slices")
    if isinstance(key, int):
        positions, needed = range(key % max(old.size, 1), old.size), max(key, ~key) + 1
    else:
        positions, needed = resolved(key, lambda: old.size)
    if needed > old.size:
        text = key if isinstance(key, int) else spell_slice(key)
        fact = f"A tile of {spell(tile.dims)} has {old.size} elements along axis {at}, and {text} passes its end."
        refuse(fact, f"Stay within {old.size}, or leave the stop out.", ArgumentError)
    if isinstance(key, slice) and positions == range(old.size):
        return tile
    new = None if isinstance(key, int) else _fresh(len(positions), tile.dims, at)
    edges = tuple(_sliced_edge(edge, positions) for edge in _holes(tile.dims[at]))
    dims = _with(tile.dims, at, *[Dim(new, edges)] * bool(new))
    op, result = Slice(old, new, positions.start, positions.step), Value(tile.value.dtype, axes_of(dims))
    return Shaped((may_reload and _loaded(op, tile.value, result)) or build().add(op, [tile.value], result), dims)


def _holes(dim: Dim) -> list[Edge]:
    """The edges of chunks, each with where it ends."""
    assert dim.axis
    size = index.expr(dim.axis.size)
    own = (edge for edge in dim.edges if edge.length and not edge.segments)
    return [
        Edge(index.minimum(index.maximum(x.length or 0, 0), size), resumes=index.minimum(x.resumes or size, size))
        for x in own
    ]


def _covered(holes: list[Edge], start: Expr, stop: Expr) -> Expr:
    """How many of the positions from `start` to `stop` lie in any of them."""
    total = ZERO
    for i, hole in enumerate(holes):
        first, last = index.maximum(start, hole.length or 0), index.minimum(stop, hole.resumes or stop)
        if (last - first).high > 0:
            total += index.maximum(last - first, 0) - _covered(holes[:i], first, last)
    return total


def _sliced_edge(edge: Edge, positions: range) -> Edge:
    assert edge.length
    assert edge.resumes
    ends, step = (edge.length - positions.start, edge.resumes - positions.start), positions.step
    first, last = (index.ceil_div(x, step) for x in ends) if step > 0 else ((0 - x) // -step + 1 for x in ends[::-1])
    return Edge(first, resumes=last)


def stretching(tile: Shaped, at: int) -> Shaped:
    """A dimension of one element as one that broadcasts, as it does in torch."""
    if length_of(tile.dims[at].axis) != 1:
        return tile
    return Shaped(sliced(tile, at, 0, may_reload=False).value, _with(tile.dims, at, Dim()))


def _loaded(op: Slice, value: Value, result: Value) -> Value | None:
    """A slice of a load as a load, in the place of the first, unless it takes a few of each run of neighbours."""
    load, block = current().find(value)
    if not (isinstance(load, Load) and block and op.step == 1) or op.old in joined_axes(load.positions):
        return None
    if load.contiguous_axis is op.old and (not op.new or op.new.size < _LEAST_LOADED):
        return None
    add, positions, subscripts = Builder([], build().location), list(load.positions), list(load.index)
    d = next(d for d, axis in load.dimensions.items() if axis is op.old)
    offset = (subscripts[d].offset or index.ZERO) + op.start
    subscripts[d] = Subscript(op.new, offset) if op.new else Subscript(None)
    if not op.new:
        positions.insert(sum(entry.axis is None for entry in subscripts[:d]), add.scalar(offset))
    add.add(type(load)(load.tensor, tuple(subscripts), load.plane), positions, result)
    block.ops[block.ops.index(load) + 1 : 0] = add.ops
    return result


def _chosen(pieces: list[tuple[Value, int]], axis: Axis) -> Value:
    """Along `axis`, each piece up to its end."""
    if (half := len(pieces) // 2) == 0:
        return pieces[0][0]
    dtype, is_early = pieces[0][0].dtype, build().map("lt", build().index(axis), pieces[half - 1][1])
    halves = (build().cast(_chosen(x, axis), total_type(dtype)) for x in (pieces[:half], pieces[half:]))
    return build().cast(build().map("select", is_early, *halves), dtype)


def joined(tiles: list[Shaped], at: int) -> Shaped:
    """Tiles of one dtype and rank, one after another along that dimension."""
    tiles = [whole_at(tile, at, "joins")[0] if tile.dims[at].axis else tile for tile in tiles]
    lengths = [axis.size if (axis := tile.dims[at].axis) else 1 for tile in tiles]
    others = broadcast(*(_with(tile.dims, at, Dim()) for tile in tiles))
    new, pieces, end = _fresh(sum(lengths), others, at), list[tuple[Value, int]](), 0
    edges: list[Edge] = []
    for tile, length in (pair for pair in zip(tiles, lengths, strict=True) if pair[1]):
        old = tile.dims[at].axis and _fresh(length, others, at)
        edges += [_sliced_edge(edge, range(-end, 0)) for edge in (_holes(tile.dims[at]) if old else ())]
        value = conform(tile.value, tile.dims, _with(others, at, Dim(old)))
        result = Value(value.dtype, (*(axis for axis in value.axes if axis is not old), new))
        pieces.append((build().add(Slice(old, new, -end if old else 0), [value], result), end := end + length))
    dims = _with(others, at, Dim(new, tuple(edges)))
    return Shaped(_chosen(pieces, new) if pieces else build().constant(0, tiles[0].value.dtype, axes_of(dims)), dims)


def gathered(tile: Shaped, at: int, positions: Shaped) -> Shaped:
    """As torch's `gather`, but dimensions of size 1 broadcast."""
    tile, old = whole_at(tile, at, "gathers from")
    dims = broadcast(_with(tile.dims, at, Dim()), positions.dims)
    axis = _fresh(old.size, dims, at)
    operands = [conform(tile.value, tile.dims, _with(dims, at, Dim(axis))), conform(*positions, dims)]
    return Shaped(build().add(Gather(axis), operands, Value(tile.value.dtype, axes_of(dims))), dims)


def indexed(tile: Shaped, at: int, positions: Shaped) -> Shaped:
    """`tile` with the dimensions of `positions` in the place of that one."""
    count, after = len(positions.dims), len(tile.dims) - at - 1
    source = Shaped(tile.value, _with(tile.dims, at, tile.dims[at], *[Dim()] * (count - 1)))
    value, dims = gathered(source, at, Shaped(positions.value, (*(positions.dims or [Dim()]), *[Dim()] * after)))
    return Shaped(value, dims if count else _with(dims, at))


def split_unevenly(tile: Shaped, length: int) -> Shaped:
    """The last axis in segments whose length is no power of two, which a gather must make."""
    (*leading, last), compute = tile.dims, build().map
    outer = current().whole((length_of(last.axis) or 0) // length, axes_of(leading))
    inner = current().whole(length, [*axes_of(leading), outer])
    positions = compute("add", compute("mul", build().index(outer), length), build().index(inner))
    return indexed(tile, len(leading), Shaped(positions, (Dim(outer), Dim(inner))))


def joined_unevenly(tile: Shaped) -> Shaped:
    """The reverse, by way of segments that are padded to a power of two."""
    (*leading, (outer, _), (inner, _)), compute = tile.dims, build().map
    assert outer
    assert inner
    count, length, taken = outer.size, inner.size, axes_of(tile.dims)
    padded = current().whole(power_of_two(length), taken)
    value = build().add(Slice(inner, padded), [tile.value], Value(tile.value.dtype, (*taken[:-1], padded)))
    segments = current().segments(flat := current().whole(count * padded.size, axes_of(leading)), padded.size)
    value = relabel(relabel(value, (outer,), (segments,)), (segments, padded), (flat,))
    position = build().index(own := current().whole(count * length, axes_of(leading)))
    position = compute("add", position, compute("mul", compute("floordiv", position, length), padded.size - length))
    return indexed(Shaped(value, (*leading, Dim(flat))), len(leading), Shaped(position, (Dim(own),)))


def first_in_order(tile: Shaped, at: int, count: int | None, is_descending: bool) -> list[Shaped]:
    """The first `count` elements of a sort, or all of them; and where they came from."""
    edges, (tile, axis) = tile.dims[at].edges, whole_at(tile, at, "sorts")
    if count is not None and not 0 < count <= axis.size:
        fact = f"topk takes {count} elements from a tile of {spell(tile.dims)}, which has {axis.size} along axis {at}."
        refuse(fact, f"Take from 1 to {axis.size}.", ArgumentError)
    if any(edge.resumes for edge in edges):  # what they leave out goes to the end
        edges = (Edge(axis.size - _covered(_holes(Dim(axis, edges)), ZERO, index.expr(axis.size))),)
    new = Dim(axis, tuple(x for x in edges if not x.start)) if count is None else Dim(_fresh(count, tile.dims, at))
    assert new.axis
    dims, found = _with(tile.dims, at, new), []
    for gives_positions in False, True:
        result = Value(I32 if gives_positions else tile.value.dtype, axes_of(dims))
        op = Sort(axis, new.axis, is_descending, gives_positions)
        found.append(Shaped(build().add(op, [tile.value], result), dims))
    return found
