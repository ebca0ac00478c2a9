"""What one iteration of a schedule's loops asks of each unit: the matrix unit, the threads and the memories."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from tilewright.analysis.boxes import LEAST_SHIFT
from tilewright.analysis.matmuls import Sizes, fit_instruction, kind_of
from tilewright.analysis.operands import Operand
from tilewright.analysis.whole_sizes import PADDED_SIDE
from tilewright.core.integers import power_of_two, round_up
from tilewright.core.layouts import LANE, REG, volume
from tilewright.ir.hardware import COLUMNS, ROWS, Kind, MatrixInstruction, Space
from tilewright.ir.ops import Load
from tilewright.ir.tile import Axis
from tilewright.ir.tiling import Joint, parts
from tilewright.scheduling.summary import Chain, OrientedMatmul
from tilewright.targets.model import Target

_GENERIC_DECODE = 4  # times as slow as a target's decoder
_LONE_DECODE = 1.22  # times as slow, for a group's few tokens, where each scheduler's one warp waits for every result
_DECODED_SECOND = 1.05  # times as slow, for mma.sync's second operand
_TRANSPOSING = 4  # instructions for each word of an operand that isn't contiguous along K
ISSUED_LANES = 128  # a cycle
_CHAIN_CYCLES = 420  # of latency in each iteration
_RESULT_INSTRUCTIONS = 3  # for each element of a product that one iteration finishes
_NARROW_SCALES_CYCLES = 250  # an iteration, where their rows are too short or odd for the main copy engine
_PERMUTING_CYCLES = 240  # for the warps to meet, once they have put a plain operand in another order
_WIDE_SHORT_SUM, _CUT_SHORT_SUMS = 128, 1.3  # columns; and the slowdown of several narrower ones side by side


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


@lru_cache(maxsize=1024)
def bytes_an_element(operand: Operand) -> float:
    return sum(x.plane.dtype.bits / 8 / math.prod(map(x.plane.constancy, range(len(x.index)))) for x in operand.loads)


@cache
def least_k(target: Target, kind: Kind) -> int:
    return next(instruction.k for instruction in target.instructions if instruction.kind == kind)


def is_gathered(operand: Operand, shape: Shape) -> bool:
    """By the matmul's own launch. Each block of a cluster must then copy it for itself."""
    is_dense = operand.is_prepared(shape.prepass) and not operand.is_tabled(shape.prepass)
    return not is_dense and any(x.axes for load in operand.loads for x in load.positions)


def may_pair(target: Target, shape: Shape) -> bool:
    """Whether a cluster of two is likely to be able to multiply as one."""
    operands = [x for matmul in shape.matmuls for x in (matmul.rows, matmul.columns)]
    are_copied = all(x.is_plain or x.is_prepared(shape.prepass) for x in operands)
    are_copied &= all(x.loads[1].plane.atom.digits for x in operands if x.scaling)
    return bool(target.tensor_columns) and are_copied and not any(matmul.chain for matmul in shape.matmuls)


@lru_cache(maxsize=2**16)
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
        is_cut = one.longest_sum and one.columns < min(columns // across, _WIDE_SHORT_SUM)
        work.matrix_cycles += matrix * (_CUT_SHORT_SUMS if is_cut else 1)
        if not matmul.chain and matmul.loops and matmul.k is not matmul.loops[-1]:
            work.arithmetic_cycles += rows * columns * _RESULT_INSTRUCTIONS / ISSUED_LANES
        if one.longest_sum:
            work.arithmetic_cycles, work.has_short_sums = work.arithmetic_cycles + rows * columns / 128, True
            work.waiting_cycles += rates.short_sum_cycles * (1 if shape.warps > one.warps else 3)
        if matmul.chain:
            work.waiting_cycles += 2 * matrix * (k > (one.longest_sum or k))  # the threads add up each short sum
            work.meets |= (matmul.summed[0] and shape.warps > 1) or (matmul.summed[1] and across > 1)
        elif matmul.loops and ((matmul.summed[0] and down > 1) or (summed[1] and across > 1)):
            work.waiting_cycles += 3 * rates.handoff_cycles + matrix  # the warps meet in every iteration
        if not matmul.chain and (shuffling := _shuffling_cycles(matmul, shape, one, target)):
            by_loop[tuple(x for x in matmul.loops if x is not matmul.k)].waiting_cycles += shuffling
        shareable = {x: shape.size(x.axis) * (not is_gathered(x, shape)) for x in (left, right)}
        first = left, rows, across, columns / one.columns, one.unit.a
        second = right, columns, down, rows / one.rows, one.unit.b
        for operand, size, readers, rereads, space in first, second:
            is_prepared, as_multiplied = operand.is_prepared(shape.prepass), size * k * itemsize * terms
            planes = operand.terms + (terms > operand.terms)  # against several terms, its first comes twice
            nbytes = size * k * (itemsize * planes if is_prepared else bytes_an_element(operand))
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


def _shuffling_cycles(matmul: OrientedMatmul, shape: Shape, one: MatrixInstruction, target: Target) -> float:
    """For the lanes to join their parts of a product's sums along a whole axis. Those along a loop's meet only once."""
    cycles, elements = 0.0, shape.size(matmul.rows.axis) * shape.size(matmul.columns.axis)
    for operand, side, is_summed in zip((matmul.rows, matmul.columns), (ROWS, COLUMNS), matmul.summed, strict=True):
        if is_summed and (lengths := [power_of_two(x.extent.low) for x in parts(operand.axis) if x.whole]):
            lanes = volume(digit for digit in one.acc.of(LANE) if digit.axis == side)
            cycles += elements / math.prod(lengths) * lanes * math.log2(lanes) / target.lanes
    return cycles


def _add_chain(work: Work, chain: Chain, shape: Shape, target: Target) -> None:
    issued = sum(count * math.prod(map(shape.size, axes)) for axes, count in chain.instructions)
    work.arithmetic_cycles += issued / ISSUED_LANES / min(1, shape.warps / 4)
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
    if uncopied := [load for load in operand.loads if not _is_copied(load, operand, size, target)]:
        are_scales = all(x.plane is x.tensor.scales and x.plane.alignment >= 4 for x in uncopied)
        is_ahead = are_scales and any(engine.warps for engine in target.engines)
        waiting = rates.load_cycles + elements / rates.decoded_elements
        work.waiting_cycles += _NARROW_SCALES_CYCLES if is_ahead else waiting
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
        permuting = _PERMUTING_CYCLES + elements / rates.permuted_elements
        storing = permuting if operand.is_plain else rates.handoff_cycles + decoding
        work.waiting_cycles += rates.handoff_cycles / 4 if one.uses_tensor_memory else storing
        work.shared_bytes += 2 * nbytes * bool(matmul.chain)
        work.shared_bytes += nbytes * one.uses_tensor_memory
    if space is Space.SHARED and operand.scaling and (size % 64 or not operand.loads[1].plane.atom.digits):
        work.arithmetic_cycles += rates.handoff_cycles  # the threads arrange the scales


@lru_cache(maxsize=4096)
def _is_copied(load: Load, operand: Operand, size: int, target: Target) -> bool:
    granules = [load.plane.granules[d] for d, axis in load.dimensions.items() if axis is operand.axis]
    return target.can_copy(load) and not any(size % min(x, LEAST_SHIFT) and x % size for x in granules)
