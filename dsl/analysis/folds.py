"""Whether a loop only folds terms into a value that it carries, by one associative function.

    for k in tw.loop(K):
        acc += a[m, k] @ b[n, k].T      # a fold by add
        top = tw.maximum(top, x[m, k].max(1))      # by max

Nothing else in the loop sees such a value. So its terms may be regrouped: kept apart by threads, by blocks or in a
matrix unit, and joined after the loop.
"""

from typing import NamedTuple

from tilewright.ir.tile import Op, Value

ASSOCIATIVE = ("add", "mul", "min", "max", "and", "or", "xor")


class Step(NamedTuple):
    op: Op
    term: Value | None  # None where a matrix instruction adds its own matmul


class Fold(NamedTuple):
    function: str  # a subtraction counts as "add"
    steps: list[Step]


def find_folds(loop: Op) -> list[Fold | None]:
    """For each carried value, its fold of one step or more, if it is one."""
    (body,) = loop.blocks
    users, own = body.users(), set(body.ops)

    def fold(running: Value, final: Value) -> Fold | None:
        functions, steps = set(), []
        while users[running] != [body]:
            op, *others = users[running] or [body]
            if others or not isinstance(op, Op) or op not in own:
                return None
            if op.kind == "mma" and op.added[:1] == [running]:
                function, term = "add", None
            elif op.kind == "map" and op["function"] in (*ASSOCIATIVE, *["sub"] * (op.operands[0] is running)):
                function, (term,) = op["function"].replace("sub", "add"), set(op.operands) - {running}
            else:
                return None
            functions.add(function)
            steps.append(Step(op, term))
            running = op.result
        return Fold(functions.pop(), steps) if running is final and len(functions) == 1 else None

    return list(map(fold, body.parameters, body.yields))
