"""Takes out of a loop the work on a matmul's operand that is the same in every iteration, such as attention's queries.

Only where the instruction reads shared memory, since there the operand can wait without taking registers.
"""

from tilewright.analysis.dependences import Dependences
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Loop, Pick
from tilewright.ir.planned_ops import Mma
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Op, joined_axes
from tilewright.passes.plan import Plan


def hoist_operands(launch: Launch, plan: Plan) -> None:
    stored = launch.stored()
    for loop in reversed(launch.body.find(Loop)):
        (body,), graph, edit = loop.blocks, Dependences(loop.blocks[0]), Rewriter(launch.body)
        if body.find(Bind, Pick):
            continue
        varying = {op for op in body.ops if _varies(op, loop, stored)}
        varying |= graph.after([*body.parameters, *(x for op in varying for x in op.results)])
        operands = (x for op in body.own(Mma) if op.tiling.instruction.reads_shared for x in op.multiplied)
        fixed = [op for op in map(graph.definitions.get, operands) if op and op not in varying]
        edit.erase(*(ops := graph.before(fixed)))
        edit.insert_before(loop, *ops)


def _varies(op: Op, loop: Loop, stored: set[int]) -> bool:
    return not op.is_repeatable(stored) or loop.axis in (*op.named_axes, *joined_axes(op.results))
