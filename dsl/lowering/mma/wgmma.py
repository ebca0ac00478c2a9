"""Matrix instructions that a group of warps starts, and that add to its registers while it goes on."""

import math
from collections.abc import Callable
from typing import Any

from tilewright.core.dtypes import F32
from tilewright.core.index import ZERO, Expr
from tilewright.ir.planned_ops import Await, Mma
from tilewright.ir.thread import Array, Span
from tilewright.lowering.mma.operands import accumulator, is_transposed, operands
from tilewright.lowering.mma.promotion import promote, promote_block
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile


def multiply(thread: Thread, op: Mma) -> None:
    acc, one, write = accumulator(thread, op, None), op.tiling.instruction, thread.write
    if op.scale_blocks:
        _multiply_blocks(thread, op, acc)
    elif op.is_asynchronous:
        with write.unrolled(len(op.subtiles), "subtile") as subtile:
            _issuer(thread, op, op.subtiles.start + subtile, op.cuts)(acc.array.span(), ZERO, not op.added)
            if op.subtiles.stop == op.cuts > 1:  # so that only two take registers. A leading part has its own `Await`
                write.do("wgmma_wait", pending=1)
    else:
        short, steps = write.array("short_sum", F32, one.acc.registers), op.tiling.count(op.tiling.k)
        longest = one.longest_sum // one.k if one.longest_sum else steps
        parts = next(n for n in range(1, steps + 1) if steps % n == 0 and steps // n <= longest)
        with write.unrolled(parts, "part") as part:
            issue = _issuer(thread, op, part, parts)
            with write.unrolled(acc.array.count // short.count, "piece") as number:
                issue(short.span(), number, True)
                _finish(thread, [short])
                promote(thread, op, acc, short.span(), Subtile.cut(op.tiling.acc, short.count, number))


def await_results(thread: Thread, op: Await) -> None:
    tiles = (thread.tiles[value] for value in op.operands if op.is_read)
    _finish(thread, [tile.array for tile in tiles if isinstance(tile, Held)], op.pending)


def _multiply_blocks(thread: Thread, op: Mma, acc: Held) -> None:
    """Each block of K has sums of its own, so that one is decoded while the one before it runs."""
    write, blocks, count = thread.write, op.scale_blocks, acc.array.count
    parts, sums = math.lcm(op.tiling.subtiles, blocks) // blocks, write.array("block_sums", F32, blocks * count)
    with write.unrolled(blocks, "block") as block:
        for part in range(parts):
            _issuer(thread, op, block * parts + part, blocks * parts)(sums.span(block * count, count), ZERO, not part)
            write.do("wgmma_wait", pending=1)
    _finish(thread, [sums])
    with write.unrolled(blocks, "block") as block:
        promote_block(thread, op, acc, sums.span(block * count, count), block)


def _issuer(thread: Thread, op: Mma, subtile: Expr, subtiles: int) -> Callable[[Span, Expr, bool], None]:
    """Makes the operands for a subtile of K, and gives a function that issues one group of instructions on them."""
    tiling, one, write, (a, b) = op.tiling, op.tiling.instruction, thread.write, op.operands[:2]
    inputs, count = operands(thread, op, subtile, subtiles), one.acc.registers
    attrs: dict[str, Any] = {"n": one.columns, "dtype": a.dtype, "b_dtype": b.dtype}
    attrs["a_registers"] = a not in thread.in_shared
    attrs |= {f"{side}_transposed": is_transposed(thread, x, tiling) for side, x in (("a", a), ("b", b))}

    def issue(sums: Span, first: Expr, overwrite: bool) -> None:
        """They fill `sums`. Those of the first step may ignore what it holds."""
        write.do("wgmma_fence")
        for start, stop in (0, int(overwrite)), (int(overwrite), tiling.count(tiling.k) // subtiles):
            if start < stop:
                with write.unrolled(stop - start, "step") as step, write.unrolled(sums.count // count) as i:
                    own, ignores = sums.array.span(sums.start + i * count, count), overwrite and not start
                    write.do("wgmma", own, *inputs(step + start, first + i), out=own, **attrs, overwrite=ignores)
        write.do("wgmma_commit")

    return issue


def _finish(thread: Thread, accumulators: list[Array], pending: int = 0) -> None:
    thread.write.do("wgmma_wait", pending=pending)
    for array in accumulators:
        thread.write.do("pin", array.span(), out=array.span())
