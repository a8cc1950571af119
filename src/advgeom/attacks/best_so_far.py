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
    """

    def __init__(self, clean: Tensor, strongest: bool) -> None:
        self.strongest = strongest
        self._inputs = len(clean)
        self._points = clean.repeat(2, 1)
        self._scores = clean.new_full((2 * len(clean),), math.inf)
        self.queries = torch.zeros(len(clean), dtype=torch.int64, device=clean.device)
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
    def only_just_met(self) -> Tensor:
        """Whether each input's near miss meets the goal, though by less than the margin tolerance."""
        return self._scores[self._inputs :] <= 0

    def offer(self, rows: Tensor, points: Tensor, scores: Tensor, met: Tensor) -> None:
        """Keep the points that beat their input's best. Of several for one input, the first best wins."""
        slots = rows.where(met, rows + self._inputs)
        lowest = self._scores.scatter_reduce(0, slots, scores, "amin")
        wins = (scores == lowest[slots]) & (scores < self._scores[slots])
        none = len(rows)
        order = torch.arange(none, device=rows.device).masked_fill_(~wins, none)
        first = order.new_full(lowest.shape, none).scatter_reduce_(0, slots, order, "amin")
        if free_to_read(rows.device):
            improved = (first < none).nonzero()[:, 0]
            self._points.index_copy_(0, improved, points.index_select(0, first[improved]))
        else:
            self._points = points[first % none].where((first < none)[:, None], self._points)
        self._scores = lowest
