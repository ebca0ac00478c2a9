"""Finds the tiles whose aligned neighbours are equal, as in a scale block, so that a thread computes them once.

Positions become such a tile when they are shifted right. So this also follows which integers count up by one along an
axis, in aligned runs that start at a multiple of their length, and what is known to divide the others.
"""

import math

from tilewright.core.dtypes import I32, I64
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Cast, Constant, Index, Scalar, is_map
from tilewright.ir.tile import Axis, Value
from tilewright.passes.plan import Plan

_MOST = 2**16


def infer_constancy(launch: Launch, plan: Plan) -> None:
    runs, multiples, constants = dict[Value, dict[Axis, int]](), dict[Value, int](), dict[Value, int]()
    for op in launch.body.walk():
        for result in op.results:
            result.constancy = op.infer_constancy()
        if len(op.results) != 1 or op.result.dtype not in (I32, I64):
            continue
        result, known = op.result, [multiples.get(x, 1) for x in op.operands]
        if isinstance(op, Constant):
            multiples[result] = constants[result] = int(op.value)
        elif isinstance(op, Scalar):
            multiples[result] = op.expr.multiple
        elif isinstance(op, Index) and op.segment == 1 and result.axes:
            runs[result] = {op.axis: math.gcd(op.axis.size, op.axis.start.multiple, _MOST)}
        elif isinstance(op, Cast) and op.operands[0].dtype in (I32, I64):
            runs[result], multiples[result] = runs.get(op.operands[0], {}), known[0]
        elif is_map(op, "mul"):
            multiples[result] = math.gcd(math.prod(known), _MOST)
        elif is_map(op, "add"):
            runs[result], multiples[result] = {}, math.gcd(*known)
            for x, y in op.operands, op.operands[::-1]:
                counting = ((axis, run) for axis, run in runs.get(x, {}).items() if axis not in y.axes)
                runs[result] |= {axis: math.gcd(run, multiples.get(y, 1)) for axis, run in counting}
        elif is_map(op, "shr") and (count := constants.get(op.operands[1])):
            for axis, run in runs.get(op.operands[0], {}).items():
                result.constancy[axis] = max(result.constancy[axis], math.gcd(run, 1 << count))
