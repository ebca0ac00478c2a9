"""What a grid or a loop yields: one tile of an extent, which indexes tensors and gives tiles their dimensions."""

from __future__ import annotations

from tilewright.core import index
from tilewright.core.dtypes import I32, I64
from tilewright.core.index import Expr, Var
from tilewright.core.locations import public
from tilewright.ir.ops import Bind
from tilewright.ir.tensors import MAX_EXTENT
from tilewright.ir.tile import Axis, Value
from tilewright.language.dims import Dim, Edge
from tilewright.language.recorder import build, current, refuse
from tilewright.language.tiles import Size, Tile, apply, as_size, as_value, dims_of, dtype_of, multiple_of


class TileVariable(Tile):
    """One tile of an extent. That of a `tw.each` is also a scalar."""

    def __init__(self, axis: Axis) -> None:
        super().__init__(build().index(axis))
        self._axis, self._name, self._is_range = axis, axis.name, not axis.each
        self._offset: Expr | None = index.ZERO if axis.open else None  # no call can check an open extent

    @property
    def _value(self) -> Value:
        if self._is_range:
            remedy = f"Use {self._name}.index for the positions, or {self._name}.offset(shift) to move the tile."
            refuse(f"{self._name} is a range of positions, not a number.", remedy)
        return self.index._value

    @property
    def _live_axis(self) -> Axis:
        if self._scope not in current().scopes:
            refuse(f"This uses {self._name} after the end of its loop.", "Move it into the loop.")
        return self._axis

    @property
    def index(self) -> Tile:
        """The positions in this tile, as integers."""
        axis = self._live_axis
        positions = Tile(self._held) if axis.each else Tile(build().index(axis), (Dim(axis),))
        positions._scope = self._scope if axis.each else positions._scope
        return positions if self._offset is None else apply("add", positions, Size(self._offset))

    @public
    def offset(self, by: object) -> TileVariable:
        """This tile, moved along a longer axis. It keeps its own edge."""
        if dims_of(by) or dtype_of(by) not in (I32, I64):
            remedy = f"Gather with {self._name}.index + shift." if dims_of(by) else "Convert it with .to(torch.int32)."
            refuse(f"An offset is an integer scalar, and this is {by!r}.", remedy)
        moved, shift, earlier = self._copy(), as_size(by), self._offset or index.ZERO
        if shift is not None and current().is_on_host(earlier):
            moved._offset = current().guard(shift + earlier)
        else:
            total = by if earlier == index.ZERO else apply("add", Tile(as_value(by, I64)), Size(earlier))
            moved._offset = bind_scalar(f"{self._name}_shift", total, low=-MAX_EXTENT)
        return moved

    def _as_dim(self) -> Dim:
        return Dim(self._live_axis) if self._is_range else super()._as_dim()

    def _copy(self) -> TileVariable:
        return TileVariable(self._live_axis)

    def __repr__(self) -> str:
        return f"<tile variable {self._name}>"


class Chunk(TileVariable):
    """The tile that `tw.chunks` yields: a whole axis, placed at `start` in an extent, that may end early."""

    def __init__(self, name: str, axis: Axis, start: Expr, edges: tuple[Edge, ...], extent: Expr | None) -> None:
        super().__init__(axis)
        self._name, self._start, self._edges, self._extent = name, start, edges, extent
        self._offset = index.ZERO if extent is None else None

    @property
    def index(self) -> Tile:
        within = Tile(build().index(self._live_axis), (self._as_dim(),))
        positions = within + Tile(build().scalar(self._start))
        return positions if self._offset is None else apply("add", positions, Size(self._offset))

    @property
    def _dim_edges(self) -> tuple[Edge, ...]:
        return *self._edges, Edge(start=self._start)

    def _as_dim(self) -> Dim:
        return Dim(self._live_axis, self._dim_edges)

    def _copy(self) -> TileVariable:
        return Chunk(self._name, self._live_axis, self._start, self._edges, self._extent)


def bind_scalar(
    name: str, number: object, low: int = 0, chunk: tuple[Axis, int] | None = None, multiple: int = 0
) -> Var:
    """A variable for an integer scalar, for ranges and offsets. An int64 is clamped to the range of extents."""
    multiple, is_signed = multiple or multiple_of(number), low < 0
    if dtype_of(number) == I64:
        number = apply("min", apply("max", number, low), MAX_EXTENT)
    var = Var(name, I32, -(2**31) * is_signed, 2**31 - 1 if is_signed else MAX_EXTENT, multiple)
    build().effect(Bind(var, chunk), [as_value(number, I32)])
    current().bound.add(var)
    return var
