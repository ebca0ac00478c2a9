"""NVIDIA's asynchronous copies: TMA, cp.async, and stores to another block of the cluster."""

import math
from collections.abc import Mapping

import numpy as np

from tilewright.core.dtypes import F32
from tilewright.core.index import Var, evaluate
from tilewright.core.integers import round_up
from tilewright.ir import thread
from tilewright.simulator import races
from tilewright.simulator.accesses import aligned, lane_bytes, merge_rows
from tilewright.simulator.barriers import find_barrier
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.machine import Warp
from tilewright.simulator.scalars import Array, Value
from tilewright.simulator.table import BLACKWELL, NVIDIA, SINCE_HOPPER, instruction


def swizzle(addresses: Array, span: int) -> Array:
    """TMA's and wgmma's pattern. It acts on absolute addresses, wherever a tile starts."""
    return np.asarray(addresses ^ (addresses >> 7 & span // 16 - 1) << 4)


class TensorMap:
    """A tensor map as the driver would encode it, or refuse to. The innermost dimension is counted in bytes."""

    def __init__(self, source: thread.TensorMap, values: Mapping[Var, Value]) -> None:
        self.name, self.element_bytes, self.span = source.name, source.element_bytes, source.swizzle
        self.floats = source.floats
        self.base = evaluate(source.pointer, values)
        self.extents = [evaluate(extent, values) for extent in source.extents]
        self.strides = strides = [evaluate(stride, values) for stride in source.strides]
        self.box = list(source.box)
        row = self.box[0] * self.element_bytes
        fills_swizzle = self.span in (32, 64, 128) and row == self.span
        rules = {
            "have 1 to 5 dimensions": 1 <= len(self.box) == len(self.extents) == len(self.strides) + 1 <= 5,
            "have elements of 1, 2, 4 or 8 bytes": self.element_bytes in (1, 2, 4, 8),
            "start at a multiple of 16 bytes": self.base % 16 == 0,
            "have strides that are multiples of 16 below 2^40": all(0 <= s < 2**40 and s % 16 == 0 for s in strides),
            "have extents from 1 to 2^32": all(1 <= extent <= 2**32 for extent in self.extents),
            "have box extents from 1 to 256": all(1 <= extent <= 256 for extent in self.box),
            "have a box whose rows are a multiple of 16 bytes": row % 16 == 0,
            "have no swizzle, or one of 32, 64 or 128 bytes that the box's rows fill": self.span == 16 or fills_swizzle,
        }
        for rule, holds in rules.items():
            if not holds:
                shape = f"extents {self.extents}, strides {self.strides}, box {self.box}, swizzle {self.span}"
                raise Fault(Kind.TENSOR_MAP, f"{self.name} ({shape}) must {rule}")
        self.box[0] = row
        self.extents[0] *= self.element_bytes
        self.nbytes = math.prod(self.box)

    def clip(self, origin: list[int], granule: int) -> tuple[Array, Array, slice]:
        """What of a box is in range: its rows' addresses, which rows they are, and which bytes of each.

        The tensor's rows count as reaching the next multiple of `granule` bytes.
        """
        x = origin[0] * self.element_bytes
        if x % 16:
            raise Fault(Kind.MISALIGNED, f"the box starts at byte {x} of a row of {self.name}, not a multiple of 16")
        start, stop = max(-x, 0), min(round_up(self.extents[0], granule) - x, self.box[0])
        addresses, inside = np.array([self.base + x + start]), np.array([start < stop])
        for first, count, extent, stride in zip(origin[1:], self.box[1:], self.extents[1:], self.strides, strict=True):
            indices = np.arange(first, first + count)
            addresses = np.add.outer(indices * stride, addresses).ravel()
            inside = np.logical_and.outer((indices >= 0) & (indices < extent), inside).ravel()
        return addresses[inside], inside, slice(start, stop)


def _find_map(warp: Warp, handle: Value, *ranks: int) -> TensorMap:
    if (found := warp.launch.maps.get(warp.uniform(handle))) is None:
        raise Fault(Kind.TENSOR_MAP, "its operand is no tensor map")
    if any(rank != len(found.box) for rank in ranks):
        raise Fault(Kind.TENSOR_MAP, f"{found.name} has {len(found.box)} dimensions")
    return found


def _box_grains(warp: Warp, address: Value, tensor: TensorMap) -> Array:
    shared, start = warp.block.shared, warp.uniform(address)
    shared.grains(np.array([start - shared.base]), 16, alignment=128)
    return shared.grains(swizzle(np.arange(start, start + tensor.nbytes, 16), tensor.span) - shared.base, 16)


@instruction(on=SINCE_HOPPER)
def tma_prefetch(warp: Warp, handle: Value) -> None:
    _find_map(warp, handle)


@instruction("one", on=SINCE_HOPPER)
def tma_load(
    warp: Warp, start: Value, handle: Value, barrier: Value, *at: Value, rank: int, blocks: int, pair: bool = False
) -> None:
    tensor = _find_map(warp, handle, rank, len(at))
    grains = _box_grains(warp, start, tensor)
    addresses, rows, columns = tensor.clip([warp.uniform(x) for x in at], 1)
    data = np.zeros((len(rows), tensor.box[0]), np.uint8)
    receivers = warp.block.receivers(blocks)
    if pair and warp.launch.target.name not in BLACKWELL:
        raise Fault(Kind.MALFORMED, f"{warp.launch.target.name} has no pairs")
    counters = [find_barrier(warp, barrier, block.cluster.pair()[0] if pair else block) for block in receivers]
    events = [counter.start_copy(warp, tensor.nbytes) for counter in counters]
    if len(addresses):
        width = columns.stop - columns.start
        data[rows, columns] = warp.launch.memory.read(addresses, width, warp.clock, events[0], by_tma=True)
    for block, counter, event in zip(receivers, counters, events, strict=True):
        block.visit(counter.column, event)
        block.shared.write(grains, data, warp.clock, event, by_tma=True)


def _drained(warp: Warp, tensor: TensorMap, source: Value, at: tuple[Value, ...]) -> tuple[Array, Array, int]:
    """The addresses of a box's rows that are in range, their bytes, and the event of writing them."""
    if min(origin := [warp.uniform(x) for x in at]) < 0:
        raise Fault(Kind.OVERRUN, f"a store can't start at the negative coordinates {origin}")
    reading = warp.issue(warp.drains)
    data = warp.block.shared.read(_box_grains(warp, source, tensor), warp.clock, races.DRAIN, reading)
    addresses, rows, columns = tensor.clip(origin, 16)
    # tma_store_wait covers the reading alone: the writing is known to be over only when the launch is.
    return addresses, data.reshape(len(rows), -1)[rows, columns], warp.event_in(races.NEVER, races.NEVER)


@instruction("one", on=SINCE_HOPPER)
def tma_store(warp: Warp, handle: Value, source: Value, *at: Value, rank: int) -> None:
    addresses, data, event = _drained(warp, _find_map(warp, handle, rank, len(at)), source, at)
    if len(addresses):
        warp.launch.memory.write(addresses, data, warp.clock, event, by_tma=True)


@instruction("one", on=SINCE_HOPPER)
def tma_add(warp: Warp, handle: Value, source: Value, *at: Value, rank: int) -> None:
    tensor = _find_map(warp, handle, rank, len(at))
    if not tensor.floats:
        raise Fault(Kind.TENSOR_MAP, f"{tensor.name} has no floats to add")
    addresses, data, event = _drained(warp, tensor, source, at)
    if len(addresses):
        region, offsets = warp.launch.memory.access("merges", addresses, data.shape[1], warp.clock, event, by_tma=True)
        merge_rows(region.data, offsets, data, "add", tensor.floats)


@instruction("all", on=NVIDIA)
def copy_async(warp: Warp, destination: Value, address: Value, valid: Value, active: Value, *, nbytes: int) -> None:
    shared, lanes = warp.block.shared, warp.each(active).astype(bool)
    event = warp.copies.issued = warp.event(races.COPY, races.COPY_FENCED)
    data = np.zeros((warp.lanes, nbytes), np.uint8)
    if np.count_nonzero(chosen := lanes & warp.each(valid).astype(bool)):
        data[chosen] = warp.launch.memory.read(aligned(warp.each(address)[chosen], nbytes), nbytes, warp.clock, event)
    if np.count_nonzero(lanes):
        shared.write(shared.grains(warp.each(destination)[lanes] - shared.base, nbytes), data[lanes], warp.clock, event)


@instruction("all", on=NVIDIA)
def copy_commit(warp: Warp) -> None:
    warp.copies.commit()


@instruction("all", on=SINCE_HOPPER)
def copy_arrive(warp: Warp, barrier: Value) -> None:
    clock = warp.clock.release(relaxed=True)
    clock[warp.clock.first + races.COPY] = warp.copies.issued
    find_barrier(warp, barrier, warp.block).count(warp, clock, warp.lanes, 0)


@instruction(on=SINCE_HOPPER)
def tma_store_wait(warp: Warp, *, pending: int) -> None:
    warp.drains.wait(pending)


@instruction(loads="awaits", on=SINCE_HOPPER)
def st_async(warp: Warp, address: Value, barrier: Value, rank: Value, values: Value) -> None:
    block, data = warp.block.cluster.block(warp.uniform(rank)), lane_bytes(warp, values, F32, 16)
    grains = block.shared.grains(warp.each(address) - warp.block.shared.base, 16)
    block.shared.write(grains, data, warp.clock, find_barrier(warp, barrier, block).start_copy(warp, data.size))
