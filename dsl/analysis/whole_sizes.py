"""The tile of a whole axis: a power of two, unless much would be computed on the padding and nothing needs it."""

import math
from collections.abc import Iterator

from tilewright.analysis.axes import axes_in, segments_along
from tilewright.analysis.matmuls import Matmul, find_matmuls
from tilewright.core.integers import power_of_two, round_up
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Dot, Gather, Relabel, Scan, Slice, Sort
from tilewright.ir.tile import Axis
from tilewright.ir.tiling import Joint, parts
from tilewright.targets import Target

PADDED_SIDE = 64  # up to which a matmul's whole side may be padded, for the sake of its warps
_STEP, _WIDE_STEP = 32, 64
_WIDEST = 256  # that one instruction covers. Several must each start at a panel of shared memory
_LONG_ROW = 1024
_PANEL_BITS = 512  # narrower ones are slow to copy


def whole_sizes(launch: Launch, target: Target) -> dict[Axis, int]:
    """The least for each. Those of one extent, which may be renamed to each other, are trimmed alike."""
    segments = segments_along(launch.body.walk())
    sizes = {x: power_of_two(max(x.extent.low, segments.get(x, 1))) for x in axes_in(launch.body) if x.whole}
    if all(size - axis.extent.low < _STEP for axis, size in sizes.items()):
        return sizes
    matmuls = [matmul for matmul in find_matmuls(launch, target, is_sized=False) if matmul.is_matrix]
    trimmed = {axis.extent for x in matmuls for axis in (x.left.axis, x.right.axis, x.k) if axis in sizes}
    trimmed -= {axis.extent for axis in (*segments, *_counted_in_bits(launch, matmuls, target)) if axis}
    for axis in (axis for axis in sizes if axis.extent in trimmed):
        rows = (op for op in launch.body.find(Access) if (x := op.contiguous_axis) and x.extent == axis.extent)
        steps = (_PANEL_BITS // op.plane.dtype.bits for op in rows)
        step = math.lcm(_STEP if axis.extent.low <= _WIDEST else _WIDE_STEP, *steps)
        sizes[axis] = min(sizes[axis], round_up(axis.extent.low, step))
    return sizes


def short_rows(launch: Launch) -> dict[Axis, int]:
    """In a kernel with no matmul, the long whole axes for which three quarters of their tile will do, and that size."""
    kept = {axis.extent for axis in _rearranged(launch) if axis}
    sizes = {x: power_of_two(x.extent.low) for x in axes_in(launch.body) if x.whole and x.extent not in kept}
    found = {x: 3 * size // 4 for x, size in sizes.items() if size >= _LONG_ROW and 4 * x.extent.low <= 3 * size}
    uneven = {x.extent for x, length in segments_along(launch.body.walk()).items() if found.get(x, 0) % length}
    return {} if launch.body.find(Dot) else {x: size for x, size in found.items() if x.extent not in uneven}


def _rearranged(launch: Launch) -> Iterator[Axis | None]:
    """The axes that something cuts, permutes or joins by the bits of their coordinates."""
    for op in launch.body.walk():
        if isinstance(op, Slice):
            yield from (op.old, op.new)
        elif isinstance(op, Gather | Scan | Sort):
            yield from (op.axis, op.new if isinstance(op, Sort) else None)
        elif isinstance(op, Relabel) and len(op.old) != len(op.new):
            yield from (*op.old, *op.new)


def _counted_in_bits(launch: Launch, matmuls: list[Matmul], target: Target) -> Iterator[Axis | None]:
    """Those, and the axes that a matmul's operands need likewise."""
    yield from _rearranged(launch)
    for op in (op for op in launch.body.find(Access) if op.tensor.scales or op.plane.atom.digits):
        yield from op.accessed_axes
    for matmul in matmuls:
        for operand in matmul.left, matmul.right:
            yield from parts(operand.axis) if isinstance(operand.axis, Joint) else ()
            # An accumulator becomes an operand by an order of K, unless the two lie alike.
            if operand.is_product and (target.instructions[0].b or operand.value.dtype.bits == 8):
                yield matmul.k
