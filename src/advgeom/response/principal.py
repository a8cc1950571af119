"""Principal curvatures of a neuron's iso-response surface."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.results import Result
from advgeom.core.validation import require_positive
from advgeom.models.borrowing import Model
from advgeom.response.probe import Probe, probing
from advgeom.response.results import Reason, finite_median, reasons
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FEATURES = 4096
TRIAL_DIRECTIONS = 8
TRIAL_RADII = (0.01, 0.1, 1.0, 10.0)  # times the stimulus's length, or one if that is more


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PrincipalCurvatures(Result):
    """One row per stimulus, in stimulus units. Positive bends toward the side of greater response."""

    units: Tensor
    curvatures: Tensor  # (p, features - 1), from the largest down; NaN rows have a `reason`
    directions: Tensor  # (p, 2, ...): where the first and the last of them lie
    status: Tensor  # `Reason` values

    @property
    def reason(self) -> list[str]:
        return reasons(self.status)

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.response.figures import plot_principal

        return plot_principal(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        values = self.curvatures
        extremes = {"largest": values[:, 0], "smallest": values[:, -1]}
        return {"unit": self.units, "mean": values.mean(1), **extremes, "reason": self.reason}

    def summary(self) -> dict[str, Any]:
        return {
            "stimuli": len(self.units),
            "measured": int((self.status == Reason.MEASURED).sum()),
            "radius": self.settings["radius"],
            "median_mean": finite_median(self.curvatures.mean(1)),
            "median_largest": finite_median(self.curvatures[:, 0]),
        }


def principal_curvatures(
    response: Model,
    units: Any,
    stimuli: Any,
    *,
    radius: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> PrincipalCurvatures:
    """The eigenvalues of -Q^T H Q / |g| for neuron units[i] at stimuli[i].

    g and H are the response's gradient and Hessian, and Q is an orthonormal basis of the directions
    along the level set. f = x - c y^2 gives 2c at the origin, and a peak's spheres give 1/r.

    Without `radius`, H is exact. A piecewise linear model has H = 0 although its surface bends at
    every kink, so where H predicts under a hundredth of the turn of the normal that is seen nearby,
    the row is NaN. With `radius`, H Q is the central difference of gradients that far along Q.
    """
    if radius is not None:
        require_positive("radius", radius)
    with probing(response, stimuli, "stimuli", batch_size, seed) as (probe, x):
        chosen, features = probe.units(units, len(x)), probe.shape.numel()
        if not 2 <= features <= MAX_FEATURES:
            raise AdvgeomError(
                f"The stimuli have {features} features, but principal curvatures need 2 to {MAX_FEATURES}. "
                "Measure planes with `curvature`, or make the response a function of fewer coordinates."
            )
        values = torch.full((len(x), features - 1), math.nan, dtype=probe.working)
        directions = torch.full((len(x), 2, features), math.nan, dtype=probe.working)
        status = torch.zeros(len(x), dtype=torch.uint8)
        with progress("Measuring principal curvatures", len(x)) as advance:
            for row, (point, unit) in enumerate(zip(probe.flat(x), chosen, strict=True)):
                found = _shape_operator(probe, point, unit, radius)
                if isinstance(found, Reason):
                    status[row] = found
                else:
                    eigenvalues, vectors = torch.linalg.eigh(found[0])
                    values[row], directions[row] = eigenvalues.flip(0), vectors[:, [-1, 0]].T @ found[1]
                advance(1)
    return PrincipalCurvatures(
        units=chosen,
        curvatures=values,
        directions=directions.reshape(len(x), 2, *probe.shape),
        status=status,
        settings={"radius": radius, "seed": seed},
    )


def _shape_operator(
    probe: Probe, point: Tensor, unit: Tensor, radius: float | None
) -> tuple[Tensor, Tensor] | Reason:
    """The operator, and the basis of tangents (one per row) that it is written in."""
    if not probe.values(point[None], unit[None]).isfinite().all():
        return Reason.NOT_FINITE
    (gradient,) = probe.gradients(point[None], unit[None])
    if not gradient.any():
        return Reason.NO_GRADIENT
    normal = unit_length(gradient)
    tangents = torch.linalg.qr(normal[:, None], mode="complete").Q.T[1:]
    units = unit.expand(len(tangents))
    if radius is None:
        products = _hessian_products(probe, point, units, tangents)
    else:
        ahead, behind = (probe.gradients(point + sign * radius * tangents, units) for sign in (1, -1))
        products = (ahead - behind) / (2 * radius)
    if products is None:
        return Reason.NOT_SMOOTH
    operator = -products @ tangents.T / (gradient @ normal)
    if not operator.isfinite().all():
        return Reason.NOT_FINITE
    if radius is None and _hides_a_bend(probe, point, unit, operator, tangents):
        return Reason.NOT_SMOOTH
    return (operator + operator.T) / 2, tangents


def _hessian_products(probe: Probe, point: Tensor, units: Tensor, vectors: Tensor) -> Tensor | None:
    """H v for each row v, or None if the response cannot be differentiated twice."""
    out = torch.zeros_like(vectors)
    for rows in probe.batches(len(vectors)):
        copies = point.repeat(len(vectors[rows]), 1).requires_grad_()
        try:
            if (slopes := probe.autograd(copies, units[rows], twice=True)) is None:
                return None
            if slopes.requires_grad:
                out[rows] = torch.autograd.grad(slopes, copies, vectors[rows], materialize_grads=True)[0]
        except (RuntimeError, AdvgeomError):  # how a custom function refuses a second derivative
            return None
    return out


def _hides_a_bend(probe: Probe, point: Tensor, unit: Tensor, operator: Tensor, tangents: Tensor) -> bool:
    """Whether the normal turns far more along some tangent than `operator` says."""
    mixtures = unit_length(torch.randn(TRIAL_DIRECTIONS, len(tangents)).to(point))
    distances = torch.tensor(TRIAL_RADII).to(point) * max(1, float(point.norm()))
    steps = (distances[:, None, None] * mixtures).flatten(0, 1)
    normals = unit_length(probe.gradients(point + steps @ tangents, unit.expand(len(steps))))
    turned, predicted = (normals @ tangents.T).norm(dim=1), (steps @ operator).norm(dim=1)
    return bool((turned > 100 * predicted + math.sqrt(probe.precision)).any())
