"""AMD CDNA 4: MI350X and MI355X."""

from dataclasses import replace
from functools import partial
from itertools import product

from tilewright.core.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16
from tilewright.core.layouts import LANE, REG, Digit, Layout
from tilewright.ir.hardware import ROWS, K, Scaling
from tilewright.targets import gfx942
from tilewright.targets.amd import MFMA, matrix_instruction
from tilewright.targets.engines import PLAIN, DirectToShared
from tilewright.targets.model import BYTE_PAIRS, CONVERTING_DECODERS, Rates, Served, TransposingLoad

_mfma = partial(matrix_instruction, MFMA, 64)
# Each group of lanes gives the scales of one block, which for FP8 is not where its own codes lie.
_SCALES = Layout([Digit(ROWS, 1, 16, LANE, 1), Digit(K, 32, 4, LANE, 16)])


def _transposing(bits: int) -> TransposingLoad:
    run = 64 // bits
    digits = Digit(LANE, run, 16 // run, LANE, 1), Digit(REG, 1, run, LANE, 16 // run), Digit(LANE, 16, 4, LANE, 16)
    return TransposingLoad(bits, run, Layout(digits))


TARGET = replace(
    gfx942.TARGET,
    name="gfx950",
    templates=("gfx950", "cdna"),
    processors=256,
    gigahertz=2.4,
    shared_bytes=160 * 1024,
    instructions=(
        *(_mfma(dtype, dtype, 32) for dtype in (F16, BF16)),
        *(_mfma(a, b, k) for a, b in product((E4M3, E5M2), repeat=2) for k in (32, 128)),
        *(_mfma(a, b, 128, Scaling(E8M0, 32), _SCALES) for a, b in product((E4M3, E5M2, E2M1), repeat=2)),
        *(_mfma(a, b, k) for a, b in BYTE_PAIRS for k in (32, 64)),
    ),
    decoders=CONVERTING_DECODERS,
    # From the data sheet's peak rates; nothing here was timed.
    rates=Rates(
        multiply_adds=2048,
        cache_bytes=48,
        memory_bytes=11,
        shared_bytes=256,
        decoded_elements=48,
        item_cycles=3000,
        launch_cycles=10000,
        cluster_cycles=0,
    ),
    engines=(DirectToShared("lds", (16, 4), 3), PLAIN),
    transposing_loads=(_transposing(16), _transposing(8)),
    served_loads={8: Served(range(32), 256), 16: Served([*range(4), *range(12, 16), *range(20, 28)], 256)},
)
