"""Leaves only the slices that fix or add whole bits of a coordinate, which registers and shuffles can make.

Any other becomes a gather, through shared memory. Bools travel as integers.
"""

from dataclasses import replace

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.integers import power_of_two
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Cast, Gather, Slice
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan

_MOST_REPEATS = 8  # of a tile in a thread's registers


def expand_slices(launch: Launch, plan: Plan) -> None:
    if not (ops := launch.body.find(Slice, Gather)):
        return
    edit = Rewriter(launch.body)
    for op in ops:
        source, *others = op.operands
        with edit.replacing(op) as build:
            source = build.cast(source, I32) if source.dtype == BOOL else source
            own, result = op.copy([], []), replace(op.result, dtype=source.dtype)
            if isinstance(op, Slice) and not _is_aligned(op):
                own, others = Gather(op.old) if op.old else Cast(), [_positions(op, build)] if op.old else []
            build.cast(build.add(own, [source, *others], result), op.result.dtype)


def _is_aligned(op: Slice) -> bool:
    old, new = (axis.size if axis else 1 for axis in (op.old, op.new))
    if new > old:
        return op.step == 1 and op.start % old == 0 and new <= old * _MOST_REPEATS
    return op.step == power_of_two(op.step) and new * op.step <= old and op.start % (new * op.step) < op.step


def _positions(op: Slice, build: Builder) -> Value:
    steps = build.map("mul", build.index(op.new), op.step) if op.new else build.constant(0, I32)
    return build.map("add", steps, op.start)
