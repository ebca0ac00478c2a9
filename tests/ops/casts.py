"""Calls of the casts, checked against `support.quantizing`. Activations and their gradients are torch's, in fp64."""

import functools

import numpy as np
import torch
from torch.nn import functional

import tilewright as tw
from tests.ops.call import Call
from tests.support import quantizing
from tests.support.operands import as_view, assert_close, operand, poisoned
from tests.support.quantizing import assert_same_bytes, unpack, wild

BF16, F32, BOTH = torch.bfloat16, torch.float32, (-1, -2)
ACTIVATIONS = {
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "qgelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "srelu": lambda x: x.relu().square(),
}


def largest(x):
    return x.abs().nan_to_num(0, torch.inf).max().float() if x.numel() else torch.tensor(0.0)


def hadamard(x):
    """Of each 16 rows, by Sylvester's construction."""
    h = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 4)
    h = h * torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])[:, None] / 4
    return (h.T.double() @ x.double().unflatten(-2, (-1, 16)) + 0.0).flatten(-3, -2).to(BF16)


def is_whole(form):
    return form.block in (tw.ops.FP8_PER_ROW.block, tw.ops.FP8_PER_TENSOR.block)


def expected(v, form, axis, amax=None, seed=None):
    """Codes and scales. With one scale for a whole row or tensor, an infinity is NaN in its own code."""
    if form.block == tw.ops.FP8_PER_TENSOR.block:
        top = (largest(v) if amax is None else amax).numpy().reshape(())
        with np.errstate(all="ignore"):
            scale = np.fmin(quantizing.largest(form.element) / top, quantizing.FLT_MAX) if 0 < top < np.inf else 1
            codes = quantizing.saturate(
                v.where(v.isfinite(), torch.nan).float().numpy() * np.float32(scale), form.element
            )
        return codes, np.full((*v.shape[:-2], 1, 1), 1 / np.float32(scale), np.float32)
    if is_whole(form):
        scaled, scales = quantizing.scale(v, form.replace(block=(1, v.shape[axis])), axis=axis)
        codes = quantizing.saturate(np.where(v.isfinite(), scaled, np.float32("nan")), form.element)
        return codes, np.nan_to_num(scales, nan=1)
    if amax is None and form.scale.itemsize == 1 and form.scale != torch.float8_e8m0fnu:
        amax = largest(v)
    scaled, scales = quantizing.scale(v, form, axis=axis, amax=amax)
    if seed is None:
        return quantizing.saturate(scaled, form.element), scales
    return quantizing.round_stochastically(scaled, form.element, quantizing.noise(v.shape, axis, int(seed))), scales


def each_result(results, axis=-1):
    return zip(results, axis, strict=True) if isinstance(axis, tuple) else [(results, axis)]


def cast(shape, form, dtype=BF16, *, special=False, view="contiguous", **options):
    """An unfused cast, byte for byte."""
    x = wild(shape, dtype, seed=1, special=special)
    if options.get("hadamard"):  # sums that are exact in any order
        generator = torch.Generator().manual_seed(1)
        x = torch.randint(-255, 256, shape, generator=generator) * torch.exp2(torch.arange(shape[-1]) % 11 - 5.0)
    x = as_view(x.to(dtype), view)

    def check(results, _, __, amax=None, seed=None, running_amax=None, **options):
        for i, (q, axis) in enumerate(each_result(results, options.get("axis", -1))):
            v = hadamard(x) if options.get("hadamard") and axis == -2 else x
            own = None if amax is None else amax.flatten()[i % amax.numel()]
            (codes, scales, padding), (want_codes, want_scales) = unpack(q), expected(v, form, axis, own, seed)
            assert (q.shape, q.format) == (x.shape, form)
            assert_same_bytes(scales, want_scales, "scales")
            assert_same_bytes(codes, want_codes)
            assert not padding.any()
            is_transposed = axis == -2 and (options.get("transpose") or form.element == quantizing.FP4)
            assert (q.data.mT if is_transposed else q.data).is_contiguous()
            if q._amax is not None:
                assert q._amax == (largest(v) if own is None else own)
        assert running_amax is None or running_amax == largest(x)

    return Call(tw.ops.quantize, [x, form], options, check)


def fused(shape, form, activation, *, backward=False, gated=False, limit=None, **options):
    """With dbias and a running amax. A function that is a few ulp off may move a rare code to its neighbour."""
    generator = torch.Generator().manual_seed(2)
    x = (2 * torch.randn(shape, generator=generator)).to(BF16)
    leaf = x.double().requires_grad_()
    if gated:
        left, right = leaf.chunk(2, -1)
        if limit is not None:
            left, right = left.clamp(max=limit), right.clamp(-limit, limit) + 1
        exact = ACTIVATIONS[activation](left) * right
    else:
        exact = ACTIVATIONS[activation](leaf)
    grad = torch.randn(exact.shape, generator=generator).to(BF16) if backward else None
    exact = torch.autograd.grad(exact, leaf, grad.double())[0] if backward else exact.detach()
    v = exact.to(F32 if is_whole(form) else BF16)

    def check(results, _, __, dbias, running_amax, axis=-1, **options):
        for q, d in each_result(results, axis):
            codes, scales = expected(v, form, d)
            plain = form.replace(block=tuple(min(n, 2**12) for n in form.block))
            amax = None if q._amax is None else largest(v)
            want = quantizing.dequantize(codes, scales, plain, axis=d, amax=amax)
            got = quantizing.dequantize(*unpack(q)[:2], plain, axis=d, amax=q._amax)
            # The absolute term is what 1 + tanh, or 1 - sigmoid, loses in fp32.
            assert (~torch.isclose(got, want, rtol=1e-5, atol=2e-5)).float().mean() < 0.005
            torch.testing.assert_close(got, want, rtol=0.5, atol=0.02 * float(largest(v)))
        rows = exact.flatten(0, -2)
        assert_close(dbias, rows.sum(0), rows.abs().sum(0), error=1e-5)
        torch.testing.assert_close(running_amax, largest(v), rtol=1e-5, atol=0)

    dbias = poisoned(exact.shape[-1:], BF16)
    options |= {"grad": grad, "gated": gated, "limit": limit, "dbias": dbias, "running_amax": torch.tensor(1e-3)}
    return Call(tw.ops.quantize, [x, form], {"activation": activation, **options}, check)


def dequantize(shape, form, dtype=BF16, **options):
    q, _ = operand(shape, form, **options)

    def check(y, *_):
        assert y.is_contiguous()
        torch.testing.assert_close(y, quantizing.values(q).to(dtype), rtol=0, atol=0)

    return Call(tw.ops.dequantize, [q, dtype], {}, check)
