"""Printing results. Names from models and data stay plain text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from advgeom.core.progress import console

_console = Console(highlight=False, markup=False, emoji=False)


def printable(text: str) -> str:
    """Make text into one line without control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else "?" for letter in " ".join(text.split()))


def say(text: str, style: str | None = None) -> None:
    """Print one line on standard output."""
    _console.print(printable(text), style=style, soft_wrap=True)


def complain(kind: str, message: object) -> None:
    """Print one line on standard error."""
    console.print(f"{kind}: {printable(str(message))}", soft_wrap=True, emoji=False)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, right: Sequence[int] = ()) -> None:
    """Print a table. `right` lists the columns that hold numbers, which are aligned to the right."""
    grid = Table(box=box.SIMPLE_HEAD)
    for i, title in enumerate(header):
        grid.add_column(title, justify="right" if i in right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(printable, row))
    _console.print(grid)
