"""Python's questions about an object itself, asked of a kernel's stand-ins: `is`, `isinstance`, `type` and `hasattr`.

No method can take these over, so they would answer for the stand-in, and quietly. Each answers for the argument
instead, or is refused where a trace can't know.
"""

from typing import Any

import torch

from tilewright.core.dtypes import F32
from tilewright.language.memory import Shape, Tensor, TensorList
from tilewright.language.recorder import current, refuse
from tilewright.language.tiles import Flag, Size, Tile
from tilewright.scaled import Scaled


def _types(value: object) -> tuple[type, ...]:
    """Those that the caller's value may have, if `value` stands in for one."""
    if isinstance(value, Tensor):
        return (Scaled if value._tensor.scales else torch.Tensor,)
    if isinstance(value, Size | Flag):
        return (bool if isinstance(value, Flag) else int,)
    if isinstance(value, Tile) and value._held in current().arguments:
        return (float if value._dtype == F32 else int,)
    return (list, tuple) if isinstance(value, TensorList) else (torch.Size,) if isinstance(value, Shape) else ()


def is_instance(value: object, kind: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(kind, type) and torch.Tensor in kind.__mro__[1:]:
        refuse(f"A kernel can't tell whether {value._label} is a {kind.__name__}.", "Test that before the call.")
    return isinstance(value, kind) or any(issubclass(own, kind) for own in _types(value))


def type_of(value: object) -> type:
    if len(types := _types(value)) > 1:
        refuse("A kernel can't tell a list from a tuple.", "Test isinstance(x, list | tuple).")
    return types[0] if types else type(value)


def check_attribute(owner: object, name: str) -> None:
    """For an attribute that `owner` lacks, and that `hasattr` or a default would pass over."""
    if any(hasattr(kind, name) for kind in _types(owner)):
        fact = f"The argument has a .{name}, but in a kernel {owner!r} has none."
        refuse(fact, "Read it before the call, and pass it as a keyword-only constant.")


def check_identity(*operands: object) -> None:
    """For `is`, and for the patterns of a `match` that compare by it or by type."""
    own = [x for x in operands if isinstance(x, Tile | Tensor | TensorList)]
    are_arguments = len(own) == 2 and own[0] is not own[1] and all(map(_types, own))
    if are_arguments or (own and any(isinstance(x, int | float) for x in operands)):
        remedy = "Test a bool with `if flag:`, and compare numbers with ==. Test other things before the call."
        refuse("A run-time value has no identity or type that this could test.", remedy)
