"""NVIDIA Ampere: A100 and A30."""

from tilewright.core.dtypes import E2M1, I32
from tilewright.targets.engines import CP_ASYNC_BY_ALL, PLAIN
from tilewright.targets.model import CodeDot, Rates, Target
from tilewright.targets.nvidia import AMPERE_INSTRUCTIONS, SHIFTING_DECODERS

TARGET = Target(
    name="sm_80",
    language="cute",
    templates=("sm_80", "ampere", "sm_8x"),
    lanes=32,
    processors=108,
    gigahertz=1.41,
    shared_bytes=163 * 1024,
    registers=65536,
    thread_registers=255,
    warps=(1, 2, 4, 8, 16, 32),
    instructions=AMPERE_INSTRUCTIONS,
    decoders=SHIFTING_DECODERS,
    # From the data sheet's peak rates, and the fixed costs that this code has on Hopper.
    rates=Rates(
        multiply_adds=1024,
        cache_bytes=40,
        memory_bytes=11,
        shared_bytes=128,
        decoded_elements=24,
        item_cycles=2000,
        launch_cycles=5000,
        cluster_cycles=0,
        barrier_cycles=200,
    ),
    engines=(CP_ASYNC_BY_ALL, PLAIN),
    parameter_bytes=32764,
    code_dots=(CodeDot(E2M1, 4.0, I32, 32),),
    dithers=(E2M1,),
    loads_matrices=True,
    has_shortcuts=True,
)
