"""Finding the stimulus that a neuron prefers, where it has no weights to read it from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.validation import as_tensor, require_count, require_positive
from advgeom.models.borrowing import Model
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.runtime.runner import Job
from advgeom.threat.norms import unit_length

MAX_EXAMPLE_STARTS = 1024  # examples that are tried as starts; each costs two forward passes
NOISE_STARTS = 64  # random starts, for neurons that none of the examples excites
FIRST_ANGLE = 0.8  # radians of the first step, so that a few steps can cross the sphere
LAST_ANGLE = 0.01  # radians of the last step, which sets the accuracy of the result
MOMENTUM = 0.5  # the share of earlier gradients in a step, which carries the ascent along kinks


def preferred_stimuli(
    response: Model,
    units: Any,
    like: Any,
    scale: float = 1.0,
    *,
    centre: Any = None,
    steps: int = 100,
    batch_size: int | None = None,
    seed: int = 0,
) -> Any:
    """Find the direction u of length one that maximises each neuron's response to centre + scale * u.

    Each neuron starts from the best among the directions of the examples, of noise, and of the opposites
    of both. It then climbs its gradient along the sphere, with momentum and in shrinking steps.

    Parameters
    ----------
    response, batch_size
        As for `curvature`. A missing gradient is replaced by finite differences.
    units
        The neurons' indices.
    like
        Example stimuli, as (n, ...).
    scale
        The radius of the sphere.
    centre
        One stimulus at the centre of the sphere. The default is the origin.
    steps
        The steps of the ascent.
    seed
        Decides the starts.

    Returns
    -------
    Tensor or ndarray
        A local maximum for each neuron, as (units, ...), or zeros for one that never responds. It is an
        array if the function is given arrays.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, or the function fails on the stimuli.

    Examples
    --------
    >>> found = preferred_stimuli(lambda s: s @ torch.tensor([3.0, 4.0]), [0], torch.ones(1, 2))
    >>> [round(value, 2) for value in found[0].tolist()]
    [0.6, 0.8]
    """
    require_positive("scale", scale)
    require_count("steps", steps, 0)
    with open_response(response, like, "like", batch_size, seed) as (opened, examples):
        if as_tensor(units, "units").ndim != 1:
            raise AdvgeomError("units must list the neurons' indices. For one neuron pass [index].")
        chosen = opened.as_units(units, len(units))
        sphere = _Sphere(opened.as_centres(centre, 1), scale)
        examples = examples[torch.randperm(len(examples))[:MAX_EXAMPLE_STARTS]]
        offsets = opened.flatten(examples) - sphere.centre
        noise = torch.randn(NOISE_STARTS, offsets.shape[1]).to(offsets)
        starts = unit_length(torch.cat([offsets, noise]))
        starts = starts[starts.any(1)]
        largest_radius = float(offsets.norm(dim=1).max()) if len(offsets) else 0
        found = _search(opened, chosen, sphere, torch.cat([starts, -starts]), largest_radius, steps)
    return opened.as_given(found.reshape(len(chosen), *opened.shape))


@dataclass(frozen=True)
class _Sphere:
    """The stimuli among which a preferred one is sought."""

    centre: Tensor
    radius: float

    def at(self, directions: Tensor) -> Tensor:
        return self.centre + self.radius * directions


def _search(
    response: OpenResponse, units: Tensor, sphere: _Sphere, starts: Tensor, largest_radius: float, steps: int
) -> Tensor:
    """Climb from each neuron's best start.

    A neuron that no start excites begins from what it prefers on a sphere twice as large, up to
    `largest_radius`.
    """
    tried = torch.cat([response(sphere.at(starts[rows]))[:, units] for rows in response.slices(len(starts))])
    highest, best_start = tried.nan_to_num(-torch.inf).max(0)
    silent = highest == tried.amin(0)
    directions = starts[best_start]
    directions[silent] = 0
    if silent.any() and sphere.radius < largest_radius:
        larger = replace(sphere, radius=2 * sphere.radius)
        directions[silent] = _search(
            response, units[silent.cpu()], larger, starts, largest_radius, steps // 2
        )

    job = Job(
        title="Finding preferred stimuli",
        parts=response.slices(len(units)),
        compute=lambda rows: _climb(response, units[rows], sphere, directions[rows], steps).cpu(),
        key=lambda: (response.fingerprint, units, sphere.centre, sphere.radius, directions, steps),
        replay=lambda rows, found: response.values(sphere.at(found.to(directions)), units[rows]),
    )
    parts = list(response.runner.map(job))
    return torch.cat(parts).to(directions) if parts else directions


def _climb(response: OpenResponse, units: Tensor, sphere: _Sphere, direction: Tensor, steps: int) -> Tensor:
    """Run gradient ascent along the sphere, and return the best direction that each neuron has met."""
    best = direction
    highest = response.values(sphere.at(direction), units).nan_to_num(-torch.inf)
    heading = torch.zeros_like(direction)
    with progress("Climbing", steps) as advance:
        for angle in np.geomspace(FIRST_ANGLE, LAST_ANGLE, steps):
            uphill = unit_length(response.gradients(sphere.at(direction), units))
            direction = direction.where(
                uphill.any(1, keepdim=True), best
            )  # go back if the neuron fell silent
            heading = MOMENTUM * heading + uphill
            tangent = heading - direction * (heading * direction).sum(1, keepdim=True)
            direction = unit_length(direction + float(angle) * unit_length(tangent))
            values = response.values(sphere.at(direction), units)
            best = direction.where((values > highest)[:, None], best)
            highest = values.fmax(highest)
            advance(1)
    # A pointwise neuron's gradient is exactly its preferred stimulus, which the steps only come near.
    uphill = unit_length(response.gradients(sphere.at(best), units))
    better = uphill.any(1) & (response.values(sphere.at(uphill), units) >= highest)
    return uphill.where(better[:, None], best) if steps else best
