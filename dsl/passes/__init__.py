"""The passes over the tile IR, in order: one file each, and none imports another. What they share is in `analysis`.

The IR is verified after each. TILEWRIGHT_DUMP=1 also prints it.
"""

from collections.abc import Callable
from functools import partial

from tilewright.core.errors import Location
from tilewright.core.schedule import Schedule
from tilewright.ir.launch import Launch
from tilewright.ir.printer import dump, print_block
from tilewright.ir.program import Program
from tilewright.ir.tile import Phase
from tilewright.ir.verifier import verify
from tilewright.passes.layout.assign_layouts import assign_layouts
from tilewright.passes.layout.infer_constancy import infer_constancy
from tilewright.passes.layout.split_reductions import split_reductions
from tilewright.passes.loops.align_ranges import align_ranges
from tilewright.passes.loops.carry_scans import carry_scans
from tilewright.passes.loops.deal_iterations import deal_iterations
from tilewright.passes.loops.loop_long_axes import loop_long_axes
from tilewright.passes.loops.resolve_bounds import resolve_bounds
from tilewright.passes.loops.restart_sums import restart_sums
from tilewright.passes.loops.reverse_passes import reverse_passes
from tilewright.passes.loops.split_k import split_k
from tilewright.passes.loops.split_loops import split_loops
from tilewright.passes.loops.stream_k import stream_k
from tilewright.passes.memory.allocate import allocate
from tilewright.passes.memory.choose_swizzles import choose_swizzles
from tilewright.passes.memory.clear_edges import clear_edges
from tilewright.passes.memory.coalesce_stores import coalesce_stores
from tilewright.passes.memory.copy_loads import copy_loads
from tilewright.passes.memory.gather_merges import gather_merges
from tilewright.passes.memory.insert_barriers import insert_barriers
from tilewright.passes.memory.park_operands import park_operands
from tilewright.passes.memory.place_operands import place_operands
from tilewright.passes.memory.realign_rows import realign_rows
from tilewright.passes.memory.report_narrow import report_narrow
from tilewright.passes.memory.stage_stores import stage_stores
from tilewright.passes.pipeline.assign_roles import assign_roles
from tilewright.passes.pipeline.assign_tensor_memory import assign_tensor_memory
from tilewright.passes.pipeline.defer_releases import defer_releases
from tilewright.passes.pipeline.double_up import double_up
from tilewright.passes.pipeline.elide_barriers import elide_barriers
from tilewright.passes.pipeline.expand_loops import expand_loops
from tilewright.passes.pipeline.form_rings import form_rings
from tilewright.passes.pipeline.fuse_elementwise import fuse_elementwise
from tilewright.passes.pipeline.hoist_matmuls import hoist_matmuls
from tilewright.passes.pipeline.pair_blocks import pair_blocks
from tilewright.passes.pipeline.persist import persist
from tilewright.passes.pipeline.place_waits import place_waits
from tilewright.passes.pipeline.prefetch_tiles import prefetch_tiles
from tilewright.passes.pipeline.skew_loops import skew_loops
from tilewright.passes.pipeline.take_turns import take_turns
from tilewright.passes.pipeline.unroll_loops import unroll_loops
from tilewright.passes.plan import Plan, start_plan
from tilewright.passes.tile.accumulate import accumulate
from tilewright.passes.tile.divide_by_constants import divide_by_constants
from tilewright.passes.tile.expand_formats import expand_formats
from tilewright.passes.tile.expand_rounding import expand_rounding
from tilewright.passes.tile.expand_slices import expand_slices
from tilewright.passes.tile.expand_sorts import expand_sorts
from tilewright.passes.tile.extract_prepasses import extract_prepasses
from tilewright.passes.tile.hoist_operands import hoist_operands
from tilewright.passes.tile.mask_edges import mask_edges
from tilewright.passes.tile.name_whole_axes import name_whole_axes
from tilewright.passes.tile.promote_scales import promote_scales
from tilewright.passes.tile.select_mma import select_mma
from tilewright.passes.tile.share_divisors import share_divisors
from tilewright.passes.tile.simplify import simplify
from tilewright.passes.tile.size_axes import size_axes
from tilewright.passes.tile.square_powers import square_powers
from tilewright.passes.tile.sum_in_threads import sum_in_threads
from tilewright.targets.model import Target

Pass = Callable[[Launch, Plan], None]

# The passes that lead to each phase.
PASSES: dict[Phase, tuple[Pass, ...]] = {
    Phase.TILED: (
        name_whole_axes,
        simplify,  # so that a tile which is computed twice counts as held
        loop_long_axes,
        restart_sums,
        expand_formats,
        size_axes,
        resolve_bounds,
        align_ranges,
        carry_scans,
        expand_sorts,
        expand_slices,
        divide_by_constants,
        share_divisors,
        promote_scales,
        expand_rounding,
        simplify,  # an operand of two matmuls is masked once
        stream_k,
        split_loops,
        reverse_passes,
        square_powers,
        mask_edges,  # before any operand is decoded or moved to a pre-pass, which then masks it too
        realign_rows,
        simplify,
        sum_in_threads,
        select_mma,
        simplify,  # an operand of two matmuls is decoded once, and the factors leave the loop
        extract_prepasses,
        simplify,
        hoist_operands,
        deal_iterations,
        accumulate,
        split_k,
    ),
    Phase.LAID_OUT: (copy_loads, place_operands, clear_edges, assign_layouts),
    Phase.PIPELINED: (
        infer_constancy,
        choose_swizzles,
        split_reductions,
        insert_barriers,
        stage_stores,
        report_narrow,
        skew_loops,
        hoist_matmuls,
        assign_tensor_memory,
        fuse_elementwise,
        park_operands,
        form_rings,
        defer_releases,
        pair_blocks,
        double_up,
        persist,
        gather_merges,
        coalesce_stores,
        prefetch_tiles,
        unroll_loops,
        assign_roles,
    ),
    Phase.ALLOCATED: (allocate,),
    Phase.EXPANDED: (expand_loops, elide_barriers, take_turns, place_waits),
}


def plan_kernel(
    program: Program, target: Target, schedule: Schedule, location: Location | None, *, trial: bool = False
) -> Plan:
    """Decides everything about a kernel but its instructions. A `trial` only finds whether that fits.

    `schedule` is complete, as `choose_schedule` makes it. `location` is where its constraints were written.
    """
    plan, reached = start_plan(program, target, schedule, location or program.location), Phase.TRACED
    for phase, passes in PASSES.items():
        for number, step in enumerate(() if trial and phase > Phase.ALLOCATED else passes, 1):
            for launch in list(plan.launches):
                step(launch, plan)
            reached = phase if number == len(passes) else reached
            for launch in plan.launches if not trial else ():
                _check(launch, f"after {step.__name__}", reached, by_role=phase > Phase.ALLOCATED)
    return plan


def _check(launch: Launch, when: str, phase: Phase, *, by_role: bool) -> None:
    bodies = {f"{launch.name}, {role.name}": role.body for role in launch.roles if by_role}
    handed = [op.result for ring in launch.handoffs for op in ring.stores]
    for name, body in (bodies or {launch.name: launch.body}).items():
        dump(f"{name}, {when}", partial(print_block, body))
        verify(body, when, phase, launch.memory, handed)
