"""Figures of curvature, selectivity, attack paths and decision boundaries."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from advgeom.report import canvas
from advgeom.report.canvas import BLUE, GREEN, INK, MUTED, RED, Drawing
from advgeom.report.words import decimals
from advgeom.response import AttackPaths, Boundary, Curvature, PrincipalCurvatures, Selectivity
from advgeom.response.grid import EXTENT, axis

SHADES = LinearSegmentedColormap.from_list("", ["#f7f8fa", "#a9cbe4", "#4d8fc4"])
KINDS = {"given": ("Planes", RED), "comparison": ("Toward another neuron", RED), "random": ("Random", BLUE)}
BINS, MOST_MAPS, MOST_CURVES = 30, 6, 12
Series = Mapping[str, tuple[Tensor, str]]  # label -> values and colour


@canvas.styled
def plot_curvature(result: Curvature) -> Figure:
    """The first few maps if there are any, and otherwise the two histograms."""
    if result.maps is None or not len(result.maps):
        return canvas.sheet(curvature_drawings(result))
    return canvas.sheet(
        [(_map_title(result, i), contours, result, i) for i in range(len(result.maps))[:MOST_MAPS]]
    )


@canvas.styled
def plot_selectivity(result: Selectivity) -> Figure:
    return canvas.sheet(grating_drawings(result) + natural_drawings(result))


@canvas.styled
def plot_paths(result: AttackPaths) -> Figure:
    return canvas.sheet(path_drawings(result)[:MOST_MAPS])


@canvas.styled
def plot_principal(result: PrincipalCurvatures) -> Figure:
    return canvas.sheet([("Principal curvatures", spectrum, result)])


@canvas.styled
def plot_boundary(result: Boundary) -> Figure:
    return canvas.sheet([("Decision boundary", boundary, result)])


def curvature_drawings(result: Curvature) -> list[Drawing]:
    def series(values: Tensor) -> Series:
        return {KINDS[kind][0]: (values[mask], KINDS[kind][1]) for kind, mask in result.kinds().items()}

    return [
        ("Iso-response curvature", signed, series(result.iso), "coefficient, in plane units"),
        ("Response attenuation", signed, series(result.attenuation), "coefficient, as a share of the range"),
    ]


def grating_drawings(result: Selectivity) -> list[Drawing]:
    if result.tuning is None:
        return []
    return [
        ("Tuning around the best orientation", tuning, result.tuning),
        (
            "Circular variance",
            histogram,
            {"_": (result.circular_variance, GREEN)},
            "0 is sharp, 1 is flat",
            (0, 1),
        ),
        (
            "Bandwidth",
            histogram,
            {"_": (result.bandwidth, GREEN)},
            "full width at half height, degrees",
            (0, 180),
        ),
    ]


def natural_drawings(result: Selectivity) -> list[Drawing]:
    if result.selected is None:
        return []

    def series(name: str) -> Series:
        linear = getattr(result, f"linear_{name}")
        return {"These neurons": (getattr(result, name), GREEN), "Linear neurons": (linear, MUTED)}

    return [
        ("How many inputs excite a neuron?", counts, series("selected"), "inputs selected"),
        ("How like its preferred stimulus are they?", histogram, series("angle"), "mean angle, degrees"),
    ]


def path_drawings(result: AttackPaths) -> list[Drawing]:
    return [(_map_title(result.planes, i), path, result, i) for i in range(len(result.responses))]


def histogram(
    axes: Axes, series: Series, label: str, limits: tuple[float, float] | None = None, of: str = "neurons"
) -> None:
    """Outlines over shared bins. Values beyond the limits count in the end bins."""
    found = {name: _finite(values) for name, (values, _) in series.items()}
    pooled = np.concatenate([[], *found.values()])
    limits = limits or ((pooled.min(), pooled.max()) if len(pooled) else (0, 1))
    edges = np.histogram_bin_edges(pooled, int(np.clip(len(pooled) ** 0.5 * 1.5, 15, BINS)), limits)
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
        _say(axes, "nothing could be measured")


def signed(axes: Axes, series: Series, label: str) -> None:
    """Curvatures beside the line of zero. A few wild fits must not squeeze the rest into one bin."""
    pooled = np.concatenate([[0], *(_finite(values) for values, _ in series.values())])
    low, high = np.quantile(pooled, [0.01, 0.99])
    margin = max(0.01, 0.05 * (high - low))
    histogram(axes, series, label, (min(low, 0) - margin, max(high, 0) + margin), "planes")
    axes.axvline(0, color=INK, linewidth=0.8, linestyle="--")


def counts(axes: Axes, series: Series, label: str) -> None:
    """A histogram of logarithms, labelled with the counts. Neurons that select nothing are left out."""
    logs = {name: (values.double().log10(), colour) for name, (values, colour) in series.items()}
    histogram(axes, logs, label)
    low, high = axes.get_xlim()
    ticks = [m * 10**e for e in range(9) for m in ((1, 2, 5) if high - low < 3 else (1,))]
    ticks = [tick for tick in ticks if low <= np.log10(tick) <= high]
    axes.set_xticks(np.log10(ticks), [f"{tick:,}" for tick in ticks])


def tuning(axes: Axes, curves: Tensor) -> None:
    """Each curve turned so that its peak is at zero and scaled to it: the median and the middle half."""
    values, n = curves[curves.amax(1) > 0].double().numpy(), curves.shape[1]
    offsets = np.arange(-(n // 2), n // 2 + 1)
    if len(values):
        aligned = np.take_along_axis(values, (values.argmax(1)[:, None] + offsets) % n, 1)
        low, middle, high = np.quantile(aligned / values.max(1, keepdims=True), [0.25, 0.5, 0.75], axis=0)
        axes.plot(offsets * 180 / n, middle, color=GREEN)
        axes.fill_between(offsets * 180 / n, low, high, color=GREEN, alpha=0.14, linewidth=0)
    else:
        _say(axes, "no neuron responds")
    axes.set(xlabel="degrees from the best", xticks=range(-90, 91, 45))
    canvas.share_axis(axes, "of the peak response")


def contours(axes: Axes, result: Curvature, plane: int) -> None:
    """One response map in ten bands, with the fitted parabola."""
    assert result.maps is not None
    ticks, span = axis(result.maps.shape[1]), float(result.high[plane] - result.low[plane])
    if span > 0:
        scaled = ((result.maps[plane] - result.low[plane]) / span).clamp(0, 1).numpy()
        axes.contourf(ticks, ticks, scaled, np.linspace(0, 1, 11), cmap=SHADES)
        axes.contour(ticks, ticks, scaled, np.linspace(0.1, 0.9, 9), colors="white", linewidths=0.6)
    else:
        _say(axes, "no response")
    fitted = np.polyval(result.contour[plane].flip(0).numpy(), ticks)
    axes.plot(fitted, ticks, color=INK, linewidth=1.2, linestyle="--", label="Fit to the middle contour")
    limits, marks = (-EXTENT, EXTENT), (-2, 0, 2)
    axes.set(xlim=limits, ylim=limits, xticks=marks, yticks=marks, aspect=1)
    axes.set(xlabel="preferred stimulus", ylabel="second direction")
    axes.grid(False)


def path(axes: Axes, result: AttackPaths, plane: int) -> None:
    """A path over its plane's contours and the directions of the plane's gradient."""
    assert result.planes.maps is not None
    contours(axes, result.planes, plane)
    values = result.planes.maps[plane].double().numpy()
    every = slice(len(values) // 20, None, max(1, len(values) // 10))
    up, right = (slope[every, every] for slope in np.gradient(values))
    x, y = np.meshgrid(*[axis(len(values))[every]] * 2)
    length = np.hypot(up, right)
    if (shown := length > 0.02 * length.max()).any():
        arrows = x[shown], y[shown], right[shown] / length[shown], up[shown] / length[shown]
        axes.quiver(*arrows, color=INK, alpha=0.4, scale=20, width=0.005, headwidth=4, pivot="middle")
    walk = result.coordinates[plane].double().numpy()
    axes.plot(*walk.T, color=RED, linewidth=2.2, label="Attack, from the dot on", solid_capstyle="round")
    axes.scatter(walk[0, 0], walk[0, 1], s=26, color=RED, edgecolor="white", linewidth=0.8, zorder=3)


def spectrum(axes: Axes, result: PrincipalCurvatures) -> None:
    for values in result.curvatures[:MOST_CURVES].double().numpy():
        axes.plot(range(1, len(values) + 1), values, color=BLUE, alpha=0.7, marker="." * (len(values) < 30))
    axes.axhline(0, color=INK, linewidth=0.8, linestyle="--")
    axes.set(xlabel="direction, by rank", ylabel="curvature, in stimulus units")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def boundary(axes: Axes, result: Boundary, reach: float | None = None) -> None:
    """Every example's curvature in its two planes, with the medians. Any beyond `reach` sit at its edge."""
    reach = reach or boundary_reach([result])
    for column, colour in enumerate((RED, BLUE)):
        values = _finite(result.curvature[:, column])
        heights = -column + 0.5 * (np.arange(len(values)) * 0.618 % 1 - 0.5)  # spread evenly, in no order
        axes.scatter(values.clip(-reach, reach), heights, s=13, color=colour, alpha=0.65, linewidth=0)
        if len(values):
            axes.vlines(np.median(values), -column - 0.36, -column + 0.36, color=INK, linewidth=1.8)
    if not result.curvature.isfinite().any():
        _say(axes, "nothing could be measured")
    axes.axvline(0, color=MUTED, linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlim=(-1.06 * reach, 1.06 * reach), ylim=(-1.6, 0.6), xlabel="curvature times distance")
    axes.set_yticks([0, -1], ["attack", "random"], rotation=90, va="center")
    axes.grid(False)


def boundary_reach(results: list[Boundary]) -> float:
    """One axis limit for several attacks."""
    sizes = np.concatenate([[0], *(abs(_finite(result.curvature)) for result in results)])
    return max(0.1, float(np.quantile(sizes, 0.98)))


def _map_title(result: Curvature, plane: int) -> str:
    iso = float(result.iso[plane])
    return f"Neuron {int(result.units[plane])} · " + (
        f"curvature {decimals(iso)}" if np.isfinite(iso) else "no fit"
    )


def _finite(values: Tensor) -> np.ndarray:
    return values[values.isfinite()].double().numpy()


def _say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=MUTED)
