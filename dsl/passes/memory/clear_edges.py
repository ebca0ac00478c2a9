"""Zeroes what a load brought from outside its window, as a copy engine does only outside a tensor.

A tile that a matrix instruction reads from its slot is cleared there, as are codes and scales. Any other is masked in
registers. Either is done only to the tiles at an edge.
"""

from dataclasses import replace

from tilewright.analysis.windows import inside, zeroed_outside
from tilewright.core.dtypes import I32
from tilewright.ir.launch import COMPUTE, MULTIPLY, Launch
from tilewright.ir.ops import Load, Window
from tilewright.ir.planned_ops import AsyncLoad, ClearEdge, Mma, Origin, readers_of
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Op, Value
from tilewright.passes.plan import Plan


def clear_edges(launch: Launch, plan: Plan) -> None:
    if not (loads := [op for op in launch.body.walk() if isinstance(op, Load | AsyncLoad) and op.window]):
        return
    edit = Rewriter(launch.body)
    for load in loads:
        window, users = load.window, readers_of(load.result, edit.users)
        assert window
        if isinstance(load, Load):
            readers: list[Op] = [load] * (window[1:] != (window.axis.start, window.axis.stop))
        elif load.gathered and load.gathered.axis is window.axis and load.box.engine.clips_rows:
            readers = []  # its lanes copy only the rows inside
        elif (mmas := [op for op in users if isinstance(op, Mma)]) or load.tensor.scales:
            readers, is_own_role = [], any(op.tiling.instruction.uses_tensor_memory for op in mmas)
            _clear(load, window, MULTIPLY if is_own_role else COMPUTE, edit)
            if is_own_role and len(mmas) < len(users):
                fact = f"Both the threads and the matrix unit would read {load.plane} past the end of {window.axis}."
                raise plan.refuse(fact, "Use other tiles, or load it once for each matmul.")
            if launch.pair:
                raise plan.refuse(f"pair=True can't zero {load.plane} past the end of {window.axis}.", "Leave it out.")
        else:
            readers = users
        for op in readers:
            with edit.after(op) as build:
                raw = replace(op.result)
                zeroed_outside(raw, window, build)
                build.ops[-1].results = op.results
            edit.set_results(op, [raw])


def _clear(load: AsyncLoad, window: Window, side: str, edit: Rewriter) -> None:
    with edit.after(load) as build:
        first = build.add(Origin(window.axis), [], Value(I32))
        last = build.map("add", first, window.axis.size - 1)
        build.effect(ClearEdge(window, side), [load.result, inside(window, first, last, build)])
