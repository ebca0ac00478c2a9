"""Global memory: the caller's tensors, changed in place, and the workspaces.

Each group of overlapping tensors is a region, far from every other, so that no overrun lands in a neighbour. Addresses
keep their true alignment. A load may touch anything between a region's first and last byte; a store, only elements.
"""

import ctypes
from collections.abc import Mapping

import numpy as np
import torch

from tilewright.core.index import Var
from tilewright.language.binding import span
from tilewright.simulator import races
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.races import Clock, History
from tilewright.simulator.scalars import Array

_REGION_BITS = 44
_ORIGIN = 1 << _REGION_BITS - 1  # within a region's addresses, so that one just below it still names it
_CONFLICTS = {"reads": ("writes", "merges"), "merges": ("writes", "reads"), "writes": ("writes", "merges", "reads")}


def _own_bytes(tensors: list[torch.Tensor], start: int) -> Array | None:
    """The sorted offsets of the tensors' bytes, or None if they leave no gap."""
    if all(t.permute(sorted(range(t.ndim), key=t.stride, reverse=True)).is_contiguous() for t in tensors):
        return None
    found = []
    for tensor in tensors:
        offsets = np.arange(tensor.element_size()) + (tensor.data_ptr() - start)
        for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
            offsets = np.add.outer(np.arange(extent if stride else 1) * stride * tensor.element_size(), offsets)
        found.append(offsets.ravel())
    return np.unique(np.concatenate(found))


class Region:
    def __init__(self, name: str, base: int, data: Array, own: Array | None, scratch: bool) -> None:
        self.name, self.base, self.data, self.own, self.scratch = name, base, data, own, scratch
        self.latest: dict[str, int] = {}  # of all its bytes' events
        self._events: dict[str, Array] = {}

    def slots(self, offsets: Array, verb: str) -> Array:
        """Where the events of these bytes are kept. Gaps between elements have no place, however wide they are."""
        if self.own is None:
            return offsets
        slots = np.searchsorted(self.own, offsets)
        inside = self.own.take(slots) == offsets
        if verb != "reads" and not inside.all():
            raise Fault(Kind.OVERRUN, f"it {verb} byte {offsets[~inside][0]} of {self.name}, between its elements")
        return np.compress(inside, slots)

    def events(self, verb: str, slots: Array) -> Array:
        return self._events[verb].take(slots, 1).ravel() if verb in self._events else np.zeros(1, np.int32)

    def note(self, verb: str, slots: Array, event: int, launch_start: int) -> None:
        """Keeps the last event and, of those that don't exclude one another, the launch's first as well."""
        if verb not in self._events:
            size = len(self.data if self.own is None else self.own)
            self._events[verb] = np.zeros((1 if verb == "writes" else 2, size), np.int32)
        last, *first = self._events[verb]
        last[slots] = self.latest[verb] = event
        for row in first:
            row[slots[row.take(slots) < launch_start]] = event


class GlobalMemory:
    def __init__(self, history: History, tensors: Mapping[Var, torch.Tensor]) -> None:
        self.history = history
        self.addresses: dict[Var, int] = {}
        self._regions: list[Region] = []
        # Events before `_settled` are complete. Those from there to `_launch_start` need wait_for_predecessor.
        self._settled = self._settled_next = self._launch_start = self._cluster_start = 0
        group: dict[Var, torch.Tensor] = {}
        end = 0
        for pointer, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
            if group and tensor.data_ptr() >= end:
                self._map(group, end)
                group = {}
            group[pointer], end = tensor, max(end, tensor.data_ptr() + span(tensor))
        if group:
            self._map(group, end)

    def _map(self, group: dict[Var, torch.Tensor], end: int) -> None:
        start = min(tensor.data_ptr() for tensor in group.values())
        data = np.asarray((ctypes.c_uint8 * (end - start)).from_address(start))
        base = self._next_base() + start % 256
        name = " and ".join(pointer.name for pointer in group)
        self._regions.append(Region(name, base, data, _own_bytes(list(group.values()), start), scratch=False))
        self.addresses |= {pointer: base + tensor.data_ptr() - start for pointer, tensor in group.items()}

    def _next_base(self) -> int:
        return (len(self._regions) + 1 << _REGION_BITS) + _ORIGIN

    def allocate(self, pointer: Var, nbytes: int) -> int:
        base = self._next_base()
        self._regions.append(Region(pointer.name, base, np.full(nbytes, 0xFF, np.uint8), None, scratch=True))
        return base

    def start_launch(self, overlap: bool) -> None:
        self._launch_start = self.history.last + 1
        self._settled = self._settled_next = self._settled_next if overlap else self._launch_start

    def hold_successor(self) -> None:
        """The next launch can't start until the one before this has ended."""
        self._settled_next = self._launch_start

    def start_cluster(self) -> None:
        self._cluster_start = self.history.last + 1

    def read(self, addresses: Array, nbytes: int, clock: Clock, event: int, by_tma: bool = False) -> Array:
        """`nbytes` from each address."""
        region, offsets = self.access("reads", addresses, nbytes, clock, event, by_tma)
        return region.data.take(offsets)

    def write(self, addresses: Array, data: Array, clock: Clock, event: int, by_tma: bool = False) -> None:
        region, offsets = self.access("writes", addresses, data.shape[1], clock, event, by_tma)
        region.data[offsets] = data
        if (lost := region.data.take(offsets) != data).any():
            raise Fault(Kind.RACE, f"its lanes write different values to byte {offsets[lost][0]} of {region.name}")

    def access(
        self, verb: str, addresses: Array, nbytes: int, clock: Clock, event: int, by_tma: bool = False
    ) -> tuple[Region, Array]:
        """Checks and records an access. Returns its region, and a row of offsets for each address."""
        low, high = int(addresses.min()), int(addresses.max()) + nbytes
        if not 0 < low >> _REGION_BITS <= len(self._regions):
            raise Fault(Kind.OVERRUN, f"it {verb} address {low:#x}, which is near no tensor")
        region = self._regions[(low >> _REGION_BITS) - 1]
        if low < region.base or high > region.base + len(region.data):
            touched = f"bytes {low - region.base} to {high - region.base}"
            raise Fault(Kind.OVERRUN, f"it {verb} {touched} of {region.name}, which has {len(region.data)}")
        offsets = (addresses - region.base)[:, None] + np.arange(nbytes)
        slots = region.slots(offsets.ravel(), verb)
        if region.scratch and verb != "writes" and not region.events("writes", slots).all():
            raise Fault(Kind.UNWRITTEN_MEMORY, f"it {verb} bytes of {region.name} from {low - region.base} on")
        settled = self._launch_start if clock.known[races.PREDECESSOR] else self._settled
        for other in _CONFLICTS[verb]:
            if region.latest.get(other, 0) >= settled:
                events = region.events(other, slots)
                self._follow(events[events >= settled], clock, by_tma, f"it {verb} bytes of {region.name}", other)
        region.note(verb, slots, event, self._launch_start)
        return region, offsets

    def _follow(self, events: Array, clock: Clock, by_tma: bool, fact: str, other: str) -> None:
        if not len(events):
            return
        if (first := int(events.min())) < self._launch_start:
            earlier = self.history.events.get(first, "the launch before")
            raise Fault(Kind.RACE, f"{fact} that {earlier} {other}, and no wait_for_predecessor comes first")
        late = first if first < self._cluster_start else self.history.unordered(events, clock.known, by_tma)
        if late is not None:
            raise Fault(Kind.RACE, f"{fact} that {self.history.events[late]} {other}, in no fixed order")
