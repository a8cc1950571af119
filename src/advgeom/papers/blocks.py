"""The blocks that the page of a reproduction is made of."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from advgeom.report import canvas
from advgeom.report.canvas import Drawing

# A panel's width and height in inches, by the number of panels that stand side by side.
SIZES = {2: (5, 3), 3: (3.7, 2.7), 4: (2.9, 2.7)}


class Row(NamedTuple):
    """A labelled row of pictures. Each is given by its address and its caption."""

    label: str
    pictures: list[tuple[str, str]]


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
    """Render drawings as a block of panels, `columns` to a row."""
    panels = [canvas.panel(*drawing, size=SIZES[columns]) for drawing in drawings]
    return Block(title, text, panels=panels, columns=columns)
