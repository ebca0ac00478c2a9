"""Shares loops among `split_k` blocks by way of workspaces, unless a cluster can do that.

    grid m                            grid part, m                          grid m
        top = loop n ...     becomes      top = a part of loop n      and       top = max(load parts[:, m])
        the rest                          store parts[part, m]                  the rest

The second launch joins the parts in a fixed order, and no block waits for another. If the rest has a loop, it is split
in turn. One that carries nothing needs no further launch.

The rest may need all of a whole axis in one block. Where that axis's parts are too much for one, a launch in between
deals it to many, and gathers the parts into one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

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

_MOST_JOINED = 2**15  # elements that one block joins: 32 for each thread of the largest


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


class _Saved(NamedTuple):
    """The parts of one carried value."""

    workspace: Tensor
    order: list[int]  # of its dimensions after the first, among the grids' axes and then the value's


class _Copy:
    """The kernel's body in one of the launches, and its loop."""

    def __init__(self, body: Block, position: int) -> None:
        self.body, self.grid = body, body.find(Grid)[-1]
        self.axes = [axis for op in body.find(Grid) for axis in op.axes]
        self.inner = {op.contiguous_axis for op in body.find(Access)}
        loop = self.grid.blocks[0].ops[position]
        assert isinstance(loop, Loop)
        joins = find_joins(loop, body.definitions())
        assert joins
        self.loop, self.joins = loop, joins

    def end_at_loop(self) -> None:
        (block,) = self.grid.blocks
        del block.ops[(at := block.ops.index(self.loop)) + 1 :]
        Rewriter(self.body).erase(*Block(block.ops[:at]).find(Store))

    def save(self, values: list[Value], part: Axis, name: str, plan: Plan) -> Iterator[_Saved]:
        after, dealt = Builder(self.grid.blocks[0].ops, self.loop.location), self.body.find(Grid)
        for value, result in zip(values, self.loop.results, strict=True):
            axes = [*(x for x in self.axes if x.each), *sorted(result.axes, key=self.inner.__contains__)]
            dtype = I32 if value.dtype == BOOL else value.dtype
            workspace = plan.workspace(f"{value.name or 'sum'}_{name}", dtype, [x.extent for x in (part, *axes)])
            stores = Builder([], self.loop.location)
            stores.effect(Store(*_indexed(workspace, [part, *axes])), [stores.cast(value, dtype)])
            others = [x for grid in dealt for x in grid.axes if x not in (part, *axes)]
            _only_if(_are_first(others, after), stores.ops, after)
            yield _Saved(workspace, [[*self.axes, *result.axes].index(x) for x in axes])

    def join(self, saved: list[_Saved], parts: int, starts: list[Value]) -> list[Value]:
        """In place of the loop."""
        every, loaded = Axis("parts", expr(parts), whole=True, size=power_of_two(parts)), list[Value]()
        with (edit := Rewriter(self.body)).before(self.loop) as build:
            for (workspace, order), result in zip(saved, self.loop.results, strict=True):
                axes = [every, *([*self.axes, *result.axes][i] for i in order)]
                tile = Value(workspace.data.dtype, tuple(x for x in axes if not x.each), result.name)
                loaded.append(build.add(Load(*_indexed(workspace, axes)), [], tile))
            joined = _joined(self.joins, starts, loaded, [x.dtype for x in self.loop.results], build)
        for result, value in zip(self.loop.results, joined, strict=True):
            edit.replace_uses(result, value)
            value.name = result.name
        edit.erase(self.loop)
        return joined

    def deal_whole_axes(self) -> None:
        """Those of the largest carried value become the grid's."""
        largest = max(self.loop.results, key=_whole_elements)
        dealt = {x: Axis(x.name, x.extent, size=x.size) for x in largest.axes if x.whole}
        self.grid.axes = (*self.grid.axes, *dealt.values())
        self.inner |= {new for old, new in dealt.items() if old in self.inner}
        for value in self.loop.results:
            value.axes = tuple(dealt.get(x, x) for x in value.axes)


def _whole_elements(value: Value) -> int:
    return math.prod(axis.size for axis in value.axes if axis.whole)


def _split_fold(loop: Loop, parts: int, launch: Launch, plan: Plan) -> Launch:
    """Leaves the loop in this launch, and returns a new one that has the rest."""

    def sequel(verb: str, body: Block) -> Launch:
        remove_dead(body)
        number = sum(other.name.startswith(f"{verb}_") for other in plan.launches)
        name = f"{verb}_{loop.axis}" + f"_{number + 1}" * bool(number)
        plan.launches.append(Launch(name, body, launch.warps, launch.is_specialized))
        return plan.launches[-1]

    at = launch.body.find(Grid)[-1].blocks[0].ops.index(loop)
    first, rest = _Copy(launch.body, at), _Copy(clone(launch.body), at)
    first.end_at_loop()
    _start_afresh(loop, first.joins, Rewriter(launch.body))
    saved = list(first.save(loop.results, _deal([loop], parts, first.grid, plan), "parts", plan))
    remove_dead(launch.body)
    if power_of_two(parts) * max(map(_whole_elements, rest.loop.results)) > _MOST_JOINED:
        copy = _Copy(clone(rest.body), at)
        copy.end_at_loop()
        copy.deal_whole_axes()
        joined, parts = copy.join(saved, parts, []), 1
        saved = list(copy.save(joined, _deal([], 1, copy.grid, plan), "joined", plan))
        fit_joining_tiles(sequel("gather", copy.body), plan.target)
    rest.join(saved, parts, rest.loop.operands)
    return sequel("join", rest.body)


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


def _joined(
    joins: list[Join], starts: list[Value], parts: list[Value], dtypes: list[DType], build: Builder
) -> list[Value]:
    """With no `starts`, the results can serve as one part."""
    every = parts[0].axes[0]

    def fold(function: str, tile: Value, dtype: DType) -> Value:
        """Bools are joined as integers."""
        return build.cast(build.reduce(tile, every, function), dtype)

    found: dict[int, Value] = {}
    for i, join in enumerate(joins):
        if isinstance(join, Folded | Extremum):
            others = fold(join.function, parts[i], dtypes[i])
            found[i] = build.map(join.function, starts[i], others) if starts else others
    for i, join in enumerate(joins):
        if isinstance(join, Weighted):
            top = _above_nothing(found[join.extremum], build)
            *first, others = (
                build.map("mul", x[i], _decay(join, x[join.extremum], top, build)) for x in (starts, parts) if x
            )
            others = fold("add", others, others.dtype)
            found[i] = build.map("add", *first, others) if first else others
        elif isinstance(join, Chosen):  # by the first part that reaches the extremum, which may have kept its start
            is_best, number = build.map("eq", parts[join.extremum], found[join.extremum]), build.index(every)
            winner = fold("min", build.map("select", is_best, number, neutral("min", I32)), I32)
            nothing = build.constant(neutral("max", parts[i].dtype), parts[i].dtype)
            chosen = build.map("select", build.map("eq", number, winner), parts[i], nothing)
            found[i] = fold("max", chosen, dtypes[i])
    return [found[i] for i in range(len(joins))]


def _decay(join: Weighted, old: Value, new: Value, build: Builder) -> Value:
    return build.map(join.power, build.scale(build.map("sub", old, new), filter(None, [join.factor])))
