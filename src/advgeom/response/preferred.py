"""Finding the stimulus that a neuron prefers, where it has no weights to read it from."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.validation import as_tensor, require_count, require_positive
from advgeom.models.borrowing import Model
from advgeom.response.probe import Probe, probing
from advgeom.threat.norms import unit_length

NOISE_STARTS = 64
MAX_STARTS = 1024
FIRST_ANGLE, LAST_ANGLE = 0.8, 0.01  # of a step, in radians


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
    """For each unit, the direction u of length one that maximises its response to centre + scale * u.

    `like` holds example stimuli, (n, ...), and `centre` is one stimulus. Each unit starts from the best
    of their directions, of noise, and of the opposites of both, then climbs its gradient along the sphere.
    The result, (units, ...), is a local maximum, and an array if `like` is one. A unit that never responds
    gets zeros.
    """
    require_positive("scale", scale)
    require_count("steps", steps, 0)
    with probing(response, like, "like", batch_size, seed) as (probe, examples):
        if as_tensor(units, "units").ndim != 1:
            raise AdvgeomError("units must list the neurons' indices. For one neuron pass [index].")
        chosen, origin = probe.units(units, len(units)), probe.centres(centre, 1)
        examples = probe.flat(examples[torch.randperm(len(examples))[:MAX_STARTS]]) - origin
        starts = unit_length(torch.cat([examples, torch.randn(NOISE_STARTS, origin.shape[1]).to(origin)]))
        starts = starts[starts.any(1)]
        longest = float(examples.norm(dim=1).max()) if len(examples) else 0
        found = _search(probe, chosen, origin, scale, torch.cat([starts, -starts]), longest, steps)
    found = found.reshape(len(chosen), *probe.shape)
    return found.cpu().numpy() if probe.arrays else found


def _search(
    probe: Probe, units: Tensor, origin: Tensor, scale: float, starts: Tensor, longest: float, steps: int
) -> Tensor:
    """A unit that no start excites begins from its preference on a larger sphere, up to the `longest`."""
    seen = torch.cat([probe(origin + scale * starts[rows])[:, units] for rows in probe.batches(len(starts))])
    top, start = seen.nan_to_num(-torch.inf).max(0)
    here, silent = starts[start], top == seen.amin(0)
    here[silent] = 0
    if silent.any() and scale < longest:
        here[silent] = _search(probe, units[silent.cpu()], origin, 2 * scale, starts, longest, steps // 2)
    climb = lambda rows: _climb(probe, units[rows], origin, scale, here[rows], steps).cpu()  # noqa: E731
    groups = list(probe.batches(len(units)))
    found = probe.chunks(climb, groups, units, origin, scale, here, steps, title="Finding preferred stimuli")
    return torch.cat(found).to(here) if found else here


def _climb(probe: Probe, units: Tensor, origin: Tensor, scale: float, here: Tensor, steps: int) -> Tensor:
    """The best point of an ascent. Gradients are averaged over steps, which carries it along kinks."""
    best, top = here, probe.values(origin + scale * here, units).nan_to_num(-torch.inf)
    heading = torch.zeros_like(here)
    with progress("Climbing", steps) as advance:
        for angle in np.geomspace(FIRST_ANGLE, LAST_ANGLE, steps):
            slope = unit_length(probe.gradients(origin + scale * here, units))
            here = here.where(slope.any(1, keepdim=True), best)  # it stepped into silence
            heading = heading / 2 + slope
            tangent = heading - here * (heading * here).sum(1, keepdim=True)
            here = unit_length(here + float(angle) * unit_length(tangent))
            values = probe.values(origin + scale * here, units)
            best, top = here.where((values > top)[:, None], best), values.fmax(top)
            advance(1)
    return best
