"""The passes over the tile IR, in order. The IR is verified after each; TILEWRIGHT_DUMP=1 also prints it."""

import copy
import os
import sys
from collections.abc import Callable

from tilewright.errors import Location, ScheduleError
from tilewright.formats import one_of
from tilewright.ir.printer import print_block
from tilewright.ir.tile import Program
from tilewright.ir.verifier import verify
from tilewright.passes.accumulate import accumulate
from tilewright.passes.allocate import allocate
from tilewright.passes.assign_layouts import assign_layouts
from tilewright.passes.assign_roles import assign_roles
from tilewright.passes.carry_maxima import carry_maxima
from tilewright.passes.defer import defer
from tilewright.passes.expand_formats import expand_formats
from tilewright.passes.find_grains import find_grains
from tilewright.passes.fuse_dithering import fuse_dithering
from tilewright.passes.gather_scales import gather_scales
from tilewright.passes.hand_over import hand_over
from tilewright.passes.insert_barriers import insert_barriers
from tilewright.passes.mask_edges import mask_edges
from tilewright.passes.note_narrow import note_narrow
from tilewright.passes.pair_blocks import pair_blocks
from tilewright.passes.persist import persist
from tilewright.passes.pipeline import pipeline
from tilewright.passes.place_operands import place_operands
from tilewright.passes.plan import Launch, Plan
from tilewright.passes.promote_scales import promote_scales
from tilewright.passes.relax_exponentials import relax_exponentials
from tilewright.passes.select_mma import select_mma
from tilewright.passes.simplify import simplify
from tilewright.passes.size_axes import size_axes
from tilewright.passes.split_k import split_k
from tilewright.passes.split_launches import split_launches
from tilewright.passes.split_reductions import split_reductions
from tilewright.passes.spread_banks import spread_banks
from tilewright.passes.stage_stores import stage_stores
from tilewright.schedule import Schedule
from tilewright.targets import Target

STEPS: tuple[Callable[[Launch, Plan], None], ...] = (
    expand_formats,
    size_axes,
    promote_scales,
    relax_exponentials,
    fuse_dithering,
    mask_edges,  # before any operand is decoded or moved to a pre-pass, which then masks it too
    simplify,
    select_mma,
    simplify,  # an operand of two products is decoded once, and the factors leave the loop
    split_launches,
    simplify,
    accumulate,
    split_k,
    place_operands,
    assign_layouts,
    find_grains,
    gather_scales,
    spread_banks,
    split_reductions,
    carry_maxima,
    insert_barriers,
    stage_stores,
    note_narrow,
    hand_over,
    pipeline,
    pair_blocks,
    defer,
    persist,
    assign_roles,
    allocate,
)


def narrowed(target: Target, schedule: Schedule, location: Location) -> Target:
    """As much of the target as the schedule lets the passes use. A pre-pass decodes, so then no instruction scales."""
    if schedule.engine not in (None, *(names := [engine.name for engine in target.engines])):
        remedy = f"Use {one_of(map(repr, names))}."
        raise ScheduleError(f"{target.name} has no copy engine {schedule.engine!r}.", remedy, location)
    return target.narrowed(schedule.engine, decodes=bool(schedule.prepass))


def plan_kernel(
    program: Program, target: Target, schedule: Schedule, location: Location | None, *, trial: bool = False
) -> Plan:
    """Decides everything about a kernel but its instructions. A `trial` neither verifies nor prints."""
    assert schedule.warps
    main = Launch(f"{program.name}_kernel", copy.deepcopy(program.body), schedule.warps)
    main.cluster, main.split_k = schedule.cluster or 1, schedule.split_k or 1
    main.pair, main.cluster = bool(schedule.pair), 2 if schedule.pair else main.cluster
    location = location or program.location
    plan = Plan(narrowed(target, schedule, location), schedule, location, [main])
    for step in STEPS:
        for launch in list(plan.launches):
            step(launch, plan)
        for launch in plan.launches if not trial else ():
            if os.environ.get("TILEWRIGHT_DUMP"):
                print(f"# {launch.name}, after {step.__name__}\n{print_block(launch.body)}\n", file=sys.stderr)
            verify(launch.body, f"after {step.__name__}")
    return plan
