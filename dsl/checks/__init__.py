"""Refuses the programs and calls whose results the language doesn't define, before anything is written.

`check_trace` runs once for each traced program, and `check_call` for each call that no earlier one was like.
"""

from collections.abc import Mapping
from typing import Any

from tilewright.checks.overflow import refuse_overflow
from tilewright.checks.overlap import refuse_overlap
from tilewright.checks.tile_sizes import refuse_tile_dependence
from tilewright.core.index import Var
from tilewright.ir.program import Program


def check_trace(program: Program, values: Mapping[Var, Any]) -> None:
    """`values` are those of the call that it was traced for."""
    refuse_tile_dependence(program, values)


def check_call(program: Program, values: Mapping[Var, Any]) -> dict[Var, range]:
    """Returns, for some integers, the values with which a call that is otherwise alike would pass too."""
    safe = refuse_overflow(program, values)
    return safe | {var: range(values[var], values[var] + 1) for var in refuse_overlap(program, values)}
