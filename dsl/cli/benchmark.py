"""`tilewright bench`: checks each benchmark case, then times it beside the problem's peers.

A ratio is the peer's time over ours, so above one we are faster. A wrong result is never timed.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tilewright.cli.compare import check
from tilewright.cli.console import Failures, save_json, say, say_table, working_on
from tilewright.cli.evaluate import Gpu, Record, start_report
from tilewright.cli.problem import Problem, Work
from tilewright.cli.task import Case, ProblemError
from tilewright.core.errors import Error
from tilewright.runtime import timing
from tilewright.runtime.worker import Worker

_CLOCKS: dict[str, type[timing.Contestant]] = {"graph": timing.Graph, "queue": timing.Queue, "host": timing.Host}


class _Sheet(NamedTuple):
    """Dense rates. Operands that the part has no unit for are exact in bf16, and have its rate."""

    gb_per_s: int
    bf16: int  # TFLOP/s, as are the rest
    fp8: int
    mxfp4: int | None = None
    nvfp4: int | None = None

    @property
    def int8(self) -> int:
        return self.fp8


# By a part of the device's name. The first that matches counts.
_SHEETS = {
    "H100 80GB HBM3": _Sheet(3350, 989, 1979),
    "H100 PCIe": _Sheet(2000, 756, 1513),
    "H100 NVL": _Sheet(3900, 835, 1671),
    "H200 NVL": _Sheet(4800, 835, 1671),
    "NVIDIA H200": _Sheet(4800, 989, 1979),
    "NVIDIA B200": _Sheet(7700, 2250, 4500, 9000, 9000),
    "MI300X": _Sheet(5300, 1307, 2615),
    "MI325X": _Sheet(6000, 1307, 2615),
    "MI355X": _Sheet(8000, 2517, 5033, 10066),
}


def benchmark(
    problems: list[Problem], cases: Sequence[Case], gpu: Gpu, worker: Worker, out: Path | None, failures: Failures
) -> None:
    """The report is saved after each problem, so an interrupted run keeps what it measured."""
    report = start_report(out, gpu=gpu.name, arch=gpu.arch, torch=torch.__version__)
    say(f"{gpu.name} ({gpu.arch}), torch {torch.__version__}. A ratio is the peer's time over ours.")
    for problem in problems:
        with failures.caught(problem.name):
            if not (listed := cases or problem.task.benchmarks):
                raise ProblemError("Its task.yml lists no benchmark.", "Add a case under `benchmarks`.")
            timed, failed = [], []
            for number, case in enumerate(listed, 1):
                try:
                    with working_on(f"[{number}/{len(listed)}] {problem.name} {case}", is_logged=True):
                        timed.append((case, worker.call(_measure, problem, case, gpu)))
                except Error as error:
                    failures.add(f"{problem.name} {case}: {error}")
                    failed.append({"case": case.arguments, "error": str(error)})
            summary = _summarize(problem, [record for _, record in timed], failed)
            report["problems"].append(summary)
            save_json(out, report)
            _show(summary, [case for case, _ in timed])


def limit_us(gpu_name: str, work: Work) -> float | None:
    """The least time for `work` by the data sheet: the longer of memory's and arithmetic's. None if it has no sheet."""
    for part, sheet in _SHEETS.items():
        if part in gpu_name:
            tflop_per_s: int = getattr(sheet, work.operands) or sheet.bf16
            return max(work.bytes / sheet.gb_per_s / 1e3, work.flops / tflop_per_s / 1e6)
    return None


def tensor_bytes(data: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(data) if isinstance(leaf, torch.Tensor))


def _clock(problem: Problem) -> str:
    return problem.task.clock if problem.task.clock != "gpu" else "queue" if problem.submission else "graph"


def _measure(problem: Problem, case: Case, gpu: Gpu) -> Record:
    torch.cuda.empty_cache()
    work, clock = problem.work(case) if problem.has_work else None, _clock(problem)
    kind = _CLOCKS[clock]
    check(problem, case, gpu.device)

    def inputs(make: Callable[[], Any], nbytes: int = 0) -> list[Any]:
        if (first := make()) is None:
            return []
        copies = timing.copies_for(nbytes or tensor_bytes(first), gpu.cache_bytes)
        return [first, *(make() for _ in range(min(copies, kind.MOST_COPIES) - 1))]

    make_ours = partial(problem.generate_input, case, gpu.device)
    ours = kind(problem.custom_kernel, inputs(make_ours, work.bytes if work else 0))
    peers, missing = {}, {}
    for name, (make, call) in problem.peers.items():
        try:
            if theirs := inputs(partial(make, **case.arguments, device=gpu.device)):
                peers[name] = kind(call, theirs)
        except Exception as error:  # another's library may be absent, or refuse a shape or a chip in any way
            missing[name] = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    rounds, *others = timing.interleave([ours, *peers.values()])
    us, on_gpu = statistics.median(rounds), None if clock == "host" else work
    return {
        "case": case.arguments,
        "bytes": work and work.bytes,
        "flops": work and work.flops,
        "us": us,
        "rounds_us": rounds,
        "gb_per_s": on_gpu and on_gpu.bytes / us / 1e3,
        "tflop_per_s": on_gpu and on_gpu.flops / us / 1e6,
        "limit_us": on_gpu and limit_us(gpu.name, on_gpu),
        "may_be_warm": clock == "graph" and bool(work and timing.MOST_COPIES * work.bytes <= 4 * gpu.cache_bytes),
        "peers": {
            name: {"us": statistics.median(times), "rounds_us": times, "ratio": statistics.median(times) / us}
            for name, times in zip(peers, others)
        },
        "missing_peers": missing,
    }


def _summarize(problem: Problem, timed: Sequence[Record], failed: Sequence[Record]) -> Record:
    """A mean is given only over all the problem's cases, since one over fewer would look like the same figure."""

    def mean(figures: list[float | None]) -> float | None:
        return None if failed or None in figures else statistics.geometric_mean(filter(None, figures))

    ratios = {peer: mean([x["peers"].get(peer, {}).get("ratio") for x in timed]) for peer in _peers(timed)}
    return {
        "name": problem.name,
        "clock": _clock(problem),
        "cases": timed,
        "failed": failed,
        "geomean_us": mean([record["us"] for record in timed]),
        "geomean_limit_us": mean([record["limit_us"] for record in timed]),
        "geomean_ratios": {peer: ratio for peer, ratio in ratios.items() if ratio},
    }


def _peers(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(peer for record in records for peer in (*record["peers"], *record["missing_peers"])))


def _show(summary: Record, cases: Sequence[Case]) -> None:
    records, rows = summary["cases"], []
    peers = _peers(records)
    for case, record in zip(cases, records):
        rates = ["" if record[key] is None else f"{record[key]:.0f}" for key in ("gb_per_s", "tflop_per_s")]
        row = [str(case), _spread(record), *rates, _distance(record["us"], record["limit_us"])]
        for peer in peers:
            found, absence = record["peers"].get(peer), "missing" if peer in record["missing_peers"] else ""
            row += [_spread(found), f"{found['ratio']:.2f}"] if found else [absence, ""]
        rows.append(row)
    if us := summary["geomean_us"]:
        row = ["geometric mean", f"{us:.1f}", "", "", _distance(us, summary["geomean_limit_us"])]
        for ratio in map(summary["geomean_ratios"].get, peers):
            row += [f"{us * ratio:.1f}", f"{ratio:.2f}"] if ratio else ["", ""]
        rows.append(row)
    clock = " (host time)" if summary["clock"] == "host" else ""
    say(f"\n{summary['name']}{clock}{', against ' if peers else ''}{'; '.join(peers)}", "bold")
    say_table(["case"], ["ours, us", "GB/s", "TFLOP/s", "x limit", *["peer, us", "ratio"] * len(peers)], rows)
    for peer, reason in dict.fromkeys(pair for record in records for pair in record["missing_peers"].items()):
        say(f"The peer {peer!r} is missing: {reason}", "yellow")
    for case, record in zip(cases, records):
        if record["may_be_warm"]:
            say(f"{case} is too small to exceed the cache four times, so its times may be warm.", "yellow")


def _spread(record: Record) -> str:
    return f"{record['us']:.1f} ({min(record['rounds_us']):.1f}-{max(record['rounds_us']):.1f})"


def _distance(us: float, limit: float | None) -> str:
    return f"{us / limit:.2f}" if limit else ""
