"""How matrix instructions cover one matmul, and the layouts that follow from that."""

import math
from dataclasses import dataclass
from functools import cached_property

from tilewright.core.integers import cdiv
from tilewright.core.layouts import REG, WARP, Digit, Layout, packed
from tilewright.ir.hardware import COLUMNS, ROWS, K, MatrixInstruction
from tilewright.ir.tile import Axis

POSITION = "position"  # the unit of an order: where along K the instructions see an element
CHUNK_ROWS, CHUNK_SCALES = 128, 4  # scales go to tensor memory in chunks of this shape


@dataclass(frozen=True)
class Tiling:
    """`down` x `across` groups of warps, each repeating the instruction."""

    instruction: MatrixInstruction
    rows: Axis
    columns: Axis
    k: Axis
    down: int
    across: int
    segments: tuple[Axis, ...] = ()  # further axes of the rows' operand, which each group repeats along
    order: Layout | None = None

    def __str__(self) -> str:
        return f"{self.instruction}, rows {self.rows}, columns {self.columns}" + ", k permuted" * bool(self.order)

    @property
    def repeats(self) -> dict[Axis, Digit]:
        """For each axis, the digit that counts one group's instructions."""
        one = self.instruction
        shares = (self.columns, one.columns, self.across), (self.rows, one.rows, self.down), (self.k, one.k, 1)
        return {axis: Digit(axis, step, axis.size // (step * groups), REG, 1) for axis, step, groups in shares}

    def count(self, axis: Axis) -> int:
        """How many instructions of one group lie along the rows, the columns or K."""
        return self.repeats[axis].extent * math.prod(x.size for x in self.segments if axis is self.rows)

    @property
    def subtiles(self) -> int:
        """Into how many a register operand is cut along K, so that one is made as one runs."""
        steps = self.repeats[self.k].extent
        if self.instruction.longest_sum:
            return 1
        if self.instruction.b and self.instruction.b.registers < 8 and steps % 2 == 0:
            return steps // 2  # so that a lane has a whole word of 4-bit codes to decode
        return steps // math.gcd(steps // 2, 4) if self.instruction.unit.is_asynchronous and steps % 2 == 0 else steps

    @cached_property
    def groups(self) -> Layout:
        """Where each group of warps starts."""
        shares = (self.rows, self.down), (self.columns, self.across)
        digits = [Digit(axis, axis.size // count, count, WARP, 1) for axis, count in shares]
        return Layout(packed(digits, WARP, self.instruction.warps))

    def _tiled(self, fragment: Layout, *axes: Axis) -> Layout:
        one = fragment.rename({ROWS: self.rows, COLUMNS: self.columns, K: self.k})
        segments = [Digit(axis, 1, axis.size, REG, 1) for axis in self.segments]
        digits = [digit for axis in axes for digit in (self.repeats[axis], *(segments if axis is self.rows else ()))]
        repeats = packed(digits, REG, one.registers)
        layout = Layout([*one.digits, *repeats, *self.groups.project(axes).digits])
        return layout.permute(self.order) if self.order else layout

    @cached_property
    def acc(self) -> Layout:
        return self._tiled(self.instruction.acc, self.columns, self.rows)

    @cached_property
    def operands(self) -> list[Layout | None]:
        """The layout in registers of each of `Mma.multiplied`, if it can be taken from there."""
        one = self.instruction
        fragments = [one.a, one.b]
        if one.scaling:
            fragments += [one.scales, one.scales and one.scales.rename({ROWS: COLUMNS, K: K})]
        sides = zip(fragments, (self.rows, self.columns) * 2)
        return [fragment and self._tiled(fragment, axis, self.k) for fragment, axis in sides]

    def scale_chunks(self, axis: Axis) -> tuple[int, int]:
        """How many chunks of an operand's scales lie along its own axis, and along K."""
        return cdiv(axis.size, CHUNK_ROWS), cdiv(self.k.size, CHUNK_SCALES * self.scale_block)

    @property
    def scale_block(self) -> int:
        return self.instruction.scaling.block if self.instruction.scaling else 0

    def side(self, position: int) -> Axis:
        """The own axis of that one of `Mma.multiplied`."""
        return self.columns if position % 2 else self.rows
