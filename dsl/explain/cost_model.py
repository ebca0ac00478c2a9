"""All that the verdict takes from the model that ranks schedules."""

from typing import NamedTuple

from tilewright.core.integers import cdiv
from tilewright.explain.demands import Demands, main_block
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Loop
from tilewright.ir.planned_ops import Mma
from tilewright.scheduling.cost import Costs
from tilewright.targets.model import Target

_PENALTY = 20  # the model rules a schedule out with a price that is no time, and is over this many times too high


class Matmuls(NamedTuple):
    """In cycles of one multiprocessor."""

    computing: float  # for the whole call
    is_looped: bool  # if not, the model has left out most of what the threads do
    matrix: float  # and these for its heaviest iteration
    threads: float
    waiting: float
    shared_memory: float
    cache: float


def model_matmuls(costs: Costs | None, launch: Launch, demands: Demands, target: Target) -> Matmuls | None:
    """None if the launch has no use for the matrix unit."""
    if not costs or not launch.body.find(Mma):
        return None
    work, computing = max(costs.work.values(), key=lambda x: x.matrix_cycles), costs.call.computing
    loaded = work.loaded_bytes - work.common_bytes * (1 - 1 / launch.cluster)
    moving = work.shared_bytes / target.rates.shared_bytes, loaded / target.rates.cache_bytes
    units = work.matrix_cycles, work.arithmetic_cycles, work.waiting_cycles, *moving
    loops = [loop for loop in launch.body.find(Loop) if demands.runs[loop] and main_block(loop).find(Mma)]
    if loops:
        computing *= _correction(loops[-1], demands, costs)
        busy = min(target.processors, demands.work_items * launch.split_k)
        in_turn = demands.runs[main_block(loops[-1])] * sum(units) / busy  # if no unit worked beside another
        computing = in_turn if computing > _PENALTY * (in_turn + target.rates.item_cycles) else computing
    return Matmuls(computing, bool(loops), *units)


def _correction(loop: Loop, demands: Demands, costs: Costs) -> float:
    """The model only guesses at a loop's bounds."""
    if not (loop.outer or loop.axis.open):
        return 1
    assumed = cdiv(costs.tiles[loop.axis.name], loop.part.extent.low if loop.part else 1)
    return demands.runs[main_block(loop)] / demands.runs[loop] / assumed
