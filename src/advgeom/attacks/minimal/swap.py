"""A local search for fewer pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.method import Method, State
from advgeom.attacks.smoothing import Smoothing
from advgeom.attacks.task import Task
from advgeom.core.synchronisation import free_to_read

GRACE = 20  # further steps for a row that has no candidate yet, and is still adding pixels
STRONG = 0.25  # of the strongest pixel's change: weaker ones are dropped before the first step
WORSE = 0.03  # of the clean margin: what a trade may lose at first and still stand, as in annealing
PROGRESS = 0.002  # of the clean margin: a smaller gain counts as an idle step
PATIENCE = 0.25  # the share of the steps that a row may be idle ...
LEAST_PATIENCE = 8  # ... and the fewest such steps
AVERAGE_RATE = 0.2  # at which the running mean of the gradient forgets
AVERAGE_WEIGHT = 0.7  # of that mean in the choice of pixels; one gradient is a poor guide to a large change
ONE_TRADE, TWO_TRADES = -1, 0.7  # a normal draw above these trades that many pixels: 84% and 24% of the steps
LEAVING_NOISE = 0.25  # on the worth of the pixels in use, as a share of their mean
ENTERING_NOISE = 0.2  # on the promise of the unused ones
TRIED_PENALTY = 0.5  # holds back a pixel that has just been tried ...
TRIED_DECAY = 0.95  # ... for about twenty steps
ADJUSTMENT = 0.5  # of its range: the typical move of the staying pixel with the largest gradient
GROWTH = 4  # a row with no candidate adds one pixel, and one more for every this many that it has


@dataclass(frozen=True)
class Swap(Method):
    """Try to meet the goal with one pixel fewer than the best candidate has.

    Each step trades up to two pixels that add little to the margin for unused ones whose gradient promises
    most, and adjusts the values of the others. Choices are noisy, pixels tried lately are held back, and a
    trade stands only if the margin falls by less than a tolerance, which shrinks to zero. A changed pixel
    moves so far that a smoothed backward pass predicts its effect better than the true one.
    """

    steps: int
    smoothing: float = 0

    def start_from(self, task: Task, perturbation: Tensor) -> State:
        """Start from the strong pixels of `perturbation`, or from the best candidate if that has no more."""
        low, high = task.finite_box
        pixels = by_pixel(task, perturbation)
        strength = (pixels.abs() / by_pixel(task, high - low)).nan_to_num(0).amax(1, keepdim=True)
        strong = (pixels * (strength > STRONG * strength.amax(2, keepdim=True))).flatten(1)
        best_is_sparser = task.best_score < 1 + task.threat.distance(strong)
        first = task.best.where(best_is_sparser[:, None], strong)
        zero = task.clean.new_zeros(len(task))
        return State(
            trial=first,
            perturbation=first,
            gradient=first,
            average=torch.zeros_like(first),
            tried=torch.zeros_like(strength[:, 0]),
            value=zero - math.inf,
            highest=zero - math.inf,
            idle=zero,
            gap=task.clean_margin.abs(),
        )

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.trial, gradient=True, smoothing=Smoothing(self.smoothing))
        accepted = now.value >= state.value - WORSE * max(0, 1 - index / self.steps) * state.gap
        state.perturbation = now.perturbation.where(accepted[:, None], state.perturbation)
        state.gradient = now.gradient.where(accepted[:, None], state.gradient)
        state.average = state.average.lerp(now.gradient, max(AVERAGE_RATE, 1 / (index + 1)))
        state.idle = (state.idle + 1) * (now.value <= state.highest + PROGRESS * state.gap)
        # A success lowers the count, and margins at the old count are no standard for the new one.
        state.value = now.value.where(accepted, state.value).masked_fill(now.met, -math.inf)
        state.highest = now.value.maximum(state.highest).masked_fill(now.met, -math.inf)
        state.trial = _trade(task, state, task.normal(state.tried.shape[1] + 2, index))
        if index >= self.steps + GRACE:
            return True
        stalled = state.idle >= max(LEAST_PATIENCE, PATIENCE * self.steps)
        return stalled | (task.best_score < 2) | (task.found & (index >= self.steps))


def _trade(task: Task, state: State, noise: Tensor) -> Tensor:
    """Choose the pixels that stay and those that enter, and return the next trial."""
    chance, stride, jitter = noise[:, 0], noise[:, 1].abs(), noise[:, 2:]
    used = by_pixel(task, state.perturbation != 0).any(1)
    count = used.sum(1)
    allowed = (task.best_score - 1).minimum(count + 1 + count // GROWTH).long().clamp(0, used.shape[1])
    trades = ((chance > ONE_TRADE).long() + (chance > TWO_TRADES)).minimum(allowed) * (count <= allowed)
    staying = (allowed - trades).minimum(count)

    low, high = task.finite_box
    slope = state.gradient.lerp(state.average, AVERAGE_WEIGHT)
    extreme = high.where(slope > 0, low)
    worth = by_pixel(task, slope * state.perturbation).sum(1)
    worth.addcmul_(jitter, (LEAVING_NOISE * worth.abs().sum(1) / count.clamp_min(1))[:, None])
    promise = by_pixel(task, slope * extreme).sum(1) * (1 + ENTERING_NOISE * jitter) / (1 + state.tried)
    stay = highest(worth.masked_fill_(~used, -math.inf), staying)[:, None]
    enter = highest(promise.masked_fill_(used, -math.inf), allowed - staying)
    state.tried = (TRIED_DECAY * state.tried).add_(enter, alpha=TRIED_PENALTY)

    width = high - low
    push = (by_pixel(task, state.gradient * width) * stay).flatten(1)
    push *= (ADJUSTMENT * stride / push.abs().amax(1)).nan_to_num(0, 0)[:, None]
    adjusted = state.perturbation.addcmul(push, width).clamp_(*task.box)
    return (by_pixel(task, adjusted) * stay).addcmul_(by_pixel(task, extreme), enter[:, None]).flatten(1)


def by_pixel(task: Task, values: Tensor) -> Tensor:
    """View flat rows as (rows, channels, pixels)."""
    return values.view(len(task), task.threat.channels, -1)


def highest(values: Tensor, counts: Tensor) -> Tensor:
    """Return 1 at each row's `counts` highest values, and 0 elsewhere or where a value is -inf."""
    top = values.topk(max(1, int(counts.max())) if free_to_read(values.device) else values.shape[1])
    taken = torch.arange(top.values.shape[1], device=values.device) < counts[:, None]
    return torch.zeros_like(values).scatter_(1, top.indices, (taken & (top.values > -math.inf)).to(values))
