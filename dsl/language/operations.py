"""The language's functions on tiles. Each takes Python numbers and run-time scalars too."""

from collections.abc import Callable

from tilewright.core.locations import public
from tilewright.language.carrying import Form
from tilewright.language.dims import distinct
from tilewright.language.recorder import refuse
from tilewright.language.tiles import Tile, apply, as_dim, dims_of, dtype_of, promoted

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


def _unary(name: str) -> Callable[[Operand], Tile]:
    def function(x: Operand) -> Tile:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    return public(function)


exp, log, tanh, sigmoid, sqrt, rsqrt = map(_unary, ("exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt"))
