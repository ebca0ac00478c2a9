"""The loads of matmuls that a copy engine may bring whole, to be zeroed outside a range afterwards."""

from dataclasses import replace

from tilewright.ir.ops import Cast, InRange, Load, Window
from tilewright.ir.planned_ops import ZeroOutside
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Value, has_axes
from tilewright.targets import Target


def clearable_load(value: Value, edit: Rewriter, target: Target) -> Load | None:
    """The load of a tensor with no scales that a matmul's operand is, or was converted from."""
    while isinstance(op := edit.definitions.get(value), Cast) and has_axes(value, op.operands[0].axes):
        value = op.operands[0]
    if not isinstance(op, Load) or op.tensor.scales or op.window or op.plane.atom.digits:
        return None
    # Where a warp of its own multiplies, that one clears the tile, and no other could tell when it has.
    return op if len(edit.users[value]) == 1 or not target.tensor_columns else None


def inside(window: Window, first: Value, last: Value, build: Builder) -> Value:
    """Whether the positions from `first` to `last` lie in it."""
    axis, start, stop = window
    is_before = build.map(InRange(edge=axis), last, build.scalar(stop))
    if start == axis.start:
        return is_before
    return build.map("and", build.map(InRange("le", edge=axis), build.scalar(start), first), is_before)


def zeroed_outside(value: Value, window: Window, build: Builder) -> Value:
    positions = build.index(window.axis)
    return build.add(ZeroOutside(), [inside(window, positions, positions, build), value], replace(value))
