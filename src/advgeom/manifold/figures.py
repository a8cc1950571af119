"""Figures of examples on their way through the layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from advgeom.manifold.result import Curve, Pair, Trace
from advgeom.report import canvas, words

CONTROLS = {"clean": ("clean inputs", "--"), "noise": ("noise as large as {}", ":")}
LOG_SCALE_RATIO = 30  # distances that span a larger factor get a logarithmic axis
MOST_DOTS = 16  # with more layers, markers would hide the line
Traces = Mapping[str, Trace]
Colours = Mapping[str, str]


def plot(path: Trace, *, pair: Pair | None = None, **where: Any) -> Figure:
    """Draw the neighbours and distances by layer, for all examples or one (original, predicted) pair."""
    one = {"the examples": path}
    colour = {"the examples": canvas.RED}
    drawings: list[canvas.Drawing]
    if path.labels is None:
        drawings = [("Neighbours", share, one, colour), ("Distance", hull, one, colour, None)]
    else:
        drawings = [("Neighbours", ratio, one, colour, pair), ("Distances", distances, path, pair)]
    return canvas.sheet(drawings, **where)


def ratio(axes: Axes, traces: Traces, colours: Colours, pair: Pair | None = None) -> None:
    """Draw the share of neighbours in the original class. The controls are those of the last trace."""
    axes.axhline(0.5, color=canvas.MUTED, linewidth=0.6)
    for name, path in traces.items():
        draw_curve(axes, path.curve("ratio", pair=pair), color=colours[name], label=canvas.legend_entry(name))
    for kind, control in path.controls.items() if pair is None else ():
        label, line = CONTROLS[kind]
        label = label.format(words.title(name))
        draw_curve(axes, control.curve("ratio"), color=canvas.MUTED, linestyle=line, label=label)
    canvas.share_axis(axes, "neighbours in the original class")
    canvas.layer_axis(axes, path.layer_titles)


def crossed(axes: Axes, traces: Traces, colours: Colours) -> None:
    """Draw the share of examples that have crossed for good."""
    axes.axhline(0.5, color=canvas.MUTED, linewidth=0.6)
    for name, path in traces.items():
        shares, style = (
            path.crossed().numpy(),
            {"label": canvas.legend_entry(name), **_dots(len(path.layers))},
        )
        canvas.share_curve(axes, range(len(shares)), shares, int(path.traced.sum()), colours[name], **style)
    canvas.share_axis(axes, "examples that have crossed")
    canvas.layer_axis(axes, path.layer_titles)


def distances(axes: Axes, path: Trace, pair: Pair | None = None) -> None:
    """Draw the distances from the projected image to both classes, with the clean inputs dashed."""
    for side, colour in (("original", canvas.BLUE), ("predicted", canvas.RED)):
        draw_curve(
            axes, path.curve(f"distance_{side}", pair=pair), color=colour, label=f"to the {side} class"
        )
        if pair is None and (clean := path.controls.get("clean")):
            draw_curve(axes, clean.curve(f"distance_{side}"), color=colour, linestyle="--")
    axes.set(ylim=(0, None), ylabel="distance in input space")
    canvas.layer_axis(axes, path.layer_titles)


def share(axes: Axes, traces: Traces, colours: Colours) -> None:
    """Draw the share of neighbours, of any class, that are in the predicted class."""
    for name, path in traces.items():
        draw_curve(axes, path.curve("share_predicted"), color=colours[name], label=canvas.legend_entry(name))
    canvas.share_axis(axes, "neighbours in the predicted class")
    canvas.layer_axis(axes, path.layer_titles)


def hull(axes: Axes, traces: Traces, colours: Colours, clean: Trace | None) -> None:
    """Draw the distance from each activation to the hull of its neighbours."""
    for name, path in traces.items():
        draw_curve(axes, path.curve("distance_hull"), color=colours[name], label=canvas.legend_entry(name))
    if clean is not None:
        label, line = CONTROLS["clean"]
        draw_curve(axes, clean.curve("distance_hull"), color=canvas.MUTED, linestyle=line, label=label)
    top = axes.get_ylim()[1]
    least = min((float(np.min(line.get_ydata())) for line in axes.lines), default=0)
    if 0 < LOG_SCALE_RATIO * least < top:
        axes.set(yscale="log", ylim=(max(least / 2, top / 1e4), 2 * top))
        axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    else:
        axes.set_ylim(0)
    axes.set_ylabel("distance, in the layer's units")
    canvas.layer_axis(axes, path.layer_titles)


def draw_curve(axes: Axes, curve: Curve, **style: Any) -> None:
    """Draw a mean by layer, and its confidence interval. A line with a `linestyle` is a thinner control."""
    if not curve.examples:
        return
    layers = range(len(curve.mean))
    plain = {"linewidth": 1.2} if "linestyle" in style else _dots(len(layers))
    axes.plot(curve.mean.tolist(), **plain, **style)
    canvas.band(axes, layers, curve.low.numpy(), curve.high.numpy(), style["color"])


def _dots(layers: int) -> dict[str, Any]:
    """Return the line's markers, unless there are too many layers for them."""
    return {"marker": "o", "markersize": 3} if layers <= MOST_DOTS else {}
