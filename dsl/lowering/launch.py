"""Lowers a launch, once everything about it is decided, to the program of one thread."""

import itertools
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial, reduce

from tilewright.core.dtypes import BOOL, I32
from tilewright.core.errors import ArgumentError
from tilewright.core.index import TRUE, Call, Expr, Var, call, equal, every, expr, minimum
from tilewright.ir.launch import COMPUTE, Launch, Ring, Role
from tilewright.ir.naming import value_name
from tilewright.ir.ops import Grid, Store
from tilewright.ir.planned_ops import ClusterReduce, Mma
from tilewright.ir.thread import PROCESSORS, Function, Statement, TensorMap
from tilewright.lowering import mbarriers
from tilewright.lowering.access import merges
from tilewright.lowering.control import COMPUTATIONS, lower_block, lower_scalars
from tilewright.lowering.copy import STORERS
from tilewright.lowering.listing import list_items
from tilewright.lowering.mma import tcgen05
from tilewright.lowering.ranking import rank
from tilewright.lowering.rings import open_ring
from tilewright.lowering.state import Place, Thread
from tilewright.lowering.writer import Writer, inline_routines, prune
from tilewright.passes.plan import Plan


def lower_to_threads(launch: Launch, plan: Plan, parameters: list[Var]) -> Function:
    grid = launch.body.ops[0]
    # What lies outside the grid comes from none of the author's text, so none is quoted for it.
    write, maps = Writer(replace(grid.location, text="")), dict[object, TensorMap]()
    _describe_rings(write, launch)
    place = _locate(write, launch, plan.target.lanes)
    place.listed = None if launch.memory.listing is None else Var("listed", low=-1)
    if launch.is_specialized:
        mbarriers.name_barriers(write, place, launch)
    programs = [_lower_role(Thread(launch, x, plan.target, place, write, COMPUTATIONS, maps)) for x in launch.roles]
    if launch.is_specialized:
        _start(write, place, launch, list(maps.values()), plan.target.lanes)
    assert isinstance(grid, Grid)
    everyone = Thread(launch, launch.roles[0], plan.target, place, write, COMPUTATIONS, maps)
    rank(everyone, grid, lower_block)
    if place.listed:
        list_items(everyone, place.listed, lower_scalars)
    _dispatch(write, place, launch, programs)
    if launch.pair:
        write.do("sync_cluster")
        tcgen05.free_memory(write, place, launch)

    body = [*write.constants, *write.body]
    prune(body)  # so that only the uses that are needed count
    inline_routines(body)
    used = set(prune(body))
    parameters = [var for var in (*maps.values(), *parameters, PROCESSORS) if var in used]
    nbytes = sum(128 if isinstance(var, TensorMap) else 8 for var in parameters)
    if nbytes > plan.target.parameter_bytes:
        fact = f"The launch has {nbytes} bytes of parameters; {plan.target.name} takes {plan.target.parameter_bytes}."
        raise ArgumentError(fact, "Pass shorter lists, in several calls.", grid.location)
    # Measured: a matmul takes up to 3.5 us longer if its first pre-pass starts beside the launch before.
    is_first_prepass = launch is plan.launches[0] and launch.is_prepass
    return Function(
        name=launch.name,
        parameters=parameters,
        body=body,
        blocks=_clusters(launch) * launch.blocks_together,
        threads=launch.threads,
        shared_bytes=launch.memory.shared_bytes,
        cluster=launch.blocks_together,
        resident=launch.neighbours if launch.body.find(Mma) else 0,
        overlap=plan.target.overlaps_launches and not is_first_prepass,
    )


def _describe_rings(write: Writer, launch: Launch) -> None:
    place, makers = launch.memory.shared.__getitem__, launch.body.definitions()
    for ring in launch.all_rings:
        contents = (
            [f"{value_name(x.result, makers)} at {place(x).start}" for x in sorted(ops, key=place)]
            for ops in ring.contents
        )
        for tiles in dict.fromkeys(map(", ".join, contents)):
            write.comment(f"From byte {place(ring).start} of shared memory, {_slots(ring)} bytes: {tiles}.")
    for ring in (ring for ring in launch.handoffs if ring.accumulators):
        first = launch.memory.tensor[ring].start
        write.comment(f"From column {first} of tensor memory, {_slots(ring)} columns.")


def _slots(ring: Ring) -> str:
    return f"{ring.stages} slot{'s' * (ring.stages > 1)} of {ring.slot_size}"


def _clusters(launch: Launch) -> Expr:
    (outer, *inner), most = launch.body.find(Grid), launch.resident_clusters
    return most if inner else minimum(outer.items.count, most) if launch.persistent else outer.items.count


def _locate(write: Writer, launch: Launch, lanes: int) -> Place:
    # Left to itself, ptxas reads a slow special register for the base in every iteration, just before the wait for a
    # slot. It also builds each tcgen05 descriptor in a lane's registers, and then moves it.
    base = call("shared_base", I32)
    base = (
        call("uniform", I32, base) if launch.memory.tensor_columns or (launch.is_specialized and launch.rings) else base
    )
    shared = write.declare(Var("shared", multiple=1024), base)
    index = write.declare(Var("thread", high=launch.warps * lanes - 1), call("thread_index", I32))
    lane = write.declare(Var("lane", high=lanes - 1), Call("mod", (index, expr(lanes)), I32, 0))
    warp: Expr = Call("floordiv", (index, expr(lanes)), I32, 0)
    block = write.declare(Var("block"), call("block_index", I32))
    in_cluster = write.let("rank", block % launch.blocks_together)
    warp = write.declare(Var("warp", high=launch.warps - 1), call("uniform", I32, warp))
    return Place(shared, index, lane, warp, block, in_cluster)


def _lower_role(thread: Thread) -> list[Statement]:
    role, write, body = thread.role, thread.write, list[Statement]()
    with write.into(body):
        if role.loads and role.warps > 1:
            own = Call("sub", (thread.place.warp, expr(_first_warp(thread.launch, role))), I32, 0)
            thread.place = replace(thread.place, warp=write.declare(Var("own_warp", high=role.warps - 1), own))
        if thread.target.overlaps_launches and not role.early:
            write.do("wait_for_predecessor")
            if not role.loads:
                write.do("release_successor")
        for ring, side in itertools.product(thread.launch.all_rings, role.sides):
            open_ring(thread, ring, side)
        mbarriers.open_turns(thread)
        thread.staging_buffer = write.declare(Var("buffer", high=1), 0)
        with merges.gathering(thread):
            lower_block(thread, role.body)
        mbarriers.outlive_arrivals(thread)
        if role.loads and role.loads[0].box.engine.warps:
            write.do("copy_commit")
            write.do("copy_wait", pending=0)
        for engine in {type(op.staging.box.engine) for op in role.body.find(Store) if op.staging}:
            STORERS[engine].finish_stores(thread)
        if thread.launch.memory.tensor_columns and COMPUTE in role.sides and not thread.launch.pair:
            thread.sync()
            tcgen05.free_memory(write, thread.place, thread.launch)
    return body


def _first_warp(launch: Launch, role: Role) -> int:
    return sum(other.warps for other in launch.roles[: launch.roles.index(role)])


def _is_warp(place: Place, number: int) -> Expr:
    return call("eq", BOOL, place.warp, number)  # not `equal`, which trusts the bounds of the computing warps


def _start(write: Writer, place: Place, launch: Launch, maps: list[TensorMap], lanes: int) -> None:
    totals = launch.body.find(ClusterReduce)
    if not (launch.all_rings or totals or launch.turns):
        return
    if maps:
        with write.when(_is_warp(place, 1)), write.elect():
            for tensor_map in maps:
                write.do("tma_prefetch", tensor_map)
    with write.when(_is_warp(place, 0)), write.elect():
        mbarriers.initialise(write, place, launch, lanes)
        for op in totals:
            write.do("mbarrier_init", mbarriers.mailbox_barrier(write, place, launch, op), 1)
        write.do("mbarrier_publish")
    if launch.cluster > 1:
        write.do("sync_cluster")
    if launch.memory.tensor_columns:
        tcgen05.take_memory(write, place, launch)
    elif launch.cluster == 1:
        write.do("sync_block")


def _dispatch(write: Writer, place: Place, launch: Launch, programs: list[list[Statement]]) -> None:
    compute, *loaders = launch.roles
    if not loaders:
        write.body.extend(programs[0])
        return

    def trade(role: Role) -> None:
        if role.registers:
            write.do("set_registers", count=role.registers, increase=role is compute)

    with write.when(call("le", BOOL, launch.warps, place.warp)), ExitStack() as others:
        trade(loaders[0])
        for role, program in zip(loaders, programs[1:], strict=True):
            own = range(first := _first_warp(launch, role), first + role.warps)
            write.comment(f"Warp{'s' * (role.warps > 1)} {' and '.join(map(str, own))}: {role.name}.")
            is_own = reduce(partial(call, "or", BOOL), (_is_warp(place, number) for number in own))
            # CuTe DSL crashes on a loop of matmuls that one lane runs, so there the whole warp does.
            has_work = equal(place.rank, 0) if launch.pair and not role.loads else TRUE
            with write.when(every(is_own, has_work)), write.elect() if role.is_one_lane else nullcontext():
                write.body.extend(program)
            if (
                launch.memory.tensor_columns
            ):  # after a branch that one lane took, ptxas no longer trusts the warp to be whole
                others.enter_context(write.otherwise())
    with write.otherwise():
        write.comment(f"Warps 0 to {launch.warps - 1}: {compute.name}.")
        trade(compute)
        write.body.extend(programs[0])
