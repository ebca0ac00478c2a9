"""What is known of a kernel before any size is. Schedules are drawn up from this."""

import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tilewright.analysis.matmuls import Matmul, Operand, find_matmuls, orient, summed_sides
from tilewright.core.schedule import Schedule
from tilewright.ir.tile import Axis, Op, Program
from tilewright.passes.plan import Launch, Plan
from tilewright.passes.tile.expand_formats import expand_formats
from tilewright.passes.tile.promote_scales import promote_scales
from tilewright.passes.tile.simplify import simplify
from tilewright.passes.tile.size_axes import axes_in, is_scheduled, runs_along
from tilewright.scheduling.cost import Multiply
from tilewright.targets import Target

_STAND_IN_SIZE = 32  # no deeper than the blocks whose scales are promoted or native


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
        return [axis for op in self.launch.body.find("grid") for axis in op["axes"]]

    @cached_property
    def runs(self) -> dict[Axis, int]:
        return runs_along(self.launch.body.walk())

    @cached_property
    def accesses(self) -> list[Op]:
        """The loads and stores of tiles of data. Those of scales are too small to count."""
        accesses = self.launch.body.find("load", "store")
        return [op for op in accesses if op["plane"] is op["tensor"].data and op.accessed_axes]

    @cached_property
    def multiplies(self) -> dict[bool, tuple[Multiply, ...]]:
        """The matmuls, without and with `swap`."""
        loops = [(op["axis"], set(op.walk())) for op in self.launch.body.find("loop")]

        def multiply(matmul: Matmul, sides: dict[Matmul, tuple[Operand, Operand]]) -> Multiply:
            around, pair = tuple(axis for axis, inside in loops if matmul.op in inside), sides[matmul]
            follows_rows = any(rows.axis is matmul.k for rows, _ in sides.values())
            return Multiply(*pair, matmul.k, around, summed_sides([pair], self.launch), follows_rows)

        oriented = {swap: orient(self.matmuls, swap) for swap in (False, True)}
        return {swap: tuple(multiply(matmul, sides) for matmul in sides) for swap, sides in oriented.items()}


@lru_cache(maxsize=256)
def summarize_kernel(program: Program, target: Target) -> KernelSummary:
    launch = Launch(program.name, copy.deepcopy(program.body), 0)
    for axis in filter(is_scheduled, axes_in(launch.body)):
        axis.size = _STAND_IN_SIZE
    for step in expand_formats, promote_scales, simplify:
        step(launch, Plan(target, Schedule(), program.location, [launch]))
    return KernelSummary(target, launch, find_matmuls(launch, target, is_sized=False))
