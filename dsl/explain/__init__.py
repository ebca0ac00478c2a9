"""The text of `Kernel.explain`: how long one call should take, what the compiler chose, and what that costs."""

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tilewright.core.index import Var, evaluate
from tilewright.emit.names import identifier
from tilewright.explain import report
from tilewright.explain.drawing import draw
from tilewright.explain.slow_paths import slow_paths
from tilewright.explain.verdict import verdict
from tilewright.ir import thread
from tilewright.ir.launch import Launch
from tilewright.ir.thread import Function, Module
from tilewright.passes.plan import Plan
from tilewright.runtime.binary import Binary, EntryPoint
from tilewright.scheduling.cost import Costs
from tilewright.simulator.survey import survey


class Explanation(str):
    """Text that a prompt or a notebook shows as it is, and that can draw the layouts which it lists."""

    _launches: list[Launch]

    __repr__ = str.__str__

    def draw(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes an SVG file for each layout of each launch, and returns their paths."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = []
        for launch in self._launches:
            for name, layout in report.layouts(launch).items():
                paths.append(Path(folder, f"{identifier(launch.name)}-{identifier(name)}.svg"))
                paths[-1].write_text(draw(name, layout), encoding="utf-8")
        return paths


def explain(
    plan: Plan, module: Module, values: Mapping[Var, Any], binary: Binary | None, origin: str, costs: Costs | None
) -> Explanation:
    """`binary` is None where there is no compiler. `origin` says where the schedule came from."""
    entries = binary.entries if binary else [None] * len(module.functions)
    slow = [*slow_paths(plan, values, binary)]
    sections = {
        "Verdict": verdict(plan, values, costs, slow),
        f"Schedule ({origin})": [str(module.schedule)],
        "Choices": plan.told(slow=False),
        "Cost model (of one multiprocessor; the terms by which schedules are ranked)": costs.lines() if costs else [],
        "Launches": [_launch(*own, values) for own in zip(plan.launches, module.functions, entries)],
        "Workspaces": [f"{w.pointer.name}: {evaluate(w.nbytes, values):,} bytes" for w in module.workspaces],
        "Bank conflicts (of one warp, in one iteration of each loop)": [
            f"{location}: {found.passes} extra passes through shared memory, in {found.accesses} of its accesses"
            for location, found in survey(module).items()
        ],
        "Slow paths": [*map(str, slow)],
    }
    compiler = f"built by {binary.compiler}" if binary else "not built, since its compiler is not installed"
    parts = [_section(title, lines or ["none"]) for title, lines in sections.items()]
    text = Explanation("\n\n".join([f"{module.name} for {module.arch}, {compiler}", *parts]))
    text._launches = plan.launches
    return text


def _section(title: str, lines: Iterable[str]) -> str:
    return f"{title}\n" + textwrap.indent("\n".join(lines), "  ")


def _launch(launch: Launch, function: Function, entry: EntryPoint | None, values: Mapping[Var, Any]) -> str:
    blocks = evaluate(function.blocks, values)
    shape = f"{function.name}: grid {blocks}{'' if blocks else ' (skipped)'}, block {function.threads}"
    if function.cluster > 1:
        shape += f", cluster {function.cluster}"
    if function.overlap:
        shape += ", may start before its predecessor ends"
    usage = f"{function.shared_bytes:,} bytes of shared memory"
    if entry:
        usage += f", {entry.registers} registers, {entry.spilled_bytes} bytes spilled"
    sections = {
        "Roles": [*report.roles(launch)],
        "Pipeline": [*report.pipeline(launch)],
        "Shared memory (bytes)": report.shared_memory(launch),
        "Tensor memory (columns)": report.tensor_memory(launch),
        "Instructions (other than arithmetic; in one iteration of each loop)": _instructions(function),
        "Layouts": [f"{name}: {layout}" for name, layout in report.layouts(launch).items()],
    }
    return _section(shape, [usage, *(_section(title, lines) for title, lines in sections.items() if lines)])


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
