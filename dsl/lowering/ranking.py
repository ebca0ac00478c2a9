"""Lowers the sorting of an axis by its loops' lengths, which all of a block's warps do before they take their roles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.index import ZERO, Expr, Var, call, every, expr, less, minimum, select
from tilewright.ir.launch import MOST_RANKED, Ranking
from tilewright.ir.ops import Grid
from tilewright.ir.tile import Axis, Block
from tilewright.lowering.state import Thread

_UNSORTED = -1  # stays first in the order if nothing is sorted. The count would hold a register throughout every role


def _count(thread: Thread, grid: Grid, ranking: Ranking) -> Expr:
    """How many indices are sorted: none if they are too many, or if no block takes a second item."""
    extent, is_queued = ranking.axis.extent, less(thread.launch.resident_clusters, grid.items.count)
    return thread.write.let("ranked", select(every(less(extent, MOST_RANKED + 1), is_queued), extent, 0))


def _table(thread: Thread, number: int, index: Expr) -> Expr:
    tables = thread.write.constant("rank_tables", thread.launch.memory.ranks or 0)
    return thread.place.shared + tables + 4 * (number * MOST_RANKED + index)


def read_word(thread: Thread, name: str, address: Expr) -> Expr:
    word = thread.write.array(name, I32, 1)
    thread.write.do("load_shared", address, out=word.span(), nbytes=4, type=I32)
    return word[0]


def write_word(thread: Thread, address: Expr, value: Expr) -> None:
    thread.write.do("store_shared", address, thread.write.array("word", I32, 1, value).span(), nbytes=4, type=I32)


def rank(thread: Thread, grid: Grid, lower_block: Callable[[Thread, Block], None]) -> None:
    """An index's place is how many are longer, or as long and earlier. The grid's other axes are at their starts."""
    ranking, write, lanes = grid.items.ranking, thread.write, thread.target.lanes
    if not ranking or thread.launch.memory.ranks is None:
        return
    write.comment(f"The order of {ranking.axis}, from its longest loop down.")
    write.do("wait_for_predecessor")
    count = _count(thread, grid, ranking)
    with write.when(call("eq", BOOL, thread.place.warp, 0)):
        write_word(thread, _table(thread, 1, ZERO), expr(_UNSORTED))

    @contextmanager
    def each_index() -> Iterator[Expr]:
        start = call("mul", I32, thread.place.warp, lanes)
        with write.loop(first := Var("first", high=MOST_RANKED), start, count, thread.launch.threads):
            yield write.declare(Var("index", high=MOST_RANKED), minimum(first + thread.place.lane, count - 1))
        write.do("sync_block")

    with each_index() as index:
        thread.origins = {axis: axis.start for axis in grid.axes} | {ranking.axis: index}
        lower_block(thread, Block(list(ranking.scalars)))
        write_word(thread, _table(thread, 0, index), ranking.length)
    with each_index() as index:
        length, place = (
            read_word(thread, "length", _table(thread, 0, index)),
            write.declare(Var("place", high=MOST_RANKED), 0),
        )
        with write.loop(other := Var("other", high=MOST_RANKED), ZERO, count):
            theirs = read_word(thread, "theirs", _table(thread, 0, other))
            is_before = select(less(other, index), call("le", BOOL, length, theirs), call("lt", BOOL, length, theirs))
            write.assign(place, place + select(is_before, 1, 0))
        write_word(thread, _table(thread, 1, place), index)


def ranked_axis(thread: Thread, grid: Grid) -> Axis | None:
    return grid.items.ranking.axis if grid.items.ranking and thread.launch.memory.ranks is not None else None


def look_up_rank(thread: Thread, tile: Var) -> None:
    """Changes it from a place in the grid's order to the tile that has that place."""
    with thread.write.when(call("ne", BOOL, read_word(thread, "longest", _table(thread, 1, ZERO)), _UNSORTED)):
        thread.write.assign(tile, read_word(thread, "index", _table(thread, 1, tile)))
