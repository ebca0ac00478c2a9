"""Walks the thread IR, and has the templates spell each statement and expression."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.core.dtypes import BOOL, F32, I64, DType
from tilewright.core.index import ZERO, Call, Const, Expr, Sum, Var, known, variables, walk
from tilewright.emit.arrays import elementwise, find_needless, find_scalars
from tilewright.emit.folding import INDENT, fold, room
from tilewright.emit.names import Names, helper_name, identifier
from tilewright.emit.quotes import plain, quote
from tilewright.ir import thread as ir
from tilewright.ir.functions import FUNCTIONS

_ATOM, _PRODUCT, _SUM, _OTHER = range(4)  # languages agree on these ranks alone, so all else gets brackets
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq"}
# An operator's own rank, and the loosest that each of its operands may have.
_RANKS = {
    **dict.fromkeys(("mul", "mul_plain", "floordiv_static", "mod_static"), (_PRODUCT, _PRODUCT, _ATOM)),
    **dict.fromkeys(("add", "sub"), (_SUM, _SUM, _PRODUCT)),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), (_OTHER, _SUM, _SUM)),
}


class KernelText(NamedTuple):
    function: ir.Function
    name: str
    parameters: list[tuple[str, Var]]
    body: str
    routines: dict[str, str]  # by name: those that it is the first to apply


class Host(NamedTuple):
    """The launches as text: for each function its blocks and arguments, and each tensor map's extents and strides."""

    name: str
    parameters: list[tuple[str, Var]]
    workspaces: list[tuple[str, str]]
    maps: list[tuple[str, ir.TensorMap, str, list[str], list[str]]]
    launches: list[tuple[str, list[str]]]


class _Spelling(NamedTuple):
    """A routine as text. Each variable has a name and a type, and in `steps` a value."""

    name: str
    purpose: str
    parameters: tuple[tuple[str, str], ...]
    steps: tuple[tuple[str, str, str], ...]
    results: tuple[tuple[str, str], ...]


class Walker:
    """`suffix` ends the name of each routine. Unless it `quotes`, the text has none of the author's lines."""

    def __init__(
        self, syntax: Any, instructions: Mapping[str, Any], module: ir.Module, suffix: str, quotes: bool
    ) -> None:
        self.syntax, self.instructions, self.module, self.quotes = syntax, instructions, module, quotes
        self.helpers: dict[str, str] = {}
        self.static: set[Var] = set()
        bodies = [step for function in module.functions for step in function.body]
        self.scalars = find_scalars(bodies) if syntax.arrays_are_values else set()
        self.depth, self.quoted = 0, ir.NOWHERE
        steps = list(ir.statements(bodies))
        routines = dict.fromkeys(step.routine for step in steps if isinstance(step, ir.Apply))
        steps += [step for routine in routines for step in routine.body]
        calls = [x for step in steps for value in ir.expressions(step) for x in walk(value) if isinstance(x, Call)]
        helpers = [helper_name(step) for step in steps if isinstance(step, ir.Instruction)]
        helpers += [call.function for call in calls] + [
            f"{x.function}_{y.type}" for x in calls for y in (x, *x.args[-1:])
        ]
        self.names = Names([*syntax.reserved.split(), *helpers], leaks=syntax.names_outlive_loops)
        for function in module.functions:
            self.names.give(function, function.name)
        # Each role has routines of its own. Those that read alike are one.
        self.spellings = {routine: self.routine(routine) for routine in routines}
        for spelling in dict.fromkeys(self.spellings.values()):
            self.names.give(spelling, spelling.name + suffix)
        self.unprinted = set(self.spellings.values())

    def routine(self, routine: ir.Routine) -> _Spelling:
        with self.names.scope():
            parameters = tuple((self.names.give(var, var.name), var.type.name) for var in routine.parameters)
            steps = []
            for step in routine.body:
                assert isinstance(step, ir.Declare) and isinstance(step.target, Var) and step.value
                value = self.typed(step.value, step.target.type)
                steps.append((self.names.give(step.target, step.target.name), step.target.type.name, value))
            results = tuple((self.names[var], var.type.name) for var in routine.results)
        return _Spelling(routine.name, routine.purpose, parameters, tuple(steps), results)

    def kernel(self, function: ir.Function) -> KernelText:
        applied = [self.spellings[x.routine] for x in ir.statements(function.body) if isinstance(x, ir.Apply)]
        routines = {self.names[x]: self.syntax.routine(self.names[x], *x[1:]) for x in applied if x in self.unprinted}
        self.unprinted -= {*applied}
        with self.names.scope():
            parameters = [(self.names.give(var, var.name), var) for var in function.parameters]
            return KernelText(function, self.names[function], parameters, self.block(function.body), routines)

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
            self.helpers[name] = fold(str(self.instructions[macro](name, **attrs)).strip(), self.syntax.comment_mark)
        return name

    # ---- Statements ----

    def block(self, body: list[ir.Statement], *, inline: bool = False, var: Var | None = None) -> str:
        self.depth += 1
        needless = find_needless(body, self.scalars) if self.syntax.arrays_are_values else set()
        lines, is_adjacent = list[str](), True
        with self.names.scope(inline=inline):
            if var:
                self.names.give(var, var.name)
            for statement in body:
                if isinstance(statement, ir.Declare) and statement in needless:
                    self.names.give(statement.target, statement.target.name)
                    continue
                if heading := self.heading(statement):
                    lines += [""] * (not is_adjacent) + [f"{self.syntax.comment_mark} {heading}"]
                if not (is_adjacent := isinstance(statement, ir.Comment)):
                    lines.append(str(self.statement(statement)).rstrip())
        self.depth -= 1
        return textwrap.indent("\n".join(lines) or self.syntax.nothing, INDENT)

    def heading(self, statement: ir.Statement) -> str | None:
        """A comment's text; or the author's line, where that is not the last one quoted."""
        if isinstance(statement, ir.Comment):
            self.quoted = ir.NOWHERE
            return plain(statement.text)
        if not (self.quotes and statement.location.text) or statement.location == self.quoted:
            return None
        self.quoted = statement.location
        return quote(self.quoted, room(INDENT * self.depth) - len(self.syntax.comment_mark) - 1)

    def statement(self, statement: ir.Statement) -> Any:
        syntax, give = self.syntax, self.names.give
        match statement:
            case ir.Declare(ir.Constant() as var, Expr() as value):
                self.static.add(var)
                return syntax.constant(give(var, var.name), var.type.name, self.text(value), var.remark)
            case ir.Declare(target, value):
                name, initial = give(target, target.name), value and self.typed(value, target.type)
                if isinstance(target, ir.Array) and target not in self.scalars:
                    return syntax.array(name, target.type.name, target.count, initial)
                return syntax.declare(name, target.type.name, initial)
            case ir.Assign(target, value):
                return syntax.assign(self.text(target), self.typed(value, target.type))
            case ir.Instruction(name, outputs, inputs, attrs):
                attrs = {key: value.name if isinstance(value, DType) else value for key, value in attrs.items()}
                name, output = self.helper(name, helper_name(statement), **attrs), outputs and self.text(outputs[0])
                return syntax.invoke(name, output, self.texts(inputs), bool(set(outputs) & set(inputs)))
            case ir.Apply(routine, arguments, targets):
                declares = statement.declares
                results = [(give(x, x.name) if declares else self.names[x], x.type.name) for x in targets]
                return syntax.apply(self.names[self.spellings[routine]], self.texts(arguments), results, declares)
            case ir.For(var) if syntax.arrays_are_values and (found := elementwise(statement)):
                return self.whole_array(var, *found)
            case ir.For(var, start, stop, step, body, unrolled):
                self.static.update([var] * unrolled)
                bounds = self.text(start), self.text(stop, _SUM if syntax.loops_compare else _OTHER), self.text(step)
                text = self.block(body, inline=unrolled, var=var)
                return (syntax.unrolled if unrolled else syntax.loop)(self.names[var], *bounds, text)
            case ir.If(condition, body, otherwise):
                return syntax.branch(self.typed(condition, BOOL), self.block(body), otherwise and self.block(otherwise))
            case ir.Elect(body):
                return syntax.elect(self.block(body, inline=True))
        raise AssertionError(statement)

    def whole_array(self, index: Var, array: ir.Array, value: Expr) -> Any:
        source = value.array if isinstance(value, ir.Element) and value.index == index else None
        if source and (source.type, source.count) == (array.type, array.count):
            return self.syntax.copy(self.names[array], self.names[source])
        self.static.add(index)
        with self.names.scope(inline=True):
            name = self.names.give(index, index.name)
            return self.syntax.each(self.names[array], self.typed(value, array.type), name, array.count)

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
            case ir.Element() if value.array in self.scalars:
                return self.names[value.array], _ATOM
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
        terms = sorted(value.terms.items(), key=lambda item: (item[1] < 0, isinstance(item[0], ir.Constant)))
        parts = [(c, self.text(t, _PRODUCT) if abs(c) == 1 else f"{abs(c)} * {self.text(t, _ATOM)}") for t, c in terms]
        if value.constant:
            number = value.constant, self.constant(Const(abs(value.constant), I64))
            parts.insert(0 if terms[0][1] < 0 else len(parts), number)
        text = "-" * (parts[0][0] < 0) + parts[0][1] + "".join(f" {'+-'[c < 0]} {part}" for c, part in parts[1:])
        return text, _PRODUCT if len(parts) == 1 and parts[0][0] > 0 else _SUM

    def call(self, value: Call) -> tuple[str, int]:
        function, args, operators = value.function, value.args, self.syntax.operators
        kind = (value if function in ("select", "choose") else args[-1]).type.name if args else ""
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
        elif function in _MIRRORED and isinstance(args[0], Const):
            function, args = _MIRRORED[function], args[::-1]
        if form := operators.get(f"{function}_{kind}", operators.get(function)):
            rank, *loosest = _RANKS.get(function, (_OTHER, *[_ATOM] * len(args)))
            return form.format(*map(self.text, args, loosest)), rank
        if form := self.syntax.functions.get(f"{function}_{kind}", self.syntax.functions.get(function)):
            return form.format(*self.texts(args)), _ATOM
        is_generic = function in (*FUNCTIONS, "choose") or function.startswith("to_")
        name = identifier(f"{function}_{kind}") if is_generic else function
        self.helper(function, name, **({"type": kind} if is_generic else {}))
        return f"{name}({', '.join(self.texts(args))})", _ATOM
