"""The passes over the tile IR, in order. The IR is verified after each; TILEWRIGHT_DUMP=1 also prints it."""

import copy
import os
import sys
from collections.abc import Callable

from tilewright.core.errors import Location, ScheduleError
from tilewright.core.formats import one_of
from tilewright.core.schedule import Schedule
from tilewright.ir.printer import print_block
from tilewright.ir.tile import Program
from tilewright.ir.verifier import verify
from tilewright.passes.layout.assign_layouts import assign_layouts
from tilewright.passes.layout.carry_maxima import carry_maxima
from tilewright.passes.layout.fuse_elementwise import fuse_elementwise
from tilewright.passes.layout.infer_constancy import infer_constancy
from tilewright.passes.layout.split_reductions import split_reductions
from tilewright.passes.memory.allocate import allocate
from tilewright.passes.memory.choose_swizzles import choose_swizzles
from tilewright.passes.memory.gather_scales import gather_scales
from tilewright.passes.memory.insert_barriers import insert_barriers
from tilewright.passes.memory.note_narrow import note_narrow
from tilewright.passes.memory.place_operands import place_operands
from tilewright.passes.memory.stage_stores import stage_stores
from tilewright.passes.pipeline.assign_roles import assign_roles
from tilewright.passes.pipeline.assign_tensor_memory import assign_tensor_memory
from tilewright.passes.pipeline.form_rings import form_rings
from tilewright.passes.pipeline.pair_blocks import pair_blocks
from tilewright.passes.pipeline.persist import persist
from tilewright.passes.plan import Launch, Plan
from tilewright.passes.tile.accumulate import accumulate
from tilewright.passes.tile.expand_formats import expand_formats
from tilewright.passes.tile.extract_prepasses import extract_prepasses
from tilewright.passes.tile.fuse_dithering import fuse_dithering
from tilewright.passes.tile.mask_edges import mask_edges
from tilewright.passes.tile.promote_scales import promote_scales
from tilewright.passes.tile.relax_exponentials import relax_exponentials
from tilewright.passes.tile.select_mma import select_mma
from tilewright.passes.tile.simplify import simplify
from tilewright.passes.tile.size_axes import size_axes
from tilewright.passes.tile.split_k import split_k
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
    simplify,  # an operand of two matmuls is decoded once, and the factors leave the loop
    extract_prepasses,
    simplify,
    accumulate,
    split_k,
    place_operands,
    assign_layouts,
    infer_constancy,
    gather_scales,
    choose_swizzles,
    split_reductions,
    carry_maxima,
    insert_barriers,
    stage_stores,
    note_narrow,
    assign_tensor_memory,
    form_rings,
    pair_blocks,
    fuse_elementwise,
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
