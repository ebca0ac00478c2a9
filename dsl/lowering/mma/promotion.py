"""Adds a matmul's short sums to its accumulator, each times its scales."""

from functools import reduce

from tilewright.core.dtypes import F32
from tilewright.core.index import Expr, call, expr
from tilewright.core.layouts import REG
from tilewright.ir.planned_ops import Mma
from tilewright.ir.thread import Span
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile


def promote(thread: Thread, op: Mma, acc: Held, sums: Span, subtile: Subtile) -> None:
    """`sums` are those of a subtile of the accumulator."""
    factors = thread.evaluate(op.added[1:], subtile)
    with thread.write.unrolled(subtile.count) as i:
        total, short = acc.array[acc.layout.index(REG, subtile.at(i))], expr(sums.array[sums.start + i])
        term = reduce(lambda x, tile: call("mul", F32, x, tile.element(subtile.at(i))), factors, short)
        thread.write.assign(total, call("add", F32, total, term))


def promote_block(thread: Thread, op: Mma, acc: Held, sums: Span, block: Expr) -> None:
    """`sums` are all of those of the block of K with that number."""
    k = op.tiling.k
    assert op.tiling.count(k) % op.scale_blocks == 0, "An instruction must lie within a block."
    promote(thread, op, acc, sums, Subtile(acc.layout, {k: block * (k.size // op.scale_blocks)}))
