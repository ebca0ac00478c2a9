"""Loads a problem's Python files, and lets them import their neighbours by name, as on the leaderboards."""

import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.cli.task import ProblemError
from tilewright.core.errors import Place

_serial = itertools.count()


class _Neighbours(importlib.abc.MetaPathFinder):
    """Python asks it before it looks for an installed package, or else after."""

    def __init__(self, *, is_first: bool) -> None:
        self._is_first = is_first
        self._paths: Mapping[str, Path] = {}
        self._served: set[str] = set()

    def offer(self, paths: Mapping[str, Path]) -> None:
        """Every problem has a `reference`, so the last one's modules are forgotten."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0 if self._is_first else len(sys.meta_path), self)
        if paths != self._paths:
            while self._served:
                sys.modules.pop(self._served.pop(), None)
            self._paths = paths

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name in self._paths:
            self._served.add(name)
            return importlib.util.spec_from_file_location(name, self._paths[name])
        if name == "task" and not self._is_first:
            self._served.add(name)
            return importlib.machinery.ModuleSpec(name, _AnyTask())
        return None


class _AnyTask(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        """Nearly every submission opens with `from task import input_t, output_t`, for its annotations."""
        vars(module).update(input_t=Any, output_t=Any)


_listed, _others = _Neighbours(is_first=True), _Neighbours(is_first=False)


def load(path: Path, files: Mapping[str, Path], listed: Collection[str]) -> ModuleType:
    """It may import the Python ones of `files`. Only those `listed` hide an installed package, as on a leaderboard.

    That matters there: CuTe DSL 4.5 puts a `utils` of its own on the path.
    """
    for finder, names in (_listed, listed), (_others, files):
        finder.offer({x.removesuffix(".py"): files[x] for x in names if x in files and x.endswith(".py")})
    name = f"_problem_{next(_serial)}_{path.stem.replace('.', '_')}"
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))  # whatever its suffix
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except SyntaxError as error:
        place = Place(error.filename or str(path), error.lineno or 1)
        raise ProblemError(f"Bad Python: {error.msg}.", "Correct that line, and save it as UTF-8.", place) from None
    except ModuleNotFoundError as error:
        *_, frame = traceback.extract_tb(error.__traceback__)
        fact = f"It imports {error.name}, which is neither installed nor in the problem's folder."
        remedy = "Install it, or list its file under `files` in task.yml."
        raise ProblemError(fact, remedy, Place(frame.filename, frame.lineno or 1)) from None
    return module
