"""Random search over windows. It reads the model's scores and never its gradient."""

import bisect
import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import Method, State, iterate, require_norm
from advgeom.attacks.task import Task
from advgeom.core.synchronisation import may_have_any
from advgeom.core.validation import require_count, require_positive

HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # of the window's area, by share of the run


@dataclass(frozen=True)
class Square(Method):
    """Change one random window at a time, and keep what raises the margin (Andriushchenko et al. 2020).

    Linf is as published: the window takes the full budget, with one sign per channel. In L2 a flat
    window receives the mass of a second one, in place of the paper's concentric pattern. Windows
    span every axis after the channels, so signals, volumes and plain vectors work too.
    """

    budget: float
    _: KW_ONLY
    steps: int = 5000
    norm: float = math.inf

    def __post_init__(self) -> None:
        require_positive("budget", self.budget, or_zero=True)
        require_norm(self.norm, 2, math.inf)
        require_count("steps", self.steps)

    def run(self, task: Task) -> None:
        iterate(self, task[~task.found])

    def start(self, task: Task) -> State:
        return _begin(task, self.norm, task.clean.new_full((len(task), 1), self.budget * (1 - 1e-5)))

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        met = _try_window(task, state, self.norm, index, self.steps)
        return index == self.steps or met


@dataclass(frozen=True)
class ShrinkingSquare(Method):
    """The same search for a minimal distance, in any of the four norms.

    Each row's budget grows until there is a success, and shrinks after each one.
    """

    norm: float
    steps: int

    def run(self, task: Task) -> None:
        iterate(self, task)
        search_line(task, task.best)

    def start(self, task: Task) -> State:
        features = task.clean.shape[1]
        guess = (
            torch.ones_like(task.scale) if self.norm == 0 else task.scale * features ** (1 / self.norm) / 256
        )
        return _begin(task, self.norm, guess)

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        met = _try_window(task, state, self.norm, index, self.steps)
        best = task.best_score[:, None]
        below = (best.floor() - 1).minimum((0.95 * best).floor()) if self.norm == 0 else 0.95 * best
        budget = (2 * state.budget).minimum(below) if index % max(1, self.steps // 100) == 0 else state.budget
        budget = budget.minimum(below).clamp_max(task.clean.shape[1] * (1e4 * task.scale if self.norm else 1))
        moved = budget != state.budget
        if may_have_any(moved):
            state.perturbation = _fit(task, state.perturbation, self.norm, budget).where(
                moved, state.perturbation
            )
            state.budget, state.value = budget, state.value.masked_fill(moved[:, 0], -math.inf)
        return index == self.steps or met & (budget[:, 0] <= 0)


def _layout(task: Task) -> tuple[int, ...]:
    """One input's shape as (channels, *axes)."""
    shape = task.threat.layout
    return shape if len(shape) > 1 else (1, *shape)


def _begin(task: Task, norm: float, budget: Tensor) -> State:
    """Stripes along the last axis, as published; for L0, scattered values."""
    channels, *axes = _layout(task)
    if norm == 0:
        perturbation = (task.uniform(task.clean.shape[1]) - 0.5) * task.scale
    else:
        stripes = (task.uniform(channels * axes[-1]) - 0.5).sign().view(len(task), channels, 1, -1)
        perturbation = stripes.expand(-1, -1, math.prod(axes[:-1]), -1).flatten(1)
    return State(
        perturbation=_fit(task, perturbation, norm, budget), budget=budget, value=budget[:, 0] - math.inf
    )


def _fit(task: Task, perturbation: Tensor, norm: float, budget: Tensor) -> Tensor:
    """`perturbation` at the full budget. For L0: its largest pixels, with ties and additions drawn at random."""
    if norm == math.inf:
        return perturbation.sign() * budget
    if norm != 0:
        perturbation = perturbation.clamp(*task.box)
        return perturbation * (budget / task.threat.distance(perturbation, norm)[:, None]).nan_to_num(0, 0)
    chance = task.uniform(perturbation.shape[1]).view(len(task), task.threat.channels, -1)
    pixels = perturbation.view_as(chance).clamp(*(side.view_as(chance) for side in task.finite_box))
    order = (pixels.abs().sum(1) / task.scale + 1e-3 * chance[:, 0]).argsort(descending=True).argsort()
    fresh = (chance.flip(2) - 0.5).sign() * task.scale[..., None]
    return (pixels.where(pixels.any(1, keepdim=True), fresh) * (order < budget)[:, None]).flatten(1)


def _window(task: Task, corner: Tensor, share: float) -> Tensor:
    """A (rows, 1, *axes) mask over `share` of the input, placed by one uniform number per axis."""
    _, *axes = _layout(task)
    mask = torch.ones(len(task), 1, dtype=torch.bool, device=corner.device)
    for axis, length in enumerate(axes):
        side = max(1, round(length * share ** (1 / len(axes))))
        place = (
            torch.arange(length, device=corner.device) - (corner[:, axis, None] * (length - side + 1)).floor()
        )
        mask = mask[..., None] & ((place >= 0) & (place < side)).view(len(task), *[1] * (axis + 1), length)
    return mask


def _try_window(task: Task, state: State, norm: float, index: int, steps: int) -> Tensor:
    """Propose one perturbation per row, and keep it unless the margin falls. Returns where it met the goal."""
    channels, *axes = _layout(task)
    draws = task.uniform(channels + 2 * len(axes), index + 1)
    signs, here, there = draws.split([channels, len(axes), len(axes)], 1)
    share = 0.0 if norm == 0 else 0.8 / 2 ** bisect.bisect_left(HALVINGS, index / steps)
    perturbation, window = state.perturbation.view(len(task), channels, *axes), _window(task, here, share)
    spread = (len(task), -1, *[1] * len(axes))
    signs = (signs - 0.5).sign().view(spread)
    if norm == math.inf:
        values = signs * state.budget.view(spread)
        proposal = values.where(window, perturbation)
        idle = (proposal == perturbation).flatten(1).all(1)
        proposal = (values * (1 - 2 * idle.view(spread))).where(window, perturbation).flatten(1)
    elif norm == 0:  # a random changed pixel gives way to the new one
        pixels = state.perturbation.view(len(task), task.threat.channels, -1)
        rank = pixels.any(1).cumsum(1)
        kept = rank != (there[:, :1] * rank[:, -1:]).floor() + 1
        room = (pixels * kept[:, None]).view_as(perturbation)
        proposal = (signs * task.scale.view(spread)).where(window, room).flatten(1)
    else:
        emptied = perturbation.masked_fill(_window(task, there, share), 0)
        level = (
            (perturbation - emptied)
            .flatten(1)
            .abs()
            .amax(1)
            .maximum(state.budget[:, 0] / perturbation[0].numel() ** (1 / norm))
        )
        proposal = _fit(task, (emptied + window * signs * level.view(spread)).flatten(1), norm, state.budget)
    proposal = proposal.where(state.value.isfinite()[:, None] | (index % 2 == 1), state.perturbation)
    now = task.evaluate(proposal.clamp(*task.box))
    state.perturbation = proposal.where((now.value >= state.value)[:, None], state.perturbation)
    state.value = now.value.maximum(state.value)
    return now.met
