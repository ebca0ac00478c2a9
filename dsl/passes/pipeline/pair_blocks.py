"""Lets the two blocks of a cluster multiply as one. Each has its own rows, and fetches half of the columns' operand."""

from tilewright.analysis.boxes import make_box
from tilewright.ir.tile import Op
from tilewright.passes.plan import MULTIPLY, Launch, Plan

_LEAST_COLUMNS = 32


def pair_blocks(launch: Launch, plan: Plan) -> None:
    if not launch.pair:
        return
    matmuls, fetches = launch.body.find("mma"), {op.result: op for op in launch.body.find("fetch")}
    halved = {op.operands[1]: op["tiling"] for op in matmuls}
    others = {value for op in matmuls for i, value in enumerate(op.operands) if i != 1}
    is_fetched = fetches.keys() >= {*halved, *others} and all(ring.consumers == (MULTIPLY,) for ring in launch.rings)
    is_even = all(x.count(x.columns) == 1 and x.columns.size % _LEAST_COLUMNS == 0 for x in halved.values())
    if len({op["tiling"].rows for op in matmuls}) != 1 or others & set(halved) or not (is_fetched and is_even):
        raise plan.refuse(
            "pair=True needs matmuls with the same rows, up to 256 columns in multiples of 32, and operands and "
            "scales that the copy engine brings just as the instruction takes them.",
            "Leave it out, or see what `explain` says without it.",
        )
    for value, tiling in halved.items():
        _halve(fetches[value], next(d for d, axis in fetches[value].dimensions.items() if axis is tiling.columns), plan)


def _halve(fetch: Op, dimension: int, plan: Plan) -> None:
    atoms = tuple(count // 2 if d == dimension else count for d, count in enumerate(fetch["box"].atoms))
    fetch.attrs |= {"box": make_box(fetch, atoms, plan.target), "halved": dimension}
    fetch.result.layout = fetch["box"].layout
