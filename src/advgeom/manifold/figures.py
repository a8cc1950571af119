"""Figures of examples on their way through the layers."""

import math
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from advgeom.manifold.result import Pair, Trace
from advgeom.report import canvas, words

CONTROLS = {"clean": ("clean inputs", "--"), "noise": ("random noise as large as {}", ":")}
LOG_SCALE_RATIO = 30  # distances that span a larger factor get a logarithmic axis
MOST_DOTS = 16  # with more layers, markers would hide the line
Traces = Mapping[str, Trace]
Colours = Mapping[str, str]


@canvas.styled
def plot(path: Trace, *, pair: Pair | None = None) -> Figure:
    """Draw the neighbours and distances by layer, for all examples or one (original, predicted) pair."""
    one = {"the examples": path}
    colour = {"the examples": canvas.RED}
    if path.labels is None:
        return canvas.sheet([("Neighbours", share, one, colour), ("Distance", hull, one, colour, None)])
    return canvas.sheet([("Neighbours", ratio, one, colour, pair), ("Distances", distances, path, pair)])


def ratio(axes: Axes, traces: Traces, colours: Colours, pair: Pair | None = None) -> None:
    """Draw the share of neighbours in the original class. The controls are those of the last trace."""
    axes.axhline(0.5, color=canvas.MUTED, linewidth=0.6)
    for name, path in traces.items():
        _curve(axes, path, "ratio", pair, color=colours[name], label=words.title(name))
    for kind, control in path.controls.items() if pair is None else ():
        label, line = CONTROLS[kind]
        label = label.format(words.title(name))
        _curve(axes, control, "ratio", None, band=False, color=canvas.MUTED, linestyle=line, label=label)
    canvas.share_axis(axes, "neighbours in the original class")
    canvas.layer_axis(axes, path.layer_titles)


def crossed(axes: Axes, traces: Traces, colours: Colours) -> None:
    """Draw the share of examples that have crossed for good."""
    axes.axhline(0.5, color=canvas.MUTED, linewidth=0.6)
    for name, path in traces.items():
        axes.plot(path.crossed().tolist(), color=colours[name], label=words.title(name), **_dots(path))
    canvas.share_axis(axes, "examples that have crossed")
    canvas.layer_axis(axes, path.layer_titles)


def distances(axes: Axes, path: Trace, pair: Pair | None = None) -> None:
    """Draw the distances from the projected image to both classes, with the clean inputs dashed."""
    for side, colour in (("original", canvas.BLUE), ("predicted", canvas.RED)):
        _curve(axes, path, f"distance_{side}", pair, color=colour, label=f"to the {side} class")
        if pair is None and (clean := path.controls.get("clean")):
            _curve(axes, clean, f"distance_{side}", None, band=False, color=colour, linestyle="--")
    axes.set(ylim=(0, None), ylabel="distance in input space")
    canvas.layer_axis(axes, path.layer_titles)


def share(axes: Axes, traces: Traces, colours: Colours) -> None:
    """Draw the share of neighbours, of any class, that are in the predicted class."""
    for name, path in traces.items():
        _curve(axes, path, "share_predicted", None, color=colours[name], label=words.title(name))
    canvas.share_axis(axes, "neighbours in the predicted class")
    canvas.layer_axis(axes, path.layer_titles)


def hull(axes: Axes, traces: Traces, colours: Colours, clean: Trace | None) -> None:
    """Draw the distance from each activation to the hull of its neighbours."""
    for name, path in traces.items():
        _curve(axes, path, "distance_hull", None, band=False, color=colours[name], label=words.title(name))
    if clean is not None:
        label, line = CONTROLS["clean"]
        _curve(
            axes, clean, "distance_hull", None, band=False, color=canvas.MUTED, linestyle=line, label=label
        )
    top = axes.get_ylim()[1]
    if 0 < LOG_SCALE_RATIO * axes.dataLim.y0 < top:
        axes.set(yscale="log", ylim=(max(axes.dataLim.y0 / 2, top / 1e4), 2 * top))
        axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    else:
        axes.set_ylim(0)
    axes.set_ylabel("distance, in the layer's units")
    canvas.layer_axis(axes, path.layer_titles)


def _curve(axes: Axes, path: Trace, measure: str, pair: Pair | None, band: bool = True, **style: Any) -> None:
    """Draw a measure's mean by layer, and with `band` its confidence interval."""
    mean, low, high, examples = path.curve(measure, pair=pair)
    if not examples:
        return
    axes.plot(mean.tolist(), **({"linewidth": 1.2} if "linestyle" in style else _dots(path)), **style)
    if band and not math.isnan(low[0]):
        axes.fill_between(
            range(len(mean)), low.tolist(), high.tolist(), color=style["color"], alpha=0.13, linewidth=0
        )


def _dots(path: Trace) -> dict[str, Any]:
    """Return the line's markers, unless there are too many layers for them."""
    return {"marker": "o", "markersize": 3} if len(path.layers) <= MOST_DOTS else {}
