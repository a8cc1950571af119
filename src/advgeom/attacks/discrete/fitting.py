"""Fitting the other columns while the coarse discrete ones are held.

A norm never falls when one of its parts grows. So for given values of the held columns, the nearest example
is the one that a minimal attack with the other columns finds, starting from the input with those values.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advgeom.attacks.method import iterate
from advgeom.attacks.minimal.linearised import Linearised
from advgeom.attacks.minimal.method import Minimal
from advgeom.attacks.minimal.rounds import RACE_TOLERANCE, Annealing, finish
from advgeom.attacks.task import Task

FEW_VALUES = 16  # a whole-number column with more is fitted like a continuous one, and rounded
ANNEALING = Annealing(smoothing=0.7)
ESTIMATE_STEPS = 2
FIT_STEPS = 8
FIT_SWAPS = 8
THOROUGH_EFFORT = 0.3  # of `Minimal`: two starts and a polish


@dataclass(frozen=True)
class Fitter:
    """Fits for the inputs of one search. `coarse` marks the columns that are held, for each input."""

    coarse: Tensor

    @staticmethod
    def of(task: Task) -> "Fitter":
        """Hold groups, codes, and the whole numbers that have few values or no gradient."""
        kinds = task.threat.columns
        assert kinds is not None
        flat = task.evaluate(torch.zeros_like(task.clean), gradient=True).gradient == 0
        few = task.threat.upper - task.threat.lower < FEW_VALUES
        return Fitter(kinds.whole & (few | flat | kinds.codes | (kinds.group >= 0) | task.search.bpda))

    def held_part(self, task: Task, perturbation: Tensor) -> Tensor:
        """Return the perturbation of the held columns alone."""
        return perturbation * self.coarse[task.rows]

    def estimate(self, task: Task, part: Tensor) -> Tensor:
        """Estimate in a few passes the distance that each held part leads to. It may be infinite."""
        held = self._holding(task, part)
        state = iterate(Linearised(task.threat.norm, ANNEALING.phases(ESTIMATE_STEPS)), held)
        rest = state.estimate.nan_to_num(math.inf, math.inf) * (held.clean_margin <= task.tolerance)
        self._hand_back(task, part, held)
        sizes = torch.stack([task.threat.distance(part), rest.nan_to_num(0, math.inf)], 1)
        return torch.linalg.vector_norm(sizes, task.threat.norm or 1, dim=1)

    def fit(self, task: Task, perturbation: Tensor, *, thorough: bool = False) -> Tensor:
        """Return each perturbation with its other columns fitted, or as it is where that fails."""
        if not len(task):
            return perturbation
        part = self.held_part(task, perturbation)
        done = task.evaluate(part).met
        fitted = part.where(done[:, None], perturbation)
        rows = ~done & ~self.coarse[task.rows].all(1)
        if not rows.any():
            return fitted
        task, part = task[rows], part[rows]
        held = self._holding(task, part)
        if thorough:
            held.evaluate(fitted[rows] - part)
            Minimal(task.threat.norm, effort=THOROUGH_EFFORT).run(held)
        else:
            state = iterate(Linearised(task.threat.norm, ANNEALING.phases(FIT_STEPS)), held)
            finish(held, state.perturbation, FIT_SWAPS, tolerance=RACE_TOLERANCE)
        fitted[rows] = self._hand_back(task, part, held).where(held.found[:, None], fitted[rows])
        return fitted

    def _holding(self, task: Task, part: Tensor) -> Task:
        """Return a task whose clean inputs have the held part already, and cannot change it."""
        threat = task.threat.holding(self.coarse[task.rows])
        clean = task.threat.nearest_valid(task.clean, part)
        return replace(task, threat=threat, clean=clean, logits=task.logits_at(part)).afresh()

    @staticmethod
    def _hand_back(task: Task, part: Tensor, held: Task) -> Tensor:
        """Offer the held part with the fit's best candidate, and count the fit's queries."""
        task.best_so_far.queries.index_add_(0, task.rows, held.best_so_far.queries)
        return task.evaluate(part + held.best).perturbation
