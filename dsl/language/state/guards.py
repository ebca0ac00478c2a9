"""Guards: the reads that a trace made of Python's state, as a function that makes them again and compares.

A trace serves any call for which that function returns True. For `x * cfg.layers[0].eps * math.pi` it is:

    v0 = k0.get(k1, missing)                   # cfg, among the kernel's globals
    if not (type(v0) is k2): return False
    v1 = v0.layers
    ...
    v3 = v2.eps
    if not (v3 is k5 or type(v3) is k6 and v3 == k5): return False
    v4 = k7.pi
    ...

An object is known by its type and by the way to it, never by its identity. So one that is made afresh for each call
needs no new trace, none is kept alive, and a large one costs only what was read of it.
"""

import copy
import keyword
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.core.errors import Error, LanguageError, Location
from tilewright.core.locations import author_line
from tilewright.language.rewrite import is_rewritten
from tilewright.language.state.captures import EXACT, MISSING, is_atom, is_fixed, is_stand_in, key_of, same

OUTSIDE = -1  # the age of whatever existed before the trace
PASS_IT = "Compute it before the call, and pass it as an argument."
Holds = Callable[..., bool]  # of a call's constants
Thunk = Callable[[], object]
_DEEPEST_LITERAL = 8


@dataclass(eq=False)
class Source:
    """An object that the guards can find again."""

    value: Any
    name: str  # in their code
    label: str  # in the author's words
    born: int  # the clock when a read made it, or OUTSIDE
    is_live: bool = True  # until all that it holds is guarded, each read of it must be


class _Line(NamedTuple):
    name: str
    expression: str
    test: str
    label: str
    location: Location
    statement: str | None  # the run-time loop or branch that it was made in


class Guards:
    def __init__(self) -> None:
        self.sources: dict[int, Source] = {}
        self.clock = 0  # counts the run-time statements that have begun
        self.statements: list[str] = []  # the titles of those that are open
        self._lines: list[_Line] = []
        self._known: dict[str, tuple[object, Source | None]] = {}  # what each expression last gave
        self._kept: dict[int, str] = {}
        self._space: dict[str, Any] = {"__name__": __name__, "same": same, "raised": _raised, "missing": MISSING}
        self._constants: list[str] = []

    def add_constant(self, label: str, value: object) -> None:
        """One of the call's, which `holds` takes in this order."""
        self._constants.append(name := f"c{len(self._constants)}")
        self._space[name] = value
        self.read(name, label)

    def keep(self, value: object) -> str:
        """A name for this very object. No value is written into the code."""
        self._space[name := self._kept.setdefault(id(value), f"k{len(self._kept)}")] = value
        return name

    def source(self, value: Any) -> Source | None:
        """None for atoms, stand-ins and what the trace made for itself."""
        is_function = type(value) is types.FunctionType and not is_rewritten(value)
        if id(value) not in self.sources and (is_function or is_fixed(value)):
            label = str(getattr(value, "__name__", "a constant"))
            self.sources[id(value)] = Source(value, self.keep(value), label, OUTSIDE)
        return self.sources.get(id(value))

    def live(self, value: object) -> Source | None:
        source = self.source(value)
        return source if source and source.is_live else None

    def attribute(self, owner: Source, name: str) -> Any:
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        expression = f"{owner.name}.{name}" if is_plain else f"getattr({owner.name}, {self.keep(name)})"
        return self.read(expression, f"{owner.label}.{name}", owner.born)

    def read(
        self, expression: str, label: str, born: int = OUTSIDE, compute: Thunk | None = None, is_stateful: bool = False
    ) -> Any:
        """Evaluates and guards `expression`, or `compute` in its place. What it gives is new, or else as old as `born`.

        A stateful expression is evaluated as often as the trace did, and any other once.
        """
        try:
            box = [compute() if compute else eval(expression, self._space)]
        except Exception as error:  # which the author may catch
            if not isinstance(error, Error):
                self._add(f"raised(lambda: {expression})", f"{{0}} == {self.keep(repr(error))}", label)
            raise
        born = self.clock if sys.getrefcount(box[0]) == 2 else born
        value, (before, source) = box[0], self._known.get(expression, (self, None))
        are_methods = type(value) in (types.MethodType, types.BuiltinMethodType) and type(before) is type(value)
        if not is_stateful and (same(value, before) or (are_methods and value == before)):
            if source:
                self.sources.setdefault(id(value), Source(value, source.name, source.label, source.born))
            return value
        source, name = None, f"v{len(self._lines)}"
        if is_atom(value):
            kept, kind = self.keep(value), type(value)
            is_exact = kind in EXACT or (kind is float and value == value != 0)
            equal = f"type({{0}}) is {self.keep(kind)} and {{0}} == {kept}" if is_exact else f"same({{0}}, {kept})"
            test = f"{{0}} is {kept} or {equal}"
        elif is_fixed(value) or is_stand_in(value):
            test = f"{{0}} is {self.keep(value)}"
        elif known := self.sources.get(id(value)):
            test = f"{{0}} is {known.name}"
        else:
            source = self.sources[id(value)] = Source(value, name, label, born)
            test, self._space[name] = f"type({{0}}) is {self.keep(type(value))}", value
        self._add(expression, test, label)
        self._known[expression] = value, source
        return value

    def _add(self, expression: str, test: str, label: str) -> None:
        name, statement = f"v{len(self._lines)}", self.statements[-1] if self.statements else None
        self._lines.append(_Line(name, expression, test.format(name), label, author_line(), statement))

    def forget_last(self, expression: str) -> None:
        """Takes back the latest read, which can't be made outside a trace."""
        if self._lines and self._lines[-1].expression == expression:
            if source := self._known.pop(expression)[1]:
                del self.sources[id(source.value)]
            self._lines.pop()

    def express(self, value: Any, used: list[Source], depth: int = 0) -> str | None:
        """An expression that gives `value`, or a copy, if there is one. `used` gets the sources in it."""
        kind = type(value)
        if is_atom(value):
            return self.keep(value)
        if (source := self.source(value)) and (source.is_live or kind not in (tuple, list, set, dict)):
            used.append(source)
            return source.name
        if kind in (np.ndarray, torch.Tensor) or (kind in (list, set) and all(map(is_atom, value))):
            return self.keep(copy.copy(value) if kind is not torch.Tensor else value.clone())
        if kind in (tuple, list, dict, slice) and depth < _DEEPEST_LITERAL:
            items = value.items() if kind is dict else (value.start, value.stop, value.step) if kind is slice else value
            if (text := self.express_all(items, used, depth + 1)) is not None:
                return f"slice({text})" if kind is slice else f"{kind.__name__}([{text}])"
        return None

    def express_all(self, values: Iterable[object], used: list[Source], depth: int = 0) -> str | None:
        texts = []
        for value in values:
            if (text := self.express(value, used, depth)) is None:
                return None
            texts.append(text)
        return ", ".join(texts)

    def keep_apart(self, sources: Sequence[Source]) -> None:
        """Guards that no two of these objects become one, which `is`, `==` and `hash` could tell."""
        kinds = defaultdict(set)
        for source in sources:
            kinds[type(source.value)].add(f"id({source.name})")
        for names in (names for names in kinds.values() if len(names) > 1):
            self.read(f"len({{{', '.join(sorted(names))}}})", sources[0].label)

    def finish(self) -> None:
        """Makes `holds`. It is tried at once, since a read that can't be repeated would never be trusted."""
        lines = [f"{x.name} = {x.expression}\n  if not ({x.test}): return False" for x in self._lines]
        body = "\n  ".join([*lines, "return True"])
        text = f"def holds({', '.join(self._constants)}):\n try:\n  {body}\n except Exception:\n  return False"
        space = {name: value for name, value in self._space.items() if not re.fullmatch(r"[cv]\d+", name)}
        exec(compile(text, "<tilewright guards>", "exec"), space)
        self.holds: Holds = space.pop("holds")
        if not self.holds(*(self._space[name] for name in self._constants)):
            self._refuse_changes()

    def _refuse_changes(self) -> None:
        """Python that runs before the grid may fill a cache, say. The next call is then traced again."""
        first, second = dict(self._failures()), dict(self._failures())
        for line in first | second:
            if first.get(line) != second.get(line):
                fact = f"{line.label} gives another value each time, and a kernel's Python runs only when it is traced."
                raise LanguageError(fact, PASS_IT, line.location)
            if line.statement:
                raise LanguageError(f"{line.label} is changed in {line.statement}.", PASS_IT, line.location)

    def _failures(self) -> Iterator[tuple[_Line, object]]:
        space = dict(self._space)
        for line in self._lines:
            try:
                space[line.name] = value = eval(line.expression, space)
                if not eval(line.test, space):
                    yield line, key_of(value)
            except Exception as error:
                yield line, repr(error)


def _raised(compute: Thunk) -> str | None:
    try:
        compute()
    except Exception as error:
        return repr(error)
    return None
