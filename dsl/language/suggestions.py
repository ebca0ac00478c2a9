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

_OWN = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf", "tanh", "sigmoid", "floor", "ceil", "round")
_SPELLINGS = {
    **{name: f"tw.{name}(x)" for name in _OWN},
    **{name: f"x.{name}(axis)" for name in ("sum", "cumsum", "argmax", "argmin", "sort", "unbind")},
    "maximum fmax": "tw.maximum(x, y)",
    "minimum fmin": "tw.minimum(x, y)",
    "where masked_fill": "tw.where(condition, x, y)",
    "tril triu": "a loop's bounds, as in tw.loop(length, stop=i.index + 1), or tw.where on a whole axis",
    "abs fabs absolute": "abs(x)",
    "max amax": "x.max(axis) along an axis, or tw.maximum(x, y)",
    "min amin": "x.min(axis) along an axis, or tw.minimum(x, y)",
    "mean": "x.sum(axis) / extent",
    "any all": "x.max(axis) > 0 or x.min(axis) > 0",
    "softmax logsumexp": "p = tw.exp(x - x.max(1, keepdims=True)) and p.sum(1), on a whole axis",
    "associative_scan": "x.cumsum(axis), or carry a value through tw.loop(tw.chunks(length, 64))",
    "cumprod": "tw.exp(tw.log(x).cumsum(axis))",
    "argsort": "x.sort(axis).indices",
    "topk": "x.topk(k, axis)",
    "gather take_along_dim take_along_axis": "x.gather(axis, index), or x[m, index] on a tensor",
    "cat concat concatenate": "tw.cat([x, y], axis)",
    "stack join interleave": "tw.stack([x, y], axis)",
    "split chunk narrow flip": "slices, as in x[:, :64] or x[:, ::-1], or x.unbind(axis)",
    "dot matmul mm bmm einsum linear _int_mm": "a @ b",
    "relu": "tw.maximum(x, 0)",
    "silu": "x * tw.sigmoid(x)",
    "gelu": "x * (1 + tw.erf(x * 0.5**0.5)) / 2",
    "clamp clip": "tw.minimum(tw.maximum(x, low), high)",
    "pow square": "x ** n",
    "isnan": "x != x",
    "rint": "tw.round(x)",
    "rand rand_like randn randint philox dropout": "tw.random(seed, m.index[:, None], n.index[None, :])",
    "float half bfloat16 int long astype type cast trunc": "x.to(dtype), with one of torch's dtypes",
    "bitcast": "x.view(dtype)",
    "t transpose trans permute mT": "x.T",
    "unsqueeze expand_dims expand broadcast_to": "x[:, None]",
    "squeeze": "x.sum(axis), which drops a dimension of size 1",
    "zeros empty zeros_like": "tw.zeros(m, n)",
    "ones full ones_like full_like": "tw.full(m, n, value=1.0)",
    "arange": "m.index for a tile's positions, or tw.arange(n) for a whole axis",
    "load": "x[m, n]",
    "store copy_ add_ mul_ fill_ zero_": "y[m, n] = tile",
    "atomic_add atomic_min atomic_max": "y.at[m, n].add(tile), .min(tile) or .max(tile)",
    "histogram histc bincount scatter_add index_add": "counts.at[x[n]].add(1)",
    "program_id cdiv": "`for m, n in tw.grid(M, N)`, whose tiles the schedule sizes",
    "range static_range": "`for k in tw.loop(K)`",
    "shape size ndim dim numel": "the .shape of a tensor argument: a tile's size is the schedule's",
    "item numpy tolist": "print(x), which shows a tile's values when CPU tensors are interpreted",
}
_FUNCTIONS = f"Build it from arithmetic and tw.{', '.join(_OWN)}, minimum, maximum and where."
_INSTEAD = {name: spelling for names, spelling in _SPELLINGS.items() for name in names.split()}


def _instead(name: str, otherwise: str) -> str:
    return f"Use {_INSTEAD[name]}." if name in _INSTEAD else otherwise


def missing_attribute(error: AttributeError) -> tuple[str, str] | None:
    """The fact and the remedy, if it is one of the language's objects that lacks the attribute."""
    owner, name = error.obj, error.name or ""
    if isinstance(owner, Tile):
        members = ", ".join(f".{x}" for x in vars(Tile) if x[0] != "_")
        return f"A tile has no .{name}.", _instead(name, f"It has {members}. {_FUNCTIONS}")
    if isinstance(owner, Tensor):
        remedy = "It has .shape, .dtype and .at. Load a tile with x[m, n], and store one with y[m, n] = tile."
        return f"In a kernel, tensor {owner._label} has no .{name}.", remedy
    if isinstance(owner, Merges):
        return f".at[] has no .{name}.", "Use .add(tile), .min(tile) or .max(tile), or store with y[m, n] = tile."
    if inspect.ismodule(owner) and owner.__name__ == "tilewright":
        nearest = difflib.get_close_matches(name, owner.__all__, 1, 0.75)
        return f"There is no tw.{name}.", _instead(name, f"Did you mean tw.{nearest[0]}?" if nearest else _FUNCTIONS)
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
        remedy = _instead(name, _FUNCTIONS)
        fact = f"{package}'s {name} can't take a kernel's tiles, sizes or tensors, which are known only at run time."
        return refuse(fact, remedy)

    return call
