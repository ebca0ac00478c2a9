"""Batch invariance: schedules under which a row's sums are taken in one order, however many rows there are.

Nothing says which extent is the batch, so a model schedule is chosen as if every extent of the grid had a fixed size.
A kernel that sums in its threads gets just that. One that sums only in the matrix unit may still fit its tiles to the
call, as long as the instruction's k, the order of K and the length of an iteration stay the model's.
"""

import functools
import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from tilewright.core.errors import ArgumentError, Location, ScheduleError
from tilewright.core.index import Var, variables
from tilewright.core.locations import author_line
from tilewright.core.schedule import Schedule
from tilewright.ir.ops import Dot, Grid, Loop, Pick, Reduce, Scan
from tilewright.ir.planned_ops import Mma, PrefixSum
from tilewright.ir.program import Program
from tilewright.ir.tile import Axis, Block
from tilewright.language import Binding
from tilewright.language.binding import Tensors
from tilewright.language.specialise import PlaneClass, TensorClass
from tilewright.passes import plan_kernel
from tilewright.scaled import Scaled
from tilewright.scheduling.choose_schedule import choose_schedule
from tilewright.scheduling.summary import KernelSummary
from tilewright.targets import Target

is_on = False

_BATCHES, _ROWS, _LONG = 8, 128, 4096  # the extents that the model schedule is chosen for
_FREE_WORDS = ("warps", "stages", "cluster", "pair")


class set_batch_invariant:  # named as torch.set_grad_enabled is, which it works like
    """Makes every kernel give a row the same bits whatever the batch size, at some cost in speed.

    It holds for the whole process, from this call on. In a `with`, the earlier setting returns at the end.
    """

    def __init__(self, mode: bool) -> None:
        global is_on
        if not isinstance(mode, bool):
            raise ArgumentError(f"set_batch_invariant was given {mode!r}.", "Pass True or False.", author_line())
        self._earlier, is_on = is_on, mode

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        global is_on
        is_on = self._earlier


def as_if_batched(binding: Binding) -> Binding:
    """A lone row is no better aligned than two would be. Otherwise it might get wider loads, and so another order."""
    classes = dict(binding.classes)
    for name, known in binding.classes.items():
        if isinstance(known, Tensors):
            items = binding.arguments[name] if known.is_list else [binding.arguments[name]]
            classes[name] = known._replace(items=tuple(map(_weakened, known.items, items)))
    return replace(binding, classes=classes, signature=(binding.signature, *classes.values()))


def _weakened(known: TensorClass, tensor: torch.Tensor | Scaled) -> TensorClass:
    def plane(own: Any, strides: Any) -> PlaneClass:
        steps = [stride for stride, is_strided in zip(strides, own.strides) if is_strided]
        weaker: PlaneClass = own._replace(alignment=math.gcd(own.alignment, *steps))
        return weaker

    if isinstance(tensor, Scaled):
        data, scales = plane(known.data, tensor._data_strides()), plane(known.scales, tensor._scale_strides())
        return known._replace(data=data, scales=scales)
    return known._replace(data=plane(known.data, [stride * tensor.itemsize for stride in tensor.stride()]))


def choose_invariant(
    program: Program, target: Target, constraints: Schedule, sizes: Mapping[Var, int], location: Location
) -> Schedule:
    unsplit = replace(constraints, split_k=constraints.split_k or 1, realign=bool(constraints.realign))
    if not program.body.find(Dot) and not _sums_in_threads(program.body):
        return choose_schedule(program, target, unsplit if program.body.find(Loop) else constraints, sizes, location)

    model = choose_schedule(program, target, unsplit, sizes, location, _fixed_extents)
    if order := _order_of_sums(program, target, model):
        free = {axis.name for op in program.body.find(Grid) for axis in op.axes}
        free = free.difference(op.axis.name for op in program.body.find(Loop)).union(_FREE_WORDS)
        kept = {name: value for name, value in model.choices.items() if name not in free}
        with suppress(ScheduleError):
            given = Schedule.parse(kept | constraints.choices, location)
            fitted = choose_schedule(program, target, given, sizes, location, _several_rows)
            if _order_of_sums(program, target, fitted) == order:
                return fitted
    return model


def _fixed_extents(summary: KernelSummary, extents: dict[Axis, int]) -> dict[Axis, int]:
    """A loop keeps its extent, unless that is an average over the groups or the items of a list."""
    picked = {extent for op in summary.launch.body.find(Pick) for extent in op.tensor.shape}
    fixed = {axis: _LONG for axis in extents if axis.bounds or picked.intersection(variables(axis.extent))}
    fixed |= {axis: _LONG for axis in extents if axis not in summary.axes}  # the rows of tables
    tiled = [axis for axis in summary.grid if not axis.each]
    fixed |= {axis: _BATCHES if axis.each else _LONG if axis is tiled[-1] else _ROWS for axis in summary.grid}
    return extents | {axis: extent for axis, extent in fixed.items() if not axis.whole}


def _several_rows(summary: KernelSummary, extents: dict[Axis, int]) -> dict[Axis, int]:
    """One row would skip the matrix unit."""
    return extents | {axis: max(2, extents[axis]) for axis in summary.grid if not axis.each}


def _sums_in_threads(body: Block) -> bool:
    return any(op.function == "add" for op in body.find(Reduce)) or bool(body.find(Scan, PrefixSum))


@functools.lru_cache(maxsize=1024)
def _order_of_sums(program: Program, target: Target, schedule: Schedule) -> tuple[Hashable, ...]:
    """What decides it, or nothing if that includes which threads hold what."""
    body = plan_kernel(program, target, schedule, None, trial=True).main.body
    tilings = [] if _sums_in_threads(body) else [op.tiling for op in body.find(Mma)]
    return tuple((x.instruction.unit.name, x.instruction.dtypes, x.instruction.k, str(x.order)) for x in tilings)
