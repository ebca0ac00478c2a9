"""The scalar functions and conversions of the tile IR, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tilewright.core.dtypes import BF16, DType
from tilewright.interpret.memory import NUMPY_TYPES, Array, rounded


def _in_fp64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


def high_product(x: Array, y: Array) -> Array:
    """The high half of the unsigned product, from products of quarters."""
    half, unsigned = x.dtype.itemsize * 4, np.dtype(f"u{x.dtype.itemsize}")
    (x1, x0), (y1, y0) = (np.divmod(value.astype(unsigned), 1 << half) for value in (x, y))
    middle = x1 * y0 + (x0 * y0 >> half)
    return np.asarray(x1 * y1 + (middle >> half) + (middle % (1 << half) + x0 * y1 >> half)).astype(x.dtype)


NUMPY_FUNCTIONS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "sqrt": np.sqrt,
    "min": np.fmin,
    "max": np.fmax,
    "max_nan": np.maximum,
    "select": np.where,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    **{name: _in_fp64(getattr(np, name)) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh")},
    "erf": _in_fp64(lambda x: torch.special.erf(torch.from_numpy(np.array(x))).numpy()),
    "sigmoid": _in_fp64(lambda x: 1 / (1 + np.exp(-x))),
    "rsqrt": _in_fp64(lambda x: 1 / np.sqrt(x)),
    "if_finite": lambda x, y: x + y * np.float32(-0.0),
    "mulhi": high_product,
    "bits": lambda x: x.view(np.int32),
    "from_bits": lambda x: x.view(np.float32),
}


def bit_patterns(x: Array, dtype: DType) -> Array:
    """Those of a narrow float's values. A 16-bit NaN keeps its payload, which the library's conversions don't."""
    x = np.asarray(x, np.float32)
    codes, wide = x.astype(NUMPY_TYPES[dtype]).view(f"u{dtype.bits // 8}").astype(np.int32), x.view(np.int32)
    if dtype.bits == 16:
        payload = wide >> 16 & 0x7FFF if dtype == BF16 else wide >> 13 & 0x3FF | 0x7C00
        return np.where(x == x, codes, payload | wide >> 16 & 0x8000)
    return codes


def convert(x: Array, dtype: DType) -> Array:
    target = NUMPY_TYPES[dtype]
    if dtype.is_float:
        return rounded(x, dtype).astype(np.float32, copy=False)
    if x.dtype.kind != "f" or target is np.bool_:
        return x.astype(target)
    limits = np.iinfo(target)
    inside = np.where(np.abs(x) < -float(limits.min), x, 0).astype(target)
    return np.where(x >= -float(limits.min), limits.max, np.where(x <= limits.min, limits.min, inside))
