"""`tilewright new`: starts a problem's folder, from a small example or from one of GPU MODE's."""

import contextlib
import importlib.resources
import shlex
from pathlib import Path
from typing import Annotated

import torch
import typer

from tilewright.cli.console import command, say
from tilewright.cli.problem import FILES, Problem
from tilewright.cli.relocation import relocated, tensors_in
from tilewright.cli.task import ProblemError, with_files_beside
from tilewright.core.formats import PLAIN
from tilewright.emit import TEMPLATES

_MOST_LISTED = 24  # tensors, in the comment
_NAME = "The folder to make, anywhere. With --from and no NAME, FOLDER itself gets a kernel.py."
_FROM = "Start from this folder of GPU MODE's reference-kernels."


def new(
    folder: Annotated[Path | None, typer.Argument(metavar="NAME", help=_NAME)] = None,
    source: Annotated[Path | None, typer.Option("--from", metavar="FOLDER", help=_FROM)] = None,
) -> None:
    """Make a problem's folder, to edit into your own."""
    if (folder := folder or source) is None:
        raise typer.BadParameter("Give a NAME, --from FOLDER, or both.")
    with command():
        files = _adopted(Problem(source), folder) if source else _example()
        for name in files:
            if (folder / name).exists() or (folder / name).is_symlink():
                raise ProblemError(f"{folder / name} exists already.", "Choose another name, or remove it.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        step = "Write your kernel in kernel.py, then try" if source else "Try"
        say(f"Wrote {', '.join(files)} in {folder}. {step}: tilewright test {shlex.quote(str(folder))}")


def _example() -> dict[str, bytes]:
    starter = importlib.resources.files("tilewright.templates") / "problem"
    return {name: (starter / f"{name}.in").read_bytes() for name in FILES}


def _adopted(problem: Problem, folder: Path) -> dict[str, bytes]:
    """A kernel.py; and for another `folder`, the task and all that its reference may import or open."""
    files = {"kernel.py": _first_kernel(problem).encode()}
    if folder.resolve() == problem.folder.resolve():
        return files
    copies = {name: path.read_bytes() for name, path in problem.files.items()}
    return {**copies, "task.yml": with_files_beside(problem.folder / "task.yml"), **files}


def _first_kernel(problem: Problem) -> str:
    case = problem.first_case
    inputs = [*tensors_in(data := problem.generate_input(case, "meta"))]
    if not inputs:
        raise ProblemError("For this case, `generate_input` gives no tensor.", "A kernel needs one.", case.place)
    lines = [_describe(*x) for x in inputs[:_MOST_LISTED]] + ["and more"] * (len(inputs) > _MOST_LISTED)
    with contextlib.suppress(Exception), relocated("meta"):  # a reference may need values
        lines += [_describe(*x) for x in tensors_in(problem.ref_kernel(data), "result")]
    first, tensor = inputs[0]
    first += ".contiguous()" if tensor.dtype in PLAIN else ".view(torch.uint8).contiguous()"
    return TEMPLATES.get_template("problem/adopted.j2").render(case=repr(case.arguments), tensors=lines, first=first)


def _describe(spelling: str, tensor: torch.Tensor) -> str:
    strides = "" if tensor.is_contiguous() else f", with strides {tensor.stride()}"
    return f"{spelling} is {tuple(tensor.shape)} of {str(tensor.dtype).removeprefix('torch.')}{strides}"
