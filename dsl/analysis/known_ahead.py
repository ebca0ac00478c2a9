"""What can be computed before its time: outside a loop, or by another role."""

from collections.abc import Sequence

from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Loop, Pick
from tilewright.ir.tile import Axis, Block, Op, Value, joined_axes


def invariant_scalars(body: Block, axes: Sequence[Axis], stored: set[int]) -> list[Op]:
    """The operations of `body` that give the same scalar for every tile of `axes`."""
    inside, found = set(body.parameters), []
    for op in body.ops:
        is_scalar = isinstance(op, Bind) or (op.is_repeatable(stored) and not op.result.axes)
        if is_scalar and inside.isdisjoint(op.operands) and not any(axis in axes for axis in op.named_axes):
            found.append(op)
        else:
            inside.update(op.results)
    # Any other of these gives variables values that change from iteration to iteration.
    return found if set(found).issuperset(body.find(Bind, Pick)) else []


def scalars_known_ahead(launch: Launch) -> set[Value]:
    known, stored = set[Value](), launch.stored()
    for op in launch.body.walk():
        if op.is_repeatable(stored) and not op.result.axes and known.issuperset(op.operands):
            known.add(op.result)
        elif isinstance(op, Loop) and known.issuperset(op.operands) and _is_scalar(op.blocks[0], known, stored):
            known.update(op.results)
    return known


def _is_scalar(body: Block, known: set[Value], stored: set[int]) -> bool:
    """Whether a loop's body computes only scalars, from those that are known and those that it carries."""
    own = {*body.parameters, *body.definitions()}
    needed = {*body.yields, *(value for op in body.ops for value in op.operands)} - own
    return all(op.is_repeatable(stored) for op in body.ops) and not joined_axes(own) and needed <= known


def known_ahead(launch: Launch) -> set[Op]:
    """The operations of which another role can tell whether they run, and with which scalars."""
    known, found = scalars_known_ahead(launch), set[Op]()

    def visit(block: Block) -> None:
        for op in block.ops:
            if isinstance(op, Loop) or known.issuperset(x for x in op.operands if not x.axes):
                found.add(op)
                for inner in op.blocks:
                    visit(inner)

    if all(known.issuperset(op.operands) for op in launch.body.find(Bind, Pick)):
        visit(launch.body)
    return found
