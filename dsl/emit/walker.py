"""Walks the thread IR, and has the templates spell each statement and expression."""

import itertools
import math
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.core.dtypes import BOOL, F32, I64, DType
from tilewright.core.index import ZERO, Call, Const, Expr, Sum, Var, known, variables, walk
from tilewright.emit.names import Names, identifier
from tilewright.ir import thread as ir
from tilewright.ir.functions import FUNCTIONS

_WIDTH = 120
_ATOM, _PRODUCT, _SUM, _OTHER = range(4)  # languages agree on these ranks alone, so all else gets brackets


class KernelText(NamedTuple):
    function: ir.Function
    name: str
    parameters: list[tuple[str, Var]]
    body: str


class Host(NamedTuple):
    """The launches as text: for each function its blocks and arguments, and each tensor map's extents and strides."""

    name: str
    parameters: list[tuple[str, Var]]
    workspaces: list[tuple[str, str]]
    maps: list[tuple[str, ir.TensorMap, str, list[str], list[str]]]
    launches: list[tuple[str, list[str]]]


def _helper_name(name: str, attrs: dict[str, Any]) -> str:
    """`wgmma_128_f16_a_registers`: one name for each variant."""
    words = (key if value is True else str(value) for key, value in attrs.items() if value is not False)
    return "_".join([name, *words])


def _makes(declaration: ir.Statement, step: ir.Statement) -> bool:
    """Whether `step` gives the whole of the array just declared its first value."""
    if not isinstance(declaration, ir.Declare) or not isinstance(array := declaration.target, ir.Array):
        return False
    return isinstance(step, ir.Instruction) and step.outputs == (array.span(),) and array.span() not in step.inputs


class Walker:
    def __init__(self, syntax: Any, instructions: Mapping[str, Any], module: ir.Module) -> None:
        self.syntax, self.instructions, self.module = syntax, instructions, module
        self.helpers: dict[str, str] = {}
        self.static: set[Var] = set()
        self.depth = 1
        steps = [step for function in module.functions for step in ir.statements(function.body)]
        calls = [x for step in steps for value in ir.expressions(step) for x in walk(value) if isinstance(x, Call)]
        helpers = [_helper_name(step.name, step.attrs) for step in steps if isinstance(step, ir.Instruction)]
        helpers += [call.function for call in calls] + [
            f"{x.function}_{y.type}" for x in calls for y in (x, *x.args[-1:])
        ]
        self.names = Names([*syntax.reserved.split(), *helpers], leaks=syntax.names_outlive_loops)
        for function in module.functions:
            self.names.give(function, function.name)

    def kernel(self, function: ir.Function) -> KernelText:
        with self.names.scope():
            parameters = [(self.names.give(var, var.name), var) for var in function.parameters]
            return KernelText(function, self.names[function], parameters, self.block(function.body))

    def host(self) -> Host:
        functions, workspaces = self.module.functions, self.module.workspaces
        maps = [var for function in functions for var in function.parameters if isinstance(var, ir.TensorMap)]
        needed = variables(
            *(x for function in functions for x in (*function.parameters, function.blocks)),
            *(x for tensor_map in maps for x in (tensor_map.pointer, *tensor_map.extents, *tensor_map.strides)),
            *(workspace.nbytes for workspace in workspaces),
        )
        name = self.names.give(self.module, self.module.name)
        own = [var for var in (*self.module.parameters, ir.PROCESSORS) if var in needed]
        parameters = [(self.names.give(var, var.name), var) for var in own]
        self.static.update(own if self.syntax.host_is_plain else ())
        described = [
            (self.names.give(m, m.name), m, self.names[m.pointer], self.texts(m.extents), self.texts(m.strides))
            for m in maps
        ]
        launches = [(self.text(f.blocks), [self.names[var] for var in f.parameters]) for f in functions]
        sizes = [(self.names[workspace.pointer], self.text(workspace.nbytes)) for workspace in workspaces]
        return Host(name, parameters, sizes, described, launches)

    def helper(self, macro: str, name: str, **attrs: Any) -> str:
        if name not in self.helpers:
            self.helpers[name] = str(self.instructions[macro](name, **attrs)).strip()
        return name

    # ---- Statements ----

    def block(self, body: list[ir.Statement], *, inline: bool = False, var: Var | None = None) -> str:
        self.depth += 1
        with self.names.scope(inline=inline):
            if var:
                self.names.give(var, var.name)
            texts = [str(self.statement(statement)).rstrip() for statement in body]
        made = [self.syntax.results_make_arrays and _makes(*pair) for pair in itertools.pairwise(body)]
        lines = [text for text, is_needless in itertools.zip_longest(texts, made) if not is_needless]
        self.depth -= 1
        return textwrap.indent("\n".join(lines) or self.syntax.nothing, "    ")

    def statement(self, statement: ir.Statement) -> Any:
        syntax = self.syntax
        match statement:
            case ir.Comment(text):
                return syntax.comment(text.encode("ascii", "backslashreplace").decode())
            case ir.Declare(ir.Array() as array, value):
                initial = value and self.typed(value, array.type)
                return syntax.array(self.names.give(array, array.name), array.type.name, array.count, initial)
            case ir.Declare(Var() as var, Expr() as value):
                text = self.typed(value, var.type)
                return syntax.declare(self.names.give(var, var.name), var.type.name, text)
            case ir.Assign(target, value):
                return syntax.assign(self.text(target), self.typed(value, target.type))
            case ir.Instruction():
                return self.instruction(statement)
            case ir.For(var, start, stop, step, body, unrolled):
                self.static.update([var] * unrolled)
                bounds, text = self.texts((start, stop, step)), self.block(body, inline=unrolled, var=var)
                return (syntax.unrolled if unrolled else syntax.loop)(self.names[var], *bounds, text)
            case ir.If(condition, body, otherwise):
                return syntax.branch(self.typed(condition, BOOL), self.block(body), otherwise and self.block(otherwise))
            case ir.Elect(body):
                return syntax.elect(self.block(body, inline=True))
        raise AssertionError(statement)

    def instruction(self, step: ir.Instruction) -> Any:
        attrs = {key: value.name if isinstance(value, DType) else value for key, value in step.attrs.items()}
        name = self.helper(step.name, _helper_name(step.name, step.attrs), **attrs)
        output = self.text(step.outputs[0]) if step.outputs else None
        inputs, updates = self.texts(step.inputs), bool(set(step.outputs) & set(step.inputs))
        text = self.syntax.invoke(name, output, inputs, updates, "")
        if len(text) + 4 * (self.depth - 1) > _WIDTH:
            return self.syntax.invoke(name, output, inputs, updates, "\n    ")
        return text

    # ---- Expressions ----

    def is_static(self, value: Expr) -> bool:
        """Whether unrolling leaves a plain integer or truth value."""
        if isinstance(value, Call) and (value.function not in self.syntax.operators or not value.args):
            return value.function in ("floordiv", "mod") and value.low >= 0 and all(map(self.is_static, value.args))
        if isinstance(value, Var | ir.Element) or value.type == F32:
            return value in self.static
        return all(map(self.is_static, value.args))

    def typed(self, value: Expr, type: DType) -> str:
        text = self.text(value)
        return str(self.syntax.typed(text, type.name)) if self.is_static(value) or value.type != type else text

    def texts(self, values: tuple[Expr, ...]) -> list[str]:
        return [self.text(value) for value in values]

    def text(self, value: Expr, rank: int = _OTHER) -> str:
        text, own = self.ranked(value)
        return f"({text})" if own > rank else text

    def ranked(self, value: Expr) -> tuple[str, int]:
        match value:
            case Const():
                return self.constant(value), _SUM if value.low < 0 and value.type != F32 else _ATOM
            case ir.TensorMap():
                return f"{self.helper('map_address', 'map_address')}({self.names[value]})", _ATOM
            case Var():
                return self.names[value], _ATOM
            case ir.Element():
                return f"{self.names[value.array]}[{self.text(value.index)}]", _ATOM
            case ir.Span():
                ends = self.text(value.start), self.text(value.start + value.count)
                is_whole = value.start == ZERO and value.count == value.array.count
                return self.names[value.array] if is_whole else self.syntax.span(self.names[value.array], *ends), _ATOM
            case Sum():
                return self.sum(value)
        assert isinstance(value, Call)
        return self.call(value)

    def constant(self, value: Const) -> str:
        if value.type == F32:
            number = float(value.value)
            return str(self.syntax.number(repr(number)) if math.isfinite(number) else self.syntax.special[repr(number)])
        if value.type == BOOL:
            return str(self.syntax.truth[bool(value.value)])
        return hex(value.low).upper().replace("X", "x") if abs(value.low) >= 2**18 - 1 else str(value.low)

    def sum(self, value: Sum) -> tuple[str, int]:
        terms = sorted(value.terms.items(), key=lambda item: item[1] < 0)
        parts = [(c, self.text(t, _PRODUCT) if abs(c) == 1 else f"{abs(c)} * {self.text(t, _ATOM)}") for t, c in terms]
        if value.constant:
            number = value.constant, self.constant(Const(abs(value.constant), I64))
            parts.insert(0 if terms[0][1] < 0 else len(parts), number)
        text = "-" * (parts[0][0] < 0) + parts[0][1] + "".join(f" {'+-'[c < 0]} {part}" for c, part in parts[1:])
        return text, _PRODUCT if len(parts) == 1 and parts[0][0] > 0 else _SUM

    def call(self, value: Call) -> tuple[str, int]:
        function, args, operators = value.function, value.args, self.syntax.operators
        kind = (value if function == "select" else args[-1]).type.name if args else ""
        if function in ("floordiv", "mod"):
            divisor = known(args[1]) or 0
            if divisor > 0 and not divisor & (divisor - 1) and not self.is_static(value):
                is_quotient = function == "floordiv"
                function = "shr" if is_quotient else "and"
                args = args[0], Const(divisor.bit_length() - 1 if is_quotient else divisor - 1, args[1].type)
            elif value.low >= 0:  # the index algebra made it, from operands that aren't negative
                function = f"{function}_{'static' if self.is_static(value) else 'plain'}"
        elif function == "mul" and value.low >= 0:
            function = "mul_plain"
        if form := operators.get(f"{function}_{kind}", operators.get(function)):
            rank = _PRODUCT if function in ("mul", "mul_plain", "floordiv_static", "mod_static") else _OTHER
            return form.format(*(self.text(arg, _ATOM) for arg in args)), rank
        if form := self.syntax.functions.get(f"{function}_{kind}", self.syntax.functions.get(function)):
            return form.format(*self.texts(args)), _ATOM
        is_generic = function in FUNCTIONS or function.startswith("to_")
        name = identifier(f"{function}_{kind}") if is_generic else function
        self.helper(function, name, **({"type": kind} if is_generic else {}))
        return f"{name}({', '.join(self.texts(args))})", _ATOM
