"""The greedy pixel attack of Pócoš et al. (2022)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advgeom.attacks.goal import Goal
from advgeom.attacks.method import Method, State
from advgeom.attacks.task import Task
from advgeom.core.validation import require_count


@dataclass(frozen=True, kw_only=True)
class GreedyPixel(Method):
    """Take the unused pixel of largest absolute gradient, give it the best of a grid of values, and repeat.

    This is the L0 attack of Pócoš et al. (2022), with two departures. A colour pixel is searched one channel
    at a time. And a gradient that points out of the bounds counts as zero, since that pixel would use up a
    step without helping.

    Parameters
    ----------
    steps
        The most pixels. An input stops at its first success.
    values
        The size of the grid, which spans the bounds, or without bounds ten times the input's size.
    """

    steps: int = 50
    values: int = 10
    norm: ClassVar[float] = 0

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_count("values", self.values, 2)

    def start(self, task: Task) -> State:
        pixels = task.clean.shape[1] // task.threat.channels
        return State(
            perturbation=torch.zeros_like(task.clean),
            used=task.clean.new_zeros(len(task), pixels, dtype=torch.bool),
        )

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.perturbation, Goal.cross_entropy, gradient=True)
        low, high = task.finite_box
        pixels = state.used.shape[1]
        free = torch.where(now.gradient > 0, high > 0, low < 0)
        pull = (now.gradient.abs() * free).view(len(task), -1, pixels).sum(1)
        strongest, pixel = pull.masked_fill(state.used, -math.inf).max(1, keepdim=True)
        state.used.scatter_(1, pixel, True)
        loss = now.value
        for channel in range(task.threat.channels):
            loss = self._set_best_value(task, state.perturbation, pixel + channel * pixels, loss)
        return index + 1 == self.steps or task.found | (strongest[:, 0] <= 0)

    def _set_best_value(self, task: Task, perturbation: Tensor, feature: Tensor, loss: Tensor) -> Tensor:
        """Try the grid on one feature of each row, keep a value that raises the loss, and return the loss."""
        low, high = task.finite_box
        grid = torch.linspace(0, 1, self.values, dtype=low.dtype, device=low.device)
        values = low.gather(1, feature).lerp(high.gather(1, feature), grid)
        trials = perturbation.repeat_interleave(self.values, 0)
        trials.scatter_(1, feature.repeat_interleave(self.values, 0), values.view(-1, 1))
        losses = task.repeat(self.values).evaluate(trials, Goal.cross_entropy).value
        highest, choice = losses.view(len(task), -1).max(1, keepdim=True)
        perturbation.scatter_(1, feature, values.gather(1, choice) * (highest > loss[:, None]))
        return loss.maximum(highest[:, 0])
