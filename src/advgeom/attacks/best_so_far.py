"""What an attack has found so far for each input, and what that cost."""

import math

import torch
from torch import Tensor

from advgeom.core.synchronisation import free_to_read


class BestSoFar:
    """Two points per input: the best candidate, and the best of the points that fell short of being one.

    The second is judged too, and it is the saved point of a failure. Each point has a score, where lower is
    better and infinity means that there is none.

    Attributes
    ----------
    strongest
        Whether a candidate's score is its negated loss, and not its distance.
    queries
        The passes through the model for each input.
    steepest
        The length of the largest gradient seen for each input, or -1 if none was asked for.
    spread
        How far each input's independent starts were apart, or NaN if the method has none.
    stage
        For a method that chains several attacks, the number of the one that found each final point, or -1.
    fell_back
        Whether the search from a point of another class has been tried.
    """

    def __init__(self, clean: Tensor, strongest: bool) -> None:
        self.strongest = strongest
        self._inputs = len(clean)
        self._points = clean.repeat(2, 1)
        self._scores = clean.new_full((2 * len(clean),), math.inf)
        self.queries = torch.zeros(len(clean), dtype=torch.int64, device=clean.device)
        self.fell_back = torch.zeros_like(self.queries, dtype=torch.bool)
        self.spread = clean.new_full((len(clean),), math.nan)
        self.stage = torch.full_like(self.queries, -1)
        self.steepest = clean.new_full((len(clean),), -1)

    @property
    def candidates(self) -> Tensor:
        """Each input's best candidate, or the clean input if it has none."""
        return self._points[: self._inputs]

    @property
    def scores(self) -> Tensor:
        """The score of each input's best candidate."""
        return self._scores[: self._inputs]

    @property
    def near_misses(self) -> Tensor:
        """Each input's best point that was no candidate."""
        return self._points[self._inputs :]

    @property
    def shortfalls(self) -> Tensor:
        """Within a budget, how far the margin of each input's near miss is below zero."""
        return self._scores[self._inputs :]

    @property
    def final_points(self) -> Tensor:
        """Each input's best candidate, or its near miss if it has none."""
        return self.candidates.where(self.scores[:, None] < math.inf, self.near_misses)

    @property
    def only_just_met(self) -> Tensor:
        """Whether each input's near miss meets the goal, though by less than the margin tolerance."""
        return self.shortfalls <= 0

    def record_spread(self, rows: Tensor, spread: Tensor) -> None:
        """Note the spread of a search's starts. Of several searches, the one that agreed best counts."""
        self.spread[rows] = self.spread[rows].fmin(spread)

    def absorb(self, rows: Tensor, other: "BestSoFar") -> None:
        """Take over what a separate search has found and spent for the inputs `rows`."""
        met = torch.arange(2 * len(rows), device=rows.device) < len(rows)
        self.offer(rows.repeat(2), other._points, other._scores, met)
        taken = (other.stage >= 0) & (self.final_points[rows] == other.final_points).all(1)
        self.stage[rows] = other.stage.where(taken, self.stage[rows])
        self.queries.index_add_(0, rows, other.queries)
        self.steepest.scatter_reduce_(0, rows, other.steepest, "amax")
        self.fell_back[rows] |= other.fell_back

    def offer(self, rows: Tensor, points: Tensor, scores: Tensor, met: Tensor) -> None:
        """Keep the points that beat their input's best. Of several for one input, the first best wins."""
        slots = rows.where(met, rows + self._inputs)
        lowest = self._scores.scatter_reduce(0, slots, scores, "amin")
        wins = (scores == lowest.index_select(0, slots)) & (scores < self._scores.index_select(0, slots))
        none = len(rows)
        order = torch.arange(none, device=rows.device).masked_fill_(~wins, none)
        first = order.new_full(lowest.shape, none).scatter_reduce_(0, slots, order, "amin")
        if free_to_read(rows.device):
            improved = (first < none).nonzero()[:, 0]
            self._points.index_copy_(0, improved, points.index_select(0, first.index_select(0, improved)))
        else:
            self._points = points[first % none].where((first < none)[:, None], self._points)
        self._scores = lowest
