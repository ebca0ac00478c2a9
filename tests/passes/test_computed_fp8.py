"""An FP8 tile that the threads compute is multiplied as FP8, and a cache's codes go through the target's decoders."""

import math
import re
from itertools import product

import pytest
import torch

import tilewright as tw
from tests.idioms.calls import normal
from tests.support.calls import BF16, F16, F32, FP8_SUM_ERROR, SUM_ERROR, WAYS, Call, draw, expect
from tests.support.devices import to_device
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.ir import thread
from tilewright.ir.planned_ops import LocalStore, Mma
from tilewright.runtime.toolchains import compile_sources
from tilewright.targets import TARGETS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@tw.kernel
def weighted(q, k, v, o, lens, window: int):
    """Attention with a rounding that a reference can repeat: a weight is the rounded score."""
    heads, length, depth = q.shape
    for h, i in tw.grid(tw.each(heads), length):
        query, shared, acc = q[h, i, :], h // (heads // k.shape[0]), tw.zeros(i, depth)
        for j in tw.loop(length, start=i.index - window + 1, stop=tw.minimum(i.index + 1, lens[0])):
            acc += (query @ k[shared, j, :].T).to(v.dtype) @ v[shared, j, :]
        o[h, i, :] = acc


def own_fp8(way):
    return torch.float8_e4m3fnuz if way.startswith("gfx942") else E4M3


def narrowest_bits(way):
    """A chip with no instruction for FP8 decodes it."""
    return {
        min(x.bits for one in TARGETS[way.split()[0]].instructions for x in one.dtypes if x.is_float and x.bits > 4)
    }


def attention(dtype, length=100, depth=64, heads=(2, 1), along_keys=False):
    """Scores are small integers, so they are exact. Values past the last key are NaN."""
    q, k = (normal(count, length, depth, seed=i).round().clamp(-2, 2) for i, count in enumerate(heads))
    v, keys, window = normal(heads[1], length, depth, seed=2).to(dtype), length - 11, length // 2
    gap = torch.arange(length)[:, None] - torch.arange(length)
    is_seen = (gap >= 0) & (gap < window) & (torch.arange(length) < keys)
    each_k, each_v = (x.double().repeat_interleave(heads[0] // heads[1], 0) for x in (k, v))
    p = (q.double() @ each_k.mT).float().to(dtype).double() * is_seen
    v[:, keys:] = math.nan
    if along_keys:
        padded = torch.zeros(heads[1], depth, -(-length // 16) * 16, dtype=dtype)
        v = padded[..., :length].mT.copy_(v)
    arguments = [q.to(dtype), k.to(dtype), v, poisoned(q.shape), torch.tensor([keys], dtype=torch.int32), window]
    return Call(weighted, arguments, lambda *given: expect(given[3], p @ each_v, p.abs() @ each_v.abs(), FP8_SUM_ERROR))


@tw.kernel
def quantizing_matmul(x, w, y, scale: float):
    for m, n in tw.grid(*y.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(x.shape[1]):
            acc += (x[m, k] * scale).to(w.dtype) @ w[n, k].T
        y[m, n] = acc


def quantizing(dtype, view="contiguous", m=70, n=48, k=208):
    x, ((w,), (exact,)) = normal(m, k, dtype=BF16), draw(((n, k), dtype, {"view": view}))
    codes = (x.float() * 3).to(dtype).double()
    magnitude = codes.abs() @ exact.abs().T
    arguments = [x, w, poisoned((m, n)), 3.0]
    return Call(quantizing_matmul, arguments, lambda x, w, y, _: expect(y, codes @ exact.T, magnitude, FP8_SUM_ERROR))


def multiplied_bits(call, arch, **constraints):
    return {x.dtype.bits for op in call.plan(arch, **constraints).main.body.find(Mma) for x in op.multiplied}


@pytest.mark.parametrize("way", WAYS)
def test_both_matmuls_of_attention_take_fp8(way):
    call = attention(own_fp8(way))
    assert multiplied_bits(call, way.split()[0]) == narrowest_bits(way)
    call.run(way)


@pytest.mark.parametrize(("prepass", "swap"), [((), False), (("v",), False), ((), True)])
@pytest.mark.parametrize("along_keys", [False, True])
def test_on_hopper_however_the_values_get_there(along_keys, prepass, swap):
    call, constraints = attention(E4M3, along_keys=along_keys), {"prepass": prepass, "swap": swap, "i": 64, "j": 64}
    assert multiplied_bits(call, "sm_90a", **constraints) == {8}
    call.run("sm_90a", **constraints)


@pytest.mark.parametrize("arch", TESTED)
def test_a_pre_pass_under_bounds_leaves_each_shared_head_once(arch):
    call = attention(own_fp8(arch), heads=(4, 2), length=70)
    prepare, _ = call.plan(arch, prepass=("v",)).launches
    assert prepare.body.ops[0].axes[0].name == "h_group"
    call.run(arch, prepass=("v",))


def test_long_sequences_get_a_pre_pass_and_keep_their_weights_in_registers():
    q, lens = torch.empty(64, 4096, 128, dtype=E4M3, device="meta"), torch.empty(1, dtype=torch.int32, device="meta")
    plan = Call(weighted, [q, q, q, torch.empty(q.shape, device="meta"), lens, 4096], None).plan("sm_90a", j=128)
    assert plan.schedule.prepass == ("v",) and not plan.main.body.find(LocalStore)


@pytest.mark.parametrize(("view", "arch"), [*product(["contiguous"], TESTED), ("transposed", "sm_90a")])
def test_fp8_serves_a_matmul_that_rounds_its_own_operand(view, arch):
    call = quantizing(own_fp8(arch), view)
    assert multiplied_bits(call, arch) == narrowest_bits(arch)
    call.run(arch)


@tw.kernel
def through_a_cache(q, p, keys, scores, sums):
    """A cache is read along its rows for the scores, and across them for the sums."""
    for i in tw.grid(q.shape[0]):
        acc = tw.zeros(i, q.shape[1])
        for j in tw.loop(keys.shape[0]):
            scores[i, j] = q[i, :] @ keys[j, :].to(q.dtype).T
        for j in tw.loop(keys.shape[0]):
            acc += p[i, j] @ keys[j, :].to(q.dtype)
        sums[i, :] = acc


CACHES = {
    "e4m3": (E4M3, {}, BF16),
    "e5m2 as fp16": (E5M2, {}, F16),
    "NVFP4": (tw.NVFP4, {}, BF16),
    "NVFP4 as fp16": (tw.NVFP4, {}, F16),
    "NVFP4 with a global scale": (tw.NVFP4, {"global_scale": 0.3}, BF16),
    "FP8 with scales": (tw.Format(E4M3, F32, block=(1, 128)), {}, BF16),
}


def cached(name, rows=24, length=136):
    kind, options, dtype = CACHES[name]
    ((keys,), (exact,)), q, p = draw(((length, 128), kind, options)), normal(rows, 128), normal(rows, length)
    x, weights, y = (own.float().to(dtype).double() for own in (q, p, exact))

    def check(*given):
        expect(given[3], x @ y.T, x.abs() @ y.abs().T, SUM_ERROR)
        expect(given[4], weights @ y, weights.abs() @ y.abs(), SUM_ERROR)

    return Call(through_a_cache, [q.to(dtype), p.to(dtype), keys, poisoned(p.shape), poisoned(q.shape)], check)


def steps(call, arch, **constraints):
    found = thread.statements(call.lower(arch, **constraints).functions[-1].body)
    return [step for step in found if isinstance(step, thread.Instruction)]


@pytest.mark.parametrize(
    ("name", "arch"),
    [*product(CACHES, ["sm_90a"]), *product(["e4m3", "NVFP4", "NVFP4 with a global scale"], list(TESTED)[1:])],
)
def test_a_cache_is_rounded_just_as_its_author_wrote(name, arch):
    cached(name).run(arch, prepass=())


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("name", CACHES)
def test_a_decoder_takes_the_first_step_both_ways(name, arch):
    call, constraints = cached(name), {"prepass": (), "swap": False}
    assert len({step.location for step in steps(call, arch, **constraints) if step.name.startswith("decode")}) == 2
    assert not re.search(r"widen_e\dm\d\(", call.source(arch, **constraints))


def test_an_author_who_widens_fp8_gets_the_sums_of_fp32():
    @tw.kernel
    def widened(a, b, c):
        for m, n in tw.grid(*c.shape):
            c[m, n] = a[m, :].to(BF16) @ b[n, :].to(BF16).T

    inputs, _ = draw(((128, 128), E4M3), ((128, 128), E4M3))
    assert multiplied_bits(Call(widened, [*inputs, poisoned((128, 128))], None), "sm_90a") == {16}


ON_GPU = {
    "attention": (lambda: attention(E4M3, 1000, 128, (4, 2)), {"prepass": ("v",), "swap": False}),
    "attention with no pre-pass": (lambda: attention(E4M3, 1000, 128, along_keys=True), {"prepass": ()}),
    "quantizing": (lambda: quantizing(E5M2, m=300, n=256, k=1024), {"prepass": ()}),
    **{name: (lambda name=name: cached(name, 16, 1000), {"prepass": (), "swap": True}) for name in CACHES},
}


def test_the_cases_build():
    sources = [make().source("sm_90a", **constraints) for make, constraints in list(ON_GPU.values())[::3]]
    assert not any(x.spilled_bytes for build in compile_sources(sources, "sm_90a") for x in build.entries)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_GPU)
def test_on_the_device(name):
    make, constraints = ON_GPU[name]
    call = make()
    call.scheduled("sm_90a", **constraints)(*(arguments := to_device(call.arguments, "cuda")))
    call.check(*to_device(arguments, "cpu"))


@pytest.mark.parametrize(("depth", "keys"), [(192, 64), (64, 256)])
def test_a_long_tile_of_k_is_summed_in_short_parts(depth, keys):
    call, constraints = attention(E4M3, depth=depth), {"j": keys, "swap": False}
    assert multiplied_bits(call, "sm_90a", **constraints) == {8}
    call.run("sm_90a", **constraints)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("name", ["e4m3", "NVFP4"])
def test_values_go_to_shared_memory_in_whole_chunks(name, swap):
    call, constraints = cached(name), {"prepass": (), "swap": swap}
    last = max(op.location.line for op in call.plan("sm_90a", **constraints).main.body.find(Mma))
    stores = [x for x in steps(call, "sm_90a", **constraints) if x.name == "store_shared" and x.location.line == last]
    assert {x.attrs["nbytes"] for x in stores} == {16}
    call.run("sm_90a", **constraints)
