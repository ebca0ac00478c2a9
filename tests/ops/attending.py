"""Calls of `attention` and `paged_attention`, checked against masked softmax in fp64.

Each bound is what the roundings that the manual names can cost at worst. The log-sum-exp has none of those, so it
shows a single key too many or too few.
"""

import itertools
import math

import torch

import tilewright as tw
from tests.ops.call import Call
from tests.support.devices import bits
from tests.support.operands import POISON, as_view, assert_close, operand

BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def visible(queries, keys, causal=False, window=None):
    """Which keys each query sees, of one sequence."""
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (behind.abs() < (window or math.inf)) & ((behind >= 0) | (not causal))


def softmax(q, k, mask, scale):
    """The probabilities and the log-sum-exp, of (..., heads, length, depth). A row with no key has 0 and -inf."""
    score = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    has_keys = mask.any(-1, keepdim=True)
    lse = score.masked_fill(~mask & has_keys, -math.inf).logsumexp(-1, keepdim=True)
    return (score - lse).masked_fill(~mask, -math.inf).exp(), lse.masked_fill(~has_keys, -math.inf)[..., 0]


def check_forward(o, lse, p, want_lse, v, dtype):
    rounding = torch.finfo(dtype).eps / 2
    # FP8's probabilities underflow below 2^-17 of the largest, and its matrix unit may keep 14 bits of a score.
    floor, slack = (2**-17 / rounding, 2**-8) if dtype.itemsize == 1 else (2**-24 / rounding, 2**-14)
    assert_close(o, p @ v, (p + floor * (p > 0)) @ v.abs(), error=1.1 * rounding)
    torch.testing.assert_close(lse.double(), want_lse, rtol=2**-20, atol=slack)


def on_poison(function):
    """What it allocates and doesn't write is NaN, behind the dispatcher too: torch's deterministic mode fills it."""

    def run(*args, **kwargs):
        torch.set_deterministic_debug_mode("warn")
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_deterministic_debug_mode("default")

    return run


def forward(*args, **kwargs):
    return tw.ops.attention(*args, **kwargs, return_lse=True)


def with_gradients(function):
    def run(q, k, v, *, grads, **options):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        results = function(*leaves, **options)
        used = [(x, grad) for x, grad in zip(results, grads) if grad is not None]
        return *[x.detach() for x in results], *torch.autograd.grad([x for x, _ in used], leaves, [g for _, g in used])

    return run


def attention(
    queries,
    keys=None,
    *,
    batch=1,
    heads=(2, 2),
    depths=(32, 32),
    dtype=BF16,
    view="contiguous",
    padding=0,
    grads="",
    scales=None,
    **options,
):
    """Lists of lengths are packed, and followed by `padding` tokens of NaN. `grads` names results: "o", "lse" or both.

    `view` may also be "by token", for (batch, length, heads, depth) in memory. `scales` is "tensor" or "head".
    """
    generator, is_packed = torch.Generator().manual_seed(0), isinstance(queries, list)
    if is_packed:
        options["starts"] = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32)
        if keys is not None:
            options["key_starts"] = torch.tensor([0, *itertools.accumulate(keys)])
    pairs = list(zip(queries, keys or queries)) if is_packed else [(queries, queries if keys is None else keys)]
    masks = [visible(*pair, options.get("causal"), options.get("window")) for pair in pairs]
    mask = torch.block_diag(*masks, torch.zeros(padding, padding, dtype=torch.bool))

    def draw(count, length, depth, dtype, name=None):
        x, factor = torch.randn(batch, count, length, depth, generator=generator), 1
        if scales and name:
            factor = torch.rand(count if scales == "head" else 1, generator=generator) / 64 + 1 / 64
            x, options[f"{name}_scale"], factor = x * 48, factor, factor.double()[:, None, None]
        exact = x.to(dtype).double() * factor
        if name and padding:
            x[:, :, -padding:] = math.nan
        x = x.to(dtype)
        if is_packed or view == "by token":
            x = as_view(x.transpose(1, 2), "contiguous" if view == "by token" else view)
            return x[0] if is_packed else x.transpose(1, 2), exact
        return as_view(x, view), exact

    (q, exact_q), (k, exact_k), (v, exact_v), (grad, exact_grad) = (
        draw(heads[0], mask.shape[0], depths[0], dtype, "q"),
        draw(heads[1], mask.shape[1], depths[0], dtype, "k"),
        draw(heads[1], mask.shape[1], depths[1], dtype, "v"),
        draw(heads[0], mask.shape[0], depths[1], dtype),
    )
    grad_lse = torch.randn(exact_q.shape[:3], generator=generator)
    if grads:
        given = {"o": grad, "lse": grad_lse[0] if is_packed else grad_lse}
        options["grads"] = [x if name in grads else None for name, x in given.items()]

    def check(results, *_, **__):
        o, lse, *gradients = [x.movedim(0, x.ndim - 2)[None] for x in results] if is_packed else results
        assert (o.dtype, lse.dtype) == (options.get("out_dtype", BF16 if dtype.itemsize == 1 else dtype), torch.float32)
        leaves = [x.clone().requires_grad_() for x in (exact_q, exact_k, exact_v)]
        query, key, value = (x.repeat_interleave(heads[0] // x.shape[1], 1) for x in leaves)
        p, want_lse = softmax(query, key, mask, options.get("scale"))
        check_forward(o, lse, p.detach(), want_lse.detach(), value.detach(), dtype)
        if not grads:
            return
        g, g_lse = exact_grad * ("o" in grads), grad_lse.double() * ("lse" in grads)
        wanted = torch.autograd.grad([p @ value, want_lse], leaves, [g, g_lse])
        with torch.no_grad():  # the sums of the terms' magnitudes, with the error of o in that of a score's gradient
            dp = g.abs() @ value.abs().mT
            ds = p * ((g @ value.mT).abs() + 3 * (p * dp).sum(-1, keepdim=True) + g_lse.abs()[..., None])
            ds *= options.get("scale", depths[0] ** -0.5)
            magnitudes = ds @ key.abs(), ds.mT @ query.abs(), p.mT @ g.abs()
        for got, want, magnitude in zip(gradients, wanted, magnitudes, strict=True):
            magnitude, rounding = magnitude.unflatten(1, (want.shape[1], -1)).sum(2), torch.finfo(dtype).eps / 2
            assert got.dtype == dtype
            assert_close(got, want, magnitude + 2**-10 * (magnitude > 0), error=1.1 * rounding)
            # The errors of many terms cancel. With one key a row, q's and k's gradients are fp32's errors alone.
            assert (got - want).norm() <= 2 * rounding * want.norm() + 2**-22 * magnitude.norm()

    return Call(on_poison(with_gradients(forward) if grads else forward), [q, k, v], options, check)


def decode(*args, **kwargs):
    return tw.ops.paged_attention(*args, **kwargs, return_lse=True)


def paged(
    lens, *, heads=(4, 2), depths=(32, 32), page=16, dtype=BF16, cache=None, latent=None, view="contiguous", **options
):
    """Unused slots hold NaN, and unused entries of the table anything. `latent` is the rank of a latent cache."""
    generator, kind, width = torch.Generator().manual_seed(0), cache or dtype, -(-max(lens) // page) + 1
    pages = torch.randperm(len(lens) * width + 1, generator=generator)
    table = pages[1:].view(len(lens), width).int()
    places = [(table[b, torch.arange(n) // page].long(), torch.arange(n) % page) for b, n in enumerate(lens)]
    is_unused = torch.ones(len(pages), page, dtype=torch.bool)
    for b, at in enumerate(places):
        is_unused[at] = False
        spare = table[b, -(-lens[b] // page) :]
        spare[:] = torch.tensor([int(pages[0]), -1, 2**31 - 1, len(pages)])[(b + torch.arange(len(spare))) % 4]

    def draw(name, depth, seed):
        """Its values' deviation is one, by a global scale or the operator's own."""
        shape = len(pages), page, *([] if latent == 3 else [heads[1]]), depth
        x, exact = operand(shape, kind, seed=seed, view=view)
        if kind == tw.NVFP4:
            x, exact = operand(shape, kind, seed=seed, view=view, global_scale=(1 / exact.std()).float().view(1))
        elif kind != dtype:
            factors = options[f"{name}_scale"] = ((1 + torch.arange(heads[1]) / 4) / exact.std()).float()
            exact = exact * factors[:, None]
        for plane in (x.data, x.scales) if isinstance(x, tw.Scaled) else [x]:
            bits(plane)[is_unused] = POISON if plane.itemsize == 1 else -1
        return x, exact.view(len(pages), page, heads[1], depth)

    q = as_view(torch.randn(len(lens), heads[0], depths[0], generator=generator).to(dtype), view)
    keys, exact_keys = draw("k", depths[0], 1)
    values, exact_values = (None, exact_keys[..., : depths[1]]) if latent else draw("v", depths[1], 2)
    exact_caches = exact_keys, exact_values
    if latent:
        options["value_depth"] = depths[1]

    def check(results, *_, **__):
        assert [x.dtype for x in results] == [dtype, torch.float32]
        for query, at, o, lse in zip(q.double(), places, *results, strict=True):
            k, v = (x[at].repeat_interleave(heads[0] // heads[1], 1).transpose(0, 1) for x in exact_caches)
            mask = visible(1, len(at[0]), True, options.get("window"))
            check_forward(o[:, None], lse[:, None], *softmax(query[:, None], k, mask, options.get("scale")), v, dtype)

    return Call(on_poison(decode), [q, keys, values, table, torch.tensor(lens, dtype=torch.int32)], options, check)
