"""The report on a layer's neurons."""

import math
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from advgeom.report import canvas, images, words
from advgeom.report.canvas import panel
from advgeom.report.findings import Finding
from advgeom.report.pages import render
from advgeom.report.words import percent, short, size
from advgeom.response import figures
from advgeom.response.gratings import image_shape
from advgeom.response.results import FLAT
from advgeom.workflows.neurons.result import PICTURED, Neurons

# The sizes of panels in inches, by how many of them share a row.
QUARTER = (2.9, 2.9)
THIRD = (3.5, 2.6)
HALF = (5, 3)

# The thresholds at which the findings change their words.
HARDLY_ANY = 0.05  # of the fitted planes; all but this share count as all
CLEAR_MAJORITY = 2  # times as many planes as bend the other way
SHARP_VARIANCE = 0.25  # a circular variance below this is sharp tuning ...
BROAD_VARIANCE = 0.75  # ... and one below this is broad tuning
CLEARLY_MORE = 1.1  # times as many selected inputs

FAINT = 0.02  # of the strongest pixel: a border that is fainter in every receptive field is cropped
LISTED_FEATURES = 3  # on the card of a neuron whose inputs are not images


def plot(neurons: Neurons, **where: Any) -> Figure:
    """Draw the histograms of curvature and selectivity."""
    drawings = figures.curvature_drawings(neurons.curvature)
    if neurons.selectivity:
        drawings += figures.grating_drawings(neurons.selectivity)[:2]
        drawings += figures.natural_drawings(neurons.selectivity)
    return canvas.sheet(drawings, columns=2, **where)


@canvas.styled
def page(neurons: Neurons) -> str:
    """Write the report as one self-contained HTML page."""
    gratings = figures.grating_drawings(neurons.selectivity) if neurons.selectivity else []
    natural = figures.natural_drawings(neurons.selectivity) if neurons.selectivity else []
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
        crossings=_crossings(neurons),
    )


def findings(neurons: Neurons) -> list[Finding]:
    """List the report's headline sentences. Each is chosen by the measurements that it quotes."""
    summary = neurons.summary()
    selective = summary["selectivity"] or {}
    found = _bend(neurons, summary), _tuning(selective), _natural(selective), _attacks(summary)
    return [finding for finding in found if finding]


def _bend(neurons: Neurons, summary: dict[str, Any]) -> Finding:
    """Say which way the contours bend."""
    fit = summary["curvature"]
    if not fit["measured"]:
        commonest = next(iter(fit["unmeasured"]))
        return Finding("No contour could be fitted.", f"Most often {commonest}.", "curvature")
    outward = fit["exo_origin"]
    inward = float((neurons.curvature.iso < -FLAT).sum()) / fit["measured"]
    if outward + inward < HARDLY_ANY:
        claim = "The contours are flat, as those of pointwise neurons are."
    elif outward + inward < 0.5:
        claim = "Most contours are flat, and some bend."
    elif outward > CLEAR_MAJORITY * inward:
        claim = (
            f"{'The' if outward > 1 - HARDLY_ANY else 'Most'} contours bend toward the preferred stimulus."
        )
    elif inward > CLEAR_MAJORITY * outward:
        claim = (
            f"{'The' if inward > 1 - HARDLY_ANY else 'Most'} contours bend away from the preferred stimulus."
        )
    else:
        claim = "The contours bend both ways."
    detail = (
        f"Of {fit['measured']:,} fitted planes, {percent(outward)} bend toward the preferred stimulus "
        f"(exo-origin), so that straying from it excites the neuron less, and {percent(inward)} bend away."
    )
    return Finding(claim, detail, "curvature")


def _tuning(summary: dict[str, Any]) -> Finding | None:
    """Say how sharply the neurons are tuned, if gratings were shown."""
    variance = summary.get("median_circular_variance", math.nan)
    if math.isnan(variance):
        return None
    degree = "sharply" if variance < SHARP_VARIANCE else "broadly" if variance < BROAD_VARIANCE else "hardly"
    width = summary["median_bandwidth"]
    detail = (
        f"Its circular variance is {variance:.2f}, where 0 is a single orientation and 1 is flat or silent."
    )
    if not math.isnan(width):
        detail += f" Peaks are typically {width:.0f}° wide at half height."
    return Finding(f"The median neuron is {degree} tuned to orientation.", detail, "gratings")


def _natural(summary: dict[str, Any]) -> Finding | None:
    """Compare the neurons' selectivity with that of linear ones, if real inputs excited them."""
    selected = summary.get("median_selected")
    if not selected:
        return None
    linear = summary["median_linear_selected"]
    if selected < linear / CLEARLY_MORE:
        verdict = "more selective than"
    elif selected > linear * CLEARLY_MORE:
        verdict = "less selective than"
    else:
        verdict = "about as selective as"
    detail = (
        f"Of {summary['stimuli']:,} inputs, a median of {size(selected)} drive a neuron past half of its "
        f"maximum, against {size(linear)}. They lie {size(summary['median_angle'])}° from its preferred "
        f"stimulus, against {size(summary['median_linear_angle'])}°."
    )
    return Finding(f"They are {verdict} linear neurons with the same preference.", detail, "natural")


def _attacks(summary: dict[str, Any]) -> Finding | None:
    """Say at what angle the attacks cross the contours, if any of them moved."""
    angle = summary["neuron_attack"]["median_contour_angle"]
    if math.isnan(angle):
        return None
    detail = "That is the median over its steps, projected into the planes shown; 90° is straight uphill."
    whole = summary["classifier_attack"]
    if whole and not math.isnan(whole["median_contour_angle"]):
        detail += f" An attack on the whole classifier crosses at {whole['median_contour_angle']:.0f}°."
    return Finding(f"An attack on one neuron crosses its contours at {angle:.0f}°.", detail, "maps")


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
