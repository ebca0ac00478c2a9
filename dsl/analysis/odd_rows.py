"""The rows that don't start and end on multiples of 16 bytes, and whether their tiles can be moved so that they do."""

from typing import NamedTuple

from tilewright.analysis.axes import segments_along
from tilewright.analysis.vectors import WIDEST_BITS
from tilewright.core.index import Expr, divides
from tilewright.ir.ops import Access, Dot, Elementwise, Grid, Index, Load, Loop, Pick, Reduce, Source, Store
from tilewright.ir.planned_ops import Origin
from tilewright.ir.tile import Axis, Block, Op, joined_axes
from tilewright.targets.model import Target


class Shift(NamedTuple):
    """Tiles along `axis` can start early, by as many elements as `leader`'s row starts after an aligned address."""

    axis: Axis
    leader: Access
    scope: Op  # the loop over that axis, or else the innermost grid

    @property
    def period(self) -> int:
        """The elements in 16 bytes."""
        return WIDEST_BITS // self.leader.plane.dtype.bits

    @property
    def rows(self) -> list[Axis]:
        """The leader's other axes, which must have tiles of one, since each row has its own shift."""
        return [axis for axis in self.leader.accessed_axes if axis is not self.axis]


def odd_accesses(body: Block, target: Target) -> list[Access]:
    """The loads and stores along such rows, in a kernel whose threads move all the data themselves."""
    if body.find(Dot) or target.engine.stores_for == "block":
        return []
    plain = (op for op in body.find(Load, Store) if _is_plain(op))
    return [op for op in plain if op.plane.alignment < 16 or not divides(16, _row_bytes(op))]


def _row_bytes(access: Access) -> Expr:
    return access.plane.shape[access.plane.inner] * access.plane.atom_bytes


def _is_plain(access: Access) -> bool:
    axis, plane = access.contiguous_axis, access.plane
    if not axis or axis.bounds or access.tensor.scales or (isinstance(access, Store) and access.merge):
        return False
    is_alone = access.named_axes.count(axis) == 1 and axis not in joined_axes(access.positions)
    return is_alone and plane.regular and plane.dtype.bits >= 8 and access.index[plane.inner].offset is None


def find_shifts(body: Block, target: Target) -> list[Shift]:
    """The largest access along an axis leads, and a store before a load, since narrow stores cost more."""
    odd, found = [] if body.find(Pick) else odd_accesses(body, target), []
    for axis in dict.fromkeys(op.contiguous_axis for op in odd):
        assert axis
        along = [op for op in body.find(Load, Store) if op.contiguous_axis is axis]
        leader = max(along, key=lambda op: (len(op.named_axes), isinstance(op, Store), op in odd))
        scope = next((loop for loop in body.find(Loop) if loop.axis is axis), body.find(Grid)[-1])
        is_direct = all(entry.axis and entry.offset is None for entry in leader.index)
        if leader in odd and leader.plane.alignment < 16 and is_direct and _can_move(axis, leader, scope, body):
            found.append(Shift(axis, leader, scope))
    return [shift for shift in found if not _needs_several_rows(shift, body)]


def _needs_several_rows(shift: Shift, body: Block) -> bool:
    """Whether tiles of one row would cut a segment, or leave a transpose or a sum of rows an element at a time."""
    rows = {axis for axis in shift.rows if not axis.each}
    along = [op for op in body.find(Access) if shift.axis in op.named_axes]
    is_transposed = any(op.contiguous_axis in rows for op in along)
    merges_rows = any(isinstance(op, Store) and op.merge and not rows <= {*op.accessed_axes} for op in along)
    return is_transposed or merges_rows or not rows.isdisjoint(segments_along(body.walk()))


def _can_move(axis: Axis, leader: Access, scope: Op, body: Block) -> bool:
    """Whether the row is known before the tiles start, and nothing can tell where they do."""
    inner = {loop.axis for loop in scope.blocks[0].find(Loop)}
    if inner.intersection(leader.named_axes) or any(x.whole or x.parent for x in leader.named_axes if x is not axis):
        return False
    # The last tile of a grid may be empty.
    may_reduce = axis not in scope.named_axes or isinstance(scope, Loop)

    def is_indifferent(op: Op) -> bool:
        if isinstance(op, Access):
            entries = [entry for entry in op.index if entry.axis is axis]
            return bool(entries) and not op.tensor.scales and all(entry.offset is None for entry in entries)
        if isinstance(op, Index | Reduce):
            return op.segment == 1 and (isinstance(op, Index) or may_reduce or op.axis is not axis)
        return bool(op.blocks) or (isinstance(op, Source | Elementwise) and not isinstance(op, Origin))

    touching = (op for op in body.walk() if axis in (*op.named_axes, *joined_axes([*op.operands, *op.results])))
    return all(map(is_indifferent, touching))
