"""A search for fewer pixels where many faint ones do more than a few strong ones.

On a large image, a pixel's effect on a deep network often levels off long before the pixel reaches its bound.
`Swap` then gains nothing, since it saturates each pixel that enters, and removes one at a time. This search
is iterative hard thresholding (Blumensath and Davies 2009), with a count that adapts as in FMN (Pintor et al.
2021).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from advgeom.attacks.method import Method, State
from advgeom.attacks.minimal.swap import by_pixel, highest
from advgeom.attacks.smoothing import Smoothing
from advgeom.attacks.task import Task

MANY_PIXELS = 1024  # on an image of this size, `Swap` alone still does better
FIRST_STEP, LAST_STEP = 0.6, 0.15  # in lengths of the perturbation
CUT = 0.15  # the share of the pixels that the first success drops; it falls to nothing over the run
REGROWTH = 0.25  # times that: the share that a failure brings back ...
GROWTH = 0.1  # ... and the share that it adds while there is no candidate ...
NEAR = 1.5  # ... within this many times the count
FEW = 8  # pixels, below which a row is left to `Swap`
MEMORY = 0.3  # the weight of earlier gradients
SMOOTHING = Smoothing(0.12)


@dataclass(frozen=True)
class Pruning(Method):
    """Step along the gradient and keep only the largest pixels: fewer after each success."""

    steps: int

    @staticmethod
    def suits(task: Task) -> bool:
        """Say whether the inputs are large enough for this search."""
        return task.clean.shape[1] // task.threat.channels > MANY_PIXELS

    def start_from(self, task: Task, perturbation: Tensor) -> State:
        """Start with the number of equal pixels that would have the sum and the length of `perturbation`."""
        energy = _energy(task, perturbation)
        count = (energy.sqrt().sum(1).square() / energy.sum(1)).nan_to_num(1).ceil()
        return State(perturbation=perturbation, gradient=torch.zeros_like(perturbation), count=count)

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        kept = highest(_energy(task, state.perturbation), state.count.long())
        trial = (by_pixel(task, state.perturbation) * kept[:, None]).flatten(1)
        now = task.evaluate(trial, gradient=True, smoothing=SMOOTHING)
        gradient = state.gradient = now.gradient.lerp(state.gradient, MEMORY if index else 0)
        remaining = 1 - index / self.steps
        state.count = _next_count(task, state.count, now.met, CUT * remaining)

        free = _energy(task, gradient * torch.where(gradient > 0, trial < task.box[1], trial > task.box[0]))
        steepness = (free * highest(free, state.count.long())).sum(1).sqrt()
        length = (LAST_STEP + (FIRST_STEP - LAST_STEP) * remaining) * vector_norm(trial, dim=1)
        state.perturbation = trial.addcmul((length / steepness).nan_to_num(0, 0)[:, None], gradient)
        state.perturbation.clamp_(*task.box)
        return index + 1 == self.steps or task.best_score < FEW


def _next_count(task: Task, count: Tensor, met: Tensor, cut: float) -> Tensor:
    """Return how many pixels the next trial has. It is always fewer than the best candidate has."""
    near = task.best_score < NEAR * count
    after_failure = torch.where(near, count * (1 + REGROWTH * cut), (count * (1 + GROWTH)).ceil())
    return (count * (1 - cut)).where(met, after_failure).minimum(task.best_score - 1).floor().clamp_min(1)


def _energy(task: Task, values: Tensor) -> Tensor:
    return by_pixel(task, values).square().sum(1)
