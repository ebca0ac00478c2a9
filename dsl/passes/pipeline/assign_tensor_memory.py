"""Parts the matrix unit from the threads, where accumulators lie in tensor memory. What passes between gets a ring.

    local_store b; s = mma(a, b, x)    becomes    acquire; local_store b; commit                from the threads
                                                  receive; acquire; tmem_mma(a, b); commit      from the matrix unit
                                                  receive; s = x + tmem_load; release           where s is first used

A loop that only folds matmuls into an accumulator leaves it in tensor memory, and is as a whole what lies between that
`acquire` and its `commit`. Any other matmul is loaded in its own iteration, so a loop may do what it likes with it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.folds import find_folds
from tilewright.analysis.nests import nest_around
from tilewright.core.integers import power_of_two
from tilewright.ir.launch import COMPUTE, MULTIPLY, Launch, Region, Ring, TmemAccumulator
from tilewright.ir.ops import Loop, Map, is_zero
from tilewright.ir.planned_ops import (
    Acquire,
    AsyncLoad,
    Commit,
    LocalStore,
    Mma,
    Receive,
    Release,
    Stage,
    TmemLoad,
    TmemMma,
)
from tilewright.ir.rewrite import Builder, Rewriter, keep_results, remove_dead
from tilewright.ir.tile import Block, Op, Subscript, Value
from tilewright.passes.plan import Plan

_LEAST_COLUMNS = 32


def assign_tensor_memory(launch: Launch, plan: Plan) -> None:
    if not any(op.tiling.instruction.uses_tensor_memory for op in launch.body.find(Mma)):
        return
    edit = Rewriter(launch.body)
    for loop in [op for block in launch.body.blocks() for op in block.own(Loop)]:
        chains = {i: fold.mmas for i, fold in enumerate(find_folds(loop)) if fold}
        if chains := {i: chain for i, chain in chains.items() if len({op.tiling.acc for op in chain}) == 1}:
            nest = nest_around(loop, launch.body)
            *_, outer = nest = [loop] if any(map(_may_be_empty, nest[:-1])) else nest
            ends = [(chain, outer.operands[i], outer.results[i]) for i, chain in chains.items()]
            for own in nest:
                keep_results(own, [i for i in range(len(own.results)) if i not in chains])
            _bracket(outer, outer, ends, edit, launch)
    for block in launch.body.blocks():
        for op in (op for op in block.own(Mma) if op in edit.parents and op.results):
            chain = _chain(op, edit)
            _bracket(op, chain[-1], [(chain, next(iter(op.added), None), chain[-1].result)], edit, launch)
        _pass_operands(block, edit, launch)
    remove_dead(launch.body)
    _allot_columns(launch, plan)


def _chain(first: Mma, edit: Rewriter) -> list[Mma]:
    """`first`, and the matmuls after it that each only add to the one before."""
    chain = [first]
    while len(found := edit.users[chain[-1].result]) == 1 and isinstance(op := found[0], Mma):
        is_beside = edit.parents[op] is edit.parents[first]
        if not is_beside or op.added != chain[-1].results or op.tiling.acc != first.tiling.acc:
            break
        chain.append(op)
    return chain


def _bracket(
    first: Op, last: Op, ends: Sequence[tuple[list[Mma], Value | None, Value]], edit: Rewriter, launch: Launch
) -> None:
    """Gives each chain of matmuls from `first` to `last` an accumulator, which with its start makes up its result."""
    launch.handoffs.append(ring := Ring(MULTIPLY, (COMPUTE,)))
    edit.insert_before(first, Acquire(ring, location=first.location))
    loop = (last.axis, last.split) if isinstance(last, Loop) and _may_be_empty(last) else None
    additions = Builder([], last.location)
    edit.insert_after(last, commit := Commit(ring, location=last.location))
    with edit.after(_last_idle(commit, [result for *_, result in ends], edit)) as after:
        after.effect(Receive(ring))
        for chain, start, result in ends:
            ring.accumulators.append(held := TmemAccumulator(tiling := chain[0].tiling, ring.slot_size))
            ring.slot_size += tiling.count(tiling.rows) * tiling.columns.size
            if start is None or is_zero(edit.definitions.get(start)):
                after.add(TmemLoad(ring, held, loop), [], result)
            else:
                additions.add(Map("add"), [start, after.add(TmemLoad(ring, held, loop), [], replace(result))], result)
        after.effect(Release(ring, COMPUTE))
        after.ops += additions.ops
    for (chain, *_), held in zip(ends, ring.accumulators, strict=True):
        for mma in chain:
            with edit.before(mma) as build:
                build.effect(TmemMma(mma.tiling, ring=ring, accumulator=held), mma.multiplied)
            edit.erase(mma)


def _last_idle(commit: Commit, results: list[Value], edit: Rewriter) -> Op:
    """The last operation of its stage that the threads can run without those results."""
    ops = edit.parents[commit].ops
    at = ops.index(commit)
    last: Op = commit
    lag = own = next((op.lag for op in reversed(ops[:at]) if isinstance(op, Stage)), 0)
    for op in ops[at + 1 :]:
        if op.blocks or any(value in op.operands for value in results):
            break
        lag = op.lag if isinstance(op, Stage) else lag
        last = op if lag == own else last
    return last


def _may_be_empty(loop: Loop) -> bool:
    """An axis that a copy engine follows is as long as a tensor that isn't empty."""
    is_copied = any(Subscript(loop.axis) in op.index for op in loop.blocks[0].find(AsyncLoad))
    return loop.split > 1 or bool(loop.axis.bounds) or not is_copied


def _pass_operands(block: Block, edit: Rewriter, launch: Launch) -> None:
    """The tiles that a matmul, or a loop of them, is the first to need from the threads share a slot."""
    taken = {op: {x for mma in Block([op]).find(Mma) for x in mma.operands} for op in block.ops}
    for mma, operands in taken.items():
        if stores := [op for op in block.own(LocalStore) if op.result in operands and not op.ring]:
            launch.handoffs.append(ring := Ring(COMPUTE, (MULTIPLY,), stores=stores))
            for store in stores:
                store.ring = ring
            last = [op for op in taken if any(store.result in taken[op] for store in stores)][-1]
            edit.insert_before(stores[0], Acquire(ring, location=mma.location))
            edit.insert_after(stores[-1], *(kind(ring, location=mma.location) for kind in (Commit, Receive)))
            edit.insert_after(last, Release(ring, MULTIPLY, location=last.location))


def _allot_columns(launch: Launch, plan: Plan) -> None:
    """Accumulators come first, with two slots to a ring where they fit, and then scales, which a block copies once."""
    target, memory, widths = plan.target, launch.memory, dict[Value, int]()
    for block in launch.body.blocks():
        copied: set[Value] = set()
        for mma in block.own(TmemMma):
            scales = mma.operands[2:]
            widths |= {x: 4 * math.prod(mma.tiling.scale_chunks(mma.tiling.side(i))) for i, x in enumerate(scales)}
            mma.copies_scales = tuple(x not in copied for x in scales)
            copied.update(scales)
    rings, end = [ring for ring in launch.handoffs if ring.accumulators], 0
    spare = target.tensor_columns - sum(widths.values()) - sum(ring.slot_size for ring in rings)
    if spare < 0:
        fact = f"Accumulators and scales need {target.tensor_columns - spare} columns of tensor memory; {target.name} "
        raise plan.refuse(fact + f"has {target.tensor_columns}.", "Use a smaller tile.")
    for ring in rings:
        ring.stages = 2 if ring.slot_size <= spare and launch.split_k == 1 else 1
        spare -= (ring.stages - 1) * ring.slot_size
    sizes: dict[Ring | Value, int] = {ring: ring.stages * ring.slot_size for ring in rings}
    for owner, size in (sizes | widths).items():
        memory.tensor[owner], end = Region(end, size), end + size
    memory.tensor_columns = max(_LEAST_COLUMNS, power_of_two(end))
