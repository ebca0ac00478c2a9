"""Binds a call's arguments to a kernel's parameters.

`bind` checks them, and splits them into a signature (all that a trace depends on, besides its guards) and run-time
values. A warm call skips it: see `dispatch/fast_call.py`.
"""

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from tilewright.core.dtypes import BOOL, F32, I32, DType
from tilewright.core.errors import ArgumentError, LanguageError, Location
from tilewright.core.formats import PLAIN, one_of
from tilewright.core.index import Var, evaluate
from tilewright.ir.program import Program
from tilewright.ir.tensors import MAX_EXTENT
from tilewright.language.memory import Tensor
from tilewright.language.recorder import refuse
from tilewright.language.specialise import Argument, TensorClass, address, classify, kind_of
from tilewright.language.state.captures import key_of
from tilewright.language.tiles import Tile
from tilewright.scaled import _PARTS, Scaled

Function = Callable[..., Any]
_TENSOR, _LIST, _FLOAT, _INT, _CONSTANT = "a tensor", "a list of tensors", "a float", "an int", "a constant"
_NUMBER, _BOOL = "a number", "a bool"
_NUMBERS = ("_global_scale", "_amax", "_seed")
_ANNOTATIONS = {r"([Ll]ist|[Tt]uple|Sequence)\b.*(Tensor|Scaled)": _LIST, r"Tensor|Scaled": _TENSOR}
_ANNOTATIONS |= {r"\bfloat\b": _FLOAT, r"\bint\b": _INT, r"\bbool\b": _BOOL}


class Tensors(NamedTuple):
    """The class of a tensor argument, or of each item of a list. Arguments that overlap have one `storage`."""

    items: tuple[TensorClass, ...]
    is_list: bool
    storage: int = 0


@dataclass(frozen=True)
class Constant:
    key: Hashable


@dataclass(frozen=True, eq=False)
class Binding:
    signature: Hashable
    device: torch.device
    tensors: list[torch.Tensor]  # every plane, in the order of the program's pointers
    labels: list[str]  # the argument that each of those belongs to
    numbers: list[int | float]  # run-time scalars and global scales, in the order of the program's parameters
    arguments: dict[str, Any]  # by parameter, with defaults
    classes: dict[str, Tensors | DType | Constant]
    sources: list[int | str]  # for each of a program's parameters: its value, or which list above holds it next
    number_storage: int  # that of every global scale, amax and seed, so that a store to their tensor needn't wait

    @property
    def constants(self) -> dict[str, Any]:
        return {name: self.arguments[name] for name, known in self.classes.items() if isinstance(known, Constant)}

    def values(self, program: Program) -> dict[Var, Argument]:
        lists: dict[str, Iterator[Argument]] = {_TENSOR: iter(self.tensors), _NUMBER: iter(self.numbers)}
        pairs = zip(program.parameters, self.sources, strict=True)
        return {var: next(lists[source]) if isinstance(source, str) else source for var, source in pairs}

    def variables(self, program: Program) -> tuple[list[Var], list[Var]]:
        """Those that stand for `tensors`, and for `numbers`."""
        pairs = list(zip(program.parameters, self.sources, strict=True))
        return [var for var, x in pairs if x == _TENSOR], [var for var, x in pairs if x == _NUMBER]

    def written(self, program: Program) -> list[int]:
        """The positions among `tensors` of those that `program` may store to."""
        return [*map(self.variables(program)[0].index, program.written_pointers)]


class Parameters:
    """A kernel's parameters, and what its annotations say that each takes."""

    def __init__(self, function: Function) -> None:
        self.name, self.location = function.__name__, location_of(function)
        self.signature = inspect.signature(function, follow_wrapped=False)
        parameters = self.signature.parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise LanguageError("A kernel can't take *args or **kwargs.", "Take a list of tensors.", self.location)
        self.names = [p.name for p in parameters]
        self.roles = [_CONSTANT if p.kind == p.KEYWORD_ONLY else _role(p.annotation) for p in parameters]
        self.read_defaults(function)
        self._spellings: set[tuple[Any, ...]] = set()

    def read_defaults(self, function: Function) -> None:
        """A warm call needn't, since its guards fail if they have changed."""
        named = dict(zip(self.names[: function.__code__.co_argcount][::-1], (function.__defaults__ or ())[::-1]))
        self.defaults = [*map((named | (function.__kwdefaults__ or {})).get, self.names)]

    def order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """One argument for each parameter."""
        count = len(args)
        if (spelling := (count, *kwargs)) not in self._spellings:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                self.refuse(f"The call doesn't fit {self.name}: {error}.", f"It takes {', '.join(self.names)}.")
            self._spellings.add(spelling)
        if count == len(self.names):
            return args
        return [*args, *map(kwargs.get, self.names[count:], self.defaults[count:])]

    def refuse(self, fact: str, remedy: str) -> NoReturn:
        raise ArgumentError(fact, remedy, self.location) from None

    def number(self, name: str, role: str | None, value: object) -> int | float:
        if isinstance(value, Tile | Tensor):
            refuse(f"A kernel can't call the kernel {self.name}.", "Share code through a plain function.")
        value = bool(value) if isinstance(value, np.bool_) else value
        if role in (_TENSOR, _LIST) or not isinstance(value, Integral if role in (_INT, _BOOL) else Real):
            remedy = f"Pass {role}." if role else "Pass a tensor or a number, or make the parameter keyword-only."
            self.refuse(f"Argument {name} is a {type(value).__name__}.", remedy)
        if role == _BOOL or (role is None and isinstance(value, bool)):
            return bool(value)
        if role == _FLOAT or not isinstance(value, Integral):
            try:
                return float(value)
            except OverflowError:
                self.refuse(f"Argument {name} is too large for a float.", "Pass math.inf, or a smaller number.")
        if not -(2**31) <= int(value) < 2**31:
            fact = f"Argument {name} is {Decimal(int(value)):.20}, which needs over 32 bits."
            self.refuse(fact, "Pass an int64 tensor of one element, or a float if it may be rounded.")
        return int(value)


def location_of(function: Function) -> Location:
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


def _role(annotation: object) -> str | None:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    found = [role for pattern, role in _ANNOTATIONS.items() if re.search(pattern, text)]
    # A union of a tensor and a number decides nothing, and nor does one of an int and a bool.
    if found == [_INT, _BOOL]:
        return None
    return found[0] if found and (found[0] in (_FLOAT, _INT, _BOOL) or found[-1] == _TENSOR) else None


parameters_of = functools.lru_cache(maxsize=1024)(Parameters)


def bind(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
    parameters = parameters_of(function)
    parameters.read_defaults(function)
    arguments = dict(zip(parameters.names, parameters.order(args, kwargs), strict=True))
    classes: dict[str, Tensors | DType | Constant] = {}
    sources: list[int | str] = []
    numbers: list[int | float] = []
    planes: list[tuple[str, torch.Tensor, bool]] = []  # and whether each is a global scale, an amax or a seed
    for (name, value), role in zip(arguments.items(), parameters.roles, strict=True):
        if role == _CONSTANT or value is None:
            if isinstance(value, torch.Tensor | Scaled):
                fact = f"Argument {name} is a tensor, but keyword-only parameters are compile-time constants."
                parameters.refuse(fact, "Move the parameter before the *.")
            classes[name] = Constant(key_of(value))
        elif isinstance(value, torch.Tensor | Scaled | list | tuple):
            classes[name], values = _bind_tensors(parameters, name, role, value)
            sources += [x if isinstance(x, int) else _NUMBER if isinstance(x, float) else _TENSOR for x in values]
            numbers += [number for number in values if isinstance(number, float)]
            for item in value if isinstance(value, list | tuple) else [value]:
                planes += [(name, plane, field in _NUMBERS) for field, plane in _named_planes(item)]
        else:
            number = parameters.number(name, role, value)
            classes[name] = F32 if isinstance(number, float) else BOOL if isinstance(number, bool) else I32
            sources.append(_NUMBER)
            numbers.append(+number)

    labels, tensors = [name for name, _, _ in planes], [plane for _, plane, _ in planes]
    device = tensors[0].device if tensors else torch.device("cpu")
    for name, plane, _ in planes:
        if plane.device != device:
            fact = f"Argument {name} is on {plane.device}, but {labels[0]} is on {device}."
            parameters.refuse(fact, "Put every tensor on one device.")
    storages = _storages(list(arguments), planes)
    for name, found in classes.items():
        if isinstance(found, Tensors):
            classes[name] = found._replace(storage=storages[name])
    signature = (*classes.values(), storages[None])
    return Binding(signature, device, tensors, labels, numbers, arguments, classes, sources, storages[None])


def _storages(names: list[str], planes: list[tuple[str, torch.Tensor, bool]]) -> dict[str | None, int]:
    """A number for each argument, and for None, which is the same for those that overlap."""
    storages = {name: number for number, name in enumerate([*names, None])}
    owners = [None if is_number else name for name, _, is_number in planes]
    starts, spans = [address(plane) for _, plane, _ in planes], [span(plane) for _, plane, _ in planes]
    pairs = [(owners[one], owners[other]) for one, other in overlaps(starts, spans)]
    if any(pair.count(None) == 1 for pair in pairs):  # a load of a tensor reads its global scale too
        pairs += [(name, None) for name, _, is_number in planes if is_number]
    for one, other in pairs:
        kept, merged = sorted((storages[one], storages[other]))
        storages = {name: kept if number == merged else number for name, number in storages.items()}
    return storages


def _bind_tensors(parameters: Parameters, name: str, role: str | None, value: Any) -> tuple[Tensors, list[Argument]]:
    is_list = isinstance(value, list | tuple)
    if role not in (None, _LIST if is_list else _TENSOR):
        parameters.refuse(f"Argument {name} is a {type(value).__name__}.", f"Pass {role}.")
    items: list[TensorClass] = []
    flat: list[Argument] = []
    for position, item in enumerate(value if is_list else [value]):
        label = f"{name}[{position}]" if is_list else name
        _check_tensor(parameters, label, item)
        found, values = classify(item)
        if items and kind_of(found) != kind_of(items[0]):
            fact = f"Argument {label} differs from {name}[0] in dtype, format, scale layout or rank."
            parameters.refuse(fact, "Give a list items of one type.")
        items.append(found)
        flat += values
    return Tensors(tuple(items), is_list), flat


def _check_tensor(parameters: Parameters, name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor | Scaled):
        parameters.refuse(f"Argument {name} is a {type(tensor).__name__}.", "Pass a torch.Tensor or a tw.Scaled.")
    if isinstance(tensor, torch.Tensor):
        if tensor.layout != torch.strided or tensor.is_nested:
            parameters.refuse(f"Argument {name} is sparse or nested.", "Pass a dense tensor.")
        if tensor.dtype not in PLAIN:
            remedy = f"Use {one_of(PLAIN)}, or wrap codes and their scales in a tw.Scaled."
            parameters.refuse(f"Argument {name} is {tensor.dtype}.", remedy)
    if any(plane.numel() and not _has_memory(plane) for plane in planes_of(tensor)):
        remedy = "Pass the plain tensor that holds its elements."
        parameters.refuse(f"Argument {name} has no memory of its own.", remedy)
    if any(plane.is_neg() for plane in planes_of(tensor)):
        parameters.refuse(f"Argument {name} is a lazily negated view.", "Call .resolve_neg() on it.")
    if max(tensor.shape, default=0) > MAX_EXTENT:
        fact = f"Argument {name} has shape {tuple(tensor.shape)}, but an extent can be {MAX_EXTENT} at most."
        parameters.refuse(fact, "View it with more dimensions.")


def _has_memory(tensor: torch.Tensor) -> bool:
    """False for a subclass that wraps other tensors, and for a tensor whose storage has been freed."""
    try:
        return tensor.is_meta or tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def planes_of(tensor: torch.Tensor | Scaled) -> list[torch.Tensor]:
    return [plane for _, plane in _named_planes(tensor)]


def _named_planes(tensor: torch.Tensor | Scaled) -> list[tuple[str, torch.Tensor]]:
    parts = tensor._parts if isinstance(tensor, Scaled) else [tensor]
    return [(field, part) for field, part in zip(_PARTS, parts) if isinstance(part, torch.Tensor)]


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 0 if 0 in tensor.shape else (last + 1) * tensor.itemsize


def overlaps(starts: Sequence[int], spans: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of byte ranges that overlap: enough of them to connect all that do."""
    pairs, reach, owner = [], 0, 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if spans[position]:
            if starts[position] < reach:
                pairs.append((owner, position))
            if (end := starts[position] + spans[position]) > reach:
                reach, owner = end, position
    return pairs


def check(program: Program, values: Mapping[Var, Any]) -> None:
    """Raises the first requirement that a call breaks."""
    if broken := next((x for x in program.requirements if not evaluate(x.holds, values)), None):
        numbers = iter([str(evaluate(value, values)) for value in broken.values])
        fact, remedy = (re.sub(r"\{\}", lambda _: next(numbers), text) for text in (broken.fact, broken.remedy))
        raise ArgumentError(fact, remedy, broken.location)
