"""How wide a thread's accesses can be, and the layout that makes a warp's accesses adjacent."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from tilewright.analysis.boxes import row_digits, whole
from tilewright.core.index import ZERO, divides, expr, known
from tilewright.core.integers import cdiv, power_of_two
from tilewright.core.layouts import BIT, LANE, REG, WARP, Digit, Layout, packed, take, volume
from tilewright.ir.ops import Access, Load, Store
from tilewright.ir.planned_ops import LocalLoad
from tilewright.ir.tile import Axis, joined_axes
from tilewright.targets.model import Target, TransposingLoad

WIDEST_BITS = 128
_Access = TypeVar("_Access", bound=Access)
_ENDLESS = 2**40
_CROSS_LANES, _PACKED_CROSS_LANES = 4, 8  # along a second axis; more where each has only a word of codes


def in_memory_order(
    layout: Layout, memory: Layout, bits: int, fits: Callable[[Digit, int], bool] = lambda digit, nbytes: True
) -> tuple[Layout, int]:
    """`layout` with its registers sorted by address, and how many of the first form one aligned access.

    `memory` gives the bit address of the digits whose place is known. `fits` may forbid widening the access by a
    digit to a number of bytes.
    """

    def place(digit: Digit) -> float:
        return known(memory.index(BIT, {digit.axis: expr(digit.weight)})) or math.inf

    ordered, width = layout.sort_registers(place), 1
    rest = ordered.of(REG)
    while 2 * width * bits <= WIDEST_BITS:
        taken, rest = take(rest, 2)
        if not taken or place(taken[0]) != width * bits or not fits(taken[0], 2 * width * bits // 8):
            break
        width *= 2
    return ordered, width


def transposing_load(layout: Layout, memory: Layout, bits: int, target: Target) -> TransposingLoad | None:
    """The target's load for a tile whose neighbours in memory go to neighbouring lanes, if it has one."""
    lanes, first = layout.of(LANE), memory.of(BIT)[:1]
    for load in target.transposing_loads if lanes and first else ():
        ends = lanes[0], *first
        is_across = all(x.axis is lanes[0].axis and x.weight == 1 and x.extent % load.width == 0 for x in ends)
        is_whole = lanes[0].stride == 1 and volume(take(layout.of(REG), load.width)[0]) == load.width
        if load.bits == bits and is_across and is_whole:
            return load
    return None


def _matrix_sides(layout: Layout, per_word: int) -> tuple[list[Digit], list[Digit]] | None:
    """The digits of the two sides of the matrix that each register makes up across a warp, if it does.

    Along the first lie the register's elements and four lanes.
    """
    word, (four, eight) = take(layout.of(REG), per_word)[0], take(layout.of(LANE), 4)
    is_whole = (volume(word), volume(four), volume(eight)) == (per_word, 4, 8)
    is_apart = {x.axis for x in (*word, *four)}.isdisjoint(x.axis for x in eight)
    return ([*word, *four], eight) if is_whole and is_apart else None


def has_core_matrices(layout: Layout) -> bool:
    """Whether each pair of registers makes up an 8 x 8 matrix across a warp, as those of an accumulator do."""
    return all(map(_is_dense, sides)) if (sides := _matrix_sides(layout, 2)) else False


def _is_dense(digits: list[Digit]) -> bool:
    """Whether they count from the low end of each of their axes, with no gap."""
    return all(x.weight == volume(y for y in digits[:i] if y.axis is x.axis) for i, x in enumerate(digits))


def matrix_rows(layout: Layout, memory: Layout, bits: int) -> tuple[Layout, bool] | None:
    """If a tile can move as matrices of eight 16-byte rows: the row that a lane addresses, and if they are turned."""
    first = memory.of(BIT)[:1]
    if bits > 16 or not first or first[0].weight != 1 or first[0].extent % (WIDEST_BITS // bits):
        return None
    if not (sides := _matrix_sides(layout, 32 // bits)):
        return None
    for is_transposed, (row, across) in [(False, sides), (True, sides[::-1])][: 1 + (bits == 16)]:
        if _is_dense(row) and all(digit.axis is first[0].axis for digit in row):
            return Layout(packed(across, LANE)), is_transposed
    return None


def local_width(load: LocalLoad, target: Target) -> int:
    """How many elements arrive together: a word of them, where one instruction spreads a matrix over the lanes."""
    (tile,), layout = load.operands, load.result.register_layout.coarsen(load.result.constancy)
    read = layout, tile.shared_layout.bits, tile.dtype.bits
    as_matrices = target.loads_matrices and matrix_rows(*read)
    return 32 // tile.dtype.bits if as_matrices or transposing_load(*read, target) else in_memory_order(*read)[1]


def global_order(access: Access, layout: Layout) -> tuple[Layout, int]:
    """`in_memory_order` for a load or a store. Unless guarded, an access never straddles an edge."""
    plane, axes = access.plane, access.dimensions
    gathered = joined_axes(access.positions)

    def fits(digit: Digit, nbytes: int) -> bool:
        if nbytes == 1 and isinstance(access, Store):  # a pair of codes, which no edge of a store parts
            return True
        if access.is_guarded:
            return digit.axis is access.contiguous_axis
        d, axis = next((d, axis) for d, axis in axes.items() if axis is digit.axis)
        edges = plane.shape[d], axis.start, access.index[d].offset or ZERO, expr(axis.size)
        is_own_edge = axis.bounds or access.index[d].offset is not None
        aligned = all(divides(2 * digit.weight, edge) for edge in (*edges, *[axis.stop] * bool(is_own_edge)))
        return aligned and nbytes <= plane.alignment and axis not in gathered

    is_binary = all(granule & (granule - 1) == 0 for granule in plane.granules)
    memory = Layout(row_digits(plane, axes, _ENDLESS) if is_binary else plane.atom.rename(axes).digits)
    return in_memory_order(layout.coarsen(access.constancy), memory, plane.dtype.bits, fits)


def _in_one_thread(axes: tuple[Axis, ...]) -> Layout:
    return Layout(packed(whole(axis) for axis in reversed(axes)))


def best_width(access: Access) -> int:
    """How many elements a thread can access at once, in the layout that suits this access alone."""
    layout = _in_one_thread(access.accessed_axes)
    return shifted_width(access, layout) or global_order(access, layout)[1]


def aligned_down(access: _Access, width: int, runs: int = 0) -> _Access:
    """The access with its offset along the contiguous axis rounded down to a multiple of `width`, and that many on."""
    moved, d = access.copy(access.operands, access.results), access.plane.inner
    entry = replace(access.index[d], offset=((access.index[d].offset or ZERO) // width + runs) * width)
    moved.index = (*access.index[:d], entry, *access.index[d + 1 :])
    return moved


def shifted_width(access: Access, layout: Layout) -> int:
    """If only its offset keeps a load narrow, the length of the aligned runs that it can be cut from; else 0."""
    plane, bits = access.plane, access.plane.dtype.bits
    if not (isinstance(access, Load) and access.contiguous_axis and access.index[plane.inner].offset):
        return 0
    if not 8 <= bits <= 32 or plane.granules[plane.inner] > 1 or plane.atom.digits:
        return 0
    width = global_order(aligned_down(access, WIDEST_BITS // bits), layout)[1]
    return width if width > 2 * global_order(access, layout)[1] else 0


def deal(digits: list[Digit], count: int) -> tuple[list[Digit], list[Digit]]:
    """As many of the digits' values as divide `count`, from the first digits that have them; and the rest."""
    dealt, rest = list[Digit](), list[Digit]()
    for digit in digits:
        low, high = digit.cut(math.gcd(digit.extent, count // volume(dealt)))
        dealt.append(low)
        rest.append(high)
    return dealt, rest


def by_rows(rows: Axis, k: Axis, block: int, lanes: int, warps: int) -> Layout:
    """The layout in which a thread holds whole rows, with one element for each `block` of K."""
    by_lane, rest = deal([whole(rows)], lanes)
    by_warp, rest = deal(rest, warps)
    own = Digit(k, block, k.size // block, REG, 1)
    return Layout([*packed([own, *rest]), *packed(by_lane, LANE), *packed(by_warp, WARP)])


def transposing(rows: Axis, k: Axis, bits: int, widest: int, lanes: int, warps: int) -> tuple[Layout, int] | None:
    """The layout in which each thread has whole words both ways, and how many bytes it has along the rows.

    Eight lanes follow the rows, and the next fill 16 bytes of K, so that their stores can meet every bank.
    None if the tile is too small to give every thread such a block.
    """
    word = 32 // bits
    for nbytes in (nbytes for nbytes in (16, 8, 4) if nbytes <= widest):
        along, across = take([whole(rows)], nbytes * 8 // bits)
        first, across = deal(across, 8)
        spare = rows.size * k.size // (lanes * warps * volume(along))
        deep, down = take([whole(k)], math.gcd(WIDEST_BITS // bits, max(spare, word)))
        second, down = deal(down, WIDEST_BITS // bits // volume(deep))
        by_lane, rest = deal([*first, *second, *across, *down], lanes)
        by_warp, rest = deal(rest, warps)
        if volume(deep) >= word and volume([*by_lane, *by_warp]) == lanes * warps:
            return Layout([*packed([*along, *deep, *rest]), *packed(by_lane, LANE), *packed(by_warp, WARP)]), nbytes
    return None


def coalesced(
    axes: tuple[Axis, ...], access: Access | None, lanes: int, warps: int, together: Mapping[Axis, int] = {}
) -> Layout:
    """The layout in which neighbouring lanes make `access` at neighbouring addresses, as widely as they may.

    A thread holds at least `together[axis]` neighbours along an axis. Where that is another axis than the access's,
    neighbouring lanes take the next ones, so that the warp's own tile is wide both ways.
    """
    everything, width = _in_one_thread(axes), 1
    if access:
        everything, width = global_order(access, everything)
    digits = everything.of(REG)
    if not digits:
        return everything
    first = digits[0].axis
    width = math.gcd(width, power_of_two(cdiv(volume(digits), lanes)))  # a narrower access is better than idle lanes
    # A permuted row scatters neighbours. Keeping eight together lets their source be read in whole words.
    near = [d.stride * d.extent for d in everything.along(first) if d.weight * d.extent <= 8 and width > 1]
    own, rest = take(digits, max(width, together.get(first, 1), *near))
    by_lane: list[Digit] = []
    for second in [axis for axis in together if axis is not first and axis in axes][:1]:
        room = max(2, volume(rest) // (lanes * warps))
        more, across = take([d for d in rest if d.axis is second], math.gcd(together[second], room))
        by_lane, across = deal(across, _PACKED_CROSS_LANES if together.get(first, 1) > 2 else _CROSS_LANES)
        own, rest = [*own, *more], [*(d for d in rest if d.axis is not second), *across]
    along, rest = deal(rest, lanes // volume(by_lane))
    by_warp, rest = deal(rest, warps)
    return Layout([*packed([*own, *rest]), *packed([*along, *by_lane], LANE), *packed(by_warp, WARP)])
