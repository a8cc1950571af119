"""Figures of curvature, attack paths and decision boundaries.

A `plot_` function makes a result's whole figure. A `_drawings` function lists panels, for such a figure or
for a page. The other public functions each draw one panel on given axes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from advgeom.report import canvas
from advgeom.report.canvas import BLUE, INK, MUTED, RED, Drawing
from advgeom.report.intervals import median_interval
from advgeom.report.words import decimals, size
from advgeom.response import AttackPaths, Boundary, Curvature, PrincipalCurvatures
from advgeom.response.grid import EXTENT, grid_coordinates

SHADES = LinearSegmentedColormap.from_list("", ["#f7f8fa", "#a9cbe4", "#4d8fc4"])
KINDS = {"given": ("Planes", RED), "comparison": ("Toward another neuron", RED), "random": ("Random", BLUE)}
FEWEST_BINS = 15  # of a histogram; between these limits, their number grows with the root of the count
MOST_BINS = 30
MOST_MAPS = 6  # in one figure, which are two rows
MOST_CURVES = 12  # in one panel, beyond which they hide each other
GOLDEN_STEP = 0.618  # its multiples modulo one spread any number of dots evenly, in no visible order
NO_LEGEND = "_"  # matplotlib leaves a line with this label out of the legend
Series = Mapping[str, tuple[Tensor, str]]  # label -> values and colour


def plot_curvature(result: Curvature, **where: Any) -> Figure:
    """Draw the first few maps if there are any, and otherwise the two histograms."""
    if result.maps is None or not len(result.maps):
        return canvas.sheet(curvature_drawings(result), **where)
    planes = range(min(len(result.maps), MOST_MAPS))
    return canvas.sheet([(_map_title(result, plane), contours, result, plane) for plane in planes], **where)


def plot_paths(result: AttackPaths, **where: Any) -> Figure:
    """Draw the first few paths over their maps."""
    return canvas.sheet(path_drawings(result)[:MOST_MAPS], **where)


def plot_principal(result: PrincipalCurvatures, **where: Any) -> Figure:
    """Draw the principal curvatures by rank."""
    return canvas.sheet([("Principal curvatures", spectrum, result)], **where)


def plot_boundary(result: Boundary, **where: Any) -> Figure:
    """Draw each example's curvature in its two planes."""
    return canvas.sheet([("Decision boundary", boundary, result)], **where)


def curvature_drawings(result: Curvature) -> list[Drawing]:
    """List the histograms of iso-response curvature and of attenuation, by kind of plane."""

    def series(values: Tensor) -> Series:
        return {KINDS[kind][0]: (values[mask], KINDS[kind][1]) for kind, mask in result.kinds().items()}

    return [
        ("Iso-response curvature", signed, series(result.iso), "coefficient, in plane units"),
        ("Response attenuation", signed, series(result.attenuation), "coefficient, as a share of the range"),
    ]


def path_drawings(result: AttackPaths) -> list[Drawing]:
    """List one map for each path."""
    return [(_map_title(result.planes, i), path, result, i) for i in range(len(result.responses))]


def histogram(
    axes: Axes, series: Series, label: str, limits: tuple[float, float] | None = None, of: str = "neurons"
) -> None:
    """Draw each series as an outline over shared bins. Values beyond the limits count in the end bins."""
    found = {name: finite(values) for name, (values, _) in series.items()}
    pooled = np.concatenate([[], *found.values()])
    limits = limits or ((pooled.min(), pooled.max()) if len(pooled) else (0, 1))
    bins = int(np.clip(1.5 * len(pooled) ** 0.5, FEWEST_BINS, MOST_BINS))
    edges = np.histogram_bin_edges(pooled, bins, limits)
    for name, values in found.items():
        shares = np.histogram(values.clip(*limits), edges)[0] / max(1, len(values))
        x, y = edges.repeat(2), np.pad(shares.repeat(2), 1)
        axes.plot(x, y, color=series[name][1], label=name, linewidth=1.5)
        axes.fill_between(x, y, color=series[name][1], alpha=0.14, linewidth=0)
    axes.set(xlabel=label, ylabel=of, ylim=(0, None if len(pooled) else 1))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 3, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if not len(pooled):
        write_in_middle(axes, "nothing could be measured")


def signed(axes: Axes, series: Series, label: str) -> None:
    """Draw a histogram of curvatures with a line at zero. Its limits ignore the outer 1% on each side."""
    pooled = np.concatenate([[0], *(finite(values) for values, _ in series.values())])
    low, high = np.quantile(pooled, [0.01, 0.99])
    margin = max(0.01, 0.05 * (high - low))
    histogram(axes, series, label, (min(low, 0) - margin, max(high, 0) + margin), "planes")
    axes.axvline(0, color=INK, linewidth=0.8, linestyle="--")


def contours(axes: Axes, result: Curvature, plane: int) -> None:
    """Draw one plane's response map in ten bands, with a colour bar and the fitted parabola."""
    assert result.maps is not None
    ticks = grid_coordinates(result.maps.shape[1])
    span = float(result.high[plane] - result.low[plane])
    if span > 0:
        scaled = ((result.maps[plane] - result.low[plane]) / span).clamp(0, 1).numpy()
        bands = axes.contourf(ticks, ticks, scaled, np.linspace(0, 1, 11), cmap=SHADES)
        axes.contour(ticks, ticks, scaled, np.linspace(0.1, 0.9, 9), colors="white", linewidths=0.6)
        bar = axes.figure.colorbar(bands, cax=axes.inset_axes((1.04, 0, 0.05, 1)))
        shares = (0, 0.5, 1)
        bar.set_ticks(shares, labels=[size(float(result.low[plane]) + share * span) for share in shares])
        bar.outline.set_visible(False)
    else:
        write_in_middle(axes, "no response")
    fitted = np.polyval(result.contour[plane].flip(0).numpy(), ticks)
    axes.plot(fitted, ticks, color=INK, linewidth=1.2, linestyle="--", label="Fit to the middle contour")
    limits = (-EXTENT, EXTENT)
    marks = (-EXTENT, 0, EXTENT)
    axes.set(xlim=limits, ylim=limits, xticks=marks, yticks=marks, aspect=1)
    axes.set(xlabel="preferred stimulus", ylabel="second direction")
    axes.grid(False)


def path(axes: Axes, result: AttackPaths, plane: int) -> None:
    """Draw a path over its plane's contours, with arrows along the gradient within the plane."""
    assert result.planes.maps is not None
    contours(axes, result.planes, plane)
    _gradient_arrows(axes, result.planes.maps[plane].double().numpy())
    iterates = result.coordinates[plane].double().numpy()
    axes.plot(*iterates.T, color=RED, linewidth=2.2, label="Attack, from the dot on", solid_capstyle="round")
    axes.scatter(iterates[0, 0], iterates[0, 1], s=26, color=RED, edgecolor="white", linewidth=0.8, zorder=3)


def spectrum(axes: Axes, result: PrincipalCurvatures) -> None:
    """Draw the principal curvatures at the first few stimuli, from the largest down."""
    for values in result.curvatures[:MOST_CURVES].double().numpy():
        axes.plot(range(1, len(values) + 1), values, color=BLUE, alpha=0.7, marker="." * (len(values) < 30))
    axes.axhline(0, color=INK, linewidth=0.8, linestyle="--")
    axes.set(xlabel="direction, by rank", ylabel="curvature, in stimulus units")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def boundary(axes: Axes, result: Boundary, reach: float | None = None) -> None:
    """Draw each example's two curvatures, and the medians with their 95% intervals.

    Dots beyond `reach` sit at its edge.
    """
    reach = reach or boundary_reach([result])
    for column, colour in enumerate((RED, BLUE)):
        values = finite(result.curvature[:, column])
        heights = -column + 0.5 * (np.arange(len(values)) * GOLDEN_STEP % 1 - 0.5)
        axes.scatter(values.clip(-reach, reach), heights, s=13, color=colour, alpha=0.65, linewidth=0)
        if len(values):
            middle, *ends = median_interval(values)
            axes.vlines(middle, -column - 0.36, -column + 0.36, color=INK, linewidth=1.8)
            canvas.band(axes, np.clip(ends, -reach, reach), -column - 0.36, -column + 0.36, MUTED)
    if not result.curvature.isfinite().any():
        write_in_middle(axes, "nothing could be measured")
    axes.axvline(0, color=MUTED, linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlim=(-1.06 * reach, 1.06 * reach), ylim=(-1.6, 0.6), xlabel="curvature times distance")
    axes.set_yticks([0, -1], ["attack", "random"], rotation=90, va="center")
    axes.grid(False)


def boundary_reach(results: list[Boundary]) -> float:
    """Return one axis limit for several attacks, which holds 98% of their curvatures."""
    sizes = np.concatenate([[0], *(abs(finite(result.curvature)) for result in results)])
    return max(0.1, float(np.quantile(sizes, 0.98)))


def _gradient_arrows(axes: Axes, values: np.ndarray) -> None:
    """Draw about ten by ten arrows of equal length up a map's slope, except where it is nearly flat."""
    sparse = slice(len(values) // 20, None, max(1, len(values) // 10))
    up, right = (slope[sparse, sparse] for slope in np.gradient(values))
    ticks = grid_coordinates(len(values))[sparse]
    x, y = np.meshgrid(ticks, ticks)
    length = np.hypot(up, right)
    shown = length > 0.02 * length.max()
    if shown.any():
        arrows = x[shown], y[shown], right[shown] / length[shown], up[shown] / length[shown]
        axes.quiver(*arrows, color=INK, alpha=0.4, scale=20, width=0.005, headwidth=4, pivot="middle")


def _map_title(result: Curvature, plane: int) -> str:
    iso = float(result.iso[plane])
    fit = f"curvature {decimals(iso)}" if np.isfinite(iso) else "no fit"
    return f"Neuron {int(result.units[plane])} · {fit}"


def finite(values: Tensor) -> np.ndarray:
    """Return the finite values, for Matplotlib."""
    return values[values.isfinite()].double().numpy()


def write_in_middle(axes: Axes, text: str) -> None:
    """Say why a panel is empty."""
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=MUTED)
