"""Figures of whether results can be trusted."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from advgeom.attacks import Calibration, Check
from advgeom.report import canvas

OUTCOME_COLOURS = {"passed": canvas.GREEN, "repaired": canvas.AMBER, "failed": canvas.RED}


@canvas.styled
def plot_calibration(fit: Calibration) -> Figure:
    """Draw the reliability diagram."""
    return canvas.sheet([("Reliability diagram", reliability, fit)])


def reliability(axes: Axes, fit: Calibration) -> None:
    """Draw accuracy against confidence in each bin, before and after temperature scaling."""
    axes.plot([0, 1], [0, 1], color=canvas.MUTED, linewidth=0.6)
    for side, (label, colour) in enumerate([("as it is", canvas.RED), ("calibrated", canvas.BLUE)]):
        counts = fit.counts[side].cpu()
        points = fit.confidence[side].cpu()[counts > 0], fit.accuracy[side].cpu()[counts > 0]
        areas = 4 + 120 * (counts[counts > 0] / counts.sum()).sqrt()
        axes.plot(*points, color=colour, linewidth=1, label=label)
        axes.scatter(*points, s=areas, color=colour, alpha=0.7, linewidth=0, clip_on=False, zorder=3)
    canvas.share_axis(axes, "accuracy")
    axes.set(xlim=(0, 1.02), xlabel="confidence")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


@canvas.styled
def plot_check(check: Check) -> Figure:
    """List each test with its outcome."""
    figure = Figure((8, 0.5 + 0.5 * len(check.findings)), layout="constrained")
    axes = figure.subplots()
    axes.set(title=check.verdict.capitalize(), ylim=(len(check.findings) - 0.5, -0.5))
    axes.set_axis_off()
    for row, test in enumerate(check.findings):
        outcome = check.outcome(test)
        axes.text(0, row, outcome, color=OUTCOME_COLOURS[outcome], weight="bold", va="center")
        axes.text(0.09, row, textwrap.fill(f"{test['name']}: {test['detail']}", 115), va="center")
    return figure
