"""`print` of a kernel's tiles. Only the interpreter runs it: the passes get the kernel without its prints."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.ir.ops import Print
from tilewright.ir.program import Program
from tilewright.ir.rewrite import clone
from tilewright.ir.tile import Axis, Block, Value
from tilewright.language.carrying import leaves, map_leaves
from tilewright.language.recorder import build
from tilewright.language.tiles import Tile
from tilewright.language.variables import TileVariable


@dataclass(eq=False)
class PrintingProgram(Program):
    with_prints: Block = field(default_factory=Block)

    def __getstate__(self) -> dict[str, Any]:
        """It is pickled for a key of the cache, to which prints make no difference."""
        return {name: value for name, value in vars(self).items() if name != "with_prints"}


@dataclass(frozen=True)
class _Later:
    """A tile in the author's order of dimensions. With no value, the positions that one axis's tile covers."""

    value: Value | None
    axes: tuple[Any, ...]


def print_tiles(*objects: object, **options: Any) -> None:
    if not any(isinstance(leaf, Tile) for leaf in leaves(objects)):
        print(*objects, **options)
        return
    pending = map_leaves(objects, _defer)

    def show(get: Callable[[Value, tuple[Axis, ...]], Any], positions: Callable[[Axis], range]) -> None:
        def fill(leaf: object) -> object:
            if not isinstance(leaf, _Later):
                return leaf
            if leaf.value is None:
                return positions(leaf.axes[0])
            array = get(leaf.value, leaf.axes)
            return array.item() if array.ndim == 0 and array.dtype.kind != "f" else array

        print(*map_leaves(pending, fill), **options)

    build().effect(Print(show), [x.value for x in leaves(pending) if isinstance(x, _Later) and x.value])


def _defer(leaf: object) -> object:
    if isinstance(leaf, TileVariable) and leaf._is_range:
        return _Later(None, (leaf._live_axis,))
    return _Later(leaf._value, tuple(dim.axis for dim in leaf._dims)) if isinstance(leaf, Tile) else leaf


def set_prints_apart(program: Program) -> Program:
    if not program.body.find(Print):
        return program
    silent = clone(program.body)
    for block in silent.blocks():
        block.ops = [op for op in block.ops if not isinstance(op, Print)]
    return PrintingProgram(**vars(replace(program, body=silent)), with_prints=program.body)
