"""Memos of the compiler's own work, so that a build which is in the cache is found without lowering its kernel again.

    FOLDER/plans/KEY.xz    a traced program, target, constraints and rounded extents -> the schedule
                           a traced program, target and schedule -> the source, and the module less its statements

A key also holds a hash of this package's files, so a memo never outlives the compiler that wrote it.
"""

import hashlib
import importlib.resources
import io
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tilewright.core.errors import Location
from tilewright.core.index import Sum, Var
from tilewright.ir.program import Program
from tilewright.ir.thread import PROCESSORS
from tilewright.runtime import cache

Value = TypeVar("Value")


def _hash_compiler(package: Path) -> bytes:
    templates = Path(str(importlib.resources.files("tilewright.templates")))
    skipped = {"__pycache__", "cli", "export", "interpret", "simulator", "problems", "templates"}
    total = hashlib.sha256()
    for root, suffix in (package, ".py"), (templates, ".j2"):
        for folder, folders, names in os.walk(root, followlinks=True):  # `make links` lays it out in links
            folders[:] = sorted(set(folders) - skipped)
            for name in sorted(name for name in names if name.endswith(suffix)):
                total.update(Path(folder, name).read_bytes())
    return total.digest()


_COMPILER = _hash_compiler(Path(__file__).parent.parent)  # now, while the files are those that were imported


class Memos:
    """The memos of one program. Its parameters are stored by position, and come back as themselves."""

    def __init__(self, program: Program) -> None:
        self.variables = [PROCESSORS, *program.parameters]
        self.digest = hashlib.sha256(_COMPILER + _dump(program, [])).digest()

    def recall(self, question: str, answer: Callable[[], Value]) -> Value:
        """What `answer` gives, or gave to this question before."""
        if os.environ.get("TILEWRIGHT_DUMP"):
            return answer()
        path = cache.folder() / "plans" / f"{hashlib.sha256(self.digest + question.encode()).hexdigest()[:40]}.xz"
        if (record := cache.read_record(path)) is None:
            cache.write_record(path, _dump(value := answer(), self.variables))
            return value
        reader = pickle.Unpickler(io.BytesIO(record))
        reader.persistent_load = self.variables.__getitem__  # type: ignore[method-assign]
        found: Value = reader.load()
        return found


def _dump(value: object, known: list[Var]) -> bytes:
    positions = {id(var): position for position, var in enumerate(known)}

    class Writer(pickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            return positions.get(id(item))

        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, Location):  # generated text quotes its line, and never shows a folder
                return str, (f"{item}: {item.text}",)
            if isinstance(item, Var):  # its key is its address
                return _variable, (type(item), {name: x for name, x in vars(item).items() if name != "_key"})
            return (Sum, (item.terms, item.constant)) if isinstance(item, Sum) else NotImplemented

    Writer(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _variable(kind: type[Var], state: dict[str, Any]) -> Var:
    var = kind.__new__(kind)
    vars(var).update(state, _key=id(var))
    return var
