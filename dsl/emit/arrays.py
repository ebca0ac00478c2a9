"""Finds the register arrays that have a shorter spelling than a declaration and a loop over their elements."""

from collections.abc import Iterator

from tilewright.core.index import Expr, walk
from tilewright.ir.thread import (
    Array,
    Assign,
    Declare,
    Element,
    For,
    Instruction,
    Span,
    Statement,
    expressions,
    statements,
)


def _parts(*values: Expr) -> Iterator[Element | Span]:
    return (part for value in values for part in walk(value) if isinstance(part, Element | Span))


def _mentions(body: list[Statement]) -> Iterator[Element | Span]:
    return (part for statement in statements(body) for part in _parts(*expressions(statement)))


def find_scalars(body: list[Statement]) -> set[Array]:
    """The arrays of one register that no instruction takes as an array."""
    parts = list(_mentions(body))
    return {x.array for x in parts if x.array.count == 1} - {x.array for x in parts if isinstance(x, Span)}


def elementwise(statement: Statement) -> tuple[Array, Expr] | None:
    """Of a loop that only sets each element of an array, and reads none of the others: that array, and the value."""
    match statement:
        case For(var, body=[Assign(Element() as target, value)], unrolled=True) if target.index == var:
            is_whole = statement.stop.high == target.array.count
            if is_whole and all(x == target for x in _parts(value) if x.array is target.array):
                return target.array, value
    return None


def find_needless(body: list[Statement], scalars: set[Array]) -> set[Statement]:
    """The declarations with no value, of arrays that the first statement to name them sets as a whole."""
    waiting: dict[Array, Statement] = {}
    needless = set()
    for statement in body:
        if isinstance(statement, Declare) and isinstance(statement.target, Array) and statement.value is None:
            waiting[statement.target] = statement
        elif waiting:
            if (made := _made(statement, scalars)) in waiting:
                needless.add(waiting[made])
            for part in _mentions([statement]):
                waiting.pop(part.array, None)
    return needless


def _made(statement: Statement, scalars: set[Array]) -> Array | None:
    """The array that it sets as a whole, without reading it."""
    match statement:
        case Instruction(_, (Span() as output,), inputs) if output == output.array.span():
            array = output.array
        case Instruction(_, (Element() as target,), inputs) if target.array in scalars:
            array = target.array
        case Assign(Element() as target, value) if target.array in scalars:
            array, inputs = target.array, (value,)
        case For() if found := elementwise(statement):
            array, inputs = found[0], (found[1],)
        case _:
            return None
    return None if any(part.array is array for part in _parts(*inputs)) else array
