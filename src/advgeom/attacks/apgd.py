"""Auto-PGD."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from advgeom.attacks.ball import ascent, project, random_start
from advgeom.attacks.goal import Goal, rivals
from advgeom.attacks.method import Method, State, iterate, require_norm
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive


@dataclass(frozen=True)
class APGD(Method):
    """PGD with momentum, whose step halves when the loss stops rising (Croce and Hein 2020).

    loss="ce" is one run on the cross-entropy. loss="dlr" is one run on the targeted ratio of logits
    for each of the `targets` strongest wrong classes. Each input stops at its first success.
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
        points, at, share = {}, 0, 0.22
        while at < self.steps:
            at += (gap := max(1, round(share * self.steps)))
            points[at], share = gap, max(share - 0.03, 0.06)
        return points

    def run(self, task: Task) -> None:
        if self.loss == "ce" or task.goal.targeted:
            iterate(self, task.fork(self.loss == "dlr")[~task.found])
            return
        # The strongest rival fools most of what can be fooled. The others then share their passes.
        for classes in rivals(task.logits, task.label, self.targets).tensor_split([1], 1):
            aimed = task.repeat(classes.shape[1]).aim(classes.flatten())
            iterate(self, aimed.fork(classes.flatten() + 1)[~aimed.found])

    def start(self, task: Task) -> State:
        change, zero = random_start(task, self.norm), task.clean.new_zeros(len(task))
        worst = zero - math.inf
        return State(
            change=change, previous=change, best=change, best_gradient=change, rises=zero, halved=zero == 0,
            step_size=zero + 2 * self.budget, value=worst, highest=worst, judged=worst,
        )  # fmt: skip

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.change, Goal.odds if self.loss == "ce" else Goal.ratio, gradient=True)
        if index == self.steps:
            return True
        change, gradient, better = state.change, now.gradient, (now.value > state.highest)[:, None]
        state.best, state.best_gradient = (
            change.where(better, state.best),
            gradient.where(better, state.best_gradient),
        )
        state.rises = state.rises + (now.value > state.value) * (index > 0)
        state.value, state.highest = now.value, now.value.maximum(state.highest)
        if index in self.checkpoints:
            stalled = ~state.halved & (state.highest <= state.judged)
            state.halved = stalled | (state.rises <= 0.75 * self.checkpoints[index])
            state.step_size = state.step_size / (1 + state.halved)
            state.judged, state.rises = state.highest, torch.zeros_like(state.rises)
            change = state.best.where(state.halved[:, None], change)
            gradient = state.best_gradient.where(state.halved[:, None], gradient)
        ahead = project(
            task, change.addcmul(state.step_size[:, None], ascent(gradient, self.norm)), self.norm
        )
        if index:
            ahead = project(task, ahead.lerp_(2 * change - state.previous, 0.25), self.norm)
        state.previous, state.change = change, ahead
        return task.found
