"""Points that are likely to belong to another class, from which a search can work its way back.

They come from the references, or from noise and the corners of the box, and never from another row of the
batch.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.task import Task

UNBOUNDED_DECADES = 6  # without bounds, the noise ranges over this many powers of ten around an input's size
NEAREST = 16  # references that come in order of distance; the others follow at random, for variety


@dataclass(frozen=True)
class Neighbours:
    """The references, in the order in which each row of a task should try them.

    Attributes
    ----------
    points
        The references, as flat rows.
    order
        For each row, indices into `points`. Those whose labels would meet its goal come first.
    """

    points: Tensor
    order: Tensor

    @staticmethod
    def of(task: Task) -> "Neighbours | None":
        """Order the task's references for its rows, or return None if it has none."""
        if task.references is None or not len(task.references.labels):
            return None
        x, labels = task.references.excerpt()
        points, labels = task.threat.flatten(x), labels.to(task.label.device)
        useful = labels == task.target[:, None] if task.target is not None else labels != task.label[:, None]
        distances = _squared_distances(task, points).masked_fill(~useful, math.inf)
        nearest = distances.topk(min(NEAREST, len(points)), largest=False).indices
        places = torch.arange(-nearest.shape[1], 0).to(points).expand_as(nearest)
        priority = task.uniform(len(points)).scatter(1, nearest, places).masked_fill(~useful, 2)
        return Neighbours(points, priority.argsort(dim=1, stable=True))

    @property
    def count(self) -> int:
        """How many references there are."""
        return len(self.points)

    def perturbations(self, task: Task, first: int, count: int) -> Tensor:
        """Return the way to some of each row's references, as (rows, count, features)."""
        places = torch.arange(first, first + count, device=self.order.device) % self.count
        return torch.stack([task.toward(self.points[column]) for column in self.order[:, places].T], 1)


def random_points(task: Task, number: int) -> Tensor:
    """Draw perturbations that lead to corners of the box in even rounds, and inside it in odd ones.

    Each row has its own share of high features, so the draws range from all low to all high.
    """
    features = task.clean.shape[1]
    high_share, decade = task.uniform(2, draw=1).split(1, 1)
    noise = task.uniform(features)
    low, high = task.finite_box
    if number % 2:
        perturbation = low.lerp(high, noise ** (1 / high_share - 1) if number % 4 == 3 else noise)
    else:
        perturbation = high.where(noise < 1.2 * high_share - 0.1, low)
    if task.threat.bounded:
        return perturbation
    return perturbation * 10 ** (UNBOUNDED_DECADES * (decade - 0.5))


def _squared_distances(task: Task, points: Tensor) -> Tensor:
    """Measure from each row to each point in the threat model's units. A missing value counts as the mean."""
    centre = points.nanmean(0).nan_to_num(0)
    clean, points = (task.clean - centre).nan_to_num(0), (points - centre).nan_to_num(0)
    weight = task.threat.perturbation(torch.zeros_like(clean), torch.ones_like(clean)).square()
    return weight @ points.square().T - 2 * (weight * clean) @ points.T  # up to a constant for each row
