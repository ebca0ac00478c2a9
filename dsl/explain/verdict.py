"""The opening of `explain`: the time to expect, what bounds it, and the one change most likely to help."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tilewright.core.errors import Location
from tilewright.core.index import Var
from tilewright.explain.demands import main_block
from tilewright.explain.estimate import Bound, LaunchTime, estimate_launches
from tilewright.ir.ops import Access, Load, Loop, Map, Store
from tilewright.ir.planned_ops import AsyncLoad, Decode, Mma, SortKeys
from tilewright.passes.plan import Note, Plan, Slow
from tilewright.scheduling.cost import Costs

_TIMED = {"sm_90a": "an H100"}  # the targets whose estimates have been compared with measurements, and on what
_LARGE_SHARE = 0.25  # of the time, for pre-passes
_TUNE = "`tune` times other schedules on a GPU."
_PAD = "Make its rows contiguous, and pad them to multiples of 16 bytes."

# What to do about each kind of slow path; the costliest first. These cost time whatever the bound is.
_SERIOUS = {
    Slow.NO_MATRIX_UNIT: "",  # it gives its own remedy
    Slow.IDLE_PROCESSORS: "Schedule smaller tiles or, if the loop only accumulates, a larger split_k.",
    Slow.MISALIGNED_LOAD: _PAD,
    Slow.STRIDED_LOAD: _PAD,
    Slow.GATHERED_LOAD: "Transpose it in memory, so that whole rows are gathered.",
    Slow.NARROW_ACCESS: _PAD,
    Slow.NARROW_DECODE: "Quantize it in blocks along K, or name it in the schedule's prepass.",
    Slow.TRANSPOSED_READ: "Make it contiguous along K, or name it in the schedule's prepass.",
    Slow.UNGATHERED_MERGE: "Schedule smaller tiles or fewer stages, to leave room in shared memory.",
}
# These hide behind memory.
_MILD = {
    Slow.SUM_OF_TERMS: "Convert both operands to one 16-bit type with .to(), if that is precise enough.",
    Slow.SPILL: "Schedule smaller tiles, or more warps.",
    Slow.PLACED_SCALES: 'Pass the scales in the "128x4" layout, and keep the tile a multiple of 64.',
    Slow.MISALIGNED_STORE: _PAD,
}
# And this one, behind any busy unit.
_WAITS = {Slow.PLACED_OPERAND: "Schedule the other value of swap, or name the operand in prepass."}
_CHEAPER = {
    "exp": "Use tw.exp2 there, with log2(e) folded into a factor that you already have.",
    "div": "Compute the reciprocal once, and multiply by it.",
    "floordiv": "Divide by a compile-time constant.",
    "mod": "Divide by a compile-time constant.",
}


def verdict(plan: Plan, values: Mapping[Var, Any], costs: Costs | None, slow_paths: list[Note]) -> list[str]:
    if not (times := estimate_launches(plan, values, costs)):
        return ["Time: none, since the grid is empty."]
    longest = max(times, key=lambda time: time.microseconds)
    which = f", in the longest of {len(times)} launches ({longest.launch.name})" * (len(times) > 1)
    lines = [
        f"Time: {_time(plan, times)}",
        f"Bound by: {_bound(longest)}{which}.",
        f"Try: {_advice(plan, times, longest, slow_paths)}",
    ]
    return [textwrap.fill(line, 116, subsequent_indent="  ", break_on_hyphens=False) for line in lines]


def _time(plan: Plan, times: list[LaunchTime]) -> str:
    name, total = plan.target.name, sum(time.microseconds for time in times)
    text = f"about {_rounded(total)} µs"
    if name in _TIMED:
        text += f" on {_TIMED[name]}, with a cold cache."
    else:
        text += f". This is only the model's estimate from published rates: no {name} has ever been timed."
    guesses = {loop.axis.name: length for time in times for loop, length in time.demands.guesses.items()}
    for axis, length in guesses.items():
        text += f" It assumes that the loop over {axis}, whose bounds are loaded, visits {length:,} positions."
    scatters = (op for time in times for op in time.launch.body.find(Store) if op.merge and op.positions)
    if names := _listed(op.tensor.name for op in scatters if any(x.axes for x in op.positions)):
        text += f" It leaves out the time that merges into {names} lose when they collide."
    return text


def _bound(time: LaunchTime) -> str:
    return {
        Bound.LAUNCH: "the fixed time of a launch",
        Bound.MEMORY: f"memory bandwidth, for {_rounded(sum(time.demands.nbytes.values()) / 1e6)} MB",
        Bound.MATRIX_UNIT: "the matrix unit",
        Bound.THREADS: "the threads' arithmetic",
        Bound.WAITING: "the latency of each iteration",
        Bound.SHARED_MEMORY: "shared memory's bandwidth",
        Bound.CACHE: "the L2 cache's bandwidth",
    }[time.bound]


def _advice(plan: Plan, times: list[LaunchTime], longest: LaunchTime, slow_paths: list[Note]) -> str:
    if longest.bound is Bound.LAUNCH:
        return "The call is too small to fill the chip. Give it more work, or fuse it with the kernel before or after."
    if longest.bound is Bound.WAITING and not longest.launch.body.find(Mma):
        loop = max(longest.launch.body.find(Loop), key=lambda loop: longest.demands.runs[main_block(loop)])
        remedy = "Take more of it in each: schedule a larger tile, or use tw.chunks in place of tw.each."
        return f"{loop.location}: each iteration of the loop over {loop.axis} waits for its loads. {remedy}"
    remedies = _SERIOUS | (_MILD if longest.bound is not Bound.MEMORY else {})
    for kind, remedy in (remedies | (_WAITS if longest.bound is Bound.WAITING else {})).items():
        if path := next((path for path in slow_paths if path.slow is kind), None):
            return f"{path}. {remedy}".strip()
    prepasses = [time for time in times if time.launch.is_prepass]
    share = sum(time.microseconds for time in prepasses) / sum(time.microseconds for time in times)
    if share > _LARGE_SHARE:
        names = _listed(op.tensor.name for time in prepasses for op in time.launch.body.find(Load) if op.result.axes)
        remedy = "Keep what doesn't change between calls in a type that the chip multiplies, contiguous along K."
        return f"Preparing {names} in a pre-pass takes {share:.0%} of the time. {remedy}"
    if longest.bound is Bound.MEMORY:
        return _fewer_bytes(longest)
    if longest.bound is Bound.MATRIX_UNIT:
        return _narrower_operands(plan, longest)
    if longest.bound is Bound.THREADS:
        return _less_arithmetic(longest)
    tiles = ", ".join(f"{name}={size}" for name, size in plan.schedule.tiles.items())
    gain = "wait less often" if longest.bound is Bound.WAITING else "read each operand fewer times"
    return f"Larger tiles{f' than {tiles}' * bool(tiles)} {gain}, if they fit. {_TUNE}"


def _fewer_bytes(time: LaunchTime) -> str:
    nbytes = time.demands.nbytes
    name = max(nbytes, key=nbytes.__getitem__)
    fact = f"Move fewer bytes: {name} has {nbytes[name] / sum(nbytes.values()):.0%} of them."
    tensor = next(op.tensor for op in time.launch.body.find(Access) if op.tensor.name == name)
    if tensor.is_workspace:
        return f"{fact} It is a workspace, which a schedule with prepass=() and split_k=1 doesn't need."
    if tensor.data.dtype.bits <= 8:
        return f"{fact} It is narrow already, so do more with it in each call."
    return f"{fact} Keep it in a narrower type, or fuse this kernel with the next or the last one to use it."


def _narrower_operands(plan: Plan, time: LaunchTime) -> str:
    mma = max(time.launch.body.find(Mma), key=lambda op: time.demands.runs[op])
    dtype = mma.tiling.instruction.dtypes[0]
    fact = f"The matmul at {mma.location} runs in {dtype}"
    others = (one.dtypes[0] for one in plan.target.instructions if one.dtypes[0].bits < dtype.bits)
    if faster := next(others, None):
        return f"{fact}. With both operands in {faster}, the matrix unit is about twice as fast."
    return f"{fact}, which is as fast as this chip multiplies. Little is left to gain; {_TUNE}"


def _less_arithmetic(time: LaunchTime) -> str:
    instructions, lines = time.demands.instructions, Counter[Location]()
    for op, count in instructions.items():
        lines[op.location] += round(count)
    ((line, count),) = lines.most_common(1)
    heaviest = max((op for op in instructions if op.location == line), key=instructions.__getitem__)
    decodes, mmas = time.launch.body.find(Decode), time.launch.body.find(Mma)
    if decodes and mmas:
        loads = time.launch.body.find(Load, AsyncLoad)
        names = _listed(op.tensor.name for op in loads if op.plane is op.tensor.scales)
        remedy = "A format that this chip multiplies as it is would avoid that."
        return f"The threads decode {names or 'an operand'} for the matmul at {mmas[0].location}. {remedy}"
    remedy = "Simplify it, or do part of it once for each row or outside the loop."
    if isinstance(heaviest, SortKeys):
        remedy = "A sort is cheaper without its indices, and so is a topk of fewer elements."
    elif isinstance(heaviest, Map):
        remedy = _CHEAPER.get(heaviest.function, remedy)
    return f"{line} has {count / max(1, lines.total()):.0%} of the threads' arithmetic. {remedy}"


def _listed(names: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(names))


def _rounded(number: float) -> str:
    """To two digits, which is all that the estimate is good for."""
    return f"{float(f'{number:.2g}'):,.10g}"
