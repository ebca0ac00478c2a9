"""Binaries on disk: FOLDER/ARCH/KEY.xz, each a compressed, checksummed record.

A key holds what decides a binary and nothing of the host, so a cache can be carried to another machine. An entry
appears by one rename, whole or not at all, and one that fails its checksum counts as absent. So no lock is needed:
processes that race write the same bytes.
"""

import contextlib
import hashlib
import importlib
import lzma
import os
import re
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import msgpack

from tilewright.emit.quotes import without_quotes
from tilewright.runtime.binary import Binary, EntryPoint

FORMAT = 1  # part of the key, so releases that store entries differently can share a folder
DAY_SECONDS = 86400
_OURS = re.compile(r"[0-9a-f]{40}\.(xz|\w+\.partial)")


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen).expanduser()
    return Path(importlib.import_module("platformdirs").user_cache_dir("tilewright"))


def locate(source: str, arch: str, options: Sequence[str]) -> Path:
    key = hashlib.sha256(msgpack.packb([FORMAT, arch, options, without_quotes(source)])).hexdigest()
    return folder() / arch / f"{key[:40]}.xz"


def read(path: Path) -> Binary | None:
    return as_binary(read_record(path))


def write(path: Path, binary: Binary) -> None:
    write_record(path, astuple(binary))


def as_binary(record: Any) -> Binary | None:
    try:
        code, assembly, entries, compiler = record
        return Binary(code, assembly, tuple(EntryPoint(*entry) for entry in entries), compiler)
    except (ValueError, TypeError):
        return None


def read_record(path: Path) -> Any:
    """What `write_record` was given, or None. An entry's time is that of its last use, to within a day."""
    record = peek(path)
    with contextlib.suppress(OSError):  # the folder may be read-only
        if record is not None and time.time() - path.stat().st_mtime > DAY_SECONDS:
            os.utime(path)
    return record


def peek(path: Path) -> Any:
    try:
        name, record = msgpack.unpackb(lzma.decompress(path.read_bytes(), lzma.FORMAT_XZ), use_list=False)
    except (OSError, lzma.LZMAError, ValueError, TypeError):
        return None
    return record if name == path.name else None  # a sound file in the wrong place would run another kernel


def files() -> dict[Path, os.stat_result]:
    """The entries, and what killed processes left of theirs. The folder may hold other things, which are not ours."""
    found = {}
    for path in sorted(folder().glob("*/*")):
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process has renamed or pruned it
                found[path] = path.stat()
    return found


def write_record(path: Path, value: object) -> None:
    """Stores what msgpack can. A cache that can't be written costs a warning, since the build itself is good."""
    record = lzma.compress(msgpack.packb([path.name, value]), check=lzma.CHECK_SHA256, preset=4)
    try:
        # The entries are code that will be run, so nobody else may write them.
        for parent in path.parent.parent, path.parent:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", f"{path.stem}.", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(record)
            Path(partial).replace(path)
        finally:
            with contextlib.suppress(OSError):
                Path(partial).unlink()
    except OSError as error:
        fact = f"Builds can't be saved in {path.parent.parent} ({error.strerror}), so each process will repeat them."
        warnings.warn(f"{fact} Set TILEWRIGHT_CACHE to a folder that can be written.", stacklevel=1)
