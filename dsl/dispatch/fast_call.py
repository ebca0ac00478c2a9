"""A warm call. The first call of its kind leaves a function that knows another like it, and launches that.

The function is written for the kind, so it has no loop and asks each argument only what it must. For (a, b, c):

    x0, x1, x2, = ordered
    if not (guard(x0, x1, x2) and holds() and invariance.is_on is k1): return False
    addresses = p0, p1, p2, = x0.data_ptr(), x1.data_ptr(), x2.data_ptr(),
    if (p0 | p1 | p2) & 15 or not (p0 and p1 and p2) or k2 < p0 - p2 < k3 or k4 < p1 - p2 < k5: return False
    launch(addresses, ())

What it accepts would pass every check that the first call passed, and suits the same build. It holds no user's text.
"""

import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from tilewright.dispatch.gradients import record_overwrites
from tilewright.language.binding import Binding, Constant, Function, Tensors, overlaps, parameters_of, span
from tilewright.language.state.guards import Holds
from tilewright.scaled import _PARTS, Scaled
from tilewright.scheduling import invariance

# Each takes the arguments in the parameters' order, and then as they were spelled. It says whether it made the call.
FastCall = Callable[[Sequence[Any], Sequence[Any], Mapping[str, Any]], bool]
Runner = Callable[[tuple[int, ...], Sequence[float]], None]

mark_written = torch._C._increment_version  # so that autograd notices when a tensor that it saved is overwritten
_MOST_PAIRS = 24  # to test for overlap one by one; sorting is quicker for more


def shapes_of(arguments: Sequence[Any]) -> Hashable:
    """Enough of a call to find its few candidates among all the fast calls."""
    shapes: list[Hashable] = []
    for value in arguments:
        if type(value) is Scaled:
            shapes.append(value._data.shape)
        elif isinstance(value, torch.Tensor):
            shapes.append(value.is_nested or value.shape)
        elif type(value) is list or type(value) is tuple:
            shapes.append(shapes_of(value))
    return tuple(shapes)


def write_fast_call(
    function: Function,
    binding: Binding,
    holds: Holds,
    launch: Runner,
    written: Sequence[int],
    ranges: Mapping[int, range],
    is_invariant: bool,
    follows_rule: Callable[[Sequence[Any], Mapping[str, Any]], bool] | None,
) -> FastCall:
    """`holds` is the trace's guards, which also check the constants.

    `written` are positions among the call's tensors. `ranges` has, by position among its numbers, the values that
    an integer may take.
    """
    writer, parameters = _Writer(), parameters_of(function)
    names = writer.unpack("ordered", len(binding.arguments))
    constants = []
    for name, (parameter, value), role in zip(names, binding.arguments.items(), parameters.roles):
        if isinstance(known := binding.classes[parameter], Constant):
            constants.append(name)
        elif isinstance(known, Tensors):
            writer.tensors(name, value)
        else:
            own = ranges.get(len(writer.number_names), range(-(2**31), 2**31))
            writer.number(name, value, functools.partial(parameters.number, parameter, role), own)

    tensors, keep = writer.tensor_names, writer.keep
    first = {id(tensor): (name, tensor) for name, tensor in reversed([*zip(tensors, binding.tensors, strict=True)])}
    # One call checks each tensor's type, device, dtype, shape, strides and flags. It takes no tensor twice.
    samples = (tensor for _, tensor in first.values())
    guard = torch._C._dynamo.guards.TensorGuards(*samples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    twins = [(name, first[id(tensor)][0]) for name, tensor in zip(tensors, binding.tensors)]
    writer.require(
        f"guard({', '.join(name for name, _ in first.values())})",
        *(f"{name} is {twin}" for name, twin in twins if name != twin),
        f"holds({', '.join(constants)})",
        f"invariance.is_on is {keep(is_invariant)}",
        *["follows_rule(args, kwargs)"] * bool(follows_rule),
    )
    writer.placement(binding.tensors, written)
    targets = _tuple([tensors[i] for i in written])
    if any(binding.tensors[i].requires_grad for i in written):
        record = functools.partial(record_overwrites, function.__name__, [binding.labels[i] for i in written])
        writer.lines.append(f"{keep(record)}({targets})")
    writer.lines += f"launch(addresses, {_tuple(writer.number_names)})", f"mark({targets})"
    scope: dict[str, object] = {"guard": guard.check, "holds": holds, "follows_rule": follows_rule, "launch": launch}
    scope |= {"invariance": invariance, "place": _place, "mark": mark_written}
    return types.FunctionType(_compile("\n    ".join(writer.lines)), scope | writer.kept)


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.kept: dict[str, object] = {}
        self.tensor_names: list[str] = []
        self.number_names: list[str] = []
        self.count = 0

    def keep(self, value: object) -> str:
        """A name for a value. Since no value is in the text, all calls with arguments of the same kinds share it."""
        self.kept[name := f"k{len(self.kept)}"] = value
        return name

    def unpack(self, source: str, count: int) -> list[str]:
        names = [f"x{self.count + i}" for i in range(count)]
        self.count += count
        self.lines.append(f"{_tuple(names)} = {source}")
        return names

    def require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return False")

    def number(self, name: str, value: object, convert: Callable[[object], float], legal: range) -> None:
        self.require(f"type({name}) is {self.keep(type(value))}")
        if type(converted := convert(value)) is not type(value) or type(value) not in (bool, int, float):
            self.lines.append(f"{name} = {self.keep(convert)}({name})")
        if not isinstance(converted, float):
            self.require(f"{self.keep(legal.start)} <= {name} < {self.keep(legal.stop)}")
        self.number_names.append(name)

    def tensors(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensor_names.append(name)
        elif isinstance(value, Scaled):
            kind, is_number = self.keep(type(value)), isinstance(value._global_scale, float)
            self.require(f"type({name}) is {kind}", f"{name}._key == {self.keep(value._key)}")
            for part in (part for part in _PARTS if isinstance(getattr(value, part), torch.Tensor)):
                self.lines.append(f"{name}{part} = {name}.{part}")
                self.tensor_names.append(name + part)
            if is_number:
                self.require(f"type({name}._global_scale) is float")
                self.number_names.append(f"{name}._global_scale")
        else:
            self.require(f"type({name}) is {self.keep(type(value))}", f"len({name}) == {len(value)}")
            for item_name, item in zip(self.unpack(name, len(value)), value):
                self.tensors(item_name, item)

    def placement(self, tensors: Sequence[torch.Tensor], written: Sequence[int]) -> None:
        """The usual build serves any aligned tensors with memory, of which none overlaps one that is written."""
        starts, spans = [f"p{i}" for i in range(len(tensors))], [span(tensor) for tensor in tensors]
        self.lines.append(f"addresses = {_tuple(starts)} = {_tuple([f'{x}.data_ptr()' for x in self.tensor_names])}")
        placement = _place([tensor.data_ptr() for tensor in tensors], spans)
        pairs = sorted({(min(i, j), max(i, j)) for i in written for j in range(len(tensors)) if i != j})
        if placement or not 0 < len(pairs) <= _MOST_PAIRS:
            self.require(f"place(addresses, {self.keep(spans)}) == {self.keep(placement)}")
        else:
            apart = [f"not {self.keep(-spans[i])} < p{i} - p{j} < {self.keep(spans[j])}" for i, j in pairs]
            self.require(f"not ({' | '.join(starts)}) & 15", *starts, *apart)


def _place(addresses: Sequence[int], spans: Sequence[int]) -> Hashable:
    """What a build and its checks may know of where tensors lie. None is aligned, apart, and with memory."""
    reach = 1
    for start, nbytes in sorted(zip(addresses, spans)):
        if start < reach or start & 15:
            gaps = [(i, j, addresses[j] - addresses[i]) for i, j in overlaps(addresses, spans)]
            return *[start and start & 15 | 16 for start in addresses], *gaps
        reach = start + nbytes
    return None


def _tuple(names: Sequence[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


@functools.lru_cache(maxsize=1024)
def _compile(body: str) -> types.CodeType:
    text = f"def fast_call(ordered, args, kwargs):\n    {body}\n    return True"
    code: types.CodeType = compile(text, "<tilewright fast call>", "exec").co_consts[0]
    return code
