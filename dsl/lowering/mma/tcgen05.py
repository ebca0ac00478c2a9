"""Matrix instructions whose accumulators lie in tensor memory, and the loads that bring those to the threads.

An address there is `lane << 16 | column`. One lane issues an instruction for the whole block, or for a pair of blocks.
"""

import math
from dataclasses import replace
from functools import partial

from tilewright.core.dtypes import BF16, BOOL, E2M1, E4M3, E5M2, E8M0, F16, F32, I8, I32, U8
from tilewright.core.index import TRUE, ZERO, Expr, call, expr, less
from tilewright.core.layouts import REG, Digit
from tilewright.ir.launch import COMPUTE, MULTIPLY, Launch
from tilewright.ir.planned_ops import TmemLoad, TmemMma
from tilewright.ir.tiling import CHUNK_ROWS, CHUNK_SCALES, joined, parted, steps_of
from tilewright.lowering.mma.operands import TENSOR_MEMORY_FORM, address_field, descriptor, is_transposed
from tilewright.lowering.state import Place, Thread
from tilewright.lowering.tiles import Held, Lazy, Subtile, Tile, moved
from tilewright.lowering.writer import Writer

_OWNER = 2  # the warp that takes the memory; the two before it have barriers and tensor maps to see to
_TYPE_CODES = {F16: 0, BF16: 1, E4M3: 0, E5M2: 1, E2M1: 1, U8: 0, I8: 1}
_CHUNK_FIELDS = TENSOR_MEMORY_FORM | 8 << 32 | 1 << 16
_MOST_REPEATS = 32  # of one load
_MOST_KEPT_STEPS = 12  # along K


def take_memory(write: Writer, place: Place, launch: Launch) -> None:
    """It ends with the block's threads meeting."""
    base = place.shared + write.constant("tensor_base", launch.memory.tensor_base)
    with write.when(call("eq", BOOL, place.warp, _OWNER)):
        write.do("tmem_alloc", base, columns=launch.memory.tensor_columns, pair=launch.pair)
    write.do("tcgen05_fence", after=False)
    write.do("sync_block")
    write.do("tcgen05_fence", after=True)
    word = write.array("word", I32, 1)
    write.do("load_shared", base, out=word.span(), nbytes=4, type=I32)
    write.declare(place.tensor_memory, word[0])


def free_memory(write: Writer, place: Place, launch: Launch) -> None:
    """Once the threads that load from it have met."""
    with write.when(call("eq", BOOL, place.warp, _OWNER)):
        write.do("tcgen05_fence", after=True)
        write.do("tmem_free", place.tensor_memory, columns=launch.memory.tensor_columns, pair=launch.pair)


def _first_column(thread: Thread, op: TmemMma | TmemLoad, side: str) -> Expr:
    ring, constant = op.ring, partial(thread.ring_constant, op.ring)
    start = constant("column", thread.launch.memory.tensor[ring].start)
    slot = start + thread.cursors[ring, side].stage * constant("slot_columns", ring.slot_size)
    return thread.write.let("acc_at", thread.place.tensor_memory + slot + op.accumulator.column)


def _instruction(thread: Thread, op: TmemMma) -> tuple[Expr, str]:
    """The instruction descriptor, without its scales' ids; and its kind."""
    tiling, (a, b) = op.tiling, op.operands[:2]
    one, bits = tiling.instruction, a.dtype.bits
    rows = one.rows * (1 + thread.launch.pair)
    fields = _TYPE_CODES[a.dtype] << 7 | _TYPE_CODES[b.dtype] << 10
    fields |= is_transposed(thread, a, tiling) << 15 | is_transposed(thread, b, tiling) << 16
    fields |= one.columns // 8 << 17 | rows // 16 << 24
    if one.acc_dtype == I32:
        fields, kind = fields | 2 << 4, "i8"
    elif not one.scaling:
        fields, kind = fields | 1 << 4, "f16" if bits == 16 else "f8f6f4"
    else:
        is_mx = one.scaling.dtype == E8M0
        fields, kind = fields | is_mx << 23, "mxf8f6f4" if bits == 8 else "mxf4" if is_mx else "mxf4nvf4"
    name, remark = f"mma_{rows}x{one.columns}x{one.k}", f"the instruction descriptor: {a.dtype} by {b.dtype}"
    return thread.write.constant(name, fields, remark), kind


def _scales(thread: Thread, op: TmemMma, side: int) -> Expr:
    scales = op.operands[2 + side]
    column = thread.write.constant(f"{thread.name(scales)}_column", thread.launch.memory.tensor[scales].start)
    return thread.place.tensor_memory + column


def _copy_scales(thread: Thread, op: TmemMma, side: int) -> None:
    """The chunks for one step along K must be neighbours."""
    tiling, tile, write = op.tiling, thread.in_shared[op.operands[2 + side]], thread.write
    across, along = tiling.scale_chunks(axis := tiling.side(side))
    start = address_field(tile.address) + write.constant(
        "scale_chunk", _CHUNK_FIELDS, "32 rows of 16 bytes, unswizzled"
    )
    layout = replace(tile.layout, bits=joined(tile.layout.bits, axis))
    name = f"{thread.name(op.operands[2 + side])}_descriptor"
    with write.unrolled(along, "step") as step, write.unrolled(across) as i:
        at = {axis: i * CHUNK_ROWS, tiling.k: step * (CHUNK_SCALES * tiling.scale_block)}
        to = _scales(thread, op, side) + 4 * (step * across + i)
        write.do("tmem_copy", to, write.hoist(name, start + layout.offset(at) // 16), pair=thread.launch.pair)


def multiply(thread: Thread, op: TmemMma) -> None:
    tiling, write, adds = op.tiling, thread.write, thread.adds[op.accumulator]
    one, axes = tiling.instruction, (tiling.rows, tiling.columns)
    down, across, steps = map(tiling.count, (*axes, tiling.k))
    (fields, kind), first = _instruction(thread, op), _first_column(thread, op, MULTIPLY)
    block = tiling.scale_block
    # Where a loop keeps an operand, ptxas keeps every step's descriptor, and a long K has more than fit the registers.
    stages = [cursor.stage for (ring, _), cursor in thread.cursors.items() if ring.stages > 1][-1:]
    longest = max(x.tiling.count(x.tiling.k) for x in thread.launch.body.find(TmemMma))
    zero = call("opaque_zero", I32, *stages) if stages and longest > _MOST_KEPT_STEPS else ZERO
    a, b = (descriptor(thread, value, tiling, axis, zero) for value, axis in zip(op.operands, axes))

    def scales_at(side: int, step: Expr, row: Expr) -> Expr:
        """A narrow tile's rows may start half way down a chunk."""
        row += thread.in_shared[op.operands[2 + side]].shift.get(axes[side], ZERO)
        chunk = step * (one.k // block) // CHUNK_SCALES * tiling.scale_chunks(axes[side])[0]
        return write.hoist("scales_at", _scales(thread, op, side) + row // 32 + 4 * chunk)

    with thread.as_multiplier(), write.elect():
        for side in (side for side, is_due in enumerate(op.copies_scales) if is_due):
            _copy_scales(thread, op, side)
        with write.unrolled(steps, "step") as step, write.unrolled(down * across) as i:
            row, column = i // across, i % across
            scales = [scales_at(0, step, row * one.rows), scales_at(1, step, column * one.columns)] if block else []
            ids = step * (one.k // block) % CHUNK_SCALES * (1 << 4 | 1 << 29) if block else ZERO
            operands = first + i * one.columns, a(step, row), b(step, column), ids + fields, less(0, adds + step)
            write.do("tcgen05_mma", *operands, *scales, kind=kind, block=block or False, pair=thread.launch.pair)
    write.assign(adds, 1)


def load(thread: Thread, op: TmemLoad, subtile: Subtile, operands: list[Tile]) -> Tile:
    """A load brings 16 rows by a multiple of 8 columns, which may be more than the subtile."""
    tiling, write = op.accumulator.tiling, thread.write
    rows, columns = tiling.rows, tiling.columns
    start = {
        x: sum((subtile.start.get(part, ZERO) * n for part, n in steps_of(x).items()), ZERO) for x in (rows, columns)
    }
    subtile = Subtile(joined(subtile.layout, rows, columns), start)
    rest = subtile.layout.coarsen({rows: 16, columns: 2}).sort_registers(lambda d: d.weight + (d.axis is rows) * 2**20)
    leading = next(iter(rest.of(REG)), None)
    count = math.gcd(leading.extent, _MOST_REPEATS) if leading and (leading.axis, leading.weight) == (columns, 8) else 1
    layout = rest.with_registers([Digit(columns, 1, 2, REG, 1), Digit(rows, 8, 2, REG, 1), *rest.of(REG)])
    is_written = less(*thread.iterations(*op.loop)) if op.loop else TRUE
    array = write.array(op.result.name or "acc", F32, layout.registers, None if is_written == TRUE else expr(0.0))
    first, corner = _first_column(thread, op, COMPUTE), layout.coordinates(warp=thread.place.warp)
    with write.when(is_written):
        with write.unrolled(rest.registers // count) as i:
            at = moved(Subtile(rest, subtile.start).at(i * count), corner)
            row, column = at.get(rows, ZERO) // 16 * 16, at.get(columns, ZERO) // 8 * 8
            address = first + row % 128 * 2**16 + row // 128 * columns.size + column
            write.do("tmem_load", write.hoist("lanes", address), out=array.span(4 * count * i, 4 * count), count=count)
        write.do("tmem_wait")
        write.do("pin", array.span(), out=array.span())
    held = Held(F32, array, parted(layout, rows, columns))
    return held if op.result.dtype == F32 else Lazy(I32, lambda at: call("bits", I32, held.element(at)))
