"""Whether a loop only folds terms into a value that it carries, by one associative function.

    for k in tw.loop(K):
        acc += a[m, k] @ b[n, k].T      # a fold by add
        top = tw.maximum(top, x[m, k].max(1))      # by max

Nothing else in the loop sees such a value. So its terms may be regrouped: kept apart by threads, by blocks or in a
matrix unit, and joined after the loop. The same holds for a merge that is all that a grid does to a tensor.
"""

from typing import NamedTuple

from tilewright.ir.functions import ASSOCIATIVE
from tilewright.ir.ops import Access, Loop, Map, Store
from tilewright.ir.planned_ops import Mma
from tilewright.ir.tile import Block, Op, Value


class Step(NamedTuple):
    op: Op
    term: Value | None  # None where a matrix instruction adds its own product


class Fold(NamedTuple):
    function: str  # a subtraction counts as "add"
    steps: list[Step]

    @property
    def mmas(self) -> list[Mma]:
        """Its steps, if they are all matrix instructions that add in place, with no factor."""
        found = [op for op, _ in self.steps if isinstance(op, Mma) and len(op.added) == 1]
        return found if len(found) == len(self.steps) else []


def find_folds(loop: Loop, *, nested: bool = False) -> list[Fold | None]:
    """For each carried value, its fold of one step or more, if it is one. Steps may be in `nested` loops, if so."""
    (body,) = loop.blocks
    users, own = body.users(), set(body.ops)

    def fold(running: Value, final: Value) -> Fold | None:
        functions, steps = set(), []
        while users[running] != [body]:
            op, *others = users[running] or [body]
            if others or not isinstance(op, Op) or op not in own:
                return None
            if nested and isinstance(op, Loop):
                if not (inner := find_folds(op, nested=True)[position := op.operands.index(running)]):
                    return None
                functions.add(inner.function)
                steps += inner.steps
                running = op.results[position]
                continue
            if isinstance(op, Mma) and op.added[:1] == [running]:
                function, term = "add", None
            elif isinstance(op, Map) and op.function in (*ASSOCIATIVE, *["sub"] * (op.operands[0] is running)):
                function, (term,) = op.function.replace("sub", "add"), set(op.operands) - {running}
            else:
                return None
            functions.add(function)
            steps.append(Step(op, term))
            running = op.result
        return Fold(functions.pop(), steps) if running is final and len(functions) == 1 else None

    return list(map(fold, body.parameters, body.yields))


def find_grid_folds(body: Block) -> list[Store]:
    """The merges to a tensor that nothing but their like touches."""
    accesses = body.find(Access)
    others = {(op.tensor.storage, getattr(op, "merge", None)) for op in accesses}

    def is_alone(store: Store) -> bool:
        return all(merge == store.merge or storage != store.tensor.storage for storage, merge in others)

    return [op for op in accesses if isinstance(op, Store) and op.merge and not op.tensor.items and is_alone(op)]
