"""`@tw.kernel`: a function, its schedules, and the memos that take a call from arguments to a launch.

    bind -> trace -> check -> CompileJob.choose -> plan_kernel -> lower -> emit -> compile_module -> fast call
    memo:   signature, guards                      program, target, schedule                         shapes and strides

Every requirement is checked before anything is written. A warm call finds a fast call that accepts it, and
does none of the rest.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from tilewright import language
from tilewright.analysis.axes import iterated_axes
from tilewright.checks import check_call, check_trace
from tilewright.core.errors import ArgumentError, Error, LanguageError, Location, ScheduleError
from tilewright.core.index import Var, variables
from tilewright.core.locations import Blame, author_line, blame, public
from tilewright.core.schedule import Schedule
from tilewright.dispatch.compile_job import CompileJob, Lowered, Values
from tilewright.dispatch.fast_call import FastCall, mark_written, shapes_of, write_fast_call
from tilewright.dispatch.gradients import record_overwrites
from tilewright.dispatch.tuning.search import Tuning, tune_call
from tilewright.explain import Explanation, explain
from tilewright.interpret import interpret
from tilewright.ir.program import Program
from tilewright.ir.thread import Module, TensorMap
from tilewright.language.binding import Parameters, location_of, parameters_of
from tilewright.language.state.guards import Holds
from tilewright.language.state.watch import Watch
from tilewright.runtime.build import Build, describe_build
from tilewright.runtime.chips import Chip, identify
from tilewright.runtime.launcher import Launcher, open_device
from tilewright.runtime.toolchains import MissingCompiler
from tilewright.scheduling import invariance, tuned_schedules
from tilewright.simulator import Report, simulate
from tilewright.targets import find_target

SHAPES_KEPT = 4096  # for each kernel
VARIANTS_KEPT = 64  # for each of those
TRACES_KEPT = 1024  # for each kernel


class _Trace(NamedTuple):
    key: int  # the signature's hash, which is quicker to compare
    signature: Hashable
    program: Program
    holds: Holds


@dataclass(frozen=True, eq=False)
class _Rule:
    """One call of `Kernel.schedule`."""

    constraints: Schedule
    when: Callable[..., object] | None
    location: Location | None


_NO_RULE = _Rule(Schedule(), None, None)
_IS_DRY = contextvars.ContextVar("is_dry", default=False)


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Kernel calls do nothing inside, so that a function which makes them can be run on fake tensors."""
    token = _IS_DRY.set(True)
    try:
        yield
    finally:
        _IS_DRY.reset(token)


class Kernel:
    """A function in the tile language. Calling it runs it on its tensors' device."""

    __wrapped__: Callable[..., None]
    __name__: str
    __qualname__: str
    _fast_calls: Callable[[Hashable], list[FastCall]]  # for the shapes of a call's tensors
    _last: FastCall  # the one that made the latest call

    def __init__(self, function: Callable[..., None]) -> None:
        if not inspect.isfunction(function):
            fact = f"tw.kernel was given a {type(function).__name__}."
            raise LanguageError(fact, "Put @tw.kernel directly above a def.", author_line())
        functools.update_wrapper(self, function)
        self._location = location_of(function)
        self._rules: dict[str, list[_Rule]] = {}
        self._traces: list[_Trace] = []  # the latest used first
        self._lowered: dict[tuple[int, str, Schedule], Lowered] = {}
        self._reads_tuned = True
        code = function.__code__
        self._positional = -1 if code.co_kwonlyargcount else code.co_argcount  # as many arguments need no sorting
        self._forget_calls()
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<tw.kernel {self.__name__} at {self._location}>"

    def __reduce__(self) -> str:
        """Copied and pickled by name, as a function is."""
        return self.__qualname__

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if _IS_DRY.get():
            return
        try:
            ordered = self._parameters.order(args, kwargs) if kwargs or len(args) != self._positional else args
            if self._last(ordered, args, kwargs):
                return
            fast_calls = self._fast_calls(shapes_of(ordered))
            for fast_call in fast_calls:
                if fast_call(ordered, args, kwargs):
                    self._last = fast_call
                    return
            self._call_cold(fast_calls, args, kwargs)
        except Error as error:
            blame(error, self._location)
            raise

    def __getitem__(self, grid: object) -> NoReturn:
        with Blame(author_line()):
            remedy = "Call it as kernel(x, y): tw.grid in its body says what it covers."
            raise ArgumentError("A kernel is not called with a grid.", remedy)

    @public
    def schedule(self, arch: str, /, *, when: Callable[..., object] | None = None, **choices: object) -> None:
        """Sets tile sizes and other choices for `arch`; the compiler makes those left out.

        `when` is given each call's arguments. Of the schedules that match a call, the last is used, and no other.
        """
        location = author_line()
        target = find_target(arch, location)
        if when is not None and not callable(when):
            remedy = "Make it a function that takes the kernel's arguments."
            raise ScheduleError(f"The schedule has when={when!r}.", remedy, location)
        self._rules.setdefault(target.name, []).insert(0, _Rule(Schedule.parse(choices, location), when, location))
        self._forget_calls()

    def source(self, arch: str, /, *args: Any, **kwargs: Any) -> str:
        """The generated file for this call: CuTe DSL or HIP. It needs no vendor's compiler.

        So it learns that a default schedule spills, and takes the next, only from a call, `build` or `explain`.
        """
        with Blame(self._location):
            return self._plan(arch, args, kwargs)[1].source

    def build(self, arch: str, /, *args: Any, **kwargs: Any) -> Build:
        """This call's launches, compiled and cached, for its tensors' GPU or else for the flagship part of `arch`."""
        with Blame(self._location):
            job = self._job(arch, args, kwargs, recalls=True)
            # The cache may be carried to any of the GPUs that the call was tuned on.
            for gpu in () if job.gpu else job.gpus[1:]:
                job.choose(gpu)[0].compile()
            lowered, _ = job.choose(job.gpu)
            return describe_build(lowered.outline, lowered.compile(), job.launch_values)

    def explain(self, arch: str, /, *args: Any, **kwargs: Any) -> Explanation:
        """The schedule, launches and slow paths of this call, and its registers if it can be built here."""
        with Blame(self._location):
            try:
                job, lowered, origin = self._plan(arch, args, kwargs, recalls=True)
                binary = lowered.compile()
            except MissingCompiler:
                (job, lowered, origin), binary = self._plan(arch, args, kwargs), None
            plan, costs = replace(lowered.plan, target=job.part), job.costs(lowered.schedule)
            return explain(plan, lowered.module, job.launch_values, binary, origin, costs)

    def tune(
        self,
        arch: str,
        /,
        *args: Any,
        trials: int = 24,
        seconds: float = 120.0,
        reference: Callable[..., object] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        **kwargs: Any,
    ) -> Tuning:
        """Builds this call's likeliest schedules. On a GPU, checks and times them, and saves the best for later.

        Trials run on copies, in another process. `reference` takes the kernel's arguments and writes its results; the
        default is the interpreter. With CPU or meta tensors this only fills the cache, for a machine with no compiler.
        """
        with Blame(self._location):
            options = {"trials", "seconds", "reference", "rtol", "atol"}
            if taken := options.intersection(inspect.getfullargspec(self.__wrapped__).kwonlyargs):
                fact = f"{self.__name__} has a constant named {min(taken)}, and so has tune."
                raise ArgumentError(fact, "Rename the kernel's.")
            spelled = None if reference is None else (reference, args, kwargs)
            tuning = tune_call(self._job(arch, args, kwargs), trials, seconds, spelled, rtol, atol)
        self._forget_calls()
        return tuning

    def simulate(self, arch: str, /, *args: Any, **kwargs: Any) -> Report:
        """Runs the program as lowered for `arch` on CPU tensors, checking for races, hangs and overruns."""
        with Blame(self._location):
            binding = language.bind(self.__wrapped__, args, kwargs)
            if binding.device.type != "cpu":
                raise ArgumentError(f"The simulator was given tensors on {binding.device}.", "Give it CPU tensors.")
            module, values = self._lower(arch, args, kwargs)
            with self._writing(binding, binding.written(self._trace(binding)[0])):
                return simulate(module, values)

    def _lower(self, arch: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Module, Values]:
        """The module for a call, and the values of the program's parameters."""
        with Blame(self._location):
            job, lowered, _ = self._plan(arch, args, kwargs)
        return lowered.module, dict(job.values)

    def _with_schedule(self, arch: str, /, **choices: object) -> Kernel:
        """A copy that has this schedule and no other, not even a tuned one, and shares the work already done."""
        copy = Kernel(self.__wrapped__)
        copy._reads_tuned = False
        copy._traces, copy._lowered, copy._lock = self._traces, self._lowered, self._lock
        location = author_line()
        copy._rules[find_target(arch, location).name] = [_Rule(Schedule.parse(choices, location), None, location)]
        return copy

    @functools.cached_property
    def _parameters(self) -> Parameters:
        return parameters_of(self.__wrapped__)

    def _forget_calls(self) -> None:
        self._fast_calls = functools.lru_cache(SHAPES_KEPT)(lambda shapes: [])
        self._last = lambda ordered, args, kwargs: False

    def _rule(self, arch: str, args: Sequence[Any], kwargs: dict[str, Any]) -> _Rule:
        for rule in self._rules.get(arch, ()):
            try:
                if rule.when is None or (not invariance.is_on and rule.when(*args, **kwargs)):
                    return rule
            except Exception as error:
                fact = f"The schedule's `when` raised {type(error).__name__}: {error}."
                remedy = f"It is called with the same arguments as {self.__name__}; make it accept them."
                raise ScheduleError(fact, remedy, rule.location) from error
        return _NO_RULE

    def _trace(self, binding: language.Binding) -> tuple[Program, Values, Holds, dict[Var, range]]:
        """The program for a legal call, the values of its parameters, its guards, and what `check_call` says."""
        key, constants = hash(binding.signature), binding.constants.values()
        with self._lock:
            for position, (own, signature, program, holds) in enumerate(self._traces):
                if own == key and signature == binding.signature and holds(*constants):
                    values = binding.values(program)
                    if all(values[var] == constant for var, constant in program.constants.items()):
                        self._traces.insert(0, self._traces.pop(position))
                        break
            else:
                program = language.trace(self.__wrapped__, binding, watch := Watch())
                values, holds = binding.values(program), watch.holds
                check_trace(program, values)
                self._traces.insert(0, _Trace(key, binding.signature, program, holds))
                if len(self._traces) > TRACES_KEPT:
                    oldest = id(self._traces.pop().program)
                    for stale in [x for x in list(self._lowered) if x[0] == oldest]:
                        del self._lowered[stale]
        language.check(program, values)
        return program, values, holds, check_call(program, values)

    def _job(
        self, arch: str, args: Sequence[Any], kwargs: dict[str, Any], *, recalls: bool = False, chip: Chip | None = None
    ) -> CompileJob:
        """Unless a `chip` is given, it is for the tensors' GPU if that is of this target, or else for the flagship."""
        target = find_target(arch)
        binding = language.bind(self.__wrapped__, args, kwargs)
        binding = invariance.as_if_batched(binding) if invariance.is_on else binding
        traced, rule = self._trace(binding), self._rule(target.name, args, kwargs)
        files = tuned_schedules.files_for(self._location.file) if self._reads_tuned else []
        if chip is None and binding.device.type == "cuda":
            chip = identify(binding.device)
        if chip is None or chip.arch != target.name:
            chip = Chip(target.name, target.processors)
        given = rule.constraints, rule.location
        return CompileJob(*traced, target, binding, *given, files, self._lowered, recalls, chip)

    def _plan(
        self, arch: str, args: Sequence[Any], kwargs: dict[str, Any], *, recalls: bool = False, chip: Chip | None = None
    ) -> tuple[CompileJob, Lowered, str]:
        """The call, lowered, and where its schedule came from."""
        job = self._job(arch, args, kwargs, recalls=recalls, chip=chip)
        lowered, origin = job.choose(job.gpu)
        with self._lock:
            _ = lowered.module
        return job, lowered, origin

    def _call_cold(self, fast_calls: list[FastCall], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Runs a call from the start. On a GPU, it leaves a fast call for the next one like it."""
        binding = language.bind(self.__wrapped__, args, kwargs)
        if binding.device.type not in ("cpu", "cuda"):
            raise ArgumentError(
                f"{self.__name__} can't run on {binding.device} tensors.",
                "Call it with CPU or GPU tensors. Its source, explain and build methods take meta tensors too.",
            )
        if binding.device.type == "cpu":
            program, values, *_ = self._trace(binding)
            with self._writing(binding, binding.written(program)):
                interpret(program, values)
            return

        device, mode = open_device(binding.device), invariance.is_on
        job = self._job(device.arch, args, kwargs, recalls=True, chip=device.chip)
        rule = self._rule(device.arch, args, kwargs)
        (lowered, _), (_, numbers) = job.choose(job.gpu), job.binding.variables(job.program)
        with self._lock:
            launcher = Launcher(device, job.recipe(lowered))
        written = job.binding.written(job.program)
        deciding = _deciding_variables(job.program, lowered.outline)
        safe = job.safe | {x: range(job.sizes[x], job.sizes[x] + 1) for x in deciding if x in numbers}
        ranges = {numbers.index(x): own for x, own in safe.items() if x in numbers}
        has_when = any(other.when for other in self._rules.get(device.arch, ()))
        follows = (lambda *call: self._rule(device.arch, *call) is rule) if has_when else None
        fast_call = write_fast_call(self.__wrapped__, binding, job.holds, launcher, written, ranges, mode, follows)
        fast_calls[:] = fast_call, *fast_calls[: VARIANTS_KEPT - 1]
        with self._writing(binding, written):
            launcher(tuple(tensor.data_ptr() for tensor in binding.tensors), binding.numbers)

    @contextlib.contextmanager
    def _writing(self, binding: language.Binding, written: list[int]) -> Iterator[None]:
        """Tells autograd of the tensors that a run overwrites."""
        targets = [binding.tensors[i] for i in written]
        record_overwrites(self.__name__, [binding.labels[i] for i in written], targets)
        yield
        mark_written(targets)


@public
def kernel(function: Callable[..., None]) -> Kernel:
    """Makes a kernel of a function. Nothing is traced or compiled until it is used."""
    return Kernel(function)


def _deciding_variables(program: Program, module: Module) -> list[Var]:
    """Those on which a check, the schedule or the shape of a launch depends."""
    maps = [var for function in module.functions for var in function.parameters if isinstance(var, TensorMap)]
    checked = [*program.constants, *(x.holds for x in program.requirements)]
    sizes = [*(x.extent for x in iterated_axes(program.body)), *(x.nbytes for x in module.workspaces)]
    sizes += [*(x.blocks for x in module.functions), *(size for x in maps for size in (*x.extents, *x.strides))]
    return variables(*checked, *sizes)
