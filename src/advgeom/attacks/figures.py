"""Figures of what attacks found."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.report import canvas, words
from advgeom.threat.norms import NAMES

CURVE_POINTS = 400


def plot(adv: Adversarial, *, label: str = "_", color: str | None = None, **where: Any) -> Figure:
    """Draw the share of inputs that resist each budget. `label` and `color` tell it from other curves."""
    norm = NAMES[adv.norm]
    distance = adv.distance if adv.abstained is None else adv.distance.masked_fill(adv.abstained, 0)

    def draw(axes: Axes) -> None:
        colours = {norm: color or canvas.COLOURS[norm]}
        accuracy(axes, {norm: distance}, colours, words.meaning(norm, adv.inputs.ndim == 4))
        axes.lines[-1].set_label(label)

    return canvas.sheet([(f"{words.NORMS[norm]} attack", draw)], **where)


def accuracy(
    axes: Axes,
    distances: Mapping[str, Tensor],
    colours: Mapping[str, str],
    label: str,
    mark: tuple[float, float] | None = None,
    reach: float = 0,
) -> None:
    """Draw accuracy against budget with its 95% interval, for attacks in one norm.

    `mark` is a (budget, accuracy) to point out. The axis goes at least to the budget `reach`.
    """
    pooled = torch.cat(list(distances.values())).cpu().double()
    pooled = pooled[pooled.isfinite() & (pooled > 0)]
    end = 1.1 * max(float(pooled.quantile(0.99)) if len(pooled) else 1, mark[0] if mark else 0, reach)
    end = max(end, axes.get_xlim()[1]) if axes.lines else end  # Earlier curves stay in view.
    budgets = torch.linspace(0, end, CURVE_POINTS, dtype=torch.float64)
    for name, distance in distances.items():
        fooled = torch.searchsorted(distance.cpu().double().sort().values, budgets, right=True)
        standing = 1 - fooled.numpy() / len(distance)
        title = canvas.legend_entry(name) if len(distances) > 1 else "_"
        canvas.share_curve(axes, budgets.numpy(), standing, len(distance), colours[name], label=title)
    if mark:
        axes.scatter(*mark, s=22, color=canvas.INK, zorder=3, clip_on=False)
        side, backing = -1 if mark[0] > 0.75 * end else 1, {"color": "white", "alpha": 0.8, "pad": 0}
        note = axes.annotate(words.percent(mark[1]), mark, (6 * side, 5), textcoords="offset points")
        note.set(ha="left" if side > 0 else "right", bbox=backing)
    axes.set(xlim=(0, end), xlabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True, min_n_ticks=3))
    canvas.share_axis(axes, "accuracy")


def confusion(axes: Axes, adv: Adversarial, classes: Sequence[str], colour: str) -> None:
    """Draw how many examples went from each class to each other one."""
    assert adv.labels is not None
    n = len(classes)
    moves = (adv.labels * n + adv.predicted)[adv.success]
    counts = moves.bincount(minlength=n * n).view(n, n).cpu()
    shades = LinearSegmentedColormap.from_list("", ["#f5f6f8", colour])
    axes.pcolormesh(
        range(n),
        range(n),
        counts.numpy(),
        cmap=shades,
        vmin=0,
        vmax=max(1, int(counts.max())),
        ec="white",
        lw=0.5,
    )
    for row, column in counts.nonzero().tolist() if n <= 12 else ():
        ink = "white" if counts[row, column] > 0.6 * counts.max() else canvas.INK
        axes.text(
            column,
            row,
            str(int(counts[row, column])),
            ha="center",
            va="center",
            c=ink,
            size=6.5 if n > 6 else 9,
            in_layout=False,
        )
    names, font = [words.short(name, 12) for name in classes], 8 if n <= 12 else 6
    axes.set_xticks(range(n), names, size=font, rotation=90 if max(map(len, names)) > 2 else 0)
    axes.set_yticks(range(n), names, size=font)
    axes.set(xlabel="predicted", ylabel="original", ylim=(n - 0.5, -0.5), aspect=1)
    axes.grid(False)
    axes.tick_params(length=0)
    axes.spines["bottom"].set_visible(False)
