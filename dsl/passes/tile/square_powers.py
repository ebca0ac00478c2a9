"""Computes a softmax's exponentials as the squares of the chip's own powers of two.

Those flush subnormal results, and testing each element for that costs more than the power does. A root is never
subnormal where its square matters.

- For `exp2`, the halving folds into the scale. An odd power of two may be an ulp off, so this is kept to a matmul's
sums, whose own last bit is no better.
- `exp` must also correct the rounding of `x * log2(e)`. That is cheap where x can't be positive, as in a softmax.
- Uncorrected, it is off by up to |x| ulp. Rounding to 16 bits hides that. So does a softmax's sum, in which no term is
then off by half an ulp of the largest. Where a matmul's scores have no other use, the correction is left out.
"""

import math

from tilewright.analysis.dependences import is_only_rounded, matmul_sums
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Constant, InRange, Map, Reduce, is_map
from tilewright.ir.planned_ops import Intrinsic
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan


def square_powers(launch: Launch, plan: Plan) -> None:
    powers = [op for op in launch.body.find(Map) if op.function in ("exp", "exp2") and len(op.result.axes) > 1]
    if not powers:
        return
    edit, sums = Rewriter(launch.body), matmul_sums(launch.body)
    for op in powers:
        (x,), source = op.operands, edit.definitions.get(op.operands[0])
        is_falling = is_map(source, "sub") and _is_at_least(source.operands[1], source.operands[0], edit)
        if x in sums and (op.function == "exp2" or is_only_rounded(op.result, edit.users, or_summed=is_falling)):
            with edit.replacing(op) as build:
                half = _halved(x, edit, build) if op.function == "exp2" else build.map("mul", x, math.log2(math.e) / 2)
                root = build.map(Intrinsic("exp2", "flushed_exp2"), half)
                build.map("mul", root, root)
        elif op.function == "exp" and is_falling and plan.target.has_shortcuts:
            with edit.replacing(op) as build:
                build.map(Intrinsic("exp", "falling_exp"), x)


def _is_at_least(top: Value, x: Value, edit: Rewriter) -> bool:
    """Whether `top` is a maximum that includes each element of `x` that lies within its loop's bounds."""
    op = edit.definitions.get(top)
    if is_map(op, "select"):
        test = edit.definitions.get(op.operands[0])
        # Such as `where(top == -inf, 0, top)`.
        if top is not x and is_map(test, "eq") and test.operands[0] is op.operands[2]:
            least = edit.definitions.get(test.operands[1])
            return isinstance(least, Constant) and least.value == -math.inf and _is_at_least(op.operands[2], x, edit)
        tests = map(edit.definitions.get, test.operands) if is_map(test, "and") else [test]
        return top is x or (op.operands[1] is x and all(isinstance(own, InRange) for own in tests))
    is_maximum = isinstance(op, Reduce | Map) and op.function == "max"
    return top is x or (op is not None and is_maximum and any(_is_at_least(own, x, edit) for own in op.operands))


def _halved(value: Value, edit: Rewriter, build: Builder) -> Value:
    """Through sums and factors, to operands that have fewer elements. That is exact."""
    op = edit.definitions.get(value)
    if len(value.axes) > 1 and len(edit.users[value]) == 1:
        if is_map(op, "add", "sub") and any(len(x.axes) < len(value.axes) for x in op.operands):
            return build.map(op.function, *(_halved(x, edit, build) for x in op.operands))
        if is_map(op, "mul"):
            factor, other = sorted(op.operands, key=lambda x: len(x.axes))
            return build.map("mul", other, _halved(factor, edit, build))
    return build.map("mul", value, 0.5)
