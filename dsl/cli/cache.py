"""`tilewright cache`: sizes, lists and prunes the builds on disk."""

import time
from collections import defaultdict
from datetime import date
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from tilewright.cli.console import command, say, say_table
from tilewright.runtime import cache as store
from tilewright.targets import TARGETS

_PRUNE = "First delete what was last used that long ago; 0 is all."
Prune = Annotated[int | None, typer.Option(metavar="DAYS", min=0, help=_PRUNE)]


def cache(each: Annotated[bool, typer.Option("--list", help="Show each build.")] = False, prune: Prune = None) -> None:
    """Show where builds are cached, and how much room they take."""
    with command():
        if prune is not None:
            _prune(prune)
        files, sizes = store.files(), defaultdict[str, list[int]](list)
        for path, status in files.items():
            sizes[path.parent.name].append(status.st_size)
        say(f"{store.folder()} holds {len(files)} entries, of {decimal(sum(map(sum, sizes.values())))}.")
        if files and each:
            builds = sorted((x for x in files if x.parent.name in TARGETS), key=lambda path: files[path].st_mtime)
            rows = [(*_describe(x), date.fromtimestamp(files[x].st_mtime), decimal(files[x].st_size)) for x in builds]
            say_table(["entry", "kernel", "compiler"], ["last used", "size"], rows)
        elif files:
            say_table(["folder"], ["entries", "size"], [(name, len(x), decimal(sum(x))) for name, x in sizes.items()])


def _prune(days: int) -> None:
    cutoff = time.time() - days * store.DAY_SECONDS
    old = {path: status.st_size for path, status in store.files().items() if not days or status.st_mtime <= cutoff}
    for path in old:
        path.unlink(missing_ok=True)
    say(f"Deleted {len(old)} entries, of {decimal(sum(old.values()))}.")


def _describe(path: Path) -> tuple[str, str, str]:
    name = f"{path.parent.name}/{path.stem[:12]}"
    if not (binary := store.as_binary(store.peek(path))) or not binary.entries:
        return name, "(damaged or unfinished)", ""
    # CuTe DSL wraps a kernel's name in a prefix and its parameters' types.
    return name, binary.entries[-1].name.removeprefix("kernel_cutlass_").rpartition("_kernel")[0], binary.compiler
