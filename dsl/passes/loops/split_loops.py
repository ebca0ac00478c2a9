"""Shares loops among `split_k` blocks by way of workspaces, unless a cluster can do that.

    grid m                            grid part, m                          grid m
        top = loop n ...     becomes      top = a part of loop n      and       top = max(load parts[:, m])
        the rest                          store parts[part, m]                  the rest

The second launch joins the parts in a fixed order, and no block waits for another. If the rest has a loop, it is split
in turn. One that carries nothing needs no further launch.
"""

import math

from tilewright.analysis.joins import Chosen, Extremum, Folded, Join, Weighted, find_joins
from tilewright.analysis.matmuls import find_matmuls
from tilewright.analysis.splits import can_split, fit_joining_tiles, fits_cluster, outer_loops, summing_loop
from tilewright.core.dtypes import BOOL, I32, DType
from tilewright.core.index import expr
from tilewright.core.integers import power_of_two
from tilewright.ir.functions import neutral
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Branch, Dot, Grid, Load, Loop, Map, Store
from tilewright.ir.planned_ops import Origin
from tilewright.ir.rewrite import Builder, Rewriter, clone, remove_dead
from tilewright.ir.tensors import Plane, Tensor
from tilewright.ir.tile import Axis, Block, Op, Subscript, Value
from tilewright.passes.plan import Plan


def split_loops(launch: Launch, plan: Plan) -> None:
    if (parts := launch.split_k) == 1:
        return
    is_matrix = all(matmul.is_matrix for matmul in find_matmuls(launch, plan.target))
    if launch.cluster == 1 and fits_cluster(plan.target, parts) and is_matrix and summing_loop(launch.body):
        return
    if not _splittable(launch):
        raise plan.refuse(
            f"split_k={parts} needs a loop whose carried values only gather sums, extremes or a softmax, and whose "
            "iterations store apart. No loop may have bounds for each row, and no argument be a list.",
            "Use split_k=1.",
        )
    launch.split_k = 1
    while loop := next((loop for loop in _splittable(launch) if loop.results), None):
        launch = _split_fold(loop, parts, launch, plan)
    if loops := _splittable(launch):
        _split_stores(loops, parts, launch, plan)
    elif not launch.body.find(Dot, Loop, Origin):
        fit_joining_tiles(launch, plan.target)


def _splittable(launch: Launch) -> list[Loop]:
    return [loop for loop in outer_loops(launch.body) if can_split(loop, launch.body)]


def _deal(loops: list[Loop], parts: int, grid: Grid, plan: Plan) -> Axis:
    part = Axis("part", expr(parts), each=True)
    grid.axes = (part, *grid.axes)
    for loop in loops:
        loop.part = part
        plan.note(loop, f"{parts} blocks share the loop over {loop.axis}")
    return part


def _only_if(test: Value | None, ops: list[Op], build: Builder) -> None:
    if test:
        build.effect(Branch(blocks=[Block(ops), Block()]), [test])
    else:
        build.ops += ops


def _are_first(axes: list[Axis], build: Builder) -> Value | None:
    """Whether this is the first tile along all of those."""
    test = None
    for axis in axes:
        own = build.map("eq", build.origin(axis), build.scalar(axis.start) if axis.bounds else 0)
        test = build.map("and", test, own) if test else own
    return test


def _split_stores(loops: list[Loop], parts: int, launch: Launch, plan: Plan) -> None:
    """The first part also makes the stores outside those loops."""
    part = _deal(loops, parts, launch.body.find(Grid)[-1], plan)
    inside, edit = {op for loop in loops for op in loop.walk()}, Rewriter(launch.body)
    for store in (op for op in launch.body.find(Store) if op not in inside):
        with edit.before(store) as build:
            _only_if(_are_first([part], build), [store.copy(store.operands, [])], build)
        edit.erase(store)


def _split_fold(loop: Loop, parts: int, launch: Launch, plan: Plan) -> Launch:
    """Leaves the loop in this launch, and returns a new one that has the rest."""
    grid, rest = launch.body.find(Grid)[-1], clone(launch.body)
    (block,), later = grid.blocks, rest.find(Grid)[-1]
    twin = later.blocks[0].ops[at := block.ops.index(loop)]
    joins = find_joins(loop, launch.body.definitions())
    assert joins
    assert isinstance(twin, Loop)
    twin_joins = find_joins(twin, rest.definitions())
    assert twin_joins

    inner = {op.contiguous_axis for op in launch.body.find(Access)}
    own_axes, later_axes = ([x for op in body.find(Grid) for x in op.axes] for body in (launch.body, rest))
    del block.ops[at + 1 :]
    Rewriter(launch.body).erase(*Block(block.ops[:at]).find(Store))
    _start_afresh(loop, joins, Rewriter(launch.body))
    part, after = _deal([loop], parts, grid, plan), Builder(block.ops, loop.location)
    every, loaded = Axis("parts", expr(parts), whole=True, size=power_of_two(parts)), list[Value]()
    with (edit := Rewriter(rest)).before(twin) as build:
        for value, other in zip(loop.results, twin.results, strict=True):
            names = dict(zip((*own_axes, *value.axes), (*later_axes, *other.axes), strict=True))
            axes = [*(x for x in own_axes if x.each), *sorted(value.axes, key=inner.__contains__)]
            dtype = I32 if value.dtype == BOOL else value.dtype
            workspace = plan.workspace(f"{value.name or 'sum'}_parts", dtype, [x.extent for x in (part, *axes)])
            stores = Builder([], loop.location)
            stores.effect(Store(*_indexed(workspace, [part, *axes])), [stores.cast(value, dtype)])
            _only_if(_are_first([x for x in own_axes if x not in axes], after), stores.ops, after)
            tile = Value(dtype, (every, *(names[x] for x in axes if not x.each)), value.name)
            loaded.append(build.add(Load(*_indexed(workspace, [every, *map(names.__getitem__, axes)])), [], tile))
        joined = _joined(twin_joins, twin.operands, loaded, every, build)
    for result, value in zip(twin.results, joined, strict=True):
        edit.replace_uses(result, value)
        value.name = result.name
    edit.erase(twin)
    for body in launch.body, rest:
        remove_dead(body)
    number = sum(other.name.startswith("join_") for other in plan.launches)
    sequel = Launch(f"join_{loop.axis}" + f"_{number + 1}" * bool(number), rest, launch.warps, launch.is_specialized)
    plan.launches.append(sequel)
    return sequel


def _indexed(workspace: Tensor, axes: list[Axis]) -> tuple[Tensor, tuple[Subscript, ...], Plane]:
    return workspace, tuple(map(Subscript, axes)), workspace.data


def _start_afresh(loop: Loop, joins: list[Join], edit: Rewriter) -> None:
    """An extremum starts where it did. A part may meet nothing above -inf, and its weights must then be zero."""
    (body,), starts = loop.blocks, list(loop.operands)
    with edit.before(loop) as build:
        for i, (join, start) in enumerate(zip(joins, starts, strict=True)):
            if isinstance(join, Folded | Weighted):
                function = join.function if isinstance(join, Folded) else "add"
                starts[i] = build.constant(neutral(function, start.dtype), start.dtype, start.axes)
    edit.set_operands(loop, starts)
    for new in dict.fromkeys(body.yields[join.extremum] for join in joins if isinstance(join, Weighted)):
        users = [op for op in edit.users[new] if isinstance(op, Map) and op.function in ("sub", "mul")]
        with edit.after(edit.definitions[new]) as build:
            shift = _above_nothing(new, build)
        for op in users:
            edit.set_operands(op, [shift if x is new else x for x in op.operands])


def _above_nothing(top: Value, build: Builder) -> Value:
    return build.map("select", build.map("eq", top, -math.inf), 0.0, top)


def _joined(joins: list[Join], starts: list[Value], parts: list[Value], every: Axis, build: Builder) -> list[Value]:
    def fold(function: str, tile: Value, dtype: DType) -> Value:
        """Bools are joined as integers."""
        return build.cast(build.reduce(tile, every, function), dtype)

    found: dict[int, Value] = {}
    for i, join in enumerate(joins):
        if isinstance(join, Folded | Extremum):
            found[i] = build.map(join.function, starts[i], fold(join.function, parts[i], starts[i].dtype))
    for i, join in enumerate(joins):
        if isinstance(join, Weighted):
            top = _above_nothing(found[join.extremum], build)
            first, others = (
                build.map("mul", x[i], _decay(join, x[join.extremum], top, build)) for x in (starts, parts)
            )
            found[i] = build.map("add", first, fold("add", others, others.dtype))
        elif isinstance(join, Chosen):  # by the first part that reaches the extremum, which may have kept its start
            is_best, number = build.map("eq", parts[join.extremum], found[join.extremum]), build.index(every)
            winner = fold("min", build.map("select", is_best, number, neutral("min", I32)), I32)
            nothing = build.constant(neutral("max", parts[i].dtype), parts[i].dtype)
            chosen = build.map("select", build.map("eq", number, winner), parts[i], nothing)
            found[i] = fold("max", chosen, starts[i].dtype)
    return [found[i] for i in range(len(joins))]


def _decay(join: Weighted, old: Value, new: Value, build: Builder) -> Value:
    return build.map(join.power, build.scale(build.map("sub", old, new), filter(None, [join.factor])))
