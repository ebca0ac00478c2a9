"""NVIDIA Blackwell for desktops: the RTX 50 series, RTX PRO 6000, and GB10, which is sm_121."""

from dataclasses import replace

from tilewright.core.dtypes import E2M1, E8M0, UE4M3
from tilewright.ir.hardware import Scaling
from tilewright.targets import sm_89, sm_100a
from tilewright.targets.nvidia import ADA_INSTRUCTIONS, FP8_PAIRS, mma_sync

TARGET = replace(
    sm_100a.TARGET,
    name="sm_120a",
    templates=("sm_120a", "blackwell"),
    processors=170,
    gigahertz=2.41,
    shared_bytes=99 * 1024,
    instructions=(
        *ADA_INSTRUCTIONS,  # nothing says that its sums of plain FP8 have more bits than Ada's
        *(mma_sync(a, b, Scaling(E8M0, 32)) for a, b in (*FP8_PAIRS, (E2M1, E2M1))),
        mma_sync(E2M1, E2M1, Scaling(UE4M3, 16)),
    ),
    # From the data sheet's peak rates; nothing here was timed.
    rates=sm_89.TARGET.rates._replace(cache_bytes=24, memory_bytes=4, item_cycles=1500, barrier_cycles=0),
    max_cluster=1,  # it has no multicast
    tensor_columns=0,
)
