"""The figure and the report that compare populations of neurons."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter, SymmetricalLogLocator

from advgeom.core.errors import AdvgeomError
from advgeom.report import canvas, words
from advgeom.report.canvas import AMBER, GREEN, MUTED, Drawing, panel
from advgeom.report.findings import Finding
from advgeom.report.pages import render
from advgeom.response import figures
from advgeom.response.atoms import mosaic
from advgeom.response.gratings import image_shape
from advgeom.workflows.neurons import findings as single
from advgeom.workflows.neurons.measures import MEASURES, side
from advgeom.workflows.neurons.page import QUARTER, THIRD
from advgeom.workflows.neurons.populations import Populations

DRAWN = (
    "iso_comparison",
    "iso_random",
    "circular_variance",
    "selected",
    "f1_f0",
    "half_contrast",
    "surround_suppression",
    "cross_suppression",
)
# What a population has if a measure is lower than the baseline's, and if it is higher.
CLAIMS = {
    "iso_comparison": ("lower curvature toward other neurons", "higher curvature toward other neurons"),
    "iso_random": ("lower curvature in random planes", "higher curvature in random planes"),
    "excess_circular_variance": (
        "sharper tuning relative to its controls",
        "broader tuning relative to its controls",
    ),
    "excess_selected": (
        "more selectivity relative to its controls",
        "less selectivity relative to its controls",
    ),
}
LEAST_RANGE = 0.02  # of a panel's vertical axis, so that rounding is not drawn as a difference
TILES = 16  # preferred stimuli that are shown of each population


def plot(result: Populations, measures: Sequence[str] | None = None, **where: Any) -> Figure:
    """Draw one panel for each measure."""
    if measures is not None and (not measures or not set(measures) <= set(MEASURES)):
        raise AdvgeomError(f"measures is {measures!r}. List some of: {', '.join(MEASURES)}.")
    return canvas.sheet(_drawings(result, measures), columns=4, size=(3.4, 3.6), **where)


@canvas.styled
def page(result: Populations) -> str:
    """Write the report as one self-contained HTML page."""
    baseline, *others = result.studies
    studies = {words.short(name, 30): study for name, study in result.studies.items()}
    maps = [
        (name, figures.contours, study.paths.planes, 0)
        for name, study in studies.items()
        if len(study.paths.responses)
    ]
    preferred = [
        (name, mosaic, study.preferred[:TILES].float().reshape(-1, *shape))
        for name, study in studies.items()
        if (shape := image_shape(tuple(study.preferred.shape[1:])))
    ]
    return render(
        Path(__file__).with_name("populations.html"),
        result=result,
        first=result[baseline],
        baseline=baseline,
        findings=findings(result),
        own_findings={name: single.findings(study) for name, study in result.studies.items()},
        panels=[panel(*drawing, size=THIRD) for drawing in _drawings(result)],
        maps=[panel(*drawing, size=QUARTER) for drawing in maps],
        preferred=[panel(*drawing, size=QUARTER) for drawing in preferred],
        measures={key: MEASURES[key] for key in _measured(result, list(MEASURES))},
        differences={name: result.differences(name) for name in others},
        spread=single.spread,
    )


def findings(result: Populations) -> list[Finding]:
    """Compare each model's last layer with its first, and with the last layer of the first model."""
    models = list(result.by_model.values())
    pairs = [(names[-1], models[0][-1]) for names in models[1:]]
    pairs += [(names[-1], names[0]) for names in models if len(names) > 1]
    return [_contrast(result, *pair) for pair in pairs]


def across(axes: Axes, result: Populations, measure: str) -> None:
    """Draw each population's median with its interval, and its controls'. A line joins a model's layers."""
    places = {name: place for place, name in enumerate(result.studies)}
    groups = (
        ("", "Neurons, with a 95% interval", GREEN, "o"),
        ("control_", "Pointwise controls", AMBER, "D"),
    )
    for prefix, label, colour, marker in groups:
        if not _measured(result, [prefix + measure]):
            continue
        for number, names in enumerate(result.by_model.values()):
            x = np.array([places[name] for name in names]) + (0.25 if prefix else 0)
            middle, low, high = np.array(
                [result.medians[name].get(prefix + measure, [math.nan] * 3) for name in names]
            ).T
            axes.plot(x, middle, color=colour, marker=marker, markersize=4, label=None if number else label)
            bounded = np.isfinite(high - low)
            axes.vlines(x[bounded], low[bounded], high[bounded], color=colour, linewidth=1.2)
    if measure == "selected":  # counts differ a hundredfold, and may be zero
        axes.set_yscale("symlog", linthresh=1)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_locator(SymmetricalLogLocator(base=4, linthresh=1))
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(0, bottom / 2), max(1, 2 * top))
    else:
        axes.axhline(0, color=MUTED, linewidth=0.8, linestyle="--", zorder=0)
        bottom, top = axes.get_ylim()
        missing = max(0, LEAST_RANGE - (top - bottom)) / 2
        axes.set_ylim(bottom - missing, top + missing)
    axes.set(ylabel=MEASURES[measure].unit, xlim=(-0.5, len(places) - 0.3))
    canvas.layer_axis(axes, list(places))


def _drawings(result: Populations, measures: Sequence[str] | None = None) -> list[Drawing]:
    chosen = measures or _measured(result, DRAWN) or DRAWN[:1]
    return [(MEASURES[measure].title, across, result, measure) for measure in chosen]


def _measured(result: Populations, measures: Sequence[str]) -> list[str]:
    return [key for key in measures if any(key in estimates for estimates in result.medians.values())]


def _contrast(result: Populations, name: str, baseline: str) -> Finding:
    """Say how two populations differ, in what no pointwise neuron could explain."""
    gaps = {key: gap for key, gap in result.differences(name, baseline).items() if key in CLAIMS}
    sides = {key: side(key, gap) for key, gap in gaps.items()}
    claims = [CLAIMS[key][direction > 0] for key, direction in sides.items() if direction]
    claim = f"Against “{baseline}”, “{name}” has {words.listing(claims)}."
    if not claims:
        claim = (
            f"Beyond what pointwise neurons explain, “{name}” does not differ measurably from “{baseline}”."
        )
    details = [f"{MEASURES[key].title}: {single.spread(gap)}." for key, gap in gaps.items()]
    detail = " ".join(["Differences of medians, with 95% intervals.", *details])
    return Finding(claim, detail if gaps else "No measure could be taken in both.", "differences")
