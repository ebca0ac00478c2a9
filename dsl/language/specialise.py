"""What a build knows about a tensor argument, and the IR's variables for the rest.

`classify` reduces a tensor to one of a few classes (dtype, contiguous dimension, alignment), and lists the values that
the class leaves open. `declare` makes the IR's `Tensor` from the class alone, with a variable for each of those values
in the same order. So one trace serves every tensor of a class.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tilewright.core.dtypes import F32, I32, I64, U8, DType
from tilewright.core.formats import DTYPES, Format, scale_dtype
from tilewright.core.index import Const, Var
from tilewright.core.integers import cdiv
from tilewright.core.layouts import BIT, Digit, Layout, volume
from tilewright.core.shuffles import DATA_SHUFFLES, SCALE_SHUFFLES, Shuffle
from tilewright.ir.tensors import MAX_EXTENT, Plane, Tensor
from tilewright.scaled import Scaled

_EXTENT_MULTIPLES = (256, 64, 32, 8, 2, 1)
_INTEGER_MULTIPLE = 512
_SHORT_STRIDE, _LONG_STRIDE = 2**22, 2**62
_ALIGNED = 16
_BROADCAST = 2**30  # the granule of global scales along a dimension where they don't vary

Argument = int | float | torch.Tensor
_Atom = tuple[Sequence[int], Sequence[Digit]]  # a plane's granules, and the digits within one


class StrideClass(NamedTuple):
    multiple: int
    high: int


class PlaneClass(NamedTuple):
    dtype: DType
    granules: tuple[int, ...]
    atom: Layout
    alignment: int
    strides: tuple[StrideClass | None, ...]  # None for the contiguous dimension
    empty: bool
    repeats: bool  # a stride of zero makes several elements one


class TensorClass(NamedTuple):
    multiples: tuple[int, ...]
    data: PlaneClass
    scales: PlaneClass | None = None
    global_scale: PlaneClass | DType | None = None  # in memory, or a run-time number
    amax: PlaneClass | None = None
    seed: PlaneClass | None = None
    format: Format | None = None
    axis: int = 0
    zeros: PlaneClass | int = 0


def address(tensor: torch.Tensor) -> int:
    """Where the first element lies. Each meta storage is given an aligned range of its own."""
    if tensor.is_meta:
        return (int(tensor.untyped_storage()._cdata) << 64) + int(tensor.storage_offset()) * tensor.itemsize
    return tensor.data_ptr()


def classify(tensor: torch.Tensor | Scaled) -> tuple[TensorClass, list[Argument]]:
    shape = tuple(tensor.shape)
    values: list[Argument] = list(shape)

    def plane(memory: torch.Tensor, dtype: DType, strides: Sequence[int] = (), unit: _Atom = ((), ())) -> PlaneClass:
        granules, digits = unit
        atom = Layout(digits)
        counts = [cdiv(extent, granule) for extent, granule in zip(shape, granules, strict=False)]
        dense = [d for d, n in enumerate(counts) if n > 1 and strides[d] == _atom_bytes(atom, dtype)]
        contiguous = max(dense or [d for d, n in enumerate(counts) if n <= 1], default=None)
        if len(atom.axes) == 2:  # shuffled tiles always follow one another along the blocks
            contiguous = digits[-1].axis
        given = {d: strides[d] if n > 1 else _ALIGNED for d, n in enumerate(counts) if d != contiguous}
        values.extend((memory, *given.values()))
        classes = tuple(_classify_stride(given[d]) if d in given else None for d in range(len(counts)))
        alignment, empty = math.gcd(_ALIGNED, address(memory)), 0 in counts
        return PlaneClass(dtype, tuple(granules), atom, alignment, classes, empty, not empty and 0 in given.values())

    others: tuple[Any, ...] = ()  # the fields that only a `Scaled` has
    if isinstance(tensor, Scaled):
        element, axis, granules = DTYPES[tensor.format.element], tensor._axis, [1] * len(shape)
        granules[axis] = 8 * tensor.data.itemsize // element.bits
        atom = _atom(tensor, DATA_SHUFFLES.get(tensor._data_layout), granules, [Digit(axis, 1, granules[axis], BIT, 4)])
        data = plane(tensor.data, element, tensor._data_strides(), atom)
        atom = _atom(tensor, SCALE_SHUFFLES.get(tensor._layout), list(tensor._grains), [])
        scales = plane(tensor.scales, scale_dtype(tensor.format), tensor._scale_strides(), atom)
        global_scale: PlaneClass | DType | None = None
        if isinstance(tensor._global_scale, torch.Tensor):
            steps = tensor._global_strides()
            atom = [_BROADCAST if step is None else 1 for step in steps], ()
            global_scale = plane(tensor._global_scale, F32, [step or 0 for step in steps], atom)
        elif tensor._global_scale is not None:
            global_scale = F32
            values.append(tensor._global_scale)
        numbers = [None if x is None else plane(x, DTYPES[x.dtype]) for x in (tensor._amax, tensor._seed)]
        points = tensor.zeros
        zeros = plane(points, U8, points.stride(), (tensor._grains, ())) if isinstance(points, torch.Tensor) else points
        others = scales, global_scale, *numbers, tensor.format, axis, zeros or 0
    else:
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        data = plane(tensor, DTYPES[tensor.dtype], strides, ([1] * len(shape), ()))
    largest = [next(multiple for multiple in _EXTENT_MULTIPLES if extent % multiple == 0) for extent in shape]
    multiples = [1 if stride else multiple for multiple, stride in zip(largest, data.strides, strict=True)]
    # Integer codes that end within a block need a mask, and their zero points are copied four at a time.
    if isinstance(tensor, Scaled) and not data.dtype.is_float:
        multiples[tensor._axis] = math.gcd(shape[tensor._axis], _INTEGER_MULTIPLE)
    return TensorClass(tuple(multiples), data, *others), values


def _classify_stride(stride: int) -> StrideClass:
    return StrideClass(math.gcd(_ALIGNED, stride), next(x for x in (0, _SHORT_STRIDE, _LONG_STRIDE) if stride <= x))


def _atom_bytes(atom: Layout, dtype: DType) -> int:
    return volume(atom.digits) * dtype.bits // 8


def _atom(tensor: Scaled, shuffle: Shuffle | None, granules: list[int], digits: list[Digit]) -> _Atom:
    """A plane's atom, from that of one of its bytes or scales."""
    if shuffle:
        assert tensor._across is not None
        for d, own in (tensor._across, shuffle.row_digits), (tensor._axis, shuffle.column_digits):
            for extent, stride in own:
                digits.append(Digit(d, granules[d], extent, BIT, 8 * stride))
                granules[d] *= extent
    return granules, digits


def kind_of(tensor: TensorClass) -> tuple[object, ...]:
    """What the items of a list must share."""
    return tuple(part[:3] if isinstance(part, PlaneClass) else part for part in tensor[1:])


def common_class(items: Sequence[TensorClass]) -> TensorClass:
    """What is known of every one of `items`, which are of one kind."""
    multiples = tuple(math.gcd(*column) for column in zip(*(item.multiples for item in items), strict=True))
    parts = zip(*(item[1:] for item in items), strict=True)
    planes: list[Any] = [_common_plane(part) if isinstance(part[0], PlaneClass) else part[0] for part in parts]
    return TensorClass(multiples, *planes)


def _common_plane(planes: Sequence[PlaneClass]) -> PlaneClass:
    dense = _classify_stride(_atom_bytes(planes[0].atom, planes[0].dtype))
    strides = []
    for column in zip(*(plane.strides for plane in planes), strict=True):
        multiples, highs = zip(*(stride or dense for stride in column), strict=True)
        strides.append(StrideClass(math.gcd(*multiples), max(highs)) if any(column) else None)
    alignment = math.gcd(*(plane.alignment for plane in planes))
    empty, repeats = any(plane.empty for plane in planes), any(plane.repeats for plane in planes)
    return planes[0]._replace(alignment=alignment, strides=tuple(strides), empty=empty, repeats=repeats)


def declare(
    name: str, known: TensorClass, storage: int, number_storage: int, items: Sequence[Tensor] = ()
) -> tuple[Tensor, list[Var]]:
    shape = tuple(Var(f"{name}_shape{d}", I32, 0, MAX_EXTENT, multiple) for d, multiple in enumerate(known.multiples))
    variables = list(shape)

    def plane(field: str, own: PlaneClass, choices: Sequence[Any]) -> Plane:
        label = name if field == "data" else f"{name}_{field}"
        pointer = Var(label, I64, multiple=own.alignment)
        given = {d: Var(f"{label}_stride{d}", I64, 0, x.high, x.multiple) for d, x in enumerate(own.strides) if x}
        strides = tuple(given.get(d, Const(_atom_bytes(own.atom, own.dtype), I32)) for d in range(len(own.strides)))
        variables.extend((pointer, *given.values()))
        extents, regular = shape[: len(strides)], not (own.empty or (own.repeats and choices))
        held = Plane(label, own.dtype, pointer, extents, strides, own.granules, own.atom, regular, (*choices,))
        return replace(held, is_global_scale=field == "global_scale")

    def number(field: str, own: PlaneClass | None) -> Tensor | None:
        choices = tuple(getattr(item, field) for item in items)
        held = own and plane(field, own, [choice.data for choice in choices])
        return Tensor(held.name, (), held, storage=number_storage, items=choices) if held else None

    data = plane("data", known.data, [item.data for item in items])
    scales = plane("scales", known.scales, [item.scales for item in items]) if known.scales else None
    global_scale: Plane | Var | None = None
    if isinstance(known.global_scale, PlaneClass):
        global_scale = plane("global_scale", known.global_scale, [item.global_scale for item in items])
    elif known.global_scale:
        variables.append(global_scale := Var(f"{name}_global_scale", F32))
    amax, seed = number("amax", known.amax), number("seed", known.seed)
    zeros = known.zeros if isinstance(known.zeros, int) else plane("zeros", known.zeros, [x.zeros for x in items])
    return Tensor(name, shape, data, scales, global_scale, storage, tuple(items), amax, seed, zeros=zeros), variables
