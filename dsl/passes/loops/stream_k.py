"""Splits the loops of only a matmul's last, partial wave of tiles, as `ir/streams.py` deals them.

    grid m, n                       grid item, m, n                                 grid m, n
        acc = loop k     becomes        acc = the item's part of loop k     and         if the tile was cut:
        the rest                        if the tile is whole: the rest                      acc = the sum of its parts
                                        else: store acc in a workspace                      the rest

The second launch adds the parts in a fixed order, and no block waits for another.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tilewright.analysis.matmuls import find_matmuls
from tilewright.analysis.splits import fit_joining_tiles, streamed_loop
from tilewright.core.index import ZERO, Expr, Var, ceil_div, expr, less, maximum, minimum, select
from tilewright.core.integers import power_of_two
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Bind, Branch, Grid, Load, Loop, Store
from tilewright.ir.rewrite import Builder, Rewriter, clone, remove_dead
from tilewright.ir.streams import Stream
from tilewright.ir.tensors import MAX_EXTENT, Tensor
from tilewright.ir.tile import Axis, Block, Subscript, Value
from tilewright.passes.plan import Plan


class _Parts(NamedTuple):
    """A sum's workspace. Its dimensions are the part, the cut tile, and those of the sum's axes in `order`."""

    workspace: Tensor
    order: list[int]

    def subscripts(self, part: Axis | None, axes: Sequence[Axis], corners: dict[Axis, Expr]) -> tuple[Subscript, ...]:
        """For the matmul's tile that starts at `corners`."""
        within = (Subscript(axes[d], 0 - corners.get(axes[d], ZERO)) for d in self.order)
        return Subscript(part), Subscript(None), *within


def stream_k(launch: Launch, plan: Plan) -> None:
    if (blocks := plan.schedule.stream_k or 1) == 1:
        return
    loop, is_matrix = streamed_loop(launch.body), all(x.is_matrix for x in find_matmuls(launch, plan.target))
    if not (loop and is_matrix and launch.cluster == 1):
        fact = f"stream_k={blocks} needs one grid, whose one loop only sums matmuls from zero, and no cluster."
        raise plan.refuse(f"{fact} The code around that loop must be elementwise.", "Leave it out.")
    stream = Stream.of(launch.body.ops[0].named_axes, blocks, launch.split_k)
    inner, sums = {op.contiguous_axis for op in launch.body.find(Access)}, []
    for value in loop.results:
        order = sorted(range(len(value.axes)), key=lambda d: value.axes[d] in inner)
        extents = [expr(stream.parts), maximum(stream.cut_tiles, 1), *(expr(value.axes[d].size) for d in order)]
        sums.append(_Parts(plan.workspace(f"{value.name or 'sum'}_parts", value.dtype, extents), order))
    sequel = Launch(f"join_{loop.axis}", clone(launch.body), launch.warps, launch.is_specialized)
    _leave_parts(loop, launch.body, stream, sums)
    _join_parts(sequel, stream, sums, plan)
    launch.stream, launch.split_k = stream, 1
    plan.launches.append(sequel)
    plan.note(loop, f"after the whole waves of {blocks} tiles, {stream.parts} blocks share each loop over {loop.axis}")


def _bind(build: Builder, name: str, value: Expr | Value, multiple: int = 1) -> Var:
    var = Var(name, high=MAX_EXTENT, multiple=multiple)
    build.effect(Bind(var), [value if isinstance(value, Value) else build.scalar(value)])
    return var


def _leave_parts(loop: Loop, body: Block, stream: Stream, sums: list[_Parts]) -> None:
    (grid,) = body.find(Grid)
    (block,), item = grid.blocks, Axis("item", stream.items, each=True)
    before, stores, after = (Builder([], loop.location) for _ in range(3))
    is_whole, tile, part = stream.locate(_bind(before, "item", before.index(item)), partial(_bind, before))
    count = ceil_div(loop.axis.extent, loop.axis.size)
    share = _bind(before, "share", select(is_whole, count, ceil_div(count, stream.parts)))
    first = _bind(before, f"{loop.axis}_first", minimum(part * share, count))
    loop.share = first, _bind(before, f"{loop.axis}_last", minimum(first + share, count))
    corners: dict[Axis, Expr] = {x: _bind(before, f"{x}_start", before.origin(x), x.size) for x in grid.axes}
    for value, parts in zip(loop.results, sums, strict=True):
        store = Store(parts.workspace, parts.subscripts(None, value.axes, corners), parts.workspace.data)
        stores.effect(store, [value, stores.scalar(part), stores.scalar(tile - stream.whole_tiles)])
    at = block.ops.index(loop) + 1
    after.effect(Branch(blocks=[Block(block.ops[at:]), Block(stores.ops)]), [after.scalar(is_whole)])
    block.ops, grid.axes = [*before.ops, *block.ops[:at], *after.ops], (item, *grid.axes)


def _join_parts(launch: Launch, stream: Stream, sums: list[_Parts], plan: Plan) -> None:
    """Its tiles are smaller, and each lies within one of the matmul's. It starts at the first row with a cut tile."""
    (grid,), (loop,) = launch.body.find(Grid), launch.body.find(Loop)
    (block,), sizes, edit = grid.blocks, {axis: axis.size for axis in grid.axes}, Rewriter(launch.body)
    before, tile, corners = Builder([], loop.location), ZERO, dict[Axis, Expr]()
    for axis, size in sizes.items():
        number = _bind(before, f"{axis}_start", before.origin(axis)) // size
        tile, corners[axis], axis.size = tile * ceil_div(axis.extent, size) + number, number * size, size & -size
    tile, whole = _bind(before, "tile", tile), _bind(before, "whole_tiles", stream.whole_tiles)
    every = Axis("parts", expr(stream.parts), whole=True, size=power_of_two(stream.parts))
    with edit.before(loop) as build:
        for value, parts in zip(loop.results, sums, strict=True):
            load = Load(parts.workspace, parts.subscripts(every, value.axes, corners), parts.workspace.data)
            loaded = build.add(load, [build.scalar(tile - whole)], Value(value.dtype, (every, *value.axes), value.name))
            edit.replace_uses(value, build.reduce(loaded, every, "add"))
    edit.erase(loop)
    before.effect(Branch(blocks=[Block(block.ops), Block()]), [before.scalar(less(whole - 1, tile))])
    block.ops = before.ops
    remove_dead(launch.body)
    fit_joining_tiles(launch, plan.target)
    outer, *others = grid.axes
    row = math.prod((ceil_div(axis.extent, sizes[axis]) for axis in others), start=expr(1))
    whole_rows = minimum(stream.whole_tiles // maximum(row, 1), outer.extent // sizes[outer])
    outer.bounds = whole_rows * sizes[outer], outer.extent
