"""Examples that go on from the nearest ones until the model is sure of the wrong class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.method import Method, State, iterate
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.minimal.linearised import Linearised, Phase
from advgeom.attacks.minimal.rounds import Annealing, finish
from advgeom.attacks.task import Task

LINEAR = (Phase(rate=1),)  # the step that would end the search if the model were linear
# On a plain network, the class that is nearest at the boundary is nearly always the nearest beyond it too.
ONWARD = Annealing(rate=0.9, smoothing=0.12).phases(18)
# Times the linear model's distance. A run that ends further out has met a plateau, as on robust networks.
AS_EXPECTED = 1.1
TOWARD_TARGET = Annealing(smoothing=0.25).phases(64)  # A target may lie several times as far, on a bent way.
TOLERANCE = 0.003  # of the distance
SECOND_EFFORT = 0.3  # the opening of `Minimal`


@dataclass(frozen=True)
class Confident(Method):
    """Near examples in L2 for a goal with a confidence, from the task's guides. They bound no robustness.

    One run from the guide costs a fraction of `Minimal`. That follows only for the inputs without a guide,
    and those whose run fails or ends much further out than expected.

    Attributes
    ----------
    hasty
        Whether the single run must also do for a target class. No test shows where that falls short, and on
        some networks it ends twice as far out as `Minimal`.
    """

    hasty: bool = False

    def run(self, task: Task) -> None:
        guided = task.guide.any(1) & (self.hasty or not task.goal.targeted)
        settled = torch.zeros_like(guided)
        if guided.any():
            settled[guided] = _go_on(task[guided])
        if not settled.all():
            Minimal(2, effort=SECOND_EFFORT).run(task[~settled])


def _go_on(task: Task) -> Tensor:
    """Search from the guides, and mark the rows that need no more."""
    end = _from_guides(task, TOWARD_TARGET if task.goal.targeted else ONWARD)
    finish(task, end.perturbation, tolerance=TOLERANCE)
    if task.goal.targeted:
        return torch.ones_like(task.found)
    expected = _from_guides(task, LINEAR).estimate
    return expected.isfinite() & (task.best_score <= AS_EXPECTED * expected)


def _from_guides(task: Task, phases: tuple[Phase, ...]) -> State:
    method = Linearised(2, phases)
    return iterate(method, task, method.start_at(task, task.guide))
