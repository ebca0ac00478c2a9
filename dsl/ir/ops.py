"""The operations that the tracer makes. Each is defined here once: its meaning, attributes, traits and type rule.

Its method in the interpreter and its function in `lowering` are all else that one needs. Passes ask for traits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import field
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from tilewright.core.dtypes import BOOL, F32, I8, I32, I64, MEMORY_TYPES, U8, DType
from tilewright.core.index import ZERO, Expr, Var
from tilewright.core.layouts import Layout
from tilewright.ir.functions import FUNCTIONS, neutral
from tilewright.ir.tensors import Plane, Tensor
from tilewright.ir.tile import Axis, Op, Phase, Subscript, Value, alike, decided, has_axes, joined_axes, tile_axes

if TYPE_CHECKING:
    from tilewright.ir.hardware import Staging
    from tilewright.ir.launch import Pieces, WorkItems


class Window(NamedTuple):
    """A range of an axis's positions."""

    axis: Axis
    start: Expr
    stop: Expr


class Gathered(NamedTuple):
    """The one axis of a load's positions. In a box it stands for `dimension`, along which each `run` is adjacent."""

    axis: Axis
    dimension: int
    run: int


class AlongAxis(Op):
    axis: Axis

    @property
    def named_axes(self) -> tuple[Axis, ...]:
        return (self.axis,)


class Source(Op, is_pure=True, is_rematerializable=True):
    """Has no operands, and reads no memory."""


class Elementwise(Op, is_pure=True, is_rematerializable=True, gives_subtiles=True, takes_subtiles=True):
    """Computes each element from its operands' elements at the same coordinates."""

    def infer_constancy(self) -> dict[Axis, int]:
        return {
            axis: math.gcd(axis.size, *(x.constancy.get(axis, 1) for x in self.operands if axis in x.axes))
            for axis in self.result.axes
        }


class Reduction(AlongAxis, takes_subtiles=True):
    """Joins elements along `axis` by an associative function. Those past the axis's end take no part."""

    function: str

    @property
    def span(self) -> int:
        """How many neighbours along the axis it joins."""
        return self.axis.size

    @property
    def neutral(self) -> float:
        return neutral(self.function, self.result.dtype)

    def is_well_typed(self) -> bool:
        is_along = all(self.axis in x.axes for x in self.operands)
        return is_along and has_axes(self.result, joined_axes(self.operands), without=self.axis)


class Access(Op):
    """Touches a plane in global memory. `index` has an entry for each dimension."""

    tensor: Tensor
    index: tuple[Subscript, ...]
    plane: Plane
    gathered: Gathered | None = field(default=None, kw_only=True)  # if a copy engine follows its positions
    is_guarded: bool = field(default=False, kw_only=True)  # wide only where a thread finds that aligned and in range
    is_last_use: bool = field(default=False, kw_only=True)  # so its lines should be the first to leave the cache

    @property
    def positions(self) -> list[Value]:
        """The integer tiles in the index."""
        return self.operands

    @property
    def named_axes(self) -> tuple[Axis, ...]:
        return tuple(entry.axis for entry in self.index if entry.axis)

    @property
    def dimensions(self) -> dict[int, Axis]:
        """Those that a tile's axis indexes."""
        own = {d: entry.axis for d, entry in enumerate(self.index) if entry.axis and not entry.axis.each}
        return {self.gathered.dimension: self.gathered.axis} | own if self.gathered else own

    @property
    def contiguous_axis(self) -> Axis | None:
        """The tile's axis along which the elements are adjacent."""
        return None if (d := self.plane.contiguous) is None else self.dimensions.get(d)

    @property
    def accessed_axes(self) -> tuple[Axis, ...]:
        return tile_axes(self.index, self.positions)

    @property
    def constancy(self) -> dict[Axis, int]:
        """For each axis, how many aligned neighbours in the tile share one element of the plane."""
        found, gathered = {}, joined_axes(self.positions)
        for d, axis in self.dimensions.items():
            # A store is refused unless it starts at the edge of a block.
            first = ZERO if isinstance(self, Store) else axis.start + (self.index[d].offset or ZERO)
            found[axis] = 1 if axis in gathered else math.gcd(self.plane.constancy(d), axis.size, first.multiple)
        return found

    def infer_constancy(self) -> dict[Axis, int]:
        return self.constancy

    def may_overlap(self, other: Access) -> bool:
        """Whether the two could touch the same memory. A tensor's codes and scales are taken to lie apart."""
        if self.tensor is other.tensor:
            return self.plane is other.plane and not any(map(Subscript.lies_apart, self.index, other.index))
        return self.tensor.storage == other.tensor.storage

    def same_elements(self, other: Access) -> bool:
        """Whether the two touch the same elements at the same coordinates."""
        return (self.plane, self.index, self.positions) == (other.plane, other.index, other.positions)

    def is_well_typed(self) -> bool:
        gaps, integers = sum(x.axis is None for x in self.index), all(x.dtype in (I32, I64) for x in self.positions)
        return len(self.index) == len(self.plane.shape) and gaps == len(self.positions) and integers


class Grid(Op):
    """Runs its block once for each tile of `axes`, in any order.

    The block may end in another grid, if these axes are all `each` and it otherwise holds only scalars. That is how
    ragged groups and lists of tensors are written.
    """

    axes: tuple[Axis, ...]
    items: WorkItems = decided(Phase.PIPELINED)

    @property
    def named_axes(self) -> tuple[Axis, ...]:
        return self.axes

    def is_well_typed(self) -> bool:
        return not self.results and not self.blocks[0].yields


class Loop(AlongAxis):
    """Runs its block for each tile of `axis` in turn, carrying values that start as its operands."""

    rows: Axis | None = None  # each position of which has bounds of its own, within those of `axis`
    outer: tuple[Expr, Expr] | None = None  # the range that it would have without those bounds
    interior: tuple[Expr, Expr] | None = None  # the range that all of those bounds include
    split: int = 1  # blocks of a cluster that share the iterations
    part: Axis | None = None  # or the grid's axis whose work items do
    share: tuple[Expr, Expr] | None = None  # or where stream-K starts and stops this item's iterations
    is_reversed: bool = False  # it takes its tiles from the last to the first
    unroll: int = 1  # iterations whose loads are issued together, before those of the group before them run
    pieces: Pieces | None = None  # once it is expanded: the iterations that each of its several blocks takes

    def is_well_typed(self) -> bool:
        carried = [self.operands, *(x for block in self.blocks for x in (block.parameters, block.yields))]
        return all(alike(self.results, x) for x in carried)


class Branch(Op):
    """Runs its first block if its operand holds, and else its second. The results are what that block yields."""

    def is_well_typed(self) -> bool:
        return alike(self.operands, [Value(BOOL)]) and all(alike(self.results, x.yields) for x in self.blocks)


class Bind(Op, has_effect=True):
    """Gives `var` the value of an i32 scalar, for an axis's range or an offset."""

    var: Var
    chunk: tuple[Axis, int] | None = None  # if it is where a chunk starts: the axis that numbers them, and their size

    def is_well_typed(self) -> bool:
        return alike(self.operands, [Value(I32)])


class Pick(Op, has_effect=True):
    """Gives the variables of `tensor` the values of its item at that position."""

    tensor: Tensor

    def is_well_typed(self) -> bool:
        return bool(self.tensor.items) and not self.operands[0].axes


class Print(Op, has_effect=True, gone_by=Phase.TILED):
    """Calls `show` with the interpreter's ways to a value and to an axis's positions. The passes never get one."""

    show: Callable[..., None]

    def is_well_typed(self) -> bool:
        return not self.results


class Constant(Source):
    """A tile full of one number."""

    value: float

    def is_well_typed(self) -> bool:
        return not self.operands

    def infer_constancy(self) -> dict[Axis, int]:
        return {axis: axis.size for axis in self.result.axes}


class Scalar(Source):
    """An expression of sizes and run-time numbers."""

    expr: Expr

    def is_well_typed(self) -> bool:
        return alike(self.results, [Value(self.expr.type)])


class Index(Source, AlongAxis, gives_subtiles=True):
    """The i32 coordinates along `axis`, divided by `segment`."""

    segment: int = 1

    def is_well_typed(self) -> bool:
        return alike(self.results, [Value(I32, () if self.axis.each else (self.axis,))])

    def infer_constancy(self) -> dict[Axis, int]:
        return constant_on(self.axis, self.segment)


class Load(Access, is_rematerializable=True, gives_subtiles=True, takes_subtiles=True):
    """A plane's elements, with zeros out of range. Its operands are the positions."""

    order: Layout | None = None  # the permutation of K that a pre-pass left them in
    is_prefetched: bool = False  # for the next iteration or work item, into the last cache
    window: Window | None = None  # outside which `clear_edges` makes its tile zero

    def is_repeatable(self, stored: Collection[int]) -> bool:
        return self.tensor.storage not in stored

    def is_well_typed(self) -> bool:
        return super().is_well_typed() and alike(self.results, [Value(self.plane.dtype, self.accessed_axes)])


class ScaledLoad(Load, gone_by=Phase.TILED):
    """The f32 values of a tensor with scales: codes times scales times the global scale."""

    def is_well_typed(self) -> bool:
        return Access.is_well_typed(self) and alike(self.results, [Value(F32, self.accessed_axes)])


class Store(Access, has_effect=True, takes_subtiles=True):
    """Writes its first operand, which has the plane's dtype and some of the index's axes. Positions follow it.

    Stored scales are the same throughout each block.
    """

    merge: str | None = None  # "add", "min" or "max", with what is there
    is_masked: bool = False  # it skips the elements where its last operand, a bool of some of its axes, is false
    table: int = 0  # the most elements of a tensor for which a block gathers its merges in shared memory
    staging: Staging | None = None  # if a copy engine takes it from shared memory
    layout: Layout = decided(Phase.LAID_OUT)

    @property
    def positions(self) -> list[Value]:
        return self.operands[1 : len(self.operands) - self.is_masked]

    def is_well_typed(self) -> bool:
        value = self.operands[0]
        return (
            super().is_well_typed()
            and value.dtype == self.plane.dtype
            and {*joined_axes(self.operands)} <= {*self.accessed_axes}
        )


class Map(Elementwise):
    """Applies one of `FUNCTIONS`."""

    function: str

    def is_well_typed(self) -> bool:
        (count, dtypes, result), is_select = FUNCTIONS[self.function], self.function == "select"
        dtype, *others = {operand.dtype for operand in self.operands[is_select:]}
        wanted = Value(result or dtype, joined_axes(self.operands))
        typed = not others and dtype in dtypes and alike(self.results, [wanted])
        return len(self.operands) == count and typed and (not is_select or self.operands[0].dtype == BOOL)


class GlobalScale(Map):
    """A tile times its tensor's global scale, which a matmul applies after its sum."""

    function: str = "mul"


class InRange(Map):
    """A test against an end of `edge`'s range, which holds throughout any tile in its loop's interior."""

    function: str = "lt"
    edge: Axis = field(kw_only=True)


class Reinterpret(Elementwise):
    """The bits of a narrow float as an i32, whose higher bits may be anything; or the other way."""

    def is_well_typed(self) -> bool:
        (source,), result = self.operands, self.result
        others = [x.dtype for x in (source, result) if x.dtype != I32]
        return len(others) == 1 and others[0].is_float and others[0].bits < 32 and has_axes(result, source.axes)


class Cast(Elementwise):
    """Its operand with the result's dtype and axes, which include its own.

    One that involves a narrower float has f32 on its other side, or changes no dtype. Floats become integers by
    truncation, saturating, with NaN as 0. FP8 and FP4 saturate, FP4 takes NaN as 6, and e8m0 takes the exponent field
    as it is. One of `MEMORY_TYPES` likewise has i32 on the other side, whose low bits it takes or extends.
    """

    def is_well_typed(self) -> bool:
        (source,), result = self.operands, self.result
        ends = {source.dtype, result.dtype}
        needed = {I32 if dtype in MEMORY_TYPES else F32 if dtype.is_float else dtype for dtype in ends}
        return (len(ends) == 1 or needed <= ends) and set(source.axes) <= set(result.axes)


class StochasticRound(Elementwise):
    """Adds its second operand, in 256ths of a step, to an f32's magnitude, and truncates it to one of `element`."""

    element: DType

    def is_well_typed(self) -> bool:
        is_typed = [x.dtype for x in self.operands] == [F32, I32]
        return is_typed and alike(self.results, [Value(F32, joined_axes(self.operands))])


class Reduce(Reduction):
    """All of a tile's elements along `axis`."""

    segment: int = 1  # aligned neighbours that hold one term between them

    def is_well_typed(self) -> bool:
        return super().is_well_typed() and self.result.dtype == self.operands[0].dtype


class Extreme(AlongAxis, gone_by=Phase.TILED):
    """The least or greatest of an i32 tile of one axis. It only says which tiles to skip, and changes no result."""

    function: str

    def is_well_typed(self) -> bool:
        return alike([*self.operands, *self.results], [Value(I32, (self.axis,)), Value(I32)])


class BlockMax(Reduction, is_pure=True, is_rematerializable=True):
    """At each element, the largest of the magnitudes in its aligned scale block. Of nothing but NaN, NaN or 0."""

    block: int

    @property
    def span(self) -> int:
        return self.block

    def is_well_typed(self) -> bool:
        return alike(self.operands, self.results) and self.result.dtype == F32 and self.axis in self.result.axes

    def infer_constancy(self) -> dict[Axis, int]:
        return self.operands[0].constancy | constant_on(self.axis, self.block)


class Dot(Reduction, gone_by=Phase.TILED):
    """A matmul: the sum over `axis` of the products of two operands, in f32 for any floats and in i32 for bytes.

    `promote_scales` may give it further factors, which are constant within each `scale_block`.
    """

    function: str = "add"
    scale_block: int | None = None  # of scales that were moved out of it, which a tile of K passes only with those

    def is_well_typed(self) -> bool:
        totals = {F32 if x.dtype.is_float else I32 if x.dtype in (I8, U8) else None for x in self.operands}
        return super().is_well_typed() and totals == {self.result.dtype}


class Relabel(Op, is_rematerializable=True):
    """The same elements under other axes.

    It renames a whole axis (old=(p,), new=(q,)), splits an axis into segments (old=(m,), new=(segments, within), where
    `segments.parent` is m and `within` is whole), or joins those two again.
    """

    old: tuple[Axis, ...]
    new: tuple[Axis, ...]

    def is_well_typed(self) -> bool:
        return has_axes(self.result, (*(x for x in self.operands[0].axes if x not in self.old), *self.new))


class Scan(AlongAxis, gone_by=Phase.TILED):
    """The running sums along `axis`. Along a loop's, they go on from its earlier iterations."""

    def is_well_typed(self) -> bool:
        return alike(self.operands, self.results) and self.axis in self.result.axes


class Slice(Op):
    """At position p of `new`, the element at `start + p * step` of `old`, and anything if there is none.

    Both axes are whole. With no `new` it takes one element, and with no `old` it repeats its operand.
    """

    old: Axis | None
    new: Axis | None
    start: int = 0
    step: int = 1

    def is_well_typed(self) -> bool:
        (source,), added = self.operands, [self.new] if self.new else []
        kept = [axis for axis in source.axes if axis is not self.old]
        return self.result.dtype == source.dtype and has_axes(self.result, [*kept, *added]) and self.new not in kept


class Gather(AlongAxis):
    """Its first operand's elements at the i32 positions along a whole axis that its second has. Zero out of range."""

    def is_well_typed(self) -> bool:
        source, positions = self.operands
        axes = [*(axis for axis in source.axes if axis is not self.axis), *positions.axes]
        is_typed = (self.result.dtype, positions.dtype) == (source.dtype, I32)
        return is_typed and self.axis in source.axes and has_axes(self.result, axes)


class Sort(AlongAxis, gone_by=Phase.TILED):
    """The first elements of a stable sort along a whole axis, as many as `new` has; or else where they came from.

    NaN is the greatest, and the zeros are equal.
    """

    new: Axis
    is_descending: bool
    gives_positions: bool

    def is_well_typed(self) -> bool:
        (source,) = self.operands
        axes = [*(axis for axis in source.axes if axis is not self.axis), self.new]
        wanted = Value(I32 if self.gives_positions else source.dtype, (*axes,))
        return self.axis in source.axes and alike(self.results, [wanted])


def constant_on(axis: Axis, length: int) -> dict[Axis, int]:
    """The constancy of a tile that changes only at multiples of `length`."""
    return {axis: length if axis.start.multiple % length == axis.size % length == 0 else 1}


def is_map(op: object, *functions: str) -> TypeGuard[Map]:
    return isinstance(op, Map) and op.function in functions


def is_zero(op: Op | None) -> bool:
    return isinstance(op, Constant) and op.value == 0
