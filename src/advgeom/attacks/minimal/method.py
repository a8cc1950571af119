"""The smallest perturbation that we can find.

`linearised.py` derives the step, `rounds.py` builds rounds from it, and this file says which rounds run
on the inputs that `faint.py` leaves. Their lengths were tuned on MNIST networks with plain, adversarial and
certified training. Every round is the same whatever the effort, which only decides how many of them run. So
more effort never gives a larger distance.
"""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import Method, require_norm
from advgeom.attacks.minimal.classes import SHORTLIST
from advgeom.attacks.minimal.exploration import Exploration
from advgeom.attacks.minimal.faint import search_faint_examples
from advgeom.attacks.minimal.rounds import Race, Recovery, Refinement, Round
from advgeom.attacks.minimal.starts import Starts
from advgeom.attacks.task import Task
from advgeom.core.validation import require_positive

# Every input gets the opening, about 75 passes. The smoothed start comes first, since it picks the better
# class on robust networks. If the true gradient then leads to the same distance, the input is an easy one.
SMOOTHED_START = Race(classes=SHORTLIST, stages=((4, 2), (2, 3), (1, 10)), smoothing=0.7, swaps=8)
PLAIN_START = Race(classes=3, stages=((3, 1), (2, 2), (1, 8)), noise=0.03, swaps=8)
POLISH = Refinement(steps=15, rate=0.4, swaps=100, swap_smoothing=0.15)
PLAIN_START_EFFORT = 0.2
EXPLORATION = Exploration()
POLISH_EFFORT = 0.3

RECOVERY = Recovery(steps=200, queries=300)
REHEATING = Refinement(steps=30, smoothing=0.4, noise=0.1, jitter=2, swaps=80, swap_smoothing=1)
LONG_POLISH = Refinement(steps=50, rate=0.4, smoothing=0.1, jitter=2, swaps=60, swap_smoothing=0.4)
SHORT_RACE = ((4, 12), (2, 10), (1, 12))
# Inputs whose starts disagree get this cycle, about 450 passes, once for each unit of effort. Each round
# stands with the least effort that includes it. The races differ in smoothing, as no one value suits all
# inputs.
CYCLE: tuple[tuple[float, Round], ...] = (
    (0.4, RECOVERY),
    (0.5, Race(classes=9, stages=((9, 7), (4, 7), (2, 8), (1, 12)), smoothing=2, noise=0.05, swaps=60)),
    (0.6, Race(classes=3, stages=SHORT_RACE, smoothing=1, noise=0.25, swaps=60)),
    (0.7, Race(classes=2, copies=2, stages=SHORT_RACE, smoothing=2, noise=0.25, swaps=60)),
    (0.8, REHEATING),
    (0.8, EXPLORATION),
    (0.9, Race(classes=2, copies=2, stages=SHORT_RACE, smoothing=0.7, noise=0.25, swaps=60)),
    (1.0, LONG_POLISH),
)


@dataclass(frozen=True)
class Minimal(Method):
    """The nearest input that meets the goal, in L0, L1, L2 or Linf. There is nothing to tune.

    It solves min |d| subject to margin(x + d) > 0 inside the bounds, by proximal steps on the linearised
    margin. The backward pass through ReLUs is smoothed at first, so that inactive units show. Each input gets
    two independent starts, and more of them for as long as they disagree. The step is a relative of DeepFool
    (Moosavi-Dezfooli et al. 2016) and FAB (Croce and Hein 2020), and `minimal/linearised.py` derives it.
    A large input that a barely visible perturbation fools gets one short start in their place.

    Parameters
    ----------
    norm
        0, 1, 2 or `math.inf`.
    effort
        How many rounds may run. Below 0.2 there is one start. From 0.4 to 1, inputs whose starts disagree get
        more and more rounds. Each further unit repeats those, and asks for one more start that agrees. Above
        1, the inputs that got the short start get all the rounds too.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    >>> round(ag.attack(lambda v: v, x, y, Minimal(math.inf)).distance.item(), 3)
    0.3
    """

    norm: float = 2
    _: KW_ONLY
    effort: float = 1.0

    def __post_init__(self) -> None:
        require_norm(self.norm, 0, 1, 2, math.inf)
        require_positive("effort", self.effort)

    def run(self, task: Task) -> None:
        settled = self._run_short_start(task)
        if len(remaining := task if self.effort > 1 else task[~settled]):
            self._run_starts(remaining)
        if self.norm == 0:  # the same pixels, only fainter
            search_line(task, task.best, growths=1, tolerance=0.01)

    def _run_short_start(self, task: Task) -> Tensor:
        return search_faint_examples(task, self.effort)

    def _run_starts(self, task: Task) -> None:
        starts = Starts(task)
        everyone = torch.ones_like(task.found)
        starts.run(SMOOTHED_START, everyone)
        task.fall_back()
        if self.effort >= PLAIN_START_EFFORT:
            starts.run(PLAIN_START, everyone)
        if self.effort >= POLISH_EFFORT:
            starts.run(POLISH, everyone)
            starts.climb_staircase(everyone)
            starts.run(EXPLORATION, everyone)
            self._run_cycle(starts, 0, ~starts.opening_agrees())
        for cycle in range(1, math.ceil(self.effort)):
            self._run_cycle(starts, cycle, ~starts.agree(2 + cycle))
        task.best_so_far.record_spread(task.rows, starts.spread())

    def _run_cycle(self, starts: Starts, cycle: int, unsettled: Tensor) -> None:
        """Run the rounds that the effort allows. An input skips the races once enough of its starts agree."""
        racing = unsettled
        for least_effort, one in CYCLE:
            if self.effort < round(cycle + least_effort, 6):
                return
            starts.run(one, racing if isinstance(one, Race) else unsettled)
            if isinstance(one, Race):
                racing = unsettled & ~starts.agree(2 + cycle)


@dataclass(frozen=True)
class WithoutShortStart(Minimal):
    """The usual rounds for every input, against which the short start is measured."""

    def _run_short_start(self, task: Task) -> Tensor:
        return torch.zeros_like(task.found)


def refine_on_boundary(task: Task) -> None:
    """Move each row's candidate toward its clean input, wherever it came from."""
    REHEATING.run(task)
    RECOVERY.run(task)
    EXPLORATION.run(task)
