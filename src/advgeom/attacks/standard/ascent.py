"""PGD on the margin with a smoothed backward pass, and a race between target classes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.method import Method, State, iterate
from advgeom.attacks.minimal.linearised import NOISY_RATE, Phase
from advgeom.attacks.minimal.rounds import Annealing
from advgeom.attacks.steps import random_start, steepest_ascent
from advgeom.attacks.task import Task

LEAST_STEP = 0.003  # of the budget, so that the last steps still move


@dataclass(frozen=True)
class SmoothedAscent(Method):
    """Projected steepest ascent on the margin, from a random start, in Linf or L2.

    A phase's rate is the step size and its noise the jitter of the point, both in budgets. The state's
    `highest` is the best margin that each row has reached.
    """

    phases: tuple[Phase, ...]

    def start(self, task: Task) -> State:
        return State(perturbation=random_start(task), highest=torch.full_like(task.tolerance, -math.inf))

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        phase, threat = self.phases[index], task.threat
        point = state.perturbation
        if phase.noise and phase.rate > NOISY_RATE:
            features = point.shape[1]
            spread = phase.noise * math.sqrt(phase.rate) * threat.budget / features ** (1 / threat.norm)
            point = task.project(point.add(task.normal(features, index + 1), alpha=spread))
        now = task.evaluate(point, gradient=True, smoothing=phase.smoothing)
        state.highest = state.highest.maximum(now.value)
        gradient = now.gradient
        if threat.norm == 2:  # a feature at its bound would take up the step's length to no effect
            low, high = task.box
            gradient = gradient * torch.where(gradient > 0, point < high, point > low)
        step_size = (phase.rate + LEAST_STEP) * threat.budget
        state.perturbation = task.project(
            state.perturbation.add(steepest_ascent(gradient, threat.norm), alpha=step_size)
        )
        return index + 1 == len(self.phases) or task.found


@dataclass(frozen=True, kw_only=True)
class Ascent(Annealing):
    """One run of `SmoothedAscent` toward each of an input's most promising classes, several times over."""

    classes: int = 1
    copies: int = 1
    steps: int
    from_best: bool = False  # start at the best point so far, and not at a random one

    def run(self, task: Task, classes: Tensor) -> Tensor:
        """Aim at `classes`, of shape (rows, classes), and return them in the order of the margins reached."""
        targets = classes.repeat_interleave(self.copies, 1)
        lanes = task.repeat(targets.shape[1]).aim(targets.flatten())
        lanes = lanes.fork(torch.arange(len(lanes), device=classes.device) % targets.shape[1])
        method = SmoothedAscent(self.phases(self.steps))
        state = method.start(lanes)
        if self.from_best:
            state.perturbation = lanes.near_miss
        highest = iterate(method, lanes, state).highest.view(len(task), -1, self.copies).amax(2)
        return classes.gather(1, highest.argsort(dim=1, descending=True, stable=True))
