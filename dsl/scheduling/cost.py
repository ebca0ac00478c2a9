"""A rough time for a schedule, in cycles, from the work that its matmuls give each unit. Schedules are ranked by it."""

import math
from collections.abc import Mapping
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

from tilewright.analysis.operands import Operand
from tilewright.core.integers import cdiv
from tilewright.core.schedule import Schedule
from tilewright.ir.tile import Axis
from tilewright.ir.tiling import Joint, parts
from tilewright.scheduling.summary import KernelSummary
from tilewright.scheduling.work import Shape, Work, bytes_an_element, is_gathered, iteration_work
from tilewright.targets.model import Target

OVERLAP = 0.1  # the share of computing or of reading memory that doesn't hide behind the other
_DECODE_OVERLAP, _LONE_DECODE_OVERLAP = 0.45, 0.7  # the same for decoding, beside a second group of warps and alone
_SHORT_RING, _SHORT_ROWS = 1.45, 1.5  # the slowdowns of two stages, and of reading memory in under 128 bytes
_HOPELESS = 100  # the price of a ring that won't fit. It is finite, so that such a constraint still gets its error
_CROWDED, _HIDING = 1.13, 0.96  # the time with over eight warps; and where they hide each other's waits for a matmul
_CHAIN_OVERLAP = {True: 0.35, False: 0.6}  # as `_DECODE_OVERLAP`, for the work between matmuls, by `overlap`
_IN_STEP = 0.3  # more of it, where no second group of warps is at another point
_BESIDE_ANOTHER = 0.55  # what a second block leaves of that
_PLENTY = 1.5  # blocks for each multiprocessor, from which on they are taken to run two at a time
_SUMS_SHARE, _CRAMPED = 0.82, 4  # of a thread's registers that sums can have, and the price of more
_WITH_OPERANDS = 1.5  # times as many, where the operands pass through registers too
_ROUTED_SPREAD = 1.25  # times a Poisson count's deviation
_FAVOURITE = 2.5  # times the mean rows, that one of many groups is taken to have
_PREPASS_LAUNCH = 0.65  # of a launch's cycles, since what follows it starts meanwhile
_JOINING_SLOWDOWN = 1.25  # of reading a split loop's parts, against other reads of memory
_PARTS_BYTES, _EXCHANGED_BYTES = 9, 12  # a cycle, that threads store to a split loop's workspace, or to their cluster
_RESERVED_BYTES = 32 * 1024  # of shared memory, for stores


class Grouping(NamedTuple):
    """How many blocks share an operand, and how many a loop: only after the whole waves of `streamed`, if given."""

    cluster: int
    split: int
    streamed: int | None = None


class Estimate(NamedTuple):
    """In cycles, for a whole call."""

    prepasses: float
    joining: float  # the parts of a split loop, in a launch of its own
    computing: float
    memory: float

    @property
    def total(self) -> float:
        least, most = sorted((self.computing, self.memory))
        return self.prepasses + self.joining + most + OVERLAP * least


def _has_whole_rows(operand: Operand) -> bool:
    return any((axis := load.contiguous_axis) and axis.whole for load in operand.loads[:1])


class _Company(NamedTuple):
    """The other blocks that a block's iteration can gain by."""

    in_cluster: bool  # with which it shares an operand
    has_neighbours: bool  # so many that they run two to a multiprocessor, where they fit


@lru_cache(maxsize=2**16)
def _iteration_cycles(target: Target, shape: Shape, company: _Company) -> dict[tuple[Axis, ...], float]:
    """For each nest of loops. It is empty if no instruction fits."""
    # A loop that only sums matmuls keeps each slot for an iteration longer.
    holds_slots = target.instructions[0].reads_shared and all(x.rows.loads and x.columns.loads for x in shape.matmuls)
    rates, blocks = target.rates, 1 + company.in_cluster
    chained = {x.loops for x in shape.matmuls if x.chain}

    def total(work: Work, *, is_chain: bool) -> float:
        least, most = sorted((work.matrix_cycles, work.arithmetic_cycles))
        staying = work.resident_bytes * target.specializes_warps
        may_share = is_chain if target.specializes_warps else company.has_neighbours
        residents = 1 + (may_share and target.fits_twice(shape.warps, 2 * work.loaded_bytes + staying))
        overlap = _DECODE_OVERLAP if shape.warps * residents >= 8 else _LONE_DECODE_OVERLAP
        if is_chain:
            overlap = _CHAIN_OVERLAP[shape.overlap] + _IN_STEP * (work.meets or shape.warps < 8)
            overlap *= _BESIDE_ANOTHER if residents > 1 else 1
        is_waiting = not is_chain and (work.has_short_sums or work.arithmetic_cycles > work.matrix_cycles)
        computing = (most + overlap * least) * (1 if shape.warps <= 8 else _HIDING if is_waiting else _CROWDED)
        loaded = work.loaded_bytes - work.common_bytes + work.common_bytes / blocks
        shared = work.shared_bytes - work.halved_bytes * (1 - 1 / blocks)
        busy = computing, shared / rates.shared_bytes, loaded / rates.cache_bytes
        stages = (target.shared_bytes - _RESERVED_BYTES) // max(work.loaded_bytes, 1)
        cycles = max(busy) + rates.exposed * (sum(busy) - max(busy)) + rates.iteration_cycles
        cycles += rates.barrier_cycles * (residents == 1)
        cycles += (work.waiting_cycles + rates.handoff_cycles * work.meets) / residents
        if target.engine.fewest_stages * work.loaded_bytes + staying > target.shared_bytes:
            return cycles * _HOPELESS
        return cycles * (_SHORT_RING if stages <= 2 and holds_slots else 1)

    return {x: total(work, is_chain=x in chained) for x, work in (iteration_work(target, shape) or {}).items()}


def crowding(target: Target, shape: Shape) -> float:
    """A price for a chain whose sums can't all fit the registers, so that the passes needn't be run to find that."""
    if not (chained := [x for x in shape.matmuls if x.chain]):
        return 1
    sums = sorted(shape.size(x.rows.axis) * shape.size(x.columns.axis) for x in chained)
    if target.tensor_columns and sum(sums) > target.tensor_columns * target.instructions[0].rows:
        return math.inf
    # Tensor memory holds a sum only until the threads need it. A skewed loop also holds half of a first result.
    held = sum(sums[-4:]) + shape.overlap * shape.size(chained[0].rows.axis) * shape.size(chained[0].columns.axis) / 2
    share = held / (shape.warps * target.lanes) / target.register_limit(shape.warps) / _SUMS_SHARE
    share *= 1 if target.specializes_warps or target.streams_operands else _WITH_OPERANDS
    return 1 if share <= 1 else _CRAMPED * share


def likely_longest(axis: Axis, extent: int) -> float:
    return extent + 3 * _ROUTED_SPREAD * math.sqrt(extent) * bool(axis.group)


def _likely_tiles(axis: Axis, extents: Mapping[Axis, int], size: int) -> float:
    """A ragged axis's extent is the mean of its groups, which are taken to vary as a router's tokens do."""
    extent = extents[axis]
    if not axis.group:
        return cdiv(extent, size)
    rows = NormalDist(extent, _ROUTED_SPREAD * math.sqrt(extent))
    usual = 1 + sum(1 - rows.cdf(edge + 0.5) for edge in range(size, int(likely_longest(axis, extent)) + 1, size))
    groups = extents[axis.group[0]]
    return usual + max(0, math.ceil(_FAVOURITE * extent / size) - usual) / groups * (groups >= _FAVOURITE**2)


def _tiles(shape: Shape, extents: Mapping[Axis, int]) -> dict[Axis, int]:
    """Rows with bounds are taken to need a quarter of the extent, which their tile overhangs at each end."""
    tiles = {axis: cdiv(extent, shape.size(axis)) for axis, extent in extents.items()}
    for loop, rows in {x.loops[-1]: x.chain.rows for x in shape.matmuls if x.chain and x.chain.rows in tiles}.items():
        tiles[loop] = min(tiles[loop], cdiv(extents[loop] // 4 + shape.size(rows), shape.size(loop)) + 1)
    return tiles


def estimates(
    summary: KernelSummary, shape: Shape, extents: Mapping[Axis, int], groupings: list[Grouping]
) -> list[Estimate]:
    """One for each grouping. They are infinite if no instruction fits the tiles."""
    if not iteration_work(summary.target, shape):
        return [Estimate(math.inf, 0, 0, 0)] * len(groupings)
    item, (prepasses, reading) = _work_item(summary, shape, extents), _operand_cycles(summary, shape, extents)
    grids = [_grid_cycles(summary, shape, extents, item, grouping) for grouping in groupings]
    return [Estimate(prepasses, joining, computing, reading + idle) for joining, computing, idle in grids]


def _operand_cycles(summary: KernelSummary, shape: Shape, extents: Mapping[Axis, int]) -> tuple[float, float]:
    """Those of the pre-passes, and those of reading each operand from memory once."""
    rates, prepasses, reading = summary.target.rates, 0.0, 0.0
    rate = rates.memory_bytes * summary.target.processors
    batches = math.prod(extents[axis] for axis in summary.grid if axis.each)
    operands = {x.value: (x, own.k, own.batch) for own in shape.matmuls for x in (own.rows, own.columns)}
    for operand, k, batch in operands.values():
        elements = batches * math.prod(extents[axis] for axis in (*parts(operand.axis), k, *batch))
        width = bytes_an_element(operand)
        if operand.table and operand.is_tabled(shape.prepass):
            elements = extents[operand.table.rows] * extents[k]
        if operand.is_prepared(shape.prepass):
            prepasses += operand.terms * (_PREPASS_LAUNCH * rates.launch_cycles + elements * (width + 2) / rate)
            width = operand.terms * operand.dtype.bits / 8
        has_short_rows = shape.size(k) * width < 128 and not _has_whole_rows(operand)
        reading += elements * width / rate * (_SHORT_ROWS if has_short_rows else 1)
    return prepasses, reading


class _WorkItem(NamedTuple):
    """What a shape makes of one tile of the grid, however the blocks are grouped."""

    sizes: list[tuple[Axis, int]]  # along the grid's axes
    tiles: dict[Axis, int]  # that each axis has
    clustered: Axis | None  # along which the blocks of a cluster lie
    shares: list[int]  # the sizes that those blocks must divide among them, to copy their common operand
    stored: int  # elements
    joined_bytes: int  # that each part of a split loop leaves
    has_two_slots: bool  # of accumulators, so that its end hides behind the next one's loop


def _work_item(summary: KernelSummary, shape: Shape, extents: Mapping[Axis, int]) -> _WorkItem:
    operands = [x for own in shape.matmuls for x in (own.rows, own.columns)]
    tiled = [axis for axis in summary.grid if not axis.each][-2:]
    joints = (x.axis for x in operands if isinstance(x.axis, Joint))
    sides = {axis: axis for axis in tiled} | {part: joint for joint in joints for part in joint.parts}
    gathered = [x.axis for x in operands if is_gathered(x, shape)]
    lengths = {sides[axis]: shape.size(sides[axis]) for axis in tiled}
    clustered = min(tiled, key=lambda axis: (axis not in gathered, lengths[sides[axis]]), default=None)
    common = [x for x in set(sides.values()) if clustered and isinstance(x, Joint) and x != sides[clustered]]
    columns = sum(shape.size(x.rows.axis) * shape.size(x.columns.axis) for x in shape.matmuls) / 128
    columns += any(x.rows.scaling for x in shape.matmuls)  # scales need some too
    return _WorkItem(
        sizes=[(axis, shape.size(axis)) for axis in summary.grid],
        tiles=_tiles(shape, extents),
        clustered=clustered,
        shares=[next((size for size in shape.sizes(x) if size > 1), 1) for x in common],
        stored=math.prod(lengths.values()),
        joined_bytes=4 * sum(math.prod(map(shape.size, value.axes)) for value in summary.joined),
        has_two_slots=2 * columns <= summary.target.tensor_columns,
    )


def _loop_cycles(target: Target, shape: Shape, item: _WorkItem, company: _Company, split: int) -> float:
    """For one block, which takes one of `split` parts of each outermost loop."""
    return sum(
        math.prod([item.tiles[axis] if at else cdiv(item.tiles[axis], split) for at, axis in enumerate(nest)]) * cycles
        for nest, cycles in _iteration_cycles(target, shape, company).items()
    )


def _grid_cycles(
    summary: KernelSummary, shape: Shape, extents: Mapping[Axis, int], item: _WorkItem, grouping: Grouping
) -> tuple[float, float, float]:
    """Those of joining a split loop's parts, those of computing, and those in which memory idles."""
    target, rates, joined = summary.target, summary.target.rates, item.joined_bytes
    cluster, split = grouping.cluster, 1 if grouping.streamed else grouping.split
    together, apart = (split, 1) if summary.sums_in_cluster(cluster, split) else (1, split)
    counts = [_likely_tiles(x, extents, size * (cluster if x is item.clustered else 1)) for x, size in item.sizes]
    clusters = apart * math.ceil(math.prod(counts))
    # Clusters must fit within groups of multiprocessors, and the larger ones leave some over.
    blocks = cluster * together
    resident = (target.processors if blocks <= 2 else target.processors * 10 // 11) // blocks

    looping = _loop_cycles(target, shape, item, _Company(cluster > 1, clusters >= _PLENTY * target.processors), split)
    exchanging = rates.cluster_cycles * math.log2(together) + joined * (1 - 1 / together) / _EXCHANGED_BYTES
    ending = rates.item_cycles + (item.stored / 16 / together if apart == 1 else joined / _PARTS_BYTES) + exchanging
    whole, hidden = ending + looping, min(ending, looping) * (together == 1 and item.has_two_slots)

    rereading = _JOINING_SLOWDOWN * joined / (rates.memory_bytes * target.processors)
    if grouping.streamed:
        waves, pieces = clusters // grouping.streamed, clusters % grouping.streamed * grouping.split
        piece = looping / grouping.split + rates.item_cycles + joined / _PARTS_BYTES
        computing = waves * (whole - hidden) + cdiv(pieces, resident) * piece
        joining = rates.launch_cycles + 2 * pieces * rereading
    else:
        computing = (cdiv(clusters, resident) - 1) * (whole - hidden) + whole + rates.cluster_cycles * (cluster > 1) / 2
        joining = (rates.launch_cycles + clusters * cluster * rereading) * (apart > 1 and joined > 0)
    computing *= _HOPELESS if any(count % cluster for count in item.shares) else 1
    # Memory idles while the last items finish, unless they are the only ones; and while a cluster adds.
    return joining, computing, whole if clusters > resident else exchanging


class Costs(NamedTuple):
    """The model's terms for one schedule."""

    work: Mapping[tuple[Axis, ...], Work]  # of an iteration, for each nest of loops
    call: Estimate
    tiles: dict[str, int]  # that it takes each axis to have

    def lines(self) -> list[str]:
        terms = {f"an iteration over {x[-1]}" if x else "once an item": vars(work) for x, work in self.work.items()}
        terms["the call, in cycles"] = self.call._asdict()
        return [
            f"{title}: " + ", ".join(f"{name}={x:.0f}" for name, x in own.items() if x) for title, own in terms.items()
        ]


def find_costs(summary: KernelSummary, schedule: Schedule, extents: Mapping[Axis, int]) -> Costs | None:
    """None if the schedule has no use for the matrix unit."""
    matmuls, tiles = summary.oriented[bool(schedule.swap)], tuple(schedule.tiles.items())
    shape = Shape(matmuls, tiles, schedule.warps or 0, schedule.prepass or (), schedule.overlap is not False)
    if not (work := iteration_work(summary.target, shape)):
        return None
    grouping = Grouping(schedule.cluster or 1, schedule.split_k or 1, schedule.stream_k)
    counts = {axis.name: count for axis, count in _tiles(shape, extents).items()}
    return Costs(work, estimates(summary, shape, extents, [grouping])[0], counts)
