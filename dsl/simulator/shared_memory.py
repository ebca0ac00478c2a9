"""One block's shared memory. Every access is checked for its range, its alignment and its order with the others."""

from functools import lru_cache

import numpy as np

from tilewright.core.integers import cdiv
from tilewright.simulator import races
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.races import Clock, History
from tilewright.simulator.scalars import Array


@lru_cache(2048)  # every lap of a ring, in every block, makes the same accesses
def _grains(pattern: bytes, nbytes: int, alignment: int, grain: int, size: int) -> Array:
    offsets = np.frombuffer(pattern, np.int64)
    low, high = int(offsets.min()), int(offsets.max()) + nbytes
    if low < 0 or high > size:
        raise Fault(Kind.OVERRUN, f"it touches bytes {low} to {high} of {size} bytes of shared memory")
    if (misaligned := offsets[offsets % alignment != 0]).size:
        raise Fault(Kind.MISALIGNED, f"shared byte {misaligned[0]} is not at a multiple of {alignment}")
    return np.ravel(offsets[:, None] // grain + np.arange(cdiv(nbytes, grain)))


class SharedMemory:
    """For each `grain` bytes, which is the program's smallest access, it keeps the last write and each reader's read.

    Accesses take an array of offsets, and move the same number of bytes at each.
    """

    def __init__(self, history: History, base: int, nbytes: int, grain: int, readers: list[tuple[int, int]]) -> None:
        """A reader is a warp's first column and one of its streams."""
        self.history, self.base, self.nbytes, self.grain = history, base, nbytes, grain
        grains = cdiv(nbytes, grain)
        self._data = np.zeros((grains, grain), np.uint8)
        self.writes = np.zeros(grains, np.int32)
        self._reads = np.zeros((grains, len(readers)), np.int32)
        self._merges: Array | None = None  # as `_reads`, once there are any
        self._readers, columns = readers, [first + stream for first, stream in readers]
        self._columns = np.array(columns)
        self._reader = dict(zip(columns, self._reads.T, strict=True))

    def grains(self, offsets: Array, nbytes: int, alignment: int = 0) -> Array:
        """What an access touches. It must be aligned to its own size, unless `alignment` says otherwise."""
        return _grains(offsets.astype(np.int64).tobytes(), nbytes, alignment or nbytes, self.grain, self.nbytes)

    def reserve_barrier(self, offset: int) -> None:
        self.writes[self.grains(np.array([offset]), 8)] = races.BARRIER

    def read(self, grains: Array, clock: Clock, stream: int, event: int, may_be_unwritten: bool = False) -> Array:
        writes = self.writes.take(grains)
        if np.count_nonzero(writes) < len(writes) and not may_be_unwritten:
            raise Fault(Kind.UNWRITTEN_MEMORY, f"nothing has written shared byte {self._byte(grains, writes == 0)}")
        self._follow_writes(grains, writes, clock, stream != races.STEP, "reads")
        if self._merges is not None and (late := self._merges[grains] > clock.known.take(self._columns)).any():
            raise Fault(
                Kind.RACE,
                f"it reads shared byte {self._byte(grains, np.asarray(late.any(1)))}, which a merge may yet change",
            )
        self.note_read(grains, clock, stream, event)
        return self._data.take(grains, 0)

    def merge(self, grains: Array, clock: Clock, event: int) -> Array:
        """Merges need no order among themselves. Returns all the bytes, for it to change."""
        merges, self._merges = self._merges, None
        self.read(grains, clock, races.STEP, event)
        self._merges = np.zeros_like(self._reads) if merges is None else merges
        self._merges[grains, self._columns.tolist().index(clock.first + races.STEP)] = event
        return self._data.reshape(-1)

    def note_read(self, grains: Array, clock: Clock, stream: int, event: int) -> None:
        self._reader[clock.first + stream][grains] = event

    def write(self, grains: Array, data: Array, clock: Clock, event: int, by_tma: bool = False) -> None:
        self._follow_reads(grains, clock, by_tma)
        self._follow_writes(grains, self.writes.take(grains), clock, by_tma, "overwrites")
        data = data.reshape(-1, self.grain)
        self._data[grains], self.writes[grains] = data, event
        if np.count_nonzero(lost := self._data.take(grains, 0) != data):
            raise Fault(Kind.RACE, f"its lanes write different values to shared byte {self._byte(grains, lost.any(1))}")

    def _byte(self, grains: Array, chosen: Array) -> int:
        return int(grains[chosen][0]) * self.grain

    def _follow_writes(self, grains: Array, writes: Array, clock: Clock, asynchronous: bool, verb: str) -> None:
        if (late := self.history.unordered(writes, clock.known, asynchronous)) is None:
            return
        fact = f"it {verb} shared byte {self._byte(grains, writes == late)}"
        if late == races.BARRIER:
            raise Fault(Kind.OVERRUN, f"{fact}, which holds an mbarrier")
        write = self.history.events[late]
        if self.history.unordered(np.array([late]), clock.known) is None:
            raise Fault(Kind.MISSING_FENCE, f"{fact}, and no fence_async follows {write}")
        raise Fault(Kind.RACE, f"{fact}, which {write} may not have written yet")

    def _follow_reads(self, grains: Array, clock: Clock, by_tma: bool) -> None:
        late = self._reads.take(grains, 0) > clock.known.take(self._columns)
        if not np.count_nonzero(late):
            return
        position, reader = np.argwhere(late)[0]
        event, (first, stream) = self._reads[grains[position], reader], self._readers[reader]
        read = self.history.events[int(event)]
        fact = f"it overwrites shared byte {grains[position] * self.grain}, which {read} may still be reading"
        if read.overtaken:
            raise Fault(Kind.EARLY_RELEASE, f"{fact}: that warp arrived before any use of the values or fence_async")
        was_issued = clock.known[first + races.STEP] >= event
        raise Fault(Kind.EARLY_RELEASE if by_tma or (stream == races.MULTIPLY and was_issued) else Kind.RACE, fact)
