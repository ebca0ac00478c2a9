"""Takes the kernel calls that a problem's adapter makes, so that they can be built or simulated instead of run."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

from tilewright.cli.problem import Problem
from tilewright.cli.task import Case, ProblemError
from tilewright.dispatch.kernel import Kernel
from tilewright.explain import Explanation
from tilewright.runtime.build import Build


class Call(NamedTuple):
    kernel: Kernel
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def source(self, arch: str) -> str:
        return self.kernel.source(arch, *self.args, **self.kwargs)

    def build(self, arch: str) -> Build:
        return self.kernel.build(arch, *self.args, **self.kwargs)

    def explain(self, arch: str) -> Explanation:
        return self.kernel.explain(arch, *self.args, **self.kwargs)

    def simulate(self, arch: str) -> None:
        self.kernel.simulate(arch, *self.args, **self.kwargs)


def diverted(receive: Callable[[Call], None]) -> AbstractContextManager[object]:
    """Gives every kernel call in the process to `receive`. It patches the class, so a warm call pays for no hook."""
    return mock.patch.object(Kernel, "__call__", lambda kernel, /, *args, **kwargs: receive(Call(kernel, args, kwargs)))


def record(problem: Problem, case: Case) -> list[Call]:
    """The adapter's calls for a case, on meta tensors."""
    calls: list[Call] = []
    custom_kernel, data = problem.custom_kernel, problem.generate_input(case, "meta")
    with diverted(calls.append):
        custom_kernel(data)
    if not calls:
        raise ProblemError("For this case, custom_kernel calls no kernel.", "Call a @tw.kernel from it.", case.place)
    return calls
