"""Instructions that move data between registers and memory, or between lanes, and are done when they return."""

from collections.abc import Callable

import numpy as np

from tilewright.core.dtypes import F32, I32, DType, register_type
from tilewright.core.integers import cdiv
from tilewright.interpret.memory import MERGES, NUMPY_TYPES
from tilewright.simulator import banks, races
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.machine import Warp
from tilewright.simulator.registers import Span
from tilewright.simulator.scalars import REGISTER_TYPES, Array, Value
from tilewright.simulator.table import CDNA4, CDNA5, NVIDIA, SINCE_HOPPER, instruction


def lane_bytes(warp: Warp, words: Value, type: DType, nbytes: int) -> Array:
    """The low `nbytes` of each lane's registers, as a row a lane."""
    rows = words.read() if isinstance(words, Span) else warp.each(words).astype(REGISTER_TYPES[type])[None]
    if rows.dtype != REGISTER_TYPES[type] or len(rows) != cdiv(nbytes, rows.itemsize):
        raise Fault(Kind.MALFORMED, f"it takes {nbytes} bytes as {type}, and was given {len(rows)} {rows.dtype}")
    return np.ascontiguousarray(rows.T).view(np.uint8)[:, :nbytes]


def as_words(data: Array, type: DType) -> Array:
    """The registers that hold a row of bytes a lane, zero-extended."""
    if data.shape[1] < 4:
        data = data.view(np.uint8 if data.shape[1] == 1 else np.uint16).astype(np.uint32)
    return np.asarray(data.view(REGISTER_TYPES[type]).T)


def aligned(addresses: Array, alignment: int) -> Array:
    if np.count_nonzero(addresses & alignment - 1):
        excess = (addresses % alignment).max()
        raise Fault(Kind.MISALIGNED, f"a global address is {excess} past a multiple of {alignment}")
    return addresses


@instruction()
def load_global(
    warp: Warp, address: Value, valid: Value, *, nbytes: int, type: DType, hint: str | bool = False
) -> Array:
    data = np.zeros((warp.lanes, nbytes), np.uint8)
    if np.count_nonzero(chosen := warp.each(valid).astype(bool)):
        addresses = aligned(warp.each(address)[chosen], nbytes)
        data[chosen] = warp.launch.memory.read(addresses, nbytes, warp.clock, warp.event(races.STEP))
    return as_words(data, type)


@instruction()
def prefetch_global(warp: Warp, address: Value, valid: Value) -> None:
    """It must stay within a tensor, as a load does."""
    load_global(warp, address, valid, nbytes=1, type=I32)


@instruction(loads="awaits")
def store_global(
    warp: Warp, address: Value, words: Value, valid: Value, *, nbytes: int, type: DType, hint: str | bool = False
) -> None:
    data = lane_bytes(warp, words, type, nbytes)
    if np.count_nonzero(chosen := warp.each(valid).astype(bool)):
        addresses = aligned(warp.each(address)[chosen], nbytes)
        warp.launch.memory.write(addresses, data[chosen], warp.clock, _global_store(warp))


def merge_rows(data: Array, offsets: Array, terms: Array, function: str, type: DType) -> None:
    """Merges each row of bytes of `terms` into those of `data` at that row of `offsets`, in turn."""
    _, first, target = np.unique(offsets[:, 0], return_index=True, return_inverse=True)
    totals = data[offsets[first]].view(NUMPY_TYPES[type])
    MERGES[function].at(totals, target, np.ascontiguousarray(terms).view(totals.dtype))
    data[offsets[first]] = totals.view(np.uint8)


def _merge_global(
    warp: Warp, address: Value, value: Value, valid: Value, function: str, type: DType, nbytes: int
) -> None:
    terms = lane_bytes(warp, value, register_type(type), nbytes)
    if np.count_nonzero(chosen := warp.each(valid).astype(bool)):
        addresses = aligned(warp.each(address)[chosen], nbytes)
        region, offsets = warp.launch.memory.access("merges", addresses, nbytes, warp.clock, _global_store(warp))
        merge_rows(region.data, offsets, terms[chosen], function, type)


@instruction(loads="awaits")
def merge_global(warp: Warp, address: Value, value: Value, valid: Value, *, function: str, type: DType) -> None:
    _merge_global(warp, address, value, valid, function, type, type.bits // 8)


@instruction(loads="awaits", on=SINCE_HOPPER)
def add_global(warp: Warp, address: Value, words: Value, valid: Value, *, nbytes: int, type: DType) -> None:
    _merge_global(warp, address, words, valid, "add", type, nbytes)


@instruction(loads="awaits")
def merge_shared(warp: Warp, address: Value, value: Value, valid: Value, *, function: str, type: DType) -> None:
    shared, terms = warp.block.shared, lane_bytes(warp, value, type, nbytes := type.bits // 8)
    if np.count_nonzero(chosen := warp.each(valid).astype(bool)):
        offsets = warp.each(address)[chosen] - shared.base
        data = shared.merge(shared.grains(offsets, nbytes), warp.clock, warp.event(races.STEP))
        merge_rows(data, offsets[:, None] + np.arange(nbytes), terms[chosen], function, type)


def _global_store(warp: Warp) -> int:
    """No instruction of the thread IR makes a global store visible to TMA within its own launch."""
    return warp.event_in(warp.clock.first + races.GLOBAL, races.NEVER)


@instruction("all")
def shuffle_xor(warp: Warp, value: Value, mask: Value, *, type: DType) -> Array:
    return shuffle(warp, value, np.arange(warp.lanes) ^ mask, type=type)


@instruction("all")
def shuffle(warp: Warp, value: Value, lane: Value, *, type: DType) -> Array:
    source = warp.each(lane)
    if (missing := source[(source < 0) | (source >= warp.lanes)]).size:
        raise Fault(Kind.OVERRUN, f"a warp of {warp.lanes} has no lane {missing[0]}")
    return np.asarray(warp.each(value).astype(REGISTER_TYPES[type])[None, source])


def _shared_grains(warp: Warp, addresses: Array, nbytes: int, is_load: bool) -> Array:
    offsets, launch = addresses - warp.block.shared.base, warp.launch
    grains = warp.block.shared.grains(offsets, nbytes)
    if count := banks.conflicts(launch.target.name, offsets, nbytes, is_load):
        launch.report.instruction_conflicts[warp.site.location, warp.site.name] += count
    return grains


def _load(warp: Warp, addresses: Array, nbytes: int) -> Array:
    grains = _shared_grains(warp, addresses, nbytes, is_load=True)
    warp.start_load(grains)
    return warp.block.shared.read(grains, warp.clock, races.STEP, warp.event(races.STEP)).reshape(-1, nbytes)


def _store(warp: Warp, addresses: Array, data: Array) -> None:
    grains = _shared_grains(warp, addresses, data.shape[1], is_load=False)
    warp.block.shared.write(grains, data, warp.clock, warp.event(races.STORE, races.FENCED))


@instruction(loads="starts")
def load_shared(warp: Warp, address: Value, *, nbytes: int, type: DType) -> Array:
    return as_words(_load(warp, warp.each(address), nbytes), type)


@instruction(loads="awaits")
def store_shared(warp: Warp, address: Value, words: Value, *, nbytes: int, type: DType) -> None:
    data, addresses = lane_bytes(warp, words, type, nbytes), warp.each(address)
    if type == F32 and np.isnan(data.view(np.float32)).any():  # lanes that summed in another order may hold another NaN
        _, first, same = np.unique(addresses, return_index=True, return_inverse=True)
        own, firsts = data.view(np.float32), data[first[same]].view(np.float32)
        data = np.where(np.isnan(own) & np.isnan(firsts), firsts, own).view(np.uint8)
    _store(warp, addresses, data)


# Lane 8i + r gives the address of row r of matrix i, which is 8 x 8 of 16 bits. Register i of lane l holds that
# matrix's row l // 4 at columns 2 * (l % 4) and the next; or, transposed, that column at those rows.


@instruction("all", loads="starts", on=NVIDIA)
def load_matrix(warp: Warp, address: Value, *, count: int, transposed: bool) -> Array:
    matrices = _load(warp, warp.each(address)[: 8 * count], 16).view(np.uint16).reshape(count, 8, 8)
    return np.ascontiguousarray(matrices.mT if transposed else matrices).view(np.int32).reshape(count, 32)


@instruction("all", loads="awaits", on=SINCE_HOPPER)
def store_matrix(warp: Warp, address: Value, words: Value, *, count: int, transposed: bool) -> None:
    rows = np.ascontiguousarray(lane_bytes(warp, words, I32, 4 * count).view(np.int32).T)
    matrices = rows.view(np.uint16).reshape(count, 8, 8)
    data = np.ascontiguousarray(matrices.mT if transposed else matrices).view(np.uint8)
    _store(warp, warp.each(address)[: 8 * count], data.reshape(-1, 16))


# By chip, bits and bytes: the lane whose address gives element e of lane l. There it is element l % (elements a lane).
_TRANSPOSES: dict[tuple[str, int, int], Callable[[Value, Value], Value]] = {
    ("gfx950", 16, 8): lambda lane, e: lane // 16 * 16 + 4 * e + lane // 4 % 4,  # ds_read_b64_tr_b16
    ("gfx950", 8, 8): lambda lane, e: lane // 16 * 16 + 2 * e + lane // 8 % 2,  # ds_read_b64_tr_b8
    ("gfx1250", 16, 16): lambda lane, e: lane // 8 * 8 + e,  # ds_load_tr16_b128
    ("gfx1250", 8, 8): lambda lane, e: lane // 16 * 16 + lane // 8 % 2 * 4 + e % 4 + e // 4 * 8,  # ds_load_tr8_b64
}


@instruction("all", loads="starts", on=CDNA4 + CDNA5)
def load_transposed(warp: Warp, address: Value, *, bits: int, nbytes: int) -> Array:
    if not (source := _TRANSPOSES.get((arch := warp.launch.target.name, bits, nbytes))):
        raise Fault(Kind.MALFORMED, f"{arch} can't transpose {nbytes} bytes of {bits}-bit elements")
    vectors = _load(warp, warp.each(address), nbytes).view(f"u{bits // 8}")
    lane, e = np.indices(vectors.shape)
    return as_words(vectors[source(lane, e), lane % vectors.shape[1]].view(np.uint8), I32)
