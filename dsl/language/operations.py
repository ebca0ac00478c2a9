"""The language's functions on tiles. Each takes Python numbers and run-time scalars too."""

from tilewright.core.locations import public
from tilewright.language.dims import axes_of, distinct, spread
from tilewright.language.recorder import refuse
from tilewright.language.tiles import Tile, apply, as_dim, as_value, constant, dims_of, dtype_of, promoted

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
    if isinstance(value, Tile):
        return Tile(spread(as_value(value, dtype), dims), dims)
    return Tile(constant(value, dtype, axes_of(dims)), dims)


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
def exp(x: Operand) -> Tile:
    return apply("exp", x)


@public
def log(x: Operand) -> Tile:
    return apply("log", x)


@public
def tanh(x: Operand) -> Tile:
    return apply("tanh", x)


@public
def sigmoid(x: Operand) -> Tile:
    return apply("sigmoid", x)


@public
def sqrt(x: Operand) -> Tile:
    return apply("sqrt", x)


@public
def rsqrt(x: Operand) -> Tile:
    return apply("rsqrt", x)
