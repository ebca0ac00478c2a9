"""Lowers the operations that compute each element from the elements at the same coordinates."""

from dataclasses import replace

from tilewright.core.dtypes import BOOL, BYTES, E2M1, F32, I8, I32, elements_a_word
from tilewright.core.index import TRUE, ZERO, Const, Expr, call, expr, select
from tilewright.core.layouts import REG, Coordinates, Digit, take, volume
from tilewright.ir.hardware import Decoder, K
from tilewright.ir.ops import Constant, Index, Map, Scalar
from tilewright.ir.planned_ops import Decode, DotCodes, Mask
from tilewright.ir.tile import Axis, Op, Value
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Dithered, Held, Lazy, Rounded, Subtile, Tile, moved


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


def first(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
    """Its operand was given a layout with no digit along the axis."""
    return Lazy(op.result.dtype, operands[0].element)


def apply(thread: Thread, op: Map, subtile: Subtile, operands: list[Tile]) -> Tile:
    dtype = op.result.dtype
    if isinstance(op, Mask) and operands[0].element(subtile.at(0)) == TRUE:
        return Lazy(dtype, operands[1].element)
    return Lazy(dtype, lambda at: call(op.function, dtype, *(tile.element(at) for tile in operands)))


def stochastic_round(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
    return Dithered(F32, Lazy(I32, lambda at: call("bits", I32, operands[0].element(at))), operands[1])


def cast(thread: Thread, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
    (source,), dtype = operands, op.result.dtype
    if source.dtype == dtype:
        return source if isinstance(source, Rounded) else Lazy(dtype, source.element)
    if dtype in BYTES:
        return Lazy(dtype, source.element)
    if source.dtype == I8:
        return Lazy(I32, lambda at: call("shr", I32, call("shl", I32, source.element(at), 24), 24))
    if source.dtype in BYTES:
        return Lazy(I32, lambda at: call("and", I32, source.element(at), 255))
    if dtype == F32:
        return widened(source)
    if dtype == E2M1 and isinstance(source, Dithered):
        return replace(source, dtype=dtype)
    if dtype.is_float:
        return Rounded(dtype, source)
    if dtype == BOOL:
        return Lazy(BOOL, lambda at: call("ne", BOOL, source.element(at), 0.0 if source.dtype == F32 else 0))
    if source.dtype == BOOL:
        return Lazy(dtype, lambda at: call(f"to_{dtype}", dtype, select(source.element(at), 1, 0)))
    return Lazy(dtype, lambda at: call(f"to_{dtype}", dtype, source.element(at)))


def widened(tile: Tile) -> Tile:
    if tile.dtype == F32:
        return tile
    if tile.dtype == BOOL:
        return Lazy(F32, lambda at: call("select", F32, tile.element(at), 1.0, 0.0))
    function = f"widen_{tile.dtype}" if tile.dtype.is_float else "to_f32"
    return Lazy(F32, lambda at: call(function, F32, tile.element(at)))


def decode(thread: Thread, op: Decode, subtile: Subtile, operands: list[Tile]) -> Tile:
    """Codes times scales: by the target's decoder where the thread has whole words of codes, else one by one."""
    (codes, scales), decoder, dtype = operands, op.decoder, op.result.dtype
    if decoder and isinstance(codes, Held) and isinstance(scales, Held) and codes.layout.registers > 1:
        axis, count = codes.layout.of(REG)[0].axis, volume(decoder.order.digits)
        ordered = subtile.layout.sort_registers(lambda d: min(d.weight, count) if d.axis is axis else count)
        word, rest = take(ordered.of(REG), count)
        if word == [Digit(axis, 1, count, REG, 1)] and _scale_block(scales, axis) >= count:
            order = decoder.order.rename({K: axis}).of(REG)
            subtile = Subtile(ordered.with_registers([*order, *rest]), subtile.start)
            return _decode_words(thread, op.result, decoder, subtile, codes, scales)

    def product(at: Coordinates) -> Expr:
        value = call("mul", F32, widened(codes).element(at), widened(scales).element(at))
        return call("mul", F32, value, decoder.gain) if decoder and decoder.gain != 1 else value

    return Lazy(F32, product) if dtype == F32 else Rounded(dtype, Lazy(F32, product))


def _scale_block(scales: Held, axis: Axis) -> int:
    """How many aligned neighbours along `axis` share a scale, among a thread's elements."""
    return min((digit.weight for digit in scales.layout.along(axis) if digit.unit == REG), default=axis.size)


def _decode_words(thread: Thread, value: Value, decoder: Decoder, subtile: Subtile, codes: Held, scales: Held) -> Held:
    write, count, axis = thread.write, volume(decoder.order.digits), subtile.layout.of(REG)[0].axis
    distinct = Subtile(subtile.layout.coarsen({axis: _scale_block(scales, axis)}), subtile.start)
    spread = write.array("scales", I32, distinct.count)
    with write.unrolled(distinct.count) as i:
        bits = scales.element(distinct.at(i))
        write.do("spread_scale", bits, out=spread[i], scale=decoder.scale, dtype=decoder.dtype)
    values = thread.registers(value, subtile.layout, value.name or "decoded")
    words = count // values.per_word
    attrs = {"element": codes.dtype, "dtype": values.dtype, "scale": decoder.scale}
    with write.unrolled(subtile.count // count) as i:
        at = subtile.at(i * count)
        word = codes.word([moved(at, {axis: expr(e)}) for e in range(count)])
        scale = spread[distinct.layout.index(REG, at)]
        write.do("decode", word, scale, out=values.array.span(i * words, words), **attrs)
    return values


def dot_codes(thread: Thread, op: DotCodes, subtile: Subtile, operands: list[Tile]) -> Tile:
    """The sum of each segment. The smaller operand's words are spread out once, and serve every row of the larger."""
    (large, small), axis, segment, write = operands, op.axis, op.segment, thread.write
    count, attrs = elements_a_word(large.dtype), {"element": large.dtype, "total": op.total}

    def word(codes: Tile, at: Coordinates) -> Expr:
        return codes.word([moved(at, {axis: expr(e)}) for e in range(count)])

    words = Subtile(op.operands[1].register_layout.coarsen({axis: count}))
    spread = write.array("spread", I32, 4 * words.count)
    with write.unrolled(words.count) as i:
        write.do("spread_codes", word(small, words.at(i)), out=spread.span(4 * i, 4), **attrs)
    segments = Subtile(subtile.layout.coarsen({axis: segment}), subtile.start)
    sums = write.array("sums", I32, segments.count, ZERO)
    with write.unrolled(segments.count) as i, write.unrolled(segment // count, "j") as j:
        at = moved(segments.at(i), {axis: j * count})
        factors = spread.span(4 * words.layout.index(REG, at), 4)
        write.do("dot_codes", sums[i], word(large, at), factors, out=sums[i], **attrs)
    totals = Held(I32, sums, segments.layout)
    if op.total == I32:
        return widened(totals)

    def added(at: Coordinates) -> Expr:
        halves = totals.element(at), call("shr", I32, totals.element(at), 16)
        return call("add", F32, *(call(f"widen_{op.total}", F32, half) for half in halves))

    return Lazy(F32, added)
