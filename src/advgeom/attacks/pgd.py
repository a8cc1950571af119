"""Projected gradient descent, within a budget or without one."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from advgeom.attacks.goal import Goal
from advgeom.attacks.method import Method, State, iterate, require_norm
from advgeom.attacks.steps import random_start, steepest_ascent
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive

PATH_LENGTH = 2.5  # budgets that the steps add up to: enough to cross the ball and turn (Madry et al. 2018)


@dataclass(frozen=True)
class PGD(Method):
    """Projected gradient descent on the cross-entropy, from a random start (Madry et al. 2018).

    Each step is d <- P(d + step_size * s(grad L)), where P projects onto the budget and the bounds, and s is
    the sign in Linf and the unit vector in L2.

    Parameters
    ----------
    budget
        The largest distance, which papers call epsilon.
    steps
        The steps of each run.
    norm
        2 or `math.inf`.
    step_size
        By default, 2.5 * budget / steps.
    restarts
        The number of runs, each from a new random start.
    keep
        "first" stops each input at its first success. "strongest" runs every step and restart and keeps the
        highest loss, as Pócoš et al. (2022) do.
    """

    budget: float
    _: KW_ONLY
    steps: int = 40
    norm: float = math.inf
    step_size: float | None = None
    restarts: int = 1
    keep: Literal["first", "strongest"] = "first"

    def __post_init__(self) -> None:
        require_positive("budget", self.budget, or_zero=True)
        require_norm(self.norm, 2, math.inf)
        require_count("steps", self.steps)
        require_count("restarts", self.restarts)
        if self.step_size is not None:
            require_positive("step_size", self.step_size)
        if self.keep not in ("first", "strongest"):
            raise AdvgeomError(f'keep is {self.keep!r}, but must be "first" or "strongest".')

    @property
    def strongest(self) -> bool:
        return self.keep == "strongest"

    def run(self, task: Task) -> None:
        for restart in range(self.restarts):
            if self.strongest:
                run = task.fork(restart)
                run.follow(random_start(run), Goal.cross_entropy, self._move, self.steps)
            else:
                iterate(self, task[~task.found].fork(restart))

    def start(self, task: Task) -> State:
        return State(perturbation=random_start(task))

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.perturbation, Goal.cross_entropy, gradient=index < self.steps)
        if index == self.steps:
            return True
        state.perturbation = task.project(self._move(state.perturbation, now.gradient))
        return False if self.strongest else now.met

    def _move(self, perturbation: Tensor, gradient: Tensor) -> Tensor:
        step_size = self.step_size or PATH_LENGTH * self.budget / self.steps
        return perturbation.add_(steepest_ascent(gradient, self.norm), alpha=step_size)


@dataclass(frozen=True, kw_only=True)
class SignDescent(Method):
    """Steps along the gradient's sign, with no budget, until the goal is met. Distances are in L2.

    Each step is x <- clip(x + step_size * sign(grad L)). With target="random" and a confidence, this is the
    attack of Paiton et al. (2020). Their code lets a pixel freeze once it leaves the bounds; here each
    iterate is clipped, so that it can return.

    Parameters
    ----------
    step_size
        The change of each feature in one step.
    steps
        The most steps.
    """

    step_size: float = 0.005
    steps: int = 500

    def __post_init__(self) -> None:
        require_positive("step_size", self.step_size)
        require_count("steps", self.steps)

    def start(self, task: Task) -> State:
        return State(perturbation=torch.zeros_like(task.clean), unit=torch.ones_like(task.clean[:, :1]))

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.perturbation, Goal.cross_entropy, gradient=True)
        moved = state.perturbation.addcmul_(now.gradient.sign(), state.unit, value=self.step_size)
        state.perturbation = task.project(moved)
        return index == self.steps or now.met | ~now.gradient.any(1)


@dataclass(frozen=True)
class Sweep(Method):
    """Run a fixed-budget method at several budgets, smallest first, on the inputs not yet fooled.

    Parameters
    ----------
    method
        An attack with a `budget`, whose own value is ignored.
    budgets
        The budgets, in any order.
    """

    method: Method
    budgets: tuple[float, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method) or not hasattr(self.method, "budget"):
            raise AdvgeomError(f"Sweep needs a method with a budget, such as PGD, not {self.method!r}.")
        object.__setattr__(self, "budgets", tuple(sorted(map(float, self.budgets))))
        if not self.budgets:
            raise AdvgeomError("budgets is empty. Pass at least one.")
        for budget in self.budgets:
            require_positive("Each budget", budget, or_zero=True)

    @property
    def measure(self) -> float:
        return self.method.measure

    @property
    def limit(self) -> float:
        return self.budgets[-1]

    @property
    def strongest(self) -> bool:
        return self.method.strongest

    def run(self, task: Task) -> None:
        method: Any = self.method
        for budget in self.budgets:
            replace(method, budget=budget).run(task[~task.found].within(budget))
