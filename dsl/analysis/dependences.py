"""Which of a block's operations need which, within one pass through it."""

import math
from collections.abc import Iterable, Mapping

from tilewright.core.dtypes import F32
from tilewright.ir.ops import Cast, Dot, Elementwise, Loop, Reduce, is_map
from tilewright.ir.planned_ops import ClearEdge, LocalStore, Mma, TmemLoad
from tilewright.ir.tile import Block, Op, Value


def is_chain(loop: Loop) -> bool:
    """Whether one of its matmuls multiplies what is computed from another's result, or from a carried value."""
    found = {value for block in loop.blocks for value in block.parameters}
    for op in (op for block in loop.blocks for op in block.ops):
        if isinstance(op, Dot | Mma) and found.intersection(op.operands[:2]):
            return True
        if isinstance(op, Dot | Mma | TmemLoad) or found.intersection(op.operands):
            found.update(op.results)
    return False


def find_chains(body: Block) -> list[Loop]:
    return [loop for loop in body.find(Loop) if is_chain(loop)]


def matmul_sums(body: Block) -> set[Value]:
    """Matmuls' results, and what they are scaled, capped, added up and carried to."""
    found = {op.result for op in body.find(Dot) if op.result.dtype == F32}

    def visit(block: Block) -> None:
        for op in block.ops:
            for inner in op.blocks:
                visit(inner)
                found.update(x for x, value in zip(op.results, inner.yields, strict=True) if value in found)
            if is_map(op, "add", "sub", "mul", "div", "select", "tanh") and found.intersection(op.operands):
                found.add(op.result)

    visit(body)
    return found


def is_only_rounded(value: Value, users: Mapping[Value, list[Op | Block]], *, or_summed: bool = False) -> bool:
    """Whether nothing sees it, or a multiple of it, in more than 16 bits. With `or_summed`, a sum of it may."""

    def hides(op: Op | Block) -> bool:
        if isinstance(op, Cast) and op.result.dtype != F32:
            return op.result.dtype.is_float
        if isinstance(op, Cast) or is_map(op, "mul", "div", "select"):
            return is_only_rounded(op.result, users, or_summed=or_summed and is_map(op, "select"))
        return or_summed and isinstance(op, Reduce) and op.function == "add"

    return all(map(hides, dict.fromkeys(users[value])))


def first_to_use(value: Value, block: Block, users: Mapping[Value, list[Op | Block]], threads: int) -> Op | None:
    """The first matmul or store to shared memory of a block that can't start until all of `value` is there.

    A matmul needs the factors of its sums only when it has ended.
    """
    own = [op for op in block.ops if op in users[value] and not (isinstance(op, Mma) and value in op.added[1:])]
    found = [first_to_use(op.result, block, users, threads) if isinstance(op, Elementwise) else op for op in own]
    return min((op for op in found if op and _uses_all(op, threads)), key=block.ops.index, default=None)


def _uses_all(op: Op, threads: int) -> bool:
    """A matmul that touches no memory may be moved past a barrier. Of threads with equal elements, only one stores."""
    if not isinstance(op, LocalStore):
        return isinstance(op, Mma) and op.tiling.instruction.reads_shared
    return math.prod(digit.extent for digit in op.operands[0].register_layout.threads.digits) == threads


class Dependences:
    def __init__(self, block: Block) -> None:
        self.ops = list(block.ops)
        self.definitions = {value: op for op in self.ops for value in op.results}
        self._cleared = {op.operands[0]: op for op in block.own(ClearEdge)}

    def inputs(self, op: Op) -> list[Op]:
        """Whatever reads a tile needs its edge cleared, too."""
        values = [value for inner in op.walk() for value in inner.operands]
        values += [value for inner in op.walk() for block in inner.blocks for value in block.yields]
        found = (table.get(value) for value in values for table in (self.definitions, self._cleared))
        return [other for other in found if other and other is not op]

    def before(self, ops: Iterable[Op]) -> list[Op]:
        """Those, and all that they need, in order."""
        found = set(ops)
        for op in reversed(self.ops):
            found.update(self.inputs(op) if op in found else ())
        return [op for op in self.ops if op in found]

    def after(self, values: Iterable[Value]) -> set[Op]:
        """All that need any of those."""
        values, found = set(values), set[Op]()
        for op in self.ops:
            if values.intersection(op.operands) or found.intersection(self.inputs(op)):
                found.add(op)
        return found

    def feeds(self, first: Mma, second: Mma) -> bool:
        """Whether `second` multiplies what is computed from the result of `first`."""
        return first in self.before(filter(None, map(self.definitions.get, second.multiplied)))
