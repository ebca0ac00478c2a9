"""AMD CDNA 5: the MI450 series."""

from itertools import product

from tilewright.core.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, UE4M3, DType
from tilewright.core.layouts import LANE, REG, Digit, Layout
from tilewright.ir.hardware import ROWS, K, MatrixInstruction, Scaling
from tilewright.targets.amd import CODE_DOTS, WMMA, matrix_instruction
from tilewright.targets.engines import PLAIN, TDM
from tilewright.targets.model import BYTE_PAIRS, CONVERTING_DECODERS, Rates, Served, Target, TransposingLoad


def _wmma(a: DType, b: DType, k: int, scaling: Scaling | None = None) -> MatrixInstruction:
    """A lane gives all of its row's scales. The instruction looks at the first 16 lanes."""
    scales = scaling and Layout([Digit(ROWS, 1, 16, LANE, 1), Digit(K, scaling.block, k // scaling.block, REG, 1)])
    return matrix_instruction(WMMA, 32, a, b, k, scaling, scales)


_HALVES = [Digit(REG, 1, 8, LANE, 1), Digit(LANE, 8, 4, LANE, 8)]
_BYTES = [Digit(REG, 1, 4, LANE, 1), Digit(LANE, 8, 2, LANE, 4), Digit(REG, 4, 2, LANE, 8)]
_BYTES += [Digit(LANE, 16, 2, LANE, 16)]

TARGET = Target(
    name="gfx1250",
    language="hip",
    templates=("gfx1250",),
    lanes=32,
    processors=256,
    gigahertz=2.4,
    shared_bytes=320 * 1024,
    registers=4 * 32 * 1024,
    thread_registers=1024,
    warps=(1, 2, 4, 8, 16, 32),
    instructions=(
        *(_wmma(dtype, dtype, 32) for dtype in (F16, BF16)),
        *(_wmma(a, b, k) for a, b in product((E4M3, E5M2), repeat=2) for k in (64, 128)),
        *(_wmma(a, b, 128, Scaling(E8M0, 32)) for a, b in product((E4M3, E5M2, E2M1), repeat=2)),
        _wmma(E2M1, E2M1, 128, Scaling(UE4M3, 16)),
        *(_wmma(a, b, 64) for a, b in BYTE_PAIRS),
    ),
    decoders=tuple(decoder for decoder in CONVERTING_DECODERS if decoder.element not in (E4M3, E5M2)),
    # From the announced peak rates; nothing here was timed.
    rates=Rates(
        multiply_adds=4096,
        cache_bytes=64,
        memory_bytes=28,
        shared_bytes=512,
        decoded_elements=96,
        item_cycles=3000,
        launch_cycles=10000,
        cluster_cycles=0,
    ),
    engines=(TDM, PLAIN),
    parameter_bytes=4096,
    most_threads=2**32 - 1,
    code_dots=CODE_DOTS,
    transposing_loads=(TransposingLoad(16, 8, Layout(_HALVES)), TransposingLoad(8, 8, Layout(_BYTES))),
    pads_rows=True,
    served_loads={nbytes: Served(range(min(32, 256 // nbytes)), 256) for nbytes in (1, 2, 4, 8, 16)},
)
