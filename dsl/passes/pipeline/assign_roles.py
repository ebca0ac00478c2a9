"""Gives the copies and the multiplies to warps of their own, where the target allows, by projecting the loop nest.

Such a role keeps the control flow around its operations and the scalars that they need. After a pre-pass two roles
load, so that the copies which don't depend on it can start while it still runs. Where whether a multiply runs depends
on the kernel's own results, the first computing warp issues them all.
"""

from collections.abc import Callable
from dataclasses import replace

from tilewright.ir.dead_code import remove_dead
from tilewright.ir.tile import Block, Op
from tilewright.passes.memory.place_operands import known_ahead, scalars_known_ahead
from tilewright.passes.plan import COMPUTE, LOAD, MULTIPLY, Launch, Plan, Role
from tilewright.targets import Target

_GROUP = 4  # warps: one for each quarter of the register file, and the unit in which registers are traded
_MOST_THREADS = 1024
_COMFORTABLE = 160  # registers. With fewer, the estimate leaves too little margin
_BESIDE_SUMS = 26  # registers that ptxas wants beside one instruction's sums


def register_limit(target: Target, warps: int) -> int:
    """The most registers that a thread can have in a block of that many warps."""
    in_a_quarter = -(-warps // _GROUP)
    return min(target.thread_registers, target.registers // (_GROUP * in_a_quarter * target.lanes) // 8 * 8)


def traded_registers(target: Target, warps: int) -> tuple[int, int]:
    """What a computing thread and a loading one have, if the loading group gives up all that it can."""
    groups = warps // _GROUP
    pool = register_limit(target, warps + _GROUP) * (groups + 1)
    computing = (pool - 32) // groups // 8 * 8
    return computing, (pool - computing * groups) // 8 * 8


def registers_available(launch: Launch, target: Target) -> int:
    """For a computing thread, once the roles are assigned."""
    return launch.roles[0].registers or register_limit(target, launch.threads // target.lanes)


def assign_roles(launch: Launch, plan: Plan) -> None:
    target = plan.target
    compute = Role("compute", launch.body, launch.warps, (COMPUTE, MULTIPLY))
    launch.roles = [compute]
    if launch.rings and target.engine.has_role:
        fetches = launch.body.find("fetch")
        late = [fetch for fetch in fetches if fetch["tensor"].storage < 0]
        if late and launch.pair:  # only the first block arrives, so in the second a role with no copy could be lapped
            late = fetches
        early = [fetch for fetch in fetches if fetch not in late]
        for own in filter(None, (early, late)):
            names = " and ".join(dict.fromkeys(fetch["tensor"].name for fetch in own))
            # Every loading role takes part in every channel, if only to arrive.
            role = Role(f"load {names}", _project(launch, LOAD), 1, (LOAD,), own)
            role.early = own is early and len(plan.launches) > 1
            launch.roles.append(role)
    if launch.handoffs and known_ahead(launch).issuperset(launch.body.find("mma")):
        launch.roles.append(Role("multiply", _project(launch, MULTIPLY), 1, (MULTIPLY,)))
        compute.body, compute.sides = _without(launch.body, lambda op: COMPUTE not in _sides(op)), (COMPUTE,)
        remove_dead(compute.body)
    elif launch.pair:
        raise plan.refuse("pair=True needs multiplies that don't depend on the kernel's own results.", "Leave it out.")
    warps = sum(role.warps for role in launch.roles)
    if warps > launch.warps > _GROUP and max(launch.registers, _COMFORTABLE) > register_limit(target, warps):
        compute.registers, launch.roles[1].registers = traded_registers(target, launch.warps)
        warps = launch.warps + _GROUP
    launch.threads = warps * target.lanes
    if launch.threads > _MOST_THREADS:
        raise plan.refuse(f"warps={launch.warps} leaves no room for a warp that loads.", "Use fewer warps.")
    # Whatever the roles trade later, one instruction must fit the registers that a thread starts with.
    held = (op["tiling"].instruction for op in launch.body.find("mma") if op.results)
    if (sums := max((one.acc.registers for one in held), default=0)) + _BESIDE_SUMS > register_limit(target, warps):
        fact = f"With warps={launch.warps}, a thread has too few registers for an instruction's {sums} sums."
        raise plan.refuse(fact, "Use fewer warps or a narrower tile.")


def _sides(op: Op) -> tuple[str, ...]:
    """Those that have something to do at an operation."""
    if not (ring := op.attrs.get("ring")) or op.kind in ("collect", "stash"):
        return (COMPUTE,)
    if op.kind == "release":
        return (op["side"],)
    return (ring.producer, *(ring.consumers if op.kind in ("fetch", "publish") else ()))


def _without(block: Block, is_dropped: Callable[[Op], bool]) -> Block:
    kept = (op for op in block.ops if not is_dropped(op))
    ops = [replace(op, blocks=[_without(x, is_dropped) for x in op.blocks]) if op.blocks else op for op in kept]
    return replace(block, ops=ops)


def _project(launch: Launch, side: str) -> Block:
    known = scalars_known_ahead(launch)

    def project(block: Block) -> Block:
        ops = []
        for op in block.ops:
            if side in _sides(op) or op.kind in ("bind", "pick") or (op.results and known.issuperset(op.results)):
                ops.append(op)
            elif any(side in _sides(inner) for inner in op.walk()):
                condition = op.operands if op.kind == "if" else []
                attrs = {name: value for name, value in op.attrs.items() if name != "drain"}
                ops.append(Op(op.kind, condition, [], op.location, attrs, [project(inner) for inner in op.blocks]))
        return Block(ops)

    body = project(launch.body)
    remove_dead(body)
    return body
