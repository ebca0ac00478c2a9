"""What authors write out of habit from torch, NumPy and Triton, and what this language has instead.

It puts a remedy to an exception that Python raises anyway, or that a library should have raised.
"""

import difflib
import inspect
from typing import Any

from tilewright.language.carrying import leaves
from tilewright.language.memory import Merges, Tensor
from tilewright.language.recorder import refuse
from tilewright.language.tiles import Tile

_OWN = ("exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt")
_SPELLINGS = {
    **{name: f"tw.{name}(x)" for name in _OWN},
    "maximum fmax": "tw.maximum(x, y)",
    "minimum fmin": "tw.minimum(x, y)",
    "where masked_fill": "tw.where(condition, x, y)",
    "abs fabs absolute": "abs(x)",
    "sum": "x.sum(axis)",
    "max amax": "x.max(axis) along an axis, or tw.maximum(x, y)",
    "min amin": "x.min(axis) along an axis, or tw.minimum(x, y)",
    "mean": "x.sum(axis) / extent",
    "dot matmul mm bmm einsum linear": "a @ b",
    "relu": "tw.maximum(x, 0)",
    "silu": "x * tw.sigmoid(x)",
    "clamp clip": "tw.minimum(tw.maximum(x, low), high)",
    "pow square": "x ** n",
    "isnan": "x != x",
    "float half bfloat16 int long astype type cast": "x.to(dtype), with one of torch's dtypes",
    "t transpose trans permute mT": "x.T",
    "unsqueeze expand_dims expand broadcast_to": "x[:, None]",
    "zeros empty zeros_like": "tw.zeros(m, n)",
    "ones full ones_like full_like": "tw.full(m, n, value=1.0)",
    "arange": "m.index",
    "load": "x[m, n]",
    "store copy_ add_ mul_ fill_ zero_": "y[m, n] = tile",
    "atomic_add atomic_max": "y.at[m, n].add(tile) or .max(tile)",
    "program_id cdiv": "`for m, n in tw.grid(M, N)`, whose tiles the schedule sizes",
    "range static_range": "`for k in tw.loop(K)`",
    "shape size ndim dim numel": "the .shape of a tensor argument: a tile's size is the schedule's",
    "item numpy tolist": "print(x), which shows a tile's values when CPU tensors are interpreted",
}
_INSTEAD = {name: spelling for names, spelling in _SPELLINGS.items() for name in names.split()}


def _instead(name: str, otherwise: str) -> str:
    return f"Use {_INSTEAD[name]}." if name in _INSTEAD else otherwise


def missing_attribute(error: AttributeError) -> tuple[str, str] | None:
    """The fact and the remedy, if it is one of the language's objects that lacks the attribute."""
    owner, name = error.obj, error.name or ""
    functions = f"Build it from arithmetic and tw.{', '.join(_OWN)}, minimum, maximum and where."
    if isinstance(owner, Tile):
        return f"A tile has no .{name}.", _instead(name, f"It has .T, .to, .sum, .max, .min and .reshape. {functions}")
    if isinstance(owner, Tensor):
        remedy = "It has .shape, .dtype and .at. Load a tile with x[m, n], and store one with y[m, n] = tile."
        return f"In a kernel, tensor {owner._label} has no .{name}.", remedy
    if isinstance(owner, Merges):
        return f".at[] has no .{name}.", "Use .add(tile) or .max(tile), or store with y[m, n] = tile."
    if inspect.ismodule(owner) and owner.__name__ == "tilewright":
        nearest = difflib.get_close_matches(name, owner.__all__, 1, 0.75)
        return f"There is no tw.{name}.", _instead(name, f"Did you mean tw.{nearest[0]}?" if nearest else functions)
    if owner is None and "NoneType" in str(error):
        return f"This reads .{name} of None.", "Pass a tensor there, or test the argument with `is not None`."
    return None


def guarded(function: Any) -> Any:
    """`function`, which says what to write instead if it is a library's that fails on a tile or makes it a constant."""
    package = str(getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]
    if package not in ("torch", "numpy", "math", "triton"):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        takes_tiles = any(isinstance(x, Tile | Tensor) for x in leaves([args, kwargs]))
        try:
            result = function(*args, **kwargs)
            if not takes_tiles or result is None or any(isinstance(x, Tile | Tensor) for x in leaves(result)):
                return result
        except Exception:
            if not takes_tiles:
                raise
        name = getattr(function, "__name__", type(function).__name__)
        remedy = _instead(name, "Build it from the tile language's own operations.")
        fact = f"{package}'s {name} can't take a kernel's tiles, sizes or tensors, which are known only at run time."
        return refuse(fact, remedy)

    return call
