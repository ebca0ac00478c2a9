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
from tests.fuzz.oracle.quantize import round_trip
from tests.fuzz.oracle.ranges import Span
from tests.fuzz.oracle.tiles import BOOL, F32, I32, Tile, lift
from tests.support import quantizing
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

    def places(self, index):
        """Each entry has an axis of its own. A negative Python int is out of range, as a run-time position is."""
        found = []
        for entry, extent in zip(index if isinstance(index, tuple) else (index,), self.shape, strict=True):
            entry = Span(0, extent) if isinstance(entry, slice) else entry
            at = (entry.index if isinstance(entry, Span) else lift(entry)).bounds.low
            at = np.where((at >= 0) & (at < extent), at, extent)
            found = [*(earlier[..., None] if at.ndim else earlier for earlier in found), at]
        return np.asarray(self._places[tuple(found)])

    def __getitem__(self, index):
        dtype = I32 if self.dtype in (torch.int8, torch.uint8) else self.dtype
        return Tile(self.cells.read(self.places(index)), dtype, self.is_fp8)

    def __setitem__(self, index, tile):
        self.cells.write(self.places(index), lift(tile).to(self.dtype).bounds)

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
        values = exactly(quantizing.values(tensor).numpy())
        slack = 0 if is_exact else floats.FUNCTION_ERROR * values.size
        cells = Cells(between(values.low - slack, values.high + slack, values.special))
        super().__init__(cells, np.arange(math.prod(tensor.shape)).reshape(tensor.shape), F32)
        self.is_fp8 = is_fp8(self._form)

    @staticmethod
    def _parts(tensor):
        """The bits of its codes, its scales and their padding."""
        return [part.view(f"u{part.itemsize}").copy() for part in quantizing.unpack(tensor)]

    def __setitem__(self, index, tile):
        """The index takes whole blocks, and has an axis for each of the last two dimensions."""
        places, axis = self.places(index), self._axis - len(self.shape)
        x = lift(tile).to(F32).bounds.map(lambda part: np.broadcast_to(part, places.shape).swapaxes(axis, -1))
        self.cells.write(places.swapaxes(axis, -1), round_trip(x, self._form, **self._options))

    def check(self, name, tensor):
        self._check_stored(name, quantizing.values(tensor).double().numpy())
        blocks = self.written.swapaxes(self._axis, -1)[..., :: self._form.block[0], :: self._form.block[1]]
        for now, before, written in zip(
            self._parts(tensor), self._before, (self.written, blocks.swapaxes(self._axis, -1), False)
        ):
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
        memory, places = self.memory, self.memory.places(self.index)
        new = lift(tile).to(memory.dtype).bounds.map(lambda part: np.broadcast_to(part, places.shape)[places >= 0])
        order = np.argsort(places := places[places >= 0], kind="stable")
        cells, starts, rows = np.unique(places[order], return_index=True, return_inverse=True)
        columns = np.arange(len(order)) - starts[rows] + 1
        table = memory.cells.read(cells).map(lambda part: part[:, None].repeat(columns.max(initial=0) + 1, 1))
        for part, values in zip(table, new):
            if reduction == "sum":
                part[:, 1:] = 0
            part[rows, columns] = values[order]
        memory.cells.write(cells, getattr(Tile(table, memory.dtype), reduction)(1).bounds)

    add = functools.partialmethod(_merge, "sum")
    max = functools.partialmethod(_merge, "max")
