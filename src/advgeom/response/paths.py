"""Attacks as paths across a neuron's contours (Paiton et al. 2020, Figure 6)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import RowResult
from advgeom.core.validation import as_tensor
from advgeom.models.borrowing import Model
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.response.planes import axes, curvature
from advgeom.response.results import Curvature, finite_median
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FARTHEST_COORDINATE = 1.8  # of any path under the default scale, which leaves a margin to the map's edge at 2


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AttackPaths(RowResult):
    """Paths laid over a neuron's contours, with one row per path and its plane.

    Angles are in degrees: 90 climbs straight across the contours, 0 runs along them, and -90 descends.
    A step's angle is NaN where the path stands still or the response has no slope.

    Attributes
    ----------
    planes
        The planes, with their maps.
    coordinates
        Each iterate's projection into its plane, as (paths, iterates, 2) in plane units.
    responses
        The neuron's response to each iterate itself.
    contour_angle
        The angle between each projected step and the plane's contour at that place.
    surface_angle
        The angle between each whole step and the iso-response surface at its iterate.
    """

    planes: Curvature
    coordinates: Tensor
    responses: Tensor
    contour_angle: Tensor
    surface_angle: Tensor

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Select some paths, together with their planes."""
        return replace(super().__getitem__(index), planes=self.planes[index])

    def plot(self, **options: Any) -> "Figure":
        """Draw the first few paths over their maps."""
        from advgeom.response.figures import plot_paths

        return plot_paths(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`: one record per path and step, at the step's beginning."""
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
        """Return the counts, and the median angles over all steps."""
        return {
            "paths": len(self.responses),
            "steps": self.contour_angle.shape[1],
            "median_contour_angle": finite_median(self.contour_angle),
            "median_surface_angle": finite_median(self.surface_angle),
        }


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
    """Lay the paths of any attack over a neuron's contours, and measure the angles at which they cross.

    The angle of a step s to a surface with the gradient g is asin(s . g / (|s| |g|)).

    Parameters
    ----------
    response, units, preferred, other, centre, points, batch_size, seed
        The planes, as for `curvature`.
    paths
        The iterates of one path per plane, as (planes, iterates, ...).
    scale
        The length of a plane's unit. By default the maps just hold every path.

    Returns
    -------
    AttackPaths
        One row per path.

    Raises
    ------
    AdvgeomError
        As for `curvature`, or if there is not one path of at least two iterates for each plane.
    """
    with open_response(response, preferred, "preferred", batch_size, seed) as (opened, first):
        iterates = _as_paths(opened, paths, len(first))
        chosen = opened.as_units(units, len(first))
        centres = opened.as_centres(centre, len(first))[:, None]
        frames = axes(first, opened.as_stimuli(other, "other", len(first)), opened.device).to(iterates)
        coordinates = (iterates - centres) @ frames.mT
        if scale is None:
            scale = float(coordinates.abs().max()) / FARTHEST_COORDINATE or 1.0
        unit_per_iterate = chosen.repeat_interleave(iterates.shape[1])

        def gradients_at_steps(stimuli: Tensor) -> Tensor:
            return opened.gradients(stimuli.flatten(0, 1), unit_per_iterate).reshape(stimuli.shape)[:, :-1]

        responses = opened.values(iterates.flatten(0, 1), unit_per_iterate).reshape(len(first), -1)
        gradients_in_plane = gradients_at_steps(centres + coordinates @ frames) @ frames.mT
        planes = curvature(
            opened,
            chosen,
            first,
            other,
            scale,
            centre=centre,
            mirror=False,
            outermost=True,
            points=points,
            maps=True,
            seed=seed,
        )
        return AttackPaths(
            planes=planes,
            coordinates=coordinates.cpu() / scale,
            responses=responses.cpu(),
            contour_angle=_angle_to_surface(coordinates.diff(dim=1), gradients_in_plane),
            surface_angle=_angle_to_surface(iterates.diff(dim=1), gradients_at_steps(iterates)),
            settings={"scale": scale, "seed": seed},
        )


def _as_paths(response: OpenResponse, value: Any, planes: int) -> Tensor:
    """Check the user's paths, and return them as (planes, iterates, features)."""
    paths = as_tensor(value, "paths")
    if paths.shape[:1] != (planes,) or paths.shape[2:] != response.shape or not planes or paths.shape[1] < 2:
        raise AdvgeomError(
            f"paths has shape {tuple(paths.shape)}, but needs (planes, iterates, ...) with {planes} planes, "
            f"at least two iterates, and stimuli of shape {tuple(response.shape)}."
        )
    return response.flatten(response.as_stimuli(paths.flatten(0, 1), "paths")).unflatten(0, (planes, -1))


def _angle_to_surface(steps: Tensor, normals: Tensor) -> Tensor:
    """Return the angle in degrees by which each step rises out of the surface with that normal."""
    steps, normals = (unit_length(vectors.cpu().double()) for vectors in (steps, normals))
    degrees = (steps * normals).sum(-1).clamp(-1, 1).asin().rad2deg()
    return degrees.where(steps.any(-1) & normals.any(-1), math.nan)
