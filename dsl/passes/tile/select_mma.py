"""Turns each matmul into matrix instructions.

Where no instruction takes them as they are, operands become 16-bit values without rounding: scaled ones are decoded,
and one that neither 16-bit type holds is written as a sum of bf16 terms. What decoding gains, and the global scales,
are multiplied in after the sum.

A lane's share of an operand is scattered along K, in pairs, which is a poor way to read packed codes. The
order of a sum is free, though. So where an operand is decoded in registers, the matmul gets an `order`: a
permutation of K under which each lane owns neighbouring codes. Both operands obey it. An order also widens a
lane's reads to 16 bytes, and lets one matmul's accumulator be the next one's operand.
"""

import math
from dataclasses import replace
from functools import partial

from tilewright.analysis.default_layouts import packed_axis
from tilewright.analysis.dependences import find_chains
from tilewright.analysis.matmuls import Matmul, find_matmuls, orient, summed_sides, tile_matmul
from tilewright.analysis.operands import LONGEST_EXACT_SUM, Operand, before_rounding, plain_decoder
from tilewright.analysis.tables import WHOLE
from tilewright.analysis.vectors import WIDEST_BITS
from tilewright.core.dtypes import BF16, BOOL, E8M0, F16, F32, DType
from tilewright.core.layouts import LANE, REG, Digit, Layout, packed, take, volume
from tilewright.ir.hardware import Decoder, K
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Cast, Elementwise, Relabel
from tilewright.ir.planned_ops import Decode, Mma, Prepass
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Op, Value, alike
from tilewright.ir.tiling import POSITION, Tiling
from tilewright.passes.plan import Plan, Slow
from tilewright.targets import Target

_LARGEST_BF16 = 3.3895313892515355e38


def select_mma(launch: Launch, plan: Plan) -> None:
    oriented = orient(find_matmuls(launch, plan.target), bool(plan.schedule.swap), plan.target)
    if launch is plan.main:
        _check_prepass([operand for pair in oriented.values() for operand in pair], plan)
    summed, edit = summed_sides(oriented.values(), launch), Rewriter(launch.body)
    sides = [(rows.axis, columns.axis) for rows, columns in oriented.values()]
    chained = {op for loop in find_chains(launch.body) for op in loop.walk()}
    for matmul, (rows, columns) in oriented.items():
        if rows.dtype.is_float and not matmul.op.result.dtype.is_float and matmul.k.size > LONGEST_EXACT_SUM:
            fact = f"{plan.target.name} multiplies integers as fp16, which is exact for {LONGEST_EXACT_SUM} terms."
            raise plan.refuse(fact, f"Run over {matmul.k} in a `tw.loop`, with a tile of no more than that.")
        tiling = tile_matmul(matmul, rows, columns, launch.warps, summed, plan.target, plan.location)
        tiling = replace(tiling, order=_order(matmul, rows, columns, tiling, (rows.axis, matmul.k) in sides, plan))
        with edit.replacing(matmul.op) as build:
            total, gain = _multiply(matmul, rows, columns, tiling, build, plan, may_gain=matmul.op not in chained)
            build.scale(build.cast(total, matmul.op.result.dtype), matmul.factors, gain)
    if oriented:
        _use_decoders(launch, plan.target)


def _use_decoders(launch: Launch, target: Target) -> None:
    """Codes that reach an operand by way of f32 take their first step by a decoder, and that alone if it is enough."""
    edit, seen = Rewriter(launch.body), set[Op]()
    pending = [value for op in launch.body.find(Mma) for value in op.multiplied]
    while pending:
        op = edit.definitions.get(pending.pop())
        if op in seen or not isinstance(op, Elementwise | Prepass | Relabel) or len(op.result.axes) < 2:
            continue
        seen.add(op)
        rounded = before_rounding(op.result, edit.definitions)
        source, dtypes = (edit.definitions.get(rounded), [op.result.dtype]) if rounded else (op, [F16, BF16])
        build = Builder([], op.location)
        if source and (values := _decoded(source, dtypes, build, target)):
            build.cast(values, op.result.dtype)
        elif isinstance(op, Decode) and not op.decoder and (codes := _converted(op.operands[0], [F16], build, target)):
            build.add(Decode(), [codes, op.operands[1]], op.result)
        else:
            pending += op.operands
            continue
        with edit.replacing(op) as replacement:
            replacement.ops += build.ops


def _decoded(op: Op, dtypes: list[DType], build: Builder, target: Target) -> Value | None:
    """The f32 values that `op` makes of codes, exactly, as one of `dtypes`."""
    if not isinstance(op, Cast | Decode) or not alike(op.results, [Value(F32, op.operands[0].axes)]):
        return None
    if isinstance(op, Cast):
        return _converted(op.operands[0], dtypes, build, target)
    decoder = plain_decoder(target, op.operands[0].dtype, op.operands[1].dtype, dtypes)
    return decoder and build.add(Decode(decoder), op.operands, Value(decoder.dtype, op.result.axes))


def _converted(codes: Value, dtypes: list[DType], build: Builder, target: Target) -> Value | None:
    """Plain FP8 as one of `dtypes`, by a decoder with a scale of one."""
    found = (plain_decoder(target, codes.dtype, scale, dtypes) for scale in (BOOL, E8M0) if codes.dtype.bits == 8)
    if not (decoder := next(filter(None, found), None)):
        return None
    ones = build.constant(1, decoder.scale, codes.axes)
    return build.add(Decode(decoder), [codes, ones], Value(decoder.dtype, codes.axes))


def _check_prepass(operands: list[Operand], plan: Plan) -> None:
    able = list(dict.fromkeys(name for operand in operands if operand.hoistable for name in operand.names))
    able += [name + WHOLE for operand in operands if operand.hoistable and operand.table for name in operand.names]
    if unable := [name for name in plan.schedule.prepass or () if name not in able]:
        fact = f"The schedule's prepass names {unable[0]!r}, which feeds no matmul that can be prepared ahead."
        raise plan.refuse(fact, f"Name only some of {able}." if able else "Use prepass=().")


def _multiply(
    matmul: Matmul, rows: Operand, columns: Operand, tiling: Tiling, build: Builder, plan: Plan, *, may_gain: bool
) -> tuple[Value, float]:
    """A chain of `Mma`s, and how many times too large their sum is. If it `may_gain`, that costs next to nothing."""
    in_registers, scales = _in_registers(rows, columns, tiling), matmul.op.operands[2:]
    plan.note(matmul.op, str(tiling))
    acc = Value(tiling.instruction.acc_dtype, matmul.op.result.axes)
    if rows.scaling:
        planes = [plane for pair in zip(rows.planes, columns.planes, strict=True) for plane in pair]
        return build.add(Mma(tiling), planes, replace(acc)), 1.0

    sides, gain = [], 1.0
    for operand in rows, columns:
        decoder, is_prepared = operand.decoder(plan.target), operand.is_prepared(plan.schedule.prepass)
        if decoder and may_gain and operand.planes and not is_prepared:
            decoder = decoder.reduced
        gain *= decoder.gain if decoder else 1
        if decoder and not is_prepared and packed_axis(operand.loads[0]) not in (None, matmul.k):
            text = f"{operand.loads[0].plane} is decoded an element at a time: its codes are packed across {matmul.k}"
            plan.note(matmul.op, text, slow=Slow.NARROW_DECODE)
        terms = _as_terms(operand, decoder, build)
        if len(terms) > 1:
            text = f"no 16-bit type holds both operands, so one of {operand.value.dtype} is a sum of {len(terms)} bf16"
            plan.note(matmul.op, text, slow=Slow.SUM_OF_TERMS)
        sides.append(terms)

    def prepared(operand: Operand, term: Value) -> Value:
        if not operand.is_prepared(plan.schedule.prepass):
            # A cast that changes nothing takes it through the threads.
            return build.add(Cast(), [term], replace(term)) if operand.is_turned else term
        order = _in_pieces(tiling, term.dtype.bits) if tiling.order and operand in in_registers else tiling.order
        return build.add(Prepass(matmul.k, order, operand.is_tabled(plan.schedule.prepass)), [term], replace(term))

    is_summed_apart = scales or matmul.k.size > (tiling.instruction.longest_sum or math.inf)
    chain = [build.constant(0.0, F32, acc.axes)] if is_summed_apart else []
    # The term i of a value is under 2^-7i of it, so products past i + j = 2 are lost in the sum's own rounding.
    for i, j in [(i, j) for i in range(len(sides[0])) for j in range(len(sides[1])) if i + j <= 2]:
        a = _finite(sides[0][i], build) if j and not i else sides[0][i]
        b = _finite(sides[1][j], build) if i and not j else sides[1][j]
        operands = [prepared(rows, a), prepared(columns, b), *chain, *scales]
        chain = [build.add(Mma(tiling), operands, replace(acc))]
    return chain[0], gain


def _in_registers(rows: Operand, columns: Operand, tiling: Tiling) -> list[Operand]:
    return [operand for operand, layout in zip((rows, columns), tiling.operands, strict=False) if layout]


def _order(matmul: Matmul, rows: Operand, columns: Operand, tiling: Tiling, follows: bool, plan: Plan) -> Layout | None:
    """It keeps each element within its block of scales. `follows`: an accumulator has the axes of `rows`."""
    k, one, in_registers = tiling.k, tiling.instruction, _in_registers(rows, columns, tiling)
    block = matmul.op.scale_block if matmul.op.operands[2:] else None
    in_lane_runs = partial(_in_lane_runs, tiling, block or k.size)
    if k.size & (k.size - 1) or not in_registers:
        return None
    raw = [x.loads[0] for x in in_registers if x.loads and not x.is_prepared(plan.schedule.prepass)]
    # Padding spreads over the banks only rows that follow each other. These lane runs stay inside a block of scales.
    transposed = {load.result.dtype.bits for load in raw if load.contiguous_axis is not k and plan.target.pads_rows}
    runs = [load.width for load in plan.target.transposing_loads if load.bits in transposed]
    if one.scaling:
        return in_lane_runs(min(runs), Layout()) if runs and one.dtypes[0].bits == one.dtypes[1].bits else None
    # Shared memory takes any order from the threads or a pre-pass, but only its own from a copy engine.
    is_copied = columns.is_plain or (columns.wants_order and not columns.is_turned)
    is_free = columns.is_prepared(plan.schedule.prepass) or not is_copied
    if any(not operand.recipe for operand in in_registers) and (one.b or (follows and is_free)):
        return in_lane_runs(one.acc.of(REG)[0].extent, Layout())
    for operand in (x for x in in_registers if not x.is_prepared(plan.schedule.prepass)):
        if decoder := operand.decoder(plan.target):
            codes, longest = operand.loads[0], WIDEST_BITS // decoder.element.bits if one.b else k.size
            if one.b and plan.target.engine.fixes_swizzle:  # which parts two rows only if lanes are 32 bytes apart
                longest = 2 * WIDEST_BITS // decoder.dtype.bits
            if packed_axis(codes) is k or (decoder.element.bits == 8 and operand.is_contiguous(k)):
                return in_lane_runs(longest, decoder.order)
    # Where the other operand is put in order only once, bytes that are widened may as well be read whole.
    if k.whole and not one.b and any(x.result.dtype.bits < one.dtypes[0].bits and x.contiguous_axis is k for x in raw):
        return in_lane_runs(k.size, Layout()) if columns.axis and columns.axis.whole else None
    bits = min([one.dtypes[0].bits, *(load.result.dtype.bits for load in raw if load.contiguous_axis is k)])
    is_spread = plan.target.loads_matrices and bits == one.dtypes[0].bits  # one load gives each lane its share
    return in_lane_runs(min([WIDEST_BITS // bits, *runs]), Layout()) if one.b and not is_spread else None


def _in_lane_runs(tiling: Tiling, block: int, longest: int, word: Layout) -> Layout | None:
    """The permutation under which lanes take turns at neighbours along K, with each `word` in that order."""
    k, layout = tiling.k, tiling.operands[0]
    along = layout.along(k) if layout else []
    own, lanes = ([Digit(k, 0, x.extent, POSITION, x.weight) for x in along if x.unit == unit] for unit in (REG, LANE))
    (first, later), count = take(own, min(longest, block // volume(lanes))), volume(word.digits)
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
    """Where lane runs are longer than one read, an order of memory that puts their reads side by side.

    Otherwise they would meet in the banks.
    """
    k, layout, piece = tiling.k, tiling.operands[0], WIDEST_BITS // bits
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
            return [build.add(Decode(decoder), operand.planes, Value(dtype, value.axes, value.name))]
        return [build.cast(value, dtype)]
    rest = build.cast(value, F32)
    is_finite = _is_finite(rest, build)
    # Rounding the largest values up would overflow, so the first term is clamped unless it is infinite or NaN.
    limit = build.constant(_LARGEST_BF16)
    clamped = build.map("max", build.map("min", rest, limit), build.map("neg", limit))
    terms = [build.cast(build.map("select", is_finite, clamped, rest), BF16)]
    for _ in range(operand.terms - 1):
        rest = build.map("select", is_finite, build.map("sub", rest, build.cast(terms[-1], F32)), 0.0)
        terms.append(build.cast(rest, BF16))
    return terms


def _is_finite(value: Value, build: Builder) -> Value:
    return build.map("lt", build.map("abs", value), math.inf)


def _finite(term: Value, build: Builder) -> Value:
    """`term` with zero for infinity, which meets only the other side's first term: a later one may be zero."""
    value = build.cast(term, F32)
    return build.cast(build.map("select", _is_finite(value, build), value, 0.0), term.dtype)
