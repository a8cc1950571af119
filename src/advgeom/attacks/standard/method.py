"""The standard evaluation at fixed budgets."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.apgd import APGD
from advgeom.attacks.method import Method, iterate, require_norm
from advgeom.attacks.minimal import method as minimal
from advgeom.attacks.minimal.rounds import Round
from advgeom.attacks.minimal.starts import Starts
from advgeom.attacks.square import Square
from advgeom.attacks.standard.ascent import Ascent
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_positive

ATTACKS = ("APGD", "smoothed PGD", "Minimal", "Square", "targeted APGD")
FIRST_APGD_STEPS = 20  # they fool most of what can be fooled
RACE = (
    Ascent(classes=9, steps=8, smoothing=1),
    Ascent(classes=3, steps=20, smoothing=1),
    Ascent(classes=1, steps=40, smoothing=1),
)
SHORT_SQUARE = 200  # queries that show whether a search without gradients keeps up
LONG_SQUARE = 5000  # for the inputs where it does, as in AutoAttack
KEEPS_UP = 1.01  # times the gradient attacks' gain in margin; on a nearly linear model both reach the optimum
# An input is a contender, which gets the heavy attacks, if this share of its clean margin is gone ...
CONTENDER_GAIN = 0.75
# ... or if its minimal distance is within this many budgets. Those of a network that was trained
# against Linf all lie just past its budget, while the opening is loosest in the sparse norms.
CONTENDER_DISTANCE = {0: 2.0, 1: 2.0, 2: 1.25, math.inf: 1.03}
RESTARTS = (  # for the contenders, in each unit of effort
    Ascent(classes=3, steps=40, smoothing=0.4, noise=0.4),
    Ascent(classes=2, steps=40, smoothing=2, noise=0.3),
    Ascent(steps=80, rate=0.3, smoothing=0.1, jitter=3, from_best=True),
)
# An input with this share of its margin gone also gets a local search among activation patterns.
CLOSE_GAIN = 0.97
LOCAL_SEARCH = (Ascent(copies=3, steps=80, rate=0.3, smoothing=0.1, jitter=3, from_best=True),) * 2
CONTENDER_TARGETS = 2  # of the targeted APGD, which follows the true gradient
CONTENDER_SQUARE = 500  # queries, from the best point so far


@dataclass(frozen=True)
class Standard(Method):
    """The worst case per input of several attacks within a budget. Robust accuracy is 1 - success.mean().

    It takes the place of AutoAttack (Croce and Hein 2020). Every input that survives gets APGD, a race of
    smoothed PGD toward nine classes, the opening of `Minimal`, and a short Square search. Most passes then go
    to the inputs that came closest to being fooled, as in Liu et al. (2022), and to those where Square keeps
    up with the gradient. In L0 and L1, `Minimal` and Square do all the work. The result's `broken_by` names
    the attack that fooled each input.

    Parameters
    ----------
    budget
        The largest distance, which papers call epsilon. With several, the result's `accuracy` holds at each.
    norm
        0, 1, 2 or `math.inf`.
    effort
        How often the heavy attacks are repeated, each time from new random starts.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[0.6, 0.4], [0.9, 0.1]]), torch.tensor([0, 0])
    >>> ag.attack(lambda v: v, x, y, Standard([0.05, 0.2])).accuracy([0.05, 0.2]).tolist()
    [1.0, 0.5]
    """

    budget: float | Sequence[float]
    _: KW_ONLY
    norm: float = math.inf
    effort: float = 1

    def __post_init__(self) -> None:
        if isinstance(self.budget, Iterable) and not isinstance(self.budget, str):
            object.__setattr__(self, "budget", tuple(sorted({float(one) for one in self.budget})))
        if not self.budgets:
            raise AdvgeomError("The list of budgets is empty. Pass at least one.")
        for budget in self.budgets:
            require_positive("budget", budget, or_zero=True)
        require_norm(self.norm, 0, 1, 2, math.inf)
        require_positive("effort", self.effort)

    @property
    def budgets(self) -> tuple[Any, ...]:
        """All budgets, from the smallest up."""
        return self.budget if isinstance(self.budget, tuple) else (self.budget,)

    @property
    def limit(self) -> float:
        return self.budgets[-1]

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"budget": self.limit, "budgets": self.budgets, "attacks": ATTACKS}

    def run(self, task: Task) -> None:
        """Go from the largest budget down, since an input that resists one need not be tried at the next."""
        task = task[~task.found] if len(self.budgets) == 1 else task
        for budget in reversed(self.budgets):
            open_rows = task[~(task.found & task.threat.within(task.threat.distance(task.best), budget))]
            if len(open_rows) and budget >= (1 if self.norm == 0 else math.ulp(0)):
                alone = open_rows.within(budget).afresh()
                _Evaluation(alone).run(self.effort)
                task.best_so_far.absorb(open_rows.rows, alone.best_so_far)
            task = task[task.found]


class _Evaluation:
    """The attacks at one budget. Each sees only the inputs that have survived those before it."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.unbounded = task.within(math.inf).afresh()
        self.starts = Starts(self.unbounded)
        self.classes = self.starts.classes.clone()  # for each input, from the most promising down
        self.runs = 0  # of smoothed PGD, each with random numbers of its own
        self.dense = task.threat.norm >= 2

    def run(self, effort: float) -> None:
        everyone = torch.ones_like(self.task.found)
        if self.dense:
            self._attack("APGD", everyone, self._apgd(steps=FIRST_APGD_STEPS).run)
            self._ascend(everyone, RACE)
        self._minimise(
            everyone, [minimal.SMOOTHED_START, minimal.PLAIN_START, minimal.POLISH, minimal.EXPLORATION]
        )
        self._attack("Square", self._square_keeps_up(), self._square(LONG_SQUARE).run)
        for repeat in range(math.ceil(effort)):
            self.task = self.task.fork(repeat)
            self._attack_contenders(self._contenders())
        best, unbounded = self.task.best_so_far, self.unbounded.best_so_far
        best.queries += unbounded.queries
        best.steepest = best.steepest.maximum(unbounded.steepest)

    def _attack_contenders(self, contenders: Tensor) -> None:
        if self.dense:
            self._ascend(contenders, RESTARTS)
            self._ascend(self._gain(self.task) >= CLOSE_GAIN, LOCAL_SEARCH)
            self._attack("targeted APGD", contenders, self._apgd(loss="dlr", targets=CONTENDER_TARGETS).run)
        if self.task.threat.norm != math.inf:
            self._minimise(contenders, [one for _, one in minimal.CYCLE])
        self._attack("Square", contenders, self._square_from_best)

    def _attack(self, name: str, chosen: Tensor, run: Callable[[Task], Any]) -> None:
        """Run an attack on the chosen survivors, and credit it with each point that it improves."""
        best = self.task.best_so_far
        if len(task := self.task[chosen & ~self.task.found]):
            before = best.final_points
            run(task)
            best.stage[(best.final_points != before).any(1)] = ATTACKS.index(name)

    def _ascend(self, chosen: Tensor, ascents: Sequence[Ascent]) -> None:
        def run(task: Task) -> None:
            for ascent in ascents:
                if len(task := task[~task.found]):
                    self.runs += 1
                    leading = task.rows, slice(ascent.classes)
                    self.classes[leading] = ascent.run(task.fork(self.runs), self.classes[leading])

        self._attack("smoothed PGD", chosen, run)

    def _minimise(self, chosen: Tensor, rounds: Sequence[Round]) -> None:
        """Run rounds of `Minimal` without the budget, until an input's candidate fits in it."""

        def run(task: Task) -> None:
            wanted = torch.zeros_like(chosen).index_fill_(0, task.rows, True)
            for one in rounds:
                fits = self.unbounded.found & task.threat.within(task.threat.distance(self.unbounded.best))
                self.starts.run(one, wanted & ~fits)
                if one is minimal.POLISH:
                    self.starts.climb_staircase(wanted & ~fits)
            nearest = self.unbounded.best[task.rows]
            fits = task.threat.within(task.threat.distance(nearest))
            task.evaluate(nearest.where(fits[:, None], task.project(nearest)))

        self._attack("Minimal", chosen, run)

    def _square_keeps_up(self) -> Tensor:
        """Run a short Square search, and mark the inputs where it gains more than the gradient did."""
        with_gradient = self._gain(self.task)
        without = torch.full_like(with_gradient, -math.inf)

        def run(task: Task) -> None:
            alone = task.afresh()
            self._square(SHORT_SQUARE).run(alone)
            without[task.rows] = self._gain(alone)
            task.best_so_far.absorb(task.rows, alone.best_so_far)

        self._attack("Square", torch.ones_like(self.task.found), run)
        return (without > KEEPS_UP * with_gradient) | ~(with_gradient > 0)

    def _square_from_best(self, task: Task) -> None:
        square = self._square(CONTENDER_SQUARE)
        iterate(square, task, square.start_at(task, task.near_miss))

    def _contenders(self) -> Tensor:
        threat = self.task.threat
        near = threat.within(
            self.unbounded.best_score, CONTENDER_DISTANCE[threat.norm] * threat.budget + (threat.norm == 0)
        )
        return near | ~self.unbounded.found | (self._gain(self.task) >= CONTENDER_GAIN)

    @staticmethod
    def _gain(task: Task) -> Tensor:
        """Return the share of each clean margin that the best point within the budget has removed."""
        return 1 + task.best_so_far.shortfalls[task.rows] / task.clean_margin

    def _apgd(self, **options: Any) -> APGD:
        return APGD(self.task.threat.budget, norm=self.task.threat.norm, **options)

    def _square(self, steps: int) -> Square:
        return Square(self.task.threat.budget, norm=self.task.threat.norm, steps=steps)
