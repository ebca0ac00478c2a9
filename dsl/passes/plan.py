"""What the passes work on: a kernel's launches, and what they have to tell `explain`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tilewright.core.dtypes import DType
from tilewright.core.errors import Location, ScheduleError
from tilewright.core.formats import one_of
from tilewright.core.index import Expr, Var
from tilewright.core.schedule import Schedule
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access
from tilewright.ir.program import Program
from tilewright.ir.rewrite import clone
from tilewright.ir.tensors import Plane, Tensor, describe_workspace
from tilewright.ir.thread import Workspace
from tilewright.ir.tile import Op
from tilewright.targets.model import Target


class Slow(Enum):
    """The kinds of slow path, by which `explain` looks up its advice."""

    NO_MATRIX_UNIT = auto()
    IDLE_PROCESSORS = auto()
    MISALIGNED_LOAD = auto()  # these three are loads that no copy engine takes
    STRIDED_LOAD = auto()
    GATHERED_LOAD = auto()
    NARROW_ACCESS = auto()
    NARROW_DECODE = auto()
    TRANSPOSED_READ = auto()
    UNGATHERED_MERGE = auto()
    SUM_OF_TERMS = auto()
    SPILL = auto()
    PLACED_SCALES = auto()  # by the threads, in shared memory
    PLACED_OPERAND = auto()
    MISALIGNED_STORE = auto()
    OTHER = auto()  # it has no advice


class Note(NamedTuple):
    location: Location
    text: str
    slow: Slow | None  # None for a mere choice
    plane: Plane | None = None  # if it is about an access

    def __str__(self) -> str:
        return f"{self.location}: {self.text}"


@dataclass(eq=False)
class Plan:
    target: Target
    schedule: Schedule
    location: Location  # of the schedule, or of the kernel if it has none
    main: Launch  # the author's own, or what comes before its first split loop ends
    launches: list[Launch]  # with pre-passes, and those that join a split loop's parts
    constants: Mapping[Var, int]  # the sizes that the program holds for
    workspaces: list[Workspace] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def note(self, op: Op, text: str, *, slow: Slow | None = None) -> None:
        self.notes.append(Note(op.location, text, slow, op.plane if isinstance(op, Access) else None))

    def workspace(self, name: str, dtype: DType, extents: Sequence[Expr]) -> Tensor:
        """A new one, with aligned rows."""
        taken = {own.pointer.name for own in self.workspaces}
        name = name if name not in taken else f"{name}_{len(taken)}"
        tensor, nbytes = describe_workspace(name, dtype, extents, -1 - len(self.workspaces))
        self.workspaces.append(Workspace(tensor.data.pointer, nbytes))
        return tensor

    def stages(self, launch: Launch) -> int | None:
        """The schedule's. What follows a split loop has other tiles, and takes as many as fit."""
        return self.schedule.stages if launch is self.main or launch.is_prepass else None

    def told(self, *, slow: bool) -> list[str]:
        return list(dict.fromkeys(str(x) for x in self.notes if bool(x.slow) == slow))

    def refuse(self, fact: str, remedy: str) -> ScheduleError:
        return ScheduleError(fact, remedy, self.location)


def narrowed(target: Target, schedule: Schedule, location: Location) -> Target:
    """As much of the target as the schedule lets the passes use. A pre-pass decodes, so then no instruction scales."""
    if schedule.engine not in (None, *(names := [engine.name for engine in target.engines])):
        remedy = f"Use {one_of(map(repr, names))}."
        raise ScheduleError(f"{target.name} has no copy engine {schedule.engine!r}.", remedy, location)
    return target.narrowed(schedule.engine, decodes=bool(schedule.prepass))


def start_plan(program: Program, target: Target, schedule: Schedule, location: Location) -> Plan:
    main = Launch(f"{program.name}_kernel", clone(program.body), schedule.warps or 0, target.specializes_warps)
    main.cluster = 2 if schedule.pair else schedule.cluster or 1
    main.split_k, main.pair = schedule.split_k or 1, bool(schedule.pair)
    return Plan(narrowed(target, schedule, location), schedule, location, main, [main], program.constants)
