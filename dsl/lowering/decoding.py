"""Lowers the operations on words of codes: decoding them with their scales, and multiplying them as they are."""

from tilewright.core.dtypes import F32, I32, elements_a_word
from tilewright.core.index import ZERO, Expr, call, expr
from tilewright.core.layouts import REG, Coordinates, Digit, take, volume
from tilewright.ir.hardware import Decoder, K
from tilewright.ir.planned_ops import Decode, DotCodes
from tilewright.ir.tile import Axis, Value
from tilewright.lowering.elementwise import widened
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Lazy, Rounded, Subtile, Tile, moved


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
