"""Activations and their slopes, as functions of tiles, and the ways in which a cast fuses them.

For finite inputs the formulas are Transformer Engine's, operation for operation. Any other gives no finite result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.core.formats import FP8, one_of
from tilewright.ops.custom import refuse

Tile = Any
Function = Callable[[Tile], Tile]


def identity(x: Tile) -> Tile:
    return x


def if_finite(y: Tile, x: Tile) -> Tile:
    """y, to the sign of its zero, where x is finite. Elsewhere NaN."""
    return y - (x - x)


def storable(x: Tile, target: tw.Tensor) -> Tile:
    """x, with NaN for each infinity that a store to `target` would saturate."""
    return if_finite(x, x) if target.dtype in FP8 else x


def _strict(function: Function) -> Function:
    """For a function that would take NaN or an infinity to a number."""
    return lambda x: if_finite(function(x), x)


def gelu(x: Tile) -> Tile:
    return x * (0.5 + 0.5 * tw.tanh(x * (0.79788456 + 0.03567741 * x * x)))


def gelu_slope(x: Tile) -> Tile:
    t = tw.tanh(0.79788456 * x * (1 + 0.044715 * x * x))
    return 0.5 * x * ((1 - t * t) * (0.79788456 + 0.1070322243 * x * x)) + 0.5 * (1 + t)


def silu(x: Tile) -> Tile:
    return x * tw.sigmoid(x)


def silu_slope(x: Tile) -> Tile:
    s = tw.sigmoid(x)
    return x * s * (1 - s) + s


def sigmoid_slope(x: Tile) -> Tile:
    s = tw.sigmoid(x)
    return s * (1 - s)


ACTIVATIONS: dict[str, tuple[Function, Function]] = {
    "gelu": (gelu, gelu_slope),
    "qgelu": (lambda x: x * tw.sigmoid(1.702 * x), lambda x: silu_slope(1.702 * x)),
    "relu": (_strict(lambda x: tw.maximum(x, 0.0)), _strict(lambda x: tw.where(x > 0, 1.0, 0.0))),
    "sigmoid": (_strict(tw.sigmoid), _strict(sigmoid_slope)),
    "silu": (silu, silu_slope),
    "srelu": (_strict(lambda x: tw.where(x > 0, x * x, 0.0)), _strict(lambda x: tw.maximum(2 * x, 0.0))),
}


def find_activation(name: str | None) -> tuple[Function, Function]:
    if name is None or name not in ACTIVATIONS:
        refuse(f"The activation is {name!r}.", f"Use {one_of(map(repr, ACTIVATIONS))}.")
    return ACTIVATIONS[name]


def check_limit(limit: float | None) -> None:
    if limit is not None and not limit > 0:
        refuse(f"limit is {limit}.", "Pass a positive number, or None to clamp nothing.")


def clamped(left: Tile, right: Tile, limit: float | None) -> tuple[Tile, Tile]:
    """The halves of a gate, as clamped SwiGLU has them if there is a limit."""
    if limit is None:
        return left, right
    return if_finite(tw.minimum(left, limit), left), if_finite(tw.minimum(tw.maximum(right, -limit), limit) + 1, right)


class Fusion(NamedTuple):
    """What is computed between a cast's load and its store. A gate is the right half of the last dimension."""

    act: Function = identity
    slope: Function = identity
    gated: bool = False
    limit: float | None = None

    def width(self, x: tw.Tensor) -> Tile:
        """The extent that `n` runs over."""
        return x.shape[-1] // 2 if self.gated else x.shape[-1]

    def tiles(self, x: tw.Tensor, grad: tw.Tensor | None, rows: list[Tile], n: Tile) -> list[tuple[Tile, Tile]]:
        """Each tile of the result, after its columns. A gated gradient has two."""
        if not self.gated:
            v = x[*rows, n]
            return [(n, self.act(v) if grad is None else grad[*rows, n] * self.slope(v))]
        left, right = n.offset(0), n.offset(self.width(x))
        v, u, limit = x[*rows, left], x[*rows, right], self.limit
        inner, gate = clamped(v, u, limit)
        if grad is None:
            return [(n, self.act(inner) * gate)]
        g = grad[*rows, n]
        dv, du = self.slope(inner) * g * gate, self.act(inner) * g
        if limit is not None:
            dv, du = tw.where(v > limit, dv - dv, dv), tw.where(abs(u) > limit, du - du, du)  # zero, or else NaN
        return [(left, dv), (right, du)]
