"""Builds thread IR statement by statement, and prunes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilewright.core.dtypes import DType
from tilewright.core.errors import Location
from tilewright.core.index import FALSE, TRUE, ZERO, Const, Expr, Var, expr, linear, terms_of, variables, walk
from tilewright.ir.instructions import check_signature
from tilewright.ir.thread import (
    Array,
    Assign,
    Comment,
    Declare,
    Elect,
    Element,
    For,
    If,
    Instruction,
    Statement,
    bodies,
    expressions,
    statements,
)


@dataclass
class _Scope:
    body: list[Statement]
    is_unrolled: bool = False
    declared: set[Var] = field(default_factory=set)
    hoisted: dict[Expr, Var] = field(default_factory=dict)  # out of it, if it is an unrolled loop


class Writer:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._scopes = [_Scope([])]
        self._static: set[Var] = set()

    @property
    def body(self) -> list[Statement]:
        return self._scopes[-1].body

    def comment(self, text: str) -> None:
        self.body.append(Comment(text))

    def declare(self, var: Var, value: Expr | int) -> Var:
        self.body.append(Declare(var, expr(value)))
        self._scopes[-1].declared.add(var)
        return var

    def bind(self, var: Var, value: Expr) -> None:
        """Declares it, unless an open scope has."""
        (self.assign if any(var in scope.declared for scope in self._scopes) else self.declare)(var, value)

    def let(self, name: str, value: Expr) -> Expr:
        """`value` under a name, unless it is a name or a number already."""
        return value if isinstance(value, Var | Const) else self.declare(Var.like(name, value), value)

    def array(self, name: str, type: DType, count: int, value: Expr | None = None) -> Array:
        array = Array(name, type, count)
        self.body.append(Declare(array, value))
        return array

    def assign(self, target: Var | Element, value: Expr | int) -> None:
        self.body.append(Assign(target, expr(value)))

    def do(self, name: str, *inputs: Expr | int, out: Expr | None = None, **attrs: Any) -> None:
        outputs = () if out is None else (out,)
        self.body.append(step := Instruction(name, outputs, tuple(map(expr, inputs)), attrs, self.location))
        check_signature(step)

    def is_static(self, value: Expr) -> bool:
        """Whether unrolling makes `value` a constant."""
        return self._static.issuperset(variables(value)) and not any(isinstance(x, Element) for x in walk(value))

    def split(self, value: Expr) -> tuple[Expr, Expr]:
        """An integer as the terms that are the same throughout the open unrolled loops, and the others."""
        terms, constant = terms_of(value)
        local = {var for scope in self._unrolled_scopes() for var in scope.declared}
        varying = {t for t in terms if any(x in local or isinstance(x, Element) for x in walk(t))}
        fixed = linear([(t, c) for t, c in terms.items() if t not in varying])
        return fixed, linear([(t, c) for t, c in terms.items() if t in varying], constant)

    def hoist(self, name: str, value: Expr) -> Expr:
        """`value`, with the first half of its `split` computed once, under a name, before those loops."""
        (fixed, varying), scopes = self.split(value), self._unrolled_scopes()
        if not scopes or isinstance(fixed, Var | Const):
            return value
        if fixed not in scopes[0].hoisted:
            var = scopes[0].hoisted[fixed] = Var.like(name, fixed)
            self._scopes[-len(scopes) - 1].body.append(Declare(var, fixed))
        return scopes[0].hoisted[fixed] + varying

    def _unrolled_scopes(self) -> list[_Scope]:
        first = max(i for i, scope in enumerate(self._scopes) if not scope.is_unrolled)
        return self._scopes[first + 1 :]

    @contextmanager
    def into(self, body: list[Statement], *, is_unrolled: bool = False) -> Iterator[None]:
        self._scopes.append(_Scope(body, is_unrolled))
        yield
        self._scopes.pop()

    @contextmanager
    def unrolled(self, count: int, name: str = "i") -> Iterator[Expr]:
        if count == 1:
            yield ZERO
            return
        loop = For(Var(name, high=count - 1), ZERO, expr(count), expr(1), [], unrolled=True)
        self._static.add(loop.var)
        with self.into(loop.body, is_unrolled=True):
            self._scopes[-1].declared.add(loop.var)
            yield loop.var
        self.body.append(loop)

    @contextmanager
    def loop(self, var: Var, start: Expr, stop: Expr, step: Expr | int = 1) -> Iterator[None]:
        loop = For(var, start, stop, expr(step), [])
        with self.into(loop.body):
            yield
        self.body.append(loop)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition == TRUE:
            yield
            return
        branch = If(condition, [])
        with self.into(branch.body):
            yield
        if condition != FALSE:
            self.body.append(branch)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just closed."""
        branch = self.body[-1]
        assert isinstance(branch, If)
        with self.into(branch.otherwise):
            yield

    @contextmanager
    def elect(self) -> Iterator[None]:
        statement = Elect([])
        with self.into(statement.body):
            yield
        self.body.append(statement)


def _defined(statement: Statement) -> Var | None:
    target = statement.target if isinstance(statement, Declare | Assign) else None
    return target if isinstance(target, Var) else None


def prune(body: list[Statement]) -> list[Var]:
    """Removes the scalars that nothing needs, and returns the variables that the program still reads."""
    needs: dict[Var | None, list[Var]] = {}
    for statement in statements(body):
        needs.setdefault(_defined(statement), []).extend(variables(*expressions(statement)))
    live: dict[Var, None] = {}
    pending = needs.get(None, [])
    while pending:
        if (var := pending.pop()) not in live:
            live[var] = None
            pending += needs.get(var, [])
    for inner in [body, *(inner for statement in statements(body) for inner in bodies(statement))]:
        inner[:] = [statement for statement in inner if (target := _defined(statement)) is None or target in live]
    return list(live)
