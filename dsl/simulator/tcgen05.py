"""Blackwell's instructions on tensor memory.

A multiply or a copy acts at once, but nobody's clock covers it, not even its own warp's, until they have waited for the
barrier of a later commit. In a pair, the first block's act on the memories of both.
"""

from collections.abc import Iterator

import numpy as np

from tilewright.core.dtypes import E2M1
from tilewright.core.integers import cdiv
from tilewright.simulator import descriptors, races
from tilewright.simulator.barriers import find_barrier
from tilewright.simulator.descriptors import TCGEN05_MARK, Multiply, SharedOperand, matrix, matrix_grains
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.machine import Block, Wait, Warp
from tilewright.simulator.scalars import Array, Value, elements
from tilewright.simulator.table import BLACKWELL, instruction
from tilewright.simulator.tensor_memory import COLUMNS, LANES, TensorMemory, follow


def _blocks(warp: Warp, pair: bool) -> list[Block]:
    return warp.block.cluster.pair() if pair else [warp.block]


def _memories(warp: Warp, pair: bool) -> list[TensorMemory]:
    """A pair's memories are taken together, so it is enough to know of the block's own."""
    memories = [block.tensor for block in _blocks(warp, pair) if block.tensor]
    if len(memories) <= pair or not (own := warp.block.tensor) or not own.is_known_to(warp):
        raise Fault(Kind.TENSOR_MEMORY, "it may come before the tmem_alloc")
    return memories


@instruction("all", on=BLACKWELL)
def tmem_alloc(warp: Warp, address: Value, *, columns: int, pair: bool) -> Iterator[Wait]:
    block, blocks = warp.block, _blocks(warp, pair)
    if columns not in (32, 64, 128, 256, 512):
        raise Fault(Kind.TENSOR_MEMORY, f"{columns} columns are no power of two from 32 to 512")
    if block.tensor:
        raise Fault(Kind.TENSOR_MEMORY, f"{block.tensor.owner.name} has made the block's one allocation")
    for peer in blocks:
        if not any(warp.clock.known[other.clock.first + races.STEP] for other in peer.warps):
            raise Fault(Kind.TENSOR_MEMORY, f"block {peer.index} may not have started: the pair must meet first")
    block.tensor = TensorMemory(warp, columns)
    yield Wait(lambda: all(peer.tensor for peer in blocks), lambda: "the tmem_alloc of the pair's other block")
    if any(memory.columns != columns for memory in _memories(warp, pair)):
        raise Fault(Kind.TENSOR_MEMORY, "the blocks of a pair take different numbers of columns")
    grains = block.shared.grains(np.array([warp.uniform(address) - block.shared.base]), 4)
    base = np.array([block.tensor.base], np.int32).view(np.uint8)
    block.shared.write(grains, base, warp.clock, warp.event(races.STORE, races.FENCED))


@instruction("all", loads="awaits", on=BLACKWELL)
def tmem_free(warp: Warp, base: Value, *, columns: int, pair: bool) -> Iterator[Wait]:
    memories, history = _memories(warp, pair), warp.clock.history
    own = warp.block.tensor
    if not own or own.is_freed or own.owner is not warp:
        raise Fault(Kind.TENSOR_MEMORY, "only the warp that took the memory may free it, and only once")
    if (columns, base := warp.uniform(base)) != (own.columns, own.base):
        fact = f"it frees {columns} columns from {base}, and took {own.columns} from {own.base}"
        raise Fault(Kind.TENSOR_MEMORY, fact)
    own.is_freed = True
    yield Wait(lambda: all(memory.is_freed for memory in memories), lambda: "the tmem_free of the pair's other block")
    for memory in memories:
        if (late := history.unordered(memory.events(slice(COLUMNS)), warp.clock.known)) is not None:
            raise Fault(Kind.RACE, f"it frees tensor memory, and {history.events[late]} may not have ended")


@instruction("all", loads="awaits", is_late=True, on=BLACKWELL)
def tmem_load(warp: Warp, address: Value, *, count: int) -> Array:
    """Register 4j + 2r + e of thread l is lane 8r + l // 4, column 8j + 2 * (l % 4) + e."""
    (memory,), (lane, first) = _memories(warp, pair=False), divmod(warp.uniform(address), 1 << 16)
    if count not in (1, 2, 4, 8, 16, 32):
        raise Fault(Kind.MALFORMED, f"its count of {count} is no power of two up to 32")
    if lane not in (own := warp.index % 4 * 32, own + 16):
        raise Fault(Kind.TENSOR_MEMORY, f"it loads from lane {lane} on, and this warp may from {own} or {own + 16}")
    warp.results.issued = warp.event(races.TMEM_LOAD, races.TMEM_FENCED)
    columns = memory.read(warp, first, 8 * count, races.TMEM_LOAD, warp.results.issued)
    acc = memory.take("the accumulators", slice(lane, lane + 16), columns).view(np.float32)
    return acc.reshape(2, 8, count, 4, 2).transpose(2, 0, 4, 1, 3).reshape(4 * count, 32)


@instruction("all", on=BLACKWELL)
def tmem_wait(warp: Warp) -> None:
    warp.results.commit()
    warp.results.wait(0)


@instruction(on=BLACKWELL)
def tcgen05_fence(warp: Warp, *, after: bool) -> None:
    """It serves only the lanes that run it."""
    if after:
        warp.fenced_clocks[warp.elected] = warp.fenced_clocks[True] = warp.clock.known.copy()
    elif not warp.elected:
        warp.clock.complete(races.TMEM_FENCED, warp.results.completed)


def _issue(warp: Warp, pair: bool, blocks: list[Block]) -> int:
    """The event of something that these blocks must outlive."""
    if pair and warp.block is not warp.block.cluster.pair()[0]:
        raise Fault(Kind.TENSOR_MEMORY, "only the first block of a pair may issue it")
    event = warp.event(races.MULTIPLY)
    for block in blocks:
        block.visit(warp.clock.first + races.MULTIPLY, event)
    return event


def _column(address: int, alignment: int, what: str) -> int:
    if address >> 16 or address % alignment:
        place = f"lane {address >> 16}, column {address & 0xFFFF}"
        raise Fault(Kind.MISALIGNED, f"{what} start at {place}, not at lane 0 and a multiple of {alignment}")
    return address


def _read_shared(warp: Warp, block: Block, grains: Array, event: int, may_be_unwritten: bool = False) -> Array:
    data = block.shared.read(grains, warp.clock, races.MULTIPLY, event, may_be_unwritten)
    follow(warp, block.shared.writes[grains], "it reads shared memory")
    return data


@instruction("one", loads="awaits", on=BLACKWELL)
def tmem_copy(warp: Warp, address: Value, descriptor: Value, *, pair: bool) -> None:
    """Row r of 32, with 16 bytes, goes to lanes r, r + 32, r + 64 and r + 96. What wasn't written stays so."""
    blocks, first = _blocks(warp, pair), _column(warp.uniform(address), 4, "the scales")
    event = _issue(warp, pair, blocks)
    for block, memory in zip(blocks, _memories(warp, pair), strict=True):
        grains = matrix_grains(block.shared, warp.uniform(descriptor), TCGEN05_MARK, range(32), 16)
        data = _read_shared(warp, block, grains, event, may_be_unwritten=True)
        is_written = (block.shared.writes[grains] != races.UNWRITTEN).repeat(block.shared.grain)
        columns = memory.write(warp, first, 4, event)
        memory.data[:, columns] = np.tile(data.ravel(), 4).reshape(LANES, 4, 4)
        memory.is_written[:, columns] = np.tile(is_written, 4).reshape(LANES, 4, 4)


def _operand(warp: Warp, block: Block, descriptor: Value, rows: int, form: SharedOperand, event: int) -> Array:
    transposed_bytes = form.transposed * form.dtype.bits // 8
    grains = matrix_grains(block.shared, warp.uniform(descriptor), TCGEN05_MARK, range(rows), 32, transposed_bytes)
    return matrix(_read_shared(warp, block, grains, event), form.dtype, form.transposed)


def _scaled(
    warp: Warp, memory: TensorMemory, codes: Array, address: Value, form: Multiply, side: str, block: int, event: int
) -> Array:
    """Row i's scales lie in lane i % 32 of column i // 32. An address may repeat their id in its top two bits."""
    assert form.scale
    address, row, first_byte = warp.uniform(address) % 2**32, np.arange(len(codes)), getattr(form, side).scale_id
    address -= first_byte << 30 if address >> 30 == first_byte else 0
    what = f"the scales of {side}"
    first = _column(address, 4 if side == "a" else 2, what)
    memory.read(warp, first, cdiv(len(row), 32), races.MULTIPLY, event)
    scales = memory.take(what, row % 32, first + row // 32, slice(first_byte, first_byte + codes.shape[1] // block))
    return np.asarray(codes * elements(scales, form.scale).repeat(block, 1))


@instruction("one", loads="awaits", on=BLACKWELL)
def tcgen05_mma(warp: Warp, *inputs: Value, kind: str, block: int, pair: bool) -> None:
    """Element (m, n) lies at lane m, column n. Each block of a pair has 128 rows of a and of acc, and half of b."""
    acc, a, b, bits, adds, *scales = inputs
    form, blocks = descriptors.decode_multiply(warp.uniform(bits), kind, block, pair), _blocks(warp, pair)
    if len(scales) != (2 if block else 0):
        raise Fault(Kind.MALFORMED, f"kind {kind} doesn't take {len(scales)} addresses of scales")
    if form.m != LANES * len(blocks) or (kind.endswith("f8f6f4") and E2M1 in (form.a.dtype, form.b.dtype)):
        raise Fault(Kind.MALFORMED, "the simulator knows only 128 rows a block, and FP4 only where it is packed")
    first, event = _column(warp.uniform(acc), 4, "the accumulators"), _issue(warp, pair, blocks)
    memories = _memories(warp, pair)
    codes = np.concatenate([_operand(warp, holder, b, form.n // len(blocks), form.b, event) for holder in blocks])
    for holder, memory in zip(blocks, memories, strict=True):
        left, right = _operand(warp, holder, a, LANES, form.a, event), codes
        if scales:
            left = _scaled(warp, memory, left, scales[0], form, "a", block, event)
            right = _scaled(warp, memory, right, scales[1], form, "b", block, event)
        columns, total = memory.write(warp, first, form.n, event), left @ right.T
        total, dtype = (total.astype(np.int32), np.int32) if kind == "i8" else (total, np.float32)
        if warp.uniform(adds):
            total += memory.take("the accumulators", slice(LANES), columns).view(dtype)[..., 0]
        memory.data[:, columns].view(dtype)[..., 0], memory.is_written[:, columns] = total, True


@instruction("one", on=BLACKWELL)
def tcgen05_commit(warp: Warp, barrier: Value, *, blocks: int, pair: bool) -> None:
    """A lane's commits arrive in order. They publish none of its stores."""
    receivers = warp.block.receivers(blocks)
    event = _issue(warp, pair, receivers)
    clock = warp.clock.release(relaxed=True)
    clock[warp.clock.first + races.MULTIPLY] = event
    for block in receivers:
        find_barrier(warp, barrier, block).count(warp, clock, 1, 0)
    warp.overtake_loads()
