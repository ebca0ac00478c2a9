"""The time that a call should take, and what bounds it.

Each launch takes a fixed time to start, and then the longer of moving its bytes and of computing. Computing comes from
the cost model where the matrix unit is used, and otherwise from a count of instructions. The cache is taken to be cold.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from tilewright.core.index import Var, evaluate
from tilewright.explain.cost_model import Matmuls, model_matmuls
from tilewright.explain.demands import Demands, find_demands, main_block
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Grid, Load, Loop
from tilewright.passes.plan import Plan, Slow
from tilewright.scheduling.cost import OVERLAP, Costs
from tilewright.scheduling.work import ISSUED_LANES

_OWN_MEMORY_BYTES = 3  # times its share of the memory's rate, that one multiprocessor can move while others idle
_EARLY_START = 0.6  # what is left of a launch's fixed time, where it starts before the one before it ends
_EXPOSED_LOAD = 0.5  # of a load's latency, in a loop that the vendor's compiler may unroll


class Bound(Enum):
    LAUNCH = auto()
    MEMORY = auto()
    MATRIX_UNIT = auto()
    THREADS = auto()
    WAITING = auto()
    SHARED_MEMORY = auto()
    CACHE = auto()


class LaunchTime(NamedTuple):
    launch: Launch
    microseconds: float
    bound: Bound
    demands: Demands


def estimate_launches(plan: Plan, values: Mapping[Var, Any], costs: Costs | None) -> list[LaunchTime]:
    """One for each launch that has any work."""
    narrow = {note.plane for note in plan.notes if note.slow is Slow.NARROW_ACCESS}
    target, rates, times = plan.target, plan.target.rates, []
    for launch in (x for x in plan.launches if evaluate(x.body.find(Grid)[0].items.count, values)):
        demands = find_demands(launch, values, narrow)
        busy = min(target.processors, max(1, demands.work_items * launch.split_k))
        memory = sum(demands.nbytes.values()) / rates.memory_bytes / min(target.processors, busy * _OWN_MEMORY_BYTES)
        computing, bound = sum(demands.instructions.values()) / ISSUED_LANES / busy, Bound.THREADS
        matmuls = model_matmuls(costs, launch, demands, target) if launch is plan.main else None
        if matmuls and (matmuls.is_looped or matmuls.computing > computing):
            computing, bound = matmuls.computing, _busiest(matmuls)
        elif (waiting := _serial_loads(launch, demands) * rates.load_cycles * _EXPOSED_LOAD) > computing:
            computing, bound = waiting, Bound.WAITING
        starting = rates.launch_cycles * (_EARLY_START if target.overlaps_launches else 1)
        cycles = {Bound.LAUNCH: starting, Bound.MEMORY: memory, bound: computing}
        total = starting + max(memory, computing) + OVERLAP * min(memory, computing)
        times.append(LaunchTime(launch, total / target.gigahertz / 1e3, max(cycles, key=cycles.__getitem__), demands))
    return times


def _serial_loads(launch: Launch, demands: Demands) -> float:
    """How many iterations of one work item wait for a load that nothing has issued ahead."""
    blocks = (main_block(loop) for loop in launch.body.find(Loop))
    return sum(demands.runs[block] for block in blocks if block.own(Load)) / max(1, demands.work_items)


def _busiest(matmuls: Matmuls) -> Bound:
    cycles = {
        Bound.MATRIX_UNIT: matmuls.matrix,
        Bound.THREADS: matmuls.threads,
        Bound.WAITING: matmuls.waiting,
        Bound.SHARED_MEMORY: matmuls.shared_memory,
        Bound.CACHE: matmuls.cache,
    }
    return max(cycles, key=cycles.__getitem__)
