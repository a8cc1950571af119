"""The smallest perturbation that we can find."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from advgeom.attacks.goal import strongest_wrong_classes
from advgeom.attacks.gradient_error import unexplained_share
from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import Method, State, iterate, require_norm
from advgeom.attacks.minimal.linearised import Linearised
from advgeom.attacks.minimal.swap import Swap
from advgeom.attacks.square import ShrinkingSquare
from advgeom.attacks.task import Task
from advgeom.core.validation import require_positive

RIVALS = 9  # the wrong classes that enter the race, however many the model has
# For each round: how many rivals stay at most, how far behind the leader they may be, and its steps.
RACE = ((5, 3.0, 3), (2, 1.3, 8), (1, 1.0, 30))
TARGETED = ((1, 1.0, 200),)  # the nearest point often lies where several classes meet, which takes longer


@dataclass(frozen=True)
class Minimal(Method):
    """The nearest input that meets the goal, in L0, L1, L2 or Linf. There is nothing to tune.

    The strongest wrong classes race under `Linearised` steps, and the nearest is refined. A search
    along the result then finds the boundary; for L0, `Swap` removes pixels. Inputs where the linear
    picture fails get cautious steps, and a gradient-free search if nothing was found at all.

    effort: scales the number of steps, and by its square root the number of classes in the race.
    """

    norm: float = 2
    _: KW_ONLY
    effort: float = 1.0

    def __post_init__(self) -> None:
        require_norm(self.norm, 0, 1, 2, math.inf)
        require_positive("effort", self.effort)

    def run(self, task: Task) -> None:
        state = self.race(task)
        if self.norm == 0:
            self._thin(task, state)
        else:
            search_line(task, state.perturbation, growths=self._scaled(8, least=5))
        doubtful = ~task.found
        if self.norm and not task.threat.discrete:
            doubtful |= task.best_score > (1 + 0.02 / min(1, self.effort)) * state.estimate
            if self.effort >= 0.5:
                doubtful |= _jumps(task, state.perturbation)
        if doubtful.any():
            task, state = task[doubtful], state[doubtful]
            self._recover(task, state)
            if self.norm == 0:
                state.perturbation = task.best
                self._thin(task, state)

    def _thin(self, task: Task, state: State) -> None:
        swap = Swap(self._scaled(200))
        iterate(swap, task, swap.start_from(task, state.perturbation))
        search_line(task, task.best, growths=self._scaled(4), tolerance=0.01)

    def _scaled(self, usual: int, least: int = 1) -> int:
        return max(least, round(usual * self.effort))

    def race(self, task: Task) -> State:
        """The state of each input's nearest rival."""
        n, rounds = len(task), TARGETED if task.goal.targeted else RACE
        if not task.goal.targeted:
            classes = strongest_wrong_classes(
                task.logits, task.label, max(2, round(RIVALS * math.sqrt(self.effort)))
            )
            task = task.repeat(classes.shape[1]).aim(classes.flatten())
        width, places = len(task) // n, torch.arange(len(task), device=task.rows.device)
        state = Linearised(self.norm).start(task)
        rates = _cosine(sum(self._scaled(steps) for *_, steps in rounds))
        for most, behind, steps in rounds:
            table = state.estimate.new_full(
                (n * width,), math.nan
            )  # NaN, for those out of the race, sorts last
            table[places] = state.estimate.nan_to_num(math.inf, math.inf)
            nearest, order = table.view(n, width).sort(dim=1, stable=True)
            close = nearest[:, :most] <= behind * nearest[:, :1]
            kept = (
                torch.zeros_like(order, dtype=torch.bool)
                .scatter_(1, order[:, :most], close)
                .flatten()[places]
            )
            task, state, places = task[kept], state[kept], places[kept]
            state = iterate(Linearised(self.norm, rates[: self._scaled(steps)]), task, state)
            rates = rates[self._scaled(steps) :]
        return state

    def _recover(self, task: Task, state: State) -> None:
        cautious = Linearised(self.norm, _cosine(self._scaled(200, least=10)), cautious=True)
        state.perturbation = task.best.where(task.found[:, None], state.perturbation)
        iterate(cautious, task, state)
        if (lost := ~task.found).any():
            ShrinkingSquare(self.norm, self._scaled(300, least=100)).run(task[lost])
            state.perturbation = task.best
            iterate(cautious, task[lost], state[lost])
        search_line(task, task.best, growths=self._scaled(8, least=5))


def refine_on_boundary(task: Task) -> None:
    """Move each row's candidate toward its clean input."""
    if not len(task):
        return
    minimal = Minimal(task.threat.norm)
    state = Linearised(minimal.norm).start(task)
    minimal._recover(task, state)
    if minimal.norm == 0:
        state.perturbation = task.best
        minimal._thin(task, state)


def _jumps(task: Task, perturbation: Tensor) -> Tensor:
    """Where the gradient does not account for the margin along `perturbation`."""
    passes = [task.evaluate(share * perturbation, gradient=True) for share in (0, 1 / 3, 2 / 3, 1)]
    return (
        unexplained_share([p.value for p in passes], [(p.gradient * perturbation).sum(1) for p in passes])
        > 0.3
    )


def _cosine(steps: int) -> tuple[float, ...]:
    """Rates that fall from 1 to nearly 0."""
    return tuple(0.001 + 0.499 * (1 + math.cos(math.pi * (i + 0.5) / steps)) for i in range(steps))
