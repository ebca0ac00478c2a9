"""The state of one trace: the open blocks, the whole axes, and what the trace requires and assumes of a call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, NoReturn

from tilewright.core import index
from tilewright.core.errors import ArgumentError, Error, LanguageError, Location
from tilewright.core.index import TRUE, Call, Expr, Sum, Var
from tilewright.core.locations import author_line
from tilewright.ir.program import Requirement
from tilewright.ir.rewrite import Builder
from tilewright.ir.tensors import Tensor
from tilewright.ir.tile import Axis, Block, Op, Value
from tilewright.language.limits import MOST_OPERATIONS, UNROLLED

ACTIVE: ContextVar[Recorder] = ContextVar("recorder")


def refuse(fact: str, remedy: str, kind: type[Error] = LanguageError) -> NoReturn:
    raise kind(fact, remedy, author_line())


def refusal(fact: str, remedy: str) -> Callable[..., NoReturn]:
    """A method for something that Python allows and the language doesn't."""
    return lambda *args, **kwargs: refuse(fact, remedy)


def current() -> Recorder:
    if (recorder := ACTIVE.get(None)) is None:
        refuse("This is an operation of the tile language, but no kernel is running.", "Put @tw.kernel above the def.")
    return recorder


def build() -> Builder:
    """Appends to the innermost open block, at the author's current line."""
    recorder = current()
    if sum(scope.operations for scope in recorder.scopes) > MOST_OPERATIONS:
        refuse(f"With this line the kernel has over {MOST_OPERATIONS} operations.", UNROLLED)
    return Builder(recorder.scope.block.ops, author_line())


@dataclass(eq=False)
class RowBounds:
    """Of a loop over `axis`: an i32 tile for the start and for the stop of each of `rows`, if it has its own."""

    axis: Axis
    rows: Axis
    start: Value | None
    stop: Value | None
    neutral: dict[Value, str] = field(default_factory=dict)  # reductions that leave a row with no position at nothing


@dataclass(eq=False)
class Scope:
    """A block that is being traced. Its values can be used while it is open."""

    kind: str  # "kernel", "grid", "loop" or "if"
    axes: tuple[Axis, ...] = ()
    block: Block = field(default_factory=Block)
    bounds: RowBounds | None = None
    nested: int = 0  # the operations in the blocks that have ended inside it

    @property
    def operations(self) -> int:
        return len(self.block.ops) + self.nested


class ListItem(NamedTuple):
    """A list's run-time item. Picks with one `selector` take the same position."""

    selector: Hashable
    tensor: Tensor
    label: str
    item_labels: tuple[str, ...]


class Recorder:
    def __init__(self, number_storage: int) -> None:
        self.number_storage = number_storage  # see `Binding`
        self.scopes = [Scope("kernel")]
        self.values: dict[Any, Any] = {}  # this call's, for the program's parameters
        self.arguments: set[Value] = set()  # the run-time numbers
        self.labels: dict[Expr, str] = {}  # as the author would write each: "a.shape[0]"
        self.picks: dict[Expr, ListItem] = {}  # by the picked tensor's extents
        self.requirements: dict[Expr, Requirement] = {}
        self.constants: dict[Var, int] = {}
        self.unbound: dict[str, tuple[str, str]] = {}  # why a name was deleted, and the remedy
        self.code: CodeType | None = None  # the kernel's own, as rewritten
        self.assigned: dict[str, Location] = {}  # where that code gave each name to a tile, in a grid or loop
        self.origins: dict[int, str] = {}  # where a whole axis of each extent was first taken
        self.chunk_extents: dict[Var, Expr] = {}  # that the chunks which start at each variable cover
        self.bound: set[Var] = set()  # those that only the device knows
        self._wholes: dict[tuple[int, int], Axis] = {}
        self._segments: dict[tuple[Axis, int], Axis] = {}

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def close(self, scope: Scope) -> None:
        if self.scopes.pop() is not scope:
            refuse("An exception left a run-time loop or branch, and was caught.", "Don't catch it in the kernel.")

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        self.scopes.append(scope)
        try:
            yield
        finally:
            self.scopes.pop()

    def find(self, value: Value) -> tuple[Op, Block] | tuple[None, None]:
        """The operation that made a value that is in scope, and its block."""
        places = ((op, scope.block) for scope in reversed(self.scopes) for op in reversed(scope.block.ops))
        return next((place for place in places if value in place[0].results), (None, None))

    def sources(self, value: Value) -> list[Op]:
        """The operations in scope that it is computed from."""
        needed, found = {value}, []
        for op in (op for scope in reversed(self.scopes) for op in reversed(scope.block.ops)):
            if needed.intersection(op.results):
                found += op.walk()
                needed.update(operand for inner in op.walk() for operand in inner.operands)
        return found

    def whole(self, extent: int, taken: Sequence[Axis | None] = ()) -> Axis:
        """The first whole axis of this extent that isn't taken."""
        number = 0
        while (extent, number) in self._wholes and self._wholes[extent, number] in taken:
            number += 1
        name = f"whole{extent}" + (f"_{number}" if number else "")
        return self._wholes.setdefault((extent, number), Axis(name, index.expr(extent), whole=True, size=extent))

    def segments(self, parent: Axis, length: int) -> Axis:
        axis = Axis(f"{parent.name}_runs", index.ceil_div(parent.extent, length), parent=parent, segment=length)
        return self._segments.setdefault((parent, length), axis)

    def spell(self, size: Expr) -> str:
        """`size` in the author's words."""
        text = str(index.substitute(size, {var: Var(self.labels.get(var, var.name)) for var in index.variables(size)}))
        return text[1:-1] if isinstance(size, Sum | Call) and text[0] == "(" else text

    def pin(self, size: Expr, *, is_extent: bool = True) -> int:
        """The value of `size` in this call, which the program may now rely on."""
        found = set()
        for choice, _ in self._choices([size]):
            own = index.substitute(size, choice)
            self.constants |= {var: self.values[var] for var in index.variables(own)}
            try:
                found.add(int(index.evaluate(own, self.values)))
            except ZeroDivisionError:
                refuse(f"{self.spell(size)} divides by zero.", "Pass other sizes.", ArgumentError)
        if len(found) > 1 or (is_extent and min(found) < 0):
            fact = f"{self.spell(size)} is a whole axis, but it is {' or '.join(map(str, sorted(found)))}."
            refuse(fact, "A whole axis has one extent, of zero or more.", ArgumentError)
        self.origins.setdefault(min(found), self.spell(size))
        return min(found)

    def is_on_host(self, size: Expr) -> bool:
        return self.bound.isdisjoint(index.variables(size))

    def require(self, holds: Expr, fact: str, remedy: str, *values: Expr) -> None:
        """Adds a requirement, once for each item of the lists that it mentions."""
        if not self.is_on_host(holds):
            fact = f"{fact.replace('{}', 'a value that the kernel computes')} No call can check that."
            refuse(fact, "Compute it from shapes and integer arguments, or use tw.chunks.")
        for choice, labels in self._choices([holds, *values]):
            own, text = index.substitute(holds, choice), fact
            for label, item_label in labels.items():
                text = text.replace(label, item_label)
            if own != TRUE:
                numbers = tuple(index.substitute(value, choice) for value in values)
                self.requirements.setdefault(own, Requirement(own, text, remedy, numbers, author_line()))

    def guard(self, size: Expr) -> Expr:
        """Requires that `size` is in i32 what it is in Python, as the index algebra assumes."""
        for part in reversed(list(index.walk(size))):
            if isinstance(part, Call) and part.function in ("floordiv", "mod"):
                nonzero = index.equal(index.equal(part.args[1], 0), False)
                self.require(nonzero, f"{self.spell(part)} divides by zero.", "Pass other sizes.")
            if isinstance(part, Sum | Call):
                fits = index.every(index.less(-(2**31) - 1, part), index.less(part, 2**31))
                fact = f"{self.spell(part)} is {{}}, which needs over 32 bits."
                self.require(fits, fact, "Multiply by 1.0 first, to compute it in fp32.", part)
        return size

    def _choices(self, sizes: Sequence[Expr]) -> Iterator[tuple[dict[Expr, Expr], dict[str, str]]]:
        """For each way that the lists in `sizes` can be picked from, the items' extents and labels."""
        picks = [self.picks[var] for var in index.variables(*sizes) if var in self.picks]
        counts = {pick.selector: range(len(pick.item_labels)) for pick in picks}
        for positions in itertools.product(*counts.values()):
            chosen = dict(zip(counts, positions, strict=True))
            extents: dict[Expr, Expr] = {}
            for pick in picks:
                extents.update(zip(pick.tensor.shape, pick.tensor.items[chosen[pick.selector]].shape, strict=True))
            yield extents, {pick.label: pick.item_labels[chosen[pick.selector]] for pick in picks}
