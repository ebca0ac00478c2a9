"""The `tilewright` command, which works on problems: folders that hold a kernel, its reference and its cases.

It generates their sources, and tests, times, tunes, explains and exports them. `commands` has the entry point, and
`problem` reads a folder. See docs/problems.md.
"""

from tilewright.cli.commands import main

__all__ = ["main"]
