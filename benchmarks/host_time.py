"""The host's time for a warm call, beside a Triton launch with as many tensors; and for a first build.

    python benchmarks/host_time.py          # on a GPU, with Triton installed
    python benchmarks/host_time.py sm_90a   # anywhere: the builds alone, which also fill the cache for the first form

Triton's kernels are empty and take no sizes or strides, which is its cheapest launch. A ratio is its time over ours.
"""

import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import tilewright as tw
from tilewright.cli.calls import diverted
from tilewright.cli.console import say, say_table
from tilewright.problems.bf16_gemm.kernel import matmul
from tilewright.runtime import timing
from tilewright.runtime.launcher import open_device
from tilewright.runtime.toolchains import TOOLCHAINS
from tilewright.targets import find_target

COPIES = 8  # of the arguments, so that no call has the addresses of the one before


@tw.kernel
def double(x: tw.Tensor, y: tw.Tensor) -> None:
    for m, n in tw.grid(*x.shape):
        y[m, n] = 2 * x[m, n]


def calls(device: str) -> dict[str, tuple[Callable[..., object], list[tuple[Any, ...]], int]]:
    """Each function, the arguments that it takes in turn, and how many tensors a launch has."""

    def dense(rows: int = 128, columns: int = 256) -> torch.Tensor:
        return torch.zeros(rows, columns, dtype=torch.bfloat16, device=device)

    def nvfp4(rows: int = 128) -> tw.Scaled:
        return tw.Scaled.empty((rows, 256), tw.NVFP4, device=device)

    turns = range(COPIES)
    return {
        "elementwise": (double, [(dense(), dense()) for _ in turns], 2),
        "bf16 matmul": (matmul, [(dense(), dense(256), dense()) for _ in turns], 3),
        "bf16 matmul, shapes in turn": (matmul, [(dense(121 + i), dense(256), dense(121 + i)) for i in turns], 3),
        "bf16 by NVFP4": (matmul, [(dense(), nvfp4(256), dense()) for _ in turns], 4),
        "NVFP4 matmul": (matmul, [(nvfp4(), nvfp4(256), dense()) for _ in turns], 5),
        "tw.ops.quantize, which allocates": (tw.ops.quantize, [(dense(), tw.MXFP8) for _ in turns], 0),
    }


def triton_peers() -> dict[int, Callable[..., object]]:
    """By their number of tensors. That for 0 takes one, and allocates codes and scales."""
    import triton

    @triton.jit
    def two(a, b):  # type: ignore[no-untyped-def]
        pass

    @triton.jit
    def three(a, b, c):  # type: ignore[no-untyped-def]
        pass

    @triton.jit
    def four(a, b, c, d):  # type: ignore[no-untyped-def]
        pass

    @triton.jit
    def five(a, b, c, d, e):  # type: ignore[no-untyped-def]
        pass

    def allocating(tensors: list[torch.Tensor]) -> None:
        (rows, columns), device = tensors[0].shape, tensors[0].device
        codes = torch.empty((rows, columns), dtype=torch.uint8, device=device)
        three[(1,)](tensors[0], codes, torch.empty((rows, columns // 32), dtype=torch.uint8, device=device))

    kernels = dict(enumerate((two, three, four, five), 2))
    return {0: allocating} | {count: lambda x, kernel=kernel: kernel[(1,)](*x) for count, kernel in kernels.items()}


def time_calls() -> None:
    rows, peers = [], triton_peers()
    for name, (function, inputs, count) in calls("cuda").items():
        theirs = [[torch.zeros(128, 256, device="cuda") for _ in range(count or 1)] for _ in inputs]
        ours = timing.Host(lambda args, function=function: function(*args), inputs)  # type: ignore[misc]
        us, peer = map(statistics.median, timing.interleave([ours, timing.Host(peers[count], theirs)]))
        rows.append([name, f"{us:.1f}", f"{peer:.1f}", f"{peer / us:.2f}"])
    say_table(["warm call"], ["ours, us", "Triton, us", "ratio"], rows)


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def first_builds(arch: str) -> None:
    """In a new process: prints the CPU seconds of a first build, and of one for a size that was never met."""
    gc.collect()  # importing torch leaves a full collection due, which takes 0.1 s wherever it falls
    for rows in 128, 123:
        a, b = (tw.Scaled.empty((count, 7168), tw.NVFP4, device="meta") for count in (rows, 4096))
        c = torch.empty(rows, 4096, dtype=torch.float16, device="meta")
        start = cpu_seconds()
        matmul.build(arch, a, b, c)
        print(cpu_seconds() - start)


def time_builds(arch: str) -> None:
    def run(**variables: str) -> list[float]:
        command, env = [sys.executable, __file__, arch, "first"], os.environ | variables
        return [*map(float, subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout.split())]

    rows = []
    if TOOLCHAINS[find_target(arch).language].version():
        with tempfile.TemporaryDirectory() as empty:
            rows.append(["cold", run(TILEWRIGHT_CACHE=empty)[0]])
    run()
    rows += zip(["cached, in a new process", "then, with another number of rows"], run())
    say_table([f"NVFP4 matmul for {arch}"], ["CPU, ms"], [[name, f"{1e3 * seconds:.0f}"] for name, seconds in rows])


def main() -> None:
    match sys.argv[1:]:
        case [arch, "first"]:
            first_builds(arch)
        case [arch]:
            with diverted(lambda call: call.build(arch) and None):
                for function, inputs, _ in calls("cpu").values():
                    for args in inputs:
                        function(*args)
            time_builds(arch)
        case [] if torch.cuda.is_available():
            say(torch.cuda.get_device_name())
            time_calls()
            time_builds(open_device(torch.device("cuda", torch.cuda.current_device())).arch)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
