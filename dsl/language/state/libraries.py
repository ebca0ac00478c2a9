"""Whose a function or class is, and what is known of those of Python, NumPy and torch.

One that isn't known to be pure is taken to depend on anything. So a gap here costs a check at each call, or a refusal.
"""

import builtins
import collections
import decimal
import functools
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tilewright.core.locations import is_library

_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(collections.namedtuple("_", "x").x))  # type: ignore[attr-defined]
LIBRARY_FUNCTIONS = (*_METHODS, *_FIELDS, np.ufunc, type(np.sum))
BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)

# A function's or a class's full name. What these give depends only on their arguments, and on `SETTINGS`.
_PURE = re.compile(
    r"""
    builtins\.(?!(open|input|eval|exec|globals|__import__)$).*
    | _?(abc|bisect|cmath|collections|contextlib|copy|dataclasses|enum|fractions|functools|heapq|itertools)\..*
    | _?(math|ml_dtypes|numbers|operator|reprlib|struct|types|typing)\..*
    | _?statistics\.(?!NormalDist).* | decimal\.Decimal.* | array\.array | argparse\.(Namespace|_AttributeHolder)
    | numpy\.(?!random|(.*\.)?(load|save|get|set(?!diff|xor)|.*from(file|txt|regex)|.*memmap|datetime|.*DataSource)).*
    | torch\.(_VariableFunctionsClass\.(?!from_file)|_C\.(TensorBase|_nn|_fft|_linalg|_special)|_tensor\.|functional).*
    | torch\.(Tensor|Size|finfo|iinfo|(nn\.(functional|modules|parameter)|utils\._(contextlib|pytree))\..*)
    | torch\.autograd\.grad_mode\.(no_grad|enable_grad|inference_mode).*
    | tilewright\.(language|core\.formats\.Format).*
    """,
    re.VERBOSE,
)
SETTINGS: dict[str, Callable[[], object]] = {
    "torch": torch.get_default_dtype,
    "decimal": lambda: (decimal.getcontext().prec, decimal.getcontext().rounding),
}
_LOG_LEVELS = ("trace", "debug", "info", "success", "warning", "warn", "error", "exception", "critical", "log")
_OUTPUT = re.compile(
    rf"logging\.(\w+\.)?({'|'.join(_LOG_LEVELS)})|builtins\.(print|breakpoint)|pprint\.pp(rint)?"
    r"|_?warnings\.\w+|traceback\.print_\w+|time\.sleep|pdb\.set_trace"
)
_CHANGES = re.compile(
    r"(pop|set|del|heap|insort|append|extend|put|manual_seed|use_|enable_|disable_|register)\w*"
    r"|\w*[^_]_|i(add|sub|mul|truediv|or|concat)|update|clear|insert|remove"
    r"|discard|rotate|move_to_end|fill|copyto|shuffle|seed|reset|send|write|train|eval|step"
)


@functools.lru_cache(maxsize=4096)
def native_base(kind: type) -> type:
    """The nearest class that is written in C, among `kind` and its bases."""
    for base in kind.__mro__:
        for member in vars(base).values():
            maker = member.__self__ if type(member) is types.BuiltinFunctionType else None
            if maker is base or (isinstance(member, _METHODS) and member.__objclass__ is base):
                return base
    return object


def is_authored(thing: Any) -> bool:
    """Whether it is a function, class or module in Python that is neither ours nor Python's, NumPy's or torch's."""
    if (kind := type(thing)) is types.FunctionType:
        return not is_library(thing.__globals__.get("__name__"))
    if issubclass(kind, type):
        return _is_authored_class(thing)
    return issubclass(kind, types.ModuleType) and not is_library(thing.__name__)


@functools.lru_cache(maxsize=4096)
def _is_authored_class(kind: type) -> bool:
    """A class that `exec` or a library's factory made may claim a library's module, but isn't found there."""
    is_found = getattr(sys.modules.get(str(kind.__module__)), "__dict__", {}).get(kind.__name__) is kind
    return native_base(kind) is not kind and not (is_found and is_library(kind.__module__))


def is_installed(thing: Any) -> bool:
    """Whether a function or class comes from a package other than this one."""
    name = str(thing.__globals__.get("__name__") if type(thing) is types.FunctionType else thing.__module__)
    file = str(getattr(sys.modules.get(name), "__file__", None))
    return not name.startswith("tilewright.") and ("/site-packages/" in file or "/dist-packages/" in file)


def owner_of(function: Any) -> object:
    """The object that a method is bound to, or None."""
    owner = function.__self__ if type(function) in BOUND else None
    return None if isinstance(owner, types.ModuleType) else owner


def full_name(thing: Any) -> str:
    """Where a function or class is defined, as in `collections.deque.pop`. Any other object goes by its class."""
    if (kind := type(thing)) is types.MethodType:
        return full_name(thing.__func__)
    if kind is np.ufunc:
        return f"numpy.{thing.__name__}"
    if kind in _METHODS:
        return f"{full_name(thing.__objclass__)}.{thing.__name__}"
    if (owner := owner_of(thing)) is not None:
        bases = (*getattr(owner, "__mro__", ()), *type(owner).__mro__)
        return f"{full_name(next((x for x in bases if thing.__name__ in vars(x)), type(owner)))}.{thing.__name__}"
    home = thing.__globals__.get("__name__") if kind is types.FunctionType else None
    if kind is types.FunctionType and home != "tilewright.core.locations":  # not `public`'s
        return f"{home}.{thing.__code__.co_qualname}"
    if issubclass(kind, (type, types.FunctionType, types.BuiltinFunctionType, type(np.sum))):
        return f"{thing.__module__}.{thing.__qualname__}"
    return thing.__name__ if issubclass(kind, types.ModuleType) else full_name(kind)


def is_pure(thing: Any) -> bool:
    """Whether a library's function or class reads and changes nothing but what it is given."""
    name = full_name(thing)
    if isinstance(thing, type) and name.startswith("builtins."):  # where extension modules leave their classes too
        homes = (*vars(builtins).values(), *vars(types).values())
        return any(thing is x for x in homes) or thing.__name__.startswith(("dict_", "odict_"))
    is_error = isinstance(thing, type) and issubclass(thing, BaseException)
    return is_error or (bool(_PURE.fullmatch(name)) and not is_random(thing))


def is_random(function: Any) -> bool:
    """Whether it is one of torch's that draw random numbers."""
    name = full_name(function)
    return name.startswith("torch.") and _is_seeded(name.rpartition(".")[2])


@functools.lru_cache(maxsize=1024)
def _is_seeded(name: str) -> bool:
    operator = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, overload) for overload in getattr(operator, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def is_output(function: Any, is_statement: bool = False) -> bool:
    """Whether it only shows something, or waits, so that no trace can depend on it."""
    inner = function.__func__ if type(function) is types.MethodType else function
    if is_statement and is_authored(inner) and is_installed(inner) and inner.__name__ in (*_LOG_LEVELS, "print"):
        return True
    is_stream = any(owner_of(function) is stream for stream in (sys.stdout, sys.stderr) if stream is not None)
    return is_stream or bool(_OUTPUT.fullmatch(full_name(function)))


def is_change(function: Any) -> bool:
    """Whether its name says that it changes something, whatever it returns."""
    is_routine = issubclass(type(function), (type, types.FunctionType, *BOUND, *LIBRARY_FUNCTIONS))
    name = getattr(function, "__name__", "") if is_routine else ""
    is_taking = name.startswith("get") and full_name(function).startswith(("queue.", "_queue."))
    return is_taking or (function is not set and bool(_CHANGES.fullmatch(name)))
