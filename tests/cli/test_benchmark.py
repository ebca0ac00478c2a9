"""The method and the arithmetic, on a pretended GPU whose clock is scripted. Nothing here depends on speed."""

import base64
import contextlib
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tilewright.cli.benchmark import limit_us
from tilewright.cli.evaluate import Gpu, find_gpu
from tilewright.cli.problem import Work
from tilewright.runtime import timing
from tilewright.runtime.chips import Chip

CARD = Gpu(torch.device("cpu"), "NVIDIA H200", Chip("sm_90a", 132), cache_bytes=10_000)


@pytest.fixture
def log(folder, edit, monkeypatch):
    """Ours takes m microseconds, and the peer m * m / 8. Returns the pauses and the graphs replayed."""
    state = SimpleNamespace(now=0.0, capturing=None, log=[])

    class Graph(list):
        def replay(self):
            state.now += sum(us for *_, us in self)
            state.log.append(self)

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.us = state.now

        def elapsed_time(self, end):
            return (end.us - self.us) / 1e3

    @contextlib.contextmanager
    def capture(graph):
        state.capturing = graph
        yield
        state.capturing = None

    def tick(name, a, us):
        if state.capturing is not None:
            state.capturing.append((name, a.data_ptr(), us))
        else:
            state.now += us

    for name, fake in {"CUDAGraph": Graph, "Event": Event, "graph": capture, "synchronize": lambda: None}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr("builtins.tick", tick, raising=False)
    monkeypatch.setattr(timing, "time", SimpleNamespace(sleep=state.log.append, perf_counter=lambda: state.now / 1e6))
    monkeypatch.setattr(timing, "_flush", lambda: state.log.append("flush"))
    edit("kernel.py", "    return c", '    tick("ours", a, len(a))\n    return c')
    edit("reference.py", "(data[0] @ data[1].T).relu_()", 'tick("peer", data[0], len(data[0]) ** 2 / 8)')
    cases = '"m": 16, "n": 16, "k": 16, "seed": 3}\n  - {"m": 64, "n": 16, "k": 16'
    edit("task.yml", '"m": 1024, "n": 1024, "k": 1024', cases)
    return state.log


def report():
    return json.loads(Path("out.json").read_text())


def test_ratios_are_the_peers_time_over_ours(log, run):
    output = run("bench", "relu_gemm", "--json", "out.json", gpu=CARD)
    assert output.startswith("NVIDIA H200 (sm_90a)")
    assert re.search(r"m=64 n=16 k=16 seed=3 +64.0 \(64.0-64.0\) .* 512.0 \(512.0-512.0\) +8.00", output)
    assert re.search(r"geometric mean +32.0 +57735.03 +128.0 +4.00", output)
    (problem,) = report()["problems"]
    assert (problem["geomean_us"], problem["geomean_ratios"]) == (pytest.approx(32), {"torch": pytest.approx(4)})
    assert problem["cases"][0] == {
        "case": {"m": 16, "n": 16, "k": 16, "seed": 3},
        "bytes": 1536,
        "flops": 8192,
        "us": pytest.approx(16),
        "rounds_us": pytest.approx([16] * 5),
        "gb_per_s": pytest.approx(0.096),
        "tflop_per_s": pytest.approx(0.000512),
        "limit_us": pytest.approx(1536 / 4.8e6),
        "may_be_warm": False,
        "missing_peers": {},
        "peers": {"torch": {"us": pytest.approx(32), "rounds_us": pytest.approx([32] * 5), "ratio": pytest.approx(2)}},
    }


def test_contestants_take_turns_after_a_pause_on_inputs_that_exceed_l2_four_times(log, run):
    run("bench", "relu_gemm", gpu=CARD)
    first_case = log[: len(log) // 2]
    names = ["pause" if isinstance(entry, float) else entry[0][0] for entry in first_case]
    assert names == (["pause"] + ["ours"] * 11 + ["pause"] + ["peer"] * 11) * 5
    assert first_case[12] == pytest.approx(8 * 11 * len(first_case[1]) * 16e-6)  # eight times the turn before it
    for graph in first_case[1], first_case[-1]:
        assert len({address for _, address, _ in graph}) * 1536 > 4 * CARD.cache_bytes


def test_a_slow_contestant_gets_fewer_replays(log, edit, run):
    edit("kernel.py", "len(a))\n    return c", "7000)\n    return c")
    run("bench", "relu_gemm", gpu=CARD)
    assert len(log[1]) == 27  # calls, which take 0.189 s
    names = ["pause" if isinstance(entry, float) else entry[0][0] for entry in log[:16]]
    assert names == ["pause"] + ["ours"] * 3 + ["pause"] + ["peer"] * 11


def test_a_wrong_case_is_not_timed_and_leaves_no_mean(log, edit, run):
    edit("kernel.py", "    return c", "    c[20:21] += 1\n    return c")
    output = run("bench", "relu_gemm", "--json", "out.json", gpu=CARD, code=1)
    assert "m=64 n=16 k=16 seed=3: 16 of 1024 elements" in output
    assert "geometric mean" not in output
    (problem,) = report()["problems"]
    assert ([case["case"]["m"] for case in problem["cases"]], problem["geomean_us"]) == ([16], None)
    assert [failure["case"]["m"] for failure in problem["failed"]] == [64]


def test_a_peer_that_fails_is_missing_and_fails_nothing(log, edit, run):
    edit("reference.py", "** 2 / 8", "/ (len(data[0]) - 16)")
    assert "'torch' is missing: ZeroDivisionError" in run("bench", "relu_gemm", "--json", "out.json", gpu=CARD)
    (problem,) = report()["problems"]
    assert (problem["geomean_us"], problem["geomean_ratios"]) == (pytest.approx(32), {})


def test_what_cannot_be_timed_or_saved_is_refused_at_once(log, run):
    assert "torch finds none" in run("bench", "relu_gemm", code=1)
    assert "a GPU of gfx950, and torch finds sm_90a" in run("bench", "relu_gemm", "--arch", "gfx950", gpu=CARD, code=1)
    assert "absent/out.json" in run("bench", "relu_gemm", "--json", "absent/out.json", gpu=CARD, code=1)
    assert not log


@pytest.mark.parametrize(
    ("name", "work", "us"),
    [
        ("NVIDIA H100 80GB HBM3", Work(3_350_000, 1), 1),
        ("NVIDIA H100 80GB HBM3", Work(1, 989_000_000, "nvfp4"), 1),
        ("NVIDIA B200", Work(1, 18_000_000_000, "nvfp4"), 2),
        ("Another card", Work(1, 1), None),
    ],
)
def test_the_limit_is_the_longer_of_two_times_on_the_unit_that_takes_the_operands(name, work, us):
    assert limit_us(name, work) == us


@pytest.mark.parametrize("clock", ["queue", "host"])
def test_a_submission_is_queued_behind_a_flush_and_host_time_has_no_rates(log, edit, run, clock):
    """A graph would miss a submission's launches on the default stream."""
    if clock == "host":
        edit("task.yml", "format: 1", "format: 1\n  clock: host")
    options = ["--submission", "relu_gemm/kernel.py"] if clock == "queue" else []
    edit("kernel.py", "    relu_gemm(a, b, c)", "    c.copy_((a.float() @ b.float().T).relu())")
    run("bench", "relu_gemm", *options, "--json", "out.json", gpu=CARD)
    (problem,) = report()["problems"]
    assert (problem["clock"], problem["geomean_us"]) == (clock, pytest.approx(32))
    assert (problem["cases"][0]["limit_us"] is None) == (clock == "host")
    assert [entry for entry in log if not isinstance(entry, float)] == ["flush"] * 220 * (clock == "queue")


def test_the_protocols_benchmark_has_its_keys_in_nanoseconds(log, edit, popcorn):
    edit("kernel.py", "    relu_gemm(a, b, c)", "    c.copy_((a.float() @ b.float().T).relu())")
    keys = popcorn("bench", "relu_gemm", gpu=CARD)
    fields = "spec", "runs", "mean", "std", "err", "best", "worst"
    assert list(keys) == ["benchmark-count", *(f"benchmark.{i}.{x}" for i in (0, 1) for x in fields), "check"]
    assert (keys["benchmark.1.spec"], keys["check"]) == ("m: 64; n: 16; k: 16; seed: 3", "pass")
    assert [float(keys[f"benchmark.1.{x}"]) for x in fields[2:]] == pytest.approx([64e3, 0, 0, 64e3, 64e3], abs=1e-3)
    report = popcorn("bench", "relu_gemm", "--mode", "profile", gpu=CARD)["benchmark.0.report"]
    assert b"aten::mm" in base64.b64decode(report, b"+*")


@pytest.mark.parametrize(("mode", "calls", "code"), [("benchmark", 30, 112), ("leaderboard", 60, 0)])
def test_the_protocol_checks_timed_results_too(log, edit, popcorn, mode, calls, code):
    """The first case has 27 inputs. So call 30 is amid its first sample, and call 60 amid its second."""
    lazy = f"    if next(calls) != {calls}:\n        c.copy_((a.float() @ b.float().T).relu())"
    edit("kernel.py", "    relu_gemm(a, b, c)", lazy)
    edit("kernel.py", "import tilewright as tw", "import itertools, tilewright as tw; calls = itertools.count()")
    keys = popcorn("bench", "relu_gemm", "--mode", mode, gpu=CARD, code=code)
    assert (keys["benchmark.0.status"], keys["check"]) == ("fail", "fail")
    assert "benchmark.1.mean" in keys


@pytest.mark.gpu
def test_the_documented_problem_is_timed_on_the_gpu(folder, run):
    run("bench", folder, "--json", "out.json", gpu=find_gpu())
    assert report()["problems"][0]["geomean_ratios"]["torch"] > 0
