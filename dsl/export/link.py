"""Joins the generated sources of several variants, so that a file holds once what they have in common.

They quote none of the author's lines: the file doesn't hold the kernels that those come from, and its size is limited.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.errors import CompilerBug
from tilewright.core.index import Var
from tilewright.emit import spell_module, walk_module
from tilewright.emit.names import identifier
from tilewright.ir.thread import Module


@dataclass(eq=False)
class LinkedKernel:
    """What is compiled as one: a module's kernels, and the function that launches them with `passed`."""

    name: str
    module: Module
    passed: list[Var]
    kernels: list[str]  # their names
    helpers: list[str]
    file: Any  # as `spell_module` gives it

    @property
    def digest(self) -> str:
        return hashlib.sha256(str(self.file).encode()).hexdigest()[:12]


@dataclass
class Linked:
    entries: list[LinkedKernel]  # modules of equal source have one
    calls: list[tuple[LinkedKernel, list[Var]]]  # each module's entry, and what it passes
    helpers: dict[str, str]
    names: set[str]  # those that it may define in Python


def link(modules: list[Module]) -> Linked:
    linked, entries = Linked([], [], {}, set()), dict[tuple[str, ...], LinkedKernel]()
    for module in modules:
        parts = walk_module(module, quotes=False)
        parameters = parts[1].parameters
        # A HIP source states its launches in comments, so they too are part of this key.
        if (key := (str(spell_module(module, *parts)), *(name for name, _ in parameters))) not in entries:
            entries[key] = _add(linked, module)
        linked.calls.append((entries[key], [var for _, var in parameters]))
    return linked


def _add(linked: Linked, module: Module) -> LinkedKernel:
    suffix = f"_{len(linked.entries) + 1}"
    functions = [replace(function, name=identifier(function.name) + suffix) for function in module.functions]
    own = replace(module, name=identifier(module.name) + suffix, functions=functions)
    kernels, host, helpers = walk_module(own, suffix, quotes=False)
    for name, text in helpers.items():
        if linked.helpers.setdefault(name, text) != text:
            raise CompilerBug(f"Two variants define {name} differently.", "Please report it.")
    file, names = spell_module(own, kernels, host, helpers), [kernel.name for kernel in kernels]
    routines = [name for kernel in kernels for name in kernel.routines]
    linked.names.update([host.name, *names, *routines, *helpers, *file.names.split()])
    linked.entries.append(LinkedKernel(host.name, own, [var for _, var in host.parameters], names, [*helpers], file))
    return linked.entries[-1]
