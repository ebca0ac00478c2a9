"""Lets an author edit a generated file and run the edit: TILEWRIGHT_EDITS=FOLDER.

Each source that is built is written there once, as ARCH/KERNEL-HASH.py or .hip, and is then read from there. The hash
is that of the text as generated, so an edit is never used for another kernel or schedule, and never overwritten.
"""

import hashlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from tilewright.core.errors import TargetError
from tilewright.emit.names import identifier
from tilewright.ir.thread import Module
from tilewright.targets import find_target

SUFFIXES = {"cute": ".py", "hip": ".hip"}


class Edit(NamedTuple):
    path: Path
    text: str


def find_edit(module: Module, source: str) -> Edit | None:
    """The author's version of `source`, if it differs."""
    if not (folder := os.environ.get("TILEWRIGHT_EDITS")):
        return None
    name = f"{identifier(module.name)}-{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    path = Path(folder, module.arch, name + SUFFIXES[find_target(module.arch).language]).expanduser()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Renamed into place, so that no other process takes half of it for an edit.
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                Path(scratch, name).write_text(source, encoding="utf-8")
                Path(scratch, name).replace(path)
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        remedy = "Set TILEWRIGHT_EDITS to a folder that can be written, and save its files as UTF-8."
        raise TargetError(f"{path} can't be used: {error}.", remedy) from None
    if text == source:
        return None
    warnings.warn(f"{module.name} is built from your edit, {path}.", stacklevel=1)
    return Edit(path, text)
