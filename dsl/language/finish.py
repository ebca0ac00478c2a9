"""Puts a traced body in the form that the IR promises: one nest of grids with the work inside."""

from tilewright.core.errors import LanguageError
from tilewright.ir.ops import Bind, Grid, Load, Pick, Print, Store
from tilewright.ir.tile import Block, Op, Value


def sink(block: Block, keep_scalars: bool = False) -> None:
    """Moves what precedes the block's grid into it. An outer grid keeps its scalars, which inner extents may need."""
    grid = next((op for op in block.ops if isinstance(op, Grid)), None)
    if grid is None:
        return
    position = block.ops.index(grid)
    others, inner = block.ops[:position], grid.blocks[0]
    op: Op
    for op in Block(others + block.ops[position + 1 :]).find(Store):
        raise LanguageError("This stores outside the innermost grid.", "Move it into that grid.", op.location)
    for op in Block(block.ops[position + 1 :]).find(Print):
        raise LanguageError("This prints a run-time value after the grid.", "Move it into the grid.", op.location)
    written = {op.tensor.storage for op in inner.find(Store)}
    for op in Block(others).find(Load):
        if op.tensor.storage in written:
            fact = f"This reads {op.tensor} before a grid that writes its memory, and nothing can order the two."
            raise LanguageError(fact, "Read it in an earlier kernel, or pass a copy.", op.location)
    kept: list[Op] = []
    moved: list[Op] = []
    moved_values: set[Value] = set()
    for op in others:
        values = [value for child in op.walk() for value in (*child.operands, *child.results)]
        values += [value for child in op.walk() for own in child.blocks for value in own.yields]
        if keep_scalars and not any(value.axes or value in moved_values for value in values):
            kept.append(op)
        elif keep_scalars and isinstance(op, Bind | Pick):
            fact = "A group or list item that is chosen outside the innermost grid depends on a tile."
            raise LanguageError(fact, "Compute the choice from scalars.", op.location)
        else:
            moved.append(op)
            moved_values.update(op.results)
    block.ops, inner.ops = [*kept, grid], moved + inner.ops
    sink(inner, keep_scalars=True)
