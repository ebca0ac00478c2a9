"""Tensor arguments as a kernel sees them: indexing one loads a tile, and assigning to an index stores one."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NoReturn, TypeGuard

import torch

from tilewright.core import index
from tilewright.core.dtypes import BF16, F16, F32, I32, I64
from tilewright.core.errors import ArgumentError
from tilewright.core.formats import TORCH_DTYPES
from tilewright.core.index import Var
from tilewright.ir import tensors as ir
from tilewright.ir.ops import Load, Pick, Scalar, Store, is_map
from tilewright.ir.tensors import MAX_EXTENT
from tilewright.ir.tile import Axis, Subscript, Value
from tilewright.language import tiles
from tilewright.language.dims import (
    Dim,
    Dims,
    Edge,
    axes_of,
    broadcast,
    distinct,
    inside_edge,
    length_of,
    mismatch,
    same,
    spell,
    spread,
)
from tilewright.language.recorder import ListItem, build, current, refusal, refuse
from tilewright.language.scaled_access import ScaledAccess
from tilewright.language.specialise import TensorClass, common_class, declare
from tilewright.language.tiles import Flag, Size, Tile, apply, as_value, dims_of, promoted
from tilewright.language.values import bounds, whole_axes
from tilewright.language.variables import Chunk, TileVariable, bind_scalar

_Index = tuple[tuple[Subscript, ...], list[Value]]  # subscripts, and the positions for those with no axis


class Shape(tuple[Size, ...]):
    """A tensor's extents. Asking for one that it lacks is the caller's fault, so the error names the argument."""

    label: str

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int) and not -len(self) <= key < len(self):
            self.refuse_rank(f"reads {self.label}.shape[{key}]")
        return super().__getitem__(key)

    def refuse_rank(self, use: str, advice: str = "Pass") -> NoReturn:
        fact = f"Argument {self.label} has {len(self)} dimensions, but the kernel {use}."
        refuse(fact, f"{advice} a tensor of the rank that the kernel expects.", ArgumentError)


class Tensor:
    """A kernel's view of a `torch.Tensor` or a `tw.Scaled`, and the annotation for one."""

    def __init__(self, tensor: ir.Tensor, known: TensorClass, label: str) -> None:
        self._tensor, self._known, self._label = tensor, known, label
        current().labels |= {extent: f"{label}.shape[{d}]" for d, extent in enumerate(tensor.shape)}

    @property
    def shape(self) -> Shape:
        shape = Shape(map(Size, self._tensor.shape))
        shape.label = self._label
        return shape

    @property
    def dtype(self) -> torch.dtype:
        """That of its elements: fp32 for a `tw.Scaled`."""
        return torch.float32 if self._tensor.scales else TORCH_DTYPES[self._tensor.data.dtype]

    @property
    def at(self) -> Merges:
        """`at[index].add(tile)`, `.min(tile)` and `.max(tile)` merge into memory, in any order."""
        return Merges(self)

    def __getitem__(self, key: Any) -> Tile:
        if interleaved := self._interleaved(key := self._spelled_out(key)):
            return self[interleaved[0]][interleaved[1]]
        subscripts, positions, dims = self._index(key)
        dtype, axes = self._tensor.data.dtype, axes_of(dims)
        _pin_page_sizes(positions)
        if self._tensor.scales:
            value, operand = self._access(subscripts, positions).load(axes)
            tile = Tile(value, dims)
            tile._operand = operand
        else:
            load = Load(self._tensor, subscripts, self._tensor.data)
            tile = tiles.from_memory(build().add(load, positions, Value(dtype, axes)), dims)
        is_moved = any(isinstance(entry, Chunk) and entry._offset is not None for entry in _entries(key))
        tile._zero_past_edge = not (is_moved or self._tensor.amax or any(position.axes for position in positions))
        sliced = {subscript.axis for subscript, entry in zip(subscripts, key, strict=True) if _is_slice(entry)}
        for at in (at for at, dim in enumerate(dims) if dim.axis in sliced and length_of(dim.axis) == 1):
            tile = tile._moved(whole_axes.stretching(tile._shaped(), at))
        return tile

    def __setitem__(self, key: Any, tile: Tile | float) -> None:
        self._store(key, tile, None)

    def __iter__(self) -> NoReturn:
        refuse(f"Argument {self._label} is a tensor, which can't be iterated over.", "Use tw.loop, or pass a list.")

    def __bool__(self) -> NoReturn:  # noqa: PLE0304
        refuse(f"Argument {self._label} is a tensor, which is neither true nor false.", "Test `is not None`.")

    def _refuse_whole(self, *other: object, **options: object) -> NoReturn:
        remedy = f"Load a tile of it, as in {self._label}[m, n], or take an extent from {self._label}.shape."
        refuse(f"Argument {self._label} is a whole tensor, and a kernel computes on tiles.", remedy)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse_whole
    __matmul__ = __rmatmul__ = __pow__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_whole
    __len__ = __eq__ = __ne__ = __contains__ = __array__ = _refuse_whole
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<tensor {self._label}>"

    def _store(self, key: Any, tile: object, merge: str | None) -> None:
        dtype, label = self._tensor.data.dtype, self._label
        if not any(scope.kind == "grid" for scope in current().scopes):
            refuse(f"This stores to {label} outside the grid.", "Move it into the tw.grid loop.")
        if merge and (self._tensor.scales or dtype not in (F32, F16, BF16, I32, I64)):
            kind = "a tw.Scaled" if self._tensor.scales else self.dtype
            refuse(
                f"Argument {label} is {kind}.",
                f".at[].{merge} needs fp32, fp16, bf16, int32 or int64 memory.",
                ArgumentError,
            )
        if self._known.data.repeats or (self._known.scales and self._known.scales.repeats):
            fact = f"Argument {label} has a stride of zero, so several of its elements are one."
            refuse(fact, "Store to a tensor that isn't expanded.", ArgumentError)
        subscripts, positions, dims = self._index(key := self._spelled_out(key))
        own = dims_of(tile)
        padded = (Dim(),) * (len(own) - len(dims)) + dims
        for (have, _), (want, _) in zip(reversed(own), reversed(padded), strict=False):
            if have and not same(have, want):
                mismatch(f"A tile of {spell(own)} can't be stored to {label}{spell(dims)}.", have, want)
        edged = broadcast(padded, own)[len(padded) - len(dims) :]
        added = tile._value if merge == "add" and isinstance(tile, Tile) else None
        masks = [*bounds.store_masks(axes_of(dims), added)]
        masks = [functools.reduce(functools.partial(build().map, "and"), masks)] if masks else []
        if self._tensor.scales:
            whole = Tile(spread(as_value(tile, F32, padded), dims), edged)
            value = tiles.fill_past_edge(whole, axes_of([*filter(_chunk_edges, edged)]), 0)._value
            self._access(*self._clipped(key, subscripts, positions, edged, masks)).store(value)
        else:
            value = build().cast(tiles.as_stored(tile, dtype, padded), dtype)
            subscripts, positions = self._clipped(key, subscripts, positions, edged, [])
            store = Store(self._tensor, subscripts, self._tensor.data, merge, bool(masks))
            build().effect(store, [value, *positions, *masks])

    def _clipped(
        self, key: Any, subscripts: tuple[Subscript, ...], positions: list[Value], dims: Dims, masks: list[Value]
    ) -> _Index:
        """A store's index, which scatters to nowhere outside `masks`, or past a chunk's edge inside the tensor."""
        edges = {dim.axis: _chunk_edges(dim) for dim in dims}
        remaining, kept, scattered = iter(positions), [], []
        masked = 0 if self._known.axis else len(subscripts) - 1  # any dimension but that of the blocks
        for d, (entry, given) in enumerate(zip(subscripts, _entries(key), strict=True)):
            known = given._edges if isinstance(given, Chunk) and given._offset is None else ()
            position, offset = None if entry.axis else next(remaining), entry.offset or index.ZERO
            axes = [entry.axis] if entry.axis else position.axes if position else ()
            own = [inside_edge(axis, x, ()) for axis in axes for x in edges.get(axis, ()) if x not in known]
            if own and entry.axis and self._tensor.scales and d == self._known.axis:
                fact = f"Argument {self._label} has blocks along dimension {d}, where this tile may lack elements."
                refuse(fact, "A slice or a cat has moved a short chunk's edge. Quantize along another dimension.")
            for mask in filter(None, [*own, *masks * (d == masked)]):
                position = position or build().map("add", build().index(axes[0]), build().scalar(offset))
                position = build().map("select", mask, position, as_value(-1, position.dtype))
            kept.append(Subscript(None) if position else entry)
            scattered += [position] if position else []
        return tuple(kept), scattered

    def _spelled_out(self, key: Any) -> tuple[Any, ...]:
        """With a colon for each dimension that `...` stands for."""
        entries = _entries(key)
        for at in [at for at, entry in enumerate(entries) if entry is Ellipsis][:1]:
            entries[at : at + 1] = [slice(None)] * (len(self._tensor.shape) - len(entries) + 1)
        return tuple(entries)

    def _interleaved(self, key: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
        """Where a load takes every second or fourth of the neighbours in memory: all of them, and the slice of that."""
        entries, d = _entries(key), self._tensor.data.contiguous
        if d is None or len(entries) != len(self._tensor.shape) or not _is_slice(entries[d]):
            return None
        positions = self._slice(d, entries[d])
        are_slices = all(isinstance(x, slice) for x in entries[d + 1 :])
        if positions.step not in (2, 4) or len(positions) < 2 or not are_slices:
            return None
        first = positions.start // positions.step * positions.step
        entries[d] = range(first, first + len(positions) * positions.step)
        own = slice(positions.start - first, None, positions.step)
        return tuple(entries), (..., own, *[slice(None)] * (len(entries) - d - 1))

    def _slice(self, d: int, entry: slice) -> range:
        recorder, extent, key = current(), self._tensor.shape[d], tiles.pinned_slice(entry)
        positions, needed = whole_axes.resolved(key, lambda: recorder.pin(extent))
        fact = f"{self._label}.shape[{d}] is {{}}, and the slice {whole_axes.spell_slice(key)} passes its end."
        remedy, length = "Leave the stop out, or pass a larger tensor.", recorder.values.get(extent, needed)
        if length < needed:  # before its shape leads to another error
            refuse(fact.replace("{}", str(length)), remedy, ArgumentError)
        recorder.require(index.less(needed - 1, extent), fact, remedy, extent)
        return positions

    def _access(self, subscripts: tuple[Subscript, ...], positions: list[Value]) -> ScaledAccess:
        assert self._known.format
        return ScaledAccess(self._tensor, self._label, self._known.format, self._known.axis, subscripts, positions)

    def _index(self, key: Any) -> tuple[tuple[Subscript, ...], list[Value], Dims]:
        entries = _entries(key)
        if len(entries) != len(self._tensor.shape):
            self.shape.refuse_rank(f"indexes it with {len(entries)}", "Give the index one entry for each, or pass")
        gathers = [entry for entry in entries if dims_of(entry)]
        # Integer tiles of one dimension each gather along their own axis. Others broadcast together first.
        joint = broadcast(*map(dims_of, gathers)) if any(len(dims_of(entry)) > 1 for entry in gathers) else None
        gathered = axes_of(joint or [dim for entry in gathers for dim in dims_of(entry)])
        if not joint and any(x._counts and gathered.count(x._dims[0].axis) > 1 for x in gathers):
            fact = f"Two indices of {self._label} have as many positions, so they could mean a block or its diagonal."
            refuse(fact, "Write x[rows[:, None], columns[None, :]] for the block, and [None, :] on both for the pairs.")
        subscripts: list[Subscript] = []
        positions: list[Value] = []
        dims: list[Dim] = []
        for d, entry in enumerate(entries):
            taken, entry = [*gathered, *axes_of(dims)], self._slice(d, entry) if _is_slice(entry) else entry
            if isinstance(entry, range):
                own: Dims = (Dim(whole := current().whole(len(entry), taken)),)
                subscripts.append(Subscript(whole, index.expr(entry.start)) if entry.step == 1 else Subscript(None))
                if entry.step != 1:
                    positions.append((Tile(build().index(whole), own) * entry.step + entry.start)._value)
            elif counted := _counted_axis(entry, gathers, joint):
                own, first = joint or entry._dims, tiles.as_size(entry._first)
                shift = current().guard(first) if first is not None else bind_scalar("first", entry._first, -MAX_EXTENT)
                subscripts.append(Subscript(counted, shift))
            elif isinstance(entry, TileVariable) or tiles.is_colon(entry):
                subscripts.append(self._subscript(d, entry, taken))
                edges = entry._dim_edges if isinstance(entry, Chunk) else ()
                own = tuple(Dim(axis, edges) for axis in [subscripts[-1].axis] if axis and not axis.each)
            else:
                position = self._position(d, entry)
                own = joint if joint and position._dims else position._dims
                subscripts.append(Subscript(None))
                positions.append(as_value(position, promoted(position._dtype, I32), own))
            dims += [dim for dim in own if dim.axis and dim.axis not in axes_of(dims)]
        distinct([Dim(entry.axis) for entry in subscripts if entry.axis and not entry.axis.each])
        return tuple(subscripts), positions, tuple(dims)

    def _subscript(self, d: int, entry: object, taken: Sequence[Any]) -> Subscript:
        recorder, extent = current(), self._tensor.shape[d]
        if not isinstance(entry, TileVariable):
            return Subscript(recorder.whole(recorder.pin(extent), taken))
        axis = entry._live_axis
        if entry._offset is None:
            own = entry._extent if isinstance(entry, Chunk) and entry._extent else axis.extent
            fact = f"{self._label}.shape[{d}] is {{}}, but {entry._name} runs over {_extent_phrase(own)}."
            remedy = f"Make the extents equal, or index a longer axis with {entry._name}.offset(0)."
            recorder.require(index.equal(extent, own), fact, remedy, extent, own)
        if isinstance(entry, Chunk):
            return Subscript(recorder.whole(axis.size, taken), entry._start + (entry._offset or 0))
        return Subscript(axis, entry._offset)

    def _position(self, d: int, entry: object) -> Tile:
        if isinstance(entry, Integral) and not isinstance(entry, bool):
            extent, number = self._tensor.shape[d], int(entry)
            fact = f"{self._label}.shape[{d}] is {{}}, so it has no index {number}."
            current().require(index.less(max(number, ~number), extent), fact, "Pass a larger tensor.", extent)
            return Tile(build().scalar(extent + number) if number < 0 else as_value(number, I32))
        if not isinstance(entry, Tile) or not _is_integer(entry):
            remedy = "Use a tile variable, which .offset(shift) moves, a slice, an integer or an integer tile."
            refuse(f"{entry!r} can't index dimension {d} of {self._label}.", remedy)
        return tiles.fill_past_edge(entry, axes_of(entry._dims), -1)


def _entries(key: Any) -> list[Any]:
    return list(key) if isinstance(key, tuple) else [key]


def _pin_page_sizes(positions: list[Value]) -> None:
    """Where rows are found by `table[j.index // size]`, the size becomes a constant, so that a page can be one copy."""
    recorder = current()
    for load in (op for x in positions if x.axes for op in recorder.sources(x) if isinstance(op, Load)):
        for op in (op for x in load.positions if x.axes for op in recorder.sources(x) if is_map(op, "floordiv")):
            size, _ = recorder.find(op.operands[1])
            var = size.expr if isinstance(size, Scalar) else None
            if op.result.axes and isinstance(var, Var) and var in recorder.values:
                recorder.constants[var] = recorder.values[var]


def _counted_axis(entry: object, gathers: list[Tile], joint: Dims | None) -> Axis | None:
    """The axis of an index that is `tw.arange` plus a scalar, if no other index runs along it."""
    if not isinstance(entry, Tile) or entry._first is None:
        return None
    at = next(at for at in range(-len(entry._dims), 0) if entry._dims[at].axis)
    if joint is None:
        return entry._dims[at].axis
    return joint[at].axis if sum(len(x._dims) >= -at and bool(x._dims[at].axis) for x in gathers) == 1 else None


def _is_slice(entry: object) -> TypeGuard[slice]:
    return isinstance(entry, slice) and not tiles.is_colon(entry)


def _is_integer(tile: Tile) -> bool:
    return tile._dtype in (I32, I64) or isinstance(tile, Flag)


def _chunk_edges(dim: Dim) -> list[Edge]:
    return [edge for edge in dim.edges if edge.length and not edge.segments]


def _extent_phrase(extent: index.Expr) -> str:
    return "{}" if index.known(extent) is not None else f"{current().spell(extent)}, which is {{}}"


class Merges:
    def __init__(self, tensor: Tensor, key: Any = ()) -> None:
        self._tensor, self._key = tensor, key

    def __getitem__(self, key: Any) -> Merges:
        return Merges(self._tensor, key)

    __setitem__ = __iadd__ = refusal(".at[] can't be assigned to.", "Write y.at[m, n].add(tile).")

    def add(self, tile: Tile | float) -> None:
        self._tensor._store(self._key, tile, "add")

    def min(self, tile: Tile | float) -> None:
        self._tensor._store(self._key, tile, "min")

    def max(self, tile: Tile | float) -> None:
        self._tensor._store(self._key, tile, "max")


class TensorList:
    """A list argument. Its length is a compile-time constant, and a run-time scalar may choose an item."""

    def __init__(self, name: str, items: list[Tensor]) -> None:
        self._name, self._items = name, items
        self._picked: dict[Value, Tensor] = {}

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> NoReturn:
        refuse(f"Argument {self._name} is a list of tensors, which can't be compared.", "Test its len().")

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._items)

    def __getitem__(self, key: Any) -> Any:
        name, count = self._name, len(self._items)
        if isinstance(key, slice):
            return TensorList(name, self._items[key])
        if not count or (isinstance(key, Integral) and not -count <= int(key) < count):
            refuse(f"Argument {name} has {count} items, too few for this index.", "Pass a longer list.", ArgumentError)
        if isinstance(key, Integral):
            return self._items[int(key)]
        if not isinstance(key, Tile) or key._dims or not _is_integer(key):
            refuse(f"Argument {name} is a list, which {key!r} can't index.", "Choose an item with an integer scalar.")
        selector, exact = as_value(key, promoted(key._dtype, I32)), False
        if isinstance(key, TileVariable) and key._offset is None:
            extent, exact = key._axis.extent, True
            fact = f"Argument {name} has {count} items, but {key._axis} runs over {_extent_phrase(extent)}."
            current().require(index.equal(extent, count), fact, "Pass lists of equal length.", extent)
        if selector not in self._picked:
            self._picked[selector] = self._pick(selector, exact)
        return self._picked[selector]

    def _pick(self, selector: Value, exact: bool) -> Tensor:
        recorder, items = current(), [item._tensor for item in self._items]
        known = common_class([item._known for item in self._items])
        tensor, _ = declare(self._name, known, items[0].storage, recorder.number_storage, items)
        home = next(x for x in recorder.scopes if selector in x.block.parameters or selector in x.block.definitions())
        with recorder.inside(home):
            position = Tile(selector)
            if not exact:
                position = apply("min", apply("max", position, 0), len(items) - 1)
            for picked in filter(None, (tensor, tensor.amax, tensor.seed)):
                build().effect(Pick(picked), [as_value(position, I32)])
        # Lists of different lengths clamp one selector differently, so their positions aren't the same.
        label = f"{self._name}[{selector.name or 'i'}]"
        pick = ListItem((selector, len(items)), tensor, label, tuple(item._label for item in self._items))
        recorder.picks |= dict.fromkeys(tensor.shape, pick)
        return Tensor(tensor, known, label)
