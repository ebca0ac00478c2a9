"""The tile IR: structured SSA over tiles with named axes.

A tile is a function of the axes in its type, whose order means nothing. So there is no operation to transpose or to
add an axis, and operands with fewer axes broadcast. A tile with no axes is a scalar. `verifier.RULES` holds each
operation's type rule. The tracer makes these:

| kind     | operands     | attributes             | meaning                                                         |
| -------- | ------------ | ---------------------- | --------------------------------------------------------------- |
| grid     |              | axes                   | runs its block once for each tile of `axes`, in any order       |
| loop     | initial      | axis                   | runs its block for each tile of `axis` in turn, carrying values |
| if       | condition    |                        | two blocks; the results are what the one that ran yields        |
| constant |              | value                  | a tile full of one number                                       |
| scalar   |              | expr                   | an expression of sizes and run-time numbers                     |
| bind     | x            | var                    | gives `var` the value of an i32 scalar, for an axis's range     |
| pick     | position     | tensor                 | gives `tensor`'s variables the values of that one of its items  |
| index    |              | axis, run              | the i32 coordinates along `axis`, over `run` if there is one    |
| load     | positions    | tensor, index          | the tensor's dtype, or f32 if it is scaled; zero out of range   |
| store    | x, positions | tensor, index, merge   | x has the tensor's dtype. `merge` is None, "add" or "max"       |
| map      | 1 to 3       | function               | elementwise, by `FUNCTIONS`                                     |
| cast     | x            |                        | to the result's dtype and axes, which include x's               |
| reduce   | x            | axis, function         | that of `map`, over the part of `axis` that is in range         |
| blockmax | x            | axis, run, function    | the max of each aligned run of magnitudes; of all NaN, NaN or 0 |
| dot      | a, b         | axis                   | the f32 sum over `axis` of a * b, which are floats of any width |
| relabel  | x            | old, new               | the same elements under other axes: see below                   |

An `index` has a `Subscript` for each dimension. A stored tile has all of the index's axes or fewer. A store to a
scaled tensor also names a `plane`, and x has that plane's dtype; stored scales are the same throughout each block.

Arithmetic is on f32, i32, i64 and bool alone. A cast that involves a narrower float has f32 on its other side, or
changes no dtype. Floats become integers by truncation, saturating, with NaN as 0. Integer arithmetic wraps, and
`x // 0` and `x % 0` are 0. FP8 and FP4 saturate, FP4 takes NaN as 6, and e8m0 takes the exponent field as it is.
A cast to or from one of `BYTES` likewise has i32 on its other side, whose low byte it takes or extends.

`relabel` renames a whole axis (old=(p,), new=(q,)), splits an axis into runs (old=(m,), new=(runs, within), where
`runs.parent` is m and `within` is whole), or joins those two again.

A grid's block may end in another grid, if its own axes are all `each` and it otherwise holds only scalars. That is
how ragged groups and lists of tensors are written. The passes add the operations that `verifier.RULES` lists last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.core.dtypes import BOOL, BYTES, F32, I32, I64, DType
from tilewright.core.errors import Location
from tilewright.core.index import ZERO, Expr, Var, known
from tilewright.core.layouts import Layout, SharedLayout
from tilewright.ir.tensors import MAX_EXTENT, Tensor

_SMALL_OFFSET = 2**15
_NUMBERS, _BITS = (F32, I32, I64), (I32, I64, BOOL)
# function: (operands, their dtypes, result dtype or None for the operands'). `select` takes a bool first.
FUNCTIONS: dict[str, tuple[int, tuple[DType, ...], DType | None]] = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), (2, _NUMBERS, None)),
    **dict.fromkeys(("neg", "abs"), (1, _NUMBERS, None)),
    **dict.fromkeys(("exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt"), (1, (F32,), None)),
    "max_nan": (2, (F32,), None),  # NaN if either is
    "if_finite": (2, (F32,), None),  # the first if the second, a magnitude, is finite; else NaN
    "rough_exp": (1, (F32,), None),  # only from a pass
    "stochastic_e2m1": (2, (I32,), F32),  # likewise: an f32's bits, rounded to e2m1 with a byte of noise
    **dict.fromkeys(("lt", "le", "eq", "ne"), (2, _NUMBERS, BOOL)),
    **dict.fromkeys(("floordiv", "mod"), (2, (I32, I64), None)),
    **dict.fromkeys(("and", "or", "xor"), (2, _BITS, None)),
    **dict.fromkeys(("shl", "shr"), (2, (I32,), None)),  # by 0 to 31; `shr` copies the sign
    "mulhi": (2, (I32,), None),  # the high word of the unsigned matmul
    "bits": (1, (F32,), I32),
    "from_bits": (1, (I32,), F32),
    "not": (1, _BITS, None),
    "div": (2, (F32,), None),
    "select": (3, (*_NUMBERS, BOOL), None),
}


@dataclass(eq=False, repr=False)
class Axis:
    """A variable of `tw.grid` or `tw.loop`, which cuts `extent` into tiles of `size`. The schedule sets the size."""

    name: str
    extent: Expr
    each: bool = False  # one index at a time: no tile has this axis
    whole: bool = False  # one tile covers the extent, which is a constant; no grid or loop runs over it
    bounds: tuple[Expr, Expr] | None = None  # a ragged group's own range, within the extent; tiles start at its start
    open: bool = False  # the kernel computes where its `bounds` stop, and the extent is only the most that any can be
    group: tuple[Axis, object] | None = None  # the `each` axis that chooses this range, and what cuts the ranges
    parent: Axis | None = None  # counts the runs of `run` elements in a tile of `parent`, and has no extent of its own
    run: int = 1
    size: int = 1

    @property
    def start(self) -> Expr:
        return self.bounds[0] if self.bounds else ZERO

    @property
    def stop(self) -> Expr:
        return self.bounds[1] if self.bounds else self.extent

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Subscript:
    """What indexes one dimension: an axis, or else the next of the operation's `positions`, which are integer tiles.

    An axis with no `offset` has the dimension's extent. With one, an element must be in range in both.
    """

    axis: Axis | None
    offset: Expr | None = None

    @property
    def may_stray(self) -> bool:
        """Whether its offset may take a coordinate past 32 bits. A small constant can't, and a size is checked."""
        offset = self.offset or ZERO
        is_size = known(offset) is None and offset.low >= 0 and offset.high <= MAX_EXTENT
        return not is_size and max(-offset.low, offset.high) > _SMALL_OFFSET

    def lies_apart(self, other: Subscript) -> bool:
        """Whether they are one axis at offsets that differ by its whole extent, as the halves of a gated row are."""
        if not self.axis or self.axis is not other.axis or self.offset is None or other.offset is None:
            return False
        gap = self.offset - other.offset
        return any((distance - self.axis.extent).low >= 0 for distance in (gap, 0 - gap))

    def __repr__(self) -> str:
        return f"{self.axis or '*'}" + ("" if self.offset is None else f" + {self.offset}")


@dataclass(eq=False, repr=False)
class Value:
    dtype: DType
    axes: tuple[Axis, ...] = ()
    name: str | None = None  # the author's
    layout: Layout | SharedLayout | None = None  # in registers or in shared memory, once that is decided
    constancy: dict[Axis, int] = field(default_factory=dict)  # it is known to be constant on aligned runs this long

    @property
    def shared_layout(self) -> SharedLayout:
        assert isinstance(self.layout, SharedLayout)
        return self.layout

    def __repr__(self) -> str:
        return f"{self.name or ''}: {self.dtype}{list(self.axes)}"


@dataclass(eq=False)
class Block:
    """`parameters` and `yields` are the values carried into and out of it."""

    ops: list[Op] = field(default_factory=list)
    parameters: list[Value] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every operation inside, in program order, a parent before its children."""
        for op in self.ops:
            yield from op.walk()

    def blocks(self) -> list[Block]:
        """This block and every block inside it."""
        return [self, *(block for op in self.walk() for block in op.blocks)]

    def find(self, *kinds: str) -> list[Op]:
        return [op for op in self.walk() if op.kind in kinds]

    def definitions(self) -> dict[Value, Op]:
        """The operation that makes each value. A block's parameters have none."""
        return {result: op for op in self.walk() for result in op.results}

    def users(self) -> defaultdict[Value, list[Op | Block]]:
        """For each use of a value, the operation that takes it or the block that yields it."""
        found: defaultdict[Value, list[Op | Block]] = defaultdict(list)
        for block in self.blocks():
            for op in block.ops:
                for operand in op.operands:
                    found[operand].append(op)
            for value in block.yields:
                found[value].append(block)
        return found

    def substitute(self, replacements: dict[Value, Value]) -> None:
        """Makes every use inside of a key use its replacement."""
        for block in self.blocks():
            block.yields = [replacements.get(value, value) for value in block.yields]
            for op in block.ops:
                op.operands = [replacements.get(value, value) for value in op.operands]


@dataclass(eq=False)
class Op:
    kind: str
    operands: list[Value]
    results: list[Value]
    location: Location
    attrs: dict[str, Any] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def positions(self) -> list[Value]:
        """The integer tiles in an access's index."""
        return self.operands[1:] if self.kind == "store" else self.operands

    @property
    def multiplied(self) -> list[Value]:
        """An `mma`'s two operands, and then their scales if its instruction takes any."""
        return self.operands[: 4 if self["tiling"].instruction.scaling else 2]

    @property
    def added(self) -> list[Value]:
        """What an `mma` adds its matmul to, and then a factor for that matmul, if it has them."""
        return self.operands[len(self.multiplied) :]

    @property
    def dimensions(self) -> dict[int, Axis]:
        """The dimensions of an access that a tile's axis indexes."""
        return {d: entry.axis for d, entry in enumerate(self["index"]) if entry.axis and not entry.axis.each}

    @property
    def contiguous_axis(self) -> Axis | None:
        """The tile's axis along which an access's elements are adjacent."""
        return self.dimensions.get(self["plane"].contiguous)

    @property
    def accessed_axes(self) -> tuple[Axis, ...]:
        return tile_axes(self["index"], self.positions)

    def may_overlap(self, other: Op) -> bool:
        """Whether two accesses could touch the same memory. A tensor's codes and scales are taken to lie apart."""
        if self["tensor"] is other["tensor"]:
            return self["plane"] is other["plane"] and not any(map(Subscript.lies_apart, self["index"], other["index"]))
        return bool(self["tensor"].storage == other["tensor"].storage)

    def same_elements(self, other: Op) -> bool:
        """Whether two accesses touch the same elements at the same coordinates."""
        return all(self[name] == other[name] for name in ("plane", "index")) and self.positions == other.positions

    def walk(self) -> Iterator[Op]:
        yield self
        for block in self.blocks:
            yield from block.walk()


@dataclass(frozen=True)
class Requirement:
    """Something that every call must satisfy: `holds` is a bool expression of the call's sizes.

    `fact` and `remedy` are the error's text, in which each {} stands for the next of `values`.
    """

    holds: Expr
    fact: str
    remedy: str
    values: tuple[Expr, ...]
    location: Location


@dataclass(eq=False)
class Program:
    """A traced kernel. `body` holds one grid and nothing else: what the author computed before it opens its block."""

    name: str
    location: Location
    tensors: list[Tensor]
    parameters: list[Var]  # every pointer, extent, stride and run-time number, in the arguments' order
    body: Block
    requirements: list[Requirement] = field(default_factory=list)
    constants: dict[Var, int] = field(default_factory=dict)  # extents that the trace took as compile-time values
    doubtful_axes: tuple[str, ...] = ()  # on whose tiles its results aren't proved not to depend

    @property
    def written(self) -> list[Tensor]:
        """The tensors that it may store to, with every item of a list."""
        tensors = (op["tensor"] for op in self.body.find("store"))
        return list(dict.fromkeys(item for tensor in tensors for item in tensor.items or [tensor]))

    @property
    def written_pointers(self) -> list[Var]:
        return [plane.pointer for tensor in self.written for plane in (tensor.data, tensor.scales) if plane]


def joined_axes(values: Iterable[Value]) -> tuple[Axis, ...]:
    return tuple(dict.fromkeys(axis for value in values for axis in value.axes))


def tile_axes(index: Iterable[Subscript], positions: Iterable[Value] = ()) -> tuple[Axis, ...]:
    """The axes of the tile that an index selects."""
    own = [entry.axis for entry in index if entry.axis and not entry.axis.each]
    return tuple(dict.fromkeys((*own, *joined_axes(positions))))


class Builder:
    """Appends operations to a list, all with one location."""

    def __init__(self, ops: list[Op], location: Location) -> None:
        self.ops, self.location = ops, location

    def add(self, kind: str, operands: Iterable[Value], result: Value, **attrs: Any) -> Value:
        self.ops.append(Op(kind, list(operands), [result], self.location, attrs))
        return result

    def effect(self, kind: str, operands: Iterable[Value] = (), **attrs: Any) -> None:
        self.ops.append(Op(kind, list(operands), [], self.location, attrs))

    def constant(self, value: float, dtype: DType = F32, axes: tuple[Axis, ...] = ()) -> Value:
        return self.add("constant", [], Value(dtype, axes), value=value)

    def scalar(self, expr: Expr) -> Value:
        return self.add("scalar", [], Value(expr.type), expr=expr)

    def index(self, axis: Axis) -> Value:
        return self.add("index", [], Value(I32, () if axis.each else (axis,)), axis=axis)

    def map(self, function: str, *operands: Value) -> Value:
        dtype = FUNCTIONS[function][2] or operands[-1].dtype
        return self.add("map", operands, Value(dtype, joined_axes(operands)), function=function)

    def reduce(self, value: Value, axis: Axis, function: str) -> Value:
        axes = tuple(other for other in value.axes if other is not axis)
        return self.add("reduce", [value], Value(value.dtype, axes), axis=axis, function=function)

    def cast(self, value: Value, dtype: DType) -> Value:
        """`value` as `dtype`, by way of i32 for a byte, and of f32 for a narrower float."""
        if value.dtype == dtype:
            return value
        if I32 not in (value.dtype, dtype) and (value.dtype in BYTES or dtype in BYTES):
            return self.cast(self.cast(value, I32), dtype)
        if F32 not in (value.dtype, dtype) and (value.dtype.is_float or dtype.is_float):
            value = self.cast(value, F32)
        return self.add("cast", [value], Value(dtype, value.axes))
