"""Copies of a call's tensors that lie as the originals do: the same strides, alignment and overlaps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.language.binding import span

_ALIGNMENT = 256


class View(NamedTuple):
    block: int
    start: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Copies:
    """Tensors that overlap share a block of bytes. What lies between a tensor's rows is copied with them."""

    blocks: list[torch.Tensor]
    views: list[View]

    @staticmethod
    def of(tensors: Sequence[torch.Tensor], device: torch.device | str) -> Copies:
        ranges: list[list[int]] = []  # a block's first address, and the one past its last
        views = {}
        for address, nbytes, at in sorted(
            zip((x.data_ptr() for x in tensors), map(span, tensors), range(len(tensors)))
        ):
            if not ranges or address >= ranges[-1][1]:
                ranges.append([address - address % _ALIGNMENT, address])
            ranges[-1][1], x = max(ranges[-1][1], address + nbytes), tensors[at]
            views[at] = View(len(ranges) - 1, address - ranges[-1][0], nbytes, x.dtype, tuple(x.shape), x.stride())
        blocks = [torch.zeros(end - start, dtype=torch.uint8, device=device) for start, end in ranges]
        for at, view in views.items():
            x = tensors[at]
            raw = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
            blocks[view.block][view.start :][: view.nbytes] = raw[x.storage_offset() * x.itemsize :][: view.nbytes]
        return Copies(blocks, [views[at] for at in range(len(tensors))])

    def copy(self, device: torch.device | str) -> Copies:
        return Copies([block.to(device, copy=True) for block in self.blocks], self.views)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [
            self.blocks[x.block][x.start :][: x.nbytes].view(x.dtype).as_strided(x.shape, x.strides)
            if x.nbytes
            else torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=self.blocks[x.block].device)
            for x in self.views
        ]
