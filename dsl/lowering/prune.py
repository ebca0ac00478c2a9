"""Removes the scalars that nothing needs from a thread program."""

from tilewright.core.index import Var, variables
from tilewright.ir.thread import Assign, Declare, Statement, bodies, expressions, statements


def _defined(statement: Statement) -> Var | None:
    target = statement.target if isinstance(statement, Declare | Assign) else None
    return target if isinstance(target, Var) else None


def prune(body: list[Statement]) -> list[Var]:
    """Returns the variables that the program still reads."""
    needs: dict[Var | None, list[Var]] = {}
    for statement in statements(body):
        needs.setdefault(_defined(statement), []).extend(variables(*expressions(statement)))
    live: dict[Var, None] = {}
    pending = needs.get(None, [])
    while pending:
        if (var := pending.pop()) not in live:
            live[var] = None
            pending += needs.get(var, [])
    for inner in [body, *(inner for statement in statements(body) for inner in bodies(statement))]:
        inner[:] = [statement for statement in inner if (target := _defined(statement)) is None or target in live]
    return list(live)
