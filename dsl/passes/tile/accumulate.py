"""Lets matrix instructions do their own adding, so that a loop never has to touch its accumulators.

    acc = acc + f * mma(a, b)  in a loop    becomes    s = mma(a, b, s)  in it, and  acc + f * s  after it

That needs `f` to be scalars from outside the loop, and `acc` to have no other use inside. Anywhere else,
`x + mma(a, b)` becomes `mma(a, b, x)`. An instruction with short sums adds apart from `x` anyway, so it can also
take a factor of any shape on the way.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce

from tilewright.core.dtypes import F32
from tilewright.ir.dead_code import remove_dead
from tilewright.ir.tile import Axis, Block, Builder, Op, Value
from tilewright.passes.plan import Launch, Plan


@dataclass
class _Term:
    """`step` adds `factors` times `matmul` to a carried value, or subtracts that."""

    step: Op
    matmul: Value
    factors: tuple[Value, ...]


def accumulate(launch: Launch, plan: Plan) -> None:
    for block in reversed(launch.body.blocks()):
        for loop in [op for op in block.ops if op.kind == "loop"]:
            for position in range(len(loop.results)):
                if terms := _terms(loop, position):
                    _sum_apart(loop, position, terms, block, launch)
    remove_dead(launch.body)
    for block in (block for block in launch.body.blocks() if any(op.kind == "mma" for op in block.ops)):
        for op in list(block.ops):
            if op.kind == "map" and op["function"] == "add":
                _fuse(op, block)


def _terms(loop: Op, position: int) -> list[_Term] | None:
    """The matmuls that a carried value gains in an iteration, if that is all that happens to it."""
    (body,) = loop.blocks
    users, definitions = body.users(), body.definitions()
    value, terms = body.parameters[position], []
    while users[value] != [body]:
        step, *others = users[value] or [body]
        if others or not isinstance(step, Op) or step not in body.ops or step.kind != "map":
            return None
        if step["function"] != "add" and (step["function"] != "sub" or step.operands[0] is not value):
            return None
        (term,) = (operand for operand in step.operands if operand is not value)
        factors: tuple[Value, ...] = ()
        while (op := definitions.get(term)) and op.kind == "map" and op["function"] == "mul" and len(users[term]) == 1:
            factor, rest = sorted(op.operands, key=lambda operand: len(operand.axes))
            if factor.axes or factor in definitions or factor in body.parameters:
                break
            factors, term = (factor, *factors), rest
        if term.dtype != F32 or set(term.axes) != set(value.axes) or not _holds_sum(term, definitions):
            return None
        terms.append(_Term(step, term, factors))
        value = step.result
    return terms if body.yields[position] is value else None


def _holds_sum(value: Value, definitions: dict[Value, Op]) -> bool:
    """Whether it is a matmul's or a reduction's sum, times anything."""
    op = definitions.get(value)
    if op and op.kind == "map" and op["function"] == "mul":
        return any(_holds_sum(operand, definitions) for operand in op.operands)
    return op is not None and (op.kind == "mma" or (op.kind == "reduce" and op["function"] == "add"))


def _sum_apart(loop: Op, position: int, terms: list[_Term], outer: Block, launch: Launch) -> None:
    """Gives the matmuls with the same factors a sum of their own, which starts at zero."""
    (body,) = loop.blocks
    initial, result = loop.operands[position], loop.results[position]
    kinds = list(dict.fromkeys((term.step["function"], term.factors) for term in terms))
    # Sums that blocks or threads keep apart until the loop ends must start at zero.
    if kinds == [("add", ())] and launch.split_k == 1 and body.find("mma"):
        return
    before, after = Builder([], loop.location), Builder([], loop.location)
    start = launch.body.definitions().get(initial)
    total = None if start and start.kind == "constant" and start["value"] == 0 else initial
    for function, factors in kinds:
        running, final = Value(F32, result.axes, result.name), Value(F32, result.axes, result.name)
        loop.operands.append(before.constant(0.0, F32, result.axes))
        body.parameters.append(running)
        for term in terms:
            if (term.step["function"], term.factors) == (function, factors):
                step = Builder([], term.step.location)
                running = step.map("add", running, term.matmul)
                running.name = result.name
                body.ops.insert(body.ops.index(term.step), *step.ops)
        body.yields.append(running)
        loop.results.append(final)
        for factor in factors:
            final = after.map("mul", final, _unless_empty(factor, loop["axis"], launch, after))
        if total is None:
            total = final if function == "add" else after.map("neg", final)
        else:
            total = after.map(function, total, final)
    assert total
    launch.body.substitute({result: total})
    at = outer.ops.index(loop)
    outer.ops[at : at + 1] = [*before.ops, loop, *after.ops]


def _unless_empty(factor: Value, axis: Axis, launch: Launch, build: Builder) -> Value:
    """`factor`, or zero if the loop makes no iteration: then it never met a sum, and may well be infinite."""
    source = launch.body.definitions().get(factor)
    if source and source.kind == "constant" and math.isfinite(source["value"]):
        return factor
    has_iterations = build.map("lt", build.scalar(axis.start), build.scalar(axis.stop))
    return build.map("select", has_iterations, factor, build.constant(0.0))


def _fuse(add: Op, block: Block) -> None:
    users, definitions = block.users(), {result: op for op in block.ops for result in op.results}

    def source(value: Value, kind: str) -> Op | None:
        op = definitions.get(value)
        return op if op and op.kind == kind and len(users[value]) == 1 else None

    for matmul, other in (add.operands[::-1], add.operands):
        scalings, factors, chain = list[Op](), list[Value](), list[Op]()
        while (op := source(matmul, "map")) and op["function"] == "mul":
            factor, matmul = sorted(op.operands, key=lambda operand: _holds_sum(operand, definitions))
            scalings, factors = [op, *scalings], [factor, *factors]
        link = [matmul]
        while link and (op := source(link[0], "mma")):
            chain, link = [op, *chain], op.added
        if not chain or link or not set(other.axes) == set(matmul.axes) == set(add.result.axes):
            continue
        if factors and not chain[0]["tiling"].instruction.longest_sum:
            continue
        build = Builder([], add.location)
        chain[0].operands += [other, *([reduce(partial(build.map, "mul"), factors)] if factors else [])]
        chain[-1].results = add.results
        rest = [op for op in block.ops if op not in chain and op not in scalings]
        at = rest.index(add)
        block.ops = [*rest[:at], *build.ops, *chain, *rest[at + 1 :]]
        return
