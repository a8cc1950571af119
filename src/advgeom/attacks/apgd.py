"""Auto-PGD."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from advgeom.attacks.goal import Goal
from advgeom.attacks.method import Method, State, iterate, require_norm
from advgeom.attacks.steps import random_start, steepest_ascent
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive

# All of these are the paper's.
FIRST_PERIOD = 0.22  # the share of the steps before the first checkpoint
PERIOD_DECREASE = 0.03
SHORTEST_PERIOD = 0.06
RISING_SHARE = 0.75  # of a period's steps that must raise the loss, or the step size halves
MOMENTUM = 0.25


@dataclass(frozen=True)
class APGD(Method):
    """PGD with momentum, whose step size halves when the loss stops rising (Croce and Hein 2020).

    With z = P(d + step_size * s(grad L)) as in `PGD`, each step is d <- P(d + 0.75 (z - d) + 0.25 (d -
    d_old)). Each input stops at its first success.

    Parameters
    ----------
    budget
        The largest distance, which papers call epsilon.
    steps
        The steps of each run.
    norm
        2 or `math.inf`.
    loss
        "ce" is one run on the cross-entropy. "dlr" is one run on the targeted difference-of-logits ratio for
        each of the strongest wrong classes.
    targets
        How many classes those are.
    """

    budget: float
    _: KW_ONLY
    steps: int = 100
    norm: float = math.inf
    loss: Literal["ce", "dlr"] = "ce"
    targets: int = 9

    def __post_init__(self) -> None:
        require_positive("budget", self.budget, or_zero=True)
        require_norm(self.norm, 2, math.inf)
        require_count("steps", self.steps)
        require_count("targets", self.targets)
        if self.loss not in ("ce", "dlr"):
            raise AdvgeomError(f'loss is {self.loss!r}, but must be "ce" or "dlr".')

    @cached_property
    def checkpoints(self) -> dict[int, int]:
        """The steps at which progress is judged, each with the number of steps since the one before."""
        periods = {}
        step, share = 0, FIRST_PERIOD
        while step < self.steps:
            period = max(1, round(share * self.steps))
            step += period
            periods[step] = period
            share = max(share - PERIOD_DECREASE, SHORTEST_PERIOD)
        return periods

    def run(self, task: Task) -> None:
        if self.loss == "ce" or task.goal.targeted:
            iterate(self, task.fork(self.loss == "dlr")[~task.found])
            return
        # The strongest class fools most of what can be fooled. The others then share their passes.
        wrong = task.goal.strongest_wrong_classes(task.logits, task.label, self.targets)
        for classes in wrong.tensor_split([1], 1):
            aimed = task.repeat(classes.shape[1]).aim(classes.flatten())
            iterate(self, aimed.fork(classes.flatten() + 1)[~aimed.found])

    def start(self, task: Task) -> State:
        perturbation = random_start(task)
        zero = task.clean.new_zeros(len(task))
        return State(
            perturbation=perturbation,
            previous=perturbation,
            best=perturbation,
            best_gradient=perturbation,
            rises=zero,
            halved=zero == 0,
            step_size=zero + 2 * self.budget,
            value=zero - math.inf,
            highest=zero - math.inf,
            highest_at_checkpoint=zero - math.inf,
        )

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        loss = Goal.cross_entropy if self.loss == "ce" else Goal.dlr
        now = task.evaluate(state.perturbation, loss, gradient=True)
        if index == self.steps:
            return True
        here, gradient = state.perturbation, now.gradient
        better = (now.value > state.highest)[:, None]
        state.best = here.where(better, state.best)
        state.best_gradient = gradient.where(better, state.best_gradient)
        state.rises = state.rises + (now.value > state.value) * (index > 0)
        state.value = now.value
        state.highest = now.value.maximum(state.highest)
        if index in self.checkpoints:
            self._halve_where_stalled(state, self.checkpoints[index])
            here = state.best.where(state.halved[:, None], here)
            gradient = state.best_gradient.where(state.halved[:, None], gradient)
        ahead = task.project(here.addcmul(state.step_size[:, None], steepest_ascent(gradient, self.norm)))
        if index:
            ahead = task.project(ahead.lerp_(2 * here - state.previous, MOMENTUM))
        state.previous = here
        state.perturbation = ahead
        return task.found

    def _halve_where_stalled(self, state: State, period: int) -> None:
        no_progress = ~state.halved & (state.highest <= state.highest_at_checkpoint)
        state.halved = no_progress | (state.rises <= RISING_SHARE * period)
        state.step_size = state.step_size / (1 + state.halved)
        state.highest_at_checkpoint = state.highest
        state.rises = torch.zeros_like(state.rises)
