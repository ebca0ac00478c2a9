"""What a vendor's compiler makes of one source file, and what every toolchain offers."""

import hashlib
import importlib
import io
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tilewright.core.errors import TargetError
from tilewright.emit.quotes import without_quotes

TIMEOUT_SECONDS = 300  # for one source, which takes a second or two


@dataclass(frozen=True)
class EntryPoint:
    name: str
    parameter_bytes: tuple[int, ...]
    registers: int
    spilled_bytes: int  # a thread's stack: spills, and arrays that didn't stay in registers


@dataclass(frozen=True)
class Binary:
    code: bytes = field(repr=False)  # a cubin or a code object
    assembly: str = field(repr=False)  # PTX or AMD's assembly
    entries: tuple[EntryPoint, ...]  # in the order of the module's functions
    compiler: str

    @property
    def spilled_bytes(self) -> int:
        return sum(entry.spilled_bytes for entry in self.entries)


class Toolchain(Protocol):
    NAME: str
    EXTRA: str  # of this package, which installs it

    def version(self) -> str | None:
        """Of the compiler that is installed, if one is."""

    def options(self, arch: str) -> tuple[str, ...]:
        """All that decides the binary, besides the source and the compiler."""

    def compile_sources(self, sources: Sequence[str], arch: str) -> Iterator[Binary]:
        """One binary for each source, until one fails."""


def source_stem(source: str) -> str:
    """`KERNEL-HASH`: its file's name in a binary's line information, which is the same on every machine."""
    header = re.match(r"(?:#|//) (\w{1,80}) for ", source, re.ASCII)
    return f"{header[1] if header else 'kernel'}-{hashlib.sha256(without_quotes(source).encode()).hexdigest()[:8]}"


def open_elf(code: bytes) -> Any:
    return importlib.import_module("elftools.elf.elffile").ELFFile(io.BytesIO(code))  # not needed for a cached build


def run(command: Sequence[str | Path], folder: Path, sources: int = 1, env: dict[str, str] | None = None) -> str | None:
    """Runs a compiler in `folder`. Returns what went wrong, if anything did."""
    seconds = TIMEOUT_SECONDS * sources
    try:
        done = subprocess.run(
            command, cwd=folder, env=env, timeout=seconds, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except subprocess.TimeoutExpired:
        return f"It was stopped after {seconds} s."
    except OSError as error:
        return f"It could not be started: {error}."
    ending = f"was killed by signal {-done.returncode}" if done.returncode < 0 else f"exited with {done.returncode}"
    return f"It {ending}:\n{done.stdout.decode(errors='replace').strip()}" if done.returncode else None


class CompilerFailed(TargetError):
    """A vendor's compiler refused a source, crashed or hung."""


def failure(compiler: str, source: str, suffix: str, complaint: str) -> CompilerFailed:
    """The error for a compiler that failed. The source and the whole complaint are left where it says."""
    folder = Path(tempfile.mkdtemp(prefix="tilewright-failed-"))
    saved = folder / f"kernel{suffix}"
    saved.write_text(source, encoding="utf-8")
    (folder / "log.txt").write_text(complaint, encoding="utf-8")
    first, *rest = complaint.splitlines()
    fact = "\n".join([f"{compiler} failed on this kernel. {first}", *(line[:200] for line in rest[-12:])])
    remedy = f"The source is in {saved}, beside the log. Please report it; another schedule may avoid the fault."
    return CompilerFailed(fact, remedy)
