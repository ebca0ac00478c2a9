"""Turns each `dot` into matrix instructions, or into a matmul and a reduction where it has no rows or columns.

Where no instruction takes them as they are, operands become 16-bit values without rounding: scaled ones are decoded,
and one that neither 16-bit type holds is written as a sum of bf16 terms. What decoding gains, and the global scales,
are multiplied in after the sum.

A lane's share of an operand is scattered along K, in pairs, which is a poor way to read packed codes. The
order of a sum is free, though. So where an operand is decoded in registers, the matmul gets an `order`: a
permutation of K under which each lane owns runs of codes. Both operands obey it. An order also widens a
lane's reads to 16 bytes, and lets one matmul's sums be the next one's operand.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.analysis.matmuls import Matmul, Operand, find_matmuls, fit_instruction, kind_of, orient, summed_sides
from tilewright.core.dtypes import BF16, F32
from tilewright.core.layouts import LANE, REG, WARP, Digit, Layout, packed, take, volume
from tilewright.ir.tile import Axis, Builder, Value
from tilewright.passes.plan import Launch, Plan
from tilewright.passes.tile.sum_in_threads import sum_in_threads
from tilewright.targets import Decoder, MatrixInstruction
from tilewright.targets.model import COLUMNS, ROWS, K

POSITION = "position"  # the unit of an order: where along K the instructions see an element
CHUNK_ROWS, CHUNK_SCALES = 128, 4  # scales go to tensor memory in chunks of this shape
_WIDEST_BITS = 128
_LARGEST_BF16 = 3.3895313892515355e38


@dataclass(frozen=True)
class Tiling:
    """How instructions cover one matmul: `down` x `across` groups of warps, each repeating the instruction."""

    instruction: MatrixInstruction
    rows: Axis
    columns: Axis
    k: Axis
    down: int
    across: int
    runs: tuple[Axis, ...] = ()  # further axes of the rows' operand, which each group repeats along
    order: Layout | None = None

    def __str__(self) -> str:
        return f"{self.instruction}, rows {self.rows}, columns {self.columns}" + ", k permuted" * bool(self.order)

    @property
    def repeats(self) -> dict[Axis, Digit]:
        """For each axis, the digit that counts one group's instructions."""
        one = self.instruction
        shares = (self.columns, one.columns, self.across), (self.rows, one.rows, self.down), (self.k, one.k, 1)
        return {axis: Digit(axis, step, axis.size // (step * groups), REG, 1) for axis, step, groups in shares}

    def count(self, axis: Axis) -> int:
        """How many instructions of one group lie along the rows, the columns or K."""
        return self.repeats[axis].extent * math.prod(x.size for x in self.runs if axis is self.rows)

    @property
    def parts(self) -> int:
        """Into how many pieces a register operand is cut along K, so that one is made as one runs."""
        steps = self.repeats[self.k].extent
        if self.instruction.longest_sum:
            return 1
        if self.instruction.b and self.instruction.b.registers < 8 and steps % 2 == 0:
            return steps // 2  # so that a lane has a whole word of 4-bit codes to decode
        return steps // math.gcd(steps // 2, 4) if self.instruction.asynchronous and steps % 2 == 0 else steps

    @cached_property
    def groups(self) -> Layout:
        """Where each group of warps starts."""
        shares = (self.rows, self.down), (self.columns, self.across)
        digits = [Digit(axis, axis.size // count, count, WARP, 1) for axis, count in shares]
        return Layout(packed(digits, WARP, self.instruction.warps))

    def _tiled(self, fragment: Layout, *axes: Axis) -> Layout:
        one = fragment.rename({ROWS: self.rows, COLUMNS: self.columns, K: self.k})
        runs = [Digit(axis, 1, axis.size, REG, 1) for axis in self.runs]
        digits = [digit for axis in axes for digit in (self.repeats[axis], *(runs if axis is self.rows else ()))]
        repeats = packed(digits, REG, one.registers)
        layout = Layout([*one.digits, *repeats, *self.groups.project(axes).digits])
        return layout.permute(self.order) if self.order else layout

    @cached_property
    def acc(self) -> Layout:
        return self._tiled(self.instruction.acc, self.columns, self.rows)

    @cached_property
    def operands(self) -> list[Layout | None]:
        """The layout in registers of each of `Op.multiplied`, if it can be taken from there."""
        one = self.instruction
        fragments = [one.a, one.b]
        if one.scaling:
            fragments += [one.scales, one.scales and one.scales.rename({ROWS: COLUMNS, K: K})]
        sides = zip(fragments, (self.rows, self.columns) * 2)
        return [fragment and self._tiled(fragment, axis, self.k) for fragment, axis in sides]


def scale_chunks(tiling: Tiling, side: int) -> tuple[int, int]:
    """How many chunks of an operand's scales lie along its own axis, and along K."""
    axis, scaling = (tiling.rows, tiling.columns)[side], tiling.instruction.scaling
    assert scaling
    return -(-axis.size // CHUNK_ROWS), -(-tiling.k.size // (CHUNK_SCALES * scaling.block))


def select_mma(launch: Launch, plan: Plan) -> None:
    matmuls = {matmul.op: matmul for matmul in find_matmuls(launch, plan.target)}
    oriented = orient(list(matmuls.values()), bool(plan.schedule.swap))
    summed = summed_sides(oriented.values(), launch)
    _check_prepass([operand for pair in oriented.values() for operand in pair], plan)
    for block in launch.body.blocks():
        ops, block.ops = block.ops, []
        for op in ops:
            if not (matmul := matmuls.get(op)):
                block.ops.append(op)
                continue
            build = Builder(block.ops, op.location)
            factors = [*matmul.left.factors, *matmul.right.factors]
            if matmul in oriented:
                tiling = _tile(matmul, *oriented[matmul], launch.warps, summed, plan)
                total, gain = _multiply(matmul, *oriented[matmul], tiling, build, plan)
            else:
                total, gain = sum_in_threads(matmul, build, plan)
            factors = [build.constant(1 / gain), *factors] if gain != 1 else factors
            for factor in factors:
                total = build.map("mul", total, factor)
            block.ops[-1].results = [op.result]


def _check_prepass(operands: list[Operand], plan: Plan) -> None:
    able = list(dict.fromkeys(name for operand in operands if operand.hoistable for name in operand.names))
    if unable := [name for name in plan.schedule.prepass or () if name not in able]:
        fact = f"The schedule's prepass names {unable[0]!r}, which feeds no matmul that can be prepared ahead."
        raise plan.refuse(fact, f"Name only some of {able}." if able else "Use prepass=().")


def _multiply(
    matmul: Matmul, rows: Operand, columns: Operand, tiling: Tiling, build: Builder, plan: Plan
) -> tuple[Value, float]:
    """A chain of `mma`s, and how many times too large their sum is."""
    in_registers = [operand for operand, layout in zip((rows, columns), tiling.operands, strict=False) if layout]
    tiling = replace(tiling, order=_order(tiling, in_registers, plan))
    plan.note(matmul.op, str(tiling))
    if rows.scaling:
        planes = [plane for pair in zip(rows.planes, columns.planes, strict=True) for plane in pair]
        return build.add("mma", planes, Value(F32, matmul.op.result.axes), tiling=tiling), 1.0

    sides, gain = [], 1.0
    for operand in rows, columns:
        decoder = operand.decoder(plan.target)
        gain *= decoder.gain if decoder else 1
        terms = _as_terms(operand, decoder, build)
        if len(terms) > 1:
            text = f"no 16-bit type holds both operands, so one of {operand.value.dtype} is a sum of {len(terms)} bf16"
            plan.note(matmul.op, text, slow=True)
        sides.append(terms)

    def prepared(operand: Operand, term: Value) -> Value:
        if not operand.is_prepared(plan.schedule.prepass):
            return term
        order = _in_pieces(tiling, term.dtype.bits) if tiling.order and operand in in_registers else tiling.order
        return build.add("ahead", [term], Value(term.dtype, term.axes, term.name), k=matmul.k, order=order)

    chain: list[Value] = []
    # The term i of a value is under 2^-7i of it, so matmuls past i + j = 2 are lost in the sum's own rounding.
    for i, j in [(i, j) for i in range(len(sides[0])) for j in range(len(sides[1])) if i + j <= 2]:
        a = _finite(sides[0][i], build) if j and not i else sides[0][i]
        b = _finite(sides[1][j], build) if i and not j else sides[1][j]
        operands = [prepared(rows, a), prepared(columns, b), *chain]
        chain = [build.add("mma", operands, Value(F32, matmul.op.result.axes), tiling=tiling)]
    return chain[0], gain


def _tile(matmul: Matmul, rows: Operand, columns: Operand, warps: int, summed: tuple[bool, bool], plan: Plan) -> Tiling:
    assert rows.axis
    assert columns.axis
    axes, target = (rows.axis, columns.axis, matmul.k), plan.target
    kind = kind_of(rows, columns)
    sizes = rows.axis.size, columns.axis.size, matmul.k.size
    if found := fit_instruction(target, kind, warps, *sizes, summed):
        return Tiling(found[0], *axes, *found[1:], rows.runs)
    least = next(instruction for instruction in target.instructions if instruction.kind == kind)
    steps = ", ".join(f"{axis}={step}" for axis, step in zip(axes, (least.rows, least.columns, least.k)))
    raise plan.refuse(
        f"{warps} warps can't cover a matmul of {', '.join(f'{axis}={axis.size}' for axis in axes)} "
        f"({matmul.op.location}) with {target.name}'s {least.name}.",
        f"Give {'every' if least.a else '8 or'} {least.warps} warp(s) a multiple of {steps}"
        + (", or change swap." if least.rows != least.columns else "."),
    )


def _order(tiling: Tiling, in_registers: list[Operand], plan: Plan) -> Layout | None:
    k, one = tiling.k, tiling.instruction
    if k.size & (k.size - 1) or not in_registers:
        return None
    raw = [x.loads[0] for x in in_registers if x.loads and not x.is_prepared(plan.schedule.prepass)]
    # Padding spreads over the banks only rows that follow each other. These runs stay inside a block of scales.
    turned = {load.result.dtype.bits for load in raw if load.contiguous_axis is not k and plan.target.pads_rows}
    runs = [load.run for load in plan.target.transposing_loads if load.bits in turned]
    if one.scaling:
        return _in_runs(tiling, min(runs), Layout()) if runs and one.dtypes[0].bits == one.dtypes[1].bits else None
    if one.b and any(not operand.recipe for operand in in_registers):
        return _in_runs(tiling, one.acc.of(REG)[0].extent, Layout())
    for operand in (x for x in in_registers if not x.is_prepared(plan.schedule.prepass)):
        if decoder := operand.decoder(plan.target):
            codes, longest = operand.loads[0], _WIDEST_BITS // decoder.element.bits if one.b else k.size
            packed_along = [entry.axis for d, entry in enumerate(codes["index"]) if codes["plane"].atom.along(d)]
            if packed_along == [k] or (decoder.element.bits == 8 and operand.is_contiguous(k)):
                return _in_runs(tiling, longest, decoder.order)
    bits = min([one.dtypes[0].bits, *(load.result.dtype.bits for load in raw if load.contiguous_axis is k)])
    return _in_runs(tiling, min([_WIDEST_BITS // bits, *runs]), Layout()) if one.b else None


def _in_runs(tiling: Tiling, longest: int, word: Layout) -> Layout | None:
    """The permutation under which lanes take turns at runs of K, each `word` of which comes in that order."""
    k, layout = tiling.k, tiling.operands[0]
    assert layout
    own, lanes = (
        [Digit(k, 0, digit.extent, POSITION, digit.weight) for digit in layout.along(k) if digit.unit == unit]
        for unit in (REG, LANE)
    )
    (first, later), count = take(own, longest), volume(word.digits)
    if volume(first) < count:
        return None
    placed, positions = [], [*first, *lanes, *later]
    for run in [*word.of(REG), Digit(K, count, k.size // count, REG, count)]:
        taken, positions = take(positions, run.extent)
        weight = run.weight
        for digit in taken:
            placed.append(replace(digit, weight=weight))
            weight *= digit.extent
    return Layout(placed) if any(digit.weight != digit.stride for digit in placed) else None


def _in_pieces(tiling: Tiling, bits: int) -> Layout | None:
    """Where lanes' runs are longer than one read, an order of memory that puts their reads side by side.

    Otherwise they would meet in the banks.
    """
    k, layout, piece = tiling.k, tiling.operands[0], _WIDEST_BITS // bits
    assert layout
    (lanes, *others) = [digit for digit in layout.along(k) if digit.unit == LANE]
    if others or lanes.weight <= piece:
        return None
    span = lanes.weight * lanes.extent
    digits = (1, piece), (lanes.weight, lanes.extent), (piece, lanes.weight // piece), (span, k.size // span)
    return Layout(packed((Digit(k, *digit, POSITION, 1) for digit in digits), POSITION))


def _as_terms(operand: Operand, decoder: Decoder | None, build: Builder) -> list[Value]:
    value, dtype = operand.value, operand.dtype
    if operand.terms == 1:
        if operand.planes:
            return [build.add("decode", operand.planes, Value(dtype, value.axes, value.name), decoder=decoder)]
        return [build.cast(value, dtype)]
    rest = build.cast(value, F32)
    is_finite = _is_finite(rest, build)
    # Rounding the largest values up would overflow, so the first term is clamped unless it is infinite or NaN.
    limit = build.constant(_LARGEST_BF16)
    clamped = build.map("max", build.map("min", rest, limit), build.map("neg", limit))
    terms = [build.cast(build.map("select", is_finite, clamped, rest), BF16)]
    for _ in range(operand.terms - 1):
        rest = build.map("select", is_finite, build.map("sub", rest, build.cast(terms[-1], F32)), build.constant(0.0))
        terms.append(build.cast(rest, BF16))
    return terms


def _is_finite(value: Value, build: Builder) -> Value:
    return build.map("lt", build.map("abs", value), build.constant(float("inf")))


def _finite(term: Value, build: Builder) -> Value:
    """`term` with zero for infinity, which meets only the other side's first term: a later one may be zero."""
    value = build.cast(term, F32)
    return build.cast(build.map("select", _is_finite(value, build), value, build.constant(0.0)), term.dtype)
