"""Projected gradient descent, within a budget or without one."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from advgeom.attacks.ball import ascent, project, random_start
from advgeom.attacks.goal import Goal
from advgeom.attacks.method import Method, State, iterate, require_norm
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive


@dataclass(frozen=True)
class PGD(Method):
    """Steepest ascent on the cross-entropy from a random start, within `budget` (Madry et al. 2018).

    keep="first" stops each input at its first success; "strongest" runs every step and restart and
    keeps the highest loss, as Pócoš et al. do. The default step size is 2.5 * budget / steps.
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
            iterate(self, (task if self.strongest else task[~task.found]).fork(restart))

    def start(self, task: Task) -> State:
        return State(change=random_start(task, self.norm))

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.change, Goal.odds, gradient=index < self.steps)
        if index == self.steps:
            return True
        step_size = self.step_size or 2.5 * self.budget / self.steps
        state.change = project(
            task, state.change.add_(ascent(now.gradient, self.norm), alpha=step_size), self.norm
        )
        return False if self.strongest else now.met


@dataclass(frozen=True, kw_only=True)
class SignDescent(Method):
    """Steps along the gradient's sign, with no budget, until the goal is met. Distances are L2.

    With target="random" and a confidence, this is the attack of Paiton et al. (2020). Their code lets
    a pixel freeze once it leaves the bounds; here each iterate is clipped, so that it can return.
    """

    step_size: float = 0.005
    steps: int = 500

    def __post_init__(self) -> None:
        require_positive("step_size", self.step_size)
        require_count("steps", self.steps)

    def start(self, task: Task) -> State:
        return State(change=torch.zeros_like(task.clean))

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        now = task.evaluate(state.change, Goal.odds, gradient=True)
        state.change = state.change.add_(now.gradient.sign(), alpha=self.step_size).clamp_(*task.box)
        return index == self.steps or now.met | ~now.gradient.any(1)


@dataclass(frozen=True)
class Sweep(Method):
    """Run a fixed-budget method at each of `budgets`, smallest first, on the inputs not yet fooled."""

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
    def strongest(self) -> bool:
        return self.method.strongest

    def run(self, task: Task) -> None:
        for budget in self.budgets:
            replace(self.method, budget=budget).run(replace(task[~task.found], budget=budget))  # type: ignore[call-arg]
