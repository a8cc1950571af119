"""Attacks as paths across a neuron's contours (Paiton et al. 2020, Figure 6)."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.core.validation import (
    Bounds,
    as_box,
    as_inputs,
    as_labels,
    as_tensor,
    require_count,
    require_positive,
)
from advgeom.models.borrowing import Model
from advgeom.models.classifier import open_classifier
from advgeom.models.outputs import Selector
from advgeom.response.planes import axes, curvature
from advgeom.response.probe import Probe, probing
from advgeom.response.results import Curvature, finite_median
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PATH_VALUES = 1 << 28


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AttackPaths(Result):
    """One path in each plane. Angles are in degrees: 90 climbs straight across, 0 runs along, -90 descends.

    A step's angle is NaN where the path stands still or the response has no slope.
    """

    planes: Curvature  # with their maps
    coordinates: Tensor  # (p, t, 2): each iterate's projection, in plane units
    responses: Tensor  # (p, t): the neuron's response to the iterate itself
    contour_angle: Tensor  # (p, t - 1): from the projected step to the plane's contour at that place
    surface_angle: Tensor  # (p, t - 1): from the whole step to the iso-response surface at the iterate

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.response.figures import plot_paths

        return plot_paths(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """One record per path and step, at the point where the step begins."""
        paths, steps = self.contour_angle.shape
        return {
            "path": torch.arange(paths).repeat_interleave(steps),
            "unit": self.planes.units.repeat_interleave(steps),
            "step": torch.arange(steps).repeat(paths),
            "x": self.coordinates[:, :-1, 0].flatten(),
            "y": self.coordinates[:, :-1, 1].flatten(),
            "response": self.responses[:, :-1].flatten(),
            "contour_angle": self.contour_angle.flatten(),
            "surface_angle": self.surface_angle.flatten(),
        }

    def summary(self) -> dict[str, Any]:
        return {
            "paths": len(self.responses),
            "steps": self.contour_angle.shape[1],
            "median_contour_angle": finite_median(self.contour_angle),
            "median_surface_angle": finite_median(self.surface_angle),
        }


def neuron_attack(
    response: Model,
    units: Any,
    start: Any,
    *,
    step_size: float,
    steps: int = 50,
    budget: float | None = None,
    bounds: Bounds = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Any:
    """(p, steps + 1, ...): the iterates of gradient ascent on neuron units[i] from start[i].

    The paper's attack on one neuron, within an Linf `budget` if one is given. Each step has L2 length
    `step_size` rather than the gradient's own, which changes the speed along the path and not its course.
    """
    if budget is not None:
        require_positive("budget", budget, or_zero=True)
    with probing(response, start, "start", batch_size, seed) as (probe, x):
        chosen, path = probe.units(units, len(x)), _path(probe.flat(x), steps, step_size)
        lower, upper = (probe.flat(side[None]) for side in as_box(bounds, x))
        if budget is not None:
            lower, upper = lower.maximum(path[:, 0] - budget), upper.minimum(path[:, 0] + budget)
        for step in range(steps):
            uphill = unit_length(probe.gradients(path[:, step], chosen))
            path[:, step + 1] = (path[:, step] + step_size * uphill).clamp(lower, upper)
    path = path.reshape(len(x), steps + 1, *probe.shape)
    return path.cpu().numpy() if probe.arrays else path


def classifier_attack(
    model: Model,
    x: Any,
    target: Any,
    *,
    step_size: float = 0.005,
    steps: int = 200,
    confidence: float = 0.9,
    bounds: Bounds = (0, 1),
    output: Selector = None,
    batch_size: int | None = None,
) -> Tensor:
    """(n, steps + 1, ...): the iterates of x <- clip(x + step_size * sign(grad log p(target | x))).

    The paper's attack on a classifier, kept step by step. A path stands still once p reaches `confidence`.
    To measure robustness use `attack`, which confirms its results.
    """
    require_positive("confidence", confidence)
    x = as_inputs(x)
    lower, upper = as_box(bounds, x)
    with open_classifier(model, x, output=output, batch_size=batch_size) as net:
        targets = as_labels(target, len(x), net.classes, "target").to(x.device)
        probe = Probe(lambda batch: net(batch).log_softmax(1), x, False, net.batch_size)
        path = _path(x.flatten(1), steps, step_size)
        for step in range(steps):
            here = path[:, step + 1] = path[:, step]
            going = (probe.values(here, targets) < math.log(confidence)).nonzero()[:, 0]
            moved = here[going] + step_size * probe.gradients(here[going], targets[going]).sign()
            path[going, step + 1] = moved.clamp(lower.flatten(), upper.flatten())
    return path.reshape(len(x), steps + 1, *x.shape[1:])


def project_paths(
    response: Model,
    units: Any,
    preferred: Any,
    other: Any,
    paths: Any,
    scale: float | None = None,
    *,
    centre: Any = None,
    points: int = 40,
    batch_size: int | None = None,
    seed: int = 0,
) -> AttackPaths:
    """Lay (p, t, ...) `paths` from any attack over the planes that `curvature` makes of the other arguments.

    The default `scale` makes the maps just hold every path.
    """
    with probing(response, preferred, "preferred", batch_size, seed) as (probe, first):
        n, walk = len(first), as_tensor(paths, "paths")
        if walk.shape[:1] != (n,) or walk.shape[2:] != probe.shape or not n or walk.shape[1] < 2:
            raise AdvgeomError(
                f"paths has shape {tuple(walk.shape)}, but needs (planes, iterates, ...) with {n} planes, "
                f"at least two iterates, and stimuli of shape {tuple(probe.shape)}."
            )
        walk = probe.flat(probe.stimuli(walk.flatten(0, 1), "paths")).unflatten(0, (n, -1))
        chosen, centres = probe.units(units, n), probe.centres(centre, n)[:, None]
        frames = axes(first, probe.stimuli(other, "other", n)).to(walk)
        coordinates = (walk - centres) @ frames.mT
        if scale is None:
            scale = float(coordinates.abs().max()) / 1.8 or 1.0
        each = chosen.repeat_interleave(walk.shape[1])
        responses = probe.values(walk.flatten(0, 1), each).reshape(n, -1)
        slopes, shadow_slopes = (
            probe.gradients(at.flatten(0, 1), each).reshape(walk.shape)[:, :-1]
            for at in (walk, centres + coordinates @ frames)
        )
    running: dict[str, Any] = {
        "centre": centre,
        "points": points,
        "outermost": True,
        "batch_size": batch_size,
        "seed": seed,
    }
    return AttackPaths(
        planes=curvature(response, units, preferred, other, scale, mirror=False, maps=True, **running),
        coordinates=coordinates.cpu() / scale,
        responses=responses.cpu(),
        contour_angle=_elevation(coordinates.diff(dim=1), shadow_slopes @ frames.mT),
        surface_angle=_elevation(walk.diff(dim=1), slopes),
        settings={"scale": scale, "seed": seed},
    )


def _path(start: Tensor, steps: int, step_size: float) -> Tensor:
    require_count("steps", steps)
    require_positive("step_size", step_size)
    if (steps + 1) * start.numel() > MAX_PATH_VALUES:
        raise AdvgeomError(f"{len(start)} paths of {steps} steps take over 1 GB. Ask for fewer of either.")
    return start[:, None].repeat(1, steps + 1, 1)


def _elevation(steps: Tensor, normals: Tensor) -> Tensor:
    """The angle in degrees by which each step rises out of the surface with that normal."""
    steps, normals = unit_length(steps.double()), unit_length(normals.double())
    degrees = (steps * normals).sum(-1).clamp(-1, 1).asin().rad2deg()
    return degrees.where(steps.any(-1) & normals.any(-1), math.nan).cpu()
