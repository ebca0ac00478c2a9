"""Shares a side of a matmul's tile among its parts, so that little of it lies past their edges.

An image of 56 x 56 takes 28 tiles of 8 x 16, an eighth of which is waste, or 14 of 28 x 8 with none.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from tilewright.core.integers import cdiv, power_of_two
from tilewright.ir.tile import Axis
from tilewright.ir.tiling import Joint

_Tiles = dict[str, int]
_KEPT = 2  # ways to share one size that are equally good


def joint_tiles(
    joint: Joint,
    sizes: Sequence[int],
    step: int,
    multiples: Mapping[str, int],
    given: Mapping[str, int],
    extents: Mapping[Axis, int],
) -> list[_Tiles]:
    """For each size of the side that needs fewer tiles than any smaller one, its parts' best sizes.

    Beside a whole axis, an extent is a length that changes from call to call, so only `sizes` are tried. Otherwise any
    multiple of `step` is. A part's size is a multiple of its entry in `multiples`, unless it is `given`.
    """
    own = [axis for axis in joint.parts if axis.is_scheduled]
    is_free = len(own) > 1 or any(axis.name in given for axis in own)
    totals = range(step, max(sizes) + 1, step) if is_free else [size for size in sizes if size % step == 0]

    def count(tiles: _Tiles) -> int:
        return math.prod(cdiv(extents[axis], tiles[axis.name]) for axis in own)

    def rank(tiles: _Tiles) -> tuple[int, int, list[int]]:
        """Of those that waste as much, long runs along the last parts are the best for a copy engine."""
        overhang = math.prod(cdiv(tiles[axis.name], power_of_two(extents[axis])) for axis in own[1:])
        return count(tiles), overhang, [-tiles[axis.name] for axis in reversed(own)]

    found: list[_Tiles] = []
    for total in totals:
        best = sorted(_ways(joint, total, multiples, given), key=rank)[:_KEPT]
        if best and (not found or count(best[0]) < count(found[-1])):
            found += [tiles for tiles in best if rank(tiles)[:2] == rank(best[0])[:2]]
    return found or [{axis.name: given.get(axis.name, multiples.get(axis.name, 1)) for axis in own}]


def _ways(joint: Joint, total: int, multiples: Mapping[str, int], given: Mapping[str, int]) -> Iterator[_Tiles]:
    """Every part but the first is a power of two, which no lane's or warp's share straddles."""
    first, *rest = joint.parts

    def options(axis: Axis, sizes: list[int]) -> list[int]:
        if axis.whole or axis.name in given:
            return [power_of_two(axis.extent.low) if axis.whole else given[axis.name]]
        return [size for size in sizes if size % multiples.get(axis.name, 1) == 0]

    powers = [2**i for i in range(total.bit_length()) if total % 2**i == 0]
    for inner in itertools.product(*(options(axis, powers) for axis in rest)):
        outer, spare = divmod(total, math.prod(inner))
        if not spare and outer in options(first, [outer]):
            yield {axis.name: size for axis, size in zip(joint.parts, (outer, *inner)) if axis.is_scheduled}
