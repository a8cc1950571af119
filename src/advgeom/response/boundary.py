"""How a classifier's decision boundary bends where attacks cross it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.core.validation import require_count
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, open_classifier
from advgeom.models.outputs import Selector
from advgeom.response.fits import Fitting
from advgeom.response.planes import axes, fit_planes
from advgeom.response.probe import Probe
from advgeom.response.results import Reason, finite_median, reasons
from advgeom.runtime.runner import Job, Runner
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = ("adversarial", "random")
REACH = 0.5  # how far a plane extends from its centre, in distances to the boundary
BISECTIONS = 10
FITTING = Fitting(scale=REACH / 2, level="centre", mirror=False, points=10)
GROUP_VALUES = 1 << 21


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Boundary(Result):
    """One row per example; the two columns are its adversarial plane and its random plane.

    Curvature is multiplied by `distance`: -1 bends like the sphere around the clean input, 0 is flat,
    and a positive value bends away from the input.
    """

    examples: Tensor  # (m,) rows of the attack
    distance: Tensor  # (m,) L2, from the clean input to the boundary along the perturbation
    curvature: Tensor  # (m, 2)
    error: Tensor  # (m, 2) the fit's RMS residual, in distances
    status: Tensor  # (m, 2) `Reason` values

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.response.figures import plot_boundary

        return plot_boundary(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        table: dict[str, Tensor | list[Any]] = {"row": self.examples, "distance": self.distance}
        for i, kind in enumerate(KINDS):
            table[kind], table[f"{kind}_error"] = self.curvature[:, i], self.error[:, i]
            table[f"{kind}_reason"] = reasons(self.status[:, i])
        return table

    def summary(self) -> dict[str, Any]:
        """`more_curved` is the share of examples with both values whose adversarial plane bends more."""
        both = self.curvature[self.curvature.isfinite().all(1)].abs()
        return {
            "examples": len(self.examples),
            "measured": len(both),
            **{f"median_{k}": finite_median(self.curvature[:, i]) for i, k in enumerate(KINDS)},
            **{f"median_size_{k}": finite_median(self.curvature[:, i].abs()) for i, k in enumerate(KINDS)},
            "more_curved": float((both[:, 0] > both[:, 1]).double().mean()),
        }


def boundary_curvature(
    model: Model,
    adversarial: Adversarial,
    *,
    samples: int = 32,
    output: Selector = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Boundary:
    """The curvature of the boundary between the true and the wrong class, for up to `samples` examples.

    Bisection finds where the perturbation crosses the boundary. Two planes hold the boundary's normal
    there: one also holds the perturbation, and the other a random direction. In each, a parabola is
    fitted to the boundary within half the crossing's distance, so the kinks of a piecewise linear
    model count. The planes ignore the input's bounds. An example costs about 120 forward passes.
    """
    require_count("samples", samples)
    if not isinstance(adversarial, Adversarial) or adversarial.labels is None:
        raise AdvgeomError("A boundary needs examples with a true class. Pass the result of `attack`.")
    x, labels = adversarial.inputs, adversarial.labels
    with open_classifier(model, x, output=output, batch_size=batch_size, seed=seed) as net:
        moved = (adversarial.examples != x).flatten(1).any(1)
        rows = (adversarial.success & moved & (adversarial.predicted != labels)).nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows))[:samples]].sort().values
        classes, features = torch.stack([labels, adversarial.predicted], 1), x.shape[1:].numel()
        groups = [
            (x[group], adversarial.examples[group], classes[group], torch.randn(len(group), features))
            for group in rows.split(max(1, GROUP_VALUES // features))
        ]
        work = lambda group: _measure(net, *group)  # noqa: E731
        job = Job(title="Fitting the boundary", parts=groups, compute=work, key=lambda: net.fingerprint)
        parts = list(Runner.current().map(job))
    fields: dict[str, Any] = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return Boundary(examples=rows.cpu(), **fields, settings={"reach": REACH, "seed": seed})


def _measure(
    net: OpenClassifier, x: Tensor, examples: Tensor, classes: Tensor, noise: Tensor
) -> dict[str, Tensor]:
    """`classes` holds each example's true and wrong class, and `noise` its random direction."""
    shape, working = x.shape[1:], torch.promote_types(x.dtype, torch.float32)
    x, every = x.flatten(1).to(working), torch.arange(len(x), device=x.device)
    change = examples.flatten(1).to(working) - x

    def margin(stimuli: Tensor, example: Tensor) -> Tensor:
        return net.logits(stimuli.reshape(-1, *shape)).gather(1, classes[example]).diff()[:, 0]

    share = torch.full_like(x[:, :1], 0.5)
    for step in range(BISECTIONS):
        share -= margin(x + share * change, every).sign().nan_to_num(0)[:, None] / 2 ** (step + 2)
    crossing, distance = x + share * change, (share * change).norm(dim=1)

    probe, normals = Probe(net, x.reshape(-1, *shape), False, net.batches.size), torch.zeros_like(x)

    def both(rows: slice) -> tuple[slice, list[Tensor | None]]:
        return rows, [probe.autograd(crossing[rows].clone().requires_grad_(), c) for c in classes[rows].T]

    for rows, slopes in net.batches.map(both, len(x)):
        if slopes[0] is not None and slopes[1] is not None:
            normals[rows] = unit_length(slopes[1] - slopes[0])
    frames = torch.stack([axes(normals, change), axes(normals, noise.to(x))], 1)
    frames = (frames * FITTING.scale * distance[:, None, None, None]).flatten(0, 1).to(x)
    centres = crossing.repeat_interleave(2, 0)
    fit = fit_planes(lambda s, i: margin(s, i // 2), centres, frames, FITTING, net.batch_size, net.precision)
    _, slope, bend = fit["contour"].T
    status = fit["status"].reshape(-1, 2).masked_fill(~normals.any(1, keepdim=True).cpu(), Reason.NO_GRADIENT)
    return {
        "distance": distance.cpu(),
        "curvature": (2 * bend / (1 + slope**2) ** 1.5 / FITTING.scale).reshape(-1, 2),
        "error": fit["iso_error"].reshape(-1, 2) * FITTING.scale,
        "status": status,
    }
