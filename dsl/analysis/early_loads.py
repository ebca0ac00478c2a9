"""Which loads of a loop over single indices can be issued some iterations before they are used."""

from collections.abc import Collection
from typing import NamedTuple

from tilewright.analysis.dependences import Dependences
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Load, Loop, Pick
from tilewright.ir.tile import Block, Op


class EarlyLoads(NamedTuple):
    """An iteration in two parts. Both compute the positions and offsets that they need."""

    early: list[Op]
    loads: list[Load]  # whose results the first part hands to the second
    late: list[Op]


def serial_loops(launch: Launch) -> dict[Loop, EarlyLoads]:
    """The innermost loops over single indices that have such loads. No tile size can shorten those."""
    loops = [op for op in launch.body.find(Loop) if op.axis.each and not op.blocks[0].find(Loop, Pick)]
    found = {loop: find_early_loads(loop.blocks[0], launch.stored()) for loop in loops}
    return {loop: parts for loop, parts in found.items() if parts.loads}


def find_early_loads(body: Block, stored: Collection[int]) -> EarlyLoads:
    needs, binds = Dependences(body), body.own(Bind)
    waiting = {op for op in body.ops if not (op.is_repeatable(stored) or op in binds)}
    waiting |= needs.after([*body.parameters, *(value for op in waiting for value in op.results)])
    if waiting.intersection(binds):  # any load might have that offset
        return EarlyLoads([], [], body.ops)
    used = {*waiting, *binds, *(needs.definitions[x] for x in body.yields if x in needs.definitions)}
    loads = list[Load]()
    for op in (op for op in reversed(body.ops) if op in used):
        if isinstance(op, Load) and op not in waiting:
            loads.insert(0, op)
        else:
            used.update(needs.inputs(op))
    late = [op for op in body.ops if op in used and op not in loads]
    return EarlyLoads(needs.before([*loads, *binds]), loads, late)
