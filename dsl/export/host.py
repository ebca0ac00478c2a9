"""The part of an exported file that takes a kernel's call to a launch. All below the imports is copied there as it is.

So it imports nothing of ours. `GivenTensor` sees a tensor as `language.specialise.classify` does, and `expect` checks
it against what one variant was compiled to rely on.
"""

import ctypes
import dataclasses
import math
import numbers
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Unfit(ValueError):
    """A variant was compiled to rely on something that this call lacks."""


class OtherTypes(Unfit):
    """A variant is for other dtypes, formats, ranks, lengths of lists or constants."""


class Memory(NamedTuple):
    """What a variant relies on in one array of atoms. An atom covers `granules` elements of each dimension."""

    alignment: int = 1
    granules: tuple[int, ...] = ()
    strides: tuple[int | range, ...] = ()  # in bytes: the one value of a contiguous dimension, or all that may serve
    may_be_empty: bool = False


class Takes(NamedTuple):
    """What a variant relies on in one tensor."""

    kind: str
    multiples: tuple[int, ...]  # of its extents
    planes: dict[str, Memory]


class Constant(NamedTuple):
    value: object


class Workspace(NamedTuple):
    nbytes: int


class Plane:
    """The data of a tensor, or its scales. `position` is its place among the call's planes."""

    def __init__(self, name: str, tensor: torch.Tensor, strides: Sequence[int], planes: list["Plane"]) -> None:
        self.name, self.tensor, self.position = name, tensor, len(planes)
        self.given = self.strides = strides
        reach = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride()))
        self.nbytes = (reach + 1) * tensor.itemsize if tensor.numel() else 0
        planes.append(self)

    def expect(self, shape: Sequence[int], memory: Memory) -> None:
        name, counts = self.name, [math.ceil(extent / granule) for extent, granule in zip(shape, memory.granules)]
        require(bool(counts) or self.tensor.numel() == 1, "{} must have one element.", name)
        require(memory.may_be_empty or all(counts), "{} is empty.", name)
        require(addresses_of([self.tensor])[0] % memory.alignment == 0, "{} needs more alignment.", name)
        for count, stride, legal in zip(counts, self.given, memory.strides):
            fits = stride == legal if isinstance(legal, int) else (stride if count > 1 else 16) in legal
            require(fits or (count <= 1 and isinstance(legal, int)), "{} has strides {}.", name, self.tensor.stride())
        # A stride that no index multiplies may be anything, but a copy engine wants a multiple of 16.
        self.strides = [stride if count > 1 else 16 for count, stride in zip(counts, self.given)]


class GivenTensor:
    """Plain or scaled. Its planes are attributes."""

    def __init__(self, name: str, value: Any, planes: list[Plane]) -> None:
        self.name, self.shape = name, tuple(value.shape)
        if isinstance(value, torch.Tensor):
            self.kind = f"{len(self.shape)}-d {value.dtype}"
            self.data = Plane(name, value, [stride * value.itemsize for stride in value.stride()], planes)
            return
        form, axis, layout, data_layout = value._description
        words = [f"{len(self.shape)}-d {form}", f"{axis=}", f"{layout=}", f"{data_layout=}"]
        steps, zeros = value._global_strides(), value._zeros
        points = zeros.stride() if isinstance(zeros, torch.Tensor) else ()
        strides = value._data_strides(), value._scale_strides(), [step or 0 for step in steps], (), (), points
        dtypes = form.element, form.scale, torch.float32, torch.float32, torch.int64, torch.uint8
        fields = "data", "scales", "global_scale", "amax", "seed", "zeros"
        for field, part, own, dtype in zip(fields, value._parts, strides, dtypes):
            if isinstance(part, torch.Tensor):
                legal = part.dtype == dtype or (part.dtype == torch.uint8 and dtype.itemsize == 1)
                if part.dtype == torch.int32 and str(dtype).endswith("int4"):
                    words.append("packed in int32")
                else:
                    require(legal, "{}.{} is {}, but must be {}.", name, field, part.dtype, dtype)
                part = Plane(f"{name}.{field}", part, own, planes)
            if isinstance(part, int):
                words.append(f"{field}={part}")
            elif part is not None and field not in fields[:2]:
                words.append(f"{field} {'in memory' if isinstance(part, Plane) else 'as a number'}")
            setattr(self, field, part)
        if steps:
            words.append(f"global_scale along {[d for d, step in enumerate(steps) if step is not None]}")
        self.kind = ", ".join(words)

    def __repr__(self) -> str:
        return f"<{self.kind}>"

    def expect(self, takes: Takes) -> None:
        for extent, multiple in zip(self.shape, takes.multiples):
            require(extent % multiple == 0, "{} has an extent of {}, no multiple of {}.", self.name, extent, multiple)
            require(extent <= 2**31 - 2**16, "{} has an extent of {}, which is too long.", self.name, extent)
        for field, memory in takes.planes.items():
            getattr(self, field).expect(self.shape, memory)


def require(holds: bool, fact: str, *values: object) -> None:
    if not holds:
        for value in values:
            fact = fact.replace("{}", str(value), 1)
        raise Unfit(fact)


def at_most(most: int, fact: str, *counts: int) -> None:
    require(max(counts) <= most, fact + ", and the most is {}. Split the call.", max(counts), most)


def expect(arguments: Sequence[Any], classes: Sequence[Any]) -> None:
    """A class is a `Takes`, a list of them, a `Constant`, or a type of number."""
    if not has_types(arguments, classes):
        raise OtherTypes(f"The nearest variant is for other types than {list(arguments)}.")
    for argument, wanted in zip(arguments, classes):
        if isinstance(wanted, Takes):
            argument.expect(wanted)
        elif isinstance(wanted, list):
            expect(argument, wanted)
        elif wanted is numbers.Integral:
            require(-(2**31) <= argument < 2**31, "{} needs over 32 bits.", argument)


def has_types(argument: Any, wanted: Any) -> bool:
    if isinstance(wanted, Takes):
        return isinstance(argument, GivenTensor) and argument.kind == wanted.kind
    if isinstance(wanted, Constant):
        return flatten(argument, []) == flatten(wanted.value, [])
    if isinstance(wanted, list):
        fits = isinstance(argument, list | tuple) and len(argument) == len(wanted)
        return fits and all(map(has_types, argument, wanted))
    return isinstance(argument, wanted)


def flatten(value: Any, tensors: list[torch.Tensor]) -> object:
    """A key that tells apart any two values, but for their tensors, which it appends to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.device, value.is_neg()
    if hasattr(value, "_scale_strides"):
        return value._key, *[flatten(part, tensors) for part in value._parts if part is not None]
    if isinstance(value, list | tuple):
        return type(value), *[flatten(item, tensors) for item in value]
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, dict):
        return dict, flatten([*value.items()], tensors)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), flatten([getattr(value, field.name) for field in dataclasses.fields(value)], tensors)
    return type(value), frozenset(value) if isinstance(value, set) else value


def addresses_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def processors_of(device: torch.device) -> int:
    require(device.type == "cuda", "The tensors are on {}, but this file's kernels run only on a GPU.", device)
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def start_on(device: torch.device, start: Callable[[bytes], None], words: bytes) -> None:
    if torch.cuda.current_device() == device.index:
        start(words)
    else:
        with torch.cuda.device(device):
            start(words)


class Plan:
    """How one variant serves all calls of equal shapes, strides and numbers. It keeps no tensor and no address.

    `entry` gets `values` and then each launch's `blocks`, in 8 bytes each. In a pair of `apart`, no plane of the first
    list may share memory with one of the second.
    """

    def __init__(
        self, entry: Any, values: list[Any], blocks: list[int], apart: list[tuple[list[Plane], list[Plane]]]
    ) -> None:
        require(all(blocks) or not any(blocks), "Only some of the launches have work.")
        self.entry, self.has_work, words = entry, any(blocks), [*values, *blocks]
        self.workspaces = [word.nbytes for word in words if isinstance(word, Workspace)]
        self.numbers = [word for word in words if not isinstance(word, Plane | Workspace)]
        self.numbers = [ctypes.c_float(x).value if isinstance(x, float) else x for x in self.numbers]
        self.pack = struct.Struct("".join("f4x" if isinstance(word, float) else "q" for word in words)).pack
        # A call joins the planes' addresses, the workspaces' and the numbers. The last two are counted from the end.
        spaces = iter(range(-len(self.numbers) - len(self.workspaces), 0))
        rest = iter(range(-len(self.numbers), 0))
        places = [
            x.position if isinstance(x, Plane) else next(spaces if isinstance(x, Workspace) else rest) for x in words
        ]
        self.pick = operator.itemgetter(*places)
        pairs = [(x, y) for written, others in apart for x in written for y in others if x.nbytes and y.nbytes]
        self.apart = [(x.position, y.position, -y.nbytes, x.nbytes) for x, y in pairs]

    def allows(self, addresses: list[int]) -> bool:
        return not [x for x, y, low, high in self.apart if low < addresses[y] - addresses[x] < high]

    def run(self, start: Callable[[bytes], None], device: torch.device, addresses: list[int]) -> None:
        if self.workspaces:
            scratch = [torch.empty(nbytes, dtype=torch.uint8, device=device) for nbytes in self.workspaces]
            addresses = addresses + addresses_of(scratch)
        start_on(device, start, self.pack(*self.pick(addresses + self.numbers)))


class Dispatcher:
    """Runs the valid variant that was scheduled for the sizes nearest to a call's own."""

    def __init__(self, name: str, parameters: Sequence[str], load: Callable[[Any], Callable[[bytes], None]]) -> None:
        self.name, self.parameters, self.load = name, parameters, load
        self.variants: list[tuple[Callable[..., Plan], Sequence[Sequence[int]]]] = []
        self.plans: dict[object, list[Plan]] = {}

    def variant(self, *scheduled_for: Sequence[int]) -> Callable[[Callable[..., Plan]], None]:
        """Adds a function that plans a call, or raises `Unfit`. One that is scheduled for no sizes comes last."""
        return lambda planner: self.variants.append((planner, scheduled_for))

    def __call__(self, *arguments: Any) -> None:
        tensors: list[torch.Tensor] = []
        forms = [flatten(argument, tensors) for argument in arguments]
        addresses = addresses_of(tensors)
        key = (*forms, *[address & 15 for address in addresses])
        if (plans := self.plans.get(key)) is None:
            if len(self.plans) >= 4096:
                self.plans.clear()
            plans = self.plans[key] = self.find_plans(arguments)
        for plan in plans:
            if plan.allows(addresses):
                if plan.has_work:
                    plan.run(self.load(plan.entry), tensors[0].device, addresses)
                return
        raise Unfit(f"{self.name} writes to memory that another of its arguments shares. Give it separate tensors.")

    def find_plans(self, arguments: Sequence[Any]) -> list[Plan]:
        planes: list[Plane] = []
        given = [as_given(name, value, planes) for name, value in zip(self.parameters, arguments)]
        devices = {plane.tensor.device for plane in planes}
        require(len(devices) == 1, "The tensors of {} must be on one device.", self.name)
        require(not any(plane.tensor.is_neg() for plane in planes), "{} takes no lazily negated view.", self.name)
        processors, sizes = processors_of(*devices), sizes_of(given)

        def distance(listed: Sequence[int]) -> float:
            return sum(abs(math.asinh(x) - math.asinh(y)) for x, y in zip(sizes, listed))

        plans, reasons = [], []
        for planner, _ in sorted(self.variants, key=lambda variant: min(map(distance, variant[1]), default=math.inf)):
            try:
                plans.append(planner(processors, *given))
            except Unfit as reason:
                reasons.append(reason)
        if not plans:
            last = max(reversed(reasons), key=lambda reason: not isinstance(reason, OtherTypes))
            remedy = "If the call is right, list a case like it in task.yml and export again."
            raise Unfit(f"No variant of {self.name} in this file is valid for this call. {last}\n{remedy}")
        return plans


def as_given(name: str, value: Any, planes: list[Plane]) -> Any:
    if isinstance(value, torch.Tensor) or hasattr(value, "_scale_strides"):
        return GivenTensor(name, value, planes)
    if isinstance(value, list | tuple):
        items = [as_given(f"{name}[{i}]", item, planes) for i, item in enumerate(value)]
        return items if any(isinstance(item, GivenTensor) for item in items) else value
    return value


def sizes_of(value: Any) -> tuple[int, ...]:
    """Every extent and integer."""
    if isinstance(value, list):
        return tuple(size for item in value for size in sizes_of(item))
    return value.shape if isinstance(value, GivenTensor) else (value,) * (type(value) is int)
