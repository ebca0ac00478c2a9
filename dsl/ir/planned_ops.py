"""The operations that only passes make. They say how a chip computes what `ops` mean, and the simulator checks them."""

from collections.abc import Mapping
from dataclasses import field
from typing import ClassVar

from tilewright.core.dtypes import BOOL, F32, I32, I64, DType
from tilewright.core.layouts import CTA, WARP, Layout, volume
from tilewright.ir.hardware import Box, Decoder
from tilewright.ir.launch import Ring, TmemAccumulator
from tilewright.ir.ops import Access, AlongAxis, Elementwise, Gather, Map, Source, Store, Window, constant_on
from tilewright.ir.tile import Axis, Block, Op, Phase, Value, alike, decided, has_axes, joined_axes
from tilewright.ir.tiling import Tiling, parts


class Mask(Map):
    """Its second operand where an `InRange` holds, and elsewhere the neutral element of `reduction`."""

    function: str = "select"
    reduction: str = field(kw_only=True)


class Intrinsic(Map):
    """Its function by `call`, one of the thread IR's that is cheaper, and right for the operands that it has here."""

    call: str


class ZeroOutside(Elementwise):
    """Its second operand, of any dtype, where its first holds, which is made of `InRange`s; and elsewhere zero."""

    def is_well_typed(self) -> bool:
        return self.operands[0].dtype == BOOL and alike(self.operands[1:], self.results)


class Origin(Source, AlongAxis):
    """The coordinate at which the current tile starts."""

    def is_well_typed(self) -> bool:
        return alike(self.results, [Value(I32)])


class Decode(Elementwise):
    """Codes times scales, and times the gain of its decoder if it has one; or integer codes less i32 zero points."""

    decoder: Decoder | None = None

    def is_well_typed(self) -> bool:
        return len(self.operands) == 2 and all(has_axes(self.result, x.axes) for x in self.operands)


class First(Elementwise, AlongAxis):
    """Its operand at the current tile's first coordinate along `axis`."""

    def is_well_typed(self) -> bool:
        (x,) = self.operands
        return self.result.dtype == x.dtype and self.axis in x.axes and has_axes(self.result, x.axes, self.axis)


class DotCodes(Elementwise, AlongAxis):
    """At each element, a multiple of the dot product of the aligned `segment` of codes that holds it. See `CodeDot`."""

    segment: int
    total: DType

    def is_well_typed(self) -> bool:
        return alike(self.results, [Value(F32, joined_axes(self.operands))])

    def infer_constancy(self) -> dict[Axis, int]:
        return constant_on(self.axis, self.segment)


class Forward(Op):
    """Has results of its operands' types, if it has any."""

    def is_well_typed(self) -> bool:
        return alike(self.operands, self.results)


class Prepass(Forward, is_pure=True, gone_by=Phase.TILED):
    """A matmul's operand, which a launch of its own is to compute, and to leave with K in `order`."""

    k: Axis
    order: Layout | None
    is_tabled: bool  # it is gathered, and that launch computes all the rows that it is gathered from


class CrossThreadReduce(Forward):
    """Finishes a reduction that each thread of `source` has made of its own elements."""

    function: str
    source: Layout
    spans: dict[Axis, int]  # how many neighbours it joins along each axis
    across: Layout  # the threads that meet
    kept: Layout  # what they then hold
    meets_before: bool = True  # where warps meet: also before they write, for whoever still reads


class ClusterReduce(Forward):
    """The sums of its operands over the blocks of a cluster. Each block gets a share of the elements.

    If the results' layout gives no shares, the first block gets them all, and it alone goes on.
    """

    @property
    def owners(self) -> int:
        return volume(self.results[0].register_layout.of(CTA))


class PrefixSum(AlongAxis):
    """The running sums within a tile. If a second operand says what they start from, it gives their end too."""

    def is_well_typed(self) -> bool:
        tile, *start = self.operands
        return alike(self.operands, self.results) and all(has_axes(x, tile.axes, without=self.axis) for x in start)


class SortKeys(AlongAxis):
    """The least tuples of its integer operands along all of a whole axis's tile, in order, as many as `new`'s holds."""

    new: Axis

    def is_well_typed(self) -> bool:
        axes = [self.new if axis is self.axis else axis for axis in self.operands[0].axes]
        is_typed = alike(self.results, [Value(x.dtype, (*axes,)) for x in self.operands])
        return is_typed and self.new.size <= self.axis.size and all(x.dtype in (I32, I64) for x in self.operands)


class Tallied(Op):
    """After the grid, all that this thread's `Tally`s have joined by `function`, in any of its block's work items."""

    function: str

    def is_well_typed(self) -> bool:
        return not self.operands and self.result.dtype in (F32, I32, I64)


class Tally(Op, has_effect=True, takes_subtiles=True):
    """Joins its operand to `total`."""

    total: Tallied

    def is_well_typed(self) -> bool:
        return not self.results and has_axes(self.operands[0], self.total.result.axes)


class Mma(Op, takes_subtiles=True):
    """A matmul by matrix instructions. If it `is_asynchronous`, its result is only a token until an `Await` of it."""

    tiling: Tiling
    cuts: int = 1  # subtiles along K of its first operand, each of which is computed while the one before it runs
    subtiles: range = range(1)  # those of them that this operation multiplies

    @property
    def multiplied(self) -> list[Value]:
        """Its first operands: a and b, and then their scales if the instruction takes any."""
        return self.operands[: 4 if self.tiling.instruction.scaling else 2]

    @property
    def added(self) -> list[Value]:
        """The rest, if it has them: the accumulator that it adds to, and factors for what it adds."""
        return self.operands[len(self.multiplied) :]

    @property
    def scale_blocks(self) -> int:
        """How many blocks of K it sums apart, if its factors run along K. It needs their constancy."""
        k = self.tiling.k
        return max((k.size // x.constancy[k] for x in self.added[1:] if k in x.axes), default=0)

    @property
    def is_asynchronous(self) -> bool:
        """One whose sums the threads must add up themselves waits for them."""
        one = self.tiling.instruction
        return one.unit.is_asynchronous and len(self.added) <= (0 if one.longest_sum else 1)

    def is_well_typed(self) -> bool:
        tiling, one, (a, b, *scales) = self.tiling, self.tiling.instruction, self.multiplied
        wanted = [Value(one.scaling.dtype, x.axes) for x in (a, b)] if one.scaling else []
        return (
            (a.dtype, b.dtype) == one.dtypes
            and alike(scales, wanted)
            and has_axes(a, (*parts(tiling.rows), *tiling.segments, tiling.k))
            and all(x.dtype == one.acc_dtype for x in (*self.results, *self.added[:1]))
            and all(has_axes(x, joined_axes([a, b]), without=tiling.k) for x in (*self.results, *self.added[:1]))
        )


class Await(Op, has_effect=True):
    """Returns once the matmuls that make its operands have ended. They end in order, a subtile at a time."""

    pending: int  # how many subtiles have been issued since
    is_read: bool = True  # or else it only frees what they read, and later ones go on adding to their results

    def is_well_typed(self) -> bool:
        return bool(self.operands) and not self.results


class Stage(AlongAxis, has_effect=True):
    """What follows in its block, up to the next of these, belongs to the tile `lag` iterations back, if there is one.

    So its loop makes that many more iterations than it has tiles. One stage hands a value to the next by carrying it.
    """

    lag: int

    def is_well_typed(self) -> bool:
        return not (self.operands or self.results)


class Unset(Op):
    """What a value that one `Stage` hands to the next starts as. Nothing reads it."""

    def is_well_typed(self) -> bool:
        return not self.operands


class Turn(Op, has_effect=True):
    """This group of warps waits for the one before it to pass the matrix unit on, or passes it on to the next."""

    passes: bool

    def is_well_typed(self) -> bool:
        return not (self.operands or self.results)


class AsyncLoad(Access):
    """A load by a copy engine, into a slot of `ring` in shared memory. Positions that are tiles are fused into it."""

    box: Box
    order: Layout | None = None  # as a load's
    window: Window | None = None  # likewise
    multicast: int = 1  # blocks of the cluster, each of which copies a share to all
    halved: int | None = None  # the dimension of which each block of a pair copies a half
    lag: int = 0  # that of its `Stage`
    ring: Ring = decided(Phase.PIPELINED)

    def is_well_typed(self) -> bool:
        is_typed = alike(self.results, [Value(self.plane.dtype, self.accessed_axes)])
        return super().is_well_typed() and is_typed and self.result.layout == self.box.layout


class View(Op):
    """Some columns of a copied tile, from `offset` bytes on, under an axis of their own."""

    offset: int
    ring: Ring = decided(Phase.PIPELINED)

    def is_well_typed(self) -> bool:
        (tile,) = self.operands
        return tile.is_shared and self.result.is_shared and tile.dtype == self.result.dtype


class ClearEdge(Op, has_effect=True):
    """Zeroes a copied tile outside `window`, in its slot, unless its second operand says that it lies inside."""

    window: Window
    side: str  # that reads it first

    chunk_bytes: ClassVar[int] = 16  # that a thread clears at once, which a swizzle must keep together

    def is_well_typed(self) -> bool:
        return not self.results and self.operands[0].is_shared and alike(self.operands[1:], [Value(BOOL)])


class LocalStore(Op, takes_subtiles=True):
    """From registers to shared memory."""

    feeds_mma: bool = False  # and so has a place of its own. Otherwise threads read it back at once
    layout: Layout | None = None  # from which it must be stored, if that matters
    ring: Ring | None = None  # if another role reads it
    meets_before: bool = True  # otherwise the warps do, for whoever still reads the tile that was there
    meets_after: bool = True

    def is_well_typed(self) -> bool:
        return alike(self.operands, self.results) and self.result.is_shared and not self.operands[0].is_shared


class LocalLoad(Op, is_rematerializable=True):
    """From shared memory to registers."""

    def is_well_typed(self) -> bool:
        return alike(self.operands, self.results) and self.operands[0].is_shared and not self.result.is_shared

    def infer_constancy(self) -> dict[Axis, int]:
        return self.operands[0].constancy


class Barrier(Forward, has_effect=True):
    """The block's global accesses before it precede those after it."""


class RingOp(Forward, has_effect=True):
    """Acts on its role's current slot of `ring`."""

    ring: Ring


class Acquire(RingOp):
    """The producer waits for its next slot to be empty."""


class Commit(RingOp):
    """The producer has filled its slot."""


class Receive(RingOp):
    """The consumers wait for that."""


class Release(RingOp):
    """A consumer has done with its slot, and moves on to the next."""

    side: str
    needs_fence: bool = False  # since a load from the slot may not have ended


class Keep(Release):
    """Moves on, but keeps the slot for matmuls that are still running. Its result is a token for it."""

    def is_well_typed(self) -> bool:
        return not self.operands and alike(self.results, [Value(I32)])


class ReleaseKept(RingOp):
    """Releases the slot that its operand is a token for, unless that is `NO_SLOT`."""

    def is_well_typed(self) -> bool:
        return not self.results and alike(self.operands, [Value(I32)])


NO_SLOT = -1


class TmemMma(Mma, has_effect=True):
    """Adds to an accumulator in tensor memory, in the current slot of `ring`."""

    ring: Ring = field(kw_only=True)
    accumulator: TmemAccumulator = field(kw_only=True)
    copies_scales: tuple[bool, ...] = ()  # to tensor memory, for each side, since no earlier one has

    def is_well_typed(self) -> bool:
        return super().is_well_typed() and not (self.results or self.added) and all(x.is_shared for x in self.operands)


class TmemLoad(RingOp, gives_subtiles=True):
    """What has been added to an accumulator since the `Acquire`. Zero if that was a loop that made no iteration."""

    accumulator: TmemAccumulator
    loop: tuple[Axis, int] | None  # the axis and the split of that loop, if it may make none

    def is_well_typed(self) -> bool:
        return not self.operands and self.result.dtype == self.accumulator.tiling.instruction.acc_dtype


def copy_behind(tile: Value, definitions: Mapping[Value, Op]) -> AsyncLoad | None:
    """The load that copied a tile, or the one that it is a view of."""
    op = definitions.get(tile)
    if isinstance(op, View):
        return copy_behind(op.operands[0], definitions)
    return op if isinstance(op, AsyncLoad) else None


def readers_of(tile: Value, users: Mapping[Value, list[Op | Block]]) -> list[Op]:
    """The operations that use a copied tile, or a view of it."""
    own = [op for op in users[tile] if isinstance(op, Op)]
    return [x for op in own for x in (readers_of(op.result, users) if isinstance(op, View) else [op])]


def needs_shared_memory(op: Op) -> bool:
    if isinstance(op, CrossThreadReduce):
        return bool(op.across.of(WARP))
    if isinstance(op, PrefixSum | SortKeys):
        return any(digit.unit == WARP for digit in op.operands[0].register_layout.along(op.axis))
    is_passing = isinstance(op, AsyncLoad | LocalStore | ClusterReduce | Gather)
    return is_passing or (isinstance(op, Store) and bool(op.staging or op.table))
