"""Selectivity among natural stimuli (Paiton et al. 2020, Figure 5)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.response.control import Control
from advgeom.response.invariance import Invariance
from advgeom.response.open_response import OpenResponse
from advgeom.runtime.runner import Job
from advgeom.threat.norms import unit_length

STRONGEST = 4  # stimuli that are recorded for each neuron, as many as the report shows
Population = Callable[[Tensor], Tensor]  # flat stimuli -> (n, neurons) responses


@dataclass(frozen=True, kw_only=True)
class NaturalExperiment:
    """Counts the stimuli that excite each neuron, a linear neuron of the same weights, and its controls.

    A table of all responses may not fit in memory. So a first pass finds the maxima and marks the stimuli
    that exceed the threshold as it stands so far, and a second pass shows only those again.

    Attributes
    ----------
    response, units
        The neurons.
    weights
        Each neuron's preferred stimulus, flat and of length one.
    invariance
        Angles are taken to the nearest sign and phase of the preferred stimulus that a neuron accepts.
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
    invariance: Invariance
    masks: Tensor
    stimuli: Tensor
    centre: Tensor
    share: float

    def run(self, control: Control) -> tuple[dict[str, Tensor], Control, Control]:
        """Return the fields of a `Selectivity` on natural stimuli, and both matched controls."""
        job = Job(
            title="Selecting stimuli",
            parts=[None],
            compute=lambda _: self._measure(self._neurons),
            key=self._key,
            replay=lambda _, fields: self.response.values(
                self.stimuli[fields["strongest"][:, 0]], self.units
            ),
        )
        (own,) = self.response.runner.map(job)
        control = control.matched(self.response, self.stimuli, own["active"])
        plain = control.rectified().matched(self.response, self.stimuli, own["active"])
        plain = replace(plain, shift=plain.shift.clamp_min(0))  # a lower threshold would only add a constant
        linear = self._measure(lambda x: (x - self.centre) @ self.weights.T)
        pointwise = self._measure(control)
        fields = own | {
            "active": own["active"] / len(self.stimuli),
            "linear_selected": linear["selected"],
            "linear_angle": linear["angle"],
            "control_active": pointwise["active"] / len(self.stimuli),
            "control_selected": pointwise["selected"],
            "control_angle": pointwise["angle"],
            "threshold_selected": self._measure(plain)["selected"],
        }
        return fields, control, plain

    def _key(self) -> tuple[Any, ...]:
        data = self.units, self.weights, *self.invariance, self.masks, self.stimuli, self.centre
        return self.response.fingerprint, data, self.share

    def _neurons(self, x: Tensor) -> Tensor:
        values = self.response(x)[:, self.units]
        if not values.isfinite().all():
            raise AdvgeomError("The response to some stimuli is NaN or infinite. Drop them, or rescale them.")
        return values

    def _measure(self, population: Population) -> dict[str, Tensor]:
        """Make the first pass, and then count the stimuli that it has marked."""
        n, device = len(self.units), self.weights.device
        top_values = self.weights.new_empty(0, n)
        top_rows = torch.empty(0, n, dtype=torch.long, device=device)
        active = torch.zeros(n, dtype=torch.long)
        marked = torch.zeros(len(self.stimuli), dtype=torch.bool)
        with progress("Showing natural stimuli", len(self.stimuli)) as advance:
            for rows in self.response.slices(len(self.stimuli)):
                values = population(self.response.flatten(self.stimuli[rows]))
                contenders = torch.cat([top_values, values])
                top_values, order = contenders.topk(min(STRONGEST, len(contenders)), dim=0)
                new_rows = rows.start + torch.arange(len(values), device=device)
                top_rows = torch.cat([top_rows, new_rows[:, None].expand(-1, n)]).gather(0, order)
                marked[rows] = (values > self.share * top_values[0]).any(1).cpu()
                active += (values != 0).sum(0).cpu()
                advance(len(values))
        selected, angle = self._count_selected(population, top_values[0], marked.nonzero()[:, 0])
        return {"selected": selected, "angle": angle, "active": active, "strongest": top_rows.T.cpu()}

    def _count_selected(
        self, population: Population, peaks: Tensor, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return how many stimuli each neuron selects, and their mean angle to its masked weights."""
        counts = torch.zeros(len(peaks), dtype=torch.long)
        angle_sums = torch.zeros(len(peaks), dtype=torch.float64)
        first, second = unit_length(self.weights * self.masks), self.invariance.quadrature * self.masks
        second = unit_length(second - first * (first * second).sum(1, keepdim=True))
        for rows in self.response.slices(len(candidates)):
            x = self.response.flatten(self.stimuli[candidates[rows]])
            selected = (population(x) > self.share * peaks) & (peaks > 0)
            centred = x - self.centre
            along = centred @ first.T
            along = along.hypot(centred @ second.T).where(self.invariance.sign, along)
            cosines = (along / (centred.square() @ self.masks.T).sqrt()).nan_to_num(0).clamp(-1, 1)
            counts += selected.sum(0).cpu()
            angle_sums += (cosines.acos().rad2deg() * selected).sum(0).cpu()
        return counts, (angle_sums / counts).where(first.any(1).cpu(), math.nan)
