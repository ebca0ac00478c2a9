"""Matrix instructions that a group of warps starts, and that add to its registers while it goes on."""

from functools import reduce
from typing import Any

from tilewright.core.dtypes import F32
from tilewright.core.index import ZERO, Expr, call, equal, expr
from tilewright.core.layouts import REG
from tilewright.ir.planned_ops import Mma
from tilewright.ir.thread import Array
from tilewright.ir.tile import Value
from tilewright.lowering import mbarriers
from tilewright.lowering.mma.operands import accumulator, is_transposed, operands
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile


def multiply(thread: Thread, op: Mma) -> None:
    tiling, one, write, (a, b) = op.tiling, op.tiling.instruction, thread.write, op.operands[:2]
    acc, count = accumulator(thread, op, None), one.acc.registers
    down, across, steps = map(tiling.count, (tiling.rows, tiling.columns, tiling.k))
    subtiles = tiling.subtiles if op.added and a not in thread.tiles and a not in thread.in_shared else 1
    attrs: dict[str, Any] = {"n": one.columns, "dtype": a.dtype, "b_dtype": b.dtype}
    attrs["a_registers"] = a not in thread.in_shared
    attrs |= {f"{side}_transposed": is_transposed(thread, x, tiling) for side, x in (("a", a), ("b", b))}
    with write.unrolled(subtiles, "subtile") as subtile:
        inputs = operands(thread, op, subtile, subtiles)

        def issue(array: Array, first: Expr, *, overwrite: bool) -> None:
            """One group of instructions, which fill `array`. Those of the first step may ignore what it holds."""
            write.do("wgmma_fence")
            for start, stop in (0, int(overwrite)), (int(overwrite), steps // subtiles):
                if start < stop:
                    with write.unrolled(stop - start, "step") as step, write.unrolled(array.count // count) as i:
                        own, ignores = array.span(i * count, count), overwrite and not start
                        write.do("wgmma", own, *inputs(step + start, first + i), out=own, **attrs, overwrite=ignores)
            write.do("wgmma_commit")

        if one.longest_sum and op.added:
            short = write.array("short_sum", F32, count)
            with write.unrolled(down * across, "piece") as number:
                issue(short, number, overwrite=True)
                finish(thread, [short])
                _promote(thread, acc, short, op.added[1:], Subtile.cut(tiling.acc, count, number))
            return
        issue(acc.array, ZERO, overwrite=not op.added)
        if subtiles > 1 or op.is_overlapped:
            write.do("wgmma_wait", pending=1)
        if op.releases:
            with write.when(equal(subtile, 0)):
                mbarriers.release_previous(thread, op.releases)
    if not op.is_overlapped:
        finish(thread, [acc.array])


def _promote(thread: Thread, acc: Held, short: Array, factors: list[Value], subtile: Subtile) -> None:
    """Adds what one instruction has summed, times the factor if there is one, to its subtile of the accumulator."""
    tiles = thread.evaluate(factors, subtile)
    with thread.write.unrolled(subtile.count) as i:
        total = acc.array[acc.layout.index(REG, subtile.at(i))]
        term = reduce(lambda x, tile: call("mul", F32, x, tile.element(subtile.at(i))), tiles, expr(short[i]))
        thread.write.assign(total, call("add", F32, total, term))


def finish(thread: Thread, accumulators: list[Array]) -> None:
    """Waits for every running instruction."""
    thread.write.do("wgmma_wait", pending=0)
    for array in accumulators:
        thread.write.do("pin", array.span(), out=array.span())
