"""NVIDIA Hopper: H100 and H200."""

from dataclasses import replace

from tilewright.core.dtypes import BF16, E2M1, E4M3, E5M2, F16, I32, DType, sum_type
from tilewright.core.layouts import WARP, Digit, Layout
from tilewright.ir.hardware import COLUMNS, ROWS, K, MatrixInstruction, MatrixUnit, Space
from tilewright.targets.engines import CP_ASYNC, TMA
from tilewright.targets.model import BYTE_PAIRS, CodeDot, Rates, Target
from tilewright.targets.nvidia import FP8_PAIRS, LONGEST_FP8_SUM, SHIFTING_DECODERS, fragment

_WGMMA = MatrixUnit("wgmma", Space.REGISTERS, Space.SHARED, Space.REGISTERS, is_asynchronous=True)


def _wgmma(a: DType, b: DType, columns: int) -> MatrixInstruction:
    """Each of four warps has 16 rows."""
    k, longest_sum = 256 // a.bits, LONGEST_FP8_SUM if a in (E4M3, E5M2) else None
    shares = fragment(COLUMNS, columns, 2), fragment(K, k, 32 // a.bits)
    acc, first = (Layout([*share.digits, Digit(ROWS, 16, 4, WARP, 1)]) for share in shares)
    one = MatrixInstruction(_WGMMA, (a, b), 64, columns, k, 4, acc, first, longest_sum=longest_sum)
    return replace(one, acc_dtype=sum_type(a), transposes=a.bits == 16)


_INSTRUCTIONS = (
    *(_wgmma(dtype, dtype, columns) for dtype in (F16, BF16) for columns in range(8, 257, 8)),
    # An FP8 matmul needs registers for its short sum beside the long one, so the widest forms are of no use.
    *(_wgmma(a, b, columns) for a, b in FP8_PAIRS for columns in range(8, 129, 8)),
    *(_wgmma(a, b, columns) for a, b in BYTE_PAIRS for columns in (8, 16, 24, *range(32, 257, 16))),
)

TARGET = Target(
    name="sm_90a",
    language="cute",
    templates=("sm_90a",),
    lanes=32,
    processors=132,
    gigahertz=1.83,
    shared_bytes=227 * 1024,
    registers=65536,
    thread_registers=255,
    warps=(1, 2, 4, 8, 12, 16, 32),
    instructions=_INSTRUCTIONS,
    decoders=SHIFTING_DECODERS,
    # Fitted to timings of the built-in problems on an H100.
    rates=Rates(
        multiply_adds=2048,
        cache_bytes=56,
        memory_bytes=12,
        shared_bytes=128,
        decoded_elements=28,
        item_cycles=1600,
        launch_cycles=5000,
        cluster_cycles=1700,
    ),
    engines=(TMA, CP_ASYNC),
    parameter_bytes=32764,
    code_dots=(CodeDot(E2M1, 4.0, I32, 32),),
    compares_pairs=(F16, BF16),
    dithers=(E2M1,),
    specializes_warps=True,
    max_cluster=8,
    widest_merge=16,
    overlaps_launches=True,
    loads_matrices=True,
    stores_matrices=True,
    has_shortcuts=True,
)
