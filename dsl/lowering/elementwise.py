"""Lowers the operations that compute each element from the elements at the same coordinates."""

from dataclasses import replace

from tilewright.core.dtypes import BOOL, E2M1, F16, F32, I32, MEMORY_TYPES, DType, is_signed, register_type
from tilewright.core.index import ZERO, Const, Expr, call, expr, select
from tilewright.core.layouts import Coordinates
from tilewright.ir.ops import Constant, Index, Map, Scalar
from tilewright.ir.planned_ops import Intrinsic, Origin
from tilewright.ir.tile import Op
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Dithered, Lazy, Rounded, Subtile, Tile


class _RoundedInFours(Rounded):
    def word(self, places: list[Coordinates]) -> Expr:
        if len(places) < 4:
            return super().word(places)
        return call(f"pack_four_{self.dtype}", I32, *map(self.source.element, places))


def constant(thread: Thread, op: Constant, subtile: Subtile, operands: list[Tile]) -> Tile:
    dtype, number = op.result.dtype, op.value
    if dtype.is_float:
        value = Lazy(F32, lambda at: expr(float(number)))
        return value if dtype == F32 else Rounded(dtype, value)
    typed = expr(bool(number)) if dtype == BOOL else call(f"to_{dtype}", dtype, int(number))
    return Lazy(dtype, lambda at: typed)


def scalar(thread: Thread, op: Scalar, subtile: Subtile, operands: list[Tile]) -> Tile:
    value, is_integer = op.expr, isinstance(op.expr, Const) and op.expr.type not in (F32, BOOL)
    return Lazy(value.type, lambda at: call(f"to_{value.type}", value.type, value) if is_integer else value)


def index(thread: Thread, op: Index, subtile: Subtile, operands: list[Tile]) -> Tile:
    axis = op.axis
    first = thread.origin(axis) + thread.own(subtile.layout).get(axis, ZERO)

    def coordinate(at: Coordinates) -> Expr:
        value = thread.write.hoist(f"{axis}_first", first + (ZERO if axis.each else at.get(axis, ZERO)))
        value //= op.segment
        return call("to_i32", I32, value) if thread.write.is_static(value) else value

    return Lazy(I32, coordinate)


def origin(thread: Thread, op: Origin, subtile: Subtile, operands: list[Tile]) -> Tile:
    return Lazy(I32, lambda at: thread.origin(op.axis))


def first(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
    """Its operand was given a layout with no digit along the axis."""
    return Lazy(op.result.dtype, operands[0].element)


def apply(thread: Thread, op: Map, subtile: Subtile, operands: list[Tile]) -> Tile:
    dtype = op.result.dtype
    return Lazy(dtype, lambda at: call(op.function, dtype, *(tile.element(at) for tile in operands)))


def intrinsic(thread: Thread, op: Intrinsic, subtile: Subtile, operands: list[Tile]) -> Tile:
    return Lazy(F32, lambda at: call(op.call, F32, *(tile.element(at) for tile in operands)))


def zero_outside(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
    (inside, tile), kind = operands, register_type(op.result.dtype)
    return Lazy(tile.dtype, lambda at: call("select", kind, inside.element(at), tile.element(at), Const(0, kind)))


def reinterpret(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
    return Lazy(op.result.dtype, operands[0].element)


def stochastic_round(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
    return Dithered(F32, Lazy(I32, lambda at: call("bits", I32, operands[0].element(at))), operands[1])


def cast(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
    (source,), dtype = operands, op.result.dtype
    if source.dtype == dtype:
        return source if isinstance(source, Rounded) else Lazy(dtype, source.element)
    if dtype in MEMORY_TYPES:
        return Lazy(dtype, source.element)
    if source.dtype in MEMORY_TYPES:
        return Lazy(I32, lambda at: extended(source.element(at), source.dtype))
    if dtype == F32:
        return widened(source)
    if dtype == E2M1 and isinstance(source, Dithered):
        return replace(source, dtype=dtype)
    if dtype.is_float:
        # Beside a matrix unit every instruction counts. A chip that converts codes in pairs does so both ways.
        is_native = thread.has_mma and thread.target.decoder(dtype, BOOL, F16)
        return (_RoundedInFours if is_native else Rounded)(dtype, source)
    if dtype == BOOL:
        return Lazy(BOOL, lambda at: call("ne", BOOL, source.element(at), 0.0 if source.dtype == F32 else 0))
    if source.dtype == BOOL:
        return Lazy(dtype, lambda at: call(f"to_{dtype}", dtype, select(source.element(at), 1, 0)))
    return Lazy(dtype, lambda at: call(f"to_{dtype}", dtype, source.element(at)))


def extended(word: Expr, dtype: DType) -> Expr:
    if not (spare := 32 - dtype.bits):
        return word
    if is_signed(dtype):
        return call("shr", I32, call("shl", I32, word, spare), spare)
    return call("and", I32, word, 2**dtype.bits - 1)


def widened(tile: Tile) -> Tile:
    if tile.dtype == F32:
        return tile
    if tile.dtype == BOOL:
        return Lazy(F32, lambda at: call("select", F32, tile.element(at), 1.0, 0.0))
    function = f"widen_{tile.dtype}" if tile.dtype.is_float else "to_f32"
    return Lazy(F32, lambda at: call(function, F32, tile.element(at)))
