"""Gives loads to the copy engines: each to the first that can make it.

A load that feeds a matrix instruction, or lies in a loop with one, becomes an `AsyncLoad` and a `LocalLoad` from shared
memory. A kernel with no matmul may have its large loads copied too. Columns that an earlier copy has brought are a
`View` of that one.

A load may run ahead if nothing in the launch writes its tensor, and if its positions and the control flow around it
depend only on what can be computed ahead too.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.boxes import find_box, is_large, panelled, whole
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.known_ahead import known_ahead
from tilewright.analysis.matmuls import recipes
from tilewright.analysis.runs import Run, find_runs
from tilewright.analysis.vectors import coalesced, global_order, in_memory_order, transposing
from tilewright.core.index import ZERO, known
from tilewright.core.integers import cdiv
from tilewright.core.layouts import MAX_SWIZZLE, Layout
from tilewright.ir.hardware import GATHERED_IN_ROWS, NOT_CONTIGUOUS, ODD_ADDRESS, Box, CopyEngine
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Bind, Elementwise, Gathered, Load, Loop, Pick, Reduction, Relabel, Source, Store
from tilewright.ir.planned_ops import AsyncLoad, First, LocalLoad, Mma, View
from tilewright.ir.rewrite import Builder, Rewriter, copy_ops, remove_dead
from tilewright.ir.tile import Axis, Block, Op, Value, joined_axes
from tilewright.ir.tiling import Tiling, parted, parts, steps_of
from tilewright.passes.plan import Plan, Slow
from tilewright.targets.engines import LARGEST_BOX, MISALIGNED
from tilewright.targets.model import Target

_Uses = list[tuple[Tiling, Axis]]  # the matmuls that a tile feeds, each with the axis of its side


def copy_loads(launch: Launch, plan: Plan) -> None:
    edit, streamed = Rewriter(launch.body), _streamed(launch, plan)
    if not (wanted := {load: _Uses() for load in streamed} | _wanted(launch, plan, edit.definitions)):
        return
    blocked, recipe_of = _blocked_loads(launch, launch.body.ops[0] if streamed else None), recipes(launch)
    boxes, stand_ins = dict[Load, Box | str](), dict[Load, Load]()
    engines = [plan.target.engine] if streamed else plan.target.engines
    for block in launch.body.blocks():
        for load in (op for op in block.own(Load) if op in wanted):
            stand_ins[load] = _with_gathering(load, [op for x in load.positions if x.axes for op in recipe_of(x)])
            boxes[load] = blocked.get(load) or _box(stand_ins[load], wanted[load], engines, launch, plan.target)
        boxes |= dict.fromkeys(_crowded_out(block, boxes, wanted, launch, plan), "so many stages of it wouldn't fit")
    copies: dict[Load, AsyncLoad] = {}
    for load, box in boxes.items():
        if isinstance(box, str):
            is_slow = not streamed and (bool(wanted[load]) or len(load.result.axes) > 1)
            text = f"the threads load {load.plane} themselves, unpipelined: {box}"
            plan.note(load, text, slow=_kind(box, engines) if is_slow else None)
            continue
        own, recipe = stand_ins[load], [op for x in load.positions if x.axes for op in recipe_of(x)]
        copy = AsyncLoad(load.tensor, load.index, load.plane, box, load.order, load.window, gathered=own.gathered)
        tile = Value(load.plane.dtype, load.result.axes, load.plane.name, box.layout)
        earlier = (x for other, x in copies.items() if other.positions == load.positions and wanted[other])
        earlier = (x for x in earlier if edit.parents[x] is edit.parents[load] and not launch.pair)
        with edit.replacing(load) as build:
            if not any(_view(x, copy, tile, build) for x in earlier):
                build.add(copy, _own_positions(load, recipe, box, build), tile)
                copies[load] = copy
            build.effect(LocalLoad(), [tile])
    remove_dead(launch.body)


def _kind(obstacle: str, engines: Sequence[CopyEngine]) -> Slow:
    kinds = {ODD_ADDRESS.format(engine.chunks[-1]): Slow.MISALIGNED_LOAD for engine in engines}
    kinds |= {NOT_CONTIGUOUS: Slow.STRIDED_LOAD, GATHERED_IN_ROWS: Slow.GATHERED_LOAD}
    return kinds.get(obstacle, Slow.OTHER)


def _wanted(launch: Launch, plan: Plan, definitions: dict[Value, Op]) -> dict[Op, _Uses]:
    wanted = defaultdict[Op, _Uses](list)
    for mma in launch.body.find(Mma):
        for position, operand in enumerate(mma.multiplied):
            for load in _loads(operand, definitions):
                wanted[load].append((mma.tiling, mma.tiling.side(position)))
        for factor in (x for x in mma.added[1:] if mma.tiling.k in x.axes):
            for load in _loads(factor, definitions):
                wanted[load].append((mma.tiling, mma.tiling.k))
    if launch.pair:  # whose slots are the matrix unit's alone
        return wanted
    others = [definitions[op.operands[0]] for op in launch.body.find(First)]
    for loop in launch.body.find(Loop) if launch.is_specialized and plan.stages(launch) != 1 else ():
        (body,), graph = loop.blocks, Dependences(loop.blocks[0])
        indexing = graph.before(x for op in body.own(Access) for x in map(graph.definitions.get, op.positions) if x)
        loads = (op for op in body.own(Load) if op.result.axes and op not in indexing)
        others += [op for op in loads if body.own(Mma) and not op.plane.is_global_scale]
    return {op: _Uses() for op in others} | wanted


def _crowded_out(
    block: Block, boxes: dict[Load, Box | str], wanted: dict[Op, _Uses], launch: Launch, plan: Plan
) -> list[Load]:
    """Where a loop's tiles don't fit the schedule's stages, the loads that threads can best make themselves."""
    own = {op: box for op in block.own(Load) if isinstance(box := boxes.get(op), Box)}
    # Of one plane's tiles, all but the largest may be views.
    largest = {op.plane: box.layout.nbytes for op, box in sorted(own.items(), key=lambda x: x[1].layout.nbytes)}
    if block.own(Loop) or sum(largest.values()) * (plan.stages(launch) or 1) <= plan.target.shared_bytes:
        return []
    return [op for op, box in own.items() if not wanted[op] or box.engine.warps or box.positions]


def _with_gathering(load: Load, recipe: list[Op]) -> Load:
    """A copy of it for the engines to look at. Rows are adjacent where one position counts and the rest stay."""
    own, axes = load.copy(load.operands, load.results), joined_axes(load.positions)
    if len(axes) == 1:
        runs, dimensions = find_runs(recipe, axes[0]), (d for d, entry in enumerate(load.index) if not entry.axis)
        found = {d: runs.get(x, Run()) for d, x in zip(dimensions, load.positions, strict=True) if x.axes}
        counting = [d for d, run in found.items() if run.step]
        length = math.gcd(LARGEST_BOX, *(run.length for run in found.values())) if len(counting) == 1 else 1
        own.gathered = Gathered(axes[0], (counting or [*found])[-1], length)
    return own


def _own_positions(load: Load, recipe: list[Op], box: Box, build: Builder) -> list[Value]:
    """The threads that copy compute them for themselves, whenever they do."""
    values: dict[Value, Value] = {}
    for op in copy_ops((op for op in dict.fromkeys(recipe) if op.result.axes), values):
        op.is_fused, op.result.layout = True, box.positions
        build.ops.append(op)
    return [values.get(x, x) for x in load.positions]


def _view(whole: AsyncLoad, part: AsyncLoad, tile: Value, build: Builder) -> bool:
    """Makes `tile` a view, if `part` would copy whole panels of what `whole` does."""
    d, box = whole.plane.inner, whole.box
    if part.plane is not whole.plane or any(x != y for i, (x, y) in enumerate(zip(whole.index, part.index)) if i != d):
        return False
    outer, inner = whole.dimensions[d], part.dimensions[d]
    start = known((part.index[d].offset or ZERO) - (whole.index[d].offset or ZERO))
    is_inside = outer.whole and inner.whole and start is not None and 0 <= start <= outer.extent.low - inner.size
    if not (whole.index[d] == part.index[d] or (is_inside and inner.extent.low == inner.size)):
        return False
    panels, rest = divmod((start or 0) * tile.dtype.bits // 8, box.panel_bytes)
    is_alike = (box.engine, box.panel_bytes, whole.order) == (part.box.engine, part.box.panel_bytes, part.order)
    is_alike &= box.held == part.box.held or not box.engine.passes_registers
    is_alike &= all(box.layout.bits.along(x) == part.box.layout.bits.along(x) for x in tile.axes if x is not inner)
    is_clear = part.window in (None, whole.window) or (not whole.window and part.window.axis is not inner)
    if rest or not (is_alike and is_clear) or whole.tensor.scales or (panels and not box.engine.fixes_swizzle):
        return False
    whole.window = whole.window or part.window  # nothing can observe the rows outside it
    names = {axis: inner if axis is outer else axis for axis in whole.result.axes}
    tile.layout = replace(box.layout, bits=box.layout.bits.rename(names))
    build.add(View(panels * (box.layout.dense_bytes // box.panels)), [whole.result], tile)
    return True


def _loads(value: Value, definitions: dict[Value, Op]) -> list[Load]:
    """The loads of whole operand tiles from which `value` is computed in registers."""
    found, pending = dict[Op, None](), [value]
    while pending:
        op = definitions.get(pending.pop())
        if op and op not in found and len(op.results) == 1 and len(op.result.axes) >= 2:
            found[op] = None
            pending += op.operands if op.is_rematerializable and not isinstance(op, Load) else []
    return [op for op in found if isinstance(op, Load)]


def _streamed(launch: Launch, plan: Plan) -> list[Load]:
    """The loads of a kernel that turns matrices into matrices, where an engine moves both with no warp to spare."""
    engine = plan.target.engine
    if not engine.stores_for or launch.is_specialized or launch.body.find(Mma):
        return []
    loads = [op for op in launch.body.find(Load) if is_large(op)]
    nbytes = sum(math.prod(axis.size for axis in op.result.axes) * op.result.dtype.bits // 8 for op in loads)
    fits = nbytes * (plan.stages(launch) or engine.most_stages) <= plan.target.shared_bytes // 2
    return loads if fits and any(map(is_large, launch.body.find(Store))) else []


def _blocked_loads(launch: Launch, grid: Op | None) -> dict[Load, str]:
    """For each load that can't run ahead, why not. `grid` may be rotated as a loop is."""
    known, stored, blocked, recipe_of = known_ahead(launch), launch.stored(), {}, recipes(launch)
    for parent, block in ((op, block) for op in launch.body.walk() for block in op.blocks):
        # Without a role of their own, copies run ahead only within their own loop.
        inside = set(block.definitions())
        is_loop = isinstance(parent, Loop) or parent is grid
        for op in block.own(Load):
            own = [recipe_of(x) for x in op.positions if x.axes]
            steps = [op, *(x for recipe in own for x in recipe if x.result.axes)]
            scalars = [x for step in steps for x in step.operands if not x.axes]
            is_elementwise = all(
                isinstance(x, Load | Source | Elementwise) and len(x.result.axes) == 1 for x in steps[1:]
            )
            if op.tensor.storage in stored:
                blocked[op] = "the kernel also writes it"
            elif not (all(own) and known.issuperset(steps)):
                blocked[op] = "whether or where it is read depends on the kernel's own results"
            elif not is_elementwise:
                blocked[op] = "its positions aren't computed row by row"
            elif not launch.is_specialized and not is_loop:
                blocked[op] = "only a loop's own tiles are copied ahead"
            elif not launch.is_specialized and (block.find(Pick, Bind) or inside.intersection(scalars)):
                blocked[op] = "its loop computes a position or an offset. Do that in an outer loop"
    return blocked


def _box(load: Load, uses: _Uses, engines: Sequence[CopyEngine], launch: Launch, target: Target) -> Box | str:
    """That of the first engine which has one, or else why the likeliest has none."""
    widest, ks = MAX_SWIZZLE, [tiling.k for tiling, _ in uses]
    for tiling, axis in uses:
        # An instruction that reads across the panels must start at the edge of one.
        if tiling.instruction.reads_shared and load.contiguous_axis in parts(axis):
            widest = math.gcd(widest, tiling.repeats[axis].weight * load.result.dtype.bits // 8 or widest)
    # The tracer, too, counts on zeros past the edge of a load that it cuts into segments.
    summed = [*ks, *(op.old[0] for op in launch.body.find(Relabel))]
    # With no matmul about, so has `mask_edges`, for every load; and a pre-pass pads its workspace with them.
    if not launch.body.find(Mma):
        summed += [op.axis for op in launch.body.find(Reduction)]
        summed += [op.named_axes[-1] for op in launch.body.find(Store) if op.tensor.is_workspace]
    # A descriptor steps along K within a panel, and then along the parts of its side.
    axes = [x for tiling, axis in uses if tiling.instruction.reads_shared for x in (tiling.k, *steps_of(axis))]
    order, reasons = [d for x in axes for d, axis in load.dimensions.items() if axis is x], []
    for engine in engines:
        if not isinstance(box := find_box(load, summed, engine, target, max(widest, 16), order), str):
            box = _transposed(box, load, uses, launch.warps, target)
            if not load.gathered or launch.is_specialized:
                return box
            held = box.held or coalesced(load.result.axes, load, target.lanes, launch.warps)
            if _has_chunks(load, held, box) and not _is_window(load, box):
                return replace(box, held=held, positions=held.project([load.gathered.axis]))
            box = MISALIGNED
        reasons.append(box)
    return reasons[-1] if load.gathered else reasons[0]


def _is_window(load: Load, box: Box) -> bool:
    """Whether a tile may start inside the box. Threads that gather bring only the tile."""
    own = ((d, axis) for d, axis in load.dimensions.items() if not axis.whole)
    return any(box.atoms[d] > cdiv(axis.size, load.plane.granules[d]) for d, axis in own)


def _has_chunks(load: Load, held: Layout, box: Box) -> bool:
    """Whether a thread has whole bytes of the box; and unless they pass through registers, chunks of the tensor too."""
    (layout, width), bits = global_order(load, held), load.plane.dtype.bits
    together = in_memory_order(layout, box.layout.bits, bits)[1]
    if box.engine.passes_registers:
        return together * bits >= 8
    return width * bits // 8 in box.engine.chunks and together >= width


def _transposed(box: Box, load: Load, uses: _Uses, warps: int, target: Target) -> Box:
    """An operand that isn't contiguous along K is transposed as it passes through registers, if no load can do that."""
    dtype, pairs = load.result.dtype, {(axis, tiling.k) for tiling, axis in uses}
    is_plain = not load.plane.atom.digits and all(box.atoms[d] == axis.size for d, axis in load.dimensions.items())
    if not (target.transposes_in_registers(dtype.bits, box.engine) and is_plain and len(pairs) == 1):
        return box
    ((rows, k),) = pairs
    is_matrix = all(axis.size == 1 for axis in {*load.result.axes} ^ {*parts(rows), k})
    found = transposing(rows, k, dtype.bits, box.chunk_bytes, target.lanes, warps)
    if not (found and is_matrix and load.contiguous_axis is parts(rows)[-1]):
        return box
    if not all(found[0].keeps_blocks(rows, step) for step in steps_of(rows).values()):
        return box
    span = math.gcd(MAX_SWIZZLE, k.size * dtype.bits // 8)
    layout = panelled([whole(k)], [*map(whole, steps_of(rows))], dtype, span, max(span, 16))
    return replace(box, chunk_bytes=found[1], layout=layout, held=parted(found[0], rows))
