"""Private. The text of `Kernel.explain`: what the compiler chose for one call, and what that costs."""

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tilewright.core.index import Var, evaluate
from tilewright.emit.names import identifier
from tilewright.explain.drawing import draw
from tilewright.ir import thread
from tilewright.ir.anatomy import Region
from tilewright.ir.thread import Function, Module
from tilewright.runtime.binary import Binary, EntryPoint
from tilewright.simulator.survey import survey


class Explanation(str):
    """Text that a prompt or a notebook shows as it is, and that can draw the layouts which it lists."""

    _functions: list[Function]

    __repr__ = str.__str__

    def draw(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes an SVG file for each layout of each launch, and returns their paths."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        drawings = {
            Path(folder, f"{identifier(function.name)}-{identifier(name)}.svg"): draw(name, layout)
            for function in self._functions
            for name, layout in function.anatomy.layouts.items()
        }
        for path, svg in drawings.items():
            path.write_text(svg, encoding="utf-8")
        return list(drawings)


def explain(module: Module, values: Mapping[Var, Any], binary: Binary | None, origin: str) -> Explanation:
    """`binary` is None where there is no compiler. `origin` says where the schedule came from."""
    entries = binary.entries if binary else [None] * len(module.functions)
    sections = {
        f"Schedule ({origin})": [str(module.schedule)],
        "Choices": module.notes,
        "Launches": [_launch(function, entry, values) for function, entry in zip(module.functions, entries)],
        "Workspaces": [f"{w.pointer.name}: {evaluate(w.nbytes, values):,} bytes" for w in module.workspaces],
        "Bank conflicts (of one warp, in one iteration of each loop)": [
            f"{location}: {found.passes} extra passes through shared memory, in {found.accesses} of its accesses"
            for location, found in survey(module).items()
        ],
        "Slow paths": module.slow_paths,
    }
    compiler = f"built by {binary.compiler}" if binary else "not built, since its compiler is not installed"
    parts = [_section(title, lines or ["none"]) for title, lines in sections.items()]
    text = Explanation("\n\n".join([f"{module.name} for {module.arch}, {compiler}", *parts]))
    text._functions = module.functions
    return text


def _section(title: str, lines: Iterable[str]) -> str:
    return f"{title}\n" + textwrap.indent("\n".join(lines), "  ")


def _launch(function: Function, entry: EntryPoint | None, values: Mapping[Var, Any]) -> str:
    blocks, anatomy = evaluate(function.blocks, values), function.anatomy
    shape = f"{function.name}: grid {blocks}{'' if blocks else ' (skipped)'}, block {function.threads}"
    if function.cluster > 1:
        shape += f", cluster {function.cluster}"
    if function.overlap:
        shape += ", may start before its predecessor ends"
    usage = f"{function.shared_bytes:,} bytes of shared memory"
    if entry:
        usage += f", {entry.registers} registers, {entry.spilled_bytes} bytes spilled"
    sections = {
        "Roles": anatomy.roles,
        "Pipeline": anatomy.pipeline,
        "Shared memory (bytes)": _memory_map(anatomy.shared_memory),
        "Tensor memory (columns)": _memory_map(anatomy.tensor_memory),
        "Instructions (other than arithmetic; in one iteration of each loop)": _instructions(function),
        "Layouts": [f"{name}: {layout}" for name, layout in anatomy.layouts.items()],
    }
    return _section(shape, [usage, *(_section(title, lines) for title, lines in sections.items() if lines)])


def _memory_map(regions: Iterable[Region]) -> list[str]:
    return [f"{region.start:>7,} to {region.start + region.size:>7,}  {region.holds}" for region in regions]


def _instructions(function: Function) -> list[str]:
    """Counts what is written, on both sides of a branch. The roles' copies of one loop are counted together."""
    counts = defaultdict[str, Counter[str]](Counter)

    def count(body: list[thread.Statement], place: str, times: int) -> None:
        for statement in body:
            if isinstance(statement, thread.Instruction):
                width = f"[{statement.attrs['nbytes']}B]" if "nbytes" in statement.attrs else ""
                counts[place][statement.name + width] += times
            elif isinstance(statement, thread.For) and statement.unrolled:
                iterations = range(statement.start.low, statement.stop.high, statement.step.low)
                count(statement.body, place, times * len(iterations))
            else:
                for inner in thread.bodies(statement):
                    count(inner, f"for {statement.var.name}" if isinstance(statement, thread.For) else place, times)

    count(function.body, "outside loops", 1)
    lines = [f"{place}: {', '.join(f'{n}~{name}' for name, n in own.items())}" for place, own in counts.items()]
    return [textwrap.fill(line, 110, subsequent_indent="  ").replace("~", " ") for line in lines]
