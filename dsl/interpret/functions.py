"""The scalar functions and conversions of the tile IR, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.interpret.memory import NUMPY_TYPES, Array, rounded


def _rounded(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


NUMPY_FUNCTIONS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
}
NUMPY_FUNCTIONS |= {"div": np.divide, "floordiv": np.floor_divide, "mod": np.mod}
NUMPY_FUNCTIONS |= {"min": np.fmin, "max": np.fmax, "max_nan": np.maximum, "select": np.where}
NUMPY_FUNCTIONS |= {"exp": _rounded(np.exp), "log": _rounded(np.log), "tanh": _rounded(np.tanh), "sqrt": np.sqrt}
NUMPY_FUNCTIONS |= {"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal}
NUMPY_FUNCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
NUMPY_FUNCTIONS |= {"shl": np.left_shift, "shr": np.right_shift}
NUMPY_FUNCTIONS |= {
    "sigmoid": _rounded(lambda x: 1 / (1 + np.exp(-x))),
    "rsqrt": _rounded(lambda x: 1 / np.sqrt(x)),
    "if_finite": lambda x, y: x + y * np.float32(-0.0),
    "mulhi": lambda x, y: (x.view(np.uint32).astype(np.uint64) * y.view(np.uint32) >> np.uint64(32)).astype(np.int32),
    "bits": lambda x: x.view(np.int32),
    "from_bits": lambda x: x.view(np.float32),
}


def convert(x: Array, dtype: DType) -> Array:
    target = NUMPY_TYPES[dtype]
    if dtype.is_float:
        return rounded(x, dtype).astype(np.float32, copy=False)
    if x.dtype.kind != "f" or target is np.bool_:
        return x.astype(target)
    limits = np.iinfo(target)
    inside = np.where(np.abs(x) < -float(limits.min), x, 0).astype(target)
    return np.where(x >= -float(limits.min), limits.max, np.where(x <= limits.min, limits.min, inside))
