"""Moves a kernel's arguments between devices, as they lie in memory."""

import torch
from torch.utils._pytree import tree_map

import tilewright as tw


def to_device(argument, device):
    """Unlike `Tensor.to`, it keeps strides, alignment and the poison around a view, so the same build serves."""
    if isinstance(argument, list | tuple):
        return [to_device(item, device) for item in argument]
    if isinstance(argument, tw.Scaled):
        return tree_map(lambda part: to_device(part, device), argument)
    if not isinstance(argument, torch.Tensor):
        return argument
    raw = torch.empty(0, dtype=torch.uint8, device=argument.device).set_(argument.untyped_storage())
    return (
        raw.to(device, copy=True)
        .view(argument.dtype)
        .as_strided(argument.shape, argument.stride(), argument.storage_offset())
    )


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
