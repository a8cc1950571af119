"""Where success is decided: the user's own model judges what a search has found.

If the judge rejects a candidate, or disagrees with the model that was searched, the attack carries on
against the real model.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.adaptive import search_adaptively
from advgeom.attacks.both_sides import search_both_sides
from advgeom.attacks.discrete import search_discrete_columns
from advgeom.attacks.goal import Goal
from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import Method, State
from advgeom.attacks.minimal.method import refine_on_boundary
from advgeom.attacks.search import SearchModel
from advgeom.attacks.task import Task
from advgeom.core.seeding import generator_states
from advgeom.models.classifier import OpenClassifier
from advgeom.models.optimised_copy import optimised_copy
from advgeom.models.outputs import decide, magnitude
from advgeom.models.probes import RANDOM_SPREAD

FRESH_PASSES = 128  # that judge an example for a stochastic model, which gives the fooled share to 4%
BOUNDED_FOOLED_SHARE = 0.9  # within a budget, a stochastic search goes on this far, since distance is free
REMEASURED_TO = 0.02  # the precision of a stochastic model's distances; finer steps only pick lucky draws
RETRIES = 3
OTHER_BATCH = 7  # an odd batch size, for which libraries choose other kernels that round differently
CLEAR_MARGIN = 0.01  # of the logits' size: ten times the most that counts as rounding
MOST_TOLERANCE = 0.05  # of the clean margin: a retry asks for no more, or caution would count as robustness
CLEARLY_NEARER = 0.99  # than the best candidate: a near miss that is this close is not down to rounding
JUMP = 1000  # times the tolerance: a minimal example with such a margin sits on a discontinuity
PROBABILITY_JUMP = 0.02  # so does one with this margin in log-probabilities, whose scale is known
STEP_PAST_JUMP = 2e-4  # the share by which it is stretched, so that rounding cannot put it back ...
UNITS_PAST_JUMP = 32  # ... and the least that it moves, in units in the last place of the input


class Judgement(NamedTuple):
    """The model's own answer for each row."""

    met: Tensor
    predicted: Tensor
    confidence: Tensor
    logits: Tensor


def judge(
    classifier: OpenClassifier, goal: Goal, x: Tensor, label: Tensor, target: Tensor | None
) -> Judgement:
    """Decide which inputs meet the goal. A stochastic model must meet it in most of a set of fresh passes."""
    if not classifier.stochastic:
        scores = classifier.scores(x)
        met = goal.met(scores, label, target)
        return Judgement(met, decide(scores.returned), goal.certainty(scores.logits), scores.logits)
    passes = []
    total = torch.zeros((), device=x.device)
    for _ in range(FRESH_PASSES):
        scores = classifier.scores(x)
        passes.append(
            (goal.met(scores, label, target), decide(scores.returned), goal.certainty(scores.logits))
        )
        total = total + scores.logits
    mets, classes, certainties = map(torch.stack, zip(*passes, strict=True))
    met = 2 * mets.sum(0) > FRESH_PASSES
    # The class is the commonest among the passes that agree with the verdict.
    unique = -2 - torch.arange(FRESH_PASSES, device=x.device)[:, None]
    predicted = classes.where(mets == met, unique).cpu().mode(0).values.to(x.device)
    return Judgement(met, predicted, certainties.mean(0), total / FRESH_PASSES)


@dataclass(frozen=True)
class JudgedSearch:
    """A method's search on one chunk of inputs, up to the judge's last word on each.

    Its outcome is a `State` with one entry per input under these names:

    points
        The example, or for a failure the point that came closest.
    success, predicted, confidence
        The judge's answer there.
    queries, no_gradient, fell_back, rejected, spread, stage
        As in `Adversarial`.
    stochastic, batch_dependent
        What the model turned out to be at that point.
    disagrees
        The judge and the searched model, run in other batches, differ by more than rounding.
    fragile
        The example's margin is so small that rounding could undo it.
    doubtful, next_tolerance
        Whether another attempt could do better, and the margin tolerance that it should use.
    """

    classifier: OpenClassifier
    method: Method
    cuts: set[str] = field(default_factory=set)  # the steps that BPDA has passed through so far

    def run(self, task: Task) -> State:
        """Search with the optimised copy, judge, and retry the doubtful rows on the model itself."""
        states = generator_states()
        outcome = self._first_attempt(task)
        suspects = outcome.disagrees | (generator_states() != states)
        if not self.classifier.stochastic and suspects.any():
            points = outcome.points[suspects][: self.classifier.batch_size]
            inputs = task.source[suspects][: len(points)]
            if self.classifier.at(inputs).varies(task.threat.unflatten(points)):
                return replace(self, classifier=self.classifier.as_stochastic()).run(task)
        outcome.batch_dependent = outcome.disagrees.clone()
        for _ in range(RETRIES):
            if not outcome.doubtful.any():
                break
            self._retry(task, outcome)
        outcome.stochastic = torch.full_like(outcome.success, self.classifier.stochastic)
        return outcome

    def _first_attempt(self, task: Task) -> State:
        """Search the optimised copy, and then the model itself if the copy fails or the judge disagrees."""
        on_model = replace(task.afresh(), search=self._search_model(task))
        fast = self.classifier if self.classifier.stochastic else optimised_copy(self.classifier)
        if fast is self.classifier:
            return self._attempt(on_model)
        on_copy = replace(task.afresh(), search=SearchModel(fast))
        rejected = torch.zeros_like(task.found)
        # A branch that only adversarial inputs take may raise anything in the copy. If the error is the
        # model's own, the search of the model raises it again.
        with suppress(Exception):
            outcome = self._attempt(on_copy)
            if not outcome.disagrees.any():
                return outcome
            rejected = outcome.rejected
        outcome = self._attempt(on_model)
        outcome.queries += on_copy.best_so_far.queries
        outcome.rejected |= rejected
        return outcome

    def _search_model(self, task: Task) -> SearchModel:
        """Return the model itself as a source of gradients, with EOT if it is stochastic."""
        if not self.classifier.stochastic:
            return SearchModel(self.classifier)
        search = SearchModel(self.classifier, self.classifier.draws)
        return (
            search if task.threat.budget == math.inf else replace(search, fooled_share=BOUNDED_FOOLED_SHARE)
        )

    def _attempt(self, task: Task, *, from_warm_start: bool = False) -> State:
        """Run the method and its fallback, and judge the result. A warm start that succeeds may be enough."""
        best = task.best_so_far
        if not self.method.in_norm:  # an earlier point, or one on the line to it, may be none of its own
            task = replace(task, warm_start=task.clean[:, :0])
            from_warm_start = False
        if from_warm_start:
            search_line(task, task.warm_start)
        elif task.warm_start.numel():
            task.evaluate(task.warm_start)
        if len(unsolved := task[~task.found] if from_warm_start else task):
            self.cuts.update(search_adaptively(self.method, unsolved))
        adapted = replace(task, search=replace(task.search, bpda=bool(self.cuts)))
        conditions = self.classifier.conditions
        if self.method.uses_gradients and conditions is not None and conditions.margin is not None:
            search_both_sides(adapted)
        no_gradient = best.steepest == 0
        lost = ~task.found & ~best.fell_back
        task.fall_back()
        refine_on_boundary(adapted[lost])
        if task.threat.columns is not None and self.method.uses_gradients:
            search_discrete_columns(adapted)
        if self.classifier.stochastic and task.threat.budget == math.inf:
            task = _remeasured(task)
        outcome = self._confirm(task)
        outcome.no_gradient = no_gradient
        outcome.fell_back = best.fell_back
        outcome.stage = best.stage
        outcome.spread = best.spread
        return outcome

    def _confirm(self, task: Task) -> State:
        """Judge each row's best point, and say where another attempt could do better."""
        points = task.best_so_far.final_points
        points, verdict = self._step_past_jumps(task, points, self._judge(task, points))
        if self.classifier.stochastic:
            outcome = _outcome_of_fresh_passes(task, verdict)
        else:
            other_batch = min(self.classifier.batch_size, math.ceil(len(task) / 2))
            if self.classifier.access == "gradients":  # any other model pays too much for each call
                other_batch = min(OTHER_BATCH, other_batch)
            outcome = self._cross_check(task, points, verdict, other_batch)
            if outcome.disagrees.any() and task.search.classifier is self.classifier and other_batch > 1:
                # The batch matters, so an example must also hold with no other row beside it.
                alone = self._cross_check(task, points, verdict, 1)
                alone.disagrees |= outcome.disagrees
                outcome = alone
        outcome.points = points
        outcome.predicted = verdict.predicted
        outcome.confidence = verdict.confidence
        outcome.queries = task.best_so_far.queries + (FRESH_PASSES if self.classifier.stochastic else 2)
        return outcome

    def _cross_check(self, task: Task, points: Tensor, verdict: Judgement, batch_size: int) -> State:
        """Compare the verdict with that of the searched model in batches of another size.

        A small difference is each row's own rounding noise, which an example must withstand. A large one
        shows an unfaithful copy, randomness, or a dependence on the batch.
        """
        searched = task.search.classifier
        margin = task.goal.margin(verdict.logits, task.label, task.target)
        other = self._judge_again(task, points, margin, batch_size)
        other_margin = task.goal.margin(other.logits, task.label, task.target)
        noise = (margin - other_margin).abs().nan_to_num(0).to(points)
        disagrees = noise > RANDOM_SPREAD * _logit_scale(task) + 2 * task.tolerance.abs()
        copy_is_wrong = disagrees & (searched is not self.classifier)
        success = verdict.met & (other.met | copy_is_wrong)
        rejected = task.found & ~success
        fragile = task.found & ~disagrees & (margin < 2 * noise)
        too_strict = self._tolerance_hides_an_example(task)
        return State(
            success=success,
            disagrees=disagrees,
            rejected=rejected,
            fragile=fragile,
            doubtful=rejected | fragile | too_strict,
            next_tolerance=_wider_tolerance(task, noise).masked_fill(
                too_strict, -torch.finfo(noise.dtype).tiny
            ),
        )

    def _judge(self, task: Task, points: Tensor, classifier: OpenClassifier | None = None) -> Judgement:
        x = task.threat.unflatten(points)
        return judge((classifier or self.classifier).at(task.source), task.goal, x, task.label, task.target)

    def _judge_again(self, task: Task, points: Tensor, margin: Tensor, batch_size: int) -> Judgement:
        """Ask the searched model, with the rows in reverse order and in batches of this size.

        The small `OTHER_BATCH` is there to provoke rounding. Rows that no rounding can move across the
        boundary are spared its cost, and run in halves.
        """
        searched = task.search.classifier
        clear = (margin.abs() > CLEAR_MARGIN * _logit_scale(task)) & (batch_size == OTHER_BATCH)
        groups = [mask.nonzero()[:, 0].flip(0) for mask in (~clear, clear)]
        sizes = batch_size, min(searched.batches.size, math.ceil(len(groups[1]) / 2))
        parts = [
            self._judge(task[rows], points[rows], searched.with_batch_size(size))
            for rows, size in zip(groups, sizes, strict=True)
            if len(rows)
        ]
        order = torch.cat(groups).argsort()
        return Judgement(*(torch.cat(column)[order] for column in zip(*parts, strict=True)))

    def _step_past_jumps(self, task: Task, points: Tensor, verdict: Judgement) -> tuple[Tensor, Judgement]:
        """Stretch minimal examples that sit on a discontinuity, where their margin gives no safety."""
        threat = task.threat
        if threat.budget < math.inf or threat.norm == 0 or threat.discrete or self.classifier.stochastic:
            return points, verdict
        margin = task.goal.margin(verdict.logits, task.label, task.target)
        jump = (JUMP * task.tolerance).clamp_max(
            PROBABILITY_JUMP if self.classifier.read.probabilities else math.inf
        )
        rows = (verdict.met & ((margin > jump) | (margin == 0))).nonzero()[:, 0]
        if not len(rows):
            return points, verdict
        jumping = task[rows]
        stretched = jumping.threat.apply(jumping.clean, _stretched(jumping, jumping.toward(points[rows])))
        further = self._judge(jumping, stretched)
        task.best_so_far.queries[rows] += 1
        moved = (rows[further.met],)
        columns = (old.index_put(moved, new[further.met]) for old, new in zip(verdict, further, strict=True))
        return points.index_put(moved, stretched[further.met]), Judgement(*columns)

    def _tolerance_hides_an_example(self, task: Task) -> Tensor:
        """Mark the rows with a point that fools the model by less than the tolerance, and is clearly nearer.

        That happens where scores are tied over a whole region, and the tie goes to a wrong class.
        """
        near_misses = task.best_so_far.near_misses
        explained = 4 * task.tolerance / task.clean_margin.abs()
        distance = task.threat.distance(task.near_miss)
        nearer = distance < (CLEARLY_NEARER - explained) * task.threat.distance(task.best)
        hidden = (
            nearer & task.best_so_far.only_just_met & (task.tolerance > 0) & (task.threat.budget == math.inf)
        )
        if hidden.any():
            task.best_so_far.queries[hidden] += 1
            hidden[hidden.clone()] = self._judge(task[hidden], near_misses[hidden]).met
        return hidden

    def _retry(self, task: Task, outcome: State) -> None:
        """Attack the doubtful rows again on the model itself, and keep what is better in `outcome`."""
        rows = outcome.doubtful.nonzero()[:, 0]
        old, task = outcome[rows], task[rows].afresh()
        judged = self
        if outcome.batch_dependent.any():  # each row is then searched and judged alone
            judged = replace(self, classifier=self.classifier.with_batch_size(1))
        earlier = task.toward(old.points) * (old.next_tolerance > 0)[:, None]
        task = replace(
            task, search=judged._search_model(task), tolerance=old.next_tolerance, warm_start=earlier
        )
        new = judged._attempt(task.fork(1), from_warm_start=True)

        before, after = (task.threat.distance(task.toward(state.points)) for state in (old, new))
        allowed = before * torch.where(old.fragile, 1 + 2 * MOST_TOLERANCE, 1)
        better = new.success & (~old.success | (after <= allowed))
        for name in ("points", "success", "predicted", "confidence", "fell_back"):
            getattr(outcome, name)[rows[better]] = getattr(new, name)[better]
        outcome.stage[rows] = new.stage.where(better & (new.stage >= 0), old.stage)
        for name in ("disagrees", "fragile", "next_tolerance"):
            getattr(outcome, name)[rows] = getattr(new, name)
        outcome.doubtful[rows] = new.doubtful & (better | ~old.success)
        outcome.queries[rows] += new.queries


def _outcome_of_fresh_passes(task: Task, verdict: Judgement) -> State:
    """Take a stochastic model's verdict as it is, and ask for a wider margin where a candidate failed it."""
    return State(
        success=verdict.met,
        disagrees=torch.zeros_like(verdict.met),
        rejected=torch.zeros_like(verdict.met),
        fragile=torch.zeros_like(verdict.met),
        doubtful=~verdict.met & (task.found | (task.threat.budget == math.inf)),
        next_tolerance=task.tolerance - MOST_TOLERANCE * task.clean_margin,
    )


def _logit_scale(task: Task) -> Tensor:
    """Return the size of each row's clean logits. Where they all vanish, that of the other rows stands in."""
    size = magnitude(task.logits)
    return size.where(size > 0, size.max())


def _wider_tolerance(task: Task, noise: Tensor) -> Tensor:
    """Return a margin tolerance that is well above the noise, but only a small share of the clean margin."""
    wider = (4 * task.tolerance.maximum(noise)).minimum(-MOST_TOLERANCE * task.clean_margin)
    return wider.maximum(task.tolerance)


def _stretched(task: Task, perturbation: Tensor) -> Tensor:
    """Lengthen each perturbation by more than the rounding of the features that it changes."""
    clean = task.threat.perturbation(torch.zeros_like(task.clean), task.clean)
    rounding = (
        torch.finfo(clean.dtype).eps * (clean * perturbation).abs().sum(1) / perturbation.square().sum(1)
    )
    return (
        perturbation * (1 + (UNITS_PAST_JUMP * rounding).nan_to_num(0, 0).clamp(STEP_PAST_JUMP, 1))[:, None]
    )


def _remeasured(task: Task) -> Task:
    """Measure a stochastic model's candidates again with many draws, since the search kept its luckiest."""
    careful = replace(task.afresh(), search=replace(task.search, draws=FRESH_PASSES))
    search_line(careful, task.best, growths=8, tolerance=REMEASURED_TO)
    careful.best_so_far.queries += task.best_so_far.queries
    return careful
