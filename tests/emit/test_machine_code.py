"""What the vendors' compilers make of the products that matter most."""

import functools
import importlib.metadata
import re
import subprocess

import pytest
import torch

import tilewright as tw
from tests.support import kernels
from tilewright.runtime.toolchains import compile_sources


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def nvfp4(*shape):
    codes, scales = (torch.empty(*shape[:-1], shape[-1] // n, dtype=torch.uint8, device="meta") for n in (2, 16))
    return tw.Scaled(codes, scales, tw.NVFP4)


CALLS = {
    "bf16": (kernels.matmul, half(4096, 4096), half(4096, 4096), half(4096, 4096)),
    "nvfp4": (kernels.matmul, nvfp4(128, 16384), nvfp4(7168, 16384), half(128, 7168)),
    "gated": (
        kernels.gated_matmul,
        nvfp4(1, 256, 7168),
        nvfp4(1, 4096, 7168),
        nvfp4(1, 4096, 7168),
        half(1, 256, 4096),
    ),
    "gemm": (kernels.gemm, half(4096, 4096), half(4096, 4096), half(4096, 4096), 1.0, 1.0),
    "attention": (kernels.attention, *(half(32, 4096, 128) for _ in range(4))),
}


@functools.cache
def binaries(arch, **constraints):
    sources = [
        kernel._with_schedule(arch, **constraints).source(arch, *arguments) for kernel, *arguments in CALLS.values()
    ]
    return dict(zip(CALLS, compile_sources(sources, arch)))


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
@pytest.mark.parametrize("name", CALLS)
def test_nothing_spills(name, arch):
    assert not any(entry.spilled_bytes for entry in binaries(arch)[name].entries)


@pytest.mark.parametrize("name", CALLS)
def test_hopper_copies_by_tma_and_ptxas_serialises_no_wgmma(name, tmp_path):
    ptx = binaries("sm_90a")[name].assembly
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx
    (tmp_path / "kernel.ptx").write_text(ptx.rstrip("\0"))
    ptxas = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    command = [ptxas, "-v", "-arch=sm_90a", "kernel.ptx"]
    log = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert "registers" in log
    assert not re.findall(r".*C75\d\d.*", log)


@pytest.mark.parametrize("name", ["bf16", "nvfp4", "gated", "gemm"])
def test_cdnas_main_loop_copies_16_bytes_to_lds_and_leaves_copies_in_flight(name):
    assembly = binaries("gfx950", stages=3)[name].assembly
    loops = re.findall(r"^(\.LBB\w+):[^\n]*Inner Loop Header(.*?)s_c?branch\w* \1$", assembly, re.MULTILINE | re.DOTALL)
    (loop,) = (body for _, body in loops if "v_mfma" in body)
    assert re.search(r"buffer_load_dwordx4 .* lds", loop)
    assert re.search(r"vmcnt\([1-9]", loop)
    assert not re.findall(r"vmcnt\(0\)|global_load|scratch_|ds_write", loop)


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_a_constant_may_be_divided_by_zero(arch):
    @tw.kernel
    def infinities(y):
        for m in tw.grid(*y.shape):
            y[m] = 1 / tw.zeros(m)

    assert infinities.build(arch, half(64)).launches
