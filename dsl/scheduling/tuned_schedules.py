"""Tuned schedules on disk: NAME.tuned.jsonl beside NAME.py, a JSON object a line, in sorted order.

Every line stands alone and has its own version, so files can be merged, joined and pruned as text. A writer changes
only the lines that it measured again, under a lock, and replaces the file by one rename; so readers need no lock.
A file that can't be understood is never written to.
"""

import functools
import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import filelock

from tilewright.core.errors import Location, Place, ScheduleError
from tilewright.core.formats import TORCH_DTYPES
from tilewright.core.index import Var, evaluate, variables
from tilewright.core.schedule import Schedule
from tilewright.ir import ops
from tilewright.ir.program import Program
from tilewright.ir.tensors import Tensor
from tilewright.ir.tile import Op
from tilewright.language.binding import Binding, Constant, Tensors
from tilewright.language.specialise import TensorClass

FORMAT = 1
SUFFIX, VARIABLE = ".tuned.jsonl", "TILEWRIGHT_TUNED"
_LOCK_SECONDS = 60
# What a digest calls the operations that shape a kernel. Users' files hold these digests, so the words never change.
_STORED_NAMES: dict[type[Op], str] = {ops.Grid: "grid", ops.Loop: "loop", ops.Branch: "if", ops.Relabel: "relabel"}
_STORED_NAMES |= {ops.Load: "load", ops.ScaledLoad: "load", ops.Store: "store"}
_STORED_NAMES |= {ops.Dot: "dot", ops.Reduce: "reduce", ops.BlockMax: "blockmax"}
_STORED_NAMES |= {ops.Scan: "scan", ops.Sort: "sort", ops.Gather: "gather"}
_STORED_ROUNDING = {"abs", "add", "and", "bits", "eq", "from_bits", "lt", "or", "select", "shl", "sub"}


@dataclass(frozen=True)
class Key:
    """All that decides which schedule is fastest, but for the model of GPU."""

    kernel: str
    arch: str
    call: str  # the arguments' types and shapes
    given: str  # what the author's own schedule fixed
    digest: str  # of what the kernel does to them, and of how they lie in memory


@dataclass(frozen=True)
class TunedSchedule:
    key: Key
    gpu: str
    schedule: Mapping[str, Any]
    us: float
    default_us: float | None
    place: Location | None = None

    def line(self) -> str:
        figures = {"us": round(self.us, 2), "default_us": self.default_us and round(self.default_us, 2)}
        return json.dumps({"format": FORMAT, **asdict(self.key), "gpu": self.gpu, "schedule": self.schedule, **figures})


def files_for(source: str) -> list[Path]:
    """Where a kernel defined in the file `source` looks, in order. Results go to the first."""
    files = [Path(chosen).expanduser()] if (chosen := os.environ.get(VARIABLE)) else []
    return files + [Path(source).with_suffix(SUFFIX)] * os.path.isfile(source)  # noqa: PTH113 (it takes any text)


def key_for(program: Program, binding: Binding, values: Mapping[Var, Any], arch: str, given: Schedule) -> Key:
    tensors, parts = iter(program.tensors), []
    for name, known in binding.classes.items():
        if isinstance(known, Tensors):
            items = " ".join(_describe(item, next(tensors), values) for item in known.items)
            parts.append(f"{name}=({items})" if known.is_list else f"{name}={items}")
        elif isinstance(known, Constant) and type(value := binding.arguments[name]) in (bool, int, str):
            parts.append(f"{name}={value}")
    # Names, lines, constants' values and the amount of arithmetic are left out: they don't sway the choice.
    work = sorted(_summarize(op, values) for op in program.body.walk() if type(op) in _STORED_NAMES)
    functions = {op.function for op in program.body.find(ops.Map)} - {"if_finite"}
    functions |= _STORED_ROUNDING if program.body.find(ops.StochasticRound) else set()
    memory = [[(x.contiguous, x.alignment, x.granules) for x in (y.data, y.scales) if x] for y in program.tensors]
    digest = hashlib.sha256(json.dumps([work, sorted(functions), memory]).encode()).hexdigest()[:12]
    constraints = ", ".join(f"{name}={value}" for name, value in sorted(given.choices.items()))
    return Key(program.name, arch, " ".join(parts), constraints, digest)


def _describe(known: TensorClass, tensor: Tensor, values: Mapping[Var, Any]) -> str:
    """Types have torch's names, which will stay, less `float8_` and the like."""
    dtypes = (known.format.element, known.format.scale) if known.format else (TORCH_DTYPES[known.data.dtype],)
    types = "*".join(re.sub(r"^torch\.(float[48]_)?", "", str(dtype)) for dtype in dtypes)
    return f"{types}[{','.join(str(evaluate(extent, values)) for extent in tensor.shape)}]"


def _summarize(op: Op, values: Mapping[Var, Any]) -> str:
    # An extent may be a number's, which no shape shows.
    sizes = [
        (axis.name, axis.each, bool(axis.bounds), evaluate(axis.extent, values))
        for axis in (op.named_axes if op.blocks else ())
        if all(var in values for var in variables(axis.extent))
    ]
    tensor, merge = op.tensor if isinstance(op, ops.Access) else None, op.merge if isinstance(op, ops.Store) else None
    return json.dumps([_STORED_NAMES[type(op)], str(tensor), merge, [value.dtype.bits for value in op.operands], sizes])


def read(path: Path) -> list[tuple[str, TunedSchedule]]:
    """Each line and what it says. A file that isn't there has none."""
    try:
        return _parse(path, path.read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        remedy = f"Make it a file that can be read, or point {VARIABLE} at one."
        raise ScheduleError(f"The tuned schedules in {path} can't be read: {error.strerror}.", remedy) from None


@functools.lru_cache(maxsize=64)
def _parse(path: Path, content: bytes) -> list[tuple[str, TunedSchedule]]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        place = Place(str(path), content.count(b"\n", 0, error.start) + 1)
        raise ScheduleError("This is not UTF-8 text.", "Save the file as UTF-8, or restore it.", place) from None
    lines = [(line.strip(), Place(str(path), number)) for number, line in enumerate(text.split("\n"), 1)]
    return [(line, _entry(line, place)) for line, place in lines if line]


def _entry(line: str, place: Location) -> TunedSchedule:
    remedy = "Restore or delete that line; the others stand without it. The file has not been changed."
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ScheduleError(f"This line is not JSON ({error.msg}, column {error.colno}).", remedy, place) from None
    match record:
        case {"format": int(version)} if version > FORMAT:
            fact = f"This tuned schedule has format {version}, and this tilewright reads format {FORMAT}."
            raise ScheduleError(fact, "Upgrade tilewright, or move the file aside. It has not been changed.", place)
        case {"format": 1, "gpu": str(gpu), "schedule": dict(schedule), "us": int(us) | float(us)} if (
            0 <= us < math.inf
        ):
            words = [record.get(field.name) for field in fields(Key)]
            if all(isinstance(word, str) for word in words):
                return TunedSchedule(Key(*words), gpu, schedule, us, record.get("default_us"), place)
    names = ", ".join(["format", *(field.name for field in fields(Key)), "gpu", "schedule"])
    raise ScheduleError(f"This line is no tuned schedule, which has {names} and us.", remedy, place)


def check_writable(path: Path) -> None:
    """Raises now what `save` would raise after all the timing."""
    read(path)
    folder = path.resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK) and (os.access(path, os.W_OK) or not path.exists())):
        remedy = f"Set {VARIABLE} to a file that can be written, both now and where the kernel is used."
        raise ScheduleError(f"Tuned schedules can't be written to {path}.", remedy)


def save(path: Path, entry: TunedSchedule) -> None:
    """Adds the entry, in place of any with its key and GPU."""
    path = path.resolve()
    partial = path.with_name(f"{path.name}.partial")
    try:
        with filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
            kept = [line for line, old in read(path) if (old.key, old.gpu) != (entry.key, entry.gpu)]
            try:
                with partial.open("w", encoding="utf-8") as file:
                    file.writelines(f"{line}\n" for line in sorted([*kept, entry.line()]))
                    file.flush()
                    os.fsync(file.fileno())
                if path.exists():
                    shutil.copymode(path, partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        fact = f"{path} could not be written, and is as it was: {error}."
        raise ScheduleError(fact, f"Add this line to it:\n{entry.line()}") from None
