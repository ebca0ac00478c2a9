"""Fits the swizzle or the padding of each asynchronously loaded tile to the way in which the threads go through it.

Where only threads touch a tile, any pattern will do. The standard one suits lanes that read 16 bytes of neighbouring
rows, and stays unless another has fewer bank conflicts.

Lanes that are served together differ in a few bits of their addresses, and conflict where they differ only in bits
above a row of banks. So those bits take turns, each at being XORed into the low bits that best part the lanes seen so
far.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache, partial
from itertools import combinations
from typing import NamedTuple

from tilewright.analysis.boxes import paddings
from tilewright.analysis.vectors import in_memory_order, matrix_rows, transposing_load
from tilewright.core.index import expr
from tilewright.core.layouts import BIT, LANE, REG, Layout, SharedLayout
from tilewright.ir.launch import Launch
from tilewright.ir.planned_ops import AsyncLoad, ClearEdge, LocalLoad, View, readers_of
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan
from tilewright.targets import Target

_WORD = 4  # bytes
_POWERS = [2**i for i in range(20)]


class _Access(NamedTuple):
    """Of the lanes that are served with the first, in the dense tile."""

    offsets: tuple[int, ...]
    nbytes: int
    row_bytes: int  # of the banks


def choose_swizzles(launch: Launch, plan: Plan) -> None:
    target, users = plan.target, launch.body.users()
    for load in (op for op in launch.body.find(AsyncLoad) if not op.box.engine.fixes_swizzle):
        box, reads = load.box, [op for op in readers_of(load.result, users) if isinstance(op, LocalLoad)]
        accesses = tuple(_access(load, op.operands[0], op.result.register_layout, target, is_load=True) for op in reads)
        accesses += (_access(load, load.result, box.held, target, is_load=False),) if box.held else ()
        best = replace(box.layout, bits=Layout())  # axes would keep equal searches apart
        if target.pads_rows:
            others = (replace(best, padded_every=every) for every in paddings(load, box))
            best = min([best, *others], key=partial(_conflicts, accesses))
        else:
            is_cleared = any(isinstance(op, ClearEdge) for op in users[load.result])
            least = max([ClearEdge.chunk_bytes if is_cleared else _WORD, *(access.nbytes for access in accesses)])
            best = _swizzled(best, accesses, least if box.held else max(least, box.chunk_bytes))
            if box.engine.passes_registers and not box.held and least < box.chunk_bytes:
                lanes, row_bytes = target.served_together(least, is_load=False)
                pieces = _Access(tuple(lane * box.chunk_bytes for lane in lanes), least, row_bytes)
                best = _swizzled(best, (*accesses, pieces), least) if _conflicts(accesses, best) else best
        for tile in load.result, *(op.result for op in users[load.result] if isinstance(op, View)):
            tile.layout = replace(best, bits=tile.shared_layout.bits)
        load.box = replace(box, layout=load.result.shared_layout)


def _access(op: AsyncLoad, tile: Value, layout: Layout, target: Target, *, is_load: bool) -> _Access:
    memory, bits, layout = tile.shared_layout.bits, op.result.dtype.bits, layout.coarsen(op.constancy)
    if is_load and target.loads_matrices and (rows := matrix_rows(layout, memory, bits)):
        return _Access(tuple(memory.index(BIT, rows[0].coordinates(lane=i)).low // 8 for i in range(8)), 16, 128)
    load = transposing_load(layout, memory, bits, target) if is_load else None
    nbytes = max(1, (load.width if load else in_memory_order(layout, memory, bits)[1]) * bits // 8)
    lanes, row_bytes = target.served_together(nbytes, is_load=is_load)
    sources = (load.addressed.coordinates(lane=lane) if load else {LANE: expr(lane)} for lane in lanes)
    places = (layout.coordinates(lane=source[LANE], reg=source.get(REG, 0)) for source in sources)
    return _Access(tuple(memory.index(BIT, at).low // 8 for at in places), nbytes, row_bytes)


def _conflicts(accesses: tuple[_Access, ...], layout: SharedLayout, limit: int = _POWERS[-1]) -> int:
    """Among the lanes whose offsets are below `limit`."""
    total = 0
    for offsets, nbytes, row_bytes in accesses:
        starts = {layout.placed(offset) // _WORD * _WORD for offset in offsets if offset < limit}
        total += max(Counter((x + i) % row_bytes for x in starts for i in range(0, nbytes, _WORD)).values()) - 1
    return total


@lru_cache(1024)
def _swizzled(standard: SharedLayout, accesses: tuple[_Access, ...], least: int) -> SharedLayout:
    """The best XOR swizzle that keeps each `least` bytes together."""
    if not _conflicts(accesses, standard):
        return standard
    row_bytes, best = min(access.row_bytes for access in accesses), SharedLayout(standard.bits, standard.dense_bytes)
    lows = [low for low in _POWERS if least <= low < row_bytes and standard.dense_bytes % (2 * low) == 0]
    choices = [chosen for count in range(len(lows) + 1) for chosen in combinations(lows, count)]
    for high in (high for high in _POWERS if row_bytes <= high < standard.dense_bytes):
        others = [replace(best, xors=(*best.xors, *((high, low) for low in chosen))) for chosen in choices]
        best = min(others, key=partial(_conflicts, accesses, limit=2 * high))
    return min(standard, best, key=partial(_conflicts, accesses))
