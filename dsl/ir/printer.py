"""Prints both IRs, an operation or a statement a line. Attributes that have their default are left out:

acc_2: f32[m, n] = mma a, b, acc  {tiling=...}  # matmul.py:7
"""

import os
import sys
from collections import Counter
from collections.abc import Callable

from tilewright.ir import thread
from tilewright.ir.tile import Block, Op, Value


def dump(title: str, text: Callable[[], str]) -> None:
    if os.environ.get("TILEWRIGHT_DUMP"):
        print(f"# {title}\n{text()}\n", file=sys.stderr)


def print_block(body: Block) -> str:
    names: dict[Value, str] = {}
    uses: Counter[str] = Counter()
    lines: list[str] = []

    def declare(value: Value) -> str:
        base = value.name or "%"
        uses[base] += 1
        names[value] = f"%{uses[base]}" if base == "%" else base if uses[base] == 1 else f"{base}.{uses[base]}"
        layout = f" <{value.layout}>" if value.layout and value.axes else ""
        return f"{names[value]}: {value.dtype}{list(value.axes) or ''}{layout}"

    def refer(values: list[Value]) -> str:
        return ", ".join(names.get(value, "<undefined>") for value in values)

    def show(op: Op, indent: str) -> None:
        own = op.attributes | {"is_fused": op.is_fused}
        attrs = ", ".join(f"{name}={x}" for name, x in own.items() if x != getattr(type(op), name, None))
        words = [op.name, refer(op.operands), attrs and f"{{{attrs}}}", f" # {op.location}"]
        results = ", ".join(map(declare, op.results))
        lines.append(indent + (results and f"{results} = ") + " ".join(filter(None, words)))
        for number, block in enumerate(op.blocks):
            if number or block.parameters:
                lines.append(f"{indent}else" if number else f"{indent}with {', '.join(map(declare, block.parameters))}")
            for inner in block.ops:
                show(inner, indent + "    ")
            if block.yields:
                lines.append(f"{indent}    yield {refer(block.yields)}")

    for op in body.ops:
        show(op, "")
    return "\n".join(lines)


def print_statements(body: list[thread.Statement], indent: str = "") -> str:
    def show(statement: thread.Statement) -> str:
        match statement:
            case thread.Declare(target, value):
                count = f"[{target.count}]" if isinstance(target, thread.Array) else ""
                return f"{target}: {target.type}{count}" + ("" if value is None else f" = {value}")
            case thread.Assign(target, value):
                return f"{target} = {value}"
            case thread.Instruction(name, outputs, inputs, attrs):
                words = [*map(str, inputs), *(f"{key}={value}" for key, value in attrs.items())]
                return "".join(f"{x} = " for x in outputs) + f"{name}({', '.join(words)})  # {statement.location}"
            case thread.Apply(routine, arguments, targets):
                return f"{', '.join(map(str, targets))} = {routine.name}({', '.join(map(str, arguments))})"
            case thread.For(var, start, stop, step, _, unrolled):
                return f"{'unrolled' if unrolled else 'for'} {var} from {start} to {stop} by {step}"
            case thread.If(condition):
                return f"if {condition}"
        return f"# {statement.text}" if isinstance(statement, thread.Comment) else "elect"

    lines = []
    for statement in body:
        lines.append(indent + show(statement))
        for number, inner in enumerate(thread.bodies(statement)):
            lines += [f"{indent}else"] * number + [print_statements(inner, indent + "    ")] if inner else []
    return "\n".join(lines)
