"""Decides how each operand of a matrix instruction gets to it.

One that takes its operand from shared memory uses a copied tile as it lies there, if it can. Any other tile that it
needs there, the threads put there with a `LocalStore`. So they do with a first operand that other threads computed.
"""

import math
from dataclasses import replace

from tilewright.analysis.boxes import panelled, whole
from tilewright.analysis.default_layouts import followers
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.vectors import by_rows
from tilewright.core.dtypes import BOOL
from tilewright.core.index import divides
from tilewright.core.layouts import BIT, MAX_SWIZZLE, Digit, Layout, SharedLayout, packed, take, volume
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Elementwise, Loop
from tilewright.ir.planned_ops import AsyncLoad, LocalLoad, LocalStore, Mma, copy_behind
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Axis, Block, Op, Value, has_axes
from tilewright.ir.tiling import CHUNK_ROWS, CHUNK_SCALES, POSITION, Joint, Tiling, joined, parted, parts, steps_of
from tilewright.passes.plan import Plan, Slow


def place_operands(launch: Launch, plan: Plan) -> None:
    edit, mmas = Rewriter(launch.body), launch.body.find(Mma)
    copies = {op.result: op.operands[0] for op in launch.body.find(LocalLoad)}
    products = followers(launch.body, {op.result for op in mmas})
    stored: dict[tuple[Block, Value, SharedLayout], Value] = {}
    for mma in (op for op in mmas if op.tiling.instruction.reads_shared):
        for position, value in enumerate(mma.multiplied):
            tiling, axis, tile = mma.tiling, mma.tiling.side(position), copies.get(value)
            own = copy_behind(tile, edit.definitions) if tile else None
            if tile and own and (_is_chunked if position > 1 else _is_in_order)(own, tile, axis, tiling):
                mma.operands[position] = tile
                continue
            is_across = position < 2 and _is_decoded_across(value, axis, tiling, edit.definitions)
            if (
                is_across
                or not tiling.operands[position]
                or (value in products and _lies_elsewhere(value, tiling, mmas))
            ):
                layout = _chunks(axis, tiling) if position > 1 else _operand_layout(value, axis, tiling, is_across)
                first = _first_user(mma, value, edit)
                if (key := (edit.parents[first], value, layout)) not in stored:
                    with edit.before(first) as build:
                        stored[key] = _store(mma, position, layout, build, launch, plan, slow=value not in products)
                mma.operands[position] = stored[key]
    users = launch.body.users()
    edit.erase(*(op for op in launch.body.find(LocalLoad) if not users[op.result]))


def _first_user(mma: Mma, value: Value, edit: Rewriter) -> Op:
    """The matmul, or the outermost loop around it that an operand is made before."""
    owners = {block: op for op in edit.parents for block in op.blocks}
    first: Op = mma
    while isinstance(loop := owners[block := edit.parents[first]], Loop):
        if value in block.parameters or edit.parents.get(edit.definitions.get(value, loop)) is block:
            break
        first = loop
    return first


def _lies_elsewhere(value: Value, tiling: Tiling, mmas: list[Mma]) -> bool:
    """Whether the threads that hold an earlier matmul's result aren't those that would take it as an operand."""
    earlier, wanted = next((op.tiling.acc for op in mmas if has_axes(op.result, value.axes)), None), tiling.operands[0]
    return bool(earlier and wanted and earlier.threads != wanted.threads)


def _store(
    mma: Mma, position: int, layout: SharedLayout, build: Builder, launch: Launch, plan: Plan, *, slow: bool
) -> Value:
    value, tiling, axis = mma.operands[position], mma.tiling, mma.tiling.side(position)
    lanes, warps = plan.target.lanes, launch.warps
    held = parted(by_rows(axis, tiling.k, tiling.scale_block, lanes, warps), axis) if position > 1 else None
    block = next(block for block in launch.body.blocks() if mma in block.ops)
    sources = Block((graph := Dependences(block)).before(filter(None, [graph.definitions.get(value)])))
    name = value.name or " and ".join(dict.fromkeys(op.tensor.name for op in sources.find(Access) if op.result.axes))
    what, kind = ("scales of", Slow.PLACED_SCALES) if position > 1 else ("operand", Slow.PLACED_OPERAND)
    text = f"the threads put the {what} {name or 'of this matmul'} in shared memory"
    text += ", and wait for each other" * (not tiling.instruction.uses_tensor_memory)
    plan.note(mma, text, slow=kind if slow else None)
    return build.add(LocalStore(feeds_mma=True, layout=held), [value], replace(value, layout=layout))


def _is_decoded_across(value: Value, axis: Axis, tiling: Tiling, definitions: dict[Value, Op]) -> bool:
    """Whether it comes from codes that are neighbours along its own axis, and the instruction can take it that way."""
    op = definitions.get(value)
    while isinstance(op, Elementwise) and (
        sources := [x for x in op.operands if x.dtype != BOOL and has_axes(x, value.axes)]
    ):
        op = definitions.get(sources[0])
    load = copy_behind(op.operands[0], definitions) if isinstance(op, LocalLoad) else op
    is_across = isinstance(load, Access) and load.contiguous_axis is axis and load.plane.dtype.bits < 16
    return is_across and value.dtype.bits == 16 and has_axes(value, (axis, tiling.k))


def _operand_layout(value: Value, axis: Axis, tiling: Tiling, is_across: bool) -> SharedLayout:
    row = tiling.order.of(POSITION) if tiling.order else [whole(tiling.k)]
    if is_across:  # each instruction must start at the edge of a panel
        span = math.gcd(MAX_SWIZZLE, tiling.repeats[axis].weight * value.dtype.bits // 8)
        return panelled([whole(axis)], row, value.dtype, span, span)
    span = math.gcd(MAX_SWIZZLE, tiling.k.size * value.dtype.bits // 8)
    return panelled(row, [*map(whole, steps_of(axis))], value.dtype, span, span)


def _chunks(axis: Axis, tiling: Tiling) -> SharedLayout:
    """Whole chunks of scales, as tensor memory takes them: each is a tile of the 128x4 layout."""
    (across, along), k, block = tiling.scale_chunks(axis), tiling.k, tiling.scale_block
    chunk = [(k, block, CHUNK_SCALES), (axis, 32, CHUNK_ROWS // 32), (axis, 1, 32)]
    chunks = [(k, block * CHUNK_SCALES, along), (axis, CHUNK_ROWS, across)]
    digits = packed((Digit(*digit, BIT, 1) for digit in (*chunk, *chunks)), BIT, 8)
    return SharedLayout(parted(Layout(digits), axis), volume(digits))


def _is_in_order(load: AsyncLoad, tile: Value, axis: Axis, tiling: Tiling) -> bool:
    """Whether an instruction can read a copy as it is. A descriptor knows rows, but no shuffle of them."""
    bits, own = joined(tile.shared_layout.bits, axis), {x: d for d, x in load.dimensions.items()}
    # It has one stride along its side, besides that within a panel.
    strides = [digit for digit in bits.along(axis) if digit.stride > load.result.dtype.bits]
    is_even = len(strides) <= 1 and all(x.stride >= 8 * load.box.panel_bytes for x in strides)
    is_even &= all(x in own and load.box.atoms[own[x]] * load.plane.granules[own[x]] == x.size for x in parts(axis)[1:])
    return load.order == tiling.order and len(load.plane.atom.axes) <= 1 and (is_even or not isinstance(axis, Joint))


def _is_chunked(load: AsyncLoad, tile: Value, axis: Axis, tiling: Tiling) -> bool:
    """Whether copied scales can go to tensor memory as they are. Only a tile with half a chunk may start at one."""
    if isinstance(axis, Joint) or load.gathered:
        return False
    first = axis.start + next(entry.offset or 0 for entry in load.index if entry.axis is axis)
    is_whole = tiling.k.size % (tiling.scale_block * CHUNK_SCALES) == 0 and axis.size % 64 == 0
    layouts = tile.shared_layout, _chunks(axis, tiling)
    found, wanted = (take(x.bits.of(BIT), CHUNK_ROWS * CHUNK_SCALES)[0] for x in layouts)
    return divides(math.gcd(axis.size, CHUNK_ROWS), first) and is_whole and found == wanted
