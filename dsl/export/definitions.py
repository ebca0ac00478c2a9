"""Finds the syntax tree of a function or a class, and the places where it reaches outside itself."""

import ast
import copy
import dataclasses
import functools
import inspect
import linecache
import types
from collections.abc import Container, Iterator
from typing import Any

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef, *_COMPREHENSIONS)
_IMPORT = "an `import` inside a function"
_OBSTACLES = {ast.Global: "a `global` statement", ast.Import: _IMPORT, ast.ImportFrom: _IMPORT}
_parse = functools.lru_cache(maxsize=64)(ast.parse)


@dataclasses.dataclass
class Use:
    """`root.path[0].path[1]`, where `root` is no local name; or attributes or a string alone, with no root."""

    line: int
    root: str = ""
    path: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()  # what no renaming may touch
    is_immediate: bool = False  # evaluated with the definition
    obstacle: str = ""
    chain: tuple[ast.expr, ...] = ()  # the root's node, and then each attribute's

    def replace(self, name: str, attributes: int) -> None:
        """Makes one name of the root and that many attributes."""
        node: Any = self.chain[attributes]
        node.__class__, node.id = ast.Name, name


def _nodes(file: str) -> Iterator[ast.AST]:
    linecache.checkcache(file)
    return ast.walk(_parse("".join(linecache.getlines(file))))


def _first_line(node: ast.FunctionDef | ast.ClassDef) -> int:
    return min(part.lineno for part in (node, *node.decorator_list))


def find_function(function: types.FunctionType) -> ast.FunctionDef | None:
    """A copy without decorators or annotations. A lambda becomes a `def`."""
    code, found = function.__code__, list[ast.FunctionDef]()
    spans = [((a or 0, c or 0), (b or 0, d or 0)) for a, b, c, d in code.co_positions() if c or d]
    for node in _nodes(code.co_filename):  # the outer ones first
        if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno):
            found.append(node)
        elif isinstance(node, ast.Lambda) and ("<lambda>", node.lineno) == (code.co_name, code.co_firstlineno):
            start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            names = tuple(x.arg for x in (*node.args.posonlyargs, *node.args.args))
            if all(start <= a and b <= end for a, b in spans) and names == code.co_varnames[: code.co_argcount]:
                made: Any = ast.parse("def function(): ...").body[0]
                made.args, made.body = node.args, [ast.copy_location(ast.Return(node.body), node)]
                found.append(made)
    if not found:
        return None
    own = copy.deepcopy(found[0])
    own.decorator_list = []
    _drop_annotations(own)
    return own


def find_class(kind: type) -> ast.ClassDef | None:
    try:
        file, line = inspect.getfile(kind), inspect.getsourcelines(kind)[1]
    except (OSError, TypeError):
        return None
    for node in _nodes(file):
        if isinstance(node, ast.ClassDef) and _first_line(node) == line:
            markers = _markers(own := copy.deepcopy(node), kind)
            _drop_annotations(own)
            for statement, marker in markers.items():
                statement.annotation = marker
            return own
    return None


def _markers(node: ast.ClassDef, kind: type) -> dict[ast.AnnAssign, ast.expr]:
    """The annotations that tell a dataclass what is no field: a bare `ClassVar`, `InitVar` or `KW_ONLY`."""
    if not dataclasses.is_dataclass(kind):
        return {}
    fields, markers = {field.name for field in dataclasses.fields(kind)}, {}
    for own in (x for x in node.body if isinstance(x, ast.AnnAssign) and ast.unparse(x.target) not in fields):
        text = ast.unparse(own.annotation).strip("'\"").partition("[")[0]
        markers[own] = ast.increment_lineno(ast.parse(text, mode="eval").body, own.lineno - 1)
    return markers


def _drop_annotations(tree: ast.AST) -> None:
    """A dataclass's field needs one, but none in particular."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.copy_location(ast.Name("object", ast.Load()), node)
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
            node.body = [
                ast.copy_location(ast.Assign([x.target], x.value), x) if isinstance(x, ast.AnnAssign) and x.value else x
                for x in node.body
            ]


def drop_calls(tree: ast.AST, names: Container[str]) -> None:
    """Removes each statement that only calls one of these functions or methods, and any as a decorator."""

    def is_kept(node: ast.AST) -> bool:
        called = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else node
        return getattr(called, "attr", getattr(called, "id", None)) not in names

    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.If):
            node.body = [*filter(is_kept, node.body)] or [ast.Pass()]
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = [*filter(is_kept, node.decorator_list)]
        if isinstance(node, ast.If):
            node.orelse = [*filter(is_kept, node.orelse)]


def _binds(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.arg):
        yield node.arg
    elif isinstance(name := getattr(node, "name", getattr(node, "rest", None)), str):  # a def, an except, a pattern
        yield name


def bound_names(tree: ast.AST) -> set[str]:
    """Those of any scope inside."""
    return {name for child in ast.iter_child_nodes(tree) for node in ast.walk(child) for name in _binds(node)}


def _own_names(scope: ast.AST) -> set[str]:
    names, pending = set[str](), list(ast.iter_child_nodes(scope))
    while pending:
        names.update(_binds(node := pending.pop()))
        if isinstance(node, _COMPREHENSIONS):
            names.update(ast.unparse(x.target) for x in ast.walk(node) if isinstance(x, ast.NamedExpr))
        elif not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)
    return names


def uses(tree: ast.AST) -> list[Use]:
    found: list[Use] = []

    def visit(node: ast.AST, visible: set[str], enclosing: set[str], is_immediate: bool) -> None:
        """`enclosing` is `visible` without the names of a class's body, which its methods don't see."""
        line = getattr(node, "lineno", 0)
        if type(node) in _OBSTACLES or (isinstance(node, ast.Nonlocal) and not enclosing.issuperset(node.names)):
            found.append(Use(line, obstacle=_OBSTACLES.get(type(node), "a `nonlocal` statement")))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            pass  # a docstring
        elif isinstance(node, ast.Constant):
            found.append(Use(line, spellings=(repr(node.value),)))
        elif isinstance(node, ast.Name | ast.Attribute):
            chain: list[Any] = [node]
            while isinstance(chain[0], ast.Attribute):
                chain.insert(0, chain[0].value)
            path = tuple(link.attr for link in chain[1:])
            root = chain[0].id if isinstance(chain[0], ast.Name) and chain[0].id not in visible else ""
            found.append(Use(line, root, path, tuple(f".{name}" for name in path), is_immediate, chain=tuple(chain)))
            if not isinstance(chain[0], ast.Name):
                visit(chain[0], visible, enclosing, is_immediate)
        elif isinstance(node, _SCOPES):
            outer = set[str]().union(*(x.names for x in ast.iter_child_nodes(node) if isinstance(x, ast.Nonlocal)))
            inner = enclosing | _own_names(node) - outer
            is_class, is_function = isinstance(node, ast.ClassDef), isinstance(node, ast.FunctionDef | ast.Lambda)
            body = getattr(node, "body", None)
            for child in ast.iter_child_nodes(node):
                if body is None:
                    visit(child, inner | visible, inner, is_immediate)
                elif child is body or (isinstance(body, list) and child in body):
                    visit(child, inner, enclosing if is_class else inner, is_immediate and not is_function)
                else:  # decorators, bases and defaults
                    visit(child, visible, enclosing, is_immediate)
        else:
            for child in ast.iter_child_nodes(node):
                visit(child, visible, enclosing, is_immediate)

    visit(tree, set(), set(), True)
    return found
