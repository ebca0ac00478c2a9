"""Gives the copies and the matmuls to warps of their own, where the target allows, by projecting the loop nest.

Such a role keeps the control flow around its operations and the scalars that they need. After a pre-pass two roles
load, so that the copies which don't depend on it can start while it still runs. Where whether a matmul runs depends
on the kernel's own results, the first computing warp issues them all.
"""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.dependences import find_chains
from tilewright.analysis.known_ahead import known_ahead, scalars_known_ahead
from tilewright.analysis.registers import estimate_registers, fused_inputs, headroom
from tilewright.ir.hardware import CopyEngine
from tilewright.ir.launch import COMPUTE, LOAD, MULTIPLY, REGISTER_MARGIN, Launch, Role
from tilewright.ir.ops import Bind, Loop, Pick
from tilewright.ir.planned_ops import (
    Acquire,
    AsyncLoad,
    ClearEdge,
    Commit,
    LocalStore,
    Mma,
    Receive,
    Release,
    Stage,
    TmemMma,
    View,
)
from tilewright.ir.rewrite import remove_dead
from tilewright.ir.tile import Block, Op
from tilewright.passes.plan import Plan
from tilewright.targets import Target
from tilewright.targets.model import WARP_GROUP

_MOST_THREADS = 1024
_COMFORTABLE = 160  # registers. With fewer, the estimate leaves too little margin
_BESIDE_ACCUMULATOR = 26  # registers that ptxas wants beside those of one instruction


def assign_roles(launch: Launch, plan: Plan) -> None:
    target, compute = plan.target, Role("compute", launch.body, launch.warps, (COMPUTE, MULTIPLY))
    launch.roles, launch.registers = [compute], estimate_registers(launch, target)
    if launch.rings and launch.is_specialized:
        for engine in (engine for engine in target.engines if any(ring.engine is engine for ring in launch.rings)):
            launch.roles += _loading_roles(engine, launch, plan)
    if launch.handoffs and known_ahead(launch).issuperset(launch.body.find(Mma)):
        launch.roles.append(Role("multiply", _project(launch, MULTIPLY), 1, (MULTIPLY,)))
        compute.body, compute.sides = _for_computing(launch.body), (COMPUTE,)
        remove_dead(compute.body, AsyncLoad, LocalStore)
    elif launch.pair:
        raise plan.refuse("pair=True needs matmuls that don't depend on the kernel's own results.", "Leave it out.")
    warps = sum(role.warps for role in launch.roles)
    blocks = launch.neighbours
    if (
        launch.warps * blocks > WARP_GROUP
        and launch.warps < warps <= launch.warps + WARP_GROUP
        and max(launch.registers + headroom(launch, target), _COMFORTABLE) > target.register_limit(warps * blocks)
    ):
        compute.registers, launch.roles[1].registers = _traded_registers(target, launch)
        warps = launch.warps + WARP_GROUP
    launch.threads = warps * target.lanes
    if launch.threads > _MOST_THREADS:
        raise plan.refuse(f"warps={launch.warps} leaves no room for a warp that loads.", "Use fewer warps.")
    # Whatever the roles trade later, one instruction must fit the registers that a thread starts with.
    held = max((op.tiling.instruction.acc.registers for op in launch.body.find(Mma) if op.results), default=0)
    if held + _BESIDE_ACCUMULATOR > target.register_limit(warps):
        fact = f"With warps={launch.warps}, a thread has too few registers for an instruction's accumulator of {held}."
        raise plan.refuse(fact, "Use fewer warps or a narrower tile.")


def _loading_roles(engine: CopyEngine, launch: Launch, plan: Plan) -> Iterator[Role]:
    """Each of an engine's roles takes part in all its channels, if only to arrive."""
    loads = [op for op in launch.body.find(AsyncLoad) if op.box.engine is engine]
    late = [op for op in loads if op.tensor.is_workspace or engine.warps]
    if late and launch.pair:  # only the first block arrives, so in the second a role with no copy could be lapped
        late = loads
    early = [op for op in loads if op not in late]
    follows_prepass = (position := plan.launches.index(launch)) > 0 and plan.launches[position - 1].is_prepass
    for own in filter(None, (early, late)):
        names = " and ".join(dict.fromkeys(op.tensor.name for op in own))
        role = Role(f"load {names}", _project(launch, LOAD, engine), engine.warps or 1, (LOAD,), own)
        role.early = own is early and follows_prepass
        role.is_one_lane = not (engine.warps or any(op.gathered for op in loads))
        yield role


def _traded_registers(target: Target, launch: Launch) -> tuple[int, int]:
    """What a computing thread and a loading one have, if the loading group gives up all that it can."""
    groups = launch.warps // WARP_GROUP
    pool = target.register_limit((launch.warps + WARP_GROUP) * launch.neighbours) * (groups + 1)
    # One lane's copies need few registers, and matmuls that feed each other can use every one. Gathers need more.
    if all(role.is_one_lane or not role.loads for role in launch.roles):
        spared = [24 if len(launch.roles) == 2 and find_chains(launch.body) else 32]
    else:
        is_ample = launch.registers + 5 * REGISTER_MARGIN <= (pool - 80) // groups
        spared = [80] if is_ample else [56, 40]
    options = [(pool - count) // groups // 8 * 8 for count in spared]
    computing = next((count for count in options if launch.registers + REGISTER_MARGIN <= count), options[-1])
    return computing, (pool - computing * groups) // 8 * 8


def _sides(op: Op) -> tuple[str, ...]:
    """Those that have something to do at an operation."""
    if isinstance(op, AsyncLoad):
        return op.ring.producer, *op.ring.consumers
    if isinstance(op, Acquire | Commit | TmemMma):
        return (op.ring.producer,)
    if isinstance(op, Receive | View):
        return op.ring.consumers
    return (op.side if isinstance(op, Release | ClearEdge) else COMPUTE,)


def _for_computing(block: Block) -> Block:
    kept = (op for op in block.ops if COMPUTE in _sides(op))
    ops = [op.copy(op.operands, op.results, map(_for_computing, op.blocks)) if op.blocks else op for op in kept]
    return replace(block, ops=ops)


def _project(launch: Launch, side: str, engine: CopyEngine | None = None) -> Block:
    known, definitions = scalars_known_ahead(launch), launch.body.definitions()
    known.update(*(fused_inputs(op, definitions)[1] for op in launch.body.find(AsyncLoad)))

    def is_own(op: Op) -> bool:
        return side in _sides(op) and not (engine and isinstance(op, AsyncLoad) and op.box.engine is not engine)

    def project(block: Block) -> Block:
        ops = []
        for op in block.ops:
            if is_own(op) or isinstance(op, Bind | Pick | Stage) or (op.results and known.issuperset(op.results)):
                ops.append(op)
            elif any(map(is_own, op.walk())):
                ops.append(op.copy([] if isinstance(op, Loop) else op.operands, [], map(project, op.blocks)))
        return Block(ops)

    body = project(launch.body)
    remove_dead(body, AsyncLoad)
    return body
