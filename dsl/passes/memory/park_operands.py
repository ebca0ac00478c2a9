"""Lets an operand that a loop doesn't change wait in shared memory, where the threads can't spare registers for it.

An instruction that takes its operands from registers would have them hold attention's queries for the whole loop. A
smaller tile is the usual remedy, so this is only for an operand of which a warp has at most 16 rows. It stays where it
was copied to, or else is stored once, in the order in which lanes read it. Each iteration reads it a subtile at a time.
"""

from dataclasses import replace

from tilewright.analysis.vectors import WIDEST_BITS
from tilewright.core.layouts import BIT, LANE, REG, WARP, Layout, SharedLayout, packed, take, volume
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Loop
from tilewright.ir.planned_ops import AsyncLoad, LocalLoad, LocalStore, Mma
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Value
from tilewright.ir.tiling import Tiling
from tilewright.passes.plan import Plan

_HELD_SHARE = 0.6  # of a thread's registers, for what it keeps from one iteration to the next
_MOST_WORDS = 64  # of one operand, where the others are streamed and so need registers in each step
_FEWEST_ROWS = 16
_SPARE_BYTES = 4096  # of shared memory, for alignment and for reductions


def park_operands(launch: Launch, plan: Plan) -> None:
    target, edit = plan.target, Rewriter(launch.body)
    most = _HELD_SHARE * target.register_limit(launch.warps)
    for loop in launch.body.find(Loop):
        (body,), inside = loop.blocks, loop.blocks[0].definitions()
        mmas = [op for op in body.own(Mma) if not op.tiling.instruction.reads_shared]
        fixed = {
            value: (op, position)
            for op in mmas
            for position, value in enumerate(op.operands[:2])
            if value not in inside and value not in body.parameters and edit.users[value] == [op]
        }
        held = sum(map(_words, [*fixed, *(x for x in body.parameters if x.axes and not x.is_shared)])) if fixed else 0
        for value, (mma, position) in sorted(fixed.items(), key=lambda entry: -_words(entry[0])):
            is_large = target.streams_operands and _words(value) > _MOST_WORDS
            if not ((held > most or is_large) and _is_worth_parking(value, mma.tiling, position)):
                continue
            source, layout = edit.definitions.get(value), _by_lanes(value)
            if isinstance(source, LocalLoad) and isinstance(edit.definitions[source.operands[0]], AsyncLoad):
                tile = source.operands[0]
                edit.erase(source)
            elif _bytes_in_use(launch, plan) + layout.nbytes + _SPARE_BYTES <= target.shared_bytes:
                with edit.before(loop) as build:
                    tile = build.add(LocalStore(feeds_mma=True), [value], replace(value, layout=layout))
            else:
                continue
            with edit.before(mma) as build:
                read = build.add(load := LocalLoad(), [tile], replace(value))
            load.is_fused, held = True, held - _words(value)
            edit.set_operands(mma, [read if x is value else x for x in mma.operands])
            plan.note(mma, f"{value.name or 'an operand'} waits in shared memory, for want of registers")


def _is_worth_parking(value: Value, tiling: Tiling, position: int) -> bool:
    """Whether no smaller tile would shrink a warp's share, and that can be read in several wide pieces."""
    is_wide = value.dtype.bits >= 8 and _words(value) * 32 % WIDEST_BITS == 0
    is_dense = all(count == 1 for count in value.constancy.values())
    side = tiling.side(position)
    return (
        tiling.count(side) * tiling.repeats[side].weight <= _FEWEST_ROWS
        and tiling.subtiles > 1
        and is_wide
        and is_dense
    )


def _words(value: Value) -> int:
    return value.register_layout.registers * value.dtype.bits // 32


def _by_lanes(value: Value) -> SharedLayout:
    """Neighbouring lanes read neighbouring chunks, so no two of them meet in a bank."""
    layout, bits = value.register_layout, value.dtype.bits
    chunk, rest = take(layout.of(REG), WIDEST_BITS // bits)
    digits = packed([*chunk, *layout.of(LANE), *rest, *layout.of(WARP)], BIT, bits)
    return SharedLayout(Layout(digits), volume(digits) * bits // 8)


def _bytes_in_use(launch: Launch, plan: Plan) -> int:
    """Of shared memory, with the fewest stages. There are no rings yet, so no two copies are taken to share a slot."""
    threads, stages = launch.warps * plan.target.lanes, plan.stages(launch) or plan.target.engine.fewest_stages
    copies = sum(op.box.engine.cost(op.box, threads)[0] for op in launch.body.find(AsyncLoad))
    return stages * copies + sum(op.result.shared_layout.nbytes for op in launch.body.find(LocalStore))
