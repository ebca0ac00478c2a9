"""Puts two blocks on a multiprocessor, where each has one group of warps and a loop whose matmuls feed each other.

Such a group spends most of its time waiting: for a matmul, a shuffle or a barrier. The other block runs meanwhile.
"""

from collections.abc import Sequence

from tilewright.analysis.dependences import find_chains
from tilewright.ir.launch import Launch
from tilewright.ir.planned_ops import LocalStore, Mma
from tilewright.ir.tile import Op
from tilewright.passes.plan import Plan

_WIDEST = 96  # registers for one instruction's sums, of the 128 that a thread then starts with


def double_up(launch: Launch, plan: Plan) -> None:
    if not (launch.is_specialized and launch.all_rings):
        return
    # A ring's slot holds its largest channel. `allocate` adds more stages if half of shared memory has room for them.
    rings = sum(max(map(_nbytes, ring.channels)) * (plan.stages(launch) or 2) ** ring.looped for ring in launch.rings)
    nbytes = rings + _nbytes(launch.body.find(LocalStore))
    is_chained = bool(find_chains(launch.body))
    is_narrow = all(op.tiling.instruction.acc.registers <= _WIDEST for op in launch.body.find(Mma))
    launch.resident = 2 if is_chained and is_narrow and plan.target.fits_twice(launch.warps, nbytes) else 1


def _nbytes(ops: Sequence[Op]) -> int:
    return sum(op.result.shared_layout.nbytes for op in ops)
