"""Loops that are one loop in all but name, as those over a filter's taps and its channels are."""

from tilewright.ir.ops import Bind, Loop
from tilewright.ir.tile import Block


def nest_around(loop: Loop, body: Block) -> list[Loop]:
    """`loop`, and then each loop around it that only computes scalars and hands on the values that it carries."""
    nest = [loop]
    for outer in reversed(body.find(Loop)):
        (block,), inner = outer.blocks, nest[-1]
        if inner in block.ops and (block.parameters, block.yields) == (inner.operands, inner.results):
            others = [op for op in block.ops if op is not inner]
            if all(isinstance(op, Bind) or (op.is_rematerializable and not op.result.axes) for op in others):
                nest.append(outer)
    return nest
