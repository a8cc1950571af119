"""Examples that go on from the nearest ones until the model is sure of the wrong class."""

from dataclasses import dataclass

from advgeom.attacks.method import Method, iterate
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.minimal.linearised import Linearised, Phase
from advgeom.attacks.minimal.rounds import Annealing, finish
from advgeom.attacks.task import Task

# The class that is nearest at the boundary is nearly always the nearest at a high confidence too.
ONWARD = Annealing(rate=0.8, smoothing=0.1).phases(14)
# Another class may lie several times as far, and the way there bends.
FAR = Annealing(smoothing=0.25).phases(64)
TOLERANCE = 0.003  # of the distance
UNGUIDED_EFFORT = 0.3  # the opening of `Minimal`


@dataclass(frozen=True)
class Confident(Method):
    """Near examples in L2 for a goal with a confidence, from the task's guides. They bound no robustness.

    It has a single start, so it costs a fraction of `Minimal`, which only the inputs without a guide get.
    """

    def run(self, task: Task) -> None:
        guided = task.guide.any(1)
        if not task.goal.targeted:
            _descend(task[guided], ONWARD)
        _descend(task[guided & ~task.found], FAR)
        if not guided.all():
            Minimal(2, effort=UNGUIDED_EFFORT).run(task[~guided])


def _descend(task: Task, phases: tuple[Phase, ...]) -> None:
    if len(task):
        method = Linearised(2, phases)
        finish(
            task, iterate(method, task, method.start_at(task, task.guide)).perturbation, tolerance=TOLERANCE
        )
