"""Groups a block's asynchronous loads into channels through rings of slots, and decides when each slot is released.

The loads of one engine move to the top of their group, and share one slot. Channels that are never live together, such
as those of sibling loops, share a ring, so the copies run on from one loop into the next and from tile to tile.

An asynchronous matmul is left running while the loop goes on, if the loop only folds into its accumulator. Then the
slot is still in use at the end of the iteration. Its release is deferred until the next one's first instructions have
been issued, or to the loop's end.
"""

from tilewright.analysis.folds import find_folds
from tilewright.analysis.nests import nest_around
from tilewright.ir.launch import COMPUTE, MULTIPLY, Launch, Ring
from tilewright.ir.ops import Bind, Cast, Elementwise, Loop, Pick
from tilewright.ir.planned_ops import AsyncLoad, ClearEdge, Decode, LocalLoad, LocalStore, Mma, Release, TmemMma
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Block, Op, Value
from tilewright.passes.plan import Plan


def form_rings(launch: Launch, plan: Plan) -> None:
    if not launch.body.find(AsyncLoad):
        return
    edit, found = Rewriter(launch.body), list[tuple[list[AsyncLoad], bool]]()

    def visit(block: Block, parent: Op | None, busy: int, looped: bool) -> None:
        channels = _channels(block, edit)
        launch.rings += [Ring() for _ in range(len(launch.rings), busy + len(channels))]
        for ring, channel in zip(launch.rings[busy:], channels):
            ring.channels.append(channel)
            ring.looped |= looped
            for load in channel:
                load.ring = ring
        if launch.is_specialized:
            may_overlap = len(channels) == 1 and plan.schedule.stages != 1
            overlaps = (
                isinstance(parent, Loop) and may_overlap and _leave_running(parent, channels[0][0].ring, launch, edit)
            )
            found.extend((channel, overlaps) for channel in channels)
        for op in block.ops:
            for inner in op.blocks:
                visit(inner, op, busy + len(channels), looped or isinstance(op, Loop))

    visit(launch.body, None, 0, False)
    for ring in launch.rings:
        sides = {_side(user) for channel in ring.channels for load in channel for user in edit.users[load.result]}
        ring.consumers = tuple(side for side in (COMPUTE, MULTIPLY) if side in sides)
    for channel, overlaps in found:
        for side in channel[0].ring.consumers:
            _release(channel, side, overlaps, edit)


def _side(user: Op | Block) -> str:
    return user.side if isinstance(user, ClearEdge) else MULTIPLY if isinstance(user, TmemMma) else COMPUTE


def _channels(block: Block, edit: Rewriter) -> list[list[AsyncLoad]]:
    channels: list[list[AsyncLoad]] = []
    for load in block.own(AsyncLoad):
        channel = next((x for x in reversed(channels) if x[0].box.engine is load.box.engine), None)
        between = block.ops[block.ops.index(channel[-1]) : block.ops.index(load)] if channel else []
        if channel and not any(isinstance(op, Bind | Pick) or {*op.results} & {*load.operands} for op in between):
            edit.erase(load)
            edit.insert_after(channel[-1], load)
            channel.append(load)
        else:
            channels.append([load])
    return channels


def _leave_running(loop: Loop, ring: Ring, launch: Launch, edit: Rewriter) -> bool:
    """Overlaps the matmuls of a loop, if all of them can be."""
    (body,), folded = loop.blocks, {op for fold in find_folds(loop) if fold for op in fold.mmas}
    mmas, inside = body.find(Mma), body.definitions()

    def is_undisturbed(mma: Mma) -> bool:
        (a, b, *_), one = mma.multiplied, mma.tiling.instruction
        shared = [x for x in (a, b) if x.is_shared]
        # Registers of a running matmul must not be refilled. Those that are computed a subtile at a time aren't.
        is_fused = isinstance(inside.get(a), Decode | Cast) and len(edit.users[a]) == 1 and mma.tiling.subtiles > 1
        stays = all(isinstance(inside.get(x), AsyncLoad | None) for x in shared) and (a in shared or is_fused)
        return mma in folded and one.unit.is_asynchronous and not one.longest_sum and stays

    if not mmas or not all(map(is_undisturbed, mmas)):
        return False
    for mma in mmas:
        mma.is_overlapped = True
    mmas[0].releases = nest_around(loop, launch.body)[-1].drains = ring
    return True


def _release(channel: list[AsyncLoad], side: str, is_deferred: bool, edit: Rewriter) -> None:
    tiles, block = {load.result for load in channel}, edit.parents[channel[0]]

    def is_multiplied(value: Value) -> bool:
        users = Block([user for user in edit.users[value] if isinstance(user, Op) and edit.parents[user] is block])
        return bool(users.own(Mma, LocalStore)) or any(is_multiplied(op.result) for op in users.own(Elementwise))

    readers = [op for op in block.ops if any(tiles.intersection(x.operands) and _side(x) == side for x in op.walk())]
    # An arrival can overtake a load from the slot, unless the load's value has been used or a fence stands between.
    reads = [op for op in Block(readers).find(LocalLoad) if op.operands[0] in tiles]
    needs_fence = side == COMPUTE and any(not (is_deferred and is_multiplied(op.result)) for op in reads)
    last = (readers or channel)[-1]
    if is_deferred:
        last = block.ops[-1] if needs_fence else block.own(Mma)[0]
    edit.insert_after(last, Release(channel[0].ring, side, is_deferred, needs_fence, location=last.location))
