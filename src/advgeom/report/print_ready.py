"""What makes a figure fit for print: legends that hide no data, and fonts that publishers accept."""

from functools import partial
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

TRUETYPE: dict[Any, Any] = {"pdf.fonttype": 42, "ps.fonttype": 42}  # the default, Type 3, is often refused
MOST_LEGEND_COLUMNS = 6
GAP_BELOW = 0.25  # inches under an axes that are free in any grid, since tick labels go there
LEAST_HEIGHT_LEFT = 0.4  # of an axes that gives up room to its legend


def embed_truetype(figure: Figure) -> None:
    """Make this figure's `savefig` embed TrueType fonts.

    Matplotlib reads the kind of font from its global settings at the moment of saving. Those are the
    user's, so they are changed only for the length of that call.
    """
    vars(figure)["savefig"] = partial(_save, figure)


def _save(figure: Figure, fname: Any, *arguments: Any, **options: Any) -> None:
    # A file of several pages writes its fonts when it is closed, and its text must match them.
    with rc_context({} if isinstance(fname, PdfPages) else TRUETYPE):
        type(figure).savefig(figure, fname, *arguments, **options)


def legend_below(axes: Axes, figure: Figure) -> None:
    """Put the legend under the horizontal axis, in as many columns as fit. `figure` holds the axes."""
    entries = len(axes.get_legend_handles_labels()[0])
    if not entries:
        return
    earlier = axes.get_legend()
    floor = (
        max(0, axes.bbox.y0 - GAP_BELOW * figure.dpi) if earlier is None else earlier.get_window_extent().y0
    )
    labels = axes.xaxis.get_tightbbox()
    drop = 0 if labels is None else axes.bbox.y0 - labels.y0
    anchor = axes.transAxes + ScaledTranslation(0, -drop / figure.dpi, figure.dpi_scale_trans)
    for columns in range(min(entries, MOST_LEGEND_COLUMNS), 0, -1):
        legend = axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=anchor,
            ncols=columns,
            frameon=False,
            fontsize="small",
            borderaxespad=0.2,
            columnspacing=1.2,
            handlelength=1.6,
        )
        if legend.get_window_extent().width <= axes.bbox.width:
            break
    if figure.get_layout_engine() is None:
        _raise_bottom(axes, max(0, floor - legend.get_window_extent().y0))


def _raise_bottom(axes: Axes, pixels: float) -> None:
    """Take room from the axes, as a colour bar does, since nothing else will lay this figure out."""
    left, bottom, width, height = axes.get_position(original=True).bounds
    taken = height * min(pixels / axes.bbox.height, 1 - LEAST_HEIGHT_LEFT)
    axes.set_position((left, bottom + taken, width, height - taken))
    axes.set_in_layout(True)  # so that a later `tight_layout` still moves it
