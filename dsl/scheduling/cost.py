"""A rough time for a schedule, in cycles, from the units that its matmuls keep busy. It serves only to rank."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from tilewright.analysis.boxes import LEAST_SHIFT, obstacle
from tilewright.analysis.matmuls import Operand, fit_instruction, kind_of
from tilewright.ir.tile import Axis, Op
from tilewright.targets import Target
from tilewright.targets.model import Kind

_OVERLAP = 0.1  # the share of a unit's time that doesn't hide behind the busiest one's
_DECODE_OVERLAP, _LONE_DECODE_OVERLAP = 0.4, 0.7  # the same for decoding, beside a second group of warps and alone
_UNPIPELINED_CYCLES, _STASH_CYCLES, _ITERATION_CYCLES, _SHORT_SUM_CYCLES = 1200, 300, 24, 60
_PERMUTED_ELEMENTS = 20  # a cycle, that threads put back in shared memory in another order
_GENERIC_DECODE = 4  # times as slow as a target's decoder
_SHORT_RING, _SHORT_ROWS = 1.35, 1.5  # the slowdowns of two stages, and of reading memory in under 128 bytes
_HOPELESS = 100  # the price of a ring that won't fit. It is finite, so that such a constraint still gets its error
_TURNING = 4  # instructions for each word of an operand that lies the other way round
_CROWDED = 1.05  # the slowdown of more than eight warps
_RESERVED_BYTES = 32 * 1024  # of shared memory, for stores


@dataclass(frozen=True, eq=False)
class Multiply:
    """A matmul, with its operands on their sides of the instruction."""

    rows: Operand
    columns: Operand
    k: Axis
    loops: tuple[Axis, ...]  # around it
    summed: tuple[bool, bool]  # later on, along its rows and along its columns
    follows_rows: bool  # its K is another matmul's rows


@dataclass(frozen=True)
class Shape:
    """The part of a schedule that decides what one iteration costs."""

    multiplies: tuple[Multiply, ...]
    tiles: tuple[tuple[str, int], ...]
    warps: int
    prepass: tuple[str, ...]

    def size(self, axis: Axis | None) -> int:
        assert axis
        return max(axis.size, 64) if axis.whole else dict(self.tiles).get(axis.name, 1)


def _bytes_an_element(operand: Operand) -> float:
    planes = [(load["plane"], range(len(load["index"]))) for load in operand.loads]
    return sum(plane.dtype.bits / 8 / math.prod(map(plane.constancy, dimensions)) for plane, dimensions in planes)


@cache
def least_k(target: Target, kind: Kind) -> int:
    return next(instruction.k for instruction in target.instructions if instruction.kind == kind)


def _is_unfetched(load: Op, operand: Operand, size: int, target: Target) -> bool:
    granules = [load["plane"].granules[d] for d, axis in load.dimensions.items() if axis is operand.axis]
    return bool(obstacle(load, target)) or any(size % min(x, LEAST_SHIFT) and x % size for x in granules)


@lru_cache(maxsize=2**16)
def _iteration_cycles(target: Target, shape: Shape) -> dict[tuple[Axis, ...], tuple[float, float]] | None:
    """For each nest of loops, an iteration's cycles alone and in a cluster of two. None if no instruction fits."""
    rates, seen, by_loop = target.rates, set[object](), dict[tuple[Axis, ...], list[float]]()
    summed = any(x.summed[0] for x in shape.multiplies), any(x.summed[1] for x in shape.multiplies)
    for multiply in shape.multiplies:
        left, right = multiply.rows, multiply.columns
        rows, columns, k = map(shape.size, (left.axis, right.axis, multiply.k))
        kind = kind_of(left, right)
        k = math.lcm(k, least_k(target, kind))  # a shallower constraint is ranked as if it could be met natively
        if not (found := fit_instruction(target, kind, shape.warps, rows, columns, k, summed)):
            return None
        (instruction, down, across), terms = found, min(6, left.terms * right.terms)
        itemsize = max(left.dtype.bits, right.dtype.bits) / 8
        matrix = rows * columns * k * terms * itemsize / 2 / rates.multiply_adds / min(1, shape.warps / 4)
        arithmetic = shared = fetched = common = waiting = 0.0
        if instruction.longest_sum:
            arithmetic += rows * columns / 128
            waiting += _SHORT_SUM_CYCLES * (1 if shape.warps > instruction.warps else 3)
        if multiply.loops and ((multiply.summed[0] and down > 1) or (summed[1] and across > 1)):
            waiting += 3 * _STASH_CYCLES + matrix  # the warps meet in every iteration
        is_permuted = instruction.a and left.decoder(target) and not left.is_prepared(shape.prepass)
        for operand, size, readers in (left, rows, across), (right, columns, down):
            is_ready = operand.is_prepared(shape.prepass)
            from_shared = not (instruction.b if operand is right else instruction.a)
            planes = operand.terms + (terms > operand.terms)  # against several terms, its first comes twice
            nbytes = size * k * (itemsize * planes if is_ready else _bytes_an_element(operand))
            rereads = rows / instruction.rows if operand is right else columns / instruction.columns
            shared += size * k * itemsize * terms * rereads if from_shared else nbytes * readers
            if (operand.value, multiply.k) in seen:
                continue
            seen.add((operand.value, multiply.k))
            fetched, common = fetched + nbytes, common + nbytes * (size == max(rows, columns) and not common)
            slowdown = (
                0
                if is_ready or operand.is_plain
                else 1
                if operand.decoder(target) or not operand.loads
                else _GENERIC_DECODE
            )
            decoding = size * k * slowdown * operand.terms / rates.decoded_elements / min(1, shape.warps / 4)
            arithmetic += decoding * (1 if from_shared else readers)
            if not is_ready and any(_is_unfetched(load, operand, size, target) for load in operand.loads):
                waiting += _UNPIPELINED_CYCLES + size * k / rates.decoded_elements
            if instruction.b and not operand.loads and not multiply.follows_rows:
                waiting += _STASH_CYCLES + decoding  # sums change layout before they can be summed along columns
            if instruction.b and operand.loads and not is_ready:
                load = operand.loads[0]
                bits = load.result.dtype.bits
                if load.contiguous_axis is not multiply.k and not target.reads_transposed(bits):
                    if target.turns_in_registers(bits):
                        arithmetic += size * k * bits / 32 * _TURNING / target.lanes
                    else:
                        arithmetic += size * k * readers / target.lanes
                        shared += size * k * readers * 4
            if from_shared and not is_ready and (is_permuted or not operand.is_plain):
                stashing = size * k / _PERMUTED_ELEMENTS if operand.is_plain else _STASH_CYCLES + decoding
                waiting += stashing if instruction.a else _STASH_CYCLES / 4
                shared += size * k * itemsize * terms * (not instruction.a)
            if from_shared and operand.scaling and (size % 64 or not operand.loads[1]["plane"].atom.digits):
                arithmetic += _STASH_CYCLES  # the threads arrange the scales
        units = matrix, arithmetic, shared + fetched, fetched, common, waiting
        by_loop[multiply.loops] = [a + b for a, b in zip(by_loop.get(multiply.loops, [0] * 6), units, strict=True)]

    # A loop that only sums matmuls keeps each slot for an iteration longer.
    holds_slots = all(multiply.rows.loads and multiply.columns.loads for multiply in shape.multiplies)

    def total(units: list[float], blocks: int) -> float:
        matrix, arithmetic, shared, fetched, common, waiting = units
        overlap = _DECODE_OVERLAP if shape.warps >= 8 else _LONE_DECODE_OVERLAP
        computing = (max(matrix, arithmetic) + overlap * min(matrix, arithmetic)) * (_CROWDED if shape.warps > 8 else 1)
        busy = computing, shared / rates.shared_bytes, (fetched - common + common / blocks) / rates.cache_bytes
        stages = (target.shared_bytes - _RESERVED_BYTES * target.engine.has_role) // max(fetched, 1)
        cycles = max(busy) + _OVERLAP * (sum(busy) - max(busy)) + waiting + _ITERATION_CYCLES
        if target.engine.fewest_stages * fetched > target.shared_bytes:
            return cycles * _HOPELESS
        return cycles * (_SHORT_RING if stages <= 2 and holds_slots and target.engine.has_role else 1)

    return {loops: (total(units, 1), total(units, 2)) for loops, units in by_loop.items()}


def cycles(
    target: Target, shape: Shape, grid: list[Axis], extents: Mapping[Axis, int], groupings: list[tuple[int, int]]
) -> list[float]:
    """The time for each (cluster, split_k). Infinite if no instruction fits the tiles."""
    rates = target.rates
    if not (by_loop := _iteration_cycles(target, shape)):
        return [math.inf] * len(groupings)
    sizes = {axis: shape.size(axis) for axis in extents}
    tiles = {axis: -(-extent // sizes[axis]) for axis, extent in extents.items()}
    tiled = [axis for axis in grid if not axis.each][-2:]
    clustered = min(tiled, key=sizes.__getitem__, default=None)

    reading = ahead = 0.0
    rate, batches = rates.memory_bytes * target.processors, math.prod(extents[axis] for axis in grid if axis.each)
    operands = {x.value: (x, multiply.k) for multiply in shape.multiplies for x in (multiply.rows, multiply.columns)}
    for operand, k in operands.values():
        assert operand.axis
        elements, width = batches * extents[operand.axis] * extents[k], _bytes_an_element(operand)
        if operand.is_prepared(shape.prepass):
            ahead += operand.terms * (rates.launch_cycles + elements * (width + 2) / rate)
            width = operand.terms * operand.dtype.bits / 8
        reading += elements * width / rate * (_SHORT_ROWS if sizes[k] * width < 128 else 1)

    columns = sum(shape.size(x.rows.axis) * shape.size(x.columns.axis) for x in shape.multiplies) / 128
    columns += any(x.rows.scaling for x in shape.multiplies)  # scales need some too
    times = []
    for cluster, split in groupings:
        ending = rates.item_cycles + math.prod(sizes[axis] for axis in tiled) / 16 / split
        ending += rates.exchange_cycles * math.log2(split)
        looping = sum(
            -(-math.prod(tiles[x] for x in loops) // split) * iteration[cluster > 1]
            for loops, iteration in by_loop.items()
        )
        # With two slots of sums, one item's end hides behind the next one's loop.
        item, hidden = ending + looping, min(ending, looping) * (split == 1 and 2 * columns <= target.tensor_columns)
        clusters = math.prod(-(-tiles[axis] // (cluster if axis is clustered else 1)) for axis in grid)
        # Clusters must fit within groups of multiprocessors, and the larger ones leave some over.
        resident = (target.processors if cluster * split <= 2 else target.processors * 10 // 11) // (cluster * split)
        computing = (-(-clusters // resident) - 1) * (item - hidden) + item
        computing += rates.exchange_cycles * (cluster > 1) / 2
        # Memory idles while the last items finish, unless they are the only ones.
        draining = reading + item * (clusters > resident)
        times.append(ahead + max(computing, draining) + _OVERLAP * min(computing, draining))
    return times
