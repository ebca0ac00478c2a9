"""The differential fuzzer.

    python -m tests.fuzz 0 500                            # the interpreter, the simulator and the HIP text
    python -m tests.fuzz 17 18 --show                     # one seed, with its kernel and tracebacks
    python -m tests.fuzz 0 500 --on mutants               # kernels that depend on a tile's size must be refused
    python -m tests.fuzz 0 5000 --having "int64 mask"     # only seeds that draw that; kinds.py has the names
    python -m tests.fuzz 0 300 --on build --arch sm_90a   # fills the cache; needs no GPU
    python -m tests.fuzz 0 300 --on gpu --workers 8       # runs from that cache; needs no compiler

The cache is the tests' own unless TILEWRIGHT_CACHE is set. The exit status is 1 if any seed failed.
"""

import argparse
import collections
import contextlib
import multiprocessing.connection
import os
import sys
import time
import traceback
from pathlib import Path

import torch

import tilewright as tw
from tests.fuzz.cases import Case
from tests.fuzz.draw import draw
from tilewright.dispatch.kernel import Kernel
from tilewright.runtime.launcher import open_device
from tilewright.runtime.toolchains import compile_sources
from tilewright.targets import TARGETS

WAYS = ("interpreter", "mutants", "simulator", "hip", "build", "gpu")  # all but "build" run the interpreter first
BATCH = 32  # sources for one start of a compiler


def describe(error, options):
    if options.show:
        traceback.print_exception(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    fact = f"{error.location}: {error.fact}" if isinstance(error, tw.Error) else str(error)
    return f"{type(error).__name__} ({Path(frame.filename).name}:{frame.lineno}) {' '.join(fact.split())[:400]}"


def judge_constraints(case, arch):
    constraints, granted = case.constraints[arch], case.granted[arch]
    outcome = (
        "none" if not constraints else "granted" if granted == constraints else "repaired" if granted else "dropped"
    )
    return f"constraints {arch}", outcome, str(granted)


def run_seed(seed, options):
    """A list of (way, outcome, detail)."""
    case, outcomes = Case(seed), []
    if options.show:
        print(case, flush=True)
    ways = [("interpreter", case.interpret, ())]
    if "mutants" in options.on:
        ways += [(f"mutant, {name}", case.refuse_mutant, (text,)) for name, text in case.mutants]
    if "simulator" in options.on:
        ways += [(f"simulator {arch}", case.simulate, (arch,)) for arch in options.arch]
    if "hip" in options.on:
        ways += [(f"text {x}", case.run_hip_text, (x,)) for x in options.arch if TARGETS[x].language == "hip"]
    if "gpu" in options.on:
        ways += [("gpu", case.run_on_gpu, (open_device(torch.device("cuda", 0)).arch,))]
    for way, run, arguments in ways:
        try:
            outcomes.append((way, run(*arguments), ""))
        except Exception as error:
            outcomes.append((way, "FAILED", describe(error, options)))
            if options.show and run == case.refuse_mutant:
                print(*arguments)
            if way == "interpreter":
                break
    return outcomes + [judge_constraints(case, arch) for arch in case.granted]


def serve(pipe, options):
    while True:
        pipe.send(run_seed(pipe.recv(), options))


class Worker:
    """A process of its own, so that a crash or a hang costs one seed."""

    def __init__(self, options):
        self.pipe, far_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(far_end, options), daemon=True)
        self.process.start()
        far_end.close()

    def give(self, seed):
        self.seed, self.started = seed, time.monotonic()
        self.pipe.send(seed)

    def take(self):
        if not self.pipe.poll():
            return [("worker", "FAILED", "it ran out of time")]
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            return [("worker", "FAILED", f"it ended with status {self.process.exitcode}")]


def run_seeds(seeds, options):
    waiting, idle, busy = collections.deque(seeds), [], []
    while waiting or busy:
        while waiting and len(busy) < options.workers:
            busy.append(idle.pop() if idle else Worker(options))
            busy[-1].give(waiting.popleft())
        multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=1)
        for worker in [w for w in busy if w.pipe.poll() or time.monotonic() - w.started > options.timeout]:
            busy.remove(worker)
            outcomes = worker.take()
            # A fault on the GPU spoils its process for good.
            if any(way in ("worker", "gpu") and outcome == "FAILED" for way, outcome, _ in outcomes):
                worker.process.kill()
            else:
                idle.append(worker)
            yield worker.seed, outcomes


def build_seeds(seeds, arch, options):
    way = f"build {arch}"
    for first in range(0, len(seeds), BATCH):
        sources = {}
        for case in map(Case, seeds[first : first + BATCH]):
            try:
                sources[case] = case.for_each_build(arch, Kernel.source)
            except case.draft.refusals:
                yield case.seed, [(way, "refused", "")]
            except Exception as error:
                yield case.seed, [(way, "FAILED", describe(error, options))]
        for case in list(sources):
            # A batch ends at its first failure, so what follows one is sent again.
            with contextlib.suppress(tw.TargetError):
                compile_sources([source for own in sources.values() for source in own], arch)
            del sources[case]
            try:
                spilled = sum(x.spilled_bytes for x in case.for_each_build(arch, Kernel.build)[-1].launches)
                detail = f"{spilled} bytes with {case.granted[arch]}"
                yield case.seed, [(way, "spilled", detail) if spilled else (way, "passed", "")]
            except Exception as error:
                yield case.seed, [(way, "FAILED", describe(error, options))]


def is_wanted(draft, options):
    return draft.volume <= options.largest and draft.kinds >= set(options.having)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--on", nargs="+", choices=WAYS, default=("simulator", "hip"))
    parser.add_argument("--arch", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one seed")
    parser.add_argument("--largest", type=int, default=2**63, help="the most that a seed's extents may multiply to")
    parser.add_argument("--having", nargs="+", default=(), metavar="KIND", help="take only seeds that draw all these")
    parser.add_argument("--show", action="store_true", help="print each kernel, refusal and traceback")
    options = parser.parse_args()
    os.environ.setdefault("TILEWRIGHT_CACHE", str(Path(__file__).parents[2] / ".cache" / "tilewright"))
    torch.set_num_threads(1)

    seeds = [seed for seed in range(options.first, options.stop) if is_wanted(draw(seed), options)]
    counts, failed = collections.Counter(), set()
    runs = [build_seeds(seeds, arch, options) for arch in options.arch if "build" in options.on]
    runs += [run_seeds(seeds, options)] if set(options.on) - {"build"} else []
    for seed, outcomes in (result for run in runs for result in run):
        for way, outcome, detail in outcomes:
            counts[way, outcome] += 1
            failed |= {seed} if outcome == "FAILED" else set()
            if outcome in ("FAILED", "spilled") or options.show:
                print(f"seed {seed}, {way}: {outcome} {detail}", flush=True)
    for way in sorted({way for way, _ in counts}):
        print(f"{way}: {', '.join(f'{n} {outcome}' for (own, outcome), n in sorted(counts.items()) if own == way)}")
    print(f"{len(seeds)} seeds, {len(failed)} failed", *sorted(failed))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
