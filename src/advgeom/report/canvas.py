"""The look of every figure, and turning one into a part of a page."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from advgeom.report.pages import data_url
from advgeom.report.words import short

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
styled = rc_context(STYLE)  # a decorator for each function that draws a whole figure or page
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


def sheet(drawings: Sequence[Drawing], columns: int = 3) -> Figure:
    """Put several drawings into one figure, in rows of `columns`."""
    columns = min(columns, len(drawings))
    rows = math.ceil(len(drawings) / columns)
    figure = Figure((4 * columns, 3.2 * rows), layout="constrained")
    for place, (title, draw, *data) in enumerate(drawings, 1):
        axes = figure.add_subplot(rows, columns, place)
        draw(axes, *data)
        axes.set_title(title)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    return figure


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
    axes.set_xticks(
        ticks, [short(layers[i], 16) for i in ticks], rotation=45, ha="right", rotation_mode="anchor"
    )
