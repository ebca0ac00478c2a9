"""What NVIDIA's chips share: how a warp holds 16 rows of a matrix, `mma.sync`, and the decoders."""

from itertools import product

from tilewright.core.dtypes import BF16, BOOL, E2M1, E4M3, E5M2, E8M0, F16, UE4M3, DType, sum_type
from tilewright.core.layouts import LANE, REG, Digit, Layout
from tilewright.ir.hardware import COLUMNS, ROWS, Decoder, K, MatrixInstruction, MatrixUnit, Scaling, Space
from tilewright.targets.model import BYTE_PAIRS, HALF_A_WORD_APART, INTEGER_DECODERS, in_order

LONGEST_FP8_SUM = 128  # terms, where sums keep only 13 bits
_MMA = MatrixUnit("mma_sync", Space.REGISTERS, Space.REGISTERS, Space.REGISTERS)


def fragment(axis: str, extent: int, run: int) -> Layout:
    """16 rows by `extent`, with `run` neighbours in a lane: the form of an accumulator and of a first operand."""
    rows = Digit(ROWS, 1, 8, LANE, 4), Digit(ROWS, 8, 2, REG, run)
    repeats = Digit(axis, 4 * run, extent // (4 * run), REG, 2 * run)
    return Layout([*rows, Digit(axis, 1, run, REG, 1), Digit(axis, run, 4, LANE, 1), repeats])


def mma_sync(a: DType, b: DType, scaling: Scaling | None = None) -> MatrixInstruction:
    """16 x 8, and 32 bytes deep. Two lanes of each four give the scales of a row, and one those of a column."""
    k, run = 256 // a.bits, 32 // a.bits
    columns = Digit(COLUMNS, 1, 8, LANE, 4)
    second = Layout([columns, Digit(K, 1, run, REG, 1), Digit(K, run, 4, LANE, 1), Digit(K, 4 * run, 2, REG, run)])
    layouts = fragment(COLUMNS, 8, 2), fragment(K, k, run), second
    if not scaling:
        longest_sum = LONGEST_FP8_SUM if a in (E4M3, E5M2) else None
        return MatrixInstruction(_MMA, (a, b), 16, 8, k, 1, *layouts, acc_dtype=sum_type(a), longest_sum=longest_sum)
    blocks = Digit(K, scaling.block, k // scaling.block, REG, 1)
    scales = Layout([Digit(ROWS, 1, 8, LANE, 4), Digit(ROWS, 8, 2, LANE, 1), blocks])
    return MatrixInstruction(_MMA, (a, b), 16, 8, k, 1, *layouts, scales, scaling, b_scales=Layout([columns, blocks]))


FP8_PAIRS = tuple(product((E4M3, E5M2), repeat=2))
AMPERE_INSTRUCTIONS = tuple(mma_sync(a, b) for a, b in ((F16, F16), (BF16, BF16), *BYTE_PAIRS))
ADA_INSTRUCTIONS = (*AMPERE_INSTRUCTIONS, *(mma_sync(a, b) for a, b in FP8_PAIRS))

# Plain FP8, two codes at a time. Its scale is a bool, which is always true.
PAIR_DECODERS = tuple(
    Decoder(element, BOOL, dtype, 1.0, Layout([Digit(K, 1, 2, REG, 1)]))
    for element in (E4M3, E5M2)
    for dtype in (F16, BF16)
)
SHIFTING_DECODERS = (
    Decoder(E2M1, UE4M3, F16, 2.0**-14, HALF_A_WORD_APART),
    Decoder(E2M1, UE4M3, BF16, 1.0, HALF_A_WORD_APART, reduced_gain=2.0**-8),
    Decoder(E2M1, E8M0, BF16, 1.0, HALF_A_WORD_APART),
    *(in_order(element, E8M0, BF16) for element in (E4M3, E5M2)),
    *INTEGER_DECODERS,
    *PAIR_DECODERS,
)
