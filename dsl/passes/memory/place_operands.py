"""Decides how each operand of a matrix instruction gets to it.

A load that feeds one becomes an `AsyncLoad`, by the first copy engine that can make it, and a `LocalLoad` from shared
memory. An instruction that takes its operand from there uses the copy itself. Any other tile that it needs there, the
threads put there with a `LocalStore`. A kernel with no matmul may have its large loads copied too.

A load may run ahead if nothing in the launch writes its tensor, and if its position and the control flow around it
depend only on scalars that can be computed ahead too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.boxes import MAX_SWIZZLE, find_box, is_large, panelled, whole
from tilewright.analysis.known_ahead import known_ahead
from tilewright.analysis.vectors import by_rows, transposing
from tilewright.core.index import divides
from tilewright.core.layouts import BIT, Digit, Layout, SharedLayout, packed, take, volume
from tilewright.ir.hardware import Box, CopyEngine
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Load, Loop, Pick, Reduction, Relabel, Store
from tilewright.ir.planned_ops import AsyncLoad, First, LocalLoad, LocalStore, Mma
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Axis, Block, Op, Value
from tilewright.ir.tiling import CHUNK_ROWS, CHUNK_SCALES, POSITION, Joint, Tiling, joined, parted, parts, steps_of
from tilewright.passes.plan import Plan
from tilewright.targets.model import Target


def place_operands(launch: Launch, plan: Plan) -> None:
    edit, mmas, streamed = Rewriter(launch.body), launch.body.find(Mma), _streamed(launch, plan)
    wanted: dict[Op, list[tuple[Tiling, Axis]]] = {load: [] for load in streamed}
    for mma in mmas:
        for position, operand in enumerate(mma.multiplied):
            for load in _loads(operand, edit.definitions):
                wanted.setdefault(load, []).append((mma.tiling, mma.tiling.side(position)))
        for factor in (x for x in mma.added[1:] if mma.tiling.k in x.axes):
            for load in _loads(factor, edit.definitions):
                wanted.setdefault(load, []).append((mma.tiling, mma.tiling.k))
    for op in launch.body.find(First) if not launch.pair else ():  # a pair's slots are the matrix unit's alone
        wanted.setdefault(edit.definitions[op.operands[0]], [])

    blocked = _blocked_loads(launch, launch.body.ops[0] if streamed else None) if wanted else {}
    copies: dict[Value, AsyncLoad] = {}
    for load in (op for block in launch.body.blocks() for op in block.own(Load) if op in wanted):
        engines = [plan.target.engine] if streamed else plan.target.engines
        box = blocked.get(load) or _box(load, wanted[load], engines, launch, plan.target)
        if isinstance(box, str):
            plan.note(load, f"the threads load {load.plane} themselves, unpipelined: {box}", slow=not streamed)
            continue
        copy = copies[load.result] = AsyncLoad(load.tensor, load.index, load.plane, box, load.order, load.window)
        tile = Value(load.plane.dtype, load.result.axes, load.plane.name, box.layout)
        with edit.replacing(load) as build:
            build.effect(LocalLoad(), [build.add(copy, load.operands, tile)])

    stored: dict[tuple[Block, Value, SharedLayout], Value] = {}
    for mma in (op for op in mmas if op.tiling.instruction.reads_shared):
        for position, value in enumerate(mma.multiplied):
            tiling, axis, own = mma.tiling, mma.tiling.side(position), copies.get(value)
            if own and (_is_chunked(own, axis, tiling) if position > 1 else _is_in_order(own, axis, tiling)):
                mma.operands[position] = own.result
            elif not tiling.operands[position]:
                layout = _chunks(axis, tiling) if position > 1 else _operand_layout(value, axis, tiling)
                if (key := (edit.parents[mma], value, layout)) not in stored:
                    with edit.before(mma) as build:
                        stored[key] = _store(mma, position, layout, build, launch, plan)
                mma.operands[position] = stored[key]


def _store(mma: Mma, position: int, layout: SharedLayout, build: Builder, launch: Launch, plan: Plan) -> Value:
    value, tiling, axis = mma.operands[position], mma.tiling, mma.tiling.side(position)
    lanes, warps = plan.target.lanes, launch.warps
    held = parted(by_rows(axis, tiling.k, tiling.scale_block, lanes, warps), axis) if position > 1 else None
    text = f"the threads put the {'scales' if position > 1 else 'operand'} along {axis} in shared memory"
    plan.note(mma, text + ", and wait for each other" * (not tiling.instruction.uses_tensor_memory), slow=True)
    return build.add(LocalStore(feeds_mma=True, layout=held), [value], replace(value, layout=layout))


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
    fits = nbytes * (plan.schedule.stages or engine.most_stages) <= plan.target.shared_bytes // 2
    return loads if fits and any(map(is_large, launch.body.find(Store))) else []


def _blocked_loads(launch: Launch, grid: Op | None) -> dict[Load, str]:
    """For each load that can't run ahead, why not. `grid` may be rotated as a loop is."""
    known, stored, blocked = known_ahead(launch), launch.stored(), {}
    for parent, block in ((op, block) for op in launch.body.walk() for block in op.blocks):
        # Without a role of their own, copies run ahead only within their own loop.
        inside = set(block.definitions())
        is_loop = isinstance(parent, Loop) or parent is grid
        for op in block.own(Load):
            if op.tensor.storage in stored:
                blocked[op] = "the kernel also writes it"
            elif op not in known:
                blocked[op] = "whether or where it is read depends on the kernel's own results"
            elif not launch.is_specialized and not is_loop:
                blocked[op] = "only a loop's own tiles are copied ahead"
            elif not launch.is_specialized and (block.find(Pick, Bind) or inside.intersection(op.operands)):
                blocked[op] = "its loop computes a position or an offset. Do that in an outer loop"
    return blocked


def _box(
    load: Load, uses: list[tuple[Tiling, Axis]], engines: Sequence[CopyEngine], launch: Launch, target: Target
) -> Box | str:
    """That of the first engine which has one, or else why the first has none."""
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
            return _transposed(box, load, uses, launch.warps, target)
        reasons.append(box)
    return reasons[0]


def _transposed(box: Box, load: Load, uses: list[tuple[Tiling, Axis]], warps: int, target: Target) -> Box:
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
    return replace(box, chunk_bytes=found[1], layout=layout, transposing=parted(found[0], rows))


def _operand_layout(value: Value, axis: Axis, tiling: Tiling) -> SharedLayout:
    row = tiling.order.of(POSITION) if tiling.order else [whole(tiling.k)]
    span = math.gcd(MAX_SWIZZLE, tiling.k.size * value.dtype.bits // 8)
    return panelled(row, [*map(whole, steps_of(axis))], value.dtype, span, span)


def _chunks(axis: Axis, tiling: Tiling) -> SharedLayout:
    """Whole chunks of scales, as tensor memory takes them: each is a tile of the 128x4 layout."""
    (across, along), k, block = tiling.scale_chunks(axis), tiling.k, tiling.scale_block
    chunk = [(k, block, CHUNK_SCALES), (axis, 32, CHUNK_ROWS // 32), (axis, 1, 32)]
    chunks = [(k, block * CHUNK_SCALES, along), (axis, CHUNK_ROWS, across)]
    digits = packed((Digit(*digit, BIT, 1) for digit in (*chunk, *chunks)), BIT, 8)
    return SharedLayout(parted(Layout(digits), axis), volume(digits))


def _is_in_order(load: AsyncLoad, axis: Axis, tiling: Tiling) -> bool:
    """Whether an instruction can read a copy as it is. A descriptor knows rows, but no shuffle of them."""
    bits, own = joined(load.box.layout.bits, axis), {x: d for d, x in load.dimensions.items()}
    # It has one stride along its side, besides that within a panel.
    strides = [digit for digit in bits.along(axis) if digit.stride > load.result.dtype.bits]
    is_even = len(strides) <= 1 and all(x.stride >= 8 * load.box.panel_bytes for x in strides)
    is_even &= all(load.box.atoms[own[x]] * load.plane.granules[own[x]] == x.size for x in parts(axis)[1:])
    return load.order == tiling.order and len(load.plane.atom.axes) <= 1 and (is_even or not isinstance(axis, Joint))


def _is_chunked(load: AsyncLoad, axis: Axis, tiling: Tiling) -> bool:
    """Whether copied scales can go to tensor memory as they are. Only a tile with half a chunk may start at one."""
    if isinstance(axis, Joint):
        return False
    first = axis.start + next(entry.offset or 0 for entry in load.index if entry.axis is axis)
    is_whole = tiling.k.size % (tiling.scale_block * CHUNK_SCALES) == 0 and axis.size % 64 == 0
    layouts = load.box.layout, _chunks(axis, tiling)
    found, wanted = (take(x.bits.of(BIT), CHUNK_ROWS * CHUNK_SCALES)[0] for x in layouts)
    return divides(math.gcd(axis.size, CHUNK_ROWS), first) and is_whole and found == wanted
