"""AMD RDNA 4: the Radeon RX 9070 series and AI PRO R9700.

A multiprocessor is a workgroup processor: two compute units, with four SIMDs, over which a block's waves are spread.
"""

from functools import partial
from itertools import product

from tilewright.core.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, UE4M3
from tilewright.ir.hardware import Decoder
from tilewright.targets.amd import CODE_DOTS, WMMA, matrix_instruction
from tilewright.targets.engines import PLAIN
from tilewright.targets.model import BYTE_PAIRS, HALF_A_WORD_APART, INTEGER_DECODERS, Rates, Target, in_order

# The chip deals 16-bit elements to its two groups of lanes four at a time. Dealing eight at a time permutes K alike in
# both operands, which leaves the sum as it is, and makes a lane's share one read of 16 bytes.
_wmma = partial(matrix_instruction, WMMA, 32, k=16)

TARGET = Target(
    name="gfx1201",
    language="hip",
    templates=("rdna4", "software"),
    lanes=32,
    processors=32,
    gigahertz=2.97,
    shared_bytes=64 * 1024,  # for a block. The multiprocessor has twice that
    registers=4 * 32 * 1536,
    thread_registers=256,
    warps=(1, 2, 4, 8, 16, 32),
    instructions=(
        *(_wmma(dtype, dtype) for dtype in (F16, BF16)),
        *(_wmma(a, b) for a, b in (*product((E4M3, E5M2), repeat=2), *BYTE_PAIRS)),
    ),
    decoders=(
        Decoder(E2M1, UE4M3, F16, 2.0**-14, HALF_A_WORD_APART),
        *(Decoder(E2M1, scale, BF16, 1.0, HALF_A_WORD_APART) for scale in (UE4M3, E8M0)),
        *(in_order(element, E8M0, BF16) for element in (E4M3, E5M2)),
        *INTEGER_DECODERS,
    ),
    # From the published peak rates; nothing here was timed.
    rates=Rates(
        multiply_adds=1024,
        cache_bytes=64,
        memory_bytes=7,
        shared_bytes=256,
        decoded_elements=48,
        item_cycles=3000,
        launch_cycles=10000,
        cluster_cycles=0,
    ),
    engines=(PLAIN,),
    parameter_bytes=4096,
    most_threads=2**32 - 1,
    code_dots=CODE_DOTS,
    hoists_addresses=True,
)
