"""Finds the author's line, the innermost that is neither ours nor a library's, and shows an error from there.

An error leaves a public function with only its author's frames, the last of which is the line that it names. The stack
stays whole for a fault of the compiler's, and under `python -X dev`.
"""

import ast
import functools
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

from tilewright.core.errors import ArgumentError, CompilerBug, Error, LanguageError, Location

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_LIBRARIES = {"tilewright", "torch", "numpy", *sys.stdlib_module_names}
_AUTHORED = ("tilewright.ops", "tilewright.problems")
_OPERATORS = Path(__file__).parents[1] / "ops"


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether the module of this name holds no author's code."""
    return module is not None and module.partition(".")[0] in _LIBRARIES and not module.startswith(_AUTHORED)


def _is_hidden(module: str | None) -> bool:
    """The operators are written as an author would write them, but to their users they are ours."""
    return is_library(module) or (module or "").startswith("tilewright.ops")


def author_line(skips: Callable[[str | None], bool] = is_library) -> Location:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and skips(frame.f_globals.get("__name__")):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Location(file, line, linecache.getline(file, line).strip())


def user_line() -> Location:
    """The line that called an operator."""
    return author_line(_is_hidden)


def authors_fault(error: Exception) -> Error | None:
    """Python's own exception as one of ours, if it came from an author's line by way of no code of ours."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] == "tilewright":
            break
        if not is_library(module):
            fact, place = f"{type(error).__name__}: {error}", Location(frame.f_code.co_filename, line)
            return Error(fact, "Correct that line.", place)
    return None


def blame(error: Error, default: Location | None = None) -> None:
    """Gives `error` a place if it has none, and takes our frames out. A bare `raise` then adds none back."""
    error.location = error.location or default
    if isinstance(error, CompilerBug) or sys.flags.dev_mode:
        return
    if error.location and _OPERATORS in Path(error.location.file).parents:
        error.location = user_line()
    entries = _authored(error.__traceback__)
    shown = {Location(frame.f_code.co_filename, line) for frame, _, line in entries}
    if error.location and error.location not in (*shown, user_line()):
        entries.append(_entry_at(error.location))
    error.__traceback__ = _linked(entries)
    if cause := error.__cause__:
        cause.__traceback__ = _linked(_authored(cause.__traceback__))
    error.__suppress_context__ = True


class Blame:
    """A `with` statement that calls `blame` on what leaves it. `contextlib` would put the old stack back."""

    def __init__(self, default: Location | None = None) -> None:
        self.default = default

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        if isinstance(error, Error):
            blame(error, self.default)


def public(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Marks a function that users call, whose errors come without our stack."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except Error as error:
            blame(error)
            raise
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            try:  # the function never started
                raise _misfit(function, error) from None
            except Error as own:
                blame(own)
                raise

    return call


def _misfit(function: Callable[..., object], error: TypeError) -> Error:
    name = function.__qualname__.removesuffix(".__init__")
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    kind = LanguageError if function.__module__.startswith("tilewright.language") else ArgumentError
    return kind(f"{error}.", f"It is called as {name.rpartition('.')[2]}{bare}.", author_line())


_Entry = tuple[FrameType, int, int]  # with its instruction and its line


def _authored(stack: TracebackType | None) -> list[_Entry]:
    entries = []
    while stack:
        if not _is_hidden(stack.tb_frame.f_globals.get("__name__", "")):
            entries.append((stack.tb_frame, stack.tb_lasti, stack.tb_lineno))
        stack = stack.tb_next
    return entries


def _linked(entries: list[_Entry]) -> TracebackType | None:
    stack = None
    for entry in reversed(entries):
        stack = TracebackType(stack, *entry)
    return stack


def _entry_at(location: Location) -> _Entry:
    """For a line that isn't running: a requirement or a schedule is checked long after its line has run."""
    line = location.line
    text, call = linecache.getline(location.file, line).encode(), ast.parse("frame()", mode="eval")
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())  # all of the line, so that no part is underlined
    for node in ast.walk(call):
        vars(node).update(lineno=line, end_lineno=line, col_offset=min(start, end), end_col_offset=end)
    frame = eval(compile(call, location.file, "eval").replace(co_name="<checked later>"), {"frame": sys._getframe})
    return frame, frame.f_lasti, line
