"""The report on a layer's neurons."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from advgeom.report import canvas, images, words
from advgeom.report.canvas import panel
from advgeom.report.pages import render
from advgeom.report.words import short
from advgeom.response import figures, tuning_figures
from advgeom.response.gratings import image_shape
from advgeom.workflows.neurons.findings import findings
from advgeom.workflows.neurons.result import PICTURED, Neurons

# The sizes of panels in inches, by how many of them share a row.
QUARTER = (2.9, 2.9)
THIRD = (3.5, 2.6)
HALF = (5, 3)

FAINT = 0.02  # of the strongest pixel: a border that is fainter in every receptive field is cropped
LISTED_FEATURES = 3  # on the card of a neuron whose inputs are not images


def plot(neurons: Neurons, **where: Any) -> Figure:
    """Draw the histograms of curvature and selectivity."""
    drawings = figures.curvature_drawings(neurons.curvature)
    if neurons.selectivity:
        drawings += tuning_figures.grating_drawings(neurons.selectivity)[:2]
        drawings += tuning_figures.natural_drawings(neurons.selectivity)
    return canvas.sheet(drawings, columns=2, **where)


@canvas.styled
def page(neurons: Neurons) -> str:
    """Write the report as one self-contained HTML page."""
    gratings = tuning_figures.grating_drawings(neurons.selectivity) if neurons.selectivity else []
    natural = tuning_figures.natural_drawings(neurons.selectivity) if neurons.selectivity else []
    battery = neurons.selectivity.battery if neurons.selectivity else None
    tests = tuning_figures.battery_drawings(battery) if battery else []
    return render(
        Path(__file__).with_name("neurons.html"),
        neurons=neurons,
        summary=neurons.summary(),
        shape=words.shape(neurons.preferred),
        findings=findings(neurons),
        kinds=figures.KINDS,
        cards=_cards(neurons),
        maps=[panel(*drawing, size=QUARTER) for drawing in figures.path_drawings(neurons.paths)],
        histograms=[panel(*drawing, size=HALF) for drawing in figures.curvature_drawings(neurons.curvature)],
        gratings=[panel(*drawing, size=THIRD) for drawing in gratings],
        natural=[panel(*drawing, size=HALF) for drawing in natural],
        battery=[panel(*drawing, size=THIRD) for drawing in tests],
        crossings=_crossings(neurons),
    )


def _crossings(neurons: Neurons) -> list[canvas.Panel]:
    """Draw each attack on the whole classifier, under the names of its two classes."""
    paths = neurons.classifier_paths
    if paths is None:
        return []
    moves = zip(neurons.classifier_moves, paths.planes.units.tolist(), strict=True)
    titles = [f"{short(start, 12)} → {short(end, 12)} · neuron {unit}" for (start, end), unit in moves]
    return [panel(title, figures.path, paths, i, size=QUARTER) for i, title in enumerate(titles)]


def _cards(neurons: Neurons) -> list[dict[str, Any]]:
    """Return the first neurons' rows for the template, with pictures and a tuning curve if there are any."""
    shape = neurons.preferred.shape[1:]
    fields = neurons.preferred[:PICTURED].reshape(-1, *(image_shape(tuple(shape)) or [shape.numel()]))
    window = _window(fields) if images.is_image(fields) else None
    tuning = neurons.selectivity.tuning if neurons.selectivity else None
    cards = neurons.rows()[:PICTURED]
    for row, (card, field) in enumerate(zip(cards, fields, strict=True)):
        card |= {"picture": None, "strongest": [], "features": []}
        card["curve"] = None if tuning is None else _polyline(tuning[row])
        if window is None:
            card["features"] = _largest_features(field.flatten())
            continue
        top = float(field.abs().max()) or 1
        card["picture"] = images.picture(field[window], -top, top)
        if neurons.strongest is not None:
            strongest = neurons.strongest[row].reshape(-1, *field.shape)
            card["strongest"] = [images.picture(x[window], *images.extent(x)) for x in strongest]
    return cards


def _largest_features(weights: Tensor) -> list[str]:
    indices = weights.abs().topk(min(LISTED_FEATURES, len(weights))).indices.tolist()
    return [f"x[{index}] {float(weights[index]):+.2f}" for index in indices]


def _window(fields: Tensor) -> tuple[Any, ...]:
    """Return the index of the part of an image that holds the receptive fields, which may be small."""
    strength = fields.abs().amax((0, 1))
    inside = (strength > FAINT * strength.max()).nonzero()
    if not len(inside):
        return (...,)
    (top, left), (bottom, right) = (corner.tolist() for corner in inside.aminmax(dim=0))
    return ..., slice(top, bottom + 1), slice(left, right + 1)


def _polyline(curve: Tensor) -> str:
    """Return the SVG points of a tuning curve from 0 to 180 degrees, in a box of 100 by 100."""
    heights = (torch.cat([curve, curve[:1]]) / curve.max()).nan_to_num(0).tolist()
    return " ".join(f"{100 * i / len(curve):.1f},{96 - 86 * height:.1f}" for i, height in enumerate(heights))
