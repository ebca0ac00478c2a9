"""Shares the tiles of a matmul's last, partial wave among `stream_k` blocks, as `ir/streams.py` deals them.

    grid m, n                       grid item, m, n                                 grid m, n
        acc = loop k     becomes        acc = the item's part of loop k     and         if the tile isn't whole:
        the rest                        if the tile is whole: the rest                      acc = the sum of its slots
                                        else: store acc in the item's slot                  the rest

The second launch adds a tile's slots in a fixed order, and no block waits for another.
"""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.analysis.matmuls import find_matmuls
from tilewright.analysis.splits import fit_joining_tiles, streamed_loop
from tilewright.core.index import ZERO, Expr, Var, ceil_div, expr, less, maximum, minimum
from tilewright.core.integers import power_of_two
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Bind, Branch, Grid, Load, Loop, Store
from tilewright.ir.rewrite import Builder, Rewriter, clone, remove_dead
from tilewright.ir.streams import Stream
from tilewright.ir.tensors import MAX_EXTENT, Tensor
from tilewright.ir.tile import Axis, Block, Subscript, Value
from tilewright.passes.plan import Plan

_Slots = tuple[Tensor, list[int]]  # a sum's workspace, and for each dimension but the first, which of the sum's axes


def stream_k(launch: Launch, plan: Plan) -> None:
    if (blocks := plan.schedule.stream_k or 1) == 1:
        return
    loop, is_matrix = streamed_loop(launch.body), all(x.is_matrix for x in find_matmuls(launch, plan.target))
    if not (loop and is_matrix and launch.cluster == 1 and launch.split_k > 1):
        raise plan.refuse(
            f"stream_k={blocks} needs one grid, whose one loop only sums matmuls from zero, with elementwise code "
            "around it. It takes no cluster, and a split_k of at least 2.",
            "Leave it out.",
        )
    stream = Stream.of(loop, launch.body, blocks, launch.split_k)
    inner = {op.contiguous_axis for op in launch.body.find(Access)}
    slots = []
    for value in loop.results:
        order = sorted(range(len(value.axes)), key=lambda d: value.axes[d] in inner)
        extents = [expr(2 * blocks), *(expr(value.axes[d].size) for d in order)]
        slots.append((plan.workspace(f"{value.name or 'sum'}_parts", value.dtype, extents), order))
    sequel = Launch(f"join_{loop.axis}", clone(launch.body), launch.warps, launch.is_specialized)
    _leave_parts(loop, launch.body, stream, slots)
    _join_parts(sequel, stream, slots, plan)
    launch.stream, launch.split_k = stream, 1
    plan.launches.append(sequel)
    plan.note(loop, f"{blocks} blocks share the loops over {loop.axis} of the last wave's tiles")


def _bind(build: Builder, name: str, value: Expr | Value, multiple: int = 1) -> Var:
    var = Var(name, high=MAX_EXTENT, multiple=multiple)
    build.effect(Bind(var), [value if isinstance(value, Value) else build.scalar(value)])
    return var


def _origin(axis: Axis, build: Builder, multiple: int = 1) -> Var:
    return _bind(build, f"{axis}_start", build.origin(axis), multiple)


def _index(axes: Sequence[Axis], order: list[int], corners: dict[Axis, Expr]) -> tuple[Subscript, ...]:
    """In a slot, which holds the tile that starts at `corners`."""
    return Subscript(None), *(Subscript(axes[d], 0 - corners.get(axes[d], ZERO)) for d in order)


def _leave_parts(loop: Loop, body: Block, stream: Stream, slots: list[_Slots]) -> None:
    (grid,) = body.find(Grid)
    (block,), before, item = grid.blocks, Builder([], loop.location), Axis("item", stream.items, each=True)
    piece, at = stream.piece(_origin(item, before), partial(_bind, before)), block.ops.index(loop)
    parts = Builder([], loop.location)
    corners: dict[Axis, Expr] = {axis: _origin(axis, before, axis.size) for axis in grid.axes if not axis.each}
    for value, (workspace, order) in zip(loop.results, slots, strict=True):
        store = Store(workspace, _index(value.axes, order, corners), workspace.data)
        parts.effect(store, [value, parts.scalar(piece.slot)])
    after, otherwise = Builder([], loop.location), Builder([], loop.location)
    otherwise.effect(Branch(blocks=[Block(parts.ops), Block()]), [otherwise.scalar(less(piece.first, piece.last))])
    after.effect(Branch(blocks=[Block(block.ops[at + 1 :]), Block(otherwise.ops)]), [after.scalar(piece.is_whole)])
    block.ops = [*before.ops, *block.ops[: at + 1], *after.ops]
    grid.axes, loop.piece = (item, *grid.axes), (piece.first, piece.last)


def _join_parts(launch: Launch, stream: Stream, slots: list[_Slots], plan: Plan) -> None:
    """Its tiles are smaller, and each lies within one of the matmul's."""
    (grid,), (loop,) = launch.body.find(Grid), launch.body.find(Loop)
    (block,), sizes, edit = grid.blocks, {axis: axis.size for axis in grid.axes}, Rewriter(launch.body)
    for axis in grid.axes:
        axis.size &= -axis.size
    before, tile, corners = Builder([], loop.location), ZERO, dict[Axis, Expr]()
    for axis, size in sizes.items():
        start = _origin(axis, before)
        corners[axis] = start // size * size
        tile = tile * ceil_div(axis.extent, size) + start // size
    tile = _bind(before, "tile", tile)
    every = Axis("parts", expr(stream.most_pieces), whole=True, size=power_of_two(stream.most_pieces))
    first, last = stream.slots(tile, partial(_bind, before))
    with edit.before(loop) as build:
        slot = build.map("add", build.index(every), build.scalar(first))
        slot = build.map("select", build.map("le", slot, build.scalar(last)), slot, -1)
        for value, (workspace, order) in zip(loop.results, slots, strict=True):
            load = Load(workspace, _index(value.axes, order, corners), workspace.data)
            parts = build.add(load, [slot], Value(value.dtype, (every, *value.axes), value.name))
            edit.replace_uses(value, build.reduce(parts, every, "add"))
    edit.erase(loop)
    before.effect(Branch(blocks=[Block(), Block(block.ops)]), [before.scalar(less(tile, stream.whole_tiles))])
    block.ops = before.ops
    remove_dead(launch.body)
    fit_joining_tiles(launch, plan.target)
    outer, *others = grid.axes
    row = math.prod((ceil_div(axis.extent, sizes[axis]) for axis in others), start=expr(1))
    whole_rows = minimum(stream.whole_tiles // maximum(row, 1), outer.extent // sizes[outer])
    outer.bounds = whole_rows * sizes[outer], outer.extent
