"""Turns a function of the thread IR into a Python generator that runs it for one warp, and yields when it must wait.

The source holds only numbers and names made here; every object of the IR reaches it through the namespace. Beside
each variable `v3` runs `v3_loads`, which has a bit for each shared load that the value came from.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tilewright.core.dtypes import F32, I32, I64
from tilewright.core.index import Call, Const, Expr, Sum, Var, known, walk
from tilewright.ir import thread
from tilewright.simulator import registers, scalars
from tilewright.simulator.faults import Fault, Kind
from tilewright.simulator.machine import Wait, Warp
from tilewright.simulator.scalars import Array, Value
from tilewright.simulator.table import INSTRUCTIONS


def translate(function: thread.Function, arch: str, arguments: Mapping[Var, Value]) -> Callable[[Warp], Iterator[Wait]]:
    writer = _Writer(arch)
    for parameter in function.parameters:
        writer.line(f"{writer.declare(parameter)} = {writer.name(arguments[parameter])}")
    sites = [statement for statement in thread.statements(function.body) if isinstance(statement, thread.Instruction)]
    writer.line(f"warp.site = {writer.name(sites[0])}" if sites else "pass")
    writer.body(function.body)
    source = "\n".join(["def run(warp):", " yield from ()", *writer.lines])
    exec(compile(source, "<simulated warp>", "exec"), writer.namespace)
    run: Callable[[Warp], Iterator[Wait]] = writer.namespace["run"]
    return run


def _fitting(warp: Warp, value: Value, source: Sum) -> Value:
    if isinstance(value, np.ndarray):
        fits = not np.count_nonzero((value.astype(np.int32) != value)[: warp.lanes])
    else:
        fits = -(2**31) <= value < 2**31
    if not fits:
        raise Fault(Kind.OVERFLOW, f"{source} doesn't fit in an i32")
    return value


def _unwritten(variable: Var) -> None:
    raise Fault(Kind.UNWRITTEN_REGISTER, f"nothing has written {variable}")


def _iterations(warp: Warp, start: Value, stop: Value, step: Value) -> range:
    if (step := warp.uniform(step)) <= 0:
        raise Fault(Kind.HANG, f"a loop's step is {step}")
    return range(warp.uniform(start), warp.uniform(stop), step)


def _first_lane(warp: Warp, new: Value, old: Value | None) -> Value:
    return warp.uniform(new) if old is None else np.where(warp.threads == warp.threads[0], new, old)


def _result(rows: Array, output: Expr) -> Array:
    """An instruction's output, once it is known to suit the registers that take it."""
    count = output.count if isinstance(output, thread.Span) else 1
    if len(rows) != count or rows.dtype != scalars.REGISTER_TYPES[output.type]:
        raise Fault(Kind.MALFORMED, f"it gives {len(rows)} {rows.dtype}, and {output} is {count} {output.type}")
    return rows


def _scalar(rows: Array) -> Array:
    return np.asarray(rows[0], np.int64 if rows.dtype == np.int32 else None)


class _Writer:
    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self.names: dict[int, str] = {}
        self.scope: dict[Var | thread.Array, str] = {}
        self.unset: set[Var] = set()  # declared with no value
        self.loaded: set[Var] = set()  # those that have a `_loads`
        self.varying: set[Var] = set()
        self.outside: set[Var | thread.Array] | None = None  # within an Elect, what was declared before it
        self.unrolled: list[str] = []
        self.depth = 1

    def line(self, text: str) -> None:
        self.lines.append(" " * self.depth + text)

    def name(self, value: object) -> str:
        name = self.names.setdefault(id(value), f"k{len(self.names)}")
        self.namespace[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.name(function)}({', '.join(arguments)})"

    def declare(self, target: Var | thread.Array) -> str:
        self.scope[target] = f"v{len(self.lines)}"
        return self.scope[target]

    def local(self, target: Var | thread.Array) -> str:
        if target not in self.scope:
            raise Fault(Kind.MALFORMED, f"{target} is used where it is neither declared nor a parameter")
        return self.scope[target]

    def varies(self, value: Expr) -> bool:
        """A guess at whether the lanes differ. Only speed depends on it."""
        if isinstance(value, Call) and value.function in ("thread_index", "uniform"):
            return value.function == "thread_index"
        return value in self.varying or isinstance(value, thread.Element) or any(map(self.varies, value.args))

    def value(self, value: Expr) -> str:
        match value:
            case Const():
                return self.name(np.float32(value.value)) if value.type == F32 else f"({value.value!r})"
            case Var():
                name = self.local(value)
                if value in self.unset:
                    return f"({self.call(_unwritten, self.name(value))} if {name} is None else {name})"
                return name
            case thread.Element():
                return f"{self.local(value.array)}.get({self.value(value.index)})"
            case thread.Span():
                return self.call(registers.Span, self.local(value.array), self.value(value.start), str(value.count))
            case Sum():
                ordered = sorted(value.terms.items(), key=lambda item: self.varies(item[0]))  # plain numbers add faster
                terms = [self.value(term) + (f" * {c}" if c != 1 else "") for term, c in ordered]
                text = f"({' + '.join([str(value.constant)] * bool(value.constant) + terms)})"
                if value.type == I64:
                    return self.call(scalars.wrap_i64, text)
                fits = value.low >= -(2**31) and value.high < 2**31
                return text if fits else self.call(_fitting, "warp", text, self.name(value))
        assert isinstance(value, Call)
        return self.function(value)

    def function(self, value: Call) -> str:
        name, arguments = value.function, [self.value(argument) for argument in value.args]
        if name in scalars.WARP_FUNCTIONS:
            return self.call(scalars.WARP_FUNCTIONS[name], "warp", *arguments)
        if name not in scalars.FUNCTIONS:
            raise Fault(Kind.MALFORMED, f"there is no function {name}")
        if name in ("floordiv", "mod") and (known(value.args[1]) or 0) > 0:
            return f"({arguments[0]} {'%' if name == 'mod' else '//'} {arguments[1]})"
        is_wide = value.type == I64 and name in scalars.WIDE_FUNCTIONS
        text = self.call((scalars.WIDE_FUNCTIONS if is_wide else scalars.FUNCTIONS)[name], *arguments)
        if name in scalars.WRAPPING and value.type in (I32, I64):
            return self.call(scalars.wrap_i32 if value.type == I32 else scalars.wrap_i64, text)
        return text

    def loads(self, *values: Expr) -> str:
        """The shared loads behind these values, which must have been evaluated."""
        found = []
        for part in (part for value in values for part in walk(value)):
            if isinstance(part, thread.Element):
                found.append(f"{self.local(part.array)}.loads[{self.value(part.index)}]")
            elif isinstance(part, thread.Span):
                found.append(f"{self.value(part)}.loads()")
            elif isinstance(part, Var) and part in self.loaded:
                found.append(f"{self.local(part)}_loads")
        return " | ".join(dict.fromkeys(found)) or "0"

    def converted(self, target: Expr | thread.Array, value: Expr) -> str:
        if isinstance(value, Const) and target.type == F32:
            return self.name(np.float32(value.value))
        if value.type != target.type and (value.type, target.type) != (I32, I64):
            raise Fault(Kind.MALFORMED, f"{target} is {target.type}, and is given the {value.type} {value}")
        return self.value(value)

    def assign(self, target: Expr, text: str, loads: str) -> None:
        if isinstance(target, thread.Element):
            self.line(f"{self.local(target.array)}.set({self.value(target.index)}, {text}, {loads})")
            return
        assert isinstance(target, Var)
        name = self.local(target)
        if self.outside and target in self.outside:
            text = self.call(_first_lane, "warp", text, name)
        self.line(f"{name}, {name}_loads = {text}, {loads}")

    def body(self, statements: list[thread.Statement]) -> None:
        outer = dict(self.scope)
        for statement in statements:
            self.statement(statement)
        self.scope = outer

    def nested(self, header: str, statements: list[thread.Statement]) -> None:
        self.line(header)
        self.depth += 1
        self.line("pass")
        self.body(statements)
        self.depth -= 1

    def statement(self, statement: thread.Statement) -> None:
        match statement:
            case thread.Declare(target, value):
                text, loads = ("None", "0") if value is None else (self.converted(target, value), self.loads(value))
                name = self.declare(target)
                if isinstance(target, thread.Array):
                    array = f"warp.array({self.name(target)}, ({''.join(f'{i}, ' for i in self.unrolled)}))"
                    self.line(f"{name} = {array}.declare({text}, {loads})")
                else:
                    self.loaded.add(target)
                    if value is None:
                        self.unset.add(target)
                    elif self.varies(value):
                        self.varying.add(target)
                    self.line(f"{name}, {name}_loads = {text}, {loads}")
            case thread.Assign(target, value):
                self.assign(target, self.converted(target, value), self.loads(value))
            case thread.Instruction():
                self.instruction(statement)
            case thread.Apply():
                self.apply(statement)
            case thread.For():
                self.loop(statement)
            case thread.If(condition, body, otherwise):
                self.nested(f"if warp.uniform({self.value(condition)}):", body)
                self.nested("else:", otherwise)
            case thread.Elect(body) if self.outside is None:
                self.outside = set(self.scope)
                self.line("warp.elect(True)")
                self.body(body)
                self.line("warp.elect(False)")
                self.outside = None
            case thread.Elect():
                raise Fault(Kind.MALFORMED, "an election needs the whole warp, and this one lies within another")

    def apply(self, site: thread.Apply) -> None:
        """The routine's body runs in place."""
        for parameter, argument in zip(site.routine.parameters, site.arguments, strict=True):
            if parameter is not argument:
                self.statement(thread.Declare(parameter, argument))
        for step in site.routine.body:
            self.statement(step)
        for target, result in zip(site.targets, site.routine.results, strict=True):
            if target is not result:
                self.statement(thread.Assign(target, result))

    def loop(self, loop: thread.For) -> None:
        iterations = self.call(_iterations, "warp", *map(self.value, (loop.start, loop.stop, loop.step)))
        scope, unrolled = dict(self.scope), self.unrolled
        name = self.declare(loop.var)
        self.unrolled = unrolled + [name] * loop.unrolled
        self.nested(f"for {name} in {iterations}:", loop.body)
        self.scope, self.unrolled = scope, unrolled

    def instruction(self, site: thread.Instruction) -> None:
        if not (entry := INSTRUCTIONS.get(site.name)) or self.arch not in entry.chips:
            raise Fault(Kind.MALFORMED, f"{self.arch} has no instruction {site.name} ({site.location})")
        if entry.lanes == ("one" if self.outside is None else "all"):
            raise Fault(Kind.MALFORMED, f"{site.name} ({site.location}) must be run by {entry.lanes} of a warp's lanes")
        self.line(f"warp.site = {self.name(site)}; warp.launch.report.instructions[warp.site.name] += 1")
        run = self.call(entry.run, "warp", *map(self.value, site.inputs), f"**{self.name(site.attrs)}")
        self.line(f"rows = {'yield from ' * inspect.isgeneratorfunction(entry.run)}{run}")
        loads = "warp.last_load" if entry.loads == "starts" else self.loads(*site.inputs)
        if entry.loads == "awaits":
            self.line(f"warp.finish_loads({loads})")
        for output in site.outputs:
            rows = self.call(_result, "rows", self.name(output))
            self.line("if rows is not None:")
            self.depth += 1
            if isinstance(output, thread.Span):
                self.line(f"{self.value(output)}.write({rows}, {loads})")
                self.line(f"{self.value(output)}.start_filling()" if entry.is_late else "pass")
            else:
                self.assign(output, self.call(_scalar, rows), loads)
            self.depth -= 1
