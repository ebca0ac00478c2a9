"""Lists the schedules that could serve a call, best first. Those that the constraints rule out are never made."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import or_

from tilewright.analysis.matmuls import axes_used, kind_of
from tilewright.analysis.tables import WHOLE
from tilewright.core.integers import cdiv, power_of_two, round_up
from tilewright.core.layouts import REG
from tilewright.core.schedule import Schedule
from tilewright.ir.hardware import ROWS
from tilewright.ir.ops import Store
from tilewright.ir.tile import Axis
from tilewright.ir.tiling import Joint, parts
from tilewright.scheduling.cost import Grouping, crowding, estimates, likely_longest
from tilewright.scheduling.joint_tiles import joint_tiles
from tilewright.scheduling.summary import KernelSummary, OrientedMatmul
from tilewright.scheduling.vector_candidates import vector_candidates
from tilewright.scheduling.work import Shape, least_k, may_pair
from tilewright.targets import Target

_SIZES = (16, 32, 64, 128, 192, 256)
_RAGGED_SIZES = (8, 24, 48, 80, 96, 144, 160)  # for a group's rows, since a second tile reads its weights again
_TOKEN_SIZES = (48, 96)  # for the tokens that meet weights as those are decoded
_MOST_WARPS, _LATENCY_WARPS = 12, 16  # for a matmul; and for one by a small matrix, or by a few tokens of each expert
_MOST_SPLITS, _FEW_ROWS = 128, 128
_CLUSTERED_TRIALS = 16
_MOST_PIECES, _STREAMED_WAVES = 16, 6  # of a tile and of a grid under stream-K, which takes no bands for the cache
_FITTED_WAVES = 4  # up to which a tile's width is fitted to the waves
_FITTED_SIDE = 128  # the rows of such a tile, and the columns that it must exceed
_FITTED_PRICE = 1.04  # for the build that such a width costs
_MOST_PARTS = 8
_ROW_BITS = 512
_PROMOTED_K = 128  # up to which a tile grows to a scale block, so that its sums are scaled less often
_LEAST_TERMS = 2**13  # of one matmul in a batch, for it to be worth an item of its own
_NARROW_STORES = 1.02  # the price of the orientation in which a thread's results aren't neighbours in memory
_LATENCY = 0.3  # the power by which the time of a matmul by a small matrix falls with its warps, on an H100


def candidates(
    summary: KernelSummary, constraints: Schedule, extents: Mapping[Axis, int], *, fitted: bool, frugal: bool
) -> Iterator[Schedule]:
    """`fitted` adds tiles that cut these very extents into equal parts, which would cost a build for each size.

    `frugal` adds tiles whose only merit is that they need few registers.
    """

    def is_one_row(axis: Axis | None) -> bool:
        sizes = [constraints.tiles.get(x.name, extents[x] + bool(x.bounds)) for x in parts(axis) if x.is_scheduled]
        wholes = math.prod(extents[x] for x in parts(axis) if x.whole)
        is_given = all(x.name in constraints.tiles for x in parts(axis) if x.is_scheduled)
        return set(sizes) == {1} and (wholes == 1 or (is_given and wholes < summary.target.instructions[0].k))

    def suits_threads(matmul: OrientedMatmul) -> bool:
        """A batch of tiny matrices would leave most of each instruction empty."""
        sides = matmul.rows.axis, matmul.columns.axis
        terms = math.prod(extents[x] for axis in (*sides, matmul.k) for x in parts(axis))
        sizes = [constraints.tiles.get(x.name, 1 + (terms < _LEAST_TERMS)) for x in matmul.batch if x.is_scheduled]
        return any(map(is_one_row, sides)) or max(sizes, default=1) > 1

    matmuls = summary.oriented[False]
    in_cluster = (constraints.split_k or 1) > 1 and summary.sums_in_cluster(1, constraints.split_k or 1)
    wants_matrix = (
        constraints.stages or constraints.prepass or constraints.swap or in_cluster or (constraints.stream_k or 1) > 1
    )
    if not matmuls or (not wants_matrix and all(map(suits_threads, matmuls))):
        return vector_candidates(summary, constraints, extents, frugal=frugal)
    return _for_matmuls(summary, constraints, extents, fitted)


def _for_matmuls(
    summary: KernelSummary, constraints: Schedule, extents: Mapping[Axis, int], fitted: bool
) -> Iterator[Schedule]:
    target, least = summary.target, summary.target.instructions[0]
    stored = {op.contiguous_axis for op in summary.accesses if isinstance(op, Store)}
    written = {axis for op in summary.accesses if isinstance(op, Store) for axis in op.accessed_axes}

    timed: list[tuple[float, Shape, bool, Grouping]] = []
    for swap in (False, True) if constraints.swap is None else [constraints.swap]:
        matmuls = summary.oriented[swap]
        adjacent = matmuls[0].rows if least.acc.of(REG)[0].axis == ROWS else matmuls[0].columns
        # With about as many results as operands, the threads' work on those is most of it. More warps hide its latency,
        # as long as each has rows of its own.
        is_latency_bound = any(x.is_by_small_matrix and written.intersection(parts(x.rows.axis)) for x in matmuls)
        price = 1 if parts(adjacent.axis)[-1] in stored else _NARROW_STORES
        for prepass in _prepasses(summary, matmuls, extents) if constraints.prepass is None else [constraints.prepass]:
            for shape in _shapes(summary, matmuls, prepass, constraints, extents, fitted):
                groupings = _groupings(summary, shape, constraints, extents)
                times = estimates(summary, shape, extents, groupings)
                apart = min(shape.warps, shape.size(matmuls[0].rows.axis) * least.warps // least.rows or 1)
                factor = crowding(target, shape) * price * (_LATENCY_WARPS / apart) ** (_LATENCY * is_latency_bound)
                width = shape.size(matmuls[0].columns.axis)
                factor *= _FITTED_PRICE if width > _FITTED_SIDE and width % 64 and summary.can_stream else 1
                timed += [(time.total * factor, shape, swap, x) for time, x in zip(times, groupings, strict=True)]
    timed.sort(key=lambda entry: entry[0])
    # What keeps a cluster from working often does so for every tile, so the other schedules must stay within reach.
    trials, given = (
        itertools.count(),
        Grouping(constraints.cluster or 1 + bool(constraints.pair), constraints.split_k or 1),
    )
    for _, shape, swap, grouping in timed:
        cluster, split, streamed = grouping
        is_summed = split > given.split and not streamed and summary.sums_in_cluster(cluster, split)
        if (is_summed or cluster > given.cluster) and next(trials) >= _CLUSTERED_TRIALS:
            continue
        choices = shape.warps, constraints.stages, cluster, split, swap, shape.prepass
        overlap = shape.overlap if any(x.chain for x in shape.matmuls) else None
        schedule = Schedule(dict(shape.tiles), *choices, constraints.engine, constraints.pair, overlap)
        schedule = replace(schedule, stream_k=streamed)
        if constraints.pair is None and cluster == 2 and not constraints.cluster and may_pair(target, shape):
            yield replace(schedule, pair=True)
        yield schedule


def _groupings(
    summary: KernelSummary, shape: Shape, constraints: Schedule, extents: Mapping[Axis, int]
) -> list[Grouping]:
    """Splits are those that a cluster can add, and those that fill the chip once, twice or three times."""
    target, given = summary.target, 2 if constraints.pair else constraints.cluster
    clusters = [given] if given else [1, 2][: target.max_cluster]
    items = math.prod(cdiv(extents[axis], shape.size(axis)) for axis in summary.grid)
    count = max((cdiv(extents[axis], shape.size(axis)) for axis in summary.worth_splitting(extents)), default=0)

    def filling(tiles: int) -> list[int]:
        return sorted(
            {min(waves * target.processors // tiles, count // 2, _MOST_SPLITS) for waves in (1, 2, 3)} - {0, 1}
        )

    wave = constraints.stream_k or target.processors
    left_over = [constraints.split_k] if constraints.split_k else filling(max(items % wave, cdiv(wave, _MOST_PIECES)))
    streamed = [Grouping(clusters[0], split, wave) for split in left_over or [1]]
    if (constraints.stream_k or 1) > 1:
        return streamed
    if constraints.split_k:
        is_apart = not summary.sums_in_cluster(1, constraints.split_k) or constraints.split_k == 1
        return [Grouping(cluster, constraints.split_k) for cluster in (clusters if is_apart else clusters[:1])]
    splits = [split for split in (1, 2, 4, 8) if split == 1 or summary.sums_in_cluster(clusters[0], split)]
    found = [Grouping(clusters[0], split) for split in splits[1:]]
    found += [Grouping(cluster, split) for split in (1, *filling(items)) for cluster in clusters]
    may_stream = constraints.stream_k is None and clusters[0] == 1 and summary.can_stream
    found += streamed if may_stream and wave < items < _STREAMED_WAVES * wave else []
    return sorted(set(found), key=lambda own: (own.streamed or 0, own.split, own.cluster))


def _prepasses(
    summary: KernelSummary, matmuls: tuple[OrientedMatmul, ...], extents: Mapping[Axis, int]
) -> list[tuple[str, ...]]:
    """None; each side alone; and both. Only operands that could gain by one are considered."""
    target = summary.target
    rows, columns, least = dict[str, None](), dict[str, None](), target.instructions[0]
    for matmul in matmuls:
        if matmul.rows.scaling or extents[matmul.k] > target.engine.longest_row:
            return [()]
        for side, operand, opposite in (rows, matmul.rows, matmul.columns), (columns, matmul.columns, matmul.rows):
            is_permuted = side is columns and matmul.rows.decoder(target) and least.a and least.reads_shared
            is_transposed = not least.reads_shared and not operand.is_contiguous(matmul.k)
            is_awkward = not operand.is_plain or is_permuted or is_transposed
            own, other = (math.prod(extents[x] for x in parts(one.axis)) for one in (operand, opposite))
            other *= math.prod(extents[x] for x in summary.grid if x.each and x not in axes_used(operand.recipe))
            if other <= _FEW_ROWS < own:  # one or two tiles meet each element, so it would be written only to be read
                continue
            if operand.hoistable and (is_awkward or not target.can_copy(operand.loads[0])):
                gathered = own * math.prod(extents[x] for x in summary.grid if x.each)
                is_small = operand.table and extents[operand.table.rows] < gathered
                side.update(dict.fromkeys(name + WHOLE * bool(is_small) for name in operand.names))
    return list(dict.fromkeys([(), tuple(columns), tuple(rows), tuple(rows | columns)]))


def _largest_accumulator(target: Target, warps: int) -> int:
    """For one matmul: all of tensor memory, or else half of the registers."""
    in_registers = cdiv(target.register_limit(warps), 256) * 128 * warps * target.lanes
    return target.tensor_columns * target.instructions[0].rows or in_registers


def _shapes(
    summary: KernelSummary,
    matmuls: tuple[OrientedMatmul, ...],
    prepass: tuple[str, ...],
    constraints: Schedule,
    extents: Mapping[Axis, int],
    fitted: bool,
) -> Iterator[Shape]:
    """Each tiling, with each count of warps that has room for its accumulator."""
    target, sides = summary.target, [(m.rows.axis, m.columns.axis) for m in matmuls]
    hides_latency = _is_streaming(summary, matmuls[0], extents) or any(x.is_by_small_matrix for x in matmuls)
    least, most = target.instructions[0].warps, _LATENCY_WARPS if hides_latency else _MOST_WARPS
    able = [warps for warps in target.warps if least <= warps <= most]
    is_constrained = any(x.name in constraints.tiles for pair in sides for axis in pair for x in parts(axis))
    overlaps = (
        [x for x in (True, False) if constraints.overlap in (None, x)] if any(x.chain for x in matmuls) else [True]
    )
    for tiles in _tilings(summary, matmuls, prepass, constraints, extents, fitted):
        shape = Shape(matmuls, tiles, 0, prepass)
        elements = max(shape.size(rows) * shape.size(columns) for rows, columns in sides)
        roomy = [warps for warps in able if elements <= _largest_accumulator(target, warps)]
        for warps in [constraints.warps] if constraints.warps else roomy or able * is_constrained:
            for overlap in overlaps:
                yield Shape(matmuls, tiles, warps, prepass, overlap)


def _tilings(
    summary: KernelSummary,
    matmuls: tuple[OrientedMatmul, ...],
    prepass: tuple[str, ...],
    constraints: Schedule,
    extents: Mapping[Axis, int],
    fitted: bool,
) -> Iterable[tuple[tuple[str, int], ...]]:
    """Each way to size all the axes, once."""
    least = summary.target.instructions[0]
    rows, columns = [m.rows.axis for m in matmuls], [m.columns.axis for m in matmuls]
    steps, lengths = _multiples(summary, matmuls, extents)

    def options(axes: list[Axis | None], sizes: tuple[int, ...], step: int) -> list[dict[str, int]]:
        """Sizes for all of `axes` alike, up to the first that covers them. Those of several parts have their own."""
        joints = [axis for axis in dict.fromkeys(axes) if isinstance(axis, Joint) and not axis.whole]
        own = [joint_tiles(joint, sizes, step, lengths, constraints.tiles, extents) for joint in joints]
        free = [axis for axis in axes if axis and axis.is_scheduled and not isinstance(axis, Joint)]
        step = math.lcm(step, *(steps.get(axis.name, 1) for axis in free))
        legal = [size for size in sizes if size % step == 0] or [step]
        covering = next((size for size in legal if all(size >= likely_longest(x, extents[x]) for x in free)), legal[-1])
        alike = [{axis.name: size for axis in free} for size in legal if size <= covering]
        return [reduce(or_, tiles) for tiles in itertools.product(alike, *own)]

    # An axis that is the columns of one matmul and the rows of a later one needn't be as long as the other rows.
    both = [axis for axis in rows if axis in columns and axis != rows[0] and axis and not axis.whole]
    is_tall = least.reads_shared and _is_streaming(summary, matmuls[0], extents)
    heights, widths = (*_SIZES, 2 * _SIZES[-1]) if is_tall else _SIZES, _widths(summary, matmuls[0], extents, fitted)
    found = itertools.product(
        options([m.k for m in matmuls], _k_sizes(summary, matmuls, prepass), 1),
        options(columns, widths, math.lcm(least.columns, least.rows if both else 1)),
        options([axis for axis in rows if axis not in both], heights, least.rows),
    )
    others = {axis.name: max(64, summary.segments.get(axis, 1)) for axis in summary.axes if axis.is_scheduled}
    others |= {axis.name: 1 for matmul in matmuls for axis in matmul.batch if axis.is_scheduled}
    return dict.fromkeys(tuple((others | k | c | r | dict(constraints.tiles)).items()) for k, c, r in found)


def _multiples(
    summary: KernelSummary, matmuls: tuple[OrientedMatmul, ...], extents: Mapping[Axis, int]
) -> tuple[dict[str, int], dict[str, int]]:
    """What each axis's tile must be a multiple of; and what it should be, to give the copy engines no short rows."""
    steps = {axis.name: length for axis, length in summary.segments.items()}
    for matmul in matmuls:  # one matmul's rows or columns may be the next one's k
        k = least_k(summary.target, kind_of(matmul.rows, matmul.columns))
        steps[matmul.k.name] = math.lcm(k, steps.get(matmul.k.name, 1))
    lengths = dict(steps)
    for axis, bits in ((op.contiguous_axis, op.plane.dtype.bits) for op in summary.accesses):
        if axis and axis.is_scheduled:
            shortest = max(128 // bits, min(_ROW_BITS // bits, power_of_two(extents[axis])))
            lengths[axis.name] = math.lcm(lengths.get(axis.name, 1), shortest)
    return steps, lengths


def _k_sizes(summary: KernelSummary, matmuls: tuple[OrientedMatmul, ...], prepass: tuple[str, ...]) -> tuple[int, ...]:
    """A row of 128 bytes is the widest swizzle's. Half of that is the price of more stages, for packed codes."""
    operands = [x for matmul in matmuls for x in (matmul.rows, matmul.columns)]
    bits = min((x.loads[0].plane if x.loads and not x.is_prepared(prepass) else x).dtype.bits for x in operands)
    sizes = (128, 256) if bits == 4 else (max(64, 1024 // bits),)
    if not (promoted := {matmul: matmul.op.scale_block for matmul in summary.matmuls if matmul.op.scale_block}):
        return sizes
    # A tile of integer codes may have several blocks, where threads hold the sums.
    spans = not summary.target.tensor_columns and all(x.left.is_centered or x.right.is_centered for x in promoted)
    longest = math.gcd(max(sizes[0], _PROMOTED_K), *promoted.values())
    return tuple(sorted({math.gcd(sizes[0], longest), longest, *((64, *sizes) if spans else ())}))


def _widths(
    summary: KernelSummary, matmul: OrientedMatmul, extents: Mapping[Axis, int], fitted: bool
) -> tuple[int, ...]:
    """The sizes to try for its columns."""
    target, least, columns = summary.target, summary.target.instructions[0], parts(matmul.columns.axis)
    width = math.prod(extents[axis] for axis in columns)
    shares = [cdiv(width, count) for count in range(1, _MOST_PARTS) if fitted]
    # As many columns of tiles as fill whole waves. Odd widths would cut the blocks of promoted scales, which is slow.
    if least.reads_shared and not fitted and summary.can_stream and not any(x.op.scale_block for x in summary.matmuls):
        height = math.prod(extents[axis] for axis in summary.grid if axis not in columns)
        counts = (waves * target.processors // cdiv(height, _FITTED_SIDE) for waves in range(1, _FITTED_WAVES + 1))
        shares = [round_up(cdiv(width, count), 2 * least.columns) for count in counts if count]
        shares = [share for share in shares if share > _FITTED_SIDE]
    widths = {
        *_SIZES,
        *_RAGGED_SIZES * _has_ragged_columns(summary, matmul),
        *_TOKEN_SIZES * bool(least.reads_shared and matmul.rows.decoder(target)),
        *(round_up(share, least.columns) for share in shares if _SIZES[1] < share <= _SIZES[-1]),
    }
    return tuple(sorted(widths))


def _has_ragged_columns(summary: KernelSummary, matmul: OrientedMatmul) -> bool:
    return any(axis.group and axis in summary.grid for axis in parts(matmul.columns.axis))


def _is_streaming(summary: KernelSummary, matmul: OrientedMatmul, extents: Mapping[Axis, int]) -> bool:
    """Whether its rows are weights that are decoded to meet only a few tokens of each group."""
    has_few = math.prod(extents[axis] for axis in parts(matmul.columns.axis)) <= _FEW_ROWS // 2
    return has_few and _has_ragged_columns(summary, matmul) and bool(matmul.rows.decoder(summary.target))
