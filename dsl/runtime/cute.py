"""The toolchain for NVIDIA: CuTe DSL, run in another process, because it can crash and is slow to import."""

import importlib.metadata
import io
import os
import re
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewright.runtime.binary import Binary, EntryPoint, failure, open_elf, run, source_stem

NAME, EXTRA = "CuTe DSL", "cuda"
WORKER = Path(__file__).with_name("cute_worker.py")
_FAMILIES = {"sm_120a": "sm_120f"}  # which has every instruction that we use, and loads on sm_121 too
_ONE_BLOCK = "--ptxas-options=--minnctapersm=1"

# Records of a cubin's .nv.info section: the form that has a payload, and two attributes of a function.
_SIZED, _REGISTERS, _FRAME_BYTES = 4, 0x2F, 0x11


def version() -> str | None:
    try:
        return f"{NAME} {importlib.metadata.version('nvidia-cutlass-dsl')}"
    except importlib.metadata.PackageNotFoundError:
        return None


def options(arch: str) -> tuple[str, ...]:
    return "--gpu-arch", _FAMILIES.get(arch, arch)


def compile_sources(sources: Sequence[str], arch: str) -> Iterator[Binary]:
    """Unless it is told how many blocks to fit, ptxas may spill to fit one more. It is then asked for just one."""
    for source, binary in zip(sources, _compile(sources, options(arch)), strict=True):
        if binary.spilled_bytes and ".minnctapersm" not in binary.assembly:
            binary = min(binary, *_compile([source], (*options(arch), _ONE_BLOCK)), key=lambda x: x.spilled_bytes)
        yield binary


def _compile(sources: Sequence[str], flags: Sequence[str]) -> Iterator[Binary]:
    # CuTe DSL's own variables would change the binary behind the cache's back.
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")}
    with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
        folders = [Path(scratch, str(number)) for number in range(len(sources))]
        for folder, source in zip(folders, sources):
            folder.mkdir()
            (folder / f"{source_stem(source)}.py").write_text(source, encoding="utf-8")
        # Without -P, this package's modules would shadow the compiler's.
        command = [sys.executable, "-P", str(WORKER), " ".join(flags), *(folder.name for folder in folders)]
        complaint = run(command, Path(scratch), len(sources), env)
        for folder, source in zip(folders, sources):
            if not (folder / "entries.txt").exists():
                raise failure(NAME, source, ".py", complaint or "It wrote nothing.")
            yield _read(folder)


def _read(folder: Path) -> Binary:
    code, ptx = (folder / "kernel.cubin").read_bytes(), (folder / "kernel.ptx").read_text(encoding="utf-8")
    usage = _attributes(code)
    entries = tuple(
        EntryPoint(name, _parameter_bytes(ptx, name), usage[name, _REGISTERS], usage[name, _FRAME_BYTES])
        for name in (folder / "entries.txt").read_text(encoding="utf-8").split()
    )
    return Binary(code, ptx, entries, str(version()))


def _parameter_bytes(ptx: str, entry: str) -> tuple[int, ...]:
    declared = rf"^\s*\.param (?:\.align \d+ )?\.[a-z](\d+) .*{re.escape(entry)}_param_\d+(?:\[(\d+)\])?"
    return tuple(int(bits) // 8 * int(count or 1) for bits, count in re.findall(declared, ptx, re.MULTILINE))


def _attributes(cubin: bytes) -> dict[tuple[str, int], int]:
    elf = open_elf(cubin)
    symbols, records = elf.get_section_by_name(".symtab"), io.BytesIO(elf.get_section_by_name(".nv.info").data())
    found = {}
    while header := records.read(4):
        form, attribute, length = struct.unpack("<BBH", header)
        payload = records.read(length if form == _SIZED else 0)
        if attribute in (_REGISTERS, _FRAME_BYTES):
            symbol, value = struct.unpack("<II", payload)
            found[symbols.get_symbol(symbol).name, attribute] = value
    return found
