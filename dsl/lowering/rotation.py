"""Lowers channels for the engines that have no warp of their own, by rotating the loop or the grid around them.

Before it, the first `stages - 1` tiles are requested. Each iteration waits for its own tile, meets the other warps,
which have then all left the slot of the iteration before, and refills that slot. A request past the last iteration
copies only zeros, so the counts never change. Through registers, an iteration first deposits what the one before it
loaded.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.core.index import ZERO, Expr, Var, equal, select
from tilewright.ir.tile import Op
from tilewright.lowering.copy import per_lane, tdm
from tilewright.lowering.rings import channel_of, receive
from tilewright.lowering.state import Thread


class Rotation:
    """`move_to` sets the origins of the iteration that many after one, and returns whether there is one."""

    def __init__(self, thread: Thread, loop: Op, move_to: Callable[[Expr, Expr | int], Expr]) -> None:
        fetches = [op for op in loop.blocks[0].ops if op.kind == "fetch" and not thread.target.engine.has_role]
        self._thread, self._move_to, self._channels = thread, move_to, list(filter(None, map(channel_of, fetches)))
        self._engine = tdm if thread.target.engine.moves_boxes else per_lane
        self._through_registers = thread.target.engine.through_registers
        self._places: list[list[Var]] = []  # in each ring: the next iteration's slot and the last one's, in bytes

    @contextmanager
    def _ahead(self, iteration: Expr, count: Expr | int) -> Iterator[Expr]:
        origins = dict(self._thread.origins)
        yield self._move_to(iteration, count)
        self._thread.origins = origins

    def _request(self, channel: list[Op], iteration: Expr, count: Expr | int, place: Expr) -> None:
        with self._ahead(iteration, count) as is_wanted:
            if self._through_registers:
                per_lane.load(self._thread, channel, is_wanted)
            else:
                self._engine.copy(self._thread, channel, is_wanted, self._slot(channel, place))

    def _slot(self, channel: list[Op], place: Expr) -> Expr:
        return self._thread.place.shared + int(channel[0]["ring"].offset) + place

    def begin(self, first: Expr) -> None:
        write = self._thread.write
        for channel in self._channels:
            ring = channel[0]["ring"]
            last = (ring.stages - 1) * ring.slot_bytes
            starts = {"current": 0, "free": last}
            self._places.append([write.declare(Var(x, high=last, multiple=ring.slot_bytes), starts[x]) for x in starts])
            if self._through_registers:
                per_lane.declare(self._thread, channel)
                self._request(channel, first, 0, ZERO)
            elif ring.stages > 1:
                with write.unrolled(ring.stages - 1, "ahead") as count:
                    self._request(channel, first, count, count * ring.slot_bytes)

    def start(self, iteration: Expr) -> None:
        thread = self._thread
        for channel, (current, free) in zip(self._channels, self._places, strict=True):
            ring = channel[0]["ring"]
            if ring.stages == 1:
                thread.sync()
            if self._through_registers:
                per_lane.deposit(thread, channel, self._slot(channel, current))
                self._request(channel, iteration, 1, ZERO)
            else:
                if ring.stages == 1:
                    self._request(channel, iteration, 0, ZERO)
                self._engine.wait(thread, channel, max(0, ring.stages - 2))
            thread.sync()
            if ring.stages > 1 and not self._through_registers:
                self._request(channel, iteration, ring.stages - 1, free)
            thread.write.assign(free, current)
            receive(thread, channel, self._slot(channel, free))
            following = select(equal(free, free.high), 0, free + ring.slot_bytes)
            thread.write.assign(current, free.high - free if ring.stages == 2 else following)

    def end(self) -> None:
        if self._channels:
            if not self._through_registers:
                self._engine.wait(self._thread, self._channels[0], 0)
            self._thread.sync()
