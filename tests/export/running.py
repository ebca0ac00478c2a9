"""Runs an exported file's host side on the CPU, and its launches in the simulator or as HIP text."""

import ctypes
import re
import struct
import sys
import types
from dataclasses import replace
from unittest import mock

from tests import hip_cpu
from tilewright.cli.calls import diverted
from tilewright.cli.problem import Problem, find_problems
from tilewright.cli.task import Case
from tilewright.export import export
from tilewright.ir.thread import PROCESSORS
from tilewright.simulator import simulate
from tilewright.targets import find_target

PROCESSOR_COUNT = 3
# As HIP's header has them, but the launch goes to Python. tests/hip_cpu must watch only a kernel's accesses.
HIP_RUNTIME = """
#define UNWATCHED __attribute__((no_sanitize("kernel-address")))
struct dim3 { unsigned x, y, z; UNWATCHED dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {} };
extern "C" { int (*receive)(const void *, unsigned, unsigned, void **, unsigned long, void *); }
UNWATCHED inline int hipLaunchKernel(
    const void *kernel, dim3 grid, dim3 block, void **arguments, unsigned long shared, void *queue) {
    return grid.y * grid.z * block.y * block.z == 1 ? receive(kernel, grid.x, block.x, arguments, shared, queue) : 1;
}
"""
_POINTERS = ctypes.POINTER(ctypes.c_void_p)
_RECEIVER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 2, _POINTERS, *[ctypes.c_ulong] * 2)


def with_cases(name, *cases):
    """A built-in problem that lists only these."""
    problem = Problem(find_problems([name])[0].folder)
    vars(problem)["task"] = replace(problem.task, tests=tuple(case(problem, **x) for x in cases), benchmarks=())
    return problem


def case(problem, **arguments):
    return Case({"seed": 1, **arguments}, problem.first_case.place)


def calls_of(adapter, *inputs):
    calls = []
    with diverted(calls.append):
        for data in inputs:
            adapter(data)
    return calls


def exported(adapter, arch, *inputs):
    return export(adapter, calls_of(adapter, *inputs), find_target(arch))


def _noting(tensors):
    def addresses_of(given):
        tensors.update({tensor.data_ptr(): tensor for tensor in given})
        return [tensor.data_ptr() for tensor in given]

    return addresses_of


def simulated(submission):
    """The file as a module, whose `ran` lists the entries started. They get only what the file passes them."""
    entries, tensors = {entry.name: entry for entry in submission.linked.entries}, {}

    def start(name, words):
        entry, values = entries[name], {}
        for i, var in enumerate(entry.passed):
            (number,) = struct.unpack_from("f" if var.type.name == "f32" else "q", words, 8 * i)
            values[var] = tensors.get(number, number)
        for var in PROCESSORS, *(workspace.pointer for workspace in entry.module.workspaces):
            values.pop(var, None)
        simulate(entry.module, values, PROCESSOR_COUNT)
        module.ran.append(entry)

    module = submission.rehearse(start, PROCESSOR_COUNT)
    module.ran, module.addresses_of = [], _noting(tensors)
    return module


def on_hip_cpu(submission, arch, *, processors=PROCESSOR_COUNT, runs=True):
    """The whole file as a module, its C++ launch code too. `launches` lists (name, blocks, threads, arguments).

    `builds` lists what load_inline was given. With `runs`, each launch is carried out by tests/hip_cpu.
    """
    tensors, chip, kept = {}, int(arch.removeprefix("gfx")), []

    def load_inline(name, cpp_sources, cuda_sources, **options):
        module.builds.append((name, cuda_sources, options))
        kernels = re.findall(
            r'^extern "C" KERNEL.* void (\w+)\((.*?)\)',
            cuda_sources.replace("\n    ", " ").replace("\n)", ")"),
            re.MULTILINE,
        )
        signatures = tuple((kernel, tuple(x.split()[0] for x in text.split(","))) for kernel, text in kernels)
        text = cuda_sources.replace("#include <hip/hip_runtime_api.h>", HIP_RUNTIME)
        text = text.replace("int start(", "UNWATCHED int start(")
        library = hip_cpu._build_kernels(text, chip, signatures)
        numbers = {ctypes.cast(library[kernel], ctypes.c_void_p).value: i for i, (kernel, _) in enumerate(signatures)}
        declared = [hip_cpu.LDS_DECLARATION.search(text) for text in cuda_sources.split('\nextern "C" ')[1:]]

        def receive(address, blocks, threads, pointers, shared, queue):
            kernel, kinds = signatures[number := numbers[address]]
            cells = [getattr(ctypes, f"c_{kind}") for kind in kinds]
            arguments = [cell.from_address(pointers[i]).value for i, cell in enumerate(cells)]
            module.launches.append((kernel, blocks, threads, arguments))
            if shared or queue or not runs:
                return shared or queue or module.status
            for i, (cell, value) in enumerate(zip(cells, arguments)):
                cell.in_dll(library, f"cpu_argument_{number}_{i}").value = value
            spans = [hip_cpu._span(tensors[value]) for value in arguments if value in tensors]
            bounds = [*(ctypes.c_ulong * 2).in_dll(library, "cpu_image"), *(end for span in spans for end in span)]
            lds, entry = int(declared[number][2]) if declared[number] else 0, library[f"cpu_entry_{number}"]
            limits = (ctypes.c_ulong * len(bounds))(*bounds)
            if fault := hip_cpu._machine().run_grid(chip, entry, blocks, threads, lds, limits, len(bounds) // 2):
                print(fault.decode())
            return bool(fault)

        kept.append(_RECEIVER(receive))
        ctypes.c_void_p.in_dll(library, "receive").value = ctypes.cast(kept[-1], ctypes.c_void_p).value
        return library._name

    module = types.ModuleType(__name__)
    with mock.patch.dict(sys.modules, {"torch.utils.cpp_extension": types.SimpleNamespace(load_inline=load_inline)}):
        exec(submission.text, vars(module))
    module.builds, module.launches, module.status, module.tensors = [], [], 0, tensors
    module.addresses_of, module.processors_of = _noting(tensors), lambda device: processors
    module.start_on = lambda device, start, words: start(words)
    return module
