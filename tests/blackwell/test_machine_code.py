"""What NVIDIA's compilers make of the built-in problems for a B200."""

import functools
import importlib.metadata
import re
import subprocess
import tempfile
from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tests.blackwell.observed import ARCH
from tests.support import kernels
from tilewright.cli.calls import record
from tilewright.cli.problem import find_problems
from tilewright.runtime.toolchains import compile_sources

# The PTX kind of each one's multiplies, and their name in SASS.
MATMULS = {
    "bf16_gemm": ("f16", "UTCHMMA"),
    "fp8_gemm": ("f8f6f4", "UTCQMMA"),
    "int8_gemm": ("i8", "UTCIMMA"),
    "nvfp4_gemm": ("mxf4nvf4.block_scale.block16", "UTCOMMA"),
    "nvfp4_dual_gemm": ("mxf4nvf4.block_scale.block16", "UTCOMMA"),
    "mxfp4": ("mxf4.block_scale.block32", "UTCOMMA"),
    "mxfp8 pair": ("mxf8f6f4.block_scale.block32", "UTCQMMA"),
}
CONVERSIONS = {
    "nvfp4_gemv": ["F2FP.F16.E2M1.UNPACK_B", "HFMA2"],
    "nvfp4_cast": ["F2FP.SATFINITE.E2M1.F32.PACK_AB"],
    "mxfp8_cast": ["F2FP.E8.F32.PACK_AB", "F2FP.SATFINITE.E4M3.F32.PACK_AB"],
    "mxfp4 to bf16": ["F2FP.F16.E2M1.UNPACK_B", "F2FP.BF16.E8.UNPACK_B"],
}


def own_sources():
    def scaled(format, row_bytes):
        codes, scales = (torch.empty(x, dtype=torch.uint8, device="meta") for x in ((4096, row_bytes), 4096 * 128))
        return tw.Scaled(codes, scales, format, layout="128x4")

    fp4, fp8 = scaled(tw.MXFP4, 2048), scaled(tw.MXFP8, 4096)
    result = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    return {
        "mxfp4": kernels.matmul.source(ARCH, fp4, fp4, result),
        "mxfp8 pair": kernels.matmul._with_schedule(ARCH, pair=True).source(ARCH, fp8, fp8, result),
        "mxfp4 to bf16": kernels.copy.source(ARCH, fp4, result),
    }


@functools.cache
def binaries():
    sources = own_sources()
    for problem in find_problems([name for name in (*MATMULS, *CONVERSIONS) if name not in sources]):
        sources[problem.name] = record(problem, problem.first_case)[-1].source(ARCH)
    return dict(zip(sources, compile_sources(list(sources.values()), ARCH), strict=True))


def disassemble(code):
    nvdisasm = importlib.metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(code)
        return subprocess.check_output([nvdisasm, "--print-code", "--no-dataflow", file.name], text=True)


@functools.cache
def sass(name):
    return disassemble(binaries()[name].code)


@pytest.mark.parametrize("name", [*MATMULS, *CONVERSIONS])
def test_nothing_spills(name):
    assert {entry.spilled_bytes for entry in binaries()[name].entries} == {0}


@pytest.mark.parametrize("name", MATMULS)
def test_a_matmul_is_native(name):
    (kind, multiply), ptx = MATMULS[name], binaries()[name].assembly
    assert set(re.findall(r"tcgen05\.mma\.cta_group::\d\.kind::(\S+)", ptx)) == {kind}
    assert len(set(re.findall(r"cta_group::\d", ptx))) == 1
    assert ("UTCCP" in sass(name)) == ("block_scale" in kind)
    assert not [wanted for wanted in (multiply, "UTMALDG", "LDTM.16dp256bit") if wanted not in sass(name)]
    assert "UNPACK_B" not in sass(name)


@pytest.mark.parametrize("name", MATMULS)
def test_the_multiplying_warp_keeps_its_descriptors_in_uniform_registers(name):
    """Moving them there from one lane's registers takes longer than the multiplies that they describe."""
    iteration = re.search(r"UTC(CP|[HIQO]MMA).*?UTCBAR", sass(name), re.DOTALL)[0]
    assert not re.findall(r"R2UR\.BROADCAST|VOTEU", iteration)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_the_chip_converts_fp4_and_e8m0_itself(name):
    assert not [wanted for wanted in CONVERSIONS[name] if wanted not in sass(name)]


def test_the_descriptors_of_deep_queries_do_not_spill():
    (problem,) = find_problems(["attention"])
    arguments = {"heads": 1, "length": 300, "depth": 256, "causal": 1, "seed": 1}
    (call,) = record(problem, replace(problem.first_case, arguments=arguments))
    assert [launch.spilled_bytes for launch in call.build("sm_100a").launches] == [0]
