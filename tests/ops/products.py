"""Calls of the products and layers, checked against fp64."""

import itertools

import torch
from torch.nn.functional import ScalingType, SwizzleType

import tilewright as tw
from tests.ops.call import Call
from tests.ops.casts import BF16, hadamard, largest
from tests.support import quantizing
from tests.support.calls import FP8_SUM_ERROR, SUM_ERROR, is_fp8
from tests.support.operands import assert_close, groups, operand, poisoned, swizzle_128x4

E4M3 = torch.float8_e4m3fn
BLOCKS = {"1x128": (1, 128), "128x128": (128, 128)}
RECIPES = {
    "tensor": ScalingType.TensorWise,
    "row": ScalingType.RowWise,
    "1x128": ScalingType.BlockWise1x128,
    "128x128": ScalingType.BlockWise128x128,
    E4M3: ScalingType.RowWise,
    tw.MXFP8: ScalingType.BlockWise1x32,
    tw.MXFP4: ScalingType.BlockWise1x32,
    tw.NVFP4: ScalingType.BlockWise1x16,
}


def uniform(*shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) + 0.5


def error_of(kind):
    return FP8_SUM_ERROR if is_fp8(kind) else SUM_ERROR


def swizzled(scales):
    """With NaN in the padding."""
    return swizzle_128x4(scales.view(torch.uint8)).view(scales.dtype)


def is_swizzled(kind, swizzle):
    """With none named, as PyTorch has it on this platform."""
    if swizzle is None:
        return not (torch.version.hip and kind in (tw.MXFP8, tw.MXFP4))
    return swizzle == SwizzleType.SWIZZLE_32_4_4


def scaled_operand(rows, k, scaling, element, seed, swizzle=None):
    """Codes, scales as PyTorch lays them out for the left operand, and exact values."""
    if isinstance(scaling, tw.Format):
        q, exact = operand((rows, k), scaling, seed=seed)
        return q.data, swizzled(q.scales) if is_swizzled(scaling, swizzle) else q.scales, exact
    codes, exact = operand((rows, k), element, seed=seed)
    height, run = {"tensor": (rows, k), "row": (1, k), **BLOCKS}[scaling]
    scales = uniform(-(-rows // height), -(-k // run), seed=seed) / 256
    exact = exact * scales.repeat_interleave(height, 0).repeat_interleave(run, 1)[:rows, :k]
    return codes, scales.T.contiguous().T if scaling == "1x128" else scales, exact


def scaled_mm(m, n, k, left, right=None, *, elements=(E4M3, E4M3), bias=False, out_dtype=BF16, swizzle=None, two=False):
    """A `swizzle` asks for the form of F.scaled_mm, and `two` for its second level of scales."""
    right = right or left
    a, scale_a, x = scaled_operand(m, k, left, elements[0], 1, swizzle)
    b, scale_b, w = scaled_operand(n, k, right, elements[1], 2, swizzle)
    bias = (uniform(n, seed=3) * 8).to(BF16) if bias else None
    factors = uniform(2, seed=4) / 64 if two else torch.ones(2)
    x, w = x * factors[0], w * factors[1]
    want, magnitude = x @ w.T + (0 if bias is None else bias), x.abs() @ w.abs().T + 12 * (bias is not None)

    def check(c, *_, **__):
        assert (c.dtype, c.stride()) == (out_dtype, (n, 1))
        error = error_of(left if isinstance(left, tw.Format) else E4M3)
        if out_dtype.itemsize == 1:
            assert (
                (c.double() - want.clamp(-448, 448)).abs() <= want.abs() / 16 + 2**-10 + 2 * error * magnitude
            ).all()
        else:
            assert_close(c, want, magnitude, error=error)

    if swizzle is None:
        arguments = [a, b.T, scale_a, scale_b if isinstance(left, tw.Format) else scale_b.T]
        return Call(tw.ops.scaled_mm, arguments, {"bias": bias, "out_dtype": out_dtype}, check)

    def named(scale, scaling, factor):
        if scaling == "128x128":
            scale = torch.nn.functional.pad(scale, (0, -scale.shape[1] % 4), value=torch.nan).T
        return ([scale, factor], [RECIPES[scaling], ScalingType.TensorWise]) if two else (scale, RECIPES[scaling])

    scales = *named(scale_a, left, factors[0]), *named(scale_b.T if right == "row" else scale_b, right, factors[1])
    return Call(tw.ops.scaled_mm, [a, b.T, *scales, swizzle, swizzle], {"bias": bias, "output_dtype": out_dtype}, check)


def scaled_grouped_mm(split, m, n, k, ends, kind=E4M3, *, swizzle=None, two=False):
    """`split` names the extent that `ends` cuts: "m", "n", "k", or None for a batch. The rest is as for scaled_mm."""
    count, offs = len(ends), torch.tensor(ends, dtype=torch.int32)
    parts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]

    def side(rows, is_split, seed):
        """Codes, scales, and the exact matrix of each group."""
        q, exact = operand((rows, k) if is_split or split == "k" else (count, rows, k), kind, seed=seed)
        matrices = [exact[:, p] if split == "k" else exact[p] if is_split else exact[g] for g, p in enumerate(parts)]
        if kind == E4M3:
            scales = (uniform(rows, seed=seed) if is_split else uniform(count, rows, seed=seed)) / 256
            own = [scales[part] for part in parts] if is_split else scales
            return q, scales.flatten() if split == "k" else scales, [x * s[:, None] for x, s in zip(matrices, own)]
        if not is_swizzled(kind, swizzle):
            return q.data, q.scales, matrices
        if split == "k":
            run = kind.block[1]
            pieces = [swizzled(q.scales[:, part.start // run : part.stop // run]) for part in parts]
            return q.data, torch.cat(pieces).view(-(-rows // 128) * 128, -1), matrices
        if is_split:
            pieces = [swizzled(q.scales[part]) for part in parts]
            return q.data, torch.cat(pieces).view(-1, -(-q.scales.shape[1] // 4) * 4), matrices
        return q.data, swizzled(q.scales), matrices

    (a, scale_a, xs), (b, scale_b, ws) = side(m, split == "m", 1), side(n, split == "n", 2)
    each, shared = uniform(count, seed=3) / 64, uniform(1, seed=4) / 64
    xs = [x * own * shared for x, own in zip(xs, each)] if two else xs

    def check(c, *_, **__):
        assert c.shape == ((m, n) if split in ("m", "n") else (count, m, n))
        assert (c.dtype, c.stride()[-2:]) == (BF16, (-(-n // 8) * 8, 1))
        for g, (part, x, w) in enumerate(zip(parts, xs, ws)):
            own = c[part] if split == "m" else c[:, part] if split == "n" else c[g]
            assert_close(own, x @ w.T, x.abs() @ w.abs().T, error=error_of(kind))

    offs = offs if split else None
    if swizzle is None:
        return Call(tw.ops.scaled_grouped_mm, [a, b.mT, scale_a, scale_b, offs], {"out_dtype": BF16}, check)
    recipe = [RECIPES[kind], ScalingType.TensorWise] if two else RECIPES[kind]
    scale_a, scale_b = ([scale_a, each], [scale_b, shared]) if two else (scale_a, scale_b)
    options = {"scale_a": scale_a, "scale_recipe_a": recipe, "scale_b": scale_b, "scale_recipe_b": recipe, "offs": offs}
    return Call(tw.ops.scaled_grouped_mm, [a, b.mT], options | {"swizzle_a": swizzle, "swizzle_b": swizzle}, check)


def gemm(shape, n, form=tw.NVFP4, *, shared=True, alpha=0.75, beta=0.0, route=None):
    """a has an amax, and b a global scale."""
    *batch, m, k = shape
    bare, x = operand(shape, form, seed=1)
    a = tw.Scaled(bare.data, bare.scales, form, amax=torch.tensor(3.0))
    x = x * 3 / (6 * torch.finfo(form.scale).max)
    b, w = operand((n, k) if shared else (*batch, n, k), form, seed=2, layout="128x4", global_scale=0.01)
    c = operand((*batch, m, n), BF16, seed=3)[0] if beta else poisoned((*batch, m, n), BF16)
    old = beta * c.double() if beta else torch.zeros(())

    def check(_, a, b, c, **options):
        assert_close(c, alpha * x @ w.mT + old, alpha * x.abs() @ w.abs().mT + old.abs(), error=SUM_ERROR)

    return Call(tw.ops.gemm, [a, b, c], {"alpha": alpha, "beta": beta, "route": route}, check)


def embedding_bag(rows, depth, ends, kind=E4M3, *, weighted=False, mode="sum"):
    table, exact = operand((rows, depth), kind)
    ids = torch.randint(-2, rows + 2, (ends[-1] + 3,), generator=torch.Generator().manual_seed(1))
    weights, ends = uniform(len(ids), seed=2) if weighted else None, torch.tensor(ends, dtype=torch.int32)
    terms = exact[ids.clamp(0, rows - 1)] * ((ids >= 0) & (ids < rows))[:, None]
    terms = terms * weights[:, None] if weighted else terms
    bags = [terms[part] / (max(part.stop - part.start, 1) if mode == "mean" else 1) for part in groups(ends, len(ids))]

    def check(y, *_, **__):
        assert_close(y, *(torch.stack([f(bag).sum(0) for bag in bags]) for f in (torch.clone, abs)), error=SUM_ERROR)

    return Call(tw.ops.embedding_bag, [table, ids, ends], {"weights": weights, "mode": mode}, check)


def moe(shape, count, width, top_k, form=None, size=1):
    """MXFP4 weights. Expert 1 is never chosen, and some pairs have no expert."""
    generator, depth = torch.Generator().manual_seed(1), shape[-1]

    def weights_of(*extents):
        codes = torch.randint(256, (count, extents[0], extents[1] // 2), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 124, (count, extents[0], extents[1] // 32), dtype=torch.uint8, generator=generator)
        return tw.Scaled(codes, scales, tw.MXFP4)

    x = (size * torch.randn(shape, generator=generator)).to(BF16)
    w_up, w_down = weights_of(2 * width, depth), weights_of(depth, width)
    experts = torch.randint(-1, count + 1, (*shape[:-1], top_k), generator=generator)
    experts[experts == 1] = 0
    weights = uniform(*experts.shape, seed=2)

    def rounded(v, is_used):
        amax = largest(v[is_used]) if form is not None and form.scale == E4M3 else None
        return (v.to(BF16) if form is None else quantizing.round_trip(v.float(), form, amax=amax)).double()

    chosen = torch.stack([experts == e for e in range(count)]).flatten(1, -2)
    rows = rounded(x.flatten(0, -2), chosen.any(2).any(0))
    left, right = (rows @ quantizing.values(w_up).double().mT).chunk(2, -1)
    hidden = rounded(torch.nn.functional.silu(left) * right, chosen.any(2))
    results = (hidden @ quantizing.values(w_down).double().mT).to(BF16)
    want = (results * (weights.flatten(0, -2) * chosen).sum(2, keepdim=True).double()).sum(0).view(shape)

    def check(y, *_, **__):
        """An fp32 sum may tip a rare hidden value over a rounding boundary, which moves one token a little."""
        assert y.dtype == BF16
        errors = (y - want).norm(dim=-1) / (want.norm(dim=-1) + 1e-30)
        assert errors.quantile(0.95) < 2**-8
        assert errors.max() < (0.01 if form is None else 0.25)

    return Call(tw.ops.moe, [x, w_up, w_down, experts, weights], {"format": form}, check)


def linear(shape, outputs):
    """The forward pass is the recipe's, to a rounding. So are the gradients, but for the noise of rounding dy."""
    generator, inputs = torch.Generator().manual_seed(1), shape[-1]
    x, w, bias = (torch.randn(s, generator=generator) for s in (shape, (outputs, inputs), (outputs,)))
    dy = torch.randn((*shape[:-1], outputs), generator=generator).to(BF16)

    def step(x, w, bias, dy):
        layer = tw.ops.NVFP4Linear(inputs, outputs, device="meta")
        leaves = [t.detach().requires_grad_() for t in (x, w, bias)]
        y = torch.func.functional_call(layer, {"weight": leaves[1], "bias": leaves[2]}, leaves[0])
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    def nearest(v, form=tw.NVFP4, axis=-1):
        return quantizing.round_trip(v, form, axis=axis, amax=largest(v)).double()

    def check(results, x, w, bias, dy):
        y, dx, dw, dbias = results
        rows, g = x.flatten(0, -2), dy.flatten(0, -2).double()
        qx, qw = nearest(rows), nearest(w, tw.NVFP4.replace(amax_rows=16))
        assert_close(y.flatten(0, -2), qx @ qw.T + bias, qx.abs() @ qw.abs().T + bias.abs(), error=SUM_ERROR)
        assert_close(dbias, g.sum(0), g.abs().sum(0), error=SUM_ERROR)
        padded_g, padded_x = (hadamard(torch.nn.functional.pad(t, (0, 0, 0, -len(g) % 16))) for t in (g, rows))
        for got, want in (dx.flatten(0, -2), g @ qw), (dw, padded_g.double().T @ nearest(padded_x, axis=-2)):
            assert 0.05 < (got - want).norm() / want.norm() < 0.17  # the noise of rounding dy, which is about 0.14
            assert abs((got * want).sum() / want.square().sum() - 1) < 0.02  # and has no bias

    return Call(step, [x.to(BF16), w, bias, dy], {}, check)
