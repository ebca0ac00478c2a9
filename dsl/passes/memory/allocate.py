"""Lays out shared memory. The rings take what the rest leaves, unless the schedule says how many stages they have.

    rings | staging for stores | tiles and partial sums that pass between threads | tables | barriers

A block that takes one item has idle rings when its last loop ends. It reduces over its cluster and stages stores there.
"""

from itertools import takewhile

from tilewright.analysis.moves import passing_bytes
from tilewright.core.dtypes import total_type
from tilewright.core.integers import cdiv, round_up
from tilewright.core.layouts import WARP, volume
from tilewright.ir.launch import BUSY_WARPS, MOST_GROUPS, MOST_LISTED, MOST_RANKED, Launch, Region, Ring
from tilewright.ir.ops import Gather, Grid, Store
from tilewright.ir.planned_ops import (
    AsyncLoad,
    ClusterReduce,
    CrossThreadReduce,
    LocalStore,
    Mma,
    PrefixSum,
    SortKeys,
    needs_shared_memory,
)
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Op
from tilewright.passes.plan import Plan, Slow

_ALIGNMENT, _BARRIER_BYTES = 1024, 8
_RESERVED_BYTES = 1024  # that the driver takes for each further block
_AMPLE_STAGES = 4


def allocate(launch: Launch, plan: Plan) -> None:
    target, memory, threads = plan.target, launch.memory, launch.warps * plan.target.lanes
    stages, fewest = (plan.stages(launch) or n for n in (target.engine.most_stages, target.engine.fewest_stages))
    handoffs = [ring for ring in launch.handoffs if ring.stores]
    for ring in launch.rings:
        for channel in ring.channels:
            _place_channel(channel, stages, launch, plan)
    for ring in handoffs:
        ring.stages = 2
        for op in ring.stores:
            memory.shared[op] = Region(ring.slot_size, op.result.shared_layout.nbytes)
            ring.slot_size = round_up(sum(memory.shared[op]), _ALIGNMENT)

    def fits(stages: int, room: int = target.shared_bytes) -> bool:
        return _lay_out(launch, stages, threads) <= room

    tables = {op: op.table for op in launch.body.find(Store) if op.table}
    for store in tables:
        store.table = 0
    for ring in (ring for ring in handoffs if not fits(fewest)):
        ring.stages = 1
    if launch.is_specialized and not fits(fewest):
        memory.staging_buffers = 1
    if not fits(fewest):
        for store in (op for op in launch.body.find(Store) if op.staging):
            store.staging = None
            del memory.shared[store]
            plan.note(store, f"{store.plane} is stored straight from registers: shared memory is full", slow=Slow.OTHER)
    may_give_up_buffer = launch.is_specialized and memory.staging_buffers > 1 and fits(fewest)
    if may_give_up_buffer and stages >= _AMPLE_STAGES and not fits(_AMPLE_STAGES):
        memory.staging_buffers = 1
        if not fits(_AMPLE_STAGES):  # the second buffer is worth more than anything short of ample stages
            memory.staging_buffers = 2
    # Where no warp only loads, a small block needs a second beside it, to multiply while it waits.
    room = target.shared_bytes // (1 if launch.is_specialized or launch.warps >= BUSY_WARPS else 2)
    room = room if launch.neighbours == 1 else (room - _RESERVED_BYTES) // 2
    room = room if fits(fewest, room) else target.shared_bytes
    while stages > fewest and not fits(stages, room):
        stages -= 1
    # Tables take only the stages that a matmul can spare.
    fewest = max(fewest, min(stages, _AMPLE_STAGES)) if launch.body.find(Mma) else fewest
    for store in tables:
        store.table = tables[store]
        if not fits(fewest, room if fewest > target.engine.fewest_stages else target.shared_bytes):
            store.table = 0
            text = f"every work item merges into {store.plane} itself: shared memory is full"
            plan.note(store, text, slow=Slow.UNGATHERED_MERGE)
    while stages > fewest and not fits(stages, room):
        stages -= 1
    # What is left lets the next item's first tiles come before this one has done with its own.
    for ring in launch.rings if launch.persistent and any(ring.looped for ring in launch.rings) else ():
        ring.is_doubled = not ring.looped
        ring.is_doubled &= fits(stages, room)
    if any(grid.items.ranking for grid in launch.body.find(Grid)):
        memory.ranks = 0
        memory.ranks = memory.ranks if fits(stages, room) else None
    if any(grid.items.is_listed for grid in launch.body.find(Grid)):
        memory.listing = 0
        stages -= not (fits(stages, room) or plan.stages(launch) or stages <= _AMPLE_STAGES)
        memory.listing = memory.listing if fits(stages, room) else None
    needed = memory.shared_bytes = _lay_out(launch, stages, threads)
    if needed > target.shared_bytes:
        fitting = list(takewhile(fits, range(1, stages)))
        raise plan.refuse(
            f"{f'{stages} stages need' if launch.rings else 'The tiles need'} {cdiv(needed, 1024)} KiB of shared "
            f"memory; {target.name} has {target.shared_bytes // 1024} KiB.",
            f"Use stages={fitting[-1]} or a smaller tile." if fitting else "Use a smaller tile.",
        )
    if memory.tensor_columns and launch.blocks_together > 1:
        # Were a block to wait for tensor memory while the rest of its cluster held some, two clusters could deadlock.
        blocks = target.tensor_columns // memory.tensor_columns
        memory.shared_bytes = max(needed, target.shared_bytes // (blocks + 1) + 1024)


def _place_channel(channel: list[AsyncLoad], stages: int, launch: Launch, plan: Plan) -> None:
    ring, engine, threads, end = channel[0].ring, channel[0].box.engine, launch.warps * plan.target.lanes, 0
    for op in sorted(channel, key=lambda op: -op.box.layout.swizzle):
        launch.memory.shared[op] = Region(round_up(end, 8 * op.box.layout.swizzle), engine.cost(op.box, threads)[0])
        end = sum(launch.memory.shared[op])
    ring.slot_size = max(ring.slot_size, round_up(end, _ALIGNMENT))
    if (in_flight := sum(op.box.chunks_a_thread(threads) for op in channel) * (stages - 2)) > engine.most_in_flight:
        fact = f"A thread would have {in_flight} copies in flight, and can count {engine.most_in_flight}."
        raise plan.refuse(fact, "Use fewer stages, more warps or a smaller tile.")


def _lay_out(launch: Launch, stages: int, threads: int) -> int:
    """Fills in the map, and returns the total."""
    memory, ops, end = launch.memory, launch.body.walk(), 0

    def place(owner: Ring | Op, size: int, alignment: int = 1) -> None:
        nonlocal end
        memory.shared[owner] = Region(round_up(end, alignment), size)
        end = sum(memory.shared[owner])

    for ring in launch.rings:
        ring.stages = stages if ring.looped or not any(other.looped for other in launch.rings) else 1 + ring.is_doubled
        place(ring, ring.stages * ring.slot_size)

    rings_end, staged = end, {op: op.staging.box for op in ops if isinstance(op, Store) and op.staging}
    buffers = memory.staging_buffers * (launch.warps if launch.is_specialized else 1)
    last = takewhile(lambda op: not op.blocks, reversed(launch.body.ops[0].blocks[0].ops))
    if not (launch.is_specialized or launch.persistent) and set(staged) <= set(last):
        end, buffers = 0, min(buffers, len(staged))
    totals = launch.body.find(ClusterReduce)
    for total in totals:
        nbytes = sum(x.register_layout.registers for x in total.results) * 4 * threads * (launch.split_k - 1)
        memory.shared[total], end = Region(0, nbytes), round_up(nbytes, _ALIGNMENT)
    memory.staging_bytes = max((round_up(box.layout.nbytes, _ALIGNMENT) for box in staged.values()), default=0)
    memory.shared |= dict.fromkeys(staged, Region(end, buffers * memory.staging_bytes))
    end = max(rings_end, end + buffers * memory.staging_bytes)

    for ring in (ring for ring in launch.handoffs if ring.stores):
        place(ring, ring.stages * ring.slot_size)
    # A tile that only changes layout is read at once, and each waits for the last one's readers, so they share a place.
    passing = [op for op in ops if isinstance(op, LocalStore) and not op.feeds_mma]
    for op in ops:
        if isinstance(op, LocalStore) and not op.ring and (op.feeds_mma or op is passing[0]):
            sharing = [op] if op.feeds_mma else passing
            place(op, max(x.result.shared_layout.nbytes for x in sharing), _ALIGNMENT)
            memory.shared |= dict.fromkeys(sharing, memory.shared[op])
        elif isinstance(op, CrossThreadReduce) and needs_shared_memory(op):
            place(op, volume([*op.across.of(WARP), *op.kept.digits]) * op.result.dtype.bits // 8, 16)

    if moves := [op for op in ops if isinstance(op, Gather | PrefixSum | SortKeys) and needs_shared_memory(op)]:
        place(moves[0], max(passing_bytes(op, threads) for op in moves), 16)
        memory.shared |= dict.fromkeys(moves, memory.shared[moves[0]])
    tables: dict[Plane, Store] = {}
    for op in (op for op in ops if isinstance(op, Store) and op.table):
        if tables.setdefault(op.plane, op) is op:
            place(op, op.table * total_type(op.plane.dtype).bits // 8, 16)
        memory.shared[op] = memory.shared[tables[op.plane]]
    end = round_up(end, _BARRIER_BYTES)
    if memory.ranks is not None:
        memory.ranks, end = end, end + 8 * MOST_RANKED
    if memory.listing is not None:
        memory.listing, end = end, end + 4 * (MOST_GROUPS + MOST_LISTED)
    for owner in (*(launch.all_rings if launch.is_specialized else ()), *totals):
        memory.barriers[owner] = end
        end += _BARRIER_BYTES * (2 * owner.stages if isinstance(owner, Ring) else 1)
    memory.turn_barriers, end = end, end + _BARRIER_BYTES * launch.turns
    if memory.tensor_columns:
        memory.tensor_base, end = end, end + 4
    return end
