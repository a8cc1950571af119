"""The inner maximisation of adversarial training."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from advgeom.attacks.method import iterate
from advgeom.attacks.pgd import PGD
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.attacks.search import SearchModel
from advgeom.attacks.steps import steepest_ascent
from advgeom.core.validation import Bounds, as_inputs
from advgeom.models.borrowing import Model
from advgeom.models.classifier import class_indices, open_classifier
from advgeom.models.open_model import differentiate
from advgeom.models.optimised_copy import optimised_copy
from advgeom.threat import ThreatModel
from advgeom.threat.model import ROUNDING_ROOM
from advgeom.threat.norms import unit_length

# Outside Linf, noise that fills the budget would leave none for the gradient. This share of it is used.
START_SHARE = 0.1
# The share of the features that an L1 step moves, as in Tramèr and Boneh (2019). One at a time is too slow.
L1_SHARE = 0.02
TRIALS_PER_STEP = 4  # random changes of a table's discrete columns, each of which costs a forward pass


def worst_case(
    model: Model, x: Tensor, y: Tensor, method: PGD, *, bounds: Bounds = (0, 1), seed: int = 0
) -> Tensor:
    """Return where one run of PGD ends for each input, fooled or not: what adversarial training learns from.

    Parameters
    ----------
    model, x, y, bounds, seed
        As in `attack`.
    method
        The attack, whose steps are all taken.

    Returns
    -------
    Tensor
        The perturbed inputs. They are no measure of robustness, since nothing judges them.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, or `x` lies outside the bounds.
    """
    x = as_inputs(x)
    if not len(x):
        return x
    method = replace(method, keep="strongest")
    with open_classifier(model, x, seed=seed) as classifier:
        classifier = classifier.taken_as_plain()
        labels = classifier.as_labels(class_indices(model, y), len(x))
        planned = PlannedAttack(classifier, x, labels, method, AttackOptions(bounds=bounds, seed=seed))
        task = replace(planned.task(torch.arange(len(x))), search=SearchModel(optimised_copy(classifier)))
        points = task.threat.apply(task.clean, iterate(method, task).perturbation)
        return task.threat.unflatten(points).to(x).contiguous()


def ascend(
    loss: Callable[[Tensor], Tensor], threat: ThreatModel, clean: Tensor, start: Tensor, steps: int
) -> Tensor:
    """Raise a loss by a few large steps of PGD, without any of the bookkeeping that a measurement needs.

    Step i of k is d <- P(d + (1 - i / k) * budget * s(grad L)), with P and s as in `PGD`. The first step can
    cross half of the ball, and the later ones refine it. A table's discrete columns also get a random search,
    since a category code has no gradient and rounding wastes the budget that a step gave to a whole number.

    Parameters
    ----------
    loss
        Maps inputs, in the user's shape, to one value each.
    threat
        The threat model, with a finite budget in L1, L2 or Linf.
    clean, start
        The flat inputs, and the perturbations to start from.
    steps
        The number of gradients.

    Returns
    -------
    Tensor
        The perturbations. `threat.apply` turns them into valid inputs.
    """
    relaxed = _follow_gradient(loss, threat, clean, start, steps)
    if threat.columns is None:
        return relaxed
    continuous = _follow_gradient(loss, threat.holding(threat.columns.whole), clean, start, steps)
    search = _DiscreteSearch(loss, threat, clean, continuous)
    search.offer(start)
    search.offer(relaxed)
    for _ in range(TRIALS_PER_STEP * steps):
        search.offer(search.mutated())
    return search.best


def _follow_gradient(
    loss: Callable[[Tensor], Tensor], threat: ThreatModel, clean: Tensor, start: Tensor, steps: int
) -> Tensor:
    box = threat.box(clean)
    perturbation = threat.project(start, box)
    for index in range(steps):
        slope = differentiate(loss, threat.unflatten(threat.nearest_valid(clean, perturbation)))
        if slope is not None:
            direction = _direction(threat, threat.flatten(slope).nan_to_num(0), perturbation, box)
            perturbation = threat.project(perturbation + (1 - index / steps) * threat.budget * direction, box)
    return perturbation


def noisy_start(threat: ThreatModel, clean: Tensor) -> Tensor:
    """Draw perturbations from torch's global generator: uniform in the Linf ball, and else small."""
    noise = 2 * torch.rand_like(clean) - 1
    if threat.norm == math.inf:
        return threat.budget * noise
    return START_SHARE * threat.budget * noise / threat.distance(noise)[:, None]


def _direction(
    threat: ThreatModel, slope: Tensor, perturbation: Tensor, box: tuple[Tensor, Tensor]
) -> Tensor:
    """Return a step of norm 1. Outside Linf, none of it is spent on features that are at their limit."""
    gradient = threat.gradient(slope)
    if threat.norm == math.inf:
        return steepest_ascent(gradient, threat.norm)
    gradient = gradient * torch.where(gradient > 0, perturbation < box[1], perturbation > box[0])
    if threat.norm == 2:
        return unit_length(gradient)
    steepest = gradient.abs().topk(math.ceil(L1_SHARE * gradient.shape[1])).indices
    return (
        torch.zeros_like(gradient).scatter_(1, steepest, gradient.gather(1, steepest).sign())
        / steepest.shape[1]
    )


class _DiscreteSearch:
    """Keeps each row's worst values of the discrete columns. The others get what is left of the budget."""

    def __init__(
        self, loss: Callable[[Tensor], Tensor], threat: ThreatModel, clean: Tensor, continuous: Tensor
    ) -> None:
        assert threat.columns is not None
        self.loss = loss
        self.threat = threat
        self.columns = threat.columns
        self.clean = clean
        self.continuous = continuous
        reach = torch.where(self.columns.codes | (self.columns.group >= 0), math.inf, threat.budget)
        self.low, self.high = (side.clamp(-reach, reach) for side in threat.box(clean))
        self.best = continuous
        self.highest = self._value(continuous)

    def offer(self, perturbation: Tensor) -> None:
        """Take the discrete columns of a perturbation, in the rows where they fit and raise the loss."""
        threat = self.threat
        discrete = threat.perturbation(self.clean, threat.nearest_valid(self.clean, perturbation))
        discrete = discrete * self.columns.whole
        spent = threat.distance(discrete)
        share = torch.ones_like(spent)
        if threat.norm < math.inf:
            left = (threat.budget**threat.norm - spent**threat.norm).relu() ** (1 / threat.norm)
            share = (left / threat.distance(self.continuous)).nan_to_num(0).clamp_max(1)
        candidate = discrete + (1 - ROUNDING_ROOM) * share[:, None] * self.continuous
        value = self._value(candidate)
        better = threat.within(spent) & (value > self.highest)
        self.best = candidate.where(better[:, None], self.best)
        self.highest = value.where(better, self.highest)

    def mutated(self) -> Tensor:
        """Give one discrete column of each row a random value, or make it the 1 of its group.

        Half of the rows keep their best changes so far. The others drop them, which frees their budget.
        """
        kept = self.best * (torch.rand_like(self.best[:, :1]) < 0.5)
        movable = self.columns.whole & (self.low < self.high)
        column = (torch.rand_like(self.best) * movable).argmax(1, keepdim=True)
        chosen = torch.zeros_like(movable).scatter_(1, column, True)
        in_group = (self.columns.group == self.columns.group[column]) & (self.columns.group >= 0)
        drawn = self.low.lerp(self.high, torch.rand_like(self.best))
        return self.high.where(chosen, self.low).where(in_group, drawn.where(chosen, kept))

    def _value(self, perturbation: Tensor) -> Tensor:
        with torch.no_grad():
            return self.loss(self.threat.unflatten(self.threat.nearest_valid(self.clean, perturbation)))
