"""`certify`: read the model, attack the inputs, prove a radius around each, and compare the two."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args

import torch
from torch import Tensor

from advgeom.attacks import Adversarial, Minimal
from advgeom.attacks.goal import Goal
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, require_positive, warn_near_chance
from advgeom.data.limits import AutoBounds, Rules, Units
from advgeom.data.table_inputs import read_inputs
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, class_indices, open_classifier
from advgeom.models.outputs import Scores, Selector
from advgeom.runtime.runner import Job, Runner
from advgeom.threat import ThreatModel
from advgeom.verification.crown import Crown, OutOfRangeError
from advgeom.verification.domain import Domain
from advgeom.verification.errors import UnsupportedModelError
from advgeom.verification.examples import NearestExample
from advgeom.verification.graph import Graph
from advgeom.verification.reading import read_graph
from advgeom.verification.region import Region
from advgeom.verification.result import Certificate
from advgeom.verification.search import CROWN_TRIALS, FIRST_SHARE, InputSearch, Method

RADIUS_WORK = 8e10  # multiplications for one input at an effort of 1: about two seconds on one core
BUDGET_WORK = 2e11  # with a budget, where most inputs are settled at once and need none of it
CHUNK_INPUTS = 16
COMPARED_VALUES = 1 << 22  # of the graph that are computed at once, to compare it with the model
AGREEMENT = 1e-4  # of the scores' size: the graph and the model differ by less, unless rounding is severe


def certify(
    model: Model,
    x: Any,
    y: Any,
    norm: float = math.inf,
    budget: float | None = None,
    bounds: AutoBounds = "auto",
    constraints: Rules = None,
    effort: float = 1,
    *,
    method: Method = "branch-and-bound",
    attack: Adversarial | bool = True,
    units: Units | None = None,
    reference: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Certificate:
    """Prove for each input a radius within which `model` classifies every valid input as `y`.

    The proof covers the model in exact arithmetic, and in its own floating-point type with sums taken in any
    order. The model must consist of affine layers, pooling and ReLUs.

    Parameters
    ----------
    model
        A module, a function or a `Classifier`. It is left as it was.
    x, y
        The inputs, of shape (n, ...), and their classes.
    norm
        1, 2 or `math.inf`.
    budget
        With a budget, each input is verified, falsified or left unknown at that distance, and no larger
        radius is sought.
    bounds, constraints
        As in `attack`. The proof covers only inputs that obey them, and distances are in their units.
    effort
        Scales the work for each input. Work is counted and not timed, so results repeat.
    method
        How far to go: "crown" propagates linear bounds, "alpha-crown" optimises their slopes, and
        "branch-and-bound" also splits ReLUs.
    attack
        The examples that cap the search. True runs `attacks.Minimal`, and False runs no attack. The result of
        an earlier attack on the same inputs saves that time.
    units
        For a DataFrame, as in `attack`.
    reference
        If `x` is a DataFrame, the training rows as (frame, labels), which give the units and bounds.
    batch_size
        Inputs per pass of the model. By default it follows from the model's size.
    seed
        The seed of the attack. The proofs draw no random numbers.
    output
        Where the class scores are in the model's output: an index, a key or a function.

    Returns
    -------
    Certificate
        One row per input, with the proven `radius` and the `distance` of the nearest confirmed example.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, `x` lies outside the bounds, or the model does something that cannot be
        bounded. The message names it.
    RuntimeError
        If a confirmed example contradicts a proof, which would be an error in advgeom.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    >>> round(ag.certify(torch.nn.ReLU(), x, y).radius.item(), 2)
    0.3
    >>> ag.certify(torch.nn.ReLU(), x, y, budget=0.25).verified
    tensor([True])
    """
    if y is None:
        raise AdvgeomError("y is None. Pass the labels, or the model's own predictions if there are none.")
    given = read_inputs(
        model,
        x,
        y,
        reference=reference,
        bounds=bounds,
        constraints=constraints,
        units=units,
        has_budget=budget is not None,
        output=output,
    )
    x = as_inputs(given.x)
    options = ProofOptions(norm=norm, budget=budget, effort=effort, method=method)
    with open_classifier(given.model, x, output=output, batch_size=batch_size, seed=seed) as classifier:
        labels = classifier.as_labels(class_indices(given.model, given.y), len(x)).to(x.device, copy=True)
        rules = AttackOptions(bounds=given.bounds, constraints=given.constraints, seed=seed)
        verifier = Verifier(classifier, read_graph(classifier), options, rules)
        warn_near_chance(classifier.predict(x), labels, classifier.classes)
        if attack is True:
            attack = PlannedAttack(classifier, x, labels, Minimal(norm), verifier.attack_options).run()
        if attack is not False and not (isinstance(attack, Adversarial) and attack.examples.shape == x.shape):
            raise AdvgeomError("attack must be True, False, or the result of an attack on the same inputs.")
        return verifier.run(x, labels, x if attack is False else attack.examples.to(x))


@dataclass(frozen=True, kw_only=True)
class ProofOptions:
    """The options of `certify` that say what is proven and how hard to try, with the same meanings.

    An audit may also lower `crown_trials`, the most radii that CROWN tries for one input, and set
    `first_share`, the share of the nearest example's distance at which it begins.
    """

    norm: float = math.inf
    budget: float | None = None
    effort: float = 1
    method: Method = "branch-and-bound"
    crown_trials: int = CROWN_TRIALS
    first_share: float = FIRST_SHARE

    def __post_init__(self) -> None:
        if self.norm not in (1, 2, math.inf):
            raise AdvgeomError(f"norm is {self.norm!r}, but proofs need 1, 2 or math.inf.")
        if self.method not in get_args(Method):
            raise AdvgeomError(f"method is {self.method!r}. Choose from: {', '.join(get_args(Method))}.")
        require_positive("effort", self.effort)
        if self.budget is not None:
            require_positive("budget", self.budget, or_zero=True)


@dataclass(frozen=True)
class Verifier:
    """An open classifier with its graph. `attack_options` says which inputs are valid, and is recorded."""

    classifier: OpenClassifier
    graph: Graph
    options: ProofOptions
    attack_options: AttackOptions

    def select(self, rows: Tensor | slice, x: Tensor) -> "Verifier":
        """Return the verifier for some rows of `x`, since bounds and masks can differ by input."""
        return replace(self, attack_options=self.attack_options.select(rows, x))

    def run(self, x: Tensor, labels: Tensor, examples: Tensor) -> Certificate:
        """Certify inputs, given one candidate for an adversarial example of each. The judge checks those."""
        budget = math.inf if self.options.budget is None else self.options.budget
        recorded = self.attack_options.settings()
        # Examples lie on the levels, while proofs cover the values between them too.
        rules = {name: recorded[name] for name in ("bounds", "levels", "constraints") if name in recorded}
        threat = ThreatModel.of(x, norm=self.options.norm, budget=budget, channel_axis=None, **rules)
        points, distance = self._confirmed(threat, x, labels, examples)
        clean = threat.flatten(x)
        on_device = threat.to(self.classifier.device)

        def compute(rows: slice) -> tuple[Tensor, ...]:
            found = [
                self._prove(
                    on_device[row : row + 1], clean[row], labels[row], points[row], float(distance[row])
                )
                for row in range(len(x))[rows]
            ]
            return tuple(torch.stack(column) for column in zip(*found, strict=True))

        job = Job(
            title="Certifying",
            parts=[slice(start, start + CHUNK_INPUTS) for start in range(0, len(x), CHUNK_INPUTS)],
            compute=compute,
            key=lambda: (
                self.classifier.fingerprint,
                self.graph.fingerprint,
                self.options,
                rules,
                x,
                labels,
                points,
            ),
            replay=lambda _, outcome: self.classifier.logits(threat.unflatten(outcome[2])),
            seed=0,
        )
        nothing = distance[:0].cpu(), distance[:0].cpu(), points[:0].cpu()
        columns = zip(nothing, *Runner.current().map(job), strict=True)
        radius, distance, points = (torch.cat(column).to(x.device) for column in columns)
        return Certificate(
            labels=labels,
            radius=radius,
            distance=distance,
            examples=points.view(x.shape).to(x.dtype),
            norm=self.options.norm,
            budget=self.options.budget,
            settings=asdict(self.options) | rules | {"seed": recorded["seed"]},
        )

    def _confirmed(
        self, threat: ThreatModel, x: Tensor, labels: Tensor, examples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each flat example and its distance if the judge agrees, or else the input and infinity."""
        clean, points = threat.flatten(x), threat.flatten(examples)
        misclassified = Goal().met(self._require_agreement(x), labels, None)
        valid = replace(threat, budget=math.inf).contains(clean, points)
        goal = Goal(reject=self.classifier.reject_class)
        fooled = valid & goal.met(self._require_agreement(examples), labels, None) & ~misclassified
        points = points.where(fooled[:, None], clean)
        distance = threat.distance(threat.perturbation(clean, points))
        return points, distance.where(fooled | misclassified, math.inf)

    def _require_agreement(self, x: Tensor) -> Scores:
        """Return the model's scores, after checking that the graph gives the same up to rounding."""
        scores = self.classifier.scores(x)
        size = max(1, COMPARED_VALUES // self.graph.values)
        for start in range(0, len(x), size):
            rows = x[start : start + size].flatten(1).to(self.graph.device).double()
            expected = self.graph.scores(rows)
            returned = scores.returned[start : start + size, -expected.shape[1] :].to(rows.device).double()
            error = (returned - expected).where(returned != expected, 0).abs().amax(1)
            doubtful = ~(error <= AGREEMENT * expected.abs().amax(1))
            for row in doubtful.nonzero()[:, 0].tolist():
                if not error[row] <= self._rounding_allowance(rows[row]):
                    raise UnsupportedModelError(
                        "its scores differ from those of the graph that was read from it"
                    )
        return scores

    def _rounding_allowance(self, x: Tensor) -> float:
        """Bound how far rounding can move a score at one input. A squash at most doubles the error."""
        try:
            logits = Crown(self.graph, x, 0, Region(math.inf, 0, 0 * x, 0 * x)).ranges[self.graph.output]
        except OutOfRangeError:
            return math.inf
        return 2 * float((logits.upper - logits.lower).max()) + (AGREEMENT if self.graph.squashes else 0)

    def _prove(
        self, threat: ThreatModel, clean: Tensor, label: Tensor, point: Tensor, distance: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return one input's radius, its nearest example's distance and that example, on the CPU."""
        options, device = self.options, self.graph.device
        nearest = NearestExample(self.classifier, threat, clean.to(threat.lower), label, point, distance)
        # A distance that is measured in floating point can come out below the exact one by this factor.
        summed = 1 if options.norm == math.inf else len(clean)
        measured = 1 + (summed + (4 if threat.unit is None else 8)) * torch.finfo(clean.dtype).eps
        x = clean.to(device).double()
        work = options.effort * (RADIUS_WORK if options.budget is None else BUDGET_WORK)
        search = InputSearch(self.graph, x, int(label), Domain.of(threat, x), distance, nearest.offer, work)
        if distance > 0 and options.budget is None:
            search.maximise(options.method, options.crown_trials, options.first_share)
        elif distance > 0 and options.budget is not None:
            search.decide(max(options.budget * measured**2, torch.finfo(torch.float32).tiny), options.method)
        radius, distance_found = torch.tensor([search.radius / measured, nearest.distance], dtype=clean.dtype)
        return radius, distance_found, nearest.point.cpu()
