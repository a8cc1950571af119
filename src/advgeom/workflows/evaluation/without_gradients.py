"""The attack within a budget on a model that gives only scores or labels."""

import math
from dataclasses import dataclass
from typing import Any

from advgeom.attacks import DecisionBased, Method, Square
from advgeom.attacks.task import Task


@dataclass(frozen=True)
class BlackBox(Method):
    """What takes the place of `Standard`: `DecisionBased`, and then Square if there are scores.

    Its random numbers differ from those of the audit's own `DecisionBased`, so it is a second try.

    Attributes
    ----------
    budgets
        The budgets, from the smallest up.
    search
        The search from labels, which sets the norm.
    square_steps
        The queries of Square at each budget, or 0 for a model without scores.
    """

    budgets: tuple[float, ...]
    search: DecisionBased
    square_steps: int

    @property
    def measure(self) -> float:
        return self.search.norm

    @property
    def limit(self) -> float:
        return self.budgets[-1]

    @property
    def uses_gradients(self) -> bool:
        return False

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"budget": self.limit, "attacks": ("DecisionBased", "Square")}

    def run(self, task: Task) -> None:
        nearest = task.within(math.inf).fork(1).afresh()
        self.search.run(nearest)
        inside = nearest.found & task.threat.within(task.threat.distance(nearest.best))
        if inside.any():
            task[inside].evaluate(nearest.best[inside])
        task.best_so_far.stage[task.rows] = 0
        for budget in reversed(self.budgets if self.square_steps else ()):
            left = task[~(task.found & task.threat.within(task.threat.distance(task.best), budget))]
            if len(left) and budget > 0:
                alone = left.within(budget).afresh()
                Square(budget, norm=self.measure, steps=self.square_steps).run(alone)
                alone.best_so_far.stage[:] = 1
                task.best_so_far.absorb(left.rows, alone.best_so_far)
            task = task[task.found]
