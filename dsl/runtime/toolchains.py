"""Gives a lowered module's binary: from the cache, or else from its target's compiler."""

from collections.abc import Sequence

from tilewright.core.errors import CompilerBug, TargetError
from tilewright.core.index import Var
from tilewright.ir.thread import Module, TensorMap
from tilewright.runtime import cache, clang, cute
from tilewright.runtime.binary import Binary, CompilerFailed, Toolchain
from tilewright.runtime.edits import find_edit
from tilewright.targets import find_target

TOOLCHAINS: dict[str, Toolchain] = {"cute": cute, "hip": clang}
TENSOR_MAP_BYTES = 128


class MissingCompiler(TargetError):
    """A build is not in the cache, and nothing here can make it."""


def compile_sources(sources: Sequence[str], arch: str) -> list[Binary]:
    """The binary of each. Those that the cache lacks share one start of the compiler, which saves a second each."""
    toolchain = TOOLCHAINS[find_target(arch).language]
    installed = toolchain.version()
    paths = {source: cache.locate(source, arch, toolchain.options(arch)) for source in sources}
    found = {
        source: binary
        for source, path in paths.items()
        if (binary := cache.read(path)) and installed in (None, binary.compiler)
    }
    if missing := [source for source in paths if source not in found]:
        if installed is None:
            raise MissingCompiler(
                f"Building for {arch} needs {toolchain.NAME}, which is not installed, "
                f"and {cache.folder()} does not hold this build.",
                f"Run `pip install 'tilewright[{toolchain.EXTRA}]'`, or bring a cache from a machine that has it.",
            )
        try:
            for source, binary in zip(missing, toolchain.compile_sources(missing, arch), strict=True):
                cache.write(paths[source], binary)
                found[source] = binary
        except OSError as error:
            fact = f"{toolchain.NAME} needs a temporary folder, and writing to one failed: {error}."
            raise TargetError(fact, "Free some space, or set TMPDIR to a folder that can be written.") from None
    return [found[source] for source in sources]


def compile_module(module: Module, source: str) -> Binary:
    """The binary of a module's source, with one entry for each function, taking just that function's parameters.

    CuTe DSL silently drops a parameter that is unused and merges two that are equal. A launch would then hang.
    """
    edit = find_edit(module, source)
    try:
        (binary,) = compile_sources([edit.text if edit else source], module.arch)
    except CompilerFailed as error:
        if not edit:
            raise
        raise TargetError(error.fact, f"Correct your edit of {edit.path}, or delete that file.") from None
    wanted = [tuple(map(_size, function.parameters)) for function in module.functions]
    if (got := [entry.parameter_bytes for entry in binary.entries]) != wanted:
        fact = f"The entries of {module.name} take parameters of {got} bytes, but its launches pass {wanted}."
        if edit:
            raise TargetError(fact, f"In {edit.path}, keep the kernels and their parameters, and use every one.")
        raise CompilerBug(fact, "Please report it; another schedule may avoid the fault.")
    return binary


def _size(parameter: Var) -> int:
    return TENSOR_MAP_BYTES if isinstance(parameter, TensorMap) else parameter.type.bits // 8
