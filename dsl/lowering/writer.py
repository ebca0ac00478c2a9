"""Builds thread IR statement by statement, and prunes it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilewright.core.dtypes import BOOL, F32, DType
from tilewright.core.errors import Location
from tilewright.core.index import FALSE, TRUE, ZERO, Const, Expr, Var, expr, linear, terms_of, variables, walk
from tilewright.ir.instructions import check_signature
from tilewright.ir.thread import (
    Apply,
    Array,
    Assign,
    Comment,
    Constant,
    Declare,
    Elect,
    Element,
    For,
    If,
    Instruction,
    Routine,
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
        self._constants: dict[tuple[str, int], Constant] = {}

    @property
    def body(self) -> list[Statement]:
        return self._scopes[-1].body

    @property
    def constants(self) -> list[Statement]:
        """Their declarations, which go before all else."""
        return [Declare(self._constants[key], expr(key[1])) for key in sorted(self._constants)]

    def constant(self, name: str, value: int, remark: str = "") -> Expr:
        """`value` under a name in capitals, unless it is zero."""
        found = self._constants.setdefault((name.upper(), value), Constant(name.upper(), value, remark))
        self._static.add(found)
        return found if value else ZERO

    def comment(self, text: str) -> None:
        self.body.append(Comment(text))

    def declare(self, var: Var, value: Expr | int) -> Var:
        self.body.append(Declare(var, expr(value), self.location))
        self._scopes[-1].declared.add(var)
        return var

    def bookmark(self) -> Callable[[str, Expr], Var]:
        """A way to declare variables here, after more has been written."""
        body, location, before = self.body, self.location, self.body[-1:]

        def declare(name: str, value: Expr) -> Var:
            before.append(statement := Declare(var := Var.like(name, value), value, location))
            body.insert(body.index(before[-2]) + 1 if before[1:] else 0, statement)
            return var

        return declare

    def bind(self, var: Var, value: Expr) -> None:
        """Declares it, unless an open scope has."""
        (self.assign if any(var in scope.declared for scope in self._scopes) else self.declare)(var, value)

    def let(self, name: str, value: Expr) -> Expr:
        """`value` under a name, unless it is a name or a number already."""
        return value if isinstance(value, Var | Const) else self.declare(Var.like(name, value), value)

    def array(self, name: str, type: DType, count: int, value: Expr | None = None) -> Array:
        array = Array(name, type, count)
        self.body.append(Declare(array, value, self.location))
        return array

    def zeroed(self, array: Array) -> None:
        """Declares one that statements already use."""
        self.body.append(Declare(array, zero_of(array.type), self.location))

    def assign(self, target: Var | Element, value: Expr | int) -> None:
        self.body.append(Assign(target, expr(value), self.location))

    def do(self, name: str, *inputs: Expr | int, out: Expr | None = None, **attrs: Any) -> None:
        outputs = () if out is None else (out,)
        self.body.append(step := Instruction(name, outputs, tuple(map(expr, inputs)), attrs, self.location))
        check_signature(step)

    def apply(self, routine: Routine, *arguments: Expr, to: tuple[Var, ...]) -> None:
        self.body.append(Apply(routine, arguments, to, self.location))

    @contextmanager
    def routine(self, name: str, purpose: str) -> Iterator[list[Var]]:
        """Makes a routine of the declarations inside, and applies it. Only those put in the list outlive it."""
        body, results = list[Statement](), list[Var]()
        with self.into(body):
            yield results
        own = {var for statement in body for var in _defined(statement)}
        parameters = tuple(x for x in variables(*(x for step in body for x in expressions(step))) if x not in own)
        routine = Routine(name, purpose, parameters, body, tuple(results))
        self.body.append(Apply(routine, parameters, routine.results, self.location))
        self._scopes[-1].declared.update(results)

    def is_static(self, value: Expr) -> bool:
        """Whether unrolling makes `value` a constant."""
        return self._static.issuperset(variables(value)) and not any(isinstance(x, Element) for x in walk(value))

    def split(self, value: Expr) -> tuple[Expr, Expr]:
        """An integer as the terms that are the same throughout the open unrolled loops, and the others.

        Constants go with the others, named or not, since an instruction adds those to an address for nothing.
        """
        terms, constant = terms_of(value)
        local = {var for scope in self._unrolled_scopes() for var in scope.declared}
        varying = {t for t in terms if any(x in local or isinstance(x, Element) for x in walk(t))}
        varying |= {t for t in terms if isinstance(t, Constant)}
        fixed = linear([(t, c) for t, c in terms.items() if t not in varying])
        return fixed, linear([(t, c) for t, c in terms.items() if t in varying], constant)

    def hoist(self, name: str, value: Expr) -> Expr:
        """`value`, with the first half of its `split` computed once, under a name, before those loops."""
        (fixed, varying), scopes = self.split(value), self._unrolled_scopes()
        if not scopes or isinstance(fixed, Var | Const):
            return value
        if fixed not in scopes[0].hoisted:
            var = scopes[0].hoisted[fixed] = Var.like(name, fixed)
            self._scopes[-len(scopes) - 1].body.append(Declare(var, fixed, self.location))
        return scopes[0].hoisted[fixed] + varying

    def _unrolled_scopes(self) -> list[_Scope]:
        first = max(i for i, scope in enumerate(self._scopes) if not scope.is_unrolled)
        return self._scopes[first + 1 :]

    @contextmanager
    def at(self, location: Location) -> Iterator[None]:
        outer, self.location = self.location, location
        yield
        self.location = outer

    @contextmanager
    def into(self, body: list[Statement], *, is_unrolled: bool = False) -> Iterator[None]:
        self._scopes.append(_Scope(body, is_unrolled))
        yield
        self._scopes.pop()

    def scope(self) -> AbstractContextManager[None]:
        """Nothing is hoisted out of it."""
        return self.into(self.body)

    @contextmanager
    def unrolled(self, count: int, name: str = "i") -> Iterator[Expr]:
        if count == 1:
            yield ZERO
            return
        loop = For(Var(name, high=count - 1), ZERO, expr(count), expr(1), [], unrolled=True, location=self.location)
        self._static.add(loop.var)
        with self.into(loop.body, is_unrolled=True):
            self._scopes[-1].declared.add(loop.var)
            yield loop.var
        self.body.append(loop)

    @contextmanager
    def loop(self, var: Var, start: Expr, stop: Expr, step: Expr | int = 1) -> Iterator[None]:
        loop = For(var, start, stop, expr(step), [], location=self.location)
        with self.into(loop.body):
            yield
        self.body.append(loop)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition == TRUE:
            yield
            return
        branch = If(condition, [], location=self.location)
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
        statement = Elect([], self.location)
        with self.into(statement.body):
            yield
        self.body.append(statement)


def zero_of(type: DType) -> Expr:
    return FALSE if type == BOOL else Const(0.0 if type == F32 else 0, type)


def _defined(statement: Statement) -> tuple[Var, ...]:
    if isinstance(statement, Apply):
        return statement.targets
    target = statement.target if isinstance(statement, Declare | Assign) else None
    return (target,) if isinstance(target, Var) else ()


def inline_routines(body: list[Statement]) -> None:
    """Puts back in its place a routine that its line needs only once, or that has no steps but its results."""
    sites = [x for x in statements(body) if isinstance(x, Apply) and x.declares]
    counts = Counter((site.routine.name, site.location) for site in sites)
    needless = {x for x in sites if counts[x.routine.name, x.location] == 1 or len(x.routine.body) == len(x.targets)}
    for inner in _all_bodies(body):
        for site in [x for x in inner if isinstance(x, Apply) and x in needless]:
            inner[inner.index(site) : inner.index(site) + 1] = site.routine.body


def _all_bodies(body: list[Statement]) -> list[list[Statement]]:
    return [body, *(inner for statement in statements(body) for inner in bodies(statement))]


def prune(body: list[Statement]) -> list[Var]:
    """Removes the scalars that nothing needs, and returns the variables that the program still reads."""
    needs: dict[Var | None, list[Var]] = {}
    for statement in statements(body):
        for target in _defined(statement) or [None]:
            needs.setdefault(target, []).extend(variables(*expressions(statement)))
    live: dict[Var, None] = {}
    pending = needs.get(None, [])
    while pending:
        if (var := pending.pop()) not in live:
            live[var] = None
            pending += needs.get(var, [])
    for inner in _all_bodies(body):
        inner[:] = [step for step in inner if not (targets := _defined(step)) or any(x in live for x in targets)]
    return list(live)
