"""`scaled_mm` and `scaled_grouped_mm`, with the arguments, layouts and results of PyTorch's.

PyTorch has two forms of each, which `recipes` brings to one. Scales of rows or tensors are applied in the epilogue.
"""

from collections.abc import Sequence
from typing import Any

import torch

import tilewright as tw
from tilewright.core.formats import FP8
from tilewright.core.locations import public
from tilewright.ops import recipes
from tilewright.ops.activations import storable
from tilewright.ops.custom import check_integers, custom_op, describe, is_eager, refuse
from tilewright.ops.recipes import Scaling

_RESULTS = (torch.float32, torch.float16, torch.bfloat16, *FP8)


@tw.kernel
def scaled_product(
    a: tw.Tensor,
    b: tw.Tensor,
    a_scale: tw.Tensor | None,
    b_scale: tw.Tensor | None,
    bias: tw.Tensor | None,
    c: tw.Tensor,
) -> None:
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        if a_scale is not None:
            acc *= a_scale[m][:, None]
        if b_scale is not None:
            acc *= b_scale[n][None, :]
        if bias is not None:
            acc += bias[n][None, :]
        c[m, n] = storable(acc, c)


@tw.kernel
def batched_product(
    a: tw.Tensor, b: tw.Tensor, a_scale: tw.Tensor | None, b_scale: tw.Tensor | None, c: tw.Tensor
) -> None:
    for g, m, n in tw.grid(tw.each(c.shape[0]), c.shape[1], c.shape[2]):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[2]):
            acc += a[g, m, k] @ b[g, n, k].T
        if a_scale is not None and b_scale is not None:
            acc = acc * a_scale[g, m][:, None] * b_scale[g, n][None, :]
        c[g, m, n] = storable(acc, c)


@tw.kernel
def grouped_by_rows(
    a: tw.Tensor, b: tw.Tensor, a_scale: tw.Tensor | None, b_scale: tw.Tensor | None, ends: tw.Tensor, c: tw.Tensor
) -> None:
    for (g, m), n in tw.grid(tw.ragged(c.shape[0], ends), c.shape[1]):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[g, n, k].T
        if a_scale is not None and b_scale is not None:
            acc = acc * (a_scale[m] if len(a_scale.shape) == 1 else a_scale[g, m])[:, None] * b_scale[g, n][None, :]
        c[m, n] = storable(acc, c)


@tw.kernel
def grouped_by_depth(
    a: tw.Tensor, b: tw.Tensor, a_scale: tw.Tensor | None, b_scale: tw.Tensor | None, ends: tw.Tensor, c: tw.Tensor
) -> None:
    for g, m, n in tw.grid(tw.each(c.shape[0]), c.shape[1], c.shape[2]):
        acc = tw.zeros(m, n)
        for k in tw.loop(tw.ragged(a.shape[1], ends)[g]):
            acc += a[m, k] @ b[n, k].T
        if a_scale is not None and b_scale is not None:
            acc = acc * a_scale[g, m][:, None] * b_scale[g, n][None, :]
        c[g, m, n] = storable(acc, c)


@public
def scaled_mm(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, called as `torch.nn.functional.scaled_mm` or `torch._scaled_mm` is."""
    return _scaled_mm_v2(*args, **kwargs) if _names_recipes(args, kwargs) else _scaled_mm(*args, **_renamed(kwargs))


@public
def scaled_grouped_mm(*args: Any, **kwargs: Any) -> torch.Tensor:
    """A scaled matmul for each group, called as `F.scaled_grouped_mm` or `torch._scaled_grouped_mm` is."""
    if _names_recipes(args, kwargs):
        return _scaled_grouped_mm_v2(*args, **kwargs)
    return _scaled_grouped_mm(*args, **_renamed(kwargs))


def _names_recipes(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if len(args) < 4:
        return "scale_recipe_a" in kwargs or "scale_recipe_b" in kwargs
    return type(args[3]) is not torch.Tensor and isinstance(args[3], (list, tuple, torch.nn.functional.ScalingType))


def _renamed(kwargs: dict[str, Any]) -> dict[str, Any]:
    """With torch's names for the operands changed to ours."""
    if "mat2" in kwargs and "b" not in kwargs:
        kwargs["b"] = kwargs.pop("mat2")
    if "input" in kwargs and "a" not in kwargs:
        kwargs["a"] = kwargs.pop("input")
    return kwargs


@public
def _scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    if scale_result is not None:
        fact = "scale_result is given, which PyTorch's back ends multiply by, divide by or ignore."
        refuse(fact, "Leave it out, and multiply scale_a and any bias by the factor that you mean.")
    recipes.check_operand("a", a, scale_a, (2,))
    recipes.check_operand("b", b, scale_b, (2,))
    if out is None:
        return _matmul(a, b, scale_a, None, None, scale_b, None, None, bias, out_dtype or a.dtype)
    shape = a.shape[0], b.shape[1]
    fits = isinstance(out, torch.Tensor) and out_dtype in (None, out.dtype) and out.dtype in _RESULTS
    if not fits or (out.numel() and out.shape != shape):
        refuse(f"out is {describe(out)}.", f"Pass {out_dtype or 'floats'} of shape {shape}, or of no elements.")
    if out.shape != shape:
        out.resize_(shape)
    if not is_eager(a, b, scale_a, scale_b, bias, out):
        return out.copy_(_matmul(a, b, scale_a, None, None, scale_b, None, None, bias, out.dtype))
    _multiply(a, b, (scale_a, None, None), (scale_b, None, None), bias, out)
    return out


@public
def _scaled_mm_v2(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: torch.Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> torch.Tensor:
    left = recipes.named("a", mat_a, scale_a, scale_recipe_a, swizzle_a, False)
    right = recipes.named("b", mat_b, scale_b, scale_recipe_b, swizzle_b, False)
    _check_contraction(mat_a, mat_b, contraction_dim)
    return _matmul(mat_a, mat_b, *left, *right, bias, output_dtype or mat_a.dtype)


@public
def _scaled_grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: None = None,
    scale_result: None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    if bias is not None or scale_result is not None:
        refuse("scaled_grouped_mm takes no bias and no scale_result.", "Leave them out.")
    recipes.check_operand("a", a, scale_a, (2, 3))
    recipes.check_operand("b", b, scale_b, (2, 3))
    return _grouped_matmul(a, b, scale_a, None, None, scale_b, None, None, offs, out_dtype or torch.bfloat16)


@public
def _scaled_grouped_mm_v2(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: None = None,
    offs: torch.Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> torch.Tensor:
    if bias is not None:
        refuse("scaled_grouped_mm takes no bias.", "Leave it out.")
    left = recipes.named("a", mat_a, scale_a, scale_recipe_a, swizzle_a, True)
    right = recipes.named("b", mat_b, scale_b, scale_recipe_b, swizzle_b, True)
    if (left[1] is None) != (right[1] is None):
        refuse("Only one operand has a TensorWise scale.", "Give both one, or neither.")
    _check_contraction(mat_a, mat_b, contraction_dim)
    return _grouped_matmul(mat_a, mat_b, *left, *right, offs, output_dtype or torch.bfloat16)


@custom_op("tilewright::scaled_mm")
def _matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    global_a: torch.Tensor | None,
    layout_a: str | None,
    scale_b: torch.Tensor,
    global_b: torch.Tensor | None,
    layout_b: str | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    _check_result(dtype)
    c = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
    _multiply(a, b, (scale_a, global_a, layout_a), (scale_b, global_b, layout_b), bias, c)
    return c


def _multiply(
    a: torch.Tensor, b: torch.Tensor, scaling_a: Scaling, scaling_b: Scaling, bias: torch.Tensor | None, c: torch.Tensor
) -> None:
    _check_pair(a, b, scaling_a[0], scaling_b[0])
    if bias is not None and not isinstance(bias, torch.Tensor):
        refuse(f"bias is {describe(bias)}.", "Pass a tensor with an element for each column of b.")
    if bias is not None and bias.numel() != b.shape[1]:
        refuse(f"bias has {bias.numel()} elements, but b has {b.shape[1]} columns.", "Pass one for each column.")
    (left, a_scale), (right, b_scale) = recipes.operand("a", a, scaling_a), recipes.operand("b", b.T, scaling_b)
    scaled_product(left, right, a_scale, b_scale, None if bias is None else bias.flatten(), c)


@custom_op("tilewright::scaled_grouped_mm")
def _grouped_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    global_a: torch.Tensor | None,
    layout_a: str | None,
    scale_b: torch.Tensor,
    global_b: torch.Tensor | None,
    layout_b: str | None,
    offs: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    _check_result(dtype)
    _check_pair(a, b, scale_a, scale_b)
    if (offs is None) != (a.ndim == b.ndim == 3):
        fact = f"a has {a.ndim} dimensions, b has {b.ndim}, and offs is {'missing' if offs is None else 'given'}."
        refuse(fact, "Pass offs if and only if an operand has two dimensions.")
    if offs is not None:
        check_integers("offs", offs, 1, "(groups,), with the end of each")
    groups, is_by_k = (a if offs is None else offs).shape[0], a.ndim == b.ndim == 2
    left, a_scale = recipes.grouped_operand("a", a, (scale_a, global_a, layout_a), offs, groups, is_by_k)
    right, b_scale = recipes.grouped_operand("b", b.mT, (scale_b, global_b, layout_b), offs, groups, is_by_k)

    # PyTorch starts each row on a multiple of 16 bytes.
    m, n = a.shape[-2], b.shape[-1]
    pitch = n + -n % (16 // dtype.itemsize)
    shape, strides = ((groups, m, n), (m * pitch, pitch, 1)) if a.ndim == b.ndim else ((m, n), (pitch, 1))
    c = a.new_empty_strided(shape, strides, dtype=dtype)
    if offs is None:
        batched_product(left, right, a_scale, b_scale, c)
    elif is_by_k:
        grouped_by_depth(left, right, a_scale, b_scale, offs, c)
    elif a.ndim == 2:
        grouped_by_rows(left, right, a_scale, b_scale, offs, c)
    else:
        grouped_by_rows(right, left, b_scale, a_scale, offs, c.T)
    return c


def _check_result(dtype: torch.dtype) -> None:
    if dtype not in _RESULTS:
        refuse(f"The result can't be {dtype}.", "Ask for fp32, fp16, bf16 or an FP8 dtype.")


def _check_pair(a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor) -> None:
    if scale_a.dtype != scale_b.dtype:
        refuse(f"scale_a is {scale_a.dtype}, but scale_b is {scale_b.dtype}.", "Give them one dtype.")
    if (columns := recipes.k_of(a)) != (rows := recipes.k_of(b, -2)):
        refuse(f"a has {columns} columns, but b has {rows} rows.", "Make them equal.")


def _check_contraction(a: torch.Tensor, b: torch.Tensor, dims: Sequence[int]) -> None:
    if dims and (len(dims) != 2 or dims[0] not in (-1, a.ndim - 1) or dims[1] not in (-2, b.ndim - 2)):
        refuse(f"contraction_dim is {tuple(dims)}, but the sum runs along (-1, -2).", "Transpose the operands instead.")
