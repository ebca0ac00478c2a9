"""A rough time for a schedule, in cycles, from the units that its matmuls keep busy. It serves only to rank."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from statistics import NormalDist
from typing import NamedTuple

from tilewright.analysis.boxes import LEAST_SHIFT
from tilewright.analysis.matmuls import Sizes, fit_instruction, kind_of
from tilewright.analysis.operands import Operand
from tilewright.analysis.whole_sizes import PADDED_SIDE
from tilewright.core.integers import cdiv, power_of_two, round_up
from tilewright.core.layouts import REG
from tilewright.core.schedule import Schedule
from tilewright.ir.hardware import ROWS, Kind, MatrixInstruction, Space
from tilewright.ir.ops import Load
from tilewright.ir.tile import Axis
from tilewright.ir.tiling import Joint, parts
from tilewright.scheduling.summary import Chain, KernelSummary, OrientedMatmul
from tilewright.targets.model import Target

_OVERLAP = 0.1  # the share of computing or of reading memory that doesn't hide behind the other
_DECODE_OVERLAP, _LONE_DECODE_OVERLAP = 0.4, 0.7  # the same for decoding, beside a second group of warps and alone
_GENERIC_DECODE = 4  # times as slow as a target's decoder
_LONE_DECODE = 1.15  # times as slow, for a group's few tokens, where each scheduler's one warp waits for every result
_DECODED_SECOND = 1.05  # times as slow, for mma.sync's second operand
_SHORT_RING, _SHORT_ROWS = 1.35, 1.5  # the slowdowns of two stages, and of reading memory in under 128 bytes
_HOPELESS = 100  # the price of a ring that won't fit. It is finite, so that such a constraint still gets its error
_TRANSPOSING = 4  # instructions for each word of an operand that isn't contiguous along K
_CROWDED, _HIDING = 1.05, 0.96  # the time with over eight warps; and where they hide each other's waits for a matmul
_CHAIN_OVERLAP = {True: 0.35, False: 0.6}  # as `_DECODE_OVERLAP`, for the work between matmuls, by `overlap`
_IN_STEP = 0.3  # more of it, where no second group of warps is at another point
_BESIDE_ANOTHER = 0.55  # what a second block leaves of that
_PLENTY = 1.5  # blocks for each multiprocessor, from which on they are taken to run two at a time
_ISSUED_LANES = 128  # a cycle
_SUMS_SHARE, _CRAMPED = 0.82, 4  # of a thread's registers that sums can have, and the price of more
_WITH_OPERANDS = 1.5  # times as many, where the operands pass through registers too
_CHAIN_CYCLES = 250  # of latency in each iteration
_ROUTED_SPREAD = 1.25  # times a Poisson count's deviation
_PARTS_BYTES, _EXCHANGED_BYTES = 24, 32  # a cycle, that threads store to a split loop's workspace, or to their cluster
_RESERVED_BYTES = 32 * 1024  # of shared memory, for stores


@dataclass(frozen=True)
class Shape:
    """The part of a schedule that decides what one iteration costs."""

    matmuls: tuple[OrientedMatmul, ...]
    tiles: tuple[tuple[str, int], ...]
    warps: int
    prepass: tuple[str, ...]
    overlap: bool = True

    def size(self, axis: Axis | None) -> int:
        return math.prod(self.sizes(axis))

    def sizes(self, axis: Axis | None) -> Sizes:
        """Of its parts."""
        assert axis
        is_narrow = any(x.chain and x.columns.axis == axis for x in self.matmuls) and all(
            x.rows.axis != axis for x in self.matmuls
        )
        least = PADDED_SIDE // 8 if is_narrow else PADDED_SIDE
        if not isinstance(axis, Joint):
            return (
                round_up(max(axis.size, least), least if any(x.rows.axis == axis for x in self.matmuls) else 1)
                if axis.whole
                else dict(self.tiles).get(axis.name, 1),
            )
        first, *rest = (power_of_two(x.extent.low) if x.whole else dict(self.tiles)[x.name] for x in axis.parts)
        return max(first, least // math.prod(rest)) if axis.whole else first, *rest


@dataclass
class Work:
    """What one iteration of a loop asks of each unit."""

    matrix_cycles: float = 0
    arithmetic_cycles: float = 0  # of the threads: decoding, transposing, promoting, and what lies between matmuls
    waiting_cycles: float = 0  # that nothing hides
    shared_bytes: float = 0  # read and written there
    resident_bytes: float = 0  # that stay there throughout the loop
    loaded_bytes: float = 0
    common_bytes: float = 0  # of those, what the blocks of a cluster would share
    halved_bytes: float = 0  # of the shared ones, what each block of a pair would have only half of
    has_short_sums: bool = False
    meets: bool = False  # whether the warps of a chain need each other's results, and so keep in step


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
        return self.prepasses + self.joining + most + _OVERLAP * least


@lru_cache(maxsize=1024)
def _bytes_an_element(operand: Operand) -> float:
    return sum(x.plane.dtype.bits / 8 / math.prod(map(x.plane.constancy, range(len(x.index)))) for x in operand.loads)


def _has_whole_rows(operand: Operand) -> bool:
    return any((axis := load.contiguous_axis) and axis.whole for load in operand.loads[:1])


@cache
def least_k(target: Target, kind: Kind) -> int:
    return next(instruction.k for instruction in target.instructions if instruction.kind == kind)


def _is_gathered(operand: Operand, shape: Shape) -> bool:
    """By the matmul's own launch. Each block of a cluster must then copy it for itself."""
    is_dense = operand.is_prepared(shape.prepass) and not operand.is_tabled(shape.prepass)
    return not is_dense and any(x.axes for load in operand.loads for x in load.positions)


def may_pair(target: Target, shape: Shape) -> bool:
    """Whether a cluster of two is likely to be able to multiply as one."""
    operands = [x for matmul in shape.matmuls for x in (matmul.rows, matmul.columns)]
    are_copied = all(x.is_plain or x.is_prepared(shape.prepass) for x in operands)
    are_copied &= all(x.loads[1].plane.atom.digits for x in operands if x.scaling)
    return bool(target.tensor_columns) and are_copied and not any(matmul.chain for matmul in shape.matmuls)


def iteration_work(target: Target, shape: Shape) -> dict[tuple[Axis, ...], Work] | None:
    """For each nest of loops. None if no instruction fits."""
    rates, seen, by_loop = target.rates, set[object](), defaultdict[tuple[Axis, ...], Work](Work)
    summed = any(x.summed[0] for x in shape.matmuls), any(x.summed[1] for x in shape.matmuls)
    for matmul in shape.matmuls:
        left, right = matmul.rows, matmul.columns
        work, kind = by_loop[matmul.loops], kind_of(left, right)
        rows, columns, k = map(shape.size, (left.axis, right.axis, matmul.k))
        k = math.lcm(k, least_k(target, kind))  # a shorter constraint is ranked as if it could be met natively
        heights, widths = shape.sizes(left.axis), shape.sizes(right.axis)
        if not (found := fit_instruction(target, kind, shape.warps, heights, widths, k, summed)):
            return None
        (one, down, across), terms = found, min(6, left.terms * right.terms)
        itemsize, common = max(left.dtype.bits, right.dtype.bits) / 8, 0.0
        matrix = rows * columns * k * terms * itemsize / 2 / rates.multiply_adds / min(1, shape.warps / 4)
        work.matrix_cycles += matrix
        if one.longest_sum:
            work.arithmetic_cycles, work.has_short_sums = work.arithmetic_cycles + rows * columns / 128, True
            work.waiting_cycles += rates.short_sum_cycles * (1 if shape.warps > one.warps else 3)
        if matmul.chain:
            work.waiting_cycles += 2 * matrix * (k > (one.longest_sum or k))  # the threads add up each short sum
            work.meets |= (matmul.summed[0] and shape.warps > 1) or (matmul.summed[1] and across > 1)
        elif matmul.loops and ((matmul.summed[0] and down > 1) or (summed[1] and across > 1)):
            work.waiting_cycles += 3 * rates.handoff_cycles + matrix  # the warps meet in every iteration
        shareable = {x: shape.size(x.axis) * (not _is_gathered(x, shape)) for x in (left, right)}
        first = left, rows, across, columns / one.columns, one.unit.a
        second = right, columns, down, rows / one.rows, one.unit.b
        for operand, size, readers, rereads, space in first, second:
            is_prepared, as_multiplied = operand.is_prepared(shape.prepass), size * k * itemsize * terms
            planes = operand.terms + (terms > operand.terms)  # against several terms, its first comes twice
            nbytes = size * k * (itemsize * planes if is_prepared else _bytes_an_element(operand))
            work.shared_bytes += as_multiplied * rereads if space is Space.SHARED else nbytes * readers
            key = operand.value, None if matmul.chain and operand.is_plain else matmul.k
            if operand in matmul.resident:
                work.resident_bytes += nbytes * (key not in seen and matmul.loops[-1] not in operand.value.axes)
                seen.add(key)
            elif key not in seen:
                seen.add(key)
                work.shared_bytes += nbytes
                work.loaded_bytes += nbytes
                common = common or nbytes * (shareable[operand] == max(1, *shareable.values()))
                if not is_prepared:
                    side = _Side(matmul, operand, one, space, size * k, readers, as_multiplied)
                    _add_preparing(work, side, shape, target)
        work.common_bytes += common
        work.halved_bytes += 2 * columns * k * itemsize * may_pair(target, shape)
        if matmul.chain and matmul.chain not in seen:
            seen.add(matmul.chain)
            _add_chain(work, matmul.chain, shape, target)
    return by_loop


def _add_chain(work: Work, chain: Chain, shape: Shape, target: Target) -> None:
    issued = sum(count * math.prod(map(shape.size, axes)) for axes, count in chain.instructions)
    work.arithmetic_cycles += issued / _ISSUED_LANES / min(1, shape.warps / 4)
    work.waiting_cycles += _CHAIN_CYCLES
    for load in chain.loads:
        nbytes = math.prod(map(shape.size, load.result.axes)) * load.result.dtype.bits / 8
        work.loaded_bytes, work.shared_bytes = work.loaded_bytes + nbytes, work.shared_bytes + 2 * nbytes


class _Side(NamedTuple):
    matmul: OrientedMatmul
    operand: Operand
    instruction: MatrixInstruction
    space: Space  # that the instruction takes it from
    elements: int
    readers: int  # groups of warps
    nbytes: float  # as it is multiplied


def _add_preparing(work: Work, side: _Side, shape: Shape, target: Target) -> None:
    """What the threads do for an operand: load, decode, transpose, and put it where the instruction takes it."""
    (matmul, operand, one, space, elements, readers, nbytes), rates = side, target.rates
    size, slowdown = shape.size(operand.axis), 1 if operand.decoder(target) or not operand.loads else _GENERIC_DECODE
    decoding = elements * slowdown * operand.terms / rates.decoded_elements / min(1, shape.warps / 4)
    decoding *= not operand.is_plain and (bool(operand.loads) or not matmul.chain)  # a chain has counted that
    is_lone = shape.warps < 8 and one.unit.is_asynchronous and any(x.group for x in parts(matmul.columns.axis))
    decoding *= _LONE_DECODE if is_lone and not matmul.chain else 1
    decoding *= _DECODED_SECOND if target.streams_operands and operand is matmul.columns else 1
    work.arithmetic_cycles += decoding * (1 if space is Space.SHARED else readers)
    if not all(_is_copied(load, operand, size, target) for load in operand.loads):
        work.waiting_cycles += rates.load_cycles + elements / rates.decoded_elements
    if not one.reads_shared and not operand.loads and matmul.follows_rows != (one.acc.of(REG)[0].axis == ROWS):
        work.meets |= bool(matmul.chain)
        changing = rates.handoff_cycles + decoding + elements / rates.permuted_elements * bool(matmul.chain)
        work.waiting_cycles += changing  # an accumulator changes layout to be summed across its lanes' runs
    for load in operand.loads[:1] if not one.reads_shared else ():
        if load.contiguous_axis is not matmul.k and not target.reads_transposed(bits := load.result.dtype.bits):
            if target.transposes_in_registers(bits, target.engine):
                work.arithmetic_cycles += elements * bits / 32 * _TRANSPOSING / target.lanes
            else:
                work.arithmetic_cycles += elements * readers / target.lanes
                work.shared_bytes += elements * readers * 4
    is_permuted = one.a and matmul.rows.decoder(target) and not matmul.rows.is_prepared(shape.prepass)
    if space is Space.SHARED and (is_permuted or not operand.is_plain):
        storing = elements / rates.permuted_elements if operand.is_plain else rates.handoff_cycles + decoding
        work.waiting_cycles += rates.handoff_cycles / 4 if one.uses_tensor_memory else storing
        work.shared_bytes += 2 * nbytes * bool(matmul.chain)
        work.shared_bytes += nbytes * one.uses_tensor_memory
    if space is Space.SHARED and operand.scaling and (size % 64 or not operand.loads[1].plane.atom.digits):
        work.arithmetic_cycles += rates.handoff_cycles  # the threads arrange the scales


@lru_cache(maxsize=4096)
def _is_copied(load: Load, operand: Operand, size: int, target: Target) -> bool:
    granules = [load.plane.granules[d] for d, axis in load.dimensions.items() if axis is operand.axis]
    return target.can_copy(load) and not any(size % min(x, LEAST_SHIFT) and x % size for x in granules)


@lru_cache(maxsize=2**16)
def _iteration_cycles(target: Target, shape: Shape) -> dict[tuple[Axis, ...], tuple[float, float]]:
    """For each nest of loops, an iteration's cycles alone, and in a cluster of two or else among plenty of blocks."""
    # A loop that only sums matmuls keeps each slot for an iteration longer.
    holds_slots = target.instructions[0].reads_shared and all(x.rows.loads and x.columns.loads for x in shape.matmuls)
    rates = target.rates

    chained = {x.loops for x in shape.matmuls if x.chain}

    def total(work: Work, blocks: int, *, is_chain: bool) -> float:
        least, most = sorted((work.matrix_cycles, work.arithmetic_cycles))
        staying = work.resident_bytes * target.specializes_warps
        may_share = is_chain if target.specializes_warps else blocks > 1
        residents = 1 + (may_share and target.fits_twice(shape.warps, 2 * work.loaded_bytes + staying))
        overlap, blocks = (
            _DECODE_OVERLAP if shape.warps * residents >= 8 else _LONE_DECODE_OVERLAP,
            min(blocks, target.max_cluster),
        )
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

    by_loop = (iteration_work(target, shape) or {}).items()
    return {x: (total(work, 1, is_chain=x in chained), total(work, 2, is_chain=x in chained)) for x, work in by_loop}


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


def _likely_tiles(axis: Axis, extent: int, size: int) -> float:
    """`extent` is the mean of a ragged axis's groups, which are taken to vary as the tokens that a router deals do."""
    if not axis.group:
        return cdiv(extent, size)
    rows = NormalDist(extent, _ROUTED_SPREAD * math.sqrt(extent))
    return 1 + sum(1 - rows.cdf(edge + 0.5) for edge in range(size, int(likely_longest(axis, extent)) + 1, size))


def estimates(
    summary: KernelSummary, shape: Shape, extents: Mapping[Axis, int], groupings: list[Grouping]
) -> list[Estimate]:
    """One for each grouping. They are infinite if no instruction fits the tiles."""
    target, grid, rates = summary.target, summary.grid, summary.target.rates
    if not (by_loop := _iteration_cycles(target, shape)):
        return [Estimate(math.inf, 0, 0, 0)] * len(groupings)
    sizes = {axis: shape.size(axis) for axis in extents}
    tiles = {axis: cdiv(extent, sizes[axis]) for axis, extent in extents.items()}
    # Where rows have bounds, they are taken to need a quarter of the extent, and their tile overhangs that at each end.
    bounded = {x.loops[-1]: x.chain.rows for x in shape.matmuls if x.chain and x.chain.rows in sizes}
    tiles |= {x: min(tiles[x], cdiv(extents[x] // 4 + sizes[rows], sizes[x]) + 1) for x, rows in bounded.items()}
    tiled = [axis for axis in grid if not axis.each][-2:]
    joints = (x.axis for own in shape.matmuls for x in (own.rows, own.columns) if isinstance(x.axis, Joint))
    sides = {axis: axis for axis in tiled} | {part: joint for joint in joints for part in joint.parts}
    gathered = [x.axis for own in shape.matmuls for x in (own.rows, own.columns) if _is_gathered(x, shape)]
    clustered = min(tiled, key=lambda axis: (axis not in gathered, shape.size(sides[axis])), default=None)
    stored = math.prod(map(shape.size, {sides[axis] for axis in tiled}))

    reading = prepasses = 0.0
    rate, batches = rates.memory_bytes * target.processors, math.prod(extents[axis] for axis in grid if axis.each)
    operands = {x.value: (x, own.k, own.batch) for own in shape.matmuls for x in (own.rows, own.columns)}
    for operand, k, batch in operands.values():
        elements = batches * math.prod(extents[axis] for axis in (*parts(operand.axis), k, *batch))
        width = _bytes_an_element(operand)
        if operand.table and operand.is_tabled(shape.prepass):
            elements = extents[operand.table.rows] * extents[k]
        if operand.is_prepared(shape.prepass):
            prepasses += operand.terms * (rates.launch_cycles + elements * (width + 2) / rate)
            width = operand.terms * operand.dtype.bits / 8
        reading += (
            elements * width / rate * (_SHORT_ROWS if sizes[k] * width < 128 and not _has_whole_rows(operand) else 1)
        )

    columns = sum(shape.size(x.rows.axis) * shape.size(x.columns.axis) for x in shape.matmuls) / 128
    columns += any(x.rows.scaling for x in shape.matmuls)  # scales need some too
    # The blocks of a cluster copy equal shares of their common operand, along its first part.
    common = [
        shape.sizes(x) for x in set(sides.values()) if clustered and isinstance(x, Joint) and x != sides[clustered]
    ]
    shares = [next((size for size in own if size > 1), 1) for own in common]
    joined = 4 * sum(math.prod(map(shape.size, value.axes)) for value in summary.joined)  # bytes, of one item
    found = []
    for cluster, parts_of_loop, streamed in groupings:
        split = 1 if streamed else parts_of_loop
        together, apart = (split, 1) if summary.sums_in_cluster(cluster, split) else (1, split)
        ending = rates.item_cycles + (stored / 16 / together if apart == 1 else joined / _PARTS_BYTES)
        exchanging = rates.cluster_cycles * math.log2(together) + joined * (1 - 1 / together) / _EXCHANGED_BYTES
        ending += exchanging
        counts = {x: [cdiv(tiles[axis], 1 if at else split) for at, axis in enumerate(x)] for x in by_loop}
        spans = {axis: sizes[axis] * (cluster if axis is clustered else 1) for axis in grid}
        clusters = apart * math.ceil(math.prod(_likely_tiles(axis, extents[axis], spans[axis]) for axis in grid))
        has_company = cluster > 1 or (not target.specializes_warps and clusters >= _PLENTY * target.processors)
        looping = sum(math.prod(counts[x]) * by_loop[x][has_company] for x in by_loop)
        # With two slots of accumulators, one item's end hides behind the next one's loop.
        item, hidden = ending + looping, min(ending, looping) * (together == 1 and 2 * columns <= target.tensor_columns)
        # Clusters must fit within groups of multiprocessors, and the larger ones leave some over.
        blocks = cluster * together
        resident = (target.processors if blocks <= 2 else target.processors * 10 // 11) // blocks
        joining = (rates.launch_cycles + clusters * cluster * joined / rate) * (apart > 1 and joined > 0)
        computing = (cdiv(clusters, resident) - 1) * (item - hidden) + item + rates.cluster_cycles * (cluster > 1) / 2
        if streamed:
            waves, pieces = clusters // streamed, clusters % streamed * parts_of_loop
            piece = looping / parts_of_loop + rates.item_cycles + joined / _PARTS_BYTES
            computing = waves * (item - hidden) + cdiv(pieces, resident) * piece
            joining = rates.launch_cycles + 2 * pieces * joined / rate
        computing *= _HOPELESS if any(count % cluster for count in shares) else 1
        # Memory idles while the last items finish, unless they are the only ones; and while a cluster adds.
        found.append(Estimate(prepasses, joining, computing, reading + (item if clusters > resident else exchanging)))
    return found


def describe_cost(summary: KernelSummary, schedule: Schedule, extents: Mapping[Axis, int]) -> list[str]:
    """The model's terms for a schedule of matmuls, for `explain`."""
    matmuls = summary.oriented[bool(schedule.swap)]
    grouping = Grouping(schedule.cluster or 1, schedule.split_k or 1, schedule.stream_k)
    shape = Shape(
        matmuls,
        tuple(schedule.tiles.items()),
        schedule.warps or 0,
        schedule.prepass or (),
        schedule.overlap is not False,
    )
    if not (by_loop := iteration_work(summary.target, shape)):
        return []
    terms = {f"an iteration over {loops[-1]}" if loops else "once an item": vars(x) for loops, x in by_loop.items()}
    terms["the call, in cycles"] = estimates(summary, shape, extents, [grouping])[0]._asdict()
    return [f"{title}: " + ", ".join(f"{name}={x:.0f}" for name, x in own.items() if x) for title, own in terms.items()]
