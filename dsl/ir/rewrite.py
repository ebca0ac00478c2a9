"""Makes and edits the tile IR."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tilewright.core.dtypes import F32, I32, MEMORY_TYPES, DType
from tilewright.core.errors import Location
from tilewright.core.index import Expr
from tilewright.ir.functions import FUNCTIONS
from tilewright.ir.ops import Cast, Constant, Grid, Index, Loop, Map, Reduce, Scalar, Window
from tilewright.ir.planned_ops import Origin
from tilewright.ir.tile import Axis, Block, Op, Subscript, Value, joined_axes


class Builder:
    """Appends operations to a list, all with one location."""

    def __init__(self, ops: list[Op], location: Location) -> None:
        self.ops, self.location = ops, location

    def add(self, op: Op, operands: Iterable[Value], result: Value) -> Value:
        self.effect(op, operands)
        op.results = [result]
        return result

    def effect(self, op: Op, operands: Iterable[Value] = ()) -> None:
        op.operands, op.location = list(operands), self.location
        self.ops.append(op)

    def constant(self, value: float, dtype: DType = F32, axes: tuple[Axis, ...] = ()) -> Value:
        return self.add(Constant(value), [], Value(dtype, axes))

    def scalar(self, expr: Expr) -> Value:
        return self.add(Scalar(expr), [], Value(expr.type))

    def index(self, axis: Axis) -> Value:
        return self.add(Index(axis), [], Value(I32, () if axis.each else (axis,)))

    def origin(self, axis: Axis) -> Value:
        """The coordinate at which the current tile starts."""
        return self.index(axis) if axis.each else self.add(Origin(axis), [], Value(I32))

    def map(self, function: str | Map, *operands: Value | float) -> Value:
        """A Python int is an i32, and a float an f32."""
        op = Map(function) if isinstance(function, str) else function
        values = [x if isinstance(x, Value) else self.constant(x, I32 if isinstance(x, int) else F32) for x in operands]
        return self.add(op, values, Value(FUNCTIONS[op.function].result or values[-1].dtype, joined_axes(values)))

    def scale(self, value: Value, factors: Iterable[Value], gain: float = 1) -> Value:
        """`value` over `gain`, times each of `factors`."""
        for factor in [self.constant(1 / gain), *factors] if gain != 1 else factors:
            value = self.map("mul", value, factor)
        return value

    def reduce(self, value: Value, axis: Axis, function: str, segment: int = 1) -> Value:
        axes = tuple(other for other in value.axes if other is not axis)
        return self.add(Reduce(axis, function, segment), [value], Value(value.dtype, axes))

    def cast(self, value: Value, dtype: DType) -> Value:
        """`value` as `dtype`, by way of i32 for a byte, and of f32 for a narrower float."""
        if value.dtype == dtype:
            return value
        if I32 not in (value.dtype, dtype) and (value.dtype in MEMORY_TYPES or dtype in MEMORY_TYPES):
            return self.cast(self.cast(value, I32), dtype)
        if F32 not in (value.dtype, dtype) and (value.dtype.is_float or dtype.is_float):
            value = self.cast(value, F32)
        return self.add(Cast(), [value], Value(dtype, value.axes))


class Rewriter:
    """Edits a body, and keeps its definitions, its uses and the block of each operation up to date."""

    def __init__(self, body: Block) -> None:
        self.definitions, self.users = body.definitions(), body.users()
        self.parents = {op: block for block in body.blocks() for op in block.ops}

    def insert_before(self, anchor: Op, *ops: Op) -> None:
        self._insert(anchor, 0, ops)

    def insert_after(self, anchor: Op, *ops: Op) -> None:
        self._insert(anchor, 1, ops)

    @contextmanager
    def before(self, anchor: Op) -> Iterator[Builder]:
        yield (build := Builder([], anchor.location))
        self.insert_before(anchor, *build.ops)

    @contextmanager
    def after(self, anchor: Op) -> Iterator[Builder]:
        yield (build := Builder([], anchor.location))
        self.insert_after(anchor, *build.ops)

    @contextmanager
    def replacing(self, op: Op) -> Iterator[Builder]:
        """The last operation that is built takes over the results of `op`."""
        with self.before(op) as build:
            yield build
            build.ops[-1].results = op.results
        self.erase(op)

    def erase(self, *ops: Op) -> None:
        """Takes them out. They may be inserted again elsewhere."""
        for op in ops:
            self.parents.pop(op).ops.remove(op)
            for value in op.operands:
                self.users[value].remove(op)

    def set_operands(self, op: Op, operands: list[Value]) -> None:
        for value in op.operands:
            self.users[value].remove(op)
        op.operands = operands
        for value in operands:
            self.users[value].append(op)

    def set_results(self, op: Op, results: list[Value]) -> None:
        op.results = results
        self.definitions |= dict.fromkeys(results, op)

    def replace_uses(self, old: Value, new: Value) -> None:
        for user in self.users.pop(old, ()):
            values = user.operands if isinstance(user, Op) else user.yields
            values[values.index(old)] = new
            self.users[new].append(user)

    def _insert(self, anchor: Op, step: int, ops: Sequence[Op]) -> None:
        block = self.parents[anchor]
        at = block.ops.index(anchor) + step
        block.ops[at:at] = ops
        for op in ops:
            self.parents[op] = block
            self.set_results(op, op.results)
            for value in op.operands:
                self.users[value].append(op)


def clone(block: Block, given: Mapping[Any, Axis | Value] | None = None) -> Block:
    """A copy, from before layouts, with values and axes of its own, but for those whose stand-ins are `given`."""
    copies: dict[Any, Any] = dict(given or {})

    def own(x: Any) -> Any:
        if isinstance(x, Value):
            return copies.get(x) or copies.setdefault(x, Value(x.dtype, own(x.axes), x.name))
        if isinstance(x, Axis):
            return copies.get(x) or copies.setdefault(x, replace(x, parent=own(x.parent), group=own(x.group)))
        if isinstance(x, Subscript):
            return Subscript(own(x.axis), x.offset)
        if isinstance(x, Window):
            return x._replace(axis=own(x.axis))
        return type(x)(map(own, x)) if type(x) in (tuple, list) else x

    def copy(block: Block) -> Block:
        ops = [op.copy(own(op.operands), own(op.results), map(copy, op.blocks)) for op in block.ops]
        for op in ops:
            vars(op).update({name: own(value) for name, value in op.attributes.items()})
        return Block(ops, own(block.parameters), own(block.yields))

    return copy(block)


def copy_ops(ops: Iterable[Op], values: dict[Value, Value]) -> list[Op]:
    """The same operations, with all that is decided of them. Each value that they make gets a twin, in `values`."""

    def twins(own: list[Value]) -> list[Value]:
        return [values.setdefault(value, replace(value)) for value in own]

    def known(own: list[Value]) -> list[Value]:
        return [values.get(value, value) for value in own]

    def block(own: Block) -> Block:
        parameters = twins(own.parameters)
        return Block(copy_ops(own.ops, values), parameters, known(own.yields))

    return [op.copy(known(op.operands), twins(op.results), map(block, op.blocks)) for op in ops]


def remove_dead(body: Block, *kept: type[Op]) -> None:
    """Keeps what has an effect or is of a `kept` kind, the control flow around it, and what those need."""
    needs: dict[Value, list[Value]] = {}
    live, needed, pending = set[Value](), set[Op](), list[Value]()
    for op in reversed(body.walk()):
        if op.has_effect or isinstance(op, kept) or any(needed.intersection(block.ops) for block in op.blocks):
            needed.add(op)
            pending += [] if isinstance(op, Loop) else op.operands
        for i, result in enumerate(op.results):
            if isinstance(op, Loop):
                (block,) = op.blocks
                needs[result] = [block.parameters[i]]
                needs[block.parameters[i]] = [op.operands[i], block.yields[i], result]
            else:
                needs[result] = [*op.operands, *(block.yields[i] for block in op.blocks)]
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += needs.get(value, ())

    for block in body.blocks():
        block.ops = [op for op in block.ops if isinstance(op, Grid) or op in needed or live.intersection(op.results)]
        for op in (op for op in block.ops if op.blocks):
            keep_results(op, [i for i, result in enumerate(op.results) if result in live])


def keep_results(op: Op, kept: list[int]) -> None:
    """Drops the other values that a loop carries, or that a branch gives."""
    op.results = [op.results[i] for i in kept]
    for block in op.blocks:
        block.yields = [block.yields[i] for i in kept]
    if isinstance(op, Loop):
        op.operands, op.blocks[0].parameters = ([x[i] for i in kept] for x in (op.operands, op.blocks[0].parameters))
