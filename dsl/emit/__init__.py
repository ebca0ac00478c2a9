"""Prints a lowered module as a source file that stands alone.

One walker serves every language. It decides names, brackets and which helpers a file needs. The language's folder
of templates spells the rest: `syntax.j2` statements and operators, `instructions.j2` and `formats.j2` one helper
for each instruction or function, and `module.j2` the file around them. A target names further files there, whose
macros come first. Templates write each statement on one line, and `fold` breaks those that are too long.
"""

import functools
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import jinja2

from tilewright.emit.folding import fold
from tilewright.emit.walker import Host, KernelText, Walker
from tilewright.ir.thread import Module
from tilewright.targets import find_target

TEMPLATES = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
TEMPLATES.loader, TEMPLATES.undefined = jinja2.PackageLoader("tilewright.templates", ""), jinja2.StrictUndefined
TEMPLATES.filters["fold"] = fold


@functools.cache
def _macros(language: str, templates: tuple[str, ...]) -> Mapping[str, Any]:
    """Each may call the chip's version of another, through `own`."""
    own = ChainMap[str, Any]()
    files = (TEMPLATES.get_template(f"{language}/{name}.j2") for name in (*templates, "instructions", "formats"))
    own.maps = [vars(file.make_module({"own": own})) for file in files]
    return own


def walk_module(
    module: Module, suffix: str = "", *, quotes: bool = True
) -> tuple[list[KernelText], Host, dict[str, str]]:
    """The parts of a file: its kernels, its launches, and the helpers that they use, by name."""
    target = find_target(module.arch)
    syntax = TEMPLATES.get_template(f"{target.language}/syntax.j2").module
    walker = Walker(syntax, _macros(target.language, target.templates), module, suffix, quotes)
    return [walker.kernel(function) for function in module.functions], walker.host(), walker.helpers


def spell_module(module: Module, kernels: list[KernelText], host: Host, helpers: dict[str, str]) -> Any:
    """Its `str` is the file, and its attributes are the parts that `module.j2` names."""
    target = find_target(module.arch)
    context = {"module": module, "target": target, "kernels": kernels, "host": host, "helpers": [*helpers.values()]}
    return TEMPLATES.get_template(f"{target.language}/module.j2").make_module(context)


def emit(module: Module) -> str:
    return str(spell_module(module, *walk_module(module)))
