"""Copies of a call's tensors that lie as the originals do: the same strides, alignment and overlaps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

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

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor], device: torch.device | str) -> Self:
        ranges: list[list[int]] = []  # a block's first address, and the one past its last
        views = {}
        for address, nbytes, at in sorted((x.data_ptr(), span(x), at) for at, x in enumerate(tensors)):
            if not ranges or address >= ranges[-1][1]:
                ranges.append([address - address % _ALIGNMENT, address])
            ranges[-1][1], x = max(ranges[-1][1], address + nbytes), tensors[at]
            views[at] = View(len(ranges) - 1, address - ranges[-1][0], nbytes, x.dtype, tuple(x.shape), x.stride())
        blocks = [torch.zeros(end - start, dtype=torch.uint8, device=device) for start, end in ranges]
        for at, view in views.items():
            x = tensors[at]
            raw = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
            blocks[view.block][view.start :][: view.nbytes] = raw[x.storage_offset() * x.itemsize :][: view.nbytes]
        return cls(blocks, [views[at] for at in range(len(tensors))])

    def copy(self, device: torch.device | str) -> Self:
        return replace(self, blocks=[block.to(device, copy=True) for block in self.blocks])

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [
            self.blocks[x.block][x.start :][: x.nbytes].view(x.dtype).as_strided(x.shape, x.strides)
            if x.nbytes
            else torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=self.blocks[x.block].device)
            for x in self.views
        ]
