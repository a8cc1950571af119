"""The soft nearest-neighbour loss (Frosst, Papernot and Hinton 2019, arXiv:1902.01889)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.matmul import linear
from advgeom.core.validation import as_inputs, as_labels, require_positive
from advgeom.manifold.neighbour_search import as_rows

MOST_POINTS = 10_000  # the loss holds a few tables of all their distances
FEATURES_AT_ONCE = 4096  # so that the centred copy of the points stays small
DECADES = range(-7, 3)  # of the temperatures that are tried first, around the mean squared distance
DECADE_TOLERANCE = 0.02  # of the best temperature, around which the loss is flat
LEAST_EXPONENT = -60  # a smaller term adds nothing to a sum that holds a 1, and is slow to compute


def soft_nearest_neighbour_loss(points: Any, labels: Any, temperature: float | None = None) -> float:
    """Measure how far the points of different labels lie among each other.

    With Euclidean distances d and a temperature T, the loss is the mean over the points i of

        -log(sum over j != i with i's label of exp(-d_ij^2 / T) / sum over j != i of exp(-d_ij^2 / T)).

    It is near 0 if the labels lie apart, and near log(c) for c equally common labels that are mixed. A point
    that shares its label with no other is left out of the mean.

    Parameters
    ----------
    points
        A batch of shape (n, ...), whose rows are flattened. There may be up to 10,000.
    labels
        Their n labels.
    temperature
        T, in squared units of the points. By default it is the one that gives the least loss, so that the
        scale of the points does not matter.

    Returns
    -------
    float
        The loss, or NaN if no two points share a label.

    Raises
    ------
    AdvgeomError
        If a value is not finite, the labels do not match the points, or there are too many points.

    Examples
    --------
    >>> line = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> round(soft_nearest_neighbour_loss(line, [0, 0, 1, 1]), 2)
    0.0
    >>> round(soft_nearest_neighbour_loss(line, [0, 1, 0, 1]), 2)
    1.1
    """
    points = as_inputs(points, "points")
    labels = as_labels(labels, len(points), name="labels").cpu()
    require_few_points("points", len(points))
    if temperature is not None:
        require_positive("temperature", temperature)
    return float(
        point_losses(squared_distances(as_rows(points, torch.float64)), labels, temperature).nanmean()
    )


def require_few_points(name: str, count: int) -> None:
    """Refuse more points than the tables of their distances have room for."""
    if count > MOST_POINTS:
        raise AdvgeomError(f"{name} asks for {count:,} points, but the limit is {MOST_POINTS:,}. Use fewer.")


def squared_distances(points: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
    """Return the squared distances among some rows of a matrix. Centring keeps a common offset harmless."""
    products: Any = 0
    for part in points.split(FEATURES_AT_ONCE, 1):
        chosen = part[rows]
        centred = chosen - chosen.mean(0)
        products += linear(centred, centred)
    lengths = products.diagonal()
    return (lengths[:, None] + lengths).sub_(products, alpha=2).clamp_min_(0)


def point_losses(squares: Tensor, labels: Tensor, temperature: float | None = None) -> Tensor:
    """Return each point's term of the loss, from all squared distances. One alone in its label gets NaN."""
    others = ~torch.eye(len(labels), dtype=torch.bool)
    alike = (labels[:, None] == labels) & others
    counted = alike.any(1)
    losses = squares.new_full((len(labels),), math.nan)
    if not counted.any():
        return losses
    to_all, to_alike = (_SoftMinimum(squares[counted], mask[counted]) for mask in (others, alike))

    def terms(temperature: float) -> Tensor:
        return (to_all.log_sum(temperature) - to_alike.log_sum(temperature)).clamp_min(0)

    if temperature is None:
        scale = float(squares.mean()) or 1
        temperature = scale * 10 ** _best_decade(lambda decade: float(terms(scale * 10**decade).mean()))
    return losses.masked_scatter(counted, terms(temperature))


class _SoftMinimum:
    """Sums of exp(-d^2 / T) over the marked entries of each row, which cannot underflow at any T."""

    def __init__(self, squares: Tensor, marked: Tensor) -> None:
        squares = squares.masked_fill(~marked, math.inf)
        self.least = squares.amin(1)
        self.excess = squares.sub_(self.least[:, None])

    def log_sum(self, temperature: float) -> Tensor:
        weights = (self.excess / -temperature).clamp_min_(LEAST_EXPONENT).exp_()
        return weights.sum(1).log() - self.least / temperature


def _best_decade(loss: Callable[[float], float]) -> float:
    """Minimise a loss that may have several valleys: first over whole decades, and then around the best."""
    from scipy.optimize import minimize_scalar  # slow to import

    least, best = min((loss(decade), decade) for decade in DECADES)
    options = {"xatol": DECADE_TOLERANCE}
    refined = minimize_scalar(loss, bounds=(best - 1, best + 1), method="bounded", options=options)
    return float(refined.x) if refined.fun < least else best
