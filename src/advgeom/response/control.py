"""The pointwise neuron that each measured neuron is held against.

A threshold alone makes a neuron sharply tuned and selective. So each neuron f gets a control that sees
nothing but the drive a = w . (x - centre) along the preferred stimulus w. The control responds to a drive as
the neuron does along that axis, g(a) = f(centre + a w), and its threshold is then moved until both are
active for the same share of real inputs. Every pointwise neuron is therefore its own control.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from advgeom.response.open_response import OpenResponse

FIRST_KNOTS = 41  # at which g is measured; they crowd near zero, where the tails of a tuning curve lie
REFINEMENTS = 10  # rounds of halving the intervals that bend most, which place a kink to 1/1000 of one
NEW_KNOTS = 6  # in each round, enough for the two thresholds of a signed code and a curve beyond them
FAINT = 1e-4  # of the largest response: errors count relative to the response, down to this size
OVERSHOOT = 1.05  # of the largest drive, so that no stimulus falls on the last knot
NEURONS_AT_ONCE = 64  # whose drives by all real inputs are in memory together


@dataclass(frozen=True, kw_only=True)
class Control:
    """One pointwise neuron for each measured one.

    Attributes
    ----------
    weights, centre
        The flat preferred stimuli of length one, and the blank from which drives are measured.
    knots, values
        Rising drives and the responses g to them, as (neurons, knots) on the CPU.
    shift
        How far each threshold is raised.
    """

    weights: Tensor
    centre: Tensor
    knots: Tensor
    values: Tensor
    shift: Tensor

    @classmethod
    def measure(
        cls, response: OpenResponse, units: Tensor, weights: Tensor, centre: Tensor, reach: Tensor
    ) -> Self:
        """Tabulate each neuron's response along its preferred stimulus, for drives within `reach` of zero."""

        def along_axes(drives: Tensor) -> Tensor:
            rows = torch.arange(len(drives)).repeat_interleave(drives.shape[1])
            flat = drives.reshape(-1, 1).to(weights)
            values = torch.empty(len(rows), dtype=drives.dtype)
            for part in response.slices(len(rows)):
                stimuli = centre + flat[part] * weights[rows[part]]
                values[part] = response.values(stimuli, units[rows[part]]).cpu()
            return values.reshape(drives.shape).nan_to_num(0, 0, 0)

        knots = OVERSHOOT * reach.where(reach > 0, 1)[:, None] * torch.linspace(-1, 1, FIRST_KNOTS) ** 3
        values = along_axes(knots)
        for _ in range(REFINEMENTS):
            added = _roughest_midpoints(knots, values)
            knots, order = torch.cat([knots, added], 1).sort(1)
            values = torch.cat([values, along_axes(added)], 1).gather(1, order)
        return cls(weights=weights, centre=centre, knots=knots, values=values, shift=torch.zeros_like(reach))

    def matched(self, response: OpenResponse, stimuli: Tensor, active: Tensor) -> Self:
        """Move each threshold as little as possible, so that `active` of the stimuli give a response."""
        shift = self.shift.clone()
        for rows, drives in drives_by_neuron(response, self.weights, self.centre, stimuli):
            depth, _ = self._depth(rows, drives)
            depth[(depth > 0) & (self._interpolate(rows, drives) == 0)] = -math.inf  # a second silent stretch
            ends = depth.new_full((len(depth), 1), math.inf)
            ranked = torch.cat([ends, depth.sort(1, descending=True).values, -ends], 1)
            last_active, first_silent = (ranked.gather(1, active[rows, None] + step)[:, 0] for step in (0, 1))
            shift[rows] = shift[rows].clamp(first_silent, last_active).nan_to_num(0, 0, 0)
        return replace(self, shift=shift)

    def rectified(self) -> Self:
        """Return plain neurons max(a, 0) on the same preferred stimuli."""
        return replace(self, values=self.knots.relu(), shift=torch.zeros_like(self.shift))

    def __call__(self, stimuli: Tensor) -> Tensor:
        """Return the (n, neurons) responses to flat stimuli."""
        drives = (self.weights @ (stimuli - self.centre).T).cpu()
        return self._respond(slice(None), drives).T.to(stimuli)

    def paired(self, stimuli: Tensor, rows: Tensor) -> Tensor:
        """Return the response of control rows[i] to the flat stimuli[i]."""
        drives = ((stimuli - self.centre) * self.weights[rows]).sum(1, keepdim=True).cpu()
        return self._respond(rows, drives)[:, 0]

    def _respond(self, rows: slice | Tensor, drives: Tensor) -> Tensor:
        depth, side = self._depth(rows, drives)
        shift = self.shift[rows, None]
        return self._interpolate(rows, drives - side * shift).where(depth >= shift, 0)

    def _depth(self, rows: slice | Tensor, drives: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far each drive lies beyond the stretch where g is weakest, and on which side of it.

        A rectified neuron is silent on one side of its threshold, and a signed code between two.
        """
        knots, sizes = self.knots[rows], self.values[rows].abs()
        least, first = sizes.min(1, keepdim=True)
        later = (sizes > least) & (torch.arange(knots.shape[1]) > first)
        last = (later.byte().argmax(1, keepdim=True) - 1).clamp_min(0)
        low = knots.gather(1, first).where(first > 0, -math.inf)
        high = knots.gather(1, last).where(later.any(1, keepdim=True), math.inf)
        constant = low.isinf() & high.isinf()
        above, below = drives - high, low - drives
        return above.maximum(below).where(~constant, 0), torch.where(above >= below, 1, -1)

    def _interpolate(self, rows: slice | Tensor, drives: Tensor) -> Tensor:
        """Evaluate g, which is continued in a straight line beyond its knots."""
        knots, values = self.knots[rows], self.values[rows]
        left = (torch.searchsorted(knots, drives.contiguous()) - 1).clamp(0, knots.shape[1] - 2)
        return values.gather(1, left) + _slopes(knots, values).gather(1, left) * (
            drives - knots.gather(1, left)
        )


def drives_by_neuron(
    response: OpenResponse, weights: Tensor, centre: Tensor, stimuli: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Yield a few neurons at a time, with their (neurons, stimuli) drives on the CPU."""
    for start in range(0, len(weights), NEURONS_AT_ONCE):
        rows = slice(start, start + NEURONS_AT_ONCE)
        batches = (response.flatten(stimuli[part]) - centre for part in response.slices(len(stimuli)))
        yield rows, torch.cat([(weights[rows] @ batch.T).cpu() for batch in batches], 1)


def _slopes(knots: Tensor, values: Tensor) -> Tensor:
    return (values.diff() / knots.diff()).nan_to_num(0, 0, 0)


def _roughest_midpoints(knots: Tensor, values: Tensor) -> Tensor:
    """Return the middles of the intervals that hold a threshold, or in which g is least like a line."""
    bends = torch.nn.functional.pad(_slopes(knots, values).diff().abs(), (1, 1))
    sizes = values.abs()
    error = knots.diff() * (bends[:, 1:] + bends[:, :-1])
    relative = (error / (sizes[:, 1:] + sizes[:, :-1] + FAINT * sizes.amax(1, keepdim=True))).nan_to_num(0)
    roughest = (
        relative.masked_fill((sizes[:, 1:] == 0) != (sizes[:, :-1] == 0), math.inf).topk(NEW_KNOTS).indices
    )
    return (knots.gather(1, roughest) + knots.gather(1, roughest + 1)) / 2
