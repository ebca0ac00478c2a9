"""Rewrites a function so that the tracer sees its `for` and `if` statements. They stay in place, as ordinary Python:

    for k in tw.loop(n):            step = hooks.For(tw.loop(n), site)
        acc += x[k]         ->      for k in step:
                                        <apply step.changes>
                                        acc += x[k]
                                    <apply step.changes>

`changes` sets or deletes the names that the statement assigns, and is empty unless the statement turns out to be a
run-time one. Besides that, assignments report their names, and every expression that looks into an object reports it
to `reads.py`: `f(a.b + c)` becomes `reads.callee(f)(reads.operate("add", reads.on(a).b, c))`.
"""

import __future__

import ast
import contextlib
import copy
import dis
import functools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from tilewright.core.errors import LanguageError, Location
from tilewright.language.state.captures import names_in

PREFIX = "_tilewright_"
HOOKS, READS = f"{PREFIX}hooks", f"{PREFIX}reads"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Yield, ast.YieldFrom)
# The module `operator` names most as `ast` does, in lower case.
_OPERATORS = {"Mult": "mul", "MatMult": "matmul", "Div": "truediv", "UAdd": "pos", "USub": "neg"}
_OPERATORS |= {"BitOr": "or_", "BitXor": "xor", "BitAnd": "and_"}
_OPERATORS |= {"NotEq": "ne", "LtE": "le", "GtE": "ge", "Is": "is_", "IsNot": "is_not"}

Obstacle = tuple[str, int] | None  # a keyword that no run-time statement can hold, and its line
Target = str | tuple[Any, ...] | None


class Site(NamedTuple):
    """What the source says of one `for` or `if`."""

    assigned: tuple[str, ...]  # the local names that it may bind, its target's among them
    target: Target  # a name, which may be starred, a tuple of targets, or None for anything else
    obstacle: Obstacle


def is_rewritten(function: FunctionType) -> bool:
    return READS in function.__code__.co_freevars


def rewrite(function: FunctionType, hooks: Mapping[str, object]) -> FunctionType | None:
    """`function` with calls to `hooks`, sharing its globals and closure. None if its source can't be found."""
    if is_rewritten(function) or not hooks:
        return function
    code = _rewritten_code(function.__code__, function.__code__.co_filename, function.__globals__.get("__name__"))
    if code is None:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(module) for name, module in hooks.items()}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


class _File(NamedTuple):
    """Each function's definition and its code, by its name and first line, which lambdas may share."""

    definitions: dict[tuple[str, int], list[ast.FunctionDef | ast.Lambda]]
    codes: dict[tuple[str, int], list[CodeType]]


@functools.lru_cache(maxsize=16)
def _read(source: str, file: str, flags: int) -> _File:
    found = _File({}, {})
    with contextlib.suppress(SyntaxError):  # being edited
        codes = [compile(source, file, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
        for code in codes:
            found.codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
            codes += [const for const in code.co_consts if isinstance(const, CodeType)]
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                line = min([node.lineno, *(x.lineno for x in getattr(node, "decorator_list", ()))])
                found.definitions.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    return found


@functools.lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str, module: str) -> CodeType | None:
    linecache.checkcache(file)
    source = "".join(linecache.getlines(file, getattr(sys.modules.get(module), "__dict__", None)))
    key, location = (code.co_name, code.co_firstlineno), Location(file, code.co_firstlineno)
    try:
        found = _read(source, file, code.co_flags & __future__.annotations.compiler_flag)
        definitions = [x for x in found.definitions.get(key, ()) if isinstance(x, ast.FunctionDef) or _spans(x, code)]
        # Code whose asserts pytest has rewritten, with names that start with @, never matches its source.
        instrumented = any(name.startswith("@") for name in names_in(code).globals)
        if instrumented or _operands(code) in map(_operands, found.codes.get(key, ())):
            return _compile(definitions[-1], code) if definitions else None
    except RecursionError:
        fact = f"The source of {code.co_name} nests too deeply for Python to compile it again."
        raise LanguageError(fact, "Split its longest expression or chain of `elif`s.", location) from None
    if definitions and code.co_name != "<lambda>":
        fact = f"The source of {code.co_name} has changed since it was imported."
        raise LanguageError(fact, "Reload its module, or restart Python.", location)
    return None


def _spans(node: ast.Lambda, code: CodeType) -> bool:
    """Whether all of `code` came from the body of this lambda. Of those that pass, the innermost is its own."""
    body: Any = node.body
    places = [((line, column), (last, end)) for line, last, column, end in code.co_positions() if column or end]
    start, stop = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    whole = (node.lineno, node.col_offset), stop  # where some versions of Python place the return
    return bool(places) and all(x == whole or start <= x[0] <= x[1] <= stop for x in places)


def _compile(definition: ast.FunctionDef | ast.Lambda, like: CodeType) -> CodeType:
    """The definition's rewritten code, with the free variables of `like` and the hooks."""
    node = _Rewriter().visit(definition)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    # A class hides the function's own name from its body, and mangles private names as the original's class did.
    # Mangling ignores leading underscores, which keep the class's name from hiding a global.
    owner = "_" * 8 + ["", *re.findall(r"(\w+)\.(?!<locals>)", like.co_qualname)][-1]
    module: Any = ast.parse(f"def scope({', '.join((HOOKS, READS, *like.co_freevars))}):\n class {owner}: pass")
    module.body[0].body[0].body = [ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node]
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for name in "scope", owner, like.co_name:
        code = next(const for const in code.co_consts if isinstance(const, CodeType) and const.co_name == name)
    return code


def _operands(code: CodeType) -> list[object]:
    """The names, constants and operators in `code`. Its opcodes also depend on the module around it."""
    telling = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare, dis.opmap["BINARY_OP"]}
    found = [step.argval for step in dis.get_instructions(code) if step.opcode in telling]
    found = [x for x in found if not (isinstance(x, str) and "<locals>" in x)]  # the qualified names of classes
    return [_operands(x) if isinstance(x, CodeType) else x if isinstance(x, frozenset) else repr(x) for x in found]


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that belong to the current function's scope."""
    pending = [*nodes][::-1]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs][::-1]
        elif not isinstance(node, _SCOPES):
            pending += [*ast.iter_child_nodes(node)][::-1]


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    names = []
    for node in _walk(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
    return list(dict.fromkeys(names))


def _jump_out_of(body: list[ast.stmt]) -> Obstacle:
    nodes = list(_walk(body))
    inner = {id(node) for loop in nodes if isinstance(loop, ast.For | ast.While) for node in _walk(loop.body)}
    for node in nodes:
        if isinstance(node, _JUMPS) and not (isinstance(node, ast.Break | ast.Continue) and id(node) in inner):
            return type(node).__name__.removesuffix("From").lower(), node.lineno
    return None


def _target(node: ast.expr) -> Target:
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(map(_target, node.elts))
    if isinstance(node, ast.Starred):
        return f"*{node.value.id if isinstance(node.value, ast.Name) else 'i'}"
    return node.id if isinstance(node, ast.Name) else None


def star_in(target: Target) -> int | None:
    """The position of a tuple's starred name."""
    names = target if isinstance(target, tuple) else ()
    return next((i for i, name in enumerate(names) if isinstance(name, str) and name[0] == "*"), None)


def _at(node: Any, at: Any) -> Any:
    """`node`, reporting the first line of `at` as its own."""
    vars(node).update(lineno=at.lineno, end_lineno=at.lineno, col_offset=0, end_col_offset=0)
    return node


def _parse(text: str, at: ast.stmt | ast.expr) -> list[Any]:
    module = ast.parse(text)
    for node in ast.walk(module):
        _at(node, at)
    return module.body


def _hook(owner: str, name: str, at: Any, *arguments: Any) -> Any:
    """A call at the place of `at`. An argument that isn't a node is a constant."""
    function = _at(ast.Attribute(_at(ast.Name(owner, ast.Load()), at), name, ast.Load()), at)
    nodes = [x if isinstance(x, ast.expr) else _at(ast.Constant(x), at) for x in arguments]
    return (ast.copy_location if isinstance(at, ast.expr) else _at)(ast.Call(function, nodes, []), at)


def _report(name: str, value: Any, *rest: Any) -> Any:
    return _hook(READS, name, value, value, *rest)


def _operate(at: ast.expr, operator: ast.AST, *operands: ast.expr) -> Any:
    name = type(operator).__name__
    return _hook(READS, "operate", at, _OPERATORS.get(name, name.lower()), *operands)


# The fields whose expressions Python itself looks into, by the hook that each goes through first.
_REPORTED = {
    "truth": "If.test IfExp.test While.test Assert.test BoolOp.values comprehension.ifs match_case.guard",
    "on": "Attribute.value Subscript.value",
    "returned": "Return.value Yield.value GeneratorExp.elt Lambda.body",
    "callee": "Call.func FunctionDef.decorator_list AsyncFunctionDef.decorator_list ClassDef.decorator_list",
    "used": "ClassDef.bases Set.elts SetComp.elt DictComp.key withitem.context_expr",
}
_HOOK_OF = {field: hook for hook, fields in _REPORTED.items() for field in fields.split()}
_UNTOUCHED = ("annotation", "returns", "pattern")


class _Rewriter:
    """Gives a rewritten copy of a tree. A method named for a kind of node gets its copy, with the children done."""

    def __init__(self) -> None:
        self.outer_names: set[str] = set()  # declared global or nonlocal, so not ours to set
        self.depth = 0  # of `for` and `if` statements. Each depth has one name for its step
        self.in_class = False  # where those statements are plain Python

    def visit(self, original: Any) -> Any:
        if not isinstance(original, ast.AST):
            return original
        if isinstance(original, ast.If | ast.For) and not self.in_class:
            self.depth += 1
            step = f"{PREFIX}step{self.depth}"
            result = self._if(original, step) if isinstance(original, ast.If) else self._for(original, step)
            self.depth -= 1
            return result
        node, saved = copy.copy(original), (self.outer_names, self.in_class)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            declarations = [x for x in _walk(node.body) if isinstance(x, ast.Global | ast.Nonlocal)]
            self.outer_names = {name for declaration in declarations for name in declaration.names}
            self.in_class = isinstance(node, ast.ClassDef)
        for field, old in ast.iter_fields(node):
            if field not in _UNTOUCHED:
                new = self._all(old) if isinstance(old, list) else self.visit(old)
                if new and (hook := _HOOK_OF.get(f"{type(node).__name__}.{field}")):
                    new = [_report(hook, x) for x in new] if isinstance(new, list) else _report(hook, new)
                setattr(node, field, new)
        self.outer_names, self.in_class = saved
        method = getattr(self, f"after_{type(node).__name__}", None)
        return method(node) or node if method else node

    def _all(self, nodes: list[Any]) -> list[Any]:
        found = []
        for node in nodes:
            found += new if isinstance(new := self.visit(node), list) else [new]
        return found

    def after_FunctionDef(self, node: ast.FunctionDef) -> None:
        node.body += _parse(f"if False: {READS}", node)  # by which `is_rewritten` knows it

    def after_BinOp(self, node: ast.BinOp) -> Any:
        return _operate(node, node.op, node.left, node.right)

    def after_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return _operate(node, node.op, node.operand)
        node.operand = _report("truth", node.operand)
        return node

    def after_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) > 1:
            node.left, *node.comparators = (_report("used", x) for x in (node.left, *node.comparators))
            return node
        if (kind := type(node.ops[0])) not in (ast.In, ast.NotIn):
            return _operate(node, node.ops[0], node.left, node.comparators[0])
        is_in = _hook(READS, "is_in", node, node.left, node.comparators[0])
        return is_in if kind is ast.In else ast.copy_location(ast.UnaryOp(ast.Not(), is_in), node)

    def after_FormattedValue(self, node: ast.FormattedValue) -> None:
        node.value = _report("formatted", node.value, node.conversion, node.format_spec or "")
        node.conversion, node.format_spec = -1, None

    def after_Starred(self, node: ast.Starred) -> None:
        if isinstance(node.ctx, ast.Load):
            node.value = _report("iterate", node.value)

    def after_YieldFrom(self, node: ast.YieldFrom) -> None:
        node.value = _report("returned", _report("iterate", node.value))

    def after_keyword(self, node: ast.keyword) -> None:
        node.value = node.value if node.arg else _report("keywords", node.value)

    def after_Dict(self, node: ast.Dict) -> None:
        node.values = [value if key else _report("keywords", value) for key, value in zip(node.keys, node.values)]
        node.keys = [key and _report("used", key) for key in node.keys]

    def after_comprehension(self, node: ast.comprehension | ast.For) -> None:
        node.iter = _report("each", node.iter, _target(node.target))

    after_For = after_comprehension

    def after_Expr(self, node: ast.Expr) -> None:
        call: Any = node.value
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Call):
            call.func.args.append(_at(ast.Constant(True), node))

    def after_Match(self, node: ast.Match) -> None:
        patterns = [x for case in node.cases for x in ast.walk(case.pattern)]
        named = [x for x in patterns if isinstance(x, ast.MatchValue | ast.MatchClass)]
        if any(isinstance(x, ast.MatchClass) or isinstance(getattr(x, "value", None), bool) for x in patterns):
            node.subject = _report("matched", node.subject)
        node.subject = _report("used", node.subject, *(self.visit(getattr(x, "cls", None) or x.value) for x in named))  # type: ignore[union-attr]

    def after_Import(self, node: ast.Import) -> list[ast.stmt]:
        return [node, *_parse("\n".join(f"{READS}.imported({x.name!r})" for x in node.names), node)]

    def after_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        module = "." * node.level + (node.module or "")
        return [node, *_parse(f"{READS}.imported({module!r}, {[x.name for x in node.names]})", node)]

    def after_Assign(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign) -> list[ast.stmt]:
        targets: list[Any] = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value is None:
            return [node]
        if any(isinstance(target, ast.Tuple | ast.List) for target in targets):
            value = node.value
            node.value = _report("used", value) if targets[1:] else _report("unpack", value, _target(targets[0]))
        return [node, *_parse("\n".join(f"{HOOKS}.name({name}, {name!r})" for name in _assigned(targets)), node)]

    after_AnnAssign = after_Assign

    def after_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target: Any = node.target
        if isinstance(target, ast.Name):
            node.value = _hook(READS, "updated", node, _at(ast.Name(target.id, ast.Load()), node), node.value)
        else:
            target.value.args.append(_at(ast.Constant(True), node))
            node.value = _report("settled", node.value)
        return self.after_Assign(node)

    def _for(self, node: ast.For, step: str) -> list[ast.stmt]:
        obstacle = _jump_out_of(node.body) or (("else", node.orelse[0].lineno) if node.orelse else None)
        assigned = self._locals([node.target, *node.body])
        start, loop = _parse(f"{step} = None\nfor _ in {step}: pass", node)
        start.value = _hook(HOOKS, "For", node, self.visit(node.iter), (assigned, _target(node.target), obstacle))
        loop.target, loop.orelse = self.visit(node.target), self._all(node.orelse)
        loop.body = self._apply(step, assigned, node) + self._all(node.body)
        return [start, loop, *self._apply(step, assigned, node)]

    def _if(self, node: ast.If, step: str) -> list[ast.stmt]:
        """A chain of `elif`s, which Python nests, becomes a flat sequence."""
        chain = [node]
        while len(rest := chain[-1].orelse) == 1 and isinstance(rest[0], ast.If):
            chain.append(rest[0])
        obstacles = [_jump_out_of(rest)]  # from the last branch to the first, each with those that follow it
        for branch in reversed(chain):
            obstacles.append(_jump_out_of(branch.body) or obstacles[-1])
        assigned = self._locals(node.body + node.orelse)
        statements = _parse(f"{step} = {HOOKS}.If({(assigned, None, None)!r})", node)
        for branch in chain:
            (own,) = _parse(f"if {step}.is_undecided and None: {step}.end_branch()", branch)
            own.test.values[1] = _hook(step, "test", branch, self.visit(branch.test), obstacles.pop())
            own.body = self._all(branch.body) + own.body + self._apply(step, self._locals(branch.body), branch)
            statements.append(own)
        otherwise, leave = _parse(f"if {step}.is_undecided and {step}.test(True): pass\n{step}.leave()", node)
        otherwise.body += self._all(rest)
        return [*statements, otherwise, leave, *self._apply(step, assigned, node)]

    def _locals(self, nodes: list[Any]) -> tuple[str, ...]:
        return tuple(name for name in _assigned(nodes) if name not in self.outer_names)

    def _apply(self, step: str, names: Iterable[str], at: ast.stmt) -> list[ast.stmt]:
        template = "if {0!r} in {1}.changes:\n {0} = {1}.changes[{0!r}]\n if {0} is {1}.UNBOUND: del {0}\n"
        return _parse("".join(template.format(name, step) for name in names), at)
