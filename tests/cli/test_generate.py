import re
import shutil
from pathlib import Path

import torch

from tilewright.cli import commands
from tilewright.cli.calls import record
from tilewright.cli.problem import Problem
from tilewright.runtime import clang

AMD = "--arch", "gfx950"
HIP = Path("generated/gfx950/relu_gemm.hip")
CALL = "    relu_gemm(a, b, c)\n"


def test_gen_writes_the_first_benchmark_for_every_target_and_prints_its_resources(folder, run):
    output = run("gen", "relu_gemm", "--all-cases")  # which also leaves in the cache what the GPU tests launch
    problem = Problem(folder)
    kernel = problem.custom_kernel.__globals__["relu_gemm"]
    tensors = [torch.empty(1024, 1024, dtype=torch.float16, device="meta") for _ in "abc"]
    for arch, path in ("gfx950", HIP), ("sm_90a", Path("generated/sm_90a/relu_gemm.py")):
        assert path.read_text() == kernel.source(arch, *tensors)
        launch = kernel.build(arch, *tensors).launches[0]
        assert re.search(rf"{path} +1 +{launch.block[0]} +{launch.registers} +{launch.shared_bytes} +0", output)


def test_check_writes_nothing_and_fails_until_the_source_is_fresh(folder, edit, run):
    assert f"{HIP} is missing" in run("gen", folder, *AMD, "--check", code=1)
    assert not Path("generated").exists()
    run("gen", folder, *AMD)
    before = HIP.read_bytes()
    run("gen", folder, *AMD, "--check")
    edit("kernel.py", "tw.maximum", "tw.minimum")
    assert f"{HIP} is stale" in run("gen", folder, *AMD, "--check", code=1)
    assert HIP.read_bytes() == before


def test_check_finds_strays_only_when_it_covers_every_problem(folder, run, monkeypatch):
    monkeypatch.setattr(commands, "find_problems", lambda names: [Problem(folder)])
    run("gen", *AMD, "--out", "a b")
    Path("a b/notes.txt").touch()
    run("gen", *AMD, "--out", "a b", "--check")
    Path("a b/gfx950/old.hip").touch()
    run("gen", folder, *AMD, "--out", "a b", "--check")
    assert "a b/gfx950/old.hip comes from no problem" in run("gen", *AMD, "--out", "a b", "--check", code=1)


def test_a_source_that_does_not_compile_fails_and_is_kept(folder, run, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))  # which remembers sources too
    monkeypatch.setattr("tilewright.dispatch.compile_job.emit", lambda module: "this is no HIP")
    assert "relu_gemm for gfx950" in run("gen", folder, *AMD, code=1)
    assert HIP.read_text() == "this is no HIP"
    assert "stale" not in run("gen", folder, *AMD, "--check", code=1)


def test_each_distinct_source_gets_a_file(folder, edit, run):
    edit("kernel.py", CALL, CALL * 2 + "    relu_gemm(a, b, c.new_empty(c.shape, dtype=float32))\n")
    edit("kernel.py", "import tilewright", "from torch import float32\nimport tilewright")
    run("gen", folder, *AMD)
    assert {path.name for path in HIP.parent.iterdir()} == {"relu_gemm.hip", "relu_gemm-2.hip"}


def test_two_problems_of_one_name_are_refused(folder, run):
    other = shutil.copytree(folder, "other/relu_gemm")
    assert f"would both write {HIP}" in run("gen", folder, other, *AMD, code=1)


def test_an_adapter_that_calls_no_kernel_is_refused(folder, edit, run):
    edit("kernel.py", CALL, "")
    assert "calls no kernel" in run("gen", folder, *AMD, code=1)


def test_all_cases_fills_a_cache_that_serves_real_tensors_with_no_compiler(folder, run, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    assert "for 3 of 3 cases" in run("gen", folder, *AMD, "--all-cases")
    monkeypatch.setattr(clang, "version", lambda: None)
    problem = Problem(folder)
    for case in *problem.task.tests, *problem.task.benchmarks:
        (call,) = record(problem, case)
        assert call.kernel.build("gfx950", *problem.generate_input(case, "cpu")).launches


def test_explain_prints_the_kernels_own_explanation(folder, run):
    problem = Problem(folder)
    (call,) = record(problem, problem.task.benchmarks[0])
    output = run("explain", folder, *AMD)
    assert output.startswith("relu_gemm m=1024 n=1024 k=1024 seed=3\n")
    assert call.explain("gfx950").strip() in output
