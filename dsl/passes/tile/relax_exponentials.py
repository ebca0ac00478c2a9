"""Takes a cheaper exponential where 16 bits are all that is kept of it, as of attention's probabilities.

It rounds the exponent once more, so the result may be off by an ulp for each unit of the argument: under 2^-16 of it.
An argument that was itself computed is as uncertain already. The result must be rounded for a matmul, and the
launch must store nothing wider than 16 bits.
"""

from tilewright.analysis.matmuls import find_matmuls
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Cast, Map, Store, is_map
from tilewright.ir.tile import Op
from tilewright.passes.plan import Plan


def relax_exponentials(launch: Launch, plan: Plan) -> None:
    has_exp = any(op.function == "exp" for op in launch.body.find(Map))
    if not has_exp or any(store.plane.dtype.bits > 16 for store in launch.body.find(Store)):
        return
    definitions = launch.body.definitions()

    def source(op: Op | None) -> Op | None:
        return op and definitions.get(op.operands[0])

    for matmul in (matmul for matmul in find_matmuls(launch, plan.target) if matmul.is_matrix):
        for cast in (definitions.get(x.value) for x in (matmul.left, matmul.right) if x.value.dtype.bits <= 16):
            exp = source(cast) if isinstance(cast, Cast) else None
            if is_map(exp, "exp") and isinstance(source(exp), Map):
                exp.function = "rough_exp"
                plan.note(exp, "exp rounds its exponent once more, since 16 bits are kept of it")
