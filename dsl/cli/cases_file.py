"""Reads GPU MODE's cases file, which has a case a line: `m: [96, 128]; k: 256; mode: fast; seed: 1111`."""

import re
from collections.abc import Callable
from pathlib import Path

from tilewright.cli.task import Case, ProblemError
from tilewright.core.errors import Place

_REMEDY = "Write a case a line, as `m: [96, 128]; k: 256; mode: fast; seed: 1`."
_PAIR = re.compile(r"\s*([A-Za-z_]\w*)\s*:\s*(.*?)\s*", re.ASCII)
_SCALARS: dict[str, Callable[[str], object]] = {
    r"[-+]?\d+": int,
    r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?": float,
    r"True|False": lambda word: word == "True",  # as a task.yml's booleans are written out
    r"[A-Za-z_]\w*": str,
}


def read_cases(path: Path) -> tuple[Case, ...]:
    content = path.read_bytes()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        place = Place(str(path), content[: error.start].count(b"\n") + 1)
        raise ProblemError(f"This is not UTF-8: {error.reason}.", "Save the file as UTF-8.", place) from None
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.replace(";", "").strip()]
    if not lines:
        raise ProblemError("There is no case.", _REMEDY, Place(str(path), 1))
    return tuple(_case(line, Place(str(path), number)) for number, line in lines)


def spec(case: Case) -> str:
    """The case's line."""
    return "; ".join(f"{name}: {list(x) if isinstance(x, tuple) else x}" for name, x in case.arguments.items())


def _case(line: str, place: Place) -> Case:
    arguments: dict[str, object] = {}
    for part in filter(str.strip, line.split(";")):
        if not (pair := _PAIR.fullmatch(" ".join(part.split()))):
            raise ProblemError(f"{part.strip()!r} is no `name: value`.", _REMEDY, place)
        name, value = pair.groups()
        if name in arguments:
            raise ProblemError(f"`{name}` is given twice.", "Remove one of them.", place)
        if value[:1] + value[-1:] in ("[]", "()"):
            items = value[1:-1].strip().removesuffix(",")
            arguments[name] = tuple(_scalar(name, item.strip(), place) for item in items.split(",") if items)
        else:
            arguments[name] = _scalar(name, value, place)
    return Case(arguments, place)


def _scalar(name: str, text: str, place: Place) -> object:
    for pattern, convert in _SCALARS.items():
        if re.fullmatch(pattern, text, re.ASCII):
            return convert(text)
    raise ProblemError(f"`{name}` has {text!r}, which is no number and no word.", _REMEDY, place)
