"""Groups a block's asynchronous loads into channels through rings of slots, and releases a slot after its last reader.

The loads of one engine that are in use together move to the top of their group, and share one slot. Where one matmul
has done with its tile before the next needs its own, each has a ring. Channels that are never live together, such as
those of sibling loops, share a ring, so the copies run on from one loop into the next and from tile to tile.
"""

import itertools

from tilewright.analysis.dependences import first_to_use
from tilewright.analysis.registers import fused_inputs
from tilewright.ir.launch import COMPUTE, MULTIPLY, Launch, Ring
from tilewright.ir.ops import Bind, Loop, Pick
from tilewright.ir.planned_ops import (
    AsyncLoad,
    ClearEdge,
    LocalLoad,
    Mma,
    Release,
    Stage,
    TmemLoad,
    TmemMma,
    View,
    readers_of,
)
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Block, Op
from tilewright.passes.plan import Plan


def form_rings(launch: Launch, plan: Plan) -> None:
    if not launch.body.find(AsyncLoad):
        return
    edit, threads = Rewriter(launch.body), launch.warps * plan.target.lanes

    def visit(block: Block, busy: list[Ring], looped: bool) -> None:
        busy = list(busy)
        for channel in _channels(block, launch, edit):
            engine = channel[0].box.engine
            idle = (x for x in launch.rings if x not in busy and (x.engine is engine or not launch.is_specialized))
            if not (ring := next(idle, None)):
                launch.rings.append(ring := Ring())
            busy.append(ring)
            ring.channels.append(channel)
            ring.looped |= looped
            for load in channel:
                load.ring = ring
                for view in (op for op in edit.users[load.result] if isinstance(op, View)):
                    view.ring = ring
        for op in block.ops:
            for inner in op.blocks:
                visit(inner, busy, looped or isinstance(op, Loop))

    visit(launch.body, [], False)
    for ring in launch.rings:
        loads = itertools.chain(*ring.channels)
        sides = {_side(user) for load in loads for user in readers_of(load.result, edit.users)}
        ring.consumers = tuple(side for side in (COMPUTE, MULTIPLY) if side in sides)
        for channel, side in itertools.product(ring.channels, ring.consumers) if launch.is_specialized else ():
            own = {op for op in _readers(channel, edit) if _side(op) == side}
            block = edit.parents[channel[0]]
            # An arrival can overtake a load from the slot, unless its value has been used or a fence stands between.
            uses = [first_to_use(op.result, block, edit.users, threads) for op in own if isinstance(op, LocalLoad)]
            own.update(filter(None, uses) if all(uses) else ())
            last = ([op for op in block.ops if own.intersection(op.walk())] or channel)[-1]
            edit.insert_after(last, Release(ring, side, needs_fence=not all(uses), location=last.location))


def _side(user: Op | Block) -> str:
    return user.side if isinstance(user, ClearEdge) else MULTIPLY if isinstance(user, TmemMma) else COMPUTE


def _readers(channel: list[AsyncLoad], edit: Rewriter) -> list[Op]:
    """With the operations that they are fused into."""
    found = [op for load in channel for op in readers_of(load.result, edit.users)]
    for op in found:
        found += [user for user in edit.users[op.result] if isinstance(user, Op)] if op.is_fused else []
    return found


def _with_positions(op: Op, edit: Rewriter) -> list[Op]:
    """A load, after the operations that are fused into it."""
    fused = fused_inputs(op, edit.definitions)[1]
    return [x for x in edit.parents[op].ops if x is op or fused.intersection(x.results)]


def _channels(block: Block, launch: Launch, edit: Rewriter) -> list[list[AsyncLoad]]:
    channels: list[list[AsyncLoad]] = []

    def is_apart(channel: list[AsyncLoad], load: AsyncLoad) -> bool:
        between = Block(block.ops[block.ops.index(channel[-1]) : block.ops.index(load)])
        scalars = {x for op in _with_positions(load, edit) for x in op.operands if not x.axes}
        if between.own(Bind, Pick) or scalars.intersection(between.definitions()):
            return True
        if not launch.is_specialized:  # there the block waits at a barrier for each channel
            return False
        is_done = set(_readers(channel, edit)) <= set(Block(block.ops[: block.ops.index(load)]).walk())
        return bool(between.own(Stage)) or (is_done and any(map(_is_awaited, between.ops)))

    for load in block.own(AsyncLoad):
        channel = next((x for x in reversed(channels) if x[0].box.engine is load.box.engine), None)
        if channel and not is_apart(channel, load):
            if load.lag == channel[-1].lag:
                edit.erase(*(moved := _with_positions(load, edit)))
                edit.insert_after(channel[-1], *moved)
            channel.append(load)
        else:
            channels.append([load])
    return channels


def _is_awaited(op: Op) -> bool:
    """Whether it starts a sum of its own, which the threads then wait for."""
    return (isinstance(op, Mma) and bool(op.results) and not op.added) or isinstance(op, TmemLoad)
