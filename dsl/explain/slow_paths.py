"""The slow paths that only a build, or a call's sizes, can show. The passes have noted the others."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.core.index import Expr, Var, evaluate, variables
from tilewright.core.integers import cdiv, round_up
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Grid, Load, Loop, Store
from tilewright.ir.tile import Block
from tilewright.passes.plan import Note, Plan, Slow
from tilewright.runtime.binary import Binary

_LARGE_WORKSPACE = 2**22  # bytes
_LONG_ITEM = 16  # iterations. With fewer, a launch is mostly latency, however many multiprocessors it has
_BUSY = 0.6


def slow_paths(plan: Plan, values: Mapping[Var, Any], binary: Binary | None) -> Iterator[Note]:
    yield from {str(note): note for note in plan.notes if note.slow}.values()
    for launch, entry in zip(plan.launches, binary.entries) if binary else ():
        if entry.spilled_bytes:
            text = f"a thread of {launch.name} keeps {entry.spilled_bytes} bytes in memory, for want of registers"
            yield Note(launch.body.ops[0].location, text, Slow.SPILL)
    for launch in plan.launches:
        yield from _large_workspaces(launch, plan, values) if launch.is_prepass else _idle(launch, plan, values)


def _large_workspaces(launch: Launch, plan: Plan, values: Mapping[Var, Any]) -> Iterator[Note]:
    names = " and ".join(dict.fromkeys(op.tensor.name for op in launch.body.find(Load) if op.result.axes))
    for store in launch.body.find(Store):
        pointers = {plane.pointer for plane in store.plane.items or [store.plane]}
        nbytes = sum(evaluate(own.nbytes, values) for own in plan.workspaces if own.pointer in pointers)
        if nbytes >= _LARGE_WORKSPACE:
            text = f"every call writes {names} to a workspace of {nbytes:,} bytes, and reads that"
            yield Note(store.location, text, Slow.OTHER)


def _idle(launch: Launch, plan: Plan, values: Mapping[Var, Any]) -> Iterator[Note]:
    """Only the device knows how many work items a nested grid has, or how long an open loop is."""

    def known(count: Expr) -> int:
        return int(evaluate(count, values)) if values.keys() >= {*variables(count)} else 0

    def iterations(block: Block) -> int:
        loops = (op for op in block.own(Loop) if not op.axis.open)
        counts = {
            x: cdiv(known(x.axis.extent), x.axis.size * x.split * (known(x.part.extent) if x.part else 1))
            for x in loops
        }
        return sum(count * iterations(loop.blocks[0]) for loop, count in counts.items()) or 1

    (grid, *inner), processors = launch.body.find(Grid), plan.target.processors
    blocks = 0 if inner else known(grid.items.count) * launch.blocks_together
    busy = blocks / (round_up(blocks, processors) if launch.all_rings else processors) if blocks else math.inf
    if busy < _BUSY and iterations(grid.blocks[0]) >= _LONG_ITEM:
        names = ", ".join(axis.name for axis in grid.axes)
        share = f"{busy:.0%} of {processors} multiprocessors"
        text = f"the grid over {names} has {blocks} blocks of work, which keep {share} busy"
        yield Note(grid.location, text, Slow.IDLE_PROCESSORS)
