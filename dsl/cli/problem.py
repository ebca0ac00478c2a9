"""A problem: a folder with task.yml, kernel.py and reference.py, as docs/problems.md describes them.

Each file is read when first needed, so a command asks for no more of a folder than it uses. GPU MODE's own folders
are problems too, given a kernel.py or a submission.
"""

import contextlib
import importlib.resources
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tilewright.cli.imports import load
from tilewright.cli.relocation import generate_on, relocated, tensors_in
from tilewright.cli.task import SETTINGS_EXAMPLE, Case, ProblemError, Task, Tolerance, read_task

FILES = "task.yml", "kernel.py", "reference.py"
OPERANDS = "bf16", "fp8", "int8", "mxfp4", "nvfp4"


@dataclass(frozen=True)
class Work:
    """The least that a case must move and compute."""

    bytes: int
    flops: int
    operands: str = "bf16"  # which decide the rate of its flops


@dataclass(frozen=True)
class Problem:
    folder: Path
    submission: Path | None = None  # in place of kernel.py

    def __reduce__(self) -> tuple[object, ...]:
        """A process that is sent one problem many times loads its files once."""
        return _received, (self.folder, self.submission)

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @cached_property
    def task(self) -> Task:
        return read_task(self._file("task.yml"))

    @property
    def tolerance(self) -> Tolerance:
        if self.task.tolerance is None:
            remedy = f"Add `{SETTINGS_EXAMPLE}`, or define `check_implementation` in reference.py."
            raise ProblemError(f"{self.folder / 'task.yml'} gives no tolerances.", remedy)
        return self.task.tolerance

    @property
    def first_case(self) -> Case:
        """The case that stands for the problem in generated sources and explanations."""
        for case in *self.task.benchmarks, *self.task.tests:
            return case
        raise ProblemError(f"{self.folder / 'task.yml'} lists no case.", "Add one under `benchmarks` or `tests`.")

    @property
    def custom_kernel(self) -> Callable[[Any], Any]:
        return _function(self._kernel, "custom_kernel", "data")

    @property
    def peers(self) -> Mapping[str, tuple[Callable[..., Any], Callable[[Any], Any]]]:
        return getattr(self._reference, "PEERS", {})

    @property
    def check_implementation(self) -> Callable[[Any, Any], Any] | None:
        """GPU MODE's own judge of (data, result), which serves if the task gives no tolerances."""
        return None if self.task.tolerance else getattr(self._reference, "check_implementation", None)

    @property
    def has_work(self) -> bool:
        return hasattr(self._reference, "work")

    def generate_input(self, case: Case, device: torch.device | str) -> Any:
        if self._names_its_device:
            return generate_on(device, lambda: self._apply(self._generator, case))
        return self._apply(self._generator, case, device=device)

    def outputs(self, data: Any) -> list[torch.Tensor]:
        if self.check_implementation and not hasattr(self._reference, "outputs"):
            return []
        if (outputs := _function(self._reference, "outputs", "data")(data)) is None:
            raise ProblemError("`outputs` returned None.", "Return the tensors that the kernel overwrites, or [].")
        return list(outputs)

    def ref_kernel(self, data: Any) -> Any:
        return _function(self._reference, "ref_kernel", "data")(data)

    def work(self, case: Case) -> Work:
        match self._apply(_function(self._reference, "work", "**case"), case):
            case {"bytes": int(moved), "flops": int(flops), **rest} if moved > 0:
                if (operands := rest.get("operands", "bf16")) in OPERANDS:
                    return Work(moved, flops, str(operands))
                fact = f"For this case, `work` names the operands {operands!r}."
                raise ProblemError(fact, f"Name one of {', '.join(OPERANDS)}.", case.place)
            case other:
                remedy = 'Return {"bytes": ..., "flops": ...} as integers, with at least one byte.'
                raise ProblemError(f"For this case, `work` returned {other!r}.", remedy, case.place)

    def size(self, case: Case) -> Work | None:
        """What tells whether the CPU can run a case: its `work`, or for GPU MODE's folders an estimate."""
        if self.has_work:
            return self.work(case)
        if not self._names_its_device:
            return None
        data = self.generate_input(case, "meta")
        counter = importlib.import_module("torch.utils.flop_counter").FlopCounterMode(display=False)  # loads Triton
        with contextlib.suppress(Exception), relocated("meta"), counter:  # a reference may need values
            self.ref_kernel(data)
        return Work(sum(tensor.nbytes for _, tensor in tensors_in(data)), counter.get_total_flops())

    @property
    def _generator(self) -> Callable[..., Any]:
        return _function(self._reference, "generate_input", "**case, device")

    @property
    def _names_its_device(self) -> bool:
        return "device" not in inspect.signature(self._generator).parameters and bool(self.check_implementation)

    def _apply(self, function: Callable[..., Any], case: Case, **more: object) -> Any:
        """Either the case or the function may be at fault, so an error names the lines of both."""
        try:
            return function(**case.arguments, **more)
        except Exception as error:
            file = self._reference.__file__
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            where = f"reference.py:{lines[-1]}" if lines else "reference.py"
            fact = f"For this case, {where} raised {type(error).__name__}: {error}"
            raise ProblemError(fact, "Correct the case, or the function that takes it.", case.place) from error

    @cached_property
    def _kernel(self) -> ModuleType:
        if self.submission is None and not (self.folder / "kernel.py").is_file():
            raise ProblemError(f"{self.folder} has no kernel.py.", "Write one, or give a file with --submission.")
        return load(self.submission or self.folder / "kernel.py", self.files, self.task.files)

    @cached_property
    def _reference(self) -> ModuleType:
        return load(self._file("reference.py"), self.files, self.task.files)

    @cached_property
    def files(self) -> dict[str, Path]:
        """Its Python files and those that its task lists, by the names that they would have side by side."""
        listed = {Path(name).name: self.folder / source for name, source in self.task.files.items()}
        beside = {path.name: path for path in self.folder.glob("*.py")}
        return {name: path.resolve() for name, path in (beside | listed).items() if path.is_file()}

    def _file(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise ProblemError(f"{self.folder} has no {name}.", "A problem needs task.yml, kernel.py and reference.py.")
        return self.folder / name


@cache
def _received(folder: Path, submission: Path | None) -> Problem:
    return Problem(folder, submission)


def find_problems(names: Sequence[str]) -> list[Problem]:
    """The problems of those names or in those folders; with none given, all that are built in."""
    root = Path(str(importlib.resources.files("tilewright.problems")))
    built_in = {path.parent.name: path.parent for path in sorted(root.glob("*/task.yml"))}
    problems = []
    for name in names:
        # A folder that merely shares a built-in problem's name, as one of results might, doesn't hide it.
        if name in built_in and not Path(name, "task.yml").exists():
            problems.append(Problem(built_in[name]))
        elif Path(name).is_dir():
            problems.append(Problem(Path(name)))
        else:
            remedy = f"Give a folder, or one of {', '.join(built_in)}."
            raise ProblemError(f"{name!r} is no problem and no folder.", remedy)
    return problems or [Problem(folder) for folder in built_in.values()]


def _function(module: ModuleType, name: str, parameters: str) -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise ProblemError(f"{module.__file__} has no function `{name}`.", f"Define `{name}({parameters})` there.")
    return function
