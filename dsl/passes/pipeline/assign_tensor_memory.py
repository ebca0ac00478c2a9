"""Parts the multiplies from the threads, where sums lie in tensor memory. What passes between them gets a ring.

    stash b; s = mma(a, b, x)    becomes    acquire; stash b; publish          from the threads
                                            acquire; mma(a, b); publish        from the multiplier
                                            s = x + collect; release

A loop that does nothing to a sum but add matmuls leaves it in tensor memory, and is as a whole what lies between
that `acquire` and its `publish`. Any other matmul is collected at once, so a loop may do what it likes with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.ir.dead_code import remove_dead
from tilewright.ir.tile import Block, Builder, Op, Subscript, Value
from tilewright.passes.plan import COMPUTE, MULTIPLY, Launch, Plan, Ring
from tilewright.passes.tile.select_mma import Tiling, scale_chunks
from tilewright.passes.tile.size_axes import power_of_two

_LEAST_COLUMNS = 32


@dataclass(eq=False)
class Sums:
    """One tile of sums in a ring's slot. Its rows fill all lanes, and then further columns."""

    tiling: Tiling
    column: int


def assign_tensor_memory(launch: Launch, plan: Plan) -> None:
    if not plan.target.tensor_columns or not launch.body.find("mma"):
        return
    for block in launch.body.blocks():
        for loop in [op for op in block.ops if op.kind == "loop"]:
            _keep_resident(loop, block, launch)
    for block in launch.body.blocks():
        for op in list(block.ops):
            if op.kind == "mma" and "sums" not in op.attrs:
                _collect_at_once(op, block, launch)
        _pass_stashes(block, launch)
    remove_dead(launch.body)
    _allot_columns(launch, plan)


def _chain(first: Op, block: Block) -> list[Op]:
    """`first`, and the multiplies after it that each only add to the one before."""
    users, chain = block.users(), [first]
    while len(found := users[chain[-1].result]) == 1 and isinstance(op := found[0], Op) and op in block.ops:
        if op.kind != "mma" or op.added != chain[-1].results or op["tiling"].acc != first["tiling"].acc:
            break
        chain.append(op)
    return chain


def _keep_resident(loop: Op, outer: Block, launch: Launch) -> None:
    (body,), chains = loop.blocks, dict[int, list[Op]]()
    users = body.users()
    for i, parameter in enumerate(body.parameters):
        first, *others = users[parameter] or [body]
        if not others and isinstance(first, Op) and first in body.ops and first.kind == "mma":
            chain = _chain(first, body)
            if first.added == [parameter] and chain[-1].result is body.yields[i] and users[body.yields[i]] == [body]:
                chains[i] = chain
    if chains:
        ends = [(chain, loop.operands[i], loop.results[i]) for i, chain in chains.items()]
        for values in loop.operands, loop.results, body.parameters, body.yields:
            values[:] = [value for i, value in enumerate(values) if i not in chains]
        _bracket(loop, loop, ends, outer, launch)


def _collect_at_once(first: Op, block: Block, launch: Launch) -> None:
    chain = _chain(first, block)
    _bracket(first, chain[-1], [(chain, next(iter(first.added), None), chain[-1].result)], block, launch)


def _bracket(
    first: Op, last: Op, ends: Sequence[tuple[list[Op], Value | None, Value]], block: Block, launch: Launch
) -> None:
    """Gives each chain of multiplies from `first` to `last` its sums, which with its start make up its result."""
    ring, definitions = Ring(producer=MULTIPLY, consumers=(COMPUTE,)), launch.body.definitions()
    launch.handoffs.append(ring)
    after, additions, held = Builder([], last.location), Builder([], last.location), list[Sums]()
    after.effect("publish", ring=ring)
    for chain, start, result in ends:
        held.append(sums := Sums(tiling := chain[0]["tiling"], ring.slot_columns))
        ring.slot_columns += tiling.count(tiling.rows) * tiling.columns.size
        for mma in chain:
            mma.operands, mma.results, mma.attrs = mma.multiplied, [], mma.attrs | {"ring": ring, "sums": sums}
        source = definitions.get(start) if start else None
        is_zero = start is None or (source is not None and source.kind == "constant" and source["value"] == 0)
        iterations = (last["axis"], last.attrs.get("split", 1)) if last.kind == "loop" and _may_be_empty(last) else None
        total = after.add(
            "collect", [], result if is_zero else replace(result), ring=ring, sums=sums, iterations=iterations
        )
        if start and not is_zero:
            additions.add("map", [start, total], result, function="add")
    after.effect("release", ring=ring, side=COMPUTE, lags=False, fence=False)
    block.ops.insert(block.ops.index(first), Op("acquire", [], [], first.location, {"ring": ring, "sums": held}))
    at = block.ops.index(last) + 1
    block.ops[at:at] = [*after.ops, *additions.ops]


def _may_be_empty(loop: Op) -> bool:
    """An axis that a fetch runs along is as long as a tensor that isn't empty."""
    is_fetched = any(Subscript(loop["axis"]) in op["index"] for op in loop.blocks[0].find("fetch"))
    return "split" in loop.attrs or bool(loop["axis"].bounds) or not is_fetched


def _pass_stashes(block: Block, launch: Launch) -> None:
    """The tiles that a multiply is the first to need share a slot."""
    matmuls, waiting = [op for op in block.ops if op.kind == "mma"], [op for op in block.ops if op.kind == "stash"]
    for mma in matmuls:
        if not (channel := [op for op in waiting if op.result in mma.operands]):
            continue
        launch.handoffs.append(ring := Ring([channel], producer=COMPUTE, consumers=(MULTIPLY,)))
        for stash in channel:
            stash.attrs["ring"] = ring
            waiting.remove(stash)
        last = [op for op in matmuls if any(stash.result in op.operands for stash in channel)][-1]
        block.ops.insert(block.ops.index(channel[0]), Op("acquire", [], [], mma.location, {"ring": ring, "sums": []}))
        block.ops.insert(block.ops.index(channel[-1]) + 1, Op("publish", [], [], mma.location, {"ring": ring}))
        attrs = {"ring": ring, "side": MULTIPLY, "lags": False, "fence": False}
        block.ops.insert(block.ops.index(last) + 1, Op("release", [], [], last.location, attrs))


def _allot_columns(launch: Launch, plan: Plan) -> None:
    """Sums come first, with two slots to a ring where they fit, and then scales, which each block copies once."""
    target, widths = plan.target, dict[Value, int]()
    for mma in launch.body.find("mma"):
        for side, scales in enumerate(mma.operands[2:]):
            across, deep = scale_chunks(mma["tiling"], side)
            widths[scales] = 4 * across * deep
    rings = [ring for ring in launch.handoffs if ring.slot_columns]
    spare = target.tensor_columns - sum(widths.values()) - sum(ring.slot_columns for ring in rings)
    if spare < 0:
        fact = f"Sums and scales need {target.tensor_columns - spare} columns of tensor memory; {target.name} has "
        raise plan.refuse(fact + f"{target.tensor_columns}.", "Use a smaller tile.")
    end = 0
    for ring in rings:
        ring.stages = 2 if ring.slot_columns <= spare and launch.split_k == 1 else 1
        spare -= (ring.stages - 1) * ring.slot_columns
        ring.offset, end = end, end + ring.stages * ring.slot_columns
    firsts = {}
    for scales, width in widths.items():
        firsts[scales], end = end, end + width
    for block in launch.body.blocks():
        copied: set[Value] = set()
        for mma in (op for op in block.ops if op.kind == "mma"):
            mma.attrs["scales"] = [(firsts[scales], scales not in copied) for scales in mma.operands[2:]]
            copied.update(mma.operands[2:])
    launch.tensor_columns = max(_LEAST_COLUMNS, power_of_two(end))
