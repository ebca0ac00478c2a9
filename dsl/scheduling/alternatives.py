"""Lists a call's legal schedules, likeliest first: the default, and then in turn one from each of three sources.

- The model's best schedule with each other value of each choice. These cover the model's mistakes.
- The model's own ranking.
- Small steps from the default, and then from those. These reach what the model never lists.

The order depends only on the program, the target, the constraints and the sizes, so every machine arrives at the same
list.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.core.errors import Location, ScheduleError
from tilewright.core.index import Var
from tilewright.core.schedule import Schedule
from tilewright.ir.program import Program
from tilewright.scheduling.choose_schedule import choose_schedule, ranked, rough_extents, try_schedule
from tilewright.scheduling.summary import KernelSummary, summarize_kernel
from tilewright.targets import Target

_Change = dict[str, Any]
_Item = TypeVar("_Item")
_CRAMPED = 1.1  # of the registers, by an estimate that errs both ways
_TRIES_A_CONSTRAINT = 3


def alternatives(
    program: Program, target: Target, constraints: Schedule, sizes: Mapping[Var, int], location: Location
) -> Iterator[Schedule]:
    default = choose_schedule(program, target, constraints, sizes, location)
    yield default

    def completions(choices: _Change) -> Iterator[Schedule]:
        with suppress(ScheduleError):
            yield from ranked(program, target, Schedule.parse(choices, location), sizes, location, fitted=True)

    def legal(schedules: Iterable[Schedule]) -> Iterator[Schedule]:
        for schedule in schedules:
            outcome = try_schedule(program, target, schedule, location)
            if not isinstance(outcome, ScheduleError) and outcome[0] <= room:
                yield outcome[1]

    def best(choices: _Change) -> Iterator[Schedule]:
        return itertools.islice(legal(itertools.islice(completions(choices), _TRIES_A_CONSTRAINT)), 1)

    def changes(schedule: Schedule) -> Iterator[_Change]:
        every = _changes(schedule, summarize_kernel(program, target), extents)
        return (change for change in every if not change.keys() & constraints.choices.keys())

    def neighbours(schedule: Schedule) -> Iterator[Schedule]:
        """Each gets as many stages as now fit, unless its stages are what changed."""
        kept = replace(schedule, stages=constraints.stages).choices
        return (found for change in changes(schedule) for found in best(kept | change))

    outcome = try_schedule(program, target, default, location)
    room = _CRAMPED * (1 if isinstance(outcome, ScheduleError) else max(1, outcome[0]))
    extents = {axis.name: extent for axis, extent in rough_extents(program.body, sizes).items()}
    ranking = list(completions(constraints.choices))
    listed = (item for schedule in ranking for item in schedule.choices.items())
    near = (item for change in changes(default) if len(change) == 1 for item in change.items())
    values = _in_turn([listed, near], default.choices.items())
    varied = (schedule for name, value in values for schedule in best(constraints.choices | {name: value}))
    yield from _in_turn([varied, legal(ranking), _walk(default, neighbours)], [default])


def _in_turn(sources: Iterable[Iterator[_Item]], known: Iterable[_Item]) -> Iterator[_Item]:
    """Something new from each, until all are spent."""
    seen, queue = set(known), deque(sources)
    while queue:
        source = queue.popleft()
        if found := next((item for item in source if item not in seen), None):
            seen.add(found)
            queue.append(source)
            yield found


def _walk(start: Schedule, neighbours: Callable[[Schedule], Iterable[Schedule]]) -> Iterator[Schedule]:
    """Breadth first."""
    seen, queue = {start}, deque([start])
    while queue:
        for found in neighbours(queue.popleft()):
            if found not in seen:
                seen.add(found)
                queue.append(found)
                yield found


def _changes(schedule: Schedule, summary: KernelSummary, extents: Mapping[str, int]) -> Iterator[_Change]:
    """The steps from a schedule: one choice up or down, or a tile and the warps together."""
    target = summary.target
    at = target.warps.index(schedule.warps or 0)
    more_warps, fewer_warps = target.warps[at + 1 :][:1], target.warps[:at][-1:]
    if summary.oriented[False]:  # for one row, `swap` asks for the matrix unit
        yield from ({word: True} for word in ("swap", "pair") if word not in schedule.choices)
    tiles = [*schedule.tiles.items()][::-1]
    larger = [{name: 2 * size} for name, size in tiles if size < extents.get(name, 0)]
    smaller = [{name: size // 2} for name, size in tiles if size % 2 == 0]
    for resized, warps in (larger, more_warps), (smaller, fewer_warps):
        yield from ({"warps": count} for count in warps)
        yield from resized
    for name, value in schedule.choices.items():
        if isinstance(value, bool):
            yield {name: not value}
        elif isinstance(value, int) and name not in (*schedule.tiles, "warps"):
            steps = (value // 2, value - 1, value + 1) if name == "stages" else (2 * value, value // 2)
            yield from ({name: step} for step in steps if step)
    if schedule.stages and not schedule.engine:
        yield from ({"engine": engine.name} for engine in target.engines[1:])
    for resized, warps in (larger, more_warps), (smaller, fewer_warps):
        yield from ({**tile, "warps": count} for tile in resized for count in warps)
