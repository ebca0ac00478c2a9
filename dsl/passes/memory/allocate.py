"""Lays out shared memory. The rings take what the rest leaves, unless the schedule says how many stages they have.

    rings | staging for stores | stashed tiles and partial sums | barriers

A block that takes one item has idle rings when its last loop ends. It exchanges sums and stages its stores there.
"""

from itertools import takewhile

from tilewright.analysis.boxes import copies_a_thread
from tilewright.core.layouts import WARP, SharedLayout, volume
from tilewright.ir.tile import Op
from tilewright.passes.layout.assign_layouts import registers_of
from tilewright.passes.plan import Launch, Plan
from tilewright.targets.model import Engine

_MOST_COPIES_IN_FLIGHT = 63
_BARRIER_BYTES = 8
_BUSY_WARPS = 8
_AMPLE_STAGES = 4


def _aligned(offset: int, alignment: int = 1024) -> int:
    return -(-offset // alignment) * alignment


def allocate(launch: Launch, plan: Plan) -> None:
    target, engine, threads = plan.target, plan.target.engine, launch.warps * plan.target.lanes
    stages = plan.schedule.stages or engine.most_stages
    for ring in launch.rings:
        for channel in ring.channels:
            end = 0
            for fetch in sorted(channel, key=lambda fetch: -fetch["box"].layout.swizzle):
                box = fetch["box"]
                fetch.attrs["offset"] = _aligned(end, 8 * box.layout.swizzle)
                covered = box.layout.padded(copies_a_thread(fetch, threads) * threads * box.chunk_bytes)
                end = fetch["offset"] + (box.layout.nbytes if engine.moves_boxes else covered)
            ring.slot_bytes = max(ring.slot_bytes, _aligned(end))
            in_flight = sum(copies_a_thread(fetch, threads) for fetch in channel) * (stages - 2)
            if not (engine.moves_boxes or engine.through_registers) and in_flight > _MOST_COPIES_IN_FLIGHT:
                fact = f"A thread would have {in_flight} copies in flight; {target.name} counts to 63."
                raise plan.refuse(fact, "Use fewer stages, more warps or a smaller tile.")

    for ring in (ring for ring in launch.handoffs if ring.channels):
        ring.stages = 2
        for stash in ring.channels[0]:
            stash.attrs["offset"] = ring.slot_bytes
            ring.slot_bytes = _aligned(ring.slot_bytes + stash.result.shared_layout.nbytes)

    def size(stages: int) -> int:
        return _lay_out(launch, stages, threads, engine)

    fewest = plan.schedule.stages or engine.fewest_stages
    for store in _staged(launch) if not engine.has_role and size(fewest) > target.shared_bytes else ():
        del store.attrs["staging"]
        plan.note(store, f"{store['plane']} is stored straight from registers: shared memory is full", slow=True)
    for ring in (ring for ring in launch.handoffs if ring.channels and size(fewest) > target.shared_bytes):
        ring.stages = 1
    if engine.has_role and stages >= _AMPLE_STAGES and size(_AMPLE_STAGES) > target.shared_bytes:
        launch.staging_buffers = 1  # if that buys the last of them
        launch.staging_buffers += size(_AMPLE_STAGES) > target.shared_bytes
    # Where no warp only loads, a small block needs a second beside it, to multiply while it waits.
    room = target.shared_bytes // (1 if engine.has_role or launch.warps >= _BUSY_WARPS else 2)
    while size(stages) > (room if size(fewest) <= room else target.shared_bytes) and stages > fewest:
        stages -= 1
    needed = launch.shared_bytes = size(stages)
    if needed > target.shared_bytes:
        fitting = list(takewhile(lambda n: size(n) <= target.shared_bytes, range(1, stages)))
        raise plan.refuse(
            f"{f'{stages} stages need' if launch.rings else 'The tiles need'} {-(-needed // 1024)} KiB of shared "
            f"memory; {target.name} has {target.shared_bytes // 1024} KiB.",
            f"Use stages={fitting[-1]} or a smaller tile." if fitting else "Use a smaller tile.",
        )
    if launch.tensor_columns and launch.blocks_together > 1:
        # Were a block to wait for tensor memory while the rest of its cluster held some, two clusters could deadlock.
        launch.shared_bytes = max(
            needed, target.shared_bytes // (target.tensor_columns // launch.tensor_columns + 1) + 1024
        )


def _staged(launch: Launch) -> list[Op]:
    return [op for op in launch.body.find("store") if "staging" in op.attrs]


def _lay_out(launch: Launch, stages: int, threads: int, engine: Engine) -> int:
    """Sets every offset, and returns the total."""
    end = 0
    for ring in launch.rings:
        ring.stages = stages if ring.looped or not any(other.looped for other in launch.rings) else 1
        ring.offset, end = end, end + ring.stages * ring.slot_bytes

    rings_end, staged = end, _staged(launch)
    buffers = launch.staging_buffers * (launch.warps if engine.has_role else 1)
    if not (engine.has_role or launch.persistent):
        last = list(takewhile(lambda op: not op.blocks, reversed(launch.body.ops[0].blocks[0].ops)))
        if set(staged) <= set(last):
            end, buffers = 0, min(buffers, len(staged))
    for op in launch.body.find("exchange"):
        op.attrs["offset"] = 0
        op.attrs["nbytes"] = sum(registers_of(x).registers for x in op.results) * 4 * threads * (launch.split_k - 1)
        end = _aligned(op["nbytes"])
    buffer_bytes = max((_aligned(op["box"].layout.nbytes) for op in staged), default=0)
    for op in staged:
        op.attrs |= {"offset": end, "buffer_bytes": buffer_bytes, "nbytes": buffers * buffer_bytes}
    end = max(rings_end, end + buffers * buffer_bytes)

    for ring in (ring for ring in launch.handoffs if ring.channels):
        ring.offset, end = end, end + ring.stages * ring.slot_bytes
    # A tile that only changes layout is read at once, and each waits for the last one's readers, so they share a place.
    passing = [op for op in launch.body.find("stash") if not op["asynchronous"]]
    for op in (op for op in launch.body.find("stash", "combine") if "ring" not in op.attrs):
        if op in passing[1:]:
            op.attrs["offset"] = passing[0]["offset"]
        elif isinstance(op.result.layout, SharedLayout):
            op.attrs["offset"] = _aligned(end)
            end = op["offset"] + max(x.result.shared_layout.nbytes for x in (passing if op in passing else [op]))
        elif (warps := volume(op["across"].of(WARP))) > 1:
            op.attrs["offset"] = _aligned(end, 16)
            op.attrs["nbytes"] = warps * volume(op["kept"].digits) * op.result.dtype.bits // 8
            end = op["offset"] + op["nbytes"]

    end = _aligned(end, _BARRIER_BYTES)
    for ring in launch.all_rings if engine.has_role else ():
        ring.barriers, end = end, end + 2 * ring.stages * _BARRIER_BYTES
    for op in launch.body.find("exchange"):
        op.attrs["barrier"], end = end, end + _BARRIER_BYTES
    if launch.tensor_columns:
        launch.tensor_base, end = end, end + 4
    return end
