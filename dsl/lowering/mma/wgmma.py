"""Lowers `mma` to the matrix instructions whose sums are in registers, a part of K at a time."""

from collections.abc import Callable
from functools import reduce

from tilewright.core.dtypes import F32
from tilewright.core.index import ZERO, Expr, call, equal, expr
from tilewright.core.layouts import REG
from tilewright.ir.thread import Array, Span
from tilewright.ir.tile import Op, Value
from tilewright.lowering import mbarriers
from tilewright.lowering.mma.descriptors import Fragments, descriptor, is_transposed
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Part
from tilewright.passes.tile.select_mma import Tiling


def mma(thread: Thread, op: Op) -> None:
    tiling: Tiling = op["tiling"]
    instruction, write, a, initial = tiling.instruction, thread.write, op.operands[0], op.added
    name = op.result.name or "product"
    if initial:
        acc = thread.take_over(initial[0], op, tiling.acc, name)
    else:
        acc = thread.registers(op.result, tiling.acc, name, None if instruction.asynchronous else expr(0.0))
    thread.tiles[op.result] = acc

    down, across, steps = map(tiling.count, (tiling.rows, tiling.columns, tiling.k))
    is_computed = a not in thread.tiles and a not in thread.in_shared
    parts = tiling.parts if instruction.b or (is_computed and initial) else 1
    count, steps = instruction.acc.registers, steps // parts
    with write.unrolled(parts, "part") as part:
        sides = [_operand(thread, op, i, part, parts) for i in range(len(op.multiplied))]

        def issue(sums: Span, step: Expr, number: Expr, *, overwrite: bool = False) -> None:
            operands = [side(step, place) for side, place in zip(sides, (number // across, number % across) * 2)]
            attrs = _attributes(thread, op) | ({"overwrite": overwrite} if instruction.asynchronous else {})
            write.do(instruction.name, sums, *operands, out=sums, **attrs)

        def sum_up(sums: Callable[[Expr], Span], numbers: int, first_number: Expr, *, overwrite: bool) -> None:
            if instruction.asynchronous:
                write.do("wgmma_fence")
            if overwrite:
                with write.unrolled(numbers) as i:
                    issue(sums(i), ZERO, first_number + i, overwrite=True)
            if steps > overwrite:
                with write.unrolled(steps - overwrite, "step") as step, write.unrolled(numbers) as i:
                    issue(sums(i), step + int(overwrite), first_number + i)
            if instruction.asynchronous:
                write.do("wgmma_commit")

        if instruction.longest_sum and initial:
            short = write.array("short_sum", F32, count)
            with write.unrolled(down * across, "piece") as number:
                sum_up(lambda _: short.span(), 1, number, overwrite=True)
                _finish(thread, [short])
                _promote(thread, acc, short, initial[1:], Part.cut(tiling.acc, count, number))
            return
        overwrite = instruction.asynchronous and not initial
        sum_up(lambda i: acc.array.span(i * count, count), down * across, ZERO, overwrite=overwrite)
        if instruction.asynchronous and (parts > 1 or op.attrs.get("overlapped")):
            write.do("wgmma_wait", pending=1)
        if "frees" in op.attrs:
            with write.when(equal(part, 0)):
                mbarriers.release_previous(thread, op["frees"])
    if instruction.asynchronous and not op.attrs.get("overlapped"):
        _finish(thread, [acc.array])


def _attributes(thread: Thread, op: Op) -> dict[str, object]:
    tiling, (a, b) = op["tiling"], op.operands[:2]
    instruction = tiling.instruction
    if instruction.b:
        scale, block = instruction.scaling or (False, False)
        return {"depth": instruction.k, "dtype": a.dtype, "b_dtype": b.dtype, "scale": scale, "block": block}
    attrs = {"n": instruction.columns, "dtype": a.dtype, "b_dtype": b.dtype, "a_registers": a not in thread.in_shared}
    return attrs | {f"{side}_transposed": is_transposed(thread, x, tiling) for side, x in (("a", a), ("b", b))}


def _promote(thread: Thread, acc: Held, short: Array, factors: list[Value], part: Part) -> None:
    """Adds one instruction's short sums, times the factor if there is one, to their part of the long ones."""
    tiles = thread.evaluate(factors, part)
    with thread.write.unrolled(part.count) as i:
        total = acc.array[acc.layout.index(REG, part.at(i))]
        term = reduce(lambda x, tile: call("mul", F32, x, tile.element(part.at(i))), tiles, expr(short[i]))
        thread.write.assign(total, call("add", F32, total, term))


def _finish(thread: Thread, arrays: list[Array]) -> None:
    """Waits for every running multiply."""
    thread.write.do("wgmma_wait", pending=0)
    for array in arrays:
        thread.write.do("pin", array.span(), out=array.span())


def drain(thread: Thread, sums: list[Value]) -> None:
    _finish(thread, [tile.array for value in sums if isinstance(tile := thread.tiles[value], Held)])


def _operand(thread: Thread, op: Op, position: int, number: Expr, parts: int) -> Fragments:
    tiling, value = op["tiling"], op.operands[position]
    axis = tiling.columns if position % 2 else tiling.rows
    steps = tiling.repeats[tiling.k].extent // parts
    if value in thread.in_shared:
        describe = descriptor(thread, value, tiling, axis)
        return lambda step, i: describe(number * steps + step, i)
    layout, repeats = tiling.operands[position], tiling.count(axis)
    assert layout
    part = Part.cut(layout, layout.registers // parts, number)
    elements = part.count // (steps * repeats)
    per_word, name = min(elements, 32 // value.dtype.bits), f"{axis}_{'scales' if position > 1 else 'fragments'}"
    words, count = thread.arrange(thread.evaluate([value], part)[0], part, per_word, name), elements // per_word
    return lambda step, i: words((step * repeats + i) * count, count)
