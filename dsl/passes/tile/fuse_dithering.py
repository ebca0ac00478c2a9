"""Makes one operation of the fifteen that round stochastically to FP4, where a target rounds a word of codes at once.

The bytes stay the same. `language.quantize` alone writes these operations, since an author can't take a float's bits.
"""

from tilewright.core.dtypes import E2M1
from tilewright.ir.tile import Op, Value
from tilewright.passes.plan import Launch, Plan

# Paths up from the rounded value. Each step is a function, and which of its operands to follow.
_SIGNED = [("select", 1), ("from_bits", 0)]
_TO_BITS = [*_SIGNED, ("or", 1), ("and", 0)]
_TO_NOISE = [*_SIGNED, ("or", 0), ("bits", 0), ("sub", 0), ("from_bits", 0), ("and", 0), ("add", 1), ("shl", 0)]


def fuse_dithering(launch: Launch, plan: Plan) -> None:
    casts = [op for op in launch.body.find("cast") if op.result.dtype == E2M1 and plan.target.dithers]
    definitions = launch.body.definitions() if casts else {}
    for (rounded,) in (cast.operands for cast in casts):
        bits, noise = (_follow(definitions, rounded, path) for path in (_TO_BITS, _TO_NOISE))
        if bits and noise:
            definitions[rounded].operands = [bits, noise]
            definitions[rounded].attrs["function"] = "stochastic_e2m1"


def _follow(definitions: dict[Value, Op], value: Value, path: list[tuple[str, int]]) -> Value | None:
    for function, operand in path:
        if value not in definitions or definitions[value].attrs.get("function") != function:
            return None
        value = definitions[value].operands[operand]
    return value
