"""The figure of one audited input."""

from collections.abc import Mapping
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.report import canvas, images, words
from advgeom.workflows.audit.features import Features
from advgeom.workflows.audit.inputs import AuditedInput, Example, Step

SIDE = 512  # pixels, above which a picture is scaled down
MOST_LINES = 12  # of text in one panel
Extent = tuple[float, float] | None


def plot(one: AuditedInput, extent: Extent, features: Features, attack: str | None, **options: Any) -> Figure:
    """Draw the clean input, each example, the paths, and one example's nearest training inputs."""
    traced = {name: example for name, example in one.examples.items() if example.path}
    if attack is not None and attack not in traced:
        raise AdvgeomError(f"This input has no traced example from {attack!r}. It has: {list(traced)}.")
    drawings: list[canvas.Drawing] = [(words.short(one.name, 40), _clean, one, extent, features)]
    for name, example in one.examples.items():
        title = f"{words.title(name)}: taken for {words.short(one.classes[example.predicted])}"
        drawings.append((title, _example, example, extent, features))
    if traced:
        drawings.append(("Path through the layers", _paths, traced))
        attack = attack or min(traced, key=lambda name: traced[name].crossing is None)
        drawings += _neighbours(traced[attack].path, words.title(attack), one.classes, extent)
    return canvas.sheet(drawings, size=(4, 2.9), **options)


def _neighbours(path: list[Step], attack: str, classes: list[str], extent: Extent) -> list[canvas.Drawing]:
    """Name the nearest training input at each layer, and picture those whose contents the audit holds."""
    steps = [path[layer] for layer in canvas.spread(len(path), MOST_LINES) if path[layer].neighbours]
    if not steps:
        return []
    drawings: list[canvas.Drawing] = [(f"Nearest training inputs, {attack}", _names, steps, classes)]
    held = {step.layer: x for step in steps if (x := step.neighbours[0].content) is not None}
    if held and extent is not None:
        pictures = images.thumbnail(torch.stack(list(held.values())), *extent)
        drawings.append(("What those look like", _row, pictures, list(held)))
    return drawings


def _clean(axes: Axes, one: AuditedInput, extent: Extent, features: Features) -> None:
    if extent is not None and one.clean is not None:
        _show(axes, images.thumbnail(one.clean, *extent, SIDE))
    else:
        _write(axes, [] if one.clean is None else features.value_lines(one.clean, MOST_LINES))
    caption = f"class {words.short(one.classes[one.label])}"
    if one.predicted != one.label:
        caption += f", misclassified as {words.short(one.answer)}"
    elif one.radius is not None:
        caption += f", proven within {words.size_below(one.radius)}"
    axes.set_xlabel(caption, parse_math=False)


def _example(axes: Axes, example: Example, extent: Extent, features: Features) -> None:
    if extent is not None:
        picture = images.thumbnail(example.adversarial, *extent, SIDE).expand(3, -1, -1)
        _show(axes, torch.cat([picture, images.tinted(example.perturbation, SIDE)], 2))
    else:
        _write(axes, features.change_lines(example.clean, example.adversarial, MOST_LINES))
    sizes = [f"{words.NORMS[norm]} {words.size(distance)}" for norm, distance in example.distances.items()]
    axes.set_xlabel(example.motion or ", ".join(sizes))


def _paths(axes: Axes, traced: Mapping[str, Example]) -> None:
    axes.axhline(0.5, color=canvas.MUTED, linewidth=0.6)
    for (name, example), colour in zip(traced.items(), canvas.colours(traced).values(), strict=True):
        axes.plot([step.ratio for step in example.path], color=colour, label=words.title(name))
    canvas.share_axis(axes, "neighbours in the original class")
    canvas.layer_axis(axes, [step.layer for step in example.path])


def _names(axes: Axes, steps: list[Step], classes: list[str]) -> None:
    lines = []
    for step in steps:
        nearest = step.neighbours[0]
        name, label = words.short(nearest.name, 24), words.short(classes[nearest.label], 12)
        lines.append(f"{words.short(step.layer, 16)}: {name} ({label})")
    _write(axes, lines)


def _row(axes: Axes, pictures: Tensor, layers: list[str]) -> None:
    _show(axes, torch.cat(pictures.unbind(), 2))
    axes.images[0].set_extent((-0.5, len(layers) - 0.5, 0, 1 / images.aspect(pictures)))
    canvas.layer_axis(axes, layers)


def _show(axes: Axes, picture: Tensor) -> None:
    axes.imshow(images.to_image(picture).convert("RGB"), interpolation="nearest")
    _clear(axes)


def _write(axes: Axes, lines: list[str]) -> None:
    axes.text(
        0, 0.98, "\n".join(lines), va="top", linespacing=1.4, transform=axes.transAxes, parse_math=False
    )
    _clear(axes)


def _clear(axes: Axes) -> None:
    axes.set_anchor("NW")
    axes.set(xticks=[], yticks=[], frame_on=False)
