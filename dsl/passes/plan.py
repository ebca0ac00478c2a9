"""What the passes work on: a kernel's launches in tile IR, and all that has been decided about them so far."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.core.errors import Location, ScheduleError
from tilewright.core.schedule import Schedule
from tilewright.ir.thread import Workspace
from tilewright.ir.tile import Block, Op
from tilewright.targets import Target

LOAD, MULTIPLY, COMPUTE = "load", "multiply", "compute"  # the sides of a ring


@dataclass(eq=False)
class Ring:
    """Slots that one side fills and others use, in turn. They are in shared memory, or else hold sums."""

    channels: list[list[Op]] = field(default_factory=list)  # each is the fetches or stashes that share a slot
    producer: str = LOAD
    consumers: tuple[str, ...] = ()
    looped: bool = False  # filled on every iteration of some loop, not just once a tile
    stages: int = 0
    slot_bytes: int = 0
    slot_columns: int = 0  # of tensor memory
    offset: int = 0
    barriers: int = 0  # the offset of the slots' `full` barriers, which their `empty` ones follow

    @property
    def prefix(self) -> str:
        """Of its variables' names."""
        return {LOAD: "", COMPUTE: "stash_", MULTIPLY: "sums_"}[self.producer]


@dataclass(eq=False)
class Role:
    """Warps that run one projection of the kernel."""

    name: str
    body: Block
    warps: int
    sides: tuple[str, ...]
    fetches: list[Op] = field(default_factory=list)  # those that one lane of it issues, if it only loads
    early: bool = False  # reads nothing that the launch before may still be writing
    registers: int | None = None  # a thread, where the roles trade them


@dataclass(eq=False)
class Launch:
    name: str
    body: Block
    warps: int  # that compute
    cluster: int = 1  # blocks that share operands
    split_k: int = 1  # blocks that share a sum
    pair: bool = False  # the cluster's two blocks multiply as one
    persistent: bool = False
    rings: list[Ring] = field(default_factory=list)  # that the copy engine fills
    handoffs: list[Ring] = field(default_factory=list)  # between the threads and the multiplier
    roles: list[Role] = field(default_factory=list)
    staging_buffers: int = 2  # that each warp, or the block, fills in turn for the copy engine to store
    threads: int = 0
    shared_bytes: int = 0
    tensor_columns: int = 0
    tensor_base: int = 0  # where in shared memory the address of those columns is left
    registers: int = 0  # an estimate of what a computing thread needs

    @property
    def blocks_together(self) -> int:
        return self.cluster * self.split_k

    @property
    def all_rings(self) -> list[Ring]:
        return [*self.rings, *self.handoffs]

    def stored(self) -> set[int]:
        """The storages that this launch writes."""
        return {op["tensor"].storage for op in self.body.find("store")}


@dataclass(eq=False)
class Plan:
    target: Target
    schedule: Schedule
    location: Location  # of the schedule, or of the kernel if it has none
    launches: list[Launch]  # the author's own is the last
    workspaces: list[Workspace] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    slow_paths: list[str] = field(default_factory=list)

    def note(self, op: Op, text: str, *, slow: bool = False) -> None:
        """Tells `explain` of a choice."""
        lines, line = self.slow_paths if slow else self.notes, f"{op.location}: {text}"
        if line not in lines:
            lines.append(line)

    def is_slow(self, access: Op) -> bool:
        """Whether a slow path on its line already names what it touches."""
        return any(
            line.startswith(f"{access.location}:") and f" {access['plane']} " in line for line in self.slow_paths
        )

    def refuse(self, fact: str, remedy: str) -> ScheduleError:
        return ScheduleError(fact, remedy, self.location)
