"""Names what the author didn't, after what they did: a value after its source, and a ring after its tensors."""

from collections.abc import Mapping

from tilewright.ir.launch import COMPUTE, LOAD, Launch, Ring
from tilewright.ir.ops import Access, Cast, Index, InRange, Map, Reduction, Scalar
from tilewright.ir.planned_ops import AsyncLoad, CrossThreadReduce, Mask, Mma, TmemLoad, ZeroOutside
from tilewright.ir.tile import Op, Value

_WORDS = {
    "add": "sum",
    "sub": "difference",
    "mul": "scaled",
    "div": "quotient",
    "floordiv": "quotient",
    "mod": "remainder",
    "max_nan": "max",
    "select": "chosen",
    "shl": "shifted",
    "shr": "shifted",
    **dict.fromkeys(("lt", "le", "eq", "ne"), "test"),
}
_MOST_TENSORS = 3  # in a ring's name


def value_name(value: Value, definitions: Mapping[Value, Op]) -> str:
    """The author's; or else its nearest named source, and what was done last: `score_max`, `p_bf16`."""
    if value.name or value not in definitions:
        return value.name or "carried"
    return "_".join(filter(None, [_source(value, definitions), _outcome(definitions[value], value)]))


def _source(value: Value, definitions: Mapping[Value, Op]) -> str | None:
    sources, seen = [value], {value}
    for source in sources:
        op = definitions.get(source)
        if source.name or not op:
            return source.name
        if isinstance(op, Access | Index):
            return op.plane.name if isinstance(op, Access) else op.axis.name
        if not isinstance(op, Scalar):
            fresh = [x for x in op.operands[isinstance(op, Mask | ZeroOutside) :] if x not in seen]
            sources += fresh
            seen.update(fresh)
    return None


def _outcome(op: Op, value: Value) -> str:
    match op:
        case Mask() | ZeroOutside():
            return "masked"
        case InRange():
            return "inside"
        case Map() | Reduction() | CrossThreadReduce():
            return _WORDS.get(op.function, op.function)
        case Cast():
            return value.dtype.name
        case Index():
            return "index"
        case Mma():
            return "product"
    return "tile" if value.axes else "value"


def ring_prefix(launch: Launch, ring: Ring) -> str:
    """Of its variables and constants: `kv_`. The only ring that is loaded needs none."""
    if ring.producer == LOAD:
        names = [load.tensor.name for channel in ring.channels for load in channel] if len(launch.rings) > 1 else []
    else:
        reads = [op for op in launch.body.find(TmemLoad) if op.ring is ring]
        usual = "operand" if ring.producer == COMPUTE else "acc"
        names = [op.result.name for op in (*ring.stores, *reads) if op.result.name] or [usual]
    names = [*dict.fromkeys(names)][:_MOST_TENSORS]
    return ("" if all(len(name) == 1 for name in names) else "_").join(names) + "_" * bool(names)


def place_name(launch: Launch, owner: Ring | Op, definitions: Mapping[Value, Op]) -> str:
    """Of where it lies in shared memory, or in a slot."""
    if isinstance(owner, Ring):
        return f"{ring_prefix(launch, owner)}ring"
    if isinstance(owner, Access):
        return f"{owner.plane}_{'in_slot' if isinstance(owner, AsyncLoad) else 'staging'}"
    name = value_name(owner.results[0], definitions) if owner.results else owner.name
    return f"{name}_{'in_slot' if any(owner in ring.stores for ring in launch.handoffs) else 'buffer'}"
