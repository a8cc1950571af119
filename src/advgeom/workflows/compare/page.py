"""The comparison's report."""

import math
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter
from torch import Tensor

from advgeom.attacks import figures as attack_figures
from advgeom.attacks.diagnostics import figures as check_figures
from advgeom.manifold import figures as trace_figures
from advgeom.report import canvas, words
from advgeom.report.canvas import Drawing, panel
from advgeom.report.pages import render
from advgeom.workflows.compare import table
from advgeom.workflows.compare.findings import findings
from advgeom.workflows.compare.result import Comparison
from advgeom.workflows.evaluation.verdict import Verdict

MEASURES = {**words.NORMS, "confident": "L2 to confidence"}
# The class of each verdict's banner. Any other verdict is shown as a caution.
TONES = {
    "more robust": "good",
    "no measurable difference": "plain",
    "less robust": "bad",
    "less accurate": "bad",
    "unreliable": "bad",
}


def plot(result: Comparison, **where: Any) -> Figure:
    """Draw the paired ratios, and accuracy against budget in each norm."""
    return canvas.sheet([("Distance against the baseline", ratios, result), *_accuracy(result)], **where)


@canvas.styled
def page(result: Comparison) -> str:
    """Fill compare.html."""
    colours = _colours(result)
    traces = [
        panel(words.short(name, 40), trace_figures.ratio, {name: path}, colours)
        for name, path in result.traces.items()
    ]
    reliability = [
        panel(words.short(name, 40), check_figures.reliability, fit)
        for name, fit in result.calibrations.items()
    ]
    return render(
        Path(__file__).with_name("compare.html"),
        result=result,
        summary=result.summary(),
        colours=colours,
        measures=measures(result),
        table=table,
        findings=findings(result),
        tones={name: TONES.get(result.verdict(name), "caution") for name in result.differences},
        verdicts={name: Verdict.of(check) for name, check in result.checks.items()},
        ratios=panel("Distance, as a multiple of the baseline's", ratios, result, size=(5, 3)),
        accuracy=[panel(*drawing, size=(2.9, 2.35)) for drawing in _accuracy(result)],
        traces=traces,
        reliability=reliability,
    )


def measures(result: Comparison) -> dict[str, str]:
    """Return the title of each distance that was compared."""
    return {key: MEASURES[key] for key in result.measures}


def ratios(axes: Axes, result: Comparison) -> None:
    """Draw each model's paired ratios with their intervals, on a logarithmic axis."""
    axes.axvline(1, color=canvas.MUTED, linewidth=0.8)
    colours = _colours(result)
    titles = measures(result)
    shown = [1 / 1.1, 1.1]  # The axis reaches at least this far.
    for place, (name, row) in enumerate(result.differences.items(), 1):
        offset = 0.6 * (place / len(result.models) - 0.5)
        heights = [line + offset for line in range(len(titles))]
        values = [row[key].value for key in titles]
        axes.plot(values, heights, "o", color=colours[name], label=canvas.legend_entry(name))
        for key, height in zip(titles, heights, strict=True):
            shown += [end for end in row[key] if 0 < end < math.inf]
            if row[key].high < math.inf:
                axes.hlines(height, row[key].low, row[key].high, color=colours[name])
    _ratio_axis(axes, min(shown) / 1.05, max(shown) * 1.05)
    axes.set_ylim(len(titles) - 0.5, -0.5)
    axes.set_yticks(range(len(titles)), list(titles.values()))


def _ratio_axis(axes: Axes, low: float, high: float) -> None:
    """Put ticks at 1, and at up to two round ratios on either side that do not crowd it."""
    candidates = {float(f"{end**power:.2g}") for end in (low, high) for power in (0.45, 0.9)}
    ticks = [1, *(tick for tick in candidates if abs(math.log(tick)) > math.log(high / low) / 10)]
    axes.set(xscale="log", xticks=ticks, xlim=(low, high))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}\N{MULTIPLICATION SIGN}"))
    axes.xaxis.set_minor_locator(NullLocator())


def _colours(result: Comparison) -> dict[str, str]:
    later = cycle([canvas.BLUE, canvas.RED, canvas.GREEN, canvas.AMBER, *canvas.SPARE])
    return {name: next(later) if place else canvas.MUTED for place, name in enumerate(result.models)}


def _accuracy(result: Comparison) -> list[Drawing]:
    return [(f"{words.NORMS[norm]} budget", _curves, result, norm) for norm in result.compared_norms]


def _curves(axes: Axes, result: Comparison, norm: str) -> None:
    """Draw each model from its own accuracy, with a dot at each budget of the table."""
    colours = _colours(result)
    distances = {name: _curve_distances(result, name, norm) for name in result.models}
    points = [(one, name) for name, row in result.robustness.items() for one in row if one.norm == norm]
    reach = max((one.budget for one, _ in points), default=0)
    image = result.attacks[result.models[0]][norm].inputs.ndim == 4
    attack_figures.accuracy(axes, distances, colours, words.meaning(norm, image), reach=reach)
    for one, name in points:
        axes.scatter(one.budget, one.robust.value, s=16, color=colours[name], zorder=3, clip_on=False)


def _curve_distances(result: Comparison, name: str, norm: str) -> Tensor:
    """Return the distance to each input's nearest example. One that was never attacked counts only at 0."""
    distance = result.distance(name, norm).nan_to_num(nan=torch.finfo(torch.float32).tiny, posinf=math.inf)
    certificate = result.certificates.get(name, {}).get(norm)
    return distance if certificate is None else distance.minimum(certificate.distance.to(distance))
