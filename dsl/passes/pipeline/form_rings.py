"""Groups the fetches of a block into a channel through a ring of slots, and decides when each slot is released.

The fetches move to the top of their group, and share one slot. Channels that are never live together, such as those
of sibling loops, share a ring, so the copies run on from one loop into the next and from one tile into the next.

An asynchronous multiply is left running while the loop goes on, if nothing in the loop looks at its result. Then the
slot is still in use at the end of the iteration, and is released once the next one's first multiplies have been issued,
or after the loop.
"""

from tilewright.core.layouts import SharedLayout
from tilewright.ir.tile import Block, Op, Value
from tilewright.passes.plan import COMPUTE, MULTIPLY, Launch, Plan, Ring
from tilewright.passes.tile.simplify import ELEMENTWISE


def form_rings(launch: Launch, plan: Plan) -> None:
    found: list[tuple[list[Op], Block, bool]] = []

    def visit(block: Block, parent: Op | None, busy: int, looped: bool) -> None:
        channels = _channels(block)
        for i, channel in enumerate(channels):
            if busy + i == len(launch.rings):
                launch.rings.append(Ring())
            ring = launch.rings[busy + i]
            ring.channels.append(channel)
            ring.looped |= looped
            for fetch in channel:
                fetch.attrs["ring"] = ring
        if plan.target.engine.has_role:
            lags = parent is not None and _leave_running(parent, channels, plan)
            found.extend((channel, block, lags) for channel in channels)
        for op in list(block.ops):
            for inner in op.blocks:
                visit(inner, op, busy + len(channels), looped or op.kind == "loop")

    visit(launch.body, None, 0, False)
    users = launch.body.users()
    for ring in launch.rings:
        sides = {_side(user) for channel in ring.channels for fetch in channel for user in users[fetch.result]}
        ring.consumers = tuple(side for side in (COMPUTE, MULTIPLY) if side in sides)
    for channel, block, lags in found:
        for side in channel[0]["ring"].consumers:
            _release(channel, block, side, lags)


def _side(user: Op | Block) -> str:
    return MULTIPLY if isinstance(user, Op) and "sums" in user.attrs else COMPUTE


def _channels(block: Block) -> list[list[Op]]:
    channels: list[list[Op]] = []
    for fetch in [op for op in block.ops if op.kind == "fetch"]:
        if channels:
            at = block.ops.index(channels[-1][-1]) + 1
            between = block.ops[at : block.ops.index(fetch)]
            if not any(op.kind in ("bind", "pick") or set(op.results) & set(fetch.operands) for op in between):
                block.ops.remove(fetch)
                block.ops.insert(at, fetch)
                channels[-1].append(fetch)
                continue
        channels.append([fetch])
    return channels


def _leave_running(loop: Op, channels: list[list[Op]], plan: Plan) -> bool:
    """Marks the multiplies of a loop as `overlapped`, if all of them can be, and waits for them after it."""
    body = loop.blocks[0]
    matmuls = body.find("mma")
    is_asynchronous = matmuls and all(op["tiling"].instruction.asynchronous for op in matmuls)
    if loop.kind != "loop" or len(channels) != 1 or not is_asynchronous or plan.schedule.stages == 1:
        return False
    users, definitions = body.users(), body.definitions()

    def is_undisturbed(mma: Op) -> bool:
        (a, b, *_), acc = mma.multiplied, mma.added
        (user, *others), source = users[mma.result], definitions.get(a)
        # Registers of a running multiply must not be refilled. Those that are computed a part at a time aren't.
        in_parts = source and source.kind in ("decode", "cast") and len(users[a]) == 1 and mma["tiling"].parts > 1
        return (
            mma in body.ops
            and not mma["tiling"].instruction.longest_sum
            and all(x not in definitions or definitions[x].kind == "fetch" for x in (a, b) if _is_shared(x))
            and bool(_is_shared(a) or in_parts)
            and len(acc) == 1
            and len(users[acc[0]]) == 1
            and (acc[0] in body.parameters or definitions.get(acc[0]) in matmuls)
            and not others
            and (user is body or (user in matmuls and isinstance(user, Op) and user.added == [mma.result]))
        )

    if not all(map(is_undisturbed, matmuls)) or not _sums_stay_in_place(body):
        return False
    for mma in matmuls:
        mma.attrs["overlapped"] = True
    matmuls[0].attrs["frees"] = channels[0][0]["ring"]
    running = [
        result for result, value in zip(loop.results, body.yields, strict=True) if definitions.get(value) in matmuls
    ]
    loop.attrs["drain"] = channels[0][0]["ring"], tuple(running)
    return True


def _sums_stay_in_place(body: Block) -> bool:
    definitions = body.definitions()
    for parameter, value in zip(body.parameters, body.yields, strict=True):
        head = value
        while (op := definitions.get(head)) and op.kind == "mma":
            head = op.added[0]
        if head is not value and head is not parameter:
            return False
    return True


def _is_shared(value: Value) -> bool:
    return isinstance(value.layout, SharedLayout)


def _release(channel: list[Op], block: Block, side: str, lags: bool) -> None:
    tiles, users = [fetch.result for fetch in channel], block.users()

    def is_multiplied(value: Value) -> bool:
        return any(
            isinstance(user, Op)
            and user in block.ops
            and (user.kind in ("mma", "stash") or (user.kind in ELEMENTWISE and is_multiplied(user.result)))
            for user in users[value]
        )

    readers = [op for op in block.ops if any(set(x.operands) & set(tiles) and _side(x) == side for x in op.walk())]
    matmuls = [op for op in block.ops if op.kind == "mma"]
    # An arrival can overtake a load from the slot, unless the load's value has been used or a fence stands between.
    reads = [op for reader in readers for op in reader.walk() if op.kind == "read" and op.operands[0] in tiles]
    fence = side == COMPUTE and any(not (lags and is_multiplied(op.result)) for op in reads)
    last = matmuls[0] if lags else (readers or channel)[-1]
    attrs = {"ring": channel[0]["ring"], "side": side, "lags": lags, "fence": fence}
    if lags and fence:
        last = block.ops[-1]
    block.ops.insert(block.ops.index(last) + 1, Op("release", [], [], last.location, attrs))
