"""`DecisionBased`: which searches run, and how one input's queries are divided among them."""

import math
from dataclasses import dataclass

from advgeom.attacks.decision.cap import cap_for
from advgeom.attacks.decision.chains import ChainSearch
from advgeom.attacks.decision.directions import Directions, has_axes
from advgeom.attacks.decision.oracle import Oracle
from advgeom.attacks.decision.sphere import Sphere
from advgeom.attacks.decision.starts import STARTS, find_starts, hold_tournament, scan_axes
from advgeom.attacks.decision.walk import walk
from advgeom.attacks.far_points import Neighbours
from advgeom.attacks.method import Method, require_norm
from advgeom.attacks.task import Task
from advgeom.core.validation import require_count
from advgeom.models.classifier import OpenClassifier

PHASE = 1 << 24  # sets the random numbers of one search apart from the next one's
FEW_LEVELS = 16  # with no more, a pixel cannot change by a little, and an image is searched as a table is
QUERIES_PER_CHAIN = 100  # at least, or there are fewer chains
# On a table, the shares of the remaining queries that go to the first chains and then to the walk. The walk
# helps on trees too, since its wide probes average over many boxes. It needs more as there are more features.
FIRST_SHARE = 0.12
WALK_SHARE, WIDE_WALK_SHARE, WIDE_TABLE = 0.45, 0.8, 200
SCAN_SHARE = 0.09  # of all queries: the most for trying single features
POLISHING_QUERIES = 20
ROUGH, FINE = 0.04, 0.001  # the least share of the distance that shrinking must promise: at first, and last


@dataclass(frozen=True)
class DecisionBased(Method):
    """Find the nearest example from the model's decisions alone, within a cap on queries.

    It starts from the nearest references of other classes, or from random points. It then walks along the
    boundary, estimating the normal from the answers to random probes as HopSkipJump does (Chen, Jordan and
    Wainwright 2020). Each input learns which kinds of probe move the decision: differences between
    references, or bands of spatial frequency. On tables, chains of examples also undo, shrink and exchange
    single variables, which suits tree ensembles and categories.

    Its distances are upper bounds, and looser than those of `Minimal` on a model with gradients.

    Parameters
    ----------
    norm
        2 or `math.inf`.
    queries
        The most rows that the model is given for each input. Everything counts: opening the model, the
        starts and the confirmation of the example.

    Raises
    ------
    AdvgeomError
        If `norm` is another, or `queries` leaves nothing for the search.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    >>> result = ag.attack(lambda v: v.argmax(1), x, y, DecisionBased(norm=2, queries=300))
    >>> round(result.distance.item(), 1), result.queries.item() <= 300
    (0.4, True)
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
            oracle.ask(task.warm_start[:, None], oracle.left > 0)
        neighbours = Neighbours.of(task)
        directions = Directions(oracle, None if neighbours is None else neighbours.points)
        if has_axes(task.threat) and (task.threat.levels or math.inf) > FEW_LEVELS:
            _search_image(oracle, directions, neighbours)
        else:
            _search_table(oracle, directions, neighbours)


def decision_based_for(classifier: OpenClassifier, norm: float, points: int) -> DecisionBased:
    """Return the search that tries about this many points in a norm. L2 stands in for L1 and L0."""
    return DecisionBased(math.inf if norm == math.inf else 2, cap_for(classifier, points))


def _search_image(oracle: Oracle, directions: Directions, neighbours: Neighbours | None) -> None:
    find_starts(oracle, directions, neighbours, 1)
    sphere = Sphere(oracle)
    hold_tournament(sphere, directions, neighbours, PHASE)
    walk(sphere, directions, oracle.left.clone(), 2 * PHASE)


def _search_table(oracle: Oracle, directions: Directions, neighbours: Neighbours | None) -> None:
    pairs = min(max(1, oracle.allowance // QUERIES_PER_CHAIN // 2), STARTS // 2)
    search = ChainSearch(oracle, find_starts(oracle, directions, neighbours, 2 * pairs), neighbours)
    search.chains.select(2 * pairs, 1)
    search.run((FIRST_SHARE * oracle.left).long(), ROUGH, PHASE)

    sphere = Sphere(oracle)
    sphere.approach()
    share = WIDE_WALK_SHARE if search.variables.count >= WIDE_TABLE else WALK_SHARE
    walk(sphere, directions, (share * oracle.left).long(), 2 * PHASE)

    scan_axes(oracle, int(SCAN_SHARE * oracle.allowance))
    search.adopt_best()
    search.run(oracle.left - POLISHING_QUERIES, ROUGH, 3 * PHASE)
    search.polish(FINE, 4 * PHASE)
