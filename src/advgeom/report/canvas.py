"""The look of every figure, and turning one into a part of a page."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from advgeom.core.errors import AdvgeomError
from advgeom.report import words
from advgeom.report.intervals import share_bounds
from advgeom.report.pages import data_url
from advgeom.report.print_ready import embed_truetype, legend_below

INK = "#1f2430"
MUTED = "#667085"
FAINT = "#e6e8ec"
BLUE = "#2166ac"
RED = "#c8452f"
GREEN = "#1a8a6e"
AMBER = "#d99114"
COLOURS = {
    "l0": "#8a4fb5",
    "l1": GREEN,
    "l2": BLUE,
    "linf": RED,
    "confident": INK,
    "uniform": AMBER,
    "pixels": "#8c5a3c",
}
SPARE = ("#d46aa8", "#7a9a1f", "#3aa7c9", "#e8823a")  # for names that have no colour of their own
LONGEST_ENTRY = 40  # letters of a legend's entry, which then fits under one panel
MOST_LAYER_TICKS = 12  # whose labels fit side by side
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names come from users
    "text.usetex": False,
    "text.color": INK,
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "advgeom",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#b6bcc8",
    "axes.labelcolor": MUTED,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.use_mathtext": False,
    "grid.color": FAINT,
    "xtick.color": "#b6bcc8",
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "lines.linewidth": 1.8,
    "legend.frameon": False,
}
styled = rc_context(STYLE)  # a decorator for each function that draws the panels of a page
Drawing = tuple[Any, ...]  # (title, draw, *data), as `panel` takes them


class Key(NamedTuple):
    """One entry of a legend."""

    label: str
    colour: str
    line: str  # a CSS border style


class Panel(NamedTuple):
    """One drawing. Its title and legend are left to the page, where they can wrap."""

    title: str
    source: str
    legend: list[Key]


def panel(title: str, draw: Callable[..., Any], *data: Any, size: tuple[float, float] = (3.7, 2.7)) -> Panel:
    """Make a part of a page by calling `draw(axes, *data)` on a figure of `size` inches."""
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    draw(axes, *data)
    svg = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure.savefig(svg, format="svg", metadata={"Date": None}, transparent=True)
    styles = {"--": "dashed", ":": "dotted"}
    legend = [
        Key(str(line.get_label()), to_hex(line.get_color()), styles.get(str(line.get_linestyle()), "solid"))
        for line in axes.lines
        if not str(line.get_label()).startswith("_")
    ]
    return Panel(title, data_url(svg.getvalue(), "image/svg+xml"), legend)


def sheet(
    drawings: Sequence[Drawing],
    columns: int = 3,
    *,
    size: tuple[float, float] = (4, 3.4),
    ax: Axes | Iterable[Axes] | None = None,
    panel: int | None = None,
) -> Figure:
    """Put drawings into a new figure, in rows of `columns` and of `size` inches each, or into a user's axes.

    Every `plot` method ends here, and passes on `ax` and `panel` as `Result.plot` describes them.
    """
    if panel is not None:
        if panel not in range(-len(drawings), len(drawings)):
            choices = "; ".join(f"{place}: {drawing[0]}" for place, drawing in enumerate(drawings))
            raise AdvgeomError(f"panel is {panel!r}, but must be one of these numbers. {choices}.")
        drawings = [drawings[panel]]
    if ax is not None:
        with rc_context({"text.parse_math": False}):  # The fonts and the frame stay in the user's style.
            return _fill(_as_axes(ax), drawings)
    columns = min(columns, len(drawings))
    rows = math.ceil(len(drawings) / columns)
    with rc_context(STYLE):
        figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
        return _fill([figure.add_subplot(rows, columns, at + 1) for at in range(len(drawings))], drawings)


def _as_axes(ax: Any) -> list[Axes]:
    given = list(np.ravel(ax))
    if not given or not all(isinstance(one, Axes) for one in given):
        raise AdvgeomError(
            f"ax is a {type(ax).__name__}, but must be a Matplotlib Axes, or a list or array of them."
        )
    return given


def _fill(places: Sequence[Axes], drawings: Sequence[Drawing]) -> Figure:
    """Draw as many drawings as there are axes for."""
    for axes, (title, draw, *data) in zip(places, drawings, strict=False):
        draw(axes, *data)
        if not axes.get_title():
            axes.set_title(title, parse_math=False)
        legend_below(axes, axes.figure.figure)
        embed_truetype(axes.figure.figure)
    return places[0].figure.figure


def band(axes: Axes, x: Any, low: Any, high: Any, colour: str) -> None:
    """Shade a confidence interval around a curve."""
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)


def share_curve(axes: Axes, x: Any, shares: Any, trials: Any, colour: str, **style: Any) -> None:
    """Draw shares of so many trials, with the exact 95% interval of each."""
    shares = np.asarray(shares)
    axes.plot(x, shares, color=colour, **style)
    band(axes, x, *share_bounds(np.rint(shares * trials), trials), colour)


def legend_entry(name: str) -> str:
    """Make a name fit a legend. Matplotlib would leave out one that starts with an underscore."""
    entry = words.short(words.title(name), LONGEST_ENTRY)
    return f" {entry}" if entry.startswith("_") else entry


def colours(names: Iterable[str]) -> dict[str, str]:
    """Give each attack its usual colour, and other names the spare ones in turn."""
    spare = cycle(SPARE)
    return {name: COLOURS.get(name) or next(spare) for name in names}


def spread(n: int, most: int) -> list[int]:
    """Choose at most `most` evenly spaced numbers of range(n), including both ends."""
    return list(range(n)) if n <= most else [round(i * (n - 1) / (most - 1)) for i in range(most)]


def share_axis(axes: Axes, label: str) -> None:
    """Make the vertical axis run from 0% to 100%."""
    axes.set(ylim=(-0.02, 1.02), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def layer_axis(axes: Axes, layers: Sequence[str]) -> None:
    """Label the horizontal axis with as many of the layers as fit."""
    ticks = spread(len(layers), MOST_LAYER_TICKS)
    names = [words.short(layers[i], 16) for i in ticks]
    axes.set_xticks(ticks, names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
