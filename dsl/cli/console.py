"""What the commands print. A user's text is never read as markup, and a line that goes to a file is never folded."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tilewright.core.errors import Error
from tilewright.core.locations import authors_fault


def say(text: str = "", style: str | None = None) -> None:
    Console().out(text, style=style, highlight=False)


def say_table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The columns of `labels` come first, then those of `figures`, which are aligned to the right."""
    columns = [Column(label, overflow="fold") for label in labels]
    columns += [Column(figure, justify="right", no_wrap=True) for figure in figures]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def save_json(path: Path | None, report: object) -> None:
    if path:
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


@contextmanager
def working_on(subject: str, is_logged: bool = False) -> Iterator[None]:
    """Shows a running clock on a terminal. Elsewhere it is a line of standard error, if `is_logged`."""
    console = Console(stderr=True)
    if not console.is_interactive:
        if is_logged:
            console.out(subject, highlight=False)
        yield
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as progress:
        progress.add_task(subject)
        yield


class Failures:
    """Counts what went wrong, so that a command can go on to its next case and still fail at the end."""

    count = 0

    def add(self, text: str) -> None:
        self.count += 1
        Console(stderr=True).out(text, style="red", highlight=False)

    @contextmanager
    def caught(self, subject: str = "") -> Iterator[None]:
        """Prints a tw.Error, a file's failure or a mistake in a problem's Python, without its stack."""
        try:
            yield
        except Exception as error:
            if (shown := error if isinstance(error, Error | OSError) else authors_fault(error)) is None:
                raise
            self.add(f"{subject}: {shown}" if subject else str(shown))


@contextmanager
def command() -> Iterator[Failures]:
    """A command exits with 0 if all went well, 1 if anything failed, and 2 if misused."""
    failures = Failures()
    with failures.caught():
        yield failures
    if failures.count:
        raise typer.Exit(1)
