"""Figures of selectivity and of the standard battery, in the manner of `figures`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter
from torch import Tensor

from advgeom.report import canvas
from advgeom.report.canvas import AMBER, GREEN, MUTED, Drawing
from advgeom.response import Battery, Selectivity
from advgeom.response.figures import Series, histogram, write_in_middle

# What precedes a measure's name, and the label and colour of those who were measured.
GROUPS = {
    "": ("These neurons", GREEN),
    "control_": ("Pointwise controls", AMBER),
    "linear_": ("Linear neurons", MUTED),
}


def plot_selectivity(result: Selectivity, **where: Any) -> Figure:
    """Draw the panels on gratings and on natural stimuli, as far as they were measured."""
    return canvas.sheet(grating_drawings(result) + natural_drawings(result), **where)


def plot_battery(result: Battery, **where: Any) -> Figure:
    """Draw the battery's panels."""
    return canvas.sheet(battery_drawings(result), columns=4, **where)


def grating_drawings(result: Selectivity) -> list[Drawing]:
    """List the tuning curve and the histograms of its sharpness, or nothing if no gratings were shown."""
    if result.tuning is None:
        return []
    variance, bandwidth = (_series(result.measures(), name) for name in ("circular_variance", "bandwidth"))
    return [
        ("Tuning around the best orientation", tuning, result.tuning, result.control_tuning),
        ("Circular variance", histogram, variance, "0 is sharp, 1 is flat", (0, 1)),
        ("Bandwidth", histogram, bandwidth, "full width at half height, degrees", (0, 180)),
    ]


def natural_drawings(result: Selectivity) -> list[Drawing]:
    """List the histograms of selectivity among natural stimuli, or nothing if none were shown."""
    if result.selected is None:
        return []
    selected, angle = (_series(result.measures(), name) for name in ("selected", "angle"))
    return [
        ("How many inputs excite a neuron?", counts, selected, "inputs selected"),
        ("How like its preferred stimulus are they?", histogram, angle, "mean angle, degrees"),
    ]


def battery_drawings(result: Battery) -> list[Drawing]:
    """List the four tuning curves, and the histograms of F1/F0 and of suppression."""
    both = [result, *([result.control] if result.control else [])]
    phases = result.phase_tuning.shape[1]
    degrees = (torch.arange(phases) * 360 / phases).expand_as(result.phase_tuning)
    ratio, surround, cross = (
        _series(result.measures(), name) for name in ("f1_f0", "surround_suppression", "cross_suppression")
    )
    return [
        (
            "Frequency",
            log_curves,
            result.frequencies,
            [one.frequency_tuning for one in both],
            "cycles per pixel",
        ),
        ("Phase", curves, degrees, [one.phase_tuning for one in both], "degrees from the preferred phase"),
        ("Contrast", log_curves, result.contrasts, [one.contrast_tuning for one in both], "amplitude"),
        ("Size", log_curves, result.diameters, [one.size_tuning for one in both], "diameter, pixels"),
        ("F1/F0", histogram, ratio, "below 1 is complex, above 1 is simple", (0, 2)),
        ("Surround suppression", histogram, surround, "share of the response lost", (0, 1)),
        ("Cross-orientation suppression", histogram, cross, "share of the response lost", (-1, 1)),
    ]


def counts(axes: Axes, series: Series, label: str) -> None:
    """Draw a histogram of counts on a logarithmic axis. Neurons that select nothing are left out."""
    logs = {name: (values.double().log10(), colour) for name, (values, colour) in series.items()}
    histogram(axes, logs, label)
    low, high = axes.get_xlim()
    multiples = (1, 2, 5) if high - low < 3 else (1,)
    ticks = [multiple * 10**exponent for exponent in range(9) for multiple in multiples]
    ticks = [tick for tick in ticks if low <= np.log10(tick) <= high]
    axes.set_xticks(np.log10(ticks), [f"{tick:,}" for tick in ticks])


def tuning(axes: Axes, own: Tensor, control: Tensor | None = None) -> None:
    """Draw the neurons' orientation tuning and their controls', with each curve centred on its peak."""
    n = own.shape[1]
    offsets = torch.arange(-(n // 2), n // 2 + 1)
    groups = [own] if control is None else [own, control]
    aligned = [values.gather(1, (values.argmax(1, keepdim=True) + offsets) % n) for values in groups]
    curves(axes, offsets[None] * 180 / n, aligned, "degrees from the best")
    axes.set(xticks=range(-90, 91, 45))


def curves(axes: Axes, positions: Tensor, groups: list[Tensor], label: str) -> None:
    """Draw the median and the middle half of the neurons' curves, and then of the controls'.

    Each curve is scaled to its peak, and each point stands at the median of the neurons' `positions`.
    """
    for responses, (name, colour) in zip(groups, GROUPS.values(), strict=False):
        values = responses[responses.amax(1) > 0].double().numpy()
        if len(values):
            low, middle, high = np.quantile(values / values.max(1, keepdims=True), [0.25, 0.5, 0.75], axis=0)
            x = np.median(positions.numpy(), axis=0)
            line = "-" if responses is groups[0] else "--"
            axes.plot(x, middle, line, color=colour, label=name if len(groups) > 1 else None)
            canvas.band(axes, x, low, high, colour)
    if not axes.lines:
        write_in_middle(axes, "no neuron responds")
    axes.set(xlabel=label)
    canvas.share_axis(axes, "of the peak response")


def log_curves(axes: Axes, positions: Tensor, groups: list[Tensor], label: str) -> None:
    """Draw `curves` over a logarithmic axis."""
    curves(axes, positions, groups, label)
    if axes.lines:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())


def _series(measures: Mapping[str, Tensor], name: str) -> Series:
    """Gather a measure of the neurons, and of whichever references have it too."""
    return {
        label: (measures[prefix + name], colour)
        for prefix, (label, colour) in GROUPS.items()
        if prefix + name in measures
    }
