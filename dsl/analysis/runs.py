"""How integer tiles go along an axis: on aligned runs, some are constant and some count up by one.

With pages of 16, `table[j // 16]` is constant and `j % 16` counts on runs of 16. So each run of rows is one box.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from tilewright.core.dtypes import I32, I64
from tilewright.ir.ops import Cast, Constant, Elementwise, Index, Load, Scalar, is_map
from tilewright.ir.tile import Axis, Op, Value

_MOST = 2**16


class Run(NamedTuple):
    """On each aligned run of `length`, a tile goes up in steps of `step`, 0 or 1, from a multiple of `multiple`."""

    length: int = 1
    step: int = 0
    multiple: int = 1

    def cut(self, length: int) -> Run:
        length = math.gcd(self.length, length)
        multiple = math.gcd(self.multiple, length) if self.step and length < self.length else self.multiple
        return Run(length, self.step * (length > 1), multiple)


def find_runs(ops: Iterable[Op], axis: Axis) -> dict[Value, Run]:
    """For the integers that those operations make, which come in order."""
    runs, constants = dict[Value, Run](), dict[Value, int]()
    for op in (op for op in ops if len(op.results) == 1 and op.result.dtype in (I32, I64)):
        operands = [runs.get(x) or Run(1 if axis in x.axes else axis.size) for x in op.operands]
        if isinstance(op, Constant):
            constants[op.result] = int(op.value)
        run = _run_of(op, axis, operands, constants.get(op.operands[-1]) if op.operands else None)
        runs[op.result] = run if axis in op.result.axes else Run(axis.size, 0, run.multiple)
    return runs


def _run_of(op: Op, axis: Axis, operands: list[Run], constant: int | None) -> Run:
    """`constant` is its last operand, if that is known."""
    if isinstance(op, Constant | Scalar):
        return Run(axis.size, 0, math.gcd(int(op.value) if isinstance(op, Constant) else op.expr.multiple, _MOST))
    if isinstance(op, Index):
        is_plain = op.axis is axis and op.segment == 1
        return Run(axis.size, 1, math.gcd(axis.size, axis.start.multiple)) if is_plain else Run()
    if not (isinstance(op, Elementwise) or (isinstance(op, Load) and axis not in op.named_axes)):
        return Run()
    length = math.gcd(axis.size, *(run.length for run in operands))
    first, *_, last = [run.cut(length) for run in operands or [Run()]] * 2
    if isinstance(op, Cast) and op.operands[0].dtype in (I32, I64):
        return first
    if (is_map(op, "add") and not (first.step and last.step)) or (is_map(op, "sub") and not last.step):
        return Run(length, first.step + last.step, math.gcd(first.multiple, last.multiple))
    if first.step and constant is not None and is_map(op, "shr", "and"):
        low_bits = 1 << constant % 32 if op.function == "shr" else (constant + 1) & ~constant
        length = math.gcd(length, first.multiple, low_bits)
        return Run(length) if op.function == "shr" else Run(length, 1, length).cut(length)
    if any(run.cut(length).step for run in operands):
        return Run()
    return Run(length, 0, math.gcd(first.multiple * last.multiple, _MOST) if is_map(op, "mul") else 1)
