"""Lowers slices and gathers, which move elements along an axis."""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.analysis.moves import fixed_bits, in_shared
from tilewright.core.dtypes import DType, register_type
from tilewright.core.index import UNBOUNDED, ZERO, Const, Expr, Var, call, every, expr, less, not_negative, select
from tilewright.core.layouts import BIT, LANE, REG, Coordinates
from tilewright.ir.ops import Gather, Slice
from tilewright.lowering.access import shared_memory
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, InShared, Subtile, Tile, moved


@dataclass
class _Moved(Tile):
    """Another tile's elements, each from where `place` says."""

    dtype: DType
    source: Tile
    place: Callable[[Coordinates], Coordinates]

    def element(self, at: Coordinates) -> Expr:
        return self.source.element(self.place(at))

    def word(self, places: list[Coordinates]) -> Expr:
        return self.source.word([*map(self.place, places)])


def take_slice(thread: Thread, op: Slice) -> None:
    """Bits that it fixes choose among a thread's registers, or else among the lanes."""
    (value,), write, lane = op.operands, thread.write, thread.place.lane
    fixed, size = fixed_bits(value.register_layout, op), op.old.size if op.old else 1
    first = sum(op.start // bit.weight % 2 * bit.weight for bit in fixed if bit.unit == REG)

    def place(at: Coordinates) -> Coordinates:
        others = {axis: coordinate for axis, coordinate in at.items() if axis is not op.new}
        return others | {op.old: at.get(op.new, ZERO) * op.step % size + first}

    part = _Moved(value.dtype, thread.tiles[value], place)
    held = thread.tiles[op.result] = thread.hold(part, Subtile(op.result.register_layout), op.result.name or "part")
    if steps := [(op.start // x.weight % 2 - lane // x.stride % 2) * x.stride for x in fixed if x.unit == LANE]:
        source = write.let("source", sum(steps, lane))
        with write.unrolled(held.array.count) as i:
            other = write.array("other", held.array.type, 1)
            write.do("shuffle", held.array[i], source, out=other[0], type=other.type)
            write.assign(held.array[i], other[0])


def gather(thread: Thread, op: Gather) -> None:
    (value, positions), write, layout = op.operands, thread.write, op.result.register_layout
    tile, dtype = InShared(thread.address(op), in_shared(value)), value.dtype
    thread.sync()  # whoever still reads what was here before
    shared_memory.put_all(thread, value, value.register_layout, tile, f"{value.name or 'tile'}_out")
    thread.sync()
    array = write.array(op.result.name or "gathered", kind := register_type(dtype), layout.registers)
    step = tile.layout.bits.index(BIT, {op.axis: expr(1)}) // 8
    with write.unrolled(layout.registers) as i:
        at = layout.coordinates(reg=i)
        position = write.declare(Var("position", low=-UNBOUNDED), thread.tiles[positions].element(at))
        is_inside = write.let("is_inside", every(not_negative(position), less(position, op.axis.extent)))
        others = {axis: x for axis, x in moved(at, thread.own(layout)).items() if axis is not op.axis}
        address = write.hoist("row", tile.address + tile.layout.offset(others)) + select(is_inside, position, 0) * step
        write.do("load_shared", address, out=array.span(i, 1), nbytes=dtype.bits // 8, type=kind)
        write.assign(array[i], call("select", kind, is_inside, array[i], Const(0, kind)))
    thread.tiles[op.result] = Held(dtype, array, layout)
