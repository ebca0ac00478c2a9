"""Tensors as the oracle holds them, and their comparison with what a call has left.

A plain tensor's elements are cells of its storage. So views that overlap share cells, and a write to a gap shows.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from tests.fuzz.oracle import floats
from tests.fuzz.oracle.bounds import between, exactly
from tests.fuzz.oracle.quantize import decode, round_trip, unpack
from tests.fuzz.oracle.ranges import Span
from tests.fuzz.oracle.tiles import BOOL, F32, I64, Tile, lift, loaded_as
from tests.support.calls import is_fp8
from tests.support.devices import bits
from tests.support.operands import is_untouched_around

NOWHERE = -1  # the last cell: it holds zero, and every position out of range leads to it


def _storage(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).view(tensor.dtype)


def _numbers(tensor):
    """A bool is its byte."""
    return (tensor.double() if tensor.is_floating_point() else bits(tensor) if tensor.dtype == BOOL else tensor).numpy()


class Cells:
    def __init__(self, values, before=None):
        self.values = values.map(lambda part: np.append(part, part.dtype.type(0)))
        self.written, self.before = np.zeros(len(self.values.low), bool), before

    @classmethod
    def under(cls, tensor):
        numbers = _numbers(storage := _storage(tensor))
        return cls(exactly(numbers != 0 if tensor.dtype == BOOL else numbers), bits(storage).numpy().copy())

    def read(self, places):
        return self.values.map(lambda part: part[places])

    def count_terms(self, places, counts, sizes):
        """How much more error these sums may have, in roundings of 1. Each term may round the sum of them all.

        A row of `sizes` is that of the cell's own value, and then those of its new terms.
        """
        count, size = self._terms[:, places]
        now = count + counts, np.where(count, size, sizes[:, 0]) + sizes[:, 1:].sum(1)
        self._terms[:, places] = now
        return now[0] * now[1] - count * size

    @functools.cached_property
    def _terms(self):
        return np.zeros((2, len(self.written)))

    def write(self, places, values):
        self.written[places] = True
        for part, new in zip(self.values, values):
            part[places] = new
            part[NOWHERE] = 0


class Memory:
    def __init__(self, cells, places, dtype):
        self.cells, self.shape, self.dtype = cells, places.shape, dtype
        self.is_fp8, self.at = is_fp8(dtype), _Merger(self)
        self._own, self._places = places, np.pad(places, (0, 1), constant_values=NOWHERE)

    @classmethod
    def of(cls, tensor, cells):
        steps = (stride * positions for stride, positions in zip(tensor.stride(), np.indices(tensor.shape)))
        return cls(cells, sum(steps, tensor.storage_offset()), tensor.dtype)

    @property
    def contents(self):
        return self.cells.read(self._own)

    @property
    def written(self):
        return self.cells.written[self._own]

    def locate(self, index):
        """A tile of the cells that an index selects. Each entry has axes of its own.

        A negative Python int is out of range, as a run-time position is.
        """
        found, spans, inside = [], (), np.True_
        for entry, extent in zip(index if isinstance(index, tuple) else (index,), self.shape, strict=True):
            entry = np.arange(extent)[entry] if isinstance(entry, slice) else entry
            entry = entry.index if isinstance(entry, Span) else lift(entry)
            at, added = entry.numbers, (..., *[None] * len(entry.shape))
            at = np.where((at >= 0) & (at < extent) & entry.inside, at, extent)
            found, spans = [*(earlier[added] for earlier in found), at], spans + entry.spans
            inside = np.asarray(inside[added] & entry.inside if inside.ndim else entry.inside)
        return Tile(exactly(self._places[tuple(found)]), I64, spans=spans, inside=inside)

    def places(self, index, tile):
        """Those that a store of `tile` reaches."""
        return np.where(lift(tile).inside, self.locate(index).bounds.low, NOWHERE)

    def __getitem__(self, index):
        at = self.locate(index)
        return replace(at, bounds=self.cells.read(at.bounds.low), dtype=loaded_as(self.dtype), is_fp8=self.is_fp8)

    def __setitem__(self, index, tile):
        self.cells.write(self.places(index, tile), lift(tile).to(self.dtype).bounds)

    def _check_stored(self, name, numbers):
        wrong = self.written & ~self.contents.holds(numbers)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            fact = f"{name}{list(at)} is {numbers[at]}, not {self.contents.map(lambda part: part[at])}"
            raise AssertionError(f"{fact}; {wrong.sum()} of {wrong.size} are wrong")

    def check(self, name, tensor):
        self._check_stored(name, _numbers(tensor))
        stray = (bits(_storage(tensor)).numpy() != self.cells.before) & ~self.cells.written[:NOWHERE]
        assert not stray.any(), f"{stray.sum()} elements in or around {name} have changed, which no store reaches"


class ScaledMemory(Memory):
    """Its cells are the values that its elements stand for."""

    def __init__(self, tensor):
        self._form, self._axis, self._before = tensor.format, tensor._axis, self._parts(tensor)
        self._options = {"amax": tensor._amax, "global_scale": tensor._global_scale}
        is_exact = self._form.scale != F32 and all(option is None for option in self._options.values())
        self._options["is_stochastic"] = tensor._seed is not None
        self._options["zeros"] = "each" if torch.is_tensor(tensor.zeros) else tensor.zeros or 0
        values = exactly(decode(tensor))
        slack = 0 if is_exact else floats.FUNCTION_ERROR * values.size
        cells = Cells(between(values.low - slack, values.high + slack, values.special))
        super().__init__(cells, np.arange(math.prod(tensor.shape)).reshape(tensor.shape), F32)
        self.is_fp8 = is_fp8(self._form)

    @staticmethod
    def _parts(tensor):
        """The bits of its codes, its scales, their padding and its zero points."""
        return [part.view(f"u{part.itemsize}").copy() for part in unpack(tensor)]

    def __setitem__(self, index, tile):
        """The index takes whole blocks, and has an axis for each of the last two dimensions."""
        places, axis = self.places(index, tile), self._axis - len(self.shape)
        x = replace(lift(tile).to(F32), inside=self.locate(index).inside).filled(0)
        x = x.map(lambda part: np.broadcast_to(part, places.shape).swapaxes(axis, -1))
        self.cells.write(places.swapaxes(axis, -1), round_trip(x, self._form, **self._options))

    def check(self, name, tensor):
        self._check_stored(name, decode(tensor))
        blocks = self.written.swapaxes(self._axis, -1)[..., :: self._form.block[0], :: self._form.block[1]]
        blocks = blocks.swapaxes(self._axis, -1)
        for now, before, written in zip(self._parts(tensor), self._before, (self.written, blocks, False, blocks)):
            assert ((now == before) | written).all(), f"codes or scales of {name} have changed, which no store reaches"
        assert is_untouched_around(tensor.data), f"memory around the codes of {name} has changed"
        assert is_untouched_around(tensor.scales), f"memory around the scales of {name} has changed"


@dataclass(frozen=True)
class _Merger:
    memory: Memory
    index: object = None

    def __getitem__(self, index):
        return replace(self, index=index)

    def _merge(self, reduction, tile):
        """Each cell's own value and all that is merged into it make a row, which is then reduced."""
        memory, places = self.memory, self.memory.places(self.index, tile)
        new = lift(tile).to(memory.dtype).bounds.map(lambda part: np.broadcast_to(part, places.shape)[places >= 0])
        order = np.argsort(places := places[places >= 0], kind="stable")
        cells, starts, rows = np.unique(places[order], return_index=True, return_inverse=True)
        columns = np.arange(len(order)) - starts[rows] + 1
        table = memory.cells.read(cells).map(lambda part: part[:, None].repeat(columns.max(initial=0) + 1, 1))
        for part, values in zip(table, new):
            if reduction == "sum":
                part[:, 1:] = 0
            part[rows, columns] = values[order]
        merged = getattr(Tile(table, memory.dtype), reduction)(1).bounds
        if reduction == "sum" and memory.dtype.itemsize == 2:
            slack = memory.cells.count_terms(cells, np.bincount(rows), table.size) * torch.finfo(memory.dtype).eps
            merged = floats.to_float(between(merged.low - slack, merged.high + slack, merged.special), memory.dtype)
        memory.cells.write(cells, merged)

    add = functools.partialmethod(_merge, "sum")
    min = functools.partialmethod(_merge, "min")
    max = functools.partialmethod(_merge, "max")
