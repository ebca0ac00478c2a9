"""A build: one call's launches as plain records, with all that a loader needs and nothing of the compiler's IR."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from tilewright.core.index import Var, evaluate
from tilewright.ir.thread import Function, Module, TensorMap
from tilewright.runtime.binary import Binary


@dataclass(frozen=True, eq=False)
class TensorArgument:
    """Passed as the 64-bit address `tensor.data_ptr()`."""

    kind: ClassVar[str] = "tensor"
    name: str
    tensor: torch.Tensor = field(repr=False)


@dataclass(frozen=True)
class WorkspaceArgument:
    """Passed as the 64-bit address of scratch memory, a multiple of 256. Launches share those of equal `index`."""

    kind: ClassVar[str] = "workspace"
    name: str
    index: int
    nbytes: int


@dataclass(frozen=True)
class ScalarArgument:
    kind: ClassVar[str] = "scalar"
    name: str
    type: str  # "i32", "i64" or "f32"
    value: int | float


@dataclass(frozen=True)
class TensorMapArgument:
    """Passed as the 128 bytes that cuTensorMapEncodeTiled makes of it. Dimensions go from the innermost out."""

    kind: ClassVar[str] = "tensor_map"
    name: str
    base: TensorArgument | WorkspaceArgument
    element_bytes: int
    extents: tuple[int, ...]  # in elements
    strides: tuple[int, ...]  # in bytes, without the innermost dimension's
    box: tuple[int, ...]  # in elements
    swizzle: int  # its span in bytes, or 0
    floats: str | None = None  # the name of the dtype that it adds, if it does


Argument = TensorArgument | WorkspaceArgument | ScalarArgument | TensorMapArgument


@dataclass(frozen=True)
class BuiltLaunch:
    entry: str
    binary: bytes = field(repr=False)
    grid: tuple[int, int, int]  # in blocks
    block: tuple[int, int, int]
    shared_bytes: int  # what a block uses. On AMD the code object declares it, and a loader asks for none
    cluster: int  # blocks, along the grid's first dimension
    overlap: bool  # may start before its predecessor ends
    registers: int
    spilled_bytes: int
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Build:
    """Running `launches` in order, on one stream, is the call. A launch of no blocks is left out."""

    launches: tuple[BuiltLaunch, ...]


def describe_build(module: Module, binary: Binary, values: Mapping[Var, Any]) -> Build:
    """`values` are those of the program's parameters and of `PROCESSORS`."""
    return Build(tuple(describe_launches(module, binary, values).values()))


def describe_launches(module: Module, binary: Binary, values: Mapping[Var, Any]) -> dict[Function, BuiltLaunch]:
    workspaces = {
        workspace.pointer: WorkspaceArgument(workspace.pointer.name, index, evaluate(workspace.nbytes, values))
        for index, workspace in enumerate(module.workspaces)
    }

    def memory(pointer: Var) -> TensorArgument | WorkspaceArgument:
        return workspaces.get(pointer) or TensorArgument(pointer.name, values[pointer])

    def argument(var: Var) -> Argument:
        if isinstance(var, TensorMap):
            extents, strides = (tuple(evaluate(x, values) for x in xs) for xs in (var.extents, var.strides))
            span = 0 if var.swizzle == 16 else var.swizzle
            floats = var.floats.name if var.floats else None
            return TensorMapArgument(
                var.name, memory(var.pointer), var.element_bytes, extents, strides, var.box, span, floats
            )
        if var in workspaces or isinstance(values[var], torch.Tensor):
            return memory(var)
        return ScalarArgument(var.name, var.type.name, values[var])

    launches = {}
    for function, entry in zip(module.functions, binary.entries, strict=True):
        if blocks := evaluate(function.blocks, values):
            grid, block = (blocks, 1, 1), (function.threads, 1, 1)
            settings = function.shared_bytes, function.cluster, function.overlap, entry.registers, entry.spilled_bytes
            arguments = tuple(map(argument, function.parameters))
            launches[function] = BuiltLaunch(entry.name, binary.code, grid, block, *settings, arguments)
    return launches
