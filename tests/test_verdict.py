"""The verdict that `explain` opens with, against measurements, data sheets, and calls that have one known fault.

`python -m tests.test_verdict` compares its time with every case of docs/performance.json.
"""

import json
import re
import statistics
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import tilewright as tw
from tests.idioms import kernels as idioms
from tests.runtime.kernels import matmul
from tests.test_explain import cache_folder, meta, remove_compilers, without_building  # noqa: F401
from tilewright.cli.calls import record
from tilewright.cli.problem import find_problems
from tilewright.runtime import cute
from tilewright.targets import TARGETS

REPORT = json.loads((Path(__file__).parents[1] / "docs" / "performance.json").read_text(encoding="utf-8"))
MEASURED = {problem["name"]: problem["cases"] for problem in REPORT["problems"] if problem["clock"] != "host"}
# GB/s, and dense bf16 TFLOP/s: of an A100 80GB, an L40S, an H100, a B200, an MI300X and an MI355X.
SHEETS = {
    "sm_80": (2039, 312),
    "sm_89": (864, 362),
    "sm_90a": (3350, 989),
    "sm_100a": (7700, 2250),
    "gfx942": (5300, 1307),
    "gfx950": (8000, 2517),
}


@tw.kernel
def double(x, y):
    for m, n in tw.grid(*x.shape):
        y[m, n] = 2 * x[m, n]


def verdict(kernel, *args, arch="sm_90a", **kwargs):
    """Its three lines, by their titles."""
    title, first, *_ = kernel.explain(arch, *args, **kwargs).split("\n\n")
    assert first.startswith("Verdict\n") and "\n" not in title
    return dict(line.split(": ", 1) for line in first.replace("\n    ", " ").split("\n  ")[1:])


def microseconds(lines):
    return float(re.match(r"about ([\d,.]+) µs", lines["Time"])[1].replace(",", ""))


def expected_over_measured(name, measured):
    (problem,) = find_problems([name])
    arguments = {key: tuple(x) if isinstance(x, list) else x for key, x in measured["case"].items()}
    calls = record(problem, replace(problem.first_case, arguments=arguments))
    return sum(microseconds(verdict(call.kernel, *call.args, **call.kwargs)) for call in calls) / measured["us"]


def product(m, n, k, dtype=torch.bfloat16):
    return meta(m, k, dtype=dtype), meta(n, k, dtype=dtype), meta(m, n)


@pytest.mark.parametrize("name", ["bf16_gemm", "nvfp4_linear", "nvfp4_gemv", "attention", "mxfp8_cast", "rms_norm"])
def test_the_time_is_near_what_an_h100_took(name):
    assert 1 / 1.3 < expected_over_measured(name, MEASURED[name][0]) < 1.3


@pytest.mark.parametrize("arch", TARGETS)
def test_a_copy_and_a_matmul_are_near_the_data_sheet_and_only_hopper_claims_to_be_timed(arch):
    copy = verdict(double, meta(16384, 8192), meta(16384, 8192, dtype=torch.float32), arch=arch)
    assert copy["Bound by"] == "memory bandwidth, for 810 MB." and "y has 67% of them" in copy["Try"]
    assert ("on an H100" in copy["Time"]) == (arch == "sm_90a") != ("only the model's estimate" in copy["Time"])
    if arch in SHEETS:
        multiplied, (gigabytes, teraflops) = (
            verdict(tw.kernel(matmul), *product(8192, 8192, 8192), arch=arch),
            SHEETS[arch],
        )
        assert 0.95 < microseconds(copy) / (6 * 16384 * 8192 / gigabytes / 1e3) < 1.4
        assert 1 < microseconds(multiplied) / (2 * 8192**3 / teraflops / 1e6) < 1.6
        assert multiplied["Bound by"] == "the matrix unit." and "runs in bf16. With both" in multiplied["Try"]


def test_a_loops_bounds_are_computed():
    def time(window):
        tensors = [meta(1, 32, 8192, 128) for _ in range(4)]
        return microseconds(verdict(idioms.windowed_attention, *tensors, meta(1, 32, 8192), window))

    causal, pairs = time(8192), 32 * 8192**2 / 2
    assert 1.2 < causal / (4 * 128 * pairs / SHEETS["sm_90a"][1] / 1e6) < 2
    assert 0.2 < time(1024) / causal < 0.33  # 23% of the pairs, and the tiles at both edges


def test_what_only_the_data_can_tell_is_named():
    q, cache, table = meta(64, 16, 576), meta(1024, 64, 576), meta(64, 16, dtype=torch.int32)
    arguments = q, cache, table, meta(64, dtype=torch.int32), meta(64, 16, 512), 0.1
    assert "the loop over j, whose bounds are loaded, visits 1,024" in verdict(idioms.latent_decode, *arguments)["Time"]
    counts = meta(2**24, dtype=torch.uint8), meta(256, dtype=torch.int32)
    assert "merges into counts lose when they collide" in verdict(idioms.histogram, *counts)["Time"]


def test_a_price_that_only_rules_a_schedule_out_is_no_time():
    (problem,) = find_problems(["latent_attention"])
    call = record(problem, problem.first_case)[0]
    hopper, blackwell = (verdict(call.kernel, *call.args, arch=x, **call.kwargs) for x in ("sm_90a", "sm_100a"))
    assert microseconds(blackwell) < 2 * microseconds(hopper)


@tw.kernel
def powers(x, y):
    for m, n in tw.grid(*x.shape):
        tile = x[m, n]
        for _ in range(12):
            tile = tw.exp(-tile)
        y[m, n] = tile


def scheduled(**choices):
    return tw.kernel(matmul)._with_schedule("sm_90a", split_k=1, cluster=1, **choices)


def nvfp4(*shape):
    return tw.Scaled.empty(shape, tw.NVFP4, device="meta")


def with_a(a):
    return a, *product(4096, 4096, 4096)[1:]


@pytest.mark.parametrize(
    ("kernel", "args", "bound", "advice"),
    [
        (double, (meta(8, 64), meta(8, 64)), "the fixed time", "too small"),
        (double, (meta(2**18, 255), meta(2**18, 255)), "", r"py:\d+: x is accessed in pieces.* pad them"),
        (powers, (meta(4096, 4096), meta(4096, 4096)), "the threads'", r"test_verdict.py:\d+ has 9\d%.*tw.exp2"),
        (
            idioms.recurrence,
            (meta(64, 4096), meta(64, dtype=torch.int32), meta(64, 4096)),
            "the latency",
            "over t waits",
        ),
        (scheduled(m=128, n=128), product(256, 256, 2**16), "", "3% of 132.*split_k"),
        (scheduled(m=64, n=16, k=64), product(4096, 4096, 4096), "the L2", "Larger tiles than m=64, n=16, k=64"),
        (tw.kernel(matmul), product(4096, 4096, 4096, torch.float32), "", r"3 bf16.*\.to\(\)"),
        (scheduled(prepass=("b",)), (meta(16, 8192), nvfp4(8192, 8192), meta(16, 8192)), "memory", "Preparing b in"),
        (scheduled(prepass=()), (meta(16, 8192), nvfp4(8192, 8192), meta(16, 8192)), "the threads'", "decode b for"),
        (scheduled(prepass=()), with_a(meta(4096, 4097)[:, :4096]), "", "unpipelined: its.* pad them"),
        (scheduled(prepass=()), with_a(meta(4096, 8192)[:, ::2]), "", "unpipelined: no axis.* pad them"),
    ],
    ids=[
        "tiny",
        "odd rows",
        "arithmetic",
        "serial",
        "idle",
        "small tiles",
        "fp32",
        "pre-pass",
        "decoding",
        "odd address",
        "strided",
    ],
)
def test_the_advice_names_the_fault(kernel, args, bound, advice):
    lines = verdict(kernel, *args)
    assert lines["Bound by"].startswith(bound) and re.search(advice, lines["Try"])


def test_an_empty_call_takes_no_time():
    assert verdict(double, meta(0, 64), meta(0, 64)) == {"Time": "none, since the grid is empty."}


if __name__ == "__main__":
    errors = []
    with mock.patch.object(cute, "version", lambda: None):  # building would take far longer
        for name, case in ((name, case) for name, cases in MEASURED.items() for case in cases):
            ratio = expected_over_measured(name, case)
            errors.append(max(ratio, 1 / ratio))
            print(f"{ratio:.2f} of {case['us']:7.1f} µs: {name} {case['case']}")
    print(f"{len(errors)} cases. The median is off by a factor of {statistics.median(errors):.2f}.")
    print(", ".join(f"{sum(x <= factor for x in errors)} are within {factor}" for factor in (1.1, 1.25, 1.5, 2)))
