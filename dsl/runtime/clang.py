"""The toolchain for AMD: the newer of ROCm's clang and the one in the ziglang package."""

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgpack

from tilewright.core.errors import TargetError
from tilewright.runtime.binary import Binary, EntryPoint, failure, open_elf, run

NAME, EXTRA = "clang", "rocm"

Command = tuple[str, ...]

# Tried in turn on what spills. The usual scheduler hides latency best, but overshoots a tight budget of registers;
# what is hoisted out of a loop can overflow them, or the scalar ones; and strength reduction carries addresses.
_FRUGAL = (
    ("-mllvm", "-amdgpu-sched-strategy=max-ilp", "-DFEW_REGISTERS", "-DKEEP_IN_LOOPS"),
    ("-mllvm", "-disable-machine-licm", "-DKEEP_IN_LOOPS"),
    ("-mllvm", "-disable-machine-licm", "-mllvm", "-disable-lsr"),
)
# A gfx1250 kernel's first access to memory must stand by itself. Older compilers don't see to that.
_BARE_START = re.compile(r"; %bb\.0:\n\ts_setreg_imm32_b32 hwreg\(HW_REG_WAVE_MODE.*\n(?!\ts_mov_b64 s\[64:65\], 0\n)")
_START = "\ts_mov_b64 s[64:65], 0\n\tv_nop\n\tglobal_prefetch_b8 v0, s[64:65] scope:SCOPE_SE\n"
_LEAST_VERSIONS = {"gfx1250": 23}  # that know all of the chip's hazards


def commands() -> tuple[Command, Command] | None:
    """How to run the compiler and the linker."""
    found: list[tuple[Command, Command]] = []
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "llvm", "bin").absolute()
    if (rocm / "clang").exists():
        found.append(((str(rocm / "clang"),), (str(rocm / "ld.lld"),)))
    if (spec := importlib.util.find_spec("ziglang")) and spec.origin:
        zig = str(Path(spec.origin).with_name("zig"))
        found.append(((zig, "clang"), (zig, "ld.lld")))
    return max(found, key=lambda pair: _major(_version(pair[0]) or ""), default=None)


def _major(text: str) -> int:
    return int(found[1]) if (found := re.search(r"clang (?:version )?(\d+)", text)) else 0


def check_for_hardware(code: bytes, arch: str) -> None:
    """Refuses a code object whose compiler could make it for that chip, but not make it run reliably there."""
    if (major := _major(code.decode("latin-1"))) < (least := _LEAST_VERSIONS.get(arch, 0)):
        fact = f"This kernel was built by clang {major}, which lacks workarounds that a real {arch} needs."
        raise TargetError(fact, f"Set ROCM_PATH to a ROCm whose clang is {least} or later, and it will be built again.")


def version() -> str | None:
    return _version(found[0]) if (found := commands()) else None


@functools.cache
def _version(clang: Command) -> str | None:
    try:
        return subprocess.run([*clang, "--version"], capture_output=True, text=True, check=True).stdout.splitlines()[0]
    except (OSError, subprocess.CalledProcessError):
        return None


def options(arch: str) -> tuple[str, ...]:
    # Without -fuse-cuid=none the output depends on the file's path.
    return (
        *("-x", "hip", f"--offload-arch={arch}", "--offload-device-only", "--no-gpu-bundle-output"),
        *("-nogpuinc", "-nogpulib", "-fuse-cuid=none", "-O3", "-std=c++17"),
    )


def compile_sources(sources: Sequence[str], arch: str) -> Iterator[Binary]:
    for source in sources:
        binary = _compile(source, arch)
        for more_options in _FRUGAL:
            if binary.spilled_bytes:
                binary = min(binary, _compile(source, arch, *more_options), key=lambda x: x.spilled_bytes)
        yield binary


def _compile(source: str, arch: str, *more_options: str) -> Binary:
    found = commands()
    assert found
    clang, linker = found
    with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
        folder = Path(scratch)

        def step(*command: str) -> None:
            if complaint := run(command, folder):
                raise failure(NAME, source, ".hip", complaint)

        (folder / "kernel.hip").write_text(source, encoding="utf-8")
        step(*clang, *options(arch), *more_options, "-S", "kernel.hip", "-o", "kernel.s")
        assembly = _BARE_START.sub(rf"\g<0>{_START}", (folder / "kernel.s").read_text(encoding="utf-8"))
        (folder / "kernel.s").write_text(assembly, encoding="utf-8")
        step(*clang, "-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", "-c", "kernel.s", "-o", "kernel.o")
        step(*linker, "-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco")
        code = (folder / "kernel.hsaco").read_bytes()
    return Binary(code, assembly, _entries(code), str(version()))


def _entries(code: bytes) -> tuple[EntryPoint, ...]:
    """From the code object's metadata, which lists kernels in the order of the source."""
    notes = open_elf(code).get_section_by_name(".note").iter_notes()
    metadata = msgpack.unpackb(next(note["n_descdata"] for note in notes if note["n_name"] == "AMDGPU"))
    return tuple(
        EntryPoint(
            kernel[".name"],
            tuple(arg[".size"] for arg in kernel.get(".args", ()) if not arg[".value_kind"].startswith("hidden_")),
            kernel[".vgpr_count"],  # with the accumulator registers
            kernel[".private_segment_fixed_size"],
        )
        for kernel in metadata["amdhsa.kernels"]
    )
