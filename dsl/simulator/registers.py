"""A warp's register arrays, with what is needed to tell when a register may not be touched."""

from __future__ import annotations

import operator
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright.ir import thread
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.scalars import REGISTER_TYPES, Array, Value

if TYPE_CHECKING:
    from tilewright.simulator.machine import Warp


class Registers:
    """`values[register, lane]`. The lists have an entry for each register."""

    def __init__(self, warp: Warp, array: thread.Array) -> None:
        self.warp, self.name, self.count = warp, array.name, array.count
        self.values = np.zeros((array.count, len(warp.threads)), REGISTER_TYPES[array.type])
        self._scalar_type = np.int64 if self.values.dtype == np.int32 else self.values.dtype
        self.written = [0] * array.count  # the warp's `fences` at the last ordinary write; 0 if there was none
        self.loads = [0] * array.count  # a bit for each shared load that the value came from
        self.accumulating = [0] * array.count  # the wgmma or tmem_load that wrote it, until a pin after its wait
        self.feeding = [0] * array.count  # the last wgmma that read it

    def declare(self, value: Value | None, loads: int) -> Registers:
        self.written = [0] * self.count
        if value is not None:
            Span(self, 0, self.count).write(self.warp.each(value), loads)
        return self

    def get(self, index: int) -> Array:
        if not 0 <= index < self.count or not self.written[index] or self.accumulating[index]:
            Span(self, index, 1).read()
        return np.array(self.values[index], self._scalar_type)

    def set(self, index: int, value: Value, loads: int) -> None:
        warp = self.warp
        if warp.elected or not 0 <= index < self.count or self.accumulating[index] or self.feeding[index]:
            Span(self, index, 1).write(warp.each(value), loads)
        else:
            self.values[index], self.written[index], self.loads[index] = value, warp.fences, loads


class Span(NamedTuple):
    """Consecutive registers, as an instruction's operand."""

    registers: Registers
    start: int
    length: int

    def __str__(self) -> str:
        return f"{self.registers.name}[{self.start}{f' :+ {self.length}' if self.length > 1 else ''}]"

    @property
    def range(self) -> slice:
        if not 0 <= self.start <= self.registers.count - self.length:
            raise Fault(Kind.OVERRUN, f"{self} lies outside an array of {self.registers.count} registers")
        return slice(self.start, self.start + self.length)

    def loads(self) -> int:
        return reduce(operator.or_, self.registers.loads[self.range])

    def read(self, as_accumulator: bool = False) -> Array:
        """A row for each register. It is a view, so it doesn't outlast the instruction."""
        registers, chosen = self.registers, self.range
        if not all(registers.written[chosen]):
            raise Fault(Kind.UNWRITTEN_REGISTER, f"nothing has written {self}")
        if not as_accumulator and (event := max(registers.accumulating[chosen])):
            self._require_complete(event, "read")
            filler = registers.warp.clock.history.events[event]
            raise Fault(Kind.MISSING_FENCE, f"{self} is read with no pin after the wait for {filler}")
        return registers.values[chosen, : registers.warp.lanes]

    def accumulator(self, count: int, kind: type = np.float32) -> Array:
        rows = self.read(as_accumulator=True)
        if len(rows) != count or rows.dtype != kind:
            wanted = f"{count} {'f32' if kind is np.float32 else 'i32'}"
            raise Fault(Kind.MALFORMED, f"it accumulates in {wanted}, and was given {len(rows)} {rows.dtype}")
        return rows

    def write(self, rows: Array, loads: int) -> None:
        registers, chosen = self.registers, self.range
        if event := max(registers.accumulating[chosen] + registers.feeding[chosen]):
            self._require_complete(event, "written")
            registers.accumulating[chosen] = registers.feeding[chosen] = [0] * self.length
        registers.values[chosen, : registers.warp.lanes] = rows
        registers.written[chosen] = [registers.warp.fences] * self.length
        registers.loads[chosen] = [loads] * self.length

    def start_filling(self) -> None:
        """They hold nothing of use until the wait for the warp's latest asynchronous result."""
        self.registers.accumulating[self.range] = [self.registers.warp.results.issued] * self.length

    def _require_complete(self, event: int, verb: str) -> None:
        warp = self.registers.warp
        if event > warp.results.completed:
            fact = f"{self} is {verb} before the wait for {warp.clock.history.events[event]}"
            raise Fault(Kind.REGISTERS_IN_FLIGHT, fact)
