"""What a worker does with a trial: checks it against a reference, and times it as the benchmark would."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tilewright.core.dtypes import DType
from tilewright.core.errors import ArgumentError, Error
from tilewright.core.formats import INTEGERS_BY_BYTES
from tilewright.dispatch.compile_job import CompileJob
from tilewright.dispatch.tuning.copies import Copies
from tilewright.interpret import interpret
from tilewright.interpret.memory import NUMPY_TYPES
from tilewright.ir.ops import Cast, Load, Store
from tilewright.ir.program import Program
from tilewright.runtime import timing
from tilewright.runtime.launcher import Launcher, Recipe, open_device

Run = Callable[[Sequence[torch.Tensor], Sequence[float]], None]
Reference = tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]  # and the arguments, as they were spelled

_REPLAYS = 7
# Of a result's root mean square: what another order of accumulation may cost, and the same if parts are rounded first.
_REORDERED, _ROUNDED_EARLY = 2.0**-8, 2.0**-4


class Subject(ABC):
    """The call that is being tuned. It is pickled, and all its methods run in the worker."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def arguments(self) -> tuple[Copies, Sequence[float]]:
        """The call's tensors, on the device, and its numbers."""

    @abstractmethod
    def judge(self, run: Run) -> None:
        """Raises unless `run` gives the reference's results."""

    def open(self) -> None:
        torch.cuda.set_device(self.device)
        torch.cuda.empty_cache()
        first, self.numbers = self.arguments()
        count = timing.copies_for(sum(map(len, first.blocks)), timing.cache_bytes(self.device))
        self.inputs = [first.tensors, *(first.copy(self.device).tensors for _ in range(count - 1))]

    def load(self, recipe: Recipe) -> Run:
        launcher = Launcher(open_device(self.device), recipe)
        return lambda tensors, numbers: launcher(tuple(tensor.data_ptr() for tensor in tensors), numbers)

    def check(self, recipe: Recipe) -> None:
        self.judge(self.load(recipe))

    def time(self, recipe: Recipe) -> float:
        """In microseconds."""
        run = self.load(recipe)
        graph = timing.Graph(lambda tensors: run(tensors, self.numbers), self.inputs)
        return statistics.median(graph.microseconds() for _ in range(_REPLAYS))


_held: list[Subject] = []  # in the worker: the one that it was last sent


def hold(subject: Subject) -> None:
    _held[:] = [subject]
    subject.open()


def ask_held(method: str, argument: object) -> Any:
    return getattr(_held[0], method)(argument)


class CopiedCall(Subject):
    """A caller's own arguments. They and the reference's results are held as copies on the CPU."""

    def __init__(self, job: CompileJob, reference: Reference | None, rtol: float | None, atol: float | None) -> None:
        super().__init__(job.binding.device)
        program, binding = job.program, job.binding
        pointers, _ = binding.variables(program)
        self.rtol, self.atol, self.share = rtol, atol, _ROUNDED_EARLY if _rounds_early(program) else _REORDERED
        self.given, self.numbers = Copies.of(binding.tensors, "cpu"), binding.numbers
        # For each plane that is written: its name, its type, and for codes their scales and how many share one.
        self.results: dict[int, tuple[str, DType, int | None, int]] = {}
        read = {op.tensor.storage for op in program.body.find(Load, Store) if not isinstance(op, Store) or op.merge}
        for tensor in program.written:
            for plane in reversed(tensor.stored_planes):
                scales = None if plane is tensor.scales else tensor.scales
                at, own = pointers.index(plane.pointer), pointers.index(scales.pointer) if scales else None
                block = math.prod(map(scales.constancy, range(len(scales.granules)))) if scales else 1
                self.results[at] = plane.name, plane.dtype, own, block
                if tensor.storage not in read:  # or the caller's last results could pass for a trial's
                    _bits(self.given.tensors[at]).fill_(-1)

        wanted = self.given.copy(self.device if reference else "cpu")
        if reference:
            twins = dict(zip(map(id, binding.tensors), wanted.tensors))
            args, kwargs = tree_map_only(torch.Tensor, lambda x: twins.get(id(x), x), reference[1:])
            if reference[0](*args, **kwargs) is not None:
                remedy = "Make it write its results to its arguments, as the kernel does, and return None."
                raise ArgumentError("The reference returns a value.", remedy)
        else:
            interpret(program, job.values | dict(zip(pointers, wanted.tensors)))
        self.wanted = wanted.copy("cpu") if reference else wanted

    def open(self) -> None:
        self.given, self.wanted = self.given.copy(self.device), self.wanted.copy(self.device)
        super().open()

    def arguments(self) -> tuple[Copies, Sequence[float]]:
        return self.given.copy(self.device), self.numbers

    def judge(self, run: Run) -> None:
        copies, numbers = self.arguments()
        run(got := copies.tensors, numbers)
        want = self.wanted.tensors
        for at, (name, dtype, scales, block) in self.results.items():
            # Where a sum's last bit tips a scale, all its block's codes change.
            excused = 0 if scales is None else block * int((_bits(got[scales]) != _bits(want[scales])).sum())
            self._compare(name, _values(got[at], dtype), _values(want[at], dtype), dtype, excused, scales is not None)
        for at in self.results:
            _bits(got[at]).copy_(_bits(want[at]))
        if not all(map(torch.equal, copies.blocks, self.wanted.blocks)):
            raise Error("Memory outside its results differs from the reference's.")

    def _compare(
        self, name: str, got: torch.Tensor, want: torch.Tensor, dtype: DType, excused: int, is_code: bool
    ) -> None:
        rtol, atol = 0.0, float(is_code)  # a sum's last bit may tip an integer code
        if dtype.is_float and want.numel():
            limits, finite = ml_dtypes.finfo(NUMPY_TYPES[dtype]), want.nan_to_num(0, 0, 0)
            rtol = float(limits.eps)
            atol = float(limits.smallest_subnormal) + self.share * float(finite.double().square().mean().sqrt())
        rtol, atol = rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol
        near = (got - want).abs() <= atol + rtol * torch.minimum(got.abs(), want.abs())
        wrong = ~((near & want.isfinite()) | (got == want) | (got.isnan() & want.isnan()))
        if (count := int(wrong.sum())) > excused:
            ours, theirs = (x.flatten()[wrong.flatten().byte().argmax()].item() for x in (got, want))
            fact = f"{count} of {wrong.numel()} elements of {name} are outside rtol={rtol:.3g}, atol={atol:.3g}."
            raise Error(f"{fact} The first is {ours:.7g} for {theirs:.7g}.")


def _rounds_early(program: Program) -> bool:
    """Whether a value is narrowed and then used again, as attention's probabilities are."""
    users = program.body.users()
    casts = [op.result for op in program.body.find(Cast) if op.result.dtype.is_float and op.result.dtype.bits < 32]
    return any(not isinstance(user, Store) for value in casts for user in users[value])


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements as integers, each once."""
    shape = [min(extent, 1) if stride == 0 else extent for extent, stride in zip(tensor.shape, tensor.stride())]
    return tensor.view(INTEGERS_BY_BYTES[tensor.itemsize]).as_strided(shape, tensor.stride())


def _values(tensor: torch.Tensor, dtype: DType) -> Any:
    if dtype.bits > 8:
        return tensor.float() if dtype.is_float else tensor.long()
    table = np.arange(2**dtype.bits, dtype=np.uint8).view(NUMPY_TYPES[dtype]).astype(np.float32)
    codes = (tensor[..., None] if tensor.itemsize > 1 else tensor).view(torch.uint8).int()
    codes = torch.stack([codes & 15, codes >> 4], -1) if dtype.bits == 4 else codes
    return torch.from_numpy(table).to(tensor.device)[codes]
