"""The instruction sequences that decode and multiply codes. A target's own records say what each must give."""

from functools import cache

import numpy as np

from tilewright.core.dtypes import BOOL, I32, DType
from tilewright.core.index import evaluate
from tilewright.core.layouts import volume
from tilewright.interpret.memory import code_values
from tilewright.ir.hardware import Decoder, K
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.machine import Warp
from tilewright.simulator.registers import Span
from tilewright.simulator.scalars import NARROW_TYPES, Array, Value, elements
from tilewright.simulator.table import instruction
from tilewright.targets.model import Target


def _mark(target: Target, scale: DType, dtype: DType) -> int:
    for index, decoder in enumerate(target.decoders):
        if (decoder.scale, decoder.dtype) == (scale, dtype):
            return 0x5CA1 << 16 | index << 8
    raise Fault(Kind.MALFORMED, f"no decoder takes {scale} scales to {dtype}")


@instruction()
def spread_scale(warp: Warp, bits: Value, *, scale: DType, dtype: DType) -> Array:
    """The form is opaque. Here it is the scale's bits, under a mark that names the decoders it was made for."""
    return np.asarray(warp.each(bits)[None] & 0xFF | _mark(warp.launch.target, scale, dtype), np.int32)


@cache
def _code_shifts(decoder: Decoder) -> Array:
    places = [evaluate(decoder.order.coordinates(reg=i)[K], {}) for i in range(volume(decoder.order.digits))]
    return np.array([place * decoder.element.bits for place in places])


def _unscaled(warp: Warp, word: Value, decoder: Decoder) -> Array:
    """The values of each lane's codes, in the decoder's order."""
    codes = warp.each(word)[:, None] >> _code_shifts(decoder) & (1 << decoder.element.bits) - 1
    return np.asarray(code_values(decoder.element).take(codes))


@instruction()
def decode(warp: Warp, word: Value, spread: Value, *, element: DType, dtype: DType, scale: DType) -> Array:
    if not (decoder := warp.launch.target.decoder(element, scale, dtype)):
        raise Fault(Kind.MALFORMED, f"no decoder takes {element} with {scale} scales to {dtype}")
    return _decoded(warp, word, spread, decoder)


def _decoded(warp: Warp, word: Value, spread: Value, decoder: Decoder) -> Array:
    target, spread, scale, dtype = warp.launch.target, warp.each(spread), decoder.scale, decoder.dtype
    if scale != BOOL and (spread & ~0xFF != _mark(target, scale, dtype)).any():
        raise Fault(Kind.MALFORMED, f"its scale didn't come from a spread_scale of {scale} for {dtype}")
    factors = 1 if scale == BOOL else code_values(scale).take(spread & 0xFF)[:, None]
    values = _unscaled(warp, word, decoder) * decoder.gain * factors
    return np.asarray(values.astype(NARROW_TYPES[dtype]).view(np.int32).T)


@instruction()
def decode_reduced(warp: Warp, word: Value, spread: Value, *, element: DType, dtype: DType, scale: DType) -> Array:
    decoder = warp.launch.target.decoder(element, scale, dtype)
    if not (decoder and decoder.reduced_gain):
        raise Fault(Kind.MALFORMED, f"no decoder of {element} with {scale} scales to {dtype} has a reduced gain")
    return _decoded(warp, word, spread, decoder.reduced)


def _centering(target: Target, element: DType, dtype: DType) -> tuple[Decoder, int]:
    if decoder := target.decoder(element, I32, dtype):
        return decoder, 0x2E << 24 | target.decoders.index(decoder) << 16
    raise Fault(Kind.MALFORMED, f"no decoder takes {element} with zero points to {dtype}")


@instruction()
def spread_zero(warp: Warp, zero: Value, *, element: DType, dtype: DType) -> Array:
    """The form is opaque. Here it is the low half of the zero point, under a mark that names its decoder."""
    return np.asarray(warp.each(zero)[None] & 0xFFFF | _centering(warp.launch.target, element, dtype)[1], np.int32)


@instruction()
def center(warp: Warp, word: Value, spread: Value, *, element: DType, dtype: DType) -> Array:
    (decoder, mark), spread = _centering(warp.launch.target, element, dtype), warp.each(spread)
    if (spread & ~0xFFFF != mark).any():
        raise Fault(Kind.MALFORMED, f"its zero point didn't come from a spread_zero of {element} for {dtype}")
    values = _unscaled(warp, word, decoder) - spread.astype(np.int16)[:, None]
    return np.asarray(values.astype(NARROW_TYPES[dtype]).view(np.int32).T)


def _gain(warp: Warp, element: DType, total: DType) -> float:
    for dot in warp.launch.target.code_dots:
        if (dot.element, dot.total) == (element, total):
            return dot.gain
    raise Fault(Kind.MALFORMED, f"no dot product sums {element} in {total}")


@instruction()
def spread_codes(warp: Warp, word: Value, *, element: DType, total: DType) -> Array:
    """The form is opaque. Here it is the word, then its complement, twice."""
    _gain(warp, element, total)
    return np.asarray([warp.each(word), ~warp.each(word)] * 2, np.int32)


@instruction()
def dot_codes(warp: Warp, acc: Value, word: Value, words: Span, *, element: DType, total: DType) -> Array:
    """Of a float total's two halves, the low one takes the even codes, and each is rounded after every product."""
    spread = words.read()
    if len(spread) != 4 or (spread != [spread[0], ~spread[0]] * 2).any():
        raise Fault(Kind.MALFORMED, "its last operand didn't come from a spread_codes")
    left, right = (elements(np.asarray(x, np.int32)[:, None], element) for x in (warp.each(word), spread[0]))
    products = _gain(warp, element, total) * left.astype(np.float64) * right
    if total == I32:
        return np.asarray(warp.each(acc) + products.sum(1).astype(np.int64))[None].astype(np.int32)
    halves = warp.each(acc).astype(np.int32)[:, None].view(NARROW_TYPES[total])
    for pair in products.reshape(warp.lanes, -1, 2).swapaxes(0, 1):
        halves = (halves + pair).astype(halves.dtype)
    return np.asarray(halves.view(np.int32).T)
