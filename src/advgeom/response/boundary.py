"""How a classifier's decision boundary bends where attacks cross it."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.attacks.search import SearchModel
from advgeom.core.errors import AdvgeomError
from advgeom.core.results import RowResult
from advgeom.core.validation import require_count
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, open_classifier
from advgeom.models.outputs import Selector
from advgeom.response.bounded_planes import planes_within_bounds
from advgeom.response.fits import Fitting
from advgeom.response.grid import EXTENT
from advgeom.response.planes import fit_planes
from advgeom.response.results import Reason, concatenated, finite_median, geometric_curvature, reasons
from advgeom.runtime.runner import Job, Runner
from advgeom.threat.model import ThreatModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = ("adversarial", "random")
REACH = 0.5  # how far a plane extends from its centre, in distances to the boundary; enough to meet kinks
LEAST_REACH = REACH / 16  # in a plane that the bounds make smaller than this, a fit is mostly rounding
BISECTIONS = 10  # these place the crossing to a thousandth of the perturbation, far within one grid cell
# The grid is coarse, since every audit pays for it.
FITTING = Fitting(level="centre", mirror=False, points=10, contour_only=True)
CHUNK_VALUES = 1 << 21  # input values of the examples that are measured together


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Boundary(RowResult):
    """The curvature of a decision boundary, with one row per example.

    The two columns of a field are the example's adversarial plane and its random plane.

    Attributes
    ----------
    examples
        The rows of the attack that were measured.
    distance
        The L2 distance from the clean input to the boundary, along the perturbation.
    curvature
        The curvature times `distance`: -1 bends like the sphere around the clean input, 0 is flat, and a
        positive value bends away from the input.
    error
        The fit's RMS residual, as a share of `distance`.
    status
        `Reason` values, which say why a curvature is NaN.
    """

    examples: Tensor
    distance: Tensor
    curvature: Tensor
    error: Tensor
    status: Tensor

    def plot(self, **options: Any) -> "Figure":
        """Draw each example's curvature in its two planes."""
        from advgeom.response.figures import plot_boundary

        return plot_boundary(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, with one record per example."""
        table: dict[str, Tensor | list[Any]] = {"row": self.examples, "distance": self.distance}
        for column, kind in enumerate(KINDS):
            table[kind] = self.curvature[:, column]
            table[f"{kind}_error"] = self.error[:, column]
            table[f"{kind}_reason"] = reasons(self.status[:, column])
        return table

    def summary(self) -> dict[str, Any]:
        """Return medians, and as `more_curved` the share of examples whose adversarial plane bends more."""
        sizes = self.curvature[self.curvature.isfinite().all(1)].abs()
        by_kind = dict(zip(KINDS, self.curvature.T, strict=True))
        return {
            "examples": len(self.examples),
            "measured": len(sizes),
            **{f"median_{kind}": finite_median(values) for kind, values in by_kind.items()},
            **{f"median_size_{kind}": finite_median(values.abs()) for kind, values in by_kind.items()},
            "more_curved": float((sizes[:, 0] > sizes[:, 1]).double().mean()),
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
    """Measure how the boundary between the true and the wrong class bends where examples cross it.

    Bisection finds where a perturbation crosses the boundary. Two planes hold the boundary's normal there:
    one also holds the perturbation, and the other a random direction. In each, the parabola
    x = c0 + c1 y + c2 y^2 is fitted to the boundary, and its curvature is 2 c2 / (1 + c1^2)^(3/2). The fit
    reaches half the distance to the clean input, so the kinks of a piecewise linear model count.

    The model sees only inputs within the attack's bounds. Features on a bound stay fixed, those near one
    move less, and the plane is made smaller if it still does not fit. A linear model is flat under any
    bounds. An example costs about 50 forward passes.

    The attack's constraints hold too, and lengths are in the units of their scale. Discrete columns keep the
    example's values, also in its clean input. An example that they alone carry across is not measured.

    Parameters
    ----------
    model
        The module, function or `Classifier` that was attacked. A surrogate supplies the normal.
    adversarial
        The result of `attack`.
    samples
        The most examples to measure. They are drawn from those that changed the model's class.
    output
        Where the class scores are in the model's output: an index, a key or a function.
    batch_size
        Inputs per pass. By default it follows from the model's size.
    seed
        Decides the examples and the random directions.

    Returns
    -------
    Boundary
        One row per example that was drawn.

    Raises
    ------
    AdvgeomError
        If `adversarial` has no true classes, or the model fails on its inputs.

    Examples
    --------
    >>> import advgeom as ag
    >>> def outside_a_ball(x):
    ...     return x.square().sum(1) - 1
    >>> found = ag.attack(outside_a_ball, [[0.1, 0.2, 0.0]], [0], ag.attacks.Minimal(norm=2), bounds=None)
    >>> round(boundary_curvature(outside_a_ball, found).summary()["median_random"], 1)
    -0.8
    """
    require_count("samples", samples)
    if isinstance(adversarial, Adversarial):
        adversarial.require_plain_goal("boundary_curvature")
    if not isinstance(adversarial, Adversarial) or adversarial.labels is None:
        raise AdvgeomError("A boundary needs examples with a true class. Pass the result of `attack`.")
    runner = Runner.current()
    x, threat = adversarial.inputs, adversarial.threat
    with open_classifier(model, x, output=output, batch_size=batch_size, seed=seed) as classifier:
        starts = _with_discrete_values(threat, x, adversarial.examples)
        moved = threat.perturbation(starts, threat.flatten(adversarial.examples)).any(1).to(x.device)
        crossed = adversarial.success & moved & (adversarial.predicted != adversarial.labels)
        if threat.columns is not None:
            crossed &= classifier.predict(threat.unflatten(starts).to(x)) == adversarial.labels
        rows = crossed.cpu().nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows))[:samples]].sort().values
        classes = torch.stack([adversarial.labels, adversarial.predicted], 1)
        parts = []
        for chunk in rows.split(max(1, CHUNK_VALUES // x.shape[1:].numel())):
            clean = starts[chunk]
            perturbation = threat.perturbation(clean, threat.flatten(adversarial.examples[chunk]))
            own = threat[chunk] if threat.columns is None else threat[chunk].holding(threat.columns.whole)
            low, high = (side.expand_as(clean).contiguous() for side in own.limits(clean))
            parts.append(_Examples(clean, low, high, perturbation, classes[chunk], torch.randn(clean.shape)))
        job = Job(
            title="Fitting the boundary",
            parts=parts,
            compute=partial(_measure, classifier, threat),
            key=lambda: (classifier.fingerprint, threat.unit, threat.channel_axis),
            replay=partial(_replay, classifier, threat),
        )
        fields = concatenated(runner.map(job))
    return Boundary(examples=rows, **fields, settings={"reach": REACH, "seed": seed})


class _Examples(NamedTuple):
    """One chunk of adversarial examples, as the threat model's flat rows."""

    clean: Tensor
    low: Tensor  # the least value of each feature ...
    high: Tensor  # ... and the greatest
    perturbation: Tensor
    classes: Tensor  # (n, 2): the true class and the wrong one
    noise: Tensor  # the direction of each random plane, on the CPU

    def select(self, rows: Tensor | slice) -> "_Examples":
        """Return some of the examples, without their noise."""
        on_device = {name: values[rows] for name, values in self._asdict().items() if name != "noise"}
        return self._replace(**on_device, noise=self.noise[:0])

    def points(self, threat: ThreatModel, perturbation: Tensor) -> Tensor:
        """Return the perturbed inputs. They lie within their limits, so the clamp only undoes rounding."""
        step = perturbation if threat.unit is None else perturbation * threat.unit
        return threat.unflatten((self.clean + step).clamp_(self.low, self.high))


def _with_discrete_values(threat: ThreatModel, x: Tensor, examples: Tensor) -> Tensor:
    """Return the flat clean inputs, with their examples' values in any discrete columns."""
    clean = threat.flatten(x)
    return clean if threat.columns is None else threat.flatten(examples).where(threat.columns.whole, clean)


def _measure(classifier: OpenClassifier, threat: ThreatModel, examples: _Examples) -> dict[str, Tensor]:
    """Return the per-example fields of a `Boundary`."""
    crossing = _bisect(classifier, threat, examples) * examples.perturbation
    distance = crossing.norm(dim=1).cpu()
    normal = _margin_gradient(classifier, threat, examples, crossing).cpu()
    low, high = (threat.perturbation(examples.clean, side) for side in (examples.low, examples.high))
    room = torch.minimum(crossing - low, high - crossing).clamp_min(0).cpu()

    def per_plane(values: Tensor) -> Tensor:
        return values.repeat_interleave(len(KINDS), 0)

    directions = torch.stack([examples.perturbation.cpu(), examples.noise.to(normal)], 1).flatten(0, 1)
    planes = planes_within_bounds(per_plane(normal), directions, per_plane(room), REACH * per_plane(distance))
    reach = planes.reach / per_plane(distance)
    cramped = reach < LEAST_REACH
    frames = planes.axes * (planes.reach * ~cramped / EXTENT)[:, None, None]

    def margin(perturbation: Tensor, plane: Tensor) -> Tensor:
        own = examples.select(plane // len(KINDS))
        return _margin(classifier.logits(own.points(threat, perturbation)), own.classes)

    fit = fit_planes(
        margin,
        per_plane(crossing),
        frames.to(crossing),
        FITTING,
        classifier.batch_size,
        classifier.precision,
    )
    status = fit["status"].masked_fill(cramped, Reason.NO_ROOM)
    status = status.masked_fill(per_plane(~normal.any(1)), Reason.NO_GRADIENT)
    unit = reach / EXTENT  # of a plane's coordinates, in distances to the boundary
    return {
        "distance": distance,
        "curvature": (geometric_curvature(fit["contour"]) * planes.cosine / unit).reshape(-1, len(KINDS)),
        "error": (fit["iso_error"] * unit).reshape(-1, len(KINDS)),
        "status": status.reshape(-1, len(KINDS)),
    }


def _replay(
    classifier: OpenClassifier, threat: ThreatModel, examples: _Examples, fields: dict[str, Tensor]
) -> Tensor:
    """Return the logits at the clean inputs, at the crossings that were found, and at the examples."""
    perturbation = examples.perturbation
    share = fields["distance"].to(perturbation) / perturbation.norm(dim=1)
    points = [examples.points(threat, part * perturbation) for part in (0, share[:, None], 1)]
    return classifier.logits(torch.cat(points))


def _bisect(classifier: OpenClassifier, threat: ThreatModel, examples: _Examples) -> Tensor:
    """Return, as (n, 1), the share of each perturbation at which the wrong class overtakes the true one.

    A minimal example lies on the boundary already, which one pass shows.
    """

    def side(some: _Examples, share: Tensor | float) -> Tensor:
        logits = classifier.logits(some.points(threat, share * some.perturbation))
        return _margin(logits, some.classes).sign().nan_to_num(0)[:, None]

    precision = 0.5**BISECTIONS
    shares = torch.full_like(examples.clean[:, :1], 1 - precision / 2)
    past = side(examples, 1 - precision)[:, 0] >= 0
    if past.any():
        beyond, share = examples.select(past), torch.full_like(shares[past], 0.5)
        for step in range(BISECTIONS):
            share -= side(beyond, share) / 2 ** (step + 2)
        shares[past] = share
    return shares


def _margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the logit of the wrong class less that of the true class, which is zero on their boundary."""
    return logits.gather(1, classes.to(logits.device)).diff()[:, 0]


def _margin_gradient(
    classifier: OpenClassifier, threat: ThreatModel, examples: _Examples, perturbation: Tensor
) -> Tensor:
    """Return the margin's gradient for each flat perturbation, or zeros where there is none."""

    def gradient(rows: slice) -> Tensor:
        own = examples.select(rows)
        margin = partial(_margin, classes=own.classes)
        _, _, slope = SearchModel(classifier).gradient(own.points(threat, perturbation[rows]), margin)
        return threat.flatten(slope)

    slopes = torch.cat([perturbation[:0], *classifier.batches.map(gradient, len(perturbation))])
    return slopes.nan_to_num(0, 0, 0) * (1 if threat.unit is None else threat.unit)
