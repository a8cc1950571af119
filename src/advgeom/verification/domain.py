"""The valid inputs around one input, from which the region of each radius is cut."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.threat import ThreatModel
from advgeom.verification.region import Region

OUTWARD = 1 + 2.0**-48  # widens a limit by more than a few roundings in float64 can have narrowed it


@dataclass(frozen=True, eq=False)
class Domain:
    """A threat model at one input, relaxed to a box and a norm.

    A proof covers the values between a discrete column's own too. It gains only from the fact that such a
    column moves in whole steps, so that it stays put while the radius is below one of them.

    Attributes
    ----------
    norm
        The norm.
    lower, upper
        The least and greatest perturbation of each feature, in its unit.
    unit
        As in `Region`. That of a category code is its whole range, since every change of it costs the same.
    step
        The distance of each discrete column's least change, and zero for the others. None if all are
        continuous.
    """

    norm: float
    lower: Tensor
    upper: Tensor
    unit: Tensor | None
    step: Tensor | None

    @staticmethod
    def of(threat: ThreatModel, x: Tensor) -> "Domain":
        """Build the domain from the threat model of one flat input, which is in float64."""
        low, high = (side.to(x.device).double().flatten() - x for side in threat.to(x.device).limits(x[None]))
        if threat.unit is None and threat.columns is None:
            return Domain(threat.norm, low, high, None, None)
        unit = torch.ones_like(x) if threat.unit is None else threat.unit.to(x.device).double()
        step = None
        if threat.columns is not None:
            columns = threat.columns.to(x.device)
            step = columns.whole / unit
            unit = unit * (high - low).clamp_min(1).where(columns.codes, 1)
        return Domain(threat.norm, OUTWARD * low / unit, OUTWARD * high / unit, unit, step)

    @property
    def reach(self) -> float:
        """A radius whose ball holds every valid input."""
        furthest = torch.maximum(-self.lower, self.upper)
        furthest = furthest if self.step is None else furthest.maximum(self.step * (furthest > 0))
        return 1.001 * float(torch.linalg.vector_norm(furthest, self.norm)) + 1e-30

    def region(self, radius: float) -> Region:
        """Return the perturbations within a radius."""
        lower, upper = self.lower, self.upper
        if self.step is not None:
            most = (OUTWARD * self.step * (OUTWARD * radius / self.step).floor()).where(self.step > 0, radius)
            lower, upper = lower.maximum(-most), upper.minimum(most)
        return Region.of(self.norm, radius, lower, upper, self.unit)
