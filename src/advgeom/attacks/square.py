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
from advgeom.threat.model import ROUNDING_ROOM

FIRST_WINDOW = 0.8  # the share of the input that a window covers at first, as in AutoAttack
HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # of the window's area, by share of the run
FIRST_BUDGET = 1 / 256  # of the range, in every feature: where a search without a budget begins
DOUBLINGS = 100  # how often over the run its budget doubles while there is no success
SHRINKING = 0.95  # of the best distance: its budget after a success
LARGEST_BUDGET = 1e4  # times the range in every feature, which keeps the numbers finite


@dataclass(frozen=True)
class Square(Method):
    """Change one random window at a time, and keep what raises the margin (Andriushchenko et al. 2020).

    Linf is as published: the window takes the full budget, with one sign per channel. In L2 and L1 a flat
    window receives the mass of a second one, in place of the paper's concentric pattern. In L0 one pixel
    gives way to another. Windows span every axis after the channels, so signals, volumes and plain vectors
    work too.

    Parameters
    ----------
    budget
        The largest distance, which papers call epsilon.
    steps
        The most queries per input.
    norm
        0, 1, 2 or `math.inf`.
    """

    budget: float
    _: KW_ONLY
    steps: int = 5000
    norm: float = math.inf

    def __post_init__(self) -> None:
        require_positive("budget", self.budget, or_zero=True)
        require_norm(self.norm, 0, 1, 2, math.inf)
        require_count("steps", self.steps)

    @property
    def uses_gradients(self) -> bool:
        return False

    def run(self, task: Task) -> None:
        iterate(self, task[~task.found])

    def start(self, task: Task) -> State:
        return self.start_at(task, _stripes(task))

    def start_at(self, task: Task, perturbation: Tensor) -> State:
        """Return the state for going on from given perturbations."""
        size = math.floor(self.budget) if self.norm == 0 else self.budget * (1 - ROUNDING_ROOM)
        return _first_state(task, perturbation, task.clean.new_full((len(task), 1), size))

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        met = _try_window(task, state, index, self.steps)
        return index == self.steps or met


@dataclass(frozen=True)
class ShrinkingSquare(Method):
    """The same search for a minimal distance. A budget grows until a success, and shrinks after each."""

    norm: float
    steps: int

    @property
    def uses_gradients(self) -> bool:
        return False

    def run(self, task: Task) -> None:
        iterate(self, task)
        search_line(task, task.best)

    def start(self, task: Task) -> State:
        budget = torch.ones_like(task.scale)
        if self.norm:
            budget = FIRST_BUDGET * task.scale * task.clean.shape[1] ** (1 / self.norm)
        return _first_state(task, _stripes(task), budget)

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        met = _try_window(task, state, index, self.steps)
        best = task.best_score[:, None]
        below = (best.floor() - 1).minimum((SHRINKING * best).floor()) if self.norm == 0 else SHRINKING * best
        grows = index % max(1, self.steps // DOUBLINGS) == 0
        largest = task.clean.shape[1] * (LARGEST_BUDGET * task.scale if self.norm else 1)
        budget = ((1 + grows) * state.budget).minimum(below).clamp_max(largest)
        moved = budget != state.budget
        if may_have_any(moved):
            state.perturbation = _at_budget(task, state.perturbation, budget).where(moved, state.perturbation)
            state.budget = budget
            state.value = state.value.masked_fill(moved[:, 0], -math.inf)
        return index == self.steps or met & (budget[:, 0] <= 0)


def _layout(task: Task) -> tuple[int, ...]:
    """Return one input's shape as (channels, *axes)."""
    layout = task.threat.layout
    if task.threat.norm == 0:
        return task.threat.channels, task.clean.shape[1] // task.threat.channels
    return layout if len(layout) > 1 else (1, *layout)


def _stripes(task: Task) -> Tensor:
    """Draw stripes along the last axis, as published, or for L0 scattered values."""
    channels, *axes = _layout(task)
    if task.threat.norm == 0:
        return (task.uniform(task.clean.shape[1]) - 0.5).sign() * task.scale
    stripes = (task.uniform(channels * axes[-1]) - 0.5).sign().view(len(task), channels, 1, -1)
    return stripes.expand(-1, -1, math.prod(axes[:-1]), -1).flatten(1)


def _first_state(task: Task, perturbation: Tensor, budget: Tensor) -> State:
    return State(
        perturbation=_at_budget(task, perturbation, budget), budget=budget, value=budget[:, 0] - math.inf
    )


def _at_budget(task: Task, perturbation: Tensor, budget: Tensor) -> Tensor:
    """Stretch each row to its full budget. L0 keeps the largest pixels, with ties and additions at random."""
    if task.threat.norm == math.inf:
        return perturbation.sign() * budget
    if task.threat.norm != 0:
        clipped = perturbation.clamp(*task.box)
        return clipped * (budget / task.threat.distance(clipped)[:, None]).nan_to_num(0, 0)
    chance = task.uniform(perturbation.shape[1], draw=-1).view(len(task), task.threat.channels, -1)
    pixels = perturbation.view_as(chance).clamp(*(side.view_as(chance) for side in task.finite_box))
    rank = (pixels.abs().sum(1) / task.scale + 1e-3 * chance[:, 0]).argsort(descending=True).argsort()
    fresh = (chance.flip(2) - 0.5).sign() * task.scale[..., None]
    return (pixels.where(pixels.any(1, keepdim=True), fresh) * (rank < budget)[:, None]).flatten(1)


def _window(task: Task, corner: Tensor, share: float) -> Tensor:
    """Return a (rows, 1, *axes) mask over `share` of the input, placed by one uniform number per axis."""
    _, *axes = _layout(task)
    mask = torch.ones(len(task), 1, dtype=torch.bool, device=corner.device)
    for axis, length in enumerate(axes):
        side = max(1, round(length * share ** (1 / len(axes))))
        place = (
            torch.arange(length, device=corner.device) - (corner[:, axis, None] * (length - side + 1)).floor()
        )
        inside = (place >= 0) & (place < side)
        mask = mask[..., None] & inside.view(len(task), *[1] * (axis + 1), length)
    return mask


def _try_window(task: Task, state: State, index: int, steps: int) -> Tensor:
    """Propose one change per row, and keep it unless the margin falls. Return where it met the goal."""
    proposal = _propose(task, state, index, FIRST_WINDOW / 2 ** bisect.bisect_left(HALVINGS, index / steps))
    # A row whose present margin is unknown measures that in every second step.
    proposal = proposal.where(state.value.isfinite()[:, None] | (index % 2 == 1), state.perturbation)
    now = task.evaluate(proposal.clamp(*task.box))
    state.perturbation = proposal.where((now.value >= state.value)[:, None], state.perturbation)
    state.value = now.value.maximum(state.value)
    return now.met


def _propose(task: Task, state: State, index: int, share: float) -> Tensor:
    norm = task.threat.norm
    channels, *axes = _layout(task)
    signs, here, there = task.uniform(channels + 2 * len(axes), index + 1).split(
        [channels, len(axes), len(axes)], 1
    )
    per_row = (len(task), -1, *[1] * len(axes))
    signs = (signs - 0.5).sign().view(per_row)
    old = state.perturbation.view(len(task), channels, *axes)
    window = _window(task, here, share if norm else 0)
    if norm == math.inf:  # a window that would change nothing takes the opposite signs
        values = signs * state.budget.view(per_row)
        idle = (values.where(window, old) == old).flatten(1).all(1)
        return (values * (1 - 2 * idle.view(per_row))).where(window, old).flatten(1)
    if norm == 0:  # a random changed pixel gives way to the new one
        rank = old.any(1).cumsum(1)
        kept = rank != (there * rank[:, -1:]).floor() + 1
        return (signs * task.scale.view(per_row)).where(window, old * kept[:, None]).flatten(1)
    emptied = old.masked_fill(_window(task, there, share), 0)
    even_level = state.budget[:, 0] / old[0].numel() ** (1 / norm)
    level = (old - emptied).flatten(1).abs().amax(1).maximum(even_level)
    return _at_budget(task, (emptied + window * signs * level.view(per_row)).flatten(1), state.budget)
