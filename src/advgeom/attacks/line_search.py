"""A search along one direction, with forward passes alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.method import Method, State, iterate
from advgeom.attacks.task import Task

SECANT_STEPS = 6  # enough for a nearly linear margin; a row that needs more is taken to have a jump
BISECTIONS = 16  # further steps for those rows, which bring the bracket below any tolerance in use
AIM = 1.5  # times the margin tolerance, so that a secant step lands just on the side of success


@dataclass(frozen=True)
class LineSearch(Method):
    """Find the least multiple of a perturbation that meets the goal.

    The multiple grows until it succeeds, for at most `growths` steps. The margin is known at the clean
    input and is nearly linear, so false position (in its Illinois form) then needs few passes. Where the
    margin is flat or jumps, as under a reject rule or on 8-bit levels, bisection takes over. A row ends
    only once a failure and a success lie within `tolerance` of each other.
    """

    growths: int
    tolerance: float

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.trial[:, None] * state.direction)
        margin = now.value - AIM * task.tolerance
        inverse_slope = (state.trial - state.near) / (margin - state.near_margin)
        same_side = now.met == state.met
        state.near_margin = margin.where(~now.met, state.near_margin / (1 + same_side))
        state.far_margin = margin.where(now.met, state.far_margin / (1 + same_side))
        state.near = state.near.where(now.met, state.trial)
        state.far = state.trial.where(now.met, state.far)
        state.met = now.met
        bracketed = state.far.isfinite()
        state.bracket_steps = state.bracket_steps + bracketed

        growth = (-margin * inverse_slope / state.trial).nan_to_num(1)
        growth = (growth * 2 ** min(index, BISECTIONS)).where(growth > 0, 1).clamp(self.tolerance, 1)
        state.trial = self._inside(state).where(bracketed, state.trial * (1 + growth))
        tight = state.far - state.near <= self.tolerance * state.near
        spent = (state.bracket_steps >= SECANT_STEPS + BISECTIONS) | (
            ~bracketed & (index + 1 >= self.growths)
        )
        return index + 1 == self.growths + SECANT_STEPS + BISECTIONS or tight | spent

    def _inside(self, state: State) -> Tensor:
        """Choose the next trial in the bracket, far enough from both ends to close it."""
        share = (state.near_margin / (state.near_margin - state.far_margin)).nan_to_num(0.5)
        share = share.where(state.bracket_steps < SECANT_STEPS, 0.5)
        gap = torch.minimum(0.9 * self.tolerance * state.far, (state.far - state.near) / 2)
        return state.near.lerp(state.far, share).clamp(state.near + gap, state.far - gap)


def search_line(task: Task, direction: Tensor, *, growths: int = 16, tolerance: float = 1e-4) -> None:
    """Look for the nearest candidate along each row of `direction`."""
    moving = direction.any(1)
    task, direction = task[moving], direction[moving]
    zero = direction.new_zeros(len(task))
    state = State(
        direction=direction,
        trial=zero + 1,
        near=zero,
        far=zero + math.inf,
        near_margin=task.clean_margin,
        far_margin=zero,
        met=zero > 0,
        bracket_steps=zero,
    )
    iterate(LineSearch(growths, tolerance), task, state)
