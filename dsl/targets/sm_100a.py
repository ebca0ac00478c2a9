"""NVIDIA Blackwell: B200 and GB200."""

from dataclasses import replace

from tilewright.core.dtypes import BF16, E2M1, E8M0, F16, UE4M3, DType, sum_type
from tilewright.core.layouts import LANE, REG, WARP, Digit, Layout
from tilewright.ir.hardware import COLUMNS, ROWS, MatrixInstruction, MatrixUnit, Scaling, Space
from tilewright.targets import sm_90a
from tilewright.targets.model import BYTE_PAIRS, CONVERTING_DECODERS, CodeDot, Rates
from tilewright.targets.nvidia import FP8_PAIRS, PAIR_DECODERS

_TCGEN05 = MatrixUnit("tcgen05_mma", Space.SHARED, Space.SHARED, Space.TENSOR)


def _tcgen05(a: DType, b: DType, columns: int, warps: int, scaling: Scaling | None) -> MatrixInstruction:
    """Its accumulator is loaded 16 rows at a time, as wgmma's lies. Warp w reaches only the 32 rows of number w % 4."""
    rows = Digit(ROWS, 1, 8, LANE, 4), Digit(ROWS, 8, 2, REG, 2), Digit(ROWS, 32, 4, WARP, 1)
    halves = Digit(ROWS, 16, 2, REG, columns // 2) if warps == 4 else Digit(ROWS, 16, 2, WARP, 4)
    across = Digit(COLUMNS, 1, 2, REG, 1), Digit(COLUMNS, 2, 4, LANE, 1), Digit(COLUMNS, 8, columns // 8, REG, 4)
    acc = Layout([*rows, halves, *across])
    shape = 128, columns, 256 // a.bits
    return MatrixInstruction(_TCGEN05, (a, b), *shape, warps, acc, scaling=scaling, acc_dtype=sum_type(a))


_KINDS = (
    *((dtype, dtype, None) for dtype in (F16, BF16)),
    *((a, b, scaling) for a, b in FP8_PAIRS for scaling in (None, Scaling(E8M0, 32))),
    *((E2M1, E2M1, scaling) for scaling in (Scaling(E8M0, 32), Scaling(UE4M3, 16))),
    *((a, b, None) for a, b in BYTE_PAIRS),
)

TARGET = replace(
    sm_90a.TARGET,
    name="sm_100a",
    templates=("sm_100a", "blackwell"),
    processors=148,
    gigahertz=1.86,
    warps=(1, 2, 4, 8, 16, 32),
    instructions=tuple(
        _tcgen05(a, b, columns, warps, scaling)
        for a, b, scaling in _KINDS
        for columns in range(16, 257, 16)
        for warps in (4, 8)
    ),
    decoders=(*CONVERTING_DECODERS, *PAIR_DECODERS),
    # From the data sheet's peak rates, and Hopper's fixed costs; nothing here was timed.
    rates=Rates(
        multiply_adds=4096,
        cache_bytes=64,
        memory_bytes=24,
        shared_bytes=192,
        decoded_elements=64,
        item_cycles=1500,
        launch_cycles=3500,
        cluster_cycles=2800,
        exposed=0.03,  # no thread stands between a copy and its matmul
    ),
    code_dots=(CodeDot(E2M1, 1.0, F16, 16),),  # eight products of codes add up exactly in each half
    tensor_columns=512,
)
