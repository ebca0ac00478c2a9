"""One block's tensor memory: 128 lanes by 512 columns of four bytes, addressed as `lane << 16 | column`.

Whatever writes a column writes all of its lanes, so events are kept by column. An access must follow those before it
as any other must, and as PTX asks, only a `tcgen05_fence` on each side lets a barrier order it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilewright.simulator import races
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.scalars import Array

if TYPE_CHECKING:
    from tilewright.simulator.machine import Warp

LANES, COLUMNS = 128, 512


def follow(warp: Warp, events: Array, fact: str) -> None:
    """The running tcgen05 instruction comes after all these events, or else `fact` begins its fault."""
    history, first = warp.clock.history, warp.clock.first
    known, fenced = warp.clock.known.copy(), warp.fenced_clocks[warp.elected].copy()
    # A warp's own loads need only their wait, and one lane's multiplies and copies run in order.
    known[first + races.TMEM_FENCED] = known[first + races.TMEM_LOAD]
    own = first + np.array([races.FENCED, races.TMEM_FENCED])
    fenced[own] = known[own]
    if warp.elected:
        known[first + races.MULTIPLY] = fenced[first + races.MULTIPLY] = history.last
    if (late := history.unordered(events, fenced, asynchronous=True)) is None:
        return
    if (racing := history.unordered(events, known)) is not None:
        raise Fault(Kind.RACE, f"{fact}, and {history.events[racing]} may not have ended")
    if (unfenced := history.unordered(events, known, asynchronous=True)) is not None:
        fact += f", and no tcgen05_fence lies between the wait for {history.events[unfenced]} and that warp's arrival"
        raise Fault(Kind.MISSING_FENCE, fact)
    raise Fault(Kind.MISSING_FENCE, f"{fact}, and no tcgen05_fence follows the wait that covers {history.events[late]}")


class TensorMemory:
    """A block's one allocation. It lies as high as it can, so that a program that takes its base for 0 goes wrong."""

    def __init__(self, owner: Warp, columns: int) -> None:
        self.owner, self.columns, self.base = owner, columns, COLUMNS - columns
        self.allocation = owner.event(races.STEP)
        self.may_precede_predecessor = not owner.clock.known[races.PREDECESSOR] and owner.launch.function.overlap
        self.is_freed = False
        self.data = np.zeros((LANES, COLUMNS, 4), np.uint8)
        self.is_written = np.zeros(self.data.shape, bool)
        self._writes = np.zeros(COLUMNS, np.int32)
        self._reads: dict[int, Array] = {}  # by the reader's column in the clocks

    def is_known_to(self, warp: Warp) -> bool:
        return bool(warp.clock.known[self.owner.clock.first + races.STEP] >= self.allocation)

    def check_exit(self, warp: Warp) -> None:
        warp.site = warp.clock.history.events[self.allocation].site
        if not self.is_freed:
            raise Fault(Kind.TENSOR_MEMORY, f"block {warp.block.index} exits without a tmem_free")
        if self.may_precede_predecessor and warp.block.releases_unallocated:
            fact = "it may follow a release_successor and precede wait_for_predecessor"
            raise Fault(Kind.HANG, f"{fact}, so the next launch could take the columns and then wait for this one")

    def _columns(self, first: int, count: int) -> tuple[slice, str]:
        text = f"columns {first} to {first + count} of block {self.owner.block.index}'s tensor memory"
        if self.is_freed:
            raise Fault(Kind.TENSOR_MEMORY, f"it touches {text}, which has been freed")
        if not self.base <= first <= COLUMNS - count:
            raise Fault(Kind.OVERRUN, f"it touches {text}, which has {self.base} to {COLUMNS}")
        return slice(first, first + count), text

    def read(self, warp: Warp, first: int, count: int, stream: int, event: int) -> slice:
        columns, text = self._columns(first, count)
        follow(warp, self._writes[columns], f"it reads {text}")
        self._reads.setdefault(warp.clock.first + stream, np.zeros(COLUMNS, np.int32))[columns] = event
        return columns

    def write(self, warp: Warp, first: int, count: int, event: int) -> slice:
        columns, text = self._columns(first, count)
        follow(warp, self.events(columns), f"it overwrites {text}")
        self._writes[columns] = event
        return columns

    def events(self, columns: slice) -> Array:
        """The last write of each column, and each reader's last read."""
        return np.concatenate([events[columns] for events in (self._writes, *self._reads.values())])

    def take(self, what: str, *index: Array | slice) -> Array:
        """Bytes by lane and column, all of which must have been written."""
        if not self.is_written[index].all():
            raise Fault(Kind.UNWRITTEN_MEMORY, f"nothing has written some of {what} in tensor memory")
        return self.data[index]
