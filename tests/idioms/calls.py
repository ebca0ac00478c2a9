"""Calls of `kernels` on ragged shapes and poisoned outputs, each with a check against torch or Python's integers."""

import math
from functools import partial

import torch

import tilewright as tw
from tests.idioms import kernels
from tests.support.calls import BF16, F16, F32, Call
from tests.support.operands import is_untouched_around, poisoned

I32, I64 = torch.int32, torch.int64


def normal(*shape, dtype=F32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + len(shape))).to(dtype)


def integers(low, high, *shape, dtype=I32, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def expecting(kernel, arguments, wanted, tolerance=0.0, **constants):
    """`wanted` has what the arguments at some positions must hold. `tolerance` is a share of each one's largest."""

    def check(*given):
        flat = [x for argument in given for x in (argument if isinstance(argument, list) else [argument])]
        for position, expected in wanted.items():
            actual, expected = flat[position], expected if tolerance else expected.to(flat[position].dtype)
            if tolerance:
                actual, expected = actual.double(), expected.double()
            largest = expected.nan_to_num(0, 0, 0).abs().max().item() if tolerance else 0
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True)

    return Call(kernel, arguments, check, constants)


def softmax_product(score, mask, values):
    score = score.masked_fill(~mask, -math.inf)
    return score.softmax(-1).nan_to_num(0) @ values.nan_to_num(0), score.logsumexp(-1)


def windowed_attention(length, window, depth=64):
    q, k, v = (normal(1, heads, length, depth, dtype=BF16, seed=i) for i, heads in enumerate((2, 1, 1)))
    gap = torch.arange(length)[:, None] - torch.arange(length)
    o, lse = softmax_product(q.double() @ k.double().mT / depth**0.5, (gap >= 0) & (gap < window), v.double())
    arguments = [q, k, v, poisoned(q.shape, BF16), poisoned(q.shape[:3]), window]
    return expecting(kernels.windowed_attention, arguments, {3: o, 4: lse}, 2**-7)


def causal_backward(length, depth=64):
    inputs = [normal(2, length, depth, dtype=BF16, seed=i) for i in range(4)]
    q, k, v, grad = (x.double().requires_grad_() for x in inputs)
    o, lse = softmax_product(q @ k.mT / depth**0.5, torch.ones(length, length).tril() > 0, v)
    wanted = dict(zip((6, 7, 8), torch.autograd.grad(o, (q, k, v), grad)))
    saved = [x.detach().float() for x in (lse, (o * grad).sum(-1))]
    outputs = [torch.zeros(q.shape), poisoned(q.shape, BF16), poisoned(q.shape, BF16)]
    return expecting(kernels.causal_backward, [*inputs, *saved, *outputs], wanted, 2**-6)


def paged(lens, page, *row, kind=BF16):
    """A cache with NaN in its unused slots if it is plain, its table, and each sequence's rows."""
    pages = -(-max(lens) // page)
    table = torch.randperm(len(lens) * pages, generator=torch.Generator().manual_seed(1)).view(-1, pages).int()
    if isinstance(kind, tw.Format):
        cache = tw.ops.quantize(normal(table.numel(), page, *row), kind)
        return cache, table, tw.ops.dequantize(cache, F32).double()[table.long()].flatten(1, 2)
    cache = normal(table.numel(), page, *row, dtype=kind)
    for b, length in enumerate(lens):
        unused = torch.arange(length, pages * page)
        cache[table[b, unused // page].long(), unused % page] = math.nan
    return cache, table, cache.double()[table.long()].flatten(1, 2)


def paged_decode(lens, kind=BF16, splits=2, group=4, depth=64):
    (cache, table, rows), q = paged(lens, 16, 2, depth, kind=kind), normal(len(lens), 2, group, depth, dtype=BF16)
    rows, ends, position = (
        rows.transpose(1, 2)[:, :, None],
        torch.tensor(lens).view(-1, 1, 1, 1, 1),
        torch.arange(rows.shape[1]),
    )
    part = position // ((ends + splits - 1) // splits).clamp(min=1) == torch.arange(splits).view(-1, 1, 1)
    score = (q.double()[:, :, None] @ rows.mT / depth**0.5).expand(-1, -1, splits, -1, -1)
    parts, lse = softmax_product(score, part & (position < ends), rows)
    arguments = [q, cache, cache, table, torch.tensor(lens, dtype=I32), poisoned(parts.shape), poisoned(lse.shape)]
    return expecting(kernels.paged_decode, arguments, {5: parts, 6: lse}, 2**-7)


def latent_decode(lens, heads=16):
    (cache, table, rows), q = paged(lens, 16, 576), normal(len(lens), heads, 576, dtype=BF16)
    inside = torch.arange(rows.shape[1]) < torch.tensor(lens).view(-1, 1, 1)
    o, _ = softmax_product(q.double() @ rows.mT * 0.04, inside, rows[..., :512])
    arguments = [q, cache, table, torch.tensor(lens, dtype=I32), poisoned(o.shape, BF16), 0.04]
    return expecting(kernels.latent_decode, arguments, {4: o}, 2**-7)


def gated_linear_attention(length, depth=64, width=72):
    q, k, v = (normal(1, length, own, dtype=BF16, seed=i) for i, own in enumerate((depth, depth, width)))
    gate = -normal(1, length).abs() / 16
    total = gate.double().cumsum(1)
    o = (q.double() @ k.double().mT * (total[:, :, None] - total[:, None]).exp()).tril() @ v.double()
    return expecting(kernels.gated_linear_attention, [q, k, v, gate, poisoned(o.shape, BF16)], {4: o}, 2**-6)


def running_sums(m, n, dtype=F32, view="contiguous"):
    x = integers(-(2**20), 2**20, m, n, dtype=dtype) if not dtype.is_floating_point else normal(m, n, dtype=dtype)
    x, wanted = x.T.contiguous().T if view == "transposed" else x, x.double().cumsum(1)
    y = poisoned((m, n), F32 if dtype.is_floating_point else dtype, view=view)
    return expecting(kernels.running_sums, [x, y], {1: wanted}, 2**-19 * dtype.is_floating_point)


def route(tokens, experts, dtype=F32):
    logits = (normal(tokens, experts) * 8).round().div(8).to(dtype)
    top, chosen = (x[:, :8] for x in logits.double().sort(dim=1, descending=True, stable=True))
    arguments = [logits, poisoned((tokens, 8)), poisoned((tokens, 8), I64)]
    return expecting(kernels.route, arguments, {1: top.softmax(1), 2: chosen}, 2**-20)


def rotate_pairs(m, n):
    x, angles = normal(m, n, dtype=BF16), normal(m, n // 2) * 1000
    turned = torch.view_as_complex(x.double().view(m, -1, 2)) * torch.polar(torch.ones(()).double(), angles.double())
    return expecting(
        kernels.rotate_pairs, [x, angles, poisoned((m, n))], {2: torch.view_as_real(turned).flatten(1)}, 2**-20
    )


def philox(counter, key):
    for _ in range(10):
        first, second = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [second >> 32 ^ counter[1] ^ key[0], second % 2**32, first >> 32 ^ counter[3] ^ key[1], first % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def uniform(seed, *positions):
    """`tw.random`, as docs/language.md defines it."""
    *leading, last = positions
    numbers, words = [*[-(2**63)] * (len(positions) % 2), *leading, last >> 2], [seed % 2**32, (seed >> 32) % 2**32]
    for outer, inner in zip(numbers[::2], numbers[1::2]):
        words = philox([(x >> shift) % 2**32 for x in (inner, outer) for shift in (0, 32)], words[:2])
    return (words[last % 4] >> 8) / 2**24


def dropout(m, n, seed=-(2**40) - 12345):
    x, kept = (
        normal(m, n, dtype=BF16),
        torch.tensor([[uniform(seed, i, j) >= 0.25 for j in range(n)] for i in range(m)]),
    )
    arguments = [x, torch.tensor([seed]), poisoned((m, n), BF16), 0.25]
    return expecting(kernels.dropout, arguments, {2: torch.where(kept, x.float() / 0.75, 0)})


def histogram(n, bins, dtype=torch.uint8, total=I32):
    x = integers(0, 256, n, dtype=dtype) if dtype == torch.uint8 else integers(-5, bins + 5, n, dtype=dtype)
    inside = x.long()[(x.long() >= 0) & (x.long() < bins)]
    return expecting(
        kernels.histogram, [x, torch.full((bins,), 7, dtype=total)], {1: inside.bincount(minlength=bins) + 7}
    )


def ranges(rows, n, dtype=I32):
    """Starts and stops, some of them empty or outside; and which positions each includes."""
    starts = integers(-20, n, rows, dtype=dtype).sort().values
    stops = starts + integers(-5, n // 2, rows, dtype=dtype, seed=1)
    starts[0], stops[-1] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return starts, stops, (torch.arange(n) >= starts[:, None]) & (torch.arange(n) < stops[:, None])


def segment_statistics(rows, n, dtype=I32):
    x, (starts, stops, inside) = (normal(n) * 4).round(), ranges(rows, n, dtype)
    top, place = x.masked_fill(~inside, -math.inf).max(1)
    wanted = {3: (x * inside).sum(1), 4: top, 5: place.where(inside.any(1), -1), 6: inside.sum(1)}
    outputs = [poisoned((rows,), kind) for kind in (F32, F32, I64, I32)]
    return expecting(kernels.segment_statistics, [x, starts, stops, *outputs], wanted)


def banded_product(m, n, k):
    """All that lies outside a row's bounds in `a`, or outside all of them in `b`, is NaN."""
    a, b, (starts, stops, _) = normal(m, k, dtype=BF16), normal(k, n, dtype=BF16, seed=1), ranges(m, k)
    starts, stops = starts.clamp(21, k - 30), stops.clamp(21, k - 30)
    inside = (torch.arange(k) >= starts[:, None]) & (torch.arange(k) < stops[:, None])
    wanted = (a.double() * inside) @ b.double()
    a[~inside] = b[:21] = b[k - 30 :] = math.nan
    return expecting(kernels.banded_product, [a, b, starts, stops, poisoned((m, n))], {4: wanted}, 2**-19)


def lower_running_sums(m, n, skipped):
    x, column = integers(-99, 99, m, n).float(), torch.arange(n)
    inside = (column >= skipped) & (column <= torch.arange(m)[:, None])
    wanted = {1: (x * inside).cumsum(1).where(inside, math.nan), 2: column.where(inside, -1).amax(1)}
    return expecting(kernels.lower_running_sums, [x, poisoned((m, n)), poisoned((m,), I32), skipped], wanted)


def scale_lower(m, n):
    x = normal(m, n, dtype=BF16)
    return expecting(kernels.scale_lower, [x, x], {0: x + x.tril()})


def chunk_peaks(n):
    x = -normal(n).abs()
    wanted = torch.stack([64 * i + chunk.argmax() for i, chunk in enumerate(x.split(64))])
    pairs = torch.nn.functional.pad(x.view(-1, 2).amax(1), (0, -n % 64 // 2), value=math.nan).view(-1, 32)
    outputs = poisoned(wanted.shape, I32), poisoned(pairs.shape), poisoned(wanted.shape)
    return expecting(kernels.chunk_peaks, [x, *outputs], {1: wanted, 2: pairs, 3: x[wanted]})


def recurrence(m, n):
    x, lens, gap = normal(m, n), integers(-2, n + 3, m), torch.arange(n) - torch.arange(n)[:, None]
    y = (x.double() @ (0.5 ** gap.double()).triu()).where(torch.arange(n) < lens[:, None], math.nan)
    return expecting(kernels.recurrence, [x, lens, poisoned((m, n))], {2: y}, 2**-20)


def sort_rows(m, n, dtype=F32, descending=False, k=None, has_indices=True, view="contiguous"):
    """Of any bits, with many ties and each extreme."""
    x = integers(0, 256, m, n * dtype.itemsize, dtype=torch.uint8).view(dtype)
    if dtype.is_floating_point:
        special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0], dtype=dtype)
    else:
        special = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1] * 2, dtype=dtype)
    x = x.where(integers(0, 2, m, n, seed=1) > 0, special[integers(0, 8, m, n, seed=2)])
    values, indices = (y[:, :k] for y in x.sort(dim=1, descending=descending, stable=True))
    outputs = poisoned(values.shape, dtype), poisoned(values.shape, I64) if has_indices else None
    wanted, x = {1: values} | ({2: indices} if has_indices else {}), x.T.contiguous().T if view == "transposed" else x
    return expecting(kernels.sort_rows, [x, *outputs], wanted, descending=descending, k=k)


def two_of_four(m, n):
    x = integers(-4, 5, m, n).to(F16)
    fours = torch.nn.functional.pad(x, (0, -n % 4)).view(m, -1, 4)
    kept = fours.abs().sort(dim=2, descending=True, stable=True).indices[..., :2]
    y = torch.zeros_like(fours).scatter(2, kept, fours.gather(2, kept)).flatten(1)[:, :n]
    return expecting(kernels.two_of_four, [x, poisoned((m, n), F16)], {1: y})


def normed_rotation(m, n):
    x, cos, sin = normal(m, n, dtype=BF16), normal(m, n // 2), normal(m, n // 2, seed=1)
    first, second = torch.nn.functional.normalize(x.double()).chunk(2, 1)
    y = torch.cat([first * cos - second * sin, second * cos + first * sin], 1)
    return expecting(kernels.normed_rotation, [x, cos, sin, poisoned((m, n))], {3: y}, 2**-20)


def slices(m, n, key, dtype=BF16):
    x, columns = integers(-60, 60, m, n).to(dtype), list(range(n)[key])
    outputs, stored = (
        [poisoned((m, width), dtype) for width in (len(columns), len(columns), n)],
        poisoned((m, n), dtype),
    )
    stored[:, columns] = x[:, columns]
    wanted = {1: x[:, columns], 2: (x - x.amin(1, keepdim=True))[:, columns], 3: stored}
    return expecting(kernels.slices, [x, *outputs], wanted, key=key)


def windows(dtype):
    x, starts = (
        normal(200, dtype=BF16),
        torch.tensor([0, 5, -2, 22, 190, 2**27, -(2**27), torch.iinfo(dtype).min // 8], dtype=dtype),
    )
    places = starts.long()[:, None] * 8 + torch.arange(48), starts.long()[:, None] - 3 + torch.arange(37)
    wanted = {i: x[own.clamp(0, 199)].where((own >= 0) & (own < 200), 0) for i, own in enumerate(places, 2)}
    return expecting(kernels.windows, [x, starts, *(poisoned(y.shape, BF16) for y in wanted.values())], wanted)


def look_up(m, n):
    codes, book = integers(0, 256, m, n, dtype=torch.uint8), normal(16, dtype=BF16)
    rows, picks = integers(-9, 9, m, 3 * n), integers(-2, 3 * n + 2, m, 5, dtype=I64)
    y = book[torch.stack([codes & 15, codes >> 4], 2).long()].flatten(1)
    z = torch.nn.functional.pad(rows.cumsum(1), (2, 2)).gather(1, picks + 2)
    return expecting(
        kernels.look_up, [codes, book, rows, picks, poisoned(y.shape, BF16), poisoned(z.shape, I32)], {4: y, 5: z}
    )


def norm_backward(m, n):
    x, grad, weight = normal(m, n, dtype=BF16), normal(m, n, dtype=BF16, seed=1), normal(n, dtype=BF16)
    exact = [own.double().requires_grad_() for own in (x, weight, weight)]
    y, mean, rstd = torch.native_layer_norm(exact[0], (n,), *exact[1:], 1e-5)
    wanted = dict(zip((5, 6, 7), torch.autograd.grad(y, exact, grad.double())))
    arguments = [
        x,
        grad,
        weight,
        mean.float()[:, 0],
        rstd.float()[:, 0],
        poisoned((m, n)),
        torch.zeros(n),
        torch.zeros(n),
    ]
    return expecting(kernels.norm_backward, arguments, wanted, 2**-18)


def merge_rows(m, n, classes, function, dtype):
    """Sums stay exact in any order."""
    most = 2**50 if dtype == I64 else 2 if function == "add" and dtype.itemsize == 2 else 100
    x, ids = integers(1 - most, most, m, n, dtype=dtype), integers(-1, classes, m)
    starts = [integers(-3, 3, *shape, dtype=dtype, seed=1) for shape in ((classes, n), (n,), (m, n), (1,))]
    places = [
        ids[:, None] * n + torch.arange(n),
        torch.arange(n),
        torch.arange(m * n).view(m, n),
        torch.zeros(1).long(),
    ]
    wanted, how = {}, {"add": "sum", "min": "amin", "max": "amax"}[function]
    for position, (start, place) in enumerate(zip(starts, places), 2):
        inside, wide = place.expand(m, n) >= 0, start.long().flatten()
        wanted[position] = wide.scatter_reduce(0, place.expand(m, n)[inside], x.long()[inside], how).view(start.shape)
    return expecting(kernels.merge_rows, [x, ids, *starts], wanted, function=function)


def elementwise(function, inputs, wanted):
    outputs = [poisoned(x.shape, x.dtype) for x in wanted]
    return expecting(kernels.elementwise, [inputs, outputs], dict(enumerate(wanted, len(inputs))), function=function)


def any_bits(dtype, count=300, seed=0):
    """Random bits, after both extremes and what lies near them and zero."""
    x = integers(0, 256, count * dtype.itemsize, dtype=torch.uint8, seed=seed).view(dtype)
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        x[:7] = torch.tensor([low, low + 1, high, high - 1, 0, 1, -(low < 0)], dtype=dtype)
    return x


def wrapped(numbers, dtype):
    half = 2 ** (8 * dtype.itemsize - 1)
    return torch.tensor([(x + half) % (2 * half) - half for x in numbers], dtype=dtype)


def divisions(dtype):
    x, least = any_bits(dtype), torch.iinfo(dtype).min
    divisors = 1, 2, 3, 7, 10, 641, 4096, 1000003, -least - 1, -least // 3, -1, -4, -7, least
    wanted = [wrapped([divmod(a, d)[part] for a in x.tolist()], dtype) for d in divisors for part in (0, 1)]
    return elementwise(lambda x: [y for d in divisors for y in (x // d, x % d)], [x], wanted)


def shifts(dtype):
    x, counts, width = any_bits(dtype), integers(-3, 70, 300, dtype=dtype), 8 * dtype.itemsize
    each = [counts.tolist(), *([count] * 300 for count in (0, 5, width - 1, width))]
    pairs = [[(a, n if 0 <= n < width else width) for a, n in zip(x.tolist(), own)] for own in each]
    wanted = [wrapped([a << n if left else a >> n for a, n in own], dtype) for own in pairs for left in (True, False)]
    return elementwise(
        lambda x, n: [y for c in (n, 0, 5, width - 1, width) for y in (x << c, x >> c)], [x, counts], wanted
    )


_VIEWS = [(F32, I32), (BF16, torch.int16), (F16, torch.uint16), (F32, torch.uint32), (torch.float8_e4m3fn, torch.uint8)]


def view(source, dtype):
    """NaN's payload is not kept."""
    own = source if source.is_floating_point else dtype
    x = any_bits(own).float().nan_to_num(1, math.inf, -math.inf).to(own).view(source)
    return elementwise(lambda x: [x.view(dtype)], [x], [x.view(dtype)])


def loads(dtype):
    return elementwise(lambda x: [x], [any_bits(dtype)], [any_bits(dtype).long()])


def saturation(dtype):
    wide, limits = any_bits(I64) >> integers(0, 60, 300), torch.iinfo(dtype)
    wanted = [
        x.clamp(limits.min, limits.max).long().to(dtype) for x in (wide, wide.float().double(), wide.int().long())
    ]
    return elementwise(lambda x: [x, x * 1.0, x.to(I32)], [wide], wanted)


def functions():
    """Each is within four ulp over all of fp32, and exact where its result is a whole number or a power of two."""
    names, whole = ("exp2", "log2", "sin", "cos", "erf", "floor", "ceil", "round"), torch.arange(-150.0, 128)
    special = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0])
    x = torch.cat(
        [
            whole,
            whole.double().exp2().float(),
            whole + 0.5,
            whole * math.pi / 2,
            normal(999) * 2,
            any_bits(F32, 999),
            special,
        ]
    )

    def check(_, outputs):
        for name, y in zip(names, outputs):
            exact = getattr(torch, name)(x.double())
            ulps = 0 if name in ("floor", "ceil", "round") else 4
            torch.testing.assert_close(y, exact.float(), rtol=ulps * 2**-23, atol=ulps * 2**-149, equal_nan=True)
            assert is_untouched_around(y)
        assert torch.equal(outputs[0][: len(whole)], whole.double().exp2().float())
        assert torch.equal(outputs[1][len(whole) + 1 : 2 * len(whole)], whole[1:])

    arguments = [[x], [poisoned(x.shape) for _ in names]]
    return Call(kernels.elementwise, arguments, check, {"function": lambda x: [getattr(tw, name)(x) for name in names]})


def random_numbers():
    seeds, small, large = any_bits(I64, 40), any_bits(I32, 40, seed=1).long(), any_bits(I64, 40, seed=2)
    choices = lambda s, a, b: [(s, a), (s, b), (a, 3, a), (s, a, b, 9), (s, b, a, 1, a)]  # noqa: E731
    rows = [[uniform(*own) for own in choices(*x)] for x in zip(seeds.tolist(), small.tolist(), large.tolist())]
    return elementwise(
        lambda s, a, b: [tw.random(*own) for own in choices(s, a.to(I32), b)],
        [seeds, small, large],
        list(torch.tensor(rows).T),
    )


CALLS = {
    "a window": partial(windowed_attention, 300, 170),
    "a window of three": partial(windowed_attention, 70, 3, 32),
    "causal backward": partial(causal_backward, 150),
    "paged decoding": partial(paged_decode, [70, 0, 1, 33]),
    "paged decoding from NVFP4": partial(paged_decode, [70, 5], tw.NVFP4),
    "latent decoding": partial(latent_decode, [40, 3]),
    "gated linear attention": partial(gated_linear_attention, 100, width=8),
    "running sums": partial(running_sums, 3, 9000),
    "running sums of short rows": partial(running_sums, 70, 37, BF16),
    "running sums of int64 columns": partial(running_sums, 40, 300, I64, "transposed"),
    "routing": partial(route, 37, 256),
    "routing among 60": partial(route, 70, 60, BF16),
    "rotated pairs": partial(rotate_pairs, 37, 128),
    "rotated pairs of 72": partial(rotate_pairs, 9, 72),
    "dropout": partial(dropout, 5, 520),
    "dropout of odd rows": partial(dropout, 9, 37, 7),
    "a histogram": partial(histogram, 20001, 256),
    "a histogram in int64": partial(histogram, 5000, 100, I64, I64),
    "a histogram too large for a table": partial(histogram, 5000, 9000, torch.int16, F32),
    "segments": partial(segment_statistics, 70, 300),
    "segments by int64": partial(segment_statistics, 9, 1001, I64),
    "a banded product": partial(banded_product, 150, 40, 400),
    "a triangle": partial(lower_running_sums, 70, 90, 13),
    "a triangle in place": partial(scale_lower, 70, 72),
    "the peaks of chunks": partial(chunk_peaks, 150),
    "a recurrence": partial(recurrence, 70, 9),
    "a sort": partial(sort_rows, 5, 1000),
    "a sort across warps": partial(sort_rows, 1, 4096, BF16, True),
    "a sort of values": partial(sort_rows, 37, 50, F16, True, has_indices=False),
    "a sort of int64": partial(sort_rows, 9, 70, I64, True),
    "a sort of columns": partial(sort_rows, 70, 24, I32, view="transposed"),
    "the least three": partial(sort_rows, 2, 3000, F32, k=3),
    "the greatest 100 values": partial(sort_rows, 3, 700, F32, True, 100, False),
    "two of four": partial(two_of_four, 9, 202),
    "halves": partial(normed_rotation, 37, 128),
    "halves across warps": partial(normed_rotation, 3, 4096),
    "uneven halves": partial(normed_rotation, 9, 80),
    "every second": partial(slices, 9, 130, slice(1, None, 2)),
    "every third": partial(slices, 9, 100, slice(-70, -3, 3), I32),
    "a range": partial(slices, 37, 256, slice(64, 128)),
    "in reverse": partial(slices, 9, 40, slice(None, None, -1), F32),
    "run-time offsets": partial(windows, I32),
    "run-time offsets in int64": partial(windows, I64),
    "a code book": partial(look_up, 37, 24),
    "layer norm's backward": partial(norm_backward, 70, 1000),
    "layer norm's backward of short rows": partial(norm_backward, 999, 24),
    **{
        f"merges by {function} into {dtype}": partial(merge_rows, 24, n, classes, function, dtype)
        for function, dtype, n, classes in [
            *(("add", BF16, 72, 5), ("add", F16, 37, 200), ("add", F32, 72, 90), ("add", I64, 37, 5)),
            *(("min", F32, 37, 5), ("min", BF16, 72, 90), ("max", F16, 37, 5), ("min", I64, 72, 5)),
        ]
    },
    **{f"{make.__name__} of {dtype}": partial(make, dtype) for make in (divisions, shifts) for dtype in (I32, I64)},
    **{f"{a} viewed as {b}": partial(view, a, b) for pair in _VIEWS for a, b in (pair, pair[::-1])},
    **{
        f"{make.__name__} of {x}": partial(make, x)
        for make in (loads, saturation)
        for x in (torch.int16, torch.uint16, torch.uint32)
    },
    **{make.__name__: make for make in (functions, random_numbers)},
}
