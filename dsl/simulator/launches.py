"""Runs a module's launches in order, and each one's clusters in turn."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tilewright.core.dtypes import F32, I32
from tilewright.core.errors import ArgumentError
from tilewright.core.index import Var, evaluate
from tilewright.ir import thread
from tilewright.simulator.copies import TensorMap
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.global_memory import GlobalMemory
from tilewright.simulator.machine import Cluster, Report, SimulatedLaunch
from tilewright.simulator.races import History
from tilewright.simulator.translate import translate
from tilewright.targets import Target, find_target

_FIRST_HANDLE = 1 << 60  # of a tensor map: no address, and too wide to survive in an i32


def simulate(module: thread.Module, values: Mapping[Var, Any], processors: int = 4) -> Report:
    """Runs `module` on a device of that many multiprocessors, or raises `SimulationError` at its first fault.

    `values` gives each of the program's parameters a number or, for a pointer, a CPU tensor, which may be written.
    """
    tensors = {pointer: value for pointer, value in values.items() if isinstance(value, torch.Tensor)}
    for pointer, tensor in tensors.items():
        if tensor.device.type != "cpu":
            raise ArgumentError(f"{pointer} is on {tensor.device}, and the simulator runs on the CPU.", "Use .cpu().")
    target, report, memory = find_target(module.arch), Report(), GlobalMemory(History(), tensors)
    host = {**values, **memory.addresses, thread.PROCESSORS: processors}
    for workspace in module.workspaces:
        host[workspace.pointer] = memory.allocate(workspace.pointer, evaluate(workspace.nbytes, host))
    for function in module.functions:
        if not (blocks := evaluate(function.blocks, host)):
            continue
        with np.errstate(all="ignore"):
            try:
                launch = _prepare(function, target, blocks, memory, host, report)
            except Fault as fault:
                sites = (s.location for s in thread.statements(function.body) if isinstance(s, thread.Instruction))
                raise fault.at(next(sites, None), function.name) from None
            memory.start_launch(function.overlap)
            for first_block in range(0, blocks, function.cluster):
                Cluster(launch, first_block).run()
    return report


def _prepare(
    function: thread.Function, target: Target, blocks: int, memory: GlobalMemory, host: dict[Var, Any], report: Report
) -> SimulatedLaunch:
    if function.shared_bytes > target.shared_bytes:
        raise Fault(Kind.OVERRUN, f"it needs {function.shared_bytes} bytes of shared memory, of {target.shared_bytes}")
    if function.threads % target.lanes or not 0 < function.threads <= 1024:
        raise Fault(Kind.MALFORMED, f"a block can't have {function.threads} threads")
    if not 0 < blocks < 2**31 or blocks % function.cluster or function.cluster > target.max_cluster:
        raise Fault(Kind.MALFORMED, f"a grid can't have {blocks} blocks in clusters of {function.cluster}")
    maps: dict[int, TensorMap] = {}
    arguments: dict[Var, Any] = {}
    for parameter in function.parameters:
        if isinstance(parameter, thread.TensorMap):
            arguments[parameter] = _FIRST_HANDLE + len(maps)
            maps[arguments[parameter]] = TensorMap(parameter, host)
        elif parameter not in host:
            raise Fault(Kind.MALFORMED, f"the parameter {parameter} has no value")
        elif parameter.type == I32 and not -(2**31) <= host[parameter] < 2**31:
            raise Fault(Kind.OVERFLOW, f"the parameter {parameter} is an i32, and is given {host[parameter]}")
        else:
            arguments[parameter] = np.float32(host[parameter]) if parameter.type == F32 else host[parameter]
    sites = [s for s in thread.statements(function.body) if isinstance(s, thread.Instruction)]
    if len({site.attrs["pair"] for site in sites if "pair" in site.attrs and site.name != "tma_load"}) > 1:
        raise Fault(Kind.MALFORMED, "either all of a kernel's tcgen05 instructions are a pair's, or none")
    grain = math.gcd(16, *map(_shared_grain, sites))
    return SimulatedLaunch(function, target, memory, maps, report, translate(function, target.name, arguments), grain)


def _shared_grain(site: thread.Instruction) -> int:
    """The largest pieces, up to 16 bytes, that the instruction's accesses to shared memory are made of."""
    if site.name in ("tdm_load", "tdm_store"):
        return math.gcd(16, site.attrs["columns"] * site.attrs["element_bytes"], site.attrs.get("interval", 0))
    if site.name == "merge_shared":
        return 4
    is_global = site.name.endswith(("_global", "_buffer"))
    return 16 if is_global else math.gcd(16, site.attrs.get("nbytes", 4 if site.name == "tmem_alloc" else 16))
