"""Writes integer division and remainder by a constant as a shift, or as a multiplication by its scaled reciprocal.

A floored quotient of a negative x is the complement of that of ~x. So the dividend is under 2^(w - 1), and for a
divisor d of l bits the multiplier ceil(2^(w - 1 + l) / d) fits w bits and is exact (Granlund and Montgomery, 1994).
"""

from tilewright.core.index import Var, known
from tilewright.core.integers import cdiv, power_of_two
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Constant, Map, Scalar
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Value, has_axes
from tilewright.passes.plan import Plan


def divide_by_constants(launch: Launch, plan: Plan) -> None:
    if not (ops := [op for op in launch.body.find(Map) if op.function in ("floordiv", "mod")]):
        return
    edit = Rewriter(launch.body)
    for op in ops:
        source = edit.definitions.get(op.operands[1])
        divisor = source.value if isinstance(source, Constant) else None
        if isinstance(source, Scalar):
            divisor = plan.constants.get(source.expr) if isinstance(source.expr, Var) else known(source.expr)
        if divisor and has_axes(op.result, op.operands[0].axes):
            with edit.replacing(op) as build:
                _divide(op.operands[0], int(divisor), op.function, build)


def _divide(x: Value, divisor: int, function: str, build: Builder) -> Value:
    width, size = x.dtype.bits, abs(divisor)

    def wrapped(number: int) -> Value:
        return build.constant((number + 2 ** (width - 1)) % 2**width - 2 ** (width - 1), x.dtype)

    def compute(function: str, *operands: Value | int) -> Value:
        return build.map(function, *(y if isinstance(y, Value) else wrapped(y) for y in operands))

    def quotient() -> Value:
        if size == 1 << (length := (size - 1).bit_length()):
            return compute("shr", x, length)
        sign = compute("shr", x, width - 1)
        high = compute("mulhi", compute("xor", x, sign), cdiv(2 ** (width - 1 + length), size))
        return compute("xor", compute("shr", high, length - 1), sign)

    def remainder() -> Value:
        if size == power_of_two(size):
            return compute("and", x, size - 1)
        return compute("sub", x, compute("mul", quotient(), size))

    if divisor > 0:
        return quotient() if function == "floordiv" else remainder()
    is_exact = compute("eq", rest := remainder(), 0)
    if function == "mod":
        return compute("select", is_exact, 0, compute("add", rest, divisor))
    return compute("select", is_exact, compute("neg", whole := quotient()), compute("not", whole))
