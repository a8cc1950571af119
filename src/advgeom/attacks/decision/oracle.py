"""The model as a decision-based search sees it: yes or no for each point, and only so many times."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.task import Task
from advgeom.threat import ThreatModel

TIDINESS = 1e-4  # the weight of the L2 size in an Linf cost, so that needless changes are undone


class Answer(NamedTuple):
    """The valid perturbations that were tried, and their costs, which are infinite where they failed."""

    perturbation: Tensor
    cost: Tensor

    @property
    def met(self) -> Tensor:
        """Which points meet the goal."""
        return self.cost < math.inf


class Oracle:
    """Asks the model about several points for each input in one call, and keeps the best.

    Perturbations have the shape (inputs, points, features). No score leaves this class, and it refuses every
    question past an input's allowance, so no search can break either promise.

    Attributes
    ----------
    task
        The inputs, one row for each.
    allowance, left
        How many points an input may ask about in all, and how many each has left.
    """

    def __init__(self, task: Task, queries: int) -> None:
        self.task = task
        self.allowance = queries // task.search.draws
        self.left = torch.full_like(task.rows, self.allowance)
        self._repeated: dict[int, Task] = {}

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The least and greatest perturbation of each feature, as (inputs, 1, features)."""
        low, high = self.task.box
        return low[:, None], high[:, None]

    @cached_property
    def unordered(self) -> Tensor:
        """Marks the columns that hold a category, which cannot change by a little."""
        if (columns := self.task.threat.columns) is None:
            return torch.zeros_like(self.task.clean[0], dtype=torch.bool)
        return columns.codes | (columns.group >= 0)

    @cached_property
    def ordered(self) -> Tensor:
        """Marks each input's other features, if they may change, as (inputs, 1, features)."""
        low, high = self.box
        return (low < high) & ~self.unordered

    def repeated(self, times: int) -> Task:
        """Return the task with each row several times over, each time with its own random numbers."""
        if times not in self._repeated:
            task = self.task.repeat(times)
            self._repeated[times] = task.fork(torch.arange(len(task), device=task.key.device) % times)
        return self._repeated[times]

    def uniform(self, points: int, count: int, draw: int) -> Tensor:
        """Return (inputs, points, count) numbers in (0, 1). The same `draw` gives the same numbers."""
        return self.repeated(points).uniform(count, draw).unflatten(0, (-1, points))

    def valid(self, perturbation: Tensor) -> Tensor:
        """Clip and round perturbations as a question would, without asking it."""
        task = self.repeated(perturbation.shape[1])
        point = task.threat.nearest_valid(task.clean, perturbation.flatten(0, 1))
        return task.toward(point).view_as(perturbation)

    def distance(self, perturbation: Tensor) -> Tensor:
        """Measure perturbations, as (inputs, points)."""
        threat = self.repeated(perturbation.shape[1]).threat
        return threat.distance(perturbation.flatten(0, 1)).view(perturbation.shape[:2])

    def ask(self, perturbation: Tensor, wanted: Tensor, below: Tensor | None = None) -> Answer:
        """Try the perturbations of the inputs that `wanted` marks, as far as each one's allowance goes.

        A point whose answer would be of no use is not sent, and fails: the clean input, or one that costs no
        less than `below`.
        """
        task = self.repeated(perturbation.shape[1])
        point = task.threat.nearest_valid(task.clean, perturbation.flatten(0, 1))
        tried = task.toward(point)
        cost = _cost(task.threat, tried).view(perturbation.shape[:2])
        sent = wanted[:, None] & (cost > 0) & (cost < (math.inf if below is None else below))
        sent &= sent.cumsum(1) <= self.left[:, None]
        self.left -= sent.sum(1)
        task.best_so_far.queries.index_add_(0, self.task.rows, task.search.draws * sent.sum(1))

        met = torch.zeros_like(sent)
        if len(rows := sent.flatten().nonzero()[:, 0]):
            met[sent] = _meets_goal(task, rows, point[rows])
        cost = cost.where(met, math.inf)
        task.best_so_far.offer(task.rows, point, cost.flatten(), met.flatten())
        return Answer(tried.view_as(perturbation), cost)


def _cost(threat: ThreatModel, perturbation: Tensor) -> Tensor:
    """Return what the search minimises, which is the distance up to ties."""
    distance = threat.distance(perturbation)
    if threat.norm == 2:
        return distance
    return distance + TIDINESS * threat.distance(perturbation, 2) / math.sqrt(perturbation.shape[1])


def _meets_goal(task: Task, rows: Tensor, points: Tensor) -> Tensor:
    """Run the points of some rows. A stochastic model must be fooled in enough of its draws."""
    search, source, label = task.search, task.source[rows], task.label[rows]
    target = None if task.target is None else task.target[rows]

    def run(part: slice) -> Tensor:
        scores = search.classifier.at(source[part]).scores(task.threat.unflatten(points[part]))
        return task.goal.met(scores, label[part], None if target is None else target[part])

    passes = [torch.cat([*search.classifier.batches.map(run, len(rows))]) for _ in range(search.draws)]
    return torch.stack(passes).sum(0) >= search.fooled_share * search.draws


def choose(weights: Tensor, chance: Tensor) -> Tensor:
    """Draw indices along the last axis in proportion to `weights`, one for each uniform number."""
    total = weights.cumsum(-1)
    return torch.searchsorted(total, chance * total[..., -1:]).clamp_max_(weights.shape[-1] - 1)


def take(perturbations: Tensor, index: Tensor) -> Tensor:
    """Pick among each input's points by an index of shape (inputs, picks)."""
    return perturbations.take_along_dim(index[..., None], 1)
