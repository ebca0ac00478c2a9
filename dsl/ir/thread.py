"""The thread IR: what one thread runs, and the record of how it is launched.

Statements act on mutable scalars and register arrays. Loops over registers stay rolled and are marked `unrolled`;
only their variables may index an array. Types narrower than 32 bits travel packed in i32 words, first element
lowest. Global addresses are i64 and shared ones i32. There is no early exit, and every variable is declared in a
scope that encloses its uses, so that both back ends can print a program as it stands. A statement's `location` is the
author's line that it serves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.core.dtypes import I64, DType
from tilewright.core.errors import Location
from tilewright.core.index import Expr, Var, expr
from tilewright.core.schedule import Schedule

NOWHERE = Location("", 0)


@dataclass(eq=False, repr=False)
class Array:
    """Registers."""

    name: str
    type: DType
    count: int

    def __repr__(self) -> str:
        return self.name

    def __getitem__(self, index: Expr | int) -> Element:
        return Element(self, expr(index))

    def span(self, start: Expr | int = 0, count: int | None = None) -> Span:
        return Span(self, expr(start), count or self.count)


class Element(Expr):
    def __init__(self, array: Array, index: Expr) -> None:
        self.array, self.index, self.type, self.args = array, index, array.type, (index,)
        self._key = (id(array), index)

    def __str__(self) -> str:
        return f"{self.array}[{self.index}]"


class Span(Expr):
    """Consecutive registers, as one operand of an instruction."""

    def __init__(self, array: Array, start: Expr, count: int) -> None:
        self.array, self.start, self.count, self.type, self.args = array, start, count, array.type, (start,)
        self._key = (id(array), start, count)

    def __str__(self) -> str:
        return f"{self.array}[{self.start} :+ {self.count}]"


class Constant(Var):
    """A number with a name. It is declared as a variable is, and never assigned."""

    def __init__(self, name: str, value: int, remark: str = "") -> None:
        super().__init__(name, expr(value).type, value, value, abs(value))
        self.remark = remark


class TensorMap(Var):
    """A parameter that describes memory to TMA. Dimensions go from the innermost out.

    `extents` and `box` count elements of `element_bytes`. `strides` count bytes, and omit the innermost dimension's.
    A `swizzle` of 16 is none. Elements are plain bits, unless it is to add `floats`.
    """

    def __init__(
        self,
        name: str,
        pointer: Var,
        element_bytes: int,
        extents: tuple[Expr, ...],
        strides: tuple[Expr, ...],
        box: tuple[int, ...],
        swizzle: int,
        floats: DType | None = None,
    ) -> None:
        super().__init__(name, I64)
        self.pointer, self.element_bytes, self.extents, self.strides = pointer, element_bytes, extents, strides
        self.box, self.swizzle, self.floats = box, swizzle, floats


@dataclass(eq=False)
class Declare:
    """Makes a variable, or an array with every register set to `value`. Without one, it is written before use."""

    target: Var | Array
    value: Expr | None = None
    location: Location = NOWHERE


@dataclass(eq=False)
class Assign:
    target: Var | Element
    value: Expr
    location: Location = NOWHERE


@dataclass(eq=False)
class Instruction:
    """One of `instructions.INSTRUCTIONS`."""

    name: str
    outputs: tuple[Expr, ...]
    inputs: tuple[Expr, ...]
    attrs: dict[str, Any]
    location: Location


@dataclass(eq=False)
class Routine:
    """Scalar arithmetic that is printed once, as a function. `results` are among the variables that it declares."""

    name: str
    purpose: str
    parameters: tuple[Var, ...]
    body: list[Statement]
    results: tuple[Var, ...]


@dataclass(eq=False)
class Apply:
    """Runs a routine. Its results are assigned to `targets`; or, if they are the targets, declared here."""

    routine: Routine
    arguments: tuple[Expr, ...]
    targets: tuple[Var, ...]
    location: Location = NOWHERE

    @property
    def declares(self) -> bool:
        return self.targets == self.routine.results


@dataclass(eq=False)
class For:
    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: list[Statement]
    unrolled: bool = False
    location: Location = NOWHERE


@dataclass(eq=False)
class If:
    """The condition is the same throughout a warp."""

    condition: Expr
    body: list[Statement]
    otherwise: list[Statement] = field(default_factory=list)
    location: Location = NOWHERE


@dataclass(eq=False)
class Elect:
    """One lane of the warp, always the same one, runs the body."""

    body: list[Statement]
    location: Location = NOWHERE


@dataclass(eq=False)
class Comment:
    text: str


Statement = Declare | Assign | Instruction | Apply | For | If | Elect | Comment


def bodies(statement: Statement) -> list[list[Statement]]:
    if isinstance(statement, If):
        return [statement.body, statement.otherwise]
    return [statement.body] if isinstance(statement, For | Elect) else []


def statements(body: list[Statement]) -> Iterator[Statement]:
    """Every statement inside, in program order, a parent before its children."""
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from statements(inner)


def expressions(statement: Statement) -> tuple[Expr, ...]:
    """What a statement itself reads or writes, apart from what it declares."""
    match statement:
        case Declare(_, value):
            return () if value is None else (value,)
        case Assign(target, value):
            return target, value
        case Instruction(_, outputs, inputs):
            return *outputs, *inputs
        case Apply(_, arguments, targets):
            return arguments if statement.declares else (*targets, *arguments)
        case For(_, start, stop, step):
            return start, stop, step
        case If(condition):
            return (condition,)
    return ()


PROCESSORS = Var("processors", low=1)  # how many multiprocessors the device has


@dataclass(eq=False)
class Function:
    """A kernel entry and its launch. It uses every one of its `parameters`. A launch of no blocks is skipped."""

    name: str
    parameters: list[Var]
    body: list[Statement]
    blocks: Expr
    threads: int
    shared_bytes: int  # dynamic; a back end that declares it statically launches with none
    cluster: int = 1
    overlap: bool = False  # may start before its predecessor ends
    resident: int = 0  # blocks that its compiler must leave registers for, and no more; or 0, to leave that to it


class Workspace(NamedTuple):
    """Scratch memory that lasts for one call: 256-byte aligned, and written before it is read."""

    pointer: Var
    nbytes: Expr


@dataclass(eq=False)
class Module:
    """A lowered kernel: functions to launch in order. Every host expression is over `parameters` and `PROCESSORS`."""

    name: str
    arch: str
    schedule: Schedule
    parameters: list[Var]  # the program's, and the workspaces' pointers
    workspaces: list[Workspace]
    functions: list[Function]


def count_instructions(body: list[Statement]) -> Counter[str]:
    """As written, on both sides of a branch, with unrolled loops unrolled."""
    counts = Counter[str]()
    for statement in body:
        counts.update([statement.name] if isinstance(statement, Instruction) else [])
        times = statement.stop.high if isinstance(statement, For) and statement.unrolled else 1
        for inner in bodies(statement):
            counts.update({name: count * times for name, count in count_instructions(inner).items()})
    return counts
