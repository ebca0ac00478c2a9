"""Lowers the operations in which threads combine their values: reductions, and the sums of a split loop."""

from tilewright.core.dtypes import BOOL, F32, I32
from tilewright.core.index import ZERO, Const, Expr, call, equal, expr
from tilewright.core.layouts import BIT, CTA, LANE, REG, WARP, Layout, packed, take, volume
from tilewright.ir.thread import Array
from tilewright.ir.tile import Op, Value
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Part, moved
from tilewright.passes.layout.assign_layouts import registers_of
from tilewright.passes.tile.mask_edges import neutral


def _start(op: Op) -> Expr:
    return Const(neutral(op["function"], op.result), op.result.dtype)


def reduce(thread: Thread, op: Op) -> None:
    """Within each thread."""
    (value,), layout, write = op.operands, op["kept"], thread.write
    held = thread.tiles[op.result] = thread.registers(op.result, layout, op.result.name or "total", _start(op))
    # A maximum needs one element of each constant run, and a sum of `code_dot`s counts each once.
    constancy = value.constancy if op["function"] != "add" else {op["axis"]: op.attrs.get("run", 1)}

    def include(value: Value) -> None:
        if narrow := _magnitudes_of(thread, op, value):
            _largest_in_pairs(thread, narrow, registers_of(value), held, op["function"] == "max_nan")
            return
        with thread.parts(registers_of(value).coarsen(constancy)) as part:
            (tile,) = thread.evaluate([value], part)
            with write.unrolled(part.count) as i:
                total = held.array[layout.index(REG, part.at(i))]
                write.assign(total, call(op["function"], held.dtype, total, tile.element(part.at(i))))

    # Beside a matrix unit, masks are what the threads can't afford. So only a grid's tile at the edge has them.
    axis, mask = op["axis"], thread.definitions.get(value)
    is_masked = mask and "masks" in mask.attrs and value not in thread.tiles
    if mask and is_masked and thread.has_mma and axis in thread.grid_axes:
        with write.when(call("lt", BOOL, axis.stop, thread.origin(axis) + axis.size)):
            include(value)
        with write.otherwise():
            include(mask.operands[1])
    else:
        include(value)


def _magnitudes_of(thread: Thread, op: Op, value: Value) -> Value | None:
    """The 16-bit tile of which `op` finds the largest magnitudes, if it pays to compare two at a time."""
    size = thread.definitions.get(value)
    cast = thread.definitions.get(size.operands[0]) if size and size.attrs.get("function") == "abs" else None
    is_maximum = op["function"] in ("max", "max_nan")
    if not is_maximum or not cast or cast.kind != "cast" or max(value.constancy.values(), default=1) > 1:
        return None
    (narrow,), layout = cast.operands, registers_of(value)
    is_at_hand = narrow in thread.tiles or not (value in thread.tiles or cast.result in thread.tiles)
    has_pairs = layout.registers >= 4 * op["kept"].registers and volume(take(layout.of(REG), 2)[0]) == 2
    return narrow if narrow.dtype in thread.target.compares_pairs and is_at_hand and has_pairs else None


def _largest_in_pairs(thread: Thread, narrow: Value, layout: Layout, totals: Held, keeps_nan: bool) -> None:
    """The halves of a word belong either to one total, or to two that are `apart`."""
    write, dtype = thread.write, narrow.dtype
    larger = f"larger_nan_{dtype}" if keeps_nan else f"larger_{dtype}"
    apart = totals.layout.index(REG, layout.coordinates(reg=1))
    pairs = write.array("pairs", I32, totals.array.count, expr(0 if keeps_nan else -1))  # -1 is NaN in both halves
    with thread.parts(layout) as part:
        (tile,) = thread.evaluate([narrow], part)
        with write.unrolled(part.count // 2) as i:
            places = [part.at(2 * i), part.at(2 * i + 1)]
            pair = pairs[totals.layout.index(REG, places[0])]
            write.assign(pair, call(larger, I32, pair, tile.word(places)))
    with write.unrolled(pairs.count) as i:
        if apart == ZERO:
            word = call(larger, I32, pairs[i], call("pick_bytes", I32, pairs[i], pairs[i], 0x1032))
        else:
            half = i // apart % 2
            word = call("shr", I32, pairs[i - half * apart], 16 * half)
        write.assign(totals.array[i], call("abs", F32, call(f"widen_{dtype}", F32, word)))


def combine(thread: Thread, op: Op) -> None:
    """Across lanes, then across warps. All that hold a result get the same bits."""
    source, layout, dtype, write = op["source"], op["kept"], op.result.dtype, thread.write
    held = thread.tiles[op.result] = thread.take_over(op.operands[0], op, layout, op.result.name or "total")
    totals = held.array

    def include(index: Expr, other: Expr) -> None:
        write.assign(totals[index], call(op["function"], dtype, totals[index], other))

    for digit in op["across"].of(LANE):
        with write.unrolled(digit.extent.bit_length() - 1, "step") as step, write.unrolled(totals.count) as i:
            other = write.array("other", dtype, 1)
            mask = call("shl", I32, digit.stride, step)
            write.do("shuffle_xor", totals[i], mask, out=other[0], type=dtype)
            include(i, other[0])

    across = Layout(op["across"].of(WARP))
    if (warps := volume(across.digits)) > 1:
        nbytes, dense = dtype.bits // 8, Layout(packed(layout.digits, BIT))
        own = Layout(packed(across.digits, BIT)).index(BIT, across.coordinates(warp=thread.place.warp))

        def partial(i: Expr, warp: Expr) -> Expr:
            element = dense.index(BIT, moved(layout.coordinates(reg=i), thread.own(layout)))
            return write.hoist("partials", thread.place.shared + op["offset"] + (element * warps + warp) * nbytes)

        thread.sync()  # whoever still reads the last partial results
        with write.when(source.is_first_copy(warp=thread.place.warp)), write.unrolled(totals.count) as i:
            write.do("store_shared", partial(i, own), totals.span(i, 1), nbytes=nbytes, type=dtype)
        thread.sync()
        with write.unrolled(totals.count) as i:
            write.assign(totals[i], _start(op))
            with write.unrolled(warps, "j") as j:
                other = write.array("other", dtype, 1)
                write.do("load_shared", partial(i, j), out=other.span(), nbytes=nbytes, type=dtype)
                include(i, other[0])


def exchange(thread: Thread, op: Op) -> None:
    """Each block keeps its share of every sum, and sends the other shares to their owners' idle rings."""
    place, write, blocks = thread.place, thread.write, thread.launch.split_k
    barrier, threads = place.shared + op["barrier"], thread.launch.warps * thread.target.lanes
    mailbox = write.let("mailbox", place.shared + op["offset"] + 16 * place.index)
    with write.when(equal(place.warp, 0)), write.elect():
        write.do("mbarrier_expect", barrier, op["nbytes"])
    write.comment("The rings become mailboxes once every block has left the loop.")
    write.do("sync_cluster")
    shares: list[tuple[Array, Expr]] = []
    for value, result in zip(op.operands, op.results, strict=True):
        layout = registers_of(result)
        held = thread.tiles[result] = thread.registers(result, layout, result.name or "total", expr(0.0))
        shares.append((held.array, mailbox))
        with write.unrolled(blocks, "owner") as owner:
            part = Part(layout, Layout(layout.of(CTA)).coordinates(cta=owner))
            with write.when(equal(place.rank, owner)):
                thread.fill(held, thread.tiles[value], part)
            with write.otherwise():
                sums = thread.arrange(thread.tiles[value], part, 1, "theirs")
                box = mailbox + (place.rank - owner + blocks - 1) % blocks * (4 * threads * part.count)
                with write.unrolled(part.count // 4) as i:
                    write.do("send", write.hoist("box", box + 16 * threads * i), barrier, owner, sums(4 * i, 4))
        mailbox += (blocks - 1) * 4 * threads * layout.registers
    write.do("mbarrier_wait", barrier, 0)
    for sums_here, boxes in shares:
        with write.unrolled(blocks - 1, "sender") as sender, write.unrolled(sums_here.count // 4) as i:
            theirs = write.array("theirs", F32, 4)
            address = boxes + (sender * (sums_here.count // 4) + i) * (16 * threads)
            write.do("load_shared", address, out=theirs.span(), nbytes=16, type=F32)
            with write.unrolled(4, "j") as j:
                write.assign(sums_here[4 * i + j], call("add", F32, sums_here[4 * i + j], theirs[j]))
