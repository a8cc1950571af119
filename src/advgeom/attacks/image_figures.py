"""Figures of the changes that no norm covers."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advgeom.attacks.corruption import SEVERITIES, Corruptions
from advgeom.attacks.result import Status
from advgeom.attacks.spatial import Transformed
from advgeom.report import canvas

ANGLE_BINS = 15  # an odd number, so that one bin is centred on no rotation
KIND_COLOURS = {"noise": canvas.RED, "blur": canvas.BLUE, "contrast": canvas.AMBER, "jpeg": canvas.GREEN}


def plot_angles(adv: Transformed, **options: Any) -> Figure:
    """Draw how often each angle was the worst."""
    return canvas.sheet([("Worst rotation", angles, adv)], **options)


def angles(axes: Axes, adv: Transformed) -> None:
    """Draw a histogram of the angles at which inputs were fooled."""
    largest = adv.settings["degrees"] or 1
    found = adv.angle[adv.status == Status.FOUND].cpu().numpy()
    axes.hist(found, ANGLE_BINS, range=(-largest, largest), color=canvas.BLUE, edgecolor="white")
    axes.set(xlabel="degrees anticlockwise", ylabel="fooled inputs")


def plot_corruptions(result: Corruptions, **options: Any) -> Figure:
    """Draw accuracy against severity."""
    return canvas.sheet([("Common corruptions", by_severity, result)], **options)


def by_severity(axes: Axes, result: Corruptions) -> None:
    """Draw each corruption's accuracy against its severity, with a band for the 95% interval."""
    severities = [0, *SEVERITIES]
    for kind in result.correct:
        values, lows, highs = zip(*result.accuracy(kind), strict=True)
        axes.plot(severities, values, color=KIND_COLOURS[kind], label="JPEG" if kind == "jpeg" else kind)
        canvas.band(axes, severities, lows, highs, KIND_COLOURS[kind])
    axes.set_xticks(severities, ["clean", *map(str, SEVERITIES)])
    axes.set(xlim=(0, SEVERITIES[-1]), xlabel="severity")
    canvas.share_axis(axes, "accuracy")
