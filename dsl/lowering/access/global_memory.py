"""Lowers the loads and stores that threads make themselves: as wide as alignment allows, and masked at the edges."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Literal, NamedTuple

from tilewright.analysis.vectors import global_order
from tilewright.core import index
from tilewright.core.dtypes import BOOL, I32, elements_a_word, register_type
from tilewright.core.index import TRUE, ZERO, Expr, call, divides, every, less, not_negative
from tilewright.core.layouts import BIT, LANE, REG, Coordinates, Layout, packed, take
from tilewright.ir.ops import Access, Load, Store
from tilewright.ir.tensors import Plane
from tilewright.ir.thread import Span
from tilewright.ir.tile import Axis, Block, Op
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Subtile, Tile, moved, plain


def below(thread: Thread, name: str, coordinate: Expr, limit: Expr) -> Expr:
    fixed, varying = thread.write.split(coordinate)
    return less(varying, thread.write.hoist(f"{name}_left", limit - fixed))


def _inside(thread: Thread, axis: Axis, coordinate: Expr, stop: Expr) -> list[Expr]:
    """The condition for a coordinate of the current tile to lie before `stop`, if there is one."""
    if axis.each or (not axis.whole and divides(thread.periods.get(axis, axis.size), stop - axis.start)):
        return []
    return [below(thread, axis.name, coordinate, stop)]


def scaled(thread: Thread, atoms: Expr, stride: Expr) -> Expr:
    """Their product as an i64, from 32-bit factors where the stride is short, which takes one instruction."""
    if index.known(stride) is not None:
        return (atoms if thread.write.is_static(atoms) else index.wide(atoms)) * stride
    return index.wide(atoms) * index.narrow(stride) if stride.high < 2**31 else atoms * stride


def coordinates_of(thread: Thread, access: Access, at: Coordinates, positions: list[Expr]) -> tuple[list[Expr], Expr]:
    """Where in its plane the element at a tile's coordinates lies, and whether it is in range."""
    plane, remaining = access.plane, iter(positions)
    coordinates, valid = [], []
    for entry, extent in zip(access.index, plane.shape, strict=True):
        if axis := entry.axis:
            own = thread.origin(axis) + at.get(axis, ZERO)
            coordinate = own + (thread.first(entry, extent) - thread.origin(axis))  # so that offsets share a prefix
            valid += _inside(thread, axis, own, extent if entry.offset is None and not axis.bounds else axis.stop)
        else:
            coordinate = plain(next(remaining))
        if not axis or entry.offset is not None:
            valid += [not_negative(coordinate), below(thread, plane.name, coordinate, extent)]
        coordinates.append(coordinate)
    for axis in access.accessed_axes:
        if axis not in access.named_axes:
            valid += _inside(thread, axis, thread.origin(axis) + at.get(axis, ZERO), axis.stop)

    return coordinates, every(*valid)


def address_of(thread: Thread, plane: Plane, coordinates: list[Expr]) -> tuple[Expr, Expr]:
    """That of an element, and its bit within that byte."""
    bit = plane.atom.index(BIT, dict(enumerate(coordinates)))
    address = plane.pointer + bit // 8
    for coordinate, granule, stride in zip(coordinates, plane.granules, plane.strides, strict=True):
        for atoms in thread.write.split(coordinate // granule):
            address += scaled(thread, atoms, stride)
    return thread.write.hoist(f"{plane}_at", address), index.narrow(bit % 8)


def _cache_hint(thread: Thread, load: Access) -> str | Literal[False]:
    """It is "once" where a loop streams through elements that no other tile reads, which would crowd the nearest cache.

    Measured on an H100, that hint gains 5% where little is written, and loses as much where much is.
    """
    if load.is_last_use:
        return "last"
    own, tiled = set(load.dimensions.values()), {axis for axis in thread.grid_axes if axis.size > 1}
    return bool(tiled) and tiled <= own and thread.most_stored_axes < len(own) and "once"


def load(
    thread: Thread,
    op: Access,
    subtile: Subtile,
    positions: list[Tile],
    *,
    is_shared: bool = False,
    only: Callable[[Coordinates], Expr] = lambda at: TRUE,
) -> Held:
    """`is_shared` says that other threads read the same bytes. Elements where `only` doesn't hold are zero."""
    dtype, write = op.result.dtype, thread.write
    layout, width = global_order(op, subtile.layout)
    subtile, per_word = Subtile(layout, subtile.start), min(width, elements_a_word(dtype))
    array = write.array(op.result.name or f"{op.plane}_tile", register_type(dtype), subtile.count // per_word)
    nbytes = max(1, width * dtype.bits // 8)
    hint = nbytes == 16 and not is_shared and _cache_hint(thread, op)
    is_guarded = op.is_guarded and width > 1

    def locate(register: Expr) -> tuple[Expr, Expr, Expr]:
        at = moved(subtile.at(register), thread.own(layout))
        place, valid = coordinates_of(thread, op, at, [x.element(subtile.at(register)) for x in positions])
        return *address_of(thread, op.plane, place), every(valid, only(at))

    with write.unrolled(subtile.count // width) as i:
        (address, bit, valid), words = locate(i * width), array.span(i * (width // per_word), width // per_word)
        if is_guarded:
            valid = every(valid, _guard(thread, op, subtile, i * width, width))
        write.do("load_global", address, valid, out=words, nbytes=nbytes, type=array.type, hint=hint)
        if bit != ZERO:
            write.assign(array[i], call("shr", I32, array[i], bit))
    held = Held(dtype, array, layout, per_word)
    if not is_guarded:
        return held
    # This comes after all of the wide loads, so that no branch stands between those.
    with write.unrolled(subtile.count // width) as i, _unless_all_pass(thread, op, subtile, i * width, width):
        is_whole = write.let("is_whole", _guard(thread, op, subtile, i * width, width))
        run, elements = Subtile.cut(layout, width, i), write.array("elements", array.type, width)
        with write.unrolled(width, "e") as e:
            address, _, valid = locate(i * width + e)
            valid, out = every(valid, call("not", BOOL, is_whole)), elements.span(e, 1)
            write.do("load_global", address, valid, out=out, nbytes=dtype.bits // 8, type=array.type)
        singles = thread.hold(Held(dtype, elements, run.layout), Subtile(run.layout), "singles").array
        with write.unrolled(singles.count, "j") as j:
            word = array[i * singles.count + j]
            write.assign(word, call("select", array.type, is_whole, word, singles[j]))
    return held


def _guard(
    thread: Thread, op: Access, subtile: Subtile, register: Expr, width: int, lanes: tuple[Expr, Expr] | None = None
) -> Expr:
    """Whether a run starts at an aligned address and lies within its row: the thread's, or those of all `lanes`."""
    place, rows, ends = thread.place, [ZERO] * len(op.positions), []
    for lane, step in zip(lanes or (place.lane, place.lane), (0, width - 1), strict=True):
        own = subtile.layout.coordinates(lane=lane, warp=place.warp, cta=place.rank)
        ends.append(coordinates_of(thread, op, moved(subtile.at(register + step), own), rows))
    (coordinates, has_first), (_, has_last) = ends
    if op.plane.alignment == 16 and op.index[op.plane.inner].offset is None:
        return every(has_first, has_last)
    address = index.narrow(address_of(thread, op.plane, coordinates)[0])
    return every(has_first, has_last, index.equal(call("and", I32, address, width * op.plane.atom_bytes - 1), 0))


def _unless_all_pass(
    thread: Thread, op: Access, subtile: Subtile, register: Expr, width: int
) -> AbstractContextManager[None]:
    """A branch for the whole warp. Its runs are all aligned alike, since they lie in one row or in aligned rows."""
    lanes = ZERO, index.expr(thread.target.lanes - 1)
    return thread.write.when(call("not", BOOL, _guard(thread, op, subtile, register, width, lanes)))


def prefetch(thread: Thread, body: Block, move_on: Callable[[], Expr]) -> None:
    """`move_on` sets the origins of the tiles that the body loads next, and says whether there are any."""
    if not (loads := [op for op in body.own(Load) if op.is_prefetched]):
        return
    is_wanted = thread.write.let("is_wanted", move_on())
    for op in loads:
        layout, width = global_order(op, op.result.register_layout)
        with thread.write.unrolled(layout.registers // width) as i:
            place, valid = coordinates_of(thread, op, moved(layout.coordinates(reg=i * width), thread.own(layout)), [])
            thread.write.do("prefetch_global", address_of(thread, op.plane, place)[0], every(valid, is_wanted))


class Piece(NamedTuple):
    """One access of a store. If it has a mask or a guard, `masks` says which of the elements are stored."""

    coordinates: list[Expr]
    valid: Expr
    words: Span
    nbytes: int
    masks: list[Expr]
    is_whole: Expr  # all of them are
    fallback: Callable[[], AbstractContextManager[None]]  # opens the block that stores them one by one


def _traded(thread: Thread, op: Store, layout: Layout, width: int) -> Layout | None:
    """Where four lanes would write half a sector, the layout in which neighbours have traded every second word."""
    (word, rest), (lane, lanes) = take(layout.of(REG), width), take(layout.of(LANE), 2)
    (second, rest), is_word = take(rest, 2), width * op.plane.dtype.bits == 32 and width > 1
    if not (thread.target.streams_operands and is_word and len(op.operands) == 1 and lane and second):
        return None
    if [(x.axis, x.weight) for x in (*lane, *second)] != [(word[0].axis, width), (word[0].axis, 4 * width)]:
        return None
    others = (x for x in layout.digits if x.unit not in (REG, LANE))
    traded = Layout([*packed([*word, *lane, *rest]), *packed(second, LANE, lane[0].stride), *lanes, *others])
    return traded if lane[0].stride == 1 and global_order(op, traded) == (traded, 2 * width) else None


def _trade(thread: Thread, words: Callable[[Expr, int], Span], count: int) -> Callable[[Expr, int], Span]:
    """An even lane gives the second word of each pair for the first of the next lane."""
    write, is_even = thread.write, index.equal(thread.place.lane % 2, 0)
    traded = write.array("traded", I32, count)
    with write.unrolled(count // 2) as i:
        pair, got = words(2 * i, 2), write.array("got", I32, 1)
        first, second = (pair.array[pair.start + j] for j in range(2))
        write.do("shuffle_xor", call("select", I32, is_even, second, first), 1, out=got[0], type=I32)
        write.assign(traded[2 * i], call("select", I32, is_even, first, got[0]))
        write.assign(traded[2 * i + 1], call("select", I32, is_even, got[0], second))
    return traded.span


@contextmanager
def stored_pieces(thread: Thread, op: Store, widest: int = 16) -> Iterator[Piece]:
    """Opens unrolled loops over its accesses, which have up to `widest` bytes."""
    dtype, place, write = op.plane.dtype, thread.place, thread.write
    layout, width = global_order(op, op.layout)
    width = min(width, max(1, widest * 8 // dtype.bits))
    per_word, rank = min(width, elements_a_word(dtype)), place.rank if thread.launch.split_k > 1 else ZERO
    owners = layout.within(op.constancy)[1]
    is_owner = write.let("is_owner", owners.is_first_copy(lane=place.lane, warp=place.warp, cta=rank))
    traded = _traded(thread, op, layout, width) if widest == 16 and not op.merge else None
    with thread.subtiles(layout) as subtile:
        tile, *others = thread.evaluate(op.operands, subtile)
        words = thread.arrange(tile, subtile, per_word, f"{op.plane}_out")
        if traded:
            words, layout, width = _trade(thread, words, subtile.count // per_word), traded, 2 * width
            subtile = Subtile(layout.with_registers(take(layout.of(REG), subtile.count)[0]), subtile.start)
        with write.unrolled(subtile.count // width) as i:
            at, span = subtile.at(i * width), words(i * (width // per_word), width // per_word)
            found, valid = coordinates_of(thread, op, moved(at, thread.own(layout)), [x.element(at) for x in others])
            masks = [
                write.let("is_kept", others[-1].element(subtile.at(i * width + e))) for e in range(width * op.is_masked)
            ]
            is_whole = every(*masks)
            fallback: Callable[[], AbstractContextManager[None]] = nullcontext
            if op.is_guarded and width > 1:
                rows, run = (
                    [x.element(at) for x in others],
                    (thread, op, Subtile(layout, subtile.start), i * width, width),
                )
                places = (moved(subtile.at(i * width + e), thread.own(layout)) for e in range(width))
                inside = [coordinates_of(thread, op, place, rows)[1] for place in places]
                is_whole = every(is_whole, valid, _guard(*run))
                valid, masks = TRUE, [every(own, *masks[e : e + 1]) for e, own in enumerate(inside)]
                fallback = fallback if op.is_masked else partial(_unless_all_pass, *run)
            yield Piece(found, every(valid, is_owner), span, width * dtype.bits // 8, masks, is_whole, fallback)


def store(thread: Thread, op: Store) -> None:
    """Where a mask or a guard leaves only some elements of an access, they are stored one by one."""
    write, dtype, per_word = thread.write, op.plane.dtype, elements_a_word(op.plane.dtype)
    with stored_pieces(thread, op) as (coordinates, valid, words, nbytes, masks, is_whole, fallback):
        (address, _), is_whole = address_of(thread, op.plane, coordinates), write.let("is_whole", is_whole)
        hint = op.is_last_use and nbytes == 16 and "last"
        write.do("store_global", address, words, every(valid, is_whole), nbytes=nbytes, type=words.type, hint=hint)
        if len(masks) < 2 or is_whole == TRUE:
            return
        with fallback():
            is_partial = write.let("is_partial", every(valid, call("not", BOOL, is_whole)))
            for e, mask in enumerate(masks):
                word, shift = words.array[words.start + e // per_word], e % per_word * dtype.bits
                element = write.array("element", words.type, 1, call("shr", I32, word, shift) if shift else word)
                place, is_kept = address + e * dtype.bits // 8, every(is_partial, mask)
                write.do("store_global", place, element.span(), is_kept, nbytes=dtype.bits // 8, type=word.type)


def barrier(thread: Thread, op: Op) -> None:
    thread.write.do("fence_global")
    thread.sync()
