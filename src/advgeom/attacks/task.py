"""The rows under attack. A search's passes go through `Task.evaluate` or `.follow`, which keep the best."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks import row_noise
from advgeom.attacks.best_so_far import BestSoFar
from advgeom.attacks.goal import Assessment, Goal, Loss
from advgeom.attacks.references import References
from advgeom.attacks.search import SearchModel
from advgeom.attacks.smoothing import TRUE_GRADIENT, SmoothedBackward, Smoothing
from advgeom.core.synchronisation import all_set
from advgeom.threat import ThreatModel

PER_ROW = ("rows", "source", "clean", "logits", "label", "target", "tolerance", "key", "warm_start", "live")
MISSING_BOUND = 10  # times an input's largest value: the reach of methods that need a finite box
MAJORITY = 0.51  # of a stochastic model's passes, which the judge asks an example to fool
HELD_VALUES = 1 << 20  # of the points that wait to be recorded together; so many stay in a CPU's cache


class Evaluation(NamedTuple):
    """What the model showed at one point per row.

    Attributes
    ----------
    perturbation
        What was really tried, after clipping and rounding.
    met
        Whether the point is a candidate: it meets the goal by a safe margin, within the budget.
    value
        The loss, which by default is the margin toward the goal.
    gradient
        The loss's gradient, with zeros in place of NaN. It has no columns unless it was asked for.
    """

    perturbation: Tensor
    met: Tensor
    value: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class Task:
    """Some rows of an attack. One input may fill several rows, as when it is aimed at several classes.

    Attributes
    ----------
    search
        Where logits and gradients come from.
    goal, threat
        What counts as a success, and which perturbations are allowed.
    best_so_far
        What has been found for each input. All tasks that are derived from this one share it.
    rows
        Each row's input, as an index into `best_so_far`.
    source
        Each row's input, as an index into all that are attacked. It selects the row's further inputs.
    clean
        The inputs, as (rows, features).
    logits, label
        Their logits and true classes.
    target
        The class that each row's loss favours, or None for the strongest wrong class.
    tolerance
        The margin that a candidate needs, so that the rounding of another batch size cannot undo it.
    key
        Each row's source of random numbers.
    warm_start
        Perturbations from an earlier attack. It has no columns if there was none.
    guides
        For all inputs that are attacked, an example in another norm or else the input itself. Or None.
    references
        Labelled inputs that a method may draw on, or None.
    fallback
        Searches from a point of another class, or is None if that is not wanted.
    live
        False in rows that have finished but have not been dropped yet, for which nothing is recorded.
    """

    search: SearchModel
    goal: Goal
    threat: ThreatModel
    best_so_far: BestSoFar
    rows: Tensor
    source: Tensor
    clean: Tensor
    logits: Tensor
    label: Tensor
    target: Tensor | None
    tolerance: Tensor
    key: Tensor
    warm_start: Tensor
    guides: Tensor | None = None
    references: References | None = None
    fallback: Callable[["Task"], None] | None = None
    live: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor) -> "Task":
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        fields = {name: getattr(self, name) for name in PER_ROW}
        taken: dict[str, Any] = {k: v if v is None else v.index_select(0, index) for k, v in fields.items()}
        return replace(self, **taken, threat=self.threat[index])

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The least and greatest perturbation of each feature, under the bounds and an Linf budget."""
        return self.threat.box(self.clean)

    @cached_property
    def scale(self) -> Tensor:
        """The width of the bounds, or without bounds the size of each row's free values, as (rows, 1)."""
        if self.threat.bounded:
            return self.clean.new_full((len(self), 1), self.threat.width)
        low, high = self.threat.limits(self.clean)
        values = self.threat.perturbation(torch.zeros_like(self.clean), self.clean).where(low < high, 0)
        own = values.abs().amax(1, keepdim=True)
        return own.where(own > 0, 1)

    @cached_property
    def finite_box(self) -> tuple[Tensor, Tensor]:
        """The same as `box`, with a multiple of `scale` in place of a missing bound."""
        if self.threat.bounded:
            return self.box
        low, high = self.box
        reach = MISSING_BOUND * self.scale
        return low.where(low.isfinite(), -reach), high.where(high.isfinite(), reach)

    @property
    def clean_margin(self) -> Tensor:
        """The margin of each clean input, which is negative."""
        return self.goal.margin(self.logits, self.label, self.target).to(self.clean)

    @property
    def best_score(self) -> Tensor:
        """The distance of each row's best candidate, or infinity if it has none."""
        return self.best_so_far.scores[self.rows]

    @property
    def found(self) -> Tensor:
        """Whether each row's input has a candidate."""
        return self.best_score < math.inf

    @property
    def best(self) -> Tensor:
        """The perturbation of each row's best candidate, or zeros if it has none."""
        return self.toward(self.best_so_far.candidates[self.rows])

    @property
    def near_miss(self) -> Tensor:
        """The perturbation of each row's best point that was no candidate."""
        return self.toward(self.best_so_far.near_misses[self.rows])

    @property
    def guide(self) -> Tensor:
        """The perturbation of each row's example in another norm, or zeros if it has none."""
        if self.guides is None:
            return torch.zeros_like(self.clean)
        return self.toward(self.threat.flatten(self.guides[self.source.to(self.guides.device)]))

    def toward(self, points: Tensor) -> Tensor:
        """Return the perturbation that leads from each row's clean input to its point."""
        return self.threat.perturbation(self.clean, points)

    def repeat(self, times: int) -> "Task":
        """Return a task with each row several times over."""
        return self[torch.arange(len(self), device=self.rows.device).repeat_interleave(times)]

    def aim(self, target: Tensor | None) -> "Task":
        """Return the same rows with losses that favour these classes. The goal stays as it is."""
        return replace(self, target=target)

    def within(self, budget: float) -> "Task":
        """Return the same rows under another budget."""
        return replace(self, threat=replace(self.threat, budget=budget))

    def fork(self, branch: Tensor | int) -> "Task":
        """Return the same rows with other random numbers."""
        return replace(self, key=row_noise.fork(self.key, branch))

    def afresh(self) -> "Task":
        """Return the same rows as inputs of their own, for which nothing has been found yet."""
        rows = torch.arange(len(self), device=self.rows.device)
        return replace(self, rows=rows, best_so_far=BestSoFar(self.clean, self.best_so_far.strongest))

    @contextmanager
    def ignoring_budget(self) -> Iterator["Task"]:
        """Lend the same rows to a search for the nearest candidates, and keep those within the budget."""
        free = self.within(math.inf).afresh()
        free.best_so_far.strongest = False
        yield free
        fits = free.found & self.threat.within(self.threat.distance(free.best))
        unfooled = ~self.found
        if fits.any():
            self[fits].evaluate(free.best[fits])
        self.best_so_far.stage[self.rows[unfooled & self.found]] = -1
        self.best_so_far.queries.index_add_(0, self.rows, free.best_so_far.queries)

    def uniform(self, count: int, draw: int = 0) -> Tensor:
        """Return `count` numbers in (0, 1) per row. The same `draw` gives the same numbers."""
        return row_noise.draw(row_noise.fork(self.key, draw), count, self.clean.dtype)

    def normal(self, count: int, draw: int = 0) -> Tensor:
        """Return `count` standard normal numbers per row. The same `draw` gives the same numbers."""
        return row_noise.draw(row_noise.fork(self.key, draw), count, self.clean.dtype, normal=True)

    def project(self, perturbation: Tensor) -> Tensor:
        """Bring perturbations into the bounds and the budget."""
        return self.threat.project(perturbation, self.box)

    def evaluate(
        self,
        perturbation: Tensor,
        loss: Loss = Goal.margin,
        *,
        gradient: bool = False,
        smoothing: Smoothing = TRUE_GRADIENT,
    ) -> Evaluation:
        """Run the model on each row's perturbed input, count the query, and keep any better candidate.

        Parameters
        ----------
        perturbation
            One flat row for each of this task's. It is clipped and rounded to a valid input.
        loss
            `Goal.margin`, `Goal.cross_entropy` or `Goal.dlr`.
        gradient
            Whether to differentiate the loss.
        smoothing
            How much to smooth the backward pass through ReLUs.
        """
        point = self.threat.apply(self.clean, perturbation)
        margins, value, slope = self._pooled_passes(point, loss, gradient, smoothing)
        tried = self.toward(point)
        met, value = self._record(point, *self._sizes(tried), margins, value)
        return Evaluation(tried, met, value, self._steering(slope) if gradient else slope)

    def follow(self, start: Tensor, loss: Loss, move: Callable[[Tensor, Tensor], Tensor], steps: int) -> None:
        """Evaluate a start, and `steps` more perturbations that each are `move(last, its gradient)`.

        The start is clipped to `box`, and each move is projected. The outcome is that of calling `evaluate`
        on each. But no step waits for the verdict on the last, so many are recorded at once, which costs
        far less.
        """
        if not len(self):
            return
        together = min(steps + 1, max(1, HELD_VALUES // self.clean.numel()))
        points = self.clean.new_empty(together, *self.clean.shape)
        reach = self._reach_within_budget() if self.best_so_far.strongest else None
        perturbation = start.clamp(*self.box)
        held: list[tuple[Tensor, ...]] = []
        for index in range(steps + 1):
            points[len(held)] = point = self.threat.apply(self.clean, perturbation)
            sizes = self._sizes(self.toward(point)) if reach is None else (reach, reach)
            margins, value, slope = self._pooled_passes(point, loss, index < steps, TRUE_GRADIENT)
            held.append((*sizes, margins, value))
            if index < steps:
                perturbation = self.project(move(perturbation, self._steering(slope)))
            if index == steps or len(held) == together:
                columns = (torch.stack(column, -2) for column in zip(*held, strict=True))
                self._record(points[: len(held)].flatten(0, 1), *columns)
                held.clear()

    def logits_at(self, perturbation: Tensor) -> Tensor:
        """Return the logits of each row's perturbed input. The query counts, but yields no candidate."""
        x = self.threat.unflatten(self.threat.nearest_valid(self.clean, perturbation))
        self.best_so_far.queries.index_add_(0, self.rows, torch.ones_like(self.rows))

        def run(rows: slice) -> Tensor:
            return self.search.at(self.source[rows]).logits(x[rows])

        return torch.cat([*self.search.classifier.batches.map(run, len(x))])

    def fall_back(self) -> None:
        """Search from a point of another class for the inputs without a candidate, once for each."""
        lost = ~self.found & ~self.best_so_far.fell_back[self.rows]
        if self.fallback is not None and lost.any():
            self.best_so_far.fell_back[self.rows[lost]] = True
            self.fallback(self[lost])

    def _steering(self, slope: Tensor) -> Tensor:
        """Note the length of a gradient for the points, and turn it into one for the perturbations."""
        steepness = self._if_live(torch.linalg.vector_norm(slope, dim=1), -1)
        self.best_so_far.steepest.scatter_reduce_(0, self.rows, steepness, "amax")
        return self.threat.gradient(slope)

    def _reach_within_budget(self) -> Tensor | None:
        """Return the Linf distance that no projected point can exceed, if that surely is within the budget.

        Adding, clipping and subtracting keep each feature's order, even with rounding. So no point is
        further away than the corners of the box.
        """
        threat = self.threat
        if threat.norm != math.inf or threat.discrete or threat.unit is not None:
            return None
        low, high = (threat.distance(self.toward(threat.apply(self.clean, side))) for side in self.box)
        reach = low.maximum(high)
        return reach if all_set(threat.within(reach)) else None

    def _sizes(self, perturbation: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's distance, and the cost by which it competes with other candidates."""
        distance = self.threat.distance(perturbation)
        if self.threat.norm == 0:  # among equally sparse candidates, prefer the fainter
            return distance, distance + self.threat.distance(perturbation, 2).atan() / 4
        return distance, distance

    def _record(
        self, points: Tensor, distance: Tensor, cost: Tensor, margins: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Count the queries, offer the points, and return which are candidates and their losses.

        `distance`, `cost` and `value` are (rows,), or (steps, rows) for the points of several steps in turn.
        `margins` has the draws as a further first axis.
        """
        steps = len(points) // len(self)
        queries = torch.full_like(self.rows, steps * self.search.draws)
        self.best_so_far.queries.index_add_(0, self.rows, self._if_live(queries, 0))
        margins = margins.to(points.dtype)
        value = value.to(points.dtype).nan_to_num(-math.inf, math.inf, -math.inf)
        allowed = self.threat.within(distance)
        met = (_reached_by(margins, self.search.fooled_share) > self.tolerance) & allowed
        # Within a budget, the best near miss is the one that the judge is likeliest to accept after all.
        share = self.search.fooled_share if self.threat.budget == math.inf else MAJORITY
        shortfall = -_reached_by(margins, share).nan_to_num(-math.inf, math.inf, -math.inf)
        if self.threat.budget == math.inf:  # of the points that only just meet the goal, prefer the nearest
            shortfall = shortfall.where(shortfall > 0, -1 / cost)
        score = (-value if self.best_so_far.strongest else cost).where(met, shortfall)
        score = self._if_live(score.where(allowed, math.inf), math.inf)
        rows = self.rows if steps == 1 else self.rows.repeat(steps)
        self.best_so_far.offer(rows, points, score.flatten(), met.flatten())
        return met, value

    def _if_live(self, values: Tensor, neutral: float) -> Tensor:
        return values if self.live is None else values.masked_fill(~self.live, neutral)

    def _pooled_passes(
        self, point: Tensor, loss: Loss, gradient: bool, smoothing: Smoothing
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the goal's margin in each draw, and the loss and its gradient pooled over the draws.

        Draws run one after another, so memory does not grow with their number.
        """
        margin, value, slope = self._one_pass(point, loss, gradient, smoothing)
        if (draws := self.search.draws) == 1:
            return margin[None], value, slope
        margins, values = [margin], [value]
        for _ in range(draws - 1):
            margin, value, more = self._one_pass(point, loss, gradient, smoothing)
            margins.append(margin)
            values.append(value)
            slope += more
        stacked = torch.stack(values)
        value = _reached_by(stacked, self.search.fooled_share) if loss is Goal.margin else stacked.mean(0)
        return torch.stack(margins), value, slope / draws

    def _one_pass(
        self, point: Tensor, loss: Loss, gradient: bool, smoothing: Smoothing
    ) -> tuple[Tensor, Tensor, Tensor]:
        def run(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            x = self.threat.unflatten(point[rows])
            search = self.search.at(self.source[rows])
            target = None if self.target is None else self.target[rows]
            seen: list[Assessment] = []

            def objective(logits: Tensor) -> Tensor:
                seen.append(self.goal.assess(loss, logits, self.label[rows], target))
                return seen[-1].objective

            if not gradient:
                objective(search.logits(x))
                return seen[0].margin, seen[0].value, point[rows, :0]
            smoothed = SmoothedBackward(smoothing, self.key[rows]) if smoothing.temperature else None
            slope = self.threat.flatten(search.gradient(x, objective, smoothed)[2])
            return seen[-1].margin, seen[-1].value, slope.contiguous().nan_to_num_(0, 0, 0)

        parts = list(self.search.classifier.batches.map(run, len(self)))
        margin, value, slope = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return margin, value, slope


def _reached_by(draws: Tensor, share: float) -> Tensor:
    """Return the value that a share of the draws reaches, for values whose first axis is the draws."""
    if len(draws) == 1:
        return draws[0]
    return draws.kthvalue(len(draws) + 1 - math.ceil(share * len(draws)), 0).values
