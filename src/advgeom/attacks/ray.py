"""A search along one direction, with forward passes alone."""

import math
from dataclasses import dataclass

from torch import Tensor

from advgeom.attacks.method import Method, State, iterate
from advgeom.attacks.task import Task


@dataclass(frozen=True)
class Ray(Method):
    """Find the least multiple of a change that meets the goal.

    The margin is known at the clean input and nearly linear, so false position (the Illinois form)
    needs few passes. Where it is flat or jumps, as on 8-bit levels, the search falls back on halving.
    """

    steps: int
    tolerance: float

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.trial[:, None] * state.change)
        margin = now.value - 1.5 * task.slack
        again = now.met == state.met
        secant = (state.trial - state.near) / (margin - state.below)
        state.below = margin.where(~now.met, state.below / (1 + again))
        state.above = margin.where(now.met, state.above / (1 + again))
        state.near, state.far = state.near.where(now.met, state.trial), state.trial.where(now.met, state.far)
        state.met, width = now.met, state.far - state.near

        share = (state.below / (state.below - state.above)).nan_to_num(0.5).clamp(0.001, 0.999)
        inside = state.near + width * (0.5 if task.domain.coarse and index % 2 else share)
        stretch = (-margin * secant / state.trial).nan_to_num(1)
        beyond = state.trial * (1 + (stretch * 2**index).where(stretch > 0, 1).clamp(self.tolerance, 1))
        state.trial = inside.where(width.isfinite(), beyond)
        close = now.met & (margin * secant.abs() <= self.tolerance * state.far)
        return index + 1 == self.steps or close | (width <= self.tolerance * state.near)


def search_ray(task: Task, change: Tensor, *, steps: int = 16, tolerance: float = 1e-4) -> None:
    """Book the nearest example along each row of `change`."""
    moving = change.any(1)
    task, change = task[moving], change[moving]
    zero = change.new_zeros(len(task))
    state = State(
        change=change,
        trial=zero + 1,
        near=zero,
        far=zero + math.inf,
        below=task.clean_margin,
        above=zero,
        met=zero > 0,
    )
    iterate(Ray(steps + 12 * task.domain.coarse, tolerance), task, state)
