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


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(Method):
    """Minimise |perturbation|^2 + c * max(-margin, 0) in the bounds, and search for c (Carlini and Wagner 2017).

    Each input has its own c, for up to `searches` rounds of up to `steps` steps. A round ends when
    its objective stops falling, and the search when a round no longer improves on a success.

    The objective is the paper's; the optimiser is not. Proximal steps on the linearised margin replace
    Adam on tanh, c starts above the linearised optimum, each round continues from the last, and a search
    along the result finds the boundary. So the scale of neither inputs nor logits needs tuning.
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

    def _sparsity(self, task: Task) -> Tensor:
        """(rows,): the weight of the L1 term."""
        return torch.zeros_like(task.scale[:, 0])

    def start(self, task: Task) -> State:
        perturbation, zero = torch.zeros_like(task.clean), task.clean.new_zeros(len(task))
        now = task.evaluate(perturbation, gradient=True)
        free = now.gradient * torch.where(now.gradient > 0, task.box[1] > 0, task.box[0] < 0)
        steepness, peak, beta = vector_norm(free, dim=1), free.abs().amax(1), self._sparsity(task)
        gap = (task.tolerance - now.value).abs()
        distance = gap / steepness
        constant = 4 * (2 * distance / steepness + beta / peak)
        # Near the inverse of the penalty's slope per unit of perturbation, at the largest entry.
        step_size = 1 / (2 + beta / (6 * distance * peak / steepness))
        return State(
            perturbation=perturbation, gradient=now.gradient, gap=gap, beta=beta, constant=constant.nan_to_num(0, 0),
            step_size=step_size.nan_to_num(0), weak=zero, lowest=zero + math.inf, before=zero + math.inf,
            age=zero, idle=zero, search=zero, won=zero > 0,
        )  # fmt: skip

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now, perturbation = task.evaluate(state.perturbation, gradient=True), state.perturbation
        deficit = 2 * task.tolerance - now.value
        objective = (
            vecdot(perturbation, perturbation)
            + state.beta * perturbation.abs().sum(1)
            + state.constant * deficit.relu()
        )
        state.idle = (state.idle + 1) * (objective >= 0.999 * state.lowest)
        state.lowest, state.won, state.age = (
            objective.minimum(state.lowest),
            state.won | now.met,
            state.age + 1,
        )

        rate = 0.05 ** (state.search / self.searches)
        step_size, gradient = rate * state.step_size, now.gradient.lerp(state.gradient, 0.4)
        needed = (
            vecdot(gradient, now.perturbation) + deficit + 0.1 * rate * state.gap
        )  # far enough to see a success
        base, furthest = perturbation * (1 - 2 * step_size[:, None]), step_size * state.constant
        state.perturbation = cross(
            base, gradient, step_size * state.beta, gradient, needed, task.box, furthest
        )
        state.gradient = gradient

        over = (state.idle >= 4) | (state.age >= self.steps)
        if not may_have_any(over):
            return False
        state.weak = state.constant.where(over & ~state.won, state.weak)
        lowered = (state.weak.maximum(state.constant * 0.6) * state.constant).sqrt()
        state.constant = lowered.where(state.won, state.constant * 4 ** (1 + state.search)).where(
            over, state.constant
        )
        best = task.best_score
        settled = over & state.won & (best > 0.999 * state.before)
        state.before, state.search = best.where(over, state.before), state.search + over
        state.lowest = state.lowest.masked_fill(over, math.inf)
        state.age, state.idle, state.won = state.age * ~over, state.idle * ~over, state.won & ~over
        return settled | (state.search >= self.searches)


@dataclass(frozen=True, kw_only=True)
class ElasticNet(CarliniWagner):
    """Carlini-Wagner with beta * |perturbation|_1 added, keeping the example of least L1 (Chen et al. 2018).

    `beta` is in units of the bounds' width. The default lets the L1 term dominate; theirs is 0.001 to 0.01.
    """

    beta: float = 10.0
    norm: ClassVar[float] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("beta", self.beta, or_zero=True)

    def _sparsity(self, task: Task) -> Tensor:
        return self.beta * task.scale[:, 0]
