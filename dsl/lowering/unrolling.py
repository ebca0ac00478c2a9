"""Lowers an unrolled loop. Each turn issues the loads of a group of iterations, and then runs the group before.

The iterations after the last whole group run one at a time, from loads that are already in registers.
"""

from collections.abc import Callable
from dataclasses import replace

from tilewright.analysis.early_loads import find_early_loads
from tilewright.core.index import ZERO, Expr, Var, equal, every, less, maximum, minimum
from tilewright.core.layouts import Layout
from tilewright.ir.ops import Loop
from tilewright.ir.thread import Array, Statement
from tilewright.ir.tile import Block, Value
from tilewright.lowering.state import Thread
from tilewright.lowering.tiles import Held, Lazy, Subtile, Tile

_Buffers = dict[Value, Array]  # a group's loads, one iteration's words after another's


def lower_unrolled(
    thread: Thread, loop: Loop, stop: Expr, run: Callable[[Block, Expr], None], finish: Callable[[], None]
) -> None:
    """`run` lowers operations for one of the iterations up to `stop`, and `finish` hands its results to the next."""
    write, count, name = thread.write, loop.unroll, loop.axis.name
    parts = find_early_loads(loop.blocks[0], thread.launch.stored())
    group, requests = Var(f"{name}_group"), list[Statement]()
    full = write.let(f"{name}_full", maximum(stop, 0) // count * count)
    ahead, loaded = _Buffers(), dict[Value, Tile]()

    def request(iteration: Callable[[Expr], Expr]) -> None:
        with write.unrolled(count, "step") as step, write.scope():
            run(Block(parts.early), write.let(name, iteration(group + step)))
            for value in (load.result for load in parts.loads):
                tile = loaded[value] = thread.tiles[value]
                words = tile.array if isinstance(tile, Held) else thread.hold(tile, Subtile(Layout()), "word").array
                own = ahead.setdefault(value, Array(f"{thread.name(value)}_ahead", words.type, count * words.count))
                _copy(thread, own, step * words.count, words, ZERO, words.count)

    def iterate(iteration: Expr, buffers: _Buffers, step: Expr) -> None:
        for load in parts.loads:
            with write.at(load.location):
                thread.tiles[load.result] = _take(thread, load.result, loaded[load.result], buffers, step)
        run(Block(parts.late), iteration)
        finish()

    # Only lowering a load tells how many registers it takes, so this is written before what precedes it.
    with write.into(requests):
        with write.when(less(group, full)):
            request(lambda iteration: iteration)
        with write.when(every(equal(group, full), less(full, stop))):  # CuTe DSL fails on an `elif` of one array
            request(lambda iteration: minimum(iteration, stop - 1))  # whose addresses take longer to compute
    for array in ahead.values():
        write.zeroed(array)
    write.comment(f"Each turn loads for {count} iterations, and runs the {count} before them.")
    with write.loop(group, ZERO, full + 1, count):
        current = {x: write.array(f"{thread.name(x)}_group", own.type, own.count) for x, own in ahead.items()}
        for value, array in ahead.items():
            _copy(thread, current[value], ZERO, array, ZERO, array.count)
        write.body.extend(requests)
        with write.when(less(0, group)), write.unrolled(count, "step") as step, write.scope():
            iterate(write.declare(Var(name), group - count + step), current, step)
    write.comment("The iterations that fill no group.")
    with write.loop(iteration := Var(name), full, stop):
        iterate(iteration, ahead, ZERO)
        for array in ahead.values():
            words = array.count // count
            _copy(thread, array, ZERO, array, ZERO + words, array.count - words)


def _take(thread: Thread, value: Value, like: Tile, buffers: _Buffers, step: Expr) -> Tile:
    """One iteration's tile, in the form in which it was loaded."""
    if not isinstance(like, Held):
        number = thread.write.let(thread.name(value), buffers[value][step])
        return Lazy(value.dtype, lambda at: number)
    array = thread.write.array(like.array.name, like.array.type, like.array.count)
    _copy(thread, array, ZERO, buffers[value], step * array.count, array.count)
    return replace(like, array=array)


def _copy(thread: Thread, target: Array, to: Expr, source: Array, start: Expr, count: int) -> None:
    with thread.write.unrolled(count) as i:
        thread.write.assign(target[to + i], source[start + i])
