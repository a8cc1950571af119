"""The threat model: the one place where perturbations are projected, measured and held to a budget."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.synchronisation import free_to_read, may_have_any
from advgeom.core.validation import Bounds
from advgeom.threat.balls import project_onto_ball
from advgeom.threat.constraints import Constraints
from advgeom.threat.norms import NAMES, size
from advgeom.threat.valid_inputs import ChannelAxis, ValidInputs, find_valid_inputs

ROUNDING_ROOM = 1e-5  # the share of an L1 or L2 budget that is left for rounding when a perturbation is added
SCALED_ROOM = 4  # units in the last place of an Linf budget that are left for rounding under a scale
HALVINGS = 10  # of the search for the largest multiple of a perturbation that fits after rounding


@dataclass(frozen=True, kw_only=True, eq=False)
class ThreatModel(ValidInputs):
    """What an attacker may do to an input, and how the size of that is measured.

    It adds a norm and a budget to `ValidInputs`, which holds the bounds, levels and constraints. Its methods
    work on flat rows, which `flatten` makes of the user's inputs. Build one with `ThreatModel.of`.

    Attributes
    ----------
    norm
        0, 1, 2 or `math.inf`.
    budget
        The largest distance that counts, which papers call epsilon. It is infinite for a minimal attack.
    """

    norm: float
    budget: float

    @staticmethod
    def of(
        x: Tensor,
        *,
        norm: float = 2,
        budget: float = math.inf,
        bounds: Bounds = (0, 1),
        levels: int | None = None,
        channel_axis: ChannelAxis = "auto",
        constraints: Constraints | dict[str, Any] | None = None,
    ) -> "ThreatModel":
        """Build the threat model for some inputs.

        Parameters
        ----------
        x
            The inputs, of shape (n, ...).
        norm, budget
            As in the attributes.
        bounds, levels, channel_axis, constraints
            As in `attack`.

        Raises
        ------
        AdvgeomError
            If the norm is unknown, the rules contradict each other, `x` breaks them, or the axis does not
            exist.
        """
        if norm not in NAMES:
            raise AdvgeomError(f"norm is {norm!r}, but must be 0, 1, 2 or math.inf.")
        valid = find_valid_inputs(x, bounds, levels, channel_axis, Constraints.of(constraints))
        return ThreatModel(**vars(valid), norm=norm, budget=budget)

    def distance(self, perturbation: Tensor, norm: float | None = None) -> Tensor:
        """Measure each row in this threat model's norm, or in another."""
        return size(self.counted(perturbation), self.norm if norm is None else norm, self.channels)

    def within(self, distance: Tensor, budget: Tensor | float | None = None) -> Tensor:
        """Compare distances with this budget or another. Every such comparison goes through here."""
        return distance <= (self.budget if budget is None else budget) + self.tolerance

    def contains(self, clean: Tensor, points: Tensor) -> Tensor:
        """Mark the rows of `points` that are valid inputs within the budget of `clean`."""
        valid = self.perturbation(points, self._snapped(clean, points.clone())).abs() <= self.tolerance
        low, high = self.limits(clean)
        valid &= ((points >= low) & (points <= high) & ~clean.isnan()) | (points.isnan() & clean.isnan())
        return valid.all(1) & self.within(self.distance(self.perturbation(clean, points)))

    def box(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and greatest perturbation of each feature, under its limits and an Linf budget."""
        if self.norm == math.inf and self.budget < math.inf:
            return self._furthest(clean, -float(self.budget)), self._furthest(clean, self.budget)
        low, high = self.limits(clean)
        return self.perturbation(clean, low), self.perturbation(clean, high)

    def project(self, perturbation: Tensor, box: tuple[Tensor, Tensor]) -> Tensor:
        """Bring perturbations into the `box` of their inputs, and into the budget."""
        if self.norm == math.inf or self.budget == math.inf:
            return perturbation.clamp(*box)
        radius = self.budget if self.norm == 0 else self.budget * (1 - ROUNDING_ROOM)
        return project_onto_ball(perturbation, box, self.norm, radius, self.channels)

    def apply(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        """Return `nearest_valid`, scaled down where rounding would carry it past the budget."""
        point = self.nearest_valid(clean, perturbation)
        if self.budget == math.inf or not (self.discrete or self.unit is not None):
            return point
        over = ~self._fits(clean, point)
        if may_have_any(over):
            rows = over.nonzero()[:, 0] if free_to_read(over.device) else slice(None)
            shrunk = self[rows]._shrunk_to_fit(clean[rows], perturbation[rows])
            point[rows] = shrunk.where(over[rows, None], point[rows])
        return point

    def _fits(self, clean: Tensor, point: Tensor) -> Tensor:
        return self.within(self.distance(self.perturbation(clean, point)))

    def _shrunk_to_fit(self, clean: Tensor, perturbation: Tensor) -> Tensor:
        scale = perturbation.new_zeros(len(clean), 1)
        for halving in range(1, HALVINGS + 1):
            trial = scale + 0.5**halving
            fits = self._fits(clean, self.nearest_valid(clean, trial * perturbation))
            scale = trial.where(fits[:, None], scale)
        return self.nearest_valid(clean, scale * perturbation)

    def _furthest(self, clean: Tensor, reach: float) -> Tensor:
        """Return each feature's largest perturbation, up to the signed `reach`, that is valid."""
        direction = math.copysign(1, reach)
        # With a scale, the way from a perturbation to a point and back rounds three times.
        room = 0 if self.unit is None else SCALED_ROOM * torch.finfo(clean.dtype).eps
        point = self._moved(clean, torch.full_like(clean, reach * (1 - room)))
        if self.columns is not None:
            point = point.masked_fill(self.columns.codes, direction * math.inf)
        point = self._snapped(clean, point, by_feature=True)
        if self.levels is None:
            back = point.to(self.stored_type).nextafter(clean.to(self.stored_type)).to(clean.dtype)
        else:
            back = self._snapped(clean, point - direction * (self.upper - self.lower) / (self.levels - 1))
        if self.columns is not None:
            back = (point - direction).where(self.columns.whole, back).where(~self.columns.codes, clean)
        fits = self.within(self.counted(self.perturbation(clean, point)).abs())
        return self.perturbation(clean, point.where(fits, back))
