"""How a build's time and memory grow when a kernel is ten times its usual size. Needs no GPU.

python benchmarks/build_growth.py sm_90a
"""

import os
import sys
import tempfile
import time
import tracemalloc

import torch

import tilewright as tw
from tilewright.runtime.toolchains import compile_sources


def arithmetic(x, y, *, count):
    for m, n in tw.grid(*y.shape):
        value = x[0, m, n]
        for i in range(count):
            value = value * 1.5 + i
        y[m, n] = value


def loads(x, y, *, count):
    for m, n in tw.grid(*y.shape):
        y[m, n] = sum(x[i, m, n] for i in range(count))


def merges(x, y, *, count):
    for m, n in tw.grid(*x.shape[1:]):
        for i in range(count):
            y.at[i].max(x[i, m, n].max())


def matmuls(x, y, *, count):
    for m, n in tw.grid(*y.shape):
        acc = tw.zeros(m, n)
        for i in range(count):
            for k in tw.loop(x.shape[2]):
                acc += x[i, m, k] @ x[-1, n, k].T
        y[m, n] = acc


def items(x, y, *, count):
    for g in tw.grid(tw.each(count)):
        for m, n in tw.grid(*x[g].shape):
            y[g][m, n] = x[g][m, n]


def whole_axis(x, y, *, count):
    for m in tw.grid(y.shape[0]):
        y[m, :] = x[m, :] / x[m, :].sum(1)[:, None]


def arguments(function, count):
    def meta(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    if function is merges:
        return [meta(count, 256, 256), meta(count).float()]
    if function is items:
        return [[meta(256, 256) for _ in range(count)] for _ in "xy"]
    return [meta(256, count) for _ in "xy"] if function is whole_axis else [meta(count, 256, 256), meta(256, 256)]


def measure(function, count, arch):
    """CPU seconds to the source, the most MB that Python held meanwhile, and the vendor's compiler's CPU seconds."""
    start = time.process_time()
    source = tw.kernel(function).source(arch, *arguments(function, count), count=count)
    ours, before = time.process_time() - start, sum(os.times()[2:4])
    compile_sources([source], arch)
    theirs = sum(os.times()[2:4]) - before
    tracemalloc.start()
    tw.kernel(function).source(arch, *arguments(function, count), count=count)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{count:>6}: {ours:5.2f} s, {peak / 1e6:5.1f} MB, then {theirs:5.1f} s"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
        tw.kernel(matmuls).source(sys.argv[1], *arguments(matmuls, 1), count=1)  # loads the templates
        sizes = {arithmetic: 12, loads: 8, merges: 100, matmuls: 2, items: 8, whole_axis: 4096}
        for function, usual in sizes.items():
            print(
                f"{function.__name__:<11}", *(measure(function, n, sys.argv[1]) for n in (usual, 10 * usual)), sep=" |"
            )
