"""Traces a kernel: runs its function on stand-ins for the arguments, and returns the tile IR that it built."""

import inspect
import re
import traceback
from typing import Any

from tilewright.core.dtypes import BOOL, F32, I32
from tilewright.core.errors import ArgumentError, Error, LanguageError, Location
from tilewright.core.index import Var
from tilewright.core.locations import is_library
from tilewright.ir.ops import Bind, Grid, Load, Pick, Print, Store
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Builder, remove_dead
from tilewright.ir.tile import Block, Op, Value
from tilewright.language import control
from tilewright.language.binding import Binding, Constant, Function, Tensors, location_of
from tilewright.language.limits import MOST_ITEMS, limit_chains, limit_depth
from tilewright.language.memory import Tensor, TensorList
from tilewright.language.printing import PrintingProgram, set_prints_apart
from tilewright.language.recorder import ACTIVE, Recorder, current
from tilewright.language.rewrite import HOOKS, READS, rewrite
from tilewright.language.specialise import declare
from tilewright.language.state import reads
from tilewright.language.state.watch import WATCH, Watch
from tilewright.language.suggestions import missing_attribute
from tilewright.language.tiles import Flag, Tile


def trace(function: Function, binding: Binding, watch: Watch | None = None) -> Program:
    """`watch` is left with the guards, which say whether the program is still that of a later call."""
    watch = watch or Watch()
    watch.hooks = {HOOKS: control, READS: reads}
    location, recorder = location_of(function), Recorder(binding.number_storage)
    rewritten = rewrite(function, watch.hooks)  # type: ignore[arg-type]
    if rewritten is None:
        remedy = "Define it with `def` in a file or a notebook cell, and reload after edits."
        raise LanguageError(f"The source of {function.__name__} can't be found.", remedy, location)
    program = Program(function.__name__, location, [], [], recorder.scope.block)
    token, watching = ACTIVE.set(recorder), WATCH.set(watch)
    try:
        for name, value in binding.constants.items():
            watch.add_constant(name, value)
        watch.enter(function)  # type: ignore[arg-type]
        call = inspect.signature(function, follow_wrapped=False).bind_partial()
        call.arguments.update({name: _stand_in(name, binding, program) for name in binding.arguments})
        recorder.values = binding.values(program)
        recorder.code = rewritten.__code__
        returned = rewritten(*call.args, **call.kwargs)
    except Error:
        raise
    except Exception as error:
        raise _explain(error, recorder, location).with_traceback(error.__traceback__) from None
    finally:
        ACTIVE.reset(token)
        WATCH.reset(watching)
    if returned is not None:
        raise LanguageError(f"{program.name} returns a value.", "Store results to an argument.", location)
    if len(recorder.scopes) > 1 or not program.body.find(Grid):
        raise LanguageError(f"{program.name} runs no tw.grid to its end.", "Put its work in one.", location)
    watch.finish()
    limit_depth(program.body)
    program.requirements, program.constants = list(recorder.requirements.values()), recorder.constants
    _refuse_lost_stores(program, recorder)
    program = set_prints_apart(program)
    for body in [program.body, *([program.with_prints] if isinstance(program, PrintingProgram) else [])]:
        remove_dead(body)
        _sink(body)
    limit_chains(program.body)
    return program


def _sink(block: Block, keep_scalars: bool = False) -> None:
    """Makes one nest of grids with the work inside. An outer grid keeps its scalars, which inner extents may need."""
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
    _sink(inner, keep_scalars=True)


def _refuse_lost_stores(program: Program, recorder: Recorder) -> None:
    """`c = acc` is legal Python, and would leave the tensor c as it was."""
    accessed = {op.tensor.name for op in program.body.find(Load, Store)}
    for tensor in program.tensors:
        if (name := tensor.name) in recorder.assigned and name not in accessed:
            fact = f"This gives the name {name} to a tile, and stores nothing to the tensor {name}."
            raise LanguageError(fact, f"Store through an index, as in {name}[m, n] = tile.", recorder.assigned[name])


def _stand_in(name: str, binding: Binding, program: Program) -> Any:
    """What the function sees for one argument, whose variables are added to the program."""
    known = binding.classes[name]
    if isinstance(known, Constant):
        return binding.arguments[name]
    if isinstance(known, Tensors):
        if len(known.items) > MOST_ITEMS:
            fact = f"Argument {name} has {len(known.items)} items; the limit is {MOST_ITEMS}."
            raise ArgumentError(fact, "Make several calls, or stack the items into one tensor.", program.location)
        items = []
        for position, item in enumerate(known.items):
            own, label = (f"{name}_{position}", f"{name}[{position}]") if known.is_list else (name, name)
            tensor, variables = declare(own, item, known.storage, binding.number_storage)
            program.tensors.append(tensor)
            program.parameters += variables
            items.append(Tensor(tensor, item, label))
        return TensorList(name, items) if known.is_list else items[0]
    program.parameters.append(var := Var(name, F32) if known == F32 else Var(name, I32, -(2**31), 2**31 - 1))
    scalar = (Flag if known == BOOL else Tile)(Builder(program.body.ops, program.location).scalar(var))
    scalar._held.name, scalar._expr = name, None if known == F32 else var
    current().arguments.add(scalar._held)
    return scalar


def _explain(error: Exception, recorder: Recorder, location: Location) -> LanguageError:
    """Python's own exception as one of ours, at the author's innermost line."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not is_library(frame.f_globals.get("__name__")):
            location = Location(frame.f_code.co_filename, line)
    # UnboundLocalError gives the name only in its message.
    if isinstance(error, NameError) and (name := re.search(r"'(\w+)'", str(error))) and name[1] in recorder.unbound:
        return LanguageError(*recorder.unbound[name[1]], location)
    if isinstance(error, AttributeError) and (known := missing_attribute(error)):
        return LanguageError(*known, location)
    remedy = "Correct this line. It is ordinary Python, which runs when the kernel is traced."
    return LanguageError(f"{type(error).__name__}: {error}", remedy, location)
