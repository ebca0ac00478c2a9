"""NVIDIA Blackwell: B200 and GB200."""

from itertools import product

from tilewright.core.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, UE4M3, DType
from tilewright.core.layouts import LANE, REG, WARP, Digit, Layout
from tilewright.ir.hardware import COLUMNS, ROWS, MatrixInstruction, MatrixUnit, Scaling, Space
from tilewright.targets.engines import TMA
from tilewright.targets.model import CUDA_GRID, CodeDot, Rates, Target, in_order

_TCGEN05 = MatrixUnit("tcgen05_mma", Space.SHARED, Space.SHARED, Space.TENSOR)


def _tcgen05(a: DType, b: DType, columns: int, warps: int, scaling: Scaling | None) -> MatrixInstruction:
    """Its accumulator is loaded 16 rows at a time, as wgmma's lies. Warp w reaches only the 32 rows of number w % 4."""
    rows = Digit(ROWS, 1, 8, LANE, 4), Digit(ROWS, 8, 2, REG, 2), Digit(ROWS, 32, 4, WARP, 1)
    halves = Digit(ROWS, 16, 2, REG, columns // 2) if warps == 4 else Digit(ROWS, 16, 2, WARP, 4)
    across = Digit(COLUMNS, 1, 2, REG, 1), Digit(COLUMNS, 2, 4, LANE, 1), Digit(COLUMNS, 8, columns // 8, REG, 4)
    acc = Layout([*rows, halves, *across])
    return MatrixInstruction(_TCGEN05, (a, b), 128, columns, 256 // a.bits, warps, acc, scaling=scaling)


_KINDS = (
    *((dtype, dtype, None) for dtype in (F16, BF16)),
    *((a, b, scaling) for a, b in product((E4M3, E5M2), repeat=2) for scaling in (None, Scaling(E8M0, 32))),
    *((E2M1, E2M1, scaling) for scaling in (Scaling(E8M0, 32), Scaling(UE4M3, 16))),
)

TARGET = Target(
    name="sm_100a",
    language="cute",
    lanes=32,
    processors=148,
    shared_bytes=227 * 1024,
    registers=65536,
    thread_registers=255,
    warps=(1, 2, 4, 8, 16, 32),
    instructions=tuple(
        _tcgen05(a, b, columns, warps, scaling)
        for a, b, scaling in _KINDS
        for columns in range(16, 257, 16)
        for warps in (4, 8)
    ),
    decoders=(
        in_order(E2M1, UE4M3, F16),
        in_order(E2M1, UE4M3, BF16),
        *(in_order(element, E8M0, BF16) for element in (E2M1, E4M3, E5M2)),
    ),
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
    ),
    engines=(TMA,),
    parameter_bytes=32764,
    largest_grid=CUDA_GRID,
    code_dots=(CodeDot(E2M1, 1.0, F16, 16),),  # eight products of codes add up exactly in each half
    compares_pairs=(F16, BF16),
    dithers=(E2M1,),
    specializes_warps=True,
    max_cluster=8,
    overlaps_launches=True,
    moves_matrices=True,
    tensor_columns=512,
)
