"""The rows under attack. Every pass through the model goes through here and is booked."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks import noise
from advgeom.attacks.domain import Domain
from advgeom.attacks.goal import Goal, Loss
from advgeom.core.synchronisation import at_hand, possibly
from advgeom.models.classifier import OpenClassifier

PER_ROW = ("rows", "clean", "logits", "label", "rival", "slack", "key", "hint", "live")


class Ledger:
    """Per input: the best example so far, its score (lower is better), and what it cost."""

    def __init__(self, clean: Tensor, norm: float, strongest: bool) -> None:
        self.norm, self.strongest = norm, strongest
        self.best = clean.clone()
        self.score = clean.new_full((len(clean),), math.inf)
        self.queries = torch.zeros_like(self.score, dtype=torch.int64)
        self.slope = torch.full_like(self.score, -1)  # the largest gradient seen; -1 if none was asked for

    def offer(self, rows: Tensor, points: Tensor, scores: Tensor) -> None:
        """Keep the points that beat their input's best. Of several for one input, the first best wins."""
        lowest = self.score.scatter_reduce(0, rows, scores, "amin")
        wins = (scores == lowest[rows]) & (scores < self.score[rows])
        order = torch.arange(len(rows), device=rows.device).masked_fill_(~wins, len(rows))
        first = torch.full_like(self.queries, len(rows)).scatter_reduce_(0, rows, order, "amin")
        if at_hand(rows.device):
            improved = (first < len(rows)).nonzero()[:, 0]
            self.best.index_copy_(0, improved, points.index_select(0, first[improved]))
        else:
            self.best = points[first % len(rows)].where((first < len(rows))[:, None], self.best)
        self.score = lowest


class Pass(NamedTuple):
    """What one pass through the model showed."""

    change: Tensor  # what was really tried, after clipping and rounding
    met: Tensor
    value: Tensor  # of the loss
    gradient: Tensor  # of the loss, finite; empty unless asked for


@dataclass(frozen=True)
class Task:
    """Some rows of an attack. One input may fill several rows, as when it is aimed at several rivals."""

    model: OpenClassifier
    goal: Goal
    domain: Domain
    ledger: Ledger
    budget: float  # larger perturbations are no success
    rows: Tensor  # each row's place in the ledger
    clean: Tensor  # (rows, features)
    logits: Tensor  # of the clean inputs
    label: Tensor
    rival: Tensor | None
    slack: Tensor  # a margin that neither another batch size nor the model's own noise will undo
    key: Tensor
    hint: Tensor  # changes from an earlier attack; no columns if there was none
    live: Tensor | None = None  # false in rows that have finished but are not dropped yet: nothing is booked

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor) -> "Task":
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        fields = {name: getattr(self, name) for name in PER_ROW}
        taken: dict[str, Any] = {k: v if v is None else v.index_select(0, index) for k, v in fields.items()}
        return replace(self, **taken)

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The least and greatest change of each feature, under the bounds and an Linf budget."""
        if self.ledger.norm == math.inf and self.budget < math.inf:
            return self.domain.inside(self.clean, -float(self.budget)), self.domain.inside(
                self.clean, self.budget
            )
        return self.domain.lower - self.clean, self.domain.upper - self.clean

    @cached_property
    def scale(self) -> Tensor:
        """(rows, 1): the width of the bounds, or without bounds the size of the row's values."""
        if self.domain.bounded:
            return self.clean.new_full((len(self), 1), self.domain.width)
        own = self.clean.abs().amax(1, keepdim=True)
        return own.where(own > 0, 1)

    @cached_property
    def finite_box(self) -> tuple[Tensor, Tensor]:
        """As `box`, with ten times the scale in place of a missing bound."""
        if self.domain.bounded:
            return self.box
        low, high = self.box
        return low.where(low.isfinite(), -10 * self.scale), high.where(high.isfinite(), 10 * self.scale)

    @property
    def clean_margin(self) -> Tensor:
        return self.goal.margin(self.logits, self.label, self.rival).to(self.clean)

    @property
    def found(self) -> Tensor:
        return self.ledger.score[self.rows] < math.inf

    @property
    def best(self) -> Tensor:
        """The best change so far; zero where there is none."""
        return self.ledger.best[self.rows] - self.clean

    def repeat(self, times: int) -> "Task":
        """Each row several times over."""
        return self[torch.arange(len(self), device=self.rows.device).repeat_interleave(times)]

    def aim(self, rival: Tensor | None) -> "Task":
        """The same rows, with losses that favour these classes. The goal stays as it is."""
        return replace(self, rival=rival)

    def fork(self, branch: Tensor | int) -> "Task":
        """The same rows with other random numbers."""
        return replace(self, key=noise.fork(self.key, branch))

    def uniform(self, count: int, draw: int = 0) -> Tensor:
        return noise.draw(noise.fork(self.key, draw), count, self.clean.dtype)

    def normal(self, count: int, draw: int = 0) -> Tensor:
        return noise.draw(noise.fork(self.key, draw), count, self.clean.dtype, normal=True)

    def evaluate(self, change: Tensor, loss: Loss = Goal.margin, *, gradient: bool = False) -> Pass:
        """Run the model on clean + change, and book the cost and any better example."""
        ledger, domain = self.ledger, self.domain
        if self.budget < math.inf and domain.coarse:
            point = domain.snap_within(self.clean, change, ledger.norm, self.budget)
        else:
            point = domain.snap(self.clean, change)
        parts = list(self.model.batches.map(lambda part: self._pass(point, part, loss, gradient), len(self)))
        logits, value, slope = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        ledger.queries.index_add_(0, self.rows, self._booked(torch.ones_like(self.rows), 0))
        if gradient:
            steepness = torch.linalg.vector_norm(slope.nan_to_num_(0, 0, 0), dim=1)
            ledger.slope.scatter_reduce_(0, self.rows, self._booked(steepness, -1), "amax")
        judged = self.rival if self.goal.targeted else None
        same = loss is Goal.margin and judged is self.rival
        margin = value if same else self.goal.margin(logits, self.label, judged)
        met, change = margin > self.slack, point - self.clean
        if possibly(met):
            size = domain.size(change, ledger.norm)
            met &= size <= self.budget + domain.tolerance
            if ledger.norm == 0:  # among equally sparse examples, prefer the fainter
                size = size + domain.size(change, 2).atan() / 4
            score = -value.to(size) if ledger.strongest else size
            ledger.offer(self.rows, point, self._booked(score.masked_fill(~met, math.inf), math.inf))
        return Pass(change, met, value.to(point.dtype).nan_to_num(-math.inf, math.inf, -math.inf), slope)

    def _booked(self, values: Tensor, neutral: float) -> Tensor:
        return values if self.live is None else values.masked_fill(~self.live, neutral)

    def _pass(self, point: Tensor, part: slice, loss: Loss, gradient: bool) -> tuple[Tensor, Tensor, Tensor]:
        x, label, rival = point[part].view(-1, *self.domain.shape), self.label[part], _part(self.rival, part)
        if not gradient:
            logits = self.model(x)
            return logits, loss(self.goal, logits, label, rival), point[part, :0]
        logits, value, slope = self.model.gradient(x, lambda logits: loss(self.goal, logits, label, rival))
        return logits, value, slope.flatten(1).contiguous()


def _part(values: Tensor | None, part: slice) -> Tensor | None:
    return None if values is None else values[part]
