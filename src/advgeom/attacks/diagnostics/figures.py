"""Figures of whether results can be trusted."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from advgeom.attacks import Calibration, Check
from advgeom.report import canvas

OUTCOME_COLOURS = {"passed": canvas.GREEN, "repaired": canvas.AMBER, "failed": canvas.RED}
OUTCOME_WIDTH = 50  # points, for the word before each test
LETTERS_PER_INCH = 16  # of the axes' width, to which the tests' sentences are wrapped


def plot_calibration(fit: Calibration, **where: Any) -> Figure:
    """Draw the reliability diagram."""
    return canvas.sheet([("Reliability diagram", reliability, fit)], **where)


def reliability(axes: Axes, fit: Calibration) -> None:
    """Draw accuracy against confidence in each bin, before and after scaling, with 95% intervals."""
    axes.plot([0, 1], [0, 1], color=canvas.MUTED, linewidth=0.6)
    for side, (label, colour) in enumerate([("as it is", canvas.RED), ("calibrated", canvas.BLUE)]):
        counts = fit.counts[side].cpu()
        points = fit.confidence[side].cpu()[counts > 0], fit.accuracy[side].cpu()[counts > 0]
        areas = 4 + 120 * (counts[counts > 0] / counts.sum()).sqrt()
        canvas.share_curve(axes, *points, counts[counts > 0].numpy(), colour, linewidth=1, label=label)
        axes.scatter(*points, s=areas, color=colour, alpha=0.7, linewidth=0, clip_on=False, zorder=3)
    canvas.share_axis(axes, "accuracy")
    axes.set(xlim=(0, 1.02), xlabel="confidence")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def plot_check(check: Check, **where: Any) -> Figure:
    """List each test with its outcome."""
    size = 8, 0.5 + 0.5 * len(check.findings)
    return canvas.sheet([(check.verdict.capitalize(), _findings, check)], size=size, **where)


def _findings(axes: Axes, check: Check) -> None:
    letters = int(LETTERS_PER_INCH * axes.bbox.width / axes.figure.dpi)
    axes.set(ylim=(len(check.findings) - 0.5, -0.5))
    axes.set_axis_off()
    for row, test in enumerate(check.findings):
        outcome = check.outcome(test)
        text = textwrap.fill(f"{test['name']}: {test['detail']}", max(letters, 1))
        axes.text(0, row, outcome, color=OUTCOME_COLOURS[outcome], weight="bold", va="center", size=9)
        axes.annotate(text, (0, row), (OUTCOME_WIDTH, 0), textcoords="offset points", va="center", size=9)
