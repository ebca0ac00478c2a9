"""A tile as one thread sees it: a way from coordinates to an expression.

The coordinates here are what the registers contribute, without the thread's own share. They are all that is needed to
match the elements of two tiles that the same threads hold, whatever their register orders, axes or subtiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tilewright.core.dtypes import F32, I32, U8, DType
from tilewright.core.index import ZERO, Call, Expr, call, divides, expr
from tilewright.core.layouts import REG, Coordinates, Layout, SharedLayout, packed, take, volume
from tilewright.ir.thread import Array
from tilewright.ir.tile import Axis, Value


def moved(*parts: Coordinates) -> Coordinates:
    """The sum of coordinates."""
    total: Coordinates = {}
    for part in parts:
        total |= {axis: total.get(axis, ZERO) + step for axis, step in part.items()}
    return total


def plain(value: Expr) -> Expr:
    """An author's integer for the index algebra, which sees through no conversion, even to the same type."""
    is_typed = isinstance(value, Call) and value.function == "to_i32" and value.args[0].type == I32
    return value.args[0] if is_typed else value


@dataclass(frozen=True)
class Subtile:
    """Some of a thread's elements: those of `layout`, moved to `start`."""

    layout: Layout
    start: Coordinates = field(default_factory=dict)

    @classmethod
    def cut(cls, layout: Layout, count: int, number: Expr) -> Subtile:
        """The `count` registers with that number."""
        inside, outside = take(layout.of(REG), count)
        assert volume(inside) == count
        return cls(layout.with_registers(inside), Layout(packed(outside)).coordinates(reg=number))

    @property
    def count(self) -> int:
        return self.layout.registers

    def at(self, register: Expr | int) -> Coordinates:
        return moved(self.start, self.layout.coordinates(reg=register))

    def of(self, value: Value) -> Subtile:
        """The elements of `value` that these need: one for those that are known to be equal."""
        return Subtile(self.layout.project(value.axes).coarsen(value.constancy), self.start)


class Tile:
    dtype: DType

    def element(self, at: Coordinates) -> Expr:
        """The element there. A narrow one is in the low bits of a word, whose others may hold anything."""
        raise NotImplementedError

    def word(self, places: list[Coordinates]) -> Expr:
        """Those elements in one register."""
        if len(places) == 1:
            return self.element(places[0])
        bits = self.dtype.bits
        fields = [call("and", I32, self.element(at), 2**bits - 1) for at in places]
        shifted = [call("shl", I32, x, bits * i) if i else x for i, x in enumerate(fields)]
        return reduce(lambda x, y: call("or", I32, x, y), shifted)


@dataclass
class Lazy(Tile):
    """Computed where it is used."""

    dtype: DType
    compute: Callable[[Coordinates], Expr]

    def element(self, at: Coordinates) -> Expr:
        return self.compute(at)


@dataclass
class Rounded(Tile):
    """An f32 tile as a narrower one. Rounding takes several elements at once, so it waits to be told which."""

    dtype: DType
    source: Tile

    def element(self, at: Coordinates) -> Expr:
        return self.word([at])

    def word(self, places: list[Coordinates]) -> Expr:
        if (spare := (8 if self.dtype.bits == 4 else 2) - len(places)) >= 0:
            return call(f"pack_{self.dtype}", I32, *map(self.source.element, places), *[0.0] * spare)
        half = len(places) // 2
        upper = call("shl", I32, self.word(places[half:]), half * self.dtype.bits)
        return call("add", I32, self.word(places[:half]), upper)  # one instruction, where `or` takes two


@dataclass
class Dithered(Tile):
    """The bits of an f32 tile, rounded to FP4 with a byte of noise each: as codes, or as their values in f32."""

    dtype: DType
    source: Tile
    noise: Tile

    def element(self, at: Coordinates) -> Expr:
        return call("widen_e2m1", F32, self._codes([at])) if self.dtype == F32 else self._codes([at])

    def word(self, places: list[Coordinates]) -> Expr:
        return super().word(places) if self.dtype == F32 else self._codes(places)

    def _codes(self, places: list[Coordinates]) -> Expr:
        noise = [Lazy(U8, self.noise.element).word(four) if four else ZERO for four in (places[:4], places[4:])]
        return call("dither_e2m1", I32, *map(self.source.element, places), *[ZERO] * (8 - len(places)), *noise)


@dataclass
class Held(Tile):
    """In registers, in the order of `layout`, with `per_word` elements in each."""

    dtype: DType
    array: Array
    layout: Layout
    per_word: int = 1

    def element(self, at: Coordinates) -> Expr:
        index = self.layout.index(REG, at)
        word, shift = self.array[index // self.per_word], index % self.per_word * self.dtype.bits
        return word if shift == ZERO else call("shr", I32, word, shift)

    def word(self, places: list[Coordinates]) -> Expr:
        first, *rest = (self.layout.index(REG, at) for at in places)
        in_order = all(index - first == expr(i) for i, index in enumerate(rest, 1))
        if in_order and divides(len(places), first) and self.per_word % len(places) == 0:
            return self.element(places[0])
        words, position = [self.array[index // self.per_word] for index in (first, *rest)], first % self.per_word
        is_column = all(index % self.per_word == position for index in rest)
        if is_column and len(places) == self.per_word == 32 // self.dtype.bits and self.per_word in (2, 4):
            return _column(words, position)
        return super().word(places)


def _column(words: Sequence[Expr], position: Expr) -> Expr:
    """The elements at one position of each word. Neighbouring columns of bytes share all but their last step."""
    if len(words) == 4:
        words = [call("pick_bytes", I32, *pair, position // 2 * 0x2222 + 0x5140) for pair in (words[:2], words[2:])]
    return call("pick_bytes", I32, *words, position % 2 * 0x2222 + 0x5410)


@dataclass
class InShared:
    """In shared memory at `address`, as the subtile of a window that starts at `shift`."""

    address: Expr
    layout: SharedLayout
    shift: Coordinates = field(default_factory=dict)
    constancy: dict[Axis, int] = field(default_factory=dict)
