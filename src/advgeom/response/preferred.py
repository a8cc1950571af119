"""Finding the stimulus that a neuron prefers, where it has no weights to read it from."""

from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.inputs import as_tensor, require_count, require_positive
from advgeom.core.model import Model
from advgeom.core.progress import progress
from advgeom.response.probe import Probe, probing, unit_length

NOISE_STARTS = 64
MAX_STARTS = 1024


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
    The step grows after a gain and shrinks after a loss, so the response never falls. The result is a
    local maximum: (units, ...), an array if `like` is one. A unit that never responds gets zeros.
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
        starts = torch.cat([starts, -starts])
        seen = torch.cat(
            [probe(origin + scale * starts[rows])[:, chosen] for rows in probe.batches(len(starts))]
        )
        best, start = seen.nan_to_num(-torch.inf).max(0)
        found = _climb(probe, chosen.to(best.device), origin, scale, starts[start], best, steps)
        found[best == seen.amin(0)] = 0
    found = found.reshape(len(chosen), *probe.shape)
    return found.cpu().numpy() if probe.arrays else found


def _climb(
    probe: Probe, units: Tensor, origin: Tensor, scale: float, here: Tensor, best: Tensor, steps: int
) -> Tensor:
    """Raises `best` in place. Gradients are averaged over steps, which carries the ascent along kinks."""
    angle, heading, trial = torch.full_like(best, 0.5), torch.zeros_like(here), here
    with progress("Finding preferred stimuli", steps) as advance:
        for _ in range(steps):
            heading = heading / 2 + unit_length(probe.gradients(origin + scale * trial, units))
            tangent = heading - here * (heading * here).sum(1, keepdim=True)
            trial = unit_length(here + angle[:, None] * unit_length(tangent))
            values = probe.values(origin + scale * trial, units)
            gained = values > best
            here, best[:] = trial.where(gained[:, None], here), values.where(gained, best)
            angle = (angle * torch.where(gained, 1.2, 0.7)).clamp(max=1)
            advance(1)
    return here
