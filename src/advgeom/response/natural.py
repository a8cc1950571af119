"""Selectivity among natural stimuli (Paiton et al. 2020, Figure 5)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.response.open_response import OpenResponse
from advgeom.runtime.runner import Job

STRONGEST = 4  # stimuli that are recorded for each neuron, as many as the report shows


@dataclass(frozen=True, kw_only=True)
class NaturalExperiment:
    """Counts the stimuli that excite each neuron, and those that excite a linear neuron of the same weights.

    A table of all responses may not fit in memory. So a first pass finds the maxima and marks the stimuli
    that exceed the threshold as it stands so far, and a second pass shows only those again.

    Attributes
    ----------
    response, units
        The neurons.
    weights
        Each neuron's preferred stimulus, flat and of length one.
    masks
        One for each feature that counts in a neuron's angles, and zero for the others.
    stimuli
        The natural stimuli.
    centre
        The flat stimulus from which the angles and the linear neurons measure.
    share
        A stimulus is selected if it exceeds this share of the neuron's largest response.
    """

    response: OpenResponse
    units: Tensor
    weights: Tensor
    masks: Tensor
    stimuli: Tensor
    centre: Tensor
    share: float

    def run(self) -> dict[str, Tensor]:
        """Return the fields of a `Selectivity` that describe natural stimuli."""
        job = Job(
            title="Selecting stimuli",
            parts=[None],
            compute=lambda _: self._measure(),
            key=self._key,
            replay=lambda _, fields: self.response.values(
                self.stimuli[fields["strongest"][:, 0]], self.units
            ),
        )
        (fields,) = self.response.runner.map(job)
        return fields

    def _key(self) -> tuple[Any, ...]:
        data = self.units, self.weights, self.masks, self.stimuli, self.centre
        return self.response.fingerprint, data, self.share

    def _measure(self) -> dict[str, Tensor]:
        peaks, candidates, strongest = self._find_peaks()
        counts, angles = self._count_selected(peaks, candidates)
        n = len(self.units)
        return {
            "selected": counts[:n],
            "angle": angles[:n],
            "linear_selected": counts[n:],
            "linear_angle": angles[n:],
            "strongest": strongest,
        }

    def _show(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Return the responses of the neurons and then of the linear ones, and the centred stimuli."""
        x = self.response.flatten(self.stimuli[rows])
        values = self.response(x)[:, self.units]
        if not values.isfinite().all():
            raise AdvgeomError("The response to some stimuli is NaN or infinite. Drop them, or rescale them.")
        centred = x - self.centre
        return torch.cat([values, centred @ self.weights.T], 1), centred

    def _find_peaks(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the largest responses, the stimuli that may be selected, and each neuron's strongest."""
        n, device = len(self.units), self.weights.device
        peaks = self.weights.new_full((2 * n,), -math.inf)
        top_values = self.weights.new_empty(0, n)
        top_rows = torch.empty(0, n, dtype=torch.long, device=device)
        marked = torch.zeros(len(self.stimuli), dtype=torch.bool)
        with progress("Showing natural stimuli", len(self.stimuli)) as advance:
            for rows in self.response.slices(len(self.stimuli)):
                values, _ = self._show(rows)
                peaks = torch.maximum(peaks, values.amax(0))
                marked[rows] = (values > self.share * peaks).any(1).cpu()
                contenders = torch.cat([top_values, values[:, :n]])
                top_values, order = contenders.topk(min(STRONGEST, len(contenders)), dim=0)
                new_rows = rows.start + torch.arange(len(values), device=device)
                top_rows = torch.cat([top_rows, new_rows[:, None].expand(-1, n)]).gather(0, order)
                advance(len(values))
        return peaks, marked.nonzero()[:, 0], top_rows.T.cpu()

    def _count_selected(self, peaks: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return how many stimuli each neuron selects, and their mean angle to its masked weights."""
        counts = torch.zeros(len(peaks), dtype=torch.long)
        angle_sums = torch.zeros(len(peaks), dtype=torch.float64)
        masked_weights = self.weights * self.masks
        for rows in self.response.slices(len(candidates)):
            values, centred = self._show(candidates[rows])
            selected = (values > self.share * peaks) & (peaks > 0)
            lengths = (centred.square() @ self.masks.T).sqrt() * masked_weights.norm(dim=1)
            cosines = (centred @ masked_weights.T / lengths).nan_to_num(0).clamp(-1, 1)
            counts += selected.sum(0).cpu()
            angle_sums += (cosines.acos().rad2deg().repeat(1, 2) * selected).sum(0).cpu()
        has_weights = masked_weights.any(1).repeat(2).cpu()
        return counts, (angle_sums / counts).where(has_weights, math.nan)
