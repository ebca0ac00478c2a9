"""Lowers the listing of a block's work items in a nested grid, which all its warps do before they take their roles.

Otherwise every role would load the bounds of every group in turn, only to find that it has no work in most. With 257
groups that takes longer than the weights of a small mixture of experts do.
"""

from collections.abc import Callable

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.index import ZERO, Expr, Var, call, equal, every, less, maximum, minimum, select
from tilewright.ir.launch import MOST_GROUPS, MOST_LISTED
from tilewright.ir.ops import Grid
from tilewright.lowering.ranking import read_word, write_word
from tilewright.lowering.state import Thread

_FEW_GROUPS = 16  # that are walked through sooner than listed
_GROUPS, _LONGEST = 2**10, 2**21  # a word of the list holds a group's number, and that of an item within it


def _count_at(thread: Thread, group: Expr) -> Expr:
    return thread.place.shared + thread.write.constant("item_list", thread.launch.memory.listing or 0) + 4 * group


def _entry_at(thread: Thread, number: Expr) -> Expr:
    return _count_at(thread, number + MOST_GROUPS)


def list_items(thread: Thread, listed: Var, lower_scalars: Callable[[Thread, Grid, Expr], None]) -> None:
    """Sets `listed` to how many items the block has; or to -1, if the groups are few or they or the items too many."""
    (outer, inner), write, launch = thread.launch.body.find(Grid), thread.write, thread.launch
    lane, lanes, clusters = thread.place.lane, thread.target.lanes, launch.resident_clusters
    write.comment("This block's work items.")
    write.declare(listed, -1)
    groups = write.let("groups", outer.items.count)
    with write.when(every(less(_FEW_GROUPS, groups), less(groups, MOST_GROUPS + 1))):
        if thread.target.overlaps_launches and not any(role.early for role in launch.roles):
            write.do("wait_for_predecessor")
        start = call("mul", I32, thread.place.warp, lanes)
        with write.loop(first := Var("first", high=MOST_GROUPS), start, groups, launch.threads):
            lower_scalars(thread, outer, write.let("group", minimum(first + lane, groups - 1)))
            own = select(less(first + lane, groups), minimum(maximum(inner.items.count, 0), _LONGEST), 0)
            write_word(thread, _count_at(thread, first + lane), _running_sum(thread, own))
        write.do("sync_block")
        cluster, total = thread.place.block // launch.blocks_together, write.declare(Var("total"), 0)
        with write.loop(run := Var("run", high=MOST_GROUPS), ZERO, groups, lanes):
            write.assign(total, total + read_word(thread, "count", _count_at(thread, run + lanes - 1)))
        write.assign(listed, (total + clusters - 1 - cluster) // clusters)  # item i goes to cluster i mod their number
        write.assign(listed, select(less(MOST_LISTED, listed), -1, listed))
        with write.loop(first := Var("first", high=MOST_LISTED), start, listed, launch.threads):
            number = write.let("number", minimum(first + lane, listed - 1))
            write_word(thread, _entry_at(thread, number), _locate(thread, number * clusters + cluster, groups))
        write.do("sync_block")


def _running_sum(thread: Thread, value: Expr) -> Expr:
    """Over the warp's lanes, up to this one."""
    write, lane = thread.write, thread.place.lane
    total, other = write.array("running", I32, 1, value), write.array("other", I32, 1)
    with write.unrolled(thread.target.lanes.bit_length() - 1, "step") as step:
        distance = call("shl", I32, 1, step)
        write.do("shuffle", total[0], maximum(lane - distance, 0), out=other[0], type=I32)
        write.assign(total[0], call("add", I32, total[0], select(less(lane, distance), 0, other[0])))
    return total[0]


def _locate(thread: Thread, item: Expr, groups: Expr) -> Expr:
    """The entry for an item of the whole grid. The counts are running sums, which start again with each warp's run."""
    write, lanes = thread.write, thread.target.lanes
    group, within = write.declare(Var("group", high=MOST_GROUPS), 0), write.declare(Var("within"), item)
    with write.loop(run := Var("run", high=MOST_GROUPS), ZERO, groups, lanes):
        count = read_word(thread, "count", _count_at(thread, run + lanes - 1))
        is_later = write.let("is_later", every(equal(group, run), call("le", BOOL, count, within)))
        write.assign(within, select(is_later, call("sub", I32, within, count), within))
        write.assign(group, select(is_later, run + lanes, group))
    before = write.declare(Var("before"), 0)
    with write.unrolled(lanes.bit_length() - 1, "step") as step:
        half = call("shr", I32, lanes // 2, step)
        count = read_word(thread, "count", _count_at(thread, group + half - 1))
        is_later = write.let("is_later", call("le", BOOL, count, within))
        write.assign(before, select(is_later, count, before))
        write.assign(group, select(is_later, group + half, group))
    return (within - before) * _GROUPS + group


def look_up(thread: Thread, number: Expr, group: Var, item: Var) -> None:
    """Sets those to the entry with that number, if there is a list."""
    assert thread.place.listed
    with thread.write.when(less(-1, thread.place.listed)):
        word = thread.write.declare(Var("entry"), read_word(thread, "entry", _entry_at(thread, number)))
        thread.write.assign(group, word % _GROUPS)
        thread.write.assign(item, word // _GROUPS)
