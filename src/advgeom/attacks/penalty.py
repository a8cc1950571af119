"""Carlini-Wagner and its elastic-net form: a penalty on the size, traded against the margin."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from advgeom.attacks.crossing import cross
from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import Method, State, iterate
from advgeom.attacks.task import Task
from advgeom.core.synchronisation import may_have_any
from advgeom.core.validation import require_count, require_positive

FIRST_CONSTANT = 4  # times the c of the linearised optimum, so that the first round is likely to succeed
TYPICAL_ENTRY = 6  # times the linearised optimum's largest entry: where the L1 term's slope is measured
LAST_RATE = 0.05  # the step size falls geometrically to this share over the rounds
GRADIENT_MEMORY = 0.4  # the weight of earlier gradients; averaging finds the direction along a kink
OVERSHOOT = 0.1  # of the clean margin, times the rate: far enough past the boundary to see a success
NO_PROGRESS = 0.999  # an objective or a distance above this share of the best so far has not improved
IDLE_STEPS = 4  # without progress, after which a round ends
LOWERING = 0.6  # after a success, c moves to its geometric mean with this share of itself, or with a failed c
RAISING = 4  # after a failure, c grows by this factor to the power of the round's number


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(Method):
    """Minimise |d|^2 + c max(-margin, 0) inside the bounds, and search for c (Carlini and Wagner 2017).

    The objective is the paper's; the optimiser is not. Proximal steps on the linearised margin replace Adam
    on tanh, c starts above the linearised optimum, each round continues from the last, and a line search
    finds the boundary. So the scale of neither inputs nor logits needs tuning.

    Parameters
    ----------
    steps
        The most steps of a round, which ends sooner if its objective stops falling.
    searches
        The most rounds, each with a new c for each input. They end once one no longer improves on a success.
    """

    steps: int = 30
    searches: int = 6
    norm: ClassVar[float] = 2

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_count("searches", self.searches)

    def run(self, task: Task) -> None:
        search_line(task, iterate(self, task).perturbation)
        search_line(task, task.best, growths=4)

    def start(self, task: Task) -> State:
        perturbation = torch.zeros_like(task.clean)
        now = task.evaluate(perturbation, gradient=True)
        free = now.gradient * torch.where(now.gradient > 0, task.box[1] > 0, task.box[0] < 0)
        steepness = vector_norm(free, dim=1)
        peak = free.abs().amax(1)
        beta = self._l1_weight(task)
        gap = (task.tolerance - now.value).abs()
        distance = gap / steepness
        zero = torch.zeros_like(gap)
        return State(
            perturbation=perturbation,
            gradient=now.gradient,
            gap=gap,
            beta=beta,
            constant=(FIRST_CONSTANT * (2 * distance / steepness + beta / peak)).nan_to_num(0, 0),
            failed_constant=zero,
            # This is near the inverse of the penalty's slope per unit of perturbation.
            step_size=(1 / (2 + beta / (TYPICAL_ENTRY * distance * peak / steepness))).nan_to_num(0),
            lowest_objective=zero + math.inf,
            distance_before=zero + math.inf,
            round=zero,
            round_steps=zero,
            idle_steps=zero,
            round_succeeded=zero > 0,
        )

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        old = state.perturbation
        now = task.evaluate(old, gradient=True)
        deficit = 2 * task.tolerance - now.value
        objective = vecdot(old, old) + state.beta * old.abs().sum(1) + state.constant * deficit.relu()
        state.idle_steps = (state.idle_steps + 1) * (objective >= NO_PROGRESS * state.lowest_objective)
        state.lowest_objective = objective.minimum(state.lowest_objective)
        state.round_succeeded = state.round_succeeded | now.met
        state.round_steps = state.round_steps + 1

        rate = LAST_RATE ** (state.round / self.searches)
        step_size = rate * state.step_size
        gradient = state.gradient = now.gradient.lerp(state.gradient, GRADIENT_MEMORY)
        needed = vecdot(gradient, now.perturbation) + deficit + OVERSHOOT * rate * state.gap
        shrunk = old * (1 - 2 * step_size[:, None])
        threshold = step_size * state.beta
        state.perturbation = cross(
            shrunk, gradient, threshold, gradient, needed, task.box, step_size * state.constant
        )

        over = (state.idle_steps >= IDLE_STEPS) | (state.round_steps >= self.steps)
        return self._next_round(task, state, over) if may_have_any(over) else False

    def _next_round(self, task: Task, state: State, over: Tensor) -> Tensor:
        """Give the rows whose round is `over` a new constant, and return those that are finished."""
        succeeded = state.round_succeeded
        state.failed_constant = state.constant.where(over & ~succeeded, state.failed_constant)
        lowered = (state.failed_constant.maximum(LOWERING * state.constant) * state.constant).sqrt()
        raised = state.constant * RAISING ** (1 + state.round)
        state.constant = lowered.where(succeeded, raised).where(over, state.constant)
        settled = over & succeeded & (task.best_score > NO_PROGRESS * state.distance_before)
        state.distance_before = task.best_score.where(over, state.distance_before)
        state.round = state.round + over
        state.lowest_objective = state.lowest_objective.masked_fill(over, math.inf)
        state.round_steps = state.round_steps * ~over
        state.idle_steps = state.idle_steps * ~over
        state.round_succeeded = succeeded & ~over
        return settled | (state.round >= self.searches)

    def _l1_weight(self, task: Task) -> Tensor:
        return torch.zeros_like(task.tolerance)


@dataclass(frozen=True, kw_only=True)
class ElasticNet(CarliniWagner):
    """Carlini-Wagner with beta |d|_1 added, keeping the example of least L1 (Chen et al. 2018).

    Parameters
    ----------
    steps, searches
        As in `CarliniWagner`.
    beta
        The weight of the L1 term, in units of the bounds' width. The default lets it dominate; the paper's is
        0.001 to 0.01.
    """

    beta: float = 10.0
    norm: ClassVar[float] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("beta", self.beta, or_zero=True)

    def _l1_weight(self, task: Task) -> Tensor:
        return self.beta * task.scale[:, 0]
