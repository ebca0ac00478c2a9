"""A kernel's arguments as records, from which equal tensors can be made again. A number stands for itself."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tilewright as tw
from tests.support.devices import bits, to_device
from tests.support.operands import INTEGER_CODES, NIBBLES, as_view, operand, poisoned
from tests.support.quantizing import wild

MAGNITUDE_BITS = {  # of integers that aren't wild
    torch.int8: 7,
    torch.uint8: 8,
    torch.int16: 15,
    torch.uint16: 16,
    torch.int32: 31,
    torch.uint32: 32,
    torch.int64: 47,
}
EDGES = [
    sign * 2**power + step for sign in (1, -1) for power in (0, 7, 8, 15, 16, 24, 31, 32, 33, 62) for step in (-1, 0, 1)
]


def _integers(shape, dtype, random, is_wild):
    if dtype == torch.bool:  # any byte but zero is true
        return torch.from_numpy(random.integers(256, size=shape, dtype=np.uint8) * (random.random(shape) < 0.5))
    if not is_wild:
        top = 2 ** MAGNITUDE_BITS[dtype]
        return torch.from_numpy(random.integers(-top * dtype.is_signed, top, shape)).to(dtype)
    limits = torch.iinfo(dtype)
    edges = [edge for edge in (limits.min, limits.max, *EDGES) if limits.min <= edge <= limits.max]
    spread = random.integers(limits.min, limits.max, shape, endpoint=True) >> random.integers(limits.bits, size=shape)
    return torch.from_numpy(np.where(random.random(shape) < 0.35, random.choice(edges, shape), spread)).to(dtype)


def _spoil(tensor, random):
    """Puts NaN or an infinity in a few elements, or in a whole row."""
    values = torch.tensor([math.nan, math.nan, math.inf, -math.inf]).to(tensor.dtype)
    values = bits(values)[~values.float().isfinite()]
    for _ in range(random.integers(1, 4) if tensor.numel() else 0):
        at = [int(random.integers(extent)) for extent in tensor.shape]
        bits(tensor)[tuple(at[:-1] if at[1:] and random.random() < 0.2 else at)] = values[random.integers(len(values))]


@dataclass(eq=False)
class Random:
    """Floats of 16 or 32 bits are near 1, unless they are wild: then they take their whole range, as integers do."""

    shape: tuple
    kind: torch.dtype | tw.Format
    seed: int
    view: str
    options: dict = field(default_factory=dict)  # of a `tw.Scaled`. A list stands for a tensor
    is_wild: bool = False
    is_finite: bool = True

    def make(self, _):
        kind, random = self.kind, np.random.default_rng(self.seed)
        if isinstance(kind, tw.Format):
            arrangement = {name: value for name, value in self.options.items() if name in ("axis", "layout", "zeros")}
            options = {name: torch.tensor(x) if isinstance(x, list) else x for name, x in self.options.items()}
            words = options.pop("words", False) and all(self.shape) and self.shape[options["axis"]] % 8 == 0
            parts, _ = operand(self.shape, kind, seed=self.seed, view=self.view, words=words, **arrangement)
            if not self.is_finite:
                has_nan = kind.element not in (*NIBBLES, *INTEGER_CODES) and random.random() < 0.6
                if has_nan or "layout" not in options:
                    _spoil(parts.data if has_nan else parts.scales, random)
            return tw.Scaled(parts.data, parts.scales, kind, **options | {"zeros": parts.zeros})
        if not kind.is_floating_point:
            return as_view(_integers(self.shape, kind, random, self.is_wild), self.view).view(kind)
        if self.is_wild and kind.itemsize > 1:
            tensor = as_view(wild(self.shape, kind, seed=self.seed, special=False).nan_to_num(), self.view)
        else:
            tensor, _ = operand(self.shape, kind, seed=self.seed, view=self.view)
        if not self.is_finite:
            _spoil(tensor, random)
        return tensor


@dataclass(eq=False)
class Poisoned:
    shape: tuple
    kind: torch.dtype
    view: str

    def make(self, _):
        return poisoned(self.shape, self.kind, view=self.view)


@dataclass(eq=False)
class Integers:
    values: list
    dtype: torch.dtype = torch.int32

    def make(self, _):
        return as_view(torch.tensor(self.values, dtype=self.dtype), "contiguous")


@dataclass(eq=False)
class View:
    """Records that hold the same `buffer` share its memory."""

    buffer: Random
    slices: tuple
    is_transposed: bool = False

    def make(self, make):
        part = make(self.buffer)[self.slices]
        return part.mT if self.is_transposed else part


def make_arguments(records):
    """By name. A record that occurs twice is made once."""
    made = {}

    def make(record):
        if isinstance(record, list):
            return [make(item) for item in record]
        if isinstance(record, int | float):
            return record
        if record not in made:
            made[record] = record.make(make)
        return made[record]

    return {name: make(record) for name, record in records.items()}


def move(arguments, device):
    """Copies that lie in memory as these do, and overlap as these do."""
    copies = {}

    def move_tensor(tensor):
        if (storage := tensor.untyped_storage().data_ptr()) not in copies:
            copies[storage] = to_device(tensor, device)
        return copies[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return pytree.tree_map_only(torch.Tensor, move_tensor, arguments)
