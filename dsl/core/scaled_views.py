"""Indexes a `Scaled`: cuts each of its parts alike, and copies none.

A cut may fall only where every part can be cut: between blocks, between bytes or words of codes, and between the tiles
of a shuffled layout. A scale that covers a whole dimension is shared by both sides of any cut.
"""

import itertools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.core.formats import refuse
from tilewright.core.integers import cdiv
from tilewright.core.shuffles import DATA_SHUFFLES, ROW_MAJOR, SCALE_SHUFFLES


def view(tensor: Any, key: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The parts and the description of `tensor[key]`."""
    shape, axis, keys = tensor.shape, tensor.axis, _spelled_out(key, tensor.ndim)
    form, layouts = tensor.format, (tensor.layout, tensor.data_layout)
    is_matrix = form.block[0] > 1 or form.amax_rows > 1 or layouts != (ROW_MAJOR, ROW_MAJOR)
    cuts = []
    for d, own in enumerate(keys):
        if isinstance(own, slice):
            cuts.append(_cuts(tensor, d, own))
        elif d == axis or (is_matrix and d == tensor._across):
            refuse(f"An integer would remove dimension {d}, which this tensor's scales need.", "Use a slice.")
        elif not -shape[d] <= own < shape[d]:
            raise IndexError(f"Index {own} is out of range for dimension {d} of {tuple(shape)}.")
        else:
            cuts.append((own % shape[d],) * 2)  # padded scales have more rows than the codes
    of_codes, of_scales = tuple(cut[0] for cut in cuts), tuple(cut[1] for cut in cuts)
    scales = tensor.scales[of_scales] if tensor.layout == ROW_MAJOR else _shuffled(tensor, of_scales)
    factor, zeros = tensor.global_scale, tensor.zeros
    if tensor._global_strides():
        whole = [slice(None) if isinstance(own, slice) else 0 for own in keys]
        factor = factor[tuple(keys[d] if extent > 1 else whole[d] for d, extent in enumerate(factor.shape))]
    zeros = zeros[of_scales] if isinstance(zeros, torch.Tensor) else zeros
    axis = sum(isinstance(own, slice) for own in keys[:axis])
    return (tensor.data[of_codes], scales, factor, tensor.amax, tensor.seed, zeros), (form, axis, *layouts)


def pieces(shape: Sequence[int], sizes: int | Sequence[int], dim: int) -> list[tuple[slice, ...]]:
    """The index of each piece of a split."""
    if not -len(shape) <= dim < len(shape):
        refuse(f"dim is {dim}, but the tensor has {len(shape)} dimensions.", "Name one of them.")
    extent = shape[dim]
    if isinstance(sizes, int) and sizes > 0:
        sizes = [min(sizes, extent - start) for start in range(0, max(extent, 1), sizes)]
    if isinstance(sizes, int) or sum(sizes) != extent or any(size < 0 for size in sizes):
        refuse(f"{extent} elements can't be split by {sizes}.", "Pass a positive size, or sizes that add up to that.")
    before = [slice(None)] * (dim % len(shape))
    return [(*before, slice(end - size, end)) for size, end in zip(sizes, itertools.accumulate(sizes))]


def _spelled_out(key: Any, rank: int) -> list[Any]:
    """An integer or a slice for each dimension."""
    keys = list(key) if isinstance(key, tuple) else [key]
    for own in keys:
        if isinstance(own, bool) or not (own is ... or isinstance(own, (slice, int, numbers.Integral))):
            refuse(f"A tw.Scaled can't be indexed by a {type(own).__name__}.", "Use integers, slices and one `...`.")
    dots = [i for i, own in enumerate(keys) if own is ...]
    if len(dots) > 1 or len(keys) - len(dots) > rank:
        refuse(f"The index {key!r} doesn't fit {rank} dimensions.", "Give each at most one, and use `...` once.")
    keys = [own if isinstance(own, slice) else operator.index(own) for own in keys if own is not ...]
    at = dots[0] if dots else len(keys)
    return [*keys[:at], *[slice(None)] * (rank - len(keys)), *keys[at:]]


def _cuts(tensor: Any, d: int, key: slice) -> tuple[slice, slice]:
    """Of the codes, and of the scales."""
    extent, grain, is_axis = tensor.shape[d], tensor._grains[d], d == tensor.axis
    start, stop, step = key.indices(extent)
    stop, packing = max(start, stop), max(1, extent // max(1, tensor.data.shape[d]))
    is_shared = grain >= extent
    unit = math.lcm(packing, 1 if is_shared else grain)
    for name, shuffles in (tensor.layout, SCALE_SHUFFLES), (tensor.data_layout, DATA_SHUFFLES):
        if name != ROW_MAJOR and is_axis and (start, stop, step) != (0, extent, 1):
            refuse(f"The {name} layout can't be cut along its blocks, in dimension {d}.", "Cut rows, or use row-major.")
        if name != ROW_MAJOR and d == tensor._across:
            unit = math.lcm(unit, shuffles[name].rows)
    if step < 1 or (step > 1 and unit > 1):
        refuse(f"Dimension {d} can't be taken with a step of {step}.", "Use a step of 1.")
    if any(edge % unit and edge != extent for edge in (start, stop)):
        fact = f"{start}:{stop} of dimension {d} cuts through a block, a word of codes or a shuffled tile."
        refuse(fact, f"Cut at multiples of {unit}.")
    of_codes = slice(start // packing, stop // packing, step)
    if is_shared:
        return of_codes, slice(0, min(1, stop - start))
    return of_codes, slice(cdiv(start, grain), cdiv(stop, grain), step)


def _shuffled(tensor: Any, keys: tuple[Any, ...]) -> torch.Tensor:
    """Each matrix of shuffled scales is a run of strips, of one tile's rows each."""
    shuffle, shape, rows = SCALE_SHUFFLES[tensor.layout], tensor.shape, keys[tensor._across]
    tiles = cdiv(cdiv(shape[tensor.axis], tensor.format.block[1]), shuffle.columns)
    held = (*shape[:-2], cdiv(shape[tensor._across], shuffle.rows), tiles * shuffle.rows * shuffle.columns)
    scales: torch.Tensor = tensor.scales
    scales = scales.view(-1)[: math.prod(held)] if scales.is_contiguous() else scales
    return scales.view(held)[(*keys[:-2], slice(cdiv(rows.start, shuffle.rows), cdiv(rows.stop, shuffle.rows)))]
