"""How a Python name's value crosses the end of a run-time loop or branch.

A value is a tree of tuples, lists and dicts. Leaves that are the same on every path stay as they are. The others
must be tiles or numbers, and take a `Form`: a dtype and dimensions that hold them all.
"""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple

from tilewright.core.dtypes import I32, DType
from tilewright.core.errors import LanguageError
from tilewright.core.index import ZERO, variables
from tilewright.ir.tile import Value
from tilewright.language import tiles
from tilewright.language.dims import Dim, Dims, Edge, axes_of, broadcast, spread
from tilewright.language.recorder import RowBounds
from tilewright.language.state.captures import is_atom, same
from tilewright.language.state.watch import watching
from tilewright.language.tiles import Size, Tile, apply, as_value, constant, dims_of, dtype_of
from tilewright.language.values import bounds


class Form(NamedTuple):
    dtype: DType
    dims: Dims

    def fit(self, leaf: object) -> Value:
        if not isinstance(leaf, Tile):
            return constant(leaf, self.dtype, axes_of(self.dims))
        return spread(as_value(leaf, self.dtype, self.dims), self.dims)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(branch, function) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", tuple if isinstance(tree, tuple) else list)(map_leaves(x, function) for x in tree)
    return function(tree)


def with_leaves(tree: Any, replacements: dict[int, Tile]) -> Any:
    """`tree` with the leaves at some positions replaced."""
    if not replacements:
        return tree
    remaining = iter([replacements.get(position, leaf) for position, leaf in enumerate(leaves(tree))])
    return map_leaves(tree, lambda _: next(remaining))


def join(one: Any, other: Any) -> dict[int, Form]:
    """The form of each leaf that differs, by position. Raises if the two values can't be one."""
    if one is other:
        return {}
    watching().open_tree((one, other))
    if repr(map_leaves(one, lambda _: None)) != repr(map_leaves(other, lambda _: None)):
        raise LanguageError("Its length or nesting changes.")
    pairs = enumerate(zip(leaves(one), leaves(other), strict=True))
    return {position: _form(x, y) for position, (x, y) in pairs if not _same(x, y)}


def kept_past(edge: Edge, before: Any, after: Any) -> Any:
    """What an iteration over a chunk leaves of a value. Past the chunk's edge, that is what it found."""
    changed = {}
    for position, (old, new) in enumerate(zip(leaves(before), leaves(after))):
        own = [x for _, edges in dims_of(new) for x in edges if _is_from(x, edge)]
        dims = tuple(Dim(axis, tuple(x for x in edges if x not in own)) for axis, edges in dims_of(new))
        if own and edge.start:
            changed[position] = new._view(dims)
        elif own and isinstance(old, Tile | Real):
            mask = tiles.fill_past_edge(Tile(constant(1, I32, axes_of(dims)), new._dims), axes_of(dims), 0)
            changed[position] = apply("select", mask._view(dims), new._view(dims), old)
    return with_leaves(after, changed)


def for_each_row(rows: RowBounds, before: Any, after: Any) -> Any:
    """What an iteration with bounds for each row leaves of a value. What it changes, it changes only in some rows."""
    changed = {}
    for position, (old, new) in enumerate(zip(leaves(before), leaves(after))):
        if _is_number(new) and not _same(old, new):
            value = as_value(new, dtype_of(new))
            if (dims := bounds.carried_by_rows(rows, value, dims_of(new))) != dims_of(new):
                changed[position] = Tile(spread(value, dims), dims)
    return with_leaves(after, changed)


def _is_from(edge: Edge, chunk: Edge) -> bool:
    if chunk.start:
        return edge.start is chunk.start
    return chunk.length in variables(edge.length or ZERO, edge.resumes or ZERO)


def _is_number(leaf: object) -> bool:
    return not leaf._is_range if isinstance(leaf, Tile) else isinstance(leaf, Real)


def _same(x: object, y: object) -> bool:
    if isinstance(x, Size) and isinstance(y, Size):
        return x._expr == y._expr
    return same(x, y) or (not is_atom(x) and watching().are_alike(x, y))


def _form(x: object, y: object) -> Form:
    for leaf in x, y:
        if not _is_number(leaf):
            raise LanguageError(f"It changes from {x!r} to {y!r}, and only tiles and numbers can.")
    one, other = dtype_of(x), dtype_of(y)
    return Form(one if one == other else tiles.promoted(one, other), broadcast(dims_of(x), dims_of(y)))
