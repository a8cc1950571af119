"""Judging under a cap on queries, where the judge's own passes count too."""

from dataclasses import dataclass, replace

import torch

from advgeom.attacks.judging import FRESH_PASSES, JudgedSearch
from advgeom.attacks.method import State
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.models.classifier import OpenClassifier

# Each input sets this many queries aside for opening the model and classifying the clean input. Its true
# share falls as there are more inputs, which must not change its search.
OPENING = 16
CONFIRMATION = 4  # the most passes that the judge takes for one point of a deterministic model
# A decision has no margin to show that rounding cannot undo it, so the judge gets the best example stretched
# by the first factor. The others follow where it rejects that, while queries remain.
STRETCHES = (1.0002, 1.03, 1.3, 1)
STOCHASTIC_STRETCHES = (1.1, 1.5, 3)  # the search has kept its luckiest draws
RESERVED_CONFIRMATIONS = 3
# Draws use up a usual cap after a few points, and a search so short would make the model look robust.
FEWEST_STOCHASTIC_POINTS = 100
SMALL_CAP_SHARE = 1 / 4  # the most that a small cap gives to each reserve, beyond what is sure to be needed


def cap_for(classifier: OpenClassifier, points: int) -> int:
    """Return a cap on queries that leaves the search about this many points, also on a stochastic model."""
    return max(points, _fewest_points(classifier)) * classifier.draws + sum(_reserves(classifier))


def _fewest_points(classifier: OpenClassifier) -> int:
    return FEWEST_STOCHASTIC_POINTS if classifier.stochastic else 1


def _reserves(classifier: OpenClassifier) -> tuple[int, int]:
    """Return the queries that an input sets aside for before its search, and for after it."""
    if classifier.stochastic:
        return OPENING + FRESH_PASSES, len(STOCHASTIC_STRETCHES) * FRESH_PASSES
    return OPENING, RESERVED_CONFIRMATIONS * CONFIRMATION


@dataclass(frozen=True)
class CappedSearch(JudgedSearch):
    """The search of a method with the field `queries`, and the judge's last word, all within that cap.

    It has no optimised copy, fallback or second search, since those would spend queries unasked. `spent` is
    the most that one input has cost before the search.
    """

    spent: int = 1

    def run(self, task: Task) -> State:
        """Search with the queries that the judge leaves, and have it confirm each input's best example."""
        cap = self.method.query_cap
        assert cap is not None
        stochastic = self.classifier.stochastic
        each = FRESH_PASSES if stochastic else CONFIRMATION
        before, after = (min(wanted, int(SMALL_CAP_SHARE * cap)) for wanted in _reserves(self.classifier))
        opening, reserve = max(self.spent, before), max(each, after)
        task = replace(task.afresh(), search=self._search_model(task))
        if opening + reserve + _fewest_points(self.classifier) * task.search.draws > cap:
            cause = "the draws of this stochastic model" if stochastic else "opening the model and judging"
            raise AdvgeomError(
                f"queries is {cap}, but {cause} leave too few of them for the search. "
                f"Pass at least {cap_for(self.classifier, 1) + self.spent}."
            )
        labels_suffice = task.goal.confidence is None
        searched = replace(task, search=task.search.without_scores()) if labels_suffice else task
        replace(self.method, queries=cap - opening - reserve).run(searched)  # type: ignore[call-arg]

        first, *others = STOCHASTIC_STRETCHES if stochastic else STRETCHES
        outcome = self._confirm_stretched(task, first)
        for stretch in others:
            room = opening + task.best_so_far.queries + each <= cap
            if len(rows := (task.found & ~outcome.success & room).nonzero()[:, 0]):
                for name, values in vars(self._confirm_stretched(task[rows], stretch)).items():
                    getattr(outcome, name)[rows] = values
        best = task.best_so_far
        outcome.queries, outcome.stage, outcome.spread = best.queries, best.stage, best.spread
        outcome.rejected = task.found & ~outcome.success
        outcome.stochastic = torch.full_like(outcome.success, stochastic)
        outcome.fell_back = ~task.found  # It has tried the fallback's points, so a failure gets its warning.
        outcome.no_gradient = outcome.batch_dependent = torch.zeros_like(outcome.success)
        return outcome

    def _confirm_stretched(self, task: Task, stretch: float) -> State:
        """Judge each row's best example at a multiple of its size, and count the passes."""
        trial = task.afresh()
        point = task.threat.nearest_valid(task.clean, task.best * _factors(task, stretch))
        trial.best_so_far.offer(trial.rows, point, task.best_score, task.found)
        outcome = self._confirm(trial)
        task.best_so_far.queries[task.rows] += outcome.queries
        return outcome


def _factors(task: Task, stretch: float) -> torch.Tensor | float:
    """Return the stretch of each feature, which leaves discrete columns as they are."""
    columns = task.threat.columns
    return stretch if columns is None else torch.where(columns.whole, 1, stretch).to(task.clean)
