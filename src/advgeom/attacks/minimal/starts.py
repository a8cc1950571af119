"""The independent starts of a minimal attack, and whether they agree."""

import math

import torch
from torch import Tensor

from advgeom.attacks.minimal.classes import shortlist
from advgeom.attacks.minimal.rounds import Race, Round
from advgeom.attacks.minimal.staircase import Staircase
from advgeom.attacks.task import Task

AGREEMENT = 0.01  # between the starts of the longer races ...
STOCHASTIC_AGREEMENT = 0.05  # ... and for a stochastic model, whose distances the luck of the draws blurs
# The opening's starts are short, so they differ more. These are the largest ratios of the plain start's
# distance to the smoothed one's, and the reverse, that plain networks show. The first is the tighter, because
# a plain start that falls behind is the sign of a robust network.
OPENING_RATIOS = {0: (1.12, 1.2), 1: (1.12, 1.25), 2: (1.05, 1.12), math.inf: (1.04, 1.12)}
AS_ESTIMATED = 1.05  # a start that ends further than this from its own linear estimate has not settled
STAIRCASE_CLASSES = 3  # the nearest so far; the continuous search ranks them only roughly
SURPASSED = 1.15  # starts that agree count for nothing if refinement has since got this much nearer


class Starts:
    """Runs rounds on a task, and remembers the distance that each independent start reached."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.classes = shortlist(task)
        self.estimates = torch.full_like(self.classes, math.inf, dtype=task.clean.dtype)
        self.distances: list[Tensor] = []  # for each race; infinite where it failed or did not run
        self.as_estimated = torch.ones_like(task.found)
        self.rounds = 0

    def run(self, one: Round, chosen: Tensor) -> None:
        """Run a round on the chosen rows, with random numbers of its own."""
        self.rounds += 1
        rows = chosen.nonzero()[:, 0]
        task = self.task[rows].fork(self.rounds)
        if not isinstance(one, Race):
            one.run(task)
        elif len(rows):
            self._race(one, task, rows)

    def climb_staircase(self, chosen: Tensor) -> None:
        """Give two further starts to the chosen inputs, if the model first quantises them coarsely."""
        if not self.task.search.bpda or self.task.threat.norm == 0:
            return
        if (staircase := Staircase.measure(self.task)) is None:
            return
        rows = (chosen & staircase.coarse(self.task)).nonzero()[:, 0]
        nearest = self.classes[rows].gather(
            1, self.estimates[rows].argsort(dim=1, stable=True)[:, :STAIRCASE_CLASSES]
        )
        for start in range(2 if len(rows) else 0):
            alone = self.task[rows].fork(-2 - start).afresh()
            lanes = alone.repeat(nearest.shape[1]).aim(nearest.flatten())
            staircase.search(lanes, rows.repeat_interleave(nearest.shape[1]))
            self._record(rows, alone)

    def opening_agrees(self) -> Tensor:
        """Mark the inputs whose smoothed and plain starts both settled, at much the same distance."""
        smoothed, plain = self.distances[:2]
        behind, ahead = OPENING_RATIOS[self.task.threat.norm]
        one_pixel = self.task.threat.norm == 0
        close = (plain <= behind * smoothed + 0.9 * one_pixel) & (smoothed <= ahead * plain + one_pixel)
        agreed = close & self.as_estimated & self._unsurpassed(smoothed.minimum(plain))
        return agreed | self.agree(2) if len(self.distances) > 2 else agreed  # a staircase has added starts

    def agree(self, count: int) -> Tensor:
        """Mark the inputs whose `count` best starts reached the same distance."""
        if len(self.distances) < count:
            return torch.zeros_like(self.task.found)
        ranked = self._ranked()
        tolerance = AGREEMENT if self.task.search.draws == 1 else STOCHASTIC_AGREEMENT
        return (ranked[:, count - 1] <= (1 + tolerance) * ranked[:, 0]) & self._unsurpassed(ranked[:, 0])

    def spread(self) -> Tensor:
        """Return how far each input's best start lies below its second best, as a share of the second.

        The gap between the two least values of a sample estimates the gap from the least to the true minimum
        (Robson and Whitlock 1964). It is 1 where fewer than two starts succeeded, and NaN if only one ran.
        """
        if len(self.distances) < 2:
            return torch.full_like(self.task.tolerance, math.nan)
        ranked = self._ranked()
        return (1 - ranked[:, 0] / ranked[:, 1]).nan_to_num(1)

    def _race(self, race: Race, task: Task, rows: Tensor) -> None:
        """Race toward the classes that have come nearest so far, unaware of the candidates so far."""
        nearest = self.estimates[rows].argsort(dim=1, stable=True)[:, : race.classes]
        alone = task.afresh()
        estimates = race.run(alone, self.classes[rows].gather(1, nearest))
        places = rows[:, None], nearest
        self.estimates[places] = self.estimates[places].minimum(estimates)
        if task.threat.norm and not task.threat.discrete and task.search.draws == 1:
            self.as_estimated[rows] &= alone.best_score <= AS_ESTIMATED * estimates.amin(1)
        self._record(rows, alone)

    def _record(self, rows: Tensor, alone: Task) -> None:
        """Take over what an independent start has found for some rows."""
        self.task.best_so_far.absorb(self.task.rows[rows], alone.best_so_far)
        unreached = torch.full_like(self.task.tolerance, math.inf)
        self.distances.append(unreached.index_put((rows,), self._distance(alone)))

    def _ranked(self) -> Tensor:
        return torch.stack(self.distances, 1).sort(1).values

    def _unsurpassed(self, distance: Tensor) -> Tensor:
        one_pixel = self.task.threat.norm == 0
        return distance.isfinite() & (distance <= SURPASSED * self._distance(self.task) + one_pixel)

    @staticmethod
    def _distance(task: Task) -> Tensor:
        """Return each candidate's distance. In L0 its score also has a fraction for how faint it is."""
        return task.best_score.floor() if task.threat.norm == 0 else task.best_score
