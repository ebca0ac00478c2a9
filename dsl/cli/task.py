"""Reads a problem's task.yml. Whatever can't be read raises ProblemError with the file, the line and the cause.

`tests`, `benchmarks` and `files` are as GPU MODE writes them. Its other keys are ignored; ours are under `tilewright`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tilewright.core.errors import Error, Place

FORMAT = 1
SETTINGS_EXAMPLE = f"tilewright: {{format: {FORMAT}, rtol: 0.001, atol: 0.001}}"
_CASE_EXAMPLE = '- {"m": 128, "k": 256, "seed": 1}'


class ProblemError(Error):
    """A problem's folder is missing or malformed, or a command can't use it as asked."""


@dataclass(frozen=True)
class Case:
    arguments: Mapping[str, Any]
    place: Place

    def __str__(self) -> str:
        return " ".join(f"{name}={str(value).replace(' ', '')}" for name, value in self.arguments.items())


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


@dataclass(frozen=True)
class Task:
    tests: tuple[Case, ...]
    benchmarks: tuple[Case, ...]
    tolerance: Tolerance | None  # GPU MODE's own files have none
    clock: str  # what `bench` times: "gpu", "queue" for calls that no graph can hold, or "host"
    files: Mapping[str, str]  # by the name that each is imported under, its path from the folder


class _Loader(yaml.SafeLoader):
    """Takes 1e-3 for a number and 010 for ten, as YAML 1.2 does."""


_FLOAT, _INT = "tag:yaml.org,2002:float", "tag:yaml.org,2002:int"
_Loader.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?\d+$"), list("-+0123456789"))
_Loader.add_constructor(_INT, lambda _, node: int(node.value, 0 if re.match("[-+]?0[xb]", node.value) else 10))


class _Dumper(yaml.SafeDumper):
    """Quotes whatever `_Loader` would take for a number, and leaves a description its lines."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def read_task(path: Path) -> Task:
    text = path.read_bytes()
    try:
        return _Reader(path, _Loader(text)).task()
    except yaml.reader.ReaderError as error:
        place = Place(str(path), text[: error.position].count(b"\n") + 1)
        raise ProblemError(f"This is not text: {error.reason}.", "Save the file as UTF-8.", place) from None
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        context = f" {error.context} from line {marks[0]}" if error.context and marks[0] != marks[-1] else ""
        remedy = "Check its brackets, quotes and indentation. YAML indents with spaces."
        raise ProblemError(f"Bad YAML{context}: {error.problem}.", remedy, Place(str(path), marks[-1])) from None


def with_files_beside(path: Path) -> bytes:
    """A task that `read_task` accepts, for a folder that holds each of its `files` under its own name."""
    task = yaml.load(path.read_bytes(), _Loader)
    for file in task["files"] if isinstance(task.get("files"), list) else ():
        if (path.parent / str(file.get("source"))).is_file():
            file["source"] = Path(file["name"]).name
    text = yaml.dump(task, None, _Dumper, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)
    return text.encode()


@dataclass(frozen=True)
class _Reader:
    """Walks YAML's nodes rather than its values, for their lines."""

    path: Path
    loader: _Loader

    def task(self) -> Task:
        root = self.loader.get_single_node()
        fields = self.fields(root, "The file", "Give it the keys `tests` and `benchmarks`.")
        tolerance, clock = self.settings(fields["tilewright"]) if "tilewright" in fields else (None, "gpu")
        for key in "tests", "benchmarks":
            if key not in fields:
                raise ProblemError(f"There is no `{key}`.", f"List its cases, or write `{key}: []`.", self.place(root))
        tests, benchmarks = (self.cases(key, fields[key]) for key in ("tests", "benchmarks"))
        return Task(tests, benchmarks, tolerance, clock, self.files(fields["files"]) if "files" in fields else {})

    def files(self, node: yaml.Node) -> dict[str, str]:
        remedy = 'Write a file a line, as `- {"name": "utils.py", "source": "../utils.py"}`.'
        files = {}
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            match self.value(item):
                case {"name": str(name), "source": str(source)}:
                    files[name] = source
                case {"name": str()}:
                    pass
                case _:
                    raise ProblemError("This entry of `files` names no file.", remedy, self.place(item))
        return files

    def settings(self, node: yaml.Node) -> tuple[Tolerance, str]:
        remedy = f"Write, for example, `{SETTINGS_EXAMPLE}`."
        fields = self.fields(node, "`tilewright`", remedy)
        values = {key: self.value(field) for key, field in fields.items()}
        if isinstance(values.get("format"), int | float) and values["format"] != FORMAT:
            fact = f"The format is {values['format']!r}, and this tilewright reads format {FORMAT}."
            raise ProblemError(fact, "Upgrade tilewright, or correct the number.", self.place(fields["format"]))
        if (clock := values.pop("clock", "gpu")) not in ("gpu", "queue", "host"):
            raise ProblemError(f"`clock` is {clock!r}.", "Make it gpu, queue or host.", self.place(fields["clock"]))
        for key, value in values.items():
            if key not in ("format", "rtol", "atol"):
                raise ProblemError(f"There is no setting named {key!r}.", remedy, self.place(fields[key]))
            if type(value) not in (int, float) or not 0 <= value < math.inf:
                remedy = "Make it a plain number, zero or more."
                raise ProblemError(f"`{key}` is {value!r}.", remedy, self.place(fields[key]))
        for key in "format", "rtol", "atol":
            if key not in values:
                raise ProblemError(f"`tilewright` has no `{key}`.", remedy, self.place(node))
        return Tolerance(values["rtol"], values["atol"]), clock

    def cases(self, key: str, node: yaml.Node) -> tuple[Case, ...]:
        if not isinstance(node, yaml.SequenceNode):
            raise ProblemError(f"`{key}` is no list.", f"Write a case a line, as `{_CASE_EXAMPLE}`.", self.place(node))
        return tuple(self.case(item) for item in node.value)

    def case(self, node: yaml.Node) -> Case:
        arguments = {}
        for name, field in self.fields(node, "This case", f"Write it as `{_CASE_EXAMPLE}`.").items():
            value = self.value(field)
            if not all(isinstance(item, int | float | str) for item in (value if isinstance(value, list) else [value])):
                fact = f"`{name}` has no value." if value is None else f"`{name}` is {value!r}."
                raise ProblemError(fact, "Give it a number, a word or a list of those.", self.place(field))
            arguments[name] = tuple(value) if isinstance(value, list) else value
        return Case(arguments, self.place(node))

    def fields(self, node: yaml.Node | None, what: str, remedy: str) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise ProblemError(f"{what} doesn't map keys to values.", remedy, self.place(node))
        fields: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ProblemError("A key here is no word.", remedy, self.place(key))
            if key.value in fields:
                raise ProblemError(f"`{key.value}` is given twice.", "Remove one of them.", self.place(key))
            fields[key.value] = value
        return fields

    def value(self, node: yaml.Node) -> Any:
        try:
            return self.loader.construct_object(node, deep=True)
        except ValueError as error:  # what only looks like a date or a number
            raise ProblemError(f"Bad value: {error}.", "Put it in quotes if it is a word.", self.place(node)) from None

    def place(self, node: yaml.Node | None) -> Place:
        return Place(str(self.path), node.start_mark.line + 1 if node else 1)
