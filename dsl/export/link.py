"""Joins the generated sources of several variants, so that a file holds once what they have in common."""

import ast
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.core.errors import CompilerBug
from tilewright.core.index import Var
from tilewright.emit import emit, walk_module
from tilewright.emit.names import identifier
from tilewright.ir.thread import Module
from tilewright.targets import find_target

_HELPERS, _KERNELS = "// ---- Instructions ----", "// ---- Kernels ----"


@dataclass(eq=False)
class LinkedKernel:
    """What is compiled as one: a module's kernels, and the function that launches them with `passed`."""

    name: str
    module: Module
    passed: list[Var]
    kernels: list[str]  # their names
    helpers: list[str]
    digest: str  # of its source
    text: str = ""


@dataclass
class Linked:
    entries: list[LinkedKernel] = field(default_factory=list)  # modules of equal source have one
    calls: list[tuple[LinkedKernel, list[Var]]] = field(default_factory=list)  # each module's entry, and what it passes
    imports: list[str] = field(default_factory=list)
    prelude: str = ""
    helpers: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # those that it defines in Python

    def share(self, name: str, text: str) -> None:
        if self.helpers.setdefault(name, text) != text:
            raise CompilerBug(f"Two variants define {name} differently.", "Please report it.")


def link(modules: Sequence[Module]) -> Linked:
    linked, entries, sources = Linked(), dict[tuple[str, ...], LinkedKernel](), dict[LinkedKernel, str]()
    for module in modules:
        parameters = walk_module(module)[1].parameters
        # A HIP source states its launches in comments, so they too are part of this key.
        if (key := (emit(module), *(name for name, _ in parameters))) not in entries:
            suffix = f"_{len(entries) + 1}"
            functions = [replace(function, name=identifier(function.name) + suffix) for function in module.functions]
            own = replace(module, name=identifier(module.name) + suffix, functions=functions)
            kernels, host, helpers = walk_module(own)
            passed = [var for _, var in host.parameters]
            digest = hashlib.sha256((source := emit(own)).encode()).hexdigest()[:12]
            entries[key] = LinkedKernel(
                host.name, own, passed, [kernel.name for kernel in kernels], list(helpers), digest
            )
            sources[entries[key]] = source
            for name, text in helpers.items():
                linked.share(name, text)
        linked.calls.append((entries[key], [var for _, var in parameters]))
    {"cute": _split_python, "hip": _split_cpp}[find_target(modules[0].arch).language](linked, sources)
    linked.entries += sources
    linked.names.update(entry.name for entry in sources)
    return linked


def _split_python(linked: Linked, sources: dict[LinkedKernel, str]) -> None:
    imported: dict[str, dict[str, None]] = {}
    for entry, source in sources.items():
        lines, own = source.splitlines(), []
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                linked.names.update((alias.asname or alias.name).partition(".")[0] for alias in node.names)
                if isinstance(node, ast.Import):
                    imported[ast.unparse(node)] = {}
                else:
                    imported.setdefault(f"from {node.module} import ", {}).update(
                        dict.fromkeys(map(ast.unparse, node.names))
                    )
                continue
            assert isinstance(node, ast.FunctionDef | ast.Assign)
            name = node.name if isinstance(node, ast.FunctionDef) else ast.unparse(node.targets[0])
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            text = "\n".join(lines[first - 1 : node.end_lineno])
            linked.names.add(name)
            if name in (entry.name, *entry.kernels):
                own.append(text)
            elif name not in entry.helpers:
                linked.share(name, text)
        entry.text = "\n\n\n".join(own)
    linked.imports = [start + ", ".join(sorted(names)) for start, names in imported.items()]


def _split_cpp(linked: Linked, sources: dict[LinkedKernel, str]) -> None:
    heads = set()
    for entry, source in sources.items():
        head, _, rest = source.partition(_HELPERS)
        heads.add(re.sub(r"\A(//.*\n)*", "", head).strip())
        entry.text = rest.partition(_KERNELS)[2].strip()
    (linked.prelude,) = heads
