"""One call on one target: which schedule it gets, and what that is lowered and compiled to.

The author's constraints always hold. What they leave open comes from the first of these that applies: batch invariance,
a tuned entry that is still legal, the compiler's model. The model only estimates registers. So where the vendor's
compiler spills, it is asked again, for a schedule that needs fewer.

The model ranks schedules for the multiprocessors of the GPU at hand, or else of the target's flagship. Nothing else
depends on the part, so one schedule has one source and one build on all of them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tilewright import lowering
from tilewright.core.errors import Location, ScheduleError
from tilewright.core.index import Var
from tilewright.core.schedule import Schedule
from tilewright.dispatch.parts import part_of
from tilewright.emit import emit
from tilewright.ir.hardware import Limit
from tilewright.ir.ops import Grid
from tilewright.ir.program import Program
from tilewright.ir.thread import PROCESSORS, Module
from tilewright.language import Binding
from tilewright.language.state.guards import Holds
from tilewright.lowering.limits import check_limits, find_limits
from tilewright.passes import plan_kernel
from tilewright.passes.plan import Plan, narrowed
from tilewright.runtime.binary import Binary
from tilewright.runtime.chips import Chip
from tilewright.runtime.launcher import Recipe, write_recipe
from tilewright.runtime.memos import Memos
from tilewright.runtime.toolchains import MissingCompiler, compile_module
from tilewright.scheduling import invariance, tuned_schedules
from tilewright.scheduling.choose_schedule import choose_schedule, rough_extents
from tilewright.scheduling.cost import Costs, find_costs
from tilewright.scheduling.summary import summarize_kernel
from tilewright.targets import Target

Values = dict[Var, Any]

_MOST_RETRIES = 4
_memos = functools.lru_cache(maxsize=1024)(Memos)


class Lowered:
    """A program under one schedule. Each part is made when first needed."""

    def __init__(self, program: Program, target: Target, schedule: Schedule, location: Location | None) -> None:
        self.program, self.target, self.schedule, self.location = program, target, schedule, location
        self._spilled = 0

    @functools.cached_property
    def plan(self) -> Plan:
        return plan_kernel(self.program, self.target, self.schedule, self.location)

    @functools.cached_property
    def module(self) -> Module:
        return lowering.lower(self.program, self.plan)

    @functools.cached_property
    def source(self) -> str:
        return emit(self.module)

    @functools.cached_property
    def recalled(self) -> tuple[Module, str]:
        """`outline` and `source`, from the cache if they are there."""

        def lower() -> tuple[Module, str]:
            return replace(self.module, functions=[replace(x, body=[]) for x in self.module.functions]), self.source

        return _memos(self.program).recall(f"{self.target.name} under {self.schedule}", lower)

    @property
    def outline(self) -> Module:
        """The module less its statements, which is all that a launch needs."""
        return self.recalled[0]

    @functools.cached_property
    def limits(self) -> list[Limit]:
        return find_limits(self.plan)

    @functools.cached_property
    def recalled_limits(self) -> list[Limit]:
        return _memos(self.program).recall(f"limits of {self.target.name} under {self.schedule}", lambda: self.limits)

    def compile(self) -> Binary:
        """Always by way of the cache, so that `build` fills whichever one is now in use."""
        return compile_module(*self.recalled)

    binary = functools.cached_property(compile)

    def spilled_bytes(self, *, compiles: bool) -> int:
        """Unless it `compiles`, only those that an earlier build has found."""
        if compiles:
            self._spilled = self.compile().spilled_bytes
        return self._spilled


@dataclass(frozen=True, eq=False)
class CompileJob:
    program: Program
    values: Values
    holds: Holds  # whether it is still the program of a later call
    safe: dict[Var, range]  # see `check_call`
    target: Target
    binding: Binding
    constraints: Schedule
    declared: Location | None  # the line of those constraints
    files: list[Path]  # of tuned schedules
    lowered: dict[tuple[int, str, Schedule], Lowered]  # the kernel's memo
    recalls: bool  # whether it is to be built, so that choices may be read from the cache and written to it
    chip: Chip  # the part that it is for
    ranks_for_chip: bool = True  # or else for the flagship

    @property
    def location(self) -> Location:
        return self.declared or self.program.location

    @functools.cached_property
    def sizes(self) -> dict[Var, int]:
        return {var: value for var, value in self.values.items() if isinstance(value, int)}

    @property
    def part(self) -> Target:
        return part_of(self.target, self.chip.processors) if self.ranks_for_chip else self.target

    @property
    def launch_values(self) -> Values:
        return {**self.values, PROCESSORS: self.chip.processors}

    @functools.cached_property
    def key(self) -> tuned_schedules.Key:
        return tuned_schedules.key_for(self.program, self.binding, self.values, self.target.name, self.constraints)

    @functools.cached_property
    def entries(self) -> list[tuned_schedules.TunedSchedule]:
        """Those for a kernel of this name with these arguments, perhaps stale: by file, by GPU, fastest first."""
        found = []
        for path in [] if invariance.is_on else self.files:
            own = [entry for _, entry in tuned_schedules.read(path) if entry.key.kernel == self.program.name]
            own = [entry for entry in own if (entry.key.arch, entry.key.call) == (self.key.arch, self.key.call)]
            found += sorted(own, key=lambda entry: (entry.gpu, entry.us))
        return found

    @property
    def gpu(self) -> str | None:
        """The model that the tensors are on, where that matters."""
        device = self.binding.device
        return torch.cuda.get_device_name(device) if self.entries and device.type == "cuda" else None

    @property
    def gpus(self) -> list[str]:
        """Those that the call has been tuned on."""
        return [*dict.fromkeys(entry.gpu for entry in self.entries if entry.key == self.key)]

    def choose(self, gpu: str | None) -> tuple[Lowered, str]:
        """Also says where the schedule came from. An entry of another `gpu` serves if it has none of its own."""
        lowered, origin = self._choose(gpu)
        self.check(lowered)
        return lowered, origin

    def check(self, lowered: Lowered) -> None:
        """Refuses a call that is too large for the chip under that schedule."""
        limits = lowered.recalled_limits if self.recalls else lowered.limits
        check_limits(limits, self.target, self.values, self.program.body.find(Grid)[-1].location)

    def _choose(self, gpu: str | None) -> tuple[Lowered, str]:
        origin = f"from {self.declared}; the compiler filled in the rest" if self.declared else "the compiler's own"
        if invariance.is_on:
            schedule = self._complete(invariance.choose_invariant, self.target, self.constraints)
            return self.lower(schedule), f"{origin}; batch invariant"
        stale = ""
        for entry in sorted(self.entries, key=lambda entry: entry.gpu != gpu):
            if entry.key != self.key:
                stale = f"; {entry.place} was tuned for other code, constraints or alignment"
                continue
            try:
                constraints = Schedule.parse({**entry.schedule, **self.constraints.choices}, self.declared)
                schedule = self._complete(choose_schedule, self.target, constraints)
            except ScheduleError as error:
                stale = f"; {entry.place} is no longer legal: {error.fact.removesuffix('.')}"
                continue
            within = f", within the constraints of {self.declared}" * bool(self.declared)
            return self.lower(schedule), f"tuned on {entry.gpu}, from {entry.place}{within}"
        if self.part is not self.target:
            try:
                best, spilled = self._default(self.part)
                return best, f"{origin}, for {self.chip.processors} multiprocessors{spilled}{stale}"
            except MissingCompiler:  # a cache that was filled without a GPU holds the flagship's
                origin += f", for {self.target.processors} multiprocessors, since the cache lacks this GPU's"
        best, spilled = self._default(self.target)
        return best, origin + spilled + stale

    def _default(self, part: Target) -> tuple[Lowered, str]:
        """The model's best that has no spills, or else the fewest; and a remark if that wasn't its first."""
        first = self.lower(self._complete(choose_schedule, part, self.constraints))
        self.check(first)
        tried = {first: first.spilled_bytes(compiles=self.recalls)}
        while all(tried.values()) and len(tried) <= _MOST_RETRIES:
            spilled = [lowered.schedule for lowered in tried]
            choose = functools.partial(choose_schedule, spilled=spilled)
            if (other := self.lower(self._complete(choose, part, self.constraints, spilled[-1]))) in tried:
                break
            tried[other] = other.spilled_bytes(compiles=self.recalls)
        best = min(tried, key=tried.__getitem__)
        return best, f"; {first.schedule} spilled" * (best is not first)

    def pinned(self, schedule: Schedule) -> Schedule:
        """Fit to be a tuned entry. Those are completed for the flagship, which may split a loop that this doesn't."""
        if self.part is self.target or self._complete(choose_schedule, self.target, schedule) == schedule:
            return schedule
        return replace(schedule, split_k=schedule.split_k or 1)

    def lower(self, schedule: Schedule) -> Lowered:
        key = id(self.program), self.target.name, schedule
        return self.lowered.setdefault(key, Lowered(self.program, self.target, schedule, self.declared))

    def costs(self, schedule: Schedule) -> Costs | None:
        summary = summarize_kernel(self.program, narrowed(self.part, schedule, self.location))
        return find_costs(summary, schedule, rough_extents(summary.launch.body, self.sizes))

    def recipe(self, lowered: Lowered) -> Recipe:
        self.check(lowered)
        binary = lowered.binary
        if self.chip.takes_ptx:
            binary = replace(binary, code=binary.assembly.encode() + b"\0")
        return write_recipe(lowered.outline, binary, self.launch_values, *self.binding.variables(self.program))

    def _complete(
        self, choose: Callable[..., Schedule], part: Target, constraints: Schedule, after: Schedule | None = None
    ) -> Schedule:
        answer = functools.partial(choose, self.program, part, constraints, self.sizes, self.location)
        if not self.recalls:
            return answer()
        extents = [*rough_extents(self.program.body, self.sizes).values()]
        question = f"{part.name} of {part.processors} for {extents}, {constraints}, {invariance.is_on}, after {after}"
        return _memos(self.program).recall(question, answer)
