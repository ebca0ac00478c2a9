"""Lets the two blocks of a cluster multiply as one. Each has its own rows, and loads half of the columns' operand."""

from tilewright.analysis.boxes import box_order, make_box
from tilewright.ir.launch import MULTIPLY, Launch
from tilewright.ir.planned_ops import AsyncLoad, Mma
from tilewright.ir.tiling import parts
from tilewright.passes.plan import Plan

_LEAST_COLUMNS = 32


def pair_blocks(launch: Launch, plan: Plan) -> None:
    if not launch.pair:
        return
    matmuls = launch.body.find(Mma)
    loads = {op.result: op for op in launch.body.find(AsyncLoad) if not (op.gathered or op.box.engine.warps)}
    halved = {op.operands[1]: op.tiling for op in matmuls}
    others = {value for op in matmuls for i, value in enumerate(op.operands) if i != 1}
    is_copied = loads.keys() >= {*halved, *others} and all(ring.consumers == (MULTIPLY,) for ring in launch.rings)
    is_even = all(x.count(x.columns) == 1 and x.columns.size % _LEAST_COLUMNS == 0 for x in halved.values())
    if len({op.tiling.rows for op in matmuls}) != 1 or others & set(halved) or not (is_copied and is_even):
        raise plan.refuse(
            "pair=True needs matmuls with the same rows, up to 256 columns in multiples of 32, and operands and "
            "scales that the copy engine brings just as the instruction takes them.",
            "Leave it out, or see what `explain` says without it.",
        )
    for value, tiling in halved.items():
        load = loads[value]
        first = next(axis for axis in parts(tiling.columns) if axis.size > 1)
        load.halved = next(d for d, axis in load.dimensions.items() if axis is first)
        if first.size % 2:
            raise plan.refuse(f"pair=True can't halve {first}={first.size}.", "Make it even, or leave pair out.")
        atoms = [count // 2 if d == load.halved else count for d, count in enumerate(load.box.atoms)]
        load.box = make_box(load, atoms, load.box.engine, plan.target, order=box_order(load, load.box))
        value.layout = load.box.layout
