"""What the page of a reproduction is made of."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from advgeom.report import canvas
from advgeom.report.canvas import Drawing

SIZES = {2: (5, 3), 3: (3.7, 2.7), 4: (2.9, 2.7)}


class Row(NamedTuple):
    label: str
    pictures: list[tuple[str, str]]  # the address of each, and its caption


class Block(NamedTuple):
    """A heading over a claim's cases, a table, panels or rows of pictures."""

    title: str
    text: str = ""
    claim: str | None = None
    table: str | None = None
    panels: Sequence[canvas.Panel] = ()
    columns: int = 3
    rows: Sequence[Row] = ()


def figure(title: str, drawings: Iterable[Drawing], columns: int = 3, text: str = "") -> Block:
    panels = [canvas.panel(*drawing, size=SIZES[columns]) for drawing in drawings]
    return Block(title, text, panels=panels, columns=columns)
