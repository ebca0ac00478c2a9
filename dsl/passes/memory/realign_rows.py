"""Keeps accesses wide along rows that don't start and end on multiples of 16 bytes, such as those of 50257 logits.

Such an access becomes guarded: a thread moves 16 bytes at once where it finds them aligned and in range, and else goes
element by element. That is right at any address. To make it the rule, a row's tiles start early by its misalignment:

    for n ...                  becomes     for n, up to its extent + early ...
        x[m, n], n.index                       x[m, n - early], n.index - early
"""

from tilewright.analysis.odd_rows import Shift, find_shifts, odd_accesses
from tilewright.core.index import ZERO, Var, divides, narrow
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Bind, Index, InRange, Loop
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Subscript, Value
from tilewright.passes.plan import Plan


def realign_rows(launch: Launch, plan: Plan) -> None:
    if not plan.schedule.realign:
        return
    odd, shifts = odd_accesses(launch.body, plan.target), list(filter(_fits, find_shifts(launch.body, plan.target)))
    leaders = {shift.leader.contiguous_axis: shift.leader for shift in shifts}
    for op in odd:
        leader = leaders.get(op.contiguous_axis)
        op.is_guarded = op.index == leader.index if leader else op.plane.alignment == 16
    for shift in shifts:
        _start_early(shift, launch)
        plan.note(shift.leader, f"tiles of {shift.axis} start where {shift.leader.plane} is aligned to 16 bytes")


def _fits(shift: Shift) -> bool:
    """Reductions are masked only where the tiles don't divide the extent. The first tile must not be empty."""
    axis, period = shift.axis, shift.period
    has_room = axis.extent.low + period - 1 <= axis.size if axis.whole else axis.size >= 2 * period
    return has_room and not divides(axis.size, axis.extent) and all(x.size == 1 for x in shift.rows)


def _start_early(shift: Shift, launch: Launch) -> None:
    (axis, _, scope), edit = shift, Rewriter(launch.body)
    early = Var(f"{axis}_early", high=shift.period - 1)
    with edit.before(scope if isinstance(scope, Loop) else scope.blocks[0].ops[0]) as build:
        build.effect(Bind(early), [amount := _misalignment(shift, build)])
    for test in (op for op in launch.body.find(InRange) if op.edge is axis):
        with edit.replacing(test) as build:
            build.map("and", build.map("le", 0, test.operands[0]), build.map("lt", *test.operands))
    for index in (op for op in launch.body.find(Index) if op.axis is axis):
        with edit.replacing(index) as build:
            build.map("sub", build.index(axis), amount)
    for op in launch.body.find(Access):
        op.index = tuple(Subscript(axis, 0 - early) if entry.axis is axis else entry for entry in op.index)
    axis.bounds = (ZERO, axis.extent + early) if isinstance(scope, Loop) else None
    axis.extent += shift.period - 1


def _misalignment(shift: Shift, build: Builder) -> Value:
    plane, mask = shift.leader.plane, shift.period - 1
    total = build.scalar(narrow(plane.pointer % 16 // plane.atom_bytes))
    for axis, stride in zip(shift.leader.named_axes, plane.strides, strict=True):
        if axis is not shift.axis and not divides(16, stride):
            step = build.scalar(narrow(stride % 16 // plane.atom_bytes))
            total = build.map("add", total, build.map("mul", build.map("and", build.origin(axis), mask), step))
    return build.map("and", total, mask)
