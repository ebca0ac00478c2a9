"""Lets matrix instructions do their own adding, so that a loop never has to touch its accumulators.

    acc = acc + f * mma(a, b)  in a loop    becomes    s = mma(a, b, s)  in it, and  acc + f * s  after it

That needs `f` to be scalars from outside the loop, or global scales that it doesn't index, and `acc` to have no other
use inside. Anywhere else, `x + mma(a, b)` becomes `mma(a, b, x)`. An instruction of few bits adds apart from `x`
anyway, so it can also take a factor of any shape on the way.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from tilewright.analysis.folds import Fold, find_folds
from tilewright.core.dtypes import F32, I32
from tilewright.ir.functions import neutral
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Cast, Constant, Load, Loop, Map, Pick, Reduce, is_map, is_zero
from tilewright.ir.planned_ops import Mma
from tilewright.ir.rewrite import Builder, Rewriter, remove_dead
from tilewright.ir.tile import Axis, Block, Op, Value
from tilewright.passes.plan import Plan


class _Term(NamedTuple):
    """`step` adds `factors` times `product` to a carried value, or subtracts that."""

    step: Map
    product: Value
    factors: tuple[Value, ...]


def accumulate(launch: Launch, plan: Plan) -> None:
    if not launch.body.find(Mma, Reduce):
        return
    edit = Rewriter(launch.body)
    for loop in [op for block in reversed(launch.body.blocks()) for op in block.own(Loop)]:
        (body,) = loop.blocks
        _hoist_global_scales(loop, launch, edit)
        inside, folds = body.definitions(), find_folds(loop)
        terms = [_terms(fold, body, inside, edit) if fold and fold.function == "add" else [] for fold in folds]
        for position, own in enumerate(terms):
            kinds = list(dict.fromkeys((term.step.function, term.factors) for term in own))
            # Accumulators that blocks or threads keep apart until the loop ends must start at zero.
            if own and (kinds != [("add", ())] or launch.split_k > 1 or not body.find(Mma)):
                _sum_apart(loop, position, own, edit)
    remove_dead(launch.body)
    edit = Rewriter(launch.body)
    for block in (block for block in launch.body.blocks() if block.own(Mma)):
        definitions = {result: op for op in block.ops for result in op.results}
        for add in [op for op in block.ops if is_map(op, "add")]:
            _fuse(add, definitions, edit)


def _hoist_global_scales(loop: Loop, launch: Launch, edit: Rewriter) -> None:
    """`simplify` has done that for those that are scalars."""
    (body,), stored = loop.blocks, launch.stored()
    for load in body.own(Load) if not body.find(Bind, Pick) else ():
        is_fixed = loop.axis not in load.named_axes and not {*load.operands} & {*body.definitions(), *body.parameters}
        if load.plane.is_global_scale and is_fixed and load.is_repeatable(stored):
            edit.erase(load)
            edit.insert_before(loop, load)


def _terms(fold: Fold, body: Block, inside: dict[Value, Op], edit: Rewriter) -> list[_Term]:
    """What a fold gains in an iteration, if that is all matmuls or sums, times scalars from outside the loop."""
    terms = []
    for step, term in fold.steps:
        if not isinstance(step, Map) or not term:
            return []
        factors: tuple[Value, ...] = ()
        while is_map(op := inside.get(term), "mul") and len(edit.users[term]) == 1:
            factor, rest = sorted(op.operands, key=lambda operand: len(operand.axes))
            is_scale = not factor.axes or (
                isinstance(load := edit.definitions.get(factor), Load) and load.plane.is_global_scale
            )
            if not is_scale or factor in inside or factor in body.parameters:
                break
            factors, term = (factor, *factors), rest
        if set(term.axes) != set(step.result.axes) or not _holds_sum(term, inside, is_float=term.dtype == F32):
            return []
        terms.append(_Term(step, term, factors))
    return terms


def _holds_sum(value: Value, definitions: dict[Value, Op], *, is_float: bool = True) -> bool:
    """Whether it is a matmul's sum, or a reduction's of floats, times anything."""
    op = definitions.get(value)
    if is_map(op, "mul") and is_float:
        return any(_holds_sum(operand, definitions) for operand in op.operands)
    if isinstance(op, Cast) and I32 in (value.dtype, op.operands[0].dtype):
        return isinstance(definitions.get(op.operands[0]), Mma)
    return isinstance(op, Mma) or (isinstance(op, Reduce) and op.function == "add" and is_float)


def _sum_apart(loop: Loop, position: int, terms: list[_Term], edit: Rewriter) -> None:
    """Gives the terms with the same factors an accumulator of their own, which starts at zero."""
    (body,), initial, result = loop.blocks, loop.operands[position], loop.results[position]
    total = None if is_zero(edit.definitions.get(initial)) else initial
    with edit.before(loop) as before, edit.after(loop) as after:
        for function, factors in dict.fromkeys((term.step.function, term.factors) for term in terms):
            running, final = replace(result), replace(result)
            zero = before.constant(neutral("add", result.dtype), result.dtype, result.axes)
            edit.set_operands(loop, [*loop.operands, zero])
            body.parameters.append(running)
            for term in (term for term in terms if (term.step.function, term.factors) == (function, factors)):
                with edit.before(term.step) as step:
                    running = step.map("add", running, term.product)
                    running.name = result.name
            body.yields.append(running)
            loop.results.append(final)
            final = after.scale(final, (_unless_empty(factor, loop.axis, edit, after) for factor in factors))
            final = after.map("neg", final) if function == "sub" and not total else final
            total = after.map(function, total, final) if total else final
    assert total
    edit.replace_uses(result, total)


def _unless_empty(factor: Value, axis: Axis, edit: Rewriter, build: Builder) -> Value:
    """`factor`, or zero if the loop makes no iteration: then it never met a sum, and may well be infinite."""
    source = edit.definitions.get(factor)
    if not factor.dtype.is_float or (isinstance(source, Constant) and math.isfinite(source.value)):
        return factor
    return build.map("select", build.map("lt", build.scalar(axis.start), build.scalar(axis.stop)), factor, 0.0)


def _fuse(add: Op, definitions: dict[Value, Op], edit: Rewriter) -> None:
    """`definitions` are those of its own block."""

    def source(value: Value) -> Op | None:
        return definitions.get(value) if len(edit.users[value]) == 1 else None

    for product, other in (add.operands[::-1], add.operands):
        scalings, factors, chain = list[Op](), list[Value](), list[Mma]()
        while is_map(op := source(product), "mul"):
            factor, product = sorted(op.operands, key=lambda operand: _holds_sum(operand, definitions))
            scalings, factors = [op, *scalings], [factor, *factors]
        link = [product]
        while link and isinstance(op := source(link[0]), Mma):
            chain, link = [op, *chain], op.added
        starts_at_zero = bool(link) and is_zero(definitions.get(link[0])) and not factors
        is_alike = set(other.axes) == set(product.axes) == set(add.result.axes)
        if not (chain and is_alike) or (link and not starts_at_zero):
            continue
        if factors and not chain[0].tiling.instruction.longest_sum:
            continue
        # A short sum that one instruction holds meets a rescaled accumulator in a single multiply-add.
        tiling, one = chain[0].tiling, chain[0].tiling.instruction
        is_short = tiling.k.size <= (one.longest_sum or 0) and tiling.acc.registers == one.acc.registers
        if is_short and not factors and is_map(source(other), "mul") and not _holds_sum(other, definitions):
            continue
        with edit.before(add) as build:
            scale = [build.scale(factors[0], factors[1:])] if factors else []
        edit.erase(*scalings, *chain)
        chain[0].operands = [*chain[0].multiplied, other, *link[1:], *scale]
        with edit.replacing(add) as build:
            build.ops += chain
        definitions[add.result] = chain[-1]
        return
