"""Decides how each operand of a matrix instruction gets to it.

A load that feeds one becomes a `fetch` into shared memory, which the copy engine can run ahead, and a `read` from
there. An instruction that takes its operand from shared memory then uses the fetched tile itself. Any other tile that
it needs there, the threads `stash` first. A kernel with no matmul may have its large loads fetched too.

A load may run ahead if nothing in the launch writes its tensor, and if its position and the control flow around it
depend only on scalars that can be computed ahead too.
"""

import math
from dataclasses import replace

from tilewright.analysis.boxes import MAX_SWIZZLE, Box, fetch_box, panelled, whole
from tilewright.analysis.vectors import by_rows, turning
from tilewright.core.index import divides
from tilewright.core.layouts import BIT, Digit, Layout, SharedLayout, packed, take, volume
from tilewright.ir.tile import Axis, Block, Builder, Op, Value
from tilewright.passes.memory.stage_stores import is_large
from tilewright.passes.plan import Launch, Plan
from tilewright.passes.tile.select_mma import CHUNK_ROWS, CHUNK_SCALES, POSITION, Tiling, scale_chunks
from tilewright.passes.tile.simplify import ELEMENTWISE, is_repeatable


def scalars_known_ahead(launch: Launch) -> set[Value]:
    known: set[Value] = set()
    stored = launch.stored()
    for op in launch.body.walk():
        if is_repeatable(op, stored) and not op.result.axes and known.issuperset(op.operands):
            known.add(op.result)
    return known


def place_operands(launch: Launch, plan: Plan) -> None:
    definitions = launch.body.definitions()
    wanted: dict[Op, list[tuple[Tiling, Axis]]] = {}
    for mma in launch.body.find("mma"):
        tiling = mma["tiling"]
        for operand, axis in zip(mma.multiplied, (tiling.rows, tiling.columns) * 2, strict=False):
            for load in _loads(operand, definitions):
                wanted.setdefault(load, []).append((tiling, axis))
    for op in launch.body.find("first") if not launch.pair else ():  # a pair's slots are the multiplier's alone
        wanted.setdefault(definitions[op.operands[0]], [])
    streamed = _streamed(launch, plan)
    wanted |= {load: [] for load in streamed}

    blocked = _blocked_loads(launch, plan, launch.body.ops[0] if streamed else None)
    fetched: dict[Value, Op] = {}
    for block in launch.body.blocks():
        for load in [op for op in block.ops if op in wanted]:
            box = blocked.get(load) or _box(load, wanted[load], launch, plan)
            if isinstance(box, str):
                plan.note(load, f"the threads load {load['plane']} themselves, unpipelined: {box}", slow=not streamed)
                continue
            tile = Value(load.result.dtype, load.result.axes, load["plane"].name, box.layout)
            fetched[load.result] = Op("fetch", load.operands, [tile], load.location, {**load.attrs, "box": box})
            block.ops.insert(block.ops.index(load), fetched[load.result])
            load.kind, load.operands, load.attrs = "read", [tile], {"order": load.attrs.get("order")}

    for block in launch.body.blocks():
        stashed: dict[tuple[Value, SharedLayout], Value] = {}
        for mma in [op for op in block.ops if op.kind == "mma" and not op["tiling"].instruction.b]:
            tiling = mma["tiling"]
            for i, value in enumerate(mma.multiplied):
                axis, fetch = tiling.columns if i % 2 else tiling.rows, fetched.get(value)
                if fetch and (_is_chunked(fetch, axis, tiling) if i > 1 else _is_in_order(fetch, tiling)):
                    mma.operands[i] = fetch.result
                elif not tiling.operands[i]:
                    layout = _chunks(axis, tiling) if i > 1 else _stash_layout(value, axis, tiling)
                    if (value, layout) not in stashed:
                        stashed[value, layout] = _stash(mma, i, layout, block, launch, plan)
                    mma.operands[i] = stashed[value, layout]


def _stash(mma: Op, position: int, layout: SharedLayout, block: Block, launch: Launch, plan: Plan) -> Value:
    value, tiling, build = mma.operands[position], mma["tiling"], Builder([], mma.location)
    axis, attrs = tiling.columns if position % 2 else tiling.rows, {}
    if position > 1:
        attrs["layout"] = by_rows(axis, tiling.k, tiling.instruction.scaling.block, plan.target.lanes, launch.warps)
    tile = build.add("stash", [value], Value(value.dtype, value.axes, value.name, layout), asynchronous=True, **attrs)
    block.ops.insert(block.ops.index(mma), *build.ops)
    text = f"the threads put the {'scales' if position > 1 else 'operand'} along {axis} in shared memory"
    plan.note(mma, text + ", and wait for each other" * bool(tiling.instruction.a), slow=True)
    return tile


def _loads(value: Value, definitions: dict[Value, Op]) -> list[Op]:
    """The loads of whole operand tiles from which `value` is computed elementwise."""
    found, pending = dict[Op, None](), [value]
    while pending:
        op = definitions.get(pending.pop())
        if op and op not in found and len(op.results) == 1 and len(op.result.axes) >= 2:
            found[op] = None
            pending += op.operands if op.kind in (*ELEMENTWISE, "blockmax", "relabel") else []
    return [op for op in found if op.kind == "load" and len(op.result.axes) == 2]


def _streamed(launch: Launch, plan: Plan) -> list[Op]:
    """The loads of a kernel that turns matrices into matrices, where an engine can bring them with no warp to spare."""
    engine = plan.target.engine
    if not engine.moves_boxes or engine.has_role or launch.body.find("mma"):
        return []
    loads = [op for op in launch.body.find("load") if is_large(op)]
    nbytes = sum(math.prod(axis.size for axis in op.result.axes) * op.result.dtype.bits // 8 for op in loads)
    fits = nbytes * (plan.schedule.stages or engine.most_stages) <= plan.target.shared_bytes // 2
    return loads if fits and any(map(is_large, launch.body.find("store"))) else []


def known_ahead(launch: Launch) -> set[Op]:
    """The operations of which another role can tell whether they run, and with which scalars."""
    known, found = scalars_known_ahead(launch), set[Op]()

    def visit(block: Block) -> None:
        for op in block.ops:
            if known.issuperset(x for x in op.operands if not x.axes and op.kind != "loop"):
                found.add(op)
                for inner in op.blocks:
                    visit(inner)

    if all(known.issuperset(op.operands) for op in launch.body.find("bind", "pick")):
        visit(launch.body)
    return found


def _blocked_loads(launch: Launch, plan: Plan, grid: Op | None) -> dict[Op, str]:
    """For each load that can't run ahead, why not. `grid` may be rotated as a loop is."""
    known, stored, blocked = known_ahead(launch), launch.stored(), {}
    for parent, block in ((op, block) for op in launch.body.walk() for block in op.blocks):
        # Without a role of their own, copies run ahead only within their own loop.
        inside = set(block.definitions())
        is_loop = (parent.kind == "loop" or parent is grid) and not block.find("pick", "bind")
        for op in (op for op in block.ops if op.kind == "load"):
            if op["tensor"].storage in stored:
                blocked[op] = "the kernel also writes it"
            elif op not in known:
                blocked[op] = "whether or where it is read depends on the kernel's own results"
            elif not plan.target.engine.has_role and (not is_loop or inside & set(op.operands)):
                blocked[op] = "only a loop's own tiles are copied ahead"
    return blocked


def _box(load: Op, uses: list[tuple[Tiling, Axis]], launch: Launch, plan: Plan) -> Box | str:
    widest = MAX_SWIZZLE
    for tiling, axis in uses:
        # An instruction that reads across the panels must start at the edge of one.
        if not tiling.instruction.b and load.contiguous_axis is axis:
            widest = math.gcd(widest, tiling.repeats[axis].weight * load.result.dtype.bits // 8 or widest)
    # The tracer, too, counts on zeros past the edge of a load that it cuts into runs.
    summed = [*(tiling.k for tiling, _ in uses), *(op["old"][0] for op in launch.body.find("relabel"))]
    # With no matmul about, so has `mask_edges`, for every load; and a pre-pass pads its workspace with them.
    if not launch.body.find("mma"):
        summed += [op["axis"] for op in launch.body.find("reduce", "blockmax")]
        summed += [op["index"][-1].axis for op in launch.body.find("store") if op["tensor"].storage < 0]
    box = fetch_box(load, summed, plan.target, max(widest, 16))
    return box if isinstance(box, str) else _turned(box, load, {tiling.k for tiling, _ in uses}, launch, plan)


def _turned(box: Box, load: Op, ks: set[Axis], launch: Launch, plan: Plan) -> Box:
    """An operand that lies the other way round is turned while it passes through registers, if no read can do that."""
    target, plane, dtype, rows = plan.target, load["plane"], load.result.dtype, load.contiguous_axis
    is_plain = not plane.atom.digits and all(box.atoms[d] == axis.size for d, axis in load.dimensions.items())
    if not (target.turns_in_registers(dtype.bits) and is_plain and rows and ks == set(load.result.axes) - {rows}):
        return box
    (k,) = ks
    if not (found := turning(rows, k, dtype.bits, box.chunk_bytes, target.lanes, launch.warps)):
        return box
    span = math.gcd(MAX_SWIZZLE, k.size * dtype.bits // 8)
    layout = panelled([whole(k)], [whole(rows)], dtype, span, max(span, 16))
    return replace(box, chunk_bytes=found[1], layout=layout, turning=found[0])


def _stash_layout(value: Value, axis: Axis, tiling: Tiling) -> SharedLayout:
    row = tiling.order.of(POSITION) if tiling.order else [whole(tiling.k)]
    span = math.gcd(MAX_SWIZZLE, tiling.k.size * value.dtype.bits // 8)
    return panelled(row, [whole(axis)], value.dtype, span, span)


def _chunks(axis: Axis, tiling: Tiling) -> SharedLayout:
    """Whole chunks of scales, as tensor memory takes them: each is a tile of the 128x4 layout."""
    (across, deep), k, scaling = (
        scale_chunks(tiling, axis is tiling.columns),
        tiling.k,
        tiling.instruction.scaling,
    )
    assert scaling
    chunk = [(k, scaling.block, CHUNK_SCALES), (axis, 32, CHUNK_ROWS // 32), (axis, 1, 32)]
    chunks = [(k, scaling.block * CHUNK_SCALES, deep), (axis, CHUNK_ROWS, across)]
    digits = packed((Digit(*digit, BIT, 1) for digit in (*chunk, *chunks)), BIT, 8)
    return SharedLayout(Layout(digits), volume(digits))


def _is_in_order(fetch: Op, tiling: Tiling) -> bool:
    """Whether an instruction can read a fetched tile as it is. A descriptor knows rows, but no shuffle of them."""
    return fetch.attrs.get("order") == tiling.order and len(fetch["plane"].atom.axes) <= 1


def _is_chunked(fetch: Op, axis: Axis, tiling: Tiling) -> bool:
    """Whether fetched scales can go to tensor memory as they are. Only a tile with half a chunk may start at one."""
    tile, scaling = fetch.result, tiling.instruction.scaling
    first = axis.start + next(entry.offset or 0 for entry in fetch["index"] if entry.axis is axis)
    if not divides(math.gcd(axis.size, CHUNK_ROWS), first):
        return False
    is_whole = scaling and tiling.k.size % (scaling.block * CHUNK_SCALES) == 0 and axis.size % 64 == 0
    layouts = tile.shared_layout, _chunks(axis, tiling)
    found, wanted = (take(x.bits.of(BIT), CHUNK_ROWS * CHUNK_SCALES)[0] for x in layouts)
    return bool(is_whole) and found == wanted
