"""A tile language and compiler for low-precision GPU kernels. Whatever `__all__` doesn't list is private."""

from typing import TYPE_CHECKING

from tilewright.core.errors import ArgumentError, CompilerBug, Error, LanguageError, ScheduleError, TargetError
from tilewright.core.formats import MXFP4, MXFP8, NVFP4, Format, fp8_dtype
from tilewright.dispatch.kernel import kernel
from tilewright.language.memory import Tensor
from tilewright.language.operations import (
    arange,
    cat,
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    full,
    log,
    log2,
    maximum,
    minimum,
    random,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    stack,
    tanh,
    where,
    zeros,
)
from tilewright.language.ranges import chunks, each, grid, loop, ragged
from tilewright.scaled import Scaled
from tilewright.scheduling.invariance import set_batch_invariant

# `ops` is written with the names above. A type checker breaks that cycle here only at an import meant for it.
if TYPE_CHECKING:
    from tilewright import ops
else:
    import tilewright.ops as ops

__all__ = [
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "ArgumentError",
    "CompilerBug",
    "Error",
    "Format",
    "LanguageError",
    "Scaled",
    "ScheduleError",
    "TargetError",
    "Tensor",
    "arange",
    "cat",
    "ceil",
    "chunks",
    "cos",
    "each",
    "erf",
    "exp",
    "exp2",
    "floor",
    "fp8_dtype",
    "full",
    "grid",
    "kernel",
    "log",
    "log2",
    "loop",
    "maximum",
    "minimum",
    "ops",
    "ragged",
    "random",
    "round",
    "rsqrt",
    "set_batch_invariant",
    "sigmoid",
    "sin",
    "sqrt",
    "stack",
    "tanh",
    "where",
    "zeros",
]
