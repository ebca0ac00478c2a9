"""Gathers the merges into a small target within a block, which then takes many work items and merges only once.

Where every item merges into the same elements, each thread keeps its own part of them in registers:

    y.at[:].add(cross_thread_reduce(x))  in each item    becomes    tally(x)

with `y.at[:].add(cross_thread_reduce(tallied))` after the last. Where the elements vary but items may share them, as in
a histogram, the block has a table in shared memory. It serves the calls whose tensor fits it.
"""

from dataclasses import replace

from tilewright.analysis.folds import find_grid_folds
from tilewright.analysis.registers import estimate_registers
from tilewright.core.dtypes import total_type
from tilewright.core.index import ZERO, known
from tilewright.core.integers import power_of_two, round_up
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Constant, Grid, Store
from tilewright.ir.planned_ops import CrossThreadReduce, Mma, Tallied, Tally
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Block, Value
from tilewright.passes.plan import Plan

_MOST_REGISTERS = 96  # of a thread, for all its tallies
_BUSY_THREADS = 1024  # on a multiprocessor
_TABLE_BYTES, _MOST_TABLES = 16 * 1024, 2


def gather_merges(launch: Launch, plan: Plan) -> None:
    if not (merges := find_grid_folds(launch.body)) or launch.split_k > 1:
        return
    edit, has_mma, spare = Rewriter(launch.body), bool(launch.body.find(Mma)), _MOST_REGISTERS
    grid = {axis for op in launch.body.find(Grid) for axis in op.axes if known(axis.extent) != 1}
    tallied, tables = list[Store](), list[Plane]()
    for store in merges:
        value, is_fixed = store.operands[0], _is_fixed(store, edit)
        if is_fixed and (needed := value.register_layout.registers) <= (min(spare, 1) if has_mma else spare):
            tallied.append(store)
            spare -= needed
        elif not has_mma and not grid <= {*store.named_axes} and len({*tables, store.plane}) <= _MOST_TABLES:
            tables.append(store.plane)
            store.table = round_up(
                _TABLE_BYTES * 8 // total_type(store.plane.dtype).bits, launch.warps * plan.target.lanes
            )
            plan.note(store, f"a block gathers {store.plane} in shared memory, if it has up to {store.table} elements")
    # A scalar from each item is too little to be worth a persistent launch.
    persists = not has_mma and (bool(tables) or any(op.accessed_axes for op in tallied))
    launch.persistent |= persists
    for store in tallied if launch.persistent else ():
        plan.note(store, f"threads gather {store.plane} in registers, and a block merges it once")
        _tally(store, launch.body, edit)
    if persists:  # blocks that had to wait for their turn would only add merges
        fitting = min(_BUSY_THREADS, plan.target.registers // estimate_registers(launch, plan.target))
        launch.resident = min(
            launch.resident, power_of_two(fitting // (launch.warps * plan.target.lanes) + 1) // 2 or 1
        )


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
