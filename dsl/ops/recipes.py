"""Reads scales as PyTorch's scaled matmuls do, and joins them to their operands.

`torch._scaled_mm` tells a recipe from the scales' dtype and shape, and their layout from the platform. `F.scaled_mm`
is told both, and has other shapes. `named` turns its arguments into the first's, with a layout and a global scale.

An operand is summed along its last dimension. Block scales travel with it in a `tw.Scaled`, and the others beside it.
"""

import math
from typing import Any

import torch

import tilewright as tw
from tilewright.core.formats import FP8, one_of
from tilewright.core.integers import cdiv, round_up
from tilewright.core.shuffles import ROW_MAJOR
from tilewright.ops.custom import describe, refuse
from tilewright.ops.regroup import ungrouped_scales

Operand = tuple[torch.Tensor | tw.Scaled, torch.Tensor | None]
Scaling = tuple[torch.Tensor, torch.Tensor | None, str | None]  # scales, a global scale, and a layout if one is named

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
_BLOCKS = {E8M0: 32, torch.float8_e4m3fn: 16}
_FP32_RECIPES = "TensorWise", "RowWise", "BlockWise1x128", "BlockWise128x128"
_DTYPES = dict.fromkeys(_FP32_RECIPES, torch.float32) | {"BlockWise1x32": E8M0, "BlockWise1x16": torch.float8_e4m3fn}
_LAYOUTS = {"NO_SWIZZLE": ROW_MAJOR, "SWIZZLE_32_4_4": "128x4", "SWIZZLE_32_8": "32x8"}


def check_operand(name: str, x: Any, scale: Any, ranks: tuple[int, ...]) -> None:
    if not isinstance(x, torch.Tensor) or x.ndim not in ranks or (x.dtype not in FP8 and x.dtype != FP4):
        refuse(f"{name} is {describe(x)}.", f"Pass FP8 or {FP4} of {one_of(ranks)} dimensions.")
    if not isinstance(scale, torch.Tensor):
        refuse(f"scale_{name} is {describe(scale)}.", f"Pass a tensor on {x.device}.")
    if scale.dtype not in _BLOCKS and (scale.dtype != torch.float32 or x.dtype == FP4):
        remedy = "Pass e8m0 scales for MX, e4m3 for NVFP4, or fp32 for FP8."
        refuse(f"scale_{name} is {scale.dtype}, and {name} is {x.dtype}.", remedy)


def k_of(x: torch.Tensor, axis: int = -1) -> int:
    return x.shape[axis] * (2 if x.dtype == FP4 else 1)


def named(name: str, x: Any, scale: Any, recipe: Any, swizzle: Any, is_grouped: bool) -> Scaling:
    """One operand's scaling from the arguments of `F.scaled_mm` or `F.scaled_grouped_mm`."""
    scales = _listed(scale)
    recipes = _names(f"scale_recipe_{name}", recipe, torch.nn.functional.ScalingType)
    swizzles = _names(f"swizzle_{name}", swizzle, torch.nn.functional.SwizzleType)
    legal = ("RowWise", "BlockWise1x32", "BlockWise1x16") if is_grouped else tuple(_DTYPES)
    is_single = len(recipes) == 1 and recipes[0] in legal
    if not (is_single or recipes == ["BlockWise1x16", "TensorWise"]) or len(scales) != len(recipes):
        fact = f"scale_recipe_{name} is {recipes}, for {len(scales)} scale tensors."
        refuse(fact, f"Pass one tensor with {one_of(legal)}, or two with [BlockWise1x16, TensorWise].")
    for own, kind in zip(scales, recipes):
        if not isinstance(own, torch.Tensor) or own.dtype != _DTYPES[kind]:
            refuse(f"scale_{name} is {describe(own)}.", f"Pass a tensor of {_DTYPES[kind]} for {kind}.")
    check_operand(name, x, scales[0], (2, 3) if is_grouped else (2,))
    is_blocked = scales[0].dtype in _BLOCKS
    if is_blocked and not swizzles and _usual_layout(scales[0]) != ROW_MAJOR:
        refuse(f"swizzle_{name} is missing, which {recipes[0]} needs.", f"Pass SwizzleType.{one_of(_LAYOUTS)}.")
    layouts = [_LAYOUTS.get(own) for own in swizzles] or [ROW_MAJOR]
    if None in layouts or any(layout != ROW_MAJOR for layout in layouts[int(is_blocked) :]):
        refuse(f"swizzle_{name} is {swizzles}, for {recipes}.", "Only BlockWise1x32 and 1x16 scales can be swizzled.")
    if is_blocked or is_grouped or not x.numel():
        return scales[0], None if is_single else scales[1], layouts[0]
    return _reshaped(name, x, scales[0], recipes[0]), None, None


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _names(name: str, value: Any, kind: Any) -> list[str]:
    for item in (items := _listed(value)):
        if not isinstance(item, kind):
            refuse(f"{name} holds {describe(item)}.", f"Pass a torch.nn.functional.{kind.__name__.lstrip('_')}.")
    return [item.name for item in items]


def _reshaped(name: str, x: torch.Tensor, scale: torch.Tensor, recipe: str) -> torch.Tensor:
    """The fp32 scales of a recipe, with the shape that `torch._scaled_mm` has for it."""
    rows, k = x.shape if name == "a" else (x.shape[1], x.shape[0])
    blocks, shape = cdiv(k, 128), tuple(scale.shape)
    if recipe == "TensorWise":
        if scale.numel() != 1:
            refuse(f"scale_{name} has shape {shape}.", "Pass one element for TensorWise.")
        return scale
    if recipe == "RowWise":
        shapes = [(rows, 1)] if name == "a" else [(1, rows), (rows, 1)]
    elif recipe == "BlockWise1x128":
        shapes = [(rows, blocks)]
    else:
        shapes = [(round_up(blocks, 4), cdiv(rows, 128)), (blocks, cdiv(rows, 128))]
    if shape not in shapes:
        refuse(f"scale_{name} has shape {shape}.", f"Pass {shapes[0]} for {recipe}.")
    if recipe == "BlockWise128x128":
        if shape[0] == shape[1] > 1 and scale.stride(0) != 1:  # nothing else tells it from its transpose
            fact = f"scale_{name} has shape {shape} and strides {scale.stride()}."
            refuse(fact, "Make K its first dimension, with a stride of 1: pass the transpose of a checkpoint's scales.")
        scale = scale[:blocks].T
    elif recipe == "RowWise":
        scale = scale.view(rows, 1)
    return scale if name == "a" else scale.T


def operand(name: str, x: torch.Tensor, scaling: Scaling) -> Operand:
    """x, and the scale of each of its rows if it has one."""
    (scale, whole, layout), rows = scaling, x.shape[0]
    if not x.numel():
        return _unscaled(x)
    if scale.dtype in _BLOCKS:
        return _blocked(name, x, scale, layout, is_grouped=False), _spread(name, whole, (rows,), 1)
    if scale.numel() == 1:
        return x, scale.view(1).expand(rows)
    by_row, blocks = scale.t() if name == "b" and scale.ndim == 2 else scale, cdiv(x.shape[1], 128)
    if by_row.shape == (rows, 1):
        return x, by_row[:, 0]
    for height in 1, 128:
        if by_row.shape == (cdiv(rows, height), blocks):
            return tw.Scaled(x, by_row, tw.Format(x.dtype, scale.dtype, block=(height, 128))), None
    shapes = {"row": (rows, 1), "1 x 128": (rows, blocks), "128 x 128": (cdiv(rows, 128), blocks)}
    choices = ", ".join(f"{shape[::-1] if name == 'b' else shape} by {kind}" for kind, shape in shapes.items())
    return refuse(f"scale_{name} has shape {tuple(scale.shape)}.", f"Pass one element, or {choices}.")


def grouped_operand(
    name: str, x: torch.Tensor, scaling: Scaling, offs: torch.Tensor | None, groups: int, is_by_k: bool
) -> Operand:
    """As `operand`. The scales have a row for each group, unless they are just those of a matrix split by rows."""
    (scale, whole, layout), rows = scaling, x.shape[-2]
    if x.ndim == 3 and x.shape[0] != groups:
        refuse(f"{name} has {x.shape[0]} matrices, but there are {groups} groups.", "Pass one for each group.")
    if not x.numel() or not groups:
        return _unscaled(x)
    if scale.dtype not in _BLOCKS:
        shape = (groups * rows,) if is_by_k else tuple(x.shape[:-1])
        if scale.shape != shape:
            fact = f"scale_{name} has shape {tuple(scale.shape)}."
            refuse(fact, f"Pass {shape}: a scale for each row of each group.")
        return x, scale.view(groups, rows) if is_by_k else scale
    layout, factors = layout or _usual_layout(scale), _spread(name, whole, (groups, rows), groups)
    if layout == ROW_MAJOR or x.ndim == 3 or offs is None:
        return _blocked(name, x, scale, layout, is_grouped=True), factors
    if layout != "128x4":
        refuse(f"scale_{name} is in the {layout} layout, which has no groups.", "Use SWIZZLE_32_4_4 or NO_SWIZZLE.")
    form = _format(x, scale)
    blocks = cdiv(k_of(x), form.block[1])
    return tw.Scaled(x, ungrouped_scales(name, scale, offs, rows, blocks, form, is_by_k), form), factors


def _unscaled(x: torch.Tensor) -> Operand:
    """A stand-in for an operand that adds nothing to any result. PyTorch doesn't look at the scales of one either."""
    return x.new_empty((*x.shape[:-1], k_of(x)), dtype=torch.bfloat16), None


def _usual_layout(scale: torch.Tensor) -> str:
    return ROW_MAJOR if torch.version.hip and scale.dtype == E8M0 else "128x4"


def _format(x: torch.Tensor, scale: torch.Tensor) -> tw.Format:
    return tw.Format(x.dtype, scale.dtype, block=(1, _BLOCKS[scale.dtype]))


def _blocked(name: str, x: torch.Tensor, scale: torch.Tensor, layout: str | None, is_grouped: bool) -> tw.Scaled:
    """PyTorch takes unswizzled scales in any shape, and by its version and form has their rows padded in these ways."""
    form, layout = _format(x, scale), layout or _usual_layout(scale)
    if layout != ROW_MAJOR:
        return tw.Scaled(x, scale, form, layout=layout)
    batch, rows, blocks = x.shape[:-2], x.shape[-2], cdiv(k_of(x), form.block[1])
    for multiple in (1,) if is_grouped else (1, 16, 32, 128):
        held = (*batch, round_up(rows, multiple), blocks)
        if multiple == 128 and scale.ndim == 2 and scale.shape[1] == round_up(blocks, 4):
            held = (*held[:-1], scale.shape[1])
        if scale.numel() == math.prod(held) and scale.is_contiguous():
            return tw.Scaled(x, scale.view(held)[..., :rows, :blocks], form)
    fact = f"scale_{name} is read unswizzled, but has shape {tuple(scale.shape)} and strides {scale.stride()}."
    return refuse(fact, f"Pass contiguous scales of shape {(*batch, rows, blocks)}, or name a recipe and a swizzle.")


def _spread(name: str, whole: torch.Tensor | None, shape: tuple[int, ...], groups: int) -> torch.Tensor | None:
    """A global scale, or that of each group, as a view with one for each row."""
    if whole is None:
        return None
    if whole.numel() not in (1, groups):
        fact = f"The TensorWise scale of {name} has {whole.numel()} elements."
        refuse(fact, "Pass one." if len(shape) == 1 else f"Pass one, or one for each of the {groups} groups.")
    return whole.reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
