"""Lowers the operations on words of codes: decoding them with their scales, and multiplying them as they are."""

from tilewright.core.dtypes import BOOL, F32, I32, elements_a_word
from tilewright.core.index import ZERO, Expr, call, expr
from tilewright.core.layouts import REG, Coordinates, Digit, take, volume
from tilewright.ir.hardware import K
from tilewright.ir.planned_ops import Decode, DotCodes
from tilewright.ir.tile import Axis, Value
from tilewright.lowering.elementwise import extended, widened
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Lazy, Rounded, Subtile, Tile, moved


def decode(thread: Thread, op: Decode, subtile: Subtile, operands: list[Tile]) -> Tile:
    """Codes times scales, or less zero points: by the target's decoder where the thread has whole words of codes."""
    (codes, scales), decoder, dtype = operands, op.decoder, op.result.dtype
    if decoder and decoder.scale == BOOL and volume(take(subtile.layout.of(REG), 2)[0]) == 2:
        return _decode_pairs(thread, op, subtile, codes)
    if decoder and isinstance(codes, Held) and codes.layout.registers > 1:
        axis, count = codes.layout.of(REG)[0].axis, volume(decoder.order.digits)
        ordered = subtile.layout.sort_registers(lambda d: min(d.weight, count) if d.axis is axis else count)
        (word, rest), block = take(ordered.of(REG), count), _scale_block(op.operands[1], scales, axis)
        if word == [Digit(axis, 1, count, REG, 1)] and block >= count:
            order = decoder.order.rename({K: axis}).of(REG)
            subtile = Subtile(ordered.with_registers([*order, *rest]), subtile.start)
            return _decode_words(thread, op, subtile, codes, scales, block)

    def product(at: Coordinates) -> Expr:
        if scales.dtype == I32:
            return call("to_f32", F32, call("sub", I32, extended(codes.element(at), codes.dtype), scales.element(at)))
        value = call("mul", F32, widened(codes).element(at), widened(scales).element(at))
        return call("mul", F32, value, decoder.gain) if decoder and decoder.gain != 1 else value

    return Lazy(F32, product) if dtype == F32 else Rounded(dtype, Lazy(F32, product))


def _scale_block(value: Value, scales: Tile, axis: Axis) -> int:
    """How many aligned neighbours along `axis` share a scale, among a thread's elements."""
    if not isinstance(scales, Held):
        return value.constancy.get(axis, 1)
    return min((digit.weight for digit in scales.layout.along(axis) if digit.unit == REG), default=axis.size)


def _decode_pairs(thread: Thread, op: Decode, subtile: Subtile, codes: Tile) -> Held:
    """Codes with no scale, which needn't be neighbours."""
    values = thread.registers(op.result, subtile.layout, op.result.name or "decoded")
    with thread.write.unrolled(subtile.count // 2) as i:
        word, out = codes.word([subtile.at(2 * i), subtile.at(2 * i + 1)]), values.array.span(i, 1)
        thread.write.do("decode", word, ZERO, out=out, element=codes.dtype, dtype=values.dtype, scale=BOOL)
    return values


def _decode_words(thread: Thread, op: Decode, subtile: Subtile, codes: Held, scales: Tile, block: int) -> Held:
    assert op.decoder
    write, value, decoder, axis = thread.write, op.result, op.decoder, subtile.layout.of(REG)[0].axis
    count, distinct = volume(decoder.order.digits), Subtile(subtile.layout.coarsen({axis: block}), subtile.start)
    spread = write.array("zeros" if decoder.scale == I32 else "scales", I32, distinct.count)
    with write.unrolled(distinct.count) as i:
        bits = scales.element(distinct.at(i))
        if decoder.scale == I32:
            write.do("spread_zero", bits, out=spread[i], element=decoder.element, dtype=decoder.dtype)
        else:
            write.do("spread_scale", bits, out=spread[i], scale=decoder.scale, dtype=decoder.dtype)
    values = thread.registers(value, subtile.layout, value.name or "decoded")
    words = count // values.per_word
    name = "decode_reduced" if decoder.gain == decoder.reduced_gain else "decode"
    name, extra = ("center", {}) if decoder.scale == I32 else (name, {"scale": decoder.scale})
    attrs = {"element": codes.dtype, "dtype": values.dtype, **extra}
    with write.unrolled(subtile.count // count) as i:
        at = subtile.at(i * count)
        word = codes.word([moved(at, {axis: expr(e)}) for e in range(count)])
        scale = spread[distinct.layout.index(REG, at)]
        write.do(name, word, scale, out=values.array.span(i * words, words), **attrs)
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
