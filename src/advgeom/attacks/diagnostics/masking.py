"""The tests for gradient masking, on a few inputs and their minimal examples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.attacks import row_noise
from advgeom.attacks.decision import decision_based_for
from advgeom.attacks.diagnostics.coverage import POSSIBLE_FALL, convergence
from advgeom.attacks.diagnostics.differences import Surroundings, margin_and_gradient
from advgeom.attacks.diagnostics.findings import Finding, finding
from advgeom.attacks.goal import Goal
from advgeom.attacks.gradient_error import unexplained_share
from advgeom.attacks.method import Method, State
from advgeom.attacks.minimal.method import POLISH_EFFORT
from advgeom.attacks.pgd import SignDescent
from advgeom.attacks.result import Adversarial, median, share
from advgeom.attacks.run import AttackOptions, PlannedAttack, attack_again
from advgeom.attacks.square import SHRINKING, ShrinkingSquare
from advgeom.attacks.strengthen import by_usual_starts, took_short_start, transfer_from, with_nearer
from advgeom.attacks.task import Task
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier
from advgeom.threat.norms import unit_length

CLEARLY = 0.9  # one distance beats another if it is below this share of it
FEW_INPUTS = 0.1  # the share of inputs on which a test may go wrong by chance
SATURATED_LEAD = 80  # a float32 softmax has no gradient once the top logit leads by about this much
UNEXPLAINED = 0.25  # of the margin's change; the kinks of honest ReLU networks leave under a tenth
SEGMENTS = 16  # of the path along which the gradient is integrated
HIDDEN = 0.25  # of the slope's length, or 6% of equal features; honest networks in bfloat16 show half of it
TURN = 0.5  # one less a cosine; honest robust networks turn by a fifth
WORST_INPUTS = 0.25  # the share of the inputs that may hide or turn more than that
COMPARED_EVERY = 8  # of the inputs that took the short start, one in so many gets the usual ones in each norm
UNBOUNDED_STEPS = 100
UNBOUNDED_REACH = 10  # without bounds, times the inputs' size or their distance, whichever is larger
GRADIENT_FREE_STEPS = 4  # for each step of the unbounded attack
NOISE_DRAWS = 20
PACE_STEPS = 50  # of Square, after each of which it may give up


@dataclass(frozen=True)
class Noise(Method):
    """Random signs, as large in Linf as `share` of the best example so far."""

    share: float
    draws: int
    norm: float = math.inf

    @property
    def uses_gradients(self) -> bool:
        return False

    def run(self, task: Task) -> None:
        radius = self.share * task.threat.distance(task.best)[:, None]
        for draw in range(self.draws):
            task.evaluate(radius * task.normal(task.clean.shape[1], draw).sign())


@dataclass(frozen=True)
class PacedSquare(ShrinkingSquare):
    """Square, which gives up on an input once its pace so far would not match the example that it was given.

    Square gains most in its first steps, so it would not catch up. Progress is measured by the margins along
    the line to the example, which assumes no scale of the logits. Where the margin is flat, it goes on.
    """

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        done = super().step(task, state, index)
        if done is True or (index + 1) % PACE_STEPS:
            return done
        due = task.evaluate(index / self.steps * task.best).value
        at_full_budget = state.budget[:, 0] >= SHRINKING * task.best_score
        return done | at_full_budget & state.value.isfinite() & (state.value < due)


@dataclass(frozen=True)
class Rivals:
    """The attacks that the tests run. `nearer` keeps those that may improve on the attacks under test."""

    classifier: OpenClassifier
    nearer: list[Adversarial] = field(default_factory=list)

    def run(self, x: Tensor, y: Tensor, method: Method, options: AttackOptions) -> Adversarial:
        """Run an attack that is to be tested, since the caller has none like it."""
        self.nearer.append(PlannedAttack(self.classifier, x, y, method, options).run())
        return self.nearer[-1]

    def noise_test(self, linf: Adversarial) -> Finding:
        """Test whether random signs fool the model sooner than an Linf attack."""
        noise = attack_again(self.classifier, linf, Noise(0.99 * CLEARLY, NOISE_DRAWS), linf)
        return self._beaten("noise", "Plain noise", linf, noise)

    def gradient_free_test(self, linf: Adversarial, steps: int, *, suspect: bool) -> Finding:
        """Test whether a search without gradients does. On a `suspect` model, it takes all its steps."""
        method: Method = (ShrinkingSquare if suspect else PacedSquare)(math.inf, steps)
        if linf.threat.columns is not None:  # Square's windows know nothing of categories.
            method = decision_based_for(self.classifier, math.inf, steps)
        found = attack_again(self.classifier, linf, method, linf)
        return self._beaten("gradient-free attack", "A gradient-free attack", linf, found)

    def short_start_test(self, l2: Adversarial, linf: Adversarial) -> Iterator[Finding]:
        """Test whether the usual starts get nearer, on a few of the inputs that took only the short one."""
        falls = []
        for adv, first in ((linf, 0), (l2, COMPARED_EVERY // 2)):
            if len(rows := took_short_start(adv)[first::COMPARED_EVERY]):
                usual = by_usual_starts(self.classifier, adv[rows], POLISH_EFFORT)
                self.keep_if_nearer(adv, with_nearer(adv, rows, usual))
                falls.append((1 - usual.distance / adv.distance[rows]).clamp_min(0))
        if falls:
            fall = float(torch.cat(falls).mean())
            detail = f"Where the search took one short start, the usual starts get {fall:.1%} nearer."
            yield finding("short starts", fall, POSSIBLE_FALL, detail)

    def transfer_test(self, twin: Model, l2: Adversarial, effort: float) -> Finding:
        """Test whether examples from a similar model fool this one sooner than its own."""
        transferred = transfer_from(twin, self.classifier, l2, effort)
        return self._beaten("transfer", "Transfer from the twin", l2, transferred)

    def keep_if_nearer(self, ours: Adversarial, theirs: Adversarial) -> None:
        """Keep an attack in the same norm as `ours` if it has a nearer example for any input."""
        if (theirs.distance < ours.distance).any():
            self.nearer.append(theirs)

    def _beaten(self, name: str, subject: str, ours: Adversarial, theirs: Adversarial) -> Finding:
        self.keep_if_nearer(ours, theirs)
        beaten = share(theirs.distance < CLEARLY * ours.distance)
        kind = "gradient" if self.classifier.access == "gradients" else "decision-based"
        detail = f"{subject} clearly beats the {kind} attack on {beaten:.0%} of the inputs."
        return finding(name, beaten, FEW_INPUTS, detail)


def repeatability_test(classifier: OpenClassifier, adv: Adversarial) -> Finding:
    """Test whether the model answers the same from pass to pass, at an attack's examples."""
    varies = classifier.stochastic or classifier.varies(adv.examples[: classifier.batch_size])
    detail = f"The output {'differs' if varies else 'is the same'} from pass to pass."
    return finding("repeatable", float(varies), 0, detail)


def examine_gradients(rivals: Rivals, l2: Adversarial, linf: Adversarial, effort: float) -> list[Finding]:
    """Test the gradients, and set the gradient attacks against others that should do no better."""
    steps = max(10, round(UNBOUNDED_STEPS * effort))
    # Constraints may leave an input no example at all, which is no fault of the gradient.
    possible = l2.success | linf.success | (l2.constraints is None)
    findings = [
        *_inspect_gradients(rivals.classifier, l2),
        _unbounded_test(rivals, l2, linf, possible, steps),
        rivals.noise_test(linf),
        *convergence("convergence", {"L2": l2[possible], "Linf": linf[possible]}),
        *rivals.short_start_test(l2, linf),
    ]
    suspect = bool(l2.adaptations or linf.adaptations) or not all(one["passed"] for one in findings)
    return [*findings, rivals.gradient_free_test(linf, GRADIENT_FREE_STEPS * steps, suspect=suspect)]


def _inspect_gradients(classifier: OpenClassifier, l2: Adversarial) -> Iterator[Finding]:
    """Test the outputs and gradients themselves."""
    assert l2.labels is not None
    yield repeatability_test(classifier, l2)

    goal = Goal(reject=classifier.reject_class)
    lead = -median(goal.margin(classifier.logits(l2.inputs), l2.labels, None))
    detail = f"The top logit leads by a median of {lead:.3g}; past 80 a saturated softmax hides its gradient."
    yield finding("saturation", lead, SATURATED_LEAD, detail)

    path = _walk_to_examples(classifier, l2)
    flat = share(path[0].flat)
    detail = f"The gradient is zero or missing for {flat:.0%} of the inputs."
    yield finding("nonzero gradients", flat, FEW_INPUTS, detail)

    broken = share(torch.stack([point.broken for point in path]).any(0))
    detail = f"The gradient is NaN or infinite near {broken:.0%} of the inputs."
    yield finding("finite gradients", broken, 0, detail)

    if not classifier.stochastic:  # otherwise the margins of two passes are not comparable
        error = median(unexplained_share([point.margin for point in path], [point.slope for point in path]))
        detail = f"On the way to the boundary, the gradient misses {error:.0%} of the margin's change."
        yield finding("true gradients", error, UNEXPLAINED, detail)
        yield from _inspect_surroundings(classifier, l2)


def _inspect_surroundings(classifier: OpenClassifier, l2: Adversarial) -> Iterator[Finding]:
    """Test the gradients by small random steps, near the inputs and near their examples."""
    places = [Surroundings(classifier, l2, points) for points in (l2.inputs, l2.examples)]

    def worst(values: list[Tensor]) -> float:
        return float(torch.stack(values).quantile(1 - WORST_INPUTS, dim=1).max())

    hidden = worst([place.hidden_shares() for place in places])
    detail = f"In random directions, the gradient hides up to about {hidden:.0%} of the margin's slope."
    yield finding("whole gradients", hidden, HIDDEN, detail)

    turn = worst([place.turns() for place in places])
    detail = f"Within a fraction of the attack's distance, the gradient turns to a cosine of {1 - turn:.2f}."
    yield finding("steady gradients", turn, TURN, detail)


def _unbounded_test(
    rivals: Rivals, l2: Adversarial, linf: Adversarial, possible: Tensor, steps: int
) -> Finding:
    """Test whether sign steps with no budget fool the inputs for which an example is `possible`."""
    reach = l2.threat.width
    if not l2.threat.bounded:
        clean = l2.threat.flatten(l2.inputs)
        largest = float(l2.threat.perturbation(torch.zeros_like(clean), clean).abs().max())
        reach = UNBOUNDED_REACH * max(largest, float(linf.distance.nan_to_num(0, 0).max()))
    ascent = attack_again(rivals.classifier, l2, SignDescent(step_size=2 * (reach or 1) / steps, steps=steps))
    rivals.keep_if_nearer(l2, ascent)
    # Plain ascent can stall at a local maximum of an honest network, so the minimal attacks must have needed
    # their fallback too.
    lost = ~ascent.success & possible
    if l2.fell_back is not None and linf.fell_back is not None:
        lost &= l2.fell_back | linf.fell_back
    failed = share(lost) if possible.any() else 1.0
    detail = f"A gradient attack with no budget fails on {failed:.0%} of the inputs."
    return finding("unbounded attack", failed, FEW_INPUTS, detail)


class _PathPoint(NamedTuple):
    """The margin at one point of each input's path, its slope along the path, and what is wrong with that."""

    margin: Tensor
    slope: Tensor
    flat: Tensor
    broken: Tensor


def _walk_to_examples(classifier: OpenClassifier, l2: Adversarial) -> list[_PathPoint]:
    """Take margins and gradients toward each example and as far again at random.

    The random part is there because a wrong gradient may be right along itself. Discrete columns stay as
    they are, since a gradient says nothing about a jump.
    """
    assert l2.labels is not None
    threat, labels = l2.threat, l2.labels
    clean = threat.flatten(l2.inputs)
    path = threat.perturbation(clean, threat.flatten(l2.examples))
    low, high = threat.box(clean)
    size = threat.perturbation(torch.zeros_like(clean), clean).norm(dim=1, keepdim=True)
    length = threat.distance(path)[:, None]
    random = row_noise.draw(
        row_noise.keys(clean, l2.settings["seed"]), clean.shape[1], clean.dtype, normal=True
    )
    path += unit_length(random * (low < high)) * length.where(length > 0, size)
    if threat.columns is not None:
        path *= ~threat.columns.whole
    path = threat.perturbation(clean, threat.nearest_valid(clean, path))
    goal = Goal(reject=classifier.reject_class)
    target = goal.strongest_wrong_classes(classifier.logits(l2.inputs), labels, 1)[:, 0]
    points = []
    for segment in range(SEGMENTS + 1):
        x = threat.unflatten(threat.nearest_valid(clean, segment / SEGMENTS * path))
        value, gradient = margin_and_gradient(classifier, x, labels, target)
        gradient = threat.gradient(threat.flatten(gradient)).where(low < high, 0)
        points.append(
            _PathPoint(value, (gradient * path).sum(1), ~gradient.any(1), ~gradient.isfinite().all(1))
        )
    return points
