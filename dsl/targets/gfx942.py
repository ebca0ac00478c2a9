"""AMD CDNA 3: MI300X, MI300A and MI325X."""

from functools import partial
from itertools import product

from tilewright.core.dtypes import BF16, E2M1, E4M3_FNUZ, E5M2_FNUZ, E8M0, F16, UE4M3
from tilewright.ir.hardware import Decoder
from tilewright.targets.amd import CODE_DOTS, MFMA, matrix_instruction
from tilewright.targets.engines import PLAIN, DirectToShared
from tilewright.targets.model import BYTE_PAIRS, HALF_A_WORD_APART, INTEGER_DECODERS, Rates, Served, Target

_mfma = partial(matrix_instruction, MFMA, 64)

TARGET = Target(
    name="gfx942",
    language="hip",
    templates=("gfx942", "cdna", "software"),
    lanes=64,
    processors=304,
    gigahertz=2.1,
    shared_bytes=64 * 1024,
    registers=4 * 64 * 512,
    thread_registers=256,  # as many again can hold only accumulators
    warps=(1, 2, 4, 8, 16),
    instructions=(
        *(_mfma(dtype, dtype, 16) for dtype in (F16, BF16)),
        *(_mfma(a, b, 32) for a, b in product((E4M3_FNUZ, E5M2_FNUZ), repeat=2)),
        *(_mfma(a, b, 32) for a, b in BYTE_PAIRS),  # it has only signed bytes. The template makes up for that
    ),
    decoders=(
        Decoder(E2M1, UE4M3, F16, 2.0**-14, HALF_A_WORD_APART),
        Decoder(E2M1, E4M3_FNUZ, F16, 2.0**-13, HALF_A_WORD_APART),
        *(Decoder(E2M1, scale, BF16, 1.0, HALF_A_WORD_APART) for scale in (UE4M3, E4M3_FNUZ, E8M0)),
        *INTEGER_DECODERS,
    ),
    # From the data sheet's peak rates; nothing here was timed.
    rates=Rates(
        multiply_adds=1024,
        cache_bytes=48,
        memory_bytes=7,
        shared_bytes=128,
        decoded_elements=28,
        item_cycles=3000,
        launch_cycles=10000,
        cluster_cycles=0,
    ),
    engines=(PLAIN, DirectToShared("lds", (4,), 2)),  # a copy straight into LDS moves only 4 bytes a lane
    parameter_bytes=4096,
    most_threads=2**32 - 1,
    code_dots=CODE_DOTS,
    dies=8,
    takes_hints=True,
    served_loads={16: Served([*range(4), *range(20, 24)], 128)},
)
