"""Figures of how far examples lie among clean inputs: the losses by layer, and each layer's map."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from advgeom.core.errors import AdvgeomError
from advgeom.manifold.entanglement_result import CLEAN, REFERENCES, Entanglement
from advgeom.manifold.figures import CONTROLS, draw_curve
from advgeom.report import canvas, words

MOST_MAPS = 4  # in a figure by default, which makes two rows with the losses
MOST_NAMED_CLASSES = 20  # whose names fit on a map
CLASS_SHADES = colormaps["tab10"]
MARKERS = "x+12^sDv"  # of the sets in turn, so that they differ from the classes by more than colour


def plot(
    result: Entanglement,
    *,
    layers: str | Sequence[str] | None = None,
    classes: Sequence[str] = (),
    **where: Any,
) -> Figure:
    """Draw the losses by layer, and the maps of some layers."""
    if layers is None:
        columns = [] if result.coordinates is None else canvas.spread(len(result.layers), MOST_MAPS)
    else:
        columns = [_column(result, name) for name in ([layers] if isinstance(layers, str) else layers)]
    drawings: list[canvas.Drawing] = [
        ("Examples among clean inputs", entangled, result),
        ("Classes among each other", classes_entangled, result),
        *((words.short(result.layer_titles[at], 40), layer_map, result, at, classes) for at in columns),
    ]
    return canvas.sheet(drawings, **where)


def entangled(axes: Axes, result: Entanglement) -> None:
    """Draw each set's loss against the references, with a line where it cannot be told from them."""
    axes.axhline(math.log(2), color=canvas.MUTED, linewidth=0.6)
    for name, colour in _colours(result).items():
        draw_curve(axes, result.curve(name), color=colour, label=canvas.legend_entry(str(name)))
    if CLEAN in result.sets:
        label, line = CONTROLS[CLEAN]
        draw_curve(axes, result.curve(CLEAN), color=canvas.MUTED, linestyle=line, label=label)
    _loss_axes(axes, result)


def classes_entangled(axes: Axes, result: Entanglement) -> None:
    """Draw the loss of the references' classes."""
    draw_curve(axes, result.curve(REFERENCES), color=canvas.INK)
    _loss_axes(axes, result)


def layer_map(axes: Axes, result: Entanglement, column: int, classes: Sequence[str] = ()) -> None:
    """Draw one layer's references as pale dots by class, with the examples among them."""
    assert result.coordinates is not None
    places = result.coordinates[:, column]
    references = result.points(REFERENCES)
    labels = result.labels[references]
    shades = CLASS_SHADES(labels.numpy() % CLASS_SHADES.N)
    x, y = places[references].T.numpy()
    axes.scatter(x, y, s=14, c=shades, alpha=0.25, linewidth=0)
    for (name, colour), marker in zip(_colours(result).items(), cycle(MARKERS), strict=False):
        x, y = places[result.points(name)].T.numpy()
        axes.plot(
            x,
            y,
            marker,
            color=colour,
            markersize=3,
            markeredgewidth=0.7,
            label=canvas.legend_entry(str(name)),
        )
    present = labels.unique().tolist()
    for label in present if len(present) <= MOST_NAMED_CLASSES else ():
        x, y = places[references][labels == label].median(0).values.tolist()
        name = words.short(str(classes[label] if label < len(classes) else label), 12)
        outline = [withStroke(linewidth=2.5, foreground="white")]
        axes.text(x, y, name, color=canvas.INK, ha="center", va="center", weight="bold", path_effects=outline)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def _colours(result: Entanglement) -> dict[Any, str]:
    return canvas.colours(name for name in result.sets if name not in (REFERENCES, CLEAN))


def _loss_axes(axes: Axes, result: Entanglement) -> None:
    axes.set(ylim=(0, None), ylabel="soft nearest-neighbour loss")
    canvas.layer_axis(axes, result.layer_titles)


def _column(result: Entanglement, layer: str) -> int:
    if result.coordinates is None:
        raise AdvgeomError("This result has no maps. Call entanglement with maps=True.")
    if layer not in result.layers:
        raise AdvgeomError(f"There is no map of {layer!r}. Choose from: {', '.join(result.layers)}.")
    return result.layers.index(layer)
