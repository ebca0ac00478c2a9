"""`attention` over whole sequences, padded or packed, and its gradients."""

from typing import Any

import torch

from tilewright.core.locations import public
from tilewright.ops import attention_kernels as kernels
from tilewright.ops.custom import check_integers, custom_op, describe, refuse
from tilewright.ops.softmax import HALVES, by_head, check_heads, checked_scale, checked_window

_E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_Pair = tuple[torch.Tensor, torch.Tensor]


@public
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    starts: torch.Tensor | None = None,
    key_starts: torch.Tensor | None = None,
    q_scale: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` for each head, and with `return_lse` each row's log-sum-exp too.

    Tensors are (batch, heads, length, depth), or (tokens, heads, depth) if `starts` says where packed sequences begin.
    `causal` and `window` align a sequence's last query with its last key. A row with no key gives zeros.
    """
    _check(q, k, v, starts, key_starts)
    window, scale, is_packed = checked_window(window), checked_scale(scale, q.shape[-1]), starts is not None
    if out_dtype not in (None, torch.float32, *HALVES):
        refuse(f"out_dtype is {out_dtype}.", "Pass fp32, fp16 or bf16.")
    if is_packed:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    options = starts, starts if key_starts is None else key_starts, scale, window, bool(causal)
    if q.dtype in _E4M3:
        q_scale = by_head("q_scale", q_scale, q.shape[1])
        k_scale, v_scale = by_head("k_scale", k_scale, k.shape[1]), by_head("v_scale", v_scale, k.shape[1])
        o, lse = fp8_forward(q, k, v, *options, q_scale, k_scale, v_scale, out_dtype or torch.bfloat16)
    else:
        if q_scale is not None or k_scale is not None or v_scale is not None or out_dtype not in (None, q.dtype):
            fact = f"q is {q.dtype}, and only FP8 takes q_scale, k_scale, v_scale or another out_dtype."
            refuse(fact, "Leave those out.")
        o, lse = forward(q, k, v, *options)
    if is_packed:
        o, lse = o.squeeze(0).transpose(0, 1), lse.squeeze(0)
    return (o, lse) if return_lse else o


def _check(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, starts: torch.Tensor | None, key_starts: torch.Tensor | None
) -> None:
    for name, x in ("q", q), ("k", k), ("v", v):
        if not isinstance(x, torch.Tensor) or x.ndim != (4 if starts is None else 3):
            remedy = "Pass a tensor of (batch, heads, length, depth), or of (tokens, heads, depth) with starts."
            refuse(f"{name} is {describe(x)}.", remedy)
    if q.dtype not in (*HALVES, *_E4M3) or k.dtype != q.dtype or v.dtype != q.dtype:
        refuse(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}.", "Pass all in bf16, in fp16 or in e4m3.")
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or (starts is None and q.shape[0] != k.shape[0]):
        fact = f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        refuse(fact, "Give q and k the same batch and depth, and let k and v differ only in depth.")
    check_heads(q.shape[1], k.shape[1])
    if starts is None:
        if key_starts is not None:
            refuse("key_starts is given without starts.", "Give the queries' starts too.")
        return
    check_integers("starts", starts, 1, "(sequences + 1,)")
    if starts.shape[0] == 0:
        refuse("starts is empty.", "Begin it with 0, and follow that with each sequence's end.")
    if key_starts is not None:
        check_integers("key_starts", key_starts, 1, "(sequences + 1,)")
        if key_starts.shape != starts.shape:
            fact = f"starts has {starts.shape[0]} entries, and key_starts has {key_starts.shape[0]}."
            refuse(fact, "Give both one more than there are sequences.")
    elif q.shape[0] != k.shape[0]:
        refuse(f"q has {q.shape[0]} tokens, and k has {k.shape[0]}.", "Give the keys' own starts as key_starts.")


def _empty_like(x: torch.Tensor, depth: int, dtype: torch.dtype) -> torch.Tensor:
    """Dense, with heads and positions in the order that x holds them."""
    batches, heads, length, _ = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty((batches, length, heads, depth), dtype=dtype).transpose(1, 2)
    return x.new_empty((batches, heads, length, depth), dtype=dtype)


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor | None,
    key_starts: torch.Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
    q_scale: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> _Pair:
    o, lse = _empty_like(q, v.shape[3], out_dtype or q.dtype), q.new_empty(q.shape[:3], dtype=torch.float32)
    if lse.numel():
        kernels.forward(q, k, v, o, lse, starts, key_starts, q_scale, k_scale, v_scale, scale, window, causal=causal)
        if starts is not None:
            kernels.clear_padding(o, lse, starts)
    return o, lse


# Two operators, since only the first has gradients.
forward = custom_op("tilewright::attention")(_forward)
fp8_forward = custom_op("tilewright::fp8_attention")(_forward)


@custom_op("tilewright::attention_backward")
def backward(
    grad: torch.Tensor,
    grad_lse: torch.Tensor | None,
    o: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor | None,
    key_starts: torch.Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of q, k and v, from those of the results of `forward`, the results and its arguments."""
    dq, dk, dv = (_empty_like(x, x.shape[3], x.dtype) for x in (q, k, v))
    if not lse.numel():
        return dq, dk.zero_(), dv.zero_()
    is_shared = bool(q.shape[1] != k.shape[1])
    lse2, delta, dq_sums = lse.new_empty(lse.shape), lse.new_empty(lse.shape), lse.new_empty(q.shape)
    sums = (lse.new_zeros(k.shape), lse.new_zeros(v.shape)) if is_shared else (dk, dv)
    kernels.prepare_backward(o, lse, grad, grad_lse, lse2, delta, dq_sums)
    tensors = q, k, v, grad, lse2, delta, dq_sums, *sums
    kernels.backward(*tensors, starts, key_starts, scale, window, causal=causal, is_shared=is_shared)
    kernels.round_sums(dq_sums, dq, scale)
    for summed, result in zip(sums, (dk, dv)):
        if is_shared:
            kernels.round_sums(summed, result, 1.0)
        elif key_starts is not None:
            kernels.clear_padding(result, None, key_starts)
    return dq, dk, dv


def _remember(ctx: Any, inputs: tuple[Any, ...], output: _Pair) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:8]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: torch.Tensor | None, grad_lse: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    saved = ctx.saved_tensors
    grads = backward(torch.zeros_like(saved[0]) if grad is None else grad, grad_lse, *saved, *ctx.options)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


torch.library.register_autograd("tilewright::attention", _gradients, setup_context=_remember)
