"""Copies an adapter into a file of its own, with all that it reaches: code as source, and the rest as values.

It follows objects and not imports, so it doesn't matter in which module a helper lies or what it is called there.
`tw.Scaled` and `tw.ops` come along like the author's own code. A kernel becomes a function that hands its arguments to
a `host.Dispatcher`. The standard library, torch and NumPy are imported. Anything else is refused where it is used.
"""

import ast
import builtins
import dataclasses
import enum
import functools
import inspect
import math
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from tilewright import scaled
from tilewright.core import errors, locations
from tilewright.core.errors import Location
from tilewright.dispatch import parts
from tilewright.dispatch.kernel import Kernel
from tilewright.emit.names import Names
from tilewright.export import definitions, stand_ins
from tilewright.export.rules import FORBIDDEN, ExportError
from tilewright.ops import custom
from tilewright.scaled import Scaled

_IMPORTED = {"torch", "numpy", *sys.stdlib_module_names}
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
_CARRIED = re.compile(
    r"tilewright\.(ops|problems|scaled|core\.(scaled_views|shuffles|formats|dtypes|integers)|export\.stand_ins)\b"
)
_STAND_INS: dict[Any, Any] = {
    custom.refuse: stand_ins.refuse,
    custom.is_eager: stand_ins.is_eager,
    parts.run_for_part: stand_ins.run_for_part,
    errors.ArgumentError: stand_ins.ArgumentError,
    locations.author_line: stand_ins.author_line,
}
# What `Scaled` calls only to check or to report. `host.GivenTensor` checks its parts instead, once for each shape.
_CHECKS = (
    *(scaled._check_format, scaled._check_arrangement, scaled._check_plane, scaled._check_number),
    *(scaled._check_padding, Scaled._data_strides, Scaled._scale_strides, locations.public),
)
_LITERALS = (bool, int, str, bytes, range, type(None), type(...), torch.dtype, torch.layout, torch.memory_format)
# Modules whose wrappers change no result.
_TRANSPARENT = ("tilewright.ops.custom", "tilewright.core.locations", "torch.utils._contextlib")


@dataclasses.dataclass
class _Definition:
    """`needs` must be defined before it is, and `uses` before it is called."""

    node: ast.stmt = dataclasses.field(default_factory=ast.Pass)
    needs: list[str] = dataclasses.field(default_factory=list)
    uses: list[str] = dataclasses.field(default_factory=list)
    is_ours: bool = False


class Carrier:
    """`tables` names the `host.Dispatcher` of each kernel with variants. `attributes` are those the host uses."""

    def __init__(self, reserved: Iterable[str], tables: Mapping[Kernel, str], attributes: Iterable[str]) -> None:
        self.imports: set[str] = set()
        self.taken = {*reserved, *dir(builtins)}
        self._tables, self._attributes = tables, set(attributes)
        self._names: dict[object, str] = {}
        self._kept: list[object] = []  # so that no id is used again
        self._definitions: dict[str, _Definition] = {}
        self._unused: list[tuple[ast.FunctionDef, ast.ClassDef, _Definition]] = []  # methods of Scaled
        self._location: Location | None = None

    def adopt(self, statement: str, names: Mapping[str, object]) -> None:
        """Takes an import that the file has in any case."""
        self.imports.add(statement)
        self._names.update({id(value): name for name, value in names.items()})

    def define(self, name: str, value: object) -> None:
        """Gives `value` a name that was reserved."""
        self.taken.remove(name)
        if (given := self._name(value, name)) != name:
            self._definitions[name] = _Definition(ast.parse(f"{name} = {given}").body[0], [given])
        self.taken.add(name)

    def spell(self, value: object, location: Location) -> str:
        """An expression for `value`, for use after every definition."""
        self._location = location
        return self._spell(value, "A constant", [])

    def finish(self) -> tuple[list[str], list[str]]:
        """The definitions in an order that runs: ours, and then the author's."""
        while wanted := [entry for entry in self._unused if entry[0].name in self._attributes]:
            for method, owner, definition in wanted:
                self._unused.remove((method, owner, definition))
                owner.body.append(self._resolve(method, vars(scaled), definition))
        known = self._definitions
        names = sorted(known, key=lambda name: not known[name].is_ours)
        names = _after(names, lambda name: [*known[name].needs, *known[name].uses], known)
        names = _after(names, lambda name: known[name].needs, known)
        texts = [ast.unparse(ast.fix_missing_locations(known[name].node)) for name in names]
        first = next(i for i, name in enumerate(names) if not known[name].is_ours)
        return texts[:first], texts[first:]

    def _refuse(self, fact: str, remedy: str) -> NoReturn:
        raise ExportError(fact, remedy, self._location)

    def fresh(self, hint: str, avoided: Iterable[str] = ()) -> str:
        taken = {*self.taken, *avoided}
        name = hint if hint.isidentifier() and hint not in taken else Names(taken, leaks=False).give(hint, hint)
        self.taken.add(name)
        return name

    # ---- Values ----

    def _name(self, value: Any, hint: str, is_ours: bool = False) -> str:
        value = _unwrap(value)
        key = (hint, repr(value)) if type(value) in (*_LITERALS, float) else id(value)
        if key in self._names:
            return self._names[key]
        self._kept.append(value)
        if (name := self._import(value, hint)) is not None:
            self._names[key] = name
            return name
        is_code = isinstance(value, Kernel | type | types.FunctionType)
        if is_code and hint != "custom_kernel" and value.__name__.isidentifier():
            hint = value.__name__
        name = self._names[key] = self.fresh(hint)
        module = value.__module__ if is_code else ""
        is_ours = bool(_CARRIED.match(module)) if is_code else is_ours
        definition = self._definitions[name] = _Definition(is_ours=is_ours and ".problems" not in module)
        location = self._location
        if isinstance(value, Kernel):
            definition.node = self._kernel(value, name, definition)
        elif is_code and module.partition(".")[0] == "tilewright" and not _CARRIED.match(module):
            maker = self._need(stand_ins.only_in_kernels, "", definition.needs)
            definition.node, definition.is_ours = ast.parse(f"{name} = {maker}({value.__name__!r})").body[0], True
        elif is_code:
            definition.node = self._code(value, name, definition)
        else:
            definition.node = ast.parse(f"{name} = {self._literal(value, hint, definition.needs)}").body[0]
        self._location = location
        return name

    def _need(self, value: object, hint: str, needs: list[str]) -> str:
        needs.append(self._name(value, hint))
        return needs[-1]

    def _import(self, value: Any, hint: str) -> str | None:
        """The name of a library's module, function or class, or None for anything else."""
        if isinstance(value, types.ModuleType):
            module, member = value.__name__, ""
        elif callable(value) and hasattr(value, "__name__") and not isinstance(value, Kernel):
            module, member = getattr(value, "__module__", None) or "", value.__name__
            if isinstance(value, types.FunctionType) and module.partition(".")[0] not in _IMPORTED:
                module = value.__globals__.get("__name__", "")  # a wrapper has the name of what it wraps
        else:
            return None
        package = module.partition(".")[0]
        if package not in _IMPORTED:
            file = getattr(sys.modules.get(module), "__file__", None) or ""
            if package != "tilewright" and file.startswith(_INSTALLED):
                remedy = "Use torch, the standard library, or a function of your own."
                self._refuse(f"The adapter uses {package}, which the leaderboard's runner may not have.", remedy)
            if not member:
                remedy = "Name its members where they are used."
                self._refuse(f"The adapter uses the module {module} as a value.", remedy)
            return None
        if member and getattr(sys.modules.get(module), member, None) is not value:
            self._refuse(f"{hint} is {value!r}, which can't be imported by name.", "Spell it out where it is used.")
        self._check_spelling(f"{module}.{member}")
        if module == "builtins" and member:
            return member
        statement, own = (f"from {module} import {member}", member) if member else (f"import {module}", module)
        name = self.fresh(own if own.isidentifier() else hint)
        self.imports.add(statement if name == own else f"{statement} as {name}")
        return name

    def _spell(self, value: Any, hint: str, needs: list[str]) -> str:
        """A name for what has an identity that matters, and else a literal."""
        if value is types.NoneType:
            return "type(None)"
        is_named = isinstance(value, Kernel | type | types.ModuleType) or inspect.isroutine(_unwrap(value))
        if is_named or id(value) in self._names:
            return self._need(value, hint, needs)
        return self._literal(value, hint, needs)

    def _literal(self, value: Any, hint: str, needs: list[str]) -> str:
        def spell(item: object) -> str:
            return self._spell(item, hint, needs)

        def made(*items: object, **fields: object) -> str:
            arguments = [*map(spell, items), *(f"{key}={spell(item)}" for key, item in fields.items())]
            return f"{spell(type(value))}({', '.join(arguments)})"

        kind = type(value)
        if kind in (*_LITERALS, torch.device, torch.Size):
            self._check_spelling(repr(value))
            return f"torch.device({str(value)!r})" if kind is torch.device else repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if kind in (tuple, list):
            items = "".join(f"{spell(item)}, " for item in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind in (set, frozenset):
            return f"{kind.__name__}([{', '.join(sorted(map(spell, value)))}])"
        if kind is dict:
            pairs = [(spell(key), self._spell(item, f"{hint}_{key}".lower(), needs)) for key, item in value.items()]
            return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"
        if value is dataclasses.KW_ONLY:
            return f"{spell(dataclasses)}.KW_ONLY"
        if kind is slice:
            return made(value.start, value.stop, value.step)
        if kind is functools.partial:
            return made(value.func, *value.args, **value.keywords)
        if isinstance(value, functools._lru_cache_wrapper):
            options = ", ".join(f"{key}={item}" for key, item in value.cache_parameters().items())
            return f"{spell(functools)}.lru_cache({options})({spell(value.__wrapped__)})"
        if kind is types.SimpleNamespace:
            return made(**vars(value))
        if isinstance(value, enum.Enum):
            return made(value.value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return made(*value)
        if dataclasses.is_dataclass(value):
            return made(**{own.name: getattr(value, own.name) for own in dataclasses.fields(value) if own.init})
        if isinstance(value, torch.Tensor | Scaled):
            remedy = "Take it from the adapter's data, or make it in each call."
            self._refuse(f"{hint} holds a tensor from outside the call, which a submission can't carry.", remedy)
        remedy = "Use numbers, strings, dtypes, formats, functions, dataclasses, and tuples, lists or dicts of those."
        raise ExportError(f"{hint} holds a {kind.__name__}, which can't be written as source.", remedy, self._location)

    def _check_spelling(self, text: str) -> None:
        if FORBIDDEN.search(text):
            fact = f'The adapter uses {text}, and the leaderboard rejects the letters "{FORBIDDEN.pattern}".'
            self._refuse(fact, "A submission works on the default queue alone. Remove that, or word it otherwise.")

    # ---- Code ----

    def _kernel(self, kernel: Kernel, name: str, definition: _Definition) -> ast.stmt:
        function = kernel.__wrapped__
        assert isinstance(function, types.FunctionType)
        node, parameters = self._function(function, definition), list(inspect.signature(function).parameters)
        if kernel in self._tables:
            body = f"{self._tables[kernel]}({', '.join(parameters)})"
        else:
            body = f"raise Unfit({f'No listed case calls {kernel.__name__}, so this file has no variant of it.'!r})"
        node.name, node.body = name, ast.parse(body).body
        return node

    def _function(self, function: types.FunctionType, definition: _Definition) -> ast.FunctionDef:
        """Its `def`, with the defaults that it has now. It is the object beneath any decorator, so it needs none."""
        self._location = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
        if (node := definitions.find_function(function)) is None:
            self._refuse(f"The source of {function.__name__} can't be found.", "Define it with `def` in a file.")

        def default(value: object) -> ast.expr:
            text = self._spell(value, f"a default of {function.__name__}", definition.needs)
            return ast.parse(text, mode="eval").body

        named = function.__kwdefaults__ or {}
        node.args.defaults = list(map(default, function.__defaults__ or ()))
        node.args.kw_defaults = [default(named[x.arg]) if x.arg in named else None for x in node.args.kwonlyargs]
        return node

    def _code(self, value: Any, name: str, definition: _Definition) -> ast.stmt:
        node: ast.FunctionDef | ast.ClassDef | None
        if isinstance(value, types.FunctionType):
            node, scope = self._function(value, definition), dict(value.__globals__)
            scope.update(inspect.getclosurevars(value).nonlocals)
            defaults = node.args.defaults, node.args.kw_defaults  # which are spelled already
            node.args.defaults, node.args.kw_defaults = [], []
            self._resolve(node, scope, definition, value.__code__.co_filename)
            node.args.defaults, node.args.kw_defaults = defaults
        else:
            if (node := definitions.find_class(value)) is None:
                self._refuse(f"The source of {value.__name__} can't be found.", "Define it with `class` in a file.")
            if value is Scaled:
                methods = [x for x in node.body if isinstance(x, ast.FunctionDef) and not x.name.startswith("__")]
                self._unused += [(method, node, definition) for method in methods]
                node.body = [x for x in node.body[1:] if x not in methods]
            self._resolve(node, vars(sys.modules[value.__module__]), definition, inspect.getfile(value))
        node.name = name
        return node

    def _resolve(self, node: Any, scope: Mapping[str, Any], definition: _Definition, file: str = "") -> Any:
        """Replaces every name that `node` takes from `scope` by its name in the file."""
        if scope.get("__name__") == scaled.__name__:
            definitions.drop_calls(node, {function.__name__ for function in _CHECKS})
        local = definitions.bound_names(node)
        for use in definitions.uses(node):
            self._location = Location(file, use.line) if file else self._location
            if use.obstacle:
                remedy = "Make it a function of its data, with imports above it."
                self._refuse(f"The adapter has {use.obstacle}.", remedy)
            for text in use.spellings:
                self._check_spelling(text)
            if use.root not in scope:  # a builtin, an attribute or a string
                self._attributes.update(use.path)
                continue
            value, hint, path = scope[use.root], use.root, list(use.path)
            is_ours = definition.is_ours
            while path and isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] not in _IMPORTED:
                if not hasattr(value, path[0]):
                    self._refuse(f"{value.__name__} has no {path[0]}.", "Correct that name.")
                is_ours = value.__name__.partition(".")[0] == "tilewright" and ".problems" not in value.__name__
                value = getattr(value, hint := path.pop(0))
            name = self._name(value, hint, is_ours)
            (definition.needs if use.is_immediate else definition.uses).append(name)
            if name != use.root and name in local:
                alias = self.fresh(name, local)
                self._definitions[alias] = _Definition(ast.parse(f"{alias} = {name}").body[0], [name])
                (definition.needs if use.is_immediate else definition.uses).append(name := alias)
            if isinstance(value, types.ModuleType):
                self.imports.update(_submodules(value, path, name))
            else:
                self._attributes.update(path)
            use.replace(name, len(use.path) - len(path))
        return node


def _unwrap(value: Any) -> Any:
    while isinstance(value, types.FunctionType) and hasattr(value, "__wrapped__"):
        if value.__globals__.get("__name__") not in _TRANSPARENT:
            break
        value = value.__wrapped__
    return _STAND_INS.get(value, value) if isinstance(value, type | types.FunctionType) else value


def _submodules(module: Any, path: list[str], name: str) -> Iterator[str]:
    """`import torch` doesn't bring `torch.utils.dlpack`."""
    for member in path:
        module = getattr(module, member, None)
        if not isinstance(module, types.ModuleType) or module.__name__ != (name := f"{name}.{member}"):
            return
        yield f"import {name}"


def _after(names: list[str], before: Callable[[str], list[str]], known: Mapping[str, object]) -> list[str]:
    """`names`, each after those `before` it, as far as cycles allow."""
    ordered, seen = [], set()

    def visit(name: str) -> None:
        if name in known and name not in seen:
            seen.add(name)
            for other in before(name):
                visit(other)
            ordered.append(name)

    for name in names:
        visit(name)
    return ordered
