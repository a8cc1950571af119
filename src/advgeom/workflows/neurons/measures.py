"""The per-neuron values on which conclusions rest, with intervals over neurons."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.report.intervals import Interval, median_interval
from advgeom.response import Selectivity
from advgeom.workflows.neurons.result import Neurons


class Measure(NamedTuple):
    """How a measure is shown. A difference must exceed `margin` to be claimed."""

    title: str
    unit: str
    margin: float = math.inf


# The margins are a few times what a pointwise neuron shows when its preferred stimulus is found by ascent.
SLIGHT_BEND = 0.002
MEASURES = {
    "iso_comparison": Measure("Curvature toward other neurons", "plane units", SLIGHT_BEND),
    "iso_random": Measure("Curvature in random planes", "plane units", SLIGHT_BEND),
    "attenuation_comparison": Measure("Attenuation toward other neurons", "share of the range"),
    "attenuation_random": Measure("Attenuation in random planes", "share of the range"),
    "circular_variance": Measure("Circular variance", "0 is sharp, 1 is flat"),
    "bandwidth": Measure("Orientation bandwidth", "degrees"),
    "selected": Measure("Inputs selected", "inputs"),
    "angle": Measure("Angle to the selected inputs", "degrees"),
    "active": Measure("Active responses", "share of the inputs"),
    "best_frequency": Measure("Best frequency", "cycles per pixel"),
    "frequency_bandwidth": Measure("Frequency bandwidth", "octaves"),
    "f1_f0": Measure("F1/F0", "below 1 is complex"),
    "half_contrast": Measure("Contrast at half response", "amplitude"),
    "best_size": Measure("Best size", "pixels"),
    "surround_suppression": Measure("Surround suppression", "share of the response"),
    "cross_suppression": Measure("Cross-orientation suppression", "share of the response"),
    "excess_circular_variance": Measure("Circular variance beyond the controls", "difference", 0.01),
    "excess_selected": Measure("Inputs selected beyond the controls", "log₂ of the ratio", math.log2(1.1)),
    "excess_surround_suppression": Measure("Surround suppression, less the control's", "difference", 0.05),
    "excess_cross_suppression": Measure(
        "Cross-orientation suppression, less the control's", "difference", 0.05
    ),
}


def per_neuron(study: Neurons) -> dict[str, Tensor]:
    """Return the study's numeric columns, and by how much each neuron exceeds its controls."""
    found = {name: torch.as_tensor(column, dtype=torch.float64) for name, column in study.columns().items()}
    if study.selectivity is not None:
        responsive = study.preferred.flatten(1).any(1)
        found |= {
            name: gap.where(responsive, math.nan) for name, gap in _excess(study.selectivity, found).items()
        }
    return found


def medians(study: Neurons) -> dict[str, Interval]:
    """Estimate the median over the layer's neurons of each value that any of them has.

    Under six neurons give no 95% interval. If they are the whole layer, their range stands in for it.
    """
    found = {}
    for name, column in per_neuron(study).items():
        values = column[column.isfinite()].numpy()
        if name.removeprefix("control_") in MEASURES and len(values):
            found[name] = median_interval(values)
            if math.isinf(found[name].low) and len(values) == study.width:
                found[name] = Interval(found[name].value, float(values.min()), float(values.max()))
    return found


def difference(ours: Interval, theirs: Interval) -> Interval:
    """Subtract one independent estimate from another, with the interval of Zou and Donner (2008).

    Each end moves by the root of the summed squares of the two margins that push the difference that way.
    """
    gap = ours.value - theirs.value
    return Interval(
        gap,
        gap - math.hypot(ours.value - ours.low, theirs.high - theirs.value),
        gap + math.hypot(ours.high - ours.value, theirs.value - theirs.low),
    )


def side(name: str, estimate: Interval) -> int:
    """Return 1 or -1 if an estimate is past its margin and its interval excludes zero, and else 0."""
    margin = MEASURES[name].margin
    return (estimate.value > margin and estimate.low > 0) - (estimate.value < -margin and estimate.high < 0)


def _excess(selective: Selectivity, columns: dict[str, Tensor]) -> dict[str, Tensor]:
    """Compare each neuron with its controls. The value is NaN where it or its own control did not respond."""
    gaps = {
        f"excess_{name}": columns[name] - columns[f"control_{name}"]
        for name in ("surround_suppression", "cross_suppression")
        if f"control_{name}" in columns
    }
    if selective.tuning is not None and selective.control_tuning is not None:
        gap = columns["circular_variance"] - _nearest_between_controls(columns, "circular_variance")
        gaps["excess_circular_variance"] = gap.where(selective.tuning.any(1), math.nan)
    if "control_selected" in columns:
        ours, theirs = columns["selected"], _nearest_between_controls(columns, "selected")
        # Rounding can move one input across the threshold, which is much of a small count.
        ratio = (ours / theirs).log2().where((ours - theirs).abs() > 1, 0)
        gaps["excess_selected"] = ratio.where(ours.minimum(columns["control_selected"]) > 0, math.nan)
    return gaps


def _nearest_between_controls(columns: dict[str, Tensor], name: str) -> Tensor:
    """Clamp a measure to the range that its two controls span, all of which pointwise neurons can explain."""
    control = columns[f"control_{name}"]
    plain = columns.get(f"threshold_{name}", control)
    return columns[name].clamp(control.minimum(plain), control.maximum(plain))
