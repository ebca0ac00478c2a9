"""`tilewright doctor --report`: one file that tells how this machine's GPUs fare, and nothing of whose it is.

It holds only what is listed here. Free text, such as an error's, loses its folders and this machine's names.
"""

import contextlib
import getpass
import importlib.metadata
import itertools
import math
import os
import platform
import re
import time
from pathlib import Path

import torch

from tilewright.cli.console import Failures, save_json, say, working_on
from tilewright.cli.evaluate import Record
from tilewright.cli.probes import Probe, list_probes
from tilewright.core.errors import Error
from tilewright.runtime.chips import identify
from tilewright.runtime.launcher import open_device
from tilewright.runtime.toolchains import TOOLCHAINS
from tilewright.runtime.worker import Worker
from tilewright.targets import TARGETS

FORMAT = 1
TIMEOUT_SECONDS = 120  # for each kernel, with its build
_PACKAGES = "tilewright", "torch", "numpy", "nvidia-cutlass-dsl", "cuda-bindings", "hip-python", "ziglang"
# Not its UUID or its place on the bus, which would tell whose it is.
_PROPERTIES = (
    *("name", "major", "minor", "gcnArchName", "is_integrated", "multi_processor_count", "warp_size", "total_memory"),
    *("L2_cache_size", "shared_memory_per_block_optin", "shared_memory_per_multiprocessor", "regs_per_multiprocessor"),
)
_FOLDERS = re.compile(r"""(?<=["'])/[^"'\n]*/|(?<![\w.])/[^\s"':]*/""")  # a quoted path may have spaces
_LEAST_SECRET = 8  # letters. Shorter values of variables, such as 1 or true, occur by chance


def _count_gpus() -> int:
    return torch.cuda.device_count()


def write_report(worker: Worker, failures: Failures) -> None:
    """The file is saved after each kernel, so it outlasts one that takes the machine down."""
    path = _new_file()
    report: Record = {"format": FORMAT, "versions": _versions(), "gpus": []}
    save_json(path, report)
    for index in range(worker.call(_count_gpus)):
        try:
            gpu = worker.call(_describe, index)
        except Error as error:
            gpu = {"error": str(error)}
        is_twin = any(other.get("properties") == gpu.get("properties") for other in report["gpus"])
        report["gpus"].append(gpu)
        if "error" in gpu:
            failures.add(f"cuda:{index}: {gpu['error']}")
            gpu["error"] = _anonymous(gpu["error"])
        elif not is_twin:
            for name, probe in list_probes(TARGETS[gpu["target"]]).items():
                kernel: Record = {"name": name, "status": "started"}
                gpu.setdefault("kernels", []).append(kernel)
                save_json(path, report)
                with working_on(name):
                    kernel |= _try(probe, torch.device("cuda", index), worker)
                (say if kernel["status"] == "pass" else failures.add)(f"{kernel['status']:6}cuda:{index} {name}")
        save_json(path, report)
    ran = "" if report["gpus"] else " Torch finds no GPU, so no kernel ran."
    say(f"Wrote {path}.{ran}")


def _anonymous(text: str) -> str:
    text = _FOLDERS.sub(".../", text.replace(str(Path.home()).rstrip("/") or "\0", "/~"))
    names = {value: f"${name}" for name, value in os.environ.items() if len(value) >= _LEAST_SECRET}
    for value in sorted(names, key=len, reverse=True):
        text = text.replace(value, names[value])
    own = {platform.node(): "HOST", platform.node().partition(".")[0]: "HOST"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        own[getpass.getuser()] = "USER"
    for name in filter(None, own):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", own[name], text)
    return text


def _try(probe: Probe, device: torch.device, worker: Worker) -> Record:
    start = time.perf_counter()
    try:
        found = worker.call(probe.error, device)
    except Error as error:
        outcome: Record = {"status": "fail", "error": _anonymous(str(error))}
    else:
        status = "pass" if found <= probe.most_error else "wrong"
        outcome = {"status": status, "difference": found if math.isfinite(found) else str(found)}
    return outcome | {"allowed": probe.most_error, "seconds": round(time.perf_counter() - start, 1)}


def _new_file() -> Path:
    for number in itertools.count(1):
        path = Path(f"tilewright-report{f'-{number}' * (number > 1)}.json")
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return path


def _versions() -> Record:
    versions: Record = {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    versions |= {"torch's CUDA": torch.version.cuda, "torch's HIP": torch.version.hip}
    # A build of clang names its repository, which may be a folder.
    return versions | {x.NAME: (found := x.version()) and _anonymous(found) for x in TOOLCHAINS.values()}


def _describe(index: int) -> Record:
    properties, chip = torch.cuda.get_device_properties(index), identify(device := torch.device("cuda", index))
    known = {name: getattr(properties, name) for name in _PROPERTIES if hasattr(properties, name)}
    found = {"properties": known, "chip": chip.name, "target": chip.arch if chip.arch in TARGETS else None}
    try:
        return found | {"driver": open_device(device).driver_version()}
    except Error as error:
        return found | {"error": str(error)}
