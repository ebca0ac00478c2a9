"""The pipeline of a launch whose warps have no roles: the loop or the grid around a channel is rotated.

Before it, the first `stages - 1` tiles are requested. Each iteration waits for its own tile, meets the other warps,
which have then all left the slot of the iteration before, and refills that slot. A request past the last iteration
copies only zeros, so the counts never change. An engine that passes through registers runs just one iteration ahead.
"""

from collections.abc import Callable
from functools import partial

from tilewright.core.index import ZERO, Expr, Var, equal, select
from tilewright.core.integers import cdiv
from tilewright.ir.planned_ops import AsyncLoad, LocalLoad, Mma
from tilewright.ir.thread import count_instructions
from tilewright.ir.tile import Block, Op, joined_axes
from tilewright.lowering.copy import loader_of, through_registers
from tilewright.lowering.rings import channel_of, name_slot, slot_bytes
from tilewright.lowering.state import Thread

_ROWS_AHEAD = 3  # of instructions whose operands are read first, where there is no first subtile of K


def _multiplies_first(body: Block) -> bool:
    """Whether it comes to a matmul of its own before any loop or branch."""
    return isinstance(next((op for op in body.ops if op.blocks or isinstance(op, Mma)), None), Mma)


class Rotation:
    """`move_to` sets the origins of the iteration that many after one, and returns whether there is one."""

    def __init__(self, thread: Thread, loop: Op, move_to: Callable[[Expr, Expr | int], Expr]) -> None:
        loads = [] if thread.launch.is_specialized else [op for block in loop.blocks for op in block.own(AsyncLoad)]
        self._thread, self._move_to, self._channels = thread, move_to, list(filter(None, map(channel_of, loads)))
        self._places: list[list[Var]] = []  # in each ring: the next iteration's slot and the last one's, in bytes

    def _request(self, channel: list[AsyncLoad], iteration: Expr, count: Expr | int, place: Expr) -> None:
        thread, origins = self._thread, dict(self._thread.origins)
        aims = {}
        for lag in sorted({load.lag for load in channel}):
            aims[lag] = self._move_to(iteration, count - lag), dict(thread.origins)

        def aim(load: AsyncLoad) -> Expr:
            is_wanted, thread.origins = aims[load.lag]
            return is_wanted

        with thread.write.at(channel[0].location):
            loader_of(channel).issue(thread, channel, thread.address(channel[0].ring) + place, aim)
        thread.origins = origins

    def begin(self, first: Expr) -> None:
        write = self._thread.write
        for channel in self._channels:
            ring = channel[0].ring
            last = (ring.stages - 1) * ring.slot_size
            starts = {"current": ZERO, "free": (ring.stages - 1) * slot_bytes(self._thread, ring)}
            self._places.append([write.declare(Var(x, high=last, multiple=ring.slot_size), starts[x]) for x in starts])
            if channel[0].box.engine.passes_registers:
                through_registers.declare(self._thread, channel)
                self._request(channel, first, 0, ZERO)
            elif ring.stages > 1:
                with write.unrolled(ring.stages - 1, "ahead") as count:
                    self._request(channel, first, count, count * slot_bytes(self._thread, ring))

    def start(self, iteration: Expr, body: Block) -> None:
        thread = self._thread
        for channel, (current, free) in zip(self._channels, self._places, strict=True):
            ring, is_held = channel[0].ring, channel[0].box.engine.passes_registers
            if ring.stages == 1:
                thread.sync()
                if not is_held:
                    self._request(channel, iteration, 0, ZERO)
            loader_of(channel).wait(thread, channel, thread.address(ring) + current, max(0, ring.stages - 2))
            if is_held:
                self._request(channel, iteration, 1, ZERO)
            thread.sync()
            if ring.stages > 1 and channel[0].box.engine.issues_late and _multiplies_first(body):
                place = thread.write.declare(Var.like("emptied", free), free)
                request = partial(self._request, channel, iteration, ring.stages - 1, place)
                thread.refills.setdefault(body, []).append(request)
            elif ring.stages > 1 and not is_held:
                self._request(channel, iteration, ring.stages - 1, free)
            thread.write.assign(free, current)
            thread.slots[ring] = name_slot(thread, ring, thread.address(ring) + free)
            size = slot_bytes(thread, ring)
            following = select(equal(free, (ring.stages - 1) * size), 0, free + size)
            thread.write.assign(current, size - free if ring.stages == 2 else following)

    def finish(self, body: Block) -> None:
        """Ends an iteration. One that only reads operands and multiplies them is told to do both at once."""
        write, mmas = self._thread.write, body.own(Mma)
        is_plain = all(isinstance(op, AsyncLoad | LocalLoad | Mma) or not joined_axes(op.results) for op in body.ops)
        if not (self._thread.target.takes_hints and len(self._channels) == 1 and mmas and is_plain):
            return
        counts, tiling = count_instructions(write.body), mmas[0].tiling
        reads, multiplies = counts["load_shared"] + counts["load_transposed"], counts[tiling.instruction.unit.name]
        down, across = tiling.count(tiling.rows), tiling.count(tiling.columns)
        ahead = down if tiling.subtiles > 1 else min(down, _ROWS_AHEAD)
        first = cdiv(reads * (across + ahead), (across + down) * tiling.subtiles * len(mmas))
        is_in_order = tiling.subtiles == 1 or all(op.is_fused for op in body.own(LocalLoad))
        if is_in_order and first < reads <= multiplies and not tiling.instruction.scaling:
            write.do("spread_loads", first=first, reads=reads - first, multiplies=multiplies)

    def end(self) -> None:
        for channel in (channel for channel in self._channels if not channel[0].box.engine.passes_registers):
            loader_of(channel).wait(self._thread, channel, ZERO, 0)
        if self._channels:
            self._thread.sync()
