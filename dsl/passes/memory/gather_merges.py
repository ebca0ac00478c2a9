"""Gathers the merges into a small target within a block, which then takes many work items and merges only once.

Where every item merges into the same elements, each thread keeps its own part of them in registers:

    y.at[:].add(cross_thread_reduce(x))  in each item    becomes    tally(x)

with `y.at[:].add(cross_thread_reduce(tallied))` after the last. Where the elements vary but items may share them, as in
a histogram, or where registers are short, the block has a table in shared memory. It serves the calls whose tensor
fits it. Beside a matmul, whole tiles of a large tensor go straight to global memory, and leave the rings their room.
"""

import math
from dataclasses import replace
from functools import reduce

from tilewright.analysis.folds import find_grid_folds
from tilewright.analysis.registers import estimate_registers
from tilewright.core.dtypes import total_type
from tilewright.core.index import ZERO, known, less, minimum
from tilewright.core.integers import power_of_two, round_up
from tilewright.ir.launch import BUSY_WARPS, REGISTER_MARGIN, Launch
from tilewright.ir.ops import Constant, Grid, Store
from tilewright.ir.planned_ops import CrossThreadReduce, Mma, Tallied, Tally
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Block, Value
from tilewright.passes.plan import Plan

_MOST_REGISTERS = 96  # of a thread, for all its tallies
_BUSY_THREADS = 1024  # on a multiprocessor
_TABLE_BYTES, _TABLES_SHARE = 16 * 1024, 0.75  # the most for one, and for all as a share of shared memory


def gather_merges(launch: Launch, plan: Plan) -> None:
    if not (merges := find_grid_folds(launch.body)) or launch.split_k > 1:
        return
    edit, has_mma, target = Rewriter(launch.body), bool(launch.body.find(Mma)), plan.target
    grid = {axis for op in launch.body.find(Grid) for axis in op.axes if known(axis.extent) != 1}
    tallied, tables, threads = list[Store](), dict[Plane, int](), launch.warps * target.lanes
    spare = _MOST_REGISTERS
    if has_mma:
        limit = target.register_limit(launch.warps + launch.is_specialized)
        spare = min(spare, limit - REGISTER_MARGIN - estimate_registers(launch, target))
    for store in merges:
        needed, is_fixed = store.operands[0].register_layout.registers, _is_fixed(store, edit)
        if is_fixed and needed <= max(spare, has_mma):
            tallied.append(store)
            spare -= needed
        elif (
            not grid <= {*store.named_axes}
            and (_is_small(store) or not store.staging)
            and (not has_mma or _may_be_small(store))
        ):
            itemsize = total_type(store.plane.dtype).bits // 8
            entries = round_up(min(_TABLE_BYTES // itemsize, _most_elements(store.plane, merges)), threads)
            if sum((tables | {store.plane: entries * itemsize}).values()) <= target.shared_bytes * _TABLES_SHARE:
                tables[store.plane], store.table, store.staging = entries * itemsize, entries, None
                plan.note(store, f"a block gathers {store.plane} in shared memory, if it has up to {entries} elements")
    # A scalar from each item is too little to be worth a persistent launch.
    persists = bool(tables) or any(op.accessed_axes for op in tallied)
    if tables and not (launch.persistent or tallied or launch.rings):
        excesses = (op.plane.elements(op.table + 1) - op.table for op in merges if op.table)
        launch.persists_if = less(reduce(minimum, excesses), 1)
    launch.persistent |= persists
    for store in tallied if launch.persistent else ():
        plan.note(store, f"threads gather {store.plane} in registers, and a block merges it once")
        _tally(store, launch.body, edit)
    if persists:  # blocks that had to wait for their turn would only add merges
        fitting = min(_BUSY_THREADS, target.registers // estimate_registers(launch, target)) // threads
        fitting = min(fitting, target.shared_bytes // (sum(tables.values()) or 1))
        fitting = min(fitting, 1 + (launch.warps < BUSY_WARPS)) if has_mma and launch.all_rings else fitting
        launch.resident = min(launch.resident, power_of_two(fitting + 1) // 2 or 1)


def _most_elements(plane: Plane, merges: list[Store]) -> int:
    """That it can have. An axis with no offset has the extent of its dimension."""
    index = next(op.index for op in merges if op.plane is plane)
    extents = (
        x.axis.extent if x.axis and x.offset is None else size for x, size in zip(index, plane.shape, strict=True)
    )
    return max(1, math.prod(extent.high for extent in extents))


def _is_small(store: Store) -> bool:
    return _most_elements(store.plane, [store]) * total_type(store.plane.dtype).bits <= 8 * _TABLE_BYTES


def _may_be_small(store: Store) -> bool:
    """Whether it merges a vector, scatters rows, or is known to fit a table."""
    is_scatter = any(x.axes for x in store.positions) and not any(axis.is_scheduled for axis in store.named_axes)
    return len(store.accessed_axes) <= 1 or is_scatter or _is_small(store)


def _is_fixed(store: Store, edit: Rewriter) -> bool:
    """Whether it takes the same elements in every work item."""
    is_constant = all(isinstance(edit.definitions.get(x), Constant) and not x.axes for x in store.operands[1:])
    return is_constant and all(x.axis.whole and known(x.offset or ZERO) is not None for x in store.index if x.axis)


def _tally(store: Store, body: Block, edit: Rewriter) -> None:
    assert store.merge
    (term, *positions), after = store.operands, Builder([], store.location)
    meeting = edit.definitions.get(term)
    if not (isinstance(meeting, CrossThreadReduce) and meeting.function == store.merge and edit.users[term] == [store]):
        meeting = None
    total, dtype = Tallied(store.merge), total_type(term.dtype)
    value = after.add(total, [], Value(dtype, term.axes, f"{store.plane}_so_far", term.layout))
    with edit.before(store) as build:
        build.effect(Tally(total), meeting.operands if meeting else [term])
    edit.erase(store, *filter(None, [meeting]))
    value = after.add(meeting, [value], term) if meeting else after.cast(value, term.dtype)
    value.layout = term.layout
    after.effect(store, [value, *(after.add(edit.definitions[x].copy([], []), [], replace(x)) for x in positions)])
    edit.insert_after(body.ops[-1], *after.ops)
