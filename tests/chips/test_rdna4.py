"""A sample for gfx1200 and gfx1201. `make test ARCH=gfx1201` runs every kernel on one of them."""

import re
from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tests.emit.test_amd_code import MATRIX, main_loop
from tests.fuzz.cases import Case
from tests.support import calls, casts, integer_calls
from tests.support.calls import BF16, F16, TRANSPOSED, Call, draw, expect
from tests.support.operands import poisoned
from tilewright.cli.calls import record
from tilewright.cli.problem import find_problems
from tilewright.runtime.toolchains import compile_sources

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TILES = {"m": 64, "n": 64, "warps": 4, "prepass": (), "split_k": 1}


@tw.kernel
def adapted_matmul(x, w, down, up, y):
    for m, n in tw.grid(*y.shape):
        acc, low = tw.zeros(m, n), tw.zeros(m, down.shape[0])
        for k in tw.loop(x.shape[1]):
            acc += x[m, k] @ w[n, k].T
            low += x[m, k] @ down[:, k].T
        y[m, n] = acc + low.to(up.dtype) @ up[n, :].T


def low_rank():
    inputs, (x, w, down, up) = draw(((37, 160), BF16), ((50, 160), tw.MXFP4), ((16, 160), BF16), ((50, 16), BF16))

    def check(*arguments):
        magnitude = calls.SUM_ERROR * x.abs() @ w.abs().T + 2**-8 * x.abs() @ down.abs().T @ up.abs().T
        expect(arguments[-1], x @ w.T + x @ down.T @ up.T, magnitude, 1)

    return Call(adapted_matmul, [*inputs, poisoned((37, 50))], check)


@tw.kernel
def least_distances(points, centres, norms, least):
    for m in tw.grid(points.shape[0]):
        own, best = points[m, :], tw.full(m, value=2**31 - 1)
        for n in tw.loop(centres.shape[0]):
            best = tw.minimum(best, (norms[n][None, :] - 2 * (own @ centres[n, :].T)).min(1))
        least[m] = best


def nearest():
    generator = torch.Generator().manual_seed(0)
    points, centres = (torch.randint(256, (rows, 96), generator=generator).byte() for rows in (45, 150))
    centres = centres.view(torch.int8)
    norms = centres.long().square().sum(1)
    wanted = (norms - 2 * points.long() @ centres.long().T).amin(1)
    arguments = [points, centres, norms.int(), poisoned((45,), torch.int32)]
    return Call(least_distances, arguments, lambda *arguments: calls.same(arguments[-1], wanted))


@tw.kernel
def symmetrize(x, halves, y):
    for b in tw.grid(tw.each(x.shape[0])):
        halves[b, :, :] = 0.5 * x[b, :, :]
        for i in tw.loop(x.shape[1]):
            y[b, i, :] = halves[b, i, :] + halves[b, :, i].T


def symmetric():
    (argument,), (x,) = draw(((3, 40, 40), F16))
    arguments = [argument, poisoned(x.shape), poisoned(x.shape)]
    return Call(symmetrize, arguments, lambda *arguments: expect(arguments[-1], (x + x.mT) / 2, error=0))


# With the instruction that each pair of formats should take.
PRODUCTS = {
    "bf16": (lambda: calls.matmul(70, 41, 328), "f32_16x16x16_bf16"),
    "f16, turned": (lambda: calls.matmul(72, 40, 328, F16, b=TRANSPOSED), "f32_16x16x16_f16"),
    "e4m3 by e5m2": (lambda: calls.matmul(70, 41, 416, E4M3, E5M2), "f32_16x16x16_fp8_bf8"),
    "int8 by uint8": (lambda: integer_calls.product(70, 41, 416, torch.int8, torch.uint8), "i32_16x16x16_iu8"),
    "NVFP4": (lambda: calls.matmul(70, 41, 576, tw.NVFP4), "f32_16x16x16_f16"),
    "MXFP8 by MXFP4": (lambda: calls.matmul(70, 41, 768, tw.MXFP8, tw.MXFP4), "f32_16x16x16_bf16"),
}
KERNELS = {
    "attention": lambda: calls.attention(1, 70, 90, 64, causal=True),
    "cast": lambda: casts.store(37, 96, tw.NVFP4),
    "low rank": low_rank,
    "nearest": nearest,
    "symmetric": symmetric,
}


def compiled(call, arch, **constraints):
    (binary,) = compile_sources([call.source(arch, **constraints)], arch)
    assert f'amdgcn-amd-amdhsa--{arch}"' in binary.assembly and ".wavefront_size: 32" in binary.assembly
    assert not any(entry.spilled_bytes for entry in binary.entries)
    return binary


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_right_and_takes_its_instruction(name):
    (make, instruction), tiles = PRODUCTS[name], TILES | {"swap": False}
    for way in "gfx1201", "gfx1201 text":
        make().run(way, **tiles)
    loop = main_loop(compiled(make(), "gfx1201", **tiles))
    assert set(re.findall(MATRIX, loop)) == {f"wmma_{instruction}"}
    assert "buffer_load_b128" in loop and "ds_load_b128" in loop and not re.search("global_load|flat_", loop)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_right_on_the_smaller_chip(name):
    for way in "gfx1200", "gfx1200 text":
        KERNELS[name]().run(way)
    compiled(KERNELS[name](), "gfx1200")


def test_a_large_product_has_loads_in_flight_while_it_multiplies_and_no_bank_conflict():
    arguments = [torch.empty(4096, 4096, dtype=BF16, device="meta") for _ in range(3)]
    call = Call(calls.kernels.matmul, arguments, None)
    loop = main_loop(compiled(call, "gfx1201"))
    assert "s_wait_loadcnt" not in loop[loop.rindex("buffer_load") : loop.rindex("v_wmma")]
    assert loop.rindex("buffer_load") < loop.index("v_wmma")
    assert "conflict" not in call.kernel.explain("gfx1201", *arguments).partition("Slow paths\n")[2]


def test_a_cache_is_emptied_after_the_barrier_at_which_other_waves_stores_have_ended():
    steps = re.findall(
        r"s_wait_storecnt|s_barrier_wait|global_inv|global_load", compiled(symmetric(), "gfx1201").assembly
    )
    assert re.search("s_wait_storecnt s_barrier_wait global_inv .*global_load", " ".join(steps))


@pytest.mark.parametrize("is_causal", [0, 1])
def test_a_crowded_loop_computes_its_addresses_afresh_and_does_not_spill(is_causal):
    (problem,) = find_problems(["attention_backward"])
    arguments = {"heads": 3, "length": 1000, "depth": 128, "causal": is_causal, "seed": 1}
    for call in record(problem, replace(problem.first_case, arguments=arguments)):
        assert not any(launch.spilled_bytes for launch in call.build("gfx1201").launches)


def test_where_a_format_fixes_a_large_tile_its_k_shrinks():
    case = Case(41)
    case.constraints["gfx1201"] = {}
    assert case.simulate("gfx1201") == "passed"
