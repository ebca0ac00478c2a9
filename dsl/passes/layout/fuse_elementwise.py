"""Marks the tiles that are never held whole, and estimates the registers that the rest need.

A tile that is loaded or computed elementwise for the sake of one later operation is `deferred` to it. That operation
then asks for one part at a time: an epilogue loads, computes and stores 32 elements a thread before it starts on the
next 32, and an operand is decoded while the instructions for the part before it run.
"""

from functools import partial

from tilewright.analysis.boxes import copies_a_thread
from tilewright.analysis.vectors import global_order
from tilewright.core.dtypes import elements_a_word
from tilewright.core.layouts import Layout
from tilewright.ir.tile import Block, Op, Value
from tilewright.passes.layout.assign_layouts import registers_of
from tilewright.passes.memory.stage_stores import PART_REGISTERS
from tilewright.passes.plan import Launch, Plan
from tilewright.passes.tile.simplify import ELEMENTWISE

_ROOTS = (*ELEMENTWISE, "load", "store", "stash", "reduce", "blockmax", "mma")
_BOOKKEEPING = 28  # registers for addresses, counters and barriers
_STASHING = 16  # for the addresses of an operand that the threads put in shared memory
_COLLECTING = 48  # where a loop reads tensor memory, since ptxas loads the next part early
_ADDRESSES = 48  # the most for one load
_LONGEST_CHAIN = 64  # of operations that are deferred to one, since lowering recurses through them


def fuse_elementwise(launch: Launch, plan: Plan) -> None:
    users = launch.body.users()
    for block in launch.body.blocks():
        roots: dict[Op | Block, Op] = {}
        places, ks = {op: at for at, op in enumerate(block.ops)}, dict[Op | Block, int]()
        next_write = len(block.ops)
        for at, op in reversed(list(enumerate(block.ops))):
            if any(inner.kind in ("store", "sync") for inner in op.walk()):
                next_write = at
            if op.kind in _ROOTS:
                roots[op] = op
            if op.kind not in (*ELEMENTWISE, "load", "index", "collect") or not op.result.axes:
                continue
            root, *others = {roots.get(user) for user in users[op.result]}
            is_free = op.kind == "index" or op.attrs.get("function") in ("abs", "neg")
            if root and others and all(others) and is_free:
                op.attrs["deferred"] = True  # to each user, whose instruction takes it for nothing
            if root is None or others or (root.kind == "mma" and op.result in root.added[:1]):
                continue
            if any(isinstance(user, Op) and user.kind == "code_dot" for user in users[op.result]):
                continue  # it is asked for one element of each run, and needs them all
            # Loads for a sum are all issued first, so that their latencies overlap.
            if op.kind == "load" and (
                root.kind in ("reduce", "blockmax") or (root.kind == "mma" and len(root.added) > 1)
            ):
                continue
            k = 1 + max(ks.get(user, 0) for user in users[op.result])
            if k <= _LONGEST_CHAIN and not (op.kind == "load" and next_write < places[root]):
                op.attrs["deferred"], roots[op], ks[op] = True, root, k
    definitions = launch.body.definitions()
    for block in launch.body.blocks():
        _delay_releases(block, definitions)
    launch.registers = _BOOKKEEPING + _addresses(launch) + _peak(launch.body, set(), definitions)
    launch.registers += _STASHING * any(op["asynchronous"] for op in launch.body.find("stash"))
    launch.registers += _COLLECTING * any(loop.blocks[0].find("collect") for loop in launch.body.find("loop"))
    if not plan.target.engine.moves_boxes:
        launch.registers += _copies(launch, plan)


def _delay_releases(block: Block, definitions: dict[Value, Op]) -> None:
    """Sums that are collected a part at a time keep their slot until the last part."""
    for release in [op for op in block.ops if op.kind == "release" and op["ring"].slot_columns]:
        sums = {op.result for op in block.ops if op.kind == "collect" and op["ring"] is release["ring"]}
        if later := [op for op in block.ops if not op.attrs.get("deferred") and sums & _inputs(op, definitions)[1]]:
            block.ops.remove(release)
            block.ops.insert(block.ops.index(later[-1]) + 1, release)


def _copies(launch: Launch, plan: Plan) -> int:
    """Each of a lane's own copies has an offset, and may have its chunk in registers."""

    def words(fetch: Op) -> int:
        held = fetch["box"].chunk_bytes // 4 * plan.target.engine.through_registers
        return int(copies_a_thread(fetch, launch.warps * plan.target.lanes) * (1 + held))

    return sum(max(sum(map(words, channel)) for channel in ring.channels) for ring in launch.rings)


def _addresses(launch: Launch) -> int:
    """Vendors' compilers keep the addresses of a loop's own loads in registers, from one iteration to the next."""
    loads = {op for loop in launch.body.find("loop") for op in loop.walk() if op.kind == "load" and op.result.axes}
    orders = (global_order(op, registers_of(op.result)) for op in loads)
    return sum(min(_ADDRESSES, 2 * layout.registers // run) for layout, run in orders)


def _words(values: set[Value], definitions: dict[Value, Op]) -> int:
    total = 0
    for value in values:
        if isinstance(value.layout, Layout) and (value.axes or value.dtype.is_float):  # a warp shares its integers
            layout, op = value.layout.coarsen(value.constancy), definitions.get(value)
            packed = elements_a_word(value.dtype)
            if op and op.kind == "read" and (run := op["run"]) < packed:
                # A word holds only what one access brings, and so many accesses need addresses of their own.
                packed, total = run, total + min(_ADDRESSES, layout.registers // run // 2)
            total += -(-layout.registers // packed)
    return total


def _inputs(op: Op, definitions: dict[Value, Op]) -> tuple[set[Value], set[Value]]:
    """The held values that `op` needs, and the deferred ones that it computes from them."""
    held, deferred, pending = set[Value](), set[Value](), list(op.operands)
    while pending:
        source = definitions.get(value := pending.pop())
        if source and source.attrs.get("deferred"):
            pending += source.operands if value not in deferred else []
            deferred.add(value)
        elif not source or source.kind != "constant":
            held.add(value)
    return held, deferred


def _peak(block: Block, live: set[Value], definitions: dict[Value, Op]) -> int:
    """The most registers in use at once. On return, `live` holds what the block needs from before it."""
    words = partial(_words, definitions=definitions)
    live.update(block.yields)
    peak = words(live)
    for op in reversed(block.ops):
        if op.attrs.get("deferred"):
            continue
        held, deferred = _inputs(op, definitions)
        after = words(live | set(op.results))
        live.difference_update(op.results)
        outer = set(live)
        for inner in op.blocks:
            inside = set(outer)
            for _ in range(2 if op.kind == "loop" else 1):  # what a loop reads from outside lives through all of it
                peak = max(peak, _peak(inner, inside, definitions))
                inside.difference_update(inner.parameters)
            live.update(inside)
        live.update(held)
        if op.kind == "mma" and op.results:
            tiling, accumulates = op["tiling"], bool(op.added)
            passing = words(deferred & set(op.multiplied)) * min(2, tiling.parts) // tiling.parts
            passing += tiling.instruction.acc.registers * bool(accumulates and tiling.instruction.longest_sum)
            peak = max(peak, max(after, words(live | set(op.results[accumulates:]))) + passing)
        else:
            peak = max(peak, max(after, words(live)) + min(words(deferred), PART_REGISTERS))
    return peak
