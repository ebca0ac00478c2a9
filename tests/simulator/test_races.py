"""Ordering. Each program is right as written, and loses one thing at a time."""

import pytest
import torch

from tests.simulator.programs import (
    BLOCK,
    LANE,
    SHARED,
    THREAD,
    WARP,
    X,
    Y,
    Z,
    fault,
    launch,
    loop,
    op,
    registers,
    run,
)
from tilewright.core.dtypes import F32, I32
from tilewright.core.index import call, equal, expr, less
from tilewright.ir.thread import Assign, Elect, If, TensorMap
from tilewright.simulator import Kind

WORD = {"nbytes": 4, "type": I32}
FULL, EMPTY = SHARED + 2048, SHARED + 2056


def by_warp(warp, *body):
    return If(equal(WARP, warp), list(body))


def exchange(*between, warps=2):
    """Warp 0 writes shared memory and warp 1 reads it, which is the order in which they are simulated."""
    r, declare = registers(1)
    write, read = op("store_shared", SHARED, 1, **WORD), op("load_shared", SHARED, out=r[0], **WORD)
    return launch([declare, by_warp(0, write), *between, by_warp(1, read)], warps)


def test_a_race_is_found_though_the_order_run_was_harmless():
    run(exchange(op("sync_block")))
    run(exchange(If(less(WARP, 2), [op("sync_warps", threads=64)]), warps=4))
    for between in [], [op("sync_warp")], [op("sync_cluster")]:
        with fault(Kind.RACE, "store_shared of warp 0"):
            run(exchange(*between))


def test_merges_into_shared_memory_need_no_order_but_a_read_must_follow_them():
    def program(*between):
        r, declare = registers(1)
        merge = op("merge_shared", SHARED, 1, True, function="add", type=I32)
        start = [declare, by_warp(0, op("store_shared", SHARED, 0, **WORD)), op("sync_block")]
        return launch([*start, merge, *between, by_warp(1, op("load_shared", SHARED, out=r[0], **WORD))], 2)

    run(program(op("sync_block")))
    with fault(Kind.RACE, "a merge may yet change"):
        run(program())


def test_a_meeting_needs_just_its_own_warps():
    with fault(Kind.HANG, "2 warps, of which 1 came"):
        run(exchange(by_warp(1, op("sync_block"))))
    with fault(Kind.RACE, "more than 64 threads"):
        run(exchange(op("sync_warps", threads=64), warps=4))


def test_warps_take_only_registers_that_others_gave_up():
    def program(kept):
        decrease, increase = (
            op("set_registers", count=kept, increase=False),
            op("set_registers", count=232, increase=True),
        )
        return launch([If(less(WARP, 8), [increase], [decrease])], warps=12)

    run(program(40))
    with fault(Kind.HANG, "64 more registers"):
        run(program(48))


def ring(release="used", nbytes=128, arrivals=2, first_parity=0, publish="mbarrier_publish"):
    """Warp 0 loads four rows of x through one slot. Two consumers copy each to y."""
    rows = TensorMap("rows", X, 4, (expr(128),), (), (32,), 16)
    r, declare = registers(2)

    def produce(iteration):
        load = op("tma_load", SHARED, rows, FULL, 32 * iteration, rank=1, blocks=1)
        return [op("mbarrier_wait", EMPTY, (iteration + 1) % 2), op("mbarrier_expect", FULL, nbytes), load]

    def consume(iteration):
        load = [op("load_shared", SHARED + 4 * LANE, out=r[0], **WORD), Assign(r[1], call("not", I32, r[0]))]
        store = op("store_global", Y + 512 * (WARP - 1) + 128 * iteration + 4 * LANE, r[1], True, **WORD)
        arrive = op("mbarrier_arrive", EMPTY)
        rest = {"used": [store, arrive], "fenced": [op("fence_async"), arrive, store], "early": [arrive, store]}
        return [op("mbarrier_wait", FULL, (iteration + first_parity) % 2), *load, *rest.get(release, [store])]

    setup = by_warp(0, Elect([op("mbarrier_init", FULL, 1), op("mbarrier_init", EMPTY, arrivals), op(publish)]))
    roles = If(equal(WARP, 0), [Elect([loop(4, produce)])], [declare, loop(4, consume)])
    x, y = torch.arange(128, dtype=torch.int32), torch.zeros(2, 128, dtype=torch.int32)
    run(launch([setup, op("sync_block"), roles], warps=3), x=x, y=y)
    assert torch.equal(y, ~x.expand(2, -1))


@pytest.mark.parametrize("release", ["used", "fenced"])
def test_a_ring(release):
    ring(release)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"release": "early"}, Kind.EARLY_RELEASE),
        ({"release": "never"}, Kind.HANG),
        ({"nbytes": 256}, Kind.HANG),
        ({"nbytes": 64}, Kind.HANG),
        ({"nbytes": 0}, Kind.RACE),
        ({"arrivals": 1}, Kind.RACE),
        ({"arrivals": 3}, Kind.HANG),
        ({"first_parity": 1}, Kind.RACE),
        ({"publish": "fence_global"}, Kind.MISSING_FENCE),
    ],
    ids=str,
)
def test_a_broken_ring(change, kind):
    with fault(kind):
        ring(**change)


def test_tma_reads_only_fenced_stores_and_until_its_wait():
    def program(*names):
        steps = {
            "write": op("store_shared", SHARED + 4 * LANE, LANE, **WORD),
            "fence": op("fence_async"),
            "copy": Elect([op("tma_store", TensorMap("row", Y, 4, (expr(32),), (), (32,), 16), SHARED, 0, rank=1)]),
            "wait": op("tma_store_wait", pending=0),
        }
        y = torch.zeros(32, dtype=torch.int32)
        run(launch([steps[name] for name in names]), y=y)
        assert y.tolist() == list(range(32))

    program("write", "fence", "copy", "wait", "write")
    with fault(Kind.MISSING_FENCE):
        program("fence", "write", "copy", "wait")
    with fault(Kind.RACE):
        program("write", "fence", "copy", "write", "wait")


def swap(drop=None):
    """Each block of a cluster sends the other its number. Warp 1 has only to set the barrier up."""
    r, declare = registers(4, F32, call("to_f32", F32, BLOCK))
    setup = Elect([op("mbarrier_init", FULL, 1), op("mbarrier_expect", FULL, 512), op("mbarrier_publish")])
    steps = {
        "meet": op("sync_cluster"),
        "st_async": op("st_async", SHARED + 16 * LANE, FULL, 1 - BLOCK, r.span()),
        "wait": op("mbarrier_wait", FULL, 0),
        "load": op("load_shared", SHARED + 16 * LANE, out=r.span(), nbytes=16, type=F32),
        "store": op("store_global", Y + 512 * BLOCK + 16 * LANE, r.span(), True, nbytes=16, type=F32),
    }
    y, body = torch.full((2, 128), -1.0), [step for name, step in steps.items() if name not in (drop or ())]
    run(launch([declare, If(equal(WARP, 1), [setup], body)], warps=2, blocks=2, cluster=2), y=y)
    assert y[0].eq(1).all() and y[1].eq(0).all()


def test_blocks_exchange_and_exited_warps_count_as_arrived():
    swap()
    with fault(Kind.UNWRITTEN_MEMORY, "no mbarrier"):
        swap(drop=["meet"])
    with fault(Kind.EXIT_IN_FLIGHT):
        swap(drop=["wait", "load"])


def test_a_block_outlives_arrivals_on_its_barriers():
    setup = [op("mbarrier_init", EMPTY, 2), op("mbarrier_publish"), op("sync_cluster")]
    body = [*setup, op("mbarrier_arrive_if", EMPTY, LANE, True, blocks=2)]
    run(launch([*body, op("mbarrier_wait", EMPTY, 0)], blocks=2, cluster=2))
    for end in [], [op("sync_cluster")]:
        with fault(Kind.EXIT_IN_FLIGHT):
            run(launch([*body, *end], blocks=2, cluster=2))


def accesses(pointer=Y):
    r, declare = registers(1)
    load = op("load_global", pointer + 4 * LANE, True, out=r[0], **WORD)
    merge = op("merge_global", pointer + 4 * LANE, 1, True, function="add", type=I32)
    return {
        "load": [declare, load],
        "store": [op("store_global", pointer + 4 * LANE, THREAD, True, **WORD)],
        "merge": [merge],
    }


@pytest.mark.parametrize("first", ["load", "store", "merge"])
@pytest.mark.parametrize("second", ["load", "store", "merge"])
@pytest.mark.parametrize("who", [WARP, BLOCK], ids=["warps", "blocks"])
def test_global_races(first, second, who):
    size = {"warps": 2} if who is WARP else {"blocks": 2}
    program = launch([If(equal(who, 0), accesses()[first], accesses()[second])], **size)
    if first == second != "store":
        assert run(program, y=torch.zeros(32)).instructions[f"{first}_global"] == 2
    else:
        with fault(Kind.RACE):
            run(program, y=torch.zeros(32))


def test_a_global_store_needs_a_fence_and_a_meeting():
    def program(*names):
        body = [by_warp(0, *accesses()["store"]), *map(op, names), by_warp(1, *accesses()["load"])]
        run(launch(body, warps=2), y=torch.zeros(32))

    program("fence_global", "sync_block")
    for names in ["fence_global"], ["sync_block"], ["sync_block", "fence_global"]:
        with fault(Kind.RACE):
            program(*names)


def test_an_overlapping_launch_waits_for_what_its_predecessor_wrote():
    def program(*between):
        body = [*accesses(Z)["load"], *between, by_warp(1, *accesses()["load"])]
        run(launch(accesses()["store"]), launch(body, warps=2, overlap=True), y=torch.zeros(32), z=torch.zeros(32))

    wait = op("wait_for_predecessor")
    program(wait)
    program(by_warp(0, wait), op("sync_block"))
    with fault(Kind.RACE, "wait_for_predecessor"):
        program(by_warp(0, wait))
    with fault(Kind.RACE, "the launch before"):
        run(launch(accesses()["load"], overlap=True), y=torch.zeros(32))


def test_a_launch_that_waits_before_it_releases_shields_the_next():
    def program(*names):
        reader = launch(accesses()["load"], overlap=True)
        run(launch(accesses()["store"]), launch([*map(op, names)], overlap=True), reader, y=torch.zeros(32))

    program("wait_for_predecessor", "release_successor")
    program("wait_for_predecessor")
    for names in [], ["release_successor", "wait_for_predecessor"]:
        with fault(Kind.RACE, "wait_for_predecessor"):
            program(*names)
