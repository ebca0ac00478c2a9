"""NVIDIA Ada: the RTX 40 series, RTX 6000 Ada, L40S and L4."""

from dataclasses import replace

from tilewright.targets import sm_86
from tilewright.targets.nvidia import ADA_INSTRUCTIONS

TARGET = replace(
    sm_86.TARGET,
    name="sm_89",
    templates=("sm_8x",),
    processors=142,
    gigahertz=2.52,
    instructions=ADA_INSTRUCTIONS,
    rates=sm_86.TARGET.rates._replace(cache_bytes=16, memory_bytes=2.5),
)
