"""`quantize` and `dequantize`: they check the options, allocate the results, and choose among `cast_kernels`."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import index
from typing import Any, overload

import torch

import tilewright as tw
from tilewright.core.formats import FP8, UNSIGNED, WHOLE, one_of
from tilewright.core.locations import public
from tilewright.core.shuffles import ROW_MAJOR
from tilewright.ops import cast_kernels as kernels
from tilewright.ops.activations import Fusion, check_limit, find_activation
from tilewright.ops.custom import custom_op, describe, is_eager, refuse, without_e8m0
from tilewright.scaled import _assemble, _global_scales, _scale_counts

FP8_PER_TENSOR = tw.Format(torch.float8_e4m3fn, torch.float32, block=(WHOLE, WHOLE))
FP8_PER_ROW = tw.Format(torch.float8_e4m3fn, torch.float32, block=(1, WHOLE))
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ROWS, _COLUMNS = -1, -2
_AXES = [_ROWS], [_COLUMNS], [_ROWS, _COLUMNS], [_COLUMNS, _ROWS]
_LONGEST_BLOCK = 256
_UNFUSED = Fusion()


@overload
def quantize(x: torch.Tensor, format: tw.Format, *, axis: int = -1, **options: Any) -> tw.Scaled: ...
@overload
def quantize(x: torch.Tensor, format: tw.Format, *, axis: Sequence[int], **options: Any) -> tuple[tw.Scaled, ...]: ...
@public  # type: ignore[misc]
def quantize(
    x: torch.Tensor,
    format: tw.Format,
    *,
    axis: int | Sequence[int] = -1,
    layout: str = ROW_MAJOR,
    padded: bool = False,
    transpose: bool = False,
    activation: str | None = None,
    gated: bool = False,
    limit: float | None = None,
    grad: torch.Tensor | None = None,
    hadamard: bool = False,
    amax: torch.Tensor | None = None,
    seed: torch.Tensor | None = None,
    running_amax: torch.Tensor | None = None,
    dbias: torch.Tensor | None = None,
    zeros: int | None = None,
    global_scale: float | torch.Tensor | None = None,
) -> tw.Scaled | tuple[tw.Scaled, ...]:
    """x in `format`, with blocks along `axis`: -1, -2, or both as a tuple, which gives two results from one read.

    - `layout` and `padded` arrange the scales. `transpose` holds the result for axis -2 transposed, as FP4 always is.
    - `activation`, `gated` and `limit` apply first. With `grad`, the gradient of that is what is quantized.
    - `hadamard` transforms each 16 rows of the result for axis -2. A `seed` rounds stochastically.
    - `amax` sets a global scale, in place of a first pass over x. `global_scale` gives that scale itself.
    - `running_amax` is raised to the largest magnitude, and `dbias` receives the sum of the rows.
    - `zeros` is one zero point for all integer codes. Without it, unsigned ones get a zero point for each block.
    """
    if not isinstance(x, torch.Tensor) or x.dtype not in FLOATS or x.ndim < 2:
        refuse(f"x is {describe(x)}.", f"Pass a tensor of {one_of(FLOATS)} with two dimensions or more.")
    if not isinstance(format, tw.Format):
        refuse(f"The format is {format!r}.", "Pass a tw.Format, such as tw.MXFP8 or tw.ops.FP8_PER_TENSOR.")
    is_several = isinstance(axis, (tuple, list))
    given: Any = axis if is_several else [axis]
    axes = [d - x.ndim if isinstance(d, int) and d >= 0 else d for d in given]
    if axes not in _AXES:
        refuse(f"axis is {axis!r}.", "Name one of the last two dimensions, or both.")
    if zeros is not None and (not isinstance(zeros, int) or isinstance(zeros, bool)):
        remedy = "Pass an int, or leave it out: unsigned codes then get one for each block."
        refuse(f"zeros is {describe(zeros)}.", remedy)
    if global_scale is not None:
        global_scale = _given_scale(global_scale, x, format, amax)
    options = layout, padded, transpose, activation, gated, limit, grad, hadamard, amax, seed, running_amax, dbias
    if is_eager(x, grad, amax, running_amax, dbias, global_scale) and seed is None and type(layout) is str:
        own, _ = _cast(_quick_destination, x, format, axes, *options, zeros, global_scale)
        return tuple(own.values()) if is_several else own[axes[0]]
    axes = [index(d) for d in axes]  # which torch.compile may have made symbolic
    *planes, amaxes = _quantize(x, format, axes, *options, zeros, global_scale)
    results = []
    for i, d in enumerate(axes):
        data, scales, points = planes[3 * i : 3 * i + 3]
        scales = scales if scales.dtype == format.scale else scales.view(format.scale)  # which autograd doesn't follow
        held = amaxes[i % len(amaxes)] if format.scale in FP8 and global_scale is None else None
        parts = data, scales, None, held, None, points if zeros is None and format.element in UNSIGNED else zeros
        results.append(_with_scale(_assemble(parts, (format, x.ndim + d, layout, ROW_MAJOR)), global_scale))
    return tuple(results) if is_several else results[0]


@custom_op("tilewright::dequantize")
def dequantize(q: tw.Scaled, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values that q stands for, rounded once to `dtype`, as a contiguous tensor."""
    if not isinstance(q, tw.Scaled) or len(q.shape) < 2:
        refuse(f"q is {describe(q)}.", "Pass a tw.Scaled of two dimensions or more.")
    if dtype not in FLOATS:
        refuse(f"The result can't be {dtype}.", f"Use {one_of(FLOATS)}.")
    y = q.data.new_empty(q.shape, dtype=dtype)
    kernels.convert(q, y)
    return y


@custom_op("tilewright::quantize", mutates=["running_amax", "dbias"])
def _quantize(
    x: torch.Tensor,
    format: tw.Format,
    axes: Sequence[int],
    layout: str,
    padded: bool,
    transpose: bool,
    activation: str | None,
    gated: bool,
    limit: float | None,
    grad: torch.Tensor | None,
    hadamard: bool,
    amax: torch.Tensor | None,
    seed: torch.Tensor | None,
    running_amax: torch.Tensor | None,
    dbias: torch.Tensor | None,
    zeros: int | None,
    global_scale: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Data, scales and zeros for two axes, and then one amax for each or for both. What isn't needed is empty."""
    options = layout, padded, transpose, activation, gated, limit, grad, hadamard, amax, seed, running_amax, dbias
    results, amaxes = _cast(_destination, x, format, axes, *options, zeros, global_scale)
    planes = []
    for q in results.values():
        planes += [q.data, without_e8m0(q.scales), q.zeros if isinstance(q.zeros, torch.Tensor) else x.new_empty(0)]
    a, b, c, d, e, f = planes + [x.new_empty(0) for _ in range(6 - len(planes))]
    return a, b, c, d, e, f, x.new_empty(0, dtype=torch.float32) if amaxes is None else amaxes


def _cast(
    allocate: Callable[..., tw.Scaled],
    x: torch.Tensor,
    format: tw.Format,
    axes: Sequence[int],
    layout: str,
    padded: bool,
    transpose: bool,
    activation: str | None,
    gated: bool,
    limit: float | None,
    grad: torch.Tensor | None,
    hadamard: bool,
    amax: torch.Tensor | None,
    seed: torch.Tensor | None,
    running_amax: torch.Tensor | None,
    dbias: torch.Tensor | None,
    zeros: int | None,
    global_scale: torch.Tensor | None,
) -> tuple[dict[int, tw.Scaled], torch.Tensor | None]:
    """The result for each axis, and the amaxes."""
    fusion, shape = _fusion(x, activation, gated, limit, grad)
    per_tensor, per_row = format.block == FP8_PER_TENSOR.block, format.block == FP8_PER_ROW.block
    has_amax = (per_tensor or format.scale in FP8) and global_scale is None
    _check_recipe(x, format, axes, hadamard, seed)
    if per_row and _COLUMNS in axes and (gated or (dbias is not None and _ROWS not in axes)):
        refuse("A scale for each whole column can't be fused with a gate, or alone with dbias.", "Scale by blocks.")
    if amax is not None and not has_amax:
        refuse("amax is given, but this format has no global scale.", "Leave it out, or pass it as running_amax.")
    if amax is not None or running_amax is not None or dbias is not None:
        _check_tensor("amax", amax, x, [torch.float32], [(), (1,), (1 if per_tensor else len(axes),)])
        _check_tensor("running_amax", running_amax, x, [torch.float32], [(), (1,)])
        _check_tensor("dbias", dbias, x, FLOATS, [(shape[-1],)])

    differ = len(axes) > 1 and (hadamard or (amax is not None and amax.numel() > 1))
    amaxes = (x.new_empty if hadamard else x.new_zeros)(1 + differ, dtype=torch.float32) if has_amax else None
    results = {}
    for i, d in enumerate(axes):
        held = amaxes[i * differ] if amaxes is not None and not per_tensor else None
        is_transposed = transpose and d == _COLUMNS
        result = allocate(shape, format, d, layout, padded, is_transposed, zeros, device=x.device, amax=held, seed=seed)
        results[d] = _with_scale(result, global_scale)

    h = x.new_empty(16, 16, dtype=torch.bfloat16) if hadamard else None
    if hadamard:
        kernels.hadamard_matrix(h, amaxes)
    if amaxes is not None and amax is not None:
        amaxes.copy_(amax.view(-1))  # so that a later change to the caller's doesn't change what a result means
    elif amaxes is not None:
        own = dict(zip(axes, amaxes.split(1) if differ else [amaxes] * 2))
        plain, transformed = (own.get(_ROWS), own[_COLUMNS]) if hadamard else (amaxes, None)
        kernels.measure(x, grad, plain, h, transformed, fusion=fusion, rounds=not per_tensor)
    column_sums = None if dbias is None else x.new_zeros(shape[-1], dtype=torch.float32)
    merged = None if running_amax is None else running_amax.view(1), column_sums
    if per_row:  # rows and columns each take a launch, since no tile holds both whole
        if (q := results.get(_ROWS)) and q.scales.numel():
            scales = q.scales[..., : shape[-2], :1] if padded else q.scales
            kernels.cast_rows(x, grad, q.data, scales, *merged, fusion=fusion)
        if (q := results.get(_COLUMNS)) and q.scales.numel():
            grad_t = None if grad is None else grad.mT
            scales = q.scales[..., :1, : shape[-1]] if padded else q.scales
            kernels.cast_rows(x.mT, grad_t, q.data.mT, scales.mT, merged[0], None, fusion=fusion)
    elif per_tensor:
        scale, codes = x.new_empty(1, dtype=torch.float32), {d: result.data for d, result in results.items()}
        corners = [q.scales[..., :1, :1].view(-1) for q in results.values()]  # the first scale of each matrix
        if global_scale is None:
            kernels.tensor_scales(amaxes, scale, corners, element=format.element)
        else:
            kernels.given_scales(global_scale.view(1), scale, corners)
        kernels.cast(x, grad, codes.get(_ROWS), codes.get(_COLUMNS), scale, None, *merged, fusion=fusion)
    else:
        kernels.cast(x, grad, results.get(_ROWS), results.get(_COLUMNS), None, h, *merged, fusion=fusion)
    if dbias is not None and column_sums is not None:
        kernels.convert(column_sums[None], dbias[None])
    return results, amaxes


def _given_scale(
    given: float | torch.Tensor, x: torch.Tensor, format: tw.Format, amax: torch.Tensor | None
) -> torch.Tensor:
    if amax is not None:
        refuse("Both amax and global_scale are given, but each sets the global scale.", "Pass one of them.")
    if format.block == FP8_PER_ROW.block:
        refuse("global_scale is given, but each row finds a scale of its own.", "Leave it out.")
    if isinstance(given, (int, float)):
        if not 0 < given < math.inf:
            refuse(f"global_scale is {given}.", "Pass a positive number.")
        return x.new_full((1,), given, dtype=torch.float32)
    is_single = format.block == FP8_PER_TENSOR.block or not isinstance(given, torch.Tensor)
    _check_tensor("global_scale", given, x, [torch.float32], [(), (1,), (1, 1)] if is_single else [given.shape])
    return given


def _with_scale(q: tw.Scaled, global_scale: torch.Tensor | None) -> tw.Scaled:
    """FP8_PER_TENSOR holds its global scale as its only scale."""
    if global_scale is None or q.format.block == FP8_PER_TENSOR.block:
        return q
    factor = _global_scales(global_scale, q.data, q._axis)
    return _assemble((q.data, q.scales, factor, None, q._seed, q.zeros), q._description)


def _destination(
    shape: tuple[int, ...],
    format: tw.Format,
    axis: int,
    layout: str,
    padded: bool,
    transpose: bool,
    zeros: int | None,
    **rest: Any,
) -> tw.Scaled:
    if transpose:
        return _destination((*shape[:-2], shape[-1], shape[-2]), format, _ROWS, layout, padded, False, zeros, **rest).T
    return tw.Scaled.empty(shape, format, axis=axis, layout=layout, padded=padded, zeros=zeros, **rest)


def _quick_destination(*arguments: Any, device: torch.device, amax: torch.Tensor | None, seed: None) -> tw.Scaled:
    """The same, with no seed, from a pattern that is checked and worked out once for each shape."""
    (shape, strides, dtype), scales, is_padded, zeros, description = _pattern(*arguments)
    data = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    held = torch.empty_strided(scales[0], scales[1], dtype=scales[2], device=device)
    if is_padded:
        (held.view(torch.uint8) if held.itemsize == 1 else held).zero_()  # zero bytes, as e8m0 has no zero
    if isinstance(zeros, torch.Tensor):
        zeros = (torch.zeros_like if is_padded else torch.empty_like)(zeros, device=device)
    return _assemble((data, held, None, amax, None, zeros), description)


@functools.lru_cache(maxsize=4096)
def _pattern(shape: tuple[int, ...], format: tw.Format, *options: Any) -> Any:
    q = _destination(shape, format, *options, device="meta")
    is_padded = q.scales.numel() != math.prod(_scale_counts(shape, format, q._axis))
    return *[(x.shape, x.stride(), x.dtype) for x in (q.data, q.scales)], is_padded, q.zeros, q._description


def _fusion(
    x: torch.Tensor, activation: str | None, gated: bool, limit: float | None, grad: torch.Tensor | None
) -> tuple[Fusion, tuple[int, ...]]:
    """What the options ask for, and the shape of its result."""
    if activation is None and not gated and grad is None and limit is None:
        return _UNFUSED, x.shape
    if limit is not None and not gated:
        refuse("limit clamps the halves of a gated activation.", "Pass gated=True, or leave it out.")
    check_limit(limit)
    if gated and x.shape[-1] % 2:
        refuse(f"A gate is half of a row, but x has {x.shape[-1]} columns.", "Pass an even number.")
    forward = (*x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1])
    _check_tensor("grad", grad, x, FLOATS, [forward])
    return Fusion(*find_activation(activation), gated, limit), forward if grad is None else tuple(x.shape)


def _check_recipe(
    x: torch.Tensor, format: tw.Format, axes: Sequence[int], hadamard: bool, seed: torch.Tensor | None
) -> None:
    if max(format.block) > _LONGEST_BLOCK:
        is_whole = format.block in (FP8_PER_TENSOR.block, FP8_PER_ROW.block)
        if not is_whole or format.scale != torch.float32 or format.element not in FP8 or format.amax_rows > 1:
            remedy = f"Use blocks of up to {_LONGEST_BLOCK}, or tw.ops.FP8_PER_ROW or FP8_PER_TENSOR with any FP8."
            refuse(f"quantize can't make {format}.", remedy)
        if hadamard or seed is not None:
            refuse("hadamard and seed need a format with blocks.", "Use one such as tw.NVFP4, or leave them out.")
    if hadamard and _COLUMNS not in axes:
        refuse("hadamard transforms the result for axis -2, which isn't asked for.", "Pass axis=-2 or axis=(-1, -2).")
    if hadamard and (x.dtype != torch.bfloat16 or x.shape[-2] % 16):
        refuse(f"x is {x.dtype} with {x.shape[-2]} rows.", "hadamard needs bf16, and a multiple of 16 rows.")


def _check_tensor(
    name: str, tensor: torch.Tensor | None, x: torch.Tensor, dtypes: Sequence[torch.dtype], shapes: Sequence[Any]
) -> None:
    fits = isinstance(tensor, torch.Tensor) and tensor.dtype in dtypes and tensor.shape in shapes
    if tensor is not None and not (fits and tensor.device == x.device):
        fact = f"{name} is {describe(tensor)}."
        refuse(fact, f"Pass {one_of(dtypes)} of shape {one_of(dict.fromkeys(shapes))}, on {x.device}.")
