"""The figures on the learning curves of the gray CIFAR-10 controls."""

from typing import Any

from matplotlib.axes import Axes

from advgeom.papers.blocks import Block, figure
from advgeom.papers.paiton2020.claims import PAPER
from advgeom.papers.paiton2020.lab import CONTROL, LCA
from advgeom.papers.result import mean
from advgeom.report import canvas
from advgeom.report.canvas import Drawing

COLOURS = {2: canvas.AMBER, 3: canvas.BLUE}  # by depth
AXIS_MARGIN = 1.3  # the factor of epochs that keeps the outer points clear of the panel's edges


def drawings(curves: dict[tuple[str, int, int], Any]) -> list[Drawing]:
    """Draw the controls' accuracy and distances against the length of their training."""
    return [("Accuracy of the controls", _accuracies, curves), ("Their distances", _distances, curves)]


def blocks(curves: dict[tuple[str, int, int], Any]) -> list[Block]:
    """Lay out the curves, their table, and the paper's claim against the longest run."""
    text = (
        "Each point is a training run of its own. The authors' code sets about 7,700 epochs. The networks of "
        "one depth are attacked on the images that they all get right."
    )
    return [
        figure("Training the gray CIFAR-10 controls for longer", drawings(curves), 2, text),
        Block("", table="curves"),
        Block("", claim="trained"),
    ]


def _accuracies(axes: Axes, curves: dict[tuple[str, int, int], Any]) -> None:
    for key, curve in curves.items():
        depth = key[1]
        accuracies = {epochs: 100 * run["accuracy"] for epochs, run in curve.items() if epochs != LCA}
        _line(axes, depth, accuracies, PAPER[key][CONTROL].accuracy, "the paper's")
    axes.set(ylabel="test accuracy, %")
    _epoch_axis(axes, curves)


def _distances(axes: Axes, curves: dict[tuple[str, int, int], Any]) -> None:
    for (_, depth, _), curve in curves.items():
        distances = {name: mean(run["squared"]) for name, run in curve.items()}
        with_lca = distances.pop(LCA)
        _line(axes, depth, distances, with_lca, LCA)
    axes.set(ylabel="mean squared distance", ylim=(0, None))
    _epoch_axis(axes, curves)


def _line(axes: Axes, depth: int, by_epochs: dict[int, float], level: float, meaning: str) -> None:
    """Draw one depth's curve, and a dashed line at the level that it is compared with."""
    colour = COLOURS[depth]
    axes.plot(list(by_epochs), list(by_epochs.values()), "o-", color=colour, label=f"{depth} layers")
    axes.axhline(level, color=colour, linestyle="--", linewidth=1, label=f"{depth} layers, {meaning}")


def _epoch_axis(axes: Axes, curves: dict[tuple[str, int, int], Any]) -> None:
    """Mark every length on a logarithmic axis, even one at which all attacks failed."""
    lengths = sorted({epochs for curve in curves.values() for epochs in curve if epochs != LCA})
    axes.set(xscale="log", xlabel="epochs", xlim=(lengths[0] / AXIS_MARGIN, lengths[-1] * AXIS_MARGIN))
    axes.set_xticks(lengths, [f"{epochs:,}" for epochs in lengths])
    axes.minorticks_off()
