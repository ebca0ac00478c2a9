"""The machine itself, on hand-written text: it gets a sound kernel right, and notices each kind of fault."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.hip_cpu import Fault, run_source
from tilewright.core.dtypes import I64
from tilewright.core.index import Var, expr
from tilewright.core.schedule import Schedule
from tilewright.ir.thread import Function, Module

PRELUDE = """
using f4 = float __attribute__((ext_vector_type(4)));
using b8 = __bf16 __attribute__((ext_vector_type(8)));
extern "C" __attribute__((global)) void example(long x, long y) {
    __attribute__((shared, aligned(1024))) char lds[4096];
    int thread = __builtin_amdgcn_workitem_id_x(), lane = thread % 64;
    int wave = __builtin_amdgcn_readfirstlane(thread / 64), item = __builtin_amdgcn_workgroup_id_x() * 128 + thread;
"""

# Wave w copies rows 16w to 16w + 15 of x, which is 32 x 32, and multiplies them by the other wave's.
PRODUCT = """
    auto buffer = __builtin_amdgcn_make_buffer_rsrc((void*)x, 0, 2048, 0x27000);
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, lds + 1024 * wave, 16, 16 * thread, 0, 0, 0);
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, lds + 2048 + 256 * wave, 4, 4 * thread, 0, 0, 0);
    __builtin_amdgcn_s_waitcnt(0x0f71);
    __builtin_amdgcn_s_barrier();
    int at = lane % 16 * 64 + lane / 16 * 16;
    b8 a = *(b8*)(lds + 1024 * wave + at), b = *(b8*)(lds + 1024 * (1 - wave) + at);
    f4 c = __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, f4{}, 0, 0, 0);
    for (int r = 0; r < 4; ++r) ((float*)y)[(16 * wave + lane / 16 * 4 + r) * 16 + lane % 16] = c[r];
"""


def run(body, x, y, blocks=1):
    parameters = [Var("x", I64), Var("y", I64)]
    function = Function("example", parameters, [], expr(blocks), 128, 4096)
    module = Module("example", "gfx950", Schedule(), parameters, [], [function])
    run_source(PRELUDE + body + "}", module, dict(zip(parameters, (x, y))))
    return y


def product_is_right(body, rows_in_range=32):
    x = torch.randint(-99, 99, (32, 32), generator=torch.Generator().manual_seed(0)).bfloat16()
    y = run(body, x, torch.full((32, 16), torch.nan))
    x[rows_in_range:] = 0
    top, bottom = x.float().split(16)
    return torch.equal(y, torch.cat([top @ bottom.T, bottom @ top.T]))


def altered(old, new):
    assert old in PRODUCT
    return PRODUCT.replace(old, new)


def test_a_sound_kernel_is_right():
    assert product_is_right(PRODUCT)


def test_copies_past_a_buffer_give_zeros():
    assert product_is_right(altered("0, 2048,", "0, 20 * 64,"), rows_in_range=20)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0x0f71", "0x0f72"),
        ("__builtin_amdgcn_s_barrier();", ""),
        ("lds + 2048 + 256 * wave", "lds + 256 * wave"),  # a copy in flight over what is read
    ],
)
def test_a_race_gives_wrong_numbers(old, new):
    assert not product_is_right(altered(old, new))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("0, 2048, 0x27000);", "0, 4096, 0x27000); thread += 1;", "copies 4 bytes at .* outside every tensor"),
        ("* 16 + lane % 16]", "* 16 + lane % 16 + 1]", "stores 4 bytes at .* outside every tensor"),
        ("1024 * (1 - wave) + at", "4096 + at", r"loads 16 bytes .* LDS \+ 4096"),
        ("1024 * (1 - wave) + at", "8 + at", "misaligned"),
        ("lds + 2048 + 256 * wave", "lds + 4000", "past its end"),
        ("lds + 2048 + 256 * wave", "lds + 4 * thread", "scalar registers"),
        ("__builtin_amdgcn_s_barrier", "if (wave) __builtin_amdgcn_s_barrier", "some waves end"),
        ("__builtin_amdgcn_s_barrier", "if (lane) __builtin_amdgcn_s_barrier", "parts from its wave"),
        ("__builtin_amdgcn_s_barrier", "lds[4000] = 1; __builtin_amdgcn_s_barrier", "lgkmcnt"),
    ],
)
def test_a_fault_is_named(old, new, fault):
    with pytest.raises(Fault, match=fault):
        product_is_right(altered(old, new))


def test_lanes_exchange_values():
    body = "((int*)y)[thread] = __builtin_amdgcn_ds_bpermute(4 * (lane ^ 5), ((int*)x)[thread]);"
    x = torch.arange(128, dtype=torch.int32)
    assert torch.equal(run(body, 3 * x, torch.zeros_like(x)), 3 * (x ^ 5))


def test_narrow_floats_widen_as_ml_dtypes_says():
    body = """
        int word = ((unsigned char*)x)[item] << 16 | 0x5500AA55;
        auto pair = __builtin_amdgcn_cvt_scalef32_pk_f16_fp4(word, 0.25f, 2);
        float e4m3 = __builtin_amdgcn_cvt_f32_fp8(word, 2), e5m2 = __builtin_amdgcn_cvt_f32_bf8(word, 2);
        ((f4*)y)[item] = f4{e4m3, e5m2, pair.x, pair.y};
    """
    codes = np.arange(256, dtype=np.uint8)
    got = run(body, torch.from_numpy(codes), torch.zeros(256, 4), blocks=2)
    fp4 = [half.view(ml_dtypes.float4_e2m1fn).astype(np.float32) / 4 for half in (codes & 15, codes >> 4)]
    fp8 = [codes.view(dtype).astype(np.float32) for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]
    np.testing.assert_array_equal(got, np.stack(fp8 + fp4, 1))


@pytest.mark.parametrize(("name", "dtype"), [("_Float16", torch.float16), ("__bf16", torch.bfloat16)])
def test_floats_narrow_as_torch_says(name, dtype):
    every = torch.arange(2**16, dtype=torch.int32).short().view(dtype).float()
    ties = (every / 2 + every.roll(1) / 2).view(torch.int32)
    x = torch.cat([every, *((ties + step).view(torch.float32) for step in (-1, 0, 1)), every * 1.0003])
    got = run(f"(({name}*)y)[item] = ((float*)x)[item];", x, torch.zeros(len(x), dtype=dtype), len(x) // 128)
    torch.testing.assert_close(got, x.to(dtype), rtol=0, atol=0, equal_nan=True)
