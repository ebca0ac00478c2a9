"""Lowers the operations in which threads combine their values: reductions, and the accumulators of a split loop."""

from tilewright.core.dtypes import BOOL, F32, I32
from tilewright.core.index import TRUE, ZERO, Const, Expr, call, equal, every, expr
from tilewright.core.layouts import BIT, CTA, LANE, REG, WARP, Layout, packed, take, volume
from tilewright.ir.functions import neutral
from tilewright.ir.ops import Cast, Reduce, Reduction, is_map
from tilewright.ir.planned_ops import ClusterReduce, CrossThreadReduce, Mask
from tilewright.ir.thread import Array
from tilewright.ir.tile import Value
from tilewright.lowering.mbarriers import mailbox_barrier
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Lazy, Subtile, Tile, moved


def _kept(op: Reduction) -> Layout:
    return op.operands[0].register_layout.coarsen(op.result.constancy).within({op.axis: op.span})[1]


def reduce(thread: Thread, op: Reduction) -> None:
    """Within each thread."""
    (value,), layout, write, start = op.operands, _kept(op), thread.write, Const(op.neutral, op.result.dtype)
    held = thread.tiles[op.result] = thread.registers(op.result, layout, thread.name(op.result), start)
    # A maximum needs one element of those that are equal, and a sum one of each segment.
    constancy = {op.axis: op.segment} if isinstance(op, Reduce) and op.function == "add" else value.constancy

    def include(value: Value) -> None:
        if narrow := _magnitudes_of(thread, op, value):
            _largest_in_pairs(thread, narrow, value.register_layout, held, op.function == "max_nan")
            return
        with thread.subtiles(value.register_layout.coarsen(constancy)) as subtile:
            (tile,) = thread.evaluate([value], subtile)
            with write.unrolled(subtile.count) as i:
                total = held.array[layout.index(REG, subtile.at(i))]
                write.assign(total, call(op.function, held.dtype, total, tile.element(subtile.at(i))))

    # Beside a matrix unit, masks are what the threads can't afford. So only a grid's tile at the edge has them.
    axis, mask = op.axis, thread.definitions.get(value)
    if isinstance(mask, Mask) and value not in thread.tiles and thread.has_mma and axis in thread.grid_axes:
        with write.when(call("lt", BOOL, axis.stop, thread.origin(axis) + axis.size)):
            include(value)
        with write.otherwise():
            include(mask.operands[1])
    else:
        include(value)


def _magnitudes_of(thread: Thread, op: Reduction, value: Value) -> Value | None:
    """The 16-bit tile of which `op` finds the largest magnitudes, if it pays to compare two at a time."""
    size = thread.definitions.get(value)
    cast = thread.definitions.get(size.operands[0]) if is_map(size, "abs") else None
    is_maximum = op.function in ("max", "max_nan")
    if not is_maximum or not isinstance(cast, Cast) or max(value.constancy.values(), default=1) > 1:
        return None
    (narrow,), layout = cast.operands, value.register_layout
    is_at_hand = narrow in thread.tiles or not (value in thread.tiles or cast.result in thread.tiles)
    has_pairs = layout.registers >= 4 * _kept(op).registers and volume(take(layout.of(REG), 2)[0]) == 2
    return narrow if narrow.dtype in thread.target.compares_pairs and is_at_hand and has_pairs else None


def _largest_in_pairs(thread: Thread, narrow: Value, layout: Layout, totals: Held, keeps_nan: bool) -> None:
    """The halves of a word belong either to one total, or to two that are `apart`."""
    write, dtype = thread.write, narrow.dtype
    larger = f"larger_nan_{dtype}" if keeps_nan else f"larger_{dtype}"
    apart = totals.layout.index(REG, layout.coordinates(reg=1))
    pairs = write.array("pairs", I32, totals.array.count, expr(0 if keeps_nan else -1))  # -1 is NaN in both halves
    with thread.subtiles(layout) as subtile:
        (tile,) = thread.evaluate([narrow], subtile)
        with write.unrolled(subtile.count // 2) as i:
            places = [subtile.at(2 * i), subtile.at(2 * i + 1)]
            pair = pairs[totals.layout.index(REG, places[0])]
            write.assign(pair, call(larger, I32, pair, tile.word(places)))
    with write.unrolled(pairs.count) as i:
        if apart == ZERO:
            word = call(larger, I32, pairs[i], call("pick_bytes", I32, pairs[i], pairs[i], 0x1032))
        else:
            half = i // apart % 2
            word = call("shr", I32, pairs[i - half * apart], 16 * half)
        write.assign(totals.array[i], call("abs", F32, call(f"widen_{dtype}", F32, word)))


def cross_thread_reduce(thread: Thread, op: CrossThreadReduce) -> None:
    """Across lanes, then across warps. All that hold a result get the same bits."""
    source, layout, dtype, write = op.source, op.kept, op.result.dtype, thread.write
    held = thread.tiles[op.result] = thread.take_over(op.operands[0], op, layout, thread.name(op.result))
    totals = held.array

    def include(index: Expr, other: Expr) -> None:
        write.assign(totals[index], call(op.function, dtype, totals[index], other))

    for digit in op.across.of(LANE):
        with write.unrolled(digit.extent.bit_length() - 1, "step") as step, write.unrolled(totals.count) as i:
            other = write.array("other", dtype, 1)
            mask = call("shl", I32, digit.stride, step)
            write.do("shuffle_xor", totals[i], mask, out=other[0], type=dtype)
            include(i, other[0])

    across = Layout(op.across.of(WARP))
    if (warps := volume(across.digits)) > 1:
        nbytes, dense = dtype.bits // 8, Layout(packed(layout.digits, BIT))
        own = Layout(packed(across.digits, BIT)).index(BIT, across.coordinates(warp=thread.place.warp))

        def partial(i: Expr, warp: Expr) -> Expr:
            element = dense.index(BIT, moved(layout.coordinates(reg=i), thread.own(layout)))
            return write.hoist("partials", thread.address(op) + (element * warps + warp) * nbytes)

        if op.meets_before:
            thread.sync()
        with write.when(source.is_first_copy(warp=thread.place.warp)), write.unrolled(totals.count) as i:
            write.do("store_shared", partial(i, own), totals.span(i, 1), nbytes=nbytes, type=dtype)
        thread.sync()
        with write.unrolled(totals.count) as i:
            write.assign(totals[i], Const(neutral(op.function, dtype), dtype))
            with write.unrolled(warps, "j") as j:
                other = write.array("other", dtype, 1)
                write.do("load_shared", partial(i, j), out=other.span(), nbytes=nbytes, type=dtype)
                include(i, other[0])


def _as_floats(tile: Tile) -> Tile:
    """The same bits."""
    return tile if tile.dtype == F32 else Lazy(F32, lambda at: call("from_bits", F32, tile.element(at)))


def owns_sums(thread: Thread, op: ClusterReduce) -> Expr:
    return TRUE if op.owners > 1 else equal(thread.place.rank, 0)


def cluster_reduce(thread: Thread, op: ClusterReduce) -> None:
    """Each block keeps its share of every sum, and sends the other shares to their owners' idle rings."""
    place, write, blocks = thread.place, thread.write, thread.launch.split_k
    barrier, threads = mailbox_barrier(write, place, thread.launch, op), thread.launch.warps * thread.target.lanes
    mailbox = write.let("mailbox", thread.address(op) + 16 * place.index)
    is_owner = owns_sums(thread, op)
    with write.when(every(is_owner, equal(place.warp, 0))), write.elect():
        write.do("mbarrier_expect", barrier, thread.launch.memory.shared[op].size)
    write.comment("The rings become mailboxes once every block has left the loop.")
    write.do("sync_cluster")
    shares: list[tuple[Array, Expr]] = []
    for value, result in zip(op.operands, op.results, strict=True):
        layout = result.register_layout
        held = thread.tiles[result] = thread.registers(
            result, layout, result.name or "total", Const(neutral("add", result.dtype), result.dtype)
        )
        shares.append((held.array, mailbox))
        with write.unrolled(op.owners, "owner") as owner:
            subtile = Subtile(layout, Layout(layout.of(CTA)).coordinates(cta=owner))
            with write.when(equal(place.rank, owner)):
                thread.fill(held, thread.tiles[value], subtile)
            with write.otherwise():
                sums = thread.arrange(_as_floats(thread.tiles[value]), subtile, 1, "theirs")
                box = mailbox + (place.rank - owner + blocks - 1) % blocks * (4 * threads * subtile.count)
                with write.unrolled(subtile.count // 4) as i:
                    write.do("st_async", write.hoist("box", box + 16 * threads * i), barrier, owner, sums(4 * i, 4))
        mailbox += (blocks - 1) * 4 * threads * layout.registers
    with write.when(is_owner):
        write.do("mbarrier_wait", barrier, 0)
        for sums_here, boxes in shares:
            with write.unrolled(blocks - 1, "sender") as sender, write.unrolled(sums_here.count // 4) as i:
                theirs = write.array("theirs", sums_here.type, 4)
                address = boxes + (sender * (sums_here.count // 4) + i) * (16 * threads)
                write.do("load_shared", address, out=theirs.span(), nbytes=16, type=theirs.type)
                with write.unrolled(4, "j") as j:
                    write.assign(sums_here[4 * i + j], call("add", theirs.type, sums_here[4 * i + j], theirs[j]))
