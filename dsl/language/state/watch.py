"""Keeps one promise while a kernel is traced: the trace depends on nothing but its arguments and its guards.

An object from outside starts live. Rewritten code reports each thing that it does to one (`reads.py`), and that becomes
a guard. Before it reaches code that reports nothing, an object is settled: all that it holds is guarded, with all that
the functions in it name, and from then on it counts as the trace's own. What can't be settled is refused.

The trace's own objects need no guards. But a run-time loop or branch may change none that is older than itself, so each
takes a snapshot of them, and of the objects that are settled while it is open.
"""

import contextvars
import dataclasses
import dis
import functools
import logging
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from tilewright.core.errors import LanguageError, Location
from tilewright.core.locations import author_line, is_library
from tilewright.language.rewrite import PREFIX, is_rewritten
from tilewright.language.state import captures, libraries
from tilewright.language.state.captures import CONTAINERS, MISSING, Snapshot, is_atom, is_fixed, is_stand_in, same
from tilewright.language.state.guards import OUTSIDE, PASS_IT, Guards, Source
from tilewright.language.state.libraries import full_name, is_authored, is_output, is_pure

_METHODS = (types.FunctionType, classmethod, staticmethod)
_RECORDS = (*CONTAINERS, types.SimpleNamespace, types.MethodType, functools.partial)
WATCH: contextvars.ContextVar["Watch"] = contextvars.ContextVar("watch")


def changed(label: str, statement: str) -> tuple[str, str]:
    """The fact and the remedy."""
    fact = f"{label} is changed in place, or as a global or nonlocal, in {statement}."
    return fact, "Only assignments to local names take effect at run time: build a new value, and assign it to one."


class Watch(Guards):
    def __init__(self) -> None:
        super().__init__()
        self.hooks: Mapping[str, object] = {}  # for the functions that are rewritten
        self.called_unseen: set[types.CodeType] = set()  # rewritten code whose callers may report nothing
        self.called: list[tuple[Source, Location]] = []  # the objects whose methods the guards call
        self._snapshots: list[tuple[Snapshot, int]] = []  # of the open statements, with the clock at their start
        self._exposed: dict[int, Source] = {}  # what the trace can change with no report
        self._names: dict[int, dict[tuple[bool, str], object]] = {}  # what each function sees outside itself
        self._done: dict[int, object] = {}  # the functions and classes that are settled
        self._mentioned = {"keys"}  # the names of the methods that unseen code may call, as `dict` calls this one
        self._unmentioned: list[tuple[str, object]] = []  # the other methods of the settled classes
        self.refusal: LanguageError | None = None

    def refuse(self, fact: str, remedy: str = PASS_IT) -> None:
        """Only once the trace has ended, so that a plainer mistake is told first, and the kernel can't catch it."""
        self.refusal = self.refusal or LanguageError(fact, remedy, author_line())

    def refuse_unwatched(self, thing: object) -> None:
        name = full_name(thing).removeprefix("builtins.")
        self.refuse(f"This depends on {name}, in a way that can't be watched for changes.")

    def finish(self) -> None:
        if self.refusal:
            raise self.refusal
        self.keep_apart([x for x in self._exposed.values() if type(x.value) not in CONTAINERS and not x.is_live])
        self.keep_apart([x for x in map(self.sources.get, self._done) if x and not is_fixed(x.value)])
        owners = {id(source.value): (source, location) for source, location in self.called if source.born == OUTSIDE}
        snapshots = [(Snapshot(), source, location) for source, location in owners.values()]
        for snapshot, source, _ in snapshots:
            snapshot.add(source.label, source.value, is_shallow=True)
        super().finish()  # which makes each call again. One that only filled a cache now changes nothing
        for snapshot, source, location in snapshots:
            if snapshot.change():
                fact = f"This call changes {source.label}, and a kernel's Python runs only when it is traced."
                raise LanguageError(fact, PASS_IT, location)

    def begin(self, title: str, roots: Mapping[str, object], ignored: captures.Ignored) -> Snapshot:
        """Opens a run-time statement, which can reach `roots`."""
        self.clock += 1
        snapshot = Snapshot(ignored, lambda value: self.live(value) is not None)
        for label, value in roots.items():
            if not self.live(value):
                snapshot.add(label, value)
        for source in self._exposed.values():
            snapshot.add(source.label, source.value)
        self._snapshots.append((snapshot, self.clock))
        self.statements.append(title)
        return snapshot

    def end(self) -> None:
        self._snapshots.pop()
        self.statements.pop()

    def protect(self, source: Source, is_shallow: bool = False) -> None:
        """Has each open statement that is younger than an object notice if it changes."""
        for snapshot, start in self._snapshots:
            if source.born < start:
                snapshot.add(source.label, source.value, is_shallow)

    def advance(self, iterator: object) -> None:
        """An iterator's position can't be seen, so any use counts as a change."""
        source = self.source(iterator)
        if source and source.born == OUTSIDE:
            self.refuse(f"This advances {source.label}, an iterator from outside the kernel.", "Capture a list.")
        elif self._snapshots:
            snapshot, start = self._snapshots[-1]
            known = snapshot.states.get(id(iterator))
            if label := source.born < start and source.label if source else known and known[0]:
                fact = f"The iterator {label} is advanced in {self.statements[-1]}, but was made before it."
                self.refuse(fact, "Make a list of it beforehand, or put its values in a tensor and index that.")

    def open(self, value: object) -> tuple[Any, ...]:
        """Guards what an object holds, one level deep, and gives that."""
        if not (source := self.live(value)):
            return captures.parts(value)
        expression = f"{self.keep(captures.parts)}({source.name})"
        found: tuple[Any, ...] = self.read(expression, source.label)
        if holder := self.sources.get(id(found)):
            self.read(f"len({holder.name})", source.label)
            for position in range(len(found)):
                self.read(f"{holder.name}[{position}]", source.label, source.born)
        source.is_live = is_fixed(value) or type(value) is types.FunctionType
        self._expose(source)
        if isinstance(value, dict | set | frozenset):
            self.settle(*value)  # any look-up compares the keys
        return found

    def open_tree(self, tree: object) -> None:
        if isinstance(tree, tuple | list | dict):
            for branch in self.open(tree):
                self.open_tree(branch)

    def _expose(self, source: Source) -> None:
        self._exposed[id(source.value)] = source
        self.protect(source)

    def enter(self, function: types.FunctionType) -> dict[tuple[bool, str], object]:
        """Guards a function that is about to run. Gives the value of each name, and whether it is a global."""
        if not (source := self.source(function)):  # the trace's own, which sees what its maker did
            return {}
        if id(function) in self._names:
            return self._names[id(function)]
        found = self._names[id(function)] = {}
        code, space = self.attribute(source, "__code__"), self.keep(function.__globals__)
        if not source.name.startswith("k"):  # another function with the same code may come this way
            self.read(f"{source.name}.__globals__ is {space}", source.label)
        if function.__defaults__:
            self.open(self.attribute(source, "__defaults__"))
        for name in function.__kwdefaults__ or ():
            self.read(f"{source.name}.__kwdefaults__[{self.keep(name)}]", name, source.born)
        for position, (name, value) in enumerate(captures.cells_of(function)):
            cell = f"{source.name}.__closure__[{position}]"
            if value is MISSING:
                self.read(f"raised(lambda: {cell}.cell_contents)", name)
            elif not name.startswith(PREFIX):
                found[False, name] = self.read(f"{cell}.cell_contents", name, source.born)
        # pytest's asserts name its own modules, after an @.
        for name in (x for x in captures.names_in(code).globals if x[0] != "@" and is_authored(function)):
            key, builtins = self.keep(name), self.keep(cast(Any, function).__builtins__)
            fallback = f"{space}[{key}] if {key} in {space} else {builtins}[{key}] if {key} in {builtins} else missing"
            found[True, name] = self.read(f"{space}[{key}]" if name in function.__globals__ else fallback, name)
        self._expose(source)
        return found

    def settle(self, *values: object) -> None:
        pending, seen = list(values), {}
        while pending:
            value = pending.pop()
            if not (is_atom(value) or is_stand_in(value) or id(value) in seen or id(value) in self._done):
                seen[id(value)] = value
                pending += self._reached(value)

    def are_alike(self, one: Any, other: Any, depth: int = 8) -> bool:
        """Whether either can stand for the other: they are records, methods or functions with like contents."""
        if same(one, other) or (kind := type(one)) is not type(other) or not depth:
            return same(one, other)
        if kind is types.FunctionType and is_authored(one):
            for function in one, other:
                self.enter(function)
            mine, theirs = (
                (x.__code__, x.__globals__, x.__defaults__, x.__kwdefaults__, *dict(captures.cells_of(x)).values())
                for x in (one, other)
            )
        elif kind in _RECORDS or issubclass(kind, tuple) or dataclasses.is_dataclass(kind):
            mine, theirs = self.open(one), self.open(other)
        else:
            return False
        return len(mine) == len(theirs) and all(self.are_alike(x, y, depth - 1) for x, y in zip(mine, theirs))

    def _reached(self, value: Any) -> Iterable[object]:
        """Settles one object, and gives those that must be settled with it."""
        kind = type(value)
        if kind in CONTAINERS:
            return self.open(value)
        if kind is types.FunctionType and is_rewritten(value):
            self.enter(value)
            self.called_unseen.add(value.__code__)
            return ()
        if kind is types.FunctionType or is_fixed(value):
            self._done[id(value)] = value
            if is_authored(value) and not issubclass(kind, types.ModuleType):
                return self._named_by(value) if kind is types.FunctionType else (*self._members(value), kind)
            self._vouch_for(value)
            return () if is_fixed(value) else self.enter(value).values()
        if is_output(value) or issubclass(kind, logging.Logger | logging.LoggerAdapter):
            return ()
        is_own_generator = kind is types.GeneratorType and not self.source(value)
        if is_own_generator and not is_library(value.gi_frame and value.gi_frame.f_globals.get("__name__")):
            self.advance(value)
            self.called_unseen.add(value.gi_code)
            return ()
        if full_name(kind) == "functools._lru_cache_wrapper" and not self.source(value):  # so it began empty
            return (value.__wrapped__,)
        if captures.is_iterator(value) or not captures.is_open(kind):
            self.refuse_unwatched(value)
            return ()
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self._vouch_for(value)
        return *self.open(value), kind

    def _vouch_for(self, thing: Any) -> None:
        is_module = issubclass(type(thing), types.ModuleType)
        if thing is not MISSING and (is_module or not (is_pure(thing) or is_output(thing))):
            self.refuse_unwatched(thing)
        elif setting := libraries.SETTINGS.get(package := full_name(thing).partition(".")[0]):
            self.read(f"{self.keep(setting)}()", f"A setting of {package}")

    def _members(self, kind: type) -> list[object]:
        """Those that code with no reports could run. A library's base class may call whatever overrides its own."""
        self.open(kind)
        inherited = {name for base in kind.__mro__ if not is_authored(base) for name in vars(base)}
        found: list[object] = [*kind.__bases__]
        for name, member in captures.members_of(kind).items():
            if type(member) in _METHODS and name[:2] != "__" and name not in inherited:
                self._unmentioned.append((name, member))
            else:
                found.append(member)
        return found + self._mention(())

    def _mention(self, names: Iterable[str]) -> list[object]:
        """Gives the methods that must now be settled."""
        self._mentioned.update(names)
        return [x for name, x in self._unmentioned if name in self._mentioned or "getattr" in self._mentioned]

    def _named_by(self, function: types.FunctionType) -> Iterator[object]:
        """All that a function could read if it ran with no reports. Of `a.b.c` only the end need be settled."""
        names = self.enter(function) | {(True, "__import__"): __import__}
        yield from (function.__defaults__, function.__kwdefaults__, *self.open(function))
        yield from self._mention(captures.names_in(function.__code__).every)
        for is_global, name, *attributes in _chains(function.__code__):
            value = names.get((is_global, name))
            try:
                while attributes and (source := self.live(value)):
                    value = self.attribute(source, attributes.pop(0))
            except Exception:  # as the function would find, if it came so far
                continue
            yield value


@functools.lru_cache(maxsize=1024)
def _chains(code: types.CodeType) -> list[list[Any]]:
    """For each use of a name from outside: whether it is a global, the name, and the attributes that follow."""
    found, chain = [], []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            found.append([True, "__import__"])
        elif step.opname.startswith("LOAD") and step.opname.endswith(("GLOBAL", "NAME", "DEREF")):
            found.append(chain := [not step.opname.endswith("DEREF"), step.argval])
        elif step.opname != "EXTENDED_ARG":
            chain = []
    return found + [x for const in code.co_consts if isinstance(const, types.CodeType) for x in _chains(const)]


def watching() -> Watch:
    """A function that one trace made may outlive it. What it reports then is dropped."""
    return WATCH.get(None) or Watch()
