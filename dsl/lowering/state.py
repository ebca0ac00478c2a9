"""The state of lowering one role: where the thread is, and what each value of the tile IR has become."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.core.dtypes import elements_a_word, register_type
from tilewright.core.index import TRUE, ZERO, Expr, Var, ceil_div, equal, maximum, minimum, narrow, wide
from tilewright.core.layouts import REG, Coordinates, Layout, take, volume
from tilewright.ir.launch import COMPUTE, SUBTILE_REGISTERS, Launch, Ring, Role, TmemAccumulator
from tilewright.ir.naming import place_name, ring_prefix, value_name
from tilewright.ir.ops import Constant, Grid, Store
from tilewright.ir.planned_ops import Await, Mma
from tilewright.ir.tensors import Plane
from tilewright.ir.thread import Span, TensorMap
from tilewright.ir.tile import Axis, Block, Op, Subscript, Value
from tilewright.lowering.tiles import Held, InShared, Subtile, Tile
from tilewright.lowering.writer import Writer
from tilewright.targets import Target

_MOST_ALIGNED = 2**12  # coordinates. No box or access needs more


@dataclass
class Place:
    """Where a thread is. `warp` has the bounds of the computing warps, which come first."""

    shared: Expr
    index: Expr
    lane: Expr
    warp: Expr
    block: Expr
    rank: Expr  # in the cluster
    listed: Var | None = None  # see `list_items`
    barriers: dict[Ring, tuple[Expr, Expr]] = field(default_factory=dict)  # the first slot's full and empty ones
    tensor_memory: Var = field(default_factory=lambda: Var("tensor_memory"))


class Cursor(NamedTuple):
    """A role's position in a ring."""

    stage: Var
    phase: Var


class Choice(NamedTuple):
    """Of a list's item."""

    position: Expr
    declare: Callable[[str, Expr], Var]  # where it was made
    made: dict[tuple[Expr, ...], Expr]  # by their options


@dataclass
class Thread:
    launch: Launch
    role: Role
    target: Target
    place: Place
    write: Writer
    computations: Mapping[type[Op], Callable[[Thread, Any, Subtile, list[Tile]], Tile]]
    maps: dict[object, TensorMap]  # shared by the roles
    tiles: dict[Value, Tile] = field(default_factory=dict)
    in_shared: dict[Value, InShared] = field(default_factory=dict)
    origins: dict[Axis, Expr] = field(default_factory=dict)
    iteration: dict[Axis, Expr] = field(default_factory=dict)
    slots: dict[Ring, Expr] = field(default_factory=dict)  # the address of a rotated loop's current one
    periods: dict[Axis, int] = field(default_factory=dict)  # where more than one tile's span: that of a cluster's
    picked: dict[Plane | Var, Choice] = field(default_factory=dict)
    cursors: dict[tuple[Ring, str], Cursor] = field(default_factory=dict)
    adds: dict[TmemAccumulator, Var] = field(default_factory=dict)  # 0 until a matmul has written them
    in_flight: dict[Op, Held] = field(default_factory=dict)  # the registers that a load passes through
    refills: dict[Block, list[Callable[[], None]]] = field(default_factory=dict)  # that a rotated loop has put off
    tables: dict[Plane, Var] = field(default_factory=dict)  # how many entries each has in this call
    turn: Var | None = None  # the phase for which its group waits before its next turn
    staging_buffer: Var | None = None  # which of the block's buffers its next store fills
    next_item: Var | None = None  # this block's, counted from the start of the next inner grid

    def __post_init__(self) -> None:
        self.definitions, self.users = self.role.body.definitions(), self.role.body.users()
        for wait in self.role.body.find(Await):  # which reads no register
            for value in wait.operands:
                self.users[value].remove(wait)
        self.parents: dict[Op | Value, Block] = {}
        for block in self.role.body.blocks():
            self.parents |= dict.fromkeys([*block.parameters, *block.ops], block)
        whole = self.launch.body
        self.grid_axes = {axis for grid in whole.find(Grid) for axis in grid.axes}
        self.most_stored_axes = max((len(op.accessed_axes) for op in whole.find(Store)), default=-1)
        self._makers = whole.definitions() | self.definitions  # with those of other roles
        self.has_mma = bool(whole.find(Mma))

    def name(self, value: Value) -> str:
        return value_name(value, self._makers)

    def offset(self, owner: Ring | Op) -> Expr:
        name = place_name(self.launch, owner, self._makers)
        return self.write.constant(name, self.launch.memory.shared[owner].start)

    def ring_constant(self, ring: Ring, name: str, value: int) -> Expr:
        return self.write.constant(ring_prefix(self.launch, ring) + name, value)

    def address(self, owner: Ring | Op) -> Expr:
        return self.place.shared + self.offset(owner)

    def origin(self, axis: Axis) -> Expr:
        if axis.parent:
            return self.origin(axis.parent) // axis.segment
        return ZERO if axis.whole else self.origins[axis]

    def first(self, entry: Subscript, extent: Expr) -> Expr:
        """The coordinate at which the current tile starts. One that is far out of range is brought nearer."""
        assert entry.axis
        first = self.origin(entry.axis) + (entry.offset or ZERO)
        if not entry.may_stray:
            return first
        step, exact = math.gcd(first.multiple, _MOST_ALIGNED), wide(self.origin(entry.axis)) + (entry.offset or ZERO)
        return narrow(minimum(maximum(exact, -math.lcm(step, entry.axis.size)), ceil_div(extent, step) * step))

    def own(self, layout: Layout) -> Coordinates:
        """What this thread adds to the coordinates of its registers."""
        return layout.coordinates(lane=self.place.lane, warp=self.place.warp, cta=self.place.rank)

    def scalar(self, value: Value) -> Expr:
        return self.tiles[value].element({})

    def iterations(self, axis: Axis, blocks: int, name: Var | None = None) -> tuple[Expr, Expr]:
        """The range of this block's iterations, where that many share a loop."""
        count = ceil_div(axis.stop - axis.start, axis.size)
        count = self.write.declare(name, count) if name else self.write.let(f"{axis}_iterations", count)
        rank = self.place.rank if blocks > 1 else ZERO
        return count * rank // blocks, count * (rank + 1) // blocks

    def consuming(self, ring: Ring) -> list[str]:
        return [side for side in ring.consumers if side in self.role.sides]

    def as_multiplier(self) -> AbstractContextManager[None]:
        """What only the warp that issues matmuls does."""
        return self.write.when(equal(self.place.warp, 0) if COMPUTE in self.role.sides else TRUE)

    def refill(self, block: Block) -> None:
        """Issues the copies of this iteration that have been put off."""
        for request in self.refills.pop(block, ()):
            request()

    def sync(self) -> None:
        """The computing warps meet."""
        threads = self.launch.warps * self.target.lanes
        if threads == self.launch.threads:
            self.write.do("sync_block")
        else:
            self.write.do("sync_warps", threads=threads)

    @contextmanager
    def subtiles(self, layout: Layout, count: int = SUBTILE_REGISTERS) -> Iterator[Subtile]:
        """An unrolled loop over a layout's registers, at most `count` at a time."""
        count = volume(take(layout.of(REG), count)[0])
        with self.write.unrolled(layout.registers // count, "subtile") as number:
            yield Subtile.cut(layout, count, number)

    def evaluate(self, values: list[Value], subtile: Subtile) -> list[Tile]:
        """The values on one subtile. Those that are fused are computed now, once each."""
        found: dict[Value, Tile] = {}

        def visit(value: Value) -> Tile:
            if value in self.tiles or value in found:
                return self.tiles.get(value) or found[value]
            op, own = self.definitions[value], subtile.of(value)
            tile = self.compute(op, own, [visit(x) for x in op.operands if not x.is_shared])
            is_reused = len(self.users[value]) > 1 or own.count < subtile.count
            if (value.name or is_reused) and not isinstance(tile, Held):
                with self.write.at(op.location):
                    tile = self.hold(tile, own, self.name(value))
            found[value] = tile
            return tile

        return [visit(value) for value in values]

    def compute(self, op: Op, subtile: Subtile, operands: list[Tile]) -> Tile:
        with self.write.at(op.location):
            return self.computations[type(op)](self, op, subtile, operands)

    def registers(self, value: Value | Tile, layout: Layout, name: str, initial: Expr | None = None) -> Held:
        """New registers for a tile."""
        per_word = volume(take(layout.of(REG), elements_a_word(value.dtype))[0])
        array = self.write.array(name, register_type(value.dtype), layout.registers // per_word, initial)
        return Held(value.dtype, array, layout, per_word)

    def fill(self, held: Held, tile: Tile, subtile: Subtile) -> None:
        """Copies a subtile, which starts with whole words of `held`."""
        with self.write.unrolled(subtile.count // held.per_word) as i:
            places = [subtile.at(i * held.per_word + e) for e in range(held.per_word)]
            self.write.assign(held.array[held.layout.index(REG, places[0]) // held.per_word], tile.word(places))

    def hold(self, tile: Tile, subtile: Subtile, name: str) -> Held:
        held = self.registers(tile, subtile.layout, name)
        self.fill(held, tile, subtile)
        return held

    def arrange(self, tile: Tile, subtile: Subtile, per_word: int, name: str) -> Callable[[Expr, int], Span]:
        """Puts a subtile in consecutive registers in its own order, unless it is. Returns spans of its words."""
        if isinstance(tile, Held) and tile.per_word == per_word:
            leading = take(tile.layout.of(REG), subtile.count)[0]
            if Layout(leading) == Layout(subtile.layout.of(REG)):
                array, first = tile.array, tile.layout.index(REG, subtile.start) // per_word
                return lambda start, count: array.span(first + start, count)
        array = self.write.array(name, register_type(tile.dtype), subtile.count // per_word)
        self.fill(Held(tile.dtype, array, subtile.layout, per_word), tile, subtile)
        return array.span

    def take_over(self, value: Value, user: Op, layout: Layout, name: str) -> Held:
        """Registers that hold `value` and that `user` may overwrite: its own, if nothing else will read them."""
        tile, home = self.tiles[value], self.parents[self.definitions.get(value, value)]
        is_last_use = self.users[value] == [user] and self.parents[user] is home
        if is_last_use and isinstance(tile, Held) and tile.layout == layout:
            return tile
        if (op := self.definitions.get(value)) and isinstance(op, Constant) and value.dtype.bits >= 32:
            with self.write.at(op.location):
                return self.registers(value, layout, name, tile.element({}))
        return self.hold(tile, Subtile(layout), name)
