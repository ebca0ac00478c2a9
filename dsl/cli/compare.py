"""Judges a result as the leaderboards do: one element outside `atol + rtol * |want|` fails the case."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from tilewright.cli.problem import Problem
from tilewright.cli.relocation import relocated, tensors_in
from tilewright.cli.task import Case, ProblemError, Tolerance
from tilewright.core.errors import Error
from tilewright.core.formats import INTEGERS_BY_BYTES

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class WrongResult(Error):
    """A kernel's result is not the reference's."""


def check(problem: Problem, case: Case, device: torch.device) -> None:
    """Runs one case on poisoned outputs, and raises WrongResult unless it agrees with the reference."""
    custom_kernel, data = problem.custom_kernel, problem.generate_input(case, device)
    judge = make_judge(problem, data, device)
    poison_outputs(problem, data)
    with _PoisonedAllocations():
        got = custom_kernel(data)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    judge(got)


def make_judge(problem: Problem, data: Any, device: torch.device) -> Callable[[object], None]:
    """What checks a result for `data`. Make it first: then a kernel that damages its inputs can't change the answer."""
    if (theirs := problem.check_implementation) is None:
        tolerance, want = problem.tolerance, _reference_result(problem, data)
        return lambda got: compare(got, want, tolerance)
    original = _cloned(data)

    def judge(got: object) -> None:
        own = _cloned(original)  # GPU MODE's references may write to their data
        with relocated(device):
            verdict = theirs(own, got)
        is_right, message = verdict if isinstance(verdict, tuple) else (not verdict, verdict)
        if not is_right:
            raise WrongResult(str(message))

    return judge


def _reference_result(problem: Problem, data: Any) -> Any:
    """If the reference left its answer in an input, a kernel that did nothing would pass."""
    outputs = {x.untyped_storage() for x in problem.outputs(data)}
    inputs = {name: x for name, x in tensors_in(data) if x.layout == torch.strided and not x.is_inference()}
    versions = {name: x._version for name, x in inputs.items() if x.untyped_storage() not in outputs}
    want = problem.ref_kernel(data)
    for name in (name for name, version in versions.items() if inputs[name]._version != version):
        remedy = "Compute on a clone, or list it in `outputs` if the kernel only overwrites it."
        raise ProblemError(f"`ref_kernel` writes to {name}, which the kernel is given next.", remedy)
    if isinstance(want, Mapping) or not all(isinstance(x, torch.Tensor) for x in tree_leaves(want)):
        raise ProblemError(f"`ref_kernel` returned {_describe(want):.200}.", "Return a tensor, or a list of them.")
    return _cloned(want)


def poison_outputs(problem: Problem, data: Any) -> None:
    for output in problem.outputs(data):
        _poison(output)


def compare(got: object, want: Any, tolerance: Tolerance, name: str = "result") -> None:
    """`want` is a tensor or a sequence of them."""
    if isinstance(want, Sequence) and isinstance(got, Sequence) and len(got) == len(want):
        for i, pair in enumerate(zip(got, want)):
            compare(*pair, tolerance, f"{name}[{i}]")
        return
    if isinstance(want, Sequence) or not isinstance(got, torch.Tensor) or got.shape != want.shape:
        raise WrongResult(f"The {name} is {_describe(got)}, and the reference's is {_describe(want)}.")
    got, want = got.to(want.device).double(), want.double()
    wrong = ~torch.isclose(got, want, tolerance.rtol, tolerance.atol, equal_nan=True)
    if count := int(wrong.sum()):
        first = tuple(int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
        fact = f"{count} of {wrong.numel()} elements are outside rtol={tolerance.rtol:g}, atol={tolerance.atol:g}. "
        fact += f"The first, {name}{list(first)}, is {got[first].item():.7g} for {want[first].item():.7g}."
        nans = int((wrong & got.isnan()).sum())
        raise WrongResult(fact, f"{nans} are NaN, as is whatever the kernel doesn't write." if nans else "")


def _cloned(data: Any) -> Any:
    return tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else copy.deepcopy(x), data)


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list | tuple) else repr(value)


def _poison(tensor: torch.Tensor) -> None:
    """Sets every bit, which is NaN in the floating-point types that have one. In fnuz, NaN is the top bit alone."""
    is_fnuz = tensor.dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    tensor.view(INTEGERS_BY_BYTES[tensor.element_size()]).fill_(-128 if is_fnuz else -1)


class _PoisonedAllocations(TorchFunctionMode):
    """Torch reuses memory, so a fresh tensor could hold the last case's right answer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS and result.element_size() in INTEGERS_BY_BYTES:
            _poison(result)
        return result
