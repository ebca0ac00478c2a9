import pytest
import torch

from tests.support.targets import TESTED
from tilewright.cli.evaluate import Gpu, choose_runner, find_gpu
from tilewright.cli.problem import find_problems
from tilewright.dispatch.kernel import Kernel
from tilewright.runtime.chips import Chip

CALL = "    relu_gemm(a, b, c)\n"
SMALL, LARGE = '"m": 20, "n": 24, "k": 64', '"m": 2048, "n": 2048, "k": 4096'


def test_the_documented_problem_passes_in_the_interpreter(folder, run):
    assert run("test", "relu_gemm").endswith("2 passed in the interpreter, on the CPU; 0 failed.\n")


@pytest.mark.parametrize("arch", TESTED)
def test_an_arch_that_is_absent_is_simulated(folder, run, monkeypatch, arch):
    seen, simulate = [], Kernel.simulate
    monkeypatch.setattr(Kernel, "simulate", lambda kernel, *args: seen.append(args[0]) or simulate(kernel, *args))
    assert f"2 passed in the simulator of {arch}" in run("test", folder, "--arch", arch)
    assert seen == [arch, arch]


@pytest.mark.parametrize(
    ("arch", "present", "where"),
    [
        (None, "sm_90a", "on the card (sm_90a)"),
        ("gfx950:xnack-", "gfx950", "on the card (gfx950)"),
        ("gfx950", "sm_90a", "in the simulator of gfx950, on the CPU"),
        (None, "sm_75", "in the interpreter, on the CPU (the GPU, sm_75, is no target)"),
    ],
)
def test_the_gpu_is_used_only_for_its_own_arch(arch, present, where):
    runner = choose_runner(arch, Gpu(torch.device("cuda", 0), "card", Chip(present, 8), 0), all_cases=False)
    assert runner.where == where
    assert (runner.device.type == "cuda") == where.startswith("on") == (runner.limit is None)


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (CALL + "    c[7, 3] += 0.125\n", "1 of 480 elements"),
        ("    relu_gemm(a[1:], b, c[1:])\n", "24 are NaN"),
        ("    c = c.new_empty(c.shape)\n    relu_gemm(a[1:], b, c[1:])\n", "24 are NaN"),
        ("    a.zero_()\n" + CALL, "elements are outside"),
        ("    relu_gemm(a, b[:, 8:], c)\n", "kernel.py:"),
    ],
    ids=["one element", "a row unwritten", "a row of its own buffer unwritten", "inputs changed", "bad arguments"],
)
def test_a_wrong_kernel_fails_each_case(folder, edit, run, adapter, message):
    edit("kernel.py", CALL, adapter)
    output = run("test", folder, code=1)
    assert message in output
    assert "0 passed in the interpreter, on the CPU; 2 failed." in output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return (data[0].double() @", "return (data[0].relu_().double() @", "`ref_kernel` writes to data[0]"),
        ("return (data[0].double() @", "(data[0].double() @", "`ref_kernel` returned None"),
        ("return [data[2]]", "[data[2]]", "`outputs` returned None"),
    ],
)
def test_a_reference_that_cannot_judge_is_refused(folder, edit, run, old, new, message):
    edit("reference.py", old, new)
    assert run("test", folder, code=1).count(message) == 2


def test_a_reference_may_write_to_the_outputs(folder, edit, run):
    edit("reference.py", "return (data[0].double() @", "return data[2].copy_(data[0].double() @")
    assert "2 passed" in run("test", folder)


def test_a_case_that_is_left_out_is_no_pass(folder, edit, run):
    edit("task.yml", SMALL, LARGE)
    output = run("test", folder)
    assert "left out  relu_gemm m=2048" in output
    assert "1 passed in the interpreter, on the CPU; 0 failed, 1 left out" in output


def test_a_problem_with_every_case_left_out_fails_until_all_are_asked_for(folder, edit, run):
    edit("reference.py", '"flops": 2', '"flops": 2**40')
    assert "no case ran" in run("test", folder, code=1)
    assert "2 passed" in run("test", folder, "--all-cases")


@pytest.mark.gpu
def test_the_documented_problem_passes_on_the_gpu(folder, run):
    gpu = find_gpu()
    assert f"2 passed on the {gpu.name}" in run("test", folder, gpu=gpu)


def test_a_problem_s_cases_share_the_simulator_s_limit(folder, run, monkeypatch):
    (problem,) = find_problems([str(folder)])
    larger = max(problem.task.tests, key=lambda case: problem.work(case).flops)
    monkeypatch.setattr("tilewright.cli.evaluate.SIMULATOR_LIMIT", problem.work(larger))
    output = run("test", folder, "--arch", "sm_90a")
    assert f"left out  relu_gemm {larger}" in output
    assert "1 passed in the simulator of sm_90a, on the CPU; 0 failed, 1 left out" in output
