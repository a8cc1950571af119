"""Selectivity among natural stimuli (Paiton et al. 2020, Figure 5)."""

import math

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.response.probe import Probe

STRONGEST = 4


def select(
    probe: Probe, units: Tensor, weights: Tensor, masks: Tensor, stimuli: Tensor, centre: Tensor, share: float
) -> dict[str, Tensor]:
    """Count the stimuli above `share` of each unit's maximum, and average their angles to its weights.

    Angles are taken within `masks`. A linear neuron with the same weights is measured alongside.
    No table of responses is kept: a first pass finds the maxima and marks the stimuli that passed
    the threshold so far, and a second pass shows only those again.
    """
    n = len(units)

    def respond(rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        x = probe.flat(stimuli[rows])
        centred = x - centre
        values = probe(x)[:, units]
        if not values.isfinite().all():
            raise AdvgeomError("The response to some stimuli is NaN or infinite. Drop them, or rescale them.")
        return torch.cat([values, centred @ weights.T], 1), centred

    peak = weights.new_full((2 * n,), -math.inf)
    best, strongest = weights.new_empty(0, n), torch.empty(0, n, dtype=torch.long, device=weights.device)
    marked = torch.zeros(len(stimuli), dtype=torch.bool)
    with progress("Showing natural stimuli", len(stimuli)) as advance:
        for rows in probe.batches(len(stimuli)):
            values, _ = respond(rows)
            peak = torch.maximum(peak, values.amax(0))
            marked[rows] = (values > share * peak).any(1).cpu()
            indices = torch.arange(len(values), device=values.device)[:, None].expand(-1, n) + rows.start
            best, order = torch.cat([best, values[:, :n]]).topk(
                min(STRONGEST, len(best) + len(values)), dim=0
            )
            strongest = torch.cat([strongest, indices]).gather(0, order)
            advance(len(values))

    counts, angles = torch.zeros(2, 2 * n, dtype=torch.float64)
    inside, again = weights * masks, marked.nonzero()[:, 0]
    for rows in probe.batches(len(again)):
        values, centred = respond(again[rows])
        selected = (values > share * peak) & (peak > 0)
        lengths = (centred.square() @ masks.T).sqrt() * inside.norm(dim=1)
        degrees = (centred @ inside.T / lengths).nan_to_num(0).clamp(-1, 1).acos().rad2deg()
        counts += selected.sum(0).cpu()
        angles += (degrees.repeat(1, 2) * selected).sum(0).cpu()
    angles = (angles / counts).where(inside.any(1).repeat(2).cpu(), math.nan)
    return {
        "selected": counts[:n].long(),
        "angle": angles[:n],
        "linear_selected": counts[n:].long(),
        "linear_angle": angles[n:],
        "strongest": strongest.T.cpu(),
    }
