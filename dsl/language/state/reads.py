"""The hooks that rewritten expressions call. Each does what Python would, and keeps the promise of `watch.py`.

| An operation on                        | Is                                                                     |
| -------------------------------------- | ---------------------------------------------------------------------- |
| atoms, stand-ins and the trace's own   | just done, if it is pure                                               |
| a live object, or any impure call      | guarded: repeated at each call, on the objects of that call            |
| the same, but with a tile or an effect | not repeatable, so its operands are settled                            |
| an author's function                   | rewritten in turn, or settled if its source can't be found             |
"""

import collections
import dataclasses
import functools
import importlib.util
import itertools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tilewright.core.locations import author_line
from tilewright.language import reflection
from tilewright.language.carrying import leaves
from tilewright.language.memory import Shape
from tilewright.language.printing import print_tiles
from tilewright.language.recorder import ACTIVE
from tilewright.language.rewrite import Target, rewrite, star_in
from tilewright.language.state import captures, libraries
from tilewright.language.state.captures import CONTAINERS, MISSING, VIEWS, is_atom, is_fixed, is_iterator, is_stand_in
from tilewright.language.state.guards import OUTSIDE, PASS_IT, Source
from tilewright.language.state.libraries import full_name, is_authored, is_installed, is_pure, owner_of
from tilewright.language.state.watch import Watch, changed, watching
from tilewright.language.suggestions import guarded

_COLLECTIONS = (*CONTAINERS, collections.deque, collections.OrderedDict)
_MOVES = {"append", "appendleft", "insert", "copy", "clear", "reverse", "items", "keys", "values", "popitem", "popleft"}
_MAY_FIND_NOTHING = re.compile(r"get|find|cache|match|search|lookup|_to_|ReferenceType|[^.]\.__")
_IMMUTABLE_TYPE = 1 << 8  # a flag of classes
_Keywords = Mapping[str, Any]


def settled(value: Any) -> Any:
    """`value`, on its way to code that reports nothing."""
    if is_iterator(value):
        return map(settled, iterate(value))
    watching().settle(value)
    return value


def used(value: Any, *others: object) -> Any:
    """The same, where the very object is needed."""
    watching().settle(value, *others)
    return value


def matched(value: Any) -> Any:
    """The subject of a `match` that has a pattern of a class, `True` or `False`."""
    for leaf in leaves(value) if not isinstance(value, Shape) else ():
        reflection.check_identity(leaf, True)
    return value


def returned(value: Any) -> Any:
    return settled(value) if sys._getframe(1).f_code in watching().called_unseen else value


def truth(value: Any) -> Any:
    is_live = watching().live(value)
    if type(value) in _COLLECTIONS and not is_live:
        return value
    if any(_member(value, name) is not MISSING for name in ("__bool__", "__len__")):
        if is_live:
            _apply(bool, value)
        else:
            used(value)
    return value


def formatted(value: object, conversion: int, spec: str = "") -> Any:
    if conversion >= 0:
        value = _apply({"r": repr, "s": str, "a": ascii}[chr(conversion)], value)
    return _apply(format, value, spec)


def operate(name: str, *operands: Any) -> Any:
    """The function of the module `operator` with this name."""
    watch, function = watching(), getattr(operator, name)
    if name in ("is_", "is_not"):
        reflection.check_identity(*operands)
        watch.keep_apart([source for x in operands if not is_fixed(x) and (source := watch.source(x))])
        return function(*operands)
    if name in ("add", "mul") and all(type(x) in (list, tuple, int) for x in operands):
        return function(*map(iterate, operands))
    if name == "contains" and type(operands[0]) is dict and not watch.live(operands[0]):
        return used(operands[1]) in operands[0]
    return _apply(function, *operands)


def is_in(item: object, container: object) -> Any:
    return operate("contains", container, item)


def updated(target: object, operand: Any) -> Any:
    """The right side of `target += operand`."""
    if type(target) is list:
        iterate(target)
        return iterate(operand)
    return used(operand, target)


def imported(module: str, names: Sequence[str] = ()) -> None:
    watch = watching()
    module = importlib.util.resolve_name(module, sys._getframe(1).f_globals.get("__package__"))
    found = watch.read(f"{watch.keep(sys.modules)}[{watch.keep(module)}]", module)
    for name in names:
        attribute(found, name)


def iterate(value: Any) -> Any:
    """What to loop over in place of `value`."""
    watch, kind = watching(), type(value)
    if is_atom(value) or is_stand_in(value) or (kind in VIEWS and not watch.live(value)):
        return value
    source = watch.live(value)
    if kind in CONTAINERS or (not source and getattr(kind, "__iter__", None) is tuple.__iter__):
        if source:
            watch.open(value)
        return value
    if is_iterator(value) or (source and hasattr(kind, "__next__")):
        watch.advance(value)
        return _steps(value) if source else value
    return _steps(_apply(iter, value)) if source else used(value)


def _steps(iterator: Any) -> Iterator[Any]:
    watch = watching()
    if not (source := watch.live(iterator)):
        yield from iterator
        return
    while (item := watch.read(f"next({source.name}, missing)", source.label, is_stateful=True)) is not MISSING:
        yield item


def unpack(value: Any, target: Target) -> Any:
    """What to assign to `target` in place of `value`."""
    if not isinstance(target, tuple):
        return value
    if isinstance(value, Shape) and star_in(target) is None and len(value) != len(target):
        value.refuse_rank(f"unpacks {len(target)} extents")
    if not any(isinstance(x, tuple) for x in target):
        return iterate(value)
    if star_in(target) is not None:
        return settled(value)
    return map(unpack, iterate(value), itertools.chain(target, itertools.repeat(None)))


def each(value: Any, target: Target) -> Any:
    """The same for `for target in value`."""
    items = iterate(value)
    return map(unpack, items, itertools.repeat(target)) if isinstance(target, tuple) else items


def keywords(value: Any) -> Any:
    """The same for `**value`."""
    return iterate(value) if type(value) is dict else used(value)


def _lookup(kind: type, name: str, after: type | None) -> object:
    bases = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
    return next((vars(base)[name] for base in bases if name in vars(base)), MISSING)


def _member(owner: Any, name: str) -> Any:
    """What the classes of one of the trace's own objects have under a name."""
    is_super = type(owner) is super
    kind, after = (owner.__self_class__, owner.__thisclass__) if is_super else (type(owner), None)
    if kind.__flags__ & _IMMUTABLE_TYPE or is_stand_in(owner):
        return _lookup(kind, name, after)
    watch = watching()
    arguments = ", ".join(map(watch.keep, (kind, name, after)))
    return watch.read(f"{watch.keep(_lookup)}({arguments})", f"{kind.__name__}.{name}")


def attribute(owner: Any, name: str) -> Any:
    watch = watching()
    if is_atom(owner) or is_stand_in(owner):
        return getattr(owner, name)
    source, found = watch.live(owner), _lookup(type(owner), name, None)
    if source and not (type(found) is property and _is_authors_own(found.fget)):
        may_run = _is_computed(found) or is_authored(_lookup(type(owner), "__getattr__", None))
        if may_run and _is_authors_own(type(owner)) and type(found) is not functools.cached_property:
            watch.protect(source, is_shallow=True)
        value = watch.attribute(source, name)
        if _is_traced(value):
            watch.forget_last(f"{source.name}.{name}")
            watch.settle(owner)
        return value
    is_super = type(owner) is super
    member, instance = _member(owner, name), owner.__self__ if is_super else owner
    if type(member) is property and is_authored(member.fget):
        return callee(attribute(member, "fget"))(instance)
    if type(member) in (staticmethod, classmethod):
        watch.open(member)
    elif is_authored(type(instance)):
        is_computed = _is_computed(member) or is_authored(_member(instance, "__getattribute__"))
        if is_computed or (member is MISSING and _member(instance, "__getattr__") is not MISSING):
            watch.settle(instance)
    return getattr(owner, name)


def _is_authors_own(thing: object) -> bool:
    return is_authored(thing) and not is_installed(thing)


def _is_computed(member: object) -> bool:
    return hasattr(type(member), "__get__") and type(member) is not types.FunctionType and not is_fixed(member)


def _is_traced(value: Any) -> bool:
    return any(map(is_stand_in, value if type(value) in CONTAINERS else [value]))


def _store(owner: Any, key: object, value: object, is_attribute: bool) -> None:
    """Comes before an attribute or item is assigned or deleted."""
    watch = watching()
    source = watch.live(owner)
    if type(owner) in (list, dict):
        iterate(owner)
        watch.settle(key)
        if type(key) is slice:
            watch.settle(value)
    elif source and source.born == OUTSIDE:
        if watch.statements:
            watch.refuse(*changed(source.label, watch.statements[-1]))
        setters = [_lookup(type(owner), x, None) for x in (str(key), "__setattr__", "__setitem__")]
        watch.settle(key, value, *[x for x in setters if is_authored(x) or type(x) is property])
    elif source or not is_attribute:
        watch.settle(owner, key, value)
    elif _is_computed(_member(owner, str(key))) or is_authored(_member(owner, "__setattr__")):
        watch.settle(owner, value)


def _item(owner: Any, key: object) -> Any:
    watch = watching()
    if is_stand_in(owner) or (type(owner) in _COLLECTIONS and not watch.live(owner)):
        return owner[used(key)]
    if _is_authors_own(_lookup(type(owner), "__getitem__", None)):
        return callee(_member(owner, "__getitem__"))(owner, key)
    if isinstance(owner, collections.defaultdict):  # a look-up may add to it
        watch.settle(owner)
    return _apply(operator.getitem, owner, key)


class on:
    """Stands for an object just before `.name` or `[key]`. Under `+=` and the like, what it gives may be changed."""

    __slots__ = ("state",)

    def __init__(self, owner: object, is_updated: bool = False) -> None:
        object.__setattr__(self, "state", (owner, is_updated))

    def __getattribute__(self, name: str) -> Any:
        owner, is_updated = _state(self)
        return used(attribute(owner, name)) if is_updated else attribute(owner, name)

    def __getitem__(self, key: object) -> Any:
        owner, is_updated = _state(self)
        return used(_item(owner, key)) if is_updated else _item(owner, key)

    def __setattr__(self, name: str, value: object) -> None:
        _store(owner := _state(self)[0], name, value, True)
        setattr(owner, name, value)

    def __setitem__(self, key: object, value: object) -> None:
        _store(owner := _state(self)[0], key, value, False)
        owner[key] = value

    def __delattr__(self, name: str) -> None:
        _store(owner := _state(self)[0], name, None, True)
        delattr(owner, name)

    def __delitem__(self, key: object) -> None:
        _store(owner := _state(self)[0], key, None, False)
        del owner[key]


_state = vars(on)["state"].__get__


def callee(function: Any, is_statement: bool = False) -> Any:
    """What to call in place of `function`. A statement drops the result, so it is made for some effect."""
    watch, kind = watching(), type(function)
    if function is torch.is_tensor:
        return lambda value: _isinstance(value, torch.Tensor)
    if function is globals:
        space = sys._getframe(1).f_globals
        return lambda: watch.read(watch.keep(space), "globals()")
    if kind in (types.BuiltinFunctionType, type) and is_fixed(function) and function in _BUILTINS:
        return _BUILTINS[function]
    if libraries.is_output(function, is_statement):
        if kind in (types.FunctionType, *libraries.BOUND):
            attribute(function, "__qualname__")
        return function
    if kind is functools.partial:
        inner, first, named = (attribute(function, name) for name in ("func", "args", "keywords"))
        return functools.partial(callee(inner, is_statement), *iterate(first), **keywords(named))
    if kind is types.MethodType and is_authored(function.__func__):
        return types.MethodType(callee(attribute(function, "__func__"), is_statement), attribute(function, "__self__"))
    if is_authored(function) and callable(function):
        if is_installed(function) and not is_statement:
            return lambda *args, **kwargs: _call(function, args, kwargs, False, _authored)
        return _authored(function)
    if kind is types.FunctionType and full_name(function) == "functools.singledispatch.<locals>.wrapper":
        return lambda *args, **kwargs: callee(_dispatch(function, type(args[0])))(*args, **kwargs)
    if is_authored(kind) and is_authored(_lookup(kind, "__call__", None)):
        return types.MethodType(callee(_member(function, "__call__"), is_statement), function)
    return lambda *args, **kwargs: _call(function, args, kwargs, is_statement)


def _dispatch(function: Any, kind: type) -> Any:
    watch = watching()
    return watch.read(f"{watch.express(function, [])}.dispatch({watch.keep(kind)})", function.__name__)


def _authored(function: Any) -> Any:
    watch = watching()
    if isinstance(function, type):
        return functools.partial(_construct, function)
    watch.enter(function)
    return rewrite(function, watch.hooks) or _unseen(function)


def _construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    watch = watching()
    if type(kind).__call__ is not type.__call__:
        return _call(kind, args, kwargs, False)
    new, initialize = attribute(kind, "__new__"), attribute(kind, "__init__")
    if new is object.__new__ and is_authored(initialize) and (rewritten := rewrite(initialize, watch.hooks)):
        watch.enter(initialize)
        rewritten(made := new(kind), *args, **kwargs)
        return made
    is_record = dataclasses.is_dataclass(kind) and new is object.__new__ and not hasattr(kind, "__post_init__")
    if is_record or full_name(new).startswith("namedtuple_"):  # which only hold what they are given
        watch.settle(new, initialize)
        return kind(*args, **kwargs)
    return _unseen(kind)(*args, **kwargs)


def _unseen(function: Any) -> Any:
    """`function`, for a call that reports nothing and isn't repeated."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_iterator(owner := owner_of(function)):
            iterate(owner)
        if not is_iterator(owner) or watching().live(function):
            used(function)
        return guarded(function)(*map(settled, args), **{name: settled(x) for name, x in kwargs.items()})

    return call


def _apply(function: Callable[..., Any], *args: object) -> Any:
    if all(is_atom(x) or is_stand_in(x) for x in args) and is_fixed(function):
        return function(*args)
    return _call(function, args, {}, False)


def _call(
    function: Any, args: Sequence[Any], kwargs: _Keywords, is_statement: bool, otherwise: Callable[[Any], Any] = _unseen
) -> Any:
    watch, owner, name = watching(), owner_of(function), full_name(function)
    if type(owner) in _COLLECTIONS and not (function.__name__ == "get" and watch.live(owner)):
        return _call_on_collection(function, args, kwargs)
    is_effect = is_statement or "out" in kwargs or libraries.is_change(function)
    if is_effect or name.startswith(("tilewright.language.", "builtins.eval", "builtins.exec")):
        return otherwise(function)(*args, **kwargs)
    sources: list[Source] = []
    if watch.express_all([function, *args, *kwargs.values()], sources) is None or all(map(_is_inert, sources)):
        return otherwise(function)(*args, **kwargs)
    if libraries.is_random(function) and "generator" not in kwargs:
        watch.refuse_unwatched(function)
    if owner is not None:
        sources.append(source := watch.source(owner) or Source(owner, "", name, OUTSIDE))
        watch.called.append((source, author_line()))
    return _repeat(watch, function, args, kwargs, sources)


def _is_inert(source: Source) -> bool:
    """Whether a call needn't be repeated on account of this operand."""
    value = source.value
    is_library = (is_fixed(value) or type(value) is types.FunctionType) and not is_authored(value)
    return not source.is_live or (is_library and is_pure(value))


def _repeat(watch: Watch, function: Any, args: Sequence[Any], kwargs: _Keywords, sources: list[Source]) -> Any:
    """Makes a call that the guards will make too, so it may change nothing that they don't make afresh."""
    spelled = [watch.express(x, []) for x in args] + [f"**{watch.express(dict(kwargs), [])}"] * bool(kwargs)
    expression = f"{watch.express(function, [])}({', '.join(map(str, spelled))})"
    name = full_name(function)
    is_stateful = any(x.born != OUTSIDE and type(x.value) not in libraries.BOUND for x in sources)
    label = f"{sources[1].label}[...]" if function is operator.getitem and sources[1:] else f"{sources[0].label}(...)"
    own = captures.Snapshot(skips=lambda value: watch.live(value) is not None)
    own.add(label, [*args, *kwargs.values()])
    states = [(x, captures.hidden_state(x.value)) for x in sources if x.born == OUTSIDE]
    for source in sources:
        if is_iterator(source.value) and not name.endswith(".getvalue"):
            watch.advance(source.value)
        elif source.born != OUTSIDE or _is_authors_own(type(source.value)):
            watch.protect(source, is_shallow=source.born == OUTSIDE)
    recorder = ACTIVE.get(None)
    count = recorder and recorder.scope.operations
    value = watch.read(expression, label, compute=lambda: guarded(function)(*args, **kwargs), is_stateful=is_stateful)
    is_new_class = isinstance(value, type) and is_pure(function) and is_authored(value)
    if is_new_class or _is_traced(value) or count != (recorder and recorder.scope.operations):
        watch.forget_last(expression)
        watch.settle(function, args, kwargs)
    elif own.change() or any(state != captures.hidden_state(source.value) for source, state in states):
        watch.refuse(f"{label} changes Python's state, and a kernel's Python runs only when it is traced.", PASS_IT)
    elif value is None and not (_MAY_FIND_NOTHING.search(name) or is_authored(function)):
        watch.refuse_unwatched(function)
    return value


def _call_on_collection(method: Any, args: Sequence[Any], kwargs: _Keywords) -> Any:
    """Most methods move items about, and look into none but a key."""
    watch, name = watching(), method.__name__
    for part in filter(watch.live, (method, method.__self__)):
        watch.open(part)
    if name in ("extend", "extendleft"):
        return method(*map(iterate, args), **kwargs)
    if name in _MOVES or name in ("get", "pop", "setdefault"):
        watch.settle(*args[: name not in ("append", "appendleft")])
        return method(*args, **kwargs)
    return _unseen(method)(*args, **kwargs)


def _getattr(owner: object, name: str, /, *default: object) -> Any:
    try:
        return attribute(owner, used(name))
    except AttributeError:
        if not default:
            raise
        reflection.check_attribute(owner, name)
        return default[0]


def _over_items(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """For a function that passes the items of its first `count` arguments on, and looks into none."""
    return lambda *args, **kwargs: function(*map(iterate, args[:count]), *used(args[count:]), **used(kwargs))


def _of_container(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x) if type(x) in _COLLECTIONS and not watching().live(x) else _apply(function, x)


def _isinstance(value: object, kinds: Any) -> Any:
    if type(kinds) in (tuple, types.UnionType):
        return any(_isinstance(value, kind) for kind in watching().open(kinds))
    if is_authored(_lookup(type(kinds), "__instancecheck__", None)):
        return _call(isinstance, (value, kinds), {}, False)
    return reflection.is_instance(value, kinds)


def _print(*objects: object, **options: Any) -> None:
    """A print of tiles stays in the program, and holds on to the very objects that it was given."""
    watch = watching()
    if any(map(is_stand_in, leaves(objects))):
        watch.open_tree(objects)
        for source in filter(None, map(watch.source, leaves([objects, options]))):
            watch.read(f"{source.name} is {watch.keep(source.value)}", source.label)
    print_tiles(*objects, **options)


_BUILTINS: dict[Any, Any] = {
    **{x: x for x in (super, locals, callable)},  # they read the caller's frame, or only a type
    **{x: _over_items(x, sys.maxsize) for x in (zip, itertools.chain, itertools.product)},
    **{x: _over_items(x, 1) for x in (list, tuple, enumerate, itertools.islice)},
    **{x: _of_container(x) for x in (len, reversed)},
    print: _print,
    next: lambda iterator, *default: next(iterate(iterator), *default),
    iter: lambda *args: iter(iterate(*args)) if len(args) == 1 else _unseen(iter)(*args),
    map: lambda function, *sequences: map(callee(function), *map(iterate, sequences)),
    type: lambda *args: reflection.type_of(*args) if len(args) == 1 else _unseen(type)(*args),
    vars: lambda *args: attribute(args[0], "__dict__") if args else sys._getframe(1).f_locals,
    isinstance: _isinstance,
    operator.is_: functools.partial(operate, "is_"),
    operator.is_not: functools.partial(operate, "is_not"),
    getattr: _getattr,
    hasattr: lambda owner, name: _getattr(owner, name, MISSING) is not MISSING,
    setattr: lambda owner, name, value: setattr(on(owner), name, value),
    delattr: lambda owner, name: delattr(on(owner), name),
}
