"""The functions of the thread IR, and the bits of its element types.

A value is one number if every lane is known to hold it, and otherwise an array with an entry for each lane. Integers
of both widths are Python's or int64, floats are float32. Arrays are never changed in place.
"""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.dtypes import BF16, BOOL, E2M1, E4M3, E5M2, F16, F32, I32, I64, DType
from tilewright.interpret.functions import high_product
from tilewright.interpret.memory import NUMPY_TYPES, code_values, rounded

Value = Any
Array = NDArray[Any]

REGISTER_TYPES: dict[DType, Any] = {BOOL: np.bool_, I32: np.int32, I64: np.int64, F32: np.float32}
NARROW_TYPES = {dtype: kind for dtype, kind in NUMPY_TYPES.items() if dtype.is_float and dtype.bits < 32}


def elements(packed: Array, dtype: DType) -> Array:
    """The elements packed along the last axis, first lowest, as f32."""
    codes: Array = np.ascontiguousarray(packed).view(np.uint16 if dtype.bits == 16 else np.uint8)
    if dtype.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    return code_values(dtype).take(codes)


def wrap_i32(x: Value) -> Value:
    return x.astype(np.int32).astype(np.int64) if isinstance(x, np.ndarray) else (int(x) + 2**31) % 2**32 - 2**31


def wrap_i64(x: Value) -> Value:
    return x if isinstance(x, np.ndarray) else (int(x) + 2**63) % 2**64 - 2**63


def _settled(x: Array) -> Value:
    """A result of NumPy's, in this module's form."""
    return x if x.ndim else x[()] if x.dtype == np.float32 else x.item()


def _to_integer(bits: int, x: Value) -> Value:
    if type(x) is int:
        return x
    x = np.asarray(x)
    if x.dtype != np.float32:
        return _settled(x.astype(np.int64))
    limit = 2 ** (bits - 1)
    whole = np.where(abs(x) < limit, x, 0).astype(np.int64)
    return _settled(np.where(x >= limit, limit - 1, np.where(x <= -limit, -limit, whole)))


def _dividing(function: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    return function(x, y) if isinstance(y, np.ndarray) or y else 0  # NumPy itself gives 0 for a zero divisor


def _extreme(function: Callable[[Value, Value], Value], is_least: bool, x: Value, y: Value) -> Value:
    """Both vendors put -0 below +0, where NumPy goes by the operands' order."""
    found = function(x, y)
    if found.dtype.kind != "f" or np.count_nonzero(found) == found.size:
        return _settled(np.asarray(found))
    return _settled(np.where((x == y) & (np.signbit(x) == is_least), x, np.where(x == y, y, found)))


def _select(condition: Value, x: Value, y: Value) -> Value:
    return np.where(condition, x, y) if isinstance(condition, np.ndarray) else x if condition else y


def _not(x: Value) -> Value:
    return not x if isinstance(x, bool) else ~x


def _rounded(function: Callable[[Array], Array]) -> Callable[[Value], Value]:
    return lambda x: np.float32(function(np.asarray(x, np.float64)))


def _widen(dtype: DType, word: Value) -> Value:
    return code_values(dtype)[word & (1 << dtype.bits) - 1]


@cache
def _weights(bits: int, count: int) -> Array:
    return 1 << np.arange(count, dtype=np.int64) * bits


def _pack(dtype: DType, *values: Value) -> Value:
    rows = np.array(values if len(set(map(np.shape, values))) == 1 else np.broadcast_arrays(*values))
    return _weights(dtype.bits, len(rows)).dot(rounded(rows, dtype).view(f"u{max(1, dtype.bits // 8)}"))


def _dither(*words: Value) -> Value:
    def rounded_down(i: int) -> Value:
        x = np.asarray(words[i]).astype(np.int32).view(np.float32)
        size = np.fmin(abs(x), np.float32(6))
        size = np.where(size < 1, size + np.float32(1) - np.float32(1), size).astype(np.float64)
        step = np.select([size < 2, size < 4], [0.5, 1.0], 2.0)
        size = np.floor(size / step + (words[8 + i // 4] >> i % 4 * 8 & 255) / 256) * step
        return np.where(np.isnan(x), x, np.copysign(size, x)).astype(np.float32)

    return _pack(E2M1, *map(rounded_down, range(8)))


def _larger(dtype: DType, function: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """The signs are the operands' exclusive or, as NVIDIA's are."""
    sizes = (function(abs(_widen(dtype, x >> shift)), abs(_widen(dtype, y >> shift))) for shift in (0, 16))
    return _pack(dtype, *sizes) | (x ^ y) & 0x80008000


def _choose(position: Value, chosen: Value, *others: Value) -> Value:
    for number, other in enumerate(others, 1):
        chosen = _select(position == number, other, chosen)
    return chosen


def _pick_bytes(low: Value, high: Value, selector: Value) -> Value:
    picks = (selector >> 4 * i & 7 for i in range(4))
    return sum((_select(pick > 3, high, low) >> pick % 4 * 8 & 255) << 8 * i for i, pick in enumerate(picks))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne", "xor")},
    **{name: getattr(operator, f"{name}_") for name in ("and", "or")},
    "not": _not,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "mulhi": lambda x, y: _settled(np.asarray(np.uint64(x % 2**32) * np.uint64(y % 2**32) >> 32, np.int64)),
    "bits": lambda x: _settled(np.asarray(x, np.float32).view(np.int32).astype(np.int64)),
    "from_bits": lambda word: _settled(np.asarray(word).astype(np.int32).view(np.float32)),
    "min": partial(_extreme, np.fmin, True),
    "max": partial(_extreme, np.fmax, False),
    "max_nan": partial(_extreme, np.maximum, False),
    "if_finite": lambda x, y: x + y * np.float32(-0.0),
    "div": operator.truediv,
    "shared_div": operator.truediv,
    "floordiv": partial(_dividing, operator.floordiv),
    "mod": partial(_dividing, operator.mod),
    "select": _select,
    "choose": _choose,
    "descriptor": lambda address, offset=0: (address + offset) % 2**18 // 16,
    **{name: _rounded(getattr(np, name)) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt")},
    "falling_exp": lambda x: FUNCTIONS["exp"](x) * (1 - (x > 1) * np.float32(0.5)),  # plainly wrong above 1
    "flushed_exp2": lambda x: FUNCTIONS["exp2"](x) * (x >= -126),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "erf": _rounded(np.vectorize(math.erf)),
    "rsqrt": _rounded(lambda x: 1 / np.sqrt(x)),
    "sigmoid": _rounded(lambda x: 1 / (1 + np.exp(-x))),
    "pick_bytes": _pick_bytes,
    "dither_e2m1": _dither,
    "to_f32": lambda x: _settled(np.asarray(x).astype(np.float32)),
    "to_i32": partial(_to_integer, 32),
    "to_i64": partial(_to_integer, 64),
    **{f"widen_{dtype}": partial(_widen, dtype) for dtype in NARROW_TYPES},
    **{f"pack_{dtype}": partial(_pack, dtype) for dtype in NARROW_TYPES},
    **{f"pack_four_{dtype}": partial(_pack, dtype) for dtype in (E4M3, E5M2)},
    **{f"larger_{dtype}": partial(_larger, dtype, np.fmax) for dtype in (F16, BF16)},
    **{f"larger_nan_{dtype}": partial(_larger, dtype, np.maximum) for dtype in (F16, BF16)},
}
# Those that are other functions of i64.
WIDE_FUNCTIONS = {"mulhi": lambda x, y: _settled(high_product(np.asarray(x, np.int64), np.asarray(y, np.int64)))}
# Those whose integer results may pass their type's range, and wrap.
WRAPPING = {"add", "sub", "mul", "neg", "abs", "shl", "mulhi", "floordiv", "to_i32", "pick_bytes"}
WRAPPING |= {"pack_f16", "pack_bf16", "pack_e2m1", "dither_e2m1"}
WRAPPING |= {name for name in FUNCTIONS if name.startswith(("larger_", "pack_four_"))}

# These take the warp first.
WARP_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "thread_index": lambda warp: warp.threads,
    "block_index": lambda warp: warp.block.index,
    "shared_base": lambda warp: warp.block.shared.base,
    "opaque_lane": lambda warp, lane: lane,
    "opaque_zero": lambda warp, stage: stage >> 8,
    "uniform": lambda warp, x: warp.uniform(x),
}
