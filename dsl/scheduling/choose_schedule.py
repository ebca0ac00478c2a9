"""Completes an author's constraints to a schedule: ranks those that could serve, and takes the best that fits.

Whether one fits is found by running the passes on it, so there is no second account of their rules.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from tilewright.analysis.axes import axes_in
from tilewright.analysis.matmuls import kind_of
from tilewright.analysis.registers import headroom
from tilewright.analysis.splits import MOST_PARTS, fits_cluster
from tilewright.analysis.tables import gathered_extent, table_rows
from tilewright.core.errors import Location, ScheduleError
from tilewright.core.index import Var, evaluate
from tilewright.core.integers import cdiv, power_of_two, round_up
from tilewright.core.schedule import WORDS, Schedule
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Dot, Grid, Load, Pick
from tilewright.ir.planned_ops import Mma, TmemMma
from tilewright.ir.program import Program
from tilewright.ir.tile import Axis, Block
from tilewright.ir.tiling import parts
from tilewright.passes import plan_kernel
from tilewright.passes.plan import narrowed
from tilewright.scheduling.candidates import candidates
from tilewright.scheduling.summary import KernelSummary, summarize_kernel
from tilewright.scheduling.work import least_k
from tilewright.targets import Target

Assumption = Callable[[KernelSummary, dict[Axis, int]], dict[Axis, int]]

_SKIPPING = 1.001  # a chain with a matmul that no instruction fits counts as just too large, so that others are tried
_FRUGAL = Schedule(stages=1, cluster=1, split_k=1, realign=False)  # copies don't run ahead; a block works alone
_USE_A_LOOP = "Use a `tw.loop` or the grid in place of the `:`."
_MOST_TRIALS = 56  # doubled for each schedule that has spilled
_AFTER_SPILLING = 0.96
_SPARSE = 3  # rows to a group, under which many groups have none
_OPEN_EXTENT = 1024  # a guess, for a loop whose extent only the kernel knows
_LEAST_STEP, _GROUP_STEP, _KEPT_BITS = 16, 2, 6


def choose_schedule(
    program: Program,
    target: Target,
    constraints: Schedule,
    sizes: Mapping[Var, int],
    location: Location | None = None,
    assume: Assumption | None = None,
    *,
    spilled: Sequence[Schedule] = (),
) -> Schedule:
    """The first candidate that fits its registers, or else the one that comes nearest.

    After one has `spilled`, it is another that needs no more than that; and after several, fewer than the last.
    If no other is legal, it is that one again.

    If none can be met and the constraints don't forbid it, speed is given up a step at a time.
    """
    location = location or program.location
    outcome = try_schedule(program, target, spilled[-1], location) if spilled else None
    share = outcome[0] if isinstance(outcome, tuple) else 1
    room = share * _AFTER_SPILLING if spilled[1:] or share > 1 else share

    def best(choices: Schedule, order: Callable[[Iterator[Schedule]], Iterable[Schedule]] = iter) -> Schedule:
        listed = ranked(program, target, choices, sizes, location, assume, frugal=bool(spilled))
        untried = [x for x in order(listed) if _tiling(x) not in map(_tiling, spilled)] if spilled else order(listed)
        return _first_that_fits(program, target, untried, location, room, _MOST_TRIALS << len(spilled))

    try:
        return best(constraints)
    except ScheduleError:
        if not constraints.choices.items() <= _FRUGAL.choices.items():
            if spilled:
                return spilled[-1]
            raise
    summary = summarize_kernel(program, target)
    shortest = {x.k.name: least_k(target, kind_of(x.left, x.right)) for x in summary.matmuls if x.is_matrix}
    shortest = {x.name: shortest[x.name] for x in summary.axes if x.is_scheduled and x.name in shortest}
    by_size, refusals = partial(sorted, key=lambda schedule: math.prod(schedule.tiles.values())), []
    for attempt in (
        partial(best, _FRUGAL),
        partial(best, _FRUGAL, by_size),
        partial(best, replace(_FRUGAL, tiles=shortest)),
    ):
        try:
            return attempt()
        except ScheduleError as error:
            refusals.append(error)
    if spilled:
        return spilled[-1]
    refusal = refusals[1]  # of the smallest tiles
    with suppress(ScheduleError):
        if rows := _single_rows(summary):
            schedule = best(Schedule(rows, split_k=constraints.split_k, realign=constraints.realign))
            text = f"No tile fits the matrix unit, so {Schedule(rows)} skips it, which is far slower. {refusal.fact}"
            warnings.warn_explicit(f"{text}\n{_USE_A_LOOP}", UserWarning, location.file, location.line)
            return schedule
    raise refusal


def _single_rows(summary: KernelSummary) -> dict[str, int]:
    """Tiles of one element, for the rows of each matmul that can spare them, or else for its columns."""
    rows: dict[str, int] = {}
    for matmul in (matmul for matmul in summary.matmuls if matmul.is_matrix):
        sides = ([x for x in parts(side.axis) if x.is_scheduled] for side in (matmul.left, matmul.right))
        names = [[x.name for x in side] for side in sides if side and summary.segments.keys().isdisjoint(side)]
        if names and not any(rows.keys() >= set(side) for side in names):
            rows |= dict.fromkeys(names[0], 1)
    return rows


def ranked(
    program: Program,
    target: Target,
    constraints: Schedule,
    sizes: Mapping[Var, int],
    location: Location,
    assume: Assumption | None = None,
    *,
    fitted: bool = False,
    frugal: bool = False,
) -> Iterator[Schedule]:
    """The candidates, best first. `assume` may put other extents in place of the call's."""
    summary = summarize_kernel(program, narrowed(target, constraints, location))
    _check(constraints, summary, location)
    extents = rough_extents(summary.launch.body, sizes)
    extents = assume(summary, extents) if assume else extents
    return candidates(summary, constraints, extents, fitted=fitted, frugal=frugal)


def _tiling(schedule: Schedule) -> Schedule:
    """What decides its registers."""
    return replace(schedule, stages=None, cluster=None, split_k=None, pair=None, stream_k=None)


def _first_that_fits(
    program: Program, target: Target, schedules: Iterable[Schedule], location: Location, room: float, trials: int
) -> Schedule:
    errors, cramped = dict[int, ScheduleError](), dict[Schedule, tuple[float, Schedule]]()
    untried = (x for x in schedules if _tiling(x) not in cramped)
    for schedule in itertools.islice(untried, trials):
        outcome = try_schedule(program, target, schedule, location)
        if isinstance(outcome, ScheduleError):
            errors.setdefault((schedule.cluster or 1) * (schedule.split_k or 1) + bool(schedule.pair), outcome)
        elif outcome[0] <= room:
            return outcome[1]
        else:
            cramped[_tiling(schedule)] = outcome
    if cramped:
        return min(cramped.values(), key=lambda outcome: outcome[0])[1]
    if not errors:
        fact = f"{target.name} can't hold an accumulator along a whole axis, or a format's whole block, at once."
        raise ScheduleError(fact, f"{_USE_A_LOOP} Quantize in smaller blocks, or in a second kernel.", location)
    error = errors[min(errors)]  # of the fewest blocks, so never that of a cluster which nobody asked for
    raise ScheduleError(error.fact, error.remedy, error.location)


@lru_cache(maxsize=4096)
def try_schedule(
    program: Program, target: Target, schedule: Schedule, location: Location
) -> tuple[float, Schedule] | ScheduleError:
    """The share of its registers that a thread would need, and the schedule with its stages."""
    try:
        plan = plan_kernel(program, target, schedule, location, trial=True)
    except ScheduleError as error:
        return error.with_traceback(None)
    main, own = plan.main, [launch for launch in plan.launches if not launch.is_prepass]
    stages = max((ring.stages - ring.is_doubled for ring in main.rings), default=None)
    summary = summarize_kernel(program, target)
    # Equal schedules must print alike, or their sources would differ.
    tiles = {x.name: schedule.tiles[x.name] for x in summary.axes if x.name in schedule.tiles}
    chained = sum(bool(x.chain) for x in summary.oriented[False])
    least = _SKIPPING * (sum(len(x.body.find(Mma, TmemMma)) for x in own) < chained)
    return max(least, *(_share_of_registers(x, target) for x in own)), replace(schedule, tiles=tiles, stages=stages)


def _share_of_registers(launch: Launch, target: Target) -> float:
    limit = target.register_limit(launch.threads // target.lanes) - headroom(launch, target)
    return launch.registers / (launch.roles[0].registers or limit)


def _check(constraints: Schedule, summary: KernelSummary, location: Location) -> None:
    target, names = summary.target, list(dict.fromkeys(axis.name for axis in summary.axes if axis.is_scheduled))
    if unknown := [name for name in constraints.tiles if name not in names]:
        remedy = f"Its tiles are {', '.join(names) or 'none'}; the other choices are {', '.join(WORDS)}."
        raise ScheduleError(f"The schedule sets {unknown[0]}, but the kernel has no such tile.", remedy, location)
    cluster, split = constraints.cluster or 1, constraints.split_k or 1
    if not fits_cluster(target, cluster):
        remedy = f"Use a power of two up to {target.max_cluster}." if target.max_cluster > 1 else "It has no clusters."
        raise ScheduleError(f"{target.name} can't run cluster={cluster}.", remedy, location)
    for word, blocks in ("split_k", split), ("stream_k", constraints.stream_k or 1):
        if blocks > MOST_PARTS:
            raise ScheduleError(f"The schedule has {word}={blocks}.", f"Use at most {MOST_PARTS}.", location)
    if constraints.pair and (not target.tensor_columns or (constraints.cluster or 2) != 2):
        remedy = "Leave out cluster: a pair is a cluster." if target.tensor_columns else "Leave it out."
        raise ScheduleError(f"{target.name} can't run this schedule with pair=True.", remedy, location)
    if constraints.warps and constraints.warps not in target.warps:
        remedy = f"Use one of {', '.join(map(str, target.warps))}."
        raise ScheduleError(f"{target.name} can't run warps={constraints.warps}.", remedy, location)


def rough_extents(body: Block, sizes: Mapping[Var, int]) -> dict[Axis, int]:
    """All that the choice knows of a call's sizes. A list's items and ragged groups count by their average."""
    values = dict(sizes)
    for tensor in (op.tensor for op in body.find(Pick)):
        for var, *extents in zip(tensor.shape, *(item.shape for item in tensor.items), strict=True):
            values[var] = sum(evaluate(extent, sizes) for extent in extents) // len(extents)
    found = {axis: max(1, evaluate(axis.extent, values)) for axis in axes_in(body)}
    grid = {axis for op in body.find(Grid) for axis in op.axes}
    for axis in grid if body.find(Dot) else ():
        if axis.group and found[axis] < _SPARSE * (count := found[axis.group[0]]):  # a router leaves some empty
            found[axis.group[0]] = math.ceil(-count * math.expm1(-found[axis] / count))
    groups = math.prod(found[axis] for axis in body.ops[0].named_axes if axis.each)
    found |= {
        axis: cdiv(extent, groups) for axis, extent in found.items() if axis.group or (axis.bounds and axis in grid)
    }
    # The parts of a matmul's side have small tiles.
    sides = ({x for x in value.axes if x.is_scheduled} - {op.axis} for op in body.find(Dot) for value in op.operands)
    steps = {axis: 1 for side in sides if len(side) > 1 for axis in side}
    steps |= {axis: _GROUP_STEP for axis in grid if axis.group}
    found |= {axis: _OPEN_EXTENT for axis in found if axis.open}
    loads = body.find(Load) if body.find(Dot) else []
    tables = filter(None, (gathered_extent(op, x) for op in loads for x in op.positions if x.axes))
    rows = {table_rows(extent): power_of_two(evaluate(extent, values)) for extent in tables}
    return {axis: _rounded(axis, extent, steps.get(axis, _LEAST_STEP)) for axis, extent in found.items()} | rows


def _rounded(axis: Axis, extent: int, least_step: int) -> int:
    """Up, by less than any likely tile, so that a sweep of sizes needs few choices."""
    step = max(1 if axis.each or extent < least_step else least_step, 1 << extent.bit_length() >> _KEPT_BITS)
    return extent if axis.whole else round_up(extent, step)
