"""One launch in tile IR, and what the passes decide about it as a whole: rings, roles, work items and addresses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tilewright.core.index import TRUE, Expr, Var, ceil_div, select
from tilewright.ir.hardware import CopyEngine
from tilewright.ir.ops import Store
from tilewright.ir.streams import Stream
from tilewright.ir.thread import PROCESSORS
from tilewright.ir.tile import Axis, Block, Op, Value
from tilewright.ir.tiling import Tiling

if TYPE_CHECKING:
    from tilewright.ir.planned_ops import AsyncLoad, LocalStore

LOAD, MULTIPLY, COMPUTE = "load", "multiply", "compute"  # the sides of a ring
MOST_RANKED = 256  # indices of an axis. More stay in their own order
REGISTER_MARGIN = 16  # by which an estimate may fall short
MOST_GROUPS, MOST_LISTED = 768, 256  # of a nested grid whose items a block lists, and of those. More are walked
BUSY_WARPS = 8  # of a block whose rings may take all of shared memory. A smaller one leaves half for a second block
_ALL_AT_ONCE = 2**20  # blocks
SUBTILE_REGISTERS = 32  # of a fused tile, that a thread computes at once


@dataclass(eq=False)
class TmemAccumulator:
    """In a slot of tensor memory. Its rows fill all lanes, and then further columns."""

    tiling: Tiling = field(repr=False)
    column: int


@dataclass(eq=False)
class Ring:
    """Slots that one side fills and others use, in turn. What they hold depends on the producer."""

    producer: str = LOAD
    consumers: tuple[str, ...] = ()
    channels: list[list[AsyncLoad]] = field(default_factory=list)  # the loads of each share a slot
    stores: list[LocalStore] = field(default_factory=list)  # of the computing warps
    accumulators: list[TmemAccumulator] = field(default_factory=list)  # of the matrix unit
    looped: bool = False  # filled on every iteration of some loop, not just once a tile
    stages: int = 0
    is_doubled: bool = False  # has a second slot, though it isn't looped and another ring is
    slot_size: int = 0  # in bytes of shared memory, or in columns of tensor memory

    @property
    def engine(self) -> CopyEngine:
        return self.channels[0][0].box.engine

    @property
    def contents(self) -> list[Sequence[Op]]:
        """What may lie in a slot of shared memory together."""
        return [self.stores] if self.stores else [*self.channels]

    def __repr__(self) -> str:
        return f"from {self.producer}"


@dataclass(eq=False)
class Role:
    """Warps that run one projection of the kernel."""

    name: str
    body: Block
    warps: int
    sides: tuple[str, ...]
    loads: list[AsyncLoad] = field(default_factory=list)  # those that it issues, if it only loads
    is_one_lane: bool = False  # of its warp runs it
    early: bool = False  # reads nothing that the launch before may still be writing
    registers: int | None = None  # a thread, where the roles trade them


@dataclass(frozen=True, eq=False)
class Ranking:
    """An axis that `WorkItems.tiles` counts from the longest loop down. Each block sorts it as it starts."""

    axis: Axis
    scalars: tuple[Op, ...]  # that `length` needs
    length: Expr


@dataclass(frozen=True)
class WorkItems:
    """Of a grid. After the definitions in `sizes` and then `steps`, `tiles` has each axis's tile."""

    count: Expr  # for the host
    sizes: tuple[tuple[Var, Expr], ...]
    total: Expr  # the count again, from `sizes`
    item: Var
    steps: tuple[tuple[Var, Expr], ...]
    tiles: dict[Axis, Expr]
    clustered: Axis | None  # along it, `tiles` counts a cluster's tiles as one
    ranking: Ranking | None = None
    is_listed: bool = False  # it holds a grid whose size it loads, and a block may list its own items of that

    def __repr__(self) -> str:
        return str(self.count)


@dataclass(frozen=True)
class Pieces:
    """Of a loop that has `count` tiles. After the definitions in `steps`, each block takes a range of iterations."""

    count: Var
    steps: tuple[tuple[Var, Expr], ...]
    ranges: tuple[Piece, ...]

    def __repr__(self) -> str:
        return ", ".join(f"{piece.start} to {piece.stop}" for piece in self.ranges)


class Piece(NamedTuple):
    start: Expr
    stop: Expr
    purpose: str
    only_if: Expr | None = None  # where it is just the iteration `start`, or none


class Region(NamedTuple):
    """Regions overlap where they are never in use together."""

    start: int
    size: int


@dataclass
class MemoryMap:
    """Every address of a launch."""

    shared: dict[Ring | Op, Region] = field(default_factory=dict)  # what lies in a ring counts from its slot
    barriers: dict[Ring | Op, int] = field(default_factory=dict)  # a ring's `empty` ones follow its `full` ones
    tensor: dict[Ring | Value, Region] = field(default_factory=dict)  # in columns: accumulators, and tiles of scales
    shared_bytes: int = 0
    ranks: int | None = None  # for a `Ranking`, if there is room: a table of its lengths, and then one of its order
    listing: int | None = None  # likewise: a count for each group of a nested grid, and then the block's own items
    turn_barriers: int = 0  # the first of one for each group of warps
    staging_bytes: int = 0  # of one buffer
    staging_buffers: int = 2  # that each warp, or the block, fills in turn for the copy engine to store
    tensor_columns: int = 0
    tensor_base: int = 0  # where in shared memory the address of those columns is left


@dataclass(eq=False)
class Launch:
    name: str
    body: Block
    warps: int  # that compute
    is_specialized: bool = False  # its pipeline has warps with roles of their own, and not rotated loops
    cluster: int = 1  # blocks that share operands
    split_k: int = 1  # blocks of a cluster that share a sum
    stream: Stream | None = None  # under stream-K, whose work items the grid's first axis counts
    is_prepass: bool = False
    pair: bool = False  # the cluster's two blocks multiply as one
    persistent: bool = False
    persists_if: Expr = TRUE  # a call for which this doesn't hold gets a block for each item all the same
    resident: int = 8  # blocks on a multiprocessor, if they are persistent
    rings: list[Ring] = field(default_factory=list)  # that copy engines fill
    handoffs: list[Ring] = field(default_factory=list)  # between the threads and the matrix unit
    roles: list[Role] = field(default_factory=list)
    memory: MemoryMap = field(default_factory=MemoryMap)
    turns: int = 0  # groups of warps that take turns at the matrix unit, if any do
    threads: int = 0
    registers: int = 0  # an estimate of what a computing thread needs

    @property
    def blocks_together(self) -> int:
        return self.cluster * self.split_k

    @property
    def all_rings(self) -> list[Ring]:
        return [*self.rings, *self.handoffs]

    @property
    def resident_clusters(self) -> Expr:
        """How many the device is given if the launch is persistent, and so the step from one item to the next."""
        return select(self.persists_if, ceil_div(PROCESSORS, self.blocks_together) * self.resident, _ALL_AT_ONCE)

    @property
    def neighbours(self) -> int:
        """How many blocks must fit a multiprocessor together."""
        return self.resident if self.is_specialized and self.all_rings else 1

    def stored(self) -> set[int]:
        """The storages that this launch writes."""
        return {op.tensor.storage for op in self.body.find(Store)}
