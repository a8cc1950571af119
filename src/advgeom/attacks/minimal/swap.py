"""A local search for fewer pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.method import Method, State
from advgeom.attacks.task import Task
from advgeom.core.synchronisation import free_to_read

GRACE = 20  # further steps for a row that has no example yet, and is still adding pixels


@dataclass(frozen=True)
class Swap(Method):
    """Try to meet the goal with one pixel fewer than the best example has.

    Each step trades up to two pixels that add little to the margin for unused ones whose gradient
    promises most, and adjusts the values of the others. The gradient is a poor guide to so large a
    perturbation, so choices are noisy, pixels tried lately are held back, and a trade stands only if the
    margin falls by less than a tolerance, which shrinks to zero. A row stops when a quarter of the
    steps pass without progress.
    """

    steps: int

    def start_from(self, task: Task, perturbation: Tensor) -> State:
        """Start from the strong pixels of `perturbation`, or from the best example if that has no more."""
        low, high = task.finite_box
        pixels = perturbation.view(len(task), task.threat.channels, -1)
        strength = (pixels.abs() / (high - low).view_as(pixels)).nan_to_num(0).amax(1, keepdim=True)
        perturbation = (pixels * (strength > 0.25 * strength.amax(2, keepdim=True))).flatten(1)
        sparser = task.best_score < 1 + task.threat.distance(perturbation, 0)
        perturbation = task.best.where(sparser[:, None], perturbation)
        zero, tried = task.clean.new_zeros(len(task)), torch.zeros_like(strength[:, 0])
        return State(
            trial=perturbation, perturbation=perturbation, gradient=perturbation, average=torch.zeros_like(perturbation), tried=tried,
            value=zero - math.inf, highest=zero - math.inf, idle=zero, gap=task.clean_margin.abs(),
        )  # fmt: skip

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.trial, gradient=True)
        accepted = now.value >= state.value - 0.03 * max(0, 1 - index / self.steps) * state.gap
        state.perturbation = now.perturbation.where(accepted[:, None], state.perturbation)
        state.gradient = now.gradient.where(accepted[:, None], state.gradient)
        state.average = state.average.lerp(now.gradient, max(0.2, 1 / (index + 1)))
        state.idle = (state.idle + 1) * (now.value <= state.highest + 0.002 * state.gap)
        # A success lowers the count, and margins at the old count are no standard for the new one.
        state.value = now.value.where(accepted, state.value).masked_fill(now.met, -math.inf)
        state.highest = now.value.maximum(state.highest).masked_fill(now.met, -math.inf)
        state.trial = _trade(task, state, task.normal(state.tried.shape[1] + 2, index))
        over = index >= self.steps + GRACE or task.found & (index >= self.steps)
        return over | (task.best_score < 2) | (state.idle >= max(8, self.steps / 4))


def _trade(task: Task, state: State, noise: Tensor) -> Tensor:
    def by_pixel(values: Tensor) -> Tensor:
        return values.view(len(task), task.threat.channels, -1)

    chance, stride, jitter = noise[:, 0], noise[:, 1].abs(), noise[:, 2:]
    used = by_pixel(state.perturbation != 0).any(1)
    count = used.sum(1)
    allowed = (task.best_score - 1).minimum(count + 1 + count // 4).long().clamp(0, used.shape[1])
    trades = ((chance > -1).long() + (chance > 0.7)).minimum(allowed) * (count <= allowed)
    staying = (allowed - trades).minimum(count)

    low, high = task.finite_box
    slope = state.gradient.lerp(state.average, 0.3)
    extreme = high.where(slope > 0, low)
    worth = by_pixel(slope * state.perturbation).sum(1)
    worth.addcmul_(jitter, (0.25 * worth.abs().sum(1) / count.clamp_min(1))[:, None])
    promise = by_pixel(slope * extreme).sum(1) * (1 + 0.2 * jitter) / (1 + state.tried)
    stay = _highest(worth.masked_fill_(~used, -math.inf), staying)[:, None]
    enter = _highest(promise.masked_fill_(used, -math.inf), allowed - staying)
    state.tried = (0.95 * state.tried).add_(enter, alpha=0.5)

    width = high - low
    push = (by_pixel(state.gradient * width) * stay).flatten(1)
    push *= (0.5 * stride / push.abs().amax(1)).nan_to_num(0, 0)[:, None]
    adjusted = state.perturbation.addcmul(push, width).clamp_(*task.box)
    return (by_pixel(adjusted) * stay).addcmul_(by_pixel(extreme), enter[:, None]).flatten(1)


def _highest(values: Tensor, counts: Tensor) -> Tensor:
    """1 at each row's `counts` highest values, and 0 elsewhere or where a value is -inf."""
    top = values.topk(max(1, int(counts.max())) if free_to_read(values.device) else values.shape[1])
    taken = torch.arange(top.values.shape[1], device=values.device) < counts[:, None]
    return torch.zeros_like(values).scatter_(1, top.indices, (taken & (top.values > -math.inf)).to(values))
