"""Lets an author edit a generated file and run the edit: TILEWRIGHT_EDITS=FOLDER.

Each source that is built is written there once, as ARCH/KERNEL-HASH.py or .hip, and is then read from there. The hash
is that of the code as generated, so an edit is never used for another kernel or schedule, and never overwritten. A
binary's line information names its source in the same way. So a profiler finds an edit's in built/, under its own hash.
"""

import os
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from tilewright.core.errors import TargetError
from tilewright.emit.quotes import without_quotes
from tilewright.ir.thread import Module
from tilewright.runtime.binary import source_stem
from tilewright.targets import find_target

SUFFIXES = {"cute": ".py", "hip": ".hip"}


class Edit(NamedTuple):
    path: Path
    text: str


def find_edit(module: Module, source: str) -> Edit | None:
    """The author's version of `source`, if it differs."""
    if not (folder := os.environ.get("TILEWRIGHT_EDITS")):
        return None
    root, suffix = Path(folder).expanduser(), SUFFIXES[find_target(module.arch).language]
    path = root / module.arch / (source_stem(source) + suffix)
    try:
        _write_once(path, source)
        text = path.read_text(encoding="utf-8-sig")
        if without_quotes(text) == without_quotes(source):
            return None
        _write_once(root / "built" / (source_stem(text) + suffix), text)
    except (OSError, UnicodeError) as error:
        remedy = "Set TILEWRIGHT_EDITS to a folder that can be written, and save its files as UTF-8."
        raise TargetError(f"{path} can't be used: {error}.", remedy) from None
    warnings.warn(f"{module.name} is built from your edit, {path}.", stacklevel=1)
    return Edit(path, text)


def _write_once(path: Path, text: str) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that no other process takes half of it for an edit.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_text(text, encoding="utf-8")
            Path(scratch, path.name).replace(path)
