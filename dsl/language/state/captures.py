"""Python's values as the tracer sees them: which can't change, what the others hold, and whether that has changed.

| A value is | If it is                                      | And is known by        |
| ---------- | --------------------------------------------- | ---------------------- |
| an atom    | a number, string or dtype, or a tuple of such | its `key_of`           |
| fixed      | a module, a class or a library's function     | its identity           |
| a stand-in | the language's own, as a tile is              | its identity           |
| any other  |                                               | its type and `parts`   |
"""

import array
import collections
import contextlib
import decimal
import dis
import functools
import gc
import operator
import pathlib
import pickle
import struct
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.core.formats import Format
from tilewright.language.state.libraries import LIBRARY_FUNCTIONS, is_authored, native_base, owner_of

# Two that are equal and of one type can't be told apart.
EXACT = {int, bool, str, bytes, type(None), type(...), type(NotImplemented), torch.dtype, torch.device, Format}
MISSING = object()
CONTAINERS = (tuple, list, dict, set, frozenset)
VIEWS = {type({}.keys()), type({}.values()), type({}.items())}
VIEWS |= {type(view(collections.OrderedDict())) for view in map(operator.methodcaller, ("keys", "values", "items"))}
_SCALARS = {*EXACT, float, complex, range}
_SHALLOW = (*CONTAINERS, collections.deque)
_TUPLES = {tuple, frozenset, torch.Size}
_FIXED = (type, types.ModuleType, types.CodeType, *LIBRARY_FUNCTIONS)


def is_atom(value: Any) -> bool:
    if (kind := type(value)) in _TUPLES:
        return all(map(is_atom, value))
    return kind in _SCALARS or (issubclass(kind, np.generic | np.dtype) and kind is not np.void)


def key_of(value: Any) -> Hashable:
    """Tells apart any two atoms, even 1 and True, or 0.0 and -0.0. Of anything else it is only the type."""
    kind: Any = type(value)
    if kind in EXACT:
        return kind, value
    if kind is float:
        return kind, struct.pack("d", value)
    if kind in _TUPLES:
        return kind, *map(key_of, value)
    if not is_atom(value):
        return (kind,)
    return (kind, value.dtype, value.tobytes()) if isinstance(value, np.generic) else (kind, repr(value))


def same(value: Any, kept: Any) -> bool:
    """Whether `value` is `kept`, or an atom that can't be told from it."""
    if type(value) is tuple is type(kept):
        return len(value) == len(kept) and (all(map(operator.is_, value, kept)) or all(map(same, value, kept)))
    return value is kept or (is_atom(kept) and key_of(value) == key_of(kept))


def is_stand_in(value: object) -> bool:
    kind = type(value)
    return str(kind.__module__).startswith("tilewright.language") and not is_authored(kind)


def is_fixed(value: Any) -> bool:
    if (kind := type(value)) is types.BuiltinFunctionType:
        return owner_of(value) is None
    if kind is types.FunctionType:
        is_ours = str(value.__globals__.get("__name__")).startswith("tilewright")
        return not is_authored(value) and (is_ours or not value.__closure__)
    return issubclass(kind, _FIXED) or value is MISSING


def is_iterator(value: Any) -> bool:
    """Whether it is one whose position is hidden in C."""
    kind: Any = type(value)
    return hasattr(native_base(kind), "__next__")


class Names(NamedTuple):
    globals: tuple[str, ...]
    every: tuple[str, ...]  # attributes too


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """What `code` and the functions inside it mention."""
    found = [step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
    every = list(code.co_names)
    for inner in (names_in(const) for const in code.co_consts if isinstance(const, types.CodeType)):
        found += inner.globals
        every += inner.every
    return Names(tuple(dict.fromkeys(found)), tuple(dict.fromkeys(every)))


def _tensor(tensor: torch.Tensor) -> list[object]:
    if tensor.is_meta or tensor.layout != torch.strided:
        return [repr(tensor)]
    elements = tensor.detach().resolve_conj().resolve_neg().cpu().flatten().clone(memory_format=torch.contiguous_format)
    memory = elements.view(torch.uint8).numpy().tobytes()
    return [tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad, memory]


def _fields(*names: str) -> Callable[[Any], list[object]]:
    return lambda value: [getattr(value, name) for name in names]


# What each class that is written in C holds. None of these runs a subclass's own methods.
_READERS: dict[type, Callable[[Any], Iterable[object]]] = {
    **{kind: kind.__iter__ for kind in (tuple, list, set, frozenset)},
    **{kind: vars(kind)["__getnewargs__"] for kind in (int, float, complex, str, bytes)},
    **dict.fromkeys((object, types.SimpleNamespace), _fields()),
    **dict.fromkeys((bytearray, array.array, memoryview), lambda x: [(y := memoryview(x)).format, y.shape, bytes(y)]),
    **dict.fromkeys((*VIEWS, types.MappingProxyType), gc.get_referents),
    **dict.fromkeys((operator.attrgetter, operator.itemgetter), gc.get_referents),
    **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), _fields("__name__", "__self__")),
    **dict.fromkeys((staticmethod, classmethod), _fields("__func__")),
    **dict.fromkeys((torch.finfo, torch.iinfo), _fields("dtype")),
    dict: lambda x: [*dict.keys(x), *dict.values(x)],
    collections.OrderedDict: lambda x: [y for pair in collections.OrderedDict.items(x) for y in pair],
    collections.defaultdict: lambda x: [*dict.keys(x), *dict.values(x), x.default_factory],
    collections.deque: lambda x: [*collections.deque.__iter__(x), x.maxlen],
    types.MethodType: _fields("__func__", "__self__"),
    functools.partial: _fields("func", "args", "keywords"),
    property: _fields("fget", "fset", "fdel"),
    types.UnionType: _fields("__args__"),
    types.GenericAlias: _fields("__origin__", "__args__"),
    slice: _fields("start", "stop", "step"),
    BaseException: _fields("args"),
    decimal.Decimal: lambda x: [decimal.Decimal.__str__(x)],
    np.ndarray: lambda x: [x.dtype, x.shape, *(x.flat if x.dtype == object else [x.tobytes()])],
    torch._C.TensorBase: _tensor,
}


def is_open(kind: type) -> bool:
    """Whether `parts` gives all that an instance holds."""
    return native_base(kind) in _READERS or issubclass(kind, tuple | BaseException)


@functools.lru_cache(maxsize=1024)
def _layout(kind: type) -> tuple[Callable[[Any], Iterable[object]], list[Any]]:
    """The reader of an instance's contents, and its slots."""
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    reader = next(_READERS[base] for base in kind.__mro__ if base in _READERS)
    return reader, [member for member in members if type(member) is types.MemberDescriptorType]


def parts(value: Any) -> tuple[Any, ...]:
    """An object's items and attributes, or a class's members."""
    kind: Any = type(value)
    if issubclass(type(value), type):
        members = members_of(value)
        return *value.__bases__, *members, *members.values()
    if kind is functools.cached_property:  # less its lock
        return (value.func,)
    reader, slots = _layout(kind)
    found = list(reader(value))
    for slot in slots:
        try:
            found.append(slot.__get__(value))
        except AttributeError:
            found.append(MISSING)
    if kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        found += *attributes, *attributes.values(), len(attributes)
    return tuple(found)


def members_of(kind: type) -> dict[str, object]:
    """A class's own, less the records that Python keeps in it."""
    code = (classmethod, property, functools.partialmethod)
    members = vars(kind).items()
    return {x: y for x, y in members if x != "_abc_impl" and (x[:2] != "__" or callable(y) or isinstance(y, code))}


def hidden_state(value: object) -> bytes | None:
    """What an object that isn't open tells pickle, as a random generator does."""
    if not (is_open(type(value)) or is_fixed(value) or is_iterator(value) or callable(value)):
        with contextlib.suppress(Exception):
            return pickle.dumps(value)
    return None


def cells_of(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, next(iter(gc.get_referents(cell)), MISSING)


Ignored = dict[types.CodeType, Collection[str]]  # for each function, the closure variables whose changes don't count


def shared_with(code: types.CodeType, names: Collection[str]) -> Ignored:
    """Which of these variables of `code` each function inside it sees."""
    found: Ignored = {}
    for inner in (const for const in code.co_consts if isinstance(const, types.CodeType)):
        if own := set(inner.co_freevars).intersection(names):
            found |= {inner: own} | shared_with(inner, own)
    return found


class Snapshot:
    """The state of some objects and of all that they reach, from which to tell later whether any has changed."""

    def __init__(self, ignored: Ignored | None = None, skips: Callable[[object], bool] = lambda value: False) -> None:
        self.ignored = ignored or {}
        self.skips = skips
        self.states: dict[int, tuple[str, object, tuple[Any, ...]]] = {}

    def add(self, label: str, root: object, is_shallow: bool = False) -> None:
        """If shallow, it goes no further than the containers that `root` holds."""
        pending, seen = [root], set()
        while pending:
            value = pending.pop()
            if id(value) in seen or is_atom(value) or is_stand_in(value):
                continue
            seen.add(id(value))
            if value is root or (type(value) in _SHALLOW if is_shallow else not self.skips(value)):
                if id(value) not in self.states:
                    self.states[id(value)] = label, value, self._state(value)
                elif value is not root:
                    continue
                pending += self.states[id(value)][2]

    def change(self) -> tuple[str, tuple[Any, ...]] | None:
        """The label of an object that has changed, and what it holds now."""
        for label, value, before in self.states.values():
            if not same(now := self._state(value), before):
                return label, now
        return None

    def _state(self, value: Any) -> tuple[Any, ...]:
        if type(value) is types.FunctionType and is_authored(value):
            names = names_in(value.__code__)
            found = [x for name, x in cells_of(value) if name not in self.ignored.get(value.__code__, ())]
            found += [value.__globals__.get(name, MISSING) for name in names.globals]
            modules = [vars(x) for x in found if type(x) is types.ModuleType and is_authored(x)]
            found += [module.get(name, MISSING) for module in modules for name in names.every]
            return *found, value.__defaults__, value.__kwdefaults__, *parts(value)
        if is_fixed(value):
            return parts(value) if isinstance(value, type) and is_authored(value) else ()
        # A path caches its text, a logger its levels and a kernel its traces.
        keeps_cache = type(value).__module__ in ("logging", "tilewright.dispatch.kernel")
        if is_iterator(value) or isinstance(value, pathlib.PurePath) or keeps_cache:
            return ()
        return *parts(value), hidden_state(value)
