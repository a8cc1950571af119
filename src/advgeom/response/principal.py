"""Principal curvatures of a neuron's iso-response surface."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.results import RowResult
from advgeom.core.validation import require_positive
from advgeom.models.batches import out_of_memory
from advgeom.models.borrowing import Model
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.response.results import Reason, finite_median, reasons
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FEATURES = 4096  # the Hessian is a dense matrix, whose eigenvalues take seconds at this size
# To find bends that the Hessian misses, the normal is sampled in a few directions, near and far.
TRIAL_DIRECTIONS = 8
TRIAL_RADII = (0.01, 0.1, 1.0, 10.0)  # times the stimulus's length, or times one if that is more
HIDDEN_TURN = 100  # a normal that turns this many times more than the Hessian predicts has met a kink


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PrincipalCurvatures(RowResult):
    """The principal curvatures of iso-response surfaces, with one row per stimulus.

    Attributes
    ----------
    units
        The neuron that was measured.
    curvatures
        The features - 1 curvatures from the largest down, in stimulus units. A positive one bends toward
        the side of greater response.
    directions
        The directions of the first and the last of them, as (stimuli, 2, ...).
    status
        `Reason` values, which say why a row is NaN.
    """

    units: Tensor
    curvatures: Tensor
    directions: Tensor
    status: Tensor

    @property
    def reason(self) -> list[str]:
        """Why a row is NaN; empty where it is not."""
        return reasons(self.status)

    def plot(self, **options: Any) -> "Figure":
        """Draw the curvatures at the first few stimuli, by rank."""
        from advgeom.response.figures import plot_principal

        return plot_principal(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, with one record per stimulus."""
        values = self.curvatures
        extremes = {"largest": values[:, 0], "smallest": values[:, -1]}
        return {"unit": self.units, "mean": values.mean(1), **extremes, "reason": self.reason}

    def summary(self) -> dict[str, Any]:
        """Return the counts, and medians over the stimuli that could be measured."""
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
    """Measure all curvatures of the iso-response surface of neuron units[i] at stimuli[i].

    They are the eigenvalues of the shape operator -Q^T H Q / |g|, where g and H are the response's gradient
    and Hessian, and Q is an orthonormal basis of the directions along the surface. The response x - c y^2
    gives 2c at the origin, and the spheres around a peak give 1/r.

    Parameters
    ----------
    response, batch_size, seed
        As for `curvature`.
    units
        The neuron that is measured at each stimulus.
    stimuli
        The points, as (n, ...), with 2 to 4,096 features.
    radius
        Take H Q from central differences of gradients this far along Q. By default H is exact. A piecewise
        linear model then has H = 0 although its surface bends at every kink, so a row is NaN if H predicts
        under a hundredth of the turn of the normal that is seen nearby.

    Returns
    -------
    PrincipalCurvatures
        One row per stimulus.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, or the function fails on the stimuli.

    Examples
    --------
    >>> principal_curvatures(lambda s: -s.square().sum(1), [0], torch.tensor([[2.0, 0, 0]])).curvatures
    tensor([[0.5000, 0.5000]])
    """
    if radius is not None:
        require_positive("radius", radius)
    with open_response(response, stimuli, "stimuli", batch_size, seed) as (opened, x):
        chosen = opened.as_units(units, len(x))
        features = opened.shape.numel()
        if not 2 <= features <= MAX_FEATURES:
            raise AdvgeomError(
                f"The stimuli have {features} features, but principal curvatures need 2 to {MAX_FEATURES}. "
                "Measure planes with `curvature`, or make the response a function of fewer coordinates."
            )
        curvatures = torch.full((len(x), features - 1), math.nan, dtype=opened.working_type)
        directions = torch.full((len(x), 2, features), math.nan, dtype=opened.working_type)
        status = torch.zeros(len(x), dtype=torch.uint8)
        with progress("Measuring principal curvatures", len(x)) as advance:
            for row, (point, unit) in enumerate(zip(opened.flatten(x), chosen, strict=True)):
                found = _shape_operator(opened, point, unit, radius)
                if isinstance(found, Reason):
                    status[row] = found
                else:
                    operator, tangents = found
                    eigenvalues, eigenvectors = torch.linalg.eigh(_where_factorisable(operator))
                    curvatures[row] = eigenvalues.flip(0).cpu()
                    directions[row] = eigenvectors[:, [-1, 0]].T.cpu() @ tangents.cpu()
                advance(1)
    return PrincipalCurvatures(
        units=chosen,
        curvatures=curvatures,
        directions=directions.reshape(len(x), 2, *opened.shape),
        status=status,
        settings={"radius": radius, "seed": seed},
    )


def _shape_operator(
    response: OpenResponse, point: Tensor, unit: Tensor, radius: float | None
) -> tuple[Tensor, Tensor] | Reason:
    """Return the operator and the tangents, one per row, in which it is written, or why there is none."""
    if not response.values(point[None], unit[None]).isfinite().all():
        return Reason.NOT_FINITE
    (gradient,) = response.gradients(point[None], unit[None])
    if not gradient.any():
        return Reason.NO_GRADIENT
    normal = unit_length(gradient)
    tangents = torch.linalg.qr(_where_factorisable(normal[:, None]), mode="complete").Q.T[1:].to(normal)
    units = unit.expand(len(tangents))
    if radius is None:
        products = _hessian_products(response, point, units, tangents)
    else:
        ahead = response.gradients(point + radius * tangents, units)
        behind = response.gradients(point - radius * tangents, units)
        products = (ahead - behind) / (2 * radius)
    if products is None:
        return Reason.NOT_SMOOTH
    operator = -products @ tangents.T / (gradient @ normal)
    if not operator.isfinite().all():
        return Reason.NOT_FINITE
    if radius is None and _hides_a_bend(response, point, unit, operator, tangents):
        return Reason.NOT_SMOOTH
    return (operator + operator.T) / 2, tangents


def _where_factorisable(matrix: Tensor) -> Tensor:
    """Move a matrix from MPS to the CPU, which has every factorisation. On other devices it stays."""
    return matrix.cpu() if matrix.device.type == "mps" else matrix


def _hessian_products(response: OpenResponse, point: Tensor, units: Tensor, vectors: Tensor) -> Tensor | None:
    """Return H v for each row v, or None if the response cannot be differentiated twice."""
    products = torch.zeros_like(vectors)
    for rows in response.slices(len(vectors)):
        copies = point.repeat(len(vectors[rows]), 1).requires_grad_()
        try:
            with torch.enable_grad():
                total = response.values(copies, units[rows]).sum()
                (gradients,) = torch.autograd.grad(total, copies, create_graph=True)
            if gradients.requires_grad:  # otherwise the gradient is constant, and H is zero
                (products[rows],) = torch.autograd.grad(
                    gradients, copies, vectors[rows], materialize_grads=True
                )
        except (RuntimeError, AdvgeomError) as error:  # there is no graph, or no second derivative
            if out_of_memory(error):
                raise
            return None
    return products


def _hides_a_bend(
    response: OpenResponse, point: Tensor, unit: Tensor, operator: Tensor, tangents: Tensor
) -> bool:
    """Say whether the normal turns far more along some tangent than `operator` predicts."""
    directions = unit_length(torch.randn(TRIAL_DIRECTIONS, len(tangents)).to(point))
    distances = torch.tensor(TRIAL_RADII).to(point) * max(1, float(point.norm()))
    steps = (distances[:, None, None] * directions).flatten(0, 1)
    normals = unit_length(response.gradients(point + steps @ tangents, unit.expand(len(steps))))
    turned = (normals @ tangents.T).norm(dim=1)
    predicted = (steps @ operator).norm(dim=1)
    return bool((turned > HIDDEN_TURN * predicted + math.sqrt(response.precision)).any())
