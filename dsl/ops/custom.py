"""`custom_op`: makes a kernel, or a function that calls kernels, a `torch.library` operator.

    matmul_op = tw.ops.custom_op("mine::matmul", mutates=["c"])(matmul)

The fake implementation is the function itself, with its kernels not run. A schema knows no `tw.Scaled` or `tw.Format`,
so such an argument crosses the dispatcher as a list of tensors and a string. A plain eager call doesn't cross it.

Torch gives an operator that writes an argument no place in autograd's graph, so a call records one for it.
"""

import ast
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from operator import index
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tilewright.core.errors import ArgumentError
from tilewright.core.formats import Format
from tilewright.core.locations import public, user_line
from tilewright.dispatch.gradients import depend, raise_in_backward, record_write, tracked
from tilewright.dispatch.kernel import dry_run
from tilewright.language.memory import Tensor
from tilewright.scaled import Scaled, _assemble

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_LITERAL_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype, Format))


def refuse(fact: str, remedy: str) -> NoReturn:
    """Raises at the line that called the operator."""
    raise ArgumentError(fact, remedy, user_line())


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"
    return repr(value) if isinstance(value, Scaled) else f"a {type(value).__name__}"


def check_integers(name: str, x: torch.Tensor, rank: int, meaning: str) -> None:
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.int32, torch.int64) or x.ndim != rank:
        refuse(f"{name} is {describe(x)}.", f"Pass int32 or int64 of shape {meaning}.")


def without_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """Inductor fails on an operator that writes to an argument, if it takes or gives any e8m0."""
    return scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales


@public
def custom_op(
    name: str, *, mutates: Sequence[str] = ()
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Registers the operator "namespace::name", whose schema comes from the annotations.

    `mutates` names the parameters that are written to. Results are new torch tensors, or None.
    """
    return public(lambda function: _register(name, tuple(mutates), function))


def _register(name: str, mutates: tuple[str, ...], function: Callable[..., Any]) -> Callable[..., Any]:
    signature, hints = inspect.signature(function), typing.get_type_hints(inspect.unwrap(function))
    names = tuple(signature.parameters)
    if missing := [key for key in names if key not in hints]:
        refuse(f"The parameter {missing[0]} of {name} has no annotation.", "Give it one, such as tw.Tensor or float.")
    packed = tuple(key for key in names if _needs_packing(hints[key]))
    defaults = {key: p.default for key, p in signature.parameters.items() if p.default is not p.empty}

    def run(*args: Any) -> Any:
        values = {**defaults, **dict(zip(names, args))}  # the dispatcher drops trailing defaults
        for key, text in zip(packed, args[len(names) :]):
            values[key] = _unpack(_parse(text), list(values[key]))
        return function(**values)

    def run_dry(*args: Any) -> Any:
        with dry_run():
            return run(*args)

    run.__signature__ = _schema_signature(signature, hints, packed)  # type: ignore[attr-defined]
    try:
        operator = torch.library.custom_op(name, run, mutates_args=mutates)
    except ValueError as error:
        refuse(f"{name} can't be an operator: {error}", "Wrap it in a function that takes what a schema can hold.")
    operator.register_fake(run_dry)
    if not mutates and hints.get("return") not in (None, type(None)):
        raise_in_backward(operator, name)

    direct = public(function) if inspect.isfunction(function) else function

    def dispatch(values: dict[str, Any]) -> Any:
        lists: dict[str, list[torch.Tensor]] = {key: [] for key in packed}
        texts = [_pack(values[key], lists[key]) for key in packed]
        return operator(*[lists[key] if key in lists else values[key] for key in names], *texts)

    @public
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_eager(*args, *kwargs.values()):
            return direct(*args, **kwargs)
        if not torch.compiler.is_compiling():
            signature.bind(*args, **kwargs)
        values = {**defaults, **dict(zip(names, args)), **kwargs}
        if len(values) != len(names) or len(args) > len(names):
            refuse(f"The call doesn't fit {name}.", f"It takes {', '.join(names)}.")
        tensors = _tensors(list(values.values()))
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            refuse(f"{name} has no forward-mode derivative.", "Call it inside a torch.autograd.Function with a jvp.")
        if mutates and (sources := tracked(tensors)):
            for key in mutates:
                _record_write(name, key, values[key], sources)
            # torch.export.load fails on a no_grad region with no result, and the operator itself needs no such region.
            if torch.compiler.is_exporting():
                result = dispatch(values)
            else:
                with torch.no_grad():
                    result = call(*args, **kwargs)
        else:
            # Torch records the rest, but e8m0 scales cross the dispatcher as bytes.
            sources = tracked([x for key in packed for x in _tensors(values[key]) if x.dtype == torch.float8_e8m0fnu])
            result = dispatch(values)
        for tensor in _tensors(result) if sources else ():
            if tensor.is_floating_point():
                depend(tensor, sources, name)
        return result

    return call


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (Scaled, list, tuple)):
        return [x for item in (value._parts if isinstance(value, Scaled) else value) for x in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _record_write(name: str, key: str, value: Any, sources: list[torch.Tensor]) -> None:
    """Makes what is written depend on `sources`. As for torch's own operators, that can't be a leaf."""
    if isinstance(value, (list, tuple)):
        for item in value:
            _record_write(name, key, item, sources)
        return
    planes = _tensors(value._parts[:2] if isinstance(value, Scaled) else value)
    floats = [x for x in planes if x.is_floating_point()]
    if isinstance(value, Scaled) and not floats:
        fact = f"An argument of {name} requires grad, but {key} is held as uint8, which autograd can't follow."
        refuse(fact, f"Call it under torch.no_grad(), or view the data as {value.format.element}.")
    for x in floats:
        record_write(name, key, x, sources)


def _needs_packing(hint: Any) -> bool:
    return hint in (Tensor, Scaled, Format) or any(map(_needs_packing, typing.get_args(hint)))


def _schema_signature(signature: inspect.Signature, hints: dict[str, Any], packed: Sequence[str]) -> inspect.Signature:
    """Every parameter by position, and then a string for each that is packed."""
    kind, parameters = inspect.Parameter.POSITIONAL_OR_KEYWORD, []
    for key, parameter in signature.parameters.items():
        hint = list[torch.Tensor] if key in packed else hints[key]
        default = parameter.empty if packed else parameter.default
        parameters.append(parameter.replace(kind=kind, default=default, annotation=hint))
    parameters += [inspect.Parameter(f"{key}_type", kind, annotation=str) for key in packed]
    result = hints.get("return")
    return inspect.Signature(parameters, return_annotation=None if result is type(None) else result)


def is_eager(*values: Any) -> bool:
    """Whether the dispatcher and autograd would do no more with these arguments than hand them on."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
        return False
    return forward_ad._current_level < 0 and _are_plain(values, torch.is_grad_enabled())


def _are_plain(values: Sequence[Any], records: bool) -> bool:
    for value in values:
        if (kind := type(value)) in _LITERAL_TYPES:
            continue
        if kind not in _PLAIN_TYPES and isinstance(value, Scaled):
            factor = value._global_scale if value._amax is None else value._amax
            if records and (value._scales.requires_grad or getattr(factor, "requires_grad", False)):
                return False
            kind = type(value := value._data)
        if kind in _PLAIN_TYPES:
            if value.is_meta or (records and value.requires_grad):
                return False
        elif isinstance(value, torch.Tensor) or (isinstance(value, (list, tuple)) and not _are_plain(value, records)):
            return False
    return True


def _pack(value: Any, tensors: list[torch.Tensor]) -> str:
    """A Python literal that describes `value`, whose tensors are appended to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "('tensor',)"
    if isinstance(value, Scaled):
        planes = value.data, without_e8m0(value.scales), *value._parts[2:]
        parts = ", ".join([_pack(part, tensors) for part in (*planes, *value._description)])
        return f"('scaled', {parts})"
    if isinstance(value, Format):
        fields = value.element, value.scale, value.block[0], value.block[1], value.rule, value.amax_rows
        return f"('format', {', '.join([_pack(field, tensors) for field in fields])})"
    if isinstance(value, list | tuple):
        return f"('list', {', '.join([_pack(item, tensors) for item in value])})"
    if isinstance(value, torch.dtype):
        return f"('dtype', '{str(value).removeprefix('torch.')}')"
    if isinstance(value, float):
        return f"('float', '{value.hex()}')"
    return repr(index(value) if isinstance(value, int) else value)  # `index` pins what torch.compile made symbolic


_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _unpack(literal: Any, tensors: list[torch.Tensor]) -> Any:
    if not isinstance(literal, tuple):
        return literal
    kind, *parts = (_unpack(item, tensors) for item in literal)
    match kind:
        case "tensor":
            return tensors.pop(0)
        case "scaled":
            return _assemble(parts[:-4], parts[-4:])
        case "format":
            return Format(parts[0], parts[1], (parts[2], parts[3]), *parts[4:])
        case "dtype":
            return getattr(torch, parts[0])
        case "float":
            return float.fromhex(parts[0])
    return parts
