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
    """Take the unused pixel of largest absolute gradient, give it the best of `values` values, and repeat.

    Stops at success or after `steps` pixels. Two departures from the paper: a colour pixel is searched
    one channel at a time, and a gradient that points out of the bounds counts as zero, since that pixel
    would use up a step without helping. Without bounds, values span ten times the input's size.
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
        (low, high), pixels = task.finite_box, state.used.shape[1]
        free = torch.where(now.gradient > 0, high > 0, low < 0)
        pull = (now.gradient.abs() * free).view(len(task), -1, pixels).sum(1)
        strongest, pixel = pull.masked_fill(state.used, -math.inf).max(1, keepdim=True)
        state.used.scatter_(1, pixel, True)

        rows, loss = torch.arange(len(task), device=pixel.device), now.value
        trials = task.repeat(self.values)
        grid = torch.linspace(0, 1, self.values, dtype=low.dtype, device=low.device)
        for channel in range(task.threat.channels):
            feature = pixel + channel * pixels
            values = low.gather(1, feature).lerp(high.gather(1, feature), grid)
            perturbations = state.perturbation.repeat_interleave(self.values, 0)
            perturbations.scatter_(1, feature.repeat_interleave(self.values, 0), values.view(-1, 1))
            highest, choice = (
                trials.evaluate(perturbations, Goal.cross_entropy).value.view(len(task), -1).max(1)
            )
            state.perturbation.scatter_(1, feature, (values[rows, choice] * (highest > loss))[:, None])
            loss = loss.maximum(highest)
        return index + 1 == self.steps or task.found | (strongest[:, 0] <= 0)
