"""`DecisionBased`: how one input's queries are divided among the searches."""

import math
from dataclasses import dataclass

import torch

from advgeom.attacks.decision.cap import cap_for
from advgeom.attacks.decision.directions import Directions, has_axes
from advgeom.attacks.decision.features import FeatureSearch
from advgeom.attacks.decision.oracle import Answer, Oracle
from advgeom.attacks.decision.sphere import Sphere
from advgeom.attacks.decision.starts import STARTS, find_starts, hold_tournament
from advgeom.attacks.decision.walk import walk
from advgeom.attacks.far_points import Neighbours, random_points
from advgeom.attacks.method import Method, require_norm
from advgeom.attacks.task import Task
from advgeom.core.validation import require_count
from advgeom.models.classifier import OpenClassifier

DONORS = 16
PHASE = 1 << 20  # sets the random numbers of one search apart from the next one's
EARLY = ((8, 0.25, 0.1), (4, 0.2, 0.03))
WALK_SHARE = 0.4
LATE = 2


@dataclass(frozen=True)
class DecisionBased(Method):
    """Find the nearest example from the model's decisions alone, within a cap on queries.

    Parameters
    ----------
    norm
        2 or `math.inf`.
    queries
        The most rows that the model is given for each input, with the starts and the final check.
    """

    norm: float = 2
    queries: int = 1000

    def __post_init__(self) -> None:
        require_norm(self.norm, 2, math.inf)
        require_count("queries", self.queries)

    @property
    def uses_gradients(self) -> bool:
        return False

    @property
    def query_cap(self) -> int:
        return self.queries

    def run(self, task: Task) -> None:
        oracle = Oracle(task, self.queries)
        if task.warm_start.numel():
            oracle.ask(task.warm_start[:, None], task.warm_start.any(1))
        neighbours = Neighbours.of(task)
        directions = Directions(oracle, None if neighbours is None else neighbours.points)
        if has_axes(task.threat):
            find_starts(oracle, neighbours, 1)
            sphere = Sphere(oracle)
            hold_tournament(sphere, directions, neighbours, PHASE)
            walk(sphere, directions, oracle.left.clone(), 2 * PHASE)
        else:
            _search_table(oracle, directions, neighbours)


def decision_based_for(classifier: OpenClassifier, norm: float, points: int) -> DecisionBased:
    """Return the search that tries about this many points in a norm. L2 stands in for L1 and L0."""
    return DecisionBased(math.inf if norm == math.inf else 2, cap_for(classifier, points))


def _search_table(oracle: Oracle, directions: Directions, neighbours: Neighbours | None) -> None:
    task = oracle.task
    starts = find_starts(oracle, neighbours, STARTS)
    donors = oracle.valid(random_points(oracle.repeated(DONORS), 1).unflatten(0, (-1, DONORS)))
    if neighbours is not None:
        donors = torch.cat([donors[:, :8], oracle.valid(neighbours.perturbations(task, 0, DONORS))], 1)
    search = FeatureSearch(oracle, donors)
    chains = search.begin(starts)
    for number, (count, share, precision) in enumerate(EARLY):
        chains = chains.best(count)
        search.run(chains, (share * oracle.left).long(), precision, (number + 1) * PHASE)
    walk(Sphere(oracle), directions, (WALK_SHARE * oracle.left).long(), 5 * PHASE)
    best = Answer(task.best[:, None].expand(-1, LATE, -1), task.best_score[:, None].expand(-1, LATE))
    search.run(search.begin(best), oracle.left.clone(), 0.001, 6 * PHASE)
