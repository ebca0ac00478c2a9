"""Refuses a call in which arithmetic on positions, shapes and integer arguments would pass 32 bits.

The call bounds all of those, so interval arithmetic bounds whatever is computed from them alone. Such a value must fit
if it is made from a shape, or becomes an index, a float, an int64 or a side of a comparison. Any other may wrap, as a
hash of a position means to: it is stored as int32, or goes on into `%` or a bitwise operation.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.core.dtypes import I32, I64
from tilewright.core.errors import ArgumentError
from tilewright.core.index import Expr, Var, evaluate, variables
from tilewright.ir import ops
from tilewright.ir.program import Program, once_a_program
from tilewright.ir.tile import Op, Value

_Interval = tuple[int, int]
_AT_CORNERS: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max}
_ARITHMETIC = (*_AT_CORNERS, "neg", "abs", "floordiv", "select")
_LIMIT = 2**31


class _Survey(NamedTuple):
    bounding: list[Op]  # that the bounds pass through, in order
    exact: set[Value]
    shaped: set[Value]  # scalars of shapes and arguments, with a shape among them
    arguments: list[Var]


def _passes_on(op: Op) -> bool:
    """Whether it gives an integer that its integer operands bound."""
    is_integer = len(op.results) == 1 and op.result.dtype in (I32, I64)
    if isinstance(op, ops.Map | ops.Reduce | ops.Extreme):
        return is_integer and op.function in ((*_ARITHMETIC, "mod") if isinstance(op, ops.Map) else ("min", "max"))
    return is_integer and isinstance(op, ops.Cast | ops.Relabel | ops.Constant | ops.Scalar | ops.Index)


@once_a_program
def _survey(program: Program) -> _Survey:
    every, host, shaped, exact = list(program.body.walk()), set[Value](), set[Value](), set[Value]()
    shapes = {var for op in every if isinstance(op, ops.Access | ops.Pick) for var in op.tensor.shape}
    shapes |= {var for tensor in program.tensors for var in tensor.shape}
    for op in filter(_passes_on, every):
        if not isinstance(op, ops.Index) and not op.result.axes and host.issuperset(op.operands):
            host.add(op.result)
            reads_shape = isinstance(op, ops.Scalar) and shapes.intersection(variables(op.expr))
            if reads_shape or shaped.intersection(op.operands):
                shaped.add(op.result)
        is_sum = ops.is_map(op, "add", "sub")
        if shaped.intersection(op.operands) or (is_sum and exact.intersection(op.operands)):
            exact.add(op.result)

    indices: set[Value] = set()
    for op in reversed(every):
        if isinstance(op, ops.Load | ops.Store | ops.Bind | ops.Pick):
            indices.update(op.positions if isinstance(op, ops.Access) else op.operands)
        elif not op.blocks and op.result.dtype != I32:
            exact.update(op.operands)
        if _passes_on(op) and op.result in indices:
            indices.update(op.operands)
        elif _passes_on(op) and op.result in exact and not ops.is_map(op, "mod") and op.result not in shaped:
            exact.update(op.operands)
    exact |= indices
    scalars = {op.expr for op in every if isinstance(op, ops.Scalar) and op.result.dtype == I32}
    arguments = [var for var in program.parameters if var in scalars and var not in shapes]
    bounding = [op for op in every if _passes_on(op) or isinstance(op, ops.Bind | ops.Pick)]
    return _Survey(bounding, exact, shaped, arguments)


def refuse_overflow(program: Program, values: Mapping[Var, Any]) -> dict[Var, range]:
    """Returns, for the integer arguments, values for which the call would pass as well."""
    survey = _survey(program)
    own = {var: (int(values[var]), int(values[var])) for var in survey.arguments}
    if failure := _first_failure(survey, values, own):
        raise failure
    for bits in range(31, max((abs(low).bit_length() for low, _ in own.values()), default=31) - 1, -1):
        for is_signed in True, False:
            wide = {var: (-(2**bits) * (low < 0 or is_signed), 2**bits - 1) for var, (low, _) in own.items()}
            if not _first_failure(survey, values, wide):
                return {var: range(low, high + 1) for var, (low, high) in wide.items()}
    return {var: range(low, low + 1) for var, (low, _) in own.items()}


def _first_failure(survey: _Survey, values: Mapping[Var, Any], arguments: dict[Var, _Interval]) -> ArgumentError | None:
    found: dict[Value, _Interval | None] = {}
    bound: dict[Expr, _Interval | None] = {**arguments}  # type: ignore[dict-item]
    items: dict[Any, list[int]] = {}  # the extents of each item that a list may give

    def host(size: Expr) -> _Interval | None:
        if size in bound:
            return bound[size]
        if any(var in bound and var not in values for var in variables(size)):
            return None
        own = [var for var in variables(size) if var in items]
        choices = zip(*map(items.__getitem__, own)) if own else [()]
        numbers = [evaluate(size, {**values, **dict(zip(own, x))} if own else values) for x in choices]
        return min(numbers), max(numbers)

    for op in survey.bounding:
        if isinstance(op, ops.Bind):
            bound[op.var] = found.get(op.operands[0])
        elif isinstance(op, ops.Pick):
            tensor = op.tensor
            items |= {
                var: [evaluate(item.shape[d], values) for item in tensor.items] for d, var in enumerate(tensor.shape)
            }
        elif isinstance(op, ops.Constant):
            found[op.result] = int(op.value), int(op.value)
        elif isinstance(op, ops.Scalar):
            found[op.result] = host(op.expr)
        elif isinstance(op, ops.Index):
            stop = host(op.axis.stop if op.axis.open else op.axis.extent)
            found[op.result] = (0, stop[1] - 1) if stop and stop[1] > 0 else None
        else:
            function = op.function if isinstance(op, ops.Map) else None
            operands = [found.get(x) for x in op.operands[function == "select" :]]
            if op.result in survey.shaped and function in ("floordiv", "mod") and operands[1] == (0, 0):
                return ArgumentError("This arithmetic on a shape divides by zero.", "Pass other sizes.", op.location)
            own = _bounds(function, *filter(None, operands)) if all(operands) else None
            if own and op.result.dtype == I32 and not -_LIMIT <= own[0] <= own[1] < _LIMIT:
                if op.result in survey.exact and isinstance(op, ops.Map):
                    most = max(own, key=abs)
                    fact = f"This arithmetic on positions or sizes reaches {most}, which needs over 32 bits."
                    return ArgumentError(fact, "Convert an operand first, with .to(torch.int64) or * 1.0.", op.location)
                own = None
            found[op.result] = own
    return None


def _bounds(function: str | None, x: _Interval, y: _Interval | None = None) -> _Interval:
    if y is None:
        return {"neg": (-x[1], -x[0]), "abs": (0, max(-x[0], x[1]))}.get(function or "", x)
    if function == "mod":
        return (x[0] % y[0],) * 2 if x[0] == x[1] and y[0] == y[1] != 0 else (min(0, y[0] + 1), max(0, y[1] - 1))
    if function == "select":
        corners = [*x, *y]
    elif function == "floordiv":
        corners = [a // b if b else 0 for a in x for b in (*y, -1, 0, 1) if y[0] <= b <= y[1]]
    else:
        corners = [_AT_CORNERS[function or ""](a, b) for a in x for b in y]
    return min(corners), max(corners)
