"""The comparison's report."""

import math
from itertools import cycle
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from advgeom.attacks import figures as attack_figures
from advgeom.attacks.diagnostics import figures as check_figures
from advgeom.manifold import figures as trace_figures
from advgeom.report import canvas, words
from advgeom.report.canvas import Drawing, panel
from advgeom.report.findings import Finding
from advgeom.report.pages import render
from advgeom.workflows.compare.result import Comparison

MEASURES = {**words.NORMS, "confident": "To confidence"}


@canvas.styled
def plot(result: Comparison) -> Figure:
    """The paired ratios, and accuracy against budget in each norm."""
    return canvas.sheet([("Distance against the baseline", ratios, result), *_accuracy(result)])


@canvas.styled
def page(result: Comparison) -> str:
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
        measures=MEASURES,
        verdicts=verdicts(result),
        ratios=panel("Distance, as a multiple of the baseline's", ratios, result, size=(5, 3)),
        accuracy=[panel(*drawing, size=(2.9, 2.35)) for drawing in _accuracy(result)],
        traces=traces,
        reliability=reliability,
    )


def verdicts(result: Comparison) -> list[Finding]:
    """One for each model but the baseline."""
    found, base = [], f"“{result.models[0]}”"
    for name, row in result.differences.items():
        above, below = (words.listing([words.NORMS[norm] for norm in side]) for side in result.norms(name))
        failed = words.listing(
            [f"“{model}”" for model in (result.models[0], name) if not result.checks[model].reliable]
        )
        trade = "harder to fool where it is right, but less" if above else "easier to fool, but more"
        claim = {
            "more robust": f"“{name}” is more robust than {base} in {above}.",
            "less robust": f"“{name}” is less robust than {base} in {below}.",
            "trade-off": f"“{name}” is {trade} accurate than {base}.",
            "mixed": f"“{name}” is more robust than {base} in {above}, and less so in {below}.",
            "no measurable difference": f"“{name}” shows no measurable difference in robustness from {base}.",
            "unreliable": f"No verdict on “{name}”: gradients mislead the attacks on {failed}.",
        }[result.verdict(name)]
        times = words.listing(
            [f"{words.size(row[norm].value)} in {title}" for norm, title in words.NORMS.items()]
        )
        gain = row["accuracy"]
        accuracy = f"{abs(100 * gain.value):.1f} points {'higher' if gain.value > 0 else 'lower'}"
        accuracy = "not measurably different" if gain.low <= 0 <= gain.high else accuracy
        detail = f"Its minimal distances are the baseline's times {times}. Its accuracy is {accuracy}."
        found.append(Finding(claim, detail, "distances"))
    return found


def ratios(axes: Axes, result: Comparison) -> None:
    """Each model's paired ratios with their intervals, on a logarithmic axis."""
    axes.axvline(1, color=canvas.MUTED, linewidth=0.8)
    colours, ends = _colours(result), [1 / 1.1, 1.1]
    for place, (name, row) in enumerate(result.differences.items(), 1):
        heights = [i + 0.6 * (place / len(result.models) - 0.5) for i in range(len(MEASURES))]
        axes.plot(
            [row[key].value for key in MEASURES], heights, "o", color=colours[name], label=words.title(name)
        )
        for key, height in zip(MEASURES, heights, strict=True):
            ends += [end for end in row[key] if 0 < end < math.inf]
            if row[key].high < math.inf:
                axes.hlines(height, row[key].low, row[key].high, color=colours[name])
    low, high = min(ends) / 1.05, max(ends) * 1.05
    ticks = {1, *(float(f"{end**power:.2g}") for end in (low, high) for power in (0.45, 0.9))}
    spaced = [tick for tick in ticks if tick == 1 or abs(math.log(tick)) > math.log(high / low) / 10]
    axes.set(xscale="log", xticks=spaced, xlim=(low, high), ylim=(len(MEASURES) - 0.5, -0.5))
    axes.xaxis.set(
        major_formatter=StrMethodFormatter("{x:g}\N{MULTIPLICATION SIGN}"), minor_locator=NullLocator()
    )
    axes.set_yticks(range(len(MEASURES)), list(MEASURES.values()))


def _colours(result: Comparison) -> dict[str, str]:
    later = cycle([canvas.BLUE, canvas.RED, canvas.GREEN, canvas.AMBER, *canvas.SPARE])
    return {name: next(later) if place else canvas.MUTED for place, name in enumerate(result.models)}


def _accuracy(result: Comparison) -> list[Drawing]:
    image = result.attacks[result.models[0]]["l2"].inputs.ndim == 4
    return [
        (
            f"{title} budget",
            attack_figures.accuracy,
            {name: found[norm].distance for name, found in result.attacks.items()},
            _colours(result),
            words.meaning(norm, image),
        )
        for norm, title in words.NORMS.items()
    ]
