"""NVIDIA Ampere for desktops and inference: the RTX 30 series, RTX A6000, A40 and A10."""

from dataclasses import replace

from tilewright.core.dtypes import BF16, F16
from tilewright.targets import sm_80

TARGET = replace(
    sm_80.TARGET,
    name="sm_86",
    templates=("ampere", "sm_8x"),
    processors=84,
    gigahertz=1.86,
    shared_bytes=99 * 1024,
    rates=sm_80.TARGET.rates._replace(multiply_adds=512, cache_bytes=24, memory_bytes=5),
    compares_pairs=(F16, BF16),
)
