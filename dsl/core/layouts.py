"""Layouts: where each element of a tile lives, in registers or in memory.

A layout writes each axis's coordinate as digits, and gives each digit a place in one hardware unit: a register
number, a lane, a warp, a block of a cluster, or a bit address. The accumulator of a 64 x 32 wgmma, most significant
digit first, is

    rows (4 warp:1)(2 reg:2)(8 lane:4)    cols (4 reg:4)(4 lane:1)(2 reg:1)

so row 27 = 1 * 16 + 1 * 8 + 3 lies in warp 1, in lanes 3 * 4 + ..., and in registers 1 * 2 + .... Extents need not be
powers of two. Lanes or warps that no digit tells apart hold copies. A coordinate's low digits may be missing: then
neighbours share one element, as they share a block scale.

Axes are names, not positions, so a transposition or a broadcast is no operation at all. Layouts are canonical from
construction: equal maps are equal values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import xor
from typing import Any, TypeVar

from tilewright.core.index import Const, Expr, equal, every, expr

REG, LANE, WARP, CTA, BIT = "reg", "lane", "warp", "cta", "bit"
MAX_SWIZZLE = 128  # bytes
PADDING_BYTES = 16
Coordinates = dict[Any, Expr]
_Offset = TypeVar("_Offset", Expr, int)


@dataclass(frozen=True)
class Digit:
    """`coordinate[axis] // weight % extent` equals `index[unit] // stride % extent`."""

    axis: Any
    weight: int
    extent: int
    unit: str
    stride: int

    def cut(self, extent: int) -> tuple[Digit, Digit]:
        """The low `extent` values of this digit, and the rest."""
        assert self.extent % extent == 0, f"{extent} doesn't divide {self}"
        low = Digit(self.axis, self.weight, extent, self.unit, self.stride)
        return low, Digit(self.axis, self.weight * extent, self.extent // extent, self.unit, self.stride * extent)

    def continues(self, low: Digit) -> bool:
        """Whether this and `low` are the two parts of one digit."""
        is_next = (self.weight, self.stride) == (low.weight * low.extent, low.stride * low.extent)
        return is_next and (self.axis, self.unit) == (low.axis, low.unit)


def packed(digits: Iterable[Digit], unit: str = REG, stride: int = 1) -> list[Digit]:
    """`digits`, placed densely in `unit` in the order given."""
    placed = []
    for digit in digits:
        placed.append(Digit(digit.axis, digit.weight, digit.extent, unit, stride))
        stride *= digit.extent
    return placed


def take(digits: Iterable[Digit], count: int) -> tuple[list[Digit], list[Digit]]:
    """The leading digits, cut if need be, whose extents multiply to the largest divisor of `count`; and the rest."""
    taken, rest = [], list(digits)
    while rest and (extent := math.gcd(rest[0].extent, count)) > 1:
        low, high = rest.pop(0).cut(extent)
        taken.append(low)
        count //= extent
        if high.extent > 1:
            return taken, [high, *rest]
    return taken, rest


def volume(digits: Iterable[Digit]) -> int:
    return math.prod(digit.extent for digit in digits)


def _plain(value: Expr | int) -> Expr | int:
    """A constant as a number, whose arithmetic is far quicker."""
    return value.low if isinstance(value, Const) else value


@dataclass(frozen=True, init=False)
class Layout:
    digits: tuple[Digit, ...]

    def __init__(self, digits: Iterable[Digit] = ()) -> None:
        merged: list[Digit] = []
        for digit in sorted((d for d in digits if d.extent > 1), key=lambda d: (d.unit, d.stride)):
            if merged and digit.continues(merged[-1]):
                low = merged[-1]
                merged[-1] = Digit(low.axis, low.weight, low.extent * digit.extent, low.unit, low.stride)
            else:
                merged.append(digit)
        object.__setattr__(self, "digits", tuple(merged))

    def __str__(self) -> str:
        def spell(axis: Hashable) -> str:
            return "".join(f"({d.extent} {d.unit}:{d.stride})" for d in reversed(self.along(axis)))

        return "  ".join(f"{axis} {spell(axis)}" for axis in self.axes) or "uniform"

    @property
    def axes(self) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(digit.axis for digit in self.digits))

    def of(self, unit: str) -> list[Digit]:
        """The digits in `unit`, by rising stride."""
        return [digit for digit in self.digits if digit.unit == unit]

    def along(self, axis: Hashable) -> list[Digit]:
        """The digits of `axis`, by rising weight."""
        return sorted((digit for digit in self.digits if digit.axis == axis), key=lambda d: d.weight)

    def span(self, axis: Hashable) -> int:
        return max((digit.weight * digit.extent for digit in self.along(axis)), default=1)

    @property
    def registers(self) -> int:
        """How many elements a thread holds."""
        return volume(self.of(REG))

    @cached_property
    def threads(self) -> Layout:
        """Who holds what. Layouts that agree here differ only in register order, which costs nothing to change."""
        return Layout(digit for digit in self.digits if digit.unit != REG)

    def with_registers(self, digits: Iterable[Digit]) -> Layout:
        return Layout([*self.threads.digits, *packed(digits)])

    def rename(self, names: Mapping[Any, Any]) -> Layout:
        """The layout with its axes renamed. Digits of an axis that `names` lacks are dropped."""
        return Layout(
            Digit(names[d.axis], d.weight, d.extent, d.unit, d.stride) for d in self.digits if d.axis in names
        )

    def project(self, axes: Iterable[Hashable]) -> Layout:
        """The layout of a tile with fewer axes that broadcasts against this one."""
        kept = self.rename({axis: axis for axis in axes})
        return kept.with_registers(kept.of(REG))

    def coarsen(self, constancy: Mapping[Any, int]) -> Layout:
        """The layout of a tile that is constant on aligned blocks of `constancy[axis]`, held once for each."""
        digits = []
        for digit in self.of(REG):
            within, partial = divmod(constancy.get(digit.axis, 1), digit.weight)
            digits.append(digit.cut(math.gcd(within, digit.extent))[1] if within and not partial else digit)
        return self.with_registers(digits)

    def keeps_blocks(self, axis: Hashable, length: int) -> bool:
        """Whether its digits count aligned blocks of that length. With 48 columns a warp, a block of 32 straddles."""
        return all(math.lcm(end := d.weight * d.extent, length) in (end, length) for d in self.along(axis))

    def within(self, constancy: Mapping[Any, int]) -> tuple[Layout, Layout]:
        """The lane and warp digits that tell apart the elements of an aligned block, and `coarsen` without them."""
        inside, outside = [], []
        for digit in self.digits:
            count, partial = divmod(constancy.get(digit.axis, 1), digit.weight)
            low, high = digit.cut(1 if digit.unit == REG or partial else math.gcd(digit.extent, count or 1))
            inside.append(low)
            outside.append(high)
        return Layout(inside), Layout(outside).coarsen(constancy)

    def coordinates(self, **indices: Expr | int) -> Coordinates:
        """What the given units' indices add to each coordinate."""
        found: dict[Any, Expr | int] = dict.fromkeys(self.axes, 0)
        for digit in self.digits:
            if digit.unit in indices:
                found[digit.axis] += _plain(indices[digit.unit]) // digit.stride % digit.extent * digit.weight
        return {axis: expr(coordinate) for axis, coordinate in found.items()}

    def index(self, unit: str, at: Mapping[Any, Expr]) -> Expr:
        """Where in `unit` the element at the given coordinates lies."""
        digits = (digit for digit in self.digits if digit.unit == unit and digit.axis in at)
        return expr(sum(_plain(at[d.axis]) // d.weight % d.extent * d.stride for d in digits))

    def is_first_copy(self, **indices: Expr) -> Expr:
        """True in exactly one of the threads that hold the same elements."""
        own = {unit: self.index(unit, self.coordinates(**{unit: index})) for unit, index in indices.items()}
        return every(*(equal(indices[unit] - index, 0) for unit, index in own.items()))

    def permute(self, order: Layout) -> Layout:
        """The layout whose element at coordinate `order.coordinates(p)` lies where this one's at `p` does.

        `order` has one axis and one unit, whose index is the old coordinate. Its extents are powers of two.
        """
        digits = [digit for digit in self.digits if digit.axis not in order.axes]
        for digit in (d for axis in order.axes for d in self.along(axis)):
            while digit.extent > 1:
                bit, digit = digit.cut(2)
                weight = order.coordinates(**{order.digits[0].unit: bit.weight})[bit.axis].low
                digits.append(replace(bit, weight=weight))
        return Layout(digits)

    def sort_registers(self, key: Callable[[Digit], float]) -> Layout:
        """The same threads' elements, in the order of `key`, which sees one prime digit at a time."""
        primes = []
        for digit in self.of(REG):
            while digit.extent > 1:
                prime, digit = digit.cut(next(p for p in range(2, digit.extent + 1) if digit.extent % p == 0))
                primes.append(prime)
        return self.with_registers(sorted(primes, key=key))


@dataclass(frozen=True)
class SharedLayout:
    """A tile in shared memory: a dense layout of bit addresses, then an XOR swizzle of 16-byte chunks, or padding.

    Within rows of `swizzle` bytes, the chunk number is XORed with the address's bits from 7 up. That is TMA's and
    wgmma's pattern, and it spreads any eight consecutive rows over all banks. A swizzle of 16 changes nothing.

    `xors` is any other pattern: for each (high, low), the address's bit of weight `high` flips that of weight `low`.
    """

    bits: Layout
    dense_bytes: int
    swizzle: int = 16
    padded_every: int = 0  # bytes
    xors: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        swizzle, padding = f"  swizzle {self.swizzle}", f"  padded every {self.padded_every}"
        xors = "".join(f"  {high} flips {low}" for high, low in self.xors)
        return f"{self.bits}" + swizzle * (self.swizzle > 16) + padding * bool(self.padded_every) + xors

    @property
    def nbytes(self) -> int:
        return self.padded(self.dense_bytes)

    @property
    def unbroken_bytes(self) -> int:
        """The aligned pieces of the dense tile that stay together."""
        return min((16, *(low for _, low in self.xors)))

    def padded(self, offset: _Offset) -> _Offset:
        return offset + offset // self.padded_every * PADDING_BYTES if self.padded_every else offset

    def placed(self, offset: _Offset) -> _Offset:
        """Where a byte of the dense tile lies. A swizzle is its own inverse."""
        for low in sorted({low for _, low in self.xors}):
            bit = offset // low % 2
            flipped = reduce(xor, (offset // high % 2 for high, other in self.xors if other == low), bit)
            offset = offset // (2 * low) * (2 * low) + flipped * low + offset % low
        chunks = self.swizzle // 16
        chunk = (offset // 16 % chunks) ^ (offset // 128 % chunks)
        return self.padded(offset // self.swizzle * self.swizzle + chunk * 16 + offset % 16)

    def offset(self, at: Mapping[Any, Expr]) -> Expr:
        """The byte that holds the element at the given coordinates."""
        return self.placed(self.bits.index(BIT, at) // 8)
