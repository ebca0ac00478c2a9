"""What AMD's chips share: 16 x 16 matrix instructions whose lanes hold a row each, in groups along K."""

from tilewright.core.dtypes import E2M1, I32, DType, sum_type
from tilewright.core.layouts import LANE, REG, Digit, Layout
from tilewright.ir.hardware import COLUMNS, ROWS, K, MatrixInstruction, MatrixUnit, Scaling, Space
from tilewright.targets.model import CodeDot

MFMA, WMMA = (MatrixUnit(name, Space.REGISTERS, Space.REGISTERS, Space.REGISTERS) for name in ("mfma", "wmma"))
CODE_DOTS = (CodeDot(E2M1, 4.0, I32, 32),)


def matrix_instruction(
    unit: MatrixUnit,
    lanes: int,
    a: DType,
    b: DType,
    k: int,
    scaling: Scaling | None = None,
    scales: Layout | None = None,
) -> MatrixInstruction:
    """The groups of 16 lanes take turns along K, 16 bytes at a time or all that they hold."""
    groups = lanes // 16

    def operand(axis: str, dtype: DType) -> Layout:
        run = min(128 // dtype.bits, k // groups)
        along = Digit(K, run, groups, LANE, 16), Digit(K, run * groups, k // groups // run, REG, run)
        return Layout([Digit(axis, 1, 16, LANE, 1), Digit(K, 1, run, REG, 1), *along])

    rows = Digit(ROWS, 1, 16 // groups, REG, 1), Digit(ROWS, 16 // groups, groups, LANE, 16)
    layouts = Layout([Digit(COLUMNS, 1, 16, LANE, 1), *rows]), operand(ROWS, a), operand(COLUMNS, b)
    return MatrixInstruction(unit, (a, b), 16, 16, k, 1, *layouts, scales, scaling, sum_type(a))
