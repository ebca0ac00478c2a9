"""Walks a role's blocks, and lowers the operations that hold blocks or give names."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.analysis.default_layouts import relabelled
from tilewright.analysis.dependences import is_chain
from tilewright.analysis.known_ahead import invariant_scalars
from tilewright.core.dtypes import I32, register_type
from tilewright.core.index import (
    FALSE,
    TRUE,
    ZERO,
    Expr,
    Var,
    call,
    expr,
    less,
    maximum,
    select,
    substitute,
)
from tilewright.ir import ops, planned_ops
from tilewright.ir.launch import LOAD, REGISTER_MARGIN, SUBTILE_REGISTERS, Launch, Piece
from tilewright.ir.thread import If
from tilewright.ir.tile import Axis, Block, Op, Value
from tilewright.lowering import collectives, decoding, elementwise, mbarriers, moves, picks, scans, sorts
from tilewright.lowering.access import edges, global_memory, merges, shared_memory, shifted_loads
from tilewright.lowering.copy import STORERS, loader_of
from tilewright.lowering.listing import look_up
from tilewright.lowering.mma import sync, tcgen05, wgmma
from tilewright.lowering.ranking import look_up_rank, ranked_axis
from tilewright.lowering.rings import advance, channel_of, is_inside, name_slot, receive, slot, view
from tilewright.lowering.rotation import Rotation
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Lazy, Subtile, Tile
from tilewright.lowering.unrolling import lower_unrolled
from tilewright.lowering.writer import zero_of
from tilewright.targets.model import WARP_GROUP

_ORIGINS = "tile_origin", "Where the tiles of a work item start."
_PLACES = "tile_place", "A work item's place along each axis. One of them counts from the longest loop down."


def lower_block(thread: Thread, block: Block) -> None:
    place = thread.place
    with ExitStack() as rest:
        for op in block.ops:
            if not op.is_fused:
                with thread.write.at(op.location):
                    STATEMENTS.get(type(op), _compute_whole)(thread, op)
            if isinstance(op, planned_ops.ClusterReduce):
                rest.enter_context(thread.write.when(collectives.owns_sums(thread, op)))
            if isinstance(op, ops.Loop) and op.results and _is_cramped(thread.launch) and is_chain(op):
                # Or else ptxas computes the addresses of what follows before the first item, and spills them.
                lane = Var.like("lane", place.lane)
                thread.place = replace(place, lane=thread.write.declare(lane, call("opaque_lane", I32, place.lane)))
    thread.place = place


def _is_cramped(launch: Launch) -> bool:
    """Whether three groups of warps are short of registers, though the loaders have given up all they can."""
    is_traded = launch.warps > 2 * WARP_GROUP and all(role.is_one_lane or not role.loads for role in launch.roles)
    return is_traded and launch.registers + 2 * REGISTER_MARGIN > (launch.roles[0].registers or math.inf)


def _compute_whole(thread: Thread, op: Op) -> None:
    value, layout = op.result, op.result.register_layout.coarsen(op.result.constancy)
    name, whole = thread.name(value), Subtile(layout)
    if isinstance(op, planned_ops.LocalLoad):
        thread.tiles[value] = thread.compute(op, Subtile(value.register_layout), [])
    elif isinstance(op, ops.Constant | ops.Scalar) or (isinstance(op, ops.Load | planned_ops.TmemLoad) and value.axes):
        thread.tiles[value] = thread.compute(op, whole, thread.evaluate(op.operands, whole))
    elif not value.axes:
        number = thread.write.let(name, thread.compute(op, whole, thread.evaluate(op.operands, whole)).element({}))
        thread.tiles[value] = Lazy(value.dtype, lambda at: number)
    else:
        held = thread.registers(value, layout, name)
        is_plain = all(operand in thread.tiles for operand in op.operands)
        with thread.subtiles(layout, layout.registers if is_plain else SUBTILE_REGISTERS) as subtile:
            thread.fill(held, thread.compute(op, subtile, thread.evaluate(op.operands, subtile)), subtile)
        thread.tiles[value] = held


def _relabel(thread: Thread, op: ops.Relabel) -> None:
    (value,), layout = op.operands, op.operands[0].register_layout
    held = thread.hold(thread.tiles[value], Subtile(layout), thread.name(op.result))
    thread.tiles[op.result] = replace(held, layout=relabelled(layout, op.old, op.new))


def _bind(thread: Thread, op: ops.Bind) -> None:
    thread.write.bind(op.var, thread.scalar(op.operands[0]))


def _move_to(thread: Thread, op: ops.Grid, item: Expr) -> Expr:
    """Sets the origins of that work item, and returns whether there is one."""
    items, write, ranked = op.items, thread.write, ranked_axis(thread, op)
    item = write.let("item", item)
    values, found = {items.item: item}, dict[Axis, Var]()
    with write.routine(*(_PLACES if ranked else _ORIGINS)) as results:
        for var, value in items.steps:
            values[var] = write.declare(Var.like(var.name, var), substitute(value, values))
        for axis, tile in items.tiles.items():
            tile = substitute(tile, values)
            found[axis] = write.declare(Var(f"{axis}_place"), tile) if ranked else _start(thread, op, axis, tile)
        results += [found[axis] for axis in op.axes]
    if ranked:
        look_up_rank(thread, found[ranked])
        for axis, place in found.items():
            _start(thread, op, axis, place)
    return less(item, items.total)


def _start(thread: Thread, op: ops.Grid, axis: Axis, tile: Expr) -> Var:
    """Sets the origin of one of a grid's axes."""
    first = axis.start + tile * axis.size
    if axis is op.items.clustered:
        thread.periods[axis] = axis.size * thread.launch.cluster
        first = axis.start + tile * thread.periods[axis] + thread.place.rank * axis.size
    origin = thread.origins[axis] = Var(axis.name if axis.each else f"{axis}0", multiple=first.multiple or 1)
    return thread.write.declare(origin, first)


def lower_scalars(thread: Thread, outer: ops.Grid, item: Expr) -> None:
    """What an outer grid computes for one of its items, before the grid inside it."""
    for var, value in outer.items.sizes:
        thread.write.declare(var, value)
    _move_to(thread, outer, item)
    lower_block(thread, Block([op for op in outer.blocks[0].ops if not op.blocks]))


def _grid(thread: Thread, op: ops.Grid) -> None:
    items, launch, write = op.items, thread.launch, thread.write
    cluster = thread.place.block // launch.blocks_together
    for var, value in items.sizes:
        write.declare(var, value)

    clusters = launch.resident_clusters

    def move_to(item: Expr, ahead: Expr | int) -> Expr:
        return _move_to(thread, op, item + clusters * ahead)

    rotation = Rotation(thread, op, move_to)

    (body,) = op.blocks
    if launch.persistent and not body.find(ops.Loop, ops.Grid):  # an item is too short to hide its scalars' latency
        once = invariant_scalars(body, op.axes, launch.stored())
        lower_block(thread, Block(once))
        body = replace(body, ops=[inner for inner in body.ops if inner not in once])

    def run_item() -> None:
        global_memory.prefetch(thread, body, partial(move_to, items.item, 1))
        move_to(items.item, 0)
        rotation.start(items.item, body)
        lower_block(thread, body)

    if not launch.persistent:
        write.declare(items.item, cluster)
        run_item()
    elif body.find(ops.Grid):
        thread.next_item = thread.next_item or write.declare(Var("next_item"), cluster)
        visit, listed = Var("visit"), thread.place.listed
        stop = select(less(listed, 0), items.total, listed) if listed else items.total
        with write.loop(visit if listed else items.item, ZERO, stop):
            if listed:
                look_up(thread, visit, write.declare(items.item, visit), thread.next_item)
            run_item()
    elif following := thread.next_item:
        first, total = write.declare(Var("first_item"), following), write.let("items", items.total)
        stop = select(less(listed, 0), total, first + 1) if (listed := thread.place.listed) else total
        with write.loop(items.item, first, stop, clusters):
            run_item()
            write.assign(following, items.item + clusters)
        write.assign(following, following - total)
    else:
        rotation.begin(cluster)
        with write.loop(items.item, cluster, items.total, clusters):
            run_item()
        rotation.end()


def _carried(thread: Thread, value: Value, name: str) -> Held:
    return thread.registers(value, value.register_layout, name, zero_of(register_type(value.dtype)))


def _carried_name(thread: Thread, loop: Op, position: int) -> str:
    return loop.blocks[0].parameters[position].name or thread.name(loop.blocks[0].yields[position])


def _yield(thread: Thread, block: Block, targets: list[Held]) -> None:
    """Copies a block's results to their registers, as if all at once."""
    arrays, sources = [target.array for target in targets], []
    for value, target in zip(block.yields, targets, strict=True):
        tile = thread.tiles[value]
        if isinstance(tile, Held) and tile.array is not target.array and tile.array in arrays:
            tile = thread.hold(tile, Subtile(target.layout), "old")
        sources.append(tile)
    for tile, target in zip(sources, targets, strict=True):
        if not (isinstance(tile, Held) and tile.array is target.array):
            thread.fill(target, tile, Subtile(target.layout))


def _loop(thread: Thread, op: ops.Loop) -> None:
    axis, write, carried = op.axis, thread.write, []
    for i, (initial, result) in enumerate(zip(op.operands, op.results, strict=True)):
        parameters = [block.parameters[i] for block in op.blocks]
        carried.append(thread.take_over(initial, op, result.register_layout, _carried_name(thread, op, i)))
        thread.tiles |= dict.fromkeys([result, *parameters], carried[-1])
    assert op.split == 1 or not (op.pieces or op.is_reversed or op.unroll > 1), "these count from the first tile"
    first, last = thread.iterations(axis, op.split, op.pieces.count if op.pieces else None)
    for var, value in op.pieces.steps if op.pieces else ():
        write.declare(var, value)

    def move_to(iteration: Expr, ahead: Expr | int) -> Expr:
        tile = iteration + ahead if expr(ahead).low >= 0 else maximum(iteration + ahead, first)
        thread.origins[axis] = axis.start + (maximum(last - 1 - tile, 0) if op.is_reversed else tile) * axis.size
        return less(tile, last)

    def run(block: Block, iteration: Expr) -> None:
        move_to(iteration, 0)
        lower_block(thread, block)

    if op.unroll > 1:
        lower_unrolled(thread, op, last, run, partial(_yield, thread, op.blocks[0], carried))
        return
    rotation = Rotation(thread, op, move_to)
    rotation.begin(first)
    for block, piece in zip(op.blocks, op.pieces.ranges if op.pieces else [Piece(first, last, "")], strict=True):
        if piece.purpose:
            write.comment(piece.purpose)
        counter = Var(axis.name)
        with write.when(piece.only_if) if piece.only_if else write.loop(counter, piece.start, piece.stop):
            iteration = thread.iteration[axis] = piece.start if piece.only_if else counter
            if thread.target.hoists_addresses:
                write.do("keep_in_loop", thread.place.lane)
            global_memory.prefetch(thread, block, partial(move_to, iteration, 1))
            move_to(iteration, 0)
            rotation.start(iteration, block)
            lower_block(thread, block)
            rotation.finish(block)
            _yield(thread, block, carried)
    rotation.end()


def _stage(thread: Thread, op: planned_ops.Stage) -> None:
    thread.origins[op.axis] = op.axis.start + (thread.iteration[op.axis] - op.lag) * op.axis.size


def _unset(thread: Thread, op: planned_ops.Unset) -> None:
    loops = (user for user in thread.users[op.result] if isinstance(user, ops.Loop))
    name = next((_carried_name(thread, loop, loop.operands.index(op.result)) for loop in loops), "carried")
    thread.tiles[op.result] = _carried(thread, op.result, name)


def _branch(thread: Thread, op: Op) -> None:
    results = [_carried(thread, result, thread.name(result)) for result in op.results]
    branch = If(thread.scalar(op.operands[0]), [], location=op.location)
    for block, body in zip(op.blocks, (branch.body, branch.otherwise), strict=True):
        with thread.write.into(body):
            lower_block(thread, block)
            _yield(thread, block, results)
    thread.write.body.append(branch)
    thread.tiles |= dict(zip(op.results, results, strict=True))


def _async_load(thread: Thread, op: planned_ops.AsyncLoad) -> None:
    """Each side's part in a channel. A rotated loop has requested and awaited its own."""
    ring, sides, channel = op.ring, thread.consuming(op.ring), channel_of(op)
    if not thread.launch.is_specialized:
        receive(thread, [op], thread.slots[ring])
    elif channel and sides:
        place = slot(thread, ring, thread.cursors[ring, sides[0]].stage)
        loader_of(channel).wait(thread, channel, place, 0)
        receive(thread, channel, place)
    elif channel:
        place = name_slot(thread, ring, slot(thread, ring, thread.cursors[ring, LOAD].stage))
        loader_of(channel).issue(thread, channel, place, lambda load: TRUE)
        advance(thread, ring, LOAD)


def _store(thread: Thread, op: ops.Store) -> None:
    from_registers = merges.merge if op.merge else global_memory.store
    if not op.staging or (inside := is_inside(thread, op)) == FALSE:
        from_registers(thread, op)
        return
    with thread.write.when(inside):
        STORERS[type(op.staging.box.engine)].store(thread, op, op.staging)
    if inside != TRUE:
        with thread.write.otherwise():
            from_registers(thread, op)


def _mma(thread: Thread, op: planned_ops.Mma) -> None:
    (wgmma if op.tiling.instruction.unit.is_asynchronous else sync).multiply(thread, op)


# Each operation is lowered by an entry of one of these. A computation gives any subtile of its result.
COMPUTATIONS: dict[type[Op], Callable[[Thread, Any, Subtile, list[Tile]], Tile]] = {
    ops.Constant: elementwise.constant,
    ops.Scalar: elementwise.scalar,
    ops.Index: elementwise.index,
    planned_ops.First: elementwise.first,
    planned_ops.DotCodes: decoding.dot_codes,
    **dict.fromkeys((ops.Map, ops.GlobalScale, ops.InRange, planned_ops.Mask), elementwise.apply),
    planned_ops.Intrinsic: elementwise.intrinsic,
    ops.Cast: elementwise.cast,
    ops.Reinterpret: elementwise.reinterpret,
    planned_ops.ZeroOutside: elementwise.zero_outside,
    planned_ops.Origin: elementwise.origin,
    ops.StochasticRound: elementwise.stochastic_round,
    planned_ops.Decode: decoding.decode,
    ops.Load: shifted_loads.load,
    planned_ops.LocalLoad: shared_memory.local_load,
    planned_ops.TmemLoad: tcgen05.load,
}
STATEMENTS: dict[type[Op], Callable[[Thread, Any], None]] = {
    ops.Grid: _grid,
    ops.Loop: _loop,
    planned_ops.Stage: _stage,
    planned_ops.Unset: _unset,
    ops.Branch: _branch,
    ops.Bind: _bind,
    ops.Pick: picks.pick,
    ops.Relabel: _relabel,
    ops.Slice: moves.take_slice,
    ops.Gather: moves.gather,
    planned_ops.PrefixSum: scans.prefix_sum,
    planned_ops.SortKeys: sorts.sort_keys,
    ops.Store: _store,
    planned_ops.Tally: merges.tally,
    planned_ops.Tallied: merges.tallied,
    planned_ops.Barrier: global_memory.barrier,
    planned_ops.AsyncLoad: _async_load,
    planned_ops.View: view,
    planned_ops.ClearEdge: edges.clear_edge,
    planned_ops.Acquire: mbarriers.acquire,
    planned_ops.Commit: mbarriers.commit,
    planned_ops.Receive: mbarriers.receive,
    planned_ops.Release: mbarriers.release,
    planned_ops.Keep: mbarriers.keep,
    planned_ops.ReleaseKept: mbarriers.release_kept,
    planned_ops.Turn: mbarriers.turn,
    planned_ops.Await: wgmma.await_results,
    planned_ops.LocalStore: shared_memory.local_store,
    planned_ops.Mma: _mma,
    planned_ops.TmemMma: tcgen05.multiply,
    ops.Reduce: collectives.reduce,
    ops.BlockMax: collectives.reduce,
    planned_ops.CrossThreadReduce: collectives.cross_thread_reduce,
    planned_ops.ClusterReduce: collectives.cluster_reduce,
}
