"""The two attacks of Paiton et al. (2020, Figure 6), with every iterate returned."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.goal import Goal
from advgeom.attacks.method import State, iterate
from advgeom.attacks.pgd import SignDescent
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.attacks.search import SearchModel
from advgeom.attacks.smoothing import SmoothedBackward
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import Bounds, as_box, as_inputs, as_labels, require_count, require_positive
from advgeom.models.borrowing import Model
from advgeom.models.classifier import open_classifier
from advgeom.models.open_model import differentiate
from advgeom.models.outputs import Selector
from advgeom.response.open_response import MAX_DIFFERENCED, central_differences, open_response
from advgeom.threat.norms import unit_length

MAX_PATH_VALUES = 1 << 28  # values in all iterates together, which take 1 GB


def neuron_attack(
    response: Model,
    units: Any,
    start: Any,
    *,
    step_size: float,
    steps: int = 50,
    budget: float | None = None,
    bounds: Bounds = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Any:
    """Return the iterates of gradient ascent on neuron units[i] from start[i].

    Each step is x <- clip(x + step_size * g / |g|), where g is the gradient of the neuron's response. Paiton
    et al. (2020) step by g itself, which changes the speed along the path and not its course.

    Parameters
    ----------
    response, batch_size, seed
        As for `curvature`. A missing gradient is replaced by finite differences.
    units
        The neuron that each path climbs.
    start
        The stimuli from which the paths begin, as (paths, ...).
    step_size
        The L2 length of a step.
    steps
        How many steps each path takes.
    budget
        The largest Linf distance from the start, or None for no limit.
    bounds
        (lower, upper), as numbers or per feature, or None.

    Returns
    -------
    Tensor or ndarray
        The iterates, as (paths, steps + 1, ...). They are an array if the function is given arrays.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, a start lies outside the bounds, or the paths would take over 1 GB.

    Examples
    --------
    >>> neuron_attack(lambda s: s, [1], torch.zeros(1, 2), step_size=0.5, steps=2)[0].tolist()
    [[0.0, 0.0], [0.0, 0.5], [0.0, 1.0]]
    """
    if budget is not None:
        require_positive("budget", budget, or_zero=True)
    require_positive("step_size", step_size)
    with open_response(response, start, "start", batch_size, seed) as (opened, x):
        chosen = opened.as_units(units, len(x))
        path = _standing_paths(opened.flatten(x), steps)
        lower, upper = (opened.flatten(side) for side in as_box(bounds, x))
        if budget is not None:
            lower = lower.maximum(path[:, 0] - budget)
            upper = upper.minimum(path[:, 0] + budget)
        for step in range(steps):
            uphill = unit_length(opened.gradients(path[:, step], chosen))
            path[:, step + 1] = (path[:, step] + step_size * uphill).clamp(lower, upper)
    return opened.as_given(path.reshape(len(x), steps + 1, *opened.shape))


def classifier_attack(
    model: Model,
    x: Any,
    target: Any,
    *,
    step_size: float = 0.005,
    steps: int = 200,
    confidence: float = 0.9,
    bounds: Bounds = (0, 1),
    output: Selector = None,
    batch_size: int | None = None,
) -> Tensor:
    """Return the iterates of `attacks.SignDescent`, the attack of Paiton et al. (2020) on a classifier.

    Each step is x <- clip(x + step_size * sign(grad log p(target | x))). The iterates are for drawing. To
    measure robustness use `attack`, which confirms its results.

    Parameters
    ----------
    model
        A module, a function or a `Classifier`.
    x
        The inputs, of shape (n, ...).
    target
        The class toward which each input is moved.
    step_size
        The change of each feature in one step.
    steps
        How many steps each path has.
    confidence
        A path stands still once the target's probability reaches this.
    bounds, output, batch_size
        As for `attack`.

    Returns
    -------
    Tensor
        The iterates, as (n, steps + 1, ...).

    Raises
    ------
    AdvgeomError
        If an argument is invalid, `x` lies outside the bounds, or the paths would take over 1 GB.

    Examples
    --------
    >>> x = torch.tensor([[0.75, 0.25]])
    >>> classifier_attack(lambda s: 10 * s, x, [1], step_size=0.25, steps=3)[0].tolist()
    [[0.75, 0.25], [0.5, 0.5], [0.25, 0.75], [0.25, 0.75]]
    """
    require_positive("confidence", confidence)
    x = as_inputs(x)
    with open_classifier(model, x, output=output, batch_size=batch_size) as opened:
        classifier = opened.taken_as_plain()
        targets = as_labels(target, len(x), classifier.classes, "target")
        working_type = torch.promote_types(x.dtype, torch.float32)
        path = _standing_paths(x.flatten(1).to(classifier.device, working_type), steps)
        method = _RecordedSignDescent(step_size=step_size, steps=steps, path=path)
        options = AttackOptions(target=targets, bounds=bounds, channel_axis=None)
        task = PlannedAttack(classifier, x, None, method, options).task(torch.arange(len(x)))
        goal = _ReachProbability(targeted=True, confidence=confidence)
        task = replace(task, goal=goal, search=_SearchWithDifferences(classifier))
        last_steps = iterate(method, task, method.start(task)).last_step
    for row, last in enumerate(last_steps.tolist()):
        path[row, last + 1 :] = path[row, last]
    return path.reshape(len(x), steps + 1, *x.shape[1:]).to(x)


@dataclass(frozen=True, kw_only=True)
class _RecordedSignDescent(SignDescent):
    """`SignDescent` that writes each iterate into `path`, and notes each row's last step in its state."""

    path: Tensor

    def start(self, task: Task) -> State:
        return State(**vars(super().start(task)), last_step=torch.zeros_like(task.rows))

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        self.path[task.rows, index] = task.threat.apply(task.clean, state.perturbation)
        state.last_step = torch.full_like(task.rows, index)
        return super().step(task, state, index)


class _ReachProbability(Goal):
    """The target's probability must reach `confidence`, whether or not that makes it the predicted class."""

    def margin(self, logits: Tensor, label: Tensor, target: Tensor | None) -> Tensor:
        assert self.confidence is not None
        needed = math.log(self.confidence / (1 - self.confidence)) if self.confidence < 1 else math.inf
        return self.cross_entropy(logits, label, target) - needed


class _SearchWithDifferences(SearchModel):
    """Takes the gradient from finite differences if a model with few enough features has none."""

    def gradient(
        self, x: Tensor, loss: Callable[[Tensor], Tensor], smoothed: SmoothedBackward | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits, value, slope = super().gradient(x, loss, smoothed)
        if x[0].numel() > MAX_DIFFERENCED or slope.any():
            return logits, value, slope
        loss_by_logit = differentiate(loss, logits)
        assert loss_by_logit is not None
        return logits, value, torch.stack(list(map(self._differences, x, loss_by_logit)))

    def _differences(self, x: Tensor, weights: Tensor) -> Tensor:
        """Estimate the gradient of a weighted sum of one input's logits."""

        def weighted_sum(points: Tensor) -> Tensor:
            return self.classifier.logits(points.reshape(-1, *x.shape)) @ weights

        return central_differences(weighted_sum, x.flatten(), self.classifier.precision).reshape(x.shape)


def _standing_paths(start: Tensor, steps: int) -> Tensor:
    """Return (n, steps + 1, features) paths that stay at their flat starts, to be filled in."""
    require_count("steps", steps)
    if (steps + 1) * start.numel() > MAX_PATH_VALUES:
        raise AdvgeomError(f"{len(start)} paths of {steps} steps take over 1 GB. Ask for fewer of either.")
    return start[:, None].repeat(1, steps + 1, 1)
