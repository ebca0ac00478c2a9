"""The errors that users see. Each names the place, the fact and the remedy:

gemm.py:18: 6 stages need 288 KiB of shared memory; sm_90a has 227 KiB.
Use stages=4 or a smaller tile.
"""

import sys
from dataclasses import dataclass, field
from pathlib import PurePath

PLEASE_REPORT = "This is a fault in tilewright. Please report it with the kernel."


@dataclass(frozen=True)
class Location:
    """A line of the author's source."""

    file: str
    line: int
    text: str = field(default="", compare=False, repr=False)  # as it read when it ran, if its source can be found

    def __str__(self) -> str:
        # A notebook's cell has a file name that its user never sees. IPython 8 and later know the cell's number.
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and hasattr(shell.compile, "format_code_name") and shell.compile.format_code_name(self.file)
        return f"{cell[1] if cell else PurePath(self.file).name}:{self.line}"


class Place(Location):
    """A line of a file whose name many share, so its whole path is shown."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Error(Exception):
    """The base of every error that tilewright raises on purpose."""

    def __init__(self, fact: str, remedy: str = "", location: Location | None = None) -> None:
        super().__init__(fact, remedy, location)
        self.fact, self.remedy, self.location = fact, remedy, location

    def __str__(self) -> str:
        place = f"{self.location}: " if self.location else ""
        return f"{place}{self.fact}\n{self.remedy}".rstrip()


class LanguageError(Error):
    """The kernel's code breaks a rule of the language."""


class ArgumentError(Error):
    """A call's arguments don't suit the kernel, or one another."""


class ScheduleError(Error):
    """A schedule is malformed, or doesn't fit the kernel or the chip."""


class TargetError(Error):
    """The architecture is unknown, or its compiler or driver is missing or failed."""


class CompilerBug(Error):
    """A pass broke the IR's own rules."""
