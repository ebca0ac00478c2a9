"""A traced kernel, and what it requires of a call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakKeyDictionary

from tilewright.core.errors import Location
from tilewright.core.index import Expr, Var
from tilewright.ir.ops import Store
from tilewright.ir.tensors import Tensor
from tilewright.ir.tile import Block

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Requirement:
    """Something that every call must satisfy: `holds` is a bool expression of the call's sizes.

    `fact` and `remedy` are the error's text, in which each {} stands for the next of `values`.
    """

    holds: Expr
    fact: str
    remedy: str
    values: tuple[Expr, ...]
    location: Location


@dataclass(eq=False)
class Program:
    """A traced kernel. `body` holds one grid and nothing else: what the author computed before it opens its block."""

    name: str
    location: Location
    tensors: list[Tensor]
    parameters: list[Var]  # every pointer, extent, stride and run-time number, in the arguments' order
    body: Block
    requirements: list[Requirement] = field(default_factory=list)
    constants: dict[Var, int] = field(default_factory=dict)  # extents that the trace took as compile-time values
    doubtful_axes: tuple[str, ...] = ()  # on whose tiles its results aren't proved not to depend

    @property
    def written(self) -> list[Tensor]:
        """The tensors that it may store to, with every item of a list."""
        tensors = (op.tensor for op in self.body.find(Store))
        return list(dict.fromkeys(item for tensor in tensors for item in tensor.items or [tensor]))

    @property
    def written_pointers(self) -> list[Var]:
        return [plane.pointer for tensor in self.written for plane in tensor.stored_planes]


def once_a_program(function: Callable[[Program], _Result]) -> Callable[[Program], _Result]:
    """A memo that doesn't keep a program alive."""
    found = WeakKeyDictionary[Program, _Result]()
    return lambda program: found[program] if program in found else found.setdefault(program, function(program))
