"""The scalar functions that the tile IR maps and reduces with.

Arithmetic is on f32, i32, i64 and bool alone. That on integers wraps, and `x // 0` and `x % 0` are 0.
"""

import math
from typing import NamedTuple

from tilewright.core.dtypes import BOOL, F32, I32, I64, DType

_NUMBERS, _BITS = (F32, I32, I64), (I32, I64, BOOL)


class ScalarFunction(NamedTuple):
    operands: int
    dtypes: tuple[DType, ...]  # of which they all have one. `select` takes a bool first
    result: DType | None = None  # if not theirs


FUNCTIONS = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), ScalarFunction(2, _NUMBERS)),
    **dict.fromkeys(("neg", "abs"), ScalarFunction(1, _NUMBERS)),
    **dict.fromkeys(("exp", "exp2", "log", "log2", "sqrt", "rsqrt"), ScalarFunction(1, (F32,))),
    **dict.fromkeys(("sin", "cos", "erf", "tanh", "sigmoid"), ScalarFunction(1, (F32,))),
    **dict.fromkeys(("floor", "ceil", "round"), ScalarFunction(1, (F32,))),  # `round` takes halves to even
    "max_nan": ScalarFunction(2, (F32,)),  # NaN if either is
    "if_finite": ScalarFunction(2, (F32,)),  # the first if the second, a magnitude, is finite; else NaN
    **dict.fromkeys(("lt", "le", "eq", "ne"), ScalarFunction(2, _NUMBERS, BOOL)),
    **dict.fromkeys(("floordiv", "mod"), ScalarFunction(2, (I32, I64))),
    **dict.fromkeys(("and", "or", "xor"), ScalarFunction(2, _BITS)),
    **dict.fromkeys(("shl", "shr"), ScalarFunction(2, (I32, I64))),  # by less than the width; `shr` copies the sign
    "mulhi": ScalarFunction(2, (I32, I64)),  # the high half of the unsigned product
    "bits": ScalarFunction(1, (F32,), I32),
    "from_bits": ScalarFunction(1, (I32,), F32),
    "not": ScalarFunction(1, _BITS),
    "div": ScalarFunction(2, (F32,)),
    "select": ScalarFunction(3, (*_NUMBERS, BOOL)),
}
ASSOCIATIVE = ("add", "mul", "min", "max", "max_nan", "and", "or", "xor")


def neutral(function: str, dtype: DType) -> float:
    """The element that an associative function ignores."""
    if function in ("min", "max"):  # they skip NaN, and a range of nothing but NaN stays NaN
        limit = 1 << dtype.bits - 1
        return math.nan if dtype.is_float else -limit if function == "max" else limit - 1
    number = {"mul": 1, "and": -1, "max_nan": -math.inf}.get(function, 0)
    return float(number) if dtype.is_float else number
