"""Maps work items to tiles, and decides whether a block takes one item or keeps taking more.

Items are numbered with the grid's last axis fastest. Around a matmul, they go down a band of tiles before moving
across, so that the blocks which run together, on one die if there are several, share operands in the cache. The blocks
of a cluster take neighbouring tiles along one axis. Where copies run ahead into the next item, or grids are nested,
blocks are persistent: item i goes to cluster i mod their number, counting on from one inner grid to the next.

Where a loop's length rises or falls along an axis, as under a causal mask, the longest items come first. So
they do where it is loaded for each index, which persistent blocks then rank. So that their
operands stay in the cache, that is within sections of two items a block. Persistent blocks can't take whatever is next,
so for them every second round is dealt backwards, and every second section too, counting from the last. That evens
their shares to within a hundredth or so.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tilewright.analysis.boxes import outermost
from tilewright.analysis.known_ahead import scalars_known_ahead
from tilewright.analysis.slopes import find_ranking, length_slope
from tilewright.core.index import Expr, Var, ceil_div, equal, expr, maximum, minimum, select
from tilewright.ir.launch import Launch, WorkItems
from tilewright.ir.ops import Bind, Grid, Load, Loop, Store
from tilewright.ir.planned_ops import AsyncLoad, Mma
from tilewright.ir.tile import Axis, Block
from tilewright.ir.tiling import parts
from tilewright.passes.plan import Plan

_BAND_ELEMENTS = 2048


def persist(launch: Launch, plan: Plan) -> None:
    grids = launch.body.find(Grid)
    has_loader = bool(launch.all_rings) and launch.is_specialized
    is_streamed = bool(grids[0].blocks[0].own(AsyncLoad))
    launch.persistent = len(grids) > 1 or ((has_loader or is_streamed) and launch.split_k == 1)
    if len(grids) == 2 and any(length_slope(grids[1], axis) for axis in grids[1].axes):
        _sink_axes(*grids)
    for grid in grids:
        grid.items = _items(grid, launch, plan, innermost=grid is grids[-1])
    if len(grids) == 2:
        scalars, known = [op for op in grids[0].blocks[0].ops if op is not grids[1]], scalars_known_ahead(launch)
        is_plain = all(
            isinstance(op, Bind) or (op.results and known >= {*op.results} and not op.blocks) for op in scalars
        )
        grids[0].items = replace(grids[0].items, is_listed=is_plain and bool(Block(scalars).own(Load)))


def _sink_axes(outer: Grid, inner: Grid) -> None:
    """Gives the inner grid the axes that choose none of its ranges, such as heads, so that it has more to even out."""
    needed = {axis for op in outer.blocks[0].ops if op is not inner for x in op.walk() for axis in x.named_axes}
    if needed.intersection(outer.axes):
        inner.axes = (*(axis for axis in outer.axes if axis not in needed), *inner.axes)
        outer.axes = tuple(axis for axis in outer.axes if axis in needed)


def _is_common(load: AsyncLoad, clustered: Axis, blocks: int) -> bool:
    """Whether the whole cluster wants this tile, and each block can copy an equal share of its rows to all."""
    box, axes = load.box, load.dimensions
    if len(load.index) < 2 or load.gathered or box.engine.warps:
        return False
    share = box.layout.dense_bytes // box.panels // blocks
    is_even = box.atoms[outermost(load, box)] % blocks == 0 and share % (8 * box.layout.swizzle) == 0
    return is_even and clustered not in axes.values()


def _shares_operands(clustered: Axis, launch: Launch) -> bool:
    """A common tile in each channel of a ring is also what keeps the blocks within a lap of each other."""
    # The last cluster may have a tile to spare, whose results only a store along that axis would clip.
    if any(clustered not in store.accessed_axes for store in launch.body.find(Store)):
        return False
    if any(loop.rows is clustered for loop in launch.body.find(Loop)):  # each tile has its own count of iterations
        return False
    if launch.pair:
        return clustered in parts(launch.body.find(Mma)[0].tiling.rows)
    rings = [{any(_is_common(x, clustered, launch.cluster) for x in own) for own in x.channels} for x in launch.rings]
    return {True} in rings and {False, True} not in rings


def _longest_first(
    item: Var,
    planes: Expr,
    tiles: Var,
    define: Callable[[str, Expr], Var],
    launch: Launch,
    plan: Plan,
    *,
    has_sections: bool,
) -> tuple[Var, Var]:
    """An item's number among those that are as long as it is, and how many lengths are longer."""
    blocks = launch.resident_clusters if launch.persistent else expr(plan.target.processors)
    if launch.persistent:
        lap, last = define("lap", item // blocks), define("last_lap", (planes * tiles - 1) // blocks)
        item = define("dealt", select(equal((lap + last) % 2, 0), item, (2 * lap + 1) * blocks - 1 - item))
    if not has_sections:
        longer = define("longer", item // planes)
        return define("plane", item - longer * planes), longer
    width = define("section_planes", (planes - 1) // maximum((planes * tiles + blocks) // (2 * blocks), 1) + 1)
    section = define("section", item // (width * tiles))
    own, place = define("own_planes", minimum(planes - section * width, width)), item - section * (width * tiles)
    if launch.persistent:
        is_forward = equal((section + define("last_section", (planes - 1) // width)) % 2, 0)
        place = select(is_forward, place, own * tiles - 1 - place)
    place = define("place", place)
    longer = define("longer", place // own)
    return define("plane", section * width + place - longer * own), longer


def _by_die(item: Var, total: Expr, dies: int, define: Callable[[str, Expr], Var]) -> Var:
    """Renumbers blocks so that each die has a run of neighbours. The first dies have one more, if some are over."""
    die = define("die", item % dies)
    return define("neighbour", die * (total // dies) + minimum(die, total % dies) + item // dies)


def _items(grid: Grid, launch: Launch, plan: Plan, *, innermost: bool) -> WorkItems:
    axes = grid.axes
    tiled = [axis for axis in axes if not axis.each][-2:]
    clustered = None
    if launch.cluster > 1 and innermost:
        # Along the smaller tile if it can be, so that the larger operand is the shared one.
        sides = [side for op in launch.body.find(Mma) for side in (op.tiling.rows, op.tiling.columns)]
        sizes_along = {axis: axis.size for axis in tiled} | {x: side.size for side in sides for x in parts(side)}
        options = (axis for axis in sorted(tiled, key=sizes_along.__getitem__) if _shares_operands(axis, launch))
        if not (clustered := next(options, None)):
            need = "an axis of every store, whose tiles share all bounds and an operand"
            remedy = "Leave out pair." if launch.pair else "Use cluster=1."
            raise plan.refuse(f"cluster={launch.cluster} needs {need}.", remedy)
        for load in launch.body.find(AsyncLoad) if not launch.pair else ():
            load.multicast = launch.cluster if _is_common(load, clustered, launch.cluster) else 1
    spans = {axis: axis.size * (launch.cluster if axis is clustered else 1) for axis in axes}
    counts = {axis: ceil_div(axis.stop - axis.start, spans[axis]) for axis in axes}
    steps: list[tuple[Var, Expr]] = []

    def define(name: str, value: Expr) -> Var:
        steps.append((Var(name, low=0), value))
        return steps[-1][0]

    item = Var("item")
    rest: Expr = item
    tiles: dict[Axis, Expr] = {}
    banded = len(tiled) == 2 and axes[-2:] == tuple(tiled) and bool(grid.blocks[0].find(Mma))
    sizes = {axis: Var(f"{axis}_tiles") for axis in axes}
    count, total = (math.prod(factors.values(), start=expr(1)) for factors in (counts, sizes))
    outer = list(axes)
    uneven = next(((axis, way) for axis in reversed(axes) if (way := length_slope(grid, axis))), None)
    is_alone = launch.persistent and launch.is_specialized and grid is launch.body.ops[0] and innermost
    # Where a tile's own rows make its loop long or short, that matters more. So do the operands that tiles share.
    ranking = find_ranking(grid, launch) if is_alone and len(tiled) < 2 and (not uneven or uneven[0].each) else None
    if launch.stream:
        items_axis, ranking = outer.pop(0), None  # it alone counts the items, and each says which tile it has
        count, total, tiles[items_axis] = counts[items_axis], sizes[items_axis], item
        rest = launch.stream.locate(item, define).tile
    elif uneven := (ranking.axis, -1) if ranking else uneven:
        outer.remove(uneven[0])
        planes = math.prod((sizes[axis] for axis in outer), start=expr(1))
        rest, longest = _longest_first(
            item, planes, sizes[uneven[0]], define, launch, plan, has_sections=uneven[0] is not axes[0]
        )
        tiles[uneven[0]] = define(f"{uneven[0]}_tile", sizes[uneven[0]] - 1 - longest) if uneven[1] > 0 else longest
    elif banded:
        *outer, down, across = axes
        dies = 1 if launch.persistent else plan.target.dies
        within = rest = _by_die(item, total, dies, define) if dies > 1 else item
        if outer:
            rest = define("plane", within // (sizes[down] * sizes[across]))
            within = define("place", within - rest * (sizes[down] * sizes[across]))
        if launch.split_k > 1:  # all items run at once
            tiles[across] = define("column", within // sizes[down])
            tiles[down] = define("row", within - tiles[across] * sizes[down])
        else:
            band = max(1, _BAND_ELEMENTS // math.isqrt(dies) // spans[down])
            first = define("band", within // (band * sizes[across]) * band)
            height = define("height", minimum(sizes[down] - first, band))
            within = define("within", within - first * sizes[across])
            tiles[across] = define("column", within // height)
            tiles[down] = define("row", first + within - tiles[across] * height)
    for axis in reversed(outer[1:]):
        below, rest = rest, define("rest", rest // sizes[axis])
        tiles[axis] = define(f"{axis}_tile", below - rest * sizes[axis])
    if outer:
        tiles[outer[0]] = rest
    defined = tuple((sizes[axis], counts[axis]) for axis in axes)
    return WorkItems(count, defined, total, item, tuple(steps), tiles, clustered, ranking)
