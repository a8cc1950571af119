"""The statistics that a trace reports for each example at each layer.

To add one, write a function from a `Neighbourhood` to one value per query, and enter it in `MEASURES`.
Then give `Trace` a field of that name, with the default None so that older files still open. `trace`
computes it for examples and controls, and `Trace.curve`, `Trace.rows` and indexing pick it up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Neighbourhood:
    """What is known about m queries at one layer. A query is an example or a control.

    Attributes
    ----------
    reference_labels
        The class of every reference.
    original, predicted
        Each query's two classes, as (m, 1). Rubbish has the original class -1.
    nearest
        The indices of the k nearest references of any class, nearest first, as (m, k).
    nearest_in_pair
        The same among the references of the query's two classes. It means nothing for rubbish.
    weights
        The weights of the point in the hull of `nearest` that is closest to the query, as (m, k).
    hull_distance
        The distance from each query's activation to that point. It is NaN for a query that was not projected,
        whose weights are zero.
    class_distances
        The distances from the projected image to the original and to the predicted class, as (m, 2).
    """

    reference_labels: Tensor
    original: Tensor
    predicted: Tensor
    nearest: Tensor
    nearest_in_pair: Tensor
    weights: Tensor
    hull_distance: Tensor
    class_distances: Tensor

    def share(self, neighbours: Tensor, label: Tensor) -> Tensor:
        """Return the share of each query's `neighbours` that have its `label`."""
        count = (self.reference_labels[neighbours] == label).sum(1)
        return count.to(self.weights.dtype) / neighbours.shape[1]


class Measure(NamedTuple):
    """How a statistic is computed, and its range, to which confidence intervals are cut."""

    compute: Callable[[Neighbourhood], Tensor]
    lowest: float = 0
    highest: float = math.inf


def ratio(at: Neighbourhood) -> Tensor:
    """Of the k nearest references of the original or the predicted class, give the original's share."""
    has_class = at.original >= 0
    return at.share(at.nearest_in_pair.where(has_class, 0), at.original).where(has_class[:, 0], math.nan)


def share_predicted(at: Neighbourhood) -> Tensor:
    """Of the k nearest references of any class, give the predicted class's share."""
    return at.share(at.nearest, at.predicted)


MEASURES = {
    "ratio": Measure(ratio, highest=1),
    "distance_original": Measure(lambda at: at.class_distances[:, 0]),
    "distance_predicted": Measure(lambda at: at.class_distances[:, 1]),
    "share_predicted": Measure(share_predicted, highest=1),
    "distance_hull": Measure(lambda at: at.hull_distance),
}
