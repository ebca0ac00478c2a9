"""What is known of a kernel before any size is. Schedules are drawn up from this."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from tilewright.analysis.axes import axes_in, segments_along
from tilewright.analysis.matmuls import Matmul, find_matmuls, orient, summed_sides
from tilewright.analysis.operands import Operand
from tilewright.core.schedule import Schedule
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Grid, Load, Loop, Store
from tilewright.ir.program import Program
from tilewright.ir.tile import Axis
from tilewright.ir.tiling import parts
from tilewright.passes.plan import start_plan
from tilewright.passes.tile.expand_formats import expand_formats
from tilewright.passes.tile.promote_scales import promote_scales
from tilewright.passes.tile.simplify import simplify
from tilewright.targets import Target

_STAND_IN_SIZE = 32  # no longer than the blocks whose scales are promoted or native


@dataclass(frozen=True, eq=False)
class OrientedMatmul:
    """With its operands on their sides of the instruction."""

    rows: Operand
    columns: Operand
    k: Axis
    batch: tuple[Axis, ...]
    loops: tuple[Axis, ...]  # around it
    summed: tuple[bool, bool]  # later on, along its rows and along its columns
    follows_rows: bool  # its K is another matmul's rows

    @property
    def is_by_small_matrix(self) -> bool:
        """Whether one tile holds all of the columns' operand, as it does of a Hadamard matrix."""
        return self.k.whole and bool(self.columns.axis and self.columns.axis.whole)


@dataclass(eq=False)
class KernelSummary:
    target: Target
    launch: Launch
    matmuls: list[Matmul]

    @cached_property
    def axes(self) -> list[Axis]:
        return axes_in(self.launch.body)

    @cached_property
    def grid(self) -> list[Axis]:
        return [axis for op in self.launch.body.find(Grid) for axis in op.axes]

    @cached_property
    def segments(self) -> dict[Axis, int]:
        return segments_along(self.launch.body.walk())

    @cached_property
    def accesses(self) -> list[Access]:
        """The loads and stores of tiles of data. Those of scales are too small to count."""
        accesses = self.launch.body.find(Load, Store)
        return [op for op in accesses if op.plane is op.tensor.data and op.accessed_axes]

    @cached_property
    def oriented(self) -> dict[bool, tuple[OrientedMatmul, ...]]:
        """The matmuls, without and with `swap`."""
        loops = [(op.axis, set(op.walk())) for op in self.launch.body.find(Loop)]

        def record(matmul: Matmul, sides: dict[Matmul, tuple[Operand, Operand]]) -> OrientedMatmul:
            around, pair = tuple(axis for axis, inside in loops if matmul.op in inside), sides[matmul]
            follows_rows = any(matmul.k in parts(rows.axis) for rows, _ in sides.values())
            return OrientedMatmul(
                *pair, matmul.k, matmul.batch, around, summed_sides([pair], self.launch), follows_rows
            )

        pairs = {swap: orient(self.matmuls, swap) for swap in (False, True)}
        return {swap: tuple(record(matmul, sides) for matmul in sides) for swap, sides in pairs.items()}


@lru_cache(maxsize=256)
def summarize_kernel(program: Program, target: Target) -> KernelSummary:
    plan = start_plan(program, target, Schedule(), program.location)
    (launch,) = plan.launches
    for axis in (axis for axis in axes_in(launch.body) if axis.is_scheduled):
        axis.size = _STAND_IN_SIZE
    for step in expand_formats, promote_scales, simplify:
        step(launch, plan)
    return KernelSummary(target, launch, find_matmuls(launch, target, is_sized=False))
