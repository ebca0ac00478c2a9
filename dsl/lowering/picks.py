"""Lowers the choice of a list's item. All that depends on it is chosen once, where the kernel indexes the list."""

from tilewright.core.index import Call, Expr, Var, less, select
from tilewright.ir.ops import Pick
from tilewright.ir.tensors import Plane, Tensor
from tilewright.lowering.state import Choice, Thread

_MOST_OPTIONS = 17  # that are tried in turn. More are halved, which shortens the chain of selects


def pick(thread: Thread, op: Pick) -> None:
    tensor, write = op.tensor, thread.write
    choice = Choice(write.let("position", thread.scalar(op.operands[0])), write.bookmark(), {})
    for var, *options in zip(*map(_fields, (tensor, *tensor.items)), strict=True):
        if isinstance(var, Var) and var not in thread.picked:  # a workspace has the extents of the items that it serves
            thread.picked[var] = choice
            write.declare(var, _among(choice.position, tuple(options)))
    thread.picked |= dict.fromkeys(_planes(tensor), choice)


def choose(choice: Choice, name: str, options: tuple[Expr, ...]) -> Expr:
    """The option that goes with an item that has been picked."""
    if options not in choice.made:
        choice.made[options] = choice.declare(name, _among(choice.position, options))
    return choice.made[options]


def _among(position: Expr, options: tuple[Expr, ...]) -> Expr:
    if len(options) > _MOST_OPTIONS:
        half = len(options) // 2
        return select(less(position, half), _among(position, options[:half]), _among(position - half, options[half:]))
    widest = max(options, key=lambda option: option.type.bits)
    return Call("choose", (position, *options), widest.type) if len(options) > 1 else options[0]


def _planes(tensor: Tensor) -> list[Plane]:
    return [plane for plane in tensor.parts if isinstance(plane, Plane)]


def _fields(tensor: Tensor) -> list[Expr]:
    numbers = [part for part in tensor.parts if isinstance(part, Var)]
    return [*tensor.shape, *numbers, *(x for plane in _planes(tensor) for x in (plane.pointer, *plane.strides))]
