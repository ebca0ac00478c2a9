"""The values that a kernel computes with while it is traced. Each operation on one appends to the tile IR.

A `Tile` is an IR value and the order in which the author sees its axes. A `Size` is an integer that the host can
compute, which becomes a tile when arithmetic needs it to.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.core import index
from tilewright.core.dtypes import BF16, BOOL, F16, F32, I32, I64, MEMORY_TYPES, U32, DType
from tilewright.core.formats import DTYPES, PLAIN, TORCH_DTYPES, Format, one_of
from tilewright.core.index import Expr
from tilewright.core.locations import public
from tilewright.ir.functions import FUNCTIONS
from tilewright.ir.tile import Axis, Value
from tilewright.language import rearranging, reductions
from tilewright.language.dims import (
    Dim,
    Dims,
    Shaped,
    axes_of,
    broadcast,
    conform,
    inside_edge,
    position_in,
    spell,
    with_either_keyword,
)
from tilewright.language.recorder import build, current, refusal, refuse
from tilewright.language.scaled_access import round_to
from tilewright.language.values import bits, bounds, whole_axes

_SIZE_OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")}
# Terms and operators. An expression repeats what it uses twice, so a larger one goes on as the kernel's own arithmetic.
_LARGEST_SIZE = 256
_MOST_ALIGNED = 2**12


def _operator(function: str, reflected: bool = False) -> Callable[[Tile, Any], Any]:
    return lambda self, other: apply(function, other, self) if reflected else apply(function, self, other)


class Tile:
    _expr: Expr | None = None  # its value, if it is an integer that the host can compute
    _zero_past_edge = False  # as a load is
    _operand: Value | None = None  # the same elements in the form that `@` takes best
    _stored: DType | None = None  # of the tensor that it came from, or the memory type that it was converted to
    _first: Tile | int | None = None  # if it is `tw.arange` plus that integer scalar, which indexes as a slice does
    _goes_on = False  # past a chunk's edge, as its running sums do: so its last element is theirs
    _counts = False  # it is computed from `tw.arange`
    _multiple = 1  # a power of two that is known to divide it
    _is_range = False  # it is a `TileVariable` of many positions, and so no number
    __array_ufunc__ = None  # makes NumPy's scalars defer to our operators

    def __init__(self, value: Value, dims: Dims = ()) -> None:
        self._held, self._dims, self._scope, self._line = value, dims, current().scope, build().location

    @property
    def _value(self) -> Value:
        if self._scope not in current().scopes:
            fact = f"This uses a value from {self._line} after the end of the loop or branch that made it."
            refuse(fact, "Assign it to a name that is set before the loop or branch.")
        return self._held

    @property
    def _factor(self) -> Value:
        value = self._value
        return self._operand or value

    def _view(self, dims: Dims, value: Value | None = None) -> Tile:
        view = Tile(value or self._value, dims)
        view._zero_past_edge, view._operand = self._zero_past_edge, None if value else self._operand
        view._stored, view._counts, view._goes_on = self._stored, self._counts, self._goes_on
        view._first = None if value else self._first
        return view

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")

    def __neg__(self) -> Tile:
        return apply("neg", self) if self._expr is None else apply("sub", 0, self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return apply("abs", self)

    def __invert__(self) -> Tile:
        return apply("not", self)

    def __pow__(self, exponent: object) -> Tile:
        if not isinstance(exponent, int) or abs(exponent) > 64:
            refuse("An exponent must be a compile-time int from -64 to 64.", "Use tw.sqrt, or tw.exp and tw.log.")
        if exponent < 0:
            return apply("div", 1, (self * 1.0) ** -exponent)
        if exponent == 0:
            return Tile(build().constant(1, promoted(self._dtype, I32), axes_of(self._dims)), self._dims)
        if exponent == 1:
            return self
        half = self ** (exponent // 2)
        return apply("mul", half * half, self) if exponent % 2 else apply("mul", half, half)

    __bool__ = refusal(
        "A run-time value can't decide while, and, or, not, assert, min, max or `x if c else y`.",
        "Use an `if` statement in a function with a source file, or &, |, ~, tw.where, tw.minimum and tw.maximum. "
        "For `while`, give tw.loop a stop.",
    )
    __index__ = __int__ = __float__ = refusal(
        "Python needs a compile-time number here, but this one is known only at run time.",
        "For range(n) use tw.loop(n), which takes tiles, or tw.loop(tw.each(n)) if the steps depend on each other. "
        "Use tw's functions for math's, or make the parameter keyword-only.",
    )
    __format__ = __str__ = refusal(
        "A run-time value can't go into a string.", 'Give it to print by itself, as in print("acc", acc).'
    )
    __len__ = refusal(
        "A tile has no length: its size is the schedule's.",
        "Take an extent from the .shape of a tensor argument.",
    )
    __iter__ = refusal(
        "A tile can't be iterated over or unpacked.", "Use .unbind(axis) along a whole axis, or a reduction."
    )
    __setitem__ = refusal("A tile's elements can't be assigned.", "Make a new tile with tw.where or tw.cat.")
    __array__ = refusal("NumPy can't take a run-time value.", "Build it from the tile language's own operations.")
    __rpow__ = refusal(
        "An exponent can't be a run-time value.", "Use tw.exp2(x * math.log2(base)), or 1 << n for an integer."
    )

    def __round__(self) -> Tile:
        return apply("round", self) if self._dtype.is_float else self

    def __repr__(self) -> str:
        return f"<tile {self._dtype}{spell(self._dims)}>"

    @property
    def _dtype(self) -> DType:
        return self._held.dtype

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self._dtype]

    @property
    def T(self) -> Tile:
        """The tile with its dimensions reversed."""
        return self._view(self._dims[::-1])

    def __getitem__(self, key: object) -> Tile:
        entries, at, tile = list(key) if isinstance(key, tuple) else [key], 0, self._view(self._dims)
        spare = len(self._dims) - sum(entry is not None and entry is not Ellipsis for entry in entries)
        for entry in entries:
            if spare < 0 or (isinstance(entry, Tile) and entry._is_range) or not rearranging.is_key(entry):
                fact = f"{self._value.name or 'This'} is a tile of {spell(self._dims)}, not a tensor."
                refuse(fact, "Index it with None and `:`, and along a whole axis with a slice or integer positions.")
            rank = len(tile._dims)
            if entry is None:
                tile = tile._view((*tile._dims[:at], Dim(), *tile._dims[at:]))
            elif entry is not Ellipsis and not is_colon(entry):
                tile = rearranging.part(tile, at, entry)
            at += spare if entry is Ellipsis else len(tile._dims) - rank + (entry is not None)
            spare *= entry is not Ellipsis
        return tile

    def _shaped(self, at: int | None = None, filler: float = 0) -> Shaped:
        """With `filler` past the edges of that dimension."""
        tile = self if at is None else fill_past_edge(self, axes_of(self._dims[at : at + 1]), filler)
        return Shaped(tile._value, tile._dims)

    def _with_edges(self, at: int) -> Shaped:
        """The same, but a chunk's edges stay: a slice or a join can move those."""
        axis, edges = self._dims[at]
        return self._shaped(None if axis and axis.whole and not any(edge.segments for edge in edges) else at)

    def _as_dim(self) -> Dim:
        return _whole_dim(self)

    def _moved(self, moved: Shaped) -> Tile:
        """A tile of this one's elements."""
        tile = Tile(*moved)
        tile._stored = self._stored
        return tile

    @public
    def to(self, dtype: torch.dtype | Format) -> Tile:
        """The tile rounded to `dtype`, or quantized along its last axis. Floats become integers by truncation."""
        if isinstance(dtype, Format):
            value = as_value(fill_past_edge(self, axes_of(self._dims[-2:]), 0), F32)
            tile = Tile(bounds.masked(value, self._dims, self._dims[-2:], 0), self._dims)
            tile._held, tile._operand = round_to(tile._held, self._dims, dtype)
            return tile
        if dtype == self.dtype:
            return self
        if dtype not in PLAIN:
            refuse(f"A tile can't be converted to {dtype}.", f"Use {one_of(PLAIN)}.")
        return from_memory(as_stored(self, DTYPES[dtype]), self._dims, DTYPES[dtype])

    @with_either_keyword
    @public
    def sum(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Tile:
        return reductions.reduce("add", self, axis, keepdims)

    @with_either_keyword
    @public
    def max(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Tile:
        return reductions.reduce("max", self, axis, keepdims)

    @with_either_keyword
    @public
    def min(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Tile:
        return reductions.reduce("min", self, axis, keepdims)

    @with_either_keyword
    @public
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        """The position of `max` in the whole extent: the first of equals."""
        return reductions.position_of("max", self, axis, keepdims)

    @with_either_keyword
    @public
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        return reductions.position_of("min", self, axis, keepdims)

    @with_either_keyword
    @public
    def cumsum(self, axis: int) -> Tile:
        """Running sums. Along a `tw.loop`'s variable they go on from the tiles before."""
        return reductions.scan(self, position_in(self._dims, axis) - len(self._dims))

    @with_either_keyword
    @public
    def sort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Sorted:
        """A stable sort along a whole axis, whatever `stable` says. NaN is the greatest."""
        return rearranging.sort(self, dim, None, descending)

    @with_either_keyword
    @public
    def topk(self, k: Tile | int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Sorted:
        """The first `k` of that sort."""
        return rearranging.sort(self, dim, pinned(k, "topk's k"), largest)

    @with_either_keyword
    @public
    def gather(self, dim: int, index: Tile) -> Tile:
        """The elements at `index` along a whole axis. A position out of range gives zero."""
        at = position_in(self._dims, dim)
        if len(dims_of(index)) != len(self._dims):
            fact = f"This gathers from a tile of {spell(self._dims)} by one of {spell(dims_of(index))}."
            refuse(fact, "Give both as many dimensions, as in index[:, None].")
        return self._moved(whole_axes.gathered(self._shaped(at), at, rearranging.as_positions(index)))

    @with_either_keyword
    @public
    def unbind(self, dim: int = 0) -> tuple[Tile, ...]:
        """The tile at each position of a whole axis."""
        at = position_in(self._dims, dim)
        tile, axis = whole_axes.whole_at(self._shaped(at), at, "unbinds")
        return tuple(self._moved(whole_axes.sliced(tile, at, i, not self._operand)) for i in range(axis.size))

    @public
    def view(self, dtype: torch.dtype) -> Tile:
        """The same bits as another dtype of their width. A computed integer gives its low bits to a narrower one."""
        if dtype not in PLAIN or dtype == torch.bool:
            refuse(f"A tile can't be viewed as {dtype!r}.", "Give a dtype of integers or floats, or use .reshape.")
        own, wanted = self._stored or self._dtype, DTYPES[dtype]
        own = self._dtype if self._dtype.bits == wanted.bits else own
        if own.bits < wanted.bits or (own.bits > wanted.bits and (own.is_float or self._stored)):
            fact = f"A tile of {TORCH_DTYPES[own]} has {own.bits} bits an element, and {dtype} has {wanted.bits}."
            refuse(fact, "View it as integers of its own width, and part or join those with >>, <<, & and |.")
        return from_memory(bits.from_bits(bits.bits_of(self._value), wanted), self._dims)

    def __matmul__(self, other: object) -> Tile:
        return reductions.dot(self, other)

    @public
    def reshape(self, *shape: Any) -> Tile:
        """Splits the last axis into segments, as in `reshape(n, -1, 16)`, or joins them, as in `reshape(n, m)`."""
        return rearranging.reshape(self, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape)


class Sorted(NamedTuple):
    values: Tile
    indices: Tile


class Size(Tile):
    """An extent, or integer arithmetic on extents."""

    _expr: Expr
    _dims, _dtype = (), I32

    def __init__(self, expr: Expr) -> None:
        self._expr = expr
        self._tile: Tile | None = None

    @property
    def _value(self) -> Value:
        if self._tile is None or self._tile._scope not in current().scopes:
            self._tile = Tile(build().scalar(current().guard(self._expr)))
        return self._tile._value


class Flag(Tile):
    """A bool argument, which travels as the integer 0 or 1."""

    _dtype = BOOL

    @property
    def _value(self) -> Value:
        return build().map("ne", self._held, constant(0, I32))


def is_colon(entry: object) -> bool:
    return isinstance(entry, slice) and entry.start is None and entry.stop is None and entry.step is None


def pinned(number: object, name: str) -> int:
    """A compile-time int: one of Python's, or one of shapes, for which the kernel is then traced."""
    if isinstance(number, Integral):
        return int(number)
    if (size := as_size(number)) is None or not current().is_on_host(size):
        remedy = "Compute it from ints and shapes. To start at a run-time position, index with start + tw.arange(n)."
        refuse(f"{name} is a compile-time int, and can't be {number!r}.", remedy)
    return current().pin(size, is_extent=False)


def pinned_slice(key: slice) -> slice:
    parts = key.start, key.stop, key.step
    return slice(*(x if x is None else pinned(x, "The end or step of a slice") for x in parts))


def as_size(operand: object) -> Expr | None:
    if isinstance(operand, Integral):
        return index.expr(int(operand)) if dtype_of(operand) != I64 else None
    return operand._expr if isinstance(operand, Tile) else None


def multiple_of(operand: object) -> int:
    size = as_size(operand)
    own = size.multiple if size is not None else operand._multiple if isinstance(operand, Tile) else 1
    return math.gcd(own, _MOST_ALIGNED)


def dims_of(operand: object) -> Dims:
    return operand._dims if isinstance(operand, Tile) else ()


def dtype_of(operand: object) -> DType:
    if isinstance(operand, Tile):
        return operand._dtype
    if isinstance(operand, bool | np.bool_):
        return BOOL
    if isinstance(operand, Integral):
        return I32 if -(2**31) <= int(operand) < 2**31 else I64
    if not isinstance(operand, Real):
        current()  # outside a kernel, that is the mistake
        if isinstance(operand, torch.Tensor | np.ndarray):
            fact = "This uses a tensor that is no argument of the kernel."
            refuse(fact, "Pass it as one, or make a tile with tw.zeros or tw.full.")
        refuse(f"A tile or a number is needed here, not {operand!r:.60}.", "Index a tensor to load a tile: x[m, n].")
    return F32


def promoted(*dtypes: DType) -> DType:
    """The dtype in which arithmetic on these is done."""
    return F32 if any(dtype.is_float for dtype in dtypes) else I64 if I64 in dtypes else I32 if I32 in dtypes else BOOL


def constant(number: Any, dtype: DType, axes: tuple[Axis, ...] = ()) -> Value:
    if dtype == F32:
        with np.errstate(over="ignore"):
            return build().constant(float(np.float32(number)), F32, axes)
    if not -(2**63) <= number < 2**63:
        refuse(f"{number} needs over 64 bits.", "Write it as a float.")
    return build().constant(bool(number) if dtype == BOOL else int(number), dtype, axes)


def as_value(operand: object, dtype: DType, target: Dims | None = None) -> Value:
    """`operand` as `dtype`, under the axes of `target`."""
    if not isinstance(operand, Tile):
        own = promoted(dtype_of(operand), dtype)
        return constant(bool(operand), BOOL) if dtype == BOOL else build().cast(constant(operand, own), dtype)
    value = operand._held if isinstance(operand, Flag) and dtype != BOOL else operand._value
    if dtype == BOOL != value.dtype:
        value = apply("ne", operand, 0)._value
    return conform(build().cast(value, dtype), operand._dims, target or operand._dims)


def as_stored(operand: object, dtype: DType, target: Dims | None = None) -> Value:
    """`operand` as a tensor of `dtype` would hold it, under the axes of `target`. A memory type is still an i32."""
    if MEMORY_TYPES.get(dtype, BOOL) == BOOL:
        return as_value(operand, MEMORY_TYPES.get(dtype, dtype), target)
    wide, limits = I64 if dtype_of(operand) == I64 else MEMORY_TYPES[dtype], torch.iinfo(TORCH_DTYPES[dtype])
    raised = build().map("max", as_value(operand, wide, target), constant(limits.min, wide))
    return build().cast(build().map("min", raised, constant(limits.max, wide)), I32)


def from_memory(value: Value, dims: Dims, stored: DType | None = None) -> Tile:
    """The tile that an author sees of elements that are `stored` so, as `value` is unless that is given."""
    stored = stored or value.dtype
    value = build().cast(value, MEMORY_TYPES.get(stored, stored))
    tile = Tile(build().map("and", value, constant(2**32 - 1, I64)) if stored == U32 else value, dims)
    tile._stored = stored
    return tile


def apply(function: str, *operands: object) -> Tile:
    """An elementwise function of the IR, with NumPy's broadcasting."""
    if function in ("shl", "shr"):
        return _shift(function, *operands)
    size = None
    sizes = [as_size(operand) for operand in operands]
    is_size = function in _SIZE_OPERATORS and None not in sizes
    if is_size and (function in ("add", "sub", "mul") or sizes[1] != index.ZERO):
        size = _SIZE_OPERATORS[function](*sizes)
        if sum(1 for _ in itertools.islice(index.walk(size), _LARGEST_SIZE + 1)) > _LARGEST_SIZE:
            size = None
        elif all(isinstance(operand, Size | Integral) for operand in operands):
            return Size(size)
    conditions = operands[:1] if function == "select" else ()
    legal, data = FUNCTIONS[function][1], operands[len(conditions) :]
    dtype = promoted(*map(dtype_of, data))
    if dtype == F32 and F32 not in legal:
        refuse(f"The operation `{function}` takes integers, not floats.", "Convert with .to(torch.int32), or compare.")
    if dtype not in legal:
        dtype = I32 if I32 in legal else F32
    dims = broadcast(*map(dims_of, operands))
    values = [as_value(x, BOOL, dims) for x in conditions] + [as_value(x, dtype, dims) for x in data]
    result = Tile(build().map(function, *values), dims)
    result._expr, tiles = size, [operand for operand in operands if isinstance(operand, Tile) and operand._dims]
    result._counts, result._goes_on = any(x._counts for x in tiles), bool(tiles) and all(x._goes_on for x in tiles)
    for counting, shift in (operands, operands[::-1]) if function == "add" and dtype == I32 else ():
        if isinstance(counting, Tile) and counting._first is not None and not dims_of(shift):
            result._first = apply("add", counting._first, shift)
    if not dtype.is_float and function in ("mul", "add", "sub", "min", "max"):
        multiples = [*map(multiple_of, data)]
        result._multiple = math.prod(multiples) if function == "mul" else math.gcd(*multiples)
    return result


def _shift(function: str, x: object, count: object) -> Tile:
    """One by a constant is a product or a quotient, which shapes may take and the check of overflow can follow."""
    if (dtype := promoted(dtype_of(x), dtype_of(count), I32)) == F32:
        refuse("A shift takes integers, not floats.", "Take a float's bits with .view(torch.int32), or use tw.exp2.")
    if isinstance(count, Integral) and 0 <= int(count) < dtype.bits - 1:
        return apply("mul" if function == "shl" else "floordiv", x, 1 << int(count))
    dims = broadcast(dims_of(x), dims_of(count))
    return Tile(bits.shifted(function, as_value(x, dtype, dims), as_value(count, dtype, dims)), dims)


def fill_past_edge(tile: Tile, axes: Sequence[Axis], filler: float) -> Tile:
    """`tile` with `filler` past each `Edge` that crosses one of `axes`."""
    for axis, edges in tile._dims if filler != 0 or not tile._zero_past_edge else ():
        for edge in (edge for edge in edges if axis in axes or (edge.segments and edge.segments in axes)):
            if axis and (mask := inside_edge(axis, edge, axes_of(tile._dims))):
                dtype = promoted(tile._dtype, I32)
                value = build().map("select", mask, as_value(tile, dtype), constant(filler, dtype))
                filled = Tile(build().cast(value, tile._dtype) if tile._dtype in (F16, BF16) else value, tile._dims)
                filled._stored, tile = tile._stored if filler == 0 else None, filled
    return tile


def as_dim(size: object) -> Dim:
    """The dimension that an argument of `tw.zeros` or `reshape` stands for."""
    return size._as_dim() if isinstance(size, Tile) else _whole_dim(size)


def _whole_dim(size: object) -> Dim:
    if isinstance(size, int) and size == 1:
        return Dim()
    if isinstance(size, tuple | list):
        refuse("A tile's dimensions are given as one sequence.", "Give them one by one, as in tw.zeros(m, n).")
    if (extent := as_size(size)) is None:
        refuse(f"{size!r} can't be a tile's dimension.", "Use a variable of tw.grid or tw.loop, or a size.")
    return Dim(current().whole(current().pin(extent)))
