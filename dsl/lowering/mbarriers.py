"""Lowers the use of a ring whose sides are different warps. Every barrier address, count and phase is made here.

Each slot has a `full` barrier, at which its producer arrives, and an `empty` one, at which its consumers do, from all
the blocks that share it. Threads arrive a warp at a time; the matrix unit has its instructions arrive when they end.
"""

from contextlib import nullcontext

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.index import TRUE, ZERO, Expr, Var, call, equal, expr, select
from tilewright.ir.launch import COMPUTE, LOAD, MULTIPLY, Launch, Ring, Role
from tilewright.ir.naming import ring_prefix
from tilewright.ir.planned_ops import NO_SLOT, Acquire, Commit, Keep, Receive, Release, ReleaseKept, Turn
from tilewright.ir.tile import Op
from tilewright.lowering.rings import advance, name_slot, slot
from tilewright.lowering.state import Place, Thread
from tilewright.lowering.tiles import InShared, Lazy
from tilewright.lowering.writer import Writer


def full(place: Place, ring: Ring, stage: Expr) -> Expr:
    return place.barriers[ring][0] + 8 * stage


def _empty(place: Place, ring: Ring, stage: Expr) -> Expr:
    return place.barriers[ring][1] + 8 * stage


def name_barriers(write: Writer, place: Place, launch: Launch) -> None:
    for ring in launch.all_rings:
        name = ring_prefix(launch, ring)
        first = write.let(f"{name}full", place.shared + write.constant(f"{name}barriers", launch.memory.barriers[ring]))
        stages = write.constant(f"{name}stages", ring.stages)
        place.barriers[ring] = first, write.let(f"{name}empty", first + 8 * stages)


def mailbox_barrier(write: Writer, place: Place, launch: Launch, op: Op) -> Expr:
    """That which counts the bytes that the cluster's other blocks send to a `ClusterReduce`."""
    return place.shared + write.constant("mailbox_barrier", launch.memory.barriers[op])


def _sharing_blocks(launch: Launch, ring: Ring) -> int:
    is_shared = launch.pair or any(load.multicast > 1 for channel in ring.channels for load in channel)
    return launch.cluster if is_shared else 1


def _fills(role: Role, ring: Ring) -> bool:
    return ring.producer in role.sides and (ring.producer != LOAD or role.loads[0].box.engine is ring.engine)


def initialise(write: Writer, place: Place, launch: Launch, lanes: int) -> None:
    arrivals = {COMPUTE: launch.warps, MULTIPLY: 1}
    for ring in launch.all_rings:
        if ring.producer == LOAD:  # where lanes copy, each arrives
            arrivals[LOAD] = ring.engine.warps * lanes or sum(_fills(role, ring) for role in launch.roles)
        # A pair has one warp that issues matmuls.
        blocks = 1 if launch.pair and ring.producer == LOAD else _sharing_blocks(launch, ring)
        releases = blocks * sum(arrivals[side] for side in ring.consumers)
        with write.unrolled(ring.stages) as stage:
            write.do("mbarrier_init", full(place, ring, stage), arrivals[ring.producer])
            write.do("mbarrier_init", _empty(place, ring, stage), releases)
    for group in range(launch.turns):
        write.do("mbarrier_init", _turn_barrier(write, place, launch, expr(group)), launch.warps // launch.turns)


def wait(thread: Thread, ring: Ring, side: str) -> None:
    """For the side's next slot. A producer's wait passes at once on the first lap."""
    cursor, place, write = thread.cursors[ring, side], thread.place, thread.write
    with thread.as_multiplier() if side == MULTIPLY else nullcontext():
        if side == ring.producer:
            write.do("mbarrier_wait", _empty(place, ring, cursor.stage), cursor.phase ^ 1)
        else:
            write.do("mbarrier_wait", full(place, ring, cursor.stage), cursor.phase)
        if side == MULTIPLY or ring.producer == MULTIPLY:
            write.do("tcgen05_fence", after=True)


def _arrive(thread: Thread, ring: Ring, side: str, stage: Expr) -> None:
    launch, write, blocks = thread.launch, thread.write, _sharing_blocks(thread.launch, ring)
    barrier = (full if side == ring.producer else _empty)(thread.place, ring, stage)
    if side == MULTIPLY:
        with thread.as_multiplier(), write.elect():
            write.do("tcgen05_commit", barrier, blocks=blocks, pair=launch.pair)
        return
    if ring.producer == MULTIPLY:
        write.do("tcgen05_fence", after=False)
    if launch.pair:
        write.do("mbarrier_arrive_first", barrier)
    elif blocks > 1:
        write.do("mbarrier_arrive_if", barrier, thread.place.lane, TRUE, blocks=blocks)
    else:
        write.do("mbarrier_arrive", barrier)


def _find_stores(thread: Thread, ring: Ring, side: str) -> None:
    if ring.stores:
        base = name_slot(thread, ring, slot(thread, ring, thread.cursors[ring, side].stage))
        for op in ring.stores:
            thread.in_shared[op.result] = InShared(base + thread.offset(op), op.result.shared_layout)


def acquire(thread: Thread, op: Acquire) -> None:
    ring = op.ring
    wait(thread, ring, ring.producer)
    _find_stores(thread, ring, ring.producer)
    thread.adds |= {held: thread.write.declare(Var("adds", high=1), 0) for held in ring.accumulators}


def commit(thread: Thread, op: Commit) -> None:
    ring = op.ring
    if ring.producer == COMPUTE:
        thread.write.do("fence_async")
    _arrive(thread, ring, ring.producer, thread.cursors[ring, ring.producer].stage)
    advance(thread, ring, ring.producer)


def receive(thread: Thread, op: Receive) -> None:
    for side in thread.consuming(op.ring):
        wait(thread, op.ring, side)
        _find_stores(thread, op.ring, side)


def release(thread: Thread, op: Release) -> None:
    if op.needs_fence:
        thread.write.do("fence_async")
    _arrive(thread, op.ring, op.side, thread.cursors[op.ring, op.side].stage)
    advance(thread, op.ring, op.side)


def keep(thread: Thread, op: Keep) -> None:
    if op.needs_fence:
        thread.write.do("fence_async")
    token = thread.write.declare(Var("in_use"), thread.cursors[op.ring, op.side].stage)
    thread.tiles[op.result] = Lazy(I32, lambda at: token)
    advance(thread, op.ring, op.side)


def release_kept(thread: Thread, op: ReleaseKept) -> None:
    """A branch among running matmuls can make ptxas wait for each of them."""
    token, place = thread.scalar(op.operands[0]), thread.place
    inputs = _empty(place, op.ring, token), place.lane, call("lt", BOOL, NO_SLOT, token)
    thread.write.do("mbarrier_arrive_if", *inputs, blocks=_sharing_blocks(thread.launch, op.ring))


def _group(place: Place, launch: Launch) -> Expr:
    return place.warp // (launch.warps // launch.turns)


def _turn_barrier(write: Writer, place: Place, launch: Launch, group: Expr) -> Expr:
    return place.shared + write.constant("turn_barriers", launch.memory.turn_barriers) + 8 * group


def open_turns(thread: Thread) -> None:
    """The first group's first wait passes at once."""
    if thread.role.body.find(Turn):
        first = select(equal(_group(thread.place, thread.launch), 0), 1, 0)
        thread.turn = thread.write.declare(Var("turn", high=1), first)


def turn(thread: Thread, op: Turn) -> None:
    place, launch, write, group = thread.place, thread.launch, thread.write, _group(thread.place, thread.launch)
    assert thread.turn
    if op.passes:
        write.do("mbarrier_arrive", _turn_barrier(write, place, launch, (group + 1) % launch.turns))
        write.assign(thread.turn, call("xor", I32, thread.turn, 1))
    else:
        write.do("mbarrier_wait", _turn_barrier(write, place, launch, group), thread.turn)


def outlive_arrivals(thread: Thread) -> None:
    """An arrival from the matrix unit or another block lands late, and must find the block still there.

    So the producer waits for every slot to come back. A sync_cluster would not do: being relaxed, it can overtake them.
    """
    for ring in thread.launch.all_rings:
        lands_late = MULTIPLY in ring.consumers or _sharing_blocks(thread.launch, ring) > 1
        if lands_late and _fills(thread.role, ring):
            thread.write.comment("The block must outlive the arrivals that are still on their way to it.")
            with thread.write.loop(Var("last"), ZERO, thread.ring_constant(ring, "stages", ring.stages)):
                wait(thread, ring, ring.producer)
                advance(thread, ring, ring.producer)
