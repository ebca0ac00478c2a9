"""The language's functions on tiles. Each takes Python numbers and run-time scalars too."""

from collections.abc import Callable, Sequence

from tilewright.core.dtypes import I32
from tilewright.core.errors import ArgumentError
from tilewright.core.locations import public
from tilewright.language.carrying import Form
from tilewright.language.dims import Dim, broadcast, distinct, position_in, spell, with_either_keyword
from tilewright.language.recorder import build, current, refuse
from tilewright.language.tiles import Tile, apply, as_dim, as_value, dims_of, dtype_of, pinned, promoted
from tilewright.language.values import bits, whole_axes

Operand = Tile | float


@public
def zeros(*shape: Tile | int) -> Tile:
    """An fp32 tile of zeros. Each dimension is a tile variable, or a size, which makes a whole axis."""
    return full(*shape, value=0.0)


@public
def full(*shape: Tile | int, value: Operand) -> Tile:
    """A tile filled with one scalar: fp32 for a float, and an integer tile for an int."""
    dims, dtype = distinct([as_dim(size) for size in shape]), promoted(dtype_of(value))
    if dims_of(value):
        refuse("tw.full fills a tile with a scalar, not with another tile.", "Add the tile to tw.zeros(...).")
    return Tile(Form(dtype, dims).fit(value), dims)


@public
def where(condition: Operand, x: Operand, y: Operand) -> Tile:
    """`x` where the condition holds, and `y` elsewhere."""
    return apply("select", condition, x, y)


@public
def minimum(x: Operand, y: Operand) -> Tile:
    """The lesser of each pair, skipping NaN."""
    return apply("min", x, y)


@public
def maximum(x: Operand, y: Operand) -> Tile:
    """The greater of each pair, skipping NaN."""
    return apply("max", x, y)


@public
def arange(start: Tile | int, stop: Tile | int | None = None) -> Tile:
    """The int32 positions of a whole axis: up to `start`, or from it to before `stop`."""
    first, last = (pinned(end, "An end of tw.arange") for end in ((0, start) if stop is None else (start, stop)))
    if last < first:
        refuse(f"tw.arange can't have {last - first} elements.", "Give a length of zero or more.", ArgumentError)
    positions = Tile(build().index(axis := current().whole(last - first)), (Dim(axis),))
    positions._first, positions._counts = 0, True
    return positions + first if first else positions


def _alike(tiles: Sequence[Tile], name: str) -> list[Tile]:
    """The tiles in one dtype."""
    if not isinstance(tiles, list | tuple) or not tiles or not all(isinstance(tile, Tile) for tile in tiles):
        refuse(f"tw.{name} takes a list of tiles, not {tiles!r:.60}.", f"Write tw.{name}([x, y], axis).")
    if len({len(tile._dims) for tile in tiles}) > 1:
        fact = f"tw.{name} can't join tiles of {' and '.join(spell(tile._dims) for tile in tiles)}."
        refuse(fact, "Give each as many dimensions, as in x[:, None].")
    dtype, *others = {tile._dtype for tile in tiles}
    return [Tile(as_value(tile, promoted(dtype, *others) if others else dtype), tile._dims) for tile in tiles]


@with_either_keyword
@public
def cat(tiles: Sequence[Tile], dim: int = 0) -> Tile:
    """The tiles one after another, along a whole axis."""
    own = _alike(tiles, "cat")
    at = position_in(own[0]._dims, dim)
    joined = Tile(*whole_axes.joined([tile._with_edges(at) for tile in own], at))
    joined._stored = tiles[0]._stored if len({tile._stored for tile in tiles}) == 1 else None
    return joined


@with_either_keyword
@public
def stack(tiles: Sequence[Tile], dim: int = 0) -> Tile:
    """The tiles side by side, along a new whole axis."""
    at = position_in(_alike(tiles, "stack")[0]._dims, dim, extra=1)
    return cat([tile._view((*tile._dims[:at], Dim(), *tile._dims[at:])) for tile in tiles], at)


@public
def random(seed: Tile | int, *positions: Tile | int) -> Tile:
    """Uniform in [0, 1), by Philox. It depends only on the values of its integer arguments, which broadcast."""
    for operand in (operand for operand in (seed, *positions) if dtype_of(operand).is_float):
        refuse(f"tw.random takes integers, not {operand!r}.", "Give a seed and positions, such as m.index[:, None].")
    dims = broadcast(*map(dims_of, (seed, *positions)))
    key, *counters = (as_value(x, promoted(dtype_of(x), I32), dims) for x in (seed, *(positions or [0])))
    return Tile(bits.uniform(key, counters), dims)


def _unary(name: str, keeps_integers: bool = False) -> Callable[[Operand], Tile]:
    def function(x: Operand) -> Tile:
        return apply("add", x, 0) if keeps_integers and not dtype_of(x).is_float else apply(name, x)

    function.__name__ = function.__qualname__ = name
    return public(function)


exp, exp2, log, log2, sqrt, rsqrt = map(_unary, ("exp", "exp2", "log", "log2", "sqrt", "rsqrt"))
sin, cos, erf, tanh, sigmoid = map(_unary, ("sin", "cos", "erf", "tanh", "sigmoid"))
floor, ceil, round = (_unary(name, keeps_integers=True) for name in ("floor", "ceil", "round"))
