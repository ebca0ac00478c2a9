"""Transformer Engine's NVFP4 recipe, whole: a linear layer of three casts and three matmuls.

| tensor   | blocks  | by column       | rounding   |
| -------- | ------- | --------------- | ---------- |
| input    | 1 x 16  | transformed     | nearest    |
| weight   | 16 x 16 | the same values | nearest    |
| gradient | 1 x 16  | transformed     | stochastic |

The weight's gradient sums over tokens, along which both of its operands are transformed, so the transform cancels.
"""

import math
from typing import Any

import torch

import tilewright as tw
from tilewright.core.formats import INTEGERS
from tilewright.core.locations import public
from tilewright.dispatch.gradients import depend
from tilewright.ops.casts import FLOATS, quantize
from tilewright.ops.custom import refuse
from tilewright.ops.products import gemm

_BOTH, _BLOCK = (-1, -2), 16
_Formats = tuple[tw.Format, tw.Format]  # the input's and the weight's


class NVFP4Linear(torch.nn.Linear):
    """`torch.nn.Linear` whose matmuls are all in NVFP4. It takes bf16, and under autocast fp32 and fp16 too."""

    @public
    def __init__(self, *args: Any, format: tw.Format = tw.NVFP4, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.in_features % _BLOCK or self.out_features % _BLOCK:
            refuse(f"The layer has {self.in_features} inputs and {self.out_features} outputs.", "Use multiples of 16.")
        if format.element in INTEGERS:
            refuse(
                f"The recipe trains in floats, and the format's codes are {format.element}.",
                "Use tw.NVFP4 or tw.MXFP8.",
            )
        self._formats = format, format.replace(amax_rows=_BLOCK)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dtype, device = x.dtype, x.device.type
        is_autocast = dtype in FLOATS and device != "meta" and torch.is_autocast_enabled(device)
        if (dtype != torch.bfloat16 and not is_autocast) or x.shape[-1:] != (self.in_features,):
            remedy = f"Pass {self.in_features} columns of bf16, or of fp32 or fp16 under torch.autocast."
            refuse(f"x is {dtype} of shape {tuple(x.shape)}.", remedy)
        rows = x.reshape(math.prod(x.shape[:-1]), self.in_features)
        if is_autocast:
            rows, dtype = rows.to(torch.bfloat16), torch.get_autocast_dtype(device)
        if torch.is_grad_enabled():
            # The transform needs whole scale blocks of tokens. Rows of zeros add nothing to any sum.
            padded = torch.nn.functional.pad(rows, (0, 0, 0, spare)) if (spare := -len(rows) % _BLOCK) else rows
            y: torch.Tensor = _Linear.apply(padded, self.weight, self.bias, self._formats, dtype)[0]
            y = y[: len(rows)] if spare else y
        else:
            y = x.new_empty(len(rows), self.out_features, dtype=dtype)
            gemm(quantize(rows, self._formats[0]), quantize(self.weight, self._formats[1]), y, bias=self.bias)
        return y.view(*x.shape[:-1], self.out_features)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, formats: _Formats, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The second result is empty. Saved, it leads a second derivative back to x and w, which are not kept."""
        x_rows, x_columns = quantize(x, formats[0], axis=_BOTH, hadamard=True)
        w_rows, w_columns = quantize(w, formats[1], axis=_BOTH)
        y, link = x.new_empty(len(x), len(w), dtype=dtype), x.new_empty(0)
        gemm(x_rows, w_rows, y, bias=bias)
        ctx.save_for_backward(*[part for q in (x_columns.T, w_columns.T) for part in (q.data, q.scales, q._amax)], link)
        ctx.form, ctx.w_dtype, ctx.bias_dtype = formats[0], w.dtype, None if bias is None else bias.dtype
        return y, link

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved, (tokens, outputs) = ctx.saved_tensors, dy.shape
        dy = dy if dy.dtype == torch.bfloat16 else dy.to(torch.bfloat16)
        xt, wt = (tw.Scaled(saved[i], saved[i + 1], ctx.form, amax=saved[i + 2]) for i in (0, 3))
        dx = dy.new_empty(tokens, wt.shape[0]) if ctx.needs_input_grad[0] else None
        dw = dy.new_empty(outputs, wt.shape[0], dtype=ctx.w_dtype) if ctx.needs_input_grad[1] else None
        dbias = dy.new_empty(outputs, dtype=ctx.bias_dtype) if ctx.needs_input_grad[2] else None
        seed = torch.randint(2**63 - 1, (1,), device=dy.device)
        rows, columns = quantize(dy, ctx.form, axis=_BOTH, hadamard=True, seed=seed, dbias=dbias)
        if dx is not None:
            gemm(rows, wt, dx)
        if dw is not None:
            gemm(columns.T, xt, dw)
        for grad in (dx, dw) if torch.is_grad_enabled() else ():
            if grad is not None:
                depend(grad, saved[-1:], "the gradient of NVFP4Linear")
        return dx, dw, dbias, None, None
