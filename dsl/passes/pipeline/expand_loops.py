"""Writes out each role's loops in pieces: a prologue and an epilogue for its stages, and its edges apart from the rest.

Beside a matrix unit, masks are what the threads can't afford. So the tiles in a loop's interior get a block in which
every test for an edge is known to hold. The blocks carry the same values, and share their places in shared memory.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.dependences import Dependences
from tilewright.core.index import ZERO, Expr, Var, ceil_div, expr, less, maximum, minimum
from tilewright.ir.launch import Launch, Piece, Pieces, Role
from tilewright.ir.ops import Cast, Constant, InRange, Loop, Pick, is_map
from tilewright.ir.planned_ops import AsyncLoad, ClearEdge, LocalStore, Mma, Stage, ZeroOutside
from tilewright.ir.rewrite import copy_ops
from tilewright.ir.tile import Block, Op, Value
from tilewright.passes.plan import Plan


def expand_loops(launch: Launch, plan: Plan) -> None:
    has_mma = bool(launch.body.find(Mma))
    for role in launch.roles:
        for loop in reversed(role.body.find(Loop)):
            (body,) = loop.blocks
            is_peeled = has_mma and not body.find(Loop, Pick) and loop.split == 1
            tests = [op for op in body.own(InRange) if op.edge is loop.axis and is_peeled]
            if len(tests) + len(body.own(Stage)):
                _expand(loop, tests, role, launch)


def _lags(body: Block) -> dict[Op, int]:
    lags, lag = {}, 0
    for op in body.ops:
        lags[op] = lag = op.lag if isinstance(op, Stage) else lag
    return lags


def _expand(loop: Loop, tests: list[InRange], role: Role, launch: Launch) -> None:
    (body,), axis, steps = loop.blocks, loop.axis, list[tuple[Var, Expr]]()
    lags, count = _lags(body), Var(f"{axis}_iterations", low=0)
    stages, pieces = {*lags.values()}, list[tuple[Piece, Block]]()
    first = expr(max(stages))

    def define(name: str, value: Expr) -> Var:
        steps.append((Var(f"{axis}_{name}", low=0), value))
        return steps[-1][0]

    def add(piece: Piece, running: set[int], holding: Sequence[InRange] = ()) -> None:
        pieces.append((piece, _variant(body, {op for op in body.ops if lags[op] in running}, holding, role, launch)))

    if first != ZERO:
        add(Piece(ZERO, first, "The first tile starts.", less(0, count)), {0})
    if tests:
        start, stop = loop.interior or (axis.start, axis.stop)
        if start != axis.start:
            inner = ceil_div(start - axis.start, axis.size) + max(lags[test] for test in tests)
            inner = define("inner", maximum(minimum(inner, count), first))
            add(Piece(first, inner, "The tiles that some row starts in or after."), stages)
            first = inner
        full = define("full", maximum(maximum(minimum(stop, axis.stop) - axis.start, 0) // axis.size, first))
        add(Piece(first, full, "The tiles that need no mask."), stages, tests)
        first = full
    edge = "The tiles that some row stops in or before." if loop.rows else "The tile at the edge, if there is one."
    pieces.append((Piece(first, count, edge if tests else "Each tile starts as the one before it ends."), body))
    if max(stages):
        add(Piece(count, count + 1, "The last tile ends.", less(0, count)), {1})
    loop.pieces = Pieces(count, tuple(steps), tuple(piece for piece, _ in pieces))
    loop.blocks = [block for _, block in pieces]


def _variant(body: Block, running: set[Op], holding: Sequence[InRange], role: Role, launch: Launch) -> Block:
    """A copy of the `running` operations, in which those tests hold. What the others would yield stays as it is."""
    handed = {op.result: op.result for op in body.find(LocalStore) if op.ring}  # another role knows these
    values = handed | {parameter: replace(parameter) for parameter in body.parameters}
    ops = [op for op in body.ops if op in running]
    block = Block(copy_ops(ops, values), [values[x] for x in body.parameters])
    made = body.definitions()
    for parameter, value in zip(body.parameters, body.yields, strict=True):
        block.yields.append(values.get(value, values[parameter] if value in made else value))
    _share_places(dict(zip(Block(ops).walk(), block.walk(), strict=True)), values, role, launch)
    _assume(block, {values[test.result] for test in holding})
    needed = set(Dependences(block).before(op for op in block.ops if _is_wanted(op, block)))
    block.ops = [op for op in block.ops if op in needed]
    return block


def _is_wanted(op: Op, block: Block) -> bool:
    has_effect = any(inner.has_effect or isinstance(inner, AsyncLoad | LocalStore) for inner in op.walk())
    return has_effect or any(value in block.yields for value in op.results)


def _share_places(twins: dict[Op, Op], values: dict[Value, Value], role: Role, launch: Launch) -> None:
    memory = launch.memory
    memory.shared |= {twin: memory.shared[op] for op, twin in twins.items() if op in memory.shared}
    memory.tensor |= {twin: memory.tensor[value] for value, twin in values.items() if value in memory.tensor}
    loads = {op: twin for op, twin in twins.items() if isinstance(twin, AsyncLoad)}
    role.loads += [loads[op] for op in role.loads if op in loads]
    for ring in launch.rings if launch.is_specialized else ():
        ring.channels += [[loads[op] for op in channel] for channel in ring.channels if channel[0] in loads]


def _assume(block: Block, true: set[Value]) -> None:
    """Folds the uses of bools that hold throughout."""
    ops = []
    for op in block.ops:
        is_given = bool(op.operands) and op.operands[0] in true
        plain: Op | None = None
        if is_map(op, "and") and true.issuperset(op.operands):
            true.add(op.result)
        if true.intersection(op.results):
            plain = Constant(True, operands=[])
        elif is_given and (is_map(op, "select") or isinstance(op, ZeroOutside)):
            plain = Cast(operands=[op.operands[1]], is_fused=op.is_fused)
        elif isinstance(op, ClearEdge) and op.operands[1] in true:
            continue
        if plain:
            plain.results, plain.location = op.results, op.location
        ops.append(plain or op)
    block.ops = ops
