"""Run as a script, in a process of its own: `cute_worker.py OPTIONS FOLDER...` compiles the Python file in each FOLDER.

It leaves kernel.cubin, kernel.ptx and, last, entries.txt. It imports neither torch nor tilewright, which take seconds.
The binary has line information, which names that file without its folder.
"""

import dis
import functools
import inspect
import io
import linecache
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from cutlass import cute
from cutlass._mlir import ir
from cutlass.cutlass_dsl import dsl_user_op

_callers: list[FrameType] = []  # of the helpers that are running, outermost first


def _at_callers_line(helper: Callable[..., Any]) -> Callable[..., Any]:
    """Many lines share a helper, so all that it does is counted on the kernel's line that calls it."""

    @functools.wraps(helper)
    def call(*args: Any, **kwargs: Any) -> Any:
        _callers.append(sys._getframe(1))
        try:
            with ir.Location.file(_callers[0].f_code.co_filename, _callers[0].f_lineno, 0):
                return helper(*args, **kwargs)
        finally:
            _callers.pop()

    return call


def _line_of(frame: FrameType) -> inspect.Traceback:
    """CuTe DSL 4.9 would also search a table for each operation's column, which takes a third of a large build."""
    line, code = frame.f_lineno, frame.f_code
    return inspect.Traceback(code.co_filename, line, code.co_name, None, None, positions=dis.Positions(line))


def compile_folder(folder: Path, options: str) -> None:
    (path,) = folder.glob("*.py")
    text = path.read_text(encoding="utf-8")
    # CuTe DSL must find the text by that name. ptxas must not, or it would put the file's time and size in the binary.
    linecache.cache[path.name] = len(text), None, io.StringIO(text).readlines(), path.name
    module = sys.modules["kernel"] = ModuleType("kernel")
    module.__file__ = path.name
    exec(compile(text, path.name, "exec"), vars(module))
    for name, value in list(vars(module).items()):
        if inspect.isfunction(value) and value.__module__ == "kernel" and not hasattr(value, "_dsl_cls"):
            setattr(module, name, _at_callers_line(value))
    # In 4.5, which the leaderboards' runners have, nothing tells a kernel from the host function that follows it.
    decorated = [value for value in vars(module).values() if hasattr(value, "_dsl_cls")]
    host = [value for value in decorated if getattr(value, "_decorator_kind", "jit") == "jit"][-1]
    scalars = [parameter.annotation(0) for parameter in inspect.signature(host, eval_str=True).parameters.values()]
    # The options are split at spaces, so the folder is given by its name within the working directory.
    options += f" --generate-line-info --keep-cubin --keep-ptx --dump-dir {folder}"
    compiled = cute.compile(host, *scalars, options=options)
    (folder / "kernel.cubin").write_bytes(compiled.__cubin__)
    (folder / "kernel.ptx").write_text(compiled.__ptx__, encoding="utf-8")
    (folder / "entries.txt").write_text("\n".join(compiled.kernel_info), encoding="utf-8")


if __name__ == "__main__":
    # CuTe DSL's own operations take the line of the nearest frame outside it, and no setting changes that.
    operations = vars(sys.modules[dsl_user_op.__module__])
    nearest = operations["_find_user_frame"]
    operations["_find_user_frame"] = lambda start: _callers[0] if _callers else nearest(start)
    operations["_fast_frameinfo"] = _line_of
    for name in sys.argv[2:]:
        compile_folder(Path(name), sys.argv[1])
    os._exit(0)  # tearing the compiler down takes a noticeable part of a build
