"""Matrix instructions that have everything in registers and finish in turn, as MFMA and WMMA do."""

from typing import Any

from tilewright.core.index import Const
from tilewright.ir.functions import neutral
from tilewright.ir.planned_ops import Mma
from tilewright.lowering.mma.operands import accumulator, operands
from tilewright.lowering.state import Thread


def multiply(thread: Thread, op: Mma) -> None:
    tiling, one, write = op.tiling, op.tiling.instruction, thread.write
    acc, count = accumulator(thread, op, Const(neutral("add", one.acc_dtype), one.acc_dtype)), one.acc.registers
    down, across, steps = map(tiling.count, (tiling.rows, tiling.columns, tiling.k))
    (a, b), (scale, block) = one.dtypes, one.scaling or (False, False)
    attrs: dict[str, Any] = {"k": one.k, "dtype": a, "b_dtype": b, "scale": scale, "block": block}
    with write.unrolled(tiling.subtiles, "subtile") as subtile:
        inputs = operands(thread, op, subtile, tiling.subtiles)
        with write.unrolled(steps // tiling.subtiles, "step") as step, write.unrolled(down * across) as i:
            own = acc.array.span(i * count, count)
            write.do(one.unit.name, own, *inputs(step, i), out=own, **attrs)
