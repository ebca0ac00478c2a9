"""All that the verdict takes from the model that ranks schedules: the terms that `describe_cost` lists."""

import re
from typing import NamedTuple

from tilewright.core.integers import cdiv
from tilewright.explain.demands import Demands, main_block
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Loop
from tilewright.ir.planned_ops import Mma
from tilewright.scheduling.cost import Estimate, Work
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


def model_matmuls(costs: list[str], launch: Launch, demands: Demands, target: Target) -> Matmuls | None:
    """None if the launch has no use for the matrix unit."""
    if not costs or not launch.body.find(Mma):
        return None
    *iterations, call = ({name: float(x) for name, x in re.findall(r"(\w+)=(\w+)", line)} for line in costs)
    work = max((Work(**terms) for terms in iterations), key=lambda x: x.matrix_cycles)  # type: ignore[arg-type]
    loaded = work.loaded_bytes - work.common_bytes * (1 - 1 / launch.cluster)
    moving = work.shared_bytes / target.rates.shared_bytes, loaded / target.rates.cache_bytes
    units = work.matrix_cycles, work.arithmetic_cycles, work.waiting_cycles, *moving
    computing = Estimate(0, 0, 0, 0)._replace(**call).computing
    loops = [loop for loop in launch.body.find(Loop) if demands.runs[loop] and main_block(loop).find(Mma)]
    if loops:
        computing *= _correction(loops[-1], demands)
        busy = min(target.processors, demands.work_items * launch.split_k)
        in_turn = demands.runs[main_block(loops[-1])] * sum(units) / busy  # if no unit worked beside another
        computing = in_turn if computing > _PENALTY * (in_turn + target.rates.item_cycles) else computing
    return Matmuls(computing, bool(loops), *units)


def _correction(loop: Loop, demands: Demands) -> float:
    """The model never computes a loop's bounds. It takes a chain's rows to need a quarter of the extent."""
    if not (loop.outer or loop.axis.open):
        return 1
    extent, size = demands.extents[loop.axis], loop.axis.size
    assumed = cdiv(extent, size)
    if loop.rows and len(main_block(loop).find(Mma)) > 1:
        assumed = min(assumed, cdiv(extent // 4 + loop.rows.size, size) + 1)
    return demands.runs[main_block(loop)] / demands.runs[loop] / cdiv(assumed, loop.part.extent.low if loop.part else 1)
