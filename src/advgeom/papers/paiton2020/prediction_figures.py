"""The figures on the five predictions that Paiton et al. (2020) leave open."""

import math
from typing import Any

from matplotlib.axes import Axes

from advgeom.attacks.result import median
from advgeom.papers.blocks import Block, figure
from advgeom.papers.paiton2020.prediction_claims import effects
from advgeom.report import canvas
from advgeom.report.canvas import Drawing

# Each prediction's title, the label of its horizontal axis, and how it is measured.
CAPTIONS = {
    "labels": (
        "An attack that sees only labels",
        "L2 distance over the control's",
        "The two-layer MNIST networks are attacked from their decisions alone, and then with gradients.",
    ),
    "corruptions": (
        "Noise and other corruptions",
        "gain in accuracy over the control",
        "Accuracy is the mean over five severities, on digits that both networks get right when clean.",
    ),
    "meaningful": (
        "Moving toward the target class",
        "gain over the control",
        "The measure is the fall in an input's distance to the hull of its nearest training images of the "
        "target class, per unit of the perturbation's length. Going straight there gives 1.",
    ),
    "curvature": (
        "Curvature and robustness",
        "curvature toward other neurons",
        "Eight models learn from digits of half the size, without labels. The same classifier then trains on "
        "each until it reaches one held-out accuracy. A model that misses it, or fails the check for "
        "gradient masking, is left out of the correlation.",
    ),
    "convolutional": (
        "A convolutional LCA on CIFAR-10",
        "L∞ distance over the control's",
        "Both small networks train end to end. Distances are on inputs that both get right, so read them "
        "beside the accuracies.",
    ),
}
# The distance between the lines of two seeds, as a share of that between two cases.
SEED_SPACING = 0.15


def headline(found: dict[str, list[Any]]) -> list[Drawing]:
    """Draw each prediction that was tested."""
    return [_drawing(part, found[part]) for part in CAPTIONS if part in found]


def blocks(found: dict[str, list[Any]]) -> list[Block]:
    """Lay out the figure, the table and the cases of each prediction that was tested."""
    laid_out = []
    for part, (title, _, text) in CAPTIONS.items():
        if part in found:
            drawing = ("One point for each training seed", *_drawing(part, found[part])[1:])
            laid_out += [
                figure(title, [drawing], 2, text),
                Block("", table=f"{part} prediction"),
                Block("", claim=part),
            ]
    return laid_out


def _drawing(part: str, runs: list[Any]) -> Drawing:
    title, label, _ = CAPTIONS[part]
    if part == "curvature":
        return title, _models, runs, label
    return title, _intervals, [effects(part, run) for run in runs], label


def _intervals(axes: Axes, by_seed: list[dict[str, Any]], label: str) -> None:
    """Draw each case's effect with its interval, with one line for each seed."""
    for index, found in enumerate(by_seed):
        for place, effect in enumerate(found.values()):
            height = place + SEED_SPACING * (index - (len(by_seed) - 1) / 2)
            axes.plot(effect.size.value, height, "o", color=canvas.BLUE, markersize=3)
            if math.isfinite(effect.size.high):
                axes.hlines(height, effect.size.low, effect.size.high, color=canvas.BLUE)
    axes.axvline(effect.none, color=canvas.MUTED, linewidth=0.8)
    axes.set_yticks(range(len(found)), list(found))
    axes.set(xlabel=label, ylim=(len(found) - 0.5, -0.5))


def _models(axes: Axes, runs: list[dict[str, Any]], label: str) -> None:
    for index, kind in enumerate(runs[0]):
        points = [(run[kind]["curvature"], median(run[kind]["distance"])) for run in runs]
        axes.plot(*zip(*points, strict=True), "o", color=f"C{index}", markersize=4, label=kind)
    axes.set(xlabel=label, ylabel="median L2 distance")
