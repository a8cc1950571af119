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
from advgeom.workflows.neurons.result import Neurons

CARDS = 24
MAP, THIRD, WIDE = (2.9, 2.9), (3.5, 2.6), (5, 3)


@canvas.styled
def plot(neurons: Neurons) -> Figure:
    """The histograms of curvature and selectivity."""
    selective = neurons.selectivity
    more = (
        [*figures.grating_drawings(selective)[:2], *figures.natural_drawings(selective)] if selective else []
    )
    return canvas.sheet(figures.curvature_drawings(neurons.curvature) + more, columns=2)


@canvas.styled
def page(neurons: Neurons) -> str:
    selective = neurons.selectivity
    return render(
        Path(__file__).with_name("neurons.html"),
        neurons=neurons,
        summary=neurons.summary(),
        shape=words.shape(neurons.preferred),
        findings=findings(neurons),
        kinds=figures.KINDS,
        cards=_cards(neurons),
        maps=[panel(*drawing, size=MAP) for drawing in figures.path_drawings(neurons.paths)],
        histograms=[panel(*drawing, size=WIDE) for drawing in figures.curvature_drawings(neurons.curvature)],
        gratings=[panel(*d, size=THIRD) for d in figures.grating_drawings(selective)] if selective else [],
        natural=[panel(*d, size=WIDE) for d in figures.natural_drawings(selective)] if selective else [],
        crossings=_crossings(neurons),
    )


def findings(neurons: Neurons) -> list[Finding]:
    """Each sentence is chosen by the measurements that it quotes."""
    summary = neurons.summary()
    selective = summary["selectivity"] or {}
    found = _bend(neurons, summary), _tuning(selective), _natural(selective), _attacks(summary)
    return [finding for finding in found if finding]


def _bend(neurons: Neurons, summary: dict[str, Any]) -> Finding:
    fit, iso = summary["curvature"], neurons.curvature.iso
    if not fit["measured"]:
        return Finding(
            "No contour could be fitted.", f"Most often {next(iter(fit['unmeasured']))}.", "curvature"
        )
    outward, inward = fit["exo_origin"], float((iso < -FLAT).sum()) / fit["measured"]
    claim = "The contours bend both ways."
    if outward + inward < 0.05:
        claim = "The contours are flat, as those of pointwise neurons are."
    elif outward + inward < 0.5:
        claim = "Most contours are flat, and some bend."
    elif outward > 2 * inward:
        claim = f"{'The' if outward > 0.95 else 'Most'} contours bend toward the preferred stimulus."
    elif inward > 2 * outward:
        claim = f"{'The' if inward > 0.95 else 'Most'} contours bend away from the preferred stimulus."
    detail = (
        f"Of {fit['measured']:,} fitted planes, {percent(outward)} bend toward the preferred stimulus "
        f"(exo-origin), so that straying from it excites the neuron less, and {percent(inward)} bend away."
    )
    return Finding(claim, detail, "curvature")


def _tuning(summary: dict[str, Any]) -> Finding | None:
    if math.isnan(variance := summary.get("median_circular_variance", math.nan)):
        return None
    degree = "sharply" if variance < 0.25 else "broadly" if variance < 0.75 else "hardly"
    width = summary["median_bandwidth"]
    detail = (
        f"Its circular variance is {variance:.2f}, where 0 is a single orientation and 1 is flat or silent."
    )
    detail += "" if math.isnan(width) else f" Peaks are typically {width:.0f}° wide at half height."
    return Finding(f"The median neuron is {degree} tuned to orientation.", detail, "gratings")


def _natural(summary: dict[str, Any]) -> Finding | None:
    if not (ours := summary.get("median_selected")):
        return None
    linear = summary["median_linear_selected"]
    verdict = "more selective than" if ours < linear / 1.1 else "about as selective as"
    verdict = "less selective than" if ours > linear * 1.1 else verdict
    detail = (
        f"Of {summary['stimuli']:,} inputs, a median of {size(ours)} drive a neuron past half of its "
        f"maximum, against {size(linear)}. They lie {size(summary['median_angle'])}° from its preferred "
        f"stimulus, against {size(summary['median_linear_angle'])}°."
    )
    return Finding(f"They are {verdict} linear neurons with the same preference.", detail, "natural")


def _attacks(summary: dict[str, Any]) -> Finding | None:
    if math.isnan(angle := summary["neuron_attack"]["median_contour_angle"]):
        return None
    detail = "That is the median over its steps, projected into the planes shown; 90° is straight uphill."
    if (whole := summary["classifier_attack"]) and not math.isnan(whole["median_contour_angle"]):
        detail += f" An attack on the whole classifier crosses at {whole['median_contour_angle']:.0f}°."
    return Finding(f"An attack on one neuron crosses its contours at {angle:.0f}°.", detail, "maps")


def _crossings(neurons: Neurons) -> list[canvas.Panel]:
    if (paths := neurons.classifier_paths) is None:
        return []
    moves = zip(neurons.classifier_moves, paths.planes.units.tolist(), strict=True)
    titles = [f"{short(start, 12)} → {short(end, 12)} · neuron {unit}" for (start, end), unit in moves]
    return [panel(title, figures.path, paths, i, size=MAP) for i, title in enumerate(titles)]


def _cards(neurons: Neurons) -> list[dict[str, Any]]:
    """The first neurons' rows, with pictures and a tuning curve where there are any."""
    cards, selective = neurons.rows()[:CARDS], neurons.selectivity
    shape = image_shape(tuple(neurons.preferred.shape[1:]))
    fields = neurons.preferred[:CARDS].reshape(-1, *(shape or (math.prod(neurons.preferred.shape[1:]),)))
    pictured = images.is_image(fields)
    window = _window(fields) if pictured else ()
    for i, (card, field) in enumerate(zip(cards, fields, strict=True)):
        card |= {"picture": None, "strongest": [], "curve": None, "features": []}
        if pictured:
            top = float(field.abs().max()) or 1
            card["picture"] = images.picture(field[window], -top, top)
            if neurons.strongest is not None:
                best = neurons.strongest[i].reshape(-1, *field.shape)
                card["strongest"] = [images.picture(x[window], *images.extent(x)) for x in best]
        else:
            largest = field.flatten().abs().topk(min(3, field.numel())).indices.tolist()
            card["features"] = [f"x[{j}] {float(field.flatten()[j]):+.2f}" for j in largest]
        if selective and selective.tuning is not None:
            card["curve"] = _polyline(selective.tuning[i])
    return cards


def _window(fields: Tensor) -> tuple[Any, ...]:
    """The part of the image that holds the receptive fields, which is small in an early convolution."""
    strength = fields.abs().amax((0, 1))
    if not len(inside := (strength > 0.02 * strength.max()).nonzero()):
        return (...,)
    return (..., *(slice(int(low), int(high) + 1) for low, high in zip(*inside.aminmax(dim=0), strict=True)))


def _polyline(curve: Tensor) -> str:
    """Points in a box of 100 by 100, from 0 to 180 degrees."""
    heights = (torch.cat([curve, curve[:1]]) / curve.max()).nan_to_num(0).tolist()
    return " ".join(f"{100 * i / len(curve):.1f},{96 - 86 * height:.1f}" for i, height in enumerate(heights))
